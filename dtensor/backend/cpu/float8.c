/* To 8-bit floats and back. */
#include "dtensor/core/float8.h"

#include "dtensor/backend/cpu/kernels.h"

enum { TILE_ROWS = TESS_FLOAT8_ROW_BYTES };

typedef struct float8_job {
    tess_cpu_launch launch;
    tess_float8_args args;
} float8_job;

typedef struct tile {
    int64_t row, column, rows, width;
} tile;

static tile tile_at(const tess_float8_args *a, int64_t index) {
    const int64_t across = tess_ceil_div(a->width, TESS_BLOCK_NUMEL);
    const int64_t row = index / across * TILE_ROWS, column = index % across * TESS_BLOCK_NUMEL;
    return (tile){row, column, tess_min(TILE_ROWS, a->rows - row),
                  tess_min(TESS_BLOCK_NUMEL, a->width - column)};
}

static const void *source_row(const tess_float8_args *a, tile t, int64_t row) {
    return tess_element(a->src, a->src_dtype, (t.row + row) * a->src_stride + t.column);
}

static tess_status for_each_tile(tess_stream *stream, tess_parallel_body body, float8_job *job) {
    const tess_float8_args *a = &job->args;
    const int64_t count =
        tess_ceil_div(a->rows, TILE_ROWS) * tess_ceil_div(a->width, TESS_BLOCK_NUMEL);
    return tess_cpu_launch_loop(stream, body, count, a->rows * a->width / tess_max(count, 1), job,
                                sizeof *job);
}

void tess_cpu_raise(float *absmax, float value) {
    float seen = 0;
    __atomic_load(absmax, &seen, __ATOMIC_RELAXED);
    while (value > seen && !__atomic_compare_exchange(absmax, &seen, &value, true, __ATOMIC_RELAXED,
                                                      __ATOMIC_RELAXED)) {
    }
}

static void measure_tiles(const void *data, int64_t begin, int64_t end) {
    const float8_job *job = data;
    const tess_float8_args *a = &job->args;
    for (int64_t index = begin; index < end; index++) {
        const tile t = tile_at(a, index);
        for (int64_t row = 0; row < t.rows; row++) {
            tess_cpu_raise(a->absmax,
                           job->launch.simd->absmax(source_row(a, t, row), a->src_dtype, t.width));
        }
    }
}

tess_status tess_cpu_absmax(tess_stream *stream, const tess_float8_args *args) {
    return for_each_tile(stream, measure_tiles, &(float8_job){.args = *args});
}

static void quantize_tiles(const void *data, int64_t begin, int64_t end) {
    const float8_job *job = data;
    const tess_float8_args *a = &job->args;
    const float inverse = 1 / tess_float8_scale(*a->absmax, a->dtype);
    uint8_t codes[TILE_ROWS][TESS_BLOCK_NUMEL];
    for (int64_t index = begin; index < end; index++) {
        const tile t = tile_at(a, index);
        for (int64_t row = 0; row < t.rows; row++) {
            if (a->src_dtype == a->dtype) {
                memcpy(codes[row], source_row(a, t, row), t.width);
            } else {
                job->launch.simd->quantize(codes[row], a->dtype, source_row(a, t, row),
                                           a->src_dtype, t.width, inverse);
            }
            if (!a->dst) continue;
            memcpy((uint8_t *)a->dst + (t.row + row) * a->dst_stride + t.column, codes[row],
                   t.width);
        }
        if (!a->transposed) continue;
        for (int64_t row = t.rows; row < TILE_ROWS; row++) memset(codes[row], 0, t.width);
        for (int64_t i = 0; i < t.width; i++) {
            uint8_t *to = a->transposed + (t.column + i) * tess_float8_stride(a->rows) + t.row;
            for (int64_t row = 0; row < TILE_ROWS; row++) to[row] = codes[row][i];
        }
    }
}

static tess_status write_scale(const void *job) {
    const tess_float8_args *a = &((const float8_job *)job)->args;
    *a->scale = tess_float8_scale(*a->absmax, a->dtype);
    return TESS_OK;
}

tess_status tess_cpu_quantize(tess_stream *stream, const tess_float8_args *args) {
    float8_job job = {.args = *args};
    if (args->scale) TESS_TRY(tess_cpu_launch_function(stream, write_scale, &job, sizeof job));
    return args->dst || args->transposed ? for_each_tile(stream, quantize_tiles, &job) : TESS_OK;
}

static void dequantize_tiles(const void *job, int64_t begin, int64_t end) {
    const tess_float8_args *a = &((const float8_job *)job)->args;
    uint16_t values[256];
    for (int code = 0; code < 256; code++) {
        values[code] = tess_f32_to_bf16(tess_float8_value((uint8_t)code, a->src_dtype) * *a->scale);
    }
    for (int64_t index = begin; index < end; index++) {
        const tile t = tile_at(a, index);
        for (int64_t row = 0; row < t.rows; row++) {
            const uint8_t *codes = source_row(a, t, row);
            uint16_t *to = (uint16_t *)a->dst + (t.row + row) * a->dst_stride + t.column;
            for (int64_t i = 0; i < t.width; i++) to[i] = values[codes[i]];
        }
    }
}

tess_status tess_cpu_dequantize(tess_stream *stream, const tess_float8_args *args) {
    return for_each_tile(stream, dequantize_tiles, &(float8_job){.args = *args});
}
