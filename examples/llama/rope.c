/* A config's RoPE, in the spellings of transformers 4 and 5. */
#include "common.h"
#include "fields.h"

#include <math.h>
#include <stdlib.h>

static tess_status read_factors(const json_t *rope, const char *key, int64_t count,
                                const double **out) {
    const json_t *list = llama_field(rope, key);
    double *factors = calloc(count, sizeof *factors);
    *out = factors;
    if (!factors) return FAIL(TESS_ERR_MEMORY, "out of memory");
    bool good = json_array_size(list) == (size_t)count;
    for (int64_t i = 0; good && i < count; i++) {
        factors[i] = json_number_value(json_array_get(list, i));
        good = factors[i] > 0;
    }
    if (good) return TESS_OK;
    return llama_refuse(TESS_ERR_CORRUPT, rope, key,
                        "but must list a number above 0 for each rotated pair of a head");
}

/* "factor" is read already, here and below. */
static tess_status read_longrope(tess_rope_opts *o, const json_t *rope) {
    if (o->factor > 1) o->magnitude = sqrt(1 + log(o->factor) / log(o->original_length));
    TRY(llama_read_positive(rope, "attention_factor", &o->magnitude));
    TRY(read_factors(rope, "short_factor", o->dims / 2, &o->short_factors));
    return read_factors(rope, "long_factor", o->dims / 2, &o->long_factors);
}

static tess_status read_yarn(tess_rope_opts *o, const json_t *rope) {
    const double step = o->factor > 1 ? 0.1 * log(o->factor) : 0;
    const double scale = json_number_value(llama_field(rope, "mscale"));
    const double all_dims = json_number_value(llama_field(rope, "mscale_all_dim"));
    o->magnitude = scale && all_dims ? (1 + step * scale) / (1 + step * all_dims) : 1 + step;
    o->slow_turns = 1;
    o->fast_turns = 32;
    o->no_truncate = json_object_get(rope, "truncate") && llama_field_is_off(rope, "truncate");
    if (!llama_field_is_off(rope, "beta_slow")) {
        TRY(llama_read_positive(rope, "beta_slow", &o->slow_turns));
    }
    if (!llama_field_is_off(rope, "beta_fast")) {
        TRY(llama_read_positive(rope, "beta_fast", &o->fast_turns));
    }
    return llama_read_positive(rope, "attention_factor", &o->magnitude);
}

static tess_status read_kind(tess_rope_kind *kind, const json_t *rope, bool phi) {
    static const char *const names[] = {"default", "linear", "llama3", "yarn", "longrope"};
    const char *key = llama_field(rope, "rope_type") ? "rope_type" : "type";
    if (!llama_field(rope, key) && !llama_field(rope, "factor")) return TESS_OK;
    *kind = TESS_ROPE_LONGROPE;
    if (phi && (llama_field_is(rope, key, "su") || llama_field_is(rope, key, "yarn"))) {
        return TESS_OK;
    }
    for (*kind = 0; (int)*kind < COUNT(names); ++*kind) {
        if (llama_field_is(rope, key, names[*kind])) return TESS_OK;
    }
    return llama_refuse(
        TESS_ERR_UNSUPPORTED, rope, key,
        "but only \"default\", \"linear\", \"llama3\", \"yarn\" and \"longrope\" are supported");
}

static tess_status read_scaling(tess_rope_opts *o, const json_t *root, const json_t *rope,
                                const llama_family *family) {
    TRY(read_kind(&o->kind, rope, family->reads & LLAMA_READS_PHI_ROPE));
    if (o->kind == TESS_ROPE_DEFAULT) return TESS_OK;
    if (o->kind == TESS_ROPE_LINEAR) return llama_read_positive(rope, "factor", &o->factor);
    const char *original = "original_max_position_embeddings";
    const bool from_root = llama_field(root, original) && family->windows != LLAMA_PATTERN_WINDOWS;
    double length = 2048;
    TRY(llama_read_positive(root, "max_position_embeddings", &length));
    o->original_length = length;
    TRY(llama_read_positive(from_root ? root : rope, original, &o->original_length));
    if (o->kind != TESS_ROPE_LLAMA3) o->factor = length / o->original_length;
    TRY(llama_read_positive(rope, "factor", &o->factor));
    if (o->kind == TESS_ROPE_YARN) return read_yarn(o, rope);
    if (o->kind == TESS_ROPE_LONGROPE) return read_longrope(o, rope);
    TRY(llama_read_positive(rope, "low_freq_factor", &o->slow_turns));
    TRY(llama_read_positive(rope, "high_freq_factor", &o->fast_turns));
    if (o->fast_turns > o->slow_turns) return TESS_OK;
    return FAIL(TESS_ERR_CORRUPT, "\"high_freq_factor\" must be above \"low_freq_factor\"");
}

