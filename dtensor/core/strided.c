#include "dtensor/core/strided.h"

#include "dtensor/core/cast.h"
#include "dtensor/core/util.h"
#include <string.h>

bool tess_strided_plan(const tess_box *dst, const tess_box *src, tess_strided *out) {
    tess_box to, from;
    if (!tess_box_intersect(dst, src, &to, &from)) return false;
    *out = (tess_strided){.dst_offset = to.offset, .src_offset = from.offset};
    for (int32_t d = 0; d < to.ndim; d++) {
        const int64_t size = to.size[d], outer = out->ndim - 1;
        if (size == 1) continue;
        const bool merges = outer >= 0 && out->dst_stride[outer] == size * to.stride[d] &&
                            out->src_stride[outer] == size * from.stride[d];
        const int64_t at = merges ? outer : out->ndim++;
        out->size[at] = merges ? out->size[at] * size : size;
        out->dst_stride[at] = to.stride[d];
        out->src_stride[at] = from.stride[d];
    }
    if (out->ndim == 0) out->ndim = out->size[0] = out->dst_stride[0] = out->src_stride[0] = 1;
    return true;
}

int64_t tess_strided_rows(const tess_strided *copy) {
    int64_t rows = 1;
    for (int64_t d = 0; d < copy->ndim - 1; d++) rows *= copy->size[d];
    return rows;
}

void tess_strided_row(const tess_strided *copy, int64_t row, int64_t *dst, int64_t *src) {
    *dst = copy->dst_offset;
    *src = copy->src_offset;
    for (int64_t d = copy->ndim - 2; d >= 0; d--) {
        const int64_t index = d > 0 ? row % copy->size[d] : row;
        *dst += index * copy->dst_stride[d];
        *src += index * copy->src_stride[d];
        if (d > 0) row /= copy->size[d];
    }
}

/* With a constant `bytes` each element is one load and one store. */
static inline void move_apart(char *dst, int64_t dst_step, const char *src, int64_t src_step,
                              int64_t length, int64_t bytes) {
    for (int64_t i = 0; i < length; i++)
        memcpy(dst + i * dst_step * bytes, src + i * src_step * bytes, (size_t)bytes);
}

void tess_strided_copy(const tess_strided *copy, int64_t first_row, int64_t end_row, void *dst,
                       tess_dtype dst_dtype, const void *src, tess_dtype src_dtype) {
    tess_cast_function *cast = tess_cast_best();
    const int64_t last = copy->ndim - 1, length = copy->size[last];
    const int64_t dst_step = copy->dst_stride[last], src_step = copy->src_stride[last];
    const int64_t dst_bytes = (int64_t)tess_dtype_bytes(dst_dtype);
    const int64_t src_bytes = (int64_t)tess_dtype_bytes(src_dtype);
    const int64_t run = dst_step == 1 && src_step == 1 ? length : 1;
    for (int64_t row = first_row; row < end_row; row++) {
        int64_t to, from;
        tess_strided_row(copy, row, &to, &from);
        char *out = (char *)dst + to * dst_bytes;
        const char *in = (const char *)src + from * src_bytes;
        const int64_t moved_bytes = run < length && dst_dtype == src_dtype ? dst_bytes : 0;
        if (moved_bytes == 2) {
            move_apart(out, dst_step, in, src_step, length, 2);
        } else if (moved_bytes == 4) {
            move_apart(out, dst_step, in, src_step, length, 4);
        } else {
            for (int64_t i = 0; i < length; i += run) {
                cast(out + i * dst_step * dst_bytes, dst_dtype, in + i * src_step * src_bytes,
                     src_dtype, run);
            }
        }
    }
}

tess_status tess_host_copy_box(void *dst, tess_dtype dst_dtype, const tess_box *dst_box,
                               const void *src, tess_dtype src_dtype, const tess_box *src_box) {
    TESS_TRY(tess_box_copy_check(dst_dtype, dst_box, src_dtype, src_box));
    tess_strided copy;
    if (!tess_strided_plan(dst_box, src_box, &copy)) return TESS_OK;
    TESS_REQUIRE(dst);
    TESS_REQUIRE(src);
    tess_strided_copy(&copy, 0, tess_strided_rows(&copy), dst, dst_dtype, src, src_dtype);
    return TESS_OK;
}

tess_box tess_box_packed(const tess_box *box, int64_t offset) {
    tess_box packed = *box;
    packed.offset = offset;
    int64_t stride = 1;
    for (int d = box->ndim - 1; d >= 0; d--) {
        packed.stride[d] = stride;
        stride *= box->size[d];
    }
    return packed;
}

bool tess_box_is_packed(const tess_box *box) {
    int64_t stride = 1;
    for (int d = box->ndim - 1; d >= 0; d--) {
        if (box->size[d] != 1 && box->stride[d] != stride) return false;
        stride *= box->size[d];
    }
    return true;
}

tess_status tess_box_copy_check(tess_dtype dst_dtype, const tess_box *dst_box, tess_dtype src_dtype,
                                const tess_box *src_box) {
    TESS_REQUIRE(dst_box);
    TESS_REQUIRE(src_box);
    TESS_TRY(tess_dtype_check(dst_dtype, "the destination"));
    TESS_TRY(tess_dtype_check(src_dtype, "the source"));
    if (dst_box->ndim == src_box->ndim && (uint32_t)dst_box->ndim <= TESS_MAX_DIMS) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "cannot copy a box of %d dimensions into one of %d",
                     src_box->ndim, dst_box->ndim);
}
