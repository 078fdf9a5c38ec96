/* The fields of a config.json that describe experts. */
#include "common.h"
#include "fields.h"

/* Versions of transformers differ in which of two names they save. */
static tess_status read_count(llama_config *c, const json_t *root) {
    c->experts.count = c->family->experts->count;
    TRY(llama_read_extent(root, "num_experts", &c->experts.count));
    const int64_t first = c->experts.count;
    TRY(llama_read_extent(root, "num_local_experts", &c->experts.count));
    if (c->experts.count == first || !llama_field(root, "num_experts")) return TESS_OK;
    return llama_refuse(TESS_ERR_CORRUPT, root, "num_experts", "unlike \"num_local_experts\"");
}

static tess_status read_sparse_layers(llama_config *c, const json_t *root) {
    const json_t *dense = llama_field(root, "mlp_only_layers");
    int64_t step = 1;
    TRY(llama_read_extent(root, "decoder_sparse_step", &step));
    for (int64_t i = step - 1; i < c->layers; i += step) c->kinds[i] |= LLAMA_SPARSE;
    bool good = !dense || json_is_array(dense);
    for (size_t i = 0; good && i < json_array_size(dense); i++) {
        const json_int_t layer = json_integer_value(json_array_get(dense, i));
        good = json_is_integer(json_array_get(dense, i)) && layer >= 0;
        if (good && layer < c->layers) c->kinds[layer] &= ~LLAMA_SPARSE;
    }
    if (good) return TESS_OK;
    return llama_refuse(TESS_ERR_CORRUPT, root, "mlp_only_layers", "but must list layers' numbers");
}

tess_status llama_read_experts(llama_config *c, const json_t *root) {
    llama_experts *e = &c->experts;
    if (!c->family->experts) {
        if (llama_field_is_off(root, "num_local_experts")) return TESS_OK;
        return llama_refuse(TESS_ERR_UNSUPPORTED, root, "num_local_experts",
                            "which is not supported in this family");
    }
    TRY(read_count(c, root));
    TRY(llama_read_extent(root, "num_experts_per_tok", &e->top_k));
    if (e->top_k > e->count) {
        return llama_refuse(TESS_ERR_CORRUPT, root, "num_experts_per_tok",
                            "which is above the number of experts");
    }
    bool balanced = false;
    TRY(llama_read_switch(root, "output_router_logits", &balanced));
    if (balanced && !llama_field_is_off(root, "router_aux_loss_coef")) {
        TRY(llama_read_positive(root, "router_aux_loss_coef", &e->balance));
    }
    if (c->family->reads & LLAMA_READS_SPARSE_LAYERS) {
        TRY(llama_read_extent(root, "moe_intermediate_size", &e->width));
        TRY(llama_read_switch(root, "norm_topk_prob", &e->renormalise));
        return read_sparse_layers(c, root);
    }
    e->width = c->ffn;
    e->renormalise = true;
    for (int64_t i = 0; i < c->layers; i++) c->kinds[i] |= LLAMA_SPARSE;
    return TESS_OK;
}
