/* The attention layer. A row of the projection is this rank's queries, keys and values. */
#include "dtensor/nn/residual.h"
#include "dtensor/nn/rope.h"

#include <math.h>

enum { Q, K, V };

typedef struct attention {
    tess_residual block;
    tess_nn_norm norms[2]; /* of Q and K */
    bool norms_cross_ranks;
    int64_t segments; /* of those sums: each KV head in exact mode, and otherwise 1 */
    int64_t sums;     /* their offset in scratch memory */
    tess_nn_rope rope;
    tess_attention *path; /* NULL on a rank without a query head */
    tess_attention_shape shape;
    int64_t columns[3];
    tess_nn_buffer qk; /* as attention reads them: normed apart, or else the projection itself */
    tess_nn_buffer attended, attended_grad, projected_grad;
    int64_t lse; /* its offset in saved memory */
} attention;

static tess_status settle(tess_attention_opts *o, const tess_layer_setup *setup) {
    TESS_TRY(tess_reserved_check(o->reserved, "tess_attention_opts"));
    TESS_TRY(tess_nn_check_whole_input(setup));
    TESS_TRY(tess_nn_check_extent(o->heads, "heads"));
    if (!o->kv_heads) o->kv_heads = o->heads;
    if (o->kv_heads < 0 || o->heads % o->kv_heads) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%" PRId64 " kv_heads do not divide %" PRId64 " heads",
                         o->kv_heads, o->heads);
    }
    if (!o->head_dim && setup->input_width % o->heads) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "%" PRId64 " heads do not divide the width of %" PRId64 "; set head_dim",
                         o->heads, setup->input_width);
    }
    if (!o->head_dim) o->head_dim = setup->input_width / o->heads;
    TESS_TRY(tess_nn_check_extent(o->head_dim, "head_dim"));
    TESS_TRY(tess_nn_check_extent(o->heads * o->head_dim, "heads * head_dim"));
    if (!o->scale) o->scale = 1 / sqrt((double)o->head_dim);
    if (!isfinite(o->scale)) return TESS_FAIL(TESS_ERR_ARGUMENT, "scale is %g", o->scale);
    if (o->window < 0) return TESS_FAIL(TESS_ERR_ARGUMENT, "window is %" PRId64, o->window);
    if (!o->q_norm == !o->k_norm) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "q_norm and k_norm go together");
}

static tess_status note_kv_heads(tess_nn_site *site, int64_t kv_heads) {
    for (int64_t other = kv_heads, rest; other; site->kv_heads = other, other = rest) {
        rest = site->kv_heads % other;
    }
    if (!site->exact || kv_heads % site->tp_size == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "exact mode needs a TP size that divides the %" PRId64
                     " KV heads, not %d: ranks that share one would cut its sums",
                     kv_heads, site->tp_size);
}

/* Each norm's weight is cut like its part of the projection. */
static tess_status declare_wide_norm(tess_nn_norm *norm, tess_layer_setup *setup,
                                     const tess_norm_opts *opts, tess_part part) {
    part.name = NULL;
    const tess_layer_param weight = {
        .shape = TESS_SHAPE(part.size), .style = TESS_TP_COLUMN, .part_count = 1, .parts = &part};
    TESS_TRY(tess_nn_norm_declare_split(norm, setup, opts, weight, 1));
    if (norm->args.centred) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "a norm across all heads must be an RMSNorm");
    }
    const tess_nn_site *site = tess_nn_site_of(setup);
    const tess_shape mesh = TESS_SHAPE(site->tp_size);
    const int64_t rank = site->tp_rank;
    tess_box box = {0};
    TESS_TRY(tess_layout_shard(tess_tp_plan_layout(site->params[site->param_count - 1].plan, 0),
                               &mesh, &rank, NULL, &box, NULL));
    norm->args.share = 1 / (float)tess_max(box.replicas, 1);
    return TESS_OK;
}

