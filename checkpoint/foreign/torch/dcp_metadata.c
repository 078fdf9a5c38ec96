#include "checkpoint/foreign/torch/dcp_metadata.h"

#include "checkpoint/format/text.h"
#include <stdio.h>
#include <stdlib.h>

#define CLASS(name) "torch.distributed.checkpoint.metadata\n" name "\n"
#define GROUPS "optim/param_groups/"
#define FLUSH_BYTES (1 << 16)

typedef struct dcp_key {
    char text[TESS_FILE_MAX_NAME_BYTES + 32];
} dcp_key;

/* The levels of a path, joined by dots. */
static dcp_key key_of(const char *path) {
    dcp_key key;
    snprintf(key.text, sizeof key.text, "%s", path);
    for (char *slash = key.text; (slash = strchr(slash, '/'));) *slash = '.';
    return key;
}

tess_status tess_dcp_path(const char *name, int64_t rank, char **path) {
    if (!tess_text_is_utf8(name, strlen(name)))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "DCP needs UTF-8 names, which '%s' is not", name);
    if (rank != TESS_EVERY_RANK) return tess_string_format(path, "%s/rank_%" PRId64, name, rank);
    const char *rest = tess_starts_with(name, "optim/") ? name + strlen("optim/") : "";
    if (!strchr(rest, '/') || tess_starts_with(name, GROUPS)) return tess_string_copy(name, path);
    return tess_string_format(path, "optim/state/%s", rest);
}

tess_status tess_dcp_check_entries(const tess_dcp_entry *entries, int64_t count) {
    json_t *keys = json_object();
    tess_status status = TESS_OK;
    for (int64_t i = 0; i < count && status == TESS_OK; i++) {
        const dcp_key key = key_of(entries[i].path);
        status =
            json_object_get(keys, key.text)
                ? TESS_FAIL(TESS_ERR_ARGUMENT, "two entries would have DCP's key '%s'", key.text)
                : tess_json_put(keys, key.text, json_null());
    }
    json_decref(keys);
    return status;
}

/* An object's attributes go between these two, as names and values in turn. */
static void begin_object(tess_pickler *p, const char *global) {
    tess_put_word(p, global);
    tess_put_raw(p, (const uint8_t[]){EMPTY_TUPLE, NEWOBJ, EMPTY_DICT, MARK}, 4);
}

static void end_object(tess_pickler *p) {
    tess_put_raw(p, (const uint8_t[]){SETITEMS, BUILD}, 2);
}

static void end_call(tess_pickler *p) {
    tess_put_raw(p, (const uint8_t[]){TUPLE1, REDUCE}, 2);
}

static void put_size(tess_pickler *p, const char *field, const tess_shape *size) {
    tess_put_word(p, field);
    tess_put_word(p, "torch\nSize\n");
    tess_put_tuple(p, size);
    end_call(p);
}

static void put_key(tess_pickler *p, const tess_dcp_entry *entry) {
    const dcp_key key = key_of(entry->path);
    tess_put_text(p, BINUNICODE, key.text, strlen(key.text));
}

static tess_shape start_of(const tess_dcp_item *item, const tess_dcp_place *place) {
    return (tess_shape){item->shape.ndim, {place->first_row}};
}

/* Its state is (dtype, layout, requires_grad, memory format, pin_memory). */
static void put_properties(tess_pickler *p, const tess_torch_type *type) {
    tess_put_word(p, CLASS("TensorProperties"));
    tess_put_raw(p, (const uint8_t[]){EMPTY_TUPLE, NEWOBJ, MARK}, 3);
    tess_put_dtype(p, type);
    tess_put_word(p, "torch.serialization\n_get_layout\n");
    tess_put_word(p, "torch.strided");
    end_call(p);
    tess_put_op(p, NEWFALSE);
    tess_put_word(p, CLASS("_MEM_FORMAT_ENCODING"));
    tess_put_int(p, 0);
    end_call(p);
    tess_put_raw(p, (const uint8_t[]){NEWFALSE, TUPLE, BUILD}, 3);
}

