#include "model.h"

#include <stdlib.h>

const llama_kernels *llama_kernels_for(const llama_options *options) {
    if (options->device == LLAMA_CUDA) return llama_cuda_kernels();
    return llama_cpu_kernels(tess_cpu_best_isa());
}

static tess_status upload_rope_table(const llama_model *m) {
    const int64_t seq = m->parallel->sizes.seq;
    const size_t bytes = seq * m->config->head_dim * sizeof(float);
    float *table = malloc(bytes);
    if (!table) return FAIL(TESS_ERR_MEMORY, "out of memory");
    llama_config_rope_table(m->config, seq, table);
    const tess_status status = tess_op_upload(m->stream, m->buffers.rope_table, table, bytes);
    free(table);
    return status;
}

tess_status llama_model_create(llama_model *m, const llama_config *config,
                               const llama_parallel *parallel, const llama_kernels *kernels) {
    const llama_sizes *sizes = &parallel->sizes;
    tess_context *context = tess_mesh_context(parallel->mesh);
    *m = (llama_model){config,
                       parallel,
                       kernels,
                       context,
                       tess_context_stream(context),
                       .buffers.saved = calloc(config->layers, sizeof(llama_saved))};
    if (!m->buffers.saved) return FAIL(TESS_ERR_MEMORY, "out of memory");
    const int32_t threads = tess_context_threads(context);
    const int64_t bytes = llama_activations_place(&m->buffers, sizes, kernels, threads, NULL);
    TRY(tess_error_wrap(tess_memory_alloc(context, TESS_MEMORY_DEVICE, bytes, &m->memory),
                        "activations (--accumulate and --recompute make them smaller)"));
    llama_activations_place(&m->buffers, sizes, kernels, threads, m->memory);

    void *ids = NULL;
    const int64_t id_count = IDS_COUNT * sizes->step_tokens;
    TRY(tess_memory_alloc(context, TESS_MEMORY_PINNED, id_count * sizeof(int32_t), &ids));
    m->inputs = ids;
    m->targets = m->inputs + IDS_TARGET * sizes->step_tokens;
    for (int64_t i = 0; i < id_count; i++) m->inputs[i] = 0;
    return upload_rope_table(m);
}

void llama_model_release(llama_model *m) {
    if (m->context) {
        tess_memory_free(m->context, m->memory);
        tess_memory_free(m->context, m->inputs);
    }
    free(m->buffers.saved);
    *m = (llama_model){0};
}

tess_status llama_model_upload(llama_model *m) {
    const int64_t tokens = m->parallel->sizes.step_tokens;
    int32_t *learnt = m->inputs + IDS_LEARNT * tokens;
    for (int64_t i = 0; i < tokens; i++) {
        learnt[i] = m->inputs[i] == m->config->pad_token ? -1 : m->inputs[i];
    }
    return tess_op_copy(m->stream, m->buffers.ids, m->inputs, IDS_COUNT * tokens * sizeof(int32_t));
}

static tess_tensor ids(const llama_model *m, int kind, int64_t first, int64_t count) {
    int32_t *data = m->buffers.ids + kind * m->parallel->sizes.step_tokens + first;
    return (tess_tensor){data, TESS_I32, TESS_MEMORY_DEVICE, TESS_SHAPE(count)};
}

tess_tensor llama_model_targets(const llama_model *m, int64_t samples) {
    return ids(m, IDS_TARGET, 0, samples * m->parallel->sizes.seq);
}

/* One micro-batch on its way through the model. */
typedef struct pass {
    const llama_model *model;
    const llama_sizes *sizes;
    const llama_activations *buffers;
    const llama_kernels *kernels;
    tess_stream *stream;
    tess_tp *tp;
    tess_unit *unit; /* the one whose phase is running */
    int64_t first_token, tokens, outer_tokens;
    llama_attention_shape attention;
    bool learning;
} pass;

static pass begin_pass(const llama_model *m, llama_range samples, bool learning) {
    const llama_sizes *s = &m->parallel->sizes;
    return (pass){.model = m,
                  .sizes = s,
                  .buffers = &m->buffers,
                  .kernels = m->kernels,
                  .stream = m->stream,
                  .tp = m->parallel->tp,
                  .first_token = samples.first * s->seq,
                  .tokens = samples.count * s->seq,
                  .outer_tokens = tess_tp_tokens(m->parallel->tp, samples.count * s->seq, NULL),
                  .attention = {samples.count, s->seq, s->heads, s->kv_heads, s->head_dim},
                  .learning = learning};
}

