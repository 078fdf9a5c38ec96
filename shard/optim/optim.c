/* Building an optimizer: its groups, and state cut like the shards. */
#include "shard/optim/optim.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const tess_optim_state_spec adam_states[] = {
    [TESS_ADAM_AVERAGE] = TESS_OPTIM_STATE_SPEC(.name = "exp_avg", .dtype = TESS_F32),
    [TESS_ADAM_SQUARES] = TESS_OPTIM_STATE_SPEC(.name = "exp_avg_sq", .dtype = TESS_F32),
    [TESS_ADAM_STEP] = TESS_OPTIM_STATE_SPEC(.name = "step", .dtype = TESS_I64, .scalar = 1)};

static tess_status check_range(const char *name, double value, double limit) {
    if (value >= 0 && value < limit) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %g, outside [0, %g)", name, value, limit);
}

static double or_default(double value, double fallback) {
    return value == TESS_OPTIM_ZERO ? 0 : value == 0 ? fallback : value;
}

static tess_status copy_states(tess_optim_group *group, const tess_optim_state_spec *specs,
                               int32_t count) {
    tess_optim_state_spec *copies = NULL;
    TESS_TRY(TESS_NEW(copies, count));
    group->states = copies;
    group->state_count = count;
    for (int32_t i = 0; i < count; i++) {
        tess_optim_state_spec spec;
        TESS_TRY(TESS_IMPORT(tess_optim_state_spec, &spec, TESS_SIZED_ITEM(specs, i)));
        const char *name = spec.name;
        if (!name || !name[0] || strchr(name, '/'))
            return TESS_FAIL(TESS_ERR_ARGUMENT, "state %d needs a name without '/'", i);
        for (int32_t j = 0; j < i; j++)
            if (strcmp(copies[j].name, name) == 0)
                return TESS_FAIL(TESS_ERR_EXISTS, "two states are called '%s'", name);
        TESS_TRY(tess_dtype_check(spec.dtype, name));
        char *copy = NULL;
        TESS_TRY(tess_string_copy(name, &copy));
        copies[i] = spec;
        copies[i].name = copy;
    }
    return TESS_OK;
}

static tess_status keep_group(const tess_optim_group *given, tess_optim_group *kept) {
    *kept = (tess_optim_group)TESS_OPTIM_GROUP(.lr = given->lr, .weight_decay = given->weight_decay,
                                               .beta1 = or_default(given->beta1, 0.9),
                                               .beta2 = or_default(given->beta2, 0.999),
                                               .eps = or_default(given->eps, 1e-8),
                                               .rule = given->rule, .user = given->user);
    TESS_TRY(check_range("lr", kept->lr, INFINITY));
    TESS_TRY(check_range("weight_decay", kept->weight_decay, INFINITY));
    TESS_TRY(check_range("beta1", kept->beta1, 1));
    TESS_TRY(check_range("beta2", kept->beta2, 1));
    TESS_TRY(check_range("eps", kept->eps, INFINITY));
    if (given->state_count < 0 || (given->state_count > 0 && (!given->states || !given->rule)))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d states need their specs and a rule",
                         given->state_count);
    if (given->rule) return copy_states(kept, given->states, given->state_count);
    return copy_states(kept, adam_states, TESS_COUNT_OF(adam_states));
}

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

static bool matches(const char *pattern, const tess_param_info *info) {
    bool found = fnmatch(pattern, info->name, 0) == 0;
    for (int32_t i = 0; i < info->alias_count && !found; i++)
        found = fnmatch(pattern, info->aliases[i], 0) == 0;
    return found;
}

static tess_status select_params(tess_optim *optim, const tess_optim_group *given, int32_t group) {
    if (given->param_count < 0 || (given->param_count > 0 && !given->params))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d parameters are given at %p", given->param_count,
                         (const void *)given->params);
    for (int32_t i = 0; i < given->param_count; i++) {
        if (!entry_number(optim, given->params[i]))
            return TESS_FAIL(TESS_ERR_ARGUMENT, "parameter number %d is in none of the roots", i);
        claim(optim, given->params[i], group);
    }
    if (given->params && !given->pattern) return TESS_OK;

    bool matched = !given->pattern;
    for (int32_t r = 0; r < optim->root_count; r++) {
        for (int32_t i = 0; i < optim->roots[r]->param_count; i++) {
            tess_param *param = optim->roots[r]->params[i];
            if (given->pattern && !matches(given->pattern, &param->info)) continue;
            claim(optim, param, group);
            matched = true;
        }
    }
    if (matched) return TESS_OK;
    return TESS_FAIL(TESS_ERR_NOT_FOUND, "no parameter matches '%s'", given->pattern);
}