static void put_description(tess_pickler *p, const tess_dcp_entry *entry,
                            const tess_dcp_place *places) {
    const tess_dcp_item *item = entry->item;
    put_key(p, entry);
    begin_object(p, item->type ? CLASS("TensorStorageMetadata") : CLASS("BytesStorageMetadata"));
    if (item->type) {
        tess_put_word(p, "properties");
        put_properties(p, item->type);
        put_size(p, "size", &item->shape);
        tess_put_word(p, "chunks");
        tess_put_op(p, EMPTY_LIST);
    }
    for (int64_t i = 0; item->type && i < item->count; i++) {
        tess_shape start = start_of(item, &places[i]), size = item->shape;
        size.dims[0] = places[i].rows;
        begin_object(p, CLASS("ChunkStorageMetadata"));
        put_size(p, "offsets", &start);
        put_size(p, "sizes", &size);
        end_object(p);
        tess_put_op(p, APPEND);
    }
    end_object(p);
    tess_put_op(p, SETITEM);
}

/* The planner's record of the levels that a key joins. */
static void put_levels(tess_pickler *p, const tess_dcp_entry *entry, const tess_dcp_place *places) {
    (void)places;
    put_key(p, entry);
    tess_put_op(p, MARK);
    const int64_t group = tess_number_after(entry->path, GROUPS);
    for (const char *level = entry->path; level;) {
        const bool is_weight =
            level == entry->path + strlen("model/") && tess_starts_with(entry->path, "model/");
        const size_t bytes = is_weight ? strlen(level) : strcspn(level, "/");
        if (group >= 0 && level == entry->path + strlen(GROUPS)) {
            tess_put_int(p, group);
        } else {
            tess_put_text(p, BINUNICODE, level, bytes);
        }
        level = level[bytes] ? level + bytes + 1 : NULL;
    }
    tess_put_raw(p, (const uint8_t[]){TUPLE, SETITEM}, 2);
}

static void put_places(tess_pickler *p, const tess_dcp_entry *entry, const tess_dcp_place *places) {
    for (const tess_dcp_place *place = places; place < places + entry->item->count; place++) {
        const tess_shape start = start_of(entry->item, place);
        begin_object(p, CLASS("MetadataIndex"));
        tess_put_word(p, "fqn");
        put_key(p, entry);
        if (entry->item->type) put_size(p, "offset", &start);
        end_object(p);
        char file[48];
        const int bytes = snprintf(file, sizeof file, TESS_DCP_FILE, place->file);
        begin_object(p, "torch.distributed.checkpoint.filesystem\n_StorageInfo\n");
        tess_put_word(p, "relative_path");
        tess_put_text(p, BINUNICODE, file, (size_t)bytes);
        tess_put_word(p, "offset");
        tess_put_int(p, place->position);
        tess_put_word(p, "length");
        tess_put_int(p, place->bytes);
        end_object(p);
        tess_put_op(p, SETITEM);
    }
}

static void flush(tess_pickler *p, const tess_io_file *file, int64_t *position) {
    if (p->status == TESS_OK)
        p->status = tess_io_write(file, p->data, (int64_t)p->bytes, *position);
    *position += (int64_t)p->bytes;
    p->bytes = 0;
}

tess_status tess_dcp_write_metadata(const tess_io_file *file, const tess_dcp_entry *entries,
                                    int64_t count, const tess_dcp_place *places) {
    static const struct {
        const char *name;
        void (*put)(tess_pickler *p, const tess_dcp_entry *entry, const tess_dcp_place *places);
    } dicts[] = {{"state_dict_metadata", put_description},
                 {"planner_data", put_levels},
                 {"storage_data", put_places}};
    tess_pickler p = {0};
    int64_t position = 0;
    tess_put_start(&p, 2);
    begin_object(&p, CLASS("Metadata"));
    for (size_t d = 0; d < TESS_COUNT_OF(dicts); d++) {
        tess_put_word(&p, dicts[d].name);
        tess_put_op(&p, EMPTY_DICT);
        for (int64_t i = 0; i < count; i++) {
            dicts[d].put(&p, &entries[i], places + entries[i].item->first);
            if (p.bytes > FLUSH_BYTES) flush(&p, file, &position);
        }
    }
    tess_put_word(&p, "version");
    tess_put_word(&p, "1.0.0");
    end_object(&p);
    tess_put_op(&p, STOP);
    flush(&p, file, &position);
    free(p.data);
    return p.status;
}
