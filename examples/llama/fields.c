#include "fields.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

json_t *llama_field(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

tess_status llama_refuse(tess_status status, const json_t *object, const char *key,
                         const char *why) {
    char *text = json_dumps(llama_field(object, key),
                            JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
    tess_error_set(status, "\"%s\" is %.80s, %s", key, text ? text : "missing", why);
    free(text);
    return status;
}

tess_status llama_read_extent(const json_t *object, const char *key, int64_t *out) {
    const json_t *value = llama_field(object, key);
    if (!value && *out > 0) return TESS_OK;
    const double number = json_number_value(value);
    if (number < 1 || number > LLAMA_MAX_EXTENT || number != floor(number)) {
        return llama_refuse(TESS_ERR_CORRUPT, object, key,
                            "but must be a whole number from 1 to 2^24");
    }
    *out = (int64_t)number;
    return TESS_OK;
}

tess_status llama_read_positive(const json_t *object, const char *key, double *out) {
    const json_t *value = llama_field(object, key);
    if (!value && *out > 0) return TESS_OK;
    *out = json_number_value(value);
    if (*out > 0) return TESS_OK;
    return llama_refuse(TESS_ERR_CORRUPT, object, key, "but must be a number above 0");
}

tess_status llama_read_switch(const json_t *object, const char *key, bool *out) {
    *out = json_is_true(llama_field(object, key));
    if (*out || llama_field_is_off(object, key)) return TESS_OK;
    return llama_refuse(TESS_ERR_CORRUPT, object, key, "but must be true or false");
}

bool llama_field_is(const json_t *object, const char *key, const char *word) {
    const char *text = json_string_value(llama_field(object, key));
    return text && strcasecmp(text, word) == 0;
}

bool llama_field_is_off(const json_t *object, const char *key) {
    const json_t *value = llama_field(object, key);
    return !value || json_is_false(value) || (json_is_number(value) && !json_number_value(value));
}
