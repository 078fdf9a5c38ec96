#include "shard/model/plan.h"

#include "dtensor/nn/lora.h"
#include "ext/form.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static tess_status refuse_size(double tokens) {
    return TESS_FAIL(TESS_ERR_MEMORY, "the activations of %.0f tokens fit in no memory", tokens);
}

static tess_status import_options(tess_model_plan *plan, const tess_model_opts *given) {
    tess_model_opts *o = &plan->opts;
    TESS_TRY(TESS_IMPORT(tess_model_opts, o, given));
    TESS_TRY(TESS_IMPORT(tess_fsdp_opts, &plan->fsdp, o->fsdp));
    if (!o->micro_batches) o->micro_batches = 1;
    if (!o->init_deviation) o->init_deviation = 0.02;
    if (!o->dtype) o->dtype = TESS_F32;
    if (o->batch < 1 || o->length < 1 || o->micro_batches < 1) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "batch, length and micro_batches must be positive, but are %" PRId64
                         ", %" PRId64 " and %" PRId64,
                         o->batch, o->length, o->micro_batches);
    }
    if (o->lora_rank) TESS_TRY(tess_nn_check_extent(o->lora_rank, "lora_rank"));
    if (!o->lora_alpha) o->lora_alpha = 2 * (double)o->lora_rank;
    if (!isfinite(o->lora_alpha) || (!o->lora_rank && (o->lora_alpha || o->lora_targets))) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "LoRA needs a rank, and a finite alpha");
    }
    if (o->input_width) TESS_TRY(tess_nn_check_extent(o->input_width, "input_width"));
    if (o->dtype != TESS_F32 && o->dtype != TESS_BF16) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "layers compute in f32 or bf16, not in %s",
                         tess_dtype_name(o->dtype));
    }
    plan->fsdp.struct_size = sizeof plan->fsdp;
    plan->fsdp.param_dtype = o->dtype;
    plan->fsdp.reduce_dtype = o->exact ? TESS_F64 : TESS_F32;
    if (!plan->fsdp.extension) plan->fsdp.extension = tess_extension_dtensor();
    return TESS_OK;
}

/* Gradients would not be summed along any other axis. */
static tess_status read_axes(tess_model_plan *plan, const tess_model_place *place) {
    int64_t tp = 0;
    const char *const names[] = {"dp", "tp", plan->fsdp.replicate_axis};
    int64_t *const sizes[] = {&plan->dp, &tp, &plan->replicate};
    const int32_t wanted = names[2] ? 3 : 2;
    plan->replicate = !names[2];
    for (const tess_axis *axis = place->axes; axis < place->axes + place->axis_count; axis++) {
        for (int32_t i = 0; i < wanted; i++) {
            if (axis->name && strcmp(axis->name, names[i]) == 0) *sizes[i] = axis->size;
        }
    }
    if (place->axis_count != wanted || plan->dp < 1 || tp < 1 || plan->replicate < 1 ||
        (double)plan->dp * (double)tp * (double)plan->replicate > INT32_MAX) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "a model's mesh has the axes \"dp\" and \"tp\", of size 1 or more, and no "
                         "other but FSDP's replicate_axis");
    }
    plan->site.tp_size = (int32_t)tp;
    if (place->tp_rank >= 0 && place->tp_rank < tp) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "there is no TP rank %d", place->tp_rank);
}

static tess_status gathered_dtype(const tess_nn_site *site, const tess_nn_param *param,
                                  tess_dtype *out) {
    const tess_model_plan *plan =
        (const void *)((const char *)site - offsetof(tess_model_plan, site));
    tess_ext_form form = {.shape = tess_tp_plan_layout(param->plan, 0)->shape,
                          .frozen = param->frozen,
                          .compute_dtype = plan->opts.dtype};
    TESS_TRY(tess_ext_describe(plan->opts.linear_extension, &form));
    *out = form.compute_dtype;
    return TESS_OK;
}

