/* The sharded optimizer: global-norm clipping, then AdamW or the caller's own update rule. */
#ifndef TESSERA_OPTIM_H
#define TESSERA_OPTIM_H

#include <tessera/fsdp.h>

TESS_BEGIN_DECLS

typedef struct tess_optim tess_optim;

/* A state that the caller's rule keeps for each parameter. It starts as zeros, and is saved as
 * "optim/<parameter>/<name>". */
typedef struct tess_optim_state_spec {
    size_t struct_size;
    const char *name;
    tess_dtype dtype;
    int32_t scalar; /* one value, alike on all ranks, instead of one for each element */
} tess_optim_state_spec;
#define TESS_OPTIM_STATE_SPEC(...) TESS_SIZED(tess_optim_state_spec, __VA_ARGS__)

/* One parameter's shard in a step. The library makes it, and later versions may add fields. All
 * data is in `memory`, and ready in stream order. */
typedef struct tess_update {
    const tess_param *param;
    int64_t numel; /* may be 0; scalar states still advance then */
    float *weights;
    const float *grad;
    void *const *states;     /* in the order of the group's specs */
    const float *grad_scale; /* multiply `grad` by it. If it is NaN, change nothing. */
    const float *used;       /* if it is 0, no rank used the parameter: change nothing */
    double lr;
    tess_memory memory;
    int32_t reserved;
} tess_update;

/* Enqueues the update on `stream`. */
typedef tess_status (*tess_update_rule)(void *user, tess_stream *stream, const tess_update *update);

/* For beta1, beta2 and eps, where 0 means the default. */
#define TESS_OPTIM_ZERO (-1.0)

/* Trainable parameters that share a rule and its settings. Each parameter joins the first group
 * that selects it; one that no group selects is not updated and does not count in the norm. */
typedef struct tess_optim_group {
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
    /* Without a `rule` it is AdamW, with the states exp_avg, exp_avg_sq and step. */
    int32_t state_count;
    const tess_optim_state_spec *states;
    tess_update_rule rule;
    void *user;
} tess_optim_group;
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

/* This rank's shard of one state of `param`, cut like tess_param_shard; a scalar is whole.
 * TESS_ERR_NOT_FOUND if the parameter has no such state. */
TESS_API tess_status tess_optim_state(const tess_optim *optim, const tess_param *param,
                                      const char *name, const tess_sharded_tensor **out);

TESS_END_DECLS
#endif
