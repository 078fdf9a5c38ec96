/* Building a model: from its plan to TP, FSDP units and memory. */
#include "shard/model/model.h"

#include "shard/fsdp/internal.h"

#include <stdlib.h>
#include <tessera/random.h>

static tess_status allocate(tess_model *m) {
    const tess_model_plan *plan = &m->plan;
    TESS_TRY(TESS_NEW(m->params, plan->site.param_count));
    TESS_TRY(TESS_NEW(m->values, plan->site.param_count));
    TESS_TRY(TESS_NEW(m->grads, plan->site.param_count));
    if (plan->opts.documents) {
        TESS_TRY(TESS_NEW(m->starts, plan->site.setup.samples * plan->opts.length));
    }
    void *arena = NULL, *tokens = NULL;
    TESS_TRY(tess_error_wrap(
        tess_memory_alloc(m->context, TESS_MEMORY_DEVICE, (size_t)plan->arena_bytes, &arena),
        "activations (more micro-batches and recomputation make them smaller)"));
    m->arena = arena;
    TESS_TRY(
        tess_memory_alloc(m->context, TESS_MEMORY_PINNED, tess_model_token_bytes(plan), &tokens));
    m->tokens = tokens;
    TESS_TRY(tess_event_create(m->context, &m->uploaded));
    return tess_event_record(m->uploaded, m->stream);
}

static tess_status prepare(tess_model *m, const tess_layer *layers, int32_t count,
                           const tess_model_opts *opts) {
    const tess_shape *shape = tess_mesh_shape(m->mesh);
    tess_axis axes[TESS_MAX_AXES];
    for (int32_t i = 0; i < shape->ndim; i++) {
        axes[i] = (tess_axis){tess_mesh_axis_name(m->mesh, i), shape->dims[i]};
    }
    TESS_TRY(tess_mesh_axis_group(m->mesh, "dp", &m->dp_group));
    TESS_TRY(tess_mesh_axis_group(m->mesh, "tp", &m->tp_group));
    const tess_model_place place = {m->context,
                                    axes,
                                    (int32_t)shape->ndim,
                                    tess_group_rank(m->tp_group),
                                    tess_context_threads(m->context),
                                    tess_context_device(m->context)};
    TESS_TRY(tess_model_plan_create(&m->plan, &place, layers, count, opts));
    const char *replicate = m->plan.fsdp.replicate_axis;
    if (replicate) TESS_TRY(tess_mesh_axis_group(m->mesh, replicate, &m->replicate_group));
    return allocate(m);
}

/* Of what decides the collectives that the ranks will run. */
static uint64_t digest_of(const tess_model_plan *plan) {
    const tess_model_opts *o = &plan->opts;
    const int64_t facts[] = {o->batch,          o->length,         o->micro_batches,
                             o->dtype,          o->recompute,      o->exact,
                             plan->layer_count, plan->param_numel, plan->trained_numel,
                             plan->unit_count,  plan->widest};
    return tess_digest_bytes(0, facts, sizeof facts);
}

static tess_status describe_params(tess_model *m, tess_param_spec **specs) {
    const tess_nn_site *site = &m->plan.site;
    TESS_TRY(TESS_NEW(*specs, site->param_count));
    for (int32_t i = 0; i < site->param_count; i++) {
        const tess_nn_param *param = &site->params[i];
        TESS_TRY(tess_tp_plan_dtensor(param->plan, 0, m->tp, TESS_F32, &m->params[i].layout));
        (*specs)[i] = tess_model_param_spec(&m->plan, i);
        if (!param->tied_to) (*specs)[i].param = m->params[i].layout;
    }
    return TESS_OK;
}

static tess_status add_units(tess_model *m, const tess_param_spec *specs) {
    TESS_TRY(tess_fsdp_create(m->mesh, "dp", &m->plan.fsdp, &m->fsdp));
    for (tess_model_unit *unit = m->plan.units; unit < m->plan.units + m->plan.unit_count; unit++) {
        const tess_span span = tess_model_unit_params(&m->plan, unit);
        if (span.begin == span.end) continue;
        TESS_TRY(tess_fsdp_add_unit(m->fsdp, unit->name, specs + span.begin,
                                    (int32_t)(span.end - span.begin), &unit->opts, &unit->handle));
        for (int64_t i = span.begin; i < span.end; i++) {
            m->params[i].handle = tess_unit_param(unit->handle, (int32_t)(i - span.begin));
        }
    }
    /* The loss is already a mean over every rank's tokens, so gradients are summed. */
    TESS_TRY(tess_fsdp_set_grad_divisor(m->fsdp, NULL, 1));
    return tess_fsdp_prepare(m->fsdp);
}

/* Finds the groups of ranks that share a KV head, whose traffic counts as TP's. */
static tess_status find_kv_groups(tess_model *m, tess_dtensor *param) {
    const tess_layout *layout = tess_dtensor_layout(param);
    for (int32_t part = 0; tess_dtensor_has_partial_grads(param) && part < layout->part_count;
         part++) {
        tess_group *group = NULL;
        if (!layout->parts[part].replicate) continue;
        TESS_TRY(tess_dtensor_replica_group(param, part, &group));
        bool known = group == m->tp_group;
        for (int32_t i = 0; i < m->kv_group_count; i++) known |= group == m->kv_groups[i];
        if (known) continue;
        TESS_TRY(TESS_RESERVE(m->kv_groups, m->kv_group_capacity, m->kv_group_count + 1));
        m->kv_groups[m->kv_group_count++] = group;
    }
    return TESS_OK;
}

