/* The inside of a tess_tp: argument checks and the movement of residual activations, which all
 * layers share. */
#ifndef TESS_DTENSOR_TP_TP_H
#define TESS_DTENSOR_TP_TP_H

#include "dtensor/tensor/tensor.h"

#include <tessera/tp.h>

struct tess_tp {
    tess_mesh *mesh;
    tess_group *group;
    int32_t rank, size;
    bool sequence_parallel;
    bool scattered; /* sequence parallelism over more than one rank */
    tess_stream *stream;

    /* Carries collectives beside the products. NULL for a group of one. */
    tess_stream *side_stream;
    tess_event *handoff, *input_gathered;
    /* How finely they overlap; the same on every rank. */
    int64_t most_chunks, least_chunk_tokens, least_chunk_bytes;

    /* Only when scattered. Each has a slot for every rank's tokens, as long as the longest. */
    void *gathered, *partial;
    size_t workspace_bytes;
};

/* A checked activation, weight or gradient, seen as a matrix. */
typedef struct tess_rows {
    void *data;
    tess_dtype dtype;
    int64_t count, width;
    int64_t padding; /* elements after each row, which travel with it */
} tess_rows;

/* cuBLAS is several times slower on rows that do not start on a multiple of this. */
#define TESS_ROW_ALIGNMENT_BYTES 16

static inline tess_rows tess_rows_padded(tess_rows rows) {
    const int64_t multiple = TESS_ROW_ALIGNMENT_BYTES / (int64_t)tess_dtype_bytes(rows.dtype);
    rows.padding = tess_round_up(rows.width, multiple) - rows.width;
    return rows;
}

static inline int64_t tess_rows_stride(tess_rows rows) {
    return rows.width + rows.padding;
}

static inline int64_t tess_rows_numel(tess_rows rows) {
    return rows.count * tess_rows_stride(rows);
}

static inline size_t tess_rows_bytes(tess_rows rows) {
    return (size_t)tess_rows_numel(rows) * tess_dtype_bytes(rows.dtype);
}

/* Those of rows [first, first + count) that exist. */
static inline tess_rows tess_rows_slice(tess_rows rows, int64_t first, int64_t count) {
    first = tess_min(first, rows.count);
    rows.data = tess_element(rows.data, rows.dtype, first * tess_rows_stride(rows));
    rows.count = tess_min(count, rows.count - first);
    return rows;
}

/* The memory of the rows, with their padding. */
static inline tess_tensor tess_rows_tensor(tess_rows rows) {
    const tess_tensor tensor = {rows.data, rows.dtype, TESS_MEMORY_DEVICE,
                                TESS_SHAPE(rows.count, tess_rows_stride(rows))};
    return tensor;
}

/* For a count or a width that the tensor itself decides. */
#define TESS_ANY_SIZE (-1)

/* Checks a tensor of a compute type in device memory, and its numbers of rows and columns. */
tess_status tess_tp_rows(const tess_tp *tp, const tess_tensor *tensor, int64_t count, int64_t width,
                         const char *what, tess_rows *out);

/* The same for a residual activation of `tokens` tokens, which must fit in the workspace. */
tess_status tess_tp_residual_rows(const tess_tp *tp, const tess_tensor *tensor, int64_t tokens,
                                  int64_t width, const char *what, tess_rows *out);

/* That last check alone. */
tess_status tess_tp_check_room(const tess_tp *tp, tess_rows residual, int64_t tokens,
                               const char *what);

/* Checks a tensor of i32 ids in device memory, and counts them. */
tess_status tess_tp_ids(const tess_tp *tp, const tess_tensor *ids, const char *what,
                        int64_t *count);

/* Checks that `weight` is a matrix on the mesh of `tp`, cut by its output features (`dim` 0)
 * or its input features (1). */
tess_status tess_tp_check_weight(const tess_tp *tp, const tess_dtensor *weight, int32_t dim);

/* Whether cutting the layout by its parts leaves several ranks of `tp` with the same elements. */
bool tess_tp_replicates_parts(const tess_tp *tp, const tess_layout *layout);

/* Checks a weight of style VOCABULARY, and finds the rows that this rank holds. */
tess_status tess_tp_vocabulary(const tess_tp *tp, const tess_dtensor *weight, tess_span *rows);

/* The tokens that one collective moves: rows [first, first + count) of each of `slots` slots.
 * Unless the activation is scattered, one slot has all tokens. A workspace holds chunk after chunk,
 * so the tokens are in order there only if there is one. */
typedef struct tess_tp_chunk {
    int64_t slots, slot_tokens, first, count;
} tess_tp_chunk;

/* The only chunk of `tokens` tokens. */
tess_tp_chunk tess_tp_whole(const tess_tp *tp, int64_t tokens);

/* The first of those in which an activation like `residual` overlaps its product. */
tess_tp_chunk tess_tp_first_chunk(const tess_tp *tp, tess_rows residual, int64_t tokens);

/* After the last chunk, one with a count of 0. */
static inline tess_tp_chunk tess_tp_next_chunk(tess_tp_chunk chunk) {
    chunk.first += chunk.count;
    chunk.count = tess_min(chunk.count, chunk.slot_tokens - chunk.first);
    return chunk;
}

/* Gathers a chunk of a scattered activation into its place in `workspace`. */
tess_status tess_tp_gather_chunk(const tess_tp *tp, tess_stream *stream, tess_rows residual,
                                 tess_tp_chunk chunk, void *workspace);

/* Every token of `residual`, enqueued on `stream`. */
tess_status tess_tp_gather_rows(const tess_tp *tp, tess_stream *stream, tess_rows residual,
                                int64_t tokens, tess_rows *all);

/* A sum over ranks into a residual activation. This rank's partial sum goes to `partial`: added to
 * what is there if `accumulate`, and otherwise overwriting it. */
typedef struct tess_tp_sum {
    tess_rows residual, partial;
    bool add, accumulate;
} tess_tp_sum;

/* Enqueues nothing. With `add` the sum is added to `residual`. */
tess_tp_sum tess_tp_sum_begin(const tess_tp *tp, tess_rows residual, int64_t tokens, bool add);
tess_status tess_tp_sum_chunk(const tess_tp *tp, tess_stream *stream, const tess_tp_sum *sum,
                              tess_tp_chunk chunk);
/* All tokens as one chunk. */
tess_status tess_tp_sum_end(const tess_tp *tp, tess_stream *stream, const tess_tp_sum *sum);

/* tess_tp_row_backward that also sets *all to every token of `output_grad`, as tess_tp_gather
 * would, so that a later `local` call can give the weight's gradient. */
tess_status tess_tp_row_backward_keeping(tess_tp *tp, const tess_tp_linear *args, tess_tensor *all);

/* The loss takes tokens in chunks of this many, so that one small buffer serves any number. */
#define TESS_LOSS_CHUNK_TOKENS 4096

/* What the loss's kernels take that does not depend on the tokens. */
tess_cross_entropy_args tess_tp_loss_arguments(const tess_tp_loss *loss);

/* tess_tp_cross_entropy for logits with `padding` elements after each row. */
tess_status tess_tp_cross_entropy_padded(tess_tp_loss *loss, const tess_tensor *logits,
                                         const tess_tensor *targets, const tess_tensor *logits_grad,
                                         int64_t padding);

static inline const tess_kernel_ops *tess_tp_kernels(const tess_tp *tp) {
    return tess_kernels(tp->stream, TESS_MEMORY_DEVICE);
}

#endif
