/* Layers, with tensor and sequence parallelism built in. model.h runs a list of them.
 *
 * A layer maps one activation to the next. An activation has a row for each token, and rows are
 * padded to a multiple of 16 bytes, as tess_tp_linear's `padded` expects. */
#ifndef TESSERA_NN_H
#define TESSERA_NN_H

#include <tessera/ops.h>
#include <tessera/tp.h>

TESS_BEGIN_DECLS

/* What a layer is told, and tells, while it declares itself. The library makes it, and later
 * versions may add fields. */
typedef struct tess_layer_setup {
    size_t struct_size;
    tess_context *context; /* NULL when the model is only being estimated */
    tess_dtype dtype;      /* of activations and of gathered parameters */
    tess_device device;
    int64_t samples,
        length;          /* of the largest micro-batch; along "cp", a rank's share of `length` */
    int64_t rows;        /* the most of its tokens that a rank holds between blocks */
    int64_t input_width; /* on this rank; 0 if there is no input */
    int32_t input_split; /* ranks have every token and their own features, as behind a column */

    /* The layer sets these. The output starts out like the input, and the rest as 0. */
    int32_t output_split;
    int64_t output_width;
    int64_t saved_bytes;   /* kept from a micro-batch's forward pass until its backward pass */
    int64_t scratch_bytes; /* for the length of one call */
    int32_t backward_reads_nothing; /* no input, parameter or saved byte, as in an embedding */
    int32_t reserved;
    /* Multiply-adds for a token on all TP ranks together, by which pipeline stages are balanced.
     * Each matrix that the layer declares adds its elements. The same on every rank. */
    double cost;

    int64_t whole_length; /* of a sample, on all ranks along "cp" together */
    int32_t cp_rank, cp_size, ep_rank, ep_size;
} tess_layer_setup;

typedef struct tess_layer_param {
    size_t struct_size;
    const char *name; /* within the layer's scope */
    tess_shape shape; /* global */
    /* As in tess_tp_rule. TESS_TP_REPLICATE is refused, since it does not say whether the gradient
     * is partial: a whole parameter is TESS_TP_SEQUENCE or TESS_TP_SHARED. */
    tess_tp_style style;
    int32_t part_count;
    const tess_part *parts;
    double mean, deviation; /* of its normally distributed first values */
    const char *tied_to;    /* the full name of an earlier parameter, of which it is another name */
    /* Makes it an expert's: 1 + the ep_rank of the only ranks that hold it. All ranks declare it,
     * and on the others its place in a pass's `params` is NULL. */
    int64_t ep_owner;
} tess_layer_param;
#define TESS_LAYER_PARAM(...) TESS_SIZED(tess_layer_param, __VA_ARGS__)

/* Declares the layer's next parameter. `local`, unless NULL, receives this rank's shape. */
TESS_API tess_status tess_layer_add_param(tess_layer_setup *setup, const tess_layer_param *param,
                                          tess_shape *local);

/* One micro-batch at one layer, which may have no samples. The library makes it, and later versions
 * may add fields. Data is in device memory, and ready in the order of `stream`. */
typedef struct tess_layer_pass {
    size_t struct_size;
    tess_stream *stream;
    tess_tp *tp;
    int64_t samples, length;
    const int32_t *ids, *targets, *positions; /* of all samples * length tokens */
    const int32_t *document_starts; /* in host memory, ascending; NULL if each sample is one */
    int64_t document_count;
    const tess_dtensor *const *params; /* in the order of declaring */
    void *saved, *scratch;             /* aligned to 256 bytes */
    tess_tensor input;
    int64_t input_stride, output_stride; /* elements from row to row, of their gradients too */

    /* Forward writes it. With `saved_only` it need not: the run is for the backward pass alone. */
    tess_tensor output;
    int32_t saved_only;
    tess_sum_order order; /* for the layer's products; not 0 in exact mode */

    /* Backward writes `input_grad` and each of `grads`, and may spoil `output_grad`. Those are f32,
     * or f64 in exact mode, and a frozen parameter's has no tensor. */
    tess_tensor output_grad, input_grad;
    const tess_tp_result *grads;

    const struct tess_nn_run *run; /* for the library's own layers */

    /* Along "cp", `length` and the arrays above are of this rank's tokens: see tess_cp_share. Only
     * `document_starts` counts the tokens of whole samples. */
    int64_t whole_length;
    tess_group *cp_group, *ep_group; /* of one rank where there is no such axis */
} tess_layer_pass;

