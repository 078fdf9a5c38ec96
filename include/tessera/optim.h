/* The sharded optimizer: global-norm clipping, then AdamW, Muon or the caller's own rule. */
#ifndef TESSERA_OPTIM_H
#define TESSERA_OPTIM_H

#include <tessera/fsdp.h>

TESS_BEGIN_DECLS

typedef struct tess_optim tess_optim;
typedef struct tess_optim_group tess_optim_group;

/* A state that the caller's rule keeps for each parameter. It starts as zeros, and is saved as
 * "optim/<parameter>/<name>". */
typedef struct tess_optim_state_spec {
    size_t struct_size;
    const char *name;
    tess_dtype dtype;
    int32_t scalar; /* one value, alike on all ranks, instead of one for each element */
    /* Or a shape of its own: changes *shape, which starts as the parameter's global one. Every rank
     * has all of such a state and must keep it alike. With a matrix rule it is a matrix's instead,
     * and only its owner has it, in device memory. */
    void (*shape)(void *user, tess_shape *shape);
} tess_optim_state_spec;
#define TESS_OPTIM_STATE_SPEC(...) TESS_SIZED(tess_optim_state_spec, __VA_ARGS__)

/* One parameter's shard in a step. The library makes it, and later versions may add fields. All
 * data is in `memory`, and ready in stream order. The shard's elements are contiguous, and lie
 * alike in `weights`, `grad`, `carried` and the states that have one for each. */
typedef struct tess_update {
    const tess_param *param;
    int64_t numel; /* may be 0; scalar states still advance then */
    float *weights;
    const float *grad;
    void *const *states;     /* in the order of the group's specs; NULL for an owner's */
    const float *grad_scale; /* multiply `grad` by it. If it is NaN, change nothing. */
    const float *used;       /* if it is 0, no rank used the parameter: change nothing */
    double lr;
    tess_memory memory;
    int32_t reserved;
    const tess_sharded_tensor *shard; /* the global shape, and where these elements lie in it */
    const tess_optim_group *group;    /* with the defaults filled in */
    void *carried;                    /* with a matrix rule: see tess_optim_group */
} tess_update;

/* Enqueues the update on `stream`. All ranks are called for the same parameters in the same order,
 * so it may run collectives. */
typedef tess_status (*tess_update_rule)(void *user, tess_stream *stream, const tess_update *update);

/* A whole *matrix* on the one rank that owns it: a parameter, or a named part of a fused one. The
 * library makes it, and later versions may add fields. All data is in device memory. */
typedef struct tess_matrix_update {
    const tess_param *param;
    const char *name;               /* the parameter's or the part's */
    tess_tensor matrix;             /* row-major, to be changed in place */
    void *workspace;                /* aligned to 256 bytes, and overwritten between calls */
    void *const *states;            /* in the order of the group's specs; NULL but for an owner's */
    const float *grad_scale, *used; /* if they say to change nothing, leave the states alone */
    const tess_optim_group *group;
} tess_matrix_update;

/* Enqueues its work on `stream`, and must not communicate. */
typedef tess_status (*tess_matrix_rule)(void *user, tess_stream *stream,
                                        const tess_matrix_update *update);

/* Muon is torch.optim.Muon with Nesterov momentum `beta1` (default 0.95), `eps` 1e-7 by default,
 * and the state momentum_buffer. It takes matrices only, and the named parts of one apart. */
typedef enum tess_optim_algorithm {
    TESS_ADAMW = 0,         /* with the states exp_avg, exp_avg_sq and step */
    TESS_MUON = 1,          /* scales the rate by sqrt(max(1, rows / columns)) */
    TESS_MUON_MATCH_RMS = 2 /* by 0.2 sqrt(max(rows, columns)), so that AdamW's rates suit it */
} tess_optim_algorithm;

/* For beta1, beta2 and eps, where 0 means the default. */
#define TESS_OPTIM_ZERO (-1.0)

