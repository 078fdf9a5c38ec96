/* The trainer's kernels against f64 references: each CPU instruction set, or the CUDA table. */
#include "examples/llama/kernels.h"
#include "tests/support/harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* What is under test. */
static const llama_kernels *kernels;
static tess_dtype dtype;
static int variant;
static size_t shift; /* buffers start this many elements past a 64-byte boundary */

static void for_each_variant(void (*check)(void)) {
    const bool cuda = test_device() == TESS_DEVICE_CUDA;
    for (variant = 0; variant <= (cuda ? 0 : (int)tess_cpu_best_isa()); variant++) {
        kernels = cuda ? llama_cuda_kernels() : llama_cpu_kernels((tess_cpu_isa)variant);
        ALL_TRUE(kernels != NULL);
        for (int form = 0; form < 4; form++) {
            dtype = form % 2 ? TESS_BF16 : TESS_F32;
            shift = form / 2;
            check();
        }
    }
}

/* A device buffer, and the values that it started with. It has an element before and after it that
 * no kernel may change. */
typedef struct buffer {
    void *device;
    double *values;
    tess_dtype dtype;
    int64_t numel;
} buffer;

#define GUARD 123.0

static double *doubles(int64_t count) {
    return test_host((count + 1) * sizeof(double));
}

/* Uniform in [-spread, spread]. A spread of NaN gives NaNs, for outputs. */
static buffer make(tess_dtype type, int64_t numel, double spread) {
    static unsigned short seed[3] = {1, 2, 3};
    const size_t element = tess_dtype_bytes(type);
    double *values = doubles(numel + 2);
    const size_t lead = 64 + (shift - 1) * element, bytes = lead + (numel + 2) * element;
    char *stored = (char *)test_host(bytes) + lead;
    for (int64_t i = 1; i <= numel; i++) values[i] = spread * (2 * erand48(seed) - 1);
    values[0] = values[numel + 1] = GUARD;
    ALL_OK(tess_host_cast(stored, type, values, TESS_F64, numel + 2));
    ALL_OK(tess_host_cast(values, TESS_F64, stored, type, numel + 2));
    char *device = test_to_device(stored - lead, bytes);
    return (buffer){device + lead + element, values + 1, type, numel};
}

static double *fetch(buffer b) {
    const size_t element = tess_dtype_bytes(b.dtype);
    double *found = doubles(b.numel + 2);
    const void *stored = test_to_host((char *)b.device - element, (b.numel + 2) * element);
    ALL_OK(tess_host_cast(found, TESS_F64, stored, b.dtype, b.numel + 2));
    ALL_TRUE(found[0] == GUARD && found[b.numel + 1] == GUARD);
    return found + 1;
}

/* Allows for rounding each result, and for errors in sums of `noise` times the largest result. */
static void expect_close(const char *what, buffer b, const double *expected, double noise) {
    const double *found = fetch(b), rounding = b.dtype == TESS_BF16 ? 0x1p-8 : 0x1p-22;
    double largest = 0;
    for (int64_t i = 0; i < b.numel; i++) largest = fmax(largest, fabs(expected[i]));
    for (int64_t i = 0; i < b.numel; i++) {
        if (fabs(found[i] - expected[i]) <= rounding * fabs(expected[i]) + noise * largest)
            continue;
        ALL_PASSED(EXPECT_THAT(false, "%s[%lld of %lld] in %s, variant %d: %.9g, expected %.9g",
                               what, (long long)i, (long long)b.numel, tess_dtype_name(dtype),
                               variant, found[i], expected[i]));
    }
}

static void *workspace(size_t bytes) {
    return test_to_device(NULL, bytes + 1);
}

static const int64_t row_shapes[][2] = {{0, 8}, {1, 1}, {3, 7}, {5, 72}, {37, 131}, {67, 520}};
#define EACH_ROW_SHAPE(shape)                                                                      \
    for (const int64_t(*(shape))[2] = row_shapes; (shape) < row_shapes + 6; (shape)++)

#define EPS 0.0078125F

static double inverse_rms(const double *row, int64_t width) {
    double squares = 0;
    for (int64_t i = 0; i < width; i++) squares += row[i] * row[i];
    return 1 / sqrt(squares / (double)width + EPS);
}