static tess_status declare_norms(attention *layer, tess_layer_setup *setup,
                                 const tess_attention_opts *o, const tess_part *parts) {
    const tess_norm_opts *const opts[] = {o->q_norm, o->k_norm};
    const tess_layer_param weight = {.shape = TESS_SHAPE(o->head_dim), .style = TESS_TP_SHARED};
    for (int i = Q; i <= K; i++) {
        const int64_t heads = i == Q ? layer->shape.heads : layer->shape.kv_heads;
        TESS_TRY(o->norm_all_heads
                     ? declare_wide_norm(&layer->norms[i], setup, opts[i], parts[i])
                     : tess_nn_norm_declare_split(&layer->norms[i], setup, opts[i], weight, heads));
    }
    layer->qk = tess_nn_reserve(setup, layer->columns[V], TESS_NN_SAVED | TESS_NN_SPLIT);
    tess_nn_site *site = tess_nn_site_of(setup);
    layer->norms_cross_ranks = o->norm_all_heads && (site->tp_size > 1 || site->exact);
    layer->segments = site->exact ? o->kv_heads : 1;
    if (!layer->norms_cross_ranks) return TESS_OK;
    const int64_t bytes = 2 * layer->segments * (int64_t)sizeof(tess_norm_sums);
    const int64_t received = 2 * (bytes - bytes / site->tp_size);
    layer->sums = tess_nn_take(&setup->scratch_bytes, setup->samples * setup->length * bytes);
    site->traffic[TESS_NN_FORWARD].other_bytes += received;
    site->traffic[TESS_NN_BACKWARD].other_bytes += received;
    return TESS_OK;
}

static tess_status declare_path(attention *layer, tess_layer_setup *setup) {
    if (layer->shape.heads == 0) return TESS_OK;
    const tess_nn_site *site = tess_nn_site_of(setup);
    const tess_attention_request request = {layer->shape,    setup->device,        site->threads,
                                            site->documents, site->fast_attention, site->exact};
    tess_nn_shared *shared = NULL;
    TESS_TRY(tess_nn_share(setup, tess_digest_bytes(1, &request, sizeof request), &shared));
    if (!shared->attention) {
        TESS_TRY(tess_attention_create(setup->context, &request, &shared->attention));
    }
    layer->path = shared->attention;
    tess_nn_need_workspace(setup, tess_attention_workspace_bytes(layer->path));
    const int64_t rows = setup->samples * setup->length * layer->shape.heads;
    layer->lse = tess_nn_take(&setup->saved_bytes, rows * (int64_t)sizeof(float));
    return TESS_OK;
}

/* Cuts fall between heads, and query heads stay with their KV head. With more ranks than KV heads,
 * the ranks that share one each hold a copy of it. */
static tess_status declare(void *state, const void *given, tess_layer_setup *setup) {
    attention *layer = state;
    tess_attention_opts o;
    TESS_TRY(TESS_IMPORT(tess_attention_opts, &o, given));
    TESS_TRY(settle(&o, setup));
    TESS_TRY(note_kv_heads(tess_nn_site_of(setup), o.kv_heads));
    const int32_t groups = (int32_t)o.kv_heads;
    const int64_t queries = o.heads * o.head_dim, keys = o.kv_heads * o.head_dim;
    const tess_part parts[] = {{o.q_part, queries, o.head_dim, groups, false},
                               {o.k_part, keys, o.head_dim, groups, true},
                               {o.v_part, keys, o.head_dim, groups, true}};
    const tess_part heads = {NULL, queries, o.head_dim, groups, false};
    const tess_nn_linear_spec qkv = {.name = o.qkv,
                                     .outputs = queries + 2 * keys,
                                     .style =
                                         o.transposed ? TESS_TP_COLUMN_TRANSPOSED : TESS_TP_COLUMN,
                                     .bias = o.qkv_bias,
                                     .part_count = 3,
                                     .parts = parts};
    const tess_nn_linear_spec output = {.name = o.output,
                                        .inputs = queries,
                                        .style =
                                            o.transposed ? TESS_TP_ROW_TRANSPOSED : TESS_TP_ROW,
                                        .bias = o.output_bias,
                                        .part_count = 1,
                                        .parts = &heads};
    tess_residual *block = &layer->block;
    TESS_TRY(tess_residual_declare_column(block, setup, o.pre_norm, qkv));
    TESS_TRY(tess_residual_declare_row(block, setup, o.post_norm, o.residual_scale, output));

    const int64_t own_queries = block->row.inputs;
    const int64_t own_keys = (block->column.outputs - own_queries) / 2;
    layer->columns[K] = own_queries;
    layer->columns[V] = own_queries + own_keys;
    layer->shape = (tess_attention_shape){.dtype = setup->dtype,
                                          .causal = o.causal != 0,
                                          .samples = setup->samples,
                                          .queries = setup->length,
                                          .keys = setup->length,
                                          .heads = own_queries / o.head_dim,
                                          .kv_heads = own_keys / o.head_dim,
                                          .head_dim = o.head_dim,
                                          .window = o.window < setup->length ? o.window : 0,
                                          .scale = o.scale};
    layer->qk = block->projected;
    if (o.q_norm) TESS_TRY(declare_norms(layer, setup, &o, parts));
    layer->attended = tess_nn_reserve(setup, own_queries, TESS_NN_SAVED | TESS_NN_SPLIT);
    layer->attended_grad = tess_nn_reserve(setup, own_queries, TESS_NN_SPLIT);
    layer->projected_grad = tess_nn_reserve(setup, block->column.outputs, TESS_NN_SPLIT);
    TESS_TRY(tess_nn_rope_declare(&layer->rope, setup, o.rope, o.head_dim));
    return declare_path(layer, setup);
}

