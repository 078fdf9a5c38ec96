/* Reads views: each kind turns a box of its own into boxes of its inputs. */
#include "convert.h"

#include <math.h>

enum { TILE = 256, FACTORS = 256, RUN = 4096 };

tess_status view_derive(conversion *c, view_kind kind, const view *like, view **out) {
    view *v = malloc(sizeof *v);
    if (!v) return FAIL(TESS_ERR_MEMORY, "out of memory");
    *v = (view){kind,
                like->dtype,
                like->shape,
                like->computed || kind >= SCALED,
                .opaque_type = like->opaque_type,
                .next = c->views};
    if (kind >= TRANSPOSED) v->input = like;
    *out = c->views = v;
    return TESS_OK;
}

tess_status view_stored(conversion *c, tess_reader *reader, const tess_stored_tensor *stored,
                        view **out) {
    TRY(view_derive(c, STORED, &(view){.dtype = stored->dtype, .shape = stored->shape}, out));
    (*out)->opaque_type = stored->opaque_type;
    (*out)->stored.reader = reader;
    (*out)->stored.name = stored->name;
    return TESS_OK;
}

static void swap_last(int64_t *items, int64_t count) {
    const int64_t last = items[count - 1];
    items[count - 1] = items[count - 2];
    items[count - 2] = last;
}

tess_status view_transpose(conversion *c, view **tensor) {
    TRY(view_derive(c, TRANSPOSED, *tensor, tensor));
    swap_last((*tensor)->shape.dims, (*tensor)->shape.ndim);
    return TESS_OK;
}

void views_release(view *first) {
    for (view *next; first; first = next) {
        next = first->next;
        if (first->kind == PIECED) free(first->pieced.segments);
        free(first);
    }
}

static tess_status read_box(const view *v, tess_dtype dtype, void *data, const tess_box *box);

static tess_status read_pieced(const view *v, tess_dtype dtype, void *data, const tess_box *box) {
    const int dim = v->pieced.dim;
    for (const segment *s = v->pieced.segments; s < v->pieced.segments + v->pieced.count; s++) {
        const int64_t begin = s->to > box->start[dim] ? s->to : box->start[dim];
        tess_box part = *box;
        part.size[dim] = smaller(s->to + s->size, box->start[dim] + box->size[dim]) - begin;
        if (part.size[dim] <= 0) continue;
        part.start[dim] = begin - s->to + s->from;
        part.offset += (begin - box->start[dim]) * box->stride[dim];
        TRY(read_box(s->input, dtype, data, &part));
    }
    return TESS_OK;
}

/* Reads strips of the input as they lie and turns them in the cache, halving a box until it fits.
 */
static tess_status read_transposed(const view *v, tess_dtype dtype, void *data,
                                   const tess_box *box) {
    enum { STRIP = 32, STRIP_NUMEL = 1 << 16, PADDING = 16 };
    const int last = box->ndim - 1;
    int dim = 0;
    while (dim < last - 1 && box->size[dim] == 1) dim++;
    if (tess_box_numel(box) > STRIP_NUMEL) {
        if (dim == last - 1 && box->size[last] > STRIP) dim = last;
        tess_box half = *box;
        half.size[dim] /= 2;
        TRY(read_transposed(v, dtype, data, &half));
        half.start[dim] += half.size[dim];
        half.offset += half.size[dim] * box->stride[dim];
        half.size[dim] = box->size[dim] - half.size[dim];
        return read_transposed(v, dtype, data, &half);
    }
    tess_box strip = *box;
    swap_last(strip.start, strip.ndim);
    swap_last(strip.size, strip.ndim);
    strip.offset = 0;
    int64_t numel = 1;
    for (int d = last; d >= 0; d--) {
        strip.stride[d] = numel;
        numel = numel * strip.size[d] + (d == last && strip.size[d] >= 256 ? PADDING : 0);
    }
    char *scratch = malloc((size_t)numel * tess_dtype_bytes(dtype));
    if (!scratch) return FAIL(TESS_ERR_MEMORY, "out of memory");
    tess_status status = read_box(v->input, dtype, scratch, &strip);
    swap_last(strip.start, strip.ndim);
    swap_last(strip.size, strip.ndim);
    swap_last(strip.stride, strip.ndim);
    if (status == TESS_OK) status = tess_host_copy_box(data, dtype, box, scratch, dtype, &strip);
    free(scratch);
    return status;
}