typedef enum norm_form { PLAIN, RESIDUAL, IN_PLACE } norm_form;

static void check_norm_form(int64_t rows, int64_t width, norm_form form) {
    const int64_t numel = rows * width;
    const buffer x = make(dtype, numel, 2), delta = make(dtype, numel, 1);
    const buffer weight = make(dtype, width, 1.5);
    const buffer sum = form == IN_PLACE ? x : make(dtype, numel, 9);
    const buffer y = form == IN_PLACE ? delta : make(dtype, numel, NAN);
    const llama_norm_args args = {dtype,         EPS,        rows,
                                  width,         x.device,   form == PLAIN ? NULL : delta.device,
                                  weight.device, sum.device, y.device};
    ALL_OK(kernels->norm(test_stream(), &args));
    double *expected = doubles(numel);
    for (int64_t i = 0; i < numel; i++) expected[i] = x.values[i] + delta.values[i];
    expect_close("sum", sum, form == PLAIN ? sum.values : expected, 0);
    const double *h = form == PLAIN ? x.values : fetch(sum);
    for (int64_t at = 0; at < numel; at += width) {
        const double r = inverse_rms(h + at, width);
        for (int64_t i = 0; i < width; i++) expected[at + i] = h[at + i] * r * weight.values[i];
    }
    expect_close("y", y, expected, 1e-6);
}

static void check_norm(void) {
    EACH_ROW_SHAPE(shape) {
        for (int form = PLAIN; form <= IN_PLACE; form++) {
            check_norm_form((*shape)[0], (*shape)[1], (norm_form)form);
        }
    }
}

static void check_norm_backward_form(int64_t rows, int64_t width, bool add_dh, bool add_dweight) {
    const int64_t numel = rows * width;
    const buffer h = make(dtype, numel, width == 1 ? 0.1 : 2), dy = make(dtype, numel, 1);
    const buffer weight = make(dtype, width, 1.5), dh = make(dtype, numel, add_dh ? 1 : NAN);
    const buffer dweight = make(TESS_F32, width, add_dweight ? 1 : NAN);
    void *scratch = workspace(kernels->norm_workspace_bytes(rows, width));
    const llama_norm_backward_args args = {dtype,          EPS,       rows,          width,
                                           h.device,       dy.device, weight.device, dh.device,
                                           dweight.device, add_dh,    add_dweight,   scratch};
    ALL_OK(kernels->norm_backward(test_stream(), &args));
    if (!add_dh) memset(dh.values, 0, numel * sizeof(double));
    if (!add_dweight) memset(dweight.values, 0, width * sizeof(double));
    for (int64_t at = 0; at < numel; at += width) {
        const double *row = h.values + at, *grad = dy.values + at, r = inverse_rms(row, width);
        double mean = 0;
        for (int64_t i = 0; i < width; i++) {
            mean += grad[i] * weight.values[i] * row[i] / (double)width;
        }
        for (int64_t i = 0; i < width; i++) {
            dh.values[at + i] += r * grad[i] * weight.values[i] - r * r * r * row[i] * mean;
            dweight.values[i] += grad[i] * row[i] * r;
        }
    }
    expect_close("dh", dh, dh.values, 2e-6);
    expect_close("dweight", dweight, dweight.values, 2e-6);
}

static void check_norm_backward(void) {
    EACH_ROW_SHAPE(shape) {
        check_norm_backward_form((*shape)[0], (*shape)[1], true, false);
        check_norm_backward_form((*shape)[0], (*shape)[1], false, true);
    }
}

static void check_swiglu_shape(int64_t rows, int64_t width, double spread) {
    const buffer gate_up = make(dtype, 2 * rows * width, spread);
    const buffer y = make(dtype, rows * width, NAN), dy = make(dtype, rows * width, 1);
    llama_swiglu_args args = {dtype, rows, width, gate_up.device, y.device};
    ALL_OK(kernels->swiglu(test_stream(), &args));
    args.y = dy.device;
    ALL_OK(kernels->swiglu_backward(test_stream(), &args));
    for (int64_t i = 0; i < rows * width; i++) {
        double *gate = gate_up.values + i + i / width * width, *up = gate + width;
        const double g = *gate, u = *up, sigmoid = 1 / (1 + exp(-g));
        y.values[i] = g * sigmoid * u;
        *gate = dy.values[i] * u * sigmoid * (1 + g * (1 - sigmoid));
        *up = dy.values[i] * g * sigmoid;
    }
    expect_close("y", y, y.values, 1e-6);
    expect_close("gate_up", gate_up, gate_up.values, 2e-6);
}

