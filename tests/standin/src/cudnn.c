/* dtensor/nn/cudnn.h in plain loops, with the limits and workspaces of cuDNN 9.19 on an H100. */
#include "dtensor/nn/cudnn.h"

#include "dtensor/core/scalar.h"
#include "internal.h"

#include <math.h>
#include <stdlib.h>

#define MOST_DIM 256
#define MOST_GRAPHS 64 /* each takes seconds to build */

struct tess_cudnn {
    tess_cudnn_graph built[MOST_GRAPHS];
    int count;
};

tess_status tess_cudnn_open(void *library, tess_cudnn **out) {
    (void)library;
    *out = standin_new(sizeof **out);
    standin_note_created();
    return TESS_OK;
}

void tess_cudnn_close(tess_cudnn *cudnn) {
    standin_drain_all();
    free(cudnn);
    standin_counts.live--;
}

tess_status tess_cudnn_build(tess_cudnn *cudnn, const tess_cudnn_graph *graph) {
    const tess_attention_shape *s = &graph->shape;
    const long sm = standin_setting("STANDIN_SM", 90);
    if (s->head_dim % 8 || s->head_dim > (sm / 10 == 9 ? MOST_DIM : 128) || s->keys == 1 ||
        (graph->packed && graph->deterministic && sm / 10 == 8)) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "cuDNN has no kernel for it");
    }
    if (cudnn->count == MOST_GRAPHS) standin_violation("cuDNN builds graphs without end");
    cudnn->built[cudnn->count++] = *graph;
    standin_counts.allocations++;
    return TESS_OK;
}

int64_t tess_cudnn_workspace_bytes(const tess_cudnn *cudnn, const tess_cudnn_graph *graph) {
    const tess_attention_shape *s = &graph->shape;
    const int64_t group = s->heads / s->kv_heads, row = s->heads * s->head_dim;
    const int64_t dq_row = graph->packed ? graph->strides[TESS_CUDNN_DQ] : row;
    const int64_t dk_row = graph->packed ? 2 * group * graph->strides[TESS_CUDNN_DK] : row;
    const int64_t dq = graph->deterministic ? 2 * s->heads * s->keys : 4 * dq_row;
    const int64_t each = s->queries * (dq + 4 * s->heads) + (group > 1 ? 4 * s->keys * dk_row : 0);
    for (int i = 0; i < cudnn->count; i++) {
        // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): it has no padding.
        if (memcmp(&cudnn->built[i], graph, sizeof *graph) != 0) continue;
        return 256 + (graph->backward ? s->samples * each : 0);
    }
    return -1;
}

typedef struct job {
    tess_cudnn_graph graph;
    tess_cudnn_buffers buffers;
    int64_t workspace_bytes;
} job;

/* One head of one sample: where each tensor starts, and in f32 those that are read. */
typedef struct head {
    const job *job;
    int64_t queries, keys, at[TESS_CUDNN_TENSORS];
    float *values[TESS_CUDNN_TENSORS]; /* [keys, head_dim] */
} head;

static void transfer(const head *h, int tensor, bool write) {
    const int64_t dim = h->job->graph.shape.head_dim;
    for (int64_t row = 0; row < (TESS_CUDNN_OF_KEYS(tensor) ? h->keys : h->queries); row++) {
        uint16_t *data = (uint16_t *)h->job->buffers.tensors[tensor] + h->at[tensor] +
                         row * h->job->graph.strides[tensor];
        float *values = h->values[tensor] + row * dim;
        standin_require_reachable(data, (size_t)dim * sizeof *data, "a tensor of cuDNN's");
        for (int64_t i = 0; i < dim; i++) {
            if (write) data[i] = tess_f32_to_bf16(values[i]);
            values[i] = write ? 0 : tess_bf16_to_f32(data[i]);
        }
    }
}

static float dot(const head *h, int a, int64_t a_row, int b, int64_t b_row) {
    const int64_t dim = h->job->graph.shape.head_dim;
    float sum = 0;
    for (int64_t i = 0; i < dim; i++)
        sum += h->values[a][a_row * dim + i] * h->values[b][b_row * dim + i];
    return sum;
}

static void add(const head *h, int to, int64_t to_row, float factor, int from, int64_t from_row) {
    const int64_t dim = h->job->graph.shape.head_dim;
    for (int64_t i = 0; i < dim; i++) {
        h->values[to][to_row * dim + i] += factor * h->values[from][from_row * dim + i];
    }
}

