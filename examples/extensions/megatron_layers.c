/* The trainer's weights as Megatron-style local buffers. */
#include "megatron.h"
#include "trainer.h"

#include <stdlib.h>

const tess_state_kind weight_state_kind = TESS_STATE_LOCAL;

tess_status weight_extension(tess_extension **out) {
    return megatron_extension_create(out);
}

void *weight_create(const tess_group *tp, const tess_shape *shape, int32_t dim) {
    megatron_weight *weight = malloc(sizeof *weight);
    if (weight) *weight = megatron_partition(tp, shape, dim);
    return weight;
}

void *weight_data(const void *weight) {
    return ((const megatron_weight *)weight)->local.data;
}

int64_t weight_rows(const void *weight) {
    return ((const megatron_weight *)weight)->local.shape.dims[0];
}

tess_status weight_multiply(tess_stream *stream, product which, const void *weight, float *x,
                            float *y, int64_t tokens) {
    const tess_tensor *local = &((const megatron_weight *)weight)->local;
    const int64_t outputs = local->shape.dims[0], inputs = local->shape.dims[1];
    const tess_gemm products[] = {
        [PRODUCT_OUTPUT] =
            TESS_GEMM(.m = tokens, .n = outputs, .k = inputs, .a = {x, TESS_F32},
                      .b = {local->data, TESS_F32, .transposed = 1}, .c = {y, TESS_F32}),
        [PRODUCT_INPUT_GRAD] = TESS_GEMM(.m = tokens, .n = inputs, .k = outputs, .a = {y, TESS_F32},
                                         .b = {local->data, TESS_F32}, .c = {x, TESS_F32}),
        [PRODUCT_WEIGHT_GRAD] =
            TESS_GEMM(.m = outputs, .n = inputs, .k = tokens, .a = {y, TESS_F32, .transposed = 1},
                      .b = {x, TESS_F32}, .c = {local->data, TESS_F32})};
    return tess_op_gemm(stream, &products[which]);
}
