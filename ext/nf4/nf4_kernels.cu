/* NF4 on a GPU. Decoding runs in every gather, and waits for memory alone. */
#include "format.h"

namespace {

constexpr int THREADS = 256, MAX_BLOCKS = 1 << 16;
constexpr int GROUP = 8; /* the values in four bytes of codes */

__global__ void encode_kernel(const float *values, uint8_t *codes, float *scales, int64_t count) {
    const int64_t step = static_cast<int64_t>(gridDim.x) * THREADS;
    for (int64_t b = static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x; b < count; b += step)
        scales[b] = nf4_encode(values + b * NF4_BLOCK, codes + b * NF4_BLOCK_BYTES);
}

template <class T> struct alignas(16) Group { T values[GROUP]; };

template <class T, tess_dtype DTYPE>
__global__ void decode_kernel(Group<T> *values, const uint32_t *codes, const float *scales,
                              int64_t groups) {
    /* Each level has a bank of its own, so a warp reads any mix of them at once. */
    __shared__ float levels[NF4_LEVELS];
    if (threadIdx.x < NF4_LEVELS) levels[threadIdx.x] = nf4_levels[threadIdx.x];
    __syncthreads();
    const int64_t step = static_cast<int64_t>(gridDim.x) * THREADS;
    for (int64_t g = static_cast<int64_t>(blockIdx.x) * THREADS + threadIdx.x; g < groups;
         g += step) {
        const uint32_t word = codes[g];
        const float scale = scales[g / (NF4_BLOCK / GROUP)];
        Group<T> group;
#pragma unroll
        for (int i = 0; i < GROUP; i++) {
            const float value = levels[word >> 4 * (i ^ 1) & 15U] * scale;
            group.values[i] = DTYPE == TESS_F32 ? static_cast<T>(value)
                                                : static_cast<T>(nf4_narrow(value, DTYPE));
        }
        values[g] = group;
    }
}

unsigned blocks_for(int64_t threads) {
    const int64_t blocks = (threads + THREADS - 1) / THREADS;
    return static_cast<unsigned>(blocks < MAX_BLOCKS ? blocks : MAX_BLOCKS);
}

template <class T, tess_dtype DTYPE> void decode(cudaStream_t queue, const tess_ext_blocks *b) {
    const int64_t groups = b->count * (NF4_BLOCK / GROUP);
    const auto kernel = decode_kernel<T, DTYPE>;
    kernel<<<blocks_for(groups / 4), THREADS, 0, queue>>>(
        static_cast<Group<T> *>(b->values), static_cast<const uint32_t *>(b->wires[NF4_CODES]),
        static_cast<const float *>(b->wires[NF4_SCALES]), groups);
}

} // namespace

tess_status tess_nf4_launch(void *stream, const tess_ext_blocks *blocks, bool decoding) {
    auto *queue = static_cast<cudaStream_t>(stream);
    if (!decoding)
        encode_kernel<<<blocks_for(blocks->count), THREADS, 0, queue>>>(
            static_cast<const float *>(blocks->values),
            static_cast<uint8_t *>(blocks->wires[NF4_CODES]),
            static_cast<float *>(blocks->wires[NF4_SCALES]), blocks->count);
    else if (blocks->dtype == TESS_F32)
        decode<float, TESS_F32>(queue, blocks);
    else if (blocks->dtype == TESS_BF16)
        decode<uint16_t, TESS_BF16>(queue, blocks);
    else
        decode<uint16_t, TESS_F16>(queue, blocks);
    const cudaError_t error = cudaGetLastError();
    if (error == cudaSuccess) return TESS_OK;
    return tess_error_set(TESS_ERR_DEVICE, "launching an NF4 kernel: %s",
                          cudaGetErrorString(error));
}
