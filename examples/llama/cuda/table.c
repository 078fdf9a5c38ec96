#include "launchers.h"

const llama_kernels *llama_cuda_kernels(void) {
    static const llama_kernels kernels = {
        .norm = llama_cuda_norm,
        .norm_backward = llama_cuda_norm_backward,
        .rope = llama_cuda_rope,
        .attention = llama_cuda_attention,
        .attention_backward = llama_cuda_attention_backward,
        .swiglu = llama_cuda_swiglu,
        .swiglu_backward = llama_cuda_swiglu_backward,
        .norm_workspace_bytes = llama_cuda_norm_workspace_bytes,
        .attention_workspace_bytes = llama_cuda_attention_workspace_bytes,
    };
    return &kernels;
}
