#include "ext/form.h"

#include "dtensor/core/util.h"
#include "ext/extension.h"

#include <string.h>

#define MAX_BLOCK_NUMEL (1 << 24)
#define MAX_STATISTICS 1024

static tess_status check_range(const char *what, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is %" PRId64 "; expected %" PRId64 " to %" PRId64, what,
                     value, least, most);
}

static tess_status check_wire(const tess_ext_form *form, int32_t index) {
    const tess_ext_wire *wire = &form->wires[index];
    if (!wire->name || !wire->name[0] || strchr(wire->name, '/'))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it needs a name, without '/'");
    for (int32_t i = 0; i < index; i++)
        if (strcmp(form->wires[i].name, wire->name) == 0)
            return TESS_FAIL(TESS_ERR_ARGUMENT, "the name \"%s\" is taken", wire->name);
    TESS_TRY(tess_dtype_check(wire->dtype, wire->name));
    return check_range("numel", wire->numel, 1, 2 * form->block_numel + 8);
}

static tess_status check_form(const tess_ext_hooks *hooks, const tess_ext_form *form) {
    TESS_TRY(tess_dtype_check(form->compute_dtype, "compute_dtype"));
    TESS_TRY(check_range("block_numel", form->block_numel, 1, MAX_BLOCK_NUMEL));
    TESS_TRY(check_range("wire_count", form->wire_count, 0, TESS_MAX_WIRES));
    TESS_TRY(check_range("statistic_count", form->statistic_count, 0,
                         form->wire_count > 0 ? MAX_STATISTICS : 0));
    for (int32_t i = 0; i < form->wire_count; i++)
        TESS_TRY(tess_error_wrap(check_wire(form, i), "wire tensor %d", i));
    if (form->wire_count == 0) return TESS_OK;
    if (!hooks->pre_gather)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it gives wire tensors, but pre_gather is NULL");
    if (form->statistic_count > 0 && !hooks->statistics)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "it asks for statistics, but that slot is NULL");
    if (!hooks->post_gather && form->wires[0].numel != form->block_numel)
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "without post_gather the first wire tensor is the parameter, so its numel "
                         "must be block_numel");
    return TESS_OK;
}

tess_status tess_ext_describe(const tess_extension *extension, tess_ext_form *form) {
    form->struct_size = sizeof *form;
    form->block_numel = 1;
    if (!extension || !extension->hooks.describe) return TESS_OK;
    const tess_ext_hooks *hooks = &extension->hooks;
    const int32_t frozen = form->frozen;
    tess_status status = hooks->describe(hooks->self, form);
    form->frozen = frozen;
    if (status == TESS_OK) status = check_form(hooks, form);
    if (form->wire_count == 0) form->block_numel = 1;
    form->expands = form->wire_count > 0 && hooks->post_gather;
    return tess_error_wrap(status, "describe of extension \"%s\"", hooks->name);
}

uint64_t tess_digest_form(uint64_t digest, const tess_ext_form *form) {
    const int64_t numbers[] = {form->compute_dtype, form->block_numel, form->statistic_count};
    digest = tess_digest_bytes(digest, numbers, sizeof numbers);
    for (const tess_ext_wire *wire = form->wires; wire < form->wires + form->wire_count; wire++) {
        digest = tess_digest_string(digest, wire->name);
        digest = tess_digest_int(tess_digest_int(digest, wire->dtype), wire->numel);
    }
    return digest;
}

/* The tensor that a file would hold of that part, as a contiguous box of the parameter. */
static tess_box stored_tensor(const tess_ext_layout *layout, int32_t part) {
    tess_shape shape = layout->shape;
    const bool named = layout->part_count > 0 && layout->parts[0].name;
    if (named) shape.dims[layout->part_dim] = layout->parts[part].size;
    tess_box box = tess_box_whole(&shape);
    for (int32_t i = 0; named && i < part; i++)
        box.start[layout->part_dim] += layout->parts[i].size;
    box.part = named ? part : 0;
    return box;
}

static bool rows_are_blocks(const tess_box *tensor, int64_t block) {
    return tensor->ndim > 0 && tensor->size[tensor->ndim - 1] % block == 0;
}

