/* Building a unit: declare it locally, agree, find its groups and fill its shards, agree, commit.
 */
#include "shard/fsdp/internal.h"

#include <search.h>
#include <stdlib.h>

static int32_t axis_size(const tess_mesh *mesh, int32_t axis) {
    return axis < 0 ? 0 : (int32_t)tess_mesh_shape(mesh)->dims[axis];
}

static tess_status find_site(const tess_fsdp *fsdp, const tess_unit_opts *opts,
                             tess_ext_site *site) {
    const char *shard = opts->shard_axis, *replicate = opts->replicate_axis;
    if (!opts->mesh && !shard) shard = fsdp->shard_axis;
    if (!opts->mesh && !replicate) replicate = fsdp->opts.replicate_axis;
    if (!shard) return TESS_FAIL(TESS_ERR_ARGUMENT, "a mesh of its own needs a shard_axis");
    if (tess_mesh_context(site->mesh) != fsdp->context)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "its mesh is of another context");
    TESS_TRY(tess_mesh_find_axis(site->mesh, shard, &site->shard_axis));
    if (replicate) TESS_TRY(tess_mesh_find_axis(site->mesh, replicate, &site->replicate_axis));
    if (site->shard_axis == site->replicate_axis)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "axis '%s' cannot both shard and replicate", shard);
    return TESS_OK;
}

static tess_status find_relatives(tess_unit *unit, const tess_unit_opts *opts) {
    if ((opts->parent && opts->parent->root != unit->root) ||
        (opts->block && opts->block->root != unit->root))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "its parent or `block` is in another root");
    unit->parent = opts->parent;
    if (opts->block) {
        if (opts->parent && opts->parent != opts->block->parent)
            return TESS_FAIL(TESS_ERR_ARGUMENT, "its parent '%s' is not that of its `block` '%s'",
                             opts->parent->name, opts->block->name);
        unit->parent = opts->block->parent;
        unit->hook_group = opts->block->hook_group;
    }
    tess_units *members = &unit->hook_group->members;
    unit->plan.level = unit->parent ? unit->parent->plan.level + 1 : 0;
    unit->plan.member = members->count;
    return TESS_RESERVE(members->items, members->capacity, members->count + 1);
}

static tess_status list_name(tess_fsdp *fsdp, tess_name *name) {
    tess_name **entry = (tess_name **)tsearch(name, &fsdp->names, tess_name_compare);
    if (!entry) return TESS_FAIL(TESS_ERR_MEMORY, "out of memory for its name");
    if (*entry != name) return TESS_FAIL(TESS_ERR_EXISTS, "the name is taken");
    name->listed = true;
    return TESS_OK;
}

static tess_status declare_tie(tess_unit *unit, tess_name *name, const tess_param_spec *spec) {
    tess_param *param = NULL;
    TESS_TRY(tess_error_wrap(tess_fsdp_find_param(unit->root, spec->tied_to, &param), "tied_to"));
    if (!param) return TESS_FAIL(TESS_ERR_ARGUMENT, "it is tied to itself");
    if (spec->param || spec->kind || spec->shard_dim)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a tied name takes no param, kind or shard_dim");
    if (spec->extension || spec->storage_dtype || spec->param_dtype)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a tied name has its owner's extension and types");
    name->param = param;
    name->tied = true;
    return TESS_RESERVE(param->info.aliases, param->alias_capacity,
                        param->info.alias_count + unit->name_count);
}

static tess_status declare_param(tess_unit *unit, tess_name *name, const tess_param_spec *spec,
                                 const tess_ext_site *site, tess_extension *extension) {
    TESS_TRY(tess_string_copy(spec->name, &name->text));
    TESS_TRY(list_name(unit->root, name));
    if (spec->tied_to) return declare_tie(unit, name, spec);
    if (!spec->param) return TESS_FAIL(TESS_ERR_ARGUMENT, "it has neither param nor tied_to");

    tess_param *param = name->param = &unit->params[unit->plan.cut_count];
    param->info = (tess_param_info){.name = name->text, .kind = spec->kind, .unit = unit};
    param->cut = &unit->plan.cuts[unit->plan.cut_count];
    TESS_TRY(tess_ext_bind(spec->extension ? spec->extension : extension, site, spec->name,
                           spec->param, &param->info.binding));

    tess_ext_binding *binding = param->info.binding;
    const tess_tensor *local = &binding->local;
    const tess_param_outline outline = {local->shape, spec->kind, spec->shard_dim};
    tess_param_spec resolved = *spec;
    resolved.extension = binding->extension;
    TESS_TRY(tess_unit_plan_add(&unit->plan, &outline));
    TESS_TRY(tess_unit_plan_choose(&unit->plan, &resolved, local->dtype, &binding->layout));
    if (spec->kind <= TESS_PARAM_FROZEN) binding->call.form = &param->cut->form;
    if (spec->kind == TESS_PARAM_IGNORED && !local->data && param->cut->numel > 0)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "an ignored parameter needs its own data");
    return TESS_OK;
}

