/* Tensor parallelism: a plan that lays parameters out, and the layers that compute with them.
 *
 * Weights are DTensors on tess_tp_mesh, in PyTorch's [out, in] order unless their style is
 * transposed. Activations are local tensors in device memory: the last dimension is the features
 * and the others together count the tokens.
 * Between blocks an activation is *residual*: each rank has every token or, under sequence
 * parallelism, those of tess_tp_tokens. From a column layer to a row layer it is *sharded*: each
 * rank has every token and its own features, of which there may be none.
 *
 * The layers and the loss enqueue their work on the stream of their tess_tp and return. They are
 * collective over its ranks, allocate nothing, and check arguments only locally. */
#ifndef TESSERA_TP_H
#define TESSERA_TP_H

#include <tessera/dtensor.h>

TESS_BEGIN_DECLS

/* One mesh axis, and the workspace that all layers on it share. */
typedef struct tess_tp tess_tp;

typedef struct tess_tp_opts {
    size_t struct_size;
    tess_stream *stream; /* borrowed; default: the context's */
    int32_t sequence_parallel;
    /* Sequence parallelism sizes its workspace for the largest residual activation: */
    tess_dtype dtype;   /* default f32 */
    int64_t max_tokens; /* over all the axis's ranks */
    int64_t max_width;
    /* A linear layer's collective overlaps its product in this many chunks of tokens; 1 is none.
     * Default: TESSERA_TP_CHUNKS, or else up to 4 large ones on GPUs and between hosts. */
    int64_t chunks;
} tess_tp_opts;
#define TESS_TP_OPTS(...) TESS_SIZED(tess_tp_opts, __VA_ARGS__)

/* Sets up tensor parallelism along `axis`. Collective over `mesh`. */
TESS_API tess_status tess_tp_create(tess_mesh *mesh, const char *axis, const tess_tp_opts *opts,
                                    tess_tp **out);

/* Frees the workspace, after waiting for enqueued work. */
TESS_API void tess_tp_release(tess_tp **tp);

/* The one-axis slice of the mesh, on which weights lie. */
TESS_API tess_mesh *tess_tp_mesh(const tess_tp *tp);

/* How many of `tokens` tokens this rank's residual activations hold, and in *first, unless that is
 * NULL, the first of them. Chunks are ceil(tokens / ranks) long, so the last may be short or empty.
 * Without sequence parallelism a rank holds them all. */
TESS_API int64_t tess_tp_tokens(const tess_tp *tp, int64_t tokens, int64_t *first);

typedef enum tess_tp_style {
    TESS_TP_REPLICATE = 0,  /* whole on every rank, as are parameters that no rule matches */
    TESS_TP_COLUMN = 1,     /* weight and bias are cut by output features */
    TESS_TP_ROW = 2,        /* the weight is cut by input features; the bias is whole */
    TESS_TP_VOCABULARY = 3, /* an embedding or an output head, cut by rows */
    TESS_TP_SEQUENCE = 4,   /* whole, and applied to residual activations, like a block's norm: its
                               gradients are partial under sequence parallelism */
    TESS_TP_SHARED = 5,     /* whole, and applied to sharded activations, like a norm of each head:
                               its gradients are always partial */
    /* COLUMN and ROW for a weight that is [in, out] in memory and in files, like GPT-2's: */
    TESS_TP_COLUMN_TRANSPOSED = 6,
    TESS_TP_ROW_TRANSPOSED = 7
} tess_tp_style;

/* A name's *module* is the name less a final ".weight" or ".bias". A rule applies to a parameter if
 * its pattern, in which `*`, `?` and `[...]` are as in the shell, matches the name or the module.
 *
 * `parts` say how the cut dimension is fused and where it may be cut; without them it is cut
 * anywhere. A part's name replaces the module's last component: part "k_proj" of
 * "layers.3.qkv_proj.weight" is stored as "layers.3.k_proj.weight". If no part has a name, the
 * parameter is stored whole under its own. Replicated parts have partial gradients. */
typedef struct tess_tp_rule {
    const char *pattern;
    tess_tp_style style;
    int32_t part_count;
    const tess_part *parts;
} tess_tp_rule;

typedef struct tess_tp_param {
    const char *name;
    tess_shape shape; /* global */
} tess_tp_param;

typedef struct tess_tp_plan tess_tp_plan;

/* Gives each parameter the first rule that applies to it. A rule that no parameter gets is an
 * error. Needs no context, and holds for any number of ranks. */
