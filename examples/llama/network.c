#include "network.h"

#include "common.h"

#include <stdlib.h>
#include <tessera/float8.h>
#include <tessera/nf4.h>

/* TP talks the most, so it is the innermost axis: its ranks are neighbours on one host. */
int32_t llama_network_axes(const llama_options *options, tess_axis axes[5]) {
    int32_t count = 0;
    if (options->pp > 1) axes[count++] = (tess_axis){"pp", options->pp};
    if (options->replicate > 1) axes[count++] = (tess_axis){"replicate", options->replicate};
    axes[count++] = (tess_axis){"dp", options->dp};
    if (options->cp > 1) axes[count++] = (tess_axis){"cp", options->cp};
    axes[count++] = (tess_axis){"tp", options->tp};
    return count;
}

static tess_fsdp_opts fsdp_options(const llama_options *options) {
    const bool hybrid = options->replicate > 1;
    const tess_strategy strategies[] = {
        [LLAMA_FULL_SHARD] = hybrid ? TESS_HYBRID_SHARD : TESS_FULL_SHARD,
        [LLAMA_SHARD_GRAD_OP] = hybrid ? TESS_HYBRID_ZERO2 : TESS_SHARD_GRAD_OP,
        [LLAMA_NO_SHARD] = TESS_NO_SHARD};
    tess_fsdp_opts opts = TESS_FSDP_OPTS(.strategy = strategies[options->strategy]);
    opts.replicate_axis = hybrid ? "replicate" : NULL;
    opts.storage = options->storage == LLAMA_FLAT ? TESS_STORAGE_FLAT : TESS_STORAGE_PER_PARAM;
    opts.offload = options->offload ? TESS_OFFLOAD_PINNED : TESS_OFFLOAD_NONE;
    opts.prefetch_depth = options->prefetch ? (int32_t)options->prefetch : TESS_PREFETCH_OFF;
    return opts;
}

#define EVEN_ZERO(x) ((x) > 0 ? (x) : TESS_OPTIM_ZERO)
#define ADAMW .beta1 = EVEN_ZERO(o->beta1), .beta2 = EVEN_ZERO(o->beta2), .eps = EVEN_ZERO(o->eps)

/* A parameter joins the first group that matches it. */
int32_t llama_network_groups(const llama_config *c, const llama_options *o,
                             tess_optim_group groups[4]) {
    const tess_optim_group biases = TESS_OPTIM_GROUP(o->lr, ADAMW, .pattern = "*.bias");
    const tess_optim_group norms = TESS_OPTIM_GROUP(o->lr, ADAMW, .pattern = "*norm.weight");
    const tess_optim_group muon = TESS_OPTIM_GROUP(
        o->lr, o->weight_decay, .pattern = "model.layers.*", .algorithm = TESS_MUON_MATCH_RMS);
    int32_t count = 0;
    if (c->attention_bias || c->mlp_bias || c->family->qkv_bias) groups[count++] = biases;
    groups[count++] = norms;
    if (o->optimizer == LLAMA_MUON) groups[count++] = muon;
    groups[count++] = (tess_optim_group)TESS_OPTIM_GROUP(o->lr, o->weight_decay, ADAMW);
    return count;
}

/* Fills `norm` and returns it, or returns NULL if there is no name. */
static const tess_norm_opts *norm(tess_norm_opts *norm, const llama_config *c, const char *name) {
    *norm = (tess_norm_opts)TESS_NORM_OPTS(.name = name, .eps = c->norm_eps,
                                           .plus_one = c->family->norms_plus_one);
    return name ? norm : NULL;
}

static tess_attention_opts attention(llama_network *n, const llama_config *c, int kind) {
    const llama_family *f = c->family;
    const bool windowed = kind & LLAMA_WINDOWED;
    tess_attention_opts o =
        TESS_ATTENTION_OPTS(.qkv = "self_attn.qkv_proj", .output = "self_attn.o_proj",
                            .heads = c->heads, .kv_heads = c->kv_heads, .head_dim = c->head_dim,
                            .window = windowed ? c->window : 0, .scale = c->attention_scale,
                            .causal = !c->bidirectional, .residual_scale = c->residual_scale,
                            .qkv_bias = c->attention_bias || f->qkv_bias,
                            .output_bias = c->attention_bias);
    o.pre_norm = norm(&n->norms[0], c, f->norms[0]);
    o.post_norm = norm(&n->norms[1], c, f->norms[1]);
    o.q_norm = norm(&n->q_norm, c, f->qk_norm ? "self_attn.q_norm" : NULL);
    o.k_norm = norm(&n->k_norm, c, f->qk_norm ? "self_attn.k_norm" : NULL);
    o.norm_all_heads = f->qk_norm == LLAMA_ACROSS_HEADS;
    if (!(kind & LLAMA_UNROTATED)) o.rope = &c->rope[windowed && c->rope[1].struct_size];
    if (f->fused) return o;
    o.q_part = "q_proj";
    o.k_part = "k_proj";
    o.v_part = "v_proj";
    return o;
}

