/* A copy between two strided buffers: the form in which box copies reach kernels and files. */
#ifndef TESS_DTENSOR_CORE_STRIDED_H
#define TESS_DTENSOR_CORE_STRIDED_H

#include <tessera/layout.h>

TESS_BEGIN_DECLS

/* Counted in elements. Has at least one dimension; dimensions of size 1 are dropped and those that
 * are contiguous on both sides are merged, so the last is as long as it can be. */
typedef struct tess_strided {
    int64_t ndim;
    int64_t dst_offset, src_offset;
    int64_t size[TESS_MAX_DIMS];
    int64_t dst_stride[TESS_MAX_DIMS];
    int64_t src_stride[TESS_MAX_DIMS];
} tess_strided;

/* The rectangle of `box`, lying row-major and without gaps from `offset` on. */
tess_box tess_box_packed(const tess_box *box, int64_t offset);
bool tess_box_is_packed(const tess_box *box);

/* Checks the arguments of a public box copy. */
tess_status tess_box_copy_check(tess_dtype dst_dtype, const tess_box *dst_box, tess_dtype src_dtype,
                                const tess_box *src_box);

/* The copy of the elements that two boxes share; false if there are none. */
bool tess_strided_plan(const tess_box *dst, const tess_box *src, tess_strided *out);

/* The number of runs along the last dimension, and where run `row` starts on each side. */
int64_t tess_strided_rows(const tess_strided *copy);
void tess_strided_row(const tess_strided *copy, int64_t row, int64_t *dst, int64_t *src);

/* Copies and converts runs [first_row, end_row) in host memory. The types must be valid. */
void tess_strided_copy(const tess_strided *copy, int64_t first_row, int64_t end_row, void *dst,
                       tess_dtype dst_dtype, const void *src, tess_dtype src_dtype);

TESS_END_DECLS
#endif
