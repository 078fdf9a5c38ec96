/* Text as people save it, and JSON with messages. */
#ifndef TESS_CHECKPOINT_FORMAT_TEXT_H
#define TESS_CHECKPOINT_FORMAT_TEXT_H

#include <jansson.h>
#include <string.h>
#include <tessera/value.h>

static inline bool tess_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static inline bool tess_ends_with(const char *text, const char *suffix) {
    const size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

/* An unsigned little-endian integer of up to eight bytes. */
static inline uint64_t tess_little_endian(const void *data, size_t bytes) {
    uint64_t value = 0;
    while (bytes > 0) value = value << 8 | ((const uint8_t *)data)[--bytes];
    return value;
}

/* The number of up to nine digits that follows `prefix` at the start of `text`, or -1. */
int64_t tess_number_after(const char *text, const char *prefix);

/* The conversion that tess_file_read_text makes. */
tess_status tess_text_decode(const uint8_t *data, size_t bytes, char **text);

/* Whether the bytes are well-formed UTF-8 without NUL. */
bool tess_text_is_utf8(const void *data, size_t bytes);

/* A view of bytes as a STRING value if they can be one, and otherwise as BYTES. */
tess_value tess_text_value(const void *data, size_t bytes);

/* The length of the object or array that starts `text`, without parsing it. *cost is about what
 * Jansson would allocate for it, strings apart: up to a hundred times its length. */
size_t tess_json_measure(const char *text, size_t bytes, size_t *cost);

/* Parses a JSON object with Jansson's `flags`. `what` names the text in messages. */
tess_status tess_json_parse(const char *text, size_t bytes, size_t flags, const char *what,
                            json_t **out);

/* Sets a key, or with a NULL key appends to an array. Takes over `value`, and fails if it or the
 * container is NULL, as Jansson's constructors return when memory is short. */
tess_status tess_json_put(json_t *container, const char *key, json_t *value);

/* The text of `json` for free(), without spaces if `indent` is 0. */
tess_status tess_json_format(const json_t *json, int indent, char **text);

#endif
