/* Where a rank stands in a model's mesh. Needs no context. */
#ifndef TESS_SHARD_MODEL_AXES_H
#define TESS_SHARD_MODEL_AXES_H

#include <tessera/mesh.h>

/* The mesh's "dp" is taken as two axes, of which EP is the inner. */
typedef enum tess_model_axis {
    TESS_AXIS_PP,
    TESS_AXIS_REPLICATE,
    TESS_AXIS_DP,
    TESS_AXIS_EP,
    TESS_AXIS_CP,
    TESS_AXIS_TP,
    TESS_AXIS_COUNT
} tess_model_axis;

/* Sets of axes. */
enum {
    TESS_ALONG_PP = 1 << TESS_AXIS_PP,
    TESS_ALONG_REPLICATE = 1 << TESS_AXIS_REPLICATE,
    TESS_ALONG_EP = 1 << TESS_AXIS_EP,
    TESS_ALONG_CP = 1 << TESS_AXIS_CP,
    TESS_ALONG_TP = 1 << TESS_AXIS_TP,
    TESS_ALONG_EXPERT_SHARDS = 1 << TESS_AXIS_DP | TESS_ALONG_CP,
    TESS_ALONG_SHARDS = TESS_ALONG_EXPERT_SHARDS | TESS_ALONG_EP,
    TESS_ALONG_TOKENS = TESS_ALONG_SHARDS | TESS_ALONG_REPLICATE,
    TESS_ALONG_SAMPLES = TESS_ALONG_TOKENS & ~TESS_ALONG_CP
};

typedef struct tess_model_axes {
    int32_t size[TESS_AXIS_COUNT], at[TESS_AXIS_COUNT], stride[TESS_AXIS_COUNT];
    int32_t rank;
} tess_model_axes;

/* `replicate` names that axis, or is NULL. */
tess_status tess_model_axes_read(tess_model_axes *out, const tess_axis *axes, int32_t count,
                                 const char *replicate, int64_t ep, int32_t rank);

/* The ranks that differ from this one only `along` some axes are counted in the axes' order: their
 * number, this rank's place among them, and the rank in the mesh of the one at `place`. */
int32_t tess_model_axes_count(const tess_model_axes *axes, unsigned along);
int32_t tess_model_axes_place(const tess_model_axes *axes, unsigned along);
int32_t tess_model_axes_rank(const tess_model_axes *axes, unsigned along, int32_t place);

#endif
