/* Building an optimizer: its groups, and state cut like the shards. */
#include "shard/optim/optim.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Where the parameter's entry number is kept; NULL if it is in none of the roots. */
static int32_t *entry_number(const tess_optim *optim, const tess_param *param) {
    for (int32_t i = 0; i < optim->root_count && param; i++)
        if (optim->roots[i] == param->info.unit->root) return &optim->entry_of[i][param->index];
    return NULL;
}

static void claim(tess_optim *optim, tess_param *param, int32_t group) {
    int32_t *number = entry_number(optim, param);
    if (param->info.kind != TESS_PARAM_TRAINABLE || *number) return;
    optim->entries[optim->entry_count] = (tess_optim_entry){param, group};
    *number = ++optim->entry_count;
}

static bool matches(const tess_optim_group *group, const tess_param_info *info) {
    bool found = tess_optim_group_matches(group, info->name);
    for (int32_t i = 0; i < info->alias_count && !found; i++)
        found = tess_optim_group_matches(group, info->aliases[i]);
    return found;
}

static tess_status select_params(tess_optim *optim, const tess_optim_group *given, int32_t group,
                                 bool *matched) {
    if (given->param_count < 0 || (given->param_count > 0 && !given->params))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d parameters are given at %p", given->param_count,
                         (const void *)given->params);
    for (int32_t i = 0; i < given->param_count; i++) {
        if (!entry_number(optim, given->params[i]))
            return TESS_FAIL(TESS_ERR_ARGUMENT, "parameter number %d is in none of the roots", i);
        claim(optim, given->params[i], group);
    }
    *matched = !given->pattern;
    if (given->params && !given->pattern) return TESS_OK;

    for (int32_t r = 0; r < optim->root_count; r++) {
        for (int32_t i = 0; i < optim->roots[r]->param_count; i++) {
            tess_param *param = optim->roots[r]->params[i];
            if (!matches(given, &param->info)) continue;
            claim(optim, param, group);
            *matched = true;
        }
    }
    return TESS_OK;
}

/* A pattern may match only another pipeline stage's parameters, or another rank's experts. */
static tess_status check_matches(const tess_optim *optim, const tess_optim_group *groups) {
    tess_group *mesh = tess_mesh_group(optim->roots[0]->mesh);
    double most = optim->group_count;
    tess_status status = tess_group_host_all_reduce(mesh, &most, 1, TESS_MAX);
    for (int32_t i = 0; i < most; i++) {
        const bool own = i < optim->group_count;
        double matched = own ? optim->matched[i] : 0;
        TESS_TRY(tess_group_host_all_reduce(mesh, &matched, 1, TESS_MAX));
        if (!own || matched || status != TESS_OK) continue;
        const tess_optim_group *group = TESS_SIZED_ITEM(groups, i);
        status = TESS_FAIL(TESS_ERR_NOT_FOUND, "optimizer group %d: no parameter matches '%s'", i,
                           group->pattern);
    }
    return status;
}

static tess_status add_groups(tess_optim *optim, const tess_optim_group *groups, int32_t count) {
    if (count < 1 || !groups) return TESS_FAIL(TESS_ERR_ARGUMENT, "an optimizer needs a group");
    TESS_TRY(TESS_NEW(optim->groups, count));
    TESS_TRY(TESS_NEW(optim->matched, count));
    optim->group_count = count;
    for (int32_t i = 0; i < count; i++) {
        tess_optim_group given;
        tess_status status = TESS_IMPORT(tess_optim_group, &given, TESS_SIZED_ITEM(groups, i));
        if (status == TESS_OK) status = tess_optim_group_keep(&given, &optim->groups[i]);
        if (status == TESS_OK) status = select_params(optim, &given, i, &optim->matched[i]);
        TESS_TRY(tess_error_wrap(status, "optimizer group %d", i));
    }
    return TESS_OK;
}

static tess_status add_roots(tess_optim *optim, tess_fsdp *first) {
    const tess_optim_opts *opts = &optim->opts;
    if (opts->more_root_count < 0 || (opts->more_root_count > 0 && !opts->more_roots))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "more_roots does not hold %" PRId64 " roots",
                         opts->more_root_count);
    TESS_TRY(TESS_NEW(optim->roots, opts->more_root_count + 1));
    TESS_TRY(TESS_NEW(optim->entry_of, opts->more_root_count + 1));
    int64_t params = 0;
    for (int32_t i = 0; i <= opts->more_root_count; i++) {
        tess_fsdp *root = i == 0 ? first : opts->more_roots[i - 1];
        bool fits = root && root->context == optim->context;
        for (int32_t j = 0; j < i; j++) fits = fits && optim->roots[j] != root;
        if (!fits)
            return TESS_FAIL(TESS_ERR_ARGUMENT,
                             "more_roots[%d] is NULL, repeated or of another context", i - 1);
        TESS_TRY(tess_fsdp_check_ready(root, "tess_optim_create"));
        optim->roots[optim->root_count++] = tess_fsdp_retain(root);
        TESS_TRY(TESS_NEW(optim->entry_of[i], root->param_count));
        params += root->param_count;
    }
    TESS_TRY(TESS_NEW(optim->entries, params));
    return TESS_NEW(optim->extras, params);
}

