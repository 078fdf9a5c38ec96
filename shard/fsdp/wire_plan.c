/* The types of a unit's parameters, and where their bytes lie in its shard and in a gather slot. */
#include "shard/fsdp/plan.h"

static tess_status choose_storage(tess_cut *cut, const tess_param_spec *spec, tess_dtype dtype) {
    const bool frozen = cut->outline.kind == TESS_PARAM_FROZEN;
    const tess_dtype usual = tess_dtype_is_float(dtype) ? TESS_F32 : dtype;
    cut->storage = spec->storage_dtype ? spec->storage_dtype : usual;
    TESS_TRY(tess_dtype_check(cut->storage, "storage_dtype"));
    if (!frozen && !tess_dtype_is_float(dtype))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it is %s, but a trainable one must be floating-point",
                         tess_dtype_name(dtype));
    if (!frozen && cut->storage != TESS_F32)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "storage_dtype is %s, but trainable shards are f32",
                         tess_dtype_name(cut->storage));
    if (cut->storage != dtype && !(tess_dtype_is_float(dtype) && tess_dtype_is_float(cut->storage)))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it is %s, and cannot be stored as %s",
                         tess_dtype_name(dtype), tess_dtype_name(cut->storage));
    if (spec->param_dtype && !tess_dtype_is_float(dtype))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it is %s, so it takes no param_dtype",
                         tess_dtype_name(dtype));
    return tess_check_compute_dtype("param_dtype", spec->param_dtype);
}

tess_status tess_unit_plan_choose(tess_unit_plan *plan, const tess_param_spec *spec,
                                  tess_dtype dtype, const tess_ext_layout *layout) {
    tess_cut *cut = &plan->cuts[plan->cut_count - 1];
    if (cut->outline.kind > TESS_PARAM_FROZEN) {
        if (!spec->storage_dtype && !spec->param_dtype) return TESS_OK;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "only sharded parameters take types of their own");
    }
    TESS_TRY(choose_storage(cut, spec, dtype));
    const bool real = tess_dtype_is_float(dtype);
    tess_ext_form *form = &cut->form;
    *form = (tess_ext_form){.shape = layout->shape,
                            .frozen = cut->outline.kind == TESS_PARAM_FROZEN,
                            .compute_dtype = !real               ? dtype
                                             : spec->param_dtype ? spec->param_dtype
                                                                 : plan->policy.param_dtype};
    TESS_TRY(tess_ext_describe(real ? spec->extension : NULL, form));
    plan->statistic_count += form->statistic_count;
    if (form->wire_count > 0 && cut->outline.shard_dim != 0)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "it has a wire form, which needs shard_dim 0");
    if (!tess_cut_is_stored(cut)) return TESS_OK;
    cut->storage = TESS_F32;
    cut->covering = tess_cover_layout(layout, cut->numel, form->block_numel);
    return TESS_OK;
}

/* Takes room from the end of a buffer. */
static int64_t take(int64_t *bytes, int64_t numel, tess_dtype dtype) {
    const int64_t at = *bytes;
    *bytes += tess_round_up(tess_bytes_of(tess_segment_padded(numel), dtype), 64);
    return at;
}

static void choose_wires(const tess_unit_plan *plan, tess_segment *segment) {
    const tess_cut *cut = segment->cut;
    const tess_ext_form *form = &cut->form;
    const bool narrower = tess_dtype_bytes(cut->storage) < tess_dtype_bytes(form->compute_dtype);
    segment->wires[0] = (tess_wire){narrower ? cut->storage : form->compute_dtype, segment->length};
    for (int32_t i = 0; i < form->wire_count; i++)
        segment->wires[i] = (tess_wire){form->wires[i].dtype,
                                        segment->length / form->block_numel * form->wires[i].numel};
    segment->wire_count = (int32_t)tess_max(form->wire_count, 1);
    segment->converts =
        form->wire_count > 0 ? !tess_cut_is_stored(cut) : segment->wires[0].dtype != cut->storage;
    segment->unmoved = tess_unit_plan_local(plan) && !segment->converts;
    segment->expands = segment->packed || form->expands || tess_cut_is_stored(cut) ||
                       segment->wires[0].dtype != form->compute_dtype;
}

static void place_wires(tess_unit_plan *plan, tess_segment *segment) {
    segment->shard_at = plan->shard_bytes;
    if (segment->converts) take(&plan->shard_bytes, segment->length, segment->cut->storage);
    for (tess_wire *wire = segment->wires; wire < segment->wires + segment->wire_count; wire++) {
        if (!segment->converts)
            wire->shard_at = take(&plan->shard_bytes, wire->length, wire->dtype);
        if (!segment->unmoved)
            wire->at = take(&plan->wire_bytes, wire->length * plan->shards, wire->dtype);
    }
}

void tess_unit_plan_place_weights(tess_unit_plan *plan) {
    tess_segment *const end = plan->segments + plan->segment_count;
    for (tess_segment *segment = plan->segments; segment < end; segment++) {
        choose_wires(plan, segment);
        place_wires(plan, segment);
        plan->converts |= segment->converts;
        plan->needs_slot |= !segment->unmoved || segment->expands;
    }
    /* So that any smaller group can cut the wire tensors evenly. */
    plan->wire_bytes =
        tess_round_up(plan->wire_bytes, tess_bytes_of(plan->shards, plan->policy.param_dtype));
    plan->slot_bytes = plan->wire_bytes;
    for (tess_segment *segment = plan->segments; segment < end; segment++) {
        const tess_cut *cut = segment->cut;
        const tess_dtype dtype = cut->form.compute_dtype;
        if (!segment->expands) continue;
        plan->slot_bytes = tess_round_up(plan->slot_bytes, 64);
        segment->view_at = segment->blocks_at =
            take(&plan->slot_bytes, segment->length * plan->shards, dtype);
        if (tess_cut_is_stored(cut) && !cut->covering.in_place)
            segment->view_at = take(&plan->slot_bytes, cut->numel, dtype);
    }
}
