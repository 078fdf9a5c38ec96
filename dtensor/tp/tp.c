#include "dtensor/tp/tp.h"

#include "dtensor/runtime/runtime.h"

#include <stdlib.h>

/* Only the first or the last chunk's collective is exposed, so more chunks gain little. */
#define DEFAULT_CHUNKS 4

static bool is_compute_type(tess_dtype dtype) {
    return dtype == TESS_F32 || dtype == TESS_BF16 || dtype == TESS_F16;
}

static tess_status allocate_workspace(tess_tp *tp, const tess_tp_opts *opts) {
    const tess_dtype dtype = opts->dtype ? opts->dtype : TESS_F32;
    if (!is_compute_type(dtype)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "activations are f32, bf16 or f16, not %s",
                         tess_dtype_name(dtype));
    }
    if (opts->max_tokens <= 0 || opts->max_width <= 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "sequence parallelism needs a positive max_tokens and max_width");
    }
    const tess_shape shape =
        TESS_SHAPE(tp->size, tess_ceil_div(opts->max_tokens, tp->size), opts->max_width);
    int64_t numel = 0;
    TESS_TRY(tess_shape_check(&shape, "the workspace for max_tokens and max_width", &numel));
    if (!tp->scattered) return TESS_OK;

    tess_context *context = tess_group_context(tp->group);
    const tess_rows rows = {NULL, dtype, numel / opts->max_width, opts->max_width, 0};
    tp->workspace_bytes = tess_rows_bytes(tess_rows_padded(rows));
    TESS_TRY(tess_memory_alloc(context, TESS_MEMORY_DEVICE, tp->workspace_bytes, &tp->gathered));
    return tess_memory_alloc(context, TESS_MEMORY_DEVICE, tp->workspace_bytes, &tp->partial);
}

/* By default a chunk is large enough for an efficient product, and for its collective to outlast
 * the launch. CPU ranks on one host copy and sum with the cores that multiply, so gain nothing. */
static tess_status choose_chunks(tess_tp *tp, int64_t asked) {
    const tess_context *context = tess_group_context(tp->group);
    if (asked < 0) return TESS_FAIL(TESS_ERR_ARGUMENT, "tess_tp_opts.chunks is negative");
    tp->most_chunks = asked ? asked : context->tp_chunks;
    tp->least_chunk_tokens = tp->least_chunk_bytes = 1;
    if (tp->most_chunks) return TESS_OK;
    const bool on_gpu = tess_context_device(context) == TESS_DEVICE_CUDA;
    tp->most_chunks = on_gpu || !tess_group_on_one_host(tp->group) ? DEFAULT_CHUNKS : 1;
    /* The CPU packs the weight again for each rank's rows of a chunk. */
    tp->least_chunk_tokens = on_gpu ? 1024 : 128 * (tp->scattered ? tp->size : 1);
    tp->least_chunk_bytes = on_gpu ? 4 << 20 : 128 << 10;
    return TESS_OK;
}

static tess_status prepare(tess_mesh *slice, const tess_tp_opts *opts, tess_tp **out) {
    tess_context *context = tess_mesh_context(slice);
    tess_tp_opts options;
    TESS_TRY(TESS_IMPORT(tess_tp_opts, &options, opts));
    if (options.stream && tess_stream_context(options.stream) != context) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the stream and the mesh are of different contexts");
    }
    TESS_TRY(TESS_NEW(*out, 1));
    tess_tp *tp = *out;
    tp->mesh = tess_mesh_retain(slice);
    tp->group = tess_mesh_group(slice);
    tp->rank = tess_group_rank(tp->group);
    tp->size = tess_group_size(tp->group);
    tp->sequence_parallel = options.sequence_parallel != 0;
    tp->scattered = tp->sequence_parallel && tp->size > 1;
    tp->stream = options.stream ? options.stream : tess_context_stream(context);
    if (tp->sequence_parallel) TESS_TRY(allocate_workspace(tp, &options));
    TESS_TRY(choose_chunks(tp, options.chunks));
    if (tp->size == 1) return TESS_OK;
    TESS_TRY(tess_stream_create(context, "tp", TESS_STREAM_COMMUNICATION, &tp->side_stream));
    TESS_TRY(tess_event_create(context, &tp->input_gathered));
    return tess_event_create(context, &tp->handoff);
}

tess_status tess_tp_create(tess_mesh *mesh, const char *axis, const tess_tp_opts *opts,
                           tess_tp **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(mesh);
    tess_mesh *slice = NULL;
    TESS_TRY(tess_mesh_slice(mesh, &axis, 1, &slice));
    tess_status status = prepare(slice, opts, out);
    tess_mesh_release(&slice);
    uint64_t digest = 0;
    if (status == TESS_OK) {
        /* The default may differ from one slice of the mesh to the next. */
        const int64_t asked = (*out)->least_chunk_bytes == 1 ? (*out)->most_chunks : 0;
        digest = tess_digest_int(tess_digest_int(0, (*out)->sequence_parallel), asked);
    }
    status = tess_control_agree(&tess_mesh_group(mesh)->control, status, digest, __func__);
    if (status != TESS_OK) tess_tp_release(out);
    return status;
}

void tess_tp_release(tess_tp **tp) {
    if (!tp || !*tp) return;
    tess_tp *doomed = *tp;
    *tp = NULL;
    tess_context *context = tess_group_context(doomed->group);
    tess_stream_release(&doomed->side_stream);
    tess_event_release(&doomed->handoff);
    tess_event_release(&doomed->input_gathered);
    tess_memory_free(context, doomed->gathered);
    tess_memory_free(context, doomed->partial);
    tess_mesh_release(&doomed->mesh);
    free(doomed);
}

