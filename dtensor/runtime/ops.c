/* The checked, public way into a back end's copies and products. */
#include "dtensor/runtime/runtime.h"

const tess_kernel_ops *tess_kernels(const tess_stream *stream, tess_memory memory) {
    return memory == TESS_MEMORY_DEVICE ? stream->context->backend->kernels : &tess_cpu_kernels;
}

static const tess_kernel_ops *kernels_of(const tess_stream *stream) {
    return tess_kernels(stream, TESS_MEMORY_DEVICE);
}

static tess_status check_stream(const tess_stream *stream) {
    TESS_REQUIRE(stream);
    return tess_context_status(stream->context);
}

static tess_status check_buffer(const void *data, tess_dtype dtype, int64_t numel,
                                const char *what) {
    TESS_TRY(tess_dtype_check(dtype, what));
    if (numel < 0) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s has %" PRId64 " elements", what, numel);
    return data || numel == 0 ? TESS_OK : TESS_FAIL(TESS_ERR_ARGUMENT, "%s is NULL", what);
}

tess_status tess_op_copy(tess_stream *stream, void *dst, const void *src, size_t bytes) {
    TESS_TRY(check_stream(stream));
    if (bytes == 0) return TESS_OK;
    TESS_REQUIRE(dst);
    TESS_REQUIRE(src);
    return dst == src ? TESS_OK : stream->context->backend->memory->copy(stream, dst, src, bytes);
}

tess_status tess_op_upload(tess_stream *stream, void *dst, const void *src, size_t bytes) {
    TESS_TRY(tess_op_copy(stream, dst, src, bytes));
    return tess_stream_sync(stream);
}

tess_status tess_op_download(tess_stream *stream, void *dst, const void *src, size_t bytes) {
    return tess_op_upload(stream, dst, src, bytes);
}

tess_status tess_op_fill(tess_stream *stream, void *dst, tess_dtype dtype, int64_t numel,
                         double value) {
    TESS_TRY(check_stream(stream));
    TESS_TRY(check_buffer(dst, dtype, numel, "the destination of a fill"));
    const tess_fill_args args = {dst, dtype, numel, value};
    return numel ? kernels_of(stream)->fill(stream, &args) : TESS_OK;
}

static tess_status cast(tess_stream *stream, const tess_cast_args *args) {
    TESS_TRY(check_stream(stream));
    TESS_TRY(check_buffer(args->dst, args->dst_dtype, args->numel, "the destination of a cast"));
    TESS_TRY(check_buffer(args->src, args->src_dtype, args->numel, "the source of a cast"));
    if (args->numel == 0) return TESS_OK;
    if (args->dst == args->src) {
        if (args->dst_dtype != args->src_dtype) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "cannot cast %s to %s in place",
                             tess_dtype_name(args->src_dtype), tess_dtype_name(args->dst_dtype));
        }
        if (args->scale == 1 && !args->accumulate) return TESS_OK;
    }
    return kernels_of(stream)->cast(stream, args);
}

tess_status tess_op_cast(tess_stream *stream, void *dst, tess_dtype dst_dtype, const void *src,
                         tess_dtype src_dtype, int64_t numel, double scale) {
    return cast(stream,
                &(tess_cast_args){dst, src, dst_dtype, src_dtype, numel, scale, NULL, false});
}

tess_status tess_op_add(tess_stream *stream, void *dst, tess_dtype dst_dtype, const void *src,
                        tess_dtype src_dtype, int64_t numel, double scale) {
    return cast(stream,
                &(tess_cast_args){dst, src, dst_dtype, src_dtype, numel, scale, NULL, true});
}

tess_status tess_op_copy_box(tess_stream *stream, void *dst, tess_dtype dst_dtype,
                             const tess_box *dst_box, const void *src, tess_dtype src_dtype,
                             const tess_box *src_box) {
    TESS_TRY(check_stream(stream));
    TESS_TRY(tess_box_copy_check(dst_dtype, dst_box, src_dtype, src_box));
    tess_copy_args args = {.dst = dst, .src = src, .dst_dtype = dst_dtype, .src_dtype = src_dtype};
    if (!tess_strided_plan(dst_box, src_box, &args.walk)) return TESS_OK;
    TESS_REQUIRE(dst);
    TESS_REQUIRE(src);
    return kernels_of(stream)->copy(stream, &args);
}

static tess_status check_unrounded(const tess_stream *stream, const tess_float8_args *args) {
    TESS_TRY(check_stream(stream));
    TESS_TRY(check_buffer(args->absmax, TESS_F32, 1, "absmax"));
    TESS_TRY(check_buffer(args->src, args->src_dtype, args->width, "the source"));
    if (args->src_dtype == TESS_F32 || args->src_dtype == TESS_BF16) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "fp8 is made from f32 or bf16, not from %s",
                     tess_dtype_name(args->src_dtype));
}

