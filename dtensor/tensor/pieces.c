/* No layout says where such pieces are, so members publish their boxes. The rest is the general
 * step of a redistribution, between two buffers that hold the pieces packed end to end. */
#include "dtensor/tensor/pieces.h"

#include "dtensor/tensor/program.h"

#include <stdlib.h>

/* One end of the move on this rank. */
typedef struct side {
    const tess_sharded_tensor *tensor;
    int64_t room;       /* the most pieces that any member has */
    tess_shards shards; /* every member's boxes */
    tess_tensor packed; /* the pieces' own memory if they lie that way, and otherwise `staging` */
    void *staging;
} side;

bool tess_pieces_same(const tess_sharded_tensor *a, const tess_sharded_tensor *b) {
    if (a->dtype != b->dtype || a->piece_count != b->piece_count) return false;
    for (int64_t i = 0; i < a->piece_count; i++) {
        const tess_box *x = &a->pieces[i].box, *y = &b->pieces[i].box;
        const tess_shard first = {x, 1, tess_box_numel(x)}, second = {y, 1, tess_box_numel(y)};
        if (a->pieces[i].data != b->pieces[i].data || !tess_shard_equal(first, second))
            return false;
    }
    return true;
}

/* Finds each side's room, and the type that the holders have, in which the elements travel. */
static tess_status survey(tess_group *group, side *from, side *to, tess_dtype *dtype) {
    const tess_sharded_tensor *held = from->tensor;
    double most[] = {held->piece_count ? held->dtype : 0,
                     held->piece_count ? -(double)held->dtype : INT32_MIN,
                     (double)held->piece_count, (double)to->tensor->piece_count};
    TESS_TRY(tess_group_host_all_reduce(group, most, TESS_COUNT_OF(most), TESS_MAX));
    from->room = (int64_t)most[2];
    to->room = (int64_t)most[3];
    if (from->room == 0) return TESS_OK;
    *dtype = (tess_dtype)most[0];
    if (most[0] == -most[1]) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MISMATCH, "it is %s on one rank and %s on another",
                     tess_dtype_name(*dtype), tess_dtype_name((tess_dtype)-most[1]));
}

/* Writes the boxes as they lie when packed, and then empty ones. */
static void describe(const side *end, tess_box *boxes) {
    for (int64_t i = 0, offset = 0; i < end->room; i++) {
        boxes[i] = (tess_box){.ndim = 1};
        if (i < end->tensor->piece_count)
            boxes[i] = tess_box_packed(&end->tensor->pieces[i].box, offset);
        offset += tess_box_numel(&boxes[i]);
    }
}

static tess_status add_member(side *end, const tess_box *boxes) {
    TESS_TRY(tess_shards_open(&end->shards));
    for (int64_t i = 0; i < end->room; i++) {
        TESS_TRY(tess_shards_add_boxes(&end->shards, &boxes[i], tess_box_numel(&boxes[i]) > 0));
    }
    return TESS_OK;
}

/* Lists every member's non-empty boxes. */
static tess_status publish(tess_group *group, side *from, side *to) {
    const int64_t row = from->room + to->room, size = tess_group_size(group);
    tess_box *boxes = NULL; /* a row for each member, and last this one's to send */
    tess_status status = TESS_NEW(boxes, (size + 1) * row + 1);
    TESS_TRY_GOTO(tess_control_agree(tess_group_control(group), status, 0, "listing pieces"));
    tess_box *own = boxes + size * row;
    describe(from, own);
    describe(to, own + from->room);
    TESS_TRY_GOTO(tess_group_host_all_gather(group, own, boxes, (size_t)row * sizeof *own));
    for (int64_t member = 0; member < size; member++) {
        TESS_TRY_GOTO(add_member(from, boxes + member * row));
        TESS_TRY_GOTO(add_member(to, boxes + member * row + from->room));
    }
cleanup:
    free(boxes);
    return status;
}

/* Sets end->packed, with no data unless the pieces already lie end to end and have this type. */
static void find_packed(side *end, tess_dtype dtype) {
    const tess_sharded_tensor *tensor = end->tensor;
    bool in_place = tensor->dtype == dtype;
    void *first = NULL;
    int64_t numel = 0;
    for (int64_t i = 0; i < tensor->piece_count; i++) {
        const tess_piece *piece = &tensor->pieces[i];
        if (tess_box_numel(&piece->box) == 0) continue;
        void *start = tess_element(piece->data, tensor->dtype, piece->box.offset);
        if (numel == 0) first = start;
        /* Neighbours in two allocations are not one buffer to a GPU's copy engine. */
        in_place = in_place && piece->data == tensor->pieces[0].data &&
                   tess_box_is_packed(&piece->box) && start == tess_element(first, dtype, numel);
        numel += tess_box_numel(&piece->box);
    }
    end->packed = (tess_tensor){.data = in_place ? first : NULL,
                                .dtype = dtype,
                                .memory = tensor->memory,
                                .shape = TESS_SHAPE(numel)};
}

