#include "tests/backend/buffers.h"

#define GUARD_BYTES 256
#define GUARD_BYTE 0xFF

const tess_dtype compute_types[COMPUTE_TYPES] = {TESS_F32, TESS_BF16, TESS_F16};

double noise(uint64_t seed, int64_t index) {
    uint64_t bits = (seed * 1000003 + (uint64_t)index + 1) * 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 29) * 0xBF58476D1CE4E5B9U;
    return (double)(int64_t)(bits >> 32) / 2147483648.0 - 1;
}

double *noise_array(uint64_t seed, int64_t numel, double scale) {
    double *values = test_host((size_t)numel * sizeof *values);
    for (int64_t i = 0; i < numel; i++) values[i] = scale * noise(seed, i);
    return values;
}

static size_t data_bytes(const buffer *b) {
    return (size_t)b->numel * tess_dtype_bytes(b->dtype);
}

static size_t whole_bytes(const buffer *b) {
    return b->lead_bytes + data_bytes(b) + GUARD_BYTES;
}

static double *as_doubles(const buffer *b, const char *whole) {
    double *values = test_host((size_t)b->numel * sizeof *values);
    for (int64_t i = 0; i < b->numel; i++) {
        values[i] = tess_scalar_load(whole + b->lead_bytes, b->dtype, i);
    }
    return values;
}

buffer buffer_of(tess_dtype dtype, const double *values, int64_t numel, int64_t skew) {
    buffer b = {.dtype = dtype,
                .numel = numel,
                .lead_bytes = GUARD_BYTES + (size_t)skew * tess_dtype_bytes(dtype)};
    char *whole = test_host(whole_bytes(&b));
    memset(whole, GUARD_BYTE, whole_bytes(&b));
    for (int64_t i = 0; values && i < numel; i++) {
        tess_scalar_store(whole + b.lead_bytes, dtype, i, values[i]);
    }
    b.values = as_doubles(&b, whole);
    b.data = (char *)test_to_device(whole, whole_bytes(&b)) + b.lead_bytes;
    return b;
}

buffer buffer_of_noise(tess_dtype dtype, uint64_t seed, int64_t numel, int64_t skew) {
    const double scale = tess_dtype_is_float(dtype) ? 1 : 20;
    return buffer_of(dtype, noise_array(seed, numel, scale), numel, skew);
}

buffer buffer_of_one(tess_dtype dtype, double value) {
    return buffer_of(dtype, &value, 1, 1);
}

double *buffer_read(const buffer *b) {
    const char *whole = test_to_host((char *)b->data - b->lead_bytes, whole_bytes(b));
    const char *before = whole + b->lead_bytes - GUARD_BYTES;
    const char *after = whole + b->lead_bytes + data_bytes(b);
    bool intact = true;
    for (int i = 0; i < GUARD_BYTES; i++) intact &= (uint8_t)(before[i] & after[i]) == GUARD_BYTE;
    EXPECT_THAT(intact, "a write outside a buffer of %" PRId64 " %s", b->numel,
                tess_dtype_name(b->dtype));
    return as_doubles(b, whole);
}

bool buffer_expect(const buffer *b, const double *expected, double relative, double absolute,
                   const char *file, int line, const char *name) {
    const double *found = buffer_read(b);
    for (int64_t i = 0; i < b->numel; i++) {
        if (found[i] == expected[i] || (isnan(found[i]) && isnan(expected[i]))) continue;
        const double allowed = absolute + relative * fabs(expected[i]);
        if (isfinite(expected[i]) && fabs(found[i] - expected[i]) <= allowed) continue;
        return test_expect(false, file, line,
                           "%s: element %" PRId64 " of %" PRId64 " %s is %.9g, not %.9g", name, i,
                           b->numel, tess_dtype_name(b->dtype), found[i], expected[i]);
    }
    return true;
}

double rounded(tess_dtype dtype, double value) {
    _Alignas(double) char element[sizeof(double)];
    tess_scalar_store(element, dtype, 0, value);
    return tess_scalar_load(element, dtype, 0);
}

double rounding_error(tess_dtype dtype) {
    if (dtype == TESS_BF16) return 0x1p-8;
    return dtype == TESS_F16 ? 0x1p-11 : 0x1p-24;
}

const tess_kernel_ops *kernels(void) {
    return tess_kernels(test_stream(), TESS_MEMORY_DEVICE);
}