static void check_swiglu(void) {
    EACH_ROW_SHAPE(shape) check_swiglu_shape((*shape)[0], (*shape)[1], 4);
    check_swiglu_shape(4, 0, 4);
    check_swiglu_shape(3, 101, 200); /* exp(-g) overflows f32 */
}

/* samples, seq, heads, KV heads, head size */
static const llama_attention_shape attention_shapes[] = {
    {0, 5, 2, 1, 8},    {2, 5, 0, 0, 8},   {2, 5, 0, 1, 8},   {1, 1, 1, 1, 2},
    {3, 7, 6, 2, 12},   {2, 33, 3, 3, 10}, {1, 64, 2, 1, 64}, {2, 131, 2, 1, 6},
    {1, 301, 1, 1, 16}, {1, 37, 1, 1, 130}};
#define EACH_ATTENTION_SHAPE(shape)                                                                \
    for (const llama_attention_shape *(shape) = attention_shapes; (shape) < attention_shapes + 10; \
         (shape)++)

static int64_t qkv_width(const llama_attention_shape *s) {
    return (s->heads + 2 * s->kv_heads) * s->head_dim;
}

static void check_rope_shape(const llama_attention_shape *s, bool inverse) {
    const int64_t half = s->head_dim / 2;
    const buffer qkv = make(dtype, s->samples * s->seq * qkv_width(s), 2);
    const buffer table = make(TESS_F32, s->seq * s->head_dim, 1);
    const llama_rope_args args = {dtype, inverse, *s, table.device, qkv.device};
    ALL_OK(kernels->rope(test_stream(), &args));
    for (int64_t row = 0; row < s->samples * s->seq; row++) {
        const double *angles = table.values + row % s->seq * s->head_dim;
        for (int64_t head = 0; head < s->heads + s->kv_heads; head++) {
            double *x = qkv.values + row * qkv_width(s) + head * s->head_dim;
            for (int64_t i = 0; i < half; i++) {
                const double a = x[i], b = x[half + i];
                const double sine = inverse ? -angles[half + i] : angles[half + i];
                x[i] = angles[i] * a - sine * b;
                x[half + i] = sine * a + angles[i] * b;
            }
        }
    }
    expect_close("qkv", qkv, qkv.values, 2e-7);
}

static void check_rope(void) {
    EACH_ATTENTION_SHAPE(shape) {
        check_rope_shape(shape, false);
        check_rope_shape(shape, true);
    }
}

typedef struct attention_reference {
    const llama_attention_shape *shape;
    const double *qkv, *dout;
    double *out, *lse, *dqkv, *p;
} attention_reference;

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void add_scaled(double *dst, double scale, const double *src, int64_t count) {
    for (int64_t i = 0; i < count; i++) dst[i] += scale * src[i];
}

static void attend(const attention_reference *r, int64_t sample, int64_t head, int64_t t) {
    const llama_attention_shape *s = r->shape;
    const int64_t dim = s->head_dim, stride = qkv_width(s), start = sample * s->seq * stride;
    const int64_t q = start + t * stride + head * dim;
    const int64_t k = start + (s->heads + head / (s->heads / s->kv_heads)) * dim;
    const int64_t v = k + s->kv_heads * dim, o = ((sample * s->seq + t) * s->heads + head) * dim;
    const double scale = 1 / sqrt((double)dim);
    double total = 0;
    for (int64_t u = 0; u <= t; u++) {
        r->p[u] = exp(scale * dot(r->qkv + q, r->qkv + k + u * stride, dim));
        total += r->p[u];
    }
    r->lse[(sample * s->heads + head) * s->seq + t] = log(total);
    for (int64_t u = 0; u <= t; u++) {
        r->p[u] /= total;
        add_scaled(r->out + o, r->p[u], r->qkv + v + u * stride, dim);
    }
    const double mean = dot(r->dout + o, r->out + o, dim);
    for (int64_t u = 0; u <= t; u++) {
        const double dz = scale * r->p[u] * (dot(r->dout + o, r->qkv + v + u * stride, dim) - mean);
        add_scaled(r->dqkv + q, dz, r->qkv + k + u * stride, dim);
        add_scaled(r->dqkv + k + u * stride, dz, r->qkv + q, dim);
        add_scaled(r->dqkv + v + u * stride, r->p[u], r->dout + o, dim);
    }
}

