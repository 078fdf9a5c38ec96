/* The pickle stack machine. Time and memory are linear in the input. */
#include "checkpoint/foreign/torch/pickle.h"

#include "checkpoint/format/text.h"
#include "dtensor/core/util.h"
#include <stdlib.h>

#define PAGE_BYTES (16 << 10)
#define MAX_GLOBAL_BYTES 200

/* Named as in Python's pickletools. */
enum {
    MARK = '(',
    EMPTY_TUPLE = ')',
    STOP = '.',
    BINBYTES = 'B',
    SHORT_BINBYTES = 'C',
    BINFLOAT = 'G',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    NONE = 'N',
    BINPERSID = 'Q',
    REDUCE = 'R',
    BINUNICODE = 'X',
    EMPTY_LIST = ']',
    APPEND = 'a',
    BUILD = 'b',
    GLOBAL = 'c',
    APPENDS = 'e',
    BINGET = 'h',
    LONG_BINGET = 'j',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    SETITEM = 's',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    PROTO = 0x80,
    NEWOBJ = 0x81,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8A,
    SHORT_BINUNICODE = 0x8C,
    STACK_GLOBAL = 0x93,
    MEMOIZE = 0x94,
    FRAME = 0x95
};

struct tess_pickle_page {
    struct tess_pickle_page *next;
    size_t used, capacity; /* in words */
    uint64_t words[];
};

typedef struct machine {
    tess_pickle *pickle;
    const uint8_t *at, *end;
    tess_pickled **stack; /* a NULL is a mark */
    tess_pickled **memo;
    size_t depth, stack_capacity, memo_count, memo_capacity;
    size_t copy_budget; /* bytes that re-encoding strings may still take */
} machine;

static tess_status malformed(const char *why) {
    return TESS_FAIL(TESS_ERR_CORRUPT, "%s", why);
}

/* Zeroed memory that lives as long as the pickle; NULL on failure. */
static void *allocate(machine *m, size_t bytes) {
    const size_t words = bytes / 8 + (bytes % 8 != 0);
    struct tess_pickle_page *page = m->pickle->pages;
    if (!page || words > page->capacity - page->used) {
        const size_t capacity = words > PAGE_BYTES / 8 ? words : PAGE_BYTES / 8;
        page = tess_heap_alloc(1, sizeof *page + capacity * 8);
        if (!page) return NULL;
        page->next = m->pickle->pages;
        page->capacity = capacity;
        m->pickle->pages = page;
    }
    page->used += words;
    return page->words + page->used - words;
}

static tess_status take(machine *m, uint64_t bytes, const uint8_t **data) {
    if (bytes > (uint64_t)(m->end - m->at)) return malformed("truncated");
    *data = m->at;
    m->at += bytes;
    return TESS_OK;
}

static tess_status take_unsigned(machine *m, size_t bytes, uint64_t *value) {
    const uint8_t *data = NULL;
    TESS_TRY(take(m, bytes, &data));
    *value = tess_little_endian(data, bytes);
    return TESS_OK;
}

static tess_status push(machine *m, tess_pickled *node) {
    TESS_TRY(TESS_RESERVE(m->stack, m->stack_capacity, m->depth + 1));
    m->stack[m->depth++] = node;
    return TESS_OK;
}

static tess_status push_new(machine *m, tess_pickled value) {
    tess_pickled *node = allocate(m, sizeof *node);
    if (!node) return TESS_ERR_MEMORY;
    *node = value;
    return push(m, node);
}

/* Pops `count` nodes. *nodes points at them, in the order of pushing, until the next push. */
static tess_status pop(machine *m, size_t count, tess_pickled ***nodes) {
    if (count > m->depth) return malformed("the stack runs empty");
    m->depth -= count;
    *nodes = m->stack + m->depth;
    for (size_t i = 0; i < count; i++) {
        if (!(*nodes)[i]) return malformed("a mark is where a value should be");
    }
    return TESS_OK;
}

static tess_status top(machine *m, tess_pickled **node) {
    tess_pickled **nodes = NULL;
    TESS_TRY(pop(m, 1, &nodes));
    m->depth++;
    *node = nodes[0];
    return TESS_OK;
}

#define TO_MARK SIZE_MAX

