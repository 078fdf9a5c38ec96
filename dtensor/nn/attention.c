/* The attention layer. A row of the projection is this rank's queries, keys and values. */
#include "dtensor/nn/residual.h"
#include "dtensor/nn/rope.h"

#include <tessera/sdpa.h>

enum { Q, K, V };

typedef struct attention {
    tess_residual block;
    tess_nn_norm norms[2]; /* of Q and K */
    bool norms_cross_ranks;
    int64_t segments; /* of those sums: each KV head in exact mode, and otherwise 1 */
    int64_t sums;     /* their offset in scratch memory */
    tess_nn_rope rope;
    tess_sdpa *sdpa;         /* NULL on a rank without a query head */
    int64_t heads, kv_heads; /* on this rank */
    int64_t columns[3];
    tess_nn_buffer qk; /* as attention reads them: normed apart, or else the projection itself */
    tess_nn_buffer attended, attended_grad, projected_grad;
} attention;

static tess_status settle(tess_attention_opts *o, const tess_layer_setup *setup) {
    TESS_TRY(tess_reserved_check(o->reserved, "tess_attention_opts"));
    TESS_TRY(tess_nn_check_whole_input(setup));
    TESS_TRY(tess_nn_check_extent(o->heads, "heads"));
    if (!o->kv_heads) o->kv_heads = o->heads;
    if (!o->head_dim && setup->input_width % o->heads) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "%" PRId64 " heads do not divide the width of %" PRId64 "; set head_dim",
                         o->heads, setup->input_width);
    }
    if (!o->head_dim) o->head_dim = setup->input_width / o->heads;
    const tess_attention_shape all = {.heads = o->heads,
                                      .kv_heads = o->kv_heads,
                                      .head_dim = o->head_dim,
                                      .window = o->window,
                                      .scale = o->scale};
    TESS_TRY(tess_attention_check(&all));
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
        const int64_t heads = i == Q ? layer->heads : layer->kv_heads;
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

/* Each key that a query sees takes a product with it, and another with its value. */
static double multiply_adds(const tess_attention_opts *o, int64_t length) {
    const double reach = (double)(o->window ? tess_min(o->window, length) : length);
    const double behind = (reach - 1) * (1 - reach / (2 * (double)length)); /* on average */
    return 2 * (double)(o->heads * o->head_dim) * (1 + (o->causal ? 1 : 2) * behind);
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
    layer->heads = own_queries / o.head_dim;
    layer->kv_heads = own_keys / o.head_dim;
    layer->qk = block->projected;
    if (o.q_norm) TESS_TRY(declare_norms(layer, setup, &o, parts));
    layer->attended = tess_nn_reserve(setup, own_queries, TESS_NN_SAVED | TESS_NN_SPLIT);
    layer->attended_grad = tess_nn_reserve(setup, own_queries, TESS_NN_SPLIT);
    layer->projected_grad = tess_nn_reserve(setup, block->column.outputs, TESS_NN_SPLIT);
    TESS_TRY(tess_nn_rope_declare(&layer->rope, setup, o.rope, o.head_dim));
    setup->cost += multiply_adds(&o, setup->whole_length);
    const tess_sdpa_opts own =
        TESS_SDPA_OPTS(layer->heads, o.head_dim, layer->kv_heads, o.window, o.scale, o.causal);
    return layer->heads ? tess_layer_add_sdpa(setup, &own, &layer->sdpa) : TESS_OK;
}

/* Completes the norms' sums over a row that is spread over the ranks, in one all-reduce. With
 * several segments, that only passes each one's sums around, and they are then added in order. */
static tess_status sum_over_ranks(const attention *layer, const tess_layer_pass *pass,
                                  tess_nn_norm_args *args) {
    tess_norm_sums *sums = (tess_norm_sums *)((char *)pass->scratch + layer->sums);
    tess_group *group = tess_mesh_group(tess_tp_mesh(pass->tp));
    const int64_t tokens = pass->run->tokens,
                  floats = 2 * tokens * (int64_t)(sizeof *sums / sizeof(float));
    const int64_t own = pass->order ? layer->kv_heads : 1;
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

static tess_matrix from_column(const tess_layer_pass *pass, tess_nn_buffer buffer, int64_t column) {
    const tess_tensor all = tess_nn_rows(pass, buffer);
    const tess_pitched rows = tess_nn_pitched(&all, column);
    return (tess_matrix){rows.data, all.dtype, .row_stride = rows.stride};
}

static tess_status attend(const attention *layer, const tess_layer_pass *pass) {
    if (!layer->sdpa) return TESS_OK;
    const tess_sdpa_args args =
        TESS_SDPA_ARGS(.q = from_column(pass, layer->qk, 0),
                       .k = from_column(pass, layer->qk, layer->columns[K]),
                       .v = from_column(pass, layer->block.projected, layer->columns[V]),
                       .out = from_column(pass, layer->attended, 0),
                       .out_grad = from_column(pass, layer->attended_grad, 0),
                       .q_grad = from_column(pass, layer->projected_grad, 0),
                       .k_grad = from_column(pass, layer->projected_grad, layer->columns[K]),
                       .v_grad = from_column(pass, layer->projected_grad, layer->columns[V]));
    return tess_layer_sdpa(pass, layer->sdpa, &args);
}

static tess_status rotate(const attention *layer, const tess_layer_pass *pass,
                          const tess_tensor *rows, bool inverse) {
    const int64_t heads = layer->heads + layer->kv_heads;
    return tess_nn_rope_apply(&layer->rope, pass, rows, heads, inverse);
}

static tess_status forward(void *state, const tess_layer_pass *pass) {
    const attention *layer = state;
    const tess_tensor qk = tess_nn_rows(pass, layer->qk);
    const tess_tensor attended = tess_nn_rows(pass, layer->attended);
    TESS_TRY(tess_residual_column(&layer->block, pass));
    TESS_TRY(normalise(layer, pass, &qk, false));
    TESS_TRY(rotate(layer, pass, &qk, false));
    TESS_TRY(attend(layer, pass));
    return tess_residual_row(&layer->block, pass, &attended);
}

static tess_status backward(void *state, const tess_layer_pass *pass) {
    const attention *layer = state;
    const tess_tensor attended = tess_nn_rows(pass, layer->attended), *dy = NULL;
    const tess_tensor attended_grad = tess_nn_rows(pass, layer->attended_grad);
    const tess_tensor grad = tess_nn_rows(pass, layer->projected_grad);
    TESS_TRY(tess_residual_row_grad(&layer->block, pass, &dy));
    TESS_TRY(tess_nn_linear_backward(&layer->block.row, pass, &attended, dy, &attended_grad, 0));
    TESS_TRY(attend(layer, pass));
    if (!layer->sdpa) { /* the rank may still hold a copy of a KV head, which nothing has read */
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
