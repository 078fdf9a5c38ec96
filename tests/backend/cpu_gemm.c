#include "dtensor/backend/cpu/gemm.h"
#include "tests/backend/cases.h"
#include "tests/backend/products.h"
#include "tests/backend/wrappers.h"

#include <omp.h>
#include <stdlib.h>

/* Large enough for oneDNN and for several threads. */
static const product large = {
    131, 257, 129, .input = TESS_F32, .output = TESS_F32, .b_transposed = true};

/* [1, k] x [k, 1] of ones. */
static void multiply_ones(tess_onednn **onednn, int64_t k) {
    float ones[100];
    float sum = 0;
    for (int64_t i = 0; i < k; i++) ones[i] = 1;
    const tess_gemm gemm =
        TESS_GEMM(.m = 1, .n = 1, .k = k, .a = {ones, TESS_F32, .row_stride = k},
                  .b = {ones, TESS_F32, .row_stride = 1}, .c = {&sum, TESS_F32, .row_stride = 1},
                  .batch = 1, .alpha = 1);
    bool done = false;
    EXPECT_OK(tess_onednn_gemm(onednn, &gemm, 1, &done));
    EXPECT(done && sum == (float)k);
}

void onednn_primitives_are_cached(void **state) {
    setenv("TESSERA_GEMM", "onednn", 1);
    omp_set_num_threads(7);
    tess_context *context = new_context((tess_context_opts){.threads = 1});
    EXPECT(strstr(tess_context_describe(context), "f32 oneDNN"));
    faked.onednn_primitives = faked.onednn_runs = 0;
    product batched = large;
    batched.batch = 2;
    check_product(tess_context_stream(context), large);
    check_product(tess_context_stream(context), batched);
    EXPECT(faked.onednn_primitives == 1 && faked.onednn_runs == 3 && omp_get_max_threads() == 7);
    ALL_OK(tess_context_destroy(&context));

    /* More shapes than the cache holds push out all but the one in steady use. */
    tess_onednn *onednn = NULL;
    faked.onednn_primitives = 0;
    for (int64_t k = 3; k <= 100; k++) {
        multiply_ones(&onednn, 2);
        multiply_ones(&onednn, k);
    }
    multiply_ones(&onednn, 3);
    EXPECT(faked.onednn_primitives == 100);
    tess_onednn_free(onednn);
}

void a_wrong_onednn_is_not_used(void **state) {
    setenv("TESSERA_GEMM", "onednn", 1);
    faked.onednn_does_nothing = true;
    tess_context *context = new_context((tess_context_opts){0});
    EXPECT(strstr(tess_context_describe(context), "f32 packed (oneDNN failed its check)"));
    check_product(tess_context_stream(context), large);
    ALL_OK(tess_context_destroy(&context));
}

void an_unknown_gemm_setting_is_refused(void **state) {
    if (test_rank() == 1) setenv("TESSERA_GEMM", "blas", 1);
    tess_context *context;
    ALL_ERROR(tess_context_create(NULL, &context), TESS_ERR_ARGUMENT, "TESSERA_GEMM is 'blas'");
}

void the_thread_count_changes_no_bit(void **state) {
    setenv("TESSERA_GEMM", "packed", 1);
    const buffer x = buffer_of_noise(TESS_F32, 1, 200003, 0);
    const tess_norm_item item = {x.data, x.numel};
    double totals[2];
    buffer results[2];
    for (int i = 0; i < 2; i++) {
        tess_context *context = new_context((tess_context_opts){.threads = i ? 4 : 1});
        tess_stream *stream = tess_context_stream(context);
        product p = large;
        p.accumulate = true;
        p.alpha = 0.3F;
        results[i] = check_product(stream, p);
        EXPECT_OK(tess_cpu_kernels.norm(stream, &(tess_norm_args){&item, 1, 3, &totals[i]}));
        ALL_OK(tess_context_destroy(&context));
    }
    EXPECT(totals[0] == totals[1]);
    EXPECT_BUFFER(&results[1], buffer_read(&results[0]), 0, 0);
}