/* The same as pop, but a *count of TO_MARK takes the latest mark and all above it. */
static tess_status pop_items(machine *m, size_t *count, tess_pickled ***nodes) {
    if (*count != TO_MARK) return pop(m, *count, nodes);
    size_t first = m->depth;
    while (first > 0 && m->stack[first - 1]) first--;
    if (first == 0) return malformed("a mark is missing");
    *count = m->depth - first;
    *nodes = m->stack + first;
    m->depth = first - 1;
    return TESS_OK;
}

static tess_status push_integer(machine *m, size_t bytes, bool is_signed) {
    if (bytes > 8) return TESS_FAIL(TESS_ERR_UNSUPPORTED, "an integer has more than 64 bits");
    uint64_t value = 0;
    TESS_TRY(take_unsigned(m, bytes, &value));
    if (is_signed && bytes > 0 && bytes < 8 && value >> (8 * bytes - 1))
        value |= UINT64_MAX << (8 * bytes);
    return push_new(m, (tess_pickled){.kind = TESS_PICKLED_INT, .integer = (int64_t)value});
}

static tess_status push_float(machine *m) {
    uint64_t bits = 0;
    TESS_TRY(take_unsigned(m, 8, &bits));
    bits = __builtin_bswap64(bits);
    tess_pickled node = {.kind = TESS_PICKLED_FLOAT};
    memcpy(&node.real, &bits, sizeof bits);
    return push_new(m, node);
}

static tess_status push_text(machine *m, tess_pickled_kind kind, size_t length_bytes) {
    uint64_t length = 0;
    const uint8_t *data = NULL;
    TESS_TRY(take_unsigned(m, length_bytes, &length));
    TESS_TRY(take(m, length, &data));
    char *text = allocate(m, length + 1);
    if (!text) return TESS_ERR_MEMORY;
    memcpy(text, data, length);
    return push_new(m, (tess_pickled){.kind = kind, .count = (uint32_t)length, .text = text});
}

static tess_status push_global(machine *m, const void *module, size_t module_bytes,
                               const void *name, size_t name_bytes) {
    const size_t bytes = module_bytes + 1 + name_bytes;
    if (bytes > MAX_GLOBAL_BYTES) return malformed("the name of a type is too long");
    char *text = allocate(m, bytes + 1);
    if (!text) return TESS_ERR_MEMORY;
    memcpy(text, module, module_bytes);
    text[module_bytes] = '.';
    memcpy(text + module_bytes + 1, name, name_bytes);
    if (strlen(text) != bytes || !tess_pickle_allows(text)) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "'%s' is not among the types that Tessera accepts",
                         text);
    }
    return push_new(
        m, (tess_pickled){.kind = TESS_PICKLED_GLOBAL, .count = (uint32_t)bytes, .text = text});
}

static tess_status global_from_lines(machine *m) {
    const uint8_t *module = m->at, *first = memchr(module, '\n', (size_t)(m->end - module));
    const uint8_t *second = first ? memchr(first + 1, '\n', (size_t)(m->end - first - 1)) : NULL;
    if (!second) return malformed("truncated");
    m->at = second + 1;
    return push_global(m, module, (size_t)(first - module), first + 1,
                       (size_t)(second - first - 1));
}

static tess_status global_from_stack(machine *m) {
    tess_pickled **names = NULL;
    TESS_TRY(pop(m, 2, &names));
    if (names[0]->kind != TESS_PICKLED_STRING || names[1]->kind != TESS_PICKLED_STRING) {
        return malformed("the name of a type is not a string");
    }
    return push_global(m, names[0]->text, names[0]->count, names[1]->text, names[1]->count);
}

static tess_status push_items(machine *m, tess_pickled_kind kind, tess_pickled **nodes,
                              size_t count) {
    tess_pickled **items = allocate(m, count * sizeof *items);
    if (!items) return TESS_ERR_MEMORY;
    memcpy((void *)items, (void *)nodes, count * sizeof *items);
    return push_new(m, (tess_pickled){.kind = kind, .count = (uint32_t)count, .items = items});
}

static tess_status push_tuple(machine *m, size_t count) {
    tess_pickled **nodes = NULL;
    TESS_TRY(pop_items(m, &count, &nodes));
    return push_items(m, TESS_PICKLED_TUPLE, nodes, count);
}

