#include "dtensor/nn/lora.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* `name` is the full name of a weight, and `parts` say how the side that is cut is cut. */
static tess_status add_pair(tess_lora *lora, tess_layer_setup *setup, const char *name,
                            tess_shape shape, const tess_part *parts, int32_t part_count) {
    tess_nn_site *site = tess_nn_site_of(setup);
    tess_part unnamed[TESS_LORA_MAX_PAIRS];
    for (int32_t i = 0; i < part_count; i++) {
        unnamed[i] = parts[i];
        unnamed[i].name = NULL;
    }
    tess_layer_param a = {.name = "lora_A.weight",
                          .shape = TESS_SHAPE(lora->rank, shape.dims[1]),
                          .style = TESS_TP_SEQUENCE,
                          .deviation = 1 / sqrt(3.0 * (double)shape.dims[1])}; /* as PEFT's */
    tess_layer_param b = {.name = "lora_B.weight",
                          .shape = TESS_SHAPE(shape.dims[0], lora->rank),
                          .style = TESS_TP_SEQUENCE};
    tess_layer_param *cut = lora->is_row ? &a : &b;
    if (!lora->whole) cut->style = lora->is_row ? TESS_TP_ROW : TESS_TP_COLUMN;
    cut->part_count = part_count;
    cut->parts = part_count ? unnamed : NULL;

    const char *start = name + strlen(site->scope) + (*site->scope != 0);
    char *module = NULL;
    TESS_TRY(tess_string_format(&module, "%.*s", (int)(strrchr(start, '.') - start), start));
    site->declaring_adapters = true;
    tess_status status = tess_nn_add_param(setup, module, a, &lora->pairs[lora->count].a, NULL);
    if (status == TESS_OK) {
        status = tess_nn_add_param(setup, module, b, &lora->pairs[lora->count].b, NULL);
    }
    site->declaring_adapters = false;
    lora->count++;
    free(module);
    return status;
}

static tess_status add_pairs(tess_lora *lora, tess_layer_setup *setup, tess_nn_param weight,
                             int64_t inputs) {
    tess_nn_site *site = tess_nn_site_of(setup);
    const tess_layout *layout = tess_tp_plan_layout(weight.plan, 0);
    const bool transposed =
        weight.style == TESS_TP_COLUMN_TRANSPOSED || weight.style == TESS_TP_ROW_TRANSPOSED;
    tess_shape shape = TESS_SHAPE(layout->shape.dims[transposed], layout->shape.dims[!transposed]);
    if (layout->part_count == 0 || !layout->parts[0].name) {
        if (!tess_patterns_select(&site->lora_targets, weight.name)) return TESS_OK;
        lora->pairs[0].count = tess_shape_numel(&weight.local) / tess_max(inputs, 1);
        if (lora->is_row) lora->pairs[0].count = shape.dims[0];
        return add_pair(lora, setup, weight.name, shape, layout->parts, layout->part_count);
    }
    const tess_shape mesh = TESS_SHAPE(site->tp_size);
    const int64_t rank = site->tp_rank;
    tess_box boxes[TESS_LORA_MAX_PAIRS];
    int32_t box_count = 0;
    TESS_TRY(tess_layout_shard(layout, &mesh, &rank, NULL, boxes, &box_count));
    int64_t first = 0;
    for (int32_t i = 0, box = 0; i < layout->part_count; i++) {
        const tess_part *part = &layout->parts[i];
        const bool held = box < box_count && boxes[box].part == i;
        const int64_t count = held ? boxes[box++].size[transposed] : 0;
        if (tess_patterns_select(&site->lora_targets, part->name)) {
            lora->pairs[lora->count].first = first;
            lora->pairs[lora->count].count = count;
            shape.dims[0] = part->size;
            TESS_TRY(add_pair(lora, setup, part->name, shape, part, 1));
        }
        first += count;
    }
    return TESS_OK;
}

tess_status tess_lora_declare(tess_lora *lora, tess_layer_setup *setup, int32_t weight, bool is_row,
                              int64_t inputs) {
    const tess_nn_site *site = tess_nn_site_of(setup);
    if (!site->lora_rank) return TESS_OK;
    const tess_nn_param param = site->params[site->first_param + weight];
    *lora = (tess_lora){.is_row = is_row,
                        .whole = param.style == TESS_TP_SEQUENCE,
                        .rank = site->lora_rank,
                        .stride = tess_nn_stride(site->lora_rank, setup->dtype),
                        .scale = (float)(site->lora_alpha / (double)site->lora_rank)};
    TESS_TRY(add_pairs(lora, setup, param, inputs));
    if (lora->count == 0) return TESS_OK;
    const int64_t width = lora->count * lora->stride;
    const bool is_column = !is_row && !lora->whole;
    lora->h = tess_nn_reserve(setup, width, TESS_NN_SAVED | (is_column ? TESS_NN_SPLIT : 0));
    lora->h_grad = tess_nn_reserve(setup, width, is_row ? TESS_NN_SPLIT : 0);
    lora->passing = tess_nn_reserve(setup, width, 0);
    if (is_row) tess_nn_count_row(setup, width, TESS_NN_FORWARD, false);
    if (is_column) tess_nn_count_column(setup, width, false, false);
    return TESS_OK;
}

typedef struct operand {
    tess_matrix matrix;
    int64_t rows, columns;
} operand;

static operand columns_of(const tess_tensor *rows, int64_t first, int64_t count) {
    const tess_pitched at = tess_nn_pitched(rows, first);
    return (operand){{at.data, rows->dtype, 0, at.stride, 0}, rows->shape.dims[0], count};
}

