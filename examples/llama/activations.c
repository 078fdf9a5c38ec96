#include "activations.h"

/* Enough tokens for the head's products to run at full speed, and no more. */
enum { CPU_LOGIT_TOKENS = 512, CUDA_LOGIT_TOKENS = 4096 };

tess_status llama_local_shape(const tess_tp_plan *plan, int64_t index, int64_t tp, int64_t tp_rank,
                              tess_shape *shape, tess_box *boxes) {
    const tess_shape mesh = TESS_SHAPE(tp);
    for (int i = 0; i < 3; i++) boxes[i] = (tess_box){0};
    return tess_layout_shard(tess_tp_plan_layout(plan, index), &mesh, &tp_rank, shape, boxes, NULL);
}

tess_status llama_sizes_of_rank(llama_sizes *sizes, const llama_config *config,
                                const llama_options *options, const tess_tp_plan *plan,
                                int64_t tp_rank) {
    tess_shape qkv, output, down, table;
    tess_box boxes[3];
    TRY(llama_local_shape(plan, 1 + QKV, options->tp, tp_rank, &qkv, boxes));
    TRY(llama_local_shape(plan, 1 + ATTENTION_OUTPUT, options->tp, tp_rank, &output, boxes));
    TRY(llama_local_shape(plan, 1 + DOWN, options->tp, tp_rank, &down, boxes));
    TRY(llama_local_shape(plan, EMBEDDING_TABLE, options->tp, tp_rank, &table, boxes));
    const int64_t samples = ceil_div(options->batch, options->replicate * options->dp);
    const int64_t tokens = ceil_div(samples, options->accumulate) * options->seq;
    const int64_t most_logits =
        options->device == LLAMA_CUDA ? CUDA_LOGIT_TOKENS : CPU_LOGIT_TOKENS;
    *sizes = (llama_sizes){.dtype = llama_compute_dtype(options),
                           .seq = options->seq,
                           .hidden = config->hidden,
                           .head_dim = config->head_dim,
                           .layers = config->layers,
                           .heads = output.dims[1] / config->head_dim,
                           .kv_heads = (qkv.dims[0] - output.dims[1]) / (2 * config->head_dim),
                           .ffn = down.dims[1],
                           .vocab = table.dims[0],
                           .first_vocab = boxes[0].start[0],
                           .step_tokens = samples * options->seq,
                           .tokens = tokens,
                           .outer_tokens =
                               options->sequence_parallel ? ceil_div(tokens, options->tp) : tokens,
                           .logit_tokens = ceil_div(tokens, ceil_div(tokens, most_logits)),
                           .recompute = options->recompute};
    const double row = (double)(config->hidden + qkv.dims[0] + sizes->ffn + sizes->vocab);
    if (row * (double)tokens * (double)config->layers < 0x1p56) return TESS_OK;
    return FAIL(TESS_ERR_MEMORY, "the activations of %lld tokens fit in no memory",
                (long long)tokens);
}

typedef struct arena {
    char *base;
    int64_t used;
} arena;

static void *take(arena *from, int64_t bytes) {
    void *pointer = from->base ? from->base + from->used : NULL;
    from->used += ceil_div(bytes, 256) * 256;
    return pointer;
}

int64_t llama_activations_place(llama_activations *a, const llama_sizes *s,
                                const llama_kernels *kernels, int32_t threads, void *base) {
    arena memory = {base, 0};
    const int64_t element = (int64_t)tess_dtype_bytes(s->dtype), column = s->tokens * element;
    const int64_t outer = s->outer_tokens * s->hidden * element;
    const int64_t queries = s->heads * s->head_dim, qkv = queries + 2 * s->kv_heads * s->head_dim;

    llama_saved saved = {0};
    for (int64_t layer = 0; layer < s->layers; layer++) {
        saved.input = take(&memory, outer);
        if (layer == 0 || !s->recompute) {
            saved.middle = take(&memory, outer);
            saved.qkv = take(&memory, qkv * column);
            saved.attended = take(&memory, queries * column);
            saved.gate_up = take(&memory, 2 * s->ffn * column);
            saved.lse = take(&memory, s->heads * s->tokens * (int64_t)sizeof(float));
        }
        if (a->saved) a->saved[layer] = saved;
    }
    a->ids = take(&memory, IDS_COUNT * s->step_tokens * (int64_t)sizeof(int32_t));
    a->rope_table = take(&memory, s->seq * s->head_dim * (int64_t)sizeof(float));
    a->output = take(&memory, outer);
    a->normed = take(&memory, outer);
    a->delta = take(&memory, outer);
    a->stream_grad = take(&memory, outer);

    arena head = memory;
    a->logits = take(&head, s->logit_tokens * s->vocab * element);
    a->inner[0] = take(&memory, max64(s->ffn, queries) * column);
    a->inner[1] = take(&memory, max64(s->ffn, qkv) * column);
    memory.used = max64(memory.used, head.used);

    const llama_attention_shape shape = {s->tokens / s->seq, s->seq, s->heads, s->kv_heads,
                                         s->head_dim};
    const size_t attention = kernels->attention_workspace_bytes(&shape, s->dtype, threads);
    const size_t norm = kernels->norm_workspace_bytes(s->outer_tokens, s->hidden);
    a->workspace = take(&memory, max64((int64_t)attention, (int64_t)norm));
    return memory.used;
}