/* Lists and dicts have room for a power of two of items. */
static size_t room_for(size_t count) {
    size_t room = count > 0;
    while (room < count) room *= 2;
    return room;
}

static tess_status extend(machine *m, tess_pickled_kind kind, size_t count) {
    tess_pickled **nodes = NULL, *container = NULL;
    TESS_TRY(pop_items(m, &count, &nodes));
    TESS_TRY(top(m, &container));
    if (container->kind != kind || (kind == TESS_PICKLED_DICT && count % 2)) {
        return malformed("items do not fit their container");
    }
    const size_t had = container->count;
    if (had + count > room_for(had)) {
        tess_pickled **items = allocate(m, room_for(had + count) * sizeof *items);
        if (!items) return TESS_ERR_MEMORY;
        for (size_t i = 0; i < had; i++) items[i] = container->items[i];
        container->items = items;
    }
    for (size_t i = 0; i < count; i++) container->items[container->count++] = nodes[i];
    return TESS_OK;
}

/* Protocol 2 writes bytes as _codecs.encode(text, "latin1"). */
static tess_status push_latin1(machine *m, const tess_pickled *string) {
    if (!tess_pickled_is(string, TESS_PICKLED_STRING) || string->count > m->copy_budget) {
        return malformed("bytes are encoded wrongly");
    }
    m->copy_budget -= string->count;
    char *bytes = allocate(m, (size_t)string->count + 1);
    if (!bytes) return TESS_ERR_MEMORY;
    const uint8_t *text = (const uint8_t *)string->text;
    uint32_t count = 0;
    for (uint32_t i = 0; i < string->count; i += text[i] < 0x80 ? 1 : 2) {
        bytes[count++] = (char)(text[i] < 0x80 ? text[i] : text[i] << 6 | (text[i + 1] & 0x3F));
    }
    return push_new(m, (tess_pickled){.kind = TESS_PICKLED_BYTES, .count = count, .text = bytes});
}

static tess_status record_call(machine *m) {
    tess_pickled **nodes = NULL;
    TESS_TRY(pop(m, 2, &nodes));
    tess_pickled *call[3] = {nodes[0], nodes[1], NULL};
    if (call[0]->kind != TESS_PICKLED_GLOBAL || call[1]->kind != TESS_PICKLED_TUPLE) {
        return malformed("a call lacks its type or its arguments");
    }
    const char *name = call[0]->text;
    tess_pickled *first = call[1]->count ? call[1]->items[0] : NULL;
    if (strcmp(name, "torch.Size") == 0 && first) return push(m, first);
    if (strcmp(name, "_codecs.encode") == 0) return push_latin1(m, first);
    if (strcmp(name, "collections.OrderedDict") == 0 && !first) {
        return push_new(m, (tess_pickled){.kind = TESS_PICKLED_DICT});
    }
    return push_items(m, TESS_PICKLED_OBJECT, call, 3);
}

static tess_status record_state(machine *m) {
    tess_pickled **state = NULL, *object = NULL;
    TESS_TRY(pop(m, 1, &state));
    TESS_TRY(top(m, &object));
    if (object->kind == TESS_PICKLED_DICT) return TESS_OK; /* an OrderedDict's attributes */
    if (object->kind != TESS_PICKLED_OBJECT) return malformed("state is given to a plain value");
    object->items[2] = state[0];
    return TESS_OK;
}

/* Python numbers its memo densely, so an index never skips ahead. */
static tess_status remember(machine *m, size_t index_bytes) {
    uint64_t index = m->memo_count;
    if (index_bytes) TESS_TRY(take_unsigned(m, index_bytes, &index));
    if (index > m->memo_count) return malformed("the memo has a gap");
    TESS_TRY(TESS_RESERVE(m->memo, m->memo_capacity, index + 1));
    TESS_TRY(top(m, &m->memo[index]));
    m->memo_count += index == m->memo_count;
    return TESS_OK;
}

static tess_status recall(machine *m, size_t index_bytes) {
    uint64_t index = 0;
    TESS_TRY(take_unsigned(m, index_bytes, &index));
    if (index >= m->memo_count) return malformed("a reference leads nowhere");
    return push(m, m->memo[index]);
}