static tess_mlp_opts mlp(llama_network *n, const llama_config *c) {
    const llama_family *f = c->family;
    return (tess_mlp_opts)TESS_MLP_OPTS(.pre_norm = norm(&n->norms[2], c, f->norms[2]),
                                        .post_norm = norm(&n->norms[3], c, f->norms[3]),
                                        .residual_scale = c->residual_scale,
                                        .up = "mlp.gate_up_proj", .down = "mlp.down_proj",
                                        .gate_part = f->fused ? NULL : "gate_proj",
                                        .up_part = f->fused ? NULL : "up_proj", .width = c->ffn,
                                        .activation = c->activation, .gated = true,
                                        .bias = c->mlp_bias);
}

static tess_status describe_experts(llama_network *n, const llama_config *c,
                                    const llama_options *o) {
    const llama_family_experts *names = c->family->experts;
    if (!names) {
        if (o->balance <= 0 && o->ep == 1) return TESS_OK;
        return FAIL(TESS_ERR_ARGUMENT, "--ep and --balance need a model with experts");
    }
    n->expert = n->mlp;
    n->expert.up = "gate_up_proj";
    n->expert.gate_part = names->gate;
    n->expert.up_part = names->up;
    n->expert.down = names->down;
    n->expert.width = c->experts.width;
    n->experts =
        (tess_experts_opts)TESS_EXPERTS_OPTS(.mlp = &n->expert, .router = names->router,
                                             .name = names->experts, .experts = c->experts.count,
                                             .top_k = c->experts.top_k,
                                             .balance =
                                                 o->balance < 0 ? c->experts.balance : o->balance,
                                             .renormalise = c->experts.renormalise);
    return TESS_OK;
}

static void add(llama_network *n, const tess_layer_ops *ops, const void *opts, const char *scope) {
    n->layers[n->count++] = (tess_layer)TESS_LAYER(ops, opts, scope);
}

tess_status llama_network_create(llama_network *n, const llama_config *c, const llama_options *o) {
    *n = (llama_network){.layers = calloc(2 * c->layers + 2, sizeof *n->layers),
                         .scopes = calloc(c->layers, sizeof *n->scopes),
                         .fsdp = fsdp_options(o)};
    if (!n->layers || !n->scopes) return FAIL(TESS_ERR_MEMORY, "out of memory");
    n->opts = (tess_model_opts)TESS_MODEL_OPTS(.batch = o->batch, .length = o->seq,
                                               .micro_batches = o->accumulate,
                                               .init_deviation = c->init_deviation,
                                               .fsdp = &n->fsdp, .dtype = llama_compute_dtype(o),
                                               .sequence_parallel = o->sequence_parallel,
                                               .recompute = o->recompute, .documents = o->pack,
                                               .fast_attention = o->fast_attention);
    if (o->dtype == LLAMA_FP8) TRY(tess_float8_create(&n->opts.linear_extension));
    n->opts.exact = o->exact;
    n->opts.ep = o->ep;
    n->opts.interleave = (int32_t)o->interleave;
    n->opts.pp_reshard = o->pp_reshard;
    n->opts.frozen = o->freeze;
    n->opts.lora_rank = o->lora;
    n->opts.lora_alpha = o->lora_alpha;
    n->opts.lora_targets = o->lora_targets;
    if (o->lora) {
        n->opts.frozen_dtype = o->base_dtype == LLAMA_BASE_F32    ? TESS_F32
                               : o->base_dtype == LLAMA_BASE_BF16 ? TESS_BF16
                                                                  : n->opts.dtype;
        if (o->base_dtype == LLAMA_BASE_NF4) TRY(tess_nf4_create(NULL, &n->opts.linear_extension));
    }
    n->opts.optim_groups = n->groups;
    n->opts.optim_group_count = llama_network_groups(c, o, n->groups);
    n->embedding =
        (tess_embedding_opts)TESS_EMBEDDING_OPTS(.name = "model.embed_tokens", .rows = c->vocab,
                                                 .width = c->hidden, .scale = c->embedding_scale,
                                                 .padding =
                                                     c->pad_token < 0 ? NULL : &c->pad_token);
    for (int kind = 0; kind < LLAMA_ATTENTION_KINDS; kind++)
        n->attention[kind] = attention(n, c, kind);
    n->mlp = mlp(n, c);
    TRY(describe_experts(n, c, o));
    n->head = (tess_head_opts)TESS_HEAD_OPTS(.norm = norm(&n->last_norm, c, "model.norm"),
                                             .name = "lm_head", .classes = c->vocab,
                                             .tied_to = c->tied ? LLAMA_EMBEDDING_NAME : NULL,
                                             .scale = 1 / c->logit_divisor);

    add(n, tess_embedding_layer(), &n->embedding, NULL);
    for (int i = 0; i < c->layers; i++) {
        snprintf(n->scopes[i], sizeof n->scopes[i], "model.layers.%d", i);
        add(n, tess_attention_layer(), &n->attention[c->kinds[i] & ~LLAMA_SPARSE], n->scopes[i]);
        if (c->kinds[i] & LLAMA_SPARSE) {
            add(n, tess_experts_layer(), &n->experts, n->scopes[i]);
        } else {
            add(n, tess_mlp_layer(), &n->mlp, n->scopes[i]);
        }
    }
    add(n, tess_head_layer(), &n->head, NULL);
    return TESS_OK;
}

void llama_network_release(llama_network *network) {
    tess_extension_release(&network->opts.linear_extension);
    free(network->layers);
    free(network->scopes);
    *network = (llama_network){0};
}
