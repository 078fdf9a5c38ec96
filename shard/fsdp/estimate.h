/* The part of tess_fsdp_estimate that is not the optimizer's. */
#ifndef TESS_SHARD_FSDP_ESTIMATE_H
#define TESS_SHARD_FSDP_ESTIMATE_H

#include "shard/fsdp/plan.h"

typedef tess_status (*tess_unit_visitor)(void *user, const tess_unit_outline *outline,
                                         const tess_unit_plan *plan);

/* Adds to `costs`, which is of our size, and shows `visit` each unit's checked outline and plan. */
tess_status tess_units_estimate(const tess_unit_outline *units, int32_t count,
                                const tess_fsdp_opts *opts, tess_fsdp_costs *costs,
                                tess_unit_visitor visit, void *user);

#endif