tess_status tess_op_absmax(tess_stream *stream, float *absmax, const void *src, tess_dtype dtype,
                           int64_t numel) {
    tess_float8_args args = {.src = src, .src_dtype = dtype, .rows = 1, .width = numel};
    args.absmax = absmax;
    TESS_TRY(check_unrounded(stream, &args));
    return kernels_of(stream)->absmax(stream, &args);
}

tess_status tess_op_quantize(tess_stream *stream, void *dst, tess_dtype dst_dtype, const void *src,
                             tess_dtype src_dtype, int64_t numel, const float *absmax) {
    const tess_float8_args args = {
        src, dst, src_dtype, dst_dtype, 1, numel, .absmax = (float *)absmax};
    TESS_TRY(check_unrounded(stream, &args));
    TESS_TRY(check_buffer(dst, dst_dtype, numel, "the destination"));
    if (dst_dtype != TESS_F8_E4M3 && dst_dtype != TESS_F8_E5M2) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is no 8-bit float", tess_dtype_name(dst_dtype));
    }
    return kernels_of(stream)->quantize(stream, &args);
}

/* Checks an operand of `rows` x `columns`, and fills in its row stride. */
static tess_status check_matrix(tess_matrix *matrix, const char *name, int64_t rows,
                                int64_t columns) {
    const int64_t length = matrix->transposed ? rows : columns;
    if (matrix->row_stride == 0) matrix->row_stride = length;
    if (matrix->row_stride < length || matrix->batch_stride < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "GEMM operand %s has rows of %" PRId64 " but row stride %" PRId64
                         " and batch stride %" PRId64,
                         name, length, matrix->row_stride, matrix->batch_stride);
    }
    if (matrix->data || rows == 0 || columns == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "GEMM operand %s is NULL", name);
}

static tess_status check_gemm(tess_gemm *g) {
    if (g->m < 0 || g->n < 0 || g->k < 0 || g->batch < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "GEMM has a negative size: m %" PRId64 ", n %" PRId64 ", k %" PRId64
                         ", batch %" PRId64,
                         g->m, g->n, g->k, g->batch);
    }
    const tess_dtype input = g->a.dtype;
    if ((input != TESS_F32 && input != TESS_BF16 && input != TESS_F16) || g->b.dtype != input ||
        (g->c.dtype != input && g->c.dtype != TESS_F32)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "GEMM cannot multiply %s by %s into %s",
                         tess_dtype_name(input), tess_dtype_name(g->b.dtype),
                         tess_dtype_name(g->c.dtype));
    }
    if (g->batch == 0) g->batch = 1;
    if (g->alpha == 0) g->alpha = 1;
    if (g->m == 0 || g->n == 0) return TESS_OK;
    if (g->c.transposed || (g->batch > 1 && g->c.batch_stride == 0)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "a GEMM's result cannot be transposed, nor shared by a batch");
    }
    TESS_TRY(check_matrix(&g->a, "a", g->m, g->k));
    TESS_TRY(check_matrix(&g->b, "b", g->k, g->n));
    return check_matrix(&g->c, "c", g->m, g->n);
}

/* A product over no terms is zero. */
static tess_status zero_result(tess_stream *stream, const tess_gemm *g) {
    const int64_t rows_at_once = g->c.row_stride == g->n ? g->m : 1;
    for (int64_t i = 0; i < g->batch; i++) {
        for (int64_t row = 0; row < g->m; row += rows_at_once) {
            const int64_t at = i * g->c.batch_stride + row * g->c.row_stride;
            TESS_TRY(tess_op_fill(stream, tess_element(g->c.data, g->c.dtype, at), g->c.dtype,
                                  rows_at_once * g->n, 0));
        }
    }
    return TESS_OK;
}

tess_status tess_op_gemm(tess_stream *stream, const tess_gemm *gemm) {
    TESS_TRY(check_stream(stream));
    TESS_REQUIRE(gemm);
    tess_gemm g;
    TESS_TRY(TESS_IMPORT(tess_gemm, &g, gemm));
    TESS_TRY(check_gemm(&g));
    TESS_TRY(tess_reserved_check(g.reserved, "tess_gemm"));
    if ((unsigned)g.order > TESS_ORDER_FIXED_ALIGNED) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d is no order of a product's sum", (int)g.order);
    }
    if (g.m == 0 || g.n == 0) return TESS_OK;
    if (g.k == 0) return g.accumulate ? TESS_OK : zero_result(stream, &g);
    return kernels_of(stream)->gemm(stream, &g);
}
