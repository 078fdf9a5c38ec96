/* nn/cudnn.h on cuDNN's front end, which is C++ and header-only. No exception leaves this file. */
#include "dtensor/nn/cudnn.h"

#include <cstring>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <map>
#include <memory>
#include <string>

namespace {

/* The front end would load a CUDA runtime of its own, and throws unless it finds exactly one of
 * version 12 or 13. These two give it the runtime that is linked into Tessera. */
char linked_runtime;

void *open_for_frontend(const char *file, int mode) {
    if (std::strncmp(file, "libcudart", std::strlen("libcudart")) != 0) return dlopen(file, mode);
    return std::strcmp(file, "libcudart.so.13") == 0 ? &linked_runtime : nullptr;
}

void *find_for_frontend(void *library, const char *name) {
    if (library != &linked_runtime) return dlsym(library, name);
#define LINKED(function)                                                                           \
    if (std::strcmp(name, #function) == 0) return reinterpret_cast<void *>(function)
    LINKED(cudaGetDevice);
    LINKED(cudaGetDeviceProperties);
    LINKED(cudaGetErrorString);
    LINKED(cudaMemcpyAsync);
    LINKED(cudaMemsetAsync);
    LINKED(cudaPointerGetAttributes);
    LINKED(cudaStreamIsCapturing);
    return nullptr;
}

} // namespace

#define dlopen open_for_frontend
#define dlsym find_for_frontend
#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
/* So that a program with another version of the front end can link Tessera statically. */
#define cudnn_frontend tess_cudnn_frontend
#include <cudnn_frontend.h>

namespace fe = cudnn_frontend;
using Graph = fe::graph::Graph;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

void *fe::cudnn_dlhandle;

namespace {

struct ByBytes {
    bool operator()(const tess_cudnn_graph &a, const tess_cudnn_graph &b) const {
        return std::memcmp(&a, &b, sizeof a) < 0; // NOLINT(bugprone-suspicious-memory-comparison)
    }
};

/* The names of a graph's buffers. */
enum : int64_t {
    TENSORS = 1,
    OFFSETS = TENSORS + TESS_CUDNN_TENSORS,
    QUERY_LENGTHS = OFFSETS + TESS_CUDNN_TENSORS,
    KEY_LENGTHS
};

Tensor integers(Graph &graph, int64_t uid, int64_t count, fe::DataType_t type) {
    return graph.tensor(fe::graph::Tensor_attributes()
                            .set_uid(uid)
                            .set_dim({count, 1, 1, 1})
                            .set_stride({1, 1, 1, 1})
                            .set_data_type(type));
}

/* Every tensor is a strided view of the caller's rows, so nothing is regrouped. */
Tensor lay_out(Graph &graph, const tess_cudnn_graph &g, int which, Tensor tensor) {
    const tess_attention_shape &s = g.shape;
    const bool of_keys = TESS_CUDNN_OF_KEYS(which);
    const int64_t rows = of_keys ? s.keys : s.queries, stride = g.strides[which];
    const int64_t dim = which == TESS_CUDNN_LSE ? 1 : s.head_dim;
    tensor->set_uid(TENSORS + which)
        .set_dim({s.samples, of_keys ? s.kv_heads : s.heads, rows, dim})
        .set_stride({rows * stride, dim, stride, 1});
    if (which == TESS_CUDNN_LSE) {
        tensor->set_data_type(fe::DataType_t::FLOAT);
        if (!g.packed) tensor->set_stride({s.heads * rows, rows, 1, 1});
    }
    if (g.packed) {
        tensor->set_ragged_offset(
            integers(graph, OFFSETS + which, s.samples + 1, fe::DataType_t::INT64));
    }
    return tensor;
}

template <class Options> Options masked(Graph &graph, const tess_cudnn_graph &g, Options options) {
    const tess_attention_shape &s = g.shape;
    options.set_attn_scale(static_cast<float>(s.scale));
    const int window = static_cast<int>(s.window);
    if (window) options.set_diagonal_band_left_bound(window);
    if (s.causal || window) {
        options.set_diagonal_band_right_bound(s.causal ? 0 : window - 1);
        options.set_diagonal_alignment(s.queries < s.keys ? fe::DiagonalAlignment_t::BOTTOM_RIGHT
                                                          : fe::DiagonalAlignment_t::TOP_LEFT);
    }
    if (g.packed) {
        options.set_padding_mask(true)
            .set_seq_len_q(integers(graph, QUERY_LENGTHS, s.samples, fe::DataType_t::INT32))
            .set_seq_len_kv(integers(graph, KEY_LENGTHS, s.samples, fe::DataType_t::INT32));
    }
    return options;
}

void describe(Graph &graph, const tess_cudnn_graph &g) {
    graph.set_io_data_type(fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    const auto input = [&](int which) {
        return lay_out(graph, g, which, graph.tensor(fe::graph::Tensor_attributes()));
    };
    const Tensor q = input(TESS_CUDNN_Q), k = input(TESS_CUDNN_K), v = input(TESS_CUDNN_V);
    if (!g.backward) {
        const auto options = fe::graph::SDPA_attributes().set_generate_stats(true);
        const auto results = graph.sdpa(q, k, v, masked(graph, g, options));
        for (int i = 0; i < 2; i++)
            lay_out(graph, g, TESS_CUDNN_OUT + i, results[i])->set_output(true);
        return;
    }
    auto options =
        fe::graph::SDPA_backward_attributes().set_deterministic_algorithm(g.deterministic);
    if (g.packed) {
        options.set_max_total_seq_len_q(g.shape.samples * g.shape.queries)
            .set_max_total_seq_len_kv(g.shape.samples * g.shape.keys);
    }
    const auto results = graph.sdpa_backward(q, k, v, input(TESS_CUDNN_OUT), input(TESS_CUDNN_DOUT),
                                             input(TESS_CUDNN_LSE), masked(graph, g, options));
    for (int i = 0; i < 3; i++) lay_out(graph, g, TESS_CUDNN_DQ + i, results[i])->set_output(true);
}

/* Turns an error of `call`, returned or thrown, into `status` and a message. */
template <class Call>
tess_status guarded(tess_status status, const char *what, Call call) noexcept {
    try {
        fe::error_t error = call();
        if (error.is_good()) return TESS_OK;
        return TESS_FAIL(status, "cuDNN %s: %.300s", what, error.get_message().c_str());
    } catch (const std::bad_alloc &) {
        return TESS_FAIL(TESS_ERR_MEMORY, "out of memory in cuDNN's front end");
    } catch (const std::exception &error) {
        return TESS_FAIL(status, "cuDNN %s: %.300s", what, error.what());
    } catch (...) {
        return TESS_FAIL(status, "cuDNN %s", what);
    }
}

fe::error_t checked(cudnnStatus_t status) {
    if (status == CUDNN_STATUS_SUCCESS) return {};
    return {fe::error_code_t::CUDNN_BACKEND_API_FAILED, fe::detail::get_error_string(status)};
}

} // namespace

struct tess_cudnn {
    cudnnHandle_t handle = nullptr;
    struct Built {
        std::shared_ptr<Graph> graph;
        int64_t workspace_bytes;
    };
    std::map<tess_cudnn_graph, Built, ByBytes> built;
};

tess_status tess_cudnn_open(void *library, tess_cudnn **out) {
    *out = nullptr;
    fe::cudnn_dlhandle = library;
    return guarded(TESS_ERR_UNSUPPORTED, "cannot start", [&] {
        auto cudnn = std::make_unique<tess_cudnn>();
        fe::error_t error = checked(fe::detail::create_handle(&cudnn->handle));
        if (error.is_good()) *out = cudnn.release();
        return error;
    });
}

void tess_cudnn_close(tess_cudnn *cudnn) {
    cudnn->built.clear();
    guarded(TESS_ERR_DEVICE, "cannot stop", [&] {
        fe::detail::destroy_handle(cudnn->handle);
        return fe::error_t();
    });
    delete cudnn;
}

tess_status tess_cudnn_build(tess_cudnn *cudnn, const tess_cudnn_graph *graph) {
    return guarded(TESS_ERR_UNSUPPORTED, "has no kernel for it", [&] {
        auto made = std::make_shared<Graph>();
        describe(*made, *graph);
        fe::error_t error = made->build(cudnn->handle, {fe::HeurMode_t::A});
        if (error.is_good()) cudnn->built[*graph] = {made, made->get_workspace_size()};
        return error;
    });
}

int64_t tess_cudnn_workspace_bytes(const tess_cudnn *cudnn, const tess_cudnn_graph *graph) {
    const auto found = cudnn->built.find(*graph);
    return found == cudnn->built.end() ? -1 : found->second.workspace_bytes;
}

tess_status tess_cudnn_run(tess_cudnn *cudnn, const tess_cudnn_graph *graph,
                           const tess_cudnn_buffers *buffers, void *cuda_stream) {
    return guarded(TESS_ERR_DEVICE, "failed in attention", [&] {
        std::unordered_map<int64_t, void *> places;
        for (int i = 0; i < (graph->backward ? TESS_CUDNN_TENSORS : TESS_CUDNN_DOUT); i++) {
            places[TENSORS + i] = buffers->tensors[i];
            if (graph->packed) places[OFFSETS + i] = buffers->offsets[i];
        }
        if (graph->packed) {
            places[QUERY_LENGTHS] = buffers->query_lengths;
            places[KEY_LENGTHS] = buffers->key_lengths;
        }
        fe::error_t error =
            checked(fe::detail::set_stream(cudnn->handle, static_cast<cudaStream_t>(cuda_stream)));
        if (error.is_bad()) return error;
        return cudnn->built.at(*graph).graph->execute(cudnn->handle, places, buffers->workspace);
    });
}
