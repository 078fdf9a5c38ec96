/* Small pieces for tests that set gradients by hand and read shards back. */
#ifndef TESS_TESTS_SHARD_SUPPORT_H
#define TESS_TESTS_SHARD_SUPPORT_H

#include "dtensor/core/util.h"
#include "tests/support/harness.h"

#include <tessera/dtensor.h>
#include <tessera/optim.h>

#define VALUES(...) ((const double[]){__VA_ARGS__})
#define SHAPE(...) ((tess_shape)TESS_SHAPE(__VA_ARGS__))
#define FOR_EACH_STORAGE(storage)                                                                  \
    for (tess_storage storage = TESS_STORAGE_PER_PARAM; (storage) <= TESS_STORAGE_FLAT; (storage)++)

/* A mesh whose "dp" axis has all ranks, freed when the test ends. */
tess_mesh *all_ranks(void);

/* A "replicate" x "dp" mesh of all the context's ranks. */
tess_mesh *hybrid_mesh(tess_context *context, int64_t replicate);

/* 0, 1, 2 and so on; freed when the test ends, like the tensors below. */
double *count_up(int64_t numel);

/* A plain parameter with these values, or with NULL none yet. */
tess_param_spec plain_param(const char *name, tess_shape shape, const double *values);

/* A DTensor with these global values, for the caller to release. */
tess_dtensor *make_dtensor(tess_mesh *mesh, const tess_layout *layout, const double *values,
                           bool partial_grads);

/* A prepared root on axis "dp" with one unit, called "unit". */
tess_fsdp *one_unit_root(tess_mesh *mesh, const tess_fsdp_opts *opts, const tess_param_spec *params,
                         int32_t count);
tess_param *param_named(const tess_fsdp *fsdp, const char *name);

/* An AdamW optimizer with one group. */
tess_optim *make_adamw(tess_fsdp *fsdp, double lr, double weight_decay, double max_norm);

/* Releases both. */
void finish(tess_optim **optim, tess_fsdp **fsdp);

int64_t adam_steps(const tess_optim *optim, const tess_param *param);

/* Steps, and returns the gradient norm. */
double step_norm(tess_optim *optim);

void run_forward(tess_unit *unit);

/* Writes or adds these local values to the gradient, as the contract says. */
void give_grad(tess_param *param, const double *values);

/* A whole pass over the root's first unit, with one list of local values, or NULL for an unused
 * parameter, for each of its first `count` parameters. */
void run_pass(tess_fsdp *fsdp, const double *const *grads, int32_t count);
#define RUN_PASS(fsdp, ...)                                                                        \
    run_pass((fsdp), (const double *const[]){__VA_ARGS__},                                         \
             (int32_t)TESS_COUNT_OF(((const double *const[]){__VA_ARGS__})))

/* The values of a tensor in any memory, once the context's stream has got there. */
double *read_tensor(tess_context *context, const tess_tensor *tensor);

/* This rank's elements in buffer order, and the global row-major index of each. */
typedef struct held {
    int64_t count;
    double *values;
    int64_t *indices;
} held;
held read_shard(tess_context *context, const tess_sharded_tensor *shard);

/* Expects this rank's elements to be those of `global`. */
void expect_shard(tess_context *context, const tess_sharded_tensor *shard, const double *global,
                  double tolerance, const char *what);
void expect_weights(tess_param *param, const double *global, double tolerance);
void expect_grad(tess_param *param, const double *global);
void expect_tensor(const tess_tensor *tensor, const double *values);

/* Expects the test context's ranks to hold each element as often as the boxes say, once as each
 * replica. Collective. */
void expect_covered(const tess_sharded_tensor *shard);

#endif
