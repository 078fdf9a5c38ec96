#include "checkpoint/foreign/safetensors/safetensors.h"

#include "checkpoint/format/weight_files.h"
#include <stdlib.h>

#define METADATA "__metadata__"

/* In the order that the reference implementation lays them out. */
static const struct {
    const char *name;
    tess_foreign_type type;
    int64_t packed_bits; /* of an element, if under 8 */
} dtypes[] = {{"U64", {TESS_U64}},
              {"I64", {TESS_I64}},
              {"F64", {TESS_F64}},
              {"C64", {TESS_U64, "complex64"}},
              {"F32", {TESS_F32}},
              {"U32", {TESS_U32}},
              {"I32", {TESS_I32}},
              {"BF16", {TESS_BF16}},
              {"F16", {TESS_F16}},
              {"U16", {TESS_U16}},
              {"I16", {TESS_I16}},
              {"F8_E5M2FNUZ", {TESS_U8, "float8_e5m2fnuz"}},
              {"F8_E4M3FNUZ", {TESS_U8, "float8_e4m3fnuz"}},
              {"F8_E8M0", {TESS_U8, "float8_e8m0fnu"}},
              {"F8_E4M3", {TESS_F8_E4M3}},
              {"F8_E5M2", {TESS_F8_E5M2}},
              {"I8", {TESS_I8}},
              {"U8", {TESS_U8}},
              {"F6_E3M2", {TESS_U8, "float6_e3m2fn"}, 6},
              {"F6_E2M3", {TESS_U8, "float6_e2m3fn"}, 6},
              {"F4", {TESS_U8, "float4_e2m1fn_x2"}, 4},
              {"BOOL", {TESS_BOOL}}};

static size_t place_of(tess_foreign_type type) {
    size_t i = 0;
    while (i + 1 < TESS_COUNT_OF(dtypes) &&
           (dtypes[i].type.dtype != type.dtype || dtypes[i].type.opaque != type.opaque))
        i++;
    return i;
}

tess_foreign_type tess_safetensors_opaque_type(const char *name) {
    for (size_t i = 0; i < TESS_COUNT_OF(dtypes); i++) {
        if (dtypes[i].type.opaque && strcmp(dtypes[i].type.opaque, name) == 0)
            return dtypes[i].type;
    }
    return (tess_foreign_type){0};
}

static int64_t payload_bytes(const tess_safetensors_entry *entry) {
    return tess_shape_numel(&entry->shape) * (int64_t)tess_dtype_bytes(entry->type.dtype);
}

tess_status tess_safetensors_parse_shape(const json_t *array, const char *what, tess_shape *shape) {
    if (!json_is_array(array)) return TESS_FAIL(TESS_ERR_CORRUPT, "\"%s\" is not a list", what);
    if (json_array_size(array) > TESS_MAX_DIMS) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "\"%s\" has %zu dimensions; the limit is %d", what,
                         json_array_size(array), TESS_MAX_DIMS);
    }
    *shape = (tess_shape){.ndim = (int64_t)json_array_size(array)};
    for (int64_t d = 0; d < shape->ndim; d++) {
        const json_t *item = json_array_get(array, (size_t)d);
        if (!json_is_integer(item) || json_integer_value(item) < 0) {
            return TESS_FAIL(TESS_ERR_CORRUPT, "\"%s\" must hold integers from 0 up", what);
        }
        shape->dims[d] = json_integer_value(item);
    }
    return TESS_OK;
}

