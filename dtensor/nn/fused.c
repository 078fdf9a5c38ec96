/* Attention on cuDNN, in slices that fit a workspace.
 *
 * The deterministic backward needs two bytes for each score, so it takes a few samples or KV heads
 * at a time, which changes no bit. Documents go in groups of neighbours, each group to the graph
 * for the shortest length that holds them; those lengths are few, since a graph takes seconds to
 * build. For the same reason, samples that are shorter than planned are taken for documents. */
#include "dtensor/nn/gpu.h"
#include "dtensor/runtime/kernels.h"

#define TILE 128              /* cuDNN pads lengths to this */
#define SLACK_BYTES (1 << 16) /* for its counters and tensor maps */
#define LENGTH_RATIO 4        /* between one graph for documents and the next */

/* The workspace holds these, and then cuDNN's own. */
typedef struct staging {
    int64_t at[TESS_CUDNN_TENSORS]; /* offsets in bytes; 0 for a tensor that stays in its place */
    int64_t end;
} staging;

static tess_dtype dtype_of(int tensor) {
    return tensor == TESS_CUDNN_LSE ? TESS_F32 : TESS_BF16;
}

static int64_t positions_of(const tess_attention_shape *s, int tensor) {
    return TESS_CUDNN_OF_KEYS(tensor) ? s->keys : s->queries;
}

/* The elements that one KV head's group has in a token's row. */
static int64_t group_width(const tess_attention_shape *s, int tensor) {
    return (TESS_CUDNN_OF_KEYS(tensor) ? 1 : s->heads / s->kv_heads) *
           (tensor == TESS_CUDNN_LSE ? 1 : s->head_dim);
}

/* A slice's lse may be off 16 bytes. For documents, cuDNN sizes its sums by the stride of each
 * gradient, which would multiply them by the width of a fused row; and q, k and v are laid out like
 * their gradients, as is usual there. */
static bool is_staged(const tess_cudnn_graph *g, int tensor) {
    if (!g->backward || tensor == TESS_CUDNN_OUT || tensor == TESS_CUDNN_DOUT) return false;
    return g->packed || tensor == TESS_CUDNN_LSE;
}

static staging staging_of(const tess_cudnn_graph *g) {
    const tess_attention_shape *s = &g->shape;
    staging layout = {.end = tess_round_up(sizeof(tess_document_table), 256)};
    for (int i = 0; i < TESS_CUDNN_TENSORS; i++) {
        if (!is_staged(g, i)) continue;
        const int64_t numel = s->samples * positions_of(s, i) * s->kv_heads * group_width(s, i);
        layout.at[i] = layout.end;
        layout.end += tess_round_up(numel * (int64_t)tess_dtype_bytes(dtype_of(i)), 256);
    }
    return layout;
}

/* An upper bound on what cuDNN 9.19 asks for on an H100. */
static int64_t bytes_for(const tess_cudnn_graph *g) {
    const tess_attention_shape *s = &g->shape;
    const int64_t queries = tess_round_up(s->queries, TILE), keys = tess_round_up(s->keys, TILE);
    const int64_t dim = tess_round_up(s->head_dim, 64);
    const int64_t dq = g->deterministic ? 2 * queries * keys : 4 * queries * dim;
    const int64_t dk_and_dv = s->heads == s->kv_heads ? 0 : (g->packed ? 8 : 4) * keys * dim;
    const int64_t each_head = g->backward ? dq + dk_and_dv + 8 * queries : 0;
    return staging_of(g).end + SLACK_BYTES + s->samples * (s->heads * each_head + 2048);
}

static int64_t next_divisor(int64_t n, int64_t above) {
    do above--;
    while (n % above);
    return above;
}

/* The largest slice of `shape` that fits `room`, or else the smallest. Dense slices are equal, so
 * that one graph serves them all. */
