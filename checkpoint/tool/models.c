/* Copies of a model, such as its moving average, have the same keys and shapes under another
 * prefix. They are found by looking for the model's largest tensor. */
#include "tool.h"

#include <string.h>

static const char *key_in_model(const char *name) {
    const char *level = strstr(name, "/model/");
    return strncmp(name, "model/", 6) == 0 ? name + 6 : level ? level + 7 : NULL;
}

static const tess_stored_tensor *largest_weight(const tess_reader *reader) {
    const tess_stored_tensor *tensor, *best = NULL;
    for (int64_t i = 0; (tensor = tess_reader_tensor(reader, i)); i++) {
        if (!key_in_model(tensor->name)) continue;
        const bool usual = strncmp(tensor->name, "model/", 6) == 0;
        const int lead = best ? usual - (strncmp(best->name, "model/", 6) == 0) : 1;
        if (lead > 0 || (!lead && tensor_bytes(tensor) > tensor_bytes(best))) best = tensor;
    }
    return best;
}

/* The length of the prefix under which `tensor` is a copy of `weight`, or 0. */
static int copy_prefix(const tess_stored_tensor *tensor, const tess_stored_tensor *weight) {
    if (tensor == weight) return (int)(key_in_model(weight->name) - weight->name);
    if (!tess_shape_equal(&tensor->shape, &weight->shape)) return 0;
    const char *key = key_in_model(weight->name);
    const size_t own = (size_t)(key - weight->name);
    for (int32_t i = 0; i <= tensor->alias_count; i++) {
        const char *name = name_at(tensor, i);
        const int length = (int)strlen(name) - (int)strlen(key);
        if (length < 1 || strcmp(name + length, key) != 0 || !strchr("/.", name[length - 1]))
            continue;
        if (strncmp(name, weight->name, own) == 0 || strncmp(name, "optim/", 6) == 0 ||
            strstr(name, "exp_avg"))
            continue;
        return length;
    }
    return 0;
}

tess_status check_models(options *opts, const tess_reader *reader) {
    const tess_stored_tensor *weight = largest_weight(reader), *tensor;
    char lists[2][1024] = {"", ""}; /* left out, and kept */
    int count = 0;
    for (int64_t i = 0; weight && (tensor = tess_reader_tensor(reader, i)); i++) {
        const int length = copy_prefix(tensor, weight);
        if (!length) continue;
        char *list = lists[selected_name(opts, tensor) != NULL];
        snprintf(list + strlen(list), sizeof lists[0] - strlen(list), "%s'%.*s'",
                 *list ? " and " : "", length, tensor->name);
        count++;
    }
    if (count < 2 || !*lists[0]) return TESS_OK;
    if (*lists[1]) {
        complain("warning: the source has several copies of the model: taking %s, not %s", lists[1],
                 lists[0]);
        return TESS_OK;
    }
    for (const filter *f = opts->filters; f < opts->filters + opts->filter_count; f++) {
        if (f->kind != ONLY || f->used || strncmp(f->text, "model", 5) != 0) continue;
        return FAIL(TESS_ERR_NOT_FOUND,
                    "%s could each be the model; choose with --only GROUP --rename GROUP/=model/",
                    lists[0]);
    }
    return TESS_OK;
}
