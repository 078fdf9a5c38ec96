#include "checkpoint/formats/hf_config.h"

#include "checkpoint/formats/text.h"
#include "dtensor/core/util.h"
#include <stdlib.h>

#define SPACE " \t\r\n"

/* The end of the JSON string that starts at `text`. */
static const char *skip_string(const char *text) {
    for (text++; *text && *text != '"'; text++) text += text[0] == '\\' && text[1];
    return text + (*text != 0);
}

tess_status tess_hf_config_check(const char *config, bool *untied) {
    char *strict = NULL; /* with digits in place of Python's words */
    TESS_TRY(tess_string_copy(config, &strict));
    for (char *at = strict; *at;) {
        if (tess_starts_with(at, "NaN")) memset(at, '1', strlen("NaN"));
        if (tess_starts_with(at, "Infinity")) memset(at, '1', strlen("Infinity"));
        at += *at == '"' ? skip_string(at) - at : 1;
    }
    json_error_t error;
    json_t *json = json_loads(strict, JSON_DECODE_INT_AS_REAL, &error);
    free(strict);
    *untied = json_is_false(json_object_get(json, "tie_word_embeddings"));
    tess_status status = TESS_OK;
    if (!json) {
        status =
            TESS_FAIL(TESS_ERR_ARGUMENT, "the config is not valid JSON: line %d, column %d: %s",
                      error.line, error.column, error.text);
    } else if (!json_is_object(json)) {
        status = TESS_FAIL(TESS_ERR_ARGUMENT, "the config is not a JSON object");
    }
    json_decref(json);
    return status;
}

static const char *torch_name(tess_dtype dtype) {
    switch (dtype) {
    case TESS_F64: return "\"float64\"";
    case TESS_F32: return "\"float32\"";
    case TESS_F16: return "\"float16\"";
    case TESS_BF16: return "\"bfloat16\"";
    default: return NULL;
    }
}

/* Where the next name of a floating-point type under a dtype key starts; NULL if there is none. */
static const char *find_dtype(const char *text) {
    while ((text = strchr(text, '"'))) {
        const bool key =
            tess_starts_with(text, "\"dtype\"") || tess_starts_with(text, "\"torch_dtype\"");
        text = skip_string(text);
        text += strspn(text, SPACE);
        if (!key || *text != ':') continue;
        text += 1 + strspn(text + 1, SPACE);
        if (tess_starts_with(text, "\"float") || tess_starts_with(text, "\"bfloat")) return text;
    }
    return NULL;
}

tess_status tess_hf_config_with_dtype(const char *config, tess_dtype dtype, char **out) {
    const char *name = torch_name(dtype);
    TESS_TRY(TESS_NEW(*out, 2 * strlen(config) + 1));
    char *end = *out;
    for (const char *found; name && (found = find_dtype(config)); config = skip_string(found)) {
        end = stpcpy(mempcpy(end, config, (size_t)(found - config)), name);
    }
    stpcpy(end, config);
    return TESS_OK;
}