TESS_API tess_status tess_tp_plan_create(const tess_tp_rule *rules, int32_t rule_count,
                                         const tess_tp_param *params, int64_t param_count,
                                         tess_tp_plan **out);

/* Frees the plan. DTensors made from it stay valid. */
TESS_API void tess_tp_plan_release(tess_tp_plan **plan);

/* The layout of params[index] on a mesh of one axis, or NULL if there is no such parameter. */
TESS_API const tess_layout *tess_tp_plan_layout(const tess_tp_plan *plan, int64_t index);

/* Makes params[index] a DTensor without storage on tess_tp_mesh, marked if its gradients are
 * partial. Hand it to FSDP, or give it memory with tess_dtensor_bind. */
TESS_API tess_status tess_tp_plan_dtensor(const tess_tp_plan *plan, int64_t index,
                                          const tess_tp *tp, tess_dtype dtype, tess_dtensor **out);

/* Where a result goes. Its dtype is that of the weight, or f32. It overlaps no other argument. */
typedef struct tess_tp_result {
    const tess_tensor *tensor; /* a gradient that no rank wants may be NULL */
    int32_t add;               /* add to the tensor instead of overwriting it */
    int32_t reserved;          /* 0 */
} tess_tp_result;

/* The arguments of output = input * weight^T + bias and of its backward pass. The weight, `input`
 * and `output_grad` are all f32, all bf16 or all f16. A parameter's gradient has its local shape.
 */
typedef struct tess_tp_linear {
    size_t struct_size;
    const tess_dtensor *weight;
    const tess_dtensor *bias; /* forward; may be NULL. It is cut like the output features. */
    const tess_tensor *input; /* forward, and backward for weight_grad */
    tess_tp_result output;    /* forward */
    const tess_tensor *output_grad;
    tess_tp_result input_grad, weight_grad, bias_grad;
    /* Do not communicate: residual arguments hold every token, and a residual result is this rank's
     * partial sum. Several layers, or chunks of tokens, can then share one tess_tp_gather and one
     * tess_tp_reduce. */
    int32_t local;
    int32_t reserved; /* 0 */
    /* Each row of `input`, `output` and their gradients, the last too, takes its width rounded up
     * to 16 bytes, which cuBLAS needs for its fast kernels. Shapes stay as they are. The padding
     * may hold anything, and a result's may be overwritten. With `local` too, a column layer takes
     * a weight that is not cut. */
    int64_t padded;
    /* With `padded`, a weight or weight_grad that is not so aligned passes through here, if there
     * is room for it. Device memory on 16 bytes, which means nothing between calls. */
    void *workspace;
    size_t workspace_bytes;

    /* An e4m3 weight (float8.h) goes with f32 or bf16 activations, and needs the workspace. The
     * products round the input to e4m3 and its gradient to e5m2, with one scale for what a rank
     * multiplies. Only such a weight takes these two, in device memory: */
    const float *absmax; /* if known: of this rank's `input`, or in backward its `output_grad` */
    void *saved; /* on 16 bytes. Forward leaves the rounded input here, and backward then needs no
                    `input` for weight_grad. A row layer's forward may have no output. */
} tess_tp_linear;
#define TESS_TP_LINEAR(...) TESS_SIZED(tess_tp_linear, __VA_ARGS__)

/* The room that a local weight or weight gradient takes in that workspace; a call uses the larger
 * of its two. It is 0 on the CPU, and if every row starts on 16 bytes. `data` may be NULL. */
TESS_API size_t tess_tp_linear_workspace_bytes(tess_device device, const tess_tensor *matrix);

/* The sizes for an e4m3 weight: of the workspace, for all tokens and this rank's features, and of
 * `saved`, for this rank's `input`. */
TESS_API size_t tess_tp_float8_workspace_bytes(int64_t tokens, int64_t inputs, int64_t outputs);
TESS_API size_t tess_tp_float8_saved_bytes(int64_t rows, int64_t inputs);

/* A layer of style COLUMN or VOCABULARY: residual input, sharded output. */
TESS_API tess_status tess_tp_column_forward(tess_tp *tp, const tess_tp_linear *args);

/* Its gradients. Under sequence parallelism the input is gathered again, not kept. */
TESS_API tess_status tess_tp_column_backward(tess_tp *tp, const tess_tp_linear *args);

/* A layer of style ROW: sharded input, residual output. `output.add` makes it a residual
 * connection. */
TESS_API tess_status tess_tp_row_forward(tess_tp *tp, const tess_tp_linear *args);