static tess_status open_forward(pass *p, int64_t block) {
    p->unit = tess_fsdp_unit(p->model->parallel->fsdp, (int32_t)block);
    return p->learning ? tess_unit_pre_forward(p->unit) : tess_unit_enter(p->unit);
}

static tess_status close_forward(const pass *p) {
    return p->learning ? tess_unit_post_forward(p->unit) : tess_unit_leave(p->unit);
}

static tess_status open_backward(pass *p, int64_t block) {
    p->unit = tess_fsdp_unit(p->model->parallel->fsdp, (int32_t)block);
    return tess_unit_pre_backward(p->unit);
}

static tess_tensor matrix(const pass *p, void *data, int64_t rows, int64_t columns) {
    return (tess_tensor){data, p->sizes->dtype, TESS_MEMORY_DEVICE, TESS_SHAPE(rows, columns)};
}

static tess_tensor outer(const pass *p, void *data) {
    return matrix(p, data, p->outer_tokens, p->sizes->hidden);
}

static tess_tensor inner(const pass *p, void *data, int64_t width) {
    return matrix(p, data, p->tokens, width);
}

static tess_tensor some_rows(const pass *p, tess_tensor all, int64_t first, int64_t count) {
    const int64_t width = all.shape.dims[1];
    return matrix(p, (char *)all.data + first * width * tess_dtype_bytes(all.dtype), count, width);
}

static tess_tensor queries(const pass *p, void *data) {
    return inner(p, data, p->sizes->heads * p->sizes->head_dim);
}

static tess_tensor qkv(const pass *p, void *data) {
    return inner(p, data, (p->sizes->heads + 2 * p->sizes->kv_heads) * p->sizes->head_dim);
}

/* The layers below take a parameter by its position in the open unit. The head alone is `local`:
 * it communicates once for all its chunks of tokens. */

static bool is_row(int param) {
    return param == ATTENTION_OUTPUT || param == DOWN;
}

static bool in_head(const pass *p) {
    return p->unit == tess_fsdp_unit(p->model->parallel->fsdp, (int32_t)p->sizes->layers + 1);
}

static tess_status linear(const pass *p, int param, tess_tensor x, tess_tensor y) {
    tess_view weight;
    TRY(tess_param_value(tess_unit_param(p->unit, param), &weight));
    const tess_tp_linear args =
        TESS_TP_LINEAR(.weight = weight.object, .input = &x, .output = {&y}, .local = in_head(p));
    return is_row(param) ? tess_tp_row_forward(p->tp, &args) : tess_tp_column_forward(p->tp, &args);
}

static tess_status linear_backward(const pass *p, int param, tess_tensor x, tess_tensor dy,
                                   tess_tensor dx) {
    tess_view weight, grad;
    TRY(tess_param_value(tess_unit_param(p->unit, param), &weight));
    TRY(tess_param_grad(tess_unit_param(p->unit, param), &grad));
    const tess_tp_linear args =
        TESS_TP_LINEAR(.weight = weight.object, .input = &x, .output_grad = &dy,
                       .input_grad = {&dx}, .weight_grad = {&grad.local, grad.accumulate},
                       .local = in_head(p));
    if (is_row(param)) return tess_tp_row_backward(p->tp, &args);
    return tess_tp_column_backward(p->tp, &args);
}

/* Leaves the norm of `stream` in `normed`. If `before` is not NULL, `stream` first becomes
 * before + delta: each residual connection waits for the next norm, and shares its pass. */
static tess_status norm(const pass *p, int param, void *stream, const void *before) {
    tess_view weight;
    TRY(tess_param_value(tess_unit_param(p->unit, param), &weight));
    const llama_norm_args args = {.dtype = p->sizes->dtype,
                                  .eps = (float)p->model->config->norm_eps,
                                  .rows = p->outer_tokens,
                                  .width = p->sizes->hidden,
                                  .x = before ? before : stream,
                                  .delta = before ? p->buffers->delta : NULL,
                                  .weight = weight.local.data,
                                  .sum = stream,
                                  .y = p->buffers->normed};
    return p->kernels->norm(p->stream, &args);
}

/* Takes the gradient of `normed` from `delta`, and adds to `stream_grad`, which the head starts. */
static tess_status norm_backward(const pass *p, int param, const void *stream) {
    tess_view weight, grad;
    TRY(tess_param_value(tess_unit_param(p->unit, param), &weight));
    TRY(tess_param_grad(tess_unit_param(p->unit, param), &grad));
    const llama_norm_backward_args args = {.dtype = p->sizes->dtype,
                                           .eps = (float)p->model->config->norm_eps,
                                           .rows = p->outer_tokens,
                                           .width = p->sizes->hidden,
                                           .h = stream,
                                           .dy = p->buffers->delta,
                                           .weight = weight.local.data,
                                           .dh = p->buffers->stream_grad,
                                           .dweight = grad.local.data,
                                           .accumulate_dh = !in_head(p),
                                           .accumulate_dweight = grad.accumulate,
                                           .workspace = p->buffers->workspace};
    return p->kernels->norm_backward(p->stream, &args);
}