static operand all_of(const tess_tensor *rows) {
    return columns_of(rows, 0, rows->shape.dims[1]);
}

static operand narrow(const tess_lora *lora, const tess_tensor *h, int32_t pair) {
    return columns_of(h, pair * lora->stride, lora->rank);
}

static operand wide(const tess_lora *lora, const tess_tensor *y, int32_t pair) {
    return columns_of(y, lora->pairs[pair].first, lora->pairs[pair].count);
}

static operand matrix(const tess_tensor *t) {
    return (operand){{t->data, t->dtype, 0, 0, 0}, t->shape.dims[0], t->shape.dims[1]};
}

static operand value(const tess_layer_pass *pass, int32_t param) {
    return matrix(tess_dtensor_local(pass->params[param]));
}

static operand transposed(operand x) {
    x.matrix.transposed = 1;
    return (operand){x.matrix, x.columns, x.rows};
}

static tess_status multiply(const tess_layer_pass *pass, operand c, bool add, float scale,
                            operand a, operand b) {
    const tess_gemm gemm = TESS_GEMM(c.rows, c.columns, a.columns, a.matrix, b.matrix, c.matrix,
                                     .alpha = scale, .accumulate = add);
    return tess_op_gemm(pass->stream, &gemm);
}

static tess_status set_grad(const tess_layer_pass *pass, int32_t param, float scale, operand a,
                            operand b) {
    const tess_tp_result grad = pass->grads[param];
    if (!grad.tensor) return TESS_OK;
    return multiply(pass, matrix(grad.tensor), grad.add, scale, transposed(a), b);
}

/* Both passes multiply into a narrow matrix, and then either sum it over the ranks or gather its
 * tokens. This sets *product to where those products go. */
static tess_status begin_move(const tess_lora *lora, const tess_layer_pass *pass,
                              const tess_tensor *to, bool sums, tess_tensor *product) {
    *product = *to;
    if (lora->whole) return TESS_OK;
    if (sums) return tess_tp_terms(pass->tp, to, pass->run->tokens, product);
    if (pass->run->scattered) *product = tess_nn_rows(pass, lora->passing);
    return TESS_OK;
}

static tess_status end_move(const tess_lora *lora, const tess_layer_pass *pass,
                            const tess_tensor *to, bool sums, const tess_tensor *product) {
    if (lora->whole) return TESS_OK;
    if (sums) return tess_tp_reduce(pass->tp, to, pass->run->tokens);
    tess_tensor all;
    TESS_TRY(tess_tp_gather(pass->tp, product, pass->run->tokens, &all));
    return tess_nn_scale(pass, to, &all, 1, false);
}

tess_status tess_lora_forward(const tess_lora *lora, const tess_layer_pass *pass,
                              const tess_tensor *x, const tess_tensor *y) {
    if (lora->count == 0) return TESS_OK;
    const tess_tensor h = tess_nn_rows(pass, lora->h);
    tess_tensor product;
    TESS_TRY(begin_move(lora, pass, &h, lora->is_row, &product));
    for (int32_t i = 0; i < lora->count; i++) {
        TESS_TRY(multiply(pass, narrow(lora, &product, i), false, 1, all_of(x),
                          transposed(value(pass, lora->pairs[i].a))));
    }
    TESS_TRY(end_move(lora, pass, &h, lora->is_row, &product));
    for (int32_t i = 0; y && i < lora->count; i++) {
        TESS_TRY(multiply(pass, wide(lora, y, i), true, lora->scale, narrow(lora, &h, i),
                          transposed(value(pass, lora->pairs[i].b))));
    }
    return TESS_OK;
}

tess_status tess_lora_begin_backward(const tess_lora *lora, const tess_layer_pass *pass,
                                     const tess_tensor *dy) {
    if (lora->count == 0) return TESS_OK;
    const tess_tensor h = tess_nn_rows(pass, lora->h), dh = tess_nn_rows(pass, lora->h_grad);
    tess_tensor product;
    TESS_TRY(begin_move(lora, pass, &dh, !lora->is_row, &product));
    for (int32_t i = 0; i < lora->count; i++) {
        const int32_t b = lora->pairs[i].b;
        TESS_TRY(multiply(pass, narrow(lora, &product, i), false, lora->scale, wide(lora, dy, i),
                          value(pass, b)));
        TESS_TRY(set_grad(pass, b, lora->scale, wide(lora, dy, i), narrow(lora, &h, i)));
    }
    return end_move(lora, pass, &dh, !lora->is_row, &product);
}

tess_status tess_lora_add_input_grad(const tess_lora *lora, const tess_layer_pass *pass,
                                     const tess_tensor *dx) {
    const tess_tensor dh = tess_nn_rows(pass, lora->h_grad);
    for (int32_t i = 0; i < lora->count; i++) {
        TESS_TRY(multiply(pass, all_of(dx), true, 1, narrow(lora, &dh, i),
                          value(pass, lora->pairs[i].a)));
    }
    return TESS_OK;
}

tess_status tess_lora_end_backward(const tess_lora *lora, const tess_layer_pass *pass,
                                   const tess_tensor *x) {
    const tess_tensor dh = tess_nn_rows(pass, lora->h_grad);
    for (int32_t i = 0; i < lora->count; i++) {
        TESS_TRY(set_grad(pass, lora->pairs[i].a, 1, narrow(lora, &dh, i), all_of(x)));
    }
    return TESS_OK;
}
