/* The model families that the trainer knows: how each departs from Llama. */
#ifndef LLAMA_FAMILIES_H
#define LLAMA_FAMILIES_H

#include <tessera/base.h>

/* Which layers see only "sliding_window" tokens. The last three yield to "layer_types". */
typedef enum llama_windows {
    LLAMA_NO_WINDOWS,
    LLAMA_ALL_WINDOWS,
    LLAMA_SWITCHED_WINDOWS,  /* all, with "use_sliding_window" */
    LLAMA_LATE_WINDOWS,      /* with "use_sliding_window", those from "max_window_layers" on */
    LLAMA_UNROTATED_WINDOWS, /* with "use_sliding_window", those without RoPE */
    LLAMA_PATTERN_WINDOWS    /* all but every "sliding_window_pattern"th; RoPE is by layer type */
} llama_windows;

/* The keys that transformers reads for only some families. */
enum {
    LLAMA_READS_ATTENTION_BIAS = 1,
    LLAMA_READS_MLP_BIAS = 2,
    LLAMA_READS_MULTIPLIERS = 4,    /* Granite's four */
    LLAMA_READS_NO_ROPE_LAYERS = 8, /* and "no_rope_layer_interval" */
    LLAMA_READS_PHI_ROPE = 16,      /* "partial_rotary_factor", and older names of longrope */
    LLAMA_READS_GEMMA = 32,         /* "hidden_activation", "query_pre_attn_scalar" and the like */
    LLAMA_READS_SPARSE_LAYERS = 64  /* "mlp_only_layers", "moe_intermediate_size" and the like */
};

typedef enum llama_qk_norm { LLAMA_NO_QK_NORM, LLAMA_BY_HEAD, LLAMA_ACROSS_HEADS } llama_qk_norm;

/* The names of a sparse layer's modules, and of those of one expert. */
typedef struct llama_family_experts {
    const char *router, *experts, *gate, *up, *down;
    int64_t count; /* by default */
} llama_family_experts;

typedef struct llama_family {
    const char *model_type, *architecture;
    const char *defaults; /* JSON with ' for ": transformers' defaults, where not Llama's */
    unsigned reads;
    llama_windows windows;
    const char *norms[4]; /* before and after attention, then before and after the MLP */
    const llama_family_experts *experts; /* NULL in a dense family */
    llama_qk_norm qk_norm;
    bool qkv_bias;
    bool fused;          /* files hold qkv_proj and gate_up_proj whole */
    bool norms_plus_one; /* norms scale by 1 + weight */
} llama_family;

/* The first is Llama; the list ends with a NULL model_type. */
extern const llama_family llama_families[];

#endif