static tess_cudnn_graph slice_of(const tess_fused *fused, const tess_attention_shape *shape,
                                 bool backward, bool packed, int64_t room) {
    tess_cudnn_graph g = {*shape, {0}, backward, backward && fused->deterministic, packed};
    tess_attention_shape *s = &g.shape;
    if (s->window >= s->keys) s->window = 0;
    while (s->samples > 1 && bytes_for(&g) > room) {
        s->samples = packed ? s->samples - 1 : next_divisor(shape->samples, s->samples);
    }
    while (s->kv_heads > 1 && bytes_for(&g) > room) {
        s->kv_heads = next_divisor(shape->kv_heads, s->kv_heads);
        s->heads = s->kv_heads * (shape->heads / shape->kv_heads);
    }
    return g;
}

static bool has_all_queries(const tess_attention_shape *s) {
    return s->queries == s->keys;
}

/* For documents of up to `longest` keys. Unused places cost time, so it has few to spare. If only
 * the last queries are planned, every graph has fewer queries than keys. */
static tess_cudnn_graph packed_slice(const tess_fused *fused, int64_t longest, bool backward,
                                     int64_t room) {
    tess_attention_shape s = fused->shape;
    const int64_t spare = !has_all_queries(&s);
    while (s.keys / LENGTH_RATIO >= tess_max(longest + spare, TILE)) s.keys /= LENGTH_RATIO;
    s.samples *= tess_max(s.queries / s.keys, 1) * (backward ? 1 : LENGTH_RATIO);
    s.samples = tess_min(s.samples, TESS_MOST_DOCUMENTS);
    s.queries = tess_min(s.queries, s.keys - spare);
    return slice_of(fused, &s, backward, true, room);
}

int64_t tess_fused_least_bytes(const tess_fused *fused) {
    const tess_cudnn_graph g = slice_of(fused, &fused->shape, true, true, 0);
    return bytes_for(&g);
}

/* Takes the caller's strides for the tensors that the pass uses in their places. */
static void set_strides(tess_cudnn_graph *g, const tess_pitched *tensors) {
    for (int i = 0; i < (g->backward ? TESS_CUDNN_TENSORS : TESS_CUDNN_DOUT); i++) {
        g->strides[i] =
            is_staged(g, i) ? g->shape.kv_heads * group_width(&g->shape, i) : tensors[i].stride;
    }
}

static tess_status prepare(const tess_fused *fused, const tess_cudnn_graph *g, int64_t *bytes) {
    TESS_TRY(tess_nn_gpu.prepare(fused->context, fused->cudnn, g, bytes));
    *bytes += staging_of(g).end;
    return TESS_OK;
}

/* Builds both passes for q, k and v in one row, which shows whether cuDNN has them. */
static tess_status try_graphs(tess_fused *fused, bool packed, int64_t room) {
    const tess_attention_shape *s = &fused->shape;
    tess_pitched tensors[TESS_CUDNN_TENSORS];
    for (int i = 0; i < TESS_CUDNN_TENSORS; i++) {
        const bool alone = i >= TESS_CUDNN_OUT && i <= TESS_CUDNN_DOUT;
        tensors[i].stride =
            alone ? s->kv_heads * group_width(s, i) : (s->heads + 2 * s->kv_heads) * s->head_dim;
    }
    for (int backward = 1; backward >= 0; backward--) {
        tess_cudnn_graph g = packed ? packed_slice(fused, s->keys, backward, room)
                                    : slice_of(fused, s, backward, false, room);
        int64_t bytes = 0;
        set_strides(&g, tensors);
        if (fused->cudnn) TESS_TRY(prepare(fused, &g, &bytes));
        fused->workspace_bytes = tess_max(fused->workspace_bytes, tess_max(bytes, bytes_for(&g)));
    }
    return TESS_OK;
}

