#include "checkpoint/formats/text.h"

#include "checkpoint/io/file.h"
#include <stdlib.h>
#include <tessera/files.h>

#define INVALID UINT32_MAX

typedef enum encoding { UTF8, UTF16_LE, UTF16_BE, UTF32_LE, UTF32_BE, WINDOWS_1252 } encoding;

typedef struct cursor {
    const uint8_t *at, *end;
} cursor;

static bool is_scalar_value(uint32_t code) {
    return code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
}

static uint32_t next_utf8(cursor *in) {
    static const uint32_t smallest[] = {0, 0x80, 0x800, 0x10000};
    const uint32_t lead = *in->at++;
    if (lead < 0x80) return lead;
    const int more = 1 + (lead >= 0xE0) + (lead >= 0xF0);
    if (lead < 0xC0 || lead > 0xF4 || in->end - in->at < more) return INVALID;
    uint32_t code = lead & (0x3FU >> more);
    for (int i = 0; i < more; i++) {
        if ((*in->at & 0xC0) != 0x80) return INVALID;
        code = code << 6 | (*in->at++ & 0x3FU);
    }
    return code >= smallest[more] ? code : INVALID;
}

static uint32_t next_unit(cursor *in, int bytes, bool big_endian) {
    if (in->end - in->at < bytes) return INVALID;
    uint32_t unit = 0;
    for (int i = 0; i < bytes; i++) unit = unit << 8 | in->at[big_endian ? i : bytes - 1 - i];
    in->at += bytes;
    return unit;
}

static uint32_t next_utf16(cursor *in, bool big_endian) {
    const uint32_t high = next_unit(in, 2, big_endian);
    if (high < 0xD800 || high > 0xDBFF) return high;
    const uint32_t low = next_unit(in, 2, big_endian);
    if (low < 0xDC00 || low > 0xDFFF) return INVALID;
    return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
}

static uint32_t next_windows_1252(cursor *in) {
    static const uint16_t from_0x80[32] = {
        0x20AC, 0x81,   0x201A, 0x192,  0x201E, 0x2026, 0x2020, 0x2021, 0x2C6,  0x2030, 0x160,
        0x2039, 0x152,  0x8D,   0x17D,  0x8F,   0x90,   0x2018, 0x2019, 0x201C, 0x201D, 0x2022,
        0x2013, 0x2014, 0x2DC,  0x2122, 0x161,  0x203A, 0x153,  0x9D,   0x17E,  0x178};
    const uint32_t byte = *in->at++;
    return byte >= 0x80 && byte < 0xA0 ? from_0x80[byte - 0x80] : byte;
}

static uint32_t next_code(cursor *in, encoding from) {
    switch (from) {
    case UTF8: return next_utf8(in);
    case UTF16_LE:
    case UTF16_BE: return next_utf16(in, from == UTF16_BE);
    case UTF32_LE:
    case UTF32_BE: return next_unit(in, 4, from == UTF32_BE);
    default: return next_windows_1252(in);
    }
}

bool tess_text_is_utf8(const void *data, size_t bytes) {
    if (bytes == 0) return true;
    for (cursor in = {data, (const uint8_t *)data + bytes}; in.at < in.end;) {
        const uint32_t code = next_utf8(&in);
        if (code == 0 || !is_scalar_value(code)) return false;
    }
    return true;
}

int64_t tess_number_after(const char *text, const char *prefix) {
    if (!tess_starts_with(text, prefix)) return -1;
    text += strlen(prefix);
    const size_t digits = strspn(text, "0123456789");
    return digits >= 1 && digits <= 9 ? strtoll(text, NULL, 10) : -1;
}

tess_value tess_text_value(const void *data, size_t bytes) {
    return (tess_value){.kind =
                            tess_text_is_utf8(data, bytes) ? TESS_VALUE_STRING : TESS_VALUE_BYTES,
                        .data = data,
                        .bytes = (int64_t)bytes};
}