static tess_status stage(tess_context *context, side *end) {
    const size_t bytes = tess_tensor_bytes(&end->packed);
    TESS_TRY(tess_memory_alloc(context, end->packed.memory, bytes, &end->staging));
    end->packed.data = end->staging;
    return TESS_OK;
}

/* Enqueues copying the pieces into their staging buffer or out of it, if they have one. */
static tess_status copy_staged(tess_stream *stream, const side *end, bool packing) {
    const tess_sharded_tensor *tensor = end->tensor;
    const tess_dtype dtypes[] = {tensor->dtype, end->packed.dtype};
    for (int64_t i = 0, offset = 0; end->staging && i < tensor->piece_count; i++) {
        const tess_piece pieces[] = {
            tensor->pieces[i], {end->staging, tess_box_packed(&tensor->pieces[i].box, offset)}};
        offset += tess_box_numel(&pieces[0].box);
        const int dst = packing, src = !packing;
        tess_copy_args args = {pieces[dst].data, pieces[src].data, dtypes[dst], dtypes[src]};
        if (!tess_strided_plan(&pieces[dst].box, &pieces[src].box, &args.walk)) continue;
        TESS_TRY(tess_kernels(stream, tensor->memory)->copy(stream, &args));
    }
    return TESS_OK;
}

static tess_status check_covered(const tess_redistribution *plan, tess_shard held,
                                 tess_shard wanted) {
    int64_t found = tess_shard_overlap(held, wanted);
    for (size_t i = 0; i < plan->exchange.count; i++) {
        const tess_transfer *message = &plan->exchange.transfers[i];
        if (message->kind == TESS_RECV) found += message->numel;
    }
    if (found >= wanted.numel) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MISMATCH,
                     "the ranks' pieces hold only %" PRId64 " of the %" PRId64
                     " elements that this rank needs",
                     found, wanted.numel);
}

static tess_status prepare(tess_group *group, side *from, side *to, tess_dtype dtype,
                           tess_redistribution **out) {
    tess_context *context = tess_group_context(group);
    find_packed(from, dtype);
    find_packed(to, dtype);
    if (!to->packed.data) TESS_TRY(stage(context, to));
    if (!from->packed.data || tess_tensors_overlap(&from->packed, &to->packed)) {
        TESS_TRY(stage(context, from));
    }
    TESS_TRY(tess_program_create(context, &from->packed, &to->packed, out));
    tess_redistribution *plan = *out;
    const int32_t me = tess_group_rank(group);
    const tess_shape mesh = TESS_SHAPE(tess_group_size(group));
    const tess_exchange exchange = {
        .mesh = &mesh,
        .me = me,
        .held = &from->shards,
        .wanted = &to->shards,
        .source = {TESS_BUFFER_SOURCE, 0},
        .stages = tess_program_count_stages(plan, &from->shards, &to->shards)};
    plan->exchange.group = group;
    TESS_TRY(tess_plan_exchange(plan, &exchange));
    TESS_TRY(
        check_covered(plan, tess_shards_at(&from->shards, me), tess_shards_at(&to->shards, me)));
    return tess_program_allocate(plan);
}

tess_status tess_pieces_move(tess_group *group, const tess_sharded_tensor *from,
                             const tess_sharded_tensor *to) {
    tess_context *context = tess_group_context(group);
    tess_stream *stream = tess_context_stream(context);
    const tess_sharded_tensor nothing = {.shape = to->shape, .dtype = to->dtype};
    side source = {from ? from : &nothing};
    side target = {tess_pieces_same(source.tensor, to) ? &nothing : to};
    tess_redistribution *plan = NULL;
    tess_dtype dtype = to->dtype;
    TESS_TRY(survey(group, &source, &target, &dtype));
    tess_status status = publish(group, &source, &target);
    if (status == TESS_OK) status = prepare(group, &source, &target, dtype, &plan);
    TESS_TRY_GOTO(tess_control_agree(tess_group_control(group), status, 0, "moving pieces"));
    TESS_TRY_GOTO(copy_staged(stream, &source, true));
    /* A GPU may read pageable memory as soon as the copy is issued, ahead of enqueued work. */
    if (source.packed.memory != TESS_MEMORY_DEVICE) TESS_TRY_GOTO(tess_stream_sync(stream));
    TESS_TRY_GOTO(tess_program_run(plan, stream, source.packed.data, target.packed.data));
    TESS_TRY_GOTO(copy_staged(stream, &target, false));
    status = tess_stream_sync(stream);
cleanup:
    tess_redistribution_release(&plan);
    tess_memory_free(context, source.staging);
    tess_memory_free(context, target.staging);
    tess_shards_free(&source.shards);
    tess_shards_free(&target.shards);
    return status;
}
