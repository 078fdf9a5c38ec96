/* The trainer's own CUDA code: allocator, stream, cuBLAS handle and kernels. It knows nothing of
 * Tessera, and is the same before and after the port. Any CUDA error ends the program. */
#ifndef EXAMPLES_PORTING_ENGINE_H
#define EXAMPLES_PORTING_ENGINE_H

#include <cublas_v2.h>
#include <cuda_runtime.h>

enum { LAYERS = 3, WIDTH = 12, BATCH = 16, WEIGHTS = WIDTH * WIDTH };

/* Hands out one block of device memory piece by piece. Starts zeroed. */
struct memory_pool {
    char *base;
    size_t used;
};

void *pool_alloc(memory_pool *pool, size_t bytes);
void pool_destroy(memory_pool *pool);

/* A residual network, x += relu(x * weight^T) in each layer, over `rows` samples. */
struct engine {
    cudaStream_t stream;
    cublasHandle_t blas;
    int rows;
    float *inputs[LAYERS], *gates[LAYERS];
    float *x, *target; /* in the backward pass `x` holds its gradient */
};

engine engine_create(memory_pool *pool, int rows);
void engine_destroy(engine *e);

/* Writes a layer's first weights. */
void engine_init_weight(const engine *e, int layer, float *weight);

/* Makes samples from number `first` of the data set on. */
void engine_load(const engine *e, int first);

void engine_forward(const engine *e, int layer, const float *weight);

/* Returns the sum of squared errors, and starts the backward pass of `scale` times that sum. */
double engine_loss(const engine *e, float scale);

/* Overwrites `grad`, or adds to it. */
void engine_backward(const engine *e, int layer, const float *weight, float *grad, bool add);

/* Adam's step number `step`, from 1. `moments` holds two floats for each weight. */
void engine_adam(const engine *e, float *weight, const float *grad, float *moments, int step,
                 float lr);

#endif
