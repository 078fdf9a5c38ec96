/* The vocabulary-parallel embedding: each rank looks up the ids in its own rows. */
#include "dtensor/tp/tp.h"

/* Checks a lookup between `table`, which is shaped like the local weight, and a residual
 * activation. Leaves the activation's side of `args` to the caller. */
static tess_status check_lookup(const tess_tp *tp, const tess_dtensor *weight,
                                const tess_tensor *ids, const tess_tensor *table,
                                const char *table_name, tess_embedding_args *args) {
    tess_span span;
    tess_rows rows;
    int64_t tokens = 0;
    TESS_TRY(tess_tp_vocabulary(tp, weight, &span));
    TESS_TRY(tess_tp_ids(tp, ids, "the embedding's ids", &tokens));
    TESS_TRY(tess_tp_rows(tp, table, span.end - span.begin, weight->layout.shape.dims[1],
                          table_name, &rows));
    *args = (tess_embedding_args){.table = rows.data,
                                  .table_dtype = rows.dtype,
                                  .ids = ids->data,
                                  .tokens = tokens,
                                  .width = rows.width,
                                  .first_row = span.begin,
                                  .rows = rows.count};
    return TESS_OK;
}

tess_status tess_tp_embedding_forward(tess_tp *tp, const tess_dtensor *weight,
                                      const tess_tensor *ids, const tess_tensor *output) {
    TESS_REQUIRE(tp);
    TESS_REQUIRE(weight);
    tess_embedding_args args;
    tess_rows residual;
    TESS_TRY(tess_dtensor_check_storage(weight, "the embedding's weight"));
    TESS_TRY(check_lookup(tp, weight, ids, &weight->local, "the embedding's weight", &args));
    TESS_TRY(tess_tp_residual_rows(tp, output, args.tokens, args.width, "the embedding's output",
                                   &residual));

    const tess_tp_sum sum = tess_tp_sum_begin(tp, residual, args.tokens, false);
    args.activations = sum.partial.data;
    args.activation_dtype = sum.partial.dtype;
    TESS_TRY(tess_tp_kernels(tp)->embedding_forward(tp->stream, &args));
    return tess_tp_sum_end(tp, tp->stream, &sum);
}

tess_status tess_tp_embedding_backward(tess_tp *tp, const tess_dtensor *weight,
                                       const tess_tensor *ids, const tess_tensor *output_grad,
                                       tess_tp_result weight_grad) {
    TESS_REQUIRE(tp);
    if (!weight_grad.tensor) return TESS_OK;
    tess_embedding_args args;
    tess_rows grad;
    TESS_TRY(tess_reserved_check(weight_grad.reserved, "the embedding's weight_grad"));
    TESS_TRY(
        check_lookup(tp, weight, ids, weight_grad.tensor, "the embedding's weight_grad", &args));
    TESS_TRY(tess_tp_residual_rows(tp, output_grad, args.tokens, args.width,
                                   "the embedding's output_grad", &grad));

    TESS_TRY(tess_tp_gather_rows(tp, tp->stream, grad, args.tokens, &grad));
    if (!weight_grad.add) {
        TESS_TRY(tess_op_fill(tp->stream, args.table, args.table_dtype, args.rows * args.width, 0));
    }
    args.activations = grad.data;
    args.activation_dtype = grad.dtype;
    return tess_tp_kernels(tp)->embedding_backward(tp->stream, &args);
}
