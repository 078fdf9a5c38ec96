/* The conformance run: each rule of ext.h that can be tried from outside, hook by hook. */
#include "ext/check.h"

#include "dtensor/runtime/services.h"

#include <stdlib.h>
#include <string.h>

/* The probes count in f32. */
#define MAX_SAMPLE_NUMEL (1 << 24)

/* The innermost of the wrapped extensions that has this very hook. */
static const tess_extension *owner_of(const tess_extension *extension, const char *hook) {
#define SLOT(name)                                                                                 \
    { #name, offsetof(tess_ext_hooks, name) }
    static const struct {
        const char *name;
        size_t offset;
    } slots[] = {SLOT(pre_flatten_transform),
                 SLOT(post_unflatten_transform),
                 SLOT(chunk_tensor),
                 SLOT(chunk_dtensor),
                 SLOT(pre_load_state_dict_transform),
                 SLOT(all_gather_dtensor),
                 SLOT(free_note),
                 SLOT(describe),
                 SLOT(statistics),
                 SLOT(pre_gather),
                 SLOT(post_gather)};
#undef SLOT
    size_t offset = 0;
    for (size_t i = 0; i < TESS_COUNT_OF(slots); i++) {
        if (strcmp(slots[i].name, hook) == 0) offset = slots[i].offset;
    }
    while (extension->hooks.inner && memcmp((const char *)&extension->hooks + offset,
                                            (const char *)&extension->hooks.inner->hooks + offset,
                                            sizeof(void (*)(void))) == 0) {
        extension = extension->hooks.inner;
    }
    return extension;
}

tess_status tess_trial_verdict(const tess_trial *trial, const char *hook, const char *rule,
                               tess_status status) {
    const bool blameless = status == TESS_OK || status == TESS_ERR_MEMORY ||
                           tess_context_status(trial->context) != TESS_OK;
    if (!blameless) {
        status =
            tess_error_wrap(TESS_ERR_MISMATCH, "%s breaks the rule \"%s\" on the %s shape %s", hook,
                            rule, trial->shape_kind, tess_shape_format(&trial->shape).text);
        const tess_extension *owner = owner_of(trial->extension, hook);
        if (owner != trial->extension) {
            status = tess_error_wrap(status, "wrapped extension \"%s\"", owner->hooks.name);
        }
    }
    return tess_group_agree(trial->everyone, status);
}

static int64_t bytes_in_use(tess_context *context) {
    tess_stats stats = TESS_STATS;
    tess_context_stats(context, &stats);
    return stats.device_bytes + stats.host_bytes;
}

/* Fails if the context's memory grows with a call of `action` that is not the first. */
static tess_status check_steady(const tess_trial *trial, tess_status (*action)(const tess_trial *),
                                const char *what) {
    TESS_TRY(action(trial));
    const int64_t before = bytes_in_use(trial->context);
    TESS_TRY(action(trial));
    const int64_t growth = bytes_in_use(trial->context) - before;
    if (growth <= 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MISMATCH, "%s leaves %" PRId64 " bytes allocated", what, growth);
}

static tess_status bind_and_unbind(const tess_trial *trial) {
    tess_ext_binding *binding = NULL;
    void *view = NULL;
    TESS_TRY(tess_ext_bind(trial->extension, &trial->site, "a sample", trial->param, &binding));
    binding->call.form = &trial->form;
    binding->call.statistics = trial->binding->call.statistics;
    const tess_status status =
        tess_ext_view(binding, TESS_VIEW_PARAM, NULL, TESS_F32, TESS_MEMORY_DEVICE, &view);
    tess_ext_unbind(&binding);
    return status;
}

static tess_status check_notes(const tess_trial *trial) {
    if (trial->binding->call.note && !trial->extension->frees_notes) {
        return TESS_FAIL(TESS_ERR_MISMATCH,
                         "pre_flatten_transform gives a note, but the slot is NULL");
    }
    return check_steady(trial, bind_and_unbind, "making and freeing a note");
}

static tess_status view_again(const tess_trial *trial) {
    void *views[2];
    for (int i = 0; i < 2; i++) {
        TESS_TRY(tess_ext_view(trial->binding, TESS_VIEW_PARAM, NULL, TESS_F32, TESS_MEMORY_DEVICE,
                               &views[i]));
    }
    if (views[0] == views[1]) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MISMATCH, "two equal calls give two views");
}

