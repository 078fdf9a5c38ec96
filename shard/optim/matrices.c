#include "shard/optim/matrices.h"

#include <math.h>
#include <stdlib.h>

static tess_status add_matrix(tess_matrices *list, const tess_optim_group *group,
                              tess_matrix_plan matrix) {
    const int64_t numel = tess_shape_numel(&matrix.shape);
    int64_t side = numel, workspace_bytes = 0;
    for (int64_t d = 0; d < matrix.shape.ndim; d++) side = tess_min(side, matrix.shape.dims[d]);
    matrix.dtype = group->carried_dtype;
    matrix.cost = (double)numel * (double)side;
    if (group->matrix_needs)
        group->matrix_needs(group->user, &matrix.shape, &workspace_bytes, &matrix.cost);
    if (workspace_bytes < 0 || workspace_bytes > INT64_MAX / 4 || !isfinite(matrix.cost) ||
        matrix.cost < 0)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "matrix_needs gave %" PRId64 " bytes and a cost of %g",
                         workspace_bytes, matrix.cost);
    TESS_TRY(TESS_RESERVE(list->items, list->capacity, list->count + 1));
    list->items[list->count++] = matrix;
    list->travel |= matrix.ranks > 1;
    list->matrix_bytes = tess_max(list->matrix_bytes, tess_buffer_bytes(numel, matrix.dtype));
    list->workspace_bytes =
        tess_max(list->workspace_bytes, tess_buffer_bytes(workspace_bytes, TESS_U8));
    return TESS_OK;
}

tess_status tess_matrices_add(tess_matrices *list, const tess_optim_group *group,
                              const tess_ext_layout *layout, tess_matrix_plan like) {
    if (layout->opaque)
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "its extension's layout is opaque, so its elements "
                                               "cannot be put together as a matrix");
    if (group->algorithm != TESS_ADAMW && layout->shape.ndim != 2)
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "Muon takes matrices, not shape %s; select it in an earlier group",
                         tess_shape_format(&layout->shape).text);
    const bool apart = layout->part_count > 0 && layout->parts[0].name;
    like.shape = layout->shape;
    like.box = tess_box_whole(&like.shape);
    if (!apart) return add_matrix(list, group, like);
    for (int64_t start = 0; like.part < layout->part_count; like.part++) {
        like.name = layout->parts[like.part].name;
        like.shape.dims[layout->part_dim] = layout->parts[like.part].size;
        like.box = tess_box_whole(&like.shape);
        like.box.start[layout->part_dim] = start;
        start += layout->parts[like.part].size;
        TESS_TRY(add_matrix(list, group, like));
    }
    return TESS_OK;
}

static int costliest_first(const void *a, const void *b) {
    const tess_matrix_plan *x = *(tess_matrix_plan *const *)a, *y = *(tess_matrix_plan *const *)b;
    if (x->cost != y->cost) return x->cost > y->cost ? -1 : 1;
    return (x > y) - (x < y);
}

typedef struct load {
    double cost;
    int32_t matrices;
} load;

/* Each matrix goes to the rank with the least work so far. No rank then has more than 4/3 of what
 * the best deal would give, and the matrices of a round cost about the same. */
static tess_status deal(tess_matrices *list, tess_matrix_plan **hand, int32_t count) {
    const int32_t ranks = hand[0]->ranks, first_round = list->rounds;
    load *loads = NULL;
    TESS_TRY(TESS_NEW(loads, ranks));
    qsort((void *)hand, (size_t)count, sizeof *hand, costliest_first);
    for (int32_t i = 0; i < count; i++) {
        load *least = loads;
        for (load *l = loads; l < loads + ranks; l++)
            if (l->cost < least->cost || (l->cost == least->cost && l->matrices < least->matrices))
                least = l;
        least->cost += hand[i]->cost;
        hand[i]->owner = (int32_t)(least - loads);
        hand[i]->round = first_round + least->matrices++;
        list->rounds = (int32_t)tess_max(list->rounds, hand[i]->round + 1);
    }
    free(loads);
    return TESS_OK;
}

tess_status tess_matrices_assign(tess_matrices *list) {
    tess_matrix_plan **hand = NULL;
    TESS_TRY(TESS_NEW(hand, list->count));
    tess_status status = TESS_OK;
    for (int32_t i = 0; i < list->count; i++) list->items[i].round = -1;
    for (int32_t i = 0; i < list->count && status == TESS_OK; i++) {
        const tess_matrix_plan *first = &list->items[i];
        if (first->round >= 0) continue;
        int32_t count = 0;
        hand[count++] = &list->items[i];
        for (int32_t j = i + 1; j < list->count; j++)
            if (list->items[j].mesh == first->mesh && list->items[j].ranks == first->ranks)
                hand[count++] = &list->items[j];
        status = deal(list, hand, count);
    }
    free((void *)hand);
    return status;
}