static tess_status declare_params(tess_unit *unit, const tess_param_spec *specs, int32_t count,
                                  const tess_ext_site *site, tess_extension *extension) {
    if (count < 0 || (count > 0 && !specs))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d parameters are given at %p", count, (void *)specs);
    TESS_TRY(tess_unit_plan_reserve(&unit->plan, count));
    TESS_TRY(TESS_NEW(unit->params, count));
    TESS_TRY(TESS_NEW(unit->names, count));
    unit->name_count = count;
    for (int32_t i = 0; i < count; i++) {
        tess_param_spec spec;
        TESS_TRY(TESS_IMPORT(tess_param_spec, &spec, TESS_SIZED_ITEM(specs, i)));
        if (!spec.name || !spec.name[0])
            return TESS_FAIL(TESS_ERR_ARGUMENT, "parameter number %d has no name", i);
        TESS_TRY(tess_error_wrap(declare_param(unit, &unit->names[i], &spec, site, extension),
                                 "parameter '%s'", spec.name));
    }
    tess_unit_plan_lay_out(&unit->plan);
    return TESS_OK;
}

/* The context ranks along the replicate axis (the slower index) and the shard axis. */
static tess_status list_data_ranks(const tess_ext_site *site, int32_t **out) {
    const tess_shape *shape = tess_mesh_shape(site->mesh);
    const tess_box whole = tess_box_whole(shape);
    const int64_t *coordinate = tess_mesh_coordinate(site->mesh);
    const int32_t *ranks = tess_group_ranks(tess_mesh_group(site->mesh));
    const int32_t shards = axis_size(site->mesh, site->shard_axis);
    const int64_t count = shards * tess_max(axis_size(site->mesh, site->replicate_axis), 1);
    TESS_TRY(TESS_NEW(*out, count));
    for (int64_t i = 0; i < count; i++) {
        int64_t position = 0;
        for (int32_t axis = 0; axis < shape->ndim; axis++)
            position += whole.stride[axis] * (axis == site->shard_axis       ? i % shards
                                              : axis == site->replicate_axis ? i / shards
                                                                             : coordinate[axis]);
        (*out)[i] = ranks[position];
    }
    return TESS_OK;
}

static tess_status declare_unit(tess_unit *unit, const tess_unit_opts *opts,
                                const tess_param_spec *specs, int32_t count, tess_ext_site *site) {
    const tess_fsdp *fsdp = unit->root;
    if (fsdp->prepared) return TESS_FAIL(TESS_ERR_STATE, "the root is prepared already");
    TESS_TRY(find_site(fsdp, opts, site));
    TESS_TRY(tess_unit_plan_configure(&unit->plan, &fsdp->opts, opts,
                                      axis_size(site->mesh, site->shard_axis),
                                      axis_size(site->mesh, site->replicate_axis)));
    TESS_TRY(find_relatives(unit, opts));
    return declare_params(unit, specs, count, site,
                          opts->extension ? opts->extension : fsdp->opts.extension);
}

static uint64_t digest_unit(const tess_unit *unit, const tess_ext_site *site) {
    const tess_unit_plan *plan = &unit->plan;
    const int32_t numbers[] = {site->shard_axis, site->replicate_axis, plan->level, plan->member};
    uint64_t digest = tess_digest_string(0, unit->name);
    digest = tess_digest_bytes(digest, &plan->policy, sizeof plan->policy);
    digest = tess_digest_bytes(digest, numbers, sizeof numbers);
    for (int32_t i = 0; i < unit->name_count; i++) {
        const tess_param *param = unit->names[i].param;
        digest = tess_digest_string(digest, unit->names[i].text);
        digest = tess_digest_string(digest, param->info.name);
        digest = tess_digest_int(digest, param->info.kind);
        digest = tess_digest_int(digest, param->cut->outline.shard_dim);
        digest = tess_digest_form(tess_digest_int(digest, param->cut->storage), &param->cut->form);
        digest = tess_digest_shape(digest, &param->info.binding->layout.shape);
    }
    return digest;
}

