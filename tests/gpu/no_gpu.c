/* The real CUDA build on a host where no GPU can be seen. */
#include "dtensor/backend/cuda/libraries.h"
#include "dtensor/nn/cudnn.h"
#include "tests/support/offline.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <tessera/context.h>

static bool any_cuda_library_is_mapped(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    assert_non_null(maps);
    bool found = false;
    for (char line[1024]; fgets(line, sizeof line, maps);) {
        found |= strstr(line, "/libcud") || strstr(line, "/libcublas") || strstr(line, "/libnccl");
    }
    fclose(maps);
    return found;
}

static void the_cpu_back_end_loads_no_cuda_library(void **state) {
    tess_context *context = NULL;
    assert_ok(tess_context_create(NULL, &context));
    assert_false(any_cuda_library_is_mapped());
    assert_ok(tess_context_destroy(&context));
}

static void asking_for_cuda_names_what_is_missing(void **state) {
    const tess_context_opts opts = TESS_CONTEXT_OPTS(.device = TESS_DEVICE_CUDA);
    tess_context *context = NULL;
    const bool has_driver = dlopen("libcuda.so.1", RTLD_LAZY) != NULL;
    assert_error(tess_context_create(&opts, &context), TESS_ERR_UNSUPPORTED,
                 has_driver ? "NVIDIA driver" : "the NVIDIA driver is missing: libcuda.so.1");
    assert_null(context);
}

static void the_real_libraries_have_every_function(void **state) {
    tess_cublas cublas;
    tess_nccl nccl;
    if (tess_nccl_load(&nccl) != TESS_OK && strstr(tess_error_message(), "is missing")) skip();
    assert_ok(tess_nccl_load(&nccl));
    assert_ok(tess_cublas_load(&cublas));
    assert_true(any_cuda_library_is_mapped());
    assert_int_equal(nccl.version / 10000, NCCL_MAJOR);

    setenv("TESSERA_NCCL", "libm.so.6", 1);
    assert_error(tess_nccl_load(&nccl), TESS_ERR_UNSUPPORTED, "this NCCL has no ncclAllGather");
    setenv("TESSERA_NCCL", "/nowhere/libnccl.so.2", 1);
    assert_error(tess_nccl_load(&nccl), TESS_ERR_UNSUPPORTED,
                 "TESSERA_NCCL: /nowhere/libnccl.so.2");
}

/* In a library without cuDNN's functions the front end throws. */
static void cudnn_fails_with_a_message(void **state) {
    tess_cudnn *cudnn = NULL;
    assert_error(tess_cudnn_open(dlopen("libm.so.6", RTLD_LAZY), &cudnn), TESS_ERR_UNSUPPORTED,
                 "cuDNN");
    assert_null(cudnn);
}

int main(void) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_cpu_back_end_loads_no_cuda_library),
                                       cmocka_unit_test(asking_for_cuda_names_what_is_missing),
                                       cmocka_unit_test(the_real_libraries_have_every_function),
                                       cmocka_unit_test(cudnn_fails_with_a_message)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
