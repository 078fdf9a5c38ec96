/* Gathers matrices as 4-bit integers, with a scale for each block of 32. For the CPU back end. */
#include <math.h>
#include <tessera/ext.h>

enum { BLOCK = 32, LARGEST = 7 };
enum { CODES, SCALES };

static tess_status describe(void *self, tess_ext_form *form) {
    (void)self;
    if (form->shape.ndim < 2) return TESS_OK; /* norms and biases travel as usual */
    form->block_numel = BLOCK;
    form->wires[CODES] = (tess_ext_wire){"codes", TESS_U8, BLOCK / 2};
    form->wires[SCALES] = (tess_ext_wire){"scales", TESS_F32, 1};
    form->wire_count = 2;
    return TESS_OK;
}

static tess_status encode(const void *args) {
    const tess_ext_blocks *blocks = args;
    const float *x = blocks->values;
    uint8_t *codes = blocks->wires[CODES];
    float *scales = blocks->wires[SCALES];
    for (int64_t b = 0; b < blocks->count; b++, x += BLOCK) {
        float largest = 0;
        for (int i = 0; i < BLOCK; i++) largest = fmaxf(largest, fabsf(x[i]));
        scales[b] = largest / LARGEST;
        const float step = scales[b] > 0 ? scales[b] : 1;
        for (int i = 0; i < BLOCK; i += 2)
            *codes++ = (uint8_t)((lrintf(x[i] / step) + 8) << 4 | (lrintf(x[i + 1] / step) + 8));
    }
    return TESS_OK;
}

static tess_status decode(const void *args) {
    const tess_ext_blocks *blocks = args;
    const uint8_t *codes = blocks->wires[CODES];
    const float *scales = blocks->wires[SCALES];
    char *out = blocks->values;
    tess_status status = TESS_OK;
    for (int64_t b = 0; b < blocks->count && status == TESS_OK; b++) {
        float x[BLOCK];
        for (int i = 0; i < BLOCK; i += 2, codes++) {
            x[i] = (float)((*codes >> 4) - 8) * scales[b];
            x[i + 1] = (float)((*codes & 15) - 8) * scales[b];
        }
        status = tess_host_cast(out, blocks->dtype, x, TESS_F32, BLOCK);
        out += BLOCK * tess_dtype_bytes(blocks->dtype);
    }
    return status;
}

static tess_status enqueue(const tess_ext_call *call, tess_host_function function,
                           const tess_ext_blocks *blocks) {
    if (tess_context_device(tess_stream_context(call->stream)) != TESS_DEVICE_CPU)
        return tess_error_set(TESS_ERR_UNSUPPORTED, "it has no CUDA kernels");
    return tess_stream_enqueue(call->stream, function, blocks, sizeof *blocks);
}

static tess_status pre_gather(void *self, const tess_ext_call *call,
                              const tess_ext_blocks *blocks) {
    (void)self;
    return enqueue(call, encode, blocks);
}

static tess_status post_gather(void *self, const tess_ext_call *call,
                               const tess_ext_blocks *blocks) {
    (void)self;
    return enqueue(call, decode, blocks);
}

tess_status tess_extension_init(const char *config, tess_extension **out) {
    (void)config;
    const tess_ext_hooks hooks =
        TESS_EXT_HOOKS(.name = "int4", .inner = tess_extension_dtensor(), .describe = describe,
                       .pre_gather = pre_gather, .post_gather = post_gather);
    return tess_extension_create(&hooks, out);
}