static tess_status open_site(tess_model_plan *plan, const tess_model_place *place) {
    const tess_model_opts *o = &plan->opts;
    tess_nn_site *site = &plan->site;
    plan->step_samples = tess_ceil_div(o->batch, plan->replicate * plan->dp);
    const double step_tokens = (double)plan->step_samples * (double)o->length;
    if (step_tokens > INT32_MAX) return refuse_size(step_tokens);
    const int64_t samples = tess_ceil_div(plan->step_samples, o->micro_batches);
    site->setup = (tess_layer_setup){
        .struct_size = sizeof site->setup,
        .context = place->context,
        .dtype = o->dtype,
        .device = place->device,
        .samples = samples,
        .length = o->length,
        .rows = tess_ceil_div(samples * o->length, o->sequence_parallel ? site->tp_size : 1),
        .output_width = o->input_width,
        .whole_length = o->length,
        .cp_size = 1,
        .ep_size = 1};
    site->pp_size = 1;
    site->tp_rank = place->tp_rank;
    site->threads = place->threads;
    site->sequence_parallel = o->sequence_parallel;
    site->documents = o->documents;
    site->fast_attention = o->fast_attention && !o->exact;
    site->exact = o->exact;
    site->init_deviation = o->init_deviation;
    site->gathered_dtype = gathered_dtype;
    site->lora_rank = o->lora_rank;
    site->lora_alpha = o->lora_alpha;
    TESS_TRY(tess_patterns_create(&site->frozen, o->frozen));
    const char *every = o->lora_rank ? "*" : NULL;
    return tess_patterns_create(&site->lora_targets, o->lora_targets ? o->lora_targets : every);
}

static bool has_output(const tess_layer_setup *setup) {
    return setup->output_width > 0 || setup->output_split;
}

static tess_status declare_layer(tess_model_plan *plan, const tess_layer *given,
                                 tess_model_layer *layer) {
    tess_nn_site *site = &plan->site;
    tess_layer_setup *setup = &site->setup;
    if (layer > plan->layers && !has_output(setup)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the layer before it has no output");
    }
    TESS_TRY(TESS_IMPORT(tess_layer_ops, &layer->ops, given->ops));
    if (!layer->ops.declare || !layer->ops.forward || !layer->ops.backward) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "its ops lack declare, forward or backward");
    }
    layer->state = tess_heap_alloc(1, layer->ops.state_bytes);
    if (!layer->state) return TESS_ERR_MEMORY;
    setup->input_width = setup->output_width;
    setup->input_split = setup->output_split;
    setup->saved_bytes = setup->scratch_bytes = setup->backward_reads_nothing = 0;
    site->first_param = layer->first_param = site->param_count;
    memset(site->traffic, 0, sizeof site->traffic);
    TESS_TRY(layer->ops.declare(layer->state, given->opts, setup));
    if (setup->saved_bytes < 0 || setup->scratch_bytes < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it declared a negative number of bytes");
    }
    if (setup->output_width) TESS_TRY(tess_nn_check_extent(setup->output_width, "output_width"));
    layer->input = (tess_model_edge){0, setup->input_width, setup->input_split};
    layer->saved_bytes = setup->saved_bytes;
    layer->reads_nothing = setup->backward_reads_nothing;
    memcpy(layer->traffic, site->traffic, sizeof layer->traffic);
    return TESS_OK;
}

static tess_status declare_layers(tess_model_plan *plan, const tess_layer *layers, int32_t count,
                                  int64_t *scratch_bytes) {
    tess_nn_site *site = &plan->site;
    if (count < 1 || !layers) return TESS_FAIL(TESS_ERR_ARGUMENT, "the model has no layers");
    TESS_TRY(TESS_NEW(plan->layers, count + 1));
    TESS_TRY(TESS_NEW(plan->units, count));
    plan->layer_count = count;
    for (int32_t i = 0; i < count; i++) {
        tess_layer given;
        TESS_TRY(TESS_IMPORT(tess_layer, &given, (const char *)layers + i * layers->struct_size));
        const char *scope = given.scope ? given.scope : "";
        if (i == 0 || strcmp(scope, site->scope) != 0) {
            tess_model_unit *unit = &plan->units[plan->unit_count++];
            unit->first = i;
            TESS_TRY(tess_string_copy(scope, &unit->name));
        }
        plan->units[plan->unit_count - 1].end = i + 1;
        site->scope = scope;
        TESS_TRY(tess_error_wrap(declare_layer(plan, &given, &plan->layers[i]), "layer %d%s%s", i,
                                 *scope ? " in " : "", scope));
        *scratch_bytes = tess_max(*scratch_bytes, site->setup.scratch_bytes);
    }
    plan->layers[count].first_param = site->param_count;
    TESS_TRY(tess_patterns_check_used(&site->frozen, "parameter to freeze"));
    TESS_TRY(tess_patterns_check_used(&site->lora_targets, "linear layer to adapt"));
    if (!has_output(&site->setup)) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "nothing takes the last layer's output: end the model with "
                                        "a head, or with a loss of its own");
}