/* `theta_key` names the field beside `rope` that stands in for its "rope_theta". */
static tess_status read_one(const llama_config *c, tess_rope_opts *o, const json_t *root,
                            const json_t *rope, const char *theta_key) {
    *o = (tess_rope_opts)TESS_ROPE_OPTS(.theta = 10000, .magnitude = 1);
    TRY(llama_read_positive(root, theta_key, &o->theta));
    TRY(llama_read_positive(rope, "rope_theta", &o->theta));
    const char *key = "partial_rotary_factor";
    const json_t *place = llama_field(rope, key) ? rope : root;
    double share = 1;
    TRY(llama_read_positive(place, key, &share));
    if (share != 1 && !(c->family->reads & LLAMA_READS_PHI_ROPE)) {
        return llama_refuse(TESS_ERR_UNSUPPORTED, place, key, "but this family turns whole heads");
    }
    o->dims = (int64_t)((double)c->head_dim * fmin(share, 2));
    if (o->dims < 2 || o->dims > c->head_dim || o->dims % 2) {
        return llama_refuse(TESS_ERR_UNSUPPORTED, place, key,
                            "which leaves no even part of \"head_dim\"");
    }
    return read_scaling(o, root, rope, c->family);
}

static tess_status check_object(const json_t *root, const char *key) {
    if (!llama_field(root, key) || json_is_object(llama_field(root, key))) return TESS_OK;
    return llama_refuse(TESS_ERR_CORRUPT, root, key, "but must be an object or null");
}

/* "rope_scaling" is laid over the full layers' parameters alone. */
static tess_status read_by_layer_type(llama_config *c, const json_t *root) {
    const json_t *types = llama_field(root, "rope_parameters");
    TRY(check_object(types, "full_attention"));
    TRY(check_object(types, "sliding_attention"));
    if (llama_field(types, "rope_type") || llama_field(types, "rope_theta")) {
        return llama_refuse(TESS_ERR_CORRUPT, root, "rope_parameters",
                            "but this family needs them by layer type");
    }
    json_t *older = llama_field(root, "rope_scaling"), *full = json_object();
    if (!full) return FAIL(TESS_ERR_MEMORY, "out of memory");
    json_object_update(full, llama_field(types, "full_attention"));
    json_object_update(full, older);
    const bool ambiguous = llama_field(older, "type") && !llama_field(older, "rope_type") &&
                           !json_equal(llama_field(older, "type"), llama_field(full, "rope_type"));
    const tess_status status = read_one(c, &c->rope[0], root, full, "rope_theta");
    json_decref(full);
    TRY(status);
    if (ambiguous) {
        return FAIL(TESS_ERR_CORRUPT, "\"rope_scaling\" has a \"type\", which transformers passes "
                                      "over in this family; call it \"rope_type\"");
    }
    TRY(read_one(c, &c->rope[1], root, llama_field(types, "sliding_attention"),
                 "rope_local_base_freq"));
    c->rope[0].no_truncate = c->rope[1].no_truncate = false; /* as transformers has it */
    return TESS_OK;
}

/* transformers 4 writes "rope_theta" beside "rope_scaling"; 5 puts all in "rope_parameters", and
 * passes over that where "rope_scaling" has anything in it. */
tess_status llama_read_rope(llama_config *c, const json_t *root) {
    TRY(check_object(root, "rope_scaling"));
    TRY(check_object(root, "rope_parameters"));
    if (c->family->windows == LLAMA_PATTERN_WINDOWS) return read_by_layer_type(c, root);
    const bool scaled = json_object_size(llama_field(root, "rope_scaling")) > 0;
    const char *key = scaled ? "rope_scaling" : "rope_parameters", *name;
    json_t *rope = llama_field(root, key), *value;
    json_object_foreach(rope, name, value) {
        if (!llama_field(value, "rope_theta") && !llama_field(value, "rope_type")) continue;
        return FAIL(TESS_ERR_UNSUPPORTED, "\"%s\" is given by layer type (\"%s\")", key, name);
    }
    TRY(tess_error_wrap(read_one(c, &c->rope[0], root, rope, "rope_theta"), "in \"%s\"", key));
    const json_t *theta = llama_field(llama_field(root, "rope_parameters"), "rope_theta");
    if (!theta || json_number_value(theta) == c->rope[0].theta) return TESS_OK;
    return FAIL(TESS_ERR_CORRUPT,
                "\"rope_parameters\" has a \"rope_theta\" of %g, but beside \"rope_scaling\" "
                "transformers takes %g; put all in \"rope_parameters\"",
                json_number_value(theta), c->rope[0].theta);
}
