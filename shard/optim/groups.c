#include "shard/optim/groups.h"

#include "shard/fsdp/plan.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const tess_optim_state_spec adam_states[] = {
    [TESS_ADAM_AVERAGE] = TESS_OPTIM_STATE_SPEC(.name = "exp_avg", .dtype = TESS_F32),
    [TESS_ADAM_SQUARES] = TESS_OPTIM_STATE_SPEC(.name = "exp_avg_sq", .dtype = TESS_F32),
    [TESS_ADAM_STEP] = TESS_OPTIM_STATE_SPEC(.name = "step", .dtype = TESS_I64, .scalar = 1)};

tess_status tess_optim_check_range(const char *name, double value, double limit) {
    if (value >= 0 && value < limit) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %g, outside [0, %g)", name, value, limit);
}

static double or_default(double value, double fallback) {
    return value == TESS_OPTIM_ZERO ? 0 : value == 0 ? fallback : value;
}

static tess_status copy_states(tess_optim_group *group, const tess_optim_state_spec *specs,
                               int32_t count) {
    tess_optim_state_spec *copies = NULL;
    TESS_TRY(TESS_NEW(copies, count));
    group->states = copies;
    group->state_count = count;
    for (int32_t i = 0; i < count; i++) {
        tess_optim_state_spec spec;
        TESS_TRY(TESS_IMPORT(tess_optim_state_spec, &spec, TESS_SIZED_ITEM(specs, i)));
        const char *name = spec.name;
        if (!name || !name[0] || strchr(name, '/'))
            return TESS_FAIL(TESS_ERR_ARGUMENT, "state %d needs a name without '/'", i);
        for (int32_t j = 0; j < i; j++)
            if (strcmp(copies[j].name, name) == 0)
                return TESS_FAIL(TESS_ERR_EXISTS, "two states are called '%s'", name);
        if (spec.scalar && spec.shape)
            return TESS_FAIL(TESS_ERR_ARGUMENT, "state '%s' is a scalar and has a shape", name);
        TESS_TRY(tess_dtype_check(spec.dtype, name));
        char *copy = NULL;
        TESS_TRY(tess_string_copy(name, &copy));
        copies[i] = spec;
        copies[i].name = copy;
    }
    return TESS_OK;
}

static tess_status check_rules(const tess_optim_group *g) {
    if (g->state_count < 0 || (g->state_count > 0 && (!g->states || !g->rule)))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d states need their specs and a rule",
                         g->state_count);
    if ((uint32_t)g->algorithm > TESS_MUON_MATCH_RMS)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "there is no algorithm %d", (int)g->algorithm);
    if (g->algorithm && g->rule)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it has both an algorithm and a rule");
    if ((g->matrix_rule || g->finish_rule || g->matrix_needs || g->carried_dtype) &&
        !(g->rule && g->matrix_rule && g->finish_rule))
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "work on whole matrices needs a rule, a matrix_rule and a finish_rule");
    const tess_dtype carried = g->carried_dtype;
    if (!carried || carried == TESS_F32 || carried == TESS_BF16 || carried == TESS_F16)
        return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "carried_dtype is %s, not f32, bf16 or f16",
                     tess_dtype_name(carried));
}

tess_status tess_optim_group_keep(const tess_optim_group *given, tess_optim_group *kept) {
    TESS_TRY(check_rules(given));
    tess_optim_group g = *given;
    const bool muon = g.algorithm != TESS_ADAMW;
    g.beta1 = or_default(g.beta1, muon ? 0.95 : 0.9);
    g.beta2 = or_default(g.beta2, 0.999);
    g.eps = or_default(g.eps, muon ? 1e-7 : 1e-8);
    TESS_TRY(tess_optim_check_range("lr", g.lr, INFINITY));
    TESS_TRY(tess_optim_check_range("weight_decay", g.weight_decay, INFINITY));
    TESS_TRY(tess_optim_check_range("beta1", g.beta1, 1));
    TESS_TRY(tess_optim_check_range("beta2", g.beta2, 1));
    TESS_TRY(tess_optim_check_range("eps", g.eps, INFINITY));
    if (muon) tess_muon_install(&g);
    if (!g.carried_dtype) g.carried_dtype = TESS_F32;

    *kept = g;
    kept->pattern = NULL;
    kept->params = NULL;
    kept->states = NULL;
    kept->param_count = kept->state_count = 0;
    if (g.rule) return copy_states(kept, g.states, g.state_count);
    return copy_states(kept, adam_states, TESS_COUNT_OF(adam_states));
}

void tess_optim_group_clear(tess_optim_group *kept) {
    for (int32_t i = 0; i < kept->state_count; i++) free((void *)kept->states[i].name);
    free((void *)kept->states);
}

bool tess_optim_group_matches(const tess_optim_group *group, const char *name) {
    return !group->pattern || fnmatch(group->pattern, name, 0) == 0;
}

tess_status tess_optim_state_shape(const tess_optim_group *group, const tess_optim_state_spec *spec,
                                   tess_shape *shape) {
    if (spec->scalar) *shape = (tess_shape){0};
    if (spec->shape) spec->shape(group->user, shape);
    int64_t numel = 0;
    TESS_TRY(
        tess_error_wrap(tess_shape_check(shape, "its shape", &numel), "state '%s'", spec->name));
    if (numel < INT64_C(1) << 44) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MEMORY, "state '%s' of shape %s fits in no memory", spec->name,
                     tess_shape_format(shape).text);
}