tess_status tess_unit_connect_post_forward(tess_unit *unit) {
    const int32_t size = tess_unit_plan_post_forward_ranks(&unit->plan);
    if (size < 2 || !unit->shard_group) return TESS_OK;
    const int32_t first = tess_group_rank(unit->shard_group) / size * size;
    return tess_group_get(unit->root->context, tess_group_ranks(unit->shard_group) + first, size,
                          &unit->weights.post_forward_group);
}

static tess_status find_strategy_groups(tess_unit *unit, const tess_ext_site *site) {
    tess_mesh *mesh = site->mesh;
    if (tess_unit_plan_hybrid(&unit->plan)) {
        TESS_TRY(tess_mesh_axis_group(mesh, tess_mesh_axis_name(mesh, site->shard_axis),
                                      &unit->shard_group));
        return tess_mesh_axis_group(mesh, tess_mesh_axis_name(mesh, site->replicate_axis),
                                    &unit->replicate_group);
    }
    *(unit->plan.shards > 1 ? &unit->shard_group : &unit->replicate_group) = unit->data_group;
    return TESS_OK;
}

/* Peers wait in each of these calls, so a failure in one does not skip the others. */
static tess_status connect_unit(tess_unit *unit, const tess_ext_site *site,
                                const int32_t *data_ranks) {
    tess_failure first = {0};
    tess_failure_keep_first(&first, tess_group_get(unit->root->context, data_ranks,
                                                   unit->plan.shards * unit->plan.replicas,
                                                   &unit->data_group));
    tess_failure_keep_first(&first, find_strategy_groups(unit, site));
    tess_failure_keep_first(&first, tess_unit_connect_post_forward(unit));
    for (int32_t i = 0; i < unit->plan.cut_count; i++)
        tess_failure_keep_first(&first, tess_ext_connect(unit->params[i].info.binding));
    return tess_failure_result(&first);
}

static tess_status fill_unit(tess_unit *unit) {
    tess_fsdp *fsdp = unit->root;
    tess_context *context = fsdp->context;
    const tess_unit_plan *plan = &unit->plan;
    const int64_t bytes = plan->shard_bytes + tess_bytes_of(plan->grads.shard, TESS_F32);
    TESS_TRY(TESS_NEW(unit->weights.placed, plan->segment_count));
    TESS_TRY(tess_event_create(context, &unit->weights.gathered));
    TESS_TRY(tess_event_create(context, &unit->grads.reduced));
    TESS_TRY(tess_slot_reserve(context, &unit->storage, plan->policy.memory, bytes));
    unit->weights.shard = unit->storage.data;
    unit->grads.shard = tess_element(unit->storage.data, TESS_U8, plan->shard_bytes);
    TESS_TRY(tess_zero_in(tess_context_stream(context), plan->policy.memory, unit->storage.data,
                          TESS_F32, bytes / (int64_t)sizeof(float)));

    size_t partial_runs = 0;
    for (int32_t i = 0; i < plan->cut_count; i++) {
        tess_param *param = &unit->params[i];
        TESS_TRY(tess_error_wrap(tess_param_place(param), "parameter '%s'", param->info.name));
        partial_runs += param->partial.count;
    }
    const int64_t batch =
        tess_max((int64_t)partial_runs,
                 tess_max((int64_t)plan->segment_count * TESS_MAX_WIRES, plan->shards));
    TESS_TRY(TESS_RESERVE(fsdp->arena->batch, fsdp->arena->batch_capacity, batch + 1));
    TESS_TRY(TESS_RESERVE(fsdp->params, fsdp->param_capacity, fsdp->param_count + plan->cut_count));
    return TESS_RESERVE(fsdp->units.items, fsdp->units.capacity, fsdp->units.count + 1);
}

static tess_status initialise_stored(tess_unit *unit) {
    for (tess_param *param = unit->params; param < unit->params + unit->plan.cut_count; param++)
        if (tess_cut_is_stored(param->cut))
            TESS_TRY(
                tess_error_wrap(tess_stored_initialise(param), "parameter '%s'", param->info.name));
    return TESS_OK;
}

static void commit_unit(tess_unit *unit) {
    tess_fsdp *fsdp = unit->root;
    fsdp->units.items[fsdp->units.count++] = unit;
    unit->hook_group->members.items[unit->hook_group->members.count++] = unit;
    for (int32_t i = 0; i < unit->name_count; i++) {
        tess_param *param = unit->names[i].param;
        if (unit->names[i].tied) {
            param->info.aliases[param->info.alias_count++] = unit->names[i].text;
        } else {
            param->index = fsdp->param_count;
            fsdp->params[fsdp->param_count++] = param;
        }
    }
}

