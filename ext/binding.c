/* Binding a parameter to its extension, and the hooks of training. */
#include "dtensor/runtime/services.h"
#include "ext/extension.h"

#include <stdlib.h>
#include <string.h>

tess_status tess_ext_blame(const tess_ext_binding *binding, const char *hook, tess_status status) {
    return tess_error_wrap(status, "%s of extension \"%s\" for %s", hook,
                           binding->extension->hooks.name, binding->call.name);
}

static void free_layout(tess_ext_layout *layout) {
    for (int32_t i = 0; i < layout->part_count; i++) free((void *)layout->parts[i].name);
    free((void *)layout->parts);
    free((void *)layout->boxes);
    free((void *)layout->replica_ranks);
    memset(layout, 0, sizeof *layout);
}

/* On failure `ours` is still fit for free_layout. */
static tess_status copy_layout(tess_ext_layout *ours, const tess_ext_layout *theirs) {
    tess_part *parts = NULL;
    tess_box *boxes = NULL;
    int32_t *ranks = NULL;
    *ours = *theirs;
    ours->parts = NULL;
    ours->boxes = NULL;
    ours->replica_ranks = NULL;
    ours->part_count = 0;
    ours->box_count = 0;

    if (theirs->part_count > 0) TESS_TRY(TESS_NEW(parts, theirs->part_count));
    ours->parts = parts;
    for (int32_t i = 0; i < theirs->part_count; i++) {
        char *name = NULL;
        TESS_TRY(tess_string_copy(theirs->parts[i].name, &name));
        parts[i] = theirs->parts[i];
        parts[i].name = name;
        ours->part_count++;
    }

    TESS_TRY(TESS_NEW(boxes, theirs->box_count + 1));
    ours->boxes = boxes;
    for (int64_t i = 0; i < theirs->box_count; i++) {
        if (tess_box_numel(&theirs->boxes[i]) == 0) continue;
        tess_box *box = &boxes[ours->box_count++];
        *box = theirs->boxes[i];
        if (box->replicas == 0) box->replicas = 1;
    }

    if (theirs->replica_count == 0) return TESS_OK;
    TESS_TRY(TESS_NEW(ranks, theirs->replica_count));
    ours->replica_ranks =
        memcpy(ranks, theirs->replica_ranks, theirs->replica_count * sizeof *ranks);
    return TESS_OK;
}

tess_status tess_ext_set_layout(const tess_ext_call *call, const tess_ext_layout *layout) {
    TESS_REQUIRE(call);
    TESS_REQUIRE(layout);
    tess_ext_binding *binding = (tess_ext_binding *)call;
    if (!binding->flattening) {
        return TESS_FAIL(TESS_ERR_STATE, "tess_ext_set_layout is only for pre_flatten_transform");
    }
    const tess_context *context = tess_mesh_context(call->mesh);
    tess_ext_layout imported;
    TESS_TRY(TESS_IMPORT(tess_ext_layout, &imported, layout));
    TESS_TRY(tess_reserved_check(imported.reserved, "tess_ext_layout"));
    TESS_TRY(
        tess_ext_check_layout(&imported, tess_context_rank(context), tess_context_size(context)));
    binding->described = false;
    free_layout(&binding->declared);
    TESS_TRY(copy_layout(&binding->declared, &imported));
    binding->described = true;
    return TESS_OK;
}

/* FSDP needs only to know which local elements are replicated, so it can treat opaque storage as a
 * tensor of its own. */
static void stand_in_for_opaque(tess_ext_binding *binding, int64_t numel) {
    const int32_t rank = tess_context_rank(tess_mesh_context(binding->call.mesh));
    tess_ext_layout *layout = &binding->layout;
    binding->whole = tess_box_whole(&binding->local.shape);
    binding->whole.replicas = (int32_t)tess_max(1, layout->replica_count);
    for (int32_t i = 0; i < layout->replica_count; i++) {
        if (layout->replica_ranks[i] == rank) binding->whole.replica = i;
    }
    layout->shape = binding->local.shape;
    layout->parts = NULL;
    layout->part_count = 0;
    layout->part_dim = 0;
    layout->boxes = &binding->whole;
    layout->box_count = numel > 0;
}