static void check_attention_shape(const llama_attention_shape *s, double spread, double f32_noise) {
    const int64_t rows = s->samples * s->seq, outputs = rows * s->heads * s->head_dim;
    const buffer qkv = make(dtype, rows * qkv_width(s), spread), dout = make(dtype, outputs, 1);
    const buffer out = make(dtype, outputs, NAN), dqkv = make(dtype, qkv.numel, NAN);
    const buffer lse = make(TESS_F32, rows * s->heads, NAN);
    const int32_t threads = tess_context_threads(test_context());
    void *scratch = workspace(kernels->attention_workspace_bytes(s, dtype, threads));
    const llama_attention_args args = {dtype,      *s,          qkv.device,  out.device,
                                       lse.device, dout.device, dqkv.device, scratch};
    ALL_OK(kernels->attention(test_stream(), &args));
    llama_attention_args backward = args;
    backward.workspace = workspace(kernels->attention_workspace_bytes(s, dtype, threads));
    ALL_OK(kernels->attention_backward(test_stream(), &backward));

    const attention_reference r = {s,
                                   qkv.values,
                                   dout.values,
                                   doubles(outputs),
                                   doubles(lse.numel),
                                   doubles(qkv.numel),
                                   doubles(s->seq)};
    for (int64_t i = 0; i < rows * s->heads; i++) {
        attend(&r, i / s->seq / s->heads, i / s->seq % s->heads, i % s->seq);
    }
    /* In bf16, backward starts from the rounded output, and a kernel may round probabilities. */
    expect_close("lse", lse, r.lse, f32_noise);
    expect_close("out", out, r.out, dtype == TESS_BF16 ? 0x1p-8 : f32_noise);
    expect_close("dqkv", dqkv, r.dqkv, dtype == TESS_BF16 ? 0x1p-7 * spread : f32_noise);
}

static void check_attention(void) {
    EACH_ATTENTION_SHAPE(shape) check_attention_shape(shape, 2, 5e-6);
    /* Scores in the hundreds overflow f32 unless the softmax subtracts their maximum. */
    check_attention_shape(&(llama_attention_shape){1, 130, 1, 1, 8}, 12, 1e-4);
}

static void check_workspace_growth(void) {
    const llama_attention_shape shorter = {1, 8192, 8, 2, 64}, longer = {1, 32768, 8, 2, 64};
    const size_t bytes = kernels->attention_workspace_bytes(&shorter, dtype, 2);
    ALL_TRUE(kernels->attention_workspace_bytes(&longer, dtype, 2) <= 4 * bytes);
}

#define KERNEL_TEST(name, check)                                                                   \
    static void name(void **state) {                                                               \
        for_each_variant(check);                                                                   \
    }

KERNEL_TEST(norm_adds_the_residual_and_normalises, check_norm)
KERNEL_TEST(norm_backward_adds_or_overwrites, check_norm_backward)
KERNEL_TEST(swiglu_matches_both_ways, check_swiglu)
KERNEL_TEST(rope_rotates_queries_and_keys_only, check_rope)
KERNEL_TEST(attention_matches_both_ways, check_attention)
KERNEL_TEST(attention_workspace_is_linear_in_length, check_workspace_growth)

int main(void) {
    const struct CMUnitTest tests[] = {RANK_TEST(norm_adds_the_residual_and_normalises),
                                       RANK_TEST(norm_backward_adds_or_overwrites),
                                       RANK_TEST(swiglu_matches_both_ways),
                                       RANK_TEST(rope_rotates_queries_and_keys_only),
                                       RANK_TEST(attention_matches_both_ways),
                                       RANK_TEST(attention_workspace_is_linear_in_length)};
    return RUN_RANK_TESTS(tests);
}
