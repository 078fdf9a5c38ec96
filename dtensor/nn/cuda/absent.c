/* Takes the place of the layers' CUDA kernels in a build without them. */
#include "dtensor/nn/gpu.h"

const tess_nn_kernels tess_nn_cuda = {0};
const tess_nn_gpu_ops tess_nn_gpu = {0};