static tess_status rope(const pass *p, void *data, bool inverse) {
    const llama_rope_args args = {p->sizes->dtype, inverse, p->attention, p->buffers->rope_table,
                                  data};
    return p->kernels->rope(p->stream, &args);
}

static llama_attention_args attention_args(const pass *p, const llama_saved *saved) {
    return (llama_attention_args){.dtype = p->sizes->dtype,
                                  .shape = p->attention,
                                  .qkv = saved->qkv,
                                  .out = saved->attended,
                                  .lse = saved->lse,
                                  .dout = p->buffers->inner[0],
                                  .dqkv = p->buffers->inner[1],
                                  .workspace = p->buffers->workspace};
}

static llama_swiglu_args swiglu_args(const pass *p, const llama_saved *saved, void *y) {
    return (llama_swiglu_args){p->sizes->dtype, p->tokens, p->sizes->ffn, saved->gate_up, y};
}

/* A layer up to SwiGLU, whose output it leaves in inner[0]. This is all that recomputing needs. */
static tess_status layer_body(const pass *p, const llama_saved *saved, const void *before) {
    const tess_tensor normed = outer(p, p->buffers->normed), delta = outer(p, p->buffers->delta);
    const llama_attention_args attention = attention_args(p, saved);
    const llama_swiglu_args swiglu = swiglu_args(p, saved, p->buffers->inner[0]);
    TRY(norm(p, ATTENTION_NORM, saved->input, before));
    TRY(linear(p, QKV, normed, qkv(p, saved->qkv)));
    TRY(rope(p, saved->qkv, false));
    TRY(p->kernels->attention(p->stream, &attention));
    TRY(linear(p, ATTENTION_OUTPUT, queries(p, saved->attended), delta));
    TRY(norm(p, MLP_NORM, saved->middle, saved->input));
    TRY(linear(p, GATE_UP, normed, inner(p, saved->gate_up, 2 * p->sizes->ffn)));
    return p->kernels->swiglu(p->stream, &swiglu);
}

static tess_status layer_backward(const pass *p, const llama_saved *saved) {
    const llama_activations *b = p->buffers;
    const int64_t ffn = p->sizes->ffn;
    const tess_tensor normed = outer(p, b->normed), normed_grad = outer(p, b->delta);
    const tess_tensor stream_grad = outer(p, b->stream_grad);
    const llama_attention_args attention = attention_args(p, saved);
    const llama_swiglu_args swiglu = swiglu_args(p, saved, b->inner[0]);
    const llama_swiglu_args swiglu_grad = swiglu_args(p, saved, b->inner[1]);

    if (p->sizes->recompute) {
        TRY(layer_body(p, saved, NULL));
    } else {
        TRY(norm(p, MLP_NORM, saved->middle, NULL));
        TRY(p->kernels->swiglu(p->stream, &swiglu));
    }
    TRY(linear_backward(p, DOWN, inner(p, b->inner[0], ffn), stream_grad,
                        inner(p, b->inner[1], ffn)));
    TRY(p->kernels->swiglu_backward(p->stream, &swiglu_grad));
    TRY(linear_backward(p, GATE_UP, normed, inner(p, saved->gate_up, 2 * ffn), normed_grad));
    TRY(norm_backward(p, MLP_NORM, saved->middle));

    TRY(linear_backward(p, ATTENTION_OUTPUT, queries(p, saved->attended), stream_grad,
                        queries(p, b->inner[0])));
    TRY(p->kernels->attention_backward(p->stream, &attention));
    TRY(rope(p, b->inner[1], true));
    TRY(norm(p, ATTENTION_NORM, saved->input, NULL));
    TRY(linear_backward(p, QKV, normed, qkv(p, b->inner[1]), normed_grad));
    return norm_backward(p, ATTENTION_NORM, saved->input);
}

static tess_status embed(const pass *p) {
    const tess_tensor inputs = ids(p->model, IDS_INPUT, p->first_token, p->tokens);
    const tess_tensor stream = outer(p, p->buffers->saved[0].input);
    tess_view table;
    TRY(tess_param_value(tess_unit_param(p->unit, EMBEDDING_TABLE), &table));
    return tess_tp_embedding_forward(p->tp, table.object, &inputs, &stream);
}