static tess_status list_matrices(tess_optim *optim) {
    tess_matrices *list = &optim->matrices;
    for (int32_t i = 0; i < optim->entry_count; i++) {
        const tess_param_info *info = &optim->entries[i].param->info;
        const tess_optim_group *group = &optim->groups[optim->entries[i].group];
        tess_group *mesh = tess_mesh_group(info->unit->mesh);
        const tess_matrix_plan like = {
            .entry = i, .name = info->name, .mesh = mesh, .ranks = tess_group_size(mesh)};
        optim->extras[i].first_matrix = list->count;
        if (group->matrix_rule)
            TESS_TRY(tess_error_wrap(tess_matrices_add(list, group, &info->binding->layout, like),
                                     "parameter '%s'", info->name));
        optim->extras[i].matrix_count = list->count - optim->extras[i].first_matrix;
    }
    return tess_matrices_assign(list);
}

/* Describes a state of `param`, or of its `matrix`, but for its address. */
static tess_status describe_slot(const tess_optim_group *group, const tess_optim_state_spec *spec,
                                 const tess_param *param, const tess_matrix_plan *matrix,
                                 tess_piece *pieces, tess_optim_slot *slot) {
    *slot = (tess_optim_slot){spec->name, spec->scalar || spec->shape, matrix ? matrix->part : -1};
    if (!slot->whole) {
        slot->tensor = tess_param_view_like(param, NULL, spec->dtype, pieces);
        return TESS_OK;
    }
    const tess_group *holders = tess_mesh_group(param->info.unit->mesh);
    tess_shape shape = matrix ? matrix->shape : param->info.shard.shape;
    TESS_TRY(tess_optim_state_shape(group, spec, &shape));
    pieces->box = tess_box_whole(&shape);
    pieces->box.replicas = matrix ? 1 : tess_group_size(holders);
    pieces->box.replica = matrix ? 0 : tess_group_rank(holders);
    const bool held = !matrix || matrix->owner == tess_group_rank(holders);
    slot->tensor = (tess_sharded_tensor){
        shape, spec->dtype, matrix ? TESS_MEMORY_DEVICE : param->info.shard.memory,
        .pieces = pieces, .piece_count = held && tess_shape_numel(&shape) > 0};
    return TESS_OK;
}

static int64_t slot_bytes(const tess_optim_slot *slot, const tess_param *param) {
    const tess_sharded_tensor *tensor = &slot->tensor;
    const int64_t numel = slot->whole ? tensor->piece_count * tess_shape_numel(&tensor->shape)
                                      : param->info.shard_numel;
    return tess_state_bytes(numel, tensor->dtype);
}

/* Lays out the entry's states behind `bytes`, by memory, and hands them out once that is there. */
static tess_status place_states(tess_optim *optim, int32_t index, int64_t *bytes) {
    tess_optim_entry *entry = &optim->entries[index];
    tess_optim_extra *extra = &optim->extras[index];
    const tess_optim_group *group = &optim->groups[entry->group];
    const int64_t pieces_each = tess_max(entry->param->info.shard.piece_count, 1);
    const int32_t count = group->state_count * (1 + extra->matrix_count);
    if (!entry->slots) {
        TESS_TRY(TESS_NEW(entry->slots, count));
        TESS_TRY(TESS_NEW(extra->states, count));
        TESS_TRY(TESS_NEW(extra->pieces, count * pieces_each));
    }
    entry->slot_count = 0;
    for (int32_t i = 0; i < count; i++) {
        const tess_optim_state_spec *spec = &group->states[i % group->state_count];
        const int32_t row = i / group->state_count;
        if (tess_optim_state_is_owned(group, spec) != (row > 0)) continue;
        const tess_matrix_plan *matrix =
            row > 0 ? &optim->matrices.items[extra->first_matrix + row - 1] : NULL;
        tess_piece *pieces = extra->pieces + i * pieces_each;
        tess_optim_slot *slot = &entry->slots[entry->slot_count++];
        TESS_TRY(tess_error_wrap(describe_slot(group, spec, entry->param, matrix, pieces, slot),
                                 "parameter '%s'", entry->param->info.name));
        const tess_memory memory = slot->tensor.memory;
        slot->data = extra->states[i] = tess_element(optim->state[memory], TESS_U8, bytes[memory]);
        for (int64_t j = 0; j < slot->tensor.piece_count; j++) pieces[j].data = slot->data;
        bytes[memory] += slot_bytes(slot, entry->param);
    }
    return TESS_OK;
}

