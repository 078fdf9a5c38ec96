/* A quantised weight is codes and scales, and casting the codes alone gives another model.
 * Eight-bit codes with plain factors are multiplied out; every other scheme is refused. */
#include "convert.h"

/* What lies beside "<module>.weight", as transformers, compressed-tensors and ComfyUI name it. */
static const char *const factor_names[] = {"weight_scale_inv", "weight_scale", "scale_weight",
                                           "scale"};
#define ACTIVATION_SCALES "input_scale scale_input input_scale_ub activation_scale output_scale"
#define CACHE_SCALES "k_scale v_scale q_scale kv_scale prob_scale"
#define OTHER_PARTS                                                                                \
    "qweight qzeros weight_packed weight_zero_point weight_g_idx weight_scale_2 "                  \
    "weight_global_scale pre_quant_scale absmax quant_map SCB W_q"

static const char *leaf_of(const char *name) {
    const char *leaf = name + strlen(name);
    while (leaf > name && leaf[-1] != '.' && leaf[-1] != '/') leaf--;
    return leaf;
}

/* The tensor whose name is the first `keep` bytes of `name` and then `ending`. */
static const tess_stored_tensor *relative(const conversion *c, const char *name, ptrdiff_t keep,
                                          const char *ending, name_text *other) {
    snprintf(other->text, sizeof other->text, "%.*s%s", (int)keep, name, ending);
    return tess_reader_find(c->reader, other->text);
}

static bool is_codes(const tess_stored_tensor *t) {
    return t && t->shape.ndim > 1 &&
           (tess_dtype_bytes(t->dtype) == 1 || !tess_dtype_is_float(t->dtype));
}

/* The codes that a tensor of this name would hold the factors of, or NULL. */
static const tess_stored_tensor *codes_of(const conversion *c, const char *name) {
    const char *leaf = leaf_of(name);
    const tess_stored_tensor *codes = NULL;
    name_text other;
    for (size_t i = 0; i < COUNT_OF(factor_names) && !codes; i++) {
        if (strcmp(leaf, factor_names[i]) == 0)
            codes = relative(c, name, leaf - name, "weight", &other);
    }
    /* Experts are bare parameters, such as "down_proj" with "down_proj_scale_inv". */
    if (!codes && (ends_with(leaf, "_scale") || ends_with(leaf, "_scale_inv")))
        codes = relative(c, name, strrchr(name, '_') - name - (ends_with(leaf, "v") ? 6 : 0), "",
                         &other);
    return is_codes(codes) ? codes : NULL;
}

static const tess_stored_tensor *factors_of(const conversion *c, const char *name) {
    const char *leaf = leaf_of(name);
    const tess_stored_tensor *found = NULL;
    name_text other;
    for (size_t i = 0; i < COUNT_OF(factor_names) && !found && strcmp(leaf, "weight") == 0; i++)
        found = relative(c, name, leaf - name, factor_names[i], &other);
    if (!found) found = relative(c, name, (ptrdiff_t)strlen(name), "_scale_inv", &other);
    return found ? found : relative(c, name, (ptrdiff_t)strlen(name), "_scale", &other);
}

/* Whether this is a part of a scheme that takes more than a product: GPTQ, AWQ, bitsandbytes, MLX,
 * MXFP4 and their kin. */
static bool is_other_part(const conversion *c, const char *name) {
    const char *leaf = leaf_of(name);
    name_text other;
    if (is_listed(leaf, OTHER_PARTS)) return true;
    if (strcmp(leaf, "scales") == 0)
        return is_codes(relative(c, name, leaf - name, "weight", &other)) ||
               relative(c, name, leaf - name, "blocks", &other);
    return ends_with(leaf, "_scales") &&
           relative(c, name, strrchr(name, '_') - name, "_blocks", &other);
}

static const json_t *scheme_of(const conversion *c) {
    const json_t *config = c->stored_config ? c->stored_config : c->given_config;
    const json_t *scheme = json_object_get(config, "quantization_config");
    if (!is_set(scheme))
        scheme = json_object_get(json_object_get(config, "text_config"), "quantization_config");
    return is_set(scheme) ? scheme : NULL;
}

static tess_status refuse(const char *what, const char *name) {
    return FAIL(TESS_ERR_UNSUPPORTED,
                "the model is quantised in a way that --dtype cannot undo (%s '%s'); without "
                "--dtype it is copied as it is",
                what, name);
}

