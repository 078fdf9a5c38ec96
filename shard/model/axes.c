#include "shard/model/axes.h"

#include "dtensor/core/util.h"

#include <string.h>

/* Gradients would not be summed along any other axis. */
static tess_status refuse_axes(void) {
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "a model's mesh has the axes \"dp\" and \"tp\", of size 1 or more, and no "
                     "other but \"pp\", \"cp\" and FSDP's replicate_axis");
}

tess_status tess_model_axes_read(tess_model_axes *out, const tess_axis *axes, int32_t count,
                                 const char *replicate, int64_t ep, int32_t rank) {
    const char *const names[TESS_AXIS_COUNT] = {"pp", replicate, "dp", NULL, "cp", "tp"};
    *out = (tess_model_axes){.rank = rank};
    int64_t ranks = 1;
    for (int32_t i = count - 1; i >= 0; i--) {
        int a = 0;
        while (a < TESS_AXIS_COUNT &&
               !(names[a] && axes[i].name && !strcmp(axes[i].name, names[a])))
            a++;
        if (a == TESS_AXIS_COUNT || out->size[a] || axes[i].size < 1 ||
            axes[i].size > INT32_MAX / ranks) {
            return refuse_axes();
        }
        out->size[a] = (int32_t)axes[i].size;
        out->stride[a] = (int32_t)ranks;
        ranks *= axes[i].size;
    }
    const int32_t dp = out->size[TESS_AXIS_DP];
    if (!dp || !out->size[TESS_AXIS_TP] || (replicate && !out->size[TESS_AXIS_REPLICATE]))
        return refuse_axes();
    if (ep < 1 || dp % ep)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "ep is %" PRId64 ", which does not divide dp, %d", ep,
                         dp);
    if (rank < 0 || rank >= ranks) return TESS_FAIL(TESS_ERR_ARGUMENT, "there is no rank %d", rank);
    out->size[TESS_AXIS_EP] = (int32_t)ep;
    out->size[TESS_AXIS_DP] /= (int32_t)ep;
    out->stride[TESS_AXIS_EP] = out->stride[TESS_AXIS_DP];
    out->stride[TESS_AXIS_DP] *= (int32_t)ep;
    for (int a = 0; a < TESS_AXIS_COUNT; a++) {
        if (!out->size[a]) out->size[a] = out->stride[a] = 1;
        out->at[a] = rank / out->stride[a] % out->size[a];
    }
    return TESS_OK;
}

int32_t tess_model_axes_count(const tess_model_axes *axes, unsigned along) {
    int32_t count = 1;
    for (int a = 0; a < TESS_AXIS_COUNT; a++) count *= along >> a & 1 ? axes->size[a] : 1;
    return count;
}

int32_t tess_model_axes_place(const tess_model_axes *axes, unsigned along) {
    int32_t place = 0;
    for (int a = 0; a < TESS_AXIS_COUNT; a++) {
        if (along >> a & 1) place = place * axes->size[a] + axes->at[a];
    }
    return place;
}

int32_t tess_model_axes_rank(const tess_model_axes *axes, unsigned along, int32_t place) {
    int32_t rank = axes->rank;
    for (int a = TESS_AXIS_COUNT - 1; a >= 0; a--) {
        if (!(along >> a & 1)) continue;
        rank += (place % axes->size[a] - axes->at[a]) * axes->stride[a];
        place /= axes->size[a];
    }
    return rank;
}
