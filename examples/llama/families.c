#include "families.h"

#define PRE_NORMS                                                                                  \
    { "input_layernorm", NULL, "post_attention_layernorm", NULL }
#define BIASES (LLAMA_READS_ATTENTION_BIAS | LLAMA_READS_MLP_BIAS)
#define QWEN_DEFAULTS                                                                              \
    "'num_key_value_heads': 32, 'sliding_window': 4096, 'max_window_layers': 28, "                 \
    "'max_position_embeddings': 32768"

static const llama_family_experts mixtral = {
    "block_sparse_moe.gate", "block_sparse_moe.experts", "w1", "w3", "w2", 8};
static const llama_family_experts qwen = {"mlp.gate", "mlp.experts", "gate_proj",
                                          "up_proj",  "down_proj",   128};

const llama_family llama_families[] = {
    {"llama", "LlamaForCausalLM", "{}", .reads = BIASES, .norms = PRE_NORMS},
    {"mistral", "MistralForCausalLM",
     "{'num_key_value_heads': 8, 'sliding_window': 4096, 'max_position_embeddings': 131072}",
     .windows = LLAMA_ALL_WINDOWS, .norms = PRE_NORMS},
    {"qwen2", "Qwen2ForCausalLM", "{" QWEN_DEFAULTS "}", .windows = LLAMA_LATE_WINDOWS,
     .norms = PRE_NORMS, .qkv_bias = true},
    {"qwen3", "Qwen3ForCausalLM", "{" QWEN_DEFAULTS ", 'head_dim': 128}",
     .reads = LLAMA_READS_ATTENTION_BIAS, .windows = LLAMA_LATE_WINDOWS, .norms = PRE_NORMS,
     .qk_norm = LLAMA_BY_HEAD},
    {"gemma3_text", "Gemma3ForCausalLM",
     "{'num_key_value_heads': 4, 'head_dim': 256, 'pad_token_id': 0, 'tie_word_embeddings': true, "
     "'hidden_activation': 'gelu_pytorch_tanh', 'query_pre_attn_scalar': 256, "
     "'sliding_window': 4096, 'sliding_window_pattern': 6, 'rope_theta': 1e6, "
     "'max_position_embeddings': 131072}",
     .reads = LLAMA_READS_ATTENTION_BIAS | LLAMA_READS_GEMMA, .windows = LLAMA_PATTERN_WINDOWS,
     .norms = {"input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm",
               "post_feedforward_layernorm"},
     .qk_norm = LLAMA_BY_HEAD, .norms_plus_one = true},
    {"phi3", "Phi3ForCausalLM",
     "{'rms_norm_eps': 1e-5, 'pad_token_id': 32000, 'max_position_embeddings': 4096, "
     "'original_max_position_embeddings': 4096}",
     .reads = LLAMA_READS_PHI_ROPE, .windows = LLAMA_ALL_WINDOWS, .norms = PRE_NORMS,
     .fused = true},
    {"olmo2", "Olmo2ForCausalLM", "{'rms_norm_eps': 1e-5, 'pad_token_id': 1}",
     .reads = LLAMA_READS_ATTENTION_BIAS,
     .norms = {NULL, "post_attention_layernorm", NULL, "post_feedforward_layernorm"},
     .qk_norm = LLAMA_ACROSS_HEADS},
    {"granite", "GraniteForCausalLM", "{'attention_multiplier': 1}",
     .reads = BIASES | LLAMA_READS_MULTIPLIERS, .norms = PRE_NORMS},
    {"smollm3", "SmolLM3ForCausalLM",
     "{'num_key_value_heads': 4, 'pad_token_id': 128004, 'tie_word_embeddings': true, "
     "'rope_theta': 2e6, 'no_rope_layer_interval': 4, 'max_position_embeddings': 32768}",
     .reads = BIASES | LLAMA_READS_NO_ROPE_LAYERS, .windows = LLAMA_UNROTATED_WINDOWS,
     .norms = PRE_NORMS},
    {"mixtral", "MixtralForCausalLM",
     "{'num_key_value_heads': 8, 'rms_norm_eps': 1e-5, 'rope_theta': 1e6, "
     "'num_experts_per_tok': 2, 'router_aux_loss_coef': 0.001, 'max_position_embeddings': 131072}",
     .windows = LLAMA_ALL_WINDOWS, .norms = PRE_NORMS, .experts = &mixtral},
    {"qwen3_moe", "Qwen3MoeForCausalLM",
     "{'num_key_value_heads': 4, 'sliding_window': 4096, 'moe_intermediate_size': 768, "
     "'num_experts_per_tok': 8, 'router_aux_loss_coef': 0.001, 'max_position_embeddings': 32768}",
     .reads = LLAMA_READS_ATTENTION_BIAS | LLAMA_READS_SPARSE_LAYERS,
     .windows = LLAMA_SWITCHED_WINDOWS, .norms = PRE_NORMS, .experts = &qwen,
     .qk_norm = LLAMA_BY_HEAD},
    {0},
};
