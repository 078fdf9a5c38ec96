/* Small values and aliases in a safetensors file's metadata. */
#include "checkpoint/foreign/safetensors/safetensors.h"

#include <math.h>
#include <stdlib.h>

#define METADATA_PREFIX "metadata/"

static const char hex_digits[] = "0123456789abcdef";

/* Keys that describe the file itself, and so are not carried to another. */
static bool is_structural(const char *key) {
    return strcmp(key, "format") == 0 || strcmp(key, TESS_SAFETENSORS_NOTES) == 0 ||
           tess_starts_with(key, "DCP_");
}

static tess_status from_hex(const char *text, uint8_t **data, int64_t *bytes) {
    const size_t length = strlen(text);
    if (length % 2 || strspn(text, hex_digits) != length) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "\"hex\" is not pairs of hexadecimal digits");
    }
    TESS_TRY(TESS_NEW(*data, length / 2 + 1));
    for (size_t i = 0; i < length; i++) {
        (*data)[i / 2] =
            (uint8_t)((*data)[i / 2] << 4 | (strchr(hex_digits, text[i]) - hex_digits));
    }
    *bytes = (int64_t)(length / 2);
    return TESS_OK;
}

/* A value is {"value": integer, real or string}, or {"kind": its number, "hex": its bytes}. */
static tess_status read_value(json_t *json, tess_catalog *catalog) {
    const char *name = NULL, *hex = NULL;
    json_int_t rank = TESS_EVERY_RANK, kind = 0;
    json_t *plain = NULL;
    if (json_unpack(json, "{s:s, s?I, s?o, s?I, s?s}", "name", &name, "rank", &rank, "value",
                    &plain, "kind", &kind, "hex", &hex) != 0) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "a small value in the metadata is malformed");
    }
    tess_value value = {0};
    uint8_t *data = NULL;
    if (json_is_integer(plain)) {
        value = (tess_value){.kind = TESS_VALUE_INT, .integer = json_integer_value(plain)};
    } else if (json_is_real(plain)) {
        value = (tess_value){.kind = TESS_VALUE_FLOAT, .real = json_real_value(plain)};
    } else if (json_is_string(plain)) {
        value = tess_text_value(json_string_value(plain), json_string_length(plain));
    } else if (hex && kind >= TESS_VALUE_FLOAT && kind <= TESS_VALUE_BYTES) {
        TESS_TRY(tess_error_wrap(from_hex(hex, &data, &value.bytes), "value '%s'", name));
        value.data = data;
        if (value.bytes == sizeof value.real) memcpy(&value.real, data, sizeof value.real);
        if (kind != TESS_VALUE_FLOAT || value.bytes == sizeof value.real) {
            value.kind = (tess_value_kind)kind;
        }
    }
    const tess_status status = tess_catalog_add_value(catalog, name, rank, &value);
    free(data);
    return status;
}

static tess_status read_own_notes(const json_t *notes, tess_catalog *catalog) {
    const json_t *values = json_object_get(notes, "values");
    for (size_t i = 0; i < json_array_size(values); i++) {
        TESS_TRY(read_value(json_array_get(values, i), catalog));
    }
    json_t *aliases = json_object_get(notes, "aliases"), *target;
    const char *alias;
    json_object_foreach(aliases, alias, target) {
        TESS_TRY(tess_catalog_add_alias(catalog, alias, json_string_value(target)));
    }
    return TESS_OK;
}

/* safetensors' own save_model records a tied tensor that it leaves out as {its name: the kept one}.
 */
static tess_status read_foreign_key(const tess_safetensors_header *header, const char *key,
                                    const char *text, tess_catalog *catalog) {
    const bool tied = strchr(key, '.') && tess_safetensors_header_has(header, text) &&
                      !tess_safetensors_header_has(header, key);
    char *name = NULL, *target = NULL;
    tess_status status;
    TESS_TRY_GOTO(
        tess_string_format(&name, "%s%s", tied ? TESS_MODEL_PREFIX : METADATA_PREFIX, key));
    if (tied) {
        TESS_TRY_GOTO(tess_string_format(&target, TESS_MODEL_PREFIX "%s", text));
        status = tess_catalog_add_alias(catalog, name, target);
    } else {
        const tess_value value = tess_text_value(text, strlen(text));
        status = tess_catalog_add_value(catalog, name, TESS_EVERY_RANK, &value);
    }
cleanup:
    free(name);
    free(target);
    return status;
}

