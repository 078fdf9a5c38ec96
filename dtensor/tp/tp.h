/* The inside of a tess_tp: argument checks and the movement of outer activations, which all layers
 * share. */
#ifndef TESS_DTENSOR_TP_TP_H
#define TESS_DTENSOR_TP_TP_H

#include "dtensor/tensor/tensor.h"

#include <tessera/tp.h>

struct tess_tp {
    tess_mesh *mesh;
    tess_group *group;
    int32_t rank, size;
    bool sequence_parallel;
    bool chunked; /* sequence parallelism over more than one rank */
    tess_stream *stream;

    /* Carries a backward pass's collectives beside its products. NULL for a group of one. */
    tess_stream *side_stream;
    tess_event *handoff;

    /* Only when chunked. Each has room for every rank's chunk at the length of the longest. */
    void *gathered, *terms;
    size_t workspace_bytes;
};

/* A checked activation, weight or gradient, seen as a matrix. */
typedef struct tess_rows {
    void *data;
    tess_dtype dtype;
    int64_t count, width;
} tess_rows;

/* For a count or a width that the tensor itself decides. */
#define TESS_ANY_SIZE (-1)

/* Checks a tensor of a compute type in device memory, and its numbers of rows and columns. */
tess_status tess_tp_rows(const tess_tp *tp, const tess_tensor *tensor, int64_t count, int64_t width,
                         const char *what, tess_rows *out);

/* The same for an outer activation of `tokens` tokens, which must fit in the workspace. */
tess_status tess_tp_outer_rows(const tess_tp *tp, const tess_tensor *tensor, int64_t tokens,
                               int64_t width, const char *what, tess_rows *out);

/* Checks a tensor of i32 ids in device memory, and counts them. */
tess_status tess_tp_ids(const tess_tp *tp, const tess_tensor *ids, const char *what,
                        int64_t *count);

/* Checks that `weight` is a matrix on the mesh of `tp`, cut along `dim`. */
tess_status tess_tp_check_weight(const tess_tp *tp, const tess_dtensor *weight, int32_t dim);

/* Whether cutting the layout by its parts leaves several ranks of `tp` with the same elements. */
bool tess_tp_replicates_parts(const tess_tp *tp, const tess_layout *layout);

/* Checks a weight of style VOCABULARY, and finds the rows that this rank holds. */
tess_status tess_tp_vocabulary(const tess_tp *tp, const tess_dtensor *weight, tess_span *rows);

/* Every token of `outer`, enqueued on `stream`. */
tess_status tess_tp_gather_rows(const tess_tp *tp, tess_stream *stream, tess_rows outer,
                                int64_t tokens, tess_rows *all);

/* A sum over ranks into an outer activation. This rank's term goes to `terms`: added to what is
 * there if `accumulate`, and otherwise overwriting it. */
typedef struct tess_tp_sum {
    tess_rows outer, terms;
    bool add, accumulate;
} tess_tp_sum;

/* Enqueues nothing. With `add` the sum is added to `outer`. */
tess_tp_sum tess_tp_sum_begin(const tess_tp *tp, tess_rows outer, int64_t tokens, bool add);
tess_status tess_tp_sum_end(const tess_tp *tp, tess_stream *stream, const tess_tp_sum *sum);

static inline const tess_kernel_ops *tess_tp_kernels(const tess_tp *tp) {
    return tess_kernels(tp->stream, TESS_MEMORY_DEVICE);
}

#endif