static tess_status step(machine *m, uint64_t operation) {
    uint64_t argument = 0;
    tess_pickled *node = NULL;
    switch (operation) {
    case FRAME: return take_unsigned(m, 8, &argument);
    case MARK: return push(m, NULL);
    case NONE: return push_new(m, (tess_pickled){.kind = TESS_PICKLED_NONE});
    case NEWTRUE:
    case NEWFALSE:
        return push_new(m,
                        (tess_pickled){.kind = TESS_PICKLED_BOOL, .integer = operation == NEWTRUE});
    case BININT1: return push_integer(m, 1, false);
    case BININT2: return push_integer(m, 2, false);
    case BININT: return push_integer(m, 4, true);
    case LONG1: TESS_TRY(take_unsigned(m, 1, &argument)); return push_integer(m, argument, true);
    case BINFLOAT: return push_float(m);
    case SHORT_BINUNICODE: return push_text(m, TESS_PICKLED_STRING, 1);
    case BINUNICODE: return push_text(m, TESS_PICKLED_STRING, 4);
    case SHORT_BINBYTES: return push_text(m, TESS_PICKLED_BYTES, 1);
    case BINBYTES: return push_text(m, TESS_PICKLED_BYTES, 4);
    case GLOBAL: return global_from_lines(m);
    case STACK_GLOBAL: return global_from_stack(m);
    case EMPTY_TUPLE: return push_new(m, (tess_pickled){.kind = TESS_PICKLED_TUPLE});
    case TUPLE1:
    case TUPLE2:
    case TUPLE3: return push_tuple(m, operation - TUPLE1 + 1);
    case TUPLE: return push_tuple(m, TO_MARK);
    case EMPTY_LIST: return push_new(m, (tess_pickled){.kind = TESS_PICKLED_LIST});
    case APPEND: return extend(m, TESS_PICKLED_LIST, 1);
    case APPENDS: return extend(m, TESS_PICKLED_LIST, TO_MARK);
    case EMPTY_DICT: return push_new(m, (tess_pickled){.kind = TESS_PICKLED_DICT});
    case SETITEM: return extend(m, TESS_PICKLED_DICT, 2);
    case SETITEMS: return extend(m, TESS_PICKLED_DICT, TO_MARK);
    case REDUCE:
    case NEWOBJ: return record_call(m);
    case BUILD: return record_state(m);
    case BINPERSID: return top(m, &node); /* the id stands for what it refers to */
    case MEMOIZE: return remember(m, 0);
    case BINPUT: return remember(m, 1);
    case LONG_BINPUT: return remember(m, 4);
    case BINGET: return recall(m, 1);
    case LONG_BINGET: return recall(m, 4);
    default:
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "operation 0x%02x is not among those that Tessera accepts",
                         (unsigned)operation);
    }
}

static tess_status run(machine *m) {
    for (;;) {
        uint64_t operation = 0;
        TESS_TRY(take_unsigned(m, 1, &operation));
        if (operation == STOP) break;
        TESS_TRY(step(m, operation));
    }
    tess_pickled *root = NULL;
    TESS_TRY(top(m, &root));
    m->pickle->root = root;
    return TESS_OK;
}

tess_status tess_pickle_parse(const uint8_t *data, size_t bytes, tess_pickle *pickle) {
    *pickle = (tess_pickle){0};
    if (bytes < 2 || bytes > TESS_PICKLE_MAX_BYTES || data[0] != PROTO || data[1] < 2 ||
        data[1] > 5) {
        return malformed("not a pickle of protocol 2 to 5");
    }
    machine m = {.pickle = pickle, .at = data + 2, .end = data + bytes, .copy_budget = bytes};
    tess_status status = TESS_RESERVE(m.stack, m.stack_capacity, 1);
    if (status == TESS_OK) status = run(&m);
    free((void *)m.stack);
    free((void *)m.memo);
    return tess_error_wrap(status, "pickle, at byte %td", m.at - data);
}

void tess_pickle_clear(tess_pickle *pickle) {
    while (pickle->pages) {
        struct tess_pickle_page *next = pickle->pages->next;
        free(pickle->pages);
        pickle->pages = next;
    }
    pickle->root = NULL;
}
