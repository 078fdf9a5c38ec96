/* Chooses between oneDNN and the packed kernel, and spreads the latter over threads. */
#include "dtensor/backend/cpu/cpu.h"
#include "dtensor/backend/cpu/kernels.h"
#include "dtensor/core/scalar.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* In multiply-adds. Smaller products do not repay oneDNN's code generation, or another thread. */
#define SMALLEST_ONEDNN_PRODUCT (1 << 22)
#define SMALLEST_THREAD_SHARE (1 << 19)

/* The product on which oneDNN is checked. Its odd sizes reach the kernels' edge code. */
enum { TRIAL_M = 37, TRIAL_N = 51, TRIAL_K = 67, TRIAL_NUMEL = TRIAL_N * TRIAL_K };

typedef struct gemm_job {
    tess_cpu_launch launch;
    tess_gemm gemm;
    tess_gemm_workspace *workspace;
    bool onednn;
} gemm_job;

/* Each matrix of the batch is cut into a grid of cells, which are dealt out to the threads. */
typedef struct packed_plan {
    const tess_gemm *gemm;
    const tess_packed_gemm *kernel;
    char *blocks;
    int64_t threads, row_cuts, column_cuts;
} packed_plan;

typedef enum verdict { VERDICT_RIGHT, VERDICT_ABSENT, VERDICT_WRONG, VERDICT_NO_MEMORY } verdict;

static const tess_packed_gemm *best_packed_kernel(void) {
    static const tess_packed_gemm *const variants[] = {
        &tess_packed_gemm_baseline, &tess_packed_gemm_avx2, &tess_packed_gemm_avx512};
    return variants[tess_cpu_best_isa()];
}

static tess_span cut(int64_t total, int64_t unit, int64_t ways, int64_t index) {
    const tess_span units = tess_chunk(tess_ceil_div(total, unit), ways, index);
    return (tess_span){tess_min(units.begin * unit, total), tess_min(units.end * unit, total)};
}

static void move_to(tess_matrix *matrix, int64_t index, int64_t row, int64_t column) {
    const int64_t within =
        matrix->transposed ? column * matrix->row_stride + row : row * matrix->row_stride + column;
    matrix->data = tess_element(matrix->data, matrix->dtype, index * matrix->batch_stride + within);
}

static void run_cell(const packed_plan *plan, int64_t cell, float *workspace) {
    tess_gemm part = *plan->gemm;
    const int64_t index = cell / (plan->row_cuts * plan->column_cuts);
    const tess_span rows = cut(part.m, plan->kernel->tile_rows, plan->row_cuts,
                               cell / plan->column_cuts % plan->row_cuts);
    const tess_span columns =
        cut(part.n, plan->kernel->tile_columns, plan->column_cuts, cell % plan->column_cuts);
    part.m = rows.end - rows.begin;
    part.n = columns.end - columns.begin;
    if (part.m == 0 || part.n == 0) return;
    move_to(&part.a, index, rows.begin, 0);
    move_to(&part.b, index, 0, columns.begin);
    move_to(&part.c, index, rows.begin, columns.begin);
    plan->kernel->run(&part, workspace);
}

static void run_shares(const void *data, int64_t begin, int64_t end) {
    const packed_plan *plan = data;
    const int64_t cells = plan->gemm->batch * plan->row_cuts * plan->column_cuts;
    float *workspace = (float *)(plan->blocks + (size_t)begin * plan->kernel->workspace_bytes);
    for (int64_t cell = cells * begin / plan->threads; cell < cells * end / plan->threads; cell++) {
        run_cell(plan, cell, workspace);
    }
}

/* A thread packs the rows and columns of its cell, so the squarest cells are the cheapest. */
static void choose_grid(packed_plan *plan) {
    const tess_gemm *gemm = plan->gemm;
    plan->row_cuts = plan->column_cuts = 1;
    if (gemm->batch % plan->threads == 0 || gemm->batch >= 8 * plan->threads) return;
    int64_t cheapest = INT64_MAX;
    for (int64_t row_cuts = plan->threads; row_cuts >= 1; row_cuts--) {
        const int64_t column_cuts = plan->threads / row_cuts;
        const int64_t cost = gemm->m / row_cuts + gemm->n / column_cuts;
        if (row_cuts * column_cuts != plan->threads || cost >= cheapest) continue;
        cheapest = cost;
        plan->row_cuts = row_cuts;
        plan->column_cuts = column_cuts;
    }
}

