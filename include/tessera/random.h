/* Random fills whose bits depend on the seed, the draw and an element's global index alone: never
 * on the mesh, the layout or the back end.
 *
 * Each call enqueues filling this rank's pieces of `tensor`, in any memory, and advances `rng` by
 * one draw, also where the rank holds nothing. None communicates; ranks stay in step by making the
 * same calls. For a DTensor pass tess_dtensor_sharded(dtensor). Values are drawn in f32. */
#ifndef TESSERA_RANDOM_H
#define TESSERA_RANDOM_H

#include <tessera/context.h>
#include <tessera/layout.h>

TESS_BEGIN_DECLS

/* A generator's whole state: `tess_rng rng = {.seed = 7};`. Copy it to replay a draw. */
typedef struct tess_rng {
    uint64_t seed;
    uint64_t draw;
} tess_rng;

/* Uniform in [low, high), then rounded to the tensor's floating-point type. */
TESS_API tess_status tess_random_uniform(tess_stream *stream, tess_rng *rng,
                                         const tess_sharded_tensor *tensor, float low, float high);

/* Normal, for floating-point types. A deviation of 0 gives the constant `mean`. */
TESS_API tess_status tess_random_normal(tess_stream *stream, tess_rng *rng,
                                        const tess_sharded_tensor *tensor, float mean,
                                        float deviation);

/* A dropout mask: 0 with probability `drop`, and otherwise 1 / (1 - drop) in a floating-point type
 * or 1 in any other. */
TESS_API tess_status tess_random_dropout_mask(tess_stream *stream, tess_rng *rng,
                                              const tess_sharded_tensor *tensor, float drop);

TESS_END_DECLS
#endif
