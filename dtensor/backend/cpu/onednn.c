/* oneDNN's matmul, through its 2.x or 3.x C API, with a cache of primitives. Types are only
 * parameters here, so f32 exercises every line that bf16 runs. */
#include "dtensor/backend/cpu/cpu.h"

#include <dnnl.h>
#include <dnnl_debug.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#define CACHED_PRODUCTS 64

enum { OPERAND_A, OPERAND_B, OPERAND_C, OPERAND_SCRATCH, OPERAND_ALPHA, OPERAND_COUNT };

#if DNNL_VERSION_MAJOR >= 3
typedef dnnl_memory_desc_t description;
typedef const_dnnl_memory_desc_t description_view;
#define VIEW(description) (description)
#else
typedef dnnl_memory_desc_t description;
typedef const dnnl_memory_desc_t *description_view;
#define VIEW(description) (&(description))
#endif

#define DNNL_TRY_GOTO(call)                                                                        \
    do {                                                                                           \
        code = (call);                                                                             \
        if (code != dnnl_success) goto cleanup;                                                    \
    } while (0)

typedef struct product {
    tess_gemm gemm; /* the key, with `threads`; its pointers mean nothing */
    int32_t threads;
    uint64_t last_use;          /* 0 for a free slot */
    dnnl_primitive_t primitive; /* NULL if oneDNN has nothing fast */
    dnnl_memory_t operands[OPERAND_COUNT];
    size_t scratch_bytes;
} product;

struct tess_onednn {
    dnnl_engine_t engine;
    dnnl_stream_t stream;
    void *scratch;
    size_t scratch_bytes;
    uint64_t uses;
    product products[CACHED_PRODUCTS];
};

static tess_status check(dnnl_status_t code, const char *action) {
    if (code == dnnl_success) return TESS_OK;
    const tess_status status = code == dnnl_out_of_memory ? TESS_ERR_MEMORY : TESS_ERR_DEVICE;
    return TESS_FAIL(status, "oneDNN failed to %s: %s", action, dnnl_status2str(code));
}

static dnnl_status_t describe(description *out, int ndims, const dnnl_dim_t *dims,
                              dnnl_data_type_t type, const dnnl_dim_t *strides) {
#if DNNL_VERSION_MAJOR >= 3
    return dnnl_memory_desc_create_with_strides(out, ndims, dims, type, strides);
#else
    return dnnl_memory_desc_init_by_strides(out, ndims, dims, type, strides);
#endif
}

static void free_description(description *own) {
#if DNNL_VERSION_MAJOR >= 3
    dnnl_memory_desc_destroy(*own);
#else
    (void)own;
#endif
}

static dnnl_status_t describe_matrix(description *out, const tess_matrix *matrix, int64_t rows,
                                     int64_t columns) {
    const dnnl_dims_t dims = {rows, columns};
    const dnnl_dims_t strides = {matrix->transposed ? 1 : matrix->row_stride,
                                 matrix->transposed ? matrix->row_stride : 1};
    return describe(out, 2, dims, matrix->dtype == TESS_F32 ? dnnl_f32 : dnnl_bf16, strides);
}

static dnnl_status_t set_attributes(dnnl_primitive_attr_t attributes, const tess_gemm *gemm) {
    dnnl_post_ops_t post_ops = NULL;
    dnnl_status_t code;
    DNNL_TRY_GOTO(dnnl_primitive_attr_set_scratchpad_mode(attributes, dnnl_scratchpad_mode_user));
    DNNL_TRY_GOTO(dnnl_post_ops_create(&post_ops));
#if DNNL_VERSION_MAJOR >= 3
    if (gemm->alpha != 1) {
        DNNL_TRY_GOTO(dnnl_primitive_attr_set_scales_mask(attributes, DNNL_ARG_SRC, 0));
    }
    if (gemm->accumulate) {
        DNNL_TRY_GOTO(dnnl_post_ops_append_sum(post_ops, 1, 0, dnnl_data_type_undef));
    }
#else
    if (gemm->alpha != 1) {
        DNNL_TRY_GOTO(dnnl_primitive_attr_set_output_scales(attributes, 1, 0, &gemm->alpha));
    }
    if (gemm->accumulate) DNNL_TRY_GOTO(dnnl_post_ops_append_sum(post_ops, 1));
#endif
    code = dnnl_primitive_attr_set_post_ops(attributes, post_ops);
cleanup:
    dnnl_post_ops_destroy(post_ops);
    return code;
}