static tess_status allocate_states(tess_optim *optim) {
    int64_t bytes[TESS_COUNT_OF(optim->state)] = {0}, placed[TESS_COUNT_OF(optim->state)] = {0};
    for (int32_t i = 0; i < optim->entry_count; i++) TESS_TRY(place_states(optim, i, bytes));
    for (tess_memory memory = 0; memory < TESS_COUNT_OF(bytes); memory++) {
        TESS_TRY(tess_memory_alloc(optim->context, memory, (size_t)bytes[memory],
                                   &optim->state[memory]));
        TESS_TRY(tess_zero_in(tess_context_stream(optim->context), memory, optim->state[memory],
                              TESS_F32, bytes[memory] / (int64_t)sizeof(float)));
    }
    for (int32_t i = 0; i < optim->entry_count; i++) TESS_TRY(place_states(optim, i, placed));
    return TESS_OK;
}

/* Each element counts in the norm once, on the first of the ranks that hold it. */
static tess_status find_counted(const tess_param *param, tess_runs *runs) {
    const tess_sharded_tensor *grad = &param->grad;
    int64_t numel = 0;
    for (int64_t i = 0; i < grad->piece_count; i++)
        if (grad->pieces[i].box.replica == 0) numel += tess_box_numel(&grad->pieces[i].box);
    if (numel == param->info.shard_numel) {
        const tess_box all = tess_box_whole(&(tess_shape)TESS_SHAPE(numel));
        return tess_runs_add_box(runs, &all);
    }
    for (int64_t i = 0; i < grad->piece_count; i++)
        if (grad->pieces[i].box.replica == 0)
            TESS_TRY(tess_runs_add_box(runs, &grad->pieces[i].box));
    return TESS_OK;
}

static tess_status prepare_steps(tess_optim *optim) {
    size_t runs = 1; /* the norm of the offloaded gradients is an item too */
    for (int32_t i = 0; i < optim->entry_count; i++) {
        TESS_TRY(find_counted(optim->entries[i].param, &optim->extras[i].counted));
        runs += optim->extras[i].counted.count;
    }
    TESS_TRY(TESS_NEW(optim->norm_items, runs));
    TESS_TRY(TESS_NEW(optim->adam_items, optim->entry_count));
    TESS_TRY(tess_event_create(optim->context, &optim->measured));
    const tess_fsdp *root = optim->roots[0];
    const tess_dtype reduced = root->units.count ? root->units.items[0]->plan.policy.reduce_dtype
                                                 : root->opts.reduce_dtype;
    optim->exact_norm = optim->opts.norm_p == 2 && reduced == TESS_F64;
    const size_t bytes =
        sizeof *optim->on_host + optim->exact_norm * (2 * sizeof *optim->on_host->digits);
    TESS_TRY(
        tess_memory_alloc(optim->context, TESS_MEMORY_DEVICE, bytes, (void **)&optim->on_device));
    return tess_memory_alloc(optim->context, TESS_MEMORY_PINNED, bytes, (void **)&optim->on_host);
}

static tess_status build_optim(tess_optim *optim, tess_fsdp *fsdp, const tess_optim_group *groups,
                               int32_t group_count) {
    if (!(optim->opts.max_norm >= 0))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "max_norm is %g", optim->opts.max_norm);
    if (!(optim->opts.norm_p > 0))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "norm_p is %g", optim->opts.norm_p);
    TESS_TRY(add_roots(optim, fsdp));
    TESS_TRY(add_groups(optim, groups, group_count));
    TESS_TRY(list_matrices(optim));
    TESS_TRY(allocate_states(optim));
    return prepare_steps(optim);
}

