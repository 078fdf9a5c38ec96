/* Matrices stored in 8 x 8 tiles, each in Z order, and the FSDP extension for them. The extension
 * is a shared object for tess_extension_load. It and its kernels run on the CPU back end. */
#ifndef EXAMPLES_EXTENSIONS_ZORDER_H
#define EXAMPLES_EXTENSIONS_ZORDER_H

#include <tessera/base.h>

#define ZORDER_SIDE 8

/* A parameter, or a view of one, as the program sees it. Tiles at the edges are padded with 0. */
typedef struct zorder_matrix {
    void *data;
    int64_t rows, columns;
} zorder_matrix;

static inline int64_t zorder_tiles(int64_t extent) {
    return (extent + ZORDER_SIDE - 1) / ZORDER_SIDE;
}

/* The number of stored elements, padding included. */
static inline int64_t zorder_numel(const zorder_matrix *matrix) {
    return zorder_tiles(matrix->rows) * zorder_tiles(matrix->columns) * ZORDER_SIDE * ZORDER_SIDE;
}

/* Where an element is stored: within its tile, the bits of its row and column take turns. */
static inline int64_t zorder_offset(const zorder_matrix *matrix, int64_t row, int64_t column) {
    static const int spread[ZORDER_SIDE] = {0, 1, 4, 5, 16, 17, 20, 21};
    const int64_t tile = row / ZORDER_SIDE * zorder_tiles(matrix->columns) + column / ZORDER_SIDE;
    return tile * ZORDER_SIDE * ZORDER_SIDE + 2 * spread[row % ZORDER_SIDE] +
           spread[column % ZORDER_SIDE];
}

#endif