tess_status tess_safetensors_notes_read(const tess_safetensors_header *header, json_t *seen,
                                        tess_catalog *catalog, json_t **verbatim) {
    const char *key;
    json_t *item;
    json_object_foreach(header->metadata, key, item) {
        if (!json_is_string(item)) {
            return TESS_FAIL(TESS_ERR_CORRUPT, "the metadata '%.200s' is not a string", key);
        }
        if (is_structural(key) || json_object_get(seen, key)) continue;
        TESS_TRY(tess_json_put(seen, key, json_true()));
        TESS_TRY(read_foreign_key(header, key, json_string_value(item), catalog));
    }
    const char *text = json_string_value(json_object_get(header->metadata, TESS_SAFETENSORS_NOTES));
    if (!text) return TESS_OK;
    json_t *notes = NULL;
    TESS_TRY(tess_json_parse(text, strlen(text), JSON_REJECT_DUPLICATES,
                             "the metadata '" TESS_SAFETENSORS_NOTES "'", &notes));
    *verbatim = json_incref(json_object_get(notes, "verbatim"));
    const tess_status status = read_own_notes(notes, catalog);
    json_decref(notes);
    return status;
}

tess_status tess_safetensors_copied_files(const char *folder, const char *name, json_t **files) {
    tess_io_file file = {0};
    tess_safetensors_header header = {0};
    json_t *notes = NULL;
    tess_status status = tess_io_open(folder, name, &file);
    if (status == TESS_OK) status = tess_safetensors_header_read(&file, &header);
    const char *text = json_string_value(json_object_get(header.metadata, TESS_SAFETENSORS_NOTES));
    if (status == TESS_OK && text)
        status = tess_json_parse(text, strlen(text), 0, "the notes", &notes);
    *files = json_incref(json_object_get(notes, "files"));
    json_decref(notes);
    tess_safetensors_header_clear(&header);
    tess_io_close(&file);
    return status == TESS_ERR_MEMORY ? status : TESS_OK;
}

static tess_status put_hex(json_t *json, tess_value_kind kind, const void *data, size_t bytes) {
    TESS_TRY(tess_json_put(json, "kind", json_integer(kind)));
    char *text = NULL;
    TESS_TRY(TESS_NEW(text, 2 * bytes + 1));
    for (size_t i = 0; i < bytes; i++) {
        text[2 * i] = hex_digits[((const uint8_t *)data)[i] >> 4];
        text[2 * i + 1] = hex_digits[((const uint8_t *)data)[i] & 15];
    }
    const tess_status status = tess_json_put(json, "hex", json_string(text));
    free(text);
    return status;
}

tess_status tess_safetensors_notes_put(const tess_stored_value *value, json_t *metadata,
                                       json_t *values) {
    const tess_value *v = &value->value;
    const bool shared = value->rank == TESS_EVERY_RANK;
    const bool text = v->kind == TESS_VALUE_STRING && tess_text_is_utf8(v->data, (size_t)v->bytes);
    if (text && shared && tess_starts_with(value->name, METADATA_PREFIX)) {
        const char *key = value->name + strlen(METADATA_PREFIX);
        if (!is_structural(key)) return tess_json_put(metadata, key, json_string(v->data));
    }
    json_t *json = json_pack("{s:s}", "name", value->name);
    TESS_TRY(tess_json_put(values, NULL, json));
    if (!shared) TESS_TRY(tess_json_put(json, "rank", json_integer(value->rank)));
    if (text) return tess_json_put(json, "value", json_string(v->data));
    if (v->kind == TESS_VALUE_INT) return tess_json_put(json, "value", json_integer(v->integer));
    if (v->kind != TESS_VALUE_FLOAT) return put_hex(json, v->kind, v->data, (size_t)v->bytes);
    if (isfinite(v->real)) return tess_json_put(json, "value", json_real(v->real));
    return put_hex(json, v->kind, &v->real, sizeof v->real);
}
