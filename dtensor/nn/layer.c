#include "dtensor/nn/exact.h"

#include <math.h>
#include <stdlib.h>

void tess_nn_site_release(tess_nn_site *site) {
    for (int32_t i = 0; i < site->param_count; i++) {
        free(site->params[i].name);
        free(site->params[i].tied_to);
        tess_tp_plan_release(&site->params[i].plan);
    }
    for (int32_t i = 0; i < site->shared_count; i++) {
        tess_attention_release(&site->shared[i].attention);
        if (site->shared[i].table) tess_memory_free(site->setup.context, site->shared[i].table);
    }
    if (site->cp.release) site->cp.release(site->cp.state);
    if (site->experts.release) site->experts.release(site->experts.state);
    free(site->params);
    free(site->shared);
    tess_patterns_release(&site->frozen);
    tess_patterns_release(&site->lora_targets);
}

static tess_status place_param(const tess_nn_site *site, tess_nn_param *param) {
    const tess_shape mesh = TESS_SHAPE(site->tp_size);
    const int64_t rank = site->tp_rank;
    tess_box boxes[TESS_MAX_PARTS];
    int32_t count = 0;
    const tess_layout *layout = tess_tp_plan_layout(param->plan, 0);
    TESS_TRY(tess_layout_shard(layout, &mesh, &rank, &param->local, boxes, &count));
    const bool partial = param->style == TESS_TP_SEQUENCE
                             ? site->sequence_parallel
                             : param->style == TESS_TP_SHARED || layout->part_count > 0;
    for (int32_t i = 0; partial && i < count; i++) {
        const int64_t bytes = tess_box_numel(&boxes[i]) * (site->exact ? 8 : 4);
        param->summed_bytes += 2 * (bytes - bytes / tess_max(boxes[i].replicas, 1));
    }
    return TESS_OK;
}

/* Patterns speak of the names in files, so those of a fused parameter's parts. */
static tess_status choose_frozen(tess_nn_site *site, tess_nn_param *param) {
    const tess_layout *layout = tess_tp_plan_layout(param->plan, 0);
    const bool has_named_parts = layout->part_count > 0 && layout->parts[0].name;
    param->frozen = tess_patterns_select(&site->frozen, param->name);
    int32_t chosen = 0;
    for (int32_t i = 0; has_named_parts && i < layout->part_count; i++) {
        chosen += tess_patterns_select(&site->frozen, layout->parts[i].name);
    }
    param->is_adapter = site->declaring_adapters;
    param->frozen |=
        (site->lora_rank && !param->is_adapter) || (chosen && chosen == layout->part_count);
    if (param->frozen || !chosen) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "the parts of \"%s\" are one parameter here: freeze all of them or none",
                     param->name);
}

