/* The old format is five pickles: a magic number, a version, facts about the machine, the object,
 * and the keys of its storages. Each storage follows as a 64-bit count and that many elements. */
#include "checkpoint/foreign/torch/torch_file.h"

#include "checkpoint/format/text.h"
#include <stdlib.h>

#define OLD_MAGIC "\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19"
#define FIRST_READ_BYTES (1 << 16)

static bool is_zip(const tess_file_head *head) {
    /* These bytes are also a possible length of a safetensors header. */
    return tess_starts_with(head->text, "PK\3\4") && head->text[8] != '{';
}

bool tess_torch_file_starts(const tess_file_head *head) {
    return is_zip(head) || memmem(head->text, sizeof head->text, OLD_MAGIC, strlen(OLD_MAGIC));
}

/* Only parsing tells where a pickle ends, so this reads more until it does. */
static tess_status next_pickle(const tess_io_file *file, int64_t *at, tess_pickle *pickle) {
    const int64_t most = tess_min(file->bytes - *at, TESS_PICKLE_MAX_BYTES);
    for (int64_t wanted = FIRST_READ_BYTES;; wanted *= 2) {
        const int64_t bytes = tess_min(wanted, most);
        uint8_t *data = NULL;
        tess_pickle_clear(pickle);
        TESS_TRY(TESS_NEW(data, bytes + 1));
        tess_status status = tess_io_read(file, data, bytes, *at);
        if (status == TESS_OK) status = tess_pickle_parse(data, (size_t)bytes, pickle);
        free(data);
        if (status == TESS_OK) *at += (int64_t)pickle->bytes;
        if (status == TESS_OK || !pickle->truncated || bytes == most) return status;
    }
}

/* Maps each storage's key to the size of its elements. */
static tess_status list_item_bytes(const tess_pickled *ids, json_t *item_bytes) {
    for (uint32_t i = 0; i < ids->count; i++) {
        const char *kind = tess_pickled_string(tess_pickled_item(ids->items[i], 0));
        const tess_pickled *global = tess_pickled_item(ids->items[i], 1);
        const char *key = tess_pickled_string(tess_pickled_item(ids->items[i], 2));
        if (!kind || strcmp(kind, "storage") != 0 || !key || !tess_text_is_utf8(key, strlen(key)) ||
            !tess_pickled_is(global, TESS_PICKLED_GLOBAL))
            continue;
        const tess_torch_type *type = tess_pickled_type(global);
        if (!type && !tess_ends_with(global->text, ".UntypedStorage"))
            return TESS_FAIL(TESS_ERR_UNSUPPORTED, "%s is unsupported in torch.save's old format",
                             global->text);
        TESS_TRY(tess_json_put(
            item_bytes, key,
            json_integer(type ? (int64_t)tess_dtype_bytes(type->dtype) << type->paired : 1)));
    }
    return TESS_OK;
}

static tess_status locate_storages(const tess_io_file *file, int64_t at, const tess_pickled *keys,
                                   const json_t *item_bytes, json_t *storages) {
    for (int64_t i = 0; i < tess_pickled_length(keys); i++) {
        const char *key = tess_pickled_string(keys->items[i]);
        const int64_t size = json_integer_value(json_object_get(item_bytes, key));
        if (!size) return TESS_FAIL(TESS_ERR_CORRUPT, "a storage belongs to no tensor");
        uint8_t word[8];
        TESS_TRY(tess_io_read(file, word, sizeof word, at));
        at += sizeof word;
        const uint64_t count = tess_little_endian(word, sizeof word);
        if (count > (uint64_t)((file->bytes - at) / size))
            return TESS_FAIL(TESS_ERR_CORRUPT,
                             "truncated: the storage at byte %" PRId64 " ends past the file", at);
        const int64_t bytes = (int64_t)count * size;
        TESS_TRY(
            tess_json_put(storages, key, json_pack("[II]", (json_int_t)at, (json_int_t)bytes)));
        at += bytes;
    }
    return TESS_OK;
}

static tess_status open_old(const tess_io_file *file, tess_torch_file *out) {
    json_t *item_bytes = json_object();
    tess_pickle other = {0};
    int64_t at = 0;
    tess_status status;
    out->storages = json_object();
    for (int i = 0; i < 3; i++) TESS_TRY_GOTO(next_pickle(file, &at, &other));
    TESS_TRY_GOTO(next_pickle(file, &at, &out->pickle));
    TESS_TRY_GOTO(next_pickle(file, &at, &other));
    TESS_TRY_GOTO(list_item_bytes(&out->pickle.persistent, item_bytes));
    status = locate_storages(file, at, other.root, item_bytes, out->storages);
cleanup:
    tess_pickle_clear(&other);
    json_decref(item_bytes);
    return status;
}

tess_status tess_torch_file_open(const tess_io_file *file, tess_torch_file *out) {
    *out = (tess_torch_file){0};
    tess_file_head head;
    TESS_TRY(tess_file_head_read(file, &head));
    if (!tess_torch_file_starts(&head)) return tess_file_head_refuse(&head, file->bytes);
    if (!is_zip(&head)) return open_old(file, out);
    TESS_TRY(tess_zip_open(file, 0, file->bytes, &out->zip));
    tess_zip_record record;
    if (tess_zip_find(&out->zip, "data.pkl", &record) == TESS_ERR_NOT_FOUND) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "this zip archive is not torch.save's, and so is unsupported");
    }
    if (tess_zip_find(&out->zip, "constants.pkl", &record) != TESS_ERR_NOT_FOUND)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "this is TorchScript, which is unsupported; save its state_dict()");
    return tess_torch_read_pickle(&out->zip, TESS_PICKLE_MAX_BYTES, &out->pickle);
}

void tess_torch_file_close(tess_torch_file *file) {
    tess_pickle_clear(&file->pickle);
    tess_zip_close(&file->zip);
    json_decref(file->storages);
}

tess_status tess_torch_file_storage(const tess_torch_file *file, const char *key,
                                    tess_zip_record *storage) {
    if (file->zip.file) return tess_torch_find_storage(&file->zip, key, storage);
    const json_t *place = json_object_get(file->storages, key);
    *storage = (tess_zip_record){.position = json_integer_value(json_array_get(place, 0)),
                                 .bytes = json_integer_value(json_array_get(place, 1))};
    return place ? TESS_OK : TESS_FAIL(TESS_ERR_CORRUPT, "its storage is missing");
}
