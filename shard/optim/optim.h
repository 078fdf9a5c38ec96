/* The insides of an optimizer. */
#ifndef TESS_SHARD_OPTIM_OPTIM_H
#define TESS_SHARD_OPTIM_OPTIM_H

#include "dtensor/nn/kernels.h"
#include "shard/fsdp/internal.h"
#include "shard/optim/entries.h"
#include "shard/optim/matrices.h"

/* The numbers of a step, of which there is one copy on the device and one in pinned memory. */
typedef struct tess_step_numbers {
    double total;
    float norm, scale;
    float host_norm, host_scale;         /* of this rank's offloaded gradients alone */
    double digits[][TESS_SQUARE_DIGITS]; /* only of an exact norm: the device's, then the host's */
} tess_step_numbers;

/* What the step needs of an entry beside its slots. */
typedef struct tess_optim_extra {
    tess_runs counted; /* the stretches of the gradient shard that this rank adds to the norm */
    tess_piece *pieces;
    void **states; /* for the shard's rules, then for each of its matrices */
    int32_t first_matrix, matrix_count;
} tess_optim_extra;

struct tess_optim {
    tess_context *context;
    tess_optim_opts opts;
    tess_fsdp **roots;
    int32_t root_count;
    tess_optim_group *groups; /* they own their state specs, and keep no selection */
    bool *matched;            /* for each group: it selects something here, or has no pattern */
    int32_t group_count;
    tess_optim_entry *entries;
    tess_optim_extra *extras;
    int32_t entry_count;
    int32_t **entry_of; /* by root and parameter: 1 + the entry, or 0 */

    void *state[TESS_MEMORY_PINNED + 1]; /* by memory */
    tess_step_numbers *on_device, *on_host;
    bool exact_norm;
    tess_event *measured;
    bool stepped;
    tess_norm_item *norm_items;
    tess_adamw_item *adam_items;

    tess_matrices matrices;
    struct tess_routes *routes;
};

static inline const float *tess_param_used_flag(const tess_param *param) {
    const tess_unit *unit = param->info.unit;
    return unit->grads.shard + unit->plan.flags.shard_offset + param->cut->flag;
}

/* step.c */
/* Runs one of the rules of the entry's group on its shard. */
tess_status tess_optim_run_rule(const tess_optim *optim, int32_t entry, bool finish, void *carried);

/* routes.c */
/* Plans the transfers of the matrices, and allocates for them. Collective over their meshes. */
tess_status tess_routes_create(tess_optim *optim);
void tess_routes_release(tess_optim *optim);

/* transfer.c */
/* Updates the entries that have a matrix rule. Collective over their meshes. */
tess_status tess_optim_update_matrices(const tess_optim *optim);

#endif
