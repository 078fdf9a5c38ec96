/* Cross-entropy over a sharded vocabulary. Ranks exchange three floats for each token, not logits.
 */
#include "dtensor/runtime/runtime.h"
#include "dtensor/tp/tp.h"

#include <math.h>
#include <stdlib.h>

enum { MEAN, COUNT, VALUE_COUNT };

typedef enum loss_state { LOSS_NEW, LOSS_BEGUN, LOSS_ENDED } loss_state;

struct tess_tp_loss {
    const tess_tp *tp;
    tess_group *data_group; /* NULL if there is only this rank */
    tess_span columns;
    int64_t vocabulary;
    int32_t ignore_index;
    float grad_scale;
    loss_state state;
    double *values;            /* on the device */
    tess_softmax_stats *stats; /* on the device: [ranks, TESS_LOSS_CHUNK_TOKENS] */
};

/* Ranks of one TP group see the same tokens. Counted on each, they would shrink the gradient while
 * the mean stayed right. */
static tess_status check_data_group(const tess_tp *tp, const tess_group *data_group) {
    if (!data_group) return TESS_OK;
    for (int32_t i = 0; i < tp->size; i++) {
        const int32_t rank = tp->group->ranks[i];
        for (int32_t j = 0; i != tp->rank && j < tess_group_size(data_group); j++) {
            if (data_group->ranks[j] != rank) continue;
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "data_group includes rank %d, which has the same tokens as this rank "
                             "since they share axis \"%s\"",
                             rank, tess_mesh_axis_name(tp->mesh, 0));
        }
    }
    return TESS_OK;
}

static tess_status prepare(const tess_tp *tp, const tess_dtensor *head, int32_t ignore_index,
                           const tess_tp_loss_opts *opts, tess_tp_loss **out) {
    tess_span columns;
    TESS_TRY(tess_tp_vocabulary(tp, head, &columns));
    TESS_TRY(check_data_group(tp, opts->data_group));
    if (!isfinite(opts->grad_scale)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "grad_scale is %g", opts->grad_scale);
    }
    TESS_TRY(TESS_NEW(*out, 1));
    tess_tp_loss *loss = *out;
    loss->tp = tp;
    if (opts->data_group && tess_group_size(opts->data_group) > 1) {
        loss->data_group = opts->data_group;
    }
    loss->columns = columns;
    loss->vocabulary = head->layout.shape.dims[0];
    loss->ignore_index = ignore_index;
    loss->grad_scale = opts->grad_scale != 0 ? (float)opts->grad_scale : 1;

    void *memory = NULL;
    const size_t stats_bytes =
        (size_t)tp->size * TESS_LOSS_CHUNK_TOKENS * sizeof(tess_softmax_stats);
    TESS_TRY(tess_memory_alloc(tp->stream->context, TESS_MEMORY_DEVICE,
                               VALUE_COUNT * sizeof(double) + stats_bytes, &memory));
    loss->values = memory;
    loss->stats = (tess_softmax_stats *)(loss->values + VALUE_COUNT);
    return TESS_OK;
}

tess_status tess_tp_loss_create(tess_tp *tp, const tess_dtensor *head, int32_t ignore_index,
                                const tess_tp_loss_opts *opts, tess_tp_loss **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(tp);
    tess_tp_loss_opts options = {0};
    tess_status status = TESS_IMPORT(tess_tp_loss_opts, &options, opts);
    if (status == TESS_OK) status = prepare(tp, head, ignore_index, &options, out);
    uint64_t digest = tess_digest_int(0, ignore_index);
    digest = tess_digest_int(digest, *out ? (*out)->vocabulary : 0);
    digest = tess_digest_bytes(digest, &options.grad_scale, sizeof options.grad_scale);

    /* Along one axis and then the other, a failure reaches the whole grid. */
    status = tess_control_agree(&tp->group->control, status, digest, __func__);
    if (options.data_group) {
        status = tess_control_agree(&options.data_group->control, status, digest, __func__);
    }
    if (status != TESS_OK) tess_tp_loss_release(out);
    return status;
}

void tess_tp_loss_release(tess_tp_loss **loss) {
    if (!loss || !*loss) return;
    tess_memory_free((*loss)->tp->stream->context, (*loss)->values);
    free(*loss);
    *loss = NULL;
}

static tess_status sum_over_data_group(const tess_tp_loss *loss, double *value) {
    if (!loss->data_group) return TESS_OK;
    return tess_group_all_reduce(loss->data_group, loss->tp->stream, value, value, 1, TESS_F64,
                                 TESS_SUM);
}