static tess_status embed_backward(const pass *p) {
    const tess_tensor inputs = ids(p->model, IDS_LEARNT, p->first_token, p->tokens);
    const tess_tensor stream_grad = outer(p, p->buffers->stream_grad);
    tess_view grad; /* has the table's layout, so the table need not be gathered */
    TRY(tess_param_grad(tess_unit_param(p->unit, EMBEDDING_TABLE), &grad));
    return tess_tp_embedding_backward(p->tp, grad.object, &inputs, &stream_grad,
                                      (tess_tp_result){&grad.local, grad.accumulate});
}

/* Runs up to the head's norm, and leaves the head's forward phase running. */
static tess_status forward(pass *p) {
    const llama_activations *b = p->buffers;
    TRY(open_forward(p, 0));
    TRY(embed(p));
    TRY(close_forward(p));
    const void *before = NULL;
    for (int64_t layer = 0; layer < p->sizes->layers; layer++) {
        TRY(open_forward(p, 1 + layer));
        TRY(layer_body(p, &b->saved[layer], before));
        TRY(linear(p, DOWN, inner(p, b->inner[0], p->sizes->ffn), outer(p, b->delta)));
        TRY(close_forward(p));
        before = b->saved[layer].middle;
    }
    TRY(open_forward(p, 1 + p->sizes->layers));
    return norm(p, HEAD_NORM, b->output, before);
}

/* Logits are the largest activation by far, so they exist for a chunk of tokens at a time, and turn
 * into their own gradient. When learning, this leaves the gradient of `normed` in `delta`. */
static tess_status head_loss(const pass *p) {
    const tess_tensor normed = outer(p, p->buffers->normed), grad = outer(p, p->buffers->delta);
    tess_tensor x, dx;
    TRY(tess_tp_gather(p->tp, &normed, p->tokens, &x));
    TRY(tess_tp_terms(p->tp, &grad, p->tokens, &dx));
    for (int64_t first = 0; first < p->tokens; first += p->sizes->logit_tokens) {
        const int64_t count = min64(p->sizes->logit_tokens, p->tokens - first);
        const tess_tensor logits = matrix(p, p->buffers->logits, count, p->sizes->vocab);
        const tess_tensor targets = ids(p->model, IDS_TARGET, p->first_token + first, count);
        TRY(linear(p, HEAD_OUTPUT, some_rows(p, x, first, count), logits));
        TRY(tess_tp_cross_entropy(p->model->parallel->loss, &logits, &targets,
                                  p->learning ? &logits : NULL));
        if (!p->learning) continue;
        TRY(linear_backward(p, HEAD_OUTPUT, some_rows(p, x, first, count), logits,
                            some_rows(p, dx, first, count)));
    }
    return p->learning ? tess_tp_reduce(p->tp, &grad, p->tokens) : TESS_OK;
}

tess_status llama_model_learn(llama_model *model, llama_range samples) {
    pass p = begin_pass(model, samples, true);
    TRY(forward(&p));
    TRY(close_forward(&p));

    TRY(open_backward(&p, 1 + p.sizes->layers));
    TRY(head_loss(&p));
    TRY(norm_backward(&p, HEAD_NORM, p.buffers->output));
    TRY(tess_unit_post_backward(p.unit));
    for (int64_t layer = p.sizes->layers - 1; layer >= 0; layer--) {
        TRY(open_backward(&p, 1 + layer));
        TRY(layer_backward(&p, &p.buffers->saved[layer]));
        TRY(tess_unit_post_backward(p.unit));
    }
    TRY(open_backward(&p, 0));
    TRY(embed_backward(&p));
    TRY(tess_unit_post_backward(p.unit));
    return tess_fsdp_end_backward(model->parallel->fsdp);
}

tess_status llama_model_evaluate(llama_model *model, llama_range samples) {
    pass p = begin_pass(model, samples, false);
    TRY(forward(&p));
    TRY(head_loss(&p));
    return close_forward(&p);
}

tess_status llama_model_predict(llama_model *model, int64_t samples, int64_t position) {
    pass p = begin_pass(model, (llama_range){0, samples}, false);
    TRY(forward(&p));
    const tess_tensor normed = outer(&p, p.buffers->normed);
    tess_tensor x;
    TRY(tess_tp_gather(p.tp, &normed, p.tokens, &x));
    if (samples > 0) {
        TRY(linear(&p, HEAD_OUTPUT, some_rows(&p, x, position, 1),
                   matrix(&p, p.buffers->logits, 1, p.sizes->vocab)));
    }
    return close_forward(&p);
}
