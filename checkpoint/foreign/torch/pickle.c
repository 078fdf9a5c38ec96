/* The pickle stack machine. Time and memory are linear in the input. */
#include "checkpoint/foreign/torch/pickle.h"

#include "checkpoint/foreign/torch/opcodes.h"
#include "checkpoint/format/text.h"
#include "dtensor/core/util.h"
#include <stdlib.h>

#define PAGE_BYTES (16 << 10)
#define MAX_GLOBAL_BYTES 200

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
    size_t copy_budget; /* bytes and items that calls may still copy */
} machine;

static tess_status malformed(const char *why) {
    return TESS_FAIL(TESS_ERR_CORRUPT, "%s", why);
}

static tess_status truncated(machine *m) {
    m->pickle->truncated = true;
    return malformed("truncated");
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
    if (bytes > (uint64_t)(m->end - m->at)) return truncated(m);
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

static tess_status discard(machine *m, size_t count) {
    tess_pickled **nodes = NULL;
    return pop_items(m, &count, &nodes);
}

static tess_status push_integer(machine *m, size_t bytes, bool is_signed) {
    uint64_t value = 0;
    TESS_TRY(take_unsigned(m, bytes, &value));
    if (bytes > 8) return push_new(m, (tess_pickled){.kind = TESS_PICKLED_HUGE});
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
    if (strlen(text) != bytes) return malformed("the name of a type has a NUL");
    return push_new(
        m, (tess_pickled){.kind = TESS_PICKLED_GLOBAL, .count = (uint32_t)bytes, .text = text});
}

static tess_status global_from_lines(machine *m) {
    const uint8_t *module = m->at, *first = memchr(module, '\n', (size_t)(m->end - module));
    const uint8_t *second = first ? memchr(first + 1, '\n', (size_t)(m->end - first - 1)) : NULL;
    if (!second) return truncated(m);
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

static tess_status append(machine *m, tess_pickled *container, tess_pickled **nodes, size_t count) {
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

static tess_status extend(machine *m, tess_pickled_kind kind, size_t count) {
    tess_pickled **nodes = NULL, *container = NULL;
    TESS_TRY(pop_items(m, &count, &nodes));
    TESS_TRY(top(m, &container));
    /* An object that takes items is of a subclass, such as defaultdict. */
    if (container->kind == TESS_PICKLED_OBJECT) *container = (tess_pickled){.kind = kind};
    if (container->kind != kind || (kind == TESS_PICKLED_DICT && count % 2)) {
        return malformed("items do not fit their container");
    }
    return append(m, container, nodes, count);
}

/* Python 2 gives an OrderedDict its items as a list of pairs. */
static tess_status push_pairs(machine *m, const tess_pickled *pairs) {
    tess_pickled dict = {.kind = TESS_PICKLED_DICT};
    for (int64_t i = 0; i < tess_pickled_length(pairs); i++) {
        if (tess_pickled_length(pairs->items[i]) != 2 || m->copy_budget == 0)
            return malformed("items do not fit their container");
        m->copy_budget--;
        TESS_TRY(append(m, &dict, pairs->items[i]->items, 2));
    }
    return push_new(m, dict);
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

static bool is_builtin(const char *global, const char *name) {
    return (tess_starts_with(global, "builtins.") || tess_starts_with(global, "__builtin__.")) &&
           strcmp(strchr(global, '.') + 1, name) == 0;
}

static tess_status record_call(machine *m, uint64_t operation) {
    tess_pickled **nodes = NULL;
    TESS_TRY(pop(m, operation == NEWOBJ_EX ? 3 : 2, &nodes));
    /* What is called may come from a call itself, as from getattr. */
    tess_pickled *call[3] = {nodes[0]->kind == TESS_PICKLED_OBJECT ? nodes[0]->items[0] : nodes[0],
                             nodes[1], NULL};
    if (call[0]->kind != TESS_PICKLED_GLOBAL || call[1]->kind != TESS_PICKLED_TUPLE) {
        return malformed("a call lacks its type or its arguments");
    }
    const char *name = call[0]->text;
    tess_pickled *first = call[1]->count ? call[1]->items[0] : NULL;
    if (first && (strcmp(name, "torch.Size") == 0 || is_builtin(name, "set")))
        return push(m, first);
    if (!first && is_builtin(name, "bytes"))
        return push_new(m, (tess_pickled){.kind = TESS_PICKLED_BYTES, .text = ""});
    if (strcmp(name, "_codecs.encode") == 0) return push_latin1(m, first);
    if (strcmp(name, "collections.OrderedDict") == 0) return push_pairs(m, first);
    if (operation == REDUCE && !m->pickle->odd_call && !tess_pickle_expects_call(name))
        m->pickle->odd_call = name;
    return push_items(m, TESS_PICKLED_OBJECT, call, 3);
}

static tess_status record_state(machine *m) {
    tess_pickled **state = NULL, *object = NULL;
    TESS_TRY(pop(m, 1, &state));
    TESS_TRY(top(m, &object));
    if (object->kind == TESS_PICKLED_DICT || object->kind == TESS_PICKLED_LIST)
        return TESS_OK; /* a subclass's attributes */
    if (object->kind != TESS_PICKLED_OBJECT) return malformed("state is given to a plain value");
    object->items[2] = state[0];
    return TESS_OK;
}

/* An id stands for what it refers to. torch.save's old format has ("module", class, ...) for a
 * class. */
static tess_status record_persistent(machine *m) {
    tess_pickled *id = NULL;
    TESS_TRY(top(m, &id));
    const char *kind = tess_pickled_string(tess_pickled_item(id, 0));
    if (kind && strcmp(kind, "module") == 0 && id->count > 1) m->stack[m->depth - 1] = id->items[1];
    return append(m, &m->pickle->persistent, &id, 1);
}

/* Python numbers its memo densely, and Python 2 from 1. */
static tess_status remember(machine *m, size_t index_bytes) {
    uint64_t index = m->memo_count;
    if (index_bytes) TESS_TRY(take_unsigned(m, index_bytes, &index));
    if (index > m->memo_count + (m->memo_count == 0)) return malformed("the memo has a gap");
    TESS_TRY(TESS_RESERVE(m->memo, m->memo_capacity, index + 1));
    TESS_TRY(top(m, &m->memo[index]));
    if (index >= m->memo_count) m->memo_count = index + 1;
    return TESS_OK;
}

static tess_status recall(machine *m, size_t index_bytes) {
    uint64_t index = 0;
    TESS_TRY(take_unsigned(m, index_bytes, &index));
    if (index >= m->memo_count || !m->memo[index]) return malformed("a reference leads nowhere");
    return push(m, m->memo[index]);
}

static tess_status step(machine *m, uint64_t operation) {
    uint64_t argument = 0;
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
    case LONG1:
    case LONG4:
        TESS_TRY(take_unsigned(m, operation == LONG1 ? 1 : 4, &argument));
        return push_integer(m, argument, true);
    case BINFLOAT: return push_float(m);
    case SHORT_BINSTRING:
    case SHORT_BINUNICODE: return push_text(m, TESS_PICKLED_STRING, 1);
    case BINSTRING:
    case BINUNICODE: return push_text(m, TESS_PICKLED_STRING, 4);
    case SHORT_BINBYTES: return push_text(m, TESS_PICKLED_BYTES, 1);
    case BINBYTES: return push_text(m, TESS_PICKLED_BYTES, 4);
    case BYTEARRAY8: return push_text(m, TESS_PICKLED_BYTES, 8);
    case GLOBAL: return global_from_lines(m);
    case STACK_GLOBAL: return global_from_stack(m);
    case EMPTY_TUPLE: return push_new(m, (tess_pickled){.kind = TESS_PICKLED_TUPLE});
    case TUPLE1:
    case TUPLE2:
    case TUPLE3: return push_tuple(m, operation - TUPLE1 + 1);
    case FROZENSET:
    case TUPLE: return push_tuple(m, TO_MARK);
    case EMPTY_SET:
    case EMPTY_LIST: return push_new(m, (tess_pickled){.kind = TESS_PICKLED_LIST});
    case APPEND: return extend(m, TESS_PICKLED_LIST, 1);
    case ADDITEMS:
    case APPENDS: return extend(m, TESS_PICKLED_LIST, TO_MARK);
    case EMPTY_DICT: return push_new(m, (tess_pickled){.kind = TESS_PICKLED_DICT});
    case SETITEM: return extend(m, TESS_PICKLED_DICT, 2);
    case SETITEMS: return extend(m, TESS_PICKLED_DICT, TO_MARK);
    case REDUCE:
    case NEWOBJ:
    case NEWOBJ_EX: return record_call(m, operation);
    case POP:
    case POP_MARK: return discard(m, operation == POP ? 1 : TO_MARK);
    case BUILD: return record_state(m);
    case BINPERSID: return record_persistent(m);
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
    *pickle = (tess_pickle){.persistent.kind = TESS_PICKLED_LIST};
    if (bytes < 2 || bytes > TESS_PICKLE_MAX_BYTES || data[0] != PROTO || data[1] < 2 ||
        data[1] > 5) {
        return malformed("not a pickle of protocol 2 to 5");
    }
    machine m = {.pickle = pickle, .at = data + 2, .end = data + bytes, .copy_budget = bytes};
    tess_status status = TESS_RESERVE(m.stack, m.stack_capacity, 1);
    if (status == TESS_OK) status = run(&m);
    pickle->bytes = (size_t)(m.at - data);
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
