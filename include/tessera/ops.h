/* Copies, casts and matrix products on either back end. Each call enqueues its work on `stream`
 * and returns; the buffers must stay valid until the stream has passed it. Pointers are to device
 * memory, aligned to their element, unless a comment says otherwise. */
#ifndef TESSERA_OPS_H
#define TESSERA_OPS_H

#include <tessera/context.h>
#include <tessera/layout.h>

TESS_BEGIN_DECLS

/* Copies bytes between any two kinds of memory. With pageable memory it may block. */
TESS_API tess_status tess_op_copy(tess_stream *stream, void *dst, const void *src, size_t bytes);

/* Copies host memory to the device and waits for the stream, so `src` is free on return. */
TESS_API tess_status tess_op_upload(tess_stream *stream, void *dst, const void *src, size_t bytes);

/* Copies device memory to the host and waits for the stream, so `dst` is ready on return. */
TESS_API tess_status tess_op_download(tess_stream *stream, void *dst, const void *src,
                                      size_t bytes);

/* dst[i] = value. */
TESS_API tess_status tess_op_fill(tess_stream *stream, void *dst, tess_dtype dtype, int64_t numel,
                                  double value);

/* dst[i] = scale * src[i], rounded as by tess_host_cast. `dst` may be `src` if the types match. */
TESS_API tess_status tess_op_cast(tess_stream *stream, void *dst, tess_dtype dst_dtype,
                                  const void *src, tess_dtype src_dtype, int64_t numel,
                                  double scale);

/* dst[i] += scale * src[i]. */
TESS_API tess_status tess_op_add(tess_stream *stream, void *dst, tess_dtype dst_dtype,
                                 const void *src, tess_dtype src_dtype, int64_t numel,
                                 double scale);

/* Copies, and converts, the elements that two boxes of one tensor share. */
TESS_API tess_status tess_op_copy_box(tess_stream *stream, void *dst, tess_dtype dst_dtype,
                                      const tess_box *dst_box, const void *src,
                                      tess_dtype src_dtype, const tess_box *src_box);

/* Raises *absmax to the largest magnitude in `src`, which is f32 or bf16. NaN does not count. */
TESS_API tess_status tess_op_absmax(tess_stream *stream, float *absmax, const void *src,
                                    tess_dtype dtype, int64_t numel);

/* dst[i] = src[i] / scale, from f32 or bf16 to the nearest e4m3 or e5m2. The scale is the least
 * power of two, from 2^-60 on, that brings *absmax into range; NaN if *absmax is not finite. */
TESS_API tess_status tess_op_quantize(tess_stream *stream, void *dst, tess_dtype dst_dtype,
                                      const void *src, tess_dtype src_dtype, int64_t numel,
                                      const float *absmax);

/* One row-major operand of a product. */
typedef struct tess_matrix {
    void *data;
    tess_dtype dtype;
    int32_t transposed;   /* stored as its transpose; not for the result */
    int64_t row_stride;   /* elements between stored rows; default: the stored row's length */
    int64_t batch_stride; /* elements between the matrices of a batch; 0 reuses an input */
} tess_matrix;

/* How a product adds its k terms. */
typedef enum tess_sum_order {
    TESS_ORDER_FASTEST = 0,
    /* An element's bits depend on its row of `a` and its column of `b` alone: not on m, n, the
     * threads or the addresses. On CUDA it is far slower. */
    TESS_ORDER_FIXED = 1,
    /* The same at full speed, among unbatched bf16 products whose rows all start on 16 bytes. */
    TESS_ORDER_FIXED_ALIGNED = 2
} tess_sum_order;

/* c[m, n] = alpha * a[m, k] * b[k, n], summed in f32. `a` and `b` are both f32, both bf16 or both
 * f16; `c` is of their type or f32. Any size may be 0. The result is rounded once, except that
 * on CUDA a product with m or n of 1 may be rounded to the type of `c` before it is accumulated. */
typedef struct tess_gemm {
    size_t struct_size;
    int64_t m, n, k;
    tess_matrix a, b, c;
    int64_t batch;      /* default 1 */
    float alpha;        /* default 1 */
    int32_t accumulate; /* add to `c` instead of overwriting it */
    tess_sum_order order;
    int32_t reserved;
} tess_gemm;
#define TESS_GEMM(...) TESS_SIZED(tess_gemm, __VA_ARGS__)

/* Enqueues the product. */
TESS_API tess_status tess_op_gemm(tess_stream *stream, const tess_gemm *gemm);

TESS_END_DECLS
#endif