/* Whether both are cut alike on this rank. */
static bool are_alike(const tess_nn_param *a, const tess_nn_param *b) {
    return a->style == b->style && tess_shape_equal(&a->local, &b->local) &&
           tess_shape_equal(&tess_tp_plan_layout(a->plan, 0)->shape,
                            &tess_tp_plan_layout(b->plan, 0)->shape);
}

static tess_status tie(tess_model_plan *plan, tess_model_unit *borrower, int64_t index) {
    tess_nn_param *params = plan->site.params, *param = &params[index];
    for (tess_model_unit *unit = plan->units; unit <= borrower; unit++) {
        const tess_span span = tess_model_unit_params(plan, unit);
        for (int64_t i = span.begin; i < tess_min(span.end, index); i++) {
            if (strcmp(params[i].name, param->tied_to) != 0) continue;
            unit->lends |= unit != borrower;
            if (param->frozen && !params[i].frozen) {
                return TESS_FAIL(TESS_ERR_ARGUMENT,
                                 "to freeze \"%s\", freeze \"%s\", to which it is tied",
                                 param->name, param->tied_to);
            }
            param->frozen = params[i].frozen;
            if (are_alike(param, &params[i])) return TESS_OK;
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "\"%s\" is tied to \"%s\", of another shape or style", param->name,
                             param->tied_to);
        }
    }
    return TESS_FAIL(TESS_ERR_NOT_FOUND, "\"%s\" is tied to \"%s\", which is no earlier parameter",
                     param->name, param->tied_to);
}

static tess_status settle_units(tess_model_plan *plan) {
    tess_model_unit *const end = plan->units + plan->unit_count;
    for (tess_model_unit *unit = plan->units; unit < end; unit++) {
        const tess_span span = tess_model_unit_params(plan, unit);
        for (int64_t i = span.begin; i < span.end; i++) {
            const tess_nn_param *param = &plan->site.params[i];
            const int64_t numel = tess_shape_numel(&tess_tp_plan_layout(param->plan, 0)->shape);
            if (param->tied_to) TESS_TRY(tie(plan, unit, i));
            const int64_t added =
                param->tied_to ? 0 : tess_min(numel, INT64_MAX - plan->param_numel);
            plan->param_numel += added;
            if (!param->frozen) plan->trained_numel += added;
        }
        if (*unit->name || span.begin == span.end) continue;
        free(unit->name);
        TESS_TRY(tess_string_copy(plan->site.params[span.begin].name, &unit->name));
        char *dot = strrchr(unit->name, '.');
        if (dot) *dot = 0;
    }
    return TESS_OK;
}

/* The last layer's backward pass always runs, since it may hold the loss. */
static void settle_backward(tess_model_plan *plan) {
    int32_t param = 0;
    while (param < plan->site.param_count && plan->site.params[param].frozen) param++;
    while (plan->first_trained + 1 < plan->layer_count &&
           plan->layers[plan->first_trained + 1].first_param <= param) {
        plan->first_trained++;
    }
    tess_model_unit *const end = plan->units + plan->unit_count;
    for (tess_model_unit *unit = plan->units; unit < end; unit++) {
        bool reads = false, saves = unit->end - unit->first > 1;
        for (int32_t i = unit->first; i < unit->end; i++) {
            reads |= !plan->layers[i].reads_nothing && i >= plan->first_trained;
            saves |= plan->layers[i].saved_bytes > 0;
        }
        /* Nothing has overwritten what the last unit saved. */
        unit->recomputed = plan->opts.recompute && reads && saves && unit + 1 < end;
        unit->opts = (tess_unit_opts)TESS_UNIT_OPTS(.sharded_in_backward = !reads && !unit->lends);
    }
}