static dnnl_status_t choose_kernel(dnnl_primitive_desc_t *out, dnnl_engine_t engine,
                                   description *operands, dnnl_primitive_attr_t attributes) {
    description_view a = VIEW(operands[OPERAND_A]);
    description_view b = VIEW(operands[OPERAND_B]);
    description_view c = VIEW(operands[OPERAND_C]);
#if DNNL_VERSION_MAJOR >= 3
    return dnnl_matmul_primitive_desc_create(out, engine, a, b, NULL, c, attributes);
#else
    dnnl_matmul_desc_t matmul;
    const dnnl_status_t code = dnnl_matmul_desc_init(&matmul, a, b, NULL, c);
    if (code != dnnl_success) return code;
    return dnnl_primitive_desc_create(out, &matmul, attributes, engine, NULL);
#endif
}

static void forget(product *p) {
    for (int i = 0; i < OPERAND_COUNT; i++) dnnl_memory_destroy(p->operands[i]);
    dnnl_primitive_destroy(p->primitive);
    *p = (product){0};
}

/* Gives dnnl_unimplemented for the reference kernel too, which is a hundred times slower. */
static dnnl_status_t build(product *p, dnnl_engine_t engine) {
    const tess_gemm *gemm = &p->gemm;
    const dnnl_dims_t one = {1};
    description operands[OPERAND_COUNT] = {0};
    dnnl_primitive_attr_t attributes = NULL;
    dnnl_primitive_desc_t kernel = NULL;
    const char *name = NULL;
    dnnl_status_t code;
    DNNL_TRY_GOTO(describe_matrix(&operands[OPERAND_A], &gemm->a, gemm->m, gemm->k));
    DNNL_TRY_GOTO(describe_matrix(&operands[OPERAND_B], &gemm->b, gemm->k, gemm->n));
    DNNL_TRY_GOTO(describe_matrix(&operands[OPERAND_C], &gemm->c, gemm->m, gemm->n));
    DNNL_TRY_GOTO(describe(&operands[OPERAND_ALPHA], 1, one, dnnl_f32, one));
    DNNL_TRY_GOTO(dnnl_primitive_attr_create(&attributes));
    DNNL_TRY_GOTO(set_attributes(attributes, gemm));
    DNNL_TRY_GOTO(choose_kernel(&kernel, engine, operands, attributes));
    DNNL_TRY_GOTO(dnnl_primitive_desc_query(kernel, dnnl_query_impl_info_str, 0, (void *)&name));
    DNNL_TRY_GOTO(strstr(name, "ref") ? dnnl_unimplemented : dnnl_success);

    description_view scratch = dnnl_primitive_desc_query_md(kernel, dnnl_query_scratchpad_md, 0);
    p->scratch_bytes = dnnl_memory_desc_get_size(scratch);
    for (int i = 0; i < OPERAND_COUNT; i++) {
        description_view view = i == OPERAND_SCRATCH ? scratch : VIEW(operands[i]);
        DNNL_TRY_GOTO(dnnl_memory_create(&p->operands[i], view, engine, DNNL_MEMORY_NONE));
    }
    code = dnnl_primitive_create(&p->primitive, kernel);
cleanup:
    dnnl_primitive_desc_destroy(kernel);
    dnnl_primitive_attr_destroy(attributes);
    for (int i = 0; i < OPERAND_COUNT; i++) free_description(&operands[i]);
    return code;
}

static bool same_layout(const tess_matrix *x, const tess_matrix *y) {
    return x->dtype == y->dtype && !x->transposed == !y->transposed &&
           x->row_stride == y->row_stride;
}

static bool serves(const product *p, const tess_gemm *gemm, int32_t threads) {
    const tess_gemm *key = &p->gemm;
    /* From oneDNN 3 on, alpha is an argument and no part of the primitive. */
    const bool same_alpha = DNNL_VERSION_MAJOR >= 3 ? (key->alpha == 1) == (gemm->alpha == 1)
                                                    : key->alpha == gemm->alpha;
    return key->m == gemm->m && key->n == gemm->n && key->k == gemm->k && same_alpha &&
           !key->accumulate == !gemm->accumulate && p->threads == threads &&
           same_layout(&key->a, &gemm->a) && same_layout(&key->b, &gemm->b) &&
           same_layout(&key->c, &gemm->c);
}

/* Finds the product in the cache, or builds it in place of the one that was used longest ago. */
static tess_status find_product(tess_onednn *state, const tess_gemm *gemm, int32_t threads,
                                product **out) {
    product *oldest = state->products;
    for (product *p = state->products; p < state->products + CACHED_PRODUCTS; p++) {
        if (serves(p, gemm, threads)) {
            *out = p;
            return TESS_OK;
        }
        if (p->last_use < oldest->last_use) oldest = p;
    }
    forget(oldest);
    oldest->gemm = *gemm;
    oldest->threads = threads;
    *out = oldest;
    const dnnl_status_t code = build(oldest, state->engine);
    if (code == dnnl_unimplemented || code == dnnl_invalid_arguments) return TESS_OK;
    if (code != dnnl_success) forget(oldest);
    return check(code, "prepare a matrix product");
}

