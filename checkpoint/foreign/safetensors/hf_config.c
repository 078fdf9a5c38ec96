#include "checkpoint/foreign/safetensors/hf_config.h"

#include "checkpoint/format/text.h"
#include "dtensor/core/util.h"
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <tessera/files.h>

#define SPACE " \t\r\n"

/* The end of the JSON string that starts at `text`. */
static const char *skip_string(const char *text) {
    for (text++; *text && *text != '"'; text++) text += text[0] == '\\' && text[1];
    return text + (*text != 0);
}

/* Whether `text` starts with an escape \uDxyy whose x is one of `digits`. */
static bool is_surrogate(const char *text, const char *digits) {
    return !strncasecmp(text, "\\ud", 3) && strspn(text + 3, digits) && strnlen(text, 6) == 6;
}

/* Python escapes NUL and half a surrogate pair, as in a path that is not UTF-8. */
static void respell_string(FILE *out, const char *at, const char *end) {
    for (size_t bytes; at < end; at += bytes) {
        const bool pair = is_surrogate(at, "89abAB") && is_surrogate(at + 6, "cdefCDEF");
        const bool refused = is_surrogate(at, "89abcdefABCDEF") || tess_starts_with(at, "\\u0000");
        bytes = pair ? 12 : refused ? 6 : 1 + (at[0] == '\\' && at[1]);
        fwrite(refused && !pair ? "\\ufffd" : at, 1, bytes, out);
    }
}

/* Copies `text`, with what Python's json writes and Jansson refuses spelled another way. */
static void respell(FILE *out, const char *text) {
    for (int bytes; *text; text += bytes) {
        bytes = (int)tess_max(1, (int64_t)strcspn(text, SPACE "\",:[]{}"));
        const char *word = text + (*text == '-');
        if (*text == '"') {
            bytes = (int)(skip_string(text) - text);
            respell_string(out, text, text + bytes);
        } else if (tess_starts_with(word, "NaN") || tess_starts_with(word, "Infinity")) {
            fprintf(out, "{\"__float__\": \"%.*s\"}", bytes, text);
        } else {
            const bool huge = bytes > 18 && word + strspn(word, "0123456789") == text + bytes;
            fprintf(out, "%.*s%s", bytes, text, huge ? ".0" : "");
        }
    }
}

static tess_status parse(const char *config, char **strict, json_t **json) {
    size_t bytes = 0;
    FILE *out = open_memstream(strict, &bytes);
    if (out) respell(out, config);
    if (!out || (ferror(out) | fclose(out))) return TESS_FAIL(TESS_ERR_MEMORY, "out of memory");
    const tess_status status = tess_json_parse(*strict, bytes, 0, "the config", json);
    return status == TESS_ERR_CORRUPT ? TESS_ERR_ARGUMENT : status;
}

tess_status tess_config_to_json(const char *config, char **json) {
    TESS_REQUIRE(json);
    *json = NULL;
    TESS_REQUIRE(config);
    json_t *object = NULL;
    const tess_status status = parse(config, json, &object);
    json_decref(object);
    if (status == TESS_OK) return TESS_OK;
    free(*json);
    *json = NULL;
    return status;
}

tess_status tess_hf_config_check(const char *config, bool *untied) {
    char *strict = NULL;
    json_t *json = NULL;
    const tess_status status = parse(config, &strict, &json);
    *untied = json_is_false(json_object_get(json, "tie_word_embeddings"));
    json_decref(json);
    free(strict);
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