static void attend(const head *h, int64_t t) {
    const tess_cudnn_graph *g = &h->job->graph;
    const float scale = (float)g->shape.scale;
    const int64_t own = t + (g->shape.queries < g->shape.keys ? h->keys - h->queries : 0);
    const int64_t reach = g->shape.window ? g->shape.window : h->keys;
    const int64_t begin = tess_max(0, own - reach + 1);
    const int64_t end = tess_min(h->keys, own + (g->shape.causal ? 1 : reach));
    float *lse = (float *)h->job->buffers.tensors[TESS_CUDNN_LSE] + h->at[TESS_CUDNN_LSE] +
                 t * (g->packed ? g->strides[TESS_CUDNN_LSE] : 1);
    standin_require_reachable(lse, sizeof *lse, "cuDNN's statistics");
    if (!g->backward) {
        double total = 0;
        for (int64_t u = begin; u < end; u++)
            total += exp((double)scale * dot(h, TESS_CUDNN_Q, t, TESS_CUDNN_K, u));
        *lse = (float)log(total);
    }
    const float mean = g->backward ? dot(h, TESS_CUDNN_DOUT, t, TESS_CUDNN_OUT, t) : 0;
    for (int64_t u = begin; u < end; u++) {
        const float p = expf(scale * dot(h, TESS_CUDNN_Q, t, TESS_CUDNN_K, u) - *lse);
        if (!g->backward) {
            add(h, TESS_CUDNN_OUT, t, p, TESS_CUDNN_V, u);
            continue;
        }
        const float dz = scale * p * (dot(h, TESS_CUDNN_DOUT, t, TESS_CUDNN_V, u) - mean);
        add(h, TESS_CUDNN_DQ, t, dz, TESS_CUDNN_K, u);
        add(h, TESS_CUDNN_DK, u, dz, TESS_CUDNN_Q, t);
        add(h, TESS_CUDNN_DV, u, p, TESS_CUDNN_DOUT, t);
    }
}

static void run_head(head *h, int64_t sample, int64_t index) {
    const tess_cudnn_graph *g = &h->job->graph;
    const tess_attention_shape *s = &g->shape;
    const int64_t group = s->heads / s->kv_heads;
    h->queries = g->packed ? h->job->buffers.query_lengths[sample] : s->queries;
    h->keys = g->packed ? h->job->buffers.key_lengths[sample] : s->keys;
    if (h->queries < 0 || h->queries > tess_min(s->queries, h->keys) || h->keys > s->keys)
        standin_violation("a document is longer than its graph's");
    for (int i = 0; i < TESS_CUDNN_TENSORS; i++) {
        h->at[i] = g->packed
                       ? h->job->buffers.offsets[i][sample]
                       : sample * (TESS_CUDNN_OF_KEYS(i) ? s->keys : s->queries) * g->strides[i];
        h->at[i] += (TESS_CUDNN_OF_KEYS(i) ? index / group : index) *
                    (i == TESS_CUDNN_LSE ? 1 : s->head_dim);
    }
    if (!g->packed) h->at[TESS_CUDNN_LSE] = (sample * s->heads + index) * s->queries;
    for (int i = 0; i < (g->backward ? TESS_CUDNN_DQ : TESS_CUDNN_OUT); i++) {
        if (i != TESS_CUDNN_LSE) transfer(h, i, false);
    }
    for (int64_t t = 0; t < h->queries; t++) attend(h, t);
    transfer(h, g->backward ? TESS_CUDNN_DQ : TESS_CUDNN_OUT, true);
    if (!g->backward || index % group < group - 1) return;
    transfer(h, TESS_CUDNN_DK, true);
    transfer(h, TESS_CUDNN_DV, true);
}

static standin_progress run_job(void *payload) {
    head h = {payload};
    const tess_attention_shape *s = &h.job->graph.shape;
    memset(h.job->buffers.workspace, 0xFF, (size_t)h.job->workspace_bytes);
    for (int i = 0; i < TESS_CUDNN_TENSORS; i++) {
        h.values[i] = standin_new((size_t)(s->keys * s->head_dim) * sizeof(float));
    }
    for (int64_t i = 0; i < s->samples * s->heads; i++) run_head(&h, i / s->heads, i % s->heads);
    for (int i = 0; i < TESS_CUDNN_TENSORS; i++) free(h.values[i]);
    return STANDIN_DONE;
}

tess_status tess_cudnn_run(tess_cudnn *cudnn, const tess_cudnn_graph *graph,
                           const tess_cudnn_buffers *buffers, void *cuda_stream) {
    const int64_t bytes = tess_cudnn_workspace_bytes(cudnn, graph);
    if (bytes < 0) standin_violation("a graph of cuDNN's runs before it is built");
    if (standin_enter(__func__) != cudaSuccess) return TESS_FAIL(TESS_ERR_DEVICE, "cuDNN failed");
    standin_require_reachable(buffers->workspace, (size_t)bytes, "cuDNN's workspace");
    for (int i = 0; i < (graph->backward ? TESS_CUDNN_TENSORS : TESS_CUDNN_DOUT); i++) {
        if ((uintptr_t)buffers->tensors[i] % 16 || (i != TESS_CUDNN_LSE && graph->strides[i] % 8)) {
            standin_violation("the rows of cuDNN's tensor %d do not start on 16 bytes", i);
        }
    }
    job *copy = standin_new(sizeof *copy);
    *copy = (job){*graph, *buffers, bytes};
    standin_counts.kernels++;
    standin_enqueue(cuda_stream, run_job, copy);
    return TESS_OK;
}