static double multiply_adds(const tess_gemm *gemm) {
    return (double)gemm->m * (double)gemm->n * (double)gemm->k;
}

static tess_status run_packed(const tess_gemm *gemm, tess_gemm_workspace *workspace,
                              int32_t threads) {
    const double shares = multiply_adds(gemm) * (double)gemm->batch / SMALLEST_THREAD_SHARE;
    packed_plan plan = {.gemm = gemm,
                        .kernel = best_packed_kernel(),
                        .threads = (int64_t)fmax(1, fmin(threads, shares))};
    if (!workspace->blocks) {
        workspace->block_bytes = (size_t)threads * plan.kernel->workspace_bytes;
        TESS_TRY(tess_cpu_pages_alloc(workspace->block_bytes, &workspace->blocks));
    }
    plan.blocks = workspace->blocks;
    choose_grid(&plan);
    tess_parallel_for(threads, plan.threads, 1, run_shares, &plan);
    return TESS_OK;
}

static tess_status run_gemm(const void *data) {
    const gemm_job *job = data;
    bool done = false;
    if (job->onednn) {
        TESS_TRY(tess_onednn_gemm(&job->workspace->onednn, &job->gemm, job->launch.threads, &done));
    }
    return done ? TESS_OK : run_packed(&job->gemm, job->workspace, job->launch.threads);
}

/* The strides of a single row or column fit both orientations, and several releases of oneDNN take
 * the wrong one. Memory limits the speed of such products anyway. */
static bool suits_onednn(const tess_gemm *gemm) {
    return gemm->m > 1 && gemm->n > 1 && gemm->k > 1 &&
           multiply_adds(gemm) >= SMALLEST_ONEDNN_PRODUCT;
}

tess_status tess_cpu_gemm(tess_stream *stream, const tess_gemm *gemm) {
    const tess_gemm_paths *paths = &((const tess_cpu *)stream->context->impl)->gemm_paths;
    const bool onednn = (gemm->a.dtype == TESS_F32 && paths->onednn_f32) ||
                        (gemm->a.dtype == TESS_BF16 && paths->onednn_bf16);
    gemm_job job = {.gemm = *gemm,
                    .workspace = &((tess_cpu_stream *)stream->impl)->gemm,
                    .onednn = onednn && !gemm->order && suits_onednn(gemm)};
    return tess_cpu_launch_function(stream, run_gemm, &job, sizeof job);
}

void tess_gemm_workspace_free(tess_gemm_workspace *workspace) {
    tess_onednn_free(workspace->onednn);
    tess_cpu_pages_free(workspace->blocks, workspace->block_bytes);
    *workspace = (tess_gemm_workspace){0};
}

/* Small whole numbers, so that every sum is exact and can be compared for equality. */
static int trial_value(int64_t i, int64_t salt) {
    return (int)((i * i + salt * i) % 7 % 3) - 1;
}

static double trial_result(const tess_gemm *gemm, int64_t row, int64_t column) {
    int sum = 0;
    for (int64_t i = 0; i < TRIAL_K; i++) {
        sum += trial_value(gemm->a.transposed ? i * TRIAL_M + row : row * TRIAL_K + i, 1) *
               trial_value(gemm->b.transposed ? column * TRIAL_K + i : i * TRIAL_N + column, 2);
    }
    const int before = gemm->accumulate ? trial_value(row * TRIAL_N + column, 3) : 0;
    return (double)gemm->alpha * sum + before;
}

