/* Runs a list of layers with FSDP over tensor parallelism: forward, backward, accumulation and
 * recomputation. The parameters, their layouts, the units and all buffers follow from what the
 * layers declare. Steps only enqueue, allocate nothing, and check their arguments locally. */
#ifndef TESSERA_MODEL_H
#define TESSERA_MODEL_H

#include <tessera/nn.h>
#include <tessera/optim.h>

TESS_BEGIN_DECLS

typedef struct tess_model tess_model;

typedef struct tess_model_opts {
    size_t struct_size;
    int64_t batch, length; /* the most samples in a step, over all ranks, and tokens in a sample */
    int64_t micro_batches; /* that a rank cuts its samples into; default 1 */
    int64_t input_width;   /* if the first layer takes features instead of ids */
    double init_deviation; /* default 0.02 */
    const tess_fsdp_opts *fsdp; /* its extension defaults to DTensor's; its types are not read */
    tess_dtype dtype;           /* to compute in: f32 (default) or bf16 */
    int32_t sequence_parallel;
    int32_t recompute;      /* keep only each unit's input, and run it again in backward */
    int32_t documents;      /* batches may have document_starts */
    int32_t fast_attention; /* on CUDA, a faster backward pass whose last bits vary between runs */
    int32_t exact; /* results have the same bits on every mesh whose "tp" divides the KV heads */

    /* Both lists are patterns with commas between them. A pattern is the shell's, and matches any
     * whole run of the dotted components of a name in files: "layers.1" or "q_proj". One that
     * matches nothing is an error. */
    const char *frozen; /* parameters that are not trained */
    /* LoRA freezes every parameter, and gives each linear module but the head the parameters
     * "lora_A.weight" and "lora_B.weight", as PEFT does. */
    int64_t lora_rank;
    double lora_alpha;        /* default: twice the rank */
    const char *lora_targets; /* adapt only these */
    tess_dtype frozen_dtype;  /* in which frozen parameters are kept; default f32 */
    int32_t reserved2;
    tess_extension *linear_extension; /* for the weights of attention's and the MLP's products */

    /* For tess_model_estimate alone: the optimizer's, which select by pattern. Default: AdamW. */
    const tess_optim_group *optim_groups;
    int64_t optim_group_count;

    int64_t ep;         /* ranks between which experts are split; it divides "dp". Default 1 */
    int32_t interleave; /* stages on each rank along "pp"; default 1 */
    /* A pipeline keeps its stages' parameters and gradients whole, to gather and reduce them once a
     * step. With this it saves that memory, and does so for each micro-batch. */
    int32_t pp_reshard;
} tess_model_opts;
#define TESS_MODEL_OPTS(...) TESS_SIZED(tess_model_opts, __VA_ARGS__)

/* Builds the model on a mesh with the axes "dp" and "tp", FSDP's replicate axis if it has one, and
 * perhaps "pp", which splits the layers, and "cp", which splits each sample. Parameters are sharded
 * over "dp" and "cp" together, and start as zeros. Collective over `mesh`. Retains `mesh`. */
TESS_API tess_status tess_model_create(tess_mesh *mesh, const tess_layer *layers, int32_t count,
                                       const tess_model_opts *opts, tess_model **out);

/* Frees the model, after waiting for enqueued work. */
TESS_API void tess_model_release(tess_model **model);

/* The prepared root, for the optimizer and for state dicts. */
TESS_API tess_fsdp *tess_model_fsdp(const tess_model *model);

/* Gives the parameters their declared first values, which do not depend on the mesh.
 * Collective over the mesh. */
TESS_API tess_status tess_model_init(tess_model *model, uint64_t seed);

/* The same for LoRA's adapters alone, which then leave the model's results as they are. */
TESS_API tess_status tess_model_init_adapters(tess_model *model, uint64_t seed);

/* How many of a step's `samples` are this rank's, and in *first, unless NULL, the first of them. */
TESS_API int64_t tess_model_share(const tess_model *model, int64_t samples, int64_t *first);

/* This rank's share of a step, which is the same along "pp", "cp" and "tp". Host memory is free on
 * return. */
typedef struct tess_batch {
    size_t struct_size;
    int64_t samples;        /* may be 0 */
    int64_t length;         /* default: the model's */
    const int32_t *ids;     /* [samples, length], in host memory */
    const int32_t *targets; /* likewise; TESS_IGNORE_INDEX does not count */
    /* Ascending token numbers in host memory. Attention and positions start again at each. */
    const int32_t *document_starts;
    int64_t document_count;
    const tess_tensor *features; /* [samples, length, input_width], in device memory */
} tess_batch;
#define TESS_BATCH(...) TESS_SIZED(tess_batch, __VA_ARGS__)

/* Runs forward and backward, and leaves the gradients of the mean loss for tess_optim_step. In a
 * model that ends in a layer with no output instead of a head, that layer begins the backward pass
 * with its own loss, and gradients are summed over the ranks. Collective over the mesh. */
TESS_API tess_status tess_model_train(tess_model *model, const tess_batch *batch);

/* Runs forward only. Collective over the mesh. */
TESS_API tess_status tess_model_evaluate(tess_model *model, const tess_batch *batch);

/* Waits for the head's loss in the latest of those two calls: the mean over all ranks' counted
 * targets, and their number. Either pointer may be NULL. Local. */
TESS_API tess_status tess_model_loss(tess_model *model, double *mean, int64_t *targets);

/* The tokens of the busiest expert over the mean of its layer, in the most uneven layer of the
 * latest tess_model_train: 1 if loads are even, and 0 without experts. Collective over the mesh. */
TESS_API tess_status tess_model_imbalance(tess_model *model, double *imbalance);

/* Writes the head's logits at `position` of each sample to `logits`, [samples, classes] in host
 * memory, and waits for them. Collective over the mesh. */
TESS_API tess_status tess_model_predict(tess_model *model, const tess_batch *batch,
                                        int64_t position, double *logits);

/* Traffic is the bytes that a rank receives along each axis. */
typedef struct tess_model_info {
    size_t struct_size;
    int64_t param_numel, trained_numel; /* of the whole model */
    /* A rank's memory, as in tess_fsdp_costs, from tess_model_estimate alone: */
    int64_t weight_bytes, gradient_bytes, optimizer_bytes, buffer_bytes, activation_bytes;
    int64_t device_bytes, host_bytes; /* all of it, by place */
    int64_t replicate_bytes, dp_bytes,
        tp_bytes;         /* traffic: of one step if estimated, else so far */
    int64_t matrix_bytes; /* as in tess_fsdp_costs; if described, all traffic along no one axis */
    /* From tess_model_describe alone, lent by the model: */
    const char *attention; /* the path that attention takes on this rank, or NULL */
    const char *warning;   /* why it is slower or less repeatable than was asked, or NULL */

    int64_t pp_bytes, cp_bytes, ep_bytes; /* more traffic; of experts, if their load is even */
} tess_model_info;
#define TESS_MODEL_INFO TESS_SIZED(tess_model_info, )

/* Fills `info`, which was initialised with TESS_MODEL_INFO. Local. */
TESS_API void tess_model_describe(const tess_model *model, tess_model_info *info);

/* Predicts that for rank number `rank` in a mesh of these axes, which has
 * `threads` threads, by the arithmetic that builds a real model. Needs no context. */
TESS_API tess_status tess_model_estimate(const tess_axis *axes, int32_t axis_count, int32_t rank,
                                         tess_device device, int32_t threads,
                                         const tess_layer *layers, int32_t count,
                                         const tess_model_opts *opts, tess_model_info *info);

TESS_END_DECLS
#endif
