/* Takes the place of the layers' CUDA kernels in a build without them. */
#include "dtensor/nn/kernels.h"

const tess_nn_kernels tess_nn_cuda = {0};
