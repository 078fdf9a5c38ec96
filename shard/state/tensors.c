/* A state dict's tensors and aliases. */
#include "dtensor/core/util.h"
#include "ext/validate.h"
#include "shard/state/entries.h"

#include <stdlib.h>
#include <string.h>

tess_state_tensor *tess_state_find_tensor(const tess_state_dict *dict, const char *name) {
    const tess_state_key *key = tess_state_find_key(dict, name);
    if (!key || key->kind == TESS_STATE_KEY_VALUE) return NULL;
    if (key->kind == TESS_STATE_KEY_ALIAS) return ((tess_state_alias *)key->name)->target;
    return (tess_state_tensor *)key->name;
}

int64_t tess_state_dict_count(const tess_state_dict *dict) {
    return dict ? (int64_t)dict->tensor_count : 0;
}

const char *tess_state_dict_name(const tess_state_dict *dict, int64_t index) {
    return index >= 0 && index < tess_state_dict_count(dict) ? dict->tensors[index]->name : NULL;
}

const tess_sharded_tensor *tess_state_dict_find(const tess_state_dict *dict, const char *name) {
    const tess_state_tensor *entry = dict && name ? tess_state_find_tensor(dict, name) : NULL;
    return entry ? &entry->tensor : NULL;
}

tess_dtensor *tess_state_dict_find_dtensor(const tess_state_dict *dict, const char *name) {
    const tess_state_tensor *entry = dict && name ? tess_state_find_tensor(dict, name) : NULL;
    return entry && entry->owner ? entry->owner->dtensor : NULL;
}

static bool has_named_parts(const tess_sharded_tensor *tensor) {
    return tess_state_named_parts(tensor->parts, tensor->part_count) > 0;
}

tess_box tess_state_part_box(const tess_sharded_tensor *tensor, int32_t part) {
    tess_shape shape = tensor->shape;
    if (!tensor->parts || !has_named_parts(tensor)) return tess_box_whole(&shape);
    shape.dims[tensor->part_dim] = tensor->parts[part].size;
    tess_box box = tess_box_whole(&shape);
    box.part = part;
    for (int32_t i = 0; i < part; i++) box.start[tensor->part_dim] += tensor->parts[i].size;
    return box;
}

tess_status tess_state_cut_part(const tess_sharded_tensor *tensor, int32_t part,
                                tess_sharded_tensor *out) {
    const int32_t dim = tensor->part_dim;
    const tess_box range = tess_state_part_box(tensor, part);
    tess_piece *pieces = NULL;
    *out = (tess_sharded_tensor){tensor->shape, tensor->dtype, tensor->memory};
    if (has_named_parts(tensor)) out->shape.dims[dim] = range.size[dim];

    TESS_TRY(TESS_NEW(pieces, tensor->piece_count + 1));
    out->pieces = pieces;
    for (int64_t i = 0; i < tensor->piece_count; i++) {
        const tess_piece *source = &tensor->pieces[i];
        tess_piece *piece = &pieces[out->piece_count];
        if (!tess_box_intersect(&source->box, &range, &piece->box, NULL)) continue;
        piece->data = source->data;
        piece->box.part = 0;
        piece->box.replicas = (int32_t)tess_max(1, source->box.replicas);
        piece->box.replica = source->box.replica;
        if (has_named_parts(tensor)) piece->box.start[dim] -= range.start[dim];
        out->piece_count++;
    }
    return TESS_OK;
}

tess_status tess_state_add_part(tess_state_dict *dict, const char *name,
                                const tess_sharded_tensor *tensor, int32_t part,
                                tess_state_owner *owner) {
    tess_state_tensor *entry = NULL;
    TESS_TRY(TESS_RESERVE(dict->tensors, dict->tensor_capacity, dict->tensor_count + 1));
    TESS_TRY(TESS_NEW(entry, 1));
    tess_status status = tess_state_cut_part(tensor, part, &entry->tensor);
    if (status == TESS_OK) {
        status = tess_state_add_key(dict, TESS_STATE_KEY_TENSOR, &entry->name, name);
    }
    if (status != TESS_OK) {
        free((void *)entry->tensor.pieces);
        free(entry);
        return status;
    }
    entry->owner = owner;
    if (owner) owner->references++;
    dict->tensors[dict->tensor_count++] = entry;
    return TESS_OK;
}

typedef struct part_writer {
    int32_t part;
    tess_param_writer write;
    void *user;
} part_writer;

static tess_status write_part(void *user, const tess_sharded_tensor *values) {
    const part_writer *writer = user;
    tess_sharded_tensor part;
    tess_status status = tess_state_cut_part(values, writer->part, &part);
    if (status == TESS_OK) status = writer->write(writer->user, &part);
    free((void *)part.pieces);
    return status;
}

tess_status tess_state_fill_values(const tess_state_tensor *entry, tess_param_writer write,
                                   void *user) {
    part_writer writer = {entry->wire->part, write, user};
    return tess_stored_fill(entry->param, writer.part, write_part, &writer);
}

tess_shape tess_state_values_shape(const tess_state_tensor *entry) {
    const tess_sharded_tensor *values = &tess_param_describe(entry->param)->shard;
    tess_shape shape = values->shape;
    if (has_named_parts(values))
        shape.dims[values->part_dim] = values->parts[entry->wire->part].size;
    return shape;
}

