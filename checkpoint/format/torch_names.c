#include "checkpoint/format/torch_names.h"

#include "checkpoint/format/text.h"
#include "dtensor/core/util.h"

/* What follows the first level or dotted word of `path`, if that is `word`; otherwise NULL. */
static const char *after(const char *path, const char *word) {
    const size_t length = strlen(word);
    if (!path || strncmp(path, word, length) != 0) return NULL;
    return path[length] == '/' || path[length] == '.' ? path + length + 1 : NULL;
}

static const char *after_optimizer(const char *path) {
    static const char *const words[] = {"optim", "optimizer", "optimizers", "opt"};
    for (size_t i = 0; i < TESS_COUNT_OF(words); i++) {
        if (after(path, words[i])) return after(path, words[i]);
    }
    return NULL;
}

void tess_torch_names_survey(tess_torch_names *names, const char *path) {
    const char *level = tess_starts_with(path, "model/") ? path : strstr(path, "/model/");
    if (level) {
        const size_t bytes = level == path ? 0 : (size_t)(level - path) + 1;
        if (!names->has_model_level || bytes < names->wrapper_bytes) {
            names->wrapper = path;
            names->wrapper_bytes = bytes;
        }
        names->has_model_level = true;
    }
    names->has_levels |= strchr(path, '/') != NULL;
    if (strchr(path, '/')) return;
    /* The keys of a transformers model start with "model." themselves, all but the head's. */
    if (!names->exact && after(path, "model")) {
        names->has_model_key = true;
        names->has_nested_key |= tess_starts_with(path, "model.model.");
        names->has_bare_key |= strcmp(path, "model.embed_tokens.weight") == 0;
    } else {
        names->has_bare_key |= strchr(path, '.') && !after_optimizer(path);
    }
}

/* Whether `path` is `key`, perhaps after levels or dotted words. */
static bool ends_in(const char *path, const char *key) {
    if (!tess_ends_with(path, key)) return false;
    const size_t before = strlen(path) - strlen(key);
    return before == 0 || strchr("/.", path[before - 1]);
}

void tess_torch_names_check_rival(tess_torch_names *names, const char *path) {
    const size_t bytes = names->wrapper_bytes;
    if (!bytes || strncmp(path, names->wrapper, bytes) == 0 || after_optimizer(path)) return;
    const char *key = names->wrapper + bytes + strlen("model/"), *slash = strrchr(path, '/');
    const char *ema = strcasestr(names->wrapper, "ema");
    names->has_rival |= strstr(path, "/model/") || ends_in(path, key) ||
                        ends_in(key, slash ? slash + 1 : path) ||
                        (ema && ema < names->wrapper + bytes);
}

/* "state.<parameter>.<key>", and Megatron's "state.<key>.<parameter>", are
 * "optim/<parameter>/<key>". */
static tess_status map_optimizer(const char *path, char **name) {
    const char *state = after(path, "state");
    static const char *const leading[] = {"exp_avg", "exp_avg_sq", "fp32_param"};
    for (size_t i = 0; i < TESS_COUNT_OF(leading); i++) {
        const char *parameter = after(state, leading[i]);
        if (parameter) return tess_string_format(name, "optim/%s/%s", parameter, leading[i]);
    }
    const char *key = state ? strrchr(state, strchr(state, '/') ? '/' : '.') : NULL;
    if (!key) return tess_string_format(name, "optim/%s", path);
    return tess_string_format(name, "optim/%.*s/%s", (int)(key - state), state, key + 1);
}

tess_status tess_torch_names_map(const tess_torch_names *names, const char *path, bool is_tensor,
                                 char **name) {
    if (names->wrapper_bytes && !names->has_rival &&
        strncmp(path, names->wrapper, names->wrapper_bytes) == 0) {
        path += names->wrapper_bytes;
    }
    const bool top_level = !strchr(path, '/');
    const char *optimizer = after_optimizer(path);
    if (optimizer &&
        (!top_level || after(optimizer, "state") || after(optimizer, "param_groups"))) {
        return map_optimizer(optimizer, name);
    }
    /* Beside nested weights, a lone tensor such as "loss" is no model. */
    const bool stray = (names->exact || names->has_rival) && names->has_levels &&
                       !names->has_bare_key && !names->has_model_key;
    if (top_level && is_tensor && !stray && (!names->has_model_level || names->has_rival)) {
        const bool bare = !names->has_model_key || (names->has_bare_key && !names->has_nested_key);
        const char *key = bare ? path : after(path, "model");
        if (key) return tess_string_format(name, "model/%s", key);
    }
    return tess_string_copy(path, name);
}