tess_status tess_optim_create(tess_fsdp *fsdp, const tess_optim_group *groups, int32_t group_count,
                              const tess_optim_opts *opts, tess_optim **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(fsdp);
    tess_optim_opts ours = {0};
    tess_optim *optim = NULL;
    tess_status status = TESS_IMPORT(tess_optim_opts, &ours, opts);
    if (status != TESS_OK || !ours.norm_group) ours.norm_group = tess_mesh_group(fsdp->mesh);
    if (ours.norm_p == 0) ours.norm_p = 2;
    if (status == TESS_OK) status = TESS_NEW(optim, 1);
    if (status == TESS_OK) {
        optim->context = fsdp->context;
        optim->opts = ours;
        status = build_optim(optim, fsdp, groups, group_count);
        optim->opts.more_roots = NULL;
    }
    /* Pipeline stages have parameters and groups of their own, and share only the clipping. */
    const double clipping[] = {ours.max_norm, ours.norm_p};
    status = tess_control_agree(tess_group_control(ours.norm_group), status,
                                tess_digest_bytes(0, clipping, sizeof clipping), __func__);
    if (status == TESS_OK && optim)
        status = tess_group_agree(ours.norm_group, check_matches(optim, groups));
    if (status == TESS_OK && optim)
        status = tess_group_agree(ours.norm_group, tess_routes_create(optim));
    if (status != TESS_OK) tess_optim_release(&optim);
    *out = optim;
    return status;
}

void tess_optim_release(tess_optim **handle) {
    if (!handle || !*handle) return;
    tess_optim *optim = *handle;
    *handle = NULL;
    tess_routes_release(optim);
    free(optim->matrices.items);
    tess_optim **stepped = tess_context_stepped(optim->context);
    if (*stepped == optim) *stepped = NULL;
    for (size_t i = 0; i < TESS_COUNT_OF(optim->state); i++)
        tess_memory_free(optim->context, optim->state[i]);
    tess_memory_free(optim->context, optim->on_device);
    tess_memory_free(optim->context, optim->on_host);
    tess_event_release(&optim->measured);
    for (int32_t i = 0; i < optim->entry_count; i++) {
        free(optim->entries[i].slots);
        free(optim->extras[i].counted.items);
        free(optim->extras[i].pieces);
        free((void *)optim->extras[i].states);
    }
    for (int32_t i = 0; i < optim->group_count; i++) tess_optim_group_clear(&optim->groups[i]);
    for (int32_t i = 0; i < optim->root_count; i++) {
        free(optim->entry_of[i]);
        if (optim->roots[i]->stepped_by == optim) optim->roots[i]->stepped_by = NULL;
        tess_fsdp_release(&optim->roots[i]);
    }
    free((void *)optim->roots);
    free((void *)optim->entry_of);
    free(optim->groups);
    free(optim->matched);
    free(optim->entries);
    free(optim->extras);
    free(optim->norm_items);
    free(optim->adam_items);
    free(optim);
}

tess_status tess_optim_set_lr(tess_optim *optim, int32_t group, double lr) {
    TESS_REQUIRE(optim);
    if (group < TESS_ALL_GROUPS || group >= optim->group_count)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the optimizer has %d groups, and no group %d",
                         optim->group_count, group);
    TESS_TRY(tess_optim_check_range("lr", lr, INFINITY));
    for (int32_t i = 0; i < optim->group_count; i++)
        if (group == TESS_ALL_GROUPS || group == i) optim->groups[i].lr = lr;
    return TESS_OK;
}

static bool is_called(const tess_optim_slot *slot, const tess_param *param, const char *name) {
    const tess_sharded_tensor *shard = &param->info.shard;
    if (slot->part >= 0 && shard->part_count > 0 && shard->parts[0].name) {
        const size_t length = strlen(shard->parts[slot->part].name);
        if (strncmp(name, shard->parts[slot->part].name, length) != 0 || name[length] != '/')
            return false;
        name += length + 1;
    }
    return strcmp(slot->name, name) == 0;
}

tess_status tess_optim_state(const tess_optim *optim, const tess_param *param, const char *name,
                             const tess_sharded_tensor **out) {
    TESS_REQUIRE(optim);
    TESS_REQUIRE(param);
    TESS_REQUIRE(name);
    TESS_REQUIRE(out);
    const int32_t *number = entry_number(optim, param);
    const tess_optim_entry *entry = number && *number ? &optim->entries[*number - 1] : NULL;
    for (int32_t i = 0; entry && i < entry->slot_count; i++) {
        if (!is_called(&entry->slots[i], param, name)) continue;
        *out = &entry->slots[i].tensor;
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_NOT_FOUND, "parameter '%s' has no optimizer state '%s'",
                     param->info.name, name);
}

tess_fsdp *const *tess_optim_roots(const tess_optim *optim, int32_t *count) {
    *count = optim->root_count;
    return optim->roots;
}

const tess_optim_entry *tess_optim_entries(const tess_optim *optim, int32_t *count) {
    *count = optim->entry_count;
    return optim->entries;
}
