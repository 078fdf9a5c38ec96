#include "dtensor/nn/exact_head.h"

#include "dtensor/tp/tp.h"

void tess_exact_head_declare(tess_exact_head *head, tess_layer_setup *setup,
                             const tess_nn_linear *linear, int64_t most_tokens) {
    tess_nn_site *site = tess_nn_site_of(setup);
    const int64_t classes = linear->features.sizes[0];
    for (int64_t at = 0; at < classes; at = tess_segment_end(classes, tess_nn_ways(site), at)) {
        head->segments++;
    }
    head->chunk_tokens = tess_min(setup->length, most_tokens);
    const int64_t row_bytes = linear->outputs * (int64_t)tess_dtype_bytes(setup->dtype);
    const int64_t stats_bytes = head->segments * (int64_t)sizeof(tess_softmax_stats);
    int64_t *scratch = &setup->scratch_bytes;
    head->logits = tess_nn_take(scratch, head->chunk_tokens * (row_bytes + 16 * head->segments));
    head->stats = tess_nn_take(scratch, head->chunk_tokens * stats_bytes);
    head->spare_loss = tess_nn_take(scratch, sizeof(double));
    site->traffic[TESS_NN_BACKWARD].other_bytes = 2 * (stats_bytes - stats_bytes / site->tp_size);
}

/* One of the rank's segments, for one chunk of tokens. */
typedef struct segment {
    int64_t first; /* of the rank's classes */
    tess_operand logits;
    tess_sum_order order;
    tess_cross_entropy_args args;
} segment;

static bool next_segment(const tess_layer_pass *pass, const tess_nn_linear *linear, segment *s) {
    tess_cross_entropy_args *args = &s->args;
    tess_matrix *logits = &s->logits.matrix;
    logits->data = tess_element(logits->data, logits->dtype, args->tokens * logits->row_stride);
    s->first += args->columns;
    args->first_column += args->columns;
    args->shard += args->columns > 0;
    const int64_t end = tess_segment_end(args->vocabulary, pass->run->ways, args->first_column);
    args->columns = s->logits.columns =
        tess_min(end - args->first_column, linear->outputs - s->first);
    logits->row_stride = tess_nn_stride(args->columns, logits->dtype);
    args->padding = logits->row_stride - args->columns;
    args->logits = logits->data;
    args->grad = pass->grads ? logits->data : NULL;
    s->order = args->columns < 16 ? TESS_ORDER_FIXED
                                  : tess_exact_order(pass, (tess_features){0}, linear->inputs);
    return args->columns > 0;
}

static tess_status measure(const tess_nn_linear *linear, const tess_layer_pass *pass, segment s,
                           tess_operand x) {
    const tess_operand weight = tess_operand_of_param(pass, linear->weight);
    const int64_t floats = s.args.shards * x.rows * (int64_t)(sizeof *s.args.stats / sizeof(float));
    TESS_TRY(tess_op_fill(pass->stream, s.args.stats, TESS_F32, floats, 0));
    while (next_segment(pass, linear, &s)) {
        TESS_TRY(tess_multiply(pass->stream, s.order, s.logits, false, 1, x,
                               tess_transposed(tess_some_rows(weight, s.first, s.logits.columns))));
        if (linear->bias >= 0) {
            const tess_tensor *bias = tess_dtensor_local(pass->params[linear->bias]);
            TESS_TRY(tess_exact_add_bias(pass, s.logits,
                                         tess_element(bias->data, bias->dtype, s.first)));
        }
        TESS_TRY(tess_tp_kernels(pass->tp)->softmax_stats(pass->stream, &s.args));
    }
    /* One rank has each entry, and the others add zeros to it. */
    return tess_group_all_reduce(pass->tp->group, pass->stream, s.args.stats, s.args.stats, floats,
                                 TESS_F32, TESS_SUM);
}

static tess_status add_grads(const tess_nn_linear *linear, const tess_layer_pass *pass,
                             const segment *s, tess_operand x, tess_operand sums, bool later) {
    const int64_t count = s->logits.columns;
    const tess_operand weight = tess_operand_of_param(pass, linear->weight);
    tess_exact_product p = {s->order, 1, s->logits, tess_some_rows(weight, s->first, count)};
    TESS_TRY(tess_exact_add_term(pass, sums, s->first > 0, p));
    tess_tp_result grad = pass->grads[linear->weight];
    p.b = x;
    if (grad.tensor) {
        TESS_TRY(tess_exact_weight_grad(
            pass, tess_some_rows(tess_operand_of(grad.tensor), s->first, count), grad.add || later,
            false, p));
    }
    if (linear->bias < 0 || !pass->grads[linear->bias].tensor) return TESS_OK;
    grad = pass->grads[linear->bias];
    const tess_tensor entries = {tess_element(grad.tensor->data, TESS_F64, s->first), TESS_F64,
                                 TESS_MEMORY_DEVICE, TESS_SHAPE(count)};
    return tess_exact_sum_rows(pass, (tess_tp_result){&entries, grad.add || later, 0},
                               tess_terms_of(s->logits));
}

tess_status tess_exact_head_run(const tess_exact_head *head, const tess_nn_linear *linear,
                                const tess_layer_pass *pass, tess_operand x) {
    char *scratch = pass->scratch;
    segment start = {.logits = {{scratch + head->logits, x.matrix.dtype, 0, 0, 0}, 0, 0},
                     .args = tess_tp_loss_arguments(pass->run->loss)};
    tess_cross_entropy_args *args = &start.args;
    args->dtype = x.matrix.dtype;
    args->stats = (tess_softmax_stats *)(scratch + head->stats);
    args->shards = head->segments;
    args->quantum = TESS_GRADIENT_QUANTUM;
    args->columns = args->shard = 0;
    for (int64_t at = 0; at < args->first_column; args->shard++) {
        at = tess_segment_end(args->vocabulary, pass->run->ways, at);
    }
    int64_t first = 0;
    do { /* gradients are written even without tokens */
        const int64_t left = tess_min(x.rows - first, pass->length - first % pass->length);
        const int64_t count = args->tokens = start.logits.rows = tess_min(left, head->chunk_tokens);
        const tess_operand rows = tess_some_rows(x, first, count);
        args->targets = pass->targets + first;
        TESS_TRY(measure(linear, pass, start, rows));
        segment s = start;
        next_segment(pass, linear, &s); /* even an empty one gives the loss */
        do {
            TESS_TRY(tess_tp_kernels(pass->tp)->cross_entropy(pass->stream, &s.args));
            if (!pass->grads) break;
            const tess_operand sums = tess_exact_sums(pass, &pass->input_grad);
            TESS_TRY(
                add_grads(linear, pass, &s, rows, tess_some_rows(sums, first, count), first > 0));
            s.args.loss = (double *)(scratch + head->spare_loss);
            s.args.accumulate = false;
        } while (next_segment(pass, linear, &s));
        first += count;
    } while (first < x.rows);
    return pass->grads ? tess_exact_finish(pass, &pass->input_grad, false) : TESS_OK;
}
