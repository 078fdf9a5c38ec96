#include "engine.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define POOL_BYTES (16 << 20)
#define THREADS 256 /* one block covers any tensor of this model */

static void require(bool passed, const char *what) {
    if (passed) return;
    fprintf(stderr, "%s\n", what);
    exit(1);
}

static void check(cudaError_t error) {
    require(error == cudaSuccess, cudaGetErrorString(error));
}

static void check(cublasStatus_t status) {
    require(status == CUBLAS_STATUS_SUCCESS, "cuBLAS failed");
}

void *pool_alloc(memory_pool *pool, size_t bytes) {
    if (!pool->base) check(cudaMalloc((void **)&pool->base, POOL_BYTES));
    require(bytes <= POOL_BYTES - pool->used, "the pool is full");
    void *piece = pool->base + pool->used;
    pool->used += (bytes + 255) / 256 * 256;
    return piece;
}

void pool_destroy(memory_pool *pool) {
    check(cudaFree(pool->base));
}

engine engine_create(memory_pool *pool, int rows) {
    const size_t bytes = sizeof(float) * rows * WIDTH;
    engine e = {};
    e.rows = rows;
    check(cudaStreamCreate(&e.stream));
    check(cublasCreate(&e.blas));
    check(cublasSetStream(e.blas, e.stream));
    for (int layer = 0; layer < LAYERS; layer++) {
        e.inputs[layer] = (float *)pool_alloc(pool, bytes);
        e.gates[layer] = (float *)pool_alloc(pool, bytes);
    }
    e.x = (float *)pool_alloc(pool, bytes);
    e.target = (float *)pool_alloc(pool, bytes);
    return e;
}

void engine_destroy(engine *e) {
    check(cudaStreamSynchronize(e->stream));
    check(cublasDestroy(e->blas));
    check(cudaStreamDestroy(e->stream));
}

/* In [-1, 1). */
static __device__ float noise(unsigned index) {
    index = (index ^ index >> 16) * 0x7FEB352DU;
    index = (index ^ index >> 15) * 0x846CA68BU;
    return (float)(index >> 8) / (1 << 23) - 1;
}

static __global__ void init_kernel(float *weight, unsigned first) {
    if (threadIdx.x < WEIGHTS) weight[threadIdx.x] = 0.2F * noise(~(first + threadIdx.x));
}

/* The task is to turn each input into its magnitude. */
static __global__ void load_kernel(float *x, float *target, unsigned first, unsigned count) {
    const unsigned i = threadIdx.x;
    if (i >= count) return;
    x[i] = noise(first + i);
    target[i] = fabsf(x[i]);
}

static __global__ void forward_kernel(float *x, float *input, const float *gate, unsigned count) {
    const unsigned i = threadIdx.x;
    if (i >= count) return;
    input[i] = x[i];
    x[i] += fmaxf(gate[i], 0);
}

static __global__ void error_kernel(float *x, float *target, float scale, unsigned count) {
    const unsigned i = threadIdx.x;
    if (i >= count) return;
    target[i] = x[i] - target[i];
    x[i] = 2 * scale * target[i];
}

static __global__ void backward_kernel(float *gate, const float *x_grad, unsigned count) {
    const unsigned i = threadIdx.x;
    if (i < count) gate[i] = gate[i] > 0 ? x_grad[i] : 0;
}

static __global__ void adam_kernel(float *weight, const float *grad, float *moments, int step,
                                   float lr) {
    const unsigned i = threadIdx.x;
    if (i >= WEIGHTS) return;
    float *mean = &moments[i], *square = &moments[WEIGHTS + i];
    *mean = (step > 1 ? 0.9F * *mean : 0) + 0.1F * grad[i];
    *square = (step > 1 ? 0.999F * *square : 0) + 0.001F * grad[i] * grad[i];
    const float spread = sqrtf(*square / (float)(1 - pow(0.999, (double)step)));
    weight[i] -= lr * *mean / (float)(1 - pow(0.9, (double)step)) / (spread + 1e-8F);
}

void engine_init_weight(const engine *e, int layer, float *weight) {
    init_kernel<<<1, THREADS, 0, e->stream>>>(weight, layer * WEIGHTS);
    check(cudaGetLastError());
}

void engine_load(const engine *e, int first) {
    load_kernel<<<1, THREADS, 0, e->stream>>>(e->x, e->target, first * WIDTH, e->rows * WIDTH);
    check(cudaGetLastError());
}

/* cuBLAS is column-major, so it sees every row-major matrix transposed. */
static void gemm(const engine *e, cublasOperation_t op_a, cublasOperation_t op_b, int n, int k,
                 const float *a, const float *b, float beta, float *c) {
    const float one = 1;
    check(cublasSgemm(e->blas, op_a, op_b, WIDTH, n, k, &one, a, WIDTH, b, WIDTH, &beta, c, WIDTH));
}

void engine_forward(const engine *e, int layer, const float *weight) {
    float *gate = e->gates[layer];
    gemm(e, CUBLAS_OP_T, CUBLAS_OP_N, e->rows, WIDTH, weight, e->x, 0, gate);
    forward_kernel<<<1, THREADS, 0, e->stream>>>(e->x, e->inputs[layer], gate, e->rows * WIDTH);
    check(cudaGetLastError());
}

double engine_loss(const engine *e, float scale) {
    const int count = e->rows * WIDTH;
    float errors[BATCH * WIDTH];
    double sum = 0;
    error_kernel<<<1, THREADS, 0, e->stream>>>(e->x, e->target, scale, count);
    check(cudaGetLastError());
    check(cudaMemcpyAsync(errors, e->target, sizeof(float) * count, cudaMemcpyDeviceToHost,
                          e->stream));
    check(cudaStreamSynchronize(e->stream));
    for (int i = 0; i < count; i++) sum += (double)errors[i] * errors[i];
    return sum;
}

void engine_backward(const engine *e, int layer, const float *weight, float *grad, bool add) {
    float *gate = e->gates[layer];
    backward_kernel<<<1, THREADS, 0, e->stream>>>(gate, e->x, e->rows * WIDTH);
    check(cudaGetLastError());
    gemm(e, CUBLAS_OP_N, CUBLAS_OP_T, WIDTH, e->rows, e->inputs[layer], gate, add ? 1 : 0, grad);
    gemm(e, CUBLAS_OP_N, CUBLAS_OP_N, e->rows, WIDTH, weight, gate, 1, e->x);
}

void engine_adam(const engine *e, float *weight, const float *grad, float *moments, int step,
                 float lr) {
    adam_kernel<<<1, THREADS, 0, e->stream>>>(weight, grad, moments, step, lr);
    check(cudaGetLastError());
}
