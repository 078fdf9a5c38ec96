# shellcheck shell=bash disable=SC2034
# The CMocka programs that the GPU check runs, without their test_ prefix.

# These hold the kernels to their references, and also run under compute-sanitizer.
KERNEL_SUITES=(backend_kernels nn_kernels float8_kernels)
# These run with one rank, and with two that share a GPU.
NCCL_SUITES=(backend_collectives cuda fsdp_cases fsdp_over_tp nf4 tp_linear tp_overlap nn_model
    fsdp_matrices fsdp_summon nn_context)
# These cover the layers above the back end, with one rank.
LAYER_SUITES=(runtime dtensor_property tp_layers state_dict checkpoint fsdp_training fsdp_calls
    fsdp_optimizer fsdp_memory)
# These launch tessera-llama.
TRAINER_SUITES=(llama_parity llama_parity_axes llama_resume llama_datasets llama_float8 llama_exact)