tess_status tess_tp_loss_begin(tess_tp_loss *loss, const tess_tensor *targets, int32_t count) {
    TESS_REQUIRE(loss);
    if (count < 0) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: count is %d", __func__, count);
    if (count > 0) TESS_REQUIRE(targets);
    const tess_tp *tp = loss->tp;
    loss->state = LOSS_NEW;
    TESS_TRY(tess_op_fill(tp->stream, loss->values, TESS_F64, VALUE_COUNT, 0));
    for (int32_t i = 0; i < count; i++) {
        tess_count_args args = {targets[i].data, 0, loss->ignore_index, true, &loss->values[COUNT]};
        TESS_TRY(tess_tp_ids(tp, &targets[i], "targets", &args.tokens));
        TESS_TRY(tess_tp_kernels(tp)->count_targets(tp->stream, &args));
    }
    TESS_TRY(sum_over_data_group(loss, &loss->values[COUNT]));
    loss->state = LOSS_BEGUN;
    return TESS_OK;
}

static tess_status check_begun(const tess_tp_loss *loss, const char *call) {
    if (loss->state == LOSS_BEGUN) return TESS_OK;
    return TESS_FAIL(TESS_ERR_STATE, "%s needs a step opened by tess_tp_loss_begin", call);
}

static tess_status add_block(const tess_tp *tp, const tess_cross_entropy_args *args) {
    TESS_TRY(tess_tp_kernels(tp)->softmax_stats(tp->stream, args));
    if (tp->size > 1) {
        const int64_t floats = args->tokens * (int64_t)(sizeof *args->stats / sizeof(float));
        TESS_TRY(tess_group_all_gather(tp->group, tp->stream, args->stats + tp->rank * args->tokens,
                                       args->stats, floats, TESS_F32));
    }
    return tess_tp_kernels(tp)->cross_entropy(tp->stream, args);
}

tess_cross_entropy_args tess_tp_loss_arguments(const tess_tp_loss *loss) {
    return (tess_cross_entropy_args){.ignore_index = loss->ignore_index,
                                     .columns = loss->columns.end - loss->columns.begin,
                                     .first_column = loss->columns.begin,
                                     .vocabulary = loss->vocabulary,
                                     .stats = loss->stats,
                                     .shard = loss->tp->rank,
                                     .shards = loss->tp->size,
                                     .token_count = &loss->values[COUNT],
                                     .loss = &loss->values[MEAN],
                                     .grad_scale = loss->grad_scale,
                                     .accumulate = true};
}

tess_status tess_tp_cross_entropy(tess_tp_loss *loss, const tess_tensor *logits,
                                  const tess_tensor *targets, const tess_tensor *logits_grad) {
    TESS_REQUIRE(loss);
    TESS_TRY(check_begun(loss, __func__));
    return tess_tp_cross_entropy_padded(loss, logits, targets, logits_grad, 0);
}

tess_status tess_tp_cross_entropy_padded(tess_tp_loss *loss, const tess_tensor *logits,
                                         const tess_tensor *targets, const tess_tensor *logits_grad,
                                         int64_t padding) {
    const tess_tp *tp = loss->tp;
    const int64_t width = loss->columns.end - loss->columns.begin;
    int64_t tokens = 0;
    tess_rows values, grad = {0};
    TESS_TRY(tess_tp_ids(tp, targets, "targets", &tokens));
    TESS_TRY(tess_tp_rows(tp, logits, tokens, width, "logits", &values));
    if (logits_grad) TESS_TRY(tess_tp_rows(tp, logits_grad, tokens, width, "logits_grad", &grad));
    if (logits_grad && grad.dtype != values.dtype) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "logits_grad is %s, but the logits are %s",
                         tess_dtype_name(grad.dtype), tess_dtype_name(values.dtype));
    }

    for (int64_t first = 0; first < tokens; first += TESS_LOSS_CHUNK_TOKENS) {
        tess_cross_entropy_args args = tess_tp_loss_arguments(loss);
        args.logits = tess_element(values.data, values.dtype, first * (width + padding));
        args.grad = tess_element(grad.data, values.dtype, first * (width + padding));
        args.dtype = values.dtype;
        args.targets = tess_element(targets->data, TESS_I32, first);
        args.tokens = tess_min(TESS_LOSS_CHUNK_TOKENS, tokens - first);
        args.padding = padding;
        TESS_TRY(add_block(tp, &args));
    }
    return TESS_OK;
}

tess_status tess_tp_loss_end(tess_tp_loss *loss) {
    TESS_REQUIRE(loss);
    TESS_TRY(check_begun(loss, __func__));
    loss->state = LOSS_ENDED;
    return sum_over_data_group(loss, &loss->values[MEAN]);
}

const double *tess_tp_loss_device(const tess_tp_loss *loss) {
    return loss->values;
}

tess_status tess_tp_loss_read(tess_tp_loss *loss, double *mean, int64_t *tokens) {
    TESS_REQUIRE(loss);
    if (loss->state != LOSS_ENDED) {
        return TESS_FAIL(TESS_ERR_STATE, "%s needs a step closed by tess_tp_loss_end", __func__);
    }
    double values[VALUE_COUNT];
    TESS_TRY(tess_op_download(loss->tp->stream, values, loss->values, sizeof values));
    if (mean) *mean = values[MEAN];
    if (tokens) *tokens = (int64_t)values[COUNT];
    return TESS_OK;
}