tess_status tess_fused_plan(tess_fused *fused) {
    fused->workspace_bytes = tess_fused_least_bytes(fused);
    const int64_t room = tess_max(fused->workspace_bytes, TESS_FUSED_WORKSPACE_BYTES);
    TESS_TRY(try_graphs(fused, false, room));
    return fused->documents ? try_graphs(fused, true, room) : TESS_OK;
}

/* One call of tess_fused_run. */
typedef struct pass {
    const tess_fused *fused;
    tess_stream *stream;
    const tess_attention_args *args;
    tess_pitched tensors[TESS_CUDNN_TENSORS];
} pass;

/* A slice's rows in the tensors of the queries, and in those of the keys. */
typedef struct slice_rows {
    tess_span of[2];
} slice_rows;

static tess_status copy_rows(const pass *p, int tensor, tess_pitched to, tess_pitched from,
                             slice_rows rows, int64_t width) {
    const tess_span span = rows.of[TESS_CUDNN_OF_KEYS(tensor)];
    const tess_strided walk = {
        2, 0, 0, {span.end - span.begin, width}, {to.stride, 1}, {from.stride, 1}};
    const tess_copy_args copy = {to.data, from.data, dtype_of(tensor), dtype_of(tensor), walk};
    return tess_kernels(p->stream, TESS_MEMORY_DEVICE)->copy(p->stream, &copy);
}

static tess_pitched place_of(const pass *p, const tess_cudnn_graph *g, int tensor, int64_t row,
                             int64_t kv_head) {
    const tess_attention_shape *s = &p->args->shape;
    const int64_t head_step = tensor == TESS_CUDNN_LSE && !g->packed ? s->queries : 1;
    return tess_pitched_at(p->tensors[tensor], dtype_of(tensor), row,
                           kv_head * group_width(s, tensor) * head_step);
}

/* Runs the slice at `kv_head` of some samples, or of the documents that the table describes. */
static tess_status run_slice(const pass *p, const tess_cudnn_graph *g, slice_rows rows,
                             int64_t kv_head) {
    char *workspace = p->args->workspace;
    tess_document_table *table = p->args->workspace;
    const staging layout = staging_of(g);
    tess_cudnn_buffers buffers = {.workspace = workspace + layout.end,
                                  .query_lengths = table->query_lengths,
                                  .key_lengths = table->key_lengths};
    tess_pitched own[TESS_CUDNN_TENSORS], staged[TESS_CUDNN_TENSORS];
    for (int i = 0; i < TESS_CUDNN_TENSORS; i++) {
        own[i] = place_of(p, g, i, rows.of[TESS_CUDNN_OF_KEYS(i)].begin, kv_head);
        staged[i] = (tess_pitched){workspace + layout.at[i], g->strides[i]};
        const bool moves = layout.at[i] && (g->packed || (uintptr_t)own[i].data % 16);
        buffers.tensors[i] = moves ? staged[i].data : own[i].data;
        buffers.offsets[i] = table->offsets[i];
        if (!moves || i >= TESS_CUDNN_DQ) continue;
        if (!g->packed) own[i].stride = staged[i].stride; /* a dense slice's lse is contiguous */
        TESS_TRY(copy_rows(p, i, staged[i], own[i], rows, staged[i].stride));
    }
    TESS_TRY(tess_nn_gpu.run(p->stream, p->fused->cudnn, g, &buffers));
    for (int i = TESS_CUDNN_DQ; i < TESS_CUDNN_TENSORS && layout.at[i]; i++) {
        TESS_TRY(copy_rows(p, i, own[i], staged[i], rows, staged[i].stride));
    }
    return TESS_OK;
}

static tess_status run_slices(const pass *p, const tess_cudnn_graph *g, slice_rows rows) {
    int64_t bytes = 0;
    TESS_TRY(prepare(p->fused, g, &bytes));
    if (bytes > p->fused->workspace_bytes) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "cuDNN's attention needs a workspace of %" PRId64 " bytes, where %" PRId64
                         " were planned",
                         bytes, p->fused->workspace_bytes);
    }
    for (int64_t head = 0; head < p->args->shape.kv_heads; head += g->shape.kv_heads) {
        TESS_TRY(run_slice(p, g, rows, head));
    }
    return TESS_OK;
}

