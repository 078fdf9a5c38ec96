#include "checkpoint/foreign/torch/pickler.h"

#include "checkpoint/format/text.h"
#include "dtensor/core/util.h"
#include <fnmatch.h>
#include <stdlib.h>
#include <tessera/layout.h>
#include <zlib.h>

void tess_put_raw(tess_pickler *p, const void *data, size_t bytes) {
    if (p->status == TESS_OK) p->status = TESS_RESERVE(p->data, p->capacity, p->bytes + bytes);
    if (p->status != TESS_OK || !bytes) return;
    memcpy(p->data + p->bytes, data, bytes);
    p->bytes += bytes;
}

void tess_put_number(tess_pickler *p, uint64_t value, size_t bytes) {
    uint8_t little[8];
    for (size_t i = 0; i < sizeof little; i++) little[i] = (uint8_t)(value >> (8 * i));
    tess_put_raw(p, little, bytes);
}

void tess_put_op(tess_pickler *p, int operation) {
    tess_put_number(p, (uint64_t)operation, 1);
}

void tess_put_start(tess_pickler *p, int protocol) {
    p->bytes = p->memo_count = 0;
    tess_put_op(p, PROTO);
    tess_put_op(p, protocol);
}

void tess_put_int(tess_pickler *p, int64_t value) {
    const bool small = value >= 0 && value < 256, wide = value < INT32_MIN || value > INT32_MAX;
    tess_put_op(p, small ? BININT1 : wide ? LONG1 : BININT);
    if (wide) tess_put_op(p, 8);
    tess_put_number(p, (uint64_t)value, small ? 1 : wide ? 8 : 4);
}

static void put_real(tess_pickler *p, double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    tess_put_op(p, BINFLOAT);
    tess_put_number(p, __builtin_bswap64(bits), 8);
}

void tess_put_text(tess_pickler *p, int operation, const void *data, size_t bytes) {
    tess_put_op(p, operation);
    tess_put_number(p, bytes, 4);
    tess_put_raw(p, data, bytes);
}

void tess_put_word(tess_pickler *p, const char *word) {
    int index = 0;
    while (index < p->memo_count && p->memo[index] != word) index++;
    if (index < p->memo_count) {
        tess_put_number(p, BINGET | index << 8, 2);
        return;
    }
    if (strchr(word, '\n')) {
        tess_put_op(p, GLOBAL);
        tess_put_raw(p, word, strlen(word));
    } else {
        tess_put_text(p, BINUNICODE, word, strlen(word));
    }
    if (index == TESS_PICKLER_MEMO) return;
    p->memo[p->memo_count++] = word;
    tess_put_number(p, BINPUT | index << 8, 2);
}

void tess_put_tuple(tess_pickler *p, const tess_shape *numbers) {
    tess_put_op(p, MARK);
    for (int64_t d = 0; d < numbers->ndim; d++) tess_put_int(p, numbers->dims[d]);
    tess_put_op(p, TUPLE);
}

void tess_put_dtype(tess_pickler *p, const tess_torch_type *type) {
    tess_put_op(p, GLOBAL);
    tess_put_raw(p, "torch\n", 6);
    tess_put_raw(p, type->name, strlen(type->name));
    tess_put_op(p, '\n');
}

void tess_pickle_tensor(tess_pickler *p, const tess_torch_type *type, const tess_shape *shape,
                        int64_t bytes) {
    tess_shape strides = {.ndim = shape->ndim};
    memcpy(strides.dims, tess_box_whole(shape).stride, sizeof strides.dims);
    tess_put_start(p, 2);
    tess_put_word(p, "torch._utils\n_rebuild_tensor_v3\n");
    tess_put_op(p, MARK);
    tess_put_op(p, MARK);
    tess_put_word(p, "storage");
    tess_put_word(p, "torch.storage\nUntypedStorage\n");
    tess_put_word(p, "0");
    tess_put_word(p, "cpu");
    tess_put_int(p, bytes);
    tess_put_op(p, TUPLE);
    tess_put_op(p, BINPERSID);
    tess_put_int(p, 0);
    tess_put_tuple(p, shape);
    tess_put_tuple(p, &strides);
    tess_put_op(p, NEWFALSE);
    tess_put_word(p, "collections\nOrderedDict\n");
    tess_put_op(p, EMPTY_TUPLE);
    tess_put_op(p, REDUCE);
    tess_put_dtype(p, type);
    tess_put_op(p, TUPLE);
    tess_put_op(p, REDUCE);
    tess_put_op(p, STOP);
}