static tess_status check_sharded(const tess_sharded_tensor *tensor) {
    tess_ext_layout layout = {.shape = tensor->shape,
                              .parts = tensor->parts,
                              .part_count = tensor->part_count,
                              .part_dim = tensor->part_dim};
    TESS_TRY(tess_dtype_check(tensor->dtype, "the tensor"));
    TESS_TRY(tess_ext_check_layout(&layout, 0, 1));
    if ((unsigned)tensor->memory > TESS_MEMORY_PINNED) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d is not a kind of memory", (int)tensor->memory);
    }
    if (tensor->piece_count < 0 || (tensor->piece_count > 0 && !tensor->pieces)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "piece_count is %" PRId64 " without such a list",
                         tensor->piece_count);
    }
    layout.part_count = 0; /* a piece may span parts */
    for (int64_t i = 0; i < tensor->piece_count; i++) {
        tess_box box = tensor->pieces[i].box;
        if (box.ndim == tensor->shape.ndim && tess_box_numel(&box) == 0) continue;
        box.part = 0;
        layout.replica_count = box.replicas;
        TESS_TRY(tess_ext_check_box(&layout, &box));
        if (!tensor->pieces[i].data) return TESS_FAIL(TESS_ERR_ARGUMENT, "it has no storage");
    }
    return TESS_OK;
}

tess_status tess_state_dict_add_sharded(tess_state_dict *dict, const char *name,
                                        const tess_sharded_tensor *tensor) {
    TESS_REQUIRE(dict);
    TESS_REQUIRE(name);
    TESS_REQUIRE(tensor);
    TESS_TRY(tess_error_wrap(check_sharded(tensor), "cannot add \"%s\" to a state dict", name));
    if (!has_named_parts(tensor)) return tess_state_add_part(dict, name, tensor, 0, NULL);

    const char *slash = strrchr(name, '/');
    const int prefix_length = slash ? (int)(slash + 1 - name) : 0;
    const size_t count = dict->tensor_count;
    tess_status status = TESS_OK;
    for (int32_t part = 0; part < tensor->part_count && status == TESS_OK; part++) {
        char *stored = NULL;
        status =
            tess_string_format(&stored, "%.*s%s", prefix_length, name, tensor->parts[part].name);
        if (status == TESS_OK) status = tess_state_add_part(dict, stored, tensor, part, NULL);
        free(stored);
    }
    if (status != TESS_OK) tess_state_truncate(dict, count);
    return status;
}

tess_status tess_state_dict_add_dtensor(tess_state_dict *dict, const char *name,
                                        const tess_dtensor *dtensor) {
    TESS_REQUIRE(name);
    TESS_REQUIRE(dtensor);
    const tess_mesh *mesh = tess_dtensor_mesh(dtensor);
    for (int32_t axis = 0; axis < tess_mesh_shape(mesh)->ndim; axis++) {
        if (tess_dtensor_layout(dtensor)->placements[axis].kind != TESS_PLACE_PARTIAL) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "cannot add \"%s\" to a state dict: it is Partial on axis \"%s\"", name,
                         tess_mesh_axis_name(mesh, axis));
    }
    return tess_state_dict_add_sharded(dict, name, tess_dtensor_sharded(dtensor));
}

/* Makes `tensor`, with its one `piece`, row `rank` of a tensor of `ranks` rows. */
static void stack_by_rank(tess_sharded_tensor *tensor, tess_piece *piece, int32_t rank,
                          int32_t ranks) {
    tess_shape *shape = &tensor->shape;
    memmove(shape->dims + 1, shape->dims, (size_t)shape->ndim++ * sizeof shape->dims[0]);
    shape->dims[0] = 1;
    piece->box = tess_box_whole(shape);
    piece->box.start[0] = rank;
    shape->dims[0] = ranks;
}

tess_status tess_state_dict_add_tensor(tess_state_dict *dict, const char *name,
                                       const tess_tensor *tensor, tess_scope scope) {
    TESS_REQUIRE(dict);
    TESS_REQUIRE(name);
    TESS_REQUIRE(tensor);
    TESS_TRY(tess_shape_check(&tensor->shape, name, NULL));
    const int32_t rank = tess_context_rank(dict->context);
    const int32_t ranks = tess_context_size(dict->context);
    tess_piece piece = {tensor->data, tess_box_whole(&tensor->shape)};
    tess_sharded_tensor view = {tensor->shape, tensor->dtype, tensor->memory, .pieces = &piece,
                                .piece_count = 1};

    if (scope == TESS_SCOPE_PER_RANK) {
        if (tensor->shape.ndim == TESS_MAX_DIMS) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "the per-rank tensor \"%s\" has over %d dimensions",
                             name, TESS_MAX_DIMS - 1);
        }
        stack_by_rank(&view, &piece, rank, ranks);
    } else if (scope != TESS_SCOPE_REPLICATED) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the scope of \"%s\" is %d", name, (int)scope);
    } else if (dict->opts.rank0_only) {
        view.piece_count = rank == 0;
    } else {
        piece.box.replicas = ranks;
        piece.box.replica = rank;
    }
    return tess_state_dict_add_sharded(dict, name, &view);
}

tess_status tess_state_dict_add_alias(tess_state_dict *dict, const char *alias, const char *name) {
    TESS_REQUIRE(dict);
    TESS_REQUIRE(alias);
    TESS_REQUIRE(name);
    tess_state_tensor *target = tess_state_find_tensor(dict, name);
    if (!target) return TESS_FAIL(TESS_ERR_NOT_FOUND, "the state dict has no tensor \"%s\"", name);

    tess_state_alias *entry = NULL;
    TESS_TRY(TESS_RESERVE(dict->aliases, dict->alias_capacity, dict->alias_count + 1));
    TESS_TRY(TESS_NEW(entry, 1));
    const tess_status status = tess_state_add_key(dict, TESS_STATE_KEY_ALIAS, &entry->name, alias);
    if (status != TESS_OK) {
        free(entry);
        return status;
    }
    entry->target = target;
    dict->aliases[dict->alias_count++] = entry;
    return TESS_OK;
}
