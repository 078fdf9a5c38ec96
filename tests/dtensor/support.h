/* What the DTensor suites share. Memory that these calls return is freed when the test ends. */
#ifndef TESS_TESTS_DTENSOR_SUPPORT_H
#define TESS_TESTS_DTENSOR_SUPPORT_H

#include "dtensor/core/util.h"
#include "tests/support/harness.h"

#include <tessera/dtensor.h>

/* A literal list of values, as a pointer and a count. */
typedef struct values {
    const double *items;
    int64_t count;
} values;
#define VALUES(...)                                                                                \
    ((values){(const double[]){__VA_ARGS__}, TESS_COUNT_OF(((const double[]){__VA_ARGS__}))})
#define NO_VALUES ((values){NULL, 0})

/* A well-mixed function of its arguments. */
uint64_t hash_of(uint64_t a, uint64_t b);

int64_t local_numel(const tess_dtensor *dtensor);

/* The global row-major index of each local element. */
int64_t *global_indices(const tess_dtensor *dtensor);

/* A device tensor of these values, or of NaN bytes for NULL. */
tess_tensor device_tensor(tess_shape shape, tess_dtype dtype, const double *items);

/* Write and read a tensor in any memory, through the compute stream. */
void write_values(const tess_tensor *tensor, const double *items);
double *read_values(const tess_tensor *tensor);

/* Notes a failure unless the tensor holds exactly these values. */
void expect_values(const tess_tensor *tensor, values expected);

/* A new DTensor in which each element is its global index. Collective. */
tess_dtensor *counting_dtensor(tess_mesh *mesh, const tess_layout *layout, tess_dtype dtype);

/* Notes a failure unless each local element is its global index. */
void expect_counting(const tess_dtensor *dtensor);

/* The context's counters now. */
tess_stats current_stats(void);

#endif