tess_status survey_quantisation(conversion *c) {
    const json_t *scheme = scheme_of(c);
    const char *other = NULL, *method = text_at(scheme, "quant_method");
    for (int64_t i = 0; i < c->tensors.count; i++) {
        const tess_stored_tensor *t = c->tensors.items[i];
        if (is_other_part(c, t->name)) other = t->name;
        c->quantised |= is_codes(t) && factors_of(c, t->name);
    }
    const tess_skipped_entry *entry;
    for (int64_t i = 0; (entry = tess_reader_skipped(c->reader, i)); i++) {
        if (codes_of(c, entry->name)) other = entry->name;
    }
    c->quantised |= other || (scheme && c->stored_config);
    c->dequantising = c->quantised && c->opts->dtype;
    if (!c->dequantising) return TESS_OK;
    if (other) return refuse("it has the tensor", other);
    if (scheme && !is_listed(method, "fp8 fbgemm_fp8 compressed-tensors modelopt"))
        return refuse("its quantization_config has the method", method);
    if (is_set(json_object_get(scheme, "transform_config")))
        return refuse("its quantization_config has", "transform_config");
    if (tess_dtype_bytes(c->opts->dtype) > 1) return TESS_OK;
    return FAIL(TESS_ERR_UNSUPPORTED,
                "the model is quantised, and %s cannot hold its weights "
                "without their scales",
                tess_dtype_name(c->opts->dtype));
}

/* The extent that the config gives a block on the last dimension (1) or the one before; or 0. */
static int64_t stated_block(const conversion *c, int which) {
    const json_t *scheme = scheme_of(c), *size = json_object_get(scheme, "weight_block_size");
    json_t *groups = json_object_get(scheme, "config_groups");
    const json_t *weights =
        json_object_get(json_object_iter_value(json_object_iter(groups)), "weights");
    if (!size && json_object_size(groups) == 1) size = json_object_get(weights, "block_structure");
    return json_integer_value(json_array_get(size, (size_t)which));
}

/* The extent of a block, or 0 if it cannot be told: 2 factors may cover 192 rows as 128 and 64. */
static int64_t block_extent(int64_t size, int64_t factors, int64_t stated) {
    if (factors == 1 || factors == size) return factors == 1 ? size : 1;
    if (stated > 0) return (size - 1) / stated + 1 == factors ? stated : 0;
    const int64_t block = factors && size % factors == 0 ? size / factors : 0;
    return block & (block - 1) ? 0 : block;
}

static tess_status apply_factors(conversion *c, const tess_stored_tensor *stored,
                                 const tess_stored_tensor *scale, view **tensor) {
    view *factors = NULL;
    TRY(view_stored(c, c->reader, scale, &factors));
    TRY(view_derive(c, SCALED, *tensor, tensor));
    view *v = *tensor;
    v->left = factors;
    v->dtype = TESS_F32;
    /* Factors are read by their row-major index, so dimensions of 1 may be added. */
    const int64_t ndim = v->shape.ndim, *grid = factors->shape.dims;
    bool fits =
        factors->shape.ndim <= ndim && (scale->shape.ndim == ndim || scale->shape.ndim == 1 ||
                                        tess_shape_numel(&scale->shape) == 1);
    while (factors->shape.ndim < ndim) factors->shape.dims[factors->shape.ndim++] = 1;
    for (int64_t d = 0; d < ndim - 2; d++) fits &= grid[d] == 1 || grid[d] == v->shape.dims[d];
    for (int i = 0; i < 2; i++) {
        v->block[i] =
            block_extent(v->shape.dims[ndim - 2 + i], grid[ndim - 2 + i], stated_block(c, i));
        fits &= v->block[i] > 0;
    }
    if (fits) return TESS_OK;
    return FAIL(TESS_ERR_UNSUPPORTED,
                "cannot tell which part of '%s' %s each scale of '%s' %s is for; the config's "
                "weight_block_size says so",
                stored->name, tess_shape_format(&stored->shape).text, scale->name,
                tess_shape_format(&scale->shape).text);
}

tess_status dequantise(conversion *c, const tess_stored_tensor *stored, view **tensor) {
    if (!c->dequantising) return TESS_OK;
    const char *leaf = leaf_of(stored->name);
    if (codes_of(c, stored->name) || is_listed(leaf, ACTIVATION_SCALES " " CACHE_SCALES)) {
        *tensor = NULL;
        return TESS_OK;
    }
    if (is_listed(leaf, "weight_scale weight_scale_inv"))
        return refuse("no eight-bit weight goes with", stored->name);
    if (!is_codes(stored)) return TESS_OK;
    const tess_stored_tensor *scale = factors_of(c, stored->name);
    const bool is_fp8 = tess_dtype_is_float(stored->dtype);
    if (!scale)
        return (is_fp8 || stored->opaque_type) && scheme_of(c)
                   ? refuse("it has no scales for", stored->name)
                   : TESS_OK;
    if (!tess_dtype_is_float(scale->dtype)) return refuse("it has the coded scales", scale->name);
    if (!is_fp8 && stored->dtype != TESS_I8) return refuse("it has the packed", stored->name);
    return apply_factors(c, stored, scale, tensor);
}