static tess_status new_unit(tess_fsdp *fsdp, tess_mesh *mesh, const char *name, tess_unit **out) {
    if (!name || !name[0]) return TESS_FAIL(TESS_ERR_ARGUMENT, "a unit needs a name");
    TESS_TRY(TESS_NEW(*out, 1));
    (*out)->root = fsdp;
    (*out)->mesh = tess_mesh_retain(mesh);
    (*out)->hook_group = &(*out)->own_hook_group;
    return tess_string_copy(name, &(*out)->name);
}

tess_status tess_fsdp_add_unit(tess_fsdp *fsdp, const char *name, const tess_param_spec *params,
                               int32_t count, const tess_unit_opts *opts, tess_unit **out) {
    if (out) *out = NULL;
    TESS_REQUIRE(fsdp);
    tess_unit_opts ours = {0};
    tess_unit *unit = NULL;
    int32_t *data_ranks = NULL;
    tess_status status = TESS_IMPORT(tess_unit_opts, &ours, opts);
    tess_ext_site site = {status == TESS_OK && ours.mesh ? ours.mesh : fsdp->mesh, -1, -1};

    if (status == TESS_OK) status = new_unit(fsdp, site.mesh, name, &unit);
    if (status == TESS_OK) status = declare_unit(unit, &ours, params, count, &site);
    if (status == TESS_OK) status = list_data_ranks(&site, &data_ranks);
    const uint64_t digest = status == TESS_OK ? digest_unit(unit, &site) : 0;
    const tess_status agreed = tess_mesh_agree(site.mesh, status, digest, __func__);
    if (status == TESS_OK && agreed == TESS_OK) {
        status = connect_unit(unit, &site, data_ranks);
        if (status == TESS_OK) status = fill_unit(unit);
        /* The caller's tensors are free to go once the call returns. */
        const tess_status copied = tess_stream_sync(tess_context_stream(fsdp->context));
        status = tess_mesh_agree(site.mesh, status == TESS_OK ? copied : status, 0, __func__);
        if (status == TESS_OK) status = initialise_stored(unit);
    } else if (agreed != TESS_OK) {
        status = agreed;
    }
    free(data_ranks);
    if (status != TESS_OK) {
        tess_unit_destroy(unit);
        return tess_error_wrap(status, "unit '%s'", name ? name : "");
    }
    commit_unit(unit);
    if (out) *out = unit;
    return TESS_OK;
}

void tess_unit_destroy(tess_unit *unit) {
    if (!unit) return;
    tess_context *context = unit->root->context;
    /* Other roots may go on borrowing from the arena. */
    if (unit->weights.slot) unit->weights.slot->holder = NULL;
    if (unit->grads.slot) unit->grads.slot->holder = NULL;
    if (unit->root->arena->deferred == &unit->own_hook_group) unit->root->arena->deferred = NULL;

    tess_slot *slots[] = {&unit->storage, &unit->weights.own, &unit->weights.post_forward,
                          &unit->grads.own, &unit->grads.stage};
    for (size_t i = 0; i < TESS_COUNT_OF(slots); i++) tess_slot_clear(context, slots[i]);
    for (int32_t i = 0; i < unit->name_count; i++) {
        if (unit->names[i].listed) tdelete(&unit->names[i], &unit->root->names, tess_name_compare);
        tess_param_clear(&unit->params[i]);
        free(unit->names[i].text);
    }
    tess_event_release(&unit->weights.gathered);
    tess_event_release(&unit->grads.reduced);
    tess_unit_plan_clear(&unit->plan);
    tess_mesh_release(&unit->mesh);
    free((void *)unit->own_hook_group.members.items);
    free((void *)unit->own_hook_group.needs.items);
    free((void *)unit->own_hook_group.lists[TESS_PASS_FORWARD].items);
    free((void *)unit->own_hook_group.lists[TESS_PASS_BACKWARD].items);
    free(unit->weights.placed);
    free(unit->params);
    free(unit->names);
    free(unit->name);
    free(unit);
}

tess_status tess_unit_communicate(tess_unit *unit, tess_group *group, tess_stream *stream,
                                  const tess_collective *batch, int32_t count) {
    if (!unit->collective_hook) return tess_group_run(group, stream, batch, count);
    return tess_error_wrap(
        unit->collective_hook(unit->collective_user, unit, group, stream, batch, count),
        "the collective hook of unit '%s'", unit->name);
}

const char *tess_unit_name(const tess_unit *unit) {
    return unit ? unit->name : NULL;
}

tess_param *tess_unit_param(const tess_unit *unit, int32_t index) {
    return unit && index >= 0 && index < unit->name_count ? unit->names[index].param : NULL;
}