/* Views of all kinds must be valid at once, and follow their memory when it moves. */
static tess_status check_views(const tess_trial *trial, const tess_tensor *buffers) {
    const tess_ext_samples *samples = &trial->samples;
    for (int shift = 0; shift < 2; shift++) {
        void *views[TESS_VIEW_KINDS];
        for (int kind = 0; kind < TESS_VIEW_KINDS; kind++) {
            TESS_TRY(tess_ext_view(trial->binding, (tess_view_kind)kind,
                                   buffers[(kind + shift) % TESS_VIEW_KINDS].data, TESS_F32,
                                   TESS_MEMORY_DEVICE, &views[kind]));
            if (!views[kind]) return TESS_FAIL(TESS_ERR_MISMATCH, "a view is NULL");
        }
        for (int kind = 0; samples->view_data && kind < TESS_VIEW_KINDS; kind++) {
            const void *data = samples->view_data(samples->user, views[kind]);
            if (data == buffers[(kind + shift) % TESS_VIEW_KINDS].data) continue;
            return TESS_FAIL(TESS_ERR_MISMATCH,
                             "the view of kind %d does not show the memory last given for it",
                             kind);
        }
    }
    return TESS_OK;
}

static tess_status check_agreement(const tess_trial *trial) {
    const tess_ext_binding *binding = trial->binding;
    const tess_ext_layout *layout = binding->call.layout;
    uint64_t digest = tess_digest_int(tess_digest_shape(0, &layout->shape), layout->opaque != 0);
    for (int32_t i = 0; i < layout->part_count; i++) {
        digest = tess_digest_string(tess_digest_int(digest, layout->parts[i].size),
                                    layout->parts[i].name ? layout->parts[i].name : "");
    }
    TESS_TRY(tess_control_agree(tess_group_control(trial->everyone), TESS_OK, digest,
                                "the global shape and parts"));
    digest = tess_digest_shape(0, &binding->local.shape);
    for (int64_t i = 0; i < layout->box_count; i++) {
        const tess_box *box = &layout->boxes[i];
        digest = tess_digest_int(digest, box->offset);
        digest = tess_digest_bytes(digest, box->start, (size_t)box->ndim * sizeof box->start[0]);
        digest = tess_digest_bytes(digest, box->size, (size_t)box->ndim * sizeof box->size[0]);
    }
    return tess_control_agree(tess_group_control(binding->call.group), TESS_OK, digest,
                              "the local tensor along FSDP's axis");
}

/* Leaves the probes' values in `local`, or zeros if the layout is opaque. */
static tess_status check_layout(const tess_trial *trial, const tess_tensor *local) {
    const char *hook = "pre_flatten_transform";
    const tess_ext_call *call = &trial->binding->call;
    const tess_ext_layout *layout = call->layout;
    TESS_TRY(tess_trial_verdict(trial, hook, "ranks agree", check_agreement(trial)));
    TESS_TRY(tess_trial_verdict(trial, hook, "boxes do not overlap",
                                tess_probe_fill(trial, local->data, tess_shape_numel(&local->shape),
                                                layout->boxes, layout->box_count)));
    if (layout->opaque) return TESS_OK;

    tess_piece *pieces = NULL;
    tess_status status = tess_group_agree(trial->everyone, TESS_NEW(pieces, layout->box_count + 1));
    if (status == TESS_OK && pieces) {
        for (int64_t i = 0; i < layout->box_count; i++) pieces[i].box = layout->boxes[i];
        const tess_sharded_tensor held = {.pieces = pieces, .piece_count = layout->box_count};
        status =
            tess_trial_verdict(trial, hook, "coverage",
                               tess_probe_coverage(trial, &held, tess_group_size(call->group)));
    }
    free(pieces);
    return status;
}

static tess_status fill_shards(const tess_trial *trial, const tess_shard_list *shards) {
    for (int64_t i = 0; i < shards->tensor.piece_count; i++) {
        const tess_piece *piece = &shards->pieces[i];
        TESS_TRY(tess_probe_fill(trial, piece->data, tess_box_numel(&piece->box), &piece->box, 1));
    }
    return TESS_OK;
}

/* Chunks `local` and loads that into `loaded`, which then has the probes' values in the extension's
 * own order. With boxes to go by, a fault can be pinned on one of the two hooks. */