static tess_status parse_type(const char *dtype, const json_t *dims,
                              tess_safetensors_entry *entry) {
    size_t i = 0;
    while (i < TESS_COUNT_OF(dtypes) && strcmp(dtypes[i].name, dtype) != 0) i++;
    if (i == TESS_COUNT_OF(dtypes))
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "unsupported dtype %.40s", dtype);
    tess_shape shape;
    TESS_TRY(tess_safetensors_parse_shape(dims, "shape", &shape));
    TESS_TRY(tess_shape_check(&shape, "its shape", NULL));
    const int64_t bits = dtypes[i].packed_bits;
    if (bits) {
        int64_t *row = &shape.dims[tess_max(0, shape.ndim - 1)];
        if (!shape.ndim || *row % 8 * bits % 8)
            return TESS_FAIL(TESS_ERR_UNSUPPORTED, "its rows of %s are not whole bytes", dtype);
        *row = *row / 8 * bits + *row % 8 * bits / 8;
    }
    entry->type = dtypes[i].type;
    entry->shape = shape;
    return TESS_OK;
}

static tess_status parse_entry(const json_t *json, tess_safetensors_entry *entry) {
    const char *dtype = json_string_value(json_object_get(json, "dtype"));
    if (!dtype) return TESS_FAIL(TESS_ERR_CORRUPT, "it has no \"dtype\"");
    const tess_status status = parse_type(dtype, json_object_get(json, "shape"), entry);
    TESS_TRY(status == TESS_ERR_UNSUPPORTED
                 ? tess_string_copy(tess_error_message(), &entry->unsupported)
                 : status);
    tess_shape range;
    TESS_TRY(tess_safetensors_parse_shape(json_object_get(json, "data_offsets"), "data_offsets",
                                          &range));
    entry->begin = range.dims[0];
    entry->end = range.dims[1];
    if (range.ndim != 2 || entry->end < entry->begin ||
        (!entry->unsupported && entry->end - entry->begin != payload_bytes(entry))) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "%s %s takes %" PRId64 " bytes, but data_offsets is %s",
                         dtype, tess_shape_format(&entry->shape).text, payload_bytes(entry),
                         tess_shape_format(&range).text);
    }
    return TESS_OK;
}

static int compare_positions(const void *a, const void *b) {
    const tess_safetensors_entry *x = a, *y = b;
    if (x->begin != y->begin) return x->begin < y->begin ? -1 : 1;
    return (x->end > y->end) - (x->end < y->end);
}

static tess_status check_payload(tess_safetensors_header *header, int64_t available) {
    qsort(header->entries, (size_t)header->count, sizeof *header->entries, compare_positions);
    int64_t end = 0;
    for (int64_t i = 0; i < header->count; i++) {
        const tess_safetensors_entry *entry = &header->entries[i];
        if (entry->begin < end) {
            return TESS_FAIL(TESS_ERR_CORRUPT, "tensors '%s' and '%s' overlap", entry[-1].name,
                             entry->name);
        }
        if (entry->begin > end) {
            return TESS_FAIL(TESS_ERR_CORRUPT, "a gap of %" PRId64 " bytes precedes tensor '%s'",
                             entry->begin - end, entry->name);
        }
        end = entry->end;
    }
    if (end < available) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "%" PRId64 " stray bytes follow the last tensor",
                         available - end);
    }
    for (int64_t i = 0; i < header->count; i++) {
        if (header->entries[i].end <= available) continue;
        return TESS_FAIL(TESS_ERR_CORRUPT,
                         "truncated: %" PRId64 " bytes are missing, from tensor '%s' on",
                         end - available, header->entries[i].name);
    }
    return TESS_OK;
}

static tess_status parse_member(tess_safetensors_header *header, const char *name, const char *text,
                                size_t bytes) {
    if (strcmp(name, METADATA) == 0) {
        if (header->metadata) return TESS_FAIL(TESS_ERR_CORRUPT, "duplicate \"" METADATA "\"");
        return tess_starts_with(text, "null")
                   ? TESS_OK
                   : tess_json_parse(text, bytes, JSON_REJECT_DUPLICATES, "\"" METADATA "\"",
                                     &header->metadata);
    }
    TESS_TRY(TESS_RESERVE(header->entries, header->capacity, header->count + 1));
    tess_safetensors_entry *entry = &header->entries[header->count++];
    *entry = (tess_safetensors_entry){.name = name};
    json_t *json = NULL;
    tess_status status = tess_json_parse(text, bytes, JSON_REJECT_DUPLICATES, "its entry", &json);
    if (status == TESS_OK) status = parse_entry(json, entry);
    json_decref(json);
    return tess_error_wrap(status, "tensor '%.200s'", name);
}

