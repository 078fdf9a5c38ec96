/* The runs of a strided copy: one for each index of all but its last dimension. */
#ifndef TESS_DTENSOR_BACKEND_CUDA_KERNELS_WALK_CUH
#define TESS_DTENSOR_BACKEND_CUDA_KERNELS_WALK_CUH

#include "dtensor/backend/cuda/kernels/grid.cuh"

namespace {

struct Offsets {
    int64_t dst, src;
};

TESS_HOST_DEVICE int64_t run_length(const tess_strided &walk) {
    return walk.size[walk.ndim - 1];
}

/* Where element `index` of run `run` is on each side. */
TESS_DEVICE Offsets locate(const tess_strided &walk, int64_t run, int64_t index) {
    const int last = static_cast<int>(walk.ndim) - 1;
    Offsets at = {walk.dst_offset + index * walk.dst_stride[last],
                  walk.src_offset + index * walk.src_stride[last]};
    for (int dim = last - 1; dim >= 0; dim--) {
        const int64_t outer = dim == 0 ? 0 : run / walk.size[dim];
        const int64_t position = run - outer * walk.size[dim];
        at.dst += position * walk.dst_stride[dim];
        at.src += position * walk.src_stride[dim];
        run = outer;
    }
    return at;
}

} // namespace
#endif
