#include "plan.h"

/* TP talks the most, so it is the innermost axis: its ranks are neighbours on one host. */
int32_t llama_plan_axes(const llama_options *options, tess_axis axes[3]) {
    int32_t count = 0;
    if (options->replicate > 1) axes[count++] = (tess_axis){"replicate", options->replicate};
    axes[count++] = (tess_axis){"dp", options->dp};
    axes[count++] = (tess_axis){"tp", options->tp};
    return count;
}

tess_status llama_plan_tp(const llama_config *c, const llama_params *params, tess_tp_plan **out) {
    /* Cuts fall between heads, and query heads stay with their KV head. With more ranks than KV
     * heads, the ranks that share one each hold a copy of it. */
    const int32_t groups = (int32_t)c->kv_heads;
    const int64_t queries = c->heads * c->head_dim, keys = c->kv_heads * c->head_dim;
    const tess_part qkv[] = {{"q_proj", queries, c->head_dim, groups, .replicate = false},
                             {"k_proj", keys, c->head_dim, groups, .replicate = true},
                             {"v_proj", keys, c->head_dim, groups, .replicate = true}};
    const tess_part heads[] = {{NULL, queries, c->head_dim, groups}};
    const tess_part gate_up[] = {{"gate_proj", c->ffn}, {"up_proj", c->ffn}};
    const tess_tp_rule rules[] = {
        {"model.embed_tokens", TESS_TP_VOCABULARY},
        {"*.qkv_proj", TESS_TP_COLUMN, COUNT(qkv), qkv},
        {"*.o_proj", TESS_TP_ROW, COUNT(heads), heads},
        {"*.gate_up_proj", TESS_TP_COLUMN, COUNT(gate_up), gate_up},
        {"*.down_proj", TESS_TP_ROW},
        {"*norm", TESS_TP_SEQUENCE},
        {"lm_head", TESS_TP_VOCABULARY},
    };
    return tess_tp_plan_create(rules, COUNT(rules), params->list, params->count, out);
}

tess_fsdp_opts llama_plan_fsdp(const llama_options *options) {
    const bool hybrid = options->replicate > 1;
    const tess_strategy strategies[] = {
        [LLAMA_FULL_SHARD] = hybrid ? TESS_HYBRID_SHARD : TESS_FULL_SHARD,
        [LLAMA_SHARD_GRAD_OP] = hybrid ? TESS_HYBRID_ZERO2 : TESS_SHARD_GRAD_OP,
        [LLAMA_NO_SHARD] = TESS_NO_SHARD};
    tess_fsdp_opts opts = TESS_FSDP_OPTS(.strategy = strategies[options->strategy]);
    opts.extension = tess_extension_dtensor(); /* all that FSDP learns of TP */
    opts.replicate_axis = hybrid ? "replicate" : NULL;
    opts.storage = options->storage == LLAMA_FLAT ? TESS_STORAGE_FLAT : TESS_STORAGE_PER_PARAM;
    opts.param_dtype = llama_compute_dtype(options);
    opts.reduce_dtype = TESS_F32;
    opts.offload = options->offload ? TESS_OFFLOAD_PINNED : TESS_OFFLOAD_NONE;
    opts.prefetch_depth = options->prefetch ? (int32_t)options->prefetch : TESS_PREFETCH_OFF;
    return opts;
}

/* A look-up's backward pass does not read the table; only a head that is tied to it does. */
tess_unit_opts llama_plan_embedding(const llama_config *config) {
    return (tess_unit_opts)TESS_UNIT_OPTS(.sharded_in_backward = !config->tied);
}