/* The factors have as many dimensions as the weight; where one has extent 1 they are shared. */
static tess_status scale_row(const view *v, float *data, const tess_box *box, int64_t row) {
    const int last = box->ndim - 1;
    const int64_t *grid = v->left->shape.dims;
    int64_t first = 0, stride = grid[last];
    data += box->offset;
    for (int d = last - 1; d >= 0; row /= box->size[d], stride *= grid[d--]) {
        const int64_t index = box->start[d] + row % box->size[d];
        data += row % box->size[d] * box->stride[d];
        if (grid[d] > 1) first += index / (d == last - 1 ? v->block[0] : 1) * stride;
    }
    float factors[FACTORS] = {0};
    const int64_t width = v->block[1], start = box->start[last], end = start + box->size[last];
    for (int64_t at = start; at < end;) {
        const int64_t block = at / width, count = smaller(FACTORS, (end - 1) / width + 1 - block);
        TRY(view_read_range(v->left, TESS_F32, first + block, count, factors));
        for (int64_t i = 0; i < count; i++) {
            for (const int64_t stop = smaller(end, (block + i + 1) * width); at < stop; at++)
                data[(at - start) * box->stride[last]] *= factors[i];
        }
    }
    return TESS_OK;
}

typedef struct tiles {
    float left[TILE][TILE], right[TILE][TILE], product[TILE][TILE];
} tiles;

static tess_status read_tile(const view *v, int64_t row, int64_t rows, int64_t column,
                             int64_t columns, float (*tile)[TILE]) {
    const tess_box box = {2, .start = {row, column}, .size = {rows, columns}, .stride = {TILE, 1}};
    return read_box(v, TESS_F32, tile, &box);
}

/* Whole rows of `right`, also past its last column, and a fixed width keep the sums in registers.
 */
static void multiply(tiles *t, int64_t rows, int64_t ranks) {
    enum { WIDTH = 32 };
    for (int64_t i = 0; i < rows; i++) {
        for (int64_t j = 0; j < TILE; j += WIDTH) {
            float sums[WIDTH];
            memcpy(sums, &t->product[i][j], sizeof sums);
            for (int64_t k = 0; k < ranks; k++) {
#pragma GCC unroll 32
                for (int n = 0; n < WIDTH; n++) sums[n] += t->left[i][k] * t->right[k][j + n];
            }
            memcpy(&t->product[i][j], sums, sizeof sums);
        }
    }
}

static tess_status adapt_tile(const view *v, tiles *t, float *data, const tess_box *box,
                              int64_t row, int64_t column) {
    const int64_t rows = smaller(TILE, box->size[0] - row), rank = v->right->shape.dims[0];
    const int64_t columns = smaller(TILE, box->size[1] - column);
    memset(t->product, 0, (size_t)rows * sizeof *t->product);
    for (int64_t k = 0; k < rank; k += TILE) {
        const int64_t ranks = smaller(TILE, rank - k);
        if (column == 0 || rank > TILE)
            TRY(read_tile(v->left, box->start[0] + row, rows, k, ranks, t->left));
        TRY(read_tile(v->right, k, ranks, box->start[1] + column, columns, t->right));
        multiply(t, rows, ranks);
    }
    const float factor = (float)v->factor;
    for (int64_t i = 0; i < rows; i++) {
        float *to = data + box->offset + (row + i) * box->stride[0] + column * box->stride[1];
        for (int64_t j = 0; j < columns; j++) to[j * box->stride[1]] += factor * t->product[i][j];
    }
    return TESS_OK;
}

static tess_status adapt(const view *v, float *data, const tess_box *box) {
    tiles *t = calloc(1, sizeof *t);
    tess_status status = t ? TESS_OK : FAIL(TESS_ERR_MEMORY, "out of memory");
    for (int64_t row = 0; row < box->size[0]; row += TILE) {
        for (int64_t column = 0; column < box->size[1] && status == TESS_OK; column += TILE)
            status = adapt_tile(v, t, data, box, row, column);
    }
    free(t);
    return status;
}