/* Trainable parameters that share a rule and its settings. Each parameter joins the first group
 * that selects it; one that no group selects is not updated and does not count in the norm. */
struct tess_optim_group {
    size_t struct_size;
    double lr;
    double weight_decay; /* decoupled; default none */
    double beta1;        /* default 0.9 */
    double beta2;        /* default 0.999 */
    double eps;          /* default 1e-8 */
    /* It selects the names that match `pattern`, as by fnmatch, and the listed parameters; with
     * neither, all. A pattern that matches nothing is an error. */
    const char *pattern;
    tess_param *const *params;
    int32_t param_count;
    /* The rest but `algorithm` is for a rule of the caller's. */
    int32_t state_count;
    const tess_optim_state_spec *states;
    tess_update_rule rule;
    void *user;
    tess_optim_algorithm algorithm; /* without a `rule` */
    /* For work on whole matrices. `rule` fills `carried`; the library brings each matrix of that to
     * its owner for `matrix_rule`, and the result back to all who hold it; `finish_rule` finds it
     * in `carried`, and has no `grad`. Transfers overlap the work on other matrices. */
    tess_dtype carried_dtype; /* f32 (default), bf16 or f16 */
    tess_matrix_rule matrix_rule;
    tess_update_rule finish_rule;
    /* May change the workspace for a matrix from 0, and the cost by which owners are balanced from
     * its elements times its shortest side. */
    void (*matrix_needs)(void *user, const tess_shape *shape, int64_t *workspace_bytes,
                         double *cost);
};
#define TESS_OPTIM_GROUP(...) TESS_SIZED(tess_optim_group, __VA_ARGS__)

typedef struct tess_optim_opts {
    size_t struct_size;
    double max_norm; /* gradients are scaled down to this global norm; default: not clipped */
    double norm_p;   /* positive, or INFINITY; default 2 */
    tess_fsdp *const *more_roots; /* optimized and clipped together with the first */
    int64_t more_root_count;
    tess_group *norm_group; /* the ranks that hold the model between them, across pipeline stages;
                               default: those of the first root's mesh */
} tess_optim_opts;
#define TESS_OPTIM_OPTS(...) TESS_SIZED(tess_optim_opts, __VA_ARGS__)

/* Makes an optimizer for prepared roots, and allocates its state beside their shards. Retains the
 * roots. Collective over the norm group. */
TESS_API tess_status tess_optim_create(tess_fsdp *fsdp, const tess_optim_group *groups,
                                       int32_t group_count, const tess_optim_opts *opts,
                                       tess_optim **out);

/* Frees the optimizer and its state. */
TESS_API void tess_optim_release(tess_optim **optim);

#define TESS_ALL_GROUPS (-1)

/* Sets the learning rate of group number `group`, or of TESS_ALL_GROUPS, for later steps. */
TESS_API tess_status tess_optim_set_lr(tess_optim *optim, int32_t group, double lr);

/* Reshards the roots, clips, updates the shards and drops all the roots' gradients. If the norm is
 * not finite, no rank changes any weight or state. Only enqueues. Collective over the norm group.
 */
TESS_API tess_status tess_optim_step(tess_optim *optim);

/* Waits for the latest step's gradient norm, before clipping, and tells whether that step was
 * skipped. Both are the same on every rank; either output may be NULL. */
TESS_API tess_status tess_optim_result(tess_optim *optim, double *grad_norm, bool *skipped);

/* This rank's shard of one state of `param`, cut like tess_param_shard; one of its own shape is
 * whole or has no pieces. An owner's state of a fused parameter is called "<part>/<name>".
 * TESS_ERR_NOT_FOUND if the parameter has no such state. */
TESS_API tess_status tess_optim_state(const tess_optim *optim, const tess_param *param,
                                      const char *name, const tess_sharded_tensor **out);

TESS_END_DECLS
#endif