/* Completes the norms' sums over a row that is spread over the ranks, in one all-reduce. With
 * several segments, that only passes each one's sums around, and they are then added in order. */
static tess_status sum_over_ranks(const attention *layer, const tess_layer_pass *pass,
                                  tess_nn_norm_args *args) {
    tess_norm_sums *sums = (tess_norm_sums *)((char *)pass->scratch + layer->sums);
    tess_group *group = tess_mesh_group(tess_tp_mesh(pass->tp));
    const int64_t tokens = pass->run->tokens,
                  floats = 2 * tokens * (int64_t)(sizeof *sums / sizeof(float));
    const int64_t own = pass->order ? layer->shape.kv_heads : 1;
    const int64_t first = pass->order ? tess_group_rank(group) * own : 0;
    if (pass->order)
        TESS_TRY(tess_op_fill(pass->stream, sums, TESS_F32, layer->segments * floats, 0));
    for (int64_t i = 0; i < 2 * own; i++) {
        args[i % 2].sums = sums + i % 2 * tokens;
        tess_nn_norm_args one = args[i % 2];
        one.width /= own;
        one.x = tess_pitched_at(one.x, one.dtype, 0, i / 2 * one.width);
        one.dy = tess_pitched_at(one.dy, one.dtype, 0, i / 2 * one.width);
        one.weight = tess_element(one.weight, one.dtype, i / 2 * one.width);
        one.sums = sums + (2 * first + i) * tokens;
        TESS_TRY(pass->run->kernels->norm_sums(pass->stream, &one));
    }
    TESS_TRY(tess_group_all_reduce(group, pass->stream, sums, sums, layer->segments * floats,
                                   TESS_F32, TESS_SUM));
    for (int64_t i = 1; i < layer->segments; i++) {
        TESS_TRY(
            tess_op_add(pass->stream, sums, TESS_F32, sums + 2 * i * tokens, TESS_F32, floats, 1));
    }
    return TESS_OK;
}

/* Forward writes `rows`. Backward turns `rows` from the gradient of that into the projection's. */
static tess_status normalise(const attention *layer, const tess_layer_pass *pass,
                             const tess_tensor *rows, bool backward) {
    if (!layer->norms[Q].present) return TESS_OK;
    const tess_tensor projected = tess_nn_rows(pass, layer->block.projected);
    tess_nn_norm_args args[2];
    for (int i = Q; i <= K; i++) {
        const int64_t column = layer->columns[i];
        args[i] = tess_nn_norm_of(&layer->norms[i], pass, tess_nn_pitched(&projected, column));
        if (backward) args[i].dy = args[i].dx = tess_nn_pitched(rows, column);
        if (!backward) args[i].y = tess_nn_pitched(rows, column);
    }
    if (layer->norms_cross_ranks) TESS_TRY(sum_over_ranks(layer, pass, args));
    for (int i = Q; i <= K; i++) {
        TESS_TRY(backward ? tess_nn_norm_differentiate(&layer->norms[i], pass, args[i])
                          : pass->run->kernels->norm(pass->stream, &args[i]));
    }
    return TESS_OK;
}