static tess_status flatten(tess_ext_binding *binding, void *param) {
    const tess_ext_hooks *hooks = &binding->extension->hooks;
    void *note = NULL;
    int64_t numel = 0;
    TESS_TRY(
        hooks->pre_flatten_transform(hooks->self, &binding->call, param, &binding->local, &note));
    binding->call.note = note;
    TESS_TRY(tess_dtype_check(binding->local.dtype, "the local tensor"));
    TESS_TRY(tess_shape_check(&binding->local.shape, "the local tensor", &numel));
    if (!binding->described) {
        const tess_layout whole = {.shape = binding->local.shape};
        TESS_TRY(tess_ext_set_placements(&binding->call, &whole, false));
        binding->assumes_replicas = binding->declared.replica_count > 1;
    }
    TESS_TRY(tess_ext_check_extent(&binding->declared, numel));
    binding->call.layout = &binding->declared;
    binding->layout = binding->declared;
    if (binding->declared.opaque) stand_in_for_opaque(binding, numel);
    return TESS_OK;
}

tess_status tess_ext_bind(tess_extension *extension, const tess_ext_site *site, const char *name,
                          void *param, tess_ext_binding **out) {
    tess_context *context = tess_mesh_context(site->mesh);
    tess_ext_binding *binding = NULL;
    tess_status status = TESS_OK;
    char *own_name = NULL;
    *out = NULL;
    if (!extension) extension = tess_context_extension(context)->data;
    if (!extension) extension = tess_extension_plain();

    TESS_TRY(TESS_NEW(binding, 1));
    binding->extension = tess_extension_retain(extension);
    binding->call.mesh = tess_mesh_retain(site->mesh);
    binding->call.shard_axis = site->shard_axis;
    binding->call.replicate_axis = site->replicate_axis;
    binding->call.stream = tess_context_stream(context);
    TESS_TRY_GOTO(tess_string_copy(name, &own_name));
    binding->call.name = own_name;
    TESS_TRY_GOTO(tess_mesh_axis_group(
        site->mesh, tess_mesh_axis_name(site->mesh, site->shard_axis), &binding->call.group));

    binding->flattening = true;
    status = tess_ext_blame(binding, "pre_flatten_transform", flatten(binding, param));
    binding->flattening = false;
cleanup:
    if (status != TESS_OK) tess_ext_unbind(&binding);
    *out = binding;
    return status;
}

tess_status tess_ext_connect(tess_ext_binding *binding) {
    const tess_ext_layout *layout = &binding->layout;
    if (layout->replica_count <= 1) return TESS_OK;
    return tess_error_wrap(tess_group_get(tess_mesh_context(binding->call.mesh),
                                          layout->replica_ranks, layout->replica_count,
                                          &binding->replica_group),
                           "the replicas of %s", binding->call.name);
}

void tess_ext_unbind(tess_ext_binding **binding) {
    if (!binding || !*binding) return;
    tess_ext_binding *last = *binding;
    const tess_ext_hooks *hooks = &last->extension->hooks;
    *binding = NULL;
    if (last->call.note) hooks->free_note(hooks->self, last->call.note);
    free_layout(&last->declared);
    free((void *)last->call.name);
    tess_mesh_release(&last->call.mesh);
    tess_extension_release(&last->extension);
    free(last);
}

tess_status tess_ext_view(tess_ext_binding *binding, tess_view_kind kind, void *data,
                          tess_dtype dtype, tess_memory memory, void **param) {
    const tess_ext_hooks *hooks = &binding->extension->hooks;
    tess_tensor *view = &binding->views[kind];
    *view = (tess_tensor){data, dtype, memory, binding->local.shape};
    *param = view;
    if (!binding->call.note) return TESS_OK;
    const tess_status status =
        hooks->post_unflatten_transform(hooks->self, &binding->call, kind, view, param);
    if (status == TESS_OK) return TESS_OK;
    *param = NULL;
    return tess_ext_blame(binding, "post_unflatten_transform", status);
}

tess_status tess_ext_run(tess_ext_binding *binding, tess_gather_hook hook, tess_stream *stream,
                         tess_ext_blocks blocks) {
    static const char *const names[] = {"statistics", "pre_gather", "post_gather"};
    const tess_ext_hooks *hooks = &binding->extension->hooks;
    const tess_ext_form *form = binding->call.form;
    if (blocks.count == 0) return TESS_OK;
    if (hook == TESS_HOOK_POST_GATHER && !form->expands)
        return tess_op_cast(stream, blocks.values, blocks.dtype, blocks.wires[0],
                            form->wires[0].dtype, blocks.count * form->block_numel, 1.0);

    tess_stream *usual = binding->call.stream;
    binding->call.stream = stream;
    blocks.struct_size = sizeof blocks;
    const tess_status status =
        (hook == TESS_HOOK_STATISTICS   ? hooks->statistics
         : hook == TESS_HOOK_PRE_GATHER ? hooks->pre_gather
                                        : hooks->post_gather)(hooks->self, &binding->call, &blocks);
    binding->call.stream = usual;
    return tess_ext_blame(binding, names[hook], status);
}
