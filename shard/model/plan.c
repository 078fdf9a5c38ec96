#include "shard/model/plan.h"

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
    if (!o->ep) o->ep = 1;
    if (!o->interleave) o->interleave = 1;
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
    const int32_t *size = plan->axes.size, *at = plan->axes.at;
    plan->step_samples =
        tess_ceil_div(o->batch, tess_model_axes_count(&plan->axes, TESS_ALONG_SAMPLES));
    const double step_tokens = (double)plan->step_samples * (double)o->length;
    if (step_tokens > INT32_MAX) return refuse_size(step_tokens);
    const int64_t samples = tess_ceil_div(plan->step_samples, o->micro_batches);
    const int64_t length = tess_ceil_div(o->length, size[TESS_AXIS_CP]);
    site->tp_size = size[TESS_AXIS_TP];
    site->setup = (tess_layer_setup){
        .struct_size = sizeof site->setup,
        .context = place->context,
        .dtype = o->dtype,
        .device = place->device,
        .samples = samples,
        .length = length,
        .rows = tess_ceil_div(samples * length, o->sequence_parallel ? site->tp_size : 1),
        .output_width = o->input_width,
        .whole_length = o->length,
        .cp_rank = at[TESS_AXIS_CP],
        .cp_size = size[TESS_AXIS_CP],
        .ep_rank = at[TESS_AXIS_EP],
        .ep_size = size[TESS_AXIS_EP]};
    site->pp_size = size[TESS_AXIS_PP];
    site->tp_rank = at[TESS_AXIS_TP];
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
    setup->cost = 0;
    site->first_param = layer->first_param = site->param_count;
    memset(site->traffic, 0, sizeof site->traffic);
    TESS_TRY(layer->ops.declare(layer->state, given->opts, setup));
    if (setup->saved_bytes < 0 || setup->scratch_bytes < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it declared a negative number of bytes");
    }
    if (setup->output_width) TESS_TRY(tess_nn_check_extent(setup->output_width, "output_width"));
    layer->input = (tess_model_edge){0, setup->input_width, setup->input_split};
    layer->saved_bytes = setup->saved_bytes;
    layer->scratch_bytes = setup->scratch_bytes;
    layer->reads_nothing = setup->backward_reads_nothing;
    memcpy(layer->traffic, site->traffic, sizeof layer->traffic);
    return TESS_OK;
}

static tess_status declare_layers(tess_model_plan *plan, const tess_layer *layers, int32_t count) {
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
        plan->units[plan->unit_count - 1].cost += site->setup.cost;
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
            plan->loans[plan->loan_count++] = (tess_model_loan){unit, borrower};
            if (params[i].ep_owner) {
                return TESS_FAIL(TESS_ERR_UNSUPPORTED, "\"%s\" is tied to an expert's parameter",
                                 param->name);
            }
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
    TESS_TRY(TESS_NEW(plan->loans, plan->site.param_count));
    bool has_experts = false;
    tess_model_unit *const end = plan->units + plan->unit_count;
    for (tess_model_unit *unit = plan->units; unit < end; unit++) {
        const tess_span span = tess_model_unit_params(plan, unit);
        for (int64_t i = span.begin; i < span.end; i++) {
            const tess_nn_param *param = &plan->site.params[i];
            const int64_t numel = tess_shape_numel(&tess_tp_plan_layout(param->plan, 0)->shape);
            if (param->tied_to) TESS_TRY(tie(plan, unit, i));
            const int64_t added =
                param->tied_to ? 0 : tess_min(numel, INT64_MAX - plan->param_numel);
            has_experts |= param->ep_owner > 0;
            plan->param_numel += added;
            if (!param->frozen) plan->trained_numel += added;
        }
        if (*unit->name || span.begin == span.end) continue;
        free(unit->name);
        TESS_TRY(tess_string_copy(plan->site.params[span.begin].name, &unit->name));
        char *dot = strrchr(unit->name, '.');
        if (dot) *dot = 0;
    }
    if (has_experts || plan->opts.ep == 1) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "ep is %" PRId64 ", but the model has no experts",
                     plan->opts.ep);
}

tess_status tess_model_plan_create(tess_model_plan *plan, const tess_model_place *place,
                                   const tess_layer *layers, int32_t count,
                                   const tess_model_opts *opts) {
    *plan = (tess_model_plan){0};
    TESS_TRY(import_options(plan, opts));
    TESS_TRY(tess_model_axes_read(&plan->axes, place->axes, place->axis_count,
                                  plan->fsdp.replicate_axis, plan->opts.ep, place->rank));
    /* Whole stages' gradients have buffers of their own. */
    if (tess_model_keeps_stages(plan) && !plan->fsdp.gradient_buffers)
        plan->fsdp.gradient_buffers = 1;
    TESS_TRY(open_site(plan, place));
    TESS_TRY(declare_layers(plan, layers, count));
    if (plan->opts.exact && tess_nn_ways(&plan->site) % plan->site.tp_size) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "without attention, exact mode needs a TP size of 1, 2, 4 or 8");
    }
    if (plan->opts.exact && plan->site.float8) {
        return TESS_FAIL(
            TESS_ERR_UNSUPPORTED,
            "exact mode cannot hold with fp8, whose scales depend on what a rank holds");
    }
    if (plan->opts.exact && plan->site.setup.cp_size > 1) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "exact mode cannot hold with context parallelism, since it sums whole "
                         "samples' gradients, and cp splits each sample");
    }
    TESS_TRY(settle_units(plan));
    TESS_TRY(tess_model_plan_stages(plan));
    if (plan->arena_bytes < TESS_NN_TOO_LARGE) return TESS_OK;
    return refuse_size((double)(plan->site.setup.samples * plan->opts.length));
}

void tess_model_plan_release(tess_model_plan *plan) {
    for (int32_t i = 0; i < plan->layer_count; i++) free(plan->layers[i].state);
    for (int32_t i = 0; i < plan->unit_count; i++) free(plan->units[i].name);
    free(plan->layers);
    free(plan->units);
    free(plan->loans);
    free(plan->stage_starts);
    tess_schedule_release(&plan->training);
    tess_schedule_release(&plan->inference);
    tess_nn_site_release(&plan->site);
}
