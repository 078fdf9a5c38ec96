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
    TESS_TRY(TESS_NEW(m->ranks, tess_group_size(tess_mesh_group(m->mesh))));
    TESS_TRY(TESS_NEW(m->positions, plan->step_samples * plan->opts.length));
    if (plan->opts.documents) {
        TESS_TRY(TESS_NEW(m->starts, plan->site.setup.samples * plan->opts.length));
    }
    void *arena = NULL, *pinned = NULL;
    TESS_TRY(tess_error_wrap(
        tess_memory_alloc(m->context, TESS_MEMORY_DEVICE, (size_t)plan->arena_bytes, &arena),
        "activations (more micro-batches and recomputation make them smaller)"));
    m->arena = arena;
    TESS_TRY(
        tess_memory_alloc(m->context, TESS_MEMORY_PINNED, tess_model_pinned_bytes(plan), &pinned));
    m->pinned = pinned;
    m->tokens = (int32_t *)(m->pinned + plan->training->slots * plan->site.host_bytes);
    TESS_TRY(tess_model_pipe_create(m));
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
    const tess_model_place place = {m->context,
                                    axes,
                                    (int32_t)shape->ndim,
                                    tess_group_rank(tess_mesh_group(m->mesh)),
                                    tess_context_threads(m->context),
                                    tess_context_device(m->context)};
    TESS_TRY(tess_model_plan_create(&m->plan, &place, layers, count, opts));
    return allocate(m);
}

/* Of what decides the collectives that the ranks will run. */
static uint64_t digest_of(const tess_model_plan *plan) {
    const tess_model_opts *o = &plan->opts;
    const int64_t facts[] = {o->batch,          o->length,         o->micro_batches,
                             o->dtype,          o->recompute,      o->exact,
                             plan->layer_count, plan->param_numel, plan->trained_numel,
                             plan->unit_count,  plan->widest,      o->ep,
                             o->pp_reshard};
    const size_t bytes = plan->stage_starts ? (plan->stage_count + 1) * sizeof(int32_t) : 0;
    return tess_digest_bytes(tess_digest_bytes(0, facts, sizeof facts), plan->stage_starts, bytes);
}

/* Finds the groups of ranks that share a KV head, whose traffic counts as TP's. */
static tess_status find_kv_groups(tess_model *m, tess_dtensor *param) {
    const tess_layout *layout = tess_dtensor_layout(param);
    for (int32_t part = 0; tess_dtensor_has_partial_grads(param) && part < layout->part_count;
         part++) {
        tess_group *group = NULL;
        if (!layout->parts[part].replicate) continue;
        TESS_TRY(tess_dtensor_replica_group(param, part, &group));
        TESS_TRY(tess_model_count_group(m, group, TESS_AXIS_TP));
    }
    return TESS_OK;
}

static tess_status find_groups(tess_model *m) {
    tess_group *tp = NULL, *replicate = NULL;
    const struct {
        tess_group **group;
        unsigned along;
        tess_model_axis counted;
    } groups[] = {{&tp, TESS_ALONG_TP, TESS_AXIS_TP},
                  {&replicate, TESS_ALONG_REPLICATE, TESS_AXIS_REPLICATE},
                  {&m->pp_group, TESS_ALONG_PP, TESS_AXIS_PP},
                  {&m->cp_group, TESS_ALONG_CP, TESS_AXIS_DP},
                  {&m->ep_group, TESS_ALONG_EP, TESS_AXIS_DP},
                  {&m->data_group, TESS_ALONG_TOKENS, TESS_AXIS_DP}};
    for (size_t i = 0; i < TESS_COUNT_OF(groups); i++) {
        TESS_TRY(tess_model_group(m, groups[i].along, groups[i].group));
        TESS_TRY(tess_model_count_group(m, *groups[i].group, groups[i].counted));
    }
    return TESS_OK;
}

static tess_status connect(tess_model *m) {
    const tess_model_plan *plan = &m->plan;
    tess_group *everyone = tess_mesh_group(m->mesh);
    TESS_TRY(tess_group_agree(everyone, find_groups(m)));
    const tess_tp_opts tp_opts =
        TESS_TP_OPTS(.sequence_parallel = plan->opts.sequence_parallel, .dtype = plan->opts.dtype,
                     .max_tokens = plan->site.setup.samples * plan->site.setup.length,
                     .max_width = tess_max(plan->widest, 1));
    TESS_TRY(tess_tp_create(m->mesh, "tp", &tp_opts, &m->tp));
    tess_status status = tess_model_add_units(m);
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
    tess_memory_free(m->context, m->pinned);
    tess_model_pipe_release(m);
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
    free(m->positions);
    free(m->ranks);
    free(m->links);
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
        tess_param *handle = model->params[i].handle;
        if (handle) TESS_TRY(tess_param_fill(handle, write_first_values, &first));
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
    const tess_model_axes *axes = &model->plan.axes;
    const tess_span span = tess_even_share(samples, tess_model_axes_count(axes, TESS_ALONG_SAMPLES),
                                           tess_model_axes_place(axes, TESS_ALONG_SAMPLES));
    if (first) *first = span.begin;
    return span.end - span.begin;
}

void tess_model_describe(const tess_model *m, tess_model_info *info) {
    int64_t bytes[TESS_AXIS_COUNT + 1] = {0};
    for (int32_t i = 0; i < m->link_count; i++) {
        bytes[m->links[i].axis] += tess_group_received_bytes(m->links[i].group);
    }
    tess_model_info ours = TESS_SIZED(tess_model_info, m->plan.param_numel, m->plan.trained_numel);
    ours.pp_bytes = bytes[TESS_AXIS_PP];
    ours.replicate_bytes = bytes[TESS_AXIS_REPLICATE];
    ours.dp_bytes = bytes[TESS_AXIS_DP] - m->cp_bytes - m->ep_bytes;
    ours.cp_bytes = m->cp_bytes;
    ours.ep_bytes = m->ep_bytes;
    ours.tp_bytes = bytes[TESS_AXIS_TP];
    ours.matrix_bytes = bytes[TESS_AXIS_COUNT];
    for (int32_t i = 0; i < m->plan.site.shared_count && !ours.warning; i++) {
        const tess_attention *attention = m->plan.site.shared[i].attention;
        if (!attention) continue;
        ours.attention = tess_attention_path(attention);
        ours.warning = tess_attention_warning(attention);
    }
    tess_opts_export(info, &ours, sizeof ours);
}