static verdict try_product(tess_onednn **state, tess_gemm *gemm) {
    float data[3][TRIAL_NUMEL];
    tess_matrix *matrices[] = {&gemm->a, &gemm->b, &gemm->c};
    for (int m = 0; m < 3; m++) {
        matrices[m]->data = data[m];
        for (int i = 0; i < TRIAL_NUMEL; i++) {
            tess_scalar_store(data[m], matrices[m]->dtype, i, trial_value(i, m + 1));
        }
    }
    bool done;
    const tess_status status = tess_onednn_gemm(state, gemm, 1, &done);
    if (status != TESS_OK) return status == TESS_ERR_MEMORY ? VERDICT_NO_MEMORY : VERDICT_WRONG;
    if (!done) return VERDICT_ABSENT;
    for (int64_t i = 0; i < TRIAL_M * TRIAL_N; i++) {
        const double found = tess_scalar_load(data[2], gemm->c.dtype, i);
        if (found != trial_result(gemm, i / TRIAL_N, i % TRIAL_N)) return VERDICT_WRONG;
    }
    return VERDICT_RIGHT;
}

/* Tries the three products of a linear layer. The others fall back one by one if they are absent.
 */
static verdict try_onednn(tess_dtype dtype) {
    tess_gemm trials[] = {
        {.a = {.row_stride = TRIAL_K},
         .b = {.transposed = true, .row_stride = TRIAL_K},
         .c = {.dtype = dtype},
         .alpha = 1},
        {.a = {.row_stride = TRIAL_K},
         .b = {.row_stride = TRIAL_N},
         .c = {.dtype = dtype},
         .alpha = 0.5F,
         .accumulate = true},
        {.a = {.transposed = true, .row_stride = TRIAL_M},
         .b = {.row_stride = TRIAL_N},
         .c = {.dtype = TESS_F32},
         .alpha = 1,
         .accumulate = true},
    };
    tess_onednn *state = NULL;
    verdict result = VERDICT_ABSENT;
    for (size_t i = 0; i < TESS_COUNT_OF(trials) && result < VERDICT_WRONG; i++) {
        tess_gemm *gemm = &trials[i];
        gemm->m = TRIAL_M;
        gemm->n = gemm->c.row_stride = TRIAL_N;
        gemm->k = TRIAL_K;
        gemm->batch = 1;
        gemm->a.dtype = gemm->b.dtype = dtype;
        const verdict one = try_product(&state, gemm);
        if (one != VERDICT_ABSENT) result = one;
    }
    tess_onednn_free(state);
    return result;
}

static bool has_bf16_instructions(void) {
#ifdef __x86_64__
    return tess_cpu_best_isa() == TESS_ISA_AVX512 && __builtin_cpu_supports("avx512bf16");
#else
    return true; /* the trial finds out */
#endif
}

static tess_status choose_path(tess_dtype dtype, bool wanted, bool *onednn, const char **name) {
    static const char *const names[] = {"oneDNN", "packed", "packed (oneDNN failed its check)"};
    const verdict result = wanted ? try_onednn(dtype) : VERDICT_ABSENT;
    if (result == VERDICT_NO_MEMORY) return TESS_ERR_MEMORY;
    *onednn = result == VERDICT_RIGHT;
    *name = names[result];
    return TESS_OK;
}

tess_status tess_gemm_choose_paths(tess_gemm_paths *paths) {
    /* With AVX2 the packed kernel is the faster one in f32 too. */
    bool f32 = tess_cpu_best_isa() != TESS_ISA_AVX2;
    bool bf16 = has_bf16_instructions();
    const char *setting = getenv("TESSERA_GEMM");
    if (setting && *setting && strcmp(setting, "auto") != 0) {
        f32 = bf16 = strcmp(setting, "onednn") == 0;
        if (!f32 && strcmp(setting, "packed") != 0) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "TESSERA_GEMM is '%s', not auto, onednn or packed",
                             setting);
        }
    }
    const char *f32_path, *bf16_path;
    TESS_TRY(choose_path(TESS_F32, f32, &paths->onednn_f32, &f32_path));
    TESS_TRY(choose_path(TESS_BF16, bf16, &paths->onednn_bf16, &bf16_path));
    snprintf(paths->description, sizeof paths->description, "f32 %s, bf16 %s", f32_path, bf16_path);
    return TESS_OK;
}