tess_shape tess_cover_grid(const tess_ext_layout *layout, int32_t part, int64_t block) {
    const tess_box tensor = stored_tensor(layout, part);
    if (!rows_are_blocks(&tensor, block))
        return (tess_shape)TESS_SHAPE(tess_ceil_div(tess_box_numel(&tensor), block));
    tess_shape grid = {.ndim = tensor.ndim};
    memcpy(grid.dims, tensor.size, sizeof grid.dims);
    grid.dims[grid.ndim - 1] /= block;
    return grid;
}

static void make_contiguous(tess_box *box) {
    box->offset = 0;
    for (int64_t d = box->ndim - 1, stride = 1; d >= 0; stride *= box->size[d--])
        box->stride[d] = stride;
}

/* Sets the frame and the blocks, and returns how many along the grid's last dimension are borrowed.
 */
static int64_t widen_box(tess_cover *cover, const tess_box *tensor, int64_t block) {
    const int32_t last = tensor->ndim - 1;
    tess_box *blocks = &cover->blocks, *frame = &cover->frame;
    *blocks = *frame = cover->held;
    for (int32_t d = 0; d <= last; d++) blocks->start[d] -= tensor->start[d];
    const int64_t column = blocks->start[last];
    blocks->start[last] = column / block;
    blocks->size[last] = tess_ceil_div(column + blocks->size[last], block) - column / block;
    frame->start[last] -= column % block;
    frame->size[last] = blocks->size[last] * block;
    frame->part = tensor->part;
    make_contiguous(frame);
    return column % block != 0;
}

static int64_t take_rows(tess_cover *cover, const tess_box *tensor, int64_t block) {
    const tess_box *box = &cover->held;
    const int64_t row = box->ndim > 0 ? tensor->stride[0] : 1;
    const int64_t begin = box->ndim > 0 ? (box->start[0] - tensor->start[0]) * row : 0;
    const int64_t end = begin + (box->ndim > 0 ? box->size[0] : 1) * row;
    cover->frame = *tensor;
    cover->skip = begin - begin % block;
    cover->blocks = (tess_box){
        .ndim = 1, .start = {begin / block}, .size = {tess_ceil_div(end, block) - begin / block}};
    for (int32_t d = 1; d < box->ndim; d++)
        if (box->start[d] != tensor->start[d]) return cover->blocks.size[0];
    return begin % block != 0;
}

tess_cover tess_cover_box(const tess_ext_layout *layout, const tess_box *box, int64_t block) {
    const tess_box tensor = stored_tensor(layout, box->part);
    tess_cover cover = {.held = *box, .grid = tess_cover_grid(layout, box->part, block)};
    const int64_t borrowed =
        (rows_are_blocks(&tensor, block) ? widen_box : take_rows)(&cover, &tensor, block);
    cover.held.offset = -cover.skip;
    for (int32_t d = 0; d < box->ndim; d++) {
        cover.held.stride[d] = cover.frame.stride[d];
        cover.held.offset += (box->start[d] - cover.frame.start[d]) * cover.frame.stride[d];
    }

    const int32_t last = cover.blocks.ndim - 1;
    make_contiguous(&cover.blocks);
    cover.blocks.part = 0;
    cover.count = tess_box_numel(&cover.blocks);
    cover.owned = cover.borrowed = cover.blocks;
    cover.borrowed.size[last] = borrowed;
    cover.owned.start[last] += borrowed;
    cover.owned.size[last] -= borrowed;
    cover.owned.offset = borrowed;
    return cover;
}

tess_covering tess_cover_layout(const tess_ext_layout *layout, int64_t numel, int64_t block) {
    tess_covering all = {.in_place = true};
    for (const tess_box *box = layout->boxes; box < layout->boxes + layout->box_count; box++) {
        const tess_cover cover = tess_cover_box(layout, box, block);
        all.in_place &= all.blocks * block + cover.held.offset == box->offset;
        for (int32_t d = 0; d < box->ndim; d++)
            all.in_place &= box->size[d] == 1 || box->stride[d] == cover.held.stride[d];
        all.shared |= tess_box_numel(box) <
                      tess_min(cover.count * block, tess_box_numel(&cover.frame) - cover.skip);
        all.blocks += cover.count;
        numel -= tess_box_numel(box);
    }
    all.in_place &= numel == 0;
    return all;
}