static void put_json(tess_pickler *p, json_t *json, bool as_tuple) {
    const char *key;
    json_t *item;
    switch (json_typeof(json)) {
    case JSON_NULL: tess_put_op(p, NONE); break;
    case JSON_TRUE: tess_put_op(p, NEWTRUE); break;
    case JSON_FALSE: tess_put_op(p, NEWFALSE); break;
    case JSON_INTEGER: tess_put_int(p, json_integer_value(json)); break;
    case JSON_REAL: put_real(p, json_real_value(json)); break;
    case JSON_STRING:
        tess_put_text(p, BINUNICODE, json_string_value(json), json_string_length(json));
        break;
    case JSON_ARRAY:
        if (!as_tuple) tess_put_op(p, EMPTY_LIST);
        tess_put_op(p, MARK);
        for (size_t i = 0; i < json_array_size(json); i++)
            put_json(p, json_array_get(json, i), false);
        tess_put_op(p, as_tuple ? TUPLE : APPENDS);
        break;
    case JSON_OBJECT:
        tess_put_op(p, EMPTY_DICT);
        json_object_foreach(json, key, item) {
            tess_put_text(p, BINUNICODE, key, strlen(key));
            put_json(p, item, false);
            tess_put_op(p, SETITEM);
        }
        break;
    }
}

/* Text that is just what the readers make of None or a list becomes that again. */
static void put_string(tess_pickler *p, const char *name, const char *text, size_t bytes) {
    json_t *json = NULL;
    char *again = NULL;
    if (strcmp(text, "null") == 0) {
        tess_put_op(p, NONE);
        return;
    }
    if (*text == '[' && !tess_starts_with(name, "metadata/"))
        json = json_loadb(text, bytes, 0, NULL);
    if (json && p->status == TESS_OK) p->status = tess_json_format(json, 0, &again);
    if (again && strcmp(again, text) == 0) {
        put_json(p, json, tess_ends_with(name, "/betas"));
    } else {
        tess_put_text(p, tess_text_is_utf8(text, bytes) ? BINUNICODE : BINBYTES, text, bytes);
    }
    free(again);
    json_decref(json);
}

/* PyTorch's fused optimizers refuse an integer for these. */
static bool is_switch(const char *name) {
    return fnmatch("optim/param_groups/*/@(amsgrad|capturable|centered|decoupled_weight_decay|"
                   "differentiable|foreach|fused|maximize|nesterov)",
                   name, FNM_EXTMATCH) == 0;
}

void tess_pickle_value(tess_pickler *p, const char *name, const tess_value *value) {
    tess_put_start(p, 3);
    if (value->kind == TESS_VALUE_INT && is_switch(name)) {
        tess_put_op(p, value->integer ? NEWTRUE : NEWFALSE);
    } else if (value->kind == TESS_VALUE_INT) {
        tess_put_int(p, value->integer);
    } else if (value->kind == TESS_VALUE_FLOAT) {
        put_real(p, value->real);
    } else if (value->kind == TESS_VALUE_STRING) {
        put_string(p, name, value->data, (size_t)value->bytes);
    } else {
        tess_put_text(p, BINBYTES, value->data, (size_t)value->bytes);
    }
    tess_put_op(p, STOP);
}

/* Archives are always zip64 (APPNOTE.TXT, 4.3 and 4.5.3). Sizes and checksums follow each record
 * in a descriptor, so that the storage streams. */
enum {
    RECORDS = 4,
    ZIP64 = 45,
    HAS_DESCRIPTOR = 8,
    FIRST_DAY = 0x21,
    LOCAL_BYTES = 50,
    DESCRIPTOR_BYTES = 24
};

typedef struct record {
    const char *name;
    const void *data; /* NULL for the storage, which comes last */
    uint64_t bytes;
    uint32_t crc;
} record;

static void list_records(const tess_pickler *pickle, record records[RECORDS]) {
    records[0] = (record){"archive/data.pkl", pickle->data, pickle->bytes, 0};
    records[1] = (record){"archive/byteorder", "little", 6, 0};
    records[2] = (record){"archive/version", "3\n", 2, 0};
    records[3] = (record){.name = "archive/data/0"};
    for (int i = 0; i < RECORDS - 1; i++)
        records[i].crc = (uint32_t)crc32_z(0, records[i].data, records[i].bytes);
}

