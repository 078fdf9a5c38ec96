/* For tests that change or break a context, and so cannot use the suite's. */
#ifndef TESS_TESTS_GPU_OWN_CONTEXT_H
#define TESS_TESTS_GPU_OWN_CONTEXT_H

#include "dtensor/runtime/runtime.h"
#include "tests/support/harness.h"

static const tess_context_opts cuda_opts = TESS_CONTEXT_OPTS(.device = TESS_DEVICE_CUDA);

/* Collective. The test destroys it. */
static inline tess_context *own_context(void) {
    tess_context *context = NULL;
    ALL_OK(tess_context_create(&cuda_opts, &context));
    return context;
}

/* Device memory that has been filled with `value`, and is freed with the context. */
static inline float *own_floats(tess_context *context, int64_t numel, double value) {
    void *data = NULL;
    ALL_OK(tess_memory_alloc(context, TESS_MEMORY_DEVICE, (size_t)numel * sizeof(float), &data));
    ALL_OK(tess_op_fill(tess_context_stream(context), data, TESS_F32, numel, value));
    ALL_OK(tess_context_sync(context));
    return data;
}

#endif