static tess_status attend(const attention *layer, const tess_layer_pass *pass, bool backward) {
    if (!layer->path || pass->samples == 0) return TESS_OK;
    const tess_tensor qk = tess_nn_rows(pass, layer->qk);
    const tess_tensor projected = tess_nn_rows(pass, layer->block.projected);
    const tess_tensor out = tess_nn_rows(pass, layer->attended);
    const tess_tensor dout = tess_nn_rows(pass, layer->attended_grad);
    const tess_tensor grad = tess_nn_rows(pass, layer->projected_grad);
    tess_attention_args args = {.shape = layer->shape,
                                .backward = backward,
                                .order = pass->order,
                                .q = tess_nn_pitched(&qk, 0),
                                .k = tess_nn_pitched(&qk, layer->columns[K]),
                                .v = tess_nn_pitched(&projected, layer->columns[V]),
                                .out = tess_nn_pitched(&out, 0),
                                .dout = tess_nn_pitched(&dout, 0),
                                .dq = tess_nn_pitched(&grad, 0),
                                .dk = tess_nn_pitched(&grad, layer->columns[K]),
                                .dv = tess_nn_pitched(&grad, layer->columns[V]),
                                .lse = (float *)((char *)pass->saved + layer->lse),
                                .workspace = pass->run->workspace};
    args.shape.samples = pass->samples;
    args.shape.queries = args.shape.keys = pass->length;
    return tess_attention_run(layer->path, pass->stream, &args, pass->document_starts,
                              pass->document_count);
}

static tess_status rotate(const attention *layer, const tess_layer_pass *pass,
                          const tess_tensor *rows, bool inverse) {
    const int64_t heads = layer->shape.heads + layer->shape.kv_heads;
    return tess_nn_rope_apply(&layer->rope, pass, rows, heads, inverse);
}

static tess_status forward(void *state, const tess_layer_pass *pass) {
    const attention *layer = state;
    const tess_tensor qk = tess_nn_rows(pass, layer->qk);
    const tess_tensor attended = tess_nn_rows(pass, layer->attended);
    TESS_TRY(tess_residual_column(&layer->block, pass));
    TESS_TRY(normalise(layer, pass, &qk, false));
    TESS_TRY(rotate(layer, pass, &qk, false));
    TESS_TRY(attend(layer, pass, false));
    return tess_residual_row(&layer->block, pass, &attended);
}

static tess_status backward(void *state, const tess_layer_pass *pass) {
    const attention *layer = state;
    const tess_tensor attended = tess_nn_rows(pass, layer->attended), *dy = NULL;
    const tess_tensor attended_grad = tess_nn_rows(pass, layer->attended_grad);
    const tess_tensor grad = tess_nn_rows(pass, layer->projected_grad);
    TESS_TRY(tess_residual_row_grad(&layer->block, pass, &dy));
    TESS_TRY(tess_nn_linear_backward(&layer->block.row, pass, &attended, dy, &attended_grad, 0));
    TESS_TRY(attend(layer, pass, true));
    if (!layer->path) { /* the rank may still hold a copy of a KV head, which nothing has read */
        const tess_tensor all = tess_nn_with_padding(grad);
        TESS_TRY(tess_op_fill(pass->stream, all.data, all.dtype, tess_shape_numel(&all.shape), 0));
    }
    TESS_TRY(rotate(layer, pass, &grad, true));
    TESS_TRY(normalise(layer, pass, &grad, true));
    return tess_residual_column_backward(&layer->block, pass, &grad);
}

const tess_layer_ops *tess_attention_layer(void) {
    static const tess_layer_ops ops = TESS_LAYER_OPS(sizeof(attention), declare, forward, backward);
    return &ops;
}
