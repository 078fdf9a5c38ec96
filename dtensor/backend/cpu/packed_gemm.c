/* A matrix product in the manner of Goto and van de Geijn, compiled once for each instruction set.
 *
 * Blocks of both inputs are widened to f32 and packed into panels. A block of B stays in L2 while
 * the panels of A pass over it, and each pair of panels gives a tile of C held in registers. */
#include "dtensor/backend/cpu/gemm.h"
#include "dtensor/backend/cpu/simd.h"
#include "dtensor/backend/cpu/tile.h"
#include "dtensor/core/util.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

typedef float octet __attribute__((vector_size(32), aligned(4), may_alias));

enum {
    LINE_NUMEL = 16,
    TILE_ROWS = TESS_VECTOR_BYTES == 64 ? 12 : 6,

    BLOCK_DEPTH = 512,
    BLOCK_ROWS = 516,
    BLOCK_COLUMNS = TESS_VECTOR_BYTES == 64 ? 128 : 64,
    SUM_COLUMNS = 512, /* of the f32 sums that a 16-bit C needs between blocks of the depth */

    /* An extra cache line keeps rows and panels from falling into the same cache sets. */
    A_ROW_NUMEL = BLOCK_DEPTH + LINE_NUMEL,
    A_PANEL_NUMEL = TILE_ROWS * A_ROW_NUMEL,
    B_PANEL_NUMEL = TILE_COLUMNS * BLOCK_DEPTH + LINE_NUMEL,
    SUM_ROW_NUMEL = SUM_COLUMNS + LINE_NUMEL,

    A_NUMEL = (BLOCK_ROWS / TILE_ROWS + 1) * A_PANEL_NUMEL,
    B_NUMEL = BLOCK_COLUMNS / TILE_COLUMNS * B_PANEL_NUMEL,
    SUM_NUMEL = BLOCK_ROWS * SUM_ROW_NUMEL
};

/* Part of an input as it is stored: `count` lines of `length` contiguous elements. */
typedef struct stored_block {
    const void *data;
    int64_t stride, count, length;
} stored_block;

/* A block of the product: these rows and columns of C, summed over this range of the depth. */
typedef struct block {
    tess_span rows, columns, depth;
} block;

SPECIALISED float load_one(const void *data, tess_dtype dtype, int64_t i) {
    if (dtype == TESS_F32) return ((const float *)data)[i];
    const uint16_t bits = ((const uint16_t *)data)[i];
    return dtype == TESS_BF16 ? tess_bf16_to_f32(bits) : tess_f16_to_f32(bits);
}

SPECIALISED octet load_eight(const void *data, tess_dtype dtype, int64_t i) {
    if (dtype == TESS_F32) return *(const octet *)((const float *)data + i);
#ifdef __AVX2__
    const __m128i bits = _mm_loadu_si128((const __m128i *)((const uint16_t *)data + i));
    if (dtype == TESS_F16) return _mm256_cvtph_ps(bits);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
#else
    octet values = {0};
    for (int lane = 0; lane < 8; lane++) values[lane] = load_one(data, dtype, i + lane);
    return values;
#endif
}

/* Widens `numel` elements from `first` on, and fills up to `padded` with zeros. */
SPECIALISED void widen(float *dst, const void *src, tess_dtype dtype, int64_t first, int64_t numel,
                       int64_t padded) {
    int64_t i = 0;
    for (; i + 8 <= numel; i += 8) *(octet *)(dst + i) = load_eight(src, dtype, first + i);
    for (; i < padded; i++) dst[i] = i < numel ? load_one(src, dtype, first + i) : 0;
}

