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
    lora->pairs[lora->count].features =
        tess_features_of(shape.dims[lora->is_row], parts, part_count);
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

tess_status tess_lora_refuse(tess_layer_setup *setup, int32_t weight) {
    tess_patterns *targets = &tess_nn_site_of(setup)->lora_targets;
    const tess_nn_param *param = tess_nn_declared(setup, weight);
    const tess_layout *layout = tess_tp_plan_layout(param->plan, 0);
    for (int32_t i = 0; i < tess_max(layout->part_count, 1); i++) {
        const char *name =
            layout->part_count && layout->parts[i].name ? layout->parts[i].name : param->name;
        if (!tess_patterns_select(targets, name)) continue;
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "LoRA does not adapt experts or routers, such as \"%s\": give it targets, "
                         "such as q_proj,v_proj, that leave them out",
                         name);
    }
    return TESS_OK;
}

tess_status tess_lora_declare(tess_lora *lora, tess_layer_setup *setup, int32_t weight, bool is_row,
                              int64_t inputs) {
    tess_nn_site *site = tess_nn_site_of(setup);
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
    if (site->exact && site->sequence_parallel) { /* the gathers of tess_exact_weight_grad */
        const int64_t gathered =
            width + tess_nn_stride(is_row ? lora->pairs[0].count : inputs, setup->dtype);
        site->traffic[TESS_NN_BACKWARD].moved_bytes +=
            lora->count * gathered * (int64_t)tess_dtype_bytes(setup->dtype);
    }
    return TESS_OK;
}

static tess_operand narrow(const tess_lora *lora, tess_operand h, int32_t pair) {
    return tess_some_columns(h, pair * lora->stride, lora->rank);
}

static tess_operand wide(const tess_lora *lora, const tess_tensor *y, int32_t pair) {
    return tess_some_columns(tess_operand_of_rows(y), lora->pairs[pair].first,
                             lora->pairs[pair].count);
}

static tess_operand buffer(const tess_layer_pass *pass, tess_nn_buffer which) {
    const tess_tensor rows = tess_nn_rows(pass, which);
    return tess_operand_of_rows(&rows);
}

/* The gradient a^T * b, where both are residual activations or neither. */
static tess_status set_grad(const tess_layer_pass *pass, int32_t param, bool residual, float scale,
                            tess_operand a, tess_operand b) {
    const tess_tp_result grad = pass->grads[param];
    if (!grad.tensor) return TESS_OK;
    const tess_operand c = tess_operand_of(grad.tensor);
    if (!pass->order) {
        return tess_multiply(pass->stream, pass->order, c, grad.add, scale, tess_transposed(a), b);
    }
    return tess_exact_weight_grad(pass, c, grad.add, residual,
                                  (tess_exact_product){pass->order, scale, a, b});
}

/* Both passes multiply into the narrow matrix `to`, and then either sum it over the ranks or gather
 * its tokens. */
static tess_status narrow_products(const tess_lora *lora, const tess_layer_pass *pass,
                                   tess_nn_buffer to, bool sums,
                                   const tess_exact_product *products) {
    const tess_tensor result = tess_nn_rows(pass, to);
    const bool gathers = !sums && !lora->whole && pass->run->scattered;
    sums &= !lora->whole;
    tess_tensor own = gathers ? tess_nn_rows(pass, lora->passing) : result, all;
    if (sums) TESS_TRY(tess_tp_terms(pass->tp, &result, pass->run->tokens, &own));
    for (int32_t i = 0; i < lora->count; i++) {
        const tess_exact_product p = products[i];
        if (sums && pass->order) {
            TESS_TRY(tess_exact_add_segments(pass, narrow(lora, tess_exact_sums(pass, &result), i),
                                             false, lora->pairs[i].features, p));
        } else {
            TESS_TRY(tess_multiply(pass->stream, p.order, narrow(lora, tess_operand_of(&own), i),
                                   false, p.scale, p.a, p.b));
        }
    }
    if (sums && pass->order) return tess_exact_finish(pass, &result, false);
    if (sums) return tess_tp_reduce(pass->tp, &result, pass->run->tokens);
    if (!gathers) return TESS_OK;
    TESS_TRY(tess_tp_gather(pass->tp, &own, pass->run->tokens, &all));
    return tess_nn_scale(pass, &result, &all, 1, false);
}

tess_status tess_lora_forward(const tess_lora *lora, const tess_layer_pass *pass,
                              const tess_tensor *x, const tess_tensor *y) {
    if (lora->count == 0) return TESS_OK;
    tess_exact_product products[TESS_LORA_MAX_PAIRS];
    for (int32_t i = 0; i < lora->count; i++) {
        products[i] =
            (tess_exact_product){pass->order, 1, tess_operand_of_rows(x),
                                 tess_transposed(tess_operand_of_param(pass, lora->pairs[i].a))};
    }
    TESS_TRY(narrow_products(lora, pass, lora->h, lora->is_row, products));
    for (int32_t i = 0; y && i < lora->count; i++) {
        TESS_TRY(tess_multiply(pass->stream, pass->order, wide(lora, y, i), true, lora->scale,
                               narrow(lora, buffer(pass, lora->h), i),
                               tess_transposed(tess_operand_of_param(pass, lora->pairs[i].b))));
    }
    return TESS_OK;
}

tess_status tess_lora_begin_backward(const tess_lora *lora, const tess_layer_pass *pass,
                                     const tess_tensor *dy) {
    if (lora->count == 0) return TESS_OK;
    tess_exact_product products[TESS_LORA_MAX_PAIRS];
    for (int32_t i = 0; i < lora->count; i++) {
        const int32_t b = lora->pairs[i].b;
        products[i] = (tess_exact_product){pass->order, lora->scale, wide(lora, dy, i),
                                           tess_operand_of_param(pass, b)};
        TESS_TRY(set_grad(pass, b, !lora->h.split, lora->scale, products[i].a,
                          narrow(lora, buffer(pass, lora->h), i)));
    }
    return narrow_products(lora, pass, lora->h_grad, !lora->is_row, products);
}

tess_status tess_lora_add_input_grad(const tess_lora *lora, const tess_layer_pass *pass,
                                     const tess_tensor *dx) {
    for (int32_t i = 0; i < lora->count; i++) {
        TESS_TRY(tess_multiply(pass->stream, pass->order, tess_operand_of_rows(dx), true, 1,
                               narrow(lora, buffer(pass, lora->h_grad), i),
                               tess_operand_of_param(pass, lora->pairs[i].a)));
    }
    return TESS_OK;
}

tess_status tess_lora_end_backward(const tess_lora *lora, const tess_layer_pass *pass,
                                   const tess_tensor *x) {
    for (int32_t i = 0; i < lora->count; i++) {
        TESS_TRY(set_grad(pass, lora->pairs[i].a, !lora->is_row, 1,
                          narrow(lora, buffer(pass, lora->h_grad), i), tess_operand_of_rows(x)));
    }
    return TESS_OK;
}
