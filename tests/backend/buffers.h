/* Device buffers for the back-end suites, with their contents as doubles on the host.
 *
 * A buffer lies between two guards, which are checked whenever it is read back. */
#ifndef TESS_TESTS_BACKEND_BUFFERS_H
#define TESS_TESTS_BACKEND_BUFFERS_H

#include "dtensor/core/scalar.h"
#include "dtensor/runtime/runtime.h"
#include "tests/support/harness.h"

#include <math.h>

typedef struct buffer {
    void *data; /* on the device */
    tess_dtype dtype;
    int64_t numel;
    double *values; /* what it held at first, after rounding to its type */
    size_t lead_bytes;
} buffer;

/* A reproducible number in [-1, 1). */
double noise(uint64_t seed, int64_t index);
double *noise_array(uint64_t seed, int64_t numel, double scale);

/* Uploads `values`, or NaN bytes for NULL, `skew` elements past an aligned address. */
buffer buffer_of(tess_dtype dtype, const double *values, int64_t numel, int64_t skew);
buffer buffer_of_noise(tess_dtype dtype, uint64_t seed, int64_t numel, int64_t skew);
buffer buffer_of_one(tess_dtype dtype, double value);

/* The contents once the compute stream has got there. */
double *buffer_read(const buffer *b);

/* Expects every element within `absolute` + `relative` * |expected|. NaN matches only NaN. */
#define EXPECT_BUFFER(b, expected, relative, absolute)                                             \
    buffer_expect((b), (expected), (relative), (absolute), __FILE__, __LINE__, #b)
bool buffer_expect(const buffer *b, const double *expected, double relative, double absolute,
                   const char *file, int line, const char *name);

/* `value` as it reads after being stored in `dtype`. */
double rounded(tess_dtype dtype, double value);
/* The largest relative error of one rounding to a compute type. */
double rounding_error(tess_dtype dtype);

/* The kernels of the back end under test. */
const tess_kernel_ops *kernels(void);

#define COMPUTE_TYPES 3
extern const tess_dtype compute_types[COMPUTE_TYPES];

#endif
