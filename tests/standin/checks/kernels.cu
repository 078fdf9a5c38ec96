#include "kernels.h"

namespace {

__global__ void number(int *out) {
    const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    const unsigned index = block * blockDim.x * blockDim.y * blockDim.z + thread;
    out[index] = static_cast<int>(index);
}

template <bool with_barrier> __global__ void reverse(int *out) {
    extern __shared__ int indices[];
    indices[threadIdx.x] = static_cast<int>(threadIdx.x);
    if (with_barrier) __syncthreads();
    out[threadIdx.x] = indices[blockDim.x - 1 - threadIdx.x];
}

__global__ void warp_operations(int *out) {
    const int index = static_cast<int>(threadIdx.x);
    out += 5 * index;
    out[0] = __shfl_xor_sync(~0U, index, 5);
    out[1] = __shfl_down_sync(~0U, index, 3, 8);
    out[2] = index % 32 < 16 ? __shfl_sync(0xFFFFU, index, 2)
                             : __shfl_up_sync(0xFFFF0000U, index, 1, 16);
    out[3] = static_cast<int>(__ballot_sync(~0U, index % 32 == index / 32));
    out[4] = __syncthreads_count(index % 3 == 0);
}

__global__ void shuffle_against_barrier() {
    if (threadIdx.x == 0) {
        __syncthreads();
    } else {
        __shfl_xor_sync(~0U, 1, 1);
    }
}

__global__ void wide_copy(float *dst, const float *src) {
    *reinterpret_cast<float4 *>(dst) = *reinterpret_cast<const float4 *>(src);
}

} // namespace

void launch_numbering(int *out, unsigned block_x) {
    number<<<dim3(3, 2, 2), dim3(block_x, 4, 3)>>>(out);
}

void launch_reversal(int *out, bool with_barrier) {
    (with_barrier ? reverse<true> : reverse<false>)<<<1, 128, 128 * sizeof(int)>>>(out);
}

void launch_warp_operations(int *out) {
    warp_operations<<<1, 64>>>(out);
}

void launch_shuffle_against_barrier(void) {
    shuffle_against_barrier<<<1, 32>>>();
}

void launch_wide_copy(float *dst, const float *src) {
    wide_copy<<<1, 1>>>(dst, src);
}