/* Its gradients. That of the bias is complete on every rank. The token count comes from
 * `input_grad` or `input`, so one of them is given. */
TESS_API tess_status tess_tp_row_backward(tess_tp *tp, const tess_tp_linear *args);

/* Sets *all to every token of a residual activation of `tokens` tokens, as [tokens, features]. That
 * is `outer` itself, or under sequence parallelism workspace, which stays valid through the loss
 * and `local` calls and until any other call on `tp`. */
TESS_API tess_status tess_tp_gather(tess_tp *tp, const tess_tensor *outer, int64_t tokens,
                                    tess_tensor *all);

/* Sets *terms to a [tokens, features] buffer for this rank's partial sum of `outer`:
 * `outer` itself, or under sequence parallelism workspace, which is distinct from
 * tess_tp_gather's and as long-lived. Local, and enqueues nothing. */
TESS_API tess_status tess_tp_terms(tess_tp *tp, const tess_tensor *outer, int64_t tokens,
                                   tess_tensor *terms);

/* Overwrites `outer` with the sum over ranks of what was written to its tess_tp_terms. */
TESS_API tess_status tess_tp_reduce(tess_tp *tp, const tess_tensor *outer, int64_t tokens);

/* Looks up every token's i32 id in a weight of style VOCABULARY, giving a residual activation of
 * type f32, bf16 or f16. An id outside the vocabulary gives zeros, and gets no gradient. */
TESS_API tess_status tess_tp_embedding_forward(tess_tp *tp, const tess_dtensor *weight,
                                               const tess_tensor *ids, const tess_tensor *output);

/* The weight's gradient, from the residual `output_grad`. Here `weight` needs no storage. */
TESS_API tess_status tess_tp_embedding_backward(tess_tp *tp, const tess_dtensor *weight,
                                                const tess_tensor *ids,
                                                const tess_tensor *output_grad,
                                                tess_tp_result weight_grad);

/* Cross-entropy over a sharded vocabulary: the mean over all counted tokens of a step, however they
 * are spread over data-parallel ranks, micro-batches and chunks. A step is one tess_tp_loss_begin,
 * any number of tess_tp_cross_entropy, and one tess_tp_loss_end. */
typedef struct tess_tp_loss tess_tp_loss;

typedef struct tess_tp_loss_opts {
    size_t struct_size;
    tess_group *data_group; /* the ranks with other tokens and the same weights; default: none */
    double grad_scale; /* default 1. If gradients get averaged over data_group, pass its size. */
} tess_tp_loss_opts;
#define TESS_TP_LOSS_OPTS(...) TESS_SIZED(tess_tp_loss_opts, __VA_ARGS__)

/* PyTorch's default for the target that does not count. */
#define TESS_IGNORE_INDEX (-100)

/* Makes the loss for logits from `head`, a weight of style VOCABULARY that needs no storage. `tp`
 * must outlive it. Collective over the ranks of `tp` and of the data group. */
TESS_API tess_status tess_tp_loss_create(tess_tp *tp, const tess_dtensor *head,
                                         int32_t ignore_index, const tess_tp_loss_opts *opts,
                                         tess_tp_loss **out);

/* Frees the loss, after waiting for enqueued work. */
TESS_API void tess_tp_loss_release(tess_tp_loss **loss);

/* Starts a step by counting its tokens: `targets` is `count` i32 tensors, which together hold this
 * rank's targets of all micro-batches. Collective over the data group. */
TESS_API tess_status tess_tp_loss_begin(tess_tp_loss *loss, const tess_tensor *targets,
                                        int32_t count);

/* Adds the loss of some tokens, given their sharded `logits`. `logits_grad` receives the gradient
 * of the step's mean, times grad_scale; it may be `logits` itself, or NULL. A target that is
 * neither ignored nor in the vocabulary makes the loss NaN. */
TESS_API tess_status tess_tp_cross_entropy(tess_tp_loss *loss, const tess_tensor *logits,
                                           const tess_tensor *targets,
                                           const tess_tensor *logits_grad);

/* Ends the step. Collective over the data group. */
TESS_API tess_status tess_tp_loss_end(tess_tp_loss *loss);

/* Two f64 in device memory: the ended step's mean loss (0 without tokens) and its token count. */
TESS_API const double *tess_tp_loss_device(const tess_tp_loss *loss);

/* Waits for the stream and reads those two values; either pointer may be NULL. Local. */
TESS_API tess_status tess_tp_loss_read(tess_tp_loss *loss, double *mean, int64_t *tokens);

TESS_END_DECLS
#endif