/* Stores an 8 x 8 square, of which `lines` are the columns. */
SPECIALISED void store_transposed(float *dst, int64_t stride, const octet lines[8]) {
#ifdef __AVX2__
    for (int half = 0; half < 2; half++) {
        __m256 quads[4];
        for (int group = 0; group < 2; group++) {
            const octet *l = lines + 4 * group;
            const __m256 x = half ? _mm256_unpackhi_ps(l[0], l[1]) : _mm256_unpacklo_ps(l[0], l[1]);
            const __m256 y = half ? _mm256_unpackhi_ps(l[2], l[3]) : _mm256_unpacklo_ps(l[2], l[3]);
            quads[group] = _mm256_shuffle_ps(x, y, 0x44);
            quads[2 + group] = _mm256_shuffle_ps(x, y, 0xEE);
        }
        for (int i = 0; i < 2; i++) {
            float *row = dst + (2 * half + i) * stride;
            *(octet *)row = _mm256_permute2f128_ps(quads[2 * i], quads[2 * i + 1], 0x20);
            *(octet *)(row + 4 * stride) =
                _mm256_permute2f128_ps(quads[2 * i], quads[2 * i + 1], 0x31);
        }
    }
#else
    for (int i = 0; i < 8; i++) {
        for (int line = 0; line < 8; line++) dst[i * stride + line] = lines[line][i];
    }
#endif
}

/* Elements of A are only ever broadcast, so its panels keep the orientation that it is stored in:
 * [row][depth] here, and [depth][row] for a transposed A. */
SPECIALISED void pack_a_rows(float *dst, stored_block a, tess_dtype dtype) {
    for (int64_t row = 0; row < tess_round_up(a.count, TILE_ROWS); row++) {
        const int64_t numel = row < a.count ? a.length : 0;
        widen(dst + row * A_ROW_NUMEL, a.data, dtype, row * a.stride, numel, a.length);
    }
}

/* Cuts each line into pieces of `width`, one for each panel. Whole octets may be stored past a
 * piece; the next line overwrites them. */
SPECIALISED void pack_lines(float *dst, stored_block src, tess_dtype dtype, int64_t width,
                            int64_t panel_numel) {
    const int64_t reach = (width + 7) / 8 * 8;
    for (int64_t first = 0; first < src.count; first += 8) {
        const int64_t end = tess_min(first + 8, src.count);
        float *panel = dst;
        for (int64_t i = 0; i < src.length; i += width, panel += panel_numel) {
            for (int64_t line = first; line < end; line++) {
                float *piece = panel + line * width;
                if (i + reach <= src.length) {
                    widen(piece, src.data, dtype, line * src.stride + i, reach, reach);
                } else {
                    const int64_t numel = tess_min(width, src.length - i);
                    widen(piece, src.data, dtype, line * src.stride + i, numel, width);
                }
            }
        }
    }
}

/* Panels of B are [depth][column], so here the stored lines become columns. */
SPECIALISED void pack_b_transposed(float *dst, stored_block b, tess_dtype dtype) {
    for (int64_t first = 0; first < tess_round_up(b.count, TILE_COLUMNS); first += 8) {
        float *columns = dst + first / TILE_COLUMNS * B_PANEL_NUMEL + first % TILE_COLUMNS;
        int64_t i = 0;
        for (; first + 8 <= b.count && i + 8 <= b.length; i += 8) {
            octet lines[8];
            for (int line = 0; line < 8; line++) {
                lines[line] = load_eight(b.data, dtype, (first + line) * b.stride + i);
            }
            store_transposed(columns + i * TILE_COLUMNS, TILE_COLUMNS, lines);
        }
        for (; i < b.length; i++) {
            for (int64_t line = first; line < first + 8; line++) {
                columns[i * TILE_COLUMNS + line - first] =
                    line < b.count ? load_one(b.data, dtype, line * b.stride + i) : 0;
            }
        }
    }
}

SPECIALISED void pack_as(float *dst, stored_block src, tess_dtype dtype, bool is_a,
                         bool transposed) {
    if (is_a && transposed) {
        pack_lines(dst, src, dtype, TILE_ROWS, A_PANEL_NUMEL);
    } else if (is_a) {
        pack_a_rows(dst, src, dtype);
    } else if (transposed) {
        pack_b_transposed(dst, src, dtype);
    } else {
        pack_lines(dst, src, dtype, TILE_COLUMNS, B_PANEL_NUMEL);
    }
}