tess_status tess_layer_add_param(tess_layer_setup *setup, const tess_layer_param *given,
                                 tess_shape *local) {
    TESS_REQUIRE(setup);
    tess_layer_param spec;
    TESS_TRY(TESS_IMPORT(tess_layer_param, &spec, given));
    if (!spec.name) return TESS_FAIL(TESS_ERR_ARGUMENT, "a parameter has no name");
    tess_nn_site *site = tess_nn_site_of(setup);
    TESS_TRY(TESS_RESERVE(site->params, site->param_capacity, site->param_count + 1));
    tess_nn_param *param = &site->params[site->param_count++];
    *param = (tess_nn_param){.style = spec.style, .mean = spec.mean, .deviation = spec.deviation};
    TESS_TRY(tess_string_format(&param->name, "%s%s%s", site->scope, *site->scope ? "." : "",
                                spec.name));
    TESS_TRY(tess_string_copy(spec.tied_to, &param->tied_to));
    if (spec.style == TESS_TP_REPLICATE) {
        return TESS_FAIL(
            TESS_ERR_ARGUMENT,
            "\"%s\" has no TP style, so its gradient could stay partial. If it is whole "
            "on every rank, say TESS_TP_SEQUENCE where it is applied between blocks, "
            "and TESS_TP_SHARED where it is applied to split features",
            param->name);
    }
    if (!isfinite(spec.mean) || !isfinite(spec.deviation) || spec.deviation < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "\"%s\" starts with mean %g and deviation %g",
                         param->name, spec.mean, spec.deviation);
    }
    if (spec.ep_owner < 0 || spec.ep_owner > setup->ep_size || (spec.ep_owner && spec.tied_to)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "\"%s\" has the ep_owner %" PRId64
                         ", which must be from 1 to %d, or else 0 as in a tied parameter",
                         param->name, spec.ep_owner, setup->ep_size);
    }
    param->ep_owner = (int32_t)spec.ep_owner;
    const tess_tp_rule rule = {"*", spec.style, spec.part_count, spec.parts};
    const tess_tp_param whole = {param->name, spec.shape};
    TESS_TRY(tess_tp_plan_create(&rule, 1, &whole, 1, &param->plan));
    TESS_TRY(place_param(site, param));
    TESS_TRY(choose_frozen(site, param));
    const int64_t *dims = param->local.dims;
    if (site->exact && spec.shape.ndim == 2) tess_exact_need_grad(setup, dims[0], dims[1]);
    if (spec.shape.ndim == 2) setup->cost += (double)tess_shape_numel(&spec.shape);
    if (local) *local = param->local;
    return TESS_OK;
}

/* The sample is cut in 2 * cp_size stretches, and the longer ones are those of the first ranks. */
int64_t tess_cp_share(int64_t whole_length, int32_t cp_size, int32_t cp_rank, int64_t bounds[4]) {
    const int64_t early = (whole_length / cp_size + 1) / 2 * cp_size;
    const tess_span first = tess_even_share(early, cp_size, cp_rank);
    const tess_span last = tess_even_share(whole_length - early, cp_size, cp_rank);
    bounds[0] = first.begin;
    bounds[1] = first.end;
    bounds[2] = whole_length - last.end;
    bounds[3] = whole_length - last.begin;
    return first.end - first.begin + last.end - last.begin;
}

tess_status tess_nn_add_param(tess_layer_setup *setup, const char *module, tess_layer_param param,
                              int32_t *index, tess_shape *local) {
    if (!module) return TESS_FAIL(TESS_ERR_ARGUMENT, "a module has no name");
    const tess_nn_site *site = tess_nn_site_of(setup);
    *index = site->param_count - site->first_param;
    char *name = NULL;
    TESS_TRY(tess_string_format(&name, "%s.%s", module, param.name));
    param.struct_size = sizeof param;
    param.name = name;
    const tess_status status = tess_layer_add_param(setup, &param, local);
    free(name);
    return status;
}

tess_status tess_nn_share(tess_layer_setup *setup, uint64_t key, tess_nn_shared **out) {
    tess_nn_site *site = tess_nn_site_of(setup);
    int32_t index = 0;
    while (index < site->shared_count && site->shared[index].key != key) index++;
    if (index == site->shared_count) {
        TESS_TRY(TESS_RESERVE(site->shared, site->shared_capacity, index + 1));
        site->shared[site->shared_count++].key = key;
    }
    *out = &site->shared[index];
    return TESS_OK;
}

tess_status tess_nn_watch(const tess_layer_pass *pass, const tess_tensor *rows, float **absmax) {
    tess_nn_measured *measured = pass->run->measured;
    *absmax = measured ? measured->absmax : NULL;
    if (!measured) return TESS_OK;
    measured->of = rows->data;
    return tess_op_fill(pass->stream, measured->absmax, TESS_F32, 1, 0);
}

int64_t tess_nn_take(int64_t *total, int64_t bytes) {
    const int64_t offset = tess_round_up(*total, 256);
    *total = tess_min(offset + tess_min(bytes, TESS_NN_TOO_LARGE), TESS_NN_TOO_LARGE);
    return offset;
}

