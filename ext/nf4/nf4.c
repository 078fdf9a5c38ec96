/* The NF4 extension. It uses public headers only. */
#include "format.h"

#include <tessera/nf4.h>

/* Fewer blocks are not worth a second thread. */
#define BLOCKS_PER_THREAD 1024

typedef struct job {
    tess_ext_blocks blocks;
    int32_t threads;
} job;

static tess_status encode(const void *args) {
    const job *j = args;
    const float *values = j->blocks.values;
    uint8_t *codes = j->blocks.wires[NF4_CODES];
    float *scales = j->blocks.wires[NF4_SCALES];
#pragma omp parallel for num_threads(j->threads)
    for (int64_t b = 0; b < j->blocks.count; b++)
        scales[b] = nf4_encode(values + b * NF4_BLOCK, codes + b * NF4_BLOCK_BYTES);
    return TESS_OK;
}

static void decode_wide(const uint8_t *restrict codes, float scale, float *restrict values) {
    for (int i = 0; i < NF4_BLOCK; i += 2) {
        values[i] = nf4_levels[codes[i / 2] >> 4] * scale;
        values[i + 1] = nf4_levels[codes[i / 2] & 15] * scale;
    }
}

static void decode_narrow(const uint8_t *restrict codes, float scale, tess_dtype dtype,
                          uint16_t *restrict values) {
    uint16_t table[NF4_LEVELS];
    for (int i = 0; i < NF4_LEVELS; i++) table[i] = nf4_narrow(nf4_levels[i] * scale, dtype);
    for (int i = 0; i < NF4_BLOCK; i += 2) {
        values[i] = table[codes[i / 2] >> 4];
        values[i + 1] = table[codes[i / 2] & 15];
    }
}

static tess_status decode(const void *args) {
    const job *j = args;
    const uint8_t *codes = j->blocks.wires[NF4_CODES];
    const float *scales = j->blocks.wires[NF4_SCALES];
#pragma omp parallel for num_threads(j->threads)
    for (int64_t b = 0; b < j->blocks.count; b++) {
        if (j->blocks.dtype == TESS_F32)
            decode_wide(codes + b * NF4_BLOCK_BYTES, scales[b],
                        (float *)j->blocks.values + b * NF4_BLOCK);
        else
            decode_narrow(codes + b * NF4_BLOCK_BYTES, scales[b], j->blocks.dtype,
                          (uint16_t *)j->blocks.values + b * NF4_BLOCK);
    }
    return TESS_OK;
}

static tess_status run(tess_stream *stream, const tess_ext_blocks *blocks, bool decoding) {
    const tess_context *context = tess_stream_context(stream);
    if (tess_context_device(context) == TESS_DEVICE_CUDA)
        return tess_nf4_launch(tess_stream_native(stream), blocks, decoding);
    const job j = {*blocks, blocks->count < BLOCKS_PER_THREAD ? 1 : tess_context_threads(context)};
    return tess_stream_enqueue(stream, decoding ? decode : encode, &j, sizeof j);
}

static tess_status describe(void *self, tess_ext_form *form) {
    (void)self;
    if (!form->frozen || form->shape.ndim < 2) return TESS_OK;
    form->block_numel = NF4_BLOCK;
    form->wires[NF4_CODES] = (tess_ext_wire){"codes", TESS_U8, NF4_BLOCK_BYTES};
    form->wires[NF4_SCALES] = (tess_ext_wire){"scales", TESS_F32, 1};
    form->wire_count = 2;
    return TESS_OK;
}

static tess_status pre_gather(void *self, const tess_ext_call *call,
                              const tess_ext_blocks *blocks) {
    (void)self;
    return run(call->stream, blocks, false);
}

static tess_status post_gather(void *self, const tess_ext_call *call,
                               const tess_ext_blocks *blocks) {
    (void)self;
    return run(call->stream, blocks, true);
}

tess_status tess_nf4_create(tess_extension *inner, tess_extension **out) {
    const tess_ext_hooks hooks =
        TESS_EXT_HOOKS(.name = "NF4", .inner = inner ? inner : tess_extension_dtensor(),
                       .describe = describe, .pre_gather = pre_gather, .post_gather = post_gather);
    return tess_extension_create(&hooks, out);
}