static tess_status connect(tess_model *m) {
    const tess_model_plan *plan = &m->plan;
    tess_group *everyone = tess_mesh_group(m->mesh);
    m->data_group = m->dp_group;
    if (m->replicate_group)
        TESS_TRY(tess_group_split(everyone, plan->site.tp_rank, &m->data_group));
    const tess_tp_opts tp_opts =
        TESS_TP_OPTS(.sequence_parallel = plan->opts.sequence_parallel, .dtype = plan->opts.dtype,
                     .max_tokens = plan->site.setup.samples * plan->opts.length,
                     .max_width = tess_max(plan->widest, 1));
    TESS_TRY(tess_tp_create(m->mesh, "tp", &tp_opts, &m->tp));

    tess_param_spec *specs = NULL;
    tess_status status = tess_group_agree(everyone, describe_params(m, &specs));
    if (status == TESS_OK) status = add_units(m, specs);
    free(specs);
    for (int32_t i = 0; status == TESS_OK && i < plan->site.param_count; i++) {
        status = find_kv_groups(m, m->params[i].layout);
    }
    TESS_TRY(tess_group_agree(everyone, status));
    if (!plan->site.head) return TESS_OK;
    const tess_tp_loss_opts loss_opts = TESS_TP_LOSS_OPTS(.data_group = m->data_group);
    return tess_tp_loss_create(m->tp, m->params[plan->site.head - 1].layout, TESS_IGNORE_INDEX,
                               &loss_opts, &m->loss);
}

tess_status tess_model_create(tess_mesh *mesh, const tess_layer *layers, int32_t count,
                              const tess_model_opts *opts, tess_model **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(mesh);
    tess_model *m = NULL;
    tess_status status = TESS_NEW(m, 1);
    if (m) {
        m->mesh = tess_mesh_retain(mesh);
        m->context = tess_mesh_context(mesh);
        m->stream = tess_context_stream(m->context);
        status = prepare(m, layers, count, opts);
    }
    status = tess_mesh_agree(mesh, status, m ? digest_of(&m->plan) : 0, __func__);
    if (status == TESS_OK) status = connect(m);
    if (status != TESS_OK) tess_model_release(&m);
    *out = m;
    return status;
}

void tess_model_release(tess_model **model) {
    if (!model || !*model) return;
    tess_model *m = *model;
    *model = NULL;
    tess_memory_free(m->context, m->arena);
    tess_memory_free(m->context, m->tokens);
    tess_event_release(&m->uploaded);
    tess_fsdp_release(&m->fsdp);
    tess_tp_loss_release(&m->loss);
    for (int32_t i = 0; m->params && i < m->plan.site.param_count; i++) {
        tess_dtensor_release(&m->params[i].layout);
    }
    tess_tp_release(&m->tp);
    tess_model_plan_release(&m->plan);
    tess_mesh_release(&m->mesh);
    free(m->params);
    free((void *)m->values);
    free(m->grads);
    free(m->starts);
    free((void *)m->kv_groups);
    free(m);
}

tess_fsdp *tess_model_fsdp(const tess_model *model) {
    return model->fsdp;
}

typedef struct first_values {
    tess_stream *stream;
    tess_rng rng;
    const tess_nn_param *param;
} first_values;

static tess_status write_first_values(void *user, const tess_sharded_tensor *values) {
    first_values first = *(const first_values *)user;
    return tess_random_normal(first.stream, &first.rng, values, (float)first.param->mean,
                              (float)first.param->deviation);
}

/* Adapters have draws of their own, so that the other parameters' values do not depend on them. */
static tess_status draw(tess_model *model, uint64_t seed, bool adapters) {
    tess_rng rng = {seed, adapters ? UINT64_C(1) << 31 : 0};
    TESS_TRY(tess_fsdp_reshard(model->fsdp));
    for (int32_t i = 0; i < model->plan.site.param_count; i++) {
        const tess_nn_param *param = &model->plan.site.params[i];
        if (param->tied_to || param->is_adapter != adapters) continue;
        first_values first = {model->stream, rng, param};
        TESS_TRY(tess_param_fill(model->params[i].handle, write_first_values, &first));
        rng.draw++;
    }
    return TESS_OK;
}

tess_status tess_model_init(tess_model *model, uint64_t seed) {
    TESS_REQUIRE(model);
    TESS_TRY(draw(model, seed, false));
    return draw(model, seed, true);
}

tess_status tess_model_init_adapters(tess_model *model, uint64_t seed) {
    TESS_REQUIRE(model);
    return draw(model, seed, true);
}

int64_t tess_model_share(const tess_model *model, int64_t samples, int64_t *first) {
    const tess_span span = tess_even_share(samples, tess_group_size(model->data_group),
                                           tess_group_rank(model->data_group));
    if (first) *first = span.begin;
    return span.end - span.begin;
}

void tess_model_describe(const tess_model *m, tess_model_info *info) {
    tess_model_info ours = TESS_SIZED(tess_model_info, .param_numel = m->plan.param_numel,
                                      .trained_numel = m->plan.trained_numel,
                                      .dp_bytes = tess_group_received_bytes(m->dp_group),
                                      .tp_bytes = tess_group_received_bytes(m->tp_group));
    if (m->replicate_group) ours.replicate_bytes = tess_group_received_bytes(m->replicate_group);
    if (m->data_group != m->dp_group && m->data_group != m->replicate_group) {
        ours.dp_bytes += tess_group_received_bytes(m->data_group);
    }
    for (int32_t i = 0; i < m->kv_group_count; i++) {
        ours.tp_bytes += tess_group_received_bytes(m->kv_groups[i]);
    }
    for (int32_t i = 0; i < m->plan.site.shared_count && !ours.warning; i++) {
        const tess_attention *attention = m->plan.site.shared[i].attention;
        if (!attention) continue;
        ours.attention = tess_attention_path(attention);
        ours.warning = tess_attention_warning(attention);
    }
    tess_opts_export(info, &ours, sizeof ours);
}
