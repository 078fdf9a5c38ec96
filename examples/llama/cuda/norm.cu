/* RMSNorm with its residual connection. A warp takes a row. */
#include "device.cuh"

namespace {

/* The weight's gradient is summed over stripes of this many rows, and then over the stripes. */
constexpr int64_t STRIPE_ROWS = 32;

template <class A> __global__ void norm_rows(llama_norm_args a) {
    using T = typename A::Type;
    constexpr int N = A::width;
    if (warp_index() >= a.rows) return;
    const int64_t row = warp_index() * a.width;
    float squares = 0;
    for (int64_t c = lane() * N; c < a.width; c += WARP * N) {
        Floats<N> h = load<T, N>(a.x, row + c);
        if (a.delta) {
            const Floats<N> delta = load<T, N>(a.delta, row + c);
            for (int i = 0; i < N; i++) h[i] = widen(narrow<T>(h[i] + delta[i]));
            store<T, N>(a.sum, row + c, h);
        }
        for (int i = 0; i < N; i++) squares += h[i] * h[i];
    }
    const float r = rsqrtf(warp_sum(squares) / static_cast<float>(a.width) + a.eps);
    /* Each thread reads back only what it wrote itself. */
    for (int64_t c = lane() * N; c < a.width; c += WARP * N) {
        Floats<N> y = load<T, N>(a.delta ? a.sum : a.x, row + c);
        const Floats<N> weight = load<T, N>(a.weight, c);
        for (int i = 0; i < N; i++) y[i] = y[i] * r * weight[i];
        store<T, N>(a.y, row + c, y);
    }
}

struct Backward : llama_norm_backward_args {
    int64_t stripes;
    float *stripe_sums; /* [stripes, width] */
    float *scales;      /* each row's r */
};

template <class A> __global__ void norm_input_grad(Backward a) {
    using T = typename A::Type;
    constexpr int N = A::width;
    if (warp_index() >= a.rows) return;
    const int64_t row = warp_index() * a.width;
    float squares = 0, dot = 0;
    for (int64_t c = lane() * N; c < a.width; c += WARP * N) {
        const Floats<N> h = load<T, N>(a.h, row + c), dy = load<T, N>(a.dy, row + c);
        const Floats<N> weight = load<T, N>(a.weight, c);
        for (int i = 0; i < N; i++) {
            squares += h[i] * h[i];
            dot += dy[i] * weight[i] * h[i];
        }
    }
    const float r = rsqrtf(warp_sum(squares) / static_cast<float>(a.width) + a.eps);
    const float pull = r * r * r * warp_sum(dot) / static_cast<float>(a.width);
    if (lane() == 0) a.scales[warp_index()] = r;
    for (int64_t c = lane() * N; c < a.width; c += WARP * N) {
        const Floats<N> h = load<T, N>(a.h, row + c), dy = load<T, N>(a.dy, row + c);
        const Floats<N> weight = load<T, N>(a.weight, c);
        Floats<N> dh = a.accumulate_dh ? load<T, N>(a.dh, row + c) : Floats<N>{};
        for (int i = 0; i < N; i++) dh[i] += r * dy[i] * weight[i] - pull * h[i];
        store<T, N>(a.dh, row + c, dh);
    }
}

template <class A> __global__ void norm_stripe_sums(Backward a) {
    using T = typename A::Type;
    constexpr int N = A::width;
    const int64_t at = thread_index() * N, stripe = at / a.width, c = at % a.width;
    if (stripe >= a.stripes) return;
    const int64_t end = min(a.rows, (stripe + 1) * STRIPE_ROWS);
    Floats<N> sum = {};
    for (int64_t row = stripe * STRIPE_ROWS; row < end; row++) {
        const Floats<N> h = load<T, N>(a.h, row * a.width + c);
        const Floats<N> dy = load<T, N>(a.dy, row * a.width + c);
        for (int i = 0; i < N; i++) sum[i] += dy[i] * h[i] * a.scales[row];
    }
    store<float, N>(a.stripe_sums, at, sum);
}

__global__ void norm_weight_grad(Backward a) {
    const int64_t c = thread_index();
    if (c >= a.width) return;
    float sum = 0;
    for (int64_t stripe = 0; stripe < a.stripes; stripe++)
        sum += a.stripe_sums[stripe * a.width + c];
    a.dweight[c] = a.accumulate_dweight ? a.dweight[c] + sum : sum;
}

int64_t stripes_of(int64_t rows) {
    return (rows + STRIPE_ROWS - 1) / STRIPE_ROWS;
}

} // namespace

tess_status llama_cuda_norm(tess_stream *stream, const llama_norm_args *args) {
    const auto body = [&](auto access) {
        return launch(stream, norm_rows<decltype(access)>, args->rows * WARP, *args);
    };
    return with_access(args->dtype, args->width, body, args->x, args->delta, args->weight,
                       args->sum, args->y);
}

size_t llama_cuda_norm_workspace_bytes(int64_t rows, int64_t width) {
    return static_cast<size_t>(stripes_of(rows) * width + rows) * sizeof(float);
}

tess_status llama_cuda_norm_backward(tess_stream *stream, const llama_norm_backward_args *args) {
    const int64_t stripes = stripes_of(args->rows);
    float *workspace = static_cast<float *>(args->workspace);
    const Backward a = {*args, stripes, workspace,
                        stripes ? workspace + stripes * args->width : nullptr};
    const auto body = [&](auto access) {
        using A = decltype(access);
        const tess_status status = launch(stream, norm_input_grad<A>, a.rows * WARP, a);
        if (status != TESS_OK) return status;
        return launch(stream, norm_stripe_sums<A>, stripes * a.width / A::width, a);
    };
    const tess_status status = with_access(a.dtype, a.width, body, a.h, a.dy, a.weight, a.dh);
    return status != TESS_OK ? status : launch(stream, norm_weight_grad, a.width, a);
}
