/* An optimizer's groups with their defaults filled in. They need no context. */
#ifndef TESS_SHARD_OPTIM_GROUPS_H
#define TESS_SHARD_OPTIM_GROUPS_H

#include <tessera/optim.h>

/* The order of AdamW's states. */
enum { TESS_ADAM_AVERAGE, TESS_ADAM_SQUARES, TESS_ADAM_STEP };

/* Checks an imported group, and makes a copy that owns its state specs and keeps no selection.
 * Clear a zeroed `kept` after a failure too. */
tess_status tess_optim_group_keep(const tess_optim_group *given, tess_optim_group *kept);
void tess_optim_group_clear(tess_optim_group *kept);

/* Whether the group's pattern, if it has one, matches. */
bool tess_optim_group_matches(const tess_optim_group *group, const char *name);

tess_status tess_optim_check_range(const char *name, double value, double limit);

/* From the shape of a parameter or a matrix to that of a state that is not cut like it. */
tess_status tess_optim_state_shape(const tess_optim_group *group, const tess_optim_state_spec *spec,
                                   tess_shape *shape);

static inline bool tess_optim_state_is_owned(const tess_optim_group *group,
                                             const tess_optim_state_spec *spec) {
    return group->matrix_rule && spec->shape;
}

/* muon.c: gives the group Muon's rules and states, which it only lends. */
void tess_muon_install(tess_optim_group *group);

#endif