/* The tokens of each sample that rank `cp_rank` holds: from bounds[0] up to bounds[1], and then
 * from bounds[2] up to bounds[3]. An early and a late stretch even out the work of causal
 * attention. Returns their number, which may be 0, and differs between ranks by at most one. */
TESS_API int64_t tess_cp_share(int64_t whole_length, int32_t cp_size, int32_t cp_rank,
                               int64_t bounds[4]);

/* Writes the gradient dy^T * x of the layer's matrix number `index`, unless it is frozen, as exact
 * mode needs it. Both have the input's rows. Collective along "tp". */
TESS_API tess_status tess_layer_weight_grad(const tess_layer_pass *pass, int32_t index,
                                            tess_matrix dy, tess_matrix x);

/* A kind of layer. `state` is `state_bytes` of zeroed host memory for each layer of the kind. The
 * passes only enqueue, and are called on every rank. */
typedef struct tess_layer_ops {
    size_t struct_size;
    size_t state_bytes;
    tess_status (*declare)(void *state, const void *opts, tess_layer_setup *setup);
    tess_status (*forward)(void *state, const tess_layer_pass *pass);
    tess_status (*backward)(void *state, const tess_layer_pass *pass);
} tess_layer_ops;
#define TESS_LAYER_OPS(...) TESS_SIZED(tess_layer_ops, __VA_ARGS__)

/* Neighbours with the same scope are one FSDP unit. */
typedef struct tess_layer {
    size_t struct_size;
    const tess_layer_ops *ops;
    const void *opts;  /* for `declare` */
    const char *scope; /* goes before its parameters' names, with a dot; may be NULL */
} tess_layer;
#define TESS_LAYER(...) TESS_SIZED(tess_layer, __VA_ARGS__)

/* The library's layers follow. Each takes the options of its name, and keeps no pointer to them.
 * Names are those of modules, to which ".weight" and ".bias" are added. Matrices and tables start
 * with the model's init_deviation, biases as 0 and norms as the identity. */

/* Looks up the ids or, with `by_position`, adds the row of each token's position to the input. */
typedef struct tess_embedding_opts {
    size_t struct_size;
    const char *name;
    int64_t rows, width;
    double scale;           /* multiplies the rows; default 1 */
    const int64_t *padding; /* an id whose row gets no gradient from look-ups */
    int32_t by_position;
    int32_t reserved;
} tess_embedding_opts;
#define TESS_EMBEDDING_OPTS(...) TESS_SIZED(tess_embedding_opts, __VA_ARGS__)
TESS_API const tess_layer_ops *tess_embedding_layer(void);

typedef struct tess_linear_opts {
    size_t struct_size;
    const char *name;
    int64_t inputs, outputs;
    tess_tp_style style; /* a COLUMN style splits the output, for a ROW style; default: whole */
    int32_t bias;
} tess_linear_opts;
#define TESS_LINEAR_OPTS(...) TESS_SIZED(tess_linear_opts, __VA_ARGS__)
TESS_API const tess_layer_ops *tess_linear_layer(void);

typedef enum tess_norm_kind {
    TESS_RMS_NORM = 0,
    TESS_LAYER_NORM = 1,
    TESS_LAYER_NORM_NO_BIAS = 2
} tess_norm_kind;

typedef struct tess_norm_opts {
    size_t struct_size;
    const char *name;
    double eps; /* default 1e-5 */
    tess_norm_kind kind;
    int32_t plus_one; /* scale by 1 + weight, as Gemma does */
} tess_norm_opts;
#define TESS_NORM_OPTS(...) TESS_SIZED(tess_norm_opts, __VA_ARGS__)
TESS_API const tess_layer_ops *tess_norm_layer(void);

typedef enum tess_activation { TESS_SILU, TESS_GELU, TESS_GELU_TANH } tess_activation;

/* The MLP and attention are residual blocks, x + residual_scale * post_norm(f(pre_norm(x))), in
 * which either norm may be NULL. With `transposed` their matrices are [in, out], like GPT-2's. */
typedef struct tess_mlp_opts {
    size_t struct_size;
    const tess_norm_opts *pre_norm, *post_norm;
    double residual_scale; /* default 1 */
    const char *up, *down;
    /* If gated, `up` is the gate and the up projection fused, in that order. Files hold it whole,
     * or apart under these names, each in place of its last component. */
    const char *gate_part, *up_part;
    int64_t width; /* of the activation */
    tess_activation activation;
    int32_t gated, bias, transposed;
} tess_mlp_opts;
#define TESS_MLP_OPTS(...) TESS_SIZED(tess_mlp_opts, __VA_ARGS__)
TESS_API const tess_layer_ops *tess_mlp_layer(void);