/* Without a byte order mark, wide encodings show by the zero bytes of an ASCII first character. */
static encoding detect(const uint8_t *data, size_t bytes) {
    if (bytes >= 4 && !data[0] && !data[1]) return UTF32_BE;
    if (bytes >= 4 && !data[2] && !data[3]) return UTF32_LE;
    if (bytes >= 2 && (!data[0] || (data[0] == 0xFE && data[1] == 0xFF))) return UTF16_BE;
    if (bytes >= 2 && (!data[1] || (data[0] == 0xFF && data[1] == 0xFE))) return UTF16_LE;
    const bool marked = bytes >= 3 && memcmp(data, "\xEF\xBB\xBF", 3) == 0;
    return marked || tess_text_is_utf8(data, bytes) ? UTF8 : WINDOWS_1252;
}

static char *put_utf8(char *out, uint32_t code) {
    static const uint8_t lead[] = {0, 0xC0, 0xE0, 0xF0};
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (char)(lead[more] | code >> (6 * more));
    while (more-- > 0) *out++ = (char)(0x80 | (code >> (6 * more) & 0x3F));
    return out;
}

tess_status tess_text_decode(const uint8_t *data, size_t bytes, char **text) {
    const encoding from = detect(data, bytes);
    TESS_TRY(TESS_NEW(*text, (from == UTF8 ? bytes : 3 * bytes) + 1));
    char *out = *text;
    uint32_t previous = 0;
    for (cursor in = {data, data + bytes}; in.at < in.end;) {
        const ptrdiff_t position = in.at - data;
        const uint32_t code = next_code(&in, from);
        if (code == 0 || !is_scalar_value(code)) {
            free(*text);
            *text = NULL;
            return TESS_FAIL(TESS_ERR_CORRUPT, "not text: no character at byte %td", position);
        }
        const bool mark = code == 0xFEFF && out == *text;
        const bool dos_end = code == 0x1A && in.at == in.end;
        if (!mark && !dos_end && !(code == '\n' && previous == '\r')) {
            out = put_utf8(out, code == '\r' ? '\n' : code);
        }
        previous = code;
    }
    return TESS_OK;
}

tess_status tess_file_read_text(const char *path, char **text) {
    TESS_REQUIRE(text);
    *text = NULL;
    TESS_REQUIRE(path);
    tess_io_file file = {0};
    uint8_t *data = NULL;
    tess_status status;
    TESS_TRY_GOTO(tess_io_open(NULL, path, &file));
    if (file.bytes > TESS_FILE_MAX_VALUE_BYTES) {
        status = TESS_FAIL(TESS_ERR_CORRUPT, "%s has %" PRId64 " bytes; the limit for text is %d",
                           path, file.bytes, TESS_FILE_MAX_VALUE_BYTES);
        goto cleanup;
    }
    TESS_TRY_GOTO(TESS_NEW(data, file.bytes + 1));
    TESS_TRY_GOTO(tess_io_read(&file, data, file.bytes, 0));
    status = tess_error_wrap(tess_text_decode(data, (size_t)file.bytes, text), "%s", path);
cleanup:
    free(data);
    tess_io_close(&file);
    return status;
}

tess_status tess_json_parse(const char *text, size_t bytes, const char *what, json_t **out) {
    json_error_t error;
    *out = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &error);
    if (json_is_object(*out)) return TESS_OK;
    if (*out) {
        json_decref(*out);
        *out = NULL;
        return TESS_FAIL(TESS_ERR_CORRUPT, "%s is not a JSON object", what);
    }
    if (!error.text[0] || json_error_code(&error) == json_error_out_of_memory) {
        return TESS_FAIL(TESS_ERR_MEMORY, "out of memory while parsing %s", what);
    }
    return TESS_FAIL(TESS_ERR_CORRUPT, "%s is not valid JSON: line %d, column %d: %s", what,
                     error.line, error.column, error.text);
}

tess_status tess_json_put(json_t *container, const char *key, json_t *value) {
    const int failed =
        key ? json_object_set_new(container, key, value) : json_array_append_new(container, value);
    return failed ? TESS_FAIL(TESS_ERR_MEMORY, "out of memory while building JSON") : TESS_OK;
}

tess_status tess_json_format(const json_t *json, int indent, char **text) {
    *text = json_dumps(json, indent ? (size_t)JSON_INDENT(indent) : JSON_COMPACT | JSON_ENCODE_ANY);
    return *text ? TESS_OK : TESS_FAIL(TESS_ERR_MEMORY, "out of memory while writing JSON");
}
