/* Takes the place of cuda/ in a build without the CUDA toolkit. */
#include "kernels.h"

const llama_kernels *llama_cuda_kernels(void) {
    return NULL;
}
