/* The tensors of a Llama's training state, cut as FSDP over tensor parallelism cuts them. */
#ifndef TESS_TESTS_BENCH_CHECKPOINT_MODEL_H
#define TESS_TESTS_BENCH_CHECKPOINT_MODEL_H

#include <stdio.h>
#include <tessera/layout.h>

typedef struct llama_shape {
    int64_t hidden, ffn, layers, kv_rows, vocabulary;
} llama_shape;

typedef struct state_entry {
    char name[96];
    tess_layout layout; /* on a dp x tp mesh */
    tess_dtype dtype;
} state_entry;

/* Each parameter has a weight, two Adam moments and a step count. */
enum { ENTRIES_PER_PARAMETER = 4, PARAMETERS_PER_LAYER = 9, OTHER_PARAMETERS = 3 };

static inline int64_t state_entry_count(const llama_shape *m) {
    return ENTRIES_PER_PARAMETER * (OTHER_PARAMETERS + PARAMETERS_PER_LAYER * m->layers);
}

static inline state_entry state_entry_at(const llama_shape *m, int64_t index) {
    const struct {
        const char *name;
        tess_shape shape;
        tess_placement tp;
    } kinds[OTHER_PARAMETERS + PARAMETERS_PER_LAYER] = {
        {"model.embed_tokens", TESS_SHAPE(m->vocabulary, m->hidden), TESS_REPLICATE},
        {"model.norm", TESS_SHAPE(m->hidden), TESS_REPLICATE},
        {"lm_head", TESS_SHAPE(m->vocabulary, m->hidden), TESS_REPLICATE},
        {"input_layernorm", TESS_SHAPE(m->hidden), TESS_REPLICATE},
        {"self_attn.q_proj", TESS_SHAPE(m->hidden, m->hidden), TESS_SHARD(0)},
        {"self_attn.k_proj", TESS_SHAPE(m->kv_rows, m->hidden), TESS_SHARD(0)},
        {"self_attn.v_proj", TESS_SHAPE(m->kv_rows, m->hidden), TESS_SHARD(0)},
        {"self_attn.o_proj", TESS_SHAPE(m->hidden, m->hidden), TESS_SHARD(1)},
        {"post_attention_layernorm", TESS_SHAPE(m->hidden), TESS_REPLICATE},
        {"mlp.gate_proj", TESS_SHAPE(m->ffn, m->hidden), TESS_SHARD(0)},
        {"mlp.up_proj", TESS_SHAPE(m->ffn, m->hidden), TESS_SHARD(0)},
        {"mlp.down_proj", TESS_SHAPE(m->hidden, m->ffn), TESS_SHARD(1)}};
    static const char *const suffixes[] = {"", "/exp_avg", "/exp_avg_sq", "/step"};

    const int64_t role = index % ENTRIES_PER_PARAMETER;
    int64_t kind = index / ENTRIES_PER_PARAMETER;
    char layer[40] = "";
    if (kind >= OTHER_PARAMETERS) {
        kind -= OTHER_PARAMETERS;
        snprintf(layer, sizeof layer, "model.layers.%d.", (int)(kind / PARAMETERS_PER_LAYER));
        kind = OTHER_PARAMETERS + kind % PARAMETERS_PER_LAYER;
    }
    state_entry entry = {.layout = {kinds[kind].shape, {TESS_SHARD_ORDERED(0, 1), kinds[kind].tp}},
                         .dtype = TESS_F32};
    if (role == ENTRIES_PER_PARAMETER - 1) entry = (state_entry){.dtype = TESS_I64};
    snprintf(entry.name, sizeof entry.name, "%s/%s%s.weight%s", role ? "optim" : "model", layer,
             kinds[kind].name, suffixes[role]);
    return entry;
}

#endif
