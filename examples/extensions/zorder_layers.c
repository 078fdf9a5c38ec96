/* The trainer's weights as Z-order matrices, with a kernel that computes on the tiles in place. */
#include "trainer.h"
#include "zorder.h"

#include <stdlib.h>
#include <string.h>

const tess_state_kind weight_state_kind = TESS_STATE_SHARD_LIST;

/* The build puts the shared object's path in ZORDER_LIBRARY. */
tess_status weight_extension(tess_extension **out) {
    return tess_extension_load(ZORDER_LIBRARY, NULL, out);
}

void *weight_create(const tess_group *tp, const tess_shape *shape, int32_t dim) {
    (void)tp;
    (void)dim;
    zorder_matrix *matrix = malloc(sizeof *matrix);
    if (matrix) *matrix = (zorder_matrix){NULL, shape->dims[0], shape->dims[1]};
    return matrix;
}

void *weight_data(const void *weight) {
    return ((const zorder_matrix *)weight)->data;
}

int64_t weight_rows(const void *weight) {
    return ((const zorder_matrix *)weight)->rows;
}

typedef struct product_args {
    product which;
    zorder_matrix weight;
    float *x, *y;
    int64_t tokens;
} product_args;

static void zero(float *data, int64_t count) {
    if (count > 0) memset(data, 0, count * sizeof *data);
}

static tess_status run_product(const void *opaque) {
    const product_args *args = opaque;
    const zorder_matrix *matrix = &args->weight;
    /* A gradient buffer is not zeroed for us, and its padding counts in the norm. */
    if (args->which == PRODUCT_WEIGHT_GRAD) zero(matrix->data, zorder_numel(matrix));
    if (args->which == PRODUCT_INPUT_GRAD) zero(args->x, args->tokens * matrix->columns);
    if (args->which == PRODUCT_OUTPUT) zero(args->y, args->tokens * matrix->rows);

    for (int64_t row = 0; row < matrix->rows; row++) {
        for (int64_t column = 0; column < matrix->columns; column++) {
            float *weight = (float *)matrix->data + zorder_offset(matrix, row, column);
            for (int64_t token = 0; token < args->tokens; token++) {
                float *x = &args->x[token * matrix->columns + column];
                float *y = &args->y[token * matrix->rows + row];
                switch (args->which) {
                case PRODUCT_OUTPUT: *y += *x * *weight; break;
                case PRODUCT_INPUT_GRAD: *x += *y * *weight; break;
                case PRODUCT_WEIGHT_GRAD: *weight += *y * *x; break;
                }
            }
        }
    }
    return TESS_OK;
}

tess_status weight_multiply(tess_stream *stream, product which, const void *weight, float *x,
                            float *y, int64_t tokens) {
    const product_args args = {which, *(const zorder_matrix *)weight, x, y, tokens};
    return tess_stream_enqueue(stream, run_product, &args, sizeof args);
}