static tess_status add_groups(tess_optim *optim, const tess_optim_group *groups, int32_t count) {
    if (count < 1 || !groups) return TESS_FAIL(TESS_ERR_ARGUMENT, "an optimizer needs a group");
    TESS_TRY(TESS_NEW(optim->groups, count));
    optim->group_count = count;
    for (int32_t i = 0; i < count; i++) {
        tess_optim_group given;
        tess_status status = TESS_IMPORT(tess_optim_group, &given, TESS_SIZED_ITEM(groups, i));
        if (status == TESS_OK) status = keep_group(&given, &optim->groups[i]);
        if (status == TESS_OK) status = select_params(optim, &given, i);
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

static size_t state_bytes(const tess_param *param, const tess_optim_state_spec *spec) {
    return (size_t)tess_state_bytes(spec->scalar ? 1 : param->info.shard_numel, spec->dtype);
}

static tess_sharded_tensor scalar_view(const tess_param *param, void *data, tess_dtype dtype,
                                       tess_piece *piece) {
    const tess_group *holders = tess_mesh_group(param->info.unit->mesh);
    const tess_shape scalar = {0};
    *piece = (tess_piece){data, tess_box_whole(&scalar)};
    piece->box.replicas = tess_group_size(holders);
    piece->box.replica = tess_group_rank(holders);
    return (tess_sharded_tensor){
        .dtype = dtype, .memory = param->info.shard.memory, .pieces = piece, .piece_count = 1};
}

/* Hands the entry its states from *cursor on. */
static tess_status place_states(const tess_optim_group *group, tess_optim_entry *entry,
                                tess_optim_extra *extra, char **cursor) {
    const tess_param *param = entry->param;
    const int64_t pieces_each = tess_max(param->info.shard.piece_count, 1);
    TESS_TRY(TESS_NEW(entry->slots, group->state_count));
    TESS_TRY(TESS_NEW(extra->states, group->state_count));
    TESS_TRY(TESS_NEW(extra->pieces, group->state_count * pieces_each));
    entry->slot_count = group->state_count;
    for (int32_t i = 0; i < group->state_count; i++) {
        const tess_optim_state_spec *spec = &group->states[i];
        void *data = extra->states[i] = *cursor;
        entry->slots[i] =
            (tess_optim_slot){spec->name, spec->scalar != 0, data,
                              (spec->scalar ? scalar_view : tess_param_view_like)(
                                  param, data, spec->dtype, extra->pieces + i * pieces_each)};
        *cursor = tess_element(*cursor, TESS_U8, (int64_t)state_bytes(param, spec));
    }
    return TESS_OK;
}

static tess_status allocate_states(tess_optim *optim) {
    size_t bytes[TESS_COUNT_OF(optim->state)] = {0};
    char *cursors[TESS_COUNT_OF(optim->state)];
    for (int32_t i = 0; i < optim->entry_count; i++) {
        const tess_param *param = optim->entries[i].param;
        const tess_optim_group *group = &optim->groups[optim->entries[i].group];
        for (int32_t j = 0; j < group->state_count; j++)
            bytes[param->info.shard.memory] += state_bytes(param, &group->states[j]);
    }
    for (tess_memory memory = 0; memory < TESS_COUNT_OF(bytes); memory++) {
        TESS_TRY(tess_memory_alloc(optim->context, memory, bytes[memory], &optim->state[memory]));
        TESS_TRY(tess_zero_in(tess_context_stream(optim->context), memory, optim->state[memory],
                              TESS_F32, (int64_t)(bytes[memory] / sizeof(float))));
        cursors[memory] = optim->state[memory];
    }
    for (int32_t i = 0; i < optim->entry_count; i++) {
        tess_optim_entry *entry = &optim->entries[i];
        TESS_TRY(place_states(&optim->groups[entry->group], entry, &optim->extras[i],
                              &cursors[entry->param->info.shard.memory]));
    }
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
    TESS_TRY(tess_memory_alloc(optim->context, TESS_MEMORY_DEVICE, sizeof *optim->on_device,
                               (void **)&optim->on_device));
    return tess_memory_alloc(optim->context, TESS_MEMORY_PINNED, sizeof *optim->on_host,
                             (void **)&optim->on_host);
}

static tess_status build_optim(tess_optim *optim, tess_fsdp *fsdp, const tess_optim_group *groups,
                               int32_t group_count) {
    if (!(optim->opts.max_norm >= 0))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "max_norm is %g", optim->opts.max_norm);
    if (!(optim->opts.norm_p > 0))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "norm_p is %g", optim->opts.norm_p);
    TESS_TRY(add_roots(optim, fsdp));
    TESS_TRY(add_groups(optim, groups, group_count));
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
    if (status != TESS_OK) tess_optim_release(&optim);
    *out = optim;
    return status;
}

void tess_optim_release(tess_optim **handle) {
    if (!handle || !*handle) return;
    tess_optim *optim = *handle;
    *handle = NULL;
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
    for (int32_t i = 0; i < optim->group_count; i++) {
        for (int32_t j = 0; j < optim->groups[i].state_count; j++)
            free((void *)optim->groups[i].states[j].name);
        free((void *)optim->groups[i].states);
    }
    for (int32_t i = 0; i < optim->root_count; i++) {
        free(optim->entry_of[i]);
        if (optim->roots[i]->stepped_by == optim) optim->roots[i]->stepped_by = NULL;
        tess_fsdp_release(&optim->roots[i]);
    }
    free((void *)optim->roots);
    free((void *)optim->entry_of);
    free(optim->groups);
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
    TESS_TRY(check_range("lr", lr, INFINITY));
    for (int32_t i = 0; i < optim->group_count; i++)
        if (group == TESS_ALL_GROUPS || group == i) optim->groups[i].lr = lr;
    return TESS_OK;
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
        if (strcmp(entry->slots[i].name, name) != 0) continue;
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