static stored_block block_of(const tess_matrix *matrix, tess_span rows, tess_span columns) {
    const tess_span lines = matrix->transposed ? columns : rows;
    const tess_span within = matrix->transposed ? rows : columns;
    const int64_t first = lines.begin * matrix->row_stride + within.begin;
    return (stored_block){tess_element(matrix->data, matrix->dtype, first), matrix->row_stride,
                          lines.end - lines.begin, within.end - within.begin};
}

static void pack(float *dst, const tess_matrix *matrix, tess_span rows, tess_span columns,
                 bool is_a) {
    const stored_block src = block_of(matrix, rows, columns);
    if (matrix->dtype == TESS_F32) {
        pack_as(dst, src, TESS_F32, is_a, matrix->transposed);
    } else if (matrix->dtype == TESS_BF16) {
        pack_as(dst, src, TESS_BF16, is_a, matrix->transposed);
    } else {
        pack_as(dst, src, TESS_F16, is_a, matrix->transposed);
    }
}

__attribute__((noinline)) static void multiply_panels(const tile *t, bool a_transposed) {
    if (a_transposed) {
        multiply_tile(t, TILE_ROWS, 1, TILE_ROWS, TILE_COLUMNS, true);
    } else {
        multiply_tile(t, TILE_ROWS, A_ROW_NUMEL, 1, TILE_COLUMNS, true);
    }
}

/* A tile that C has room for only in part. */
static void multiply_edge(tile t, bool a_transposed, int64_t rows, int64_t columns) {
    float whole[TILE_ROWS * TILE_COLUMNS];
    float *dst = t.dst;
    const int64_t stride = t.dst_stride;
    const bool accumulate = t.accumulate;
    t.dst = whole;
    t.dst_stride = TILE_COLUMNS;
    t.accumulate = false;
    multiply_panels(&t, a_transposed);
    for (int64_t row = 0; row < rows; row++, dst += stride) {
        const float *src = whole + row * TILE_COLUMNS;
        for (int64_t i = 0; i < columns; i++) dst[i] = accumulate ? dst[i] + src[i] : src[i];
    }
}

static tess_span span_from(int64_t begin, int64_t step, int64_t end) {
    return (tess_span){begin, tess_min(begin + step, end)};
}

/* The next block of B, counted in bytes, which is fetched a little with each tile of this one. */
typedef struct lookahead {
    stored_block rest;
    int64_t offset;
} lookahead;

static lookahead look_ahead(const tess_gemm *gemm, block at) {
    if (at.columns.end == gemm->n) return (lookahead){0};
    stored_block next =
        block_of(&gemm->b, at.depth, span_from(at.columns.end, BLOCK_COLUMNS, gemm->n));
    const int64_t width = (int64_t)tess_dtype_bytes(gemm->b.dtype);
    next.stride *= width;
    next.length *= width;
    return (lookahead){next, 0};
}

static void prefetch_some(lookahead *ahead) {
    for (int i = 0; i < 6 && ahead->rest.count > 0; i++) {
        __builtin_prefetch((const char *)ahead->rest.data + ahead->offset, 0, 2);
        ahead->offset += LINE_NUMEL * (int64_t)sizeof(float);
        if (ahead->offset < ahead->rest.length) continue;
        ahead->offset = 0;
        ahead->rest.data = (const char *)ahead->rest.data + ahead->rest.stride;
        ahead->rest.count--;
    }
}

/* Multiplies the packed blocks. An f32 C is summed in place. A 16-bit one is summed in `sums`,
 * which starts at the block's first element, and rounded once, after the last of the depth. */