static tess_status check_shard_list(const tess_trial *trial, const tess_tensor *local,
                                    const tess_tensor *loaded) {
    const char *chunk = "chunk_tensor";
    const char *load = "pre_load_state_dict_transform";
    tess_ext_binding *binding = trial->binding;
    const bool opaque = binding->layout.opaque;
    tess_shard_list shards = {0};
    tess_status status = TESS_OK;
    TESS_TRY_GOTO(tess_trial_verdict(trial, chunk, "valid shards",
                                     tess_ext_chunk_tensor(binding, local, &shards)));
    TESS_TRY_GOTO(tess_trial_verdict(trial, chunk, "coverage",
                                     tess_probe_coverage(trial, &shards.tensor, 1)));
    TESS_TRY_GOTO(tess_trial_verdict(trial, chunk, "values follow the layout",
                                     opaque ? fill_shards(trial, &shards)
                                            : tess_probe_values(trial, &shards.tensor)));

    status = tess_ext_load_shards(binding, &shards.tensor, loaded);
    tess_shard_list_clear(trial->context, &shards);
    if (status == TESS_OK && !opaque) status = tess_probe_equal(trial, loaded, local);
    if (status == TESS_OK) status = tess_ext_chunk_tensor(binding, loaded, &shards);
    if (status == TESS_OK) status = tess_probe_values(trial, &shards.tensor);
    status = tess_trial_verdict(trial, load, "round trip", status);
cleanup:
    tess_shard_list_clear(trial->context, &shards);
    return status;
}

static tess_status check_dtensor(const tess_trial *trial, const tess_tensor *local,
                                 const tess_tensor *loaded) {
    const char *hook = "chunk_dtensor";
    tess_dtensor *chunk = NULL;
    tess_status status = tess_ext_chunk_dtensor(trial->binding, local, &chunk);
    /* An extension need not offer this form. */
    if (status == TESS_ERR_UNSUPPORTED &&
        trial->extension->hooks.chunk_dtensor == tess_extension_plain()->hooks.chunk_dtensor) {
        return TESS_OK;
    }
    TESS_TRY_GOTO(tess_trial_verdict(trial, hook, "valid DTensor", status));
    TESS_TRY_GOTO(tess_trial_verdict(trial, hook, "values follow the layout",
                                     tess_probe_values(trial, tess_dtensor_sharded(chunk))));
    status = tess_ext_load_dtensor(trial->binding, chunk, loaded);
    if (status == TESS_OK) status = tess_probe_equal(trial, loaded, local);
    status = tess_trial_verdict(trial, "all_gather_dtensor", "round trip", status);
cleanup:
    tess_dtensor_release(&chunk);
    return status;
}

static tess_status make_buffers(const tess_trial *trial, tess_tensor *buffers) {
    const tess_shape *shape = &trial->binding->local.shape;
    if (tess_shape_numel(&trial->binding->call.layout->shape) > MAX_SAMPLE_NUMEL) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a sample has over %d elements", MAX_SAMPLE_NUMEL);
    }
    for (int i = 0; i < TESS_VIEW_KINDS; i++) {
        buffers[i] = (tess_tensor){NULL, TESS_F32, TESS_MEMORY_DEVICE, *shape};
        TESS_TRY(tess_memory_alloc(trial->context, TESS_MEMORY_DEVICE,
                                   (size_t)tess_shape_numel(shape) * sizeof(float),
                                   &buffers[i].data));
    }
    return TESS_OK;
}

static tess_status check_form(tess_trial *trial, bool frozen, tess_dtype dtype) {
    tess_ext_call *call = &trial->binding->call;
    tess_ext_form *form = &trial->form;
    *form = (tess_ext_form){
        .shape = trial->binding->layout.shape, .frozen = frozen, .compute_dtype = dtype};
    call->form = form;
    tess_status status = tess_ext_describe(trial->extension, form);
    if (status == TESS_ERR_UNSUPPORTED) {
        *form = (tess_ext_form){sizeof *form, .compute_dtype = dtype, .block_numel = 1};
        status = TESS_OK;
    }
    TESS_TRY(tess_trial_verdict(trial, "describe", "valid form", status));
    TESS_TRY(tess_trial_verdict(trial, "describe", "ranks agree",
                                tess_control_agree(tess_group_control(trial->everyone), TESS_OK,
                                                   tess_digest_form(0, form), "the wire form")));
    tess_memory_free(trial->context, call->statistics);
    call->statistics = NULL;
    TESS_TRY(tess_group_agree(trial->everyone,
                              tess_memory_alloc(trial->context, TESS_MEMORY_DEVICE,
                                                (size_t)form->statistic_count * sizeof(float),
                                                (void **)&call->statistics)));
    return tess_trial_wires(trial);
}