/* The fields that a record's two headers share. */
static void put_common(tess_pickler *p, const record *r, uint32_t crc, uint64_t extra_bytes) {
    tess_put_number(p, ZIP64, 2);
    tess_put_number(p, HAS_DESCRIPTOR, 2);
    tess_put_number(p, 0, 4); /* not compressed; midnight */
    tess_put_number(p, FIRST_DAY, 2);
    tess_put_number(p, crc, 4);
    tess_put_number(p, UINT64_MAX, 8); /* both sizes are in the extra data */
    tess_put_number(p, strlen(r->name), 2);
    tess_put_number(p, 4 + extra_bytes, 2);
}

static void put_name_and_sizes(tess_pickler *p, const record *r, uint64_t extra_bytes,
                               uint64_t bytes) {
    tess_put_raw(p, r->name, strlen(r->name));
    tess_put_number(p, 1, 2);
    tess_put_number(p, extra_bytes, 2);
    for (int i = 0; i < 2; i++) tess_put_number(p, bytes, 8);
}

static void put_descriptor(tess_pickler *p, const record *r) {
    tess_put_raw(p, "PK\7\10", 4);
    tess_put_number(p, r->crc, 4);
    for (int i = 0; i < 2; i++) tess_put_number(p, r->bytes, 8);
}

void tess_archive_head(tess_pickler *p, const tess_pickler *pickle) {
    record records[RECORDS];
    list_records(pickle, records);
    p->bytes = 0;
    if (p->status == TESS_OK) p->status = pickle->status;
    for (const record *r = records; r < records + RECORDS; r++) {
        tess_put_raw(p, "PK\3\4", 4);
        put_common(p, r, 0, 16);
        put_name_and_sizes(p, r, 16, 0);
        if (!r->data) break;
        tess_put_raw(p, r->data, r->bytes);
        put_descriptor(p, r);
    }
}

static void put_end(tess_pickler *p, uint64_t directory, uint64_t directory_bytes) {
    tess_put_raw(p, "PK\6\6", 4);
    tess_put_number(p, 44, 8);
    for (int i = 0; i < 2; i++) tess_put_number(p, ZIP64, 2);
    tess_put_number(p, 0, 8); /* disks */
    for (int i = 0; i < 2; i++) tess_put_number(p, RECORDS, 8);
    tess_put_number(p, directory_bytes, 8);
    tess_put_number(p, directory, 8);
    tess_put_raw(p, "PK\6\7\0\0\0\0", 8);
    tess_put_number(p, directory + directory_bytes, 8);
    tess_put_number(p, 1, 4);
    tess_put_raw(p, "PK\5\6\0\0\0\0", 8);
    for (int i = 0; i < 2; i++) tess_put_number(p, RECORDS, 2);
    tess_put_number(p, directory_bytes, 4);
    tess_put_number(p, directory < UINT32_MAX ? directory : UINT32_MAX, 4);
    tess_put_number(p, 0, 2);
}

void tess_archive_tail(tess_pickler *p, const tess_pickler *pickle, int64_t storage_bytes,
                       uint32_t storage_crc) {
    record records[RECORDS];
    list_records(pickle, records);
    records[RECORDS - 1].bytes = (uint64_t)storage_bytes;
    records[RECORDS - 1].crc = storage_crc;
    p->bytes = 0;
    put_descriptor(p, &records[RECORDS - 1]);
    uint64_t offset = 0;
    for (const record *r = records; r < records + RECORDS; r++) {
        tess_put_raw(p, "PK\1\2", 4);
        tess_put_number(p, ZIP64, 2);
        put_common(p, r, r->crc, 24);
        tess_put_number(p, 0, 2); /* no comment */
        tess_put_number(p, 0, 8); /* the disk, and attributes */
        tess_put_number(p, UINT32_MAX, 4);
        put_name_and_sizes(p, r, 24, r->bytes);
        tess_put_number(p, offset, 8);
        offset += LOCAL_BYTES + strlen(r->name) + r->bytes + DESCRIPTOR_BYTES;
    }
    put_end(p, offset, p->bytes - DESCRIPTOR_BYTES);
}