tess_mesh *tess_tp_mesh(const tess_tp *tp) {
    return tp->mesh;
}

int64_t tess_tp_tokens(const tess_tp *tp, int64_t tokens, int64_t *first) {
    const tess_span span =
        tp->scattered ? tess_chunk(tokens, tp->size, tp->rank) : (tess_span){0, tokens};
    if (first) *first = span.begin;
    return span.end - span.begin;
}

static tess_status check_device_tensor(const tess_tp *tp, const tess_tensor *tensor,
                                       const char *what) {
    if (!tensor) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is NULL", what);
    TESS_TRY(tess_tensor_check(tensor, &tensor->shape, what));
    if (tess_device_reaches(tp->stream->context, tensor->memory)) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is not in device memory", what);
}

tess_status tess_tp_rows(const tess_tp *tp, const tess_tensor *tensor, int64_t count, int64_t width,
                         const char *what, tess_rows *out) {
    TESS_TRY(check_device_tensor(tp, tensor, what));
    if (!is_compute_type(tensor->dtype)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %s, expected f32, bf16 or f16", what,
                         tess_dtype_name(tensor->dtype));
    }
    tess_shape leading = tensor->shape;
    if (leading.ndim == 0) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is a scalar", what);
    leading.ndim--;
    *out = (tess_rows){tensor->data, tensor->dtype, tess_shape_numel(&leading),
                       leading.dims[leading.ndim], 0};
    if (count == TESS_ANY_SIZE) count = out->count;
    if (width == TESS_ANY_SIZE) width = out->width;
    if (out->count == count && out->width == width && count >= 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "%s has shape %s, expected %" PRId64 " rows of %" PRId64 " on this rank", what,
                     tess_shape_format(&tensor->shape).text, count, width);
}

tess_status tess_tp_residual_rows(const tess_tp *tp, const tess_tensor *tensor, int64_t tokens,
                                  int64_t width, const char *what, tess_rows *out) {
    if (tokens < 0) return TESS_FAIL(TESS_ERR_ARGUMENT, "%" PRId64 " is no token count", tokens);
    TESS_TRY(tess_tp_rows(tp, tensor, tess_tp_tokens(tp, tokens, NULL), width, what, out));
    return tess_tp_check_room(tp, *out, tokens, what);
}

tess_status tess_tp_check_room(const tess_tp *tp, tess_rows residual, int64_t tokens,
                               const char *what) {
    if (!tp->scattered || residual.width == 0) return TESS_OK;
    const int64_t room = (int64_t)(tp->workspace_bytes / tess_dtype_bytes(residual.dtype));
    if (tess_ceil_div(tokens, tp->size) <= room / tp->size / tess_rows_stride(residual))
        return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "%s, %" PRId64 " tokens of %" PRId64 " in %s, does not fit the workspace of "
                     "%zu bytes: raise max_tokens, max_width or dtype in tess_tp_opts",
                     what, tokens, residual.width, tess_dtype_name(residual.dtype),
                     tp->workspace_bytes);
}

tess_status tess_tp_ids(const tess_tp *tp, const tess_tensor *ids, const char *what,
                        int64_t *count) {
    TESS_TRY(check_device_tensor(tp, ids, what));
    *count = tess_shape_numel(&ids->shape);
    if (ids->dtype == TESS_I32) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %s, expected i32", what,
                     tess_dtype_name(ids->dtype));
}

tess_status tess_tp_check_weight(const tess_tp *tp, const tess_dtensor *weight, int32_t dim) {
    if (!weight) return TESS_FAIL(TESS_ERR_ARGUMENT, "weight is NULL");
    if (tess_mesh_shape(weight->mesh)->ndim != 1 || tess_mesh_group(weight->mesh) != tp->group) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the weight does not lie on axis \"%s\" alone",
                         tess_mesh_axis_name(tp->mesh, 0));
    }
    const char *style = dim == 0 ? "COLUMN or VOCABULARY" : "ROW";
    if (weight->transposed) {
        style = dim == 0 ? "COLUMN_TRANSPOSED" : "ROW_TRANSPOSED";
        dim = 1 - dim;
    }
    const tess_layout *layout = &weight->layout;
    const tess_placement *placement = &layout->placements[0];
    const bool is_cut = (placement->kind == TESS_PLACE_SHARD && placement->dim == dim) ||
                        (placement->kind == TESS_PLACE_SHARD_PARTS && layout->part_dim == dim);
    if (layout->shape.ndim == 2 && is_cut) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "this layer needs a matrix that is sharded on dimension %d (style %s), which "
                     "the weight of shape %s is not",
                     dim, style, tess_shape_format(&layout->shape).text);
}

bool tess_tp_replicates_parts(const tess_tp *tp, const tess_layout *layout) {
    if (layout->placements[0].kind != TESS_PLACE_SHARD_PARTS) return false;
    for (int32_t i = 0; i < layout->part_count; i++) {
        if (layout->parts[i].replicate && layout->parts[i].groups < tp->size) return true;
    }
    return false;
}

tess_status tess_tp_vocabulary(const tess_tp *tp, const tess_dtensor *weight, tess_span *rows) {
    TESS_TRY(tess_tp_check_weight(tp, weight, 0));
    const tess_layout *layout = &weight->layout;
    if (layout->part_count > 1 || tess_tp_replicates_parts(tp, layout) || weight->transposed) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "a vocabulary cannot be fused or replicated, nor transposed");
    }
    rows->begin = weight->sharded.piece_count > 0 ? weight->pieces[0].box.start[0] : 0;
    rows->end = rows->begin + weight->local.shape.dims[0];
    return TESS_OK;
}