static int64_t row_bytes(const tess_layer_setup *setup, int64_t width) {
    return tess_nn_stride(width, setup->dtype) * (int64_t)tess_dtype_bytes(setup->dtype);
}

int64_t tess_nn_activation_bytes(const tess_layer_setup *setup, int64_t width, bool split) {
    return (split ? setup->samples * setup->length : setup->rows) * row_bytes(setup, width);
}

tess_nn_buffer tess_nn_reserve(tess_layer_setup *setup, int64_t width, unsigned flags) {
    tess_nn_buffer buffer = {0, width, flags & TESS_NN_SAVED, flags & TESS_NN_SPLIT};
    buffer.offset = tess_nn_take(buffer.saved ? &setup->saved_bytes : &setup->scratch_bytes,
                                 tess_nn_activation_bytes(setup, width, buffer.split));
    return buffer;
}

tess_tensor tess_nn_rows(const tess_layer_pass *pass, tess_nn_buffer buffer) {
    const tess_nn_run *run = pass->run;
    return (tess_tensor){(char *)(buffer.saved ? pass->saved : pass->scratch) + buffer.offset,
                         run->dtype, TESS_MEMORY_DEVICE,
                         TESS_SHAPE(buffer.split ? run->tokens : run->rows, buffer.width)};
}

tess_status tess_nn_scale(const tess_layer_pass *pass, const tess_tensor *to,
                          const tess_tensor *from, double scale, bool add) {
    if (scale == 1 && !add && to->data == from->data) return TESS_OK;
    const int64_t numel = to->shape.dims[0] * tess_nn_stride(to->shape.dims[1], to->dtype);
    return (add ? tess_op_add : tess_op_cast)(pass->stream, to->data, to->dtype, from->data,
                                              from->dtype, numel, scale);
}

/* What sequence parallelism gathers of a product's operand. */
static int64_t gathered_bytes(tess_layer_setup *setup, int64_t width, bool float8) {
    if (!tess_nn_site_of(setup)->sequence_parallel) return 0;
    return float8 ? tess_nn_stride(width, TESS_F8_E4M3) : row_bytes(setup, width);
}

int64_t tess_nn_plan_sum(tess_layer_setup *setup, int64_t width) {
    const tess_nn_site *site = tess_nn_site_of(setup);
    const int64_t gather = site->sequence_parallel ? 0 : row_bytes(setup, width);
    if (!site->exact) return row_bytes(setup, width) + gather;
    tess_exact_need_sums(setup, width);
    return tess_nn_stride(width, setup->dtype) * (int64_t)sizeof(double) + gather;
}

void tess_nn_count_column(tess_layer_setup *setup, int64_t width, bool gathers_again, bool float8) {
    tess_nn_traffic *traffic = tess_nn_site_of(setup)->traffic;
    const int64_t gathered = gathered_bytes(setup, width, float8);
    traffic[TESS_NN_FORWARD].moved_bytes += gathered;
    traffic[TESS_NN_BACKWARD].moved_bytes +=
        tess_nn_plan_sum(setup, width) + gathers_again * gathered;
}

void tess_nn_count_row(tess_layer_setup *setup, int64_t width, tess_nn_phase forward, bool float8) {
    tess_nn_traffic *traffic = tess_nn_site_of(setup)->traffic;
    traffic[forward].moved_bytes += tess_nn_plan_sum(setup, width);
    traffic[TESS_NN_BACKWARD].moved_bytes += gathered_bytes(setup, width, float8);
}

tess_status tess_nn_check_extent(int64_t extent, const char *what) {
    if (extent >= 1 && extent <= 1 << 26) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %" PRId64 ", but must be from 1 to 2^26", what,
                     extent);
}

tess_status tess_nn_check_whole_input(const tess_layer_setup *setup) {
    if (setup->input_split) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "its input is split over the TP ranks; put a linear "
                                            "layer of a ROW style before it");
    }
    if (setup->input_width > 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "it has no input; begin with an embedding, or set the model's input_width");
}
