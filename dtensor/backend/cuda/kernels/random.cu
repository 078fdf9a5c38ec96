/* Random fills. A thread draws one Philox block and stores its four values where it can. */
#include "dtensor/backend/cuda/kernels/pack.cuh"
#include "dtensor/backend/cuda/kernels/walk.cuh"
#include "dtensor/backend/philox.h"

namespace {

constexpr int QUAD = 4;

__global__ void random_kernel(const __grid_constant__ tess_random_args args, int64_t runs) {
    const int64_t length = run_length(args.walk);
    for_each_in_rows(runs, pack_count<QUAD>(length), [&](int64_t run, int64_t index) {
        const int64_t first = index * QUAD - locate(args.walk, run, 0).src % QUAD;
        int64_t block = -1;
        tess_random_quad quad = {};
        for (int64_t i = first < 0 ? 0 : first; i < least(first + QUAD, length); i++) {
            const Offsets at = locate(args.walk, run, i);
            if (at.src / QUAD != block) {
                block = at.src / QUAD;
                quad = tess_random_block(&args, block);
            }
            tess_scalar_store(args.dst, args.dtype, at.dst, tess_random_pick(quad, at.src));
        }
    });
}

} // namespace

cudaError_t tess_cuda_launch_random(const tess_cuda_queue *queue, const tess_random_args *args) {
    const int64_t runs = tess_strided_rows(&args->walk);
    return launch_items(queue, runs * pack_count<QUAD>(run_length(args->walk)), random_kernel,
                        *args, runs);
}
