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

/* Each rank takes one pair of types. oneDNN has bf16 kernels only on some CPUs. */
void onednn_is_right_in_every_form(void **state) {
    setenv("TESSERA_GEMM", "onednn", 1);
    tess_context *context = new_context((tess_context_opts){.threads = 3});
    product p = large;
    p.input = test_rank() == 0 ? TESS_F32 : TESS_BF16;
    p.output = test_rank() == 1 ? TESS_BF16 : TESS_F32;
    for (int form = 0; form < 16; form++) {
        p.a_transposed = form & 1;
        p.b_transposed = form & 2;
        p.accumulate = form & 4;
        p.padding = form & 8 ? 3 : 0;
        p.alpha = form % 3 ? 1 : -0.75F;
        check_product(tess_context_stream(context), p);
    }
    ALL_OK(tess_context_destroy(&context));
}

/* OMP_THREAD_LIMIT, which a program cannot set, is in backend_kernels.onednn. */
void onednn_is_right_when_openmp_withholds_threads(void **state) {
    setenv("TESSERA_GEMM", "onednn", 1);
    tess_context *context = new_context((tess_context_opts){.threads = 6});
    omp_set_dynamic(1);
    check_product(tess_context_stream(context), large);
    EXPECT(omp_get_dynamic());
    omp_set_dynamic(0);
    const int levels = omp_get_max_active_levels();
    omp_set_max_active_levels(0);
    check_product(tess_context_stream(context), large);
    omp_set_max_active_levels(levels);
    ALL_OK(tess_context_destroy(&context));
}

/* Each rank makes another extent 1. */
void vectors_stay_away_from_onednn(void **state) {
    setenv("TESSERA_GEMM", "onednn", 1);
    tess_context *context = new_context((tess_context_opts){0});
    int64_t extents[] = {2048, 2048, 2048};
    extents[test_rank() % 3] = 1;
    const size_t bytes = sizeof(float) * 2048 * 2048;
    const tess_matrix input = {memset(test_host(bytes), 0, bytes), TESS_F32};
    const tess_gemm gemm = TESS_GEMM(.m = extents[0], .n = extents[1], .k = extents[2], .a = input,
                                     .b = input, .c = {test_host(bytes), TESS_F32});
    faked.onednn_runs = 0;
    EXPECT_OK(tess_op_gemm(tess_context_stream(context), &gemm));
    EXPECT(faked.onednn_runs == 0);
    ALL_OK(tess_context_destroy(&context));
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