static tess_status read_box(const view *v, tess_dtype dtype, void *data, const tess_box *box) {
    if (v->kind == STORED)
        return tess_reader_read(v->stored.reader, v->stored.name, dtype, &(tess_piece){data, *box},
                                1);
    if (v->kind == PIECED) return read_pieced(v, dtype, data, box);
    if (v->kind == TRANSPOSED) return read_transposed(v, dtype, data, box);
    TRY(read_box(v->input, dtype, data, box));
    if (v->kind == ADAPTED) return adapt(v, data, box);
    const int64_t rows = tess_box_numel(box) / box->size[box->ndim - 1];
    for (int64_t row = 0; row < rows; row++) TRY(scale_row(v, data, box, row));
    return TESS_OK;
}

tess_status view_read_range(const view *v, tess_dtype dtype, int64_t begin, int64_t numel,
                            void *data) {
    if (v->kind == STORED)
        return tess_reader_read_range(v->stored.reader, v->stored.name, dtype, begin, numel, data);
    const tess_box whole = tess_box_whole(&v->shape);
    tess_box boxes[TESS_MAX_SLICE_BOXES];
    const int32_t count = tess_box_slice(&whole, begin, begin + numel, boxes);
    for (int32_t i = 0; i < count; i++) TRY(read_box(v, dtype, data, &boxes[i]));
    return TESS_OK;
}

/* Whether a float type's largest number is less than another's. */
static bool is_narrower(tess_dtype a, tess_dtype b) {
    static const tess_dtype order[] = {TESS_F8_E4M3, TESS_F8_E5M2, TESS_F16, TESS_BF16, TESS_F32};
    for (size_t i = 0; i < COUNT_OF(order) && order[i] != b; i++) {
        if (order[i] == a) return true;
    }
    return false;
}

/* Adding an exponent's lowest bit to an exponent of all ones carries into the sign bit. In e4m3 the
 * mantissa counts too. Sixteen bytes are tested at once. */
static bool has_non_finite(const char *data, tess_dtype dtype, int64_t numel) {
    const int64_t item = (int64_t)tess_dtype_bytes(dtype), bytes = numel * item;
    const uint64_t ones = UINT64_MAX / ((UINT64_C(1) << 8 * item) - 1);
    const int lowest = dtype == TESS_F32    ? 23
                       : dtype == TESS_F16  ? 10
                       : dtype == TESS_BF16 ? 7
                                            : 2 * (dtype == TESS_F8_E5M2);
    const uint64_t signs = ones << (8 * item - 1), step = ones << lowest;
    typedef uint64_t words __attribute__((vector_size(16)));
    words seen = {0}, next;
    int64_t at = 0;
#pragma GCC unroll 4
    for (; at + 16 <= bytes; at += 16) {
        memcpy(&next, data + at, sizeof next);
        seen |= (next & ~signs) + step;
    }
    next = (words){0};
    memcpy(&next, data + at, (size_t)(bytes - at));
    seen |= (next & ~signs) + step;
    return ((seen[0] | seen[1]) & signs) != 0;
}

int64_t view_element_bytes(const view *v, tess_dtype dtype) {
    return (int64_t)(tess_dtype_bytes(dtype) + (v->computed && dtype != TESS_F32 ? 4 : 0));
}

/* Casts as the reader does, and looks at the source again only where the result is suspect. */
tess_status view_cast_range(const view *v, tess_dtype dtype, int64_t begin, int64_t numel,
                            void *data, int64_t *overflows) {
    const int64_t item = (int64_t)tess_dtype_bytes(dtype);
    const tess_dtype own = v->computed ? TESS_F32 : v->dtype;
    if (v->computed && dtype != TESS_F32) {
        char *wide = (char *)data + (numel * item + 3) / 4 * 4;
        TRY(view_read_range(v, own, begin, numel, wide));
        TRY(tess_host_cast(data, dtype, wide, own, numel));
    } else {
        TRY(view_read_range(v, dtype, begin, numel, data));
    }
    if (!is_narrower(dtype, own) || !has_non_finite(data, dtype, numel)) return TESS_OK;
    double stored[RUN], before[RUN], after[RUN];
    for (int64_t at = 0; at < numel; at += RUN) {
        const int64_t count = smaller(RUN, numel - at);
        const char *run = (const char *)data + at * item;
        if (!has_non_finite(run, dtype, count)) continue;
        TRY(view_read_range(v, own, begin + at, count, stored));
        TRY(tess_host_cast(before, TESS_F64, stored, own, count));
        TRY(tess_host_cast(after, TESS_F64, run, dtype, count));
        for (int64_t i = 0; i < count; i++)
            *overflows += isfinite(before[i]) && !isfinite(after[i]);
    }
    return TESS_OK;
}
