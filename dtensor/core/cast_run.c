/* The conversion loops, compiled once for each instruction set. Elements move through memcpy, since
 * data mapped or read from a file may be unaligned. */
#include "dtensor/core/cast.h"
#include "dtensor/core/scalar.h"

#define CONVERT(dst_type, src_type, expression)                                                    \
    for (int64_t i = 0; i < numel; i++) {                                                          \
        src_type x;                                                                                \
        memcpy(&x, src + i * (int64_t)sizeof x, sizeof x);                                         \
        const dst_type y = (expression);                                                           \
        memcpy(dst + i * (int64_t)sizeof y, &y, sizeof y);                                         \
    }

#define PAIR(dst_dtype, src_dtype) ((dst_dtype)*256 + (src_dtype))

static void convert_any(char *dst, tess_dtype dst_dtype, const char *src, tess_dtype src_dtype,
                        int64_t numel) {
    const size_t dst_bytes = tess_dtype_bytes(dst_dtype), src_bytes = tess_dtype_bytes(src_dtype);
    for (size_t i = 0; i < (size_t)numel; i++) {
        _Alignas(8) char x[8] = {0}, y[8] = {0};
        memcpy(x, src + i * src_bytes, src_bytes);
        tess_scalar_convert(y, dst_dtype, 0, x, src_dtype, 0);
        memcpy(dst + i * dst_bytes, y, dst_bytes);
    }
}

static void convert(char *restrict dst, tess_dtype dst_dtype, const char *restrict src,
                    tess_dtype src_dtype, int64_t numel) {
    switch (PAIR(dst_dtype, src_dtype)) {
    case PAIR(TESS_BF16, TESS_F32): CONVERT(uint16_t, float, tess_f32_to_bf16(x)) break;
    case PAIR(TESS_F32, TESS_BF16): CONVERT(float, uint16_t, tess_bf16_to_f32(x)) break;
    case PAIR(TESS_F16, TESS_F32): CONVERT(uint16_t, float, tess_f32_to_f16(x)) break;
    case PAIR(TESS_F32, TESS_F16): CONVERT(float, uint16_t, tess_f16_to_f32(x)) break;
    case PAIR(TESS_F32, TESS_F64): CONVERT(float, double, (float)x) break;
    case PAIR(TESS_F64, TESS_F32): CONVERT(double, float, x) break;
    case PAIR(TESS_BF16, TESS_F16):
        CONVERT(uint16_t, uint16_t, tess_f32_to_bf16(tess_f16_to_f32(x))) break;
    case PAIR(TESS_F16, TESS_BF16):
        CONVERT(uint16_t, uint16_t, tess_f32_to_f16(tess_bf16_to_f32(x))) break;
    default: convert_any(dst, dst_dtype, src, src_dtype, numel); break;
    }
}

void TESS_ISA_NAME(tess_cast_run)(void *dst, tess_dtype dst_dtype, const void *src,
                                  tess_dtype src_dtype, int64_t numel) {
    if (dst_dtype != src_dtype) {
        convert(dst, dst_dtype, src, src_dtype, numel);
    } else if (numel > 0 && dst != src) {
        memcpy(dst, src, (size_t)numel * tess_dtype_bytes(dst_dtype));
    }
}