/* Moves past `mark` and the space around it, if it comes next. */
static bool take(char **at, char mark) {
    *at += strspn(*at, " \t\r\n");
    if (**at != mark) return false;
    *at += 1 + strspn(*at + 1, " \t\r\n");
    return true;
}

/* Moves past a string, and decodes it where it stood. */
static tess_status take_name(char **at, const char *end) {
    json_error_t error;
    json_t *name =
        json_loadb(*at, (size_t)(end - *at), JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK, &error);
    if (!name && (!error.text[0] || json_error_code(&error) == json_error_out_of_memory)) {
        return TESS_FAIL(TESS_ERR_MEMORY, "out of memory while parsing the header");
    }
    if (!name) return TESS_FAIL(TESS_ERR_CORRUPT, "the header is not valid JSON: %s", error.text);
    memcpy(*at, json_string_value(name), json_string_length(name) + 1);
    *at += error.position;
    json_decref(name);
    return TESS_OK;
}

/* One member at a time: as one tree, a header would take twenty times its size. */
static tess_status parse_members(tess_safetensors_header *header, size_t length) {
    char *at = header->text, *end = at + length;
    bool more = take(&at, '{'), closed = more && take(&at, '}');
    while (more && !closed && *at == '"') {
        const char *name = at;
        TESS_TRY(take_name(&at, end));
        if (!take(&at, ':')) break;
        size_t cost = 0;
        const size_t bytes =
            tess_starts_with(at, "null") ? 4 : tess_json_measure(at, (size_t)(end - at), &cost);
        TESS_TRY(parse_member(header, name, at, bytes));
        at += bytes;
        more = take(&at, ',');
        closed = !more && take(&at, '}');
    }
    if (closed && at == end) return TESS_OK;
    return TESS_FAIL(TESS_ERR_CORRUPT, "the header is not valid JSON at its byte %td",
                     at - header->text);
}

static int compare_names(const void *a, const void *b) {
    return strcmp(((const tess_safetensors_entry *)a)->name,
                  ((const tess_safetensors_entry *)b)->name);
}

static tess_status sort_by_name(tess_safetensors_header *header) {
    qsort(header->entries, (size_t)header->count, sizeof *header->entries, compare_names);
    for (int64_t i = 1; i < header->count; i++) {
        if (compare_names(&header->entries[i - 1], &header->entries[i]) != 0) continue;
        return TESS_FAIL(TESS_ERR_CORRUPT, "duplicate tensor '%.200s'", header->entries[i].name);
    }
    return TESS_OK;
}

bool tess_safetensors_header_has(const tess_safetensors_header *header, const char *name) {
    const tess_safetensors_entry key = {.name = name};
    return bsearch(&key, header->entries, (size_t)header->count, sizeof key, compare_names) != NULL;
}