static tess_status reserve_scratch(tess_onednn *state, size_t bytes) {
    if (bytes <= state->scratch_bytes) return TESS_OK;
    tess_cpu_pages_free(state->scratch, state->scratch_bytes);
    state->scratch_bytes = 0;
    TESS_TRY(tess_cpu_pages_alloc(bytes, &state->scratch));
    state->scratch_bytes = bytes;
    return TESS_OK;
}

static dnnl_status_t execute(const tess_onednn *state, const product *p, const tess_gemm *gemm,
                             int64_t index) {
    const tess_matrix *matrices[] = {&gemm->a, &gemm->b, &gemm->c};
    float alpha = gemm->alpha;
    void *data[OPERAND_COUNT] = {[OPERAND_SCRATCH] = state->scratch, [OPERAND_ALPHA] = &alpha};
    for (int i = OPERAND_A; i <= OPERAND_C; i++) {
        const tess_matrix *matrix = matrices[i];
        data[i] = tess_element(matrix->data, matrix->dtype, index * matrix->batch_stride);
    }
    dnnl_exec_arg_t args[OPERAND_COUNT] = {
        {DNNL_ARG_SRC}, {DNNL_ARG_WEIGHTS}, {DNNL_ARG_DST}, {DNNL_ARG_SCRATCHPAD}};
    int count = OPERAND_ALPHA;
#if DNNL_VERSION_MAJOR >= 3
    if (alpha != 1) args[count++].arg = DNNL_ARG_ATTR_SCALES | DNNL_ARG_SRC;
#endif
    dnnl_status_t code;
    for (int i = 0; i < count; i++) {
        args[i].memory = p->operands[i];
        DNNL_TRY_GOTO(dnnl_memory_set_data_handle(p->operands[i], data[i]));
    }
    DNNL_TRY_GOTO(dnnl_primitive_execute(p->primitive, state->stream, count, args));
    code = dnnl_stream_wait(state->stream);
cleanup:
    return code;
}

static tess_status create_state(tess_onednn **out) {
    tess_onednn *state;
    TESS_TRY(TESS_NEW(state, 1));
    dnnl_status_t code = dnnl_engine_create(&state->engine, dnnl_cpu, 0);
    if (code == dnnl_success) {
        code = dnnl_stream_create(&state->stream, state->engine, dnnl_stream_default_flags);
    }
    const tess_status status = check(code, "start");
    if (status == TESS_OK) {
        *out = state;
    } else {
        tess_onednn_free(state);
    }
    return status;
}

/* oneDNN shares out a product among the threads that it asks for, and leaves out the shares of any
 * that OpenMP does not start. */
static int32_t assured_threads(int32_t wanted) {
#ifdef __SANITIZE_THREAD__
    wanted = 1; /* the sanitizer cannot see oneDNN's team start or join */
#endif
    if (omp_in_parallel() || omp_get_max_active_levels() == 0) return 1;
    return (int32_t)tess_min(wanted, omp_get_thread_limit());
}

tess_status tess_onednn_gemm(tess_onednn **state, const tess_gemm *gemm, int32_t threads,
                             bool *done) {
    *done = false;
    if (!*state) TESS_TRY(create_state(state));
    /* oneDNN takes the calling thread's OpenMP settings, which are the program's to keep. */
    const int callers_threads = omp_get_max_threads();
    const int callers_dynamic = omp_get_dynamic();
    threads = assured_threads(threads);
    omp_set_num_threads(threads);
    omp_set_dynamic(0);
    product *p;
    tess_status status;
    TESS_TRY_GOTO(find_product(*state, gemm, threads, &p));
    p->last_use = ++(*state)->uses;
    if (!p->primitive) goto cleanup;
    TESS_TRY_GOTO(reserve_scratch(*state, p->scratch_bytes));
    for (int64_t index = 0; index < gemm->batch; index++) {
        TESS_TRY_GOTO(check(execute(*state, p, gemm, index), "run a matrix product"));
    }
    *done = true;
cleanup:
    omp_set_num_threads(callers_threads);
    omp_set_dynamic(callers_dynamic);
    return status;
}

void tess_onednn_free(tess_onednn *state) {
    if (!state) return;
    for (int i = 0; i < CACHED_PRODUCTS; i++) forget(&state->products[i]);
    if (state->stream) dnnl_stream_destroy(state->stream);
    if (state->engine) dnnl_engine_destroy(state->engine);
    tess_cpu_pages_free(state->scratch, state->scratch_bytes);
    free(state);
}
