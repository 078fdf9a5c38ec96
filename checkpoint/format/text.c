#include "checkpoint/format/text.h"

#include "checkpoint/io/file.h"
#include <errno.h>
#include <iconv.h>
#include <stdlib.h>
#include <tessera/files.h>

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

bool tess_text_is_utf8(const void *data, size_t bytes) {
    if (bytes == 0) return true;
    json_t *string = memchr(data, 0, bytes) ? NULL : json_stringn(data, bytes);
    const bool valid = string != NULL;
    json_decref(string);
    return valid;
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
static const char *encoding_of(const uint8_t *data, size_t bytes) {
    if (bytes >= 4 && !data[0] && !data[1]) return "UTF-32BE";
    if (bytes >= 4 && !data[2] && !data[3]) return "UTF-32LE";
    if (bytes >= 2 && (!data[0] || !memcmp(data, "\xFE\xFF", 2))) return "UTF-16BE";
    if (bytes >= 2 && (!data[1] || !memcmp(data, "\xFF\xFE", 2))) return "UTF-16LE";
    const bool marked = bytes >= 3 && !memcmp(data, BYTE_ORDER_MARK, 3);
    return marked || tess_text_is_utf8(data, bytes) ? "UTF-8" : "WINDOWS-1252";
}

/* Drops byte order marks at the start and DOS's end mark, and makes every line end LF. */
static void tidy(char *text) {
    const char *in = text;
    while (tess_starts_with(in, BYTE_ORDER_MARK)) in += 3;
    for (; *in && strcmp(in, "\x1A") != 0; in += tess_starts_with(in, "\r\n") ? 2 : 1) {
        *text++ = (char)(*in == '\r' ? '\n' : *in);
    }
    *text = 0;
}

tess_status tess_text_decode(const uint8_t *data, size_t bytes, char **text) {
    const char *encoding = encoding_of(data, bytes);
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "iconv from %s: %s", encoding, strerror(errno));
    }
    size_t left = bytes, room = 3 * bytes;
    tess_status status = TESS_NEW(*text, room + 1);
    char *in = (char *)data, *out = *text;
    if (status == TESS_OK && bytes) (void)iconv(converter, &in, &left, &out, &room);
    iconv_close(converter);
    TESS_TRY(status);
    if (!left && tess_text_is_utf8(*text, (size_t)(out - *text))) {
        tidy(*text);
        return TESS_OK;
    }
    status = TESS_FAIL(TESS_ERR_CORRUPT, "not text: no character at byte %zu%s",
                       left ? bytes - left : strlen(*text), left ? "" : " of its UTF-8");
    free(*text);
    *text = NULL;
    return status;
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

size_t tess_json_measure(const char *text, size_t bytes, size_t *cost) {
    int64_t depth = 0;
    bool quoted = false;
    *cost = 0;
    for (size_t i = 0; i < bytes; i++) {
        const char c = text[i];
        if (c == '"') quoted = !quoted;
        if (quoted) {
            i += c == '\\';
            continue;
        }
        *cost += c == '{' ? 256 : c == '[' ? 160 : c == ':' ? 96 : c == ',' ? 64 : 0;
        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
        if (depth == 0 && (c == '}' || c == ']')) return i + 1;
    }
    return bytes;
}

tess_status tess_json_parse(const char *text, size_t bytes, size_t flags, const char *what,
                            json_t **out) {
    enum { MAX_TREE_BYTES = 256 << 20 };
    size_t cost = 0;
    *out = NULL;
    (void)tess_json_measure(text, bytes, &cost);
    if (cost > MAX_TREE_BYTES) {
        return TESS_FAIL(TESS_ERR_CORRUPT,
                         "%s has so many items that they would take %zu MiB; the limit is %d", what,
                         cost >> 20, MAX_TREE_BYTES >> 20);
    }
    json_error_t error;
    *out = json_loadb(text, bytes, flags, &error);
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