tess_status tess_safetensors_header_read(const tess_io_file *file,
                                         tess_safetensors_header *header) {
    *header = (tess_safetensors_header){0};
    tess_file_head head;
    TESS_TRY(tess_file_head_read(file, &head));
    if (head.text[8 + strspn(head.text + 8, " \t\r\n")] != '{')
        return tess_file_head_refuse(&head, file->bytes);
    const uint64_t length = tess_little_endian(head.text, 8);
    if (length > TESS_SAFETENSORS_MAX_HEADER_BYTES) {
        return TESS_FAIL(TESS_ERR_CORRUPT, "the header claims %" PRIu64 " bytes; the limit is %d",
                         length, TESS_SAFETENSORS_MAX_HEADER_BYTES);
    }
    header->payload_position = 8 + (int64_t)length;
    if (header->payload_position > file->bytes) {
        return TESS_FAIL(TESS_ERR_CORRUPT,
                         "truncated: the header takes %" PRId64 " bytes and the file has %" PRId64,
                         header->payload_position, file->bytes);
    }
    TESS_TRY(TESS_NEW(header->text, length + 1));
    TESS_TRY(TESS_RESERVE(header->entries, header->capacity, 1));
    TESS_TRY(tess_io_read(file, header->text, (int64_t)length, 8));
    TESS_TRY(parse_members(header, length));
    TESS_TRY(check_payload(header, file->bytes - header->payload_position));
    return sort_by_name(header);
}

void tess_safetensors_header_clear(tess_safetensors_header *header) {
    json_decref(header->metadata);
    for (int64_t i = 0; i < header->count; i++) free(header->entries[i].unsupported);
    free(header->text);
    free(header->entries);
    *header = (tess_safetensors_header){0};
}

static int compare_layout(const void *a, const void *b) {
    const tess_safetensors_entry *x = *(tess_safetensors_entry *const *)a;
    const tess_safetensors_entry *y = *(tess_safetensors_entry *const *)b;
    if (place_of(x->type) != place_of(y->type))
        return place_of(x->type) < place_of(y->type) ? -1 : 1;
    return strcmp(x->name, y->name);
}

static tess_status put_entry(json_t *header, const tess_safetensors_entry *entry) {
    json_t *json =
        json_pack("{s:s, s:[], s:[II]}", "dtype", dtypes[place_of(entry->type)].name, "shape",
                  "data_offsets", (json_int_t)entry->begin, (json_int_t)entry->end);
    TESS_TRY(tess_json_put(header, entry->name, json));
    for (int64_t d = 0; d < entry->shape.ndim; d++) {
        const int64_t bits = dtypes[place_of(entry->type)].packed_bits,
                      extent = entry->shape.dims[d];
        const bool packed = bits && d == entry->shape.ndim - 1;
        TESS_TRY(tess_json_put(
            json_object_get(json, "shape"), NULL,
            json_integer(packed ? extent / bits * 8 + extent % bits * 8 / bits : extent)));
    }
    return TESS_OK;
}

tess_status tess_safetensors_header_write(tess_safetensors_entry **entries, int64_t count,
                                          json_t *metadata, char **data, int64_t *bytes) {
    qsort((void *)entries, (size_t)count, sizeof *entries, compare_layout);
    json_t *header = json_object();
    char *text = NULL;
    tess_status status;
    TESS_TRY_GOTO(tess_json_put(header, METADATA, json_incref(metadata)));
    for (int64_t i = 0; i < count; i++) {
        entries[i]->begin = i ? entries[i - 1]->end : 0;
        entries[i]->end = entries[i]->begin + payload_bytes(entries[i]);
        TESS_TRY_GOTO(put_entry(header, entries[i]));
    }
    TESS_TRY_GOTO(tess_json_format(header, 0, &text));
    const size_t length = strlen(text);
    const int64_t padded = tess_round_up((int64_t)length, 8);
    if (padded > TESS_SAFETENSORS_MAX_HEADER_BYTES) {
        status =
            TESS_FAIL(TESS_ERR_ARGUMENT, "a header would take %" PRId64 " bytes; the limit is %d",
                      padded, TESS_SAFETENSORS_MAX_HEADER_BYTES);
        goto cleanup;
    }
    TESS_TRY_GOTO(TESS_NEW(*data, 8 + padded));
    for (int i = 0; i < 8; i++) (*data)[i] = (char)(padded >> (8 * i));
    memset(*data + 8, ' ', (size_t)padded);
    memcpy(*data + 8, text, length);
    *bytes = 8 + padded;
cleanup:
    free(text);
    json_decref(header);
    return status;
}