/* With no `starts`, each sample is a document. */
static int64_t start_of(const pass *p, const int32_t *starts, int64_t documents, int64_t i) {
    const tess_attention_shape *s = &p->args->shape;
    if (i >= documents) return s->samples * s->keys;
    return starts ? starts[i] : i * s->keys;
}

static tess_status run_documents(const pass *p, const int32_t *starts, int64_t documents) {
    const bool backward = p->args->backward;
    const int64_t lead = p->args->shape.keys - p->args->shape.queries;
    for (int64_t first = 0, count = 0; first < documents; first += count) {
        tess_cudnn_graph g = {0};
        for (count = 0; first + count < documents; count++) {
            const int64_t length = start_of(p, starts, documents, first + count + 1) -
                                   start_of(p, starts, documents, first + count);
            const tess_cudnn_graph next =
                count > 0 && length < g.shape.keys
                    ? g
                    : packed_slice(p->fused, length, backward, p->fused->workspace_bytes);
            if (count >= next.shape.samples) break;
            g = next;
        }
        set_strides(&g, p->tensors);
        /* Forward counts rows from the very first, so that its lse stays on 16 bytes. */
        const int64_t base = backward ? start_of(p, starts, documents, first) : 0;
        const int64_t end = start_of(p, starts, documents, first + count);
        tess_documents_args table = {p->args->workspace, .lead = (int32_t)(base ? 0 : lead)};
        for (int i = 0; i < TESS_CUDNN_TENSORS; i++) table.strides[i] = g.strides[i];
        for (int64_t i = 0; i <= TESS_MOST_DOCUMENTS; i++) {
            const int64_t row = start_of(p, starts, documents, first + tess_min(i, count));
            table.starts[i] = (int32_t)(row - base);
        }
        if (table.starts[count] == table.starts[0]) continue;
        TESS_TRY(tess_nn_gpu.documents(p->stream, &table));
        TESS_TRY(
            run_slices(p, &g, (slice_rows){{{tess_max(base - lead, 0), end - lead}, {base, end}}}));
    }
    return TESS_OK;
}

tess_status tess_fused_run(const tess_fused *fused, tess_stream *stream,
                           const tess_attention_args *args, const int32_t *starts,
                           int64_t documents) {
    const tess_attention_shape *s = &args->shape;
    const pass p = {fused,
                    stream,
                    args,
                    {args->q,
                     args->k,
                     args->v,
                     args->out,
                     {args->lse, s->heads},
                     args->dout,
                     args->dq,
                     args->dk,
                     args->dv}};
    for (int i = 0; i < (args->backward ? TESS_CUDNN_TENSORS : TESS_CUDNN_DOUT); i++) {
        const bool strided_well = i == TESS_CUDNN_LSE || p.tensors[i].stride % 8 == 0;
        if (strided_well && (uintptr_t)p.tensors[i].data % 16 == 0) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "the rows of attention's tensors must start on 16 bytes");
    }
    if (starts) return run_documents(&p, starts, documents);
    if (has_all_queries(&fused->shape) && has_all_queries(s) && s->keys < fused->shape.keys) {
        return run_documents(&p, NULL, s->samples);
    }
    tess_cudnn_graph g = slice_of(fused, s, args->backward, false, fused->workspace_bytes);
    set_strides(&g, p.tensors);
    for (int64_t sample = 0; sample < s->samples; sample += g.shape.samples) {
        const int64_t end = sample + g.shape.samples;
        const slice_rows rows = {
            {{sample * s->queries, end * s->queries}, {sample * s->keys, end * s->keys}}};
        TESS_TRY(run_slices(&p, &g, rows));
    }
    return TESS_OK;
}
