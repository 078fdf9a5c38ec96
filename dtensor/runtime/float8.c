#include "dtensor/runtime/float8.h"

static tess_matrix member(tess_matrix batch, int64_t index) {
    batch.data = tess_element(batch.data, batch.dtype, index * batch.batch_stride);
    batch.batch_stride = 0;
    return batch;
}

/* Replaces `operand`, of `rows` rows along k, by its values at `to`. */
static tess_status widen(tess_stream *stream, tess_matrix *operand, const float *scale,
                         int64_t rows, int64_t k, void *to) {
    const tess_float8_args args = {.src = operand->data,
                                   .src_dtype = operand->dtype,
                                   .rows = rows,
                                   .width = k,
                                   .src_stride = operand->row_stride,
                                   .dst = to,
                                   .dst_stride = tess_float8_stride(k),
                                   .scale = (float *)scale};
    *operand = (tess_matrix){to, TESS_BF16, operand->transposed, args.dst_stride, 0};
    return tess_kernels(stream, TESS_MEMORY_DEVICE)->dequantize(stream, &args);
}

tess_status tess_float8_multiply(tess_stream *stream, const tess_float8_gemm *product,
                                 void *workspace) {
    const tess_kernel_ops *kernels = tess_kernels(stream, TESS_MEMORY_DEVICE);
    const tess_gemm *all = &product->gemm;
    tess_matrix wide_b = all->b;
    if (all->m == 0 || all->n == 0) return TESS_OK;
    for (int64_t i = 0; i < tess_max(all->batch, 1); i++) {
        tess_float8_gemm one = *product;
        tess_gemm *g = &one.gemm;
        g->a = member(all->a, i);
        g->c = member(all->c, i);
        g->batch = 1;
        bool done = false;
        if (kernels->float8_gemm && g->k > 0) TESS_TRY(kernels->float8_gemm(stream, &one, &done));
        if (done) continue;
        if (wide_b.dtype != TESS_BF16) {
            TESS_TRY(widen(stream, &wide_b, one.b_scale, g->n, g->k, workspace));
        }
        g->b = wide_b;
        TESS_TRY(widen(stream, &g->a, one.a_scale, g->m, g->k,
                       (char *)workspace + tess_float8_gemm_bytes(0, g->n, g->k)));
        TESS_TRY(tess_op_gemm(stream, g));
    }
    return TESS_OK;
}