/* A residual block in which each token takes the `top_k` likeliest of `experts` MLPs, weighted by
 * the router's softmax. No token is dropped. The model's `ep` splits the experts over ranks, and TP
 * cuts each. The first forward pass of a micro-batch waits once, for the experts' token counts.
 * Exact mode, fp8, biases and LoRA's adapters on these modules are refused. */
typedef struct tess_experts_opts {
    size_t struct_size;
    const tess_mlp_opts *mlp; /* the block's norms and scale, and each expert */
    const char *router;
    const char *name;   /* expert 3 has the modules "<name>.3.<up>" and "<name>.3.<down>" */
    const char *shared; /* an expert that every token takes with weight 1; may be NULL */
    int64_t experts, top_k;
    int64_t shared_width; /* default: the others' */
    /* Training adds this times the balancing loss, as in transformers' Mixtral, to the loss. It is
     * taken over all layers and ranks for each micro-batch, and averaged. Refused with "pp". */
    double balance;
    int32_t renormalise; /* a token's weights add up to 1 */
    int32_t reserved;
} tess_experts_opts;
#define TESS_EXPERTS_OPTS(...) TESS_SIZED(tess_experts_opts, __VA_ARGS__)
TESS_API const tess_layer_ops *tess_experts_layer(void);

typedef enum tess_rope_kind {
    TESS_ROPE_DEFAULT = 0,
    TESS_ROPE_LINEAR = 1,  /* every frequency is divided by `factor` */
    TESS_ROPE_LLAMA3 = 2,  /* the slow ones are, and those between slow and fast in part */
    TESS_ROPE_YARN = 3,    /* the same, with YaRN's ramp */
    TESS_ROPE_LONGROPE = 4 /* each by its own factor: the long one if length > original_length */
} tess_rope_kind;

/* Rotary positions, on the two halves of a head's first `dims` elements. */
typedef struct tess_rope_opts {
    size_t struct_size;
    tess_rope_kind kind;
    int32_t no_truncate; /* YaRN's ramp may begin and end between frequencies */
    int64_t dims;        /* default: the head's width */
    double theta;        /* default 10000 */
    double factor, original_length;
    double slow_turns, fast_turns;              /* in original_length positions */
    double magnitude;                           /* multiplies cosines and sines; default 1 */
    const double *short_factors, *long_factors; /* dims / 2 of each */
} tess_rope_opts;
#define TESS_ROPE_OPTS(...) TESS_SIZED(tess_rope_opts, __VA_ARGS__)

/* Self-attention within each document. TP cuts between heads, on any number of ranks. */
typedef struct tess_attention_opts {
    size_t struct_size;
    const tess_norm_opts *pre_norm, *post_norm;
    double residual_scale;
    const char *qkv, *output;
    const char *q_part, *k_part, *v_part;  /* like the MLP's parts */
    const tess_norm_opts *q_norm, *k_norm; /* both or neither; of each head, before `rope` */
    const tess_rope_opts *rope;            /* default: none */
    int64_t heads;
    int64_t kv_heads; /* default: heads */
    int64_t head_dim; /* default: the input's width / heads */
    int64_t window;   /* a token sees those less than this far away; default: all */
    double scale;     /* default: 1 / sqrt(head_dim) */
    int32_t causal;
    int32_t norm_all_heads; /* q_norm and k_norm are RMSNorms across all heads instead */
    int32_t qkv_bias, output_bias, transposed;
    int32_t reserved;
} tess_attention_opts;
#define TESS_ATTENTION_OPTS(...) TESS_SIZED(tess_attention_opts, __VA_ARGS__)
TESS_API const tess_layer_ops *tess_attention_layer(void);

/* The last layer: logits over a vocabulary or classes, and their cross-entropy with the targets.
 * The logits exist for a chunk of tokens at a time. */
typedef struct tess_head_opts {
    size_t struct_size;
    const tess_norm_opts *norm; /* of the input; may be NULL */
    const char *name;
    const char *tied_to; /* the full name of an embedding's weight */
    int64_t classes;
    double scale; /* multiplies the product; default 1 */
    int32_t bias;
    int32_t reserved;
} tess_head_opts;
#define TESS_HEAD_OPTS(...) TESS_SIZED(tess_head_opts, __VA_ARGS__)
TESS_API const tess_layer_ops *tess_head_layer(void);

TESS_END_DECLS
#endif