static int64_t edge_bytes(const tess_model_plan *plan, tess_model_edge edge) {
    return tess_nn_activation_bytes(&plan->site.setup, edge.width, edge.split);
}

/* Under recomputation all units keep the rest of their activations in the same place. */
static void lay_out(tess_model_plan *plan, int64_t scratch_bytes) {
    int64_t *total = &plan->arena_bytes, largest = 0;
    for (const tess_model_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        int64_t end = plan->opts.recompute ? 0 : *total;
        for (int32_t i = unit->first; i < unit->end; i++) {
            tess_model_layer *layer = &plan->layers[i];
            tess_model_edge *input = &layer->input;
            if (i > unit->first) input->offset = tess_nn_take(&end, edge_bytes(plan, *input));
            layer->saved = tess_nn_take(&end, layer->saved_bytes);
            largest = tess_max(largest, edge_bytes(plan, *input));
            if (input->split) continue;
            plan->widest = tess_max(plan->widest, tess_nn_stride(input->width, plan->opts.dtype));
        }
        *total = tess_max(*total, end);
    }
    for (const tess_model_unit *unit = plan->units; unit < plan->units + plan->unit_count; unit++) {
        tess_model_edge *input = &plan->layers[unit->first].input;
        input->offset = tess_nn_take(total, edge_bytes(plan, *input));
    }
    const int64_t adapted = tess_nn_stride(plan->opts.lora_rank, plan->opts.dtype);
    plan->widest = tess_max(plan->widest, TESS_LORA_MAX_PAIRS * adapted);
    plan->tokens = tess_nn_take(total, tess_model_token_bytes(plan));
    for (int i = 0; i < 2; i++) plan->grads[i] = tess_nn_take(total, largest);
    plan->scratch = tess_nn_take(total, scratch_bytes);
    plan->absmax = tess_nn_take(total, plan->site.float8 * (int64_t)sizeof(float));
    plan->sums = tess_nn_take(total, plan->site.sum_bytes);
    plan->workspace = tess_nn_take(total, plan->site.workspace_bytes);
}

tess_status tess_model_plan_create(tess_model_plan *plan, const tess_model_place *place,
                                   const tess_layer *layers, int32_t count,
                                   const tess_model_opts *opts) {
    *plan = (tess_model_plan){0};
    int64_t scratch_bytes = 0;
    TESS_TRY(import_options(plan, opts));
    TESS_TRY(read_axes(plan, place));
    TESS_TRY(open_site(plan, place));
    TESS_TRY(declare_layers(plan, layers, count, &scratch_bytes));
    if (plan->opts.exact && tess_nn_ways(&plan->site) % plan->site.tp_size) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "without attention, exact mode needs a TP size of 1, 2, 4 or 8");
    }
    if (plan->opts.exact && plan->site.float8) {
        return TESS_FAIL(
            TESS_ERR_UNSUPPORTED,
            "exact mode cannot hold with fp8, whose scales depend on what a rank holds");
    }
    TESS_TRY(settle_units(plan));
    settle_backward(plan);
    lay_out(plan, scratch_bytes);
    if (plan->arena_bytes < TESS_NN_TOO_LARGE) return TESS_OK;
    return refuse_size((double)(plan->site.setup.samples * plan->opts.length));
}

void tess_model_plan_release(tess_model_plan *plan) {
    for (int32_t i = 0; i < plan->layer_count; i++) free(plan->layers[i].state);
    for (int32_t i = 0; i < plan->unit_count; i++) free(plan->units[i].name);
    free(plan->layers);
    free(plan->units);
    tess_nn_site_release(&plan->site);
}