static void multiply_block(const tess_gemm *gemm, block at, const float *a, const float *b,
                           float *sums) {
    const tess_matrix *c = &gemm->c;
    const bool narrow = c->dtype != TESS_F32;
    const int64_t columns = at.columns.end - at.columns.begin;
    const int64_t row_bytes = c->row_stride * (int64_t)tess_dtype_bytes(c->dtype);
    char *c_rows =
        tess_element(c->data, c->dtype, at.rows.begin * c->row_stride + at.columns.begin);
    tile t = {.a = a,
              .depth = at.depth.end - at.depth.begin,
              .dst_stride = narrow ? SUM_ROW_NUMEL : c->row_stride,
              .alpha = gemm->alpha,
              .accumulate = at.depth.begin > 0 || (gemm->accumulate && !narrow)};
    lookahead upcoming = look_ahead(gemm, at);
    for (int64_t row = at.rows.begin; row < at.rows.end; row += TILE_ROWS) {
        const int64_t rows = tess_min(TILE_ROWS, at.rows.end - row);
        for (int64_t column = 0; column < columns; column += TILE_COLUMNS) {
            prefetch_some(&upcoming);
            t.b = b + column / TILE_COLUMNS * B_PANEL_NUMEL;
            t.dst = (narrow ? sums : (float *)c_rows) + column;
            if (narrow || (rows == TILE_ROWS && column + TILE_COLUMNS <= columns)) {
                multiply_panels(&t, gemm->a.transposed);
            } else {
                multiply_edge(t, gemm->a.transposed, rows,
                              tess_min(TILE_COLUMNS, columns - column));
            }
        }
        for (int64_t i = 0; narrow && at.depth.end == gemm->k && i < rows; i++) {
            TESS_ISA_NAME(tess_simd).scale(c_rows + i * row_bytes, c->dtype,
                                           sums + i * SUM_ROW_NUMEL, TESS_F32, columns, 1,
                                           gemm->accumulate);
        }
        t.a += A_PANEL_NUMEL;
        c_rows += rows * row_bytes;
        if (gemm->k > BLOCK_DEPTH) sums += TILE_ROWS * SUM_ROW_NUMEL;
    }
}

/* The step that cuts `total` into nearly equal pieces of at most `most`, a multiple of `unit`. */
static int64_t even_step(int64_t total, int64_t most, int64_t unit) {
    return tess_round_up(tess_ceil_div(total, tess_ceil_div(total, most)), unit);
}

static void multiply_region(const tess_gemm *gemm, tess_span rows, tess_span columns,
                            bool keeps_sums, float *workspace) {
    float *a = workspace;
    float *b = a + A_NUMEL;
    float *sums = b + B_NUMEL;
    const int64_t depth_step = even_step(gemm->k, BLOCK_DEPTH, LINE_NUMEL);
    for (int64_t depth = 0; depth < gemm->k; depth += depth_step) {
        block at = {.rows = rows, .depth = span_from(depth, depth_step, gemm->k)};
        pack(a, &gemm->a, rows, at.depth, true);
        for (int64_t column = columns.begin; column < columns.end; column += BLOCK_COLUMNS) {
            at.columns = span_from(column, BLOCK_COLUMNS, columns.end);
            pack(b, &gemm->b, at.depth, at.columns, false);
            multiply_block(gemm, at, a, b, keeps_sums ? sums + (column - columns.begin) : sums);
        }
    }
}

static void run(const tess_gemm *gemm, float *workspace) {
    const bool keeps_sums = gemm->c.dtype != TESS_F32 && gemm->k > BLOCK_DEPTH;
    const int64_t row_step = even_step(gemm->m, BLOCK_ROWS, TILE_ROWS);
    const int64_t column_step =
        keeps_sums ? even_step(gemm->n, SUM_COLUMNS, TILE_COLUMNS) : gemm->n;
    for (int64_t row = 0; row < gemm->m; row += row_step) {
        for (int64_t column = 0; column < gemm->n; column += column_step) {
            multiply_region(gemm, span_from(row, row_step, gemm->m),
                            span_from(column, column_step, gemm->n), keeps_sums, workspace);
        }
    }
}

const tess_packed_gemm TESS_ISA_NAME(tess_packed_gemm) = {
    .tile_rows = TILE_ROWS,
    .tile_columns = TILE_COLUMNS,
    .workspace_bytes = (A_NUMEL + B_NUMEL + SUM_NUMEL) * sizeof(float),
    .run = run,
};
