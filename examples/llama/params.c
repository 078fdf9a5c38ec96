#include "params.h"

#include <stdio.h>
#include <stdlib.h>

static void add(llama_params *params, const char *name, tess_shape shape) {
    params->list[params->count++] = (tess_tp_param){name, shape};
}

static void add_layer(llama_params *params, const llama_config *c, int layer) {
    const int64_t queries = c->heads * c->head_dim, keys = c->kv_heads * c->head_dim;
    const tess_tp_param modules[LAYER_PARAMS] = {
        [ATTENTION_NORM] = {"input_layernorm", TESS_SHAPE(c->hidden)},
        [QKV] = {"self_attn.qkv_proj", TESS_SHAPE(queries + 2 * keys, c->hidden)},
        [ATTENTION_OUTPUT] = {"self_attn.o_proj", TESS_SHAPE(c->hidden, queries)},
        [MLP_NORM] = {"post_attention_layernorm", TESS_SHAPE(c->hidden)},
        [GATE_UP] = {"mlp.gate_up_proj", TESS_SHAPE(2 * c->ffn, c->hidden)},
        [DOWN] = {"mlp.down_proj", TESS_SHAPE(c->hidden, c->ffn)},
    };
    for (int i = 0; i < LAYER_PARAMS; i++) {
        char *name = params->names[params->count];
        snprintf(name, sizeof *params->names, "model.layers.%d.%s.weight", layer, modules[i].name);
        add(params, name, modules[i].shape);
    }
}

tess_status llama_params_create(llama_params *params, const llama_config *config) {
    const int64_t count = 1 + config->layers * LAYER_PARAMS + HEAD_PARAMS;
    *params = (llama_params){.list = calloc(count, sizeof *params->list),
                             .names = calloc(count, sizeof *params->names),
                             .blocks = config->layers + 2};
    if (!params->list || !params->names) return FAIL(TESS_ERR_MEMORY, "out of memory");
    const tess_shape table = TESS_SHAPE(config->vocab, config->hidden);
    add(params, LLAMA_EMBEDDING_NAME, table);
    for (int layer = 0; layer < config->layers; layer++) add_layer(params, config, layer);
    add(params, "model.norm.weight", (tess_shape)TESS_SHAPE(config->hidden));
    add(params, LLAMA_HEAD_NAME, table);
    return TESS_OK;
}

void llama_params_release(llama_params *params) {
    free(params->list);
    free(params->names);
    *params = (llama_params){0};
}

llama_range llama_params_block(const llama_params *params, int64_t block) {
    if (block == 0) return (llama_range){0, 1};
    return (llama_range){1 + (block - 1) * LAYER_PARAMS,
                         block == params->blocks - 1 ? HEAD_PARAMS : LAYER_PARAMS};
}
