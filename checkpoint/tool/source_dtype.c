/* --dtype source: the type that a model had before it was trained in f32. */
#include "tool.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

/* That of the largest tensor, since norms are often kept wider than the rest. */
static tess_status dtype_of_weights(const options *opts, const char *folder, tess_dtype *dtype) {
    char *path = NULL;
    tess_reader *reader = NULL;
    tess_status status = tess_file_find_weights(folder, opts->paths, 2, &path);
    if (status == TESS_OK && path) status = open_reader(opts, path, &reader);
    const tess_stored_tensor *tensor;
    for (int64_t i = 0, most = 0; reader && (tensor = tess_reader_tensor(reader, i)); i++) {
        if (!tess_dtype_is_float(tensor->dtype) || tess_shape_numel(&tensor->shape) <= most)
            continue;
        most = tess_shape_numel(&tensor->shape);
        *dtype = tensor->dtype;
    }
    tess_reader_release(&reader);
    free(path);
    return status;
}

static tess_status dtype_in_config(const char *config, tess_dtype *dtype) {
    char *strict = NULL;
    TRY(tess_config_to_json(config, &strict));
    json_t *json = json_loads(strict, 0, NULL);
    const char *name = json_string_value(json_object_get(json, "dtype"));
    if (!name) name = json_string_value(json_object_get(json, "torch_dtype"));
    const tess_status status = name ? parse_float_dtype(name, dtype) : TESS_OK;
    json_decref(json);
    free(strict);
    return status;
}

static tess_status find_dtype(const options *opts, const tess_reader *reader, tess_dtype *dtype) {
    if (!opts->config) {
        const tess_stored_value *stored = tess_reader_find_value(reader, "config", 0);
        const bool is_text = stored && stored->value.kind == TESS_VALUE_STRING;
        return is_text ? dtype_in_config(stored->value.data, dtype) : TESS_OK;
    }
    char path[PATH_MAX + 16], *text = NULL;
    snprintf(path, sizeof path, "%s/config.json", opts->config);
    const bool is_folder = access(path, F_OK) == 0;
    if (is_folder) TRY(dtype_of_weights(opts, opts->config, dtype));
    if (*dtype) return TESS_OK;
    TRY(tess_file_read_text(is_folder ? path : opts->config, &text));
    const tess_status status = dtype_in_config(text, dtype);
    free(text);
    return status;
}

tess_status resolve_source_dtype(options *opts, const tess_reader *reader) {
    if (!opts->source_dtype) return TESS_OK;
    opts->dtype = TESS_DTYPE_DEFAULT;
    TRY(tess_error_wrap(find_dtype(opts, reader, &opts->dtype), "--dtype source"));
    if (opts->dtype) return TESS_OK;
    return FAIL(TESS_ERR_NOT_FOUND, "--dtype source needs the original model as --config, or a "
                                    "config that has a \"dtype\"");
}