/* Ends with a trainable f32 parameter, as the other rules expect. */
static tess_status check_forms(tess_trial *trial) {
    static const tess_dtype dtypes[] = {TESS_BF16, TESS_F16, TESS_F32};
    if (!trial->extension->hooks.describe) return check_form(trial, false, TESS_F32);
    for (int frozen = 1; frozen >= 0; frozen--) {
        for (size_t i = 0; i < TESS_COUNT_OF(dtypes); i++) {
            TESS_TRY(tess_error_wrap(check_form(trial, frozen, dtypes[i]), "%s with param_dtype %s",
                                     frozen ? "frozen" : "trainable", tess_dtype_name(dtypes[i])));
        }
    }
    return TESS_OK;
}

static tess_status run_trial(tess_trial *trial) {
    const char *unflatten = "post_unflatten_transform";
    const tess_ext_samples *samples = &trial->samples;
    tess_tensor buffers[TESS_VIEW_KINDS] = {0};
    const tess_status made = samples->make(samples->user, &trial->shape, &trial->param);
    tess_status status = TESS_OK;
    TESS_TRY_GOTO(
        tess_group_agree(trial->everyone, tess_error_wrap(made, "making a sample of shape %s",
                                                          tess_shape_format(&trial->shape).text)));
    TESS_TRY_GOTO(tess_trial_verdict(
        trial, "pre_flatten_transform", "valid layout",
        tess_ext_bind(trial->extension, &trial->site, "a sample", trial->param, &trial->binding)));
    TESS_TRY_GOTO(tess_group_agree(trial->everyone, make_buffers(trial, buffers)));
    TESS_TRY_GOTO(check_layout(trial, &buffers[0]));
    TESS_TRY_GOTO(check_forms(trial));
    TESS_TRY_GOTO(
        tess_trial_verdict(trial, unflatten, "one view of each kind", check_views(trial, buffers)));
    TESS_TRY_GOTO(tess_trial_verdict(trial, unflatten, "views are reused",
                                     check_steady(trial, view_again, "each call")));
    TESS_TRY_GOTO(check_shard_list(trial, &buffers[0], &buffers[1]));
    TESS_TRY_GOTO(check_dtensor(trial, &buffers[1], &buffers[2]));
    status = tess_trial_verdict(trial, "free_note", "no leaked notes", check_notes(trial));
cleanup:
    for (int i = 0; i < TESS_VIEW_KINDS; i++) tess_memory_free(trial->context, buffers[i].data);
    if (trial->binding) tess_memory_free(trial->context, trial->binding->call.statistics);
    tess_ext_unbind(&trial->binding);
    if (made == TESS_OK && samples->release) samples->release(samples->user, trial->param);
    return status;
}

static tess_status start(tess_trial *trial, const char *shard_axis,
                         const tess_ext_samples *samples) {
    if (!trial->extension || !shard_axis || !samples) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "tess_ext_check: an argument is NULL");
    }
    TESS_TRY(TESS_IMPORT(tess_ext_samples, &trial->samples, samples));
    if (!trial->samples.make) return TESS_FAIL(TESS_ERR_ARGUMENT, "the samples have no `make`");
    return tess_mesh_find_axis(trial->site.mesh, shard_axis, &trial->site.shard_axis);
}

tess_status tess_ext_check(tess_extension *extension, tess_mesh *mesh, const char *shard_axis,
                           const tess_ext_samples *samples) {
    TESS_REQUIRE(mesh);
    tess_trial trial = {.extension = extension,
                        .site = {.mesh = mesh, .replicate_axis = -1},
                        .context = tess_mesh_context(mesh),
                        .everyone = tess_mesh_group(mesh)};
    const tess_status status = start(&trial, shard_axis, samples);
    TESS_TRY(tess_control_agree(tess_group_control(trial.everyone), status,
                                tess_digest_int(0, trial.site.shard_axis), "tess_ext_check"));
    TESS_TRY(status);

    const int64_t ranks = tess_group_size(trial.everyone);
    const int64_t peers = ranks / tess_mesh_shape(mesh)->dims[trial.site.shard_axis];
    const struct {
        const char *kind;
        tess_shape shape;
    } cases[] = {{"even", TESS_SHAPE(2 * ranks, 2 * peers)},
                 {"uneven", TESS_SHAPE(2 * ranks + 1, 2 * peers + 1)},
                 {"nearly empty", TESS_SHAPE(1, 1)}};
    for (size_t i = 0; i < TESS_COUNT_OF(cases); i++) {
        trial.shape_kind = cases[i].kind;
        trial.shape = cases[i].shape;
        TESS_TRY(tess_error_wrap(run_trial(&trial), "extension \"%s\"", extension->hooks.name));
    }
    return TESS_OK;
}
