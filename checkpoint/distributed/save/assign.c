/* Chooses which of its holders writes each element.
 *
 * Tensors that are held alike form a *family*, which is worked out once. Its tensors take turns
 * over the replicas, largest families first, and a large tensor that every holder has in full along
 * its first dimension is also cut into a stripe for each replica. */
#include "checkpoint/distributed/save/plan.h"

enum { MIN_STRIPE_BYTES = 1 << 20 };

typedef struct held_box {
    const int64_t *start; /* then the sizes */
    int32_t ndim;
    int32_t holder, piece;
    int64_t replica, replicas;
    int64_t copy, copies; /* among holders that give the same box and replica, as sub-meshes do */
} held_box;

typedef struct family {
    held_box *boxes;
    tess_stored_box *chosen;
    size_t box_capacity, chosen_capacity;
    int64_t box_count;
    int64_t period;  /* after this many turns, every holder has had one */
    int64_t stripes; /* the most that its first dimension is cut into */
    bool doubtful;
} family;

typedef struct ranked_tensor {
    int64_t bytes, id;
    uint64_t digest; /* equal within a family */
} ranked_tensor;

static int compare_ranked(const void *left, const void *right) {
    const ranked_tensor *a = left, *b = right;
    if (a->bytes != b->bytes) return tess_order(b->bytes, a->bytes);
    if (a->digest != b->digest) return a->digest < b->digest ? -1 : 1;
    return tess_order(a->id, b->id);
}

static ranked_tensor rank_tensor(const tess_holdings *holdings, const tess_catalog_tensor *tensor) {
    const tess_stored_tensor *stored = &tensor->stored;
    uint64_t digest = tess_digest_shape(stored->dtype, &stored->shape);
    for (int64_t h = holdings->firsts[tensor->id]; h < holdings->firsts[tensor->id + 1]; h++) {
        const tess_holder *holder = &holdings->holders[h];
        digest = (digest ^ digest >> 29) * 0x9E3779B97F4A7C15U +
                 ((uint64_t)holder->rank << 32 | (uint32_t)holder->pick.list);
    }
    const int64_t bytes =
        tess_shape_numel(&stored->shape) * (int64_t)tess_dtype_bytes(stored->dtype);
    return (ranked_tensor){bytes, tensor->id, digest};
}

static bool held_alike(const tess_holdings *holdings, const tess_catalog_tensor *a,
                       const tess_catalog_tensor *b) {
    const int64_t *firsts = holdings->firsts, count = firsts[a->id + 1] - firsts[a->id];
    if (a->stored.dtype != b->stored.dtype ||
        !tess_shape_equal(&a->stored.shape, &b->stored.shape) ||
        count != firsts[b->id + 1] - firsts[b->id]) {
        return false;
    }
    const tess_holder *x = holdings->holders + firsts[a->id],
                      *y = holdings->holders + firsts[b->id];
    for (int64_t h = 0; h < count; h++) {
        if (x[h].rank != y[h].rank || x[h].pick.list != y[h].pick.list) return false;
    }
    return true;
}

static int compare_rectangles(const held_box *a, const held_box *b) {
    return memcmp(a->start, b->start, 2 * (size_t)a->ndim * sizeof *a->start);
}

static int compare_held(const void *left, const void *right) {
    const held_box *a = left, *b = right;
    int order = compare_rectangles(a, b);
    if (order == 0) order = tess_order(a->replica, b->replica);
    return order ? order : tess_order(a->holder, b->holder);
}

static void number_copies(family *f) {
    held_box *boxes = f->boxes;
    qsort(boxes, (size_t)f->box_count, sizeof *boxes, compare_held);
    for (int64_t i = 1; i < f->box_count; i++) {
        f->doubtful |= compare_rectangles(&boxes[i - 1], &boxes[i]) == 0 &&
                       (boxes[i - 1].replica == boxes[i].replica ||
                        boxes[i - 1].replicas != boxes[i].replicas);
    }
    /* Where all hold the same box, those who are here are its replicas, whoever else may have it.
     */
    const bool plain = compare_rectangles(&boxes[0], &boxes[f->box_count - 1]) == 0;
    for (int64_t i = 0; plain && i < f->box_count; i++) {
        boxes[i].replica = i;
        boxes[i].replicas = f->box_count;
    }
    for (int64_t first = 0, end = 0; first < f->box_count; first = end) {
        while (end < f->box_count && boxes[end].replica == boxes[first].replica &&
               compare_rectangles(&boxes[end], &boxes[first]) == 0) {
            end++;
        }
        for (int64_t i = first; i < end; i++) {
            boxes[i].copy = i - first;
            boxes[i].copies = end - first;
            f->period = tess_max(f->period, boxes[i].replicas * boxes[i].copies);
        }
    }
}

static tess_status gather_family(const tess_holdings *holdings, const tess_catalog_tensor *tensor,
                                 int64_t bytes, family *f) {
    const tess_shape *shape = &tensor->stored.shape;
    const tess_holder *holders = holdings->holders + holdings->firsts[tensor->id];
    f->box_count = 0;
    f->period = 1;
    f->doubtful = false;
    f->stripes = tess_max(1, bytes / MIN_STRIPE_BYTES);
    for (int32_t h = 0; h < holdings->firsts[tensor->id + 1] - holdings->firsts[tensor->id]; h++) {
        const tess_bytes *lists = &holdings->offers[holders[h].rank].parts[TESS_OFFER_LISTS];
        const int64_t *list = (const int64_t *)lists->data + holders[h].pick.list;
        TESS_TRY(TESS_RESERVE(f->boxes, f->box_capacity, f->box_count + list[0]));
        f->doubtful |= list[2] != 0;
        for (int32_t i = 0; i < list[0]; i++) {
            const int64_t *words = list + 3 + i * (2 + 2 * shape->ndim);
            f->boxes[f->box_count++] =
                (held_box){words + 2, (int32_t)shape->ndim, h, i, words[0], words[1]};
            if (f->stripes > 1 && words[2 + shape->ndim] != shape->dims[0]) f->stripes = 1;
        }
    }
    if (f->box_count > 0) number_copies(f);
    return TESS_RESERVE(f->chosen, f->chosen_capacity, f->box_count);
}

/* The part of a box that its holder writes on this turn; false if there is none. */
static bool choose(const family *f, const held_box *held, int64_t turn, tess_box *box) {
    if (held->copy != turn / held->replicas % held->copies) return false;
    const int64_t stripe =
        (held->replica + held->replicas - turn % held->replicas) % held->replicas;
    if (stripe >= f->stripes) return false;
    *box = (tess_box){.ndim = held->ndim};
    memcpy(box->start, held->start, (size_t)held->ndim * sizeof *box->start);
    memcpy(box->size, held->start + held->ndim, (size_t)held->ndim * sizeof *box->size);
    if (f->stripes == 1) return true;
    const tess_span rows = tess_chunk(box->size[0], tess_min(held->replicas, f->stripes), stripe);
    box->start[0] = rows.begin;
    box->size[0] = rows.end - rows.begin;
    return box->size[0] > 0;
}

static tess_status add_tiling(const tess_holdings *holdings, const tess_catalog_tensor *tensor,
                              family *f, int64_t turn, tess_manifest *manifest) {
    const tess_holder *holders = holdings->holders + holdings->firsts[tensor->id];
    int64_t count = 0;
    for (int64_t i = 0; i < f->box_count; i++) {
        if (!choose(f, &f->boxes[i], turn, &f->chosen[count].box)) continue;
        f->chosen[count++].rank = holders[f->boxes[i].holder].rank;
    }
    const tess_status status = tess_manifest_add_tiling(manifest, tensor, f->chosen, count);
    if (status != TESS_ERR_CORRUPT) return status;
    return tess_error_wrap(TESS_ERR_MISMATCH, "the ranks' pieces do not cover tensor '%s' once",
                           tensor->stored.name);
}

/* Copies must have equal fingerprints. Replicas may be cut differently, but if they are equal then
 * the first, counted once for each of the others, cancels them. */
static tess_status compare_replicas(const tess_holdings *holdings,
                                    const tess_catalog_tensor *tensor, const family *f) {
    const tess_holder *holders = holdings->holders + holdings->firsts[tensor->id];
    uint64_t balance = 0, previous = 0;
    bool differ = false;
    for (int64_t i = 0; i < f->box_count; i++) {
        const held_box *held = &f->boxes[i];
        const tess_holder *holder = &holders[held->holder];
        const tess_bytes *part = &holdings->offers[holder->rank].parts[TESS_OFFER_FINGERPRINTS];
        const uint64_t sum = ((const uint64_t *)part->data)[holder->pick.first_piece + held->piece];
        if (held->copy > 0) {
            differ |= sum != previous;
        } else {
            balance += held->replica ? sum : sum * (uint64_t)(1 - held->replicas);
        }
        previous = sum;
    }
    if (!differ && balance == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MISMATCH, "the replicas of tensor '%s' differ between ranks%s",
                     tensor->stored.name,
                     f->doubtful
                         ? ", and only one would be saved. If they are different tensors, "
                           "such as experts, give each a name of its own, or make them one "
                           "DTensor that is sharded along the mesh axis on which they differ"
                         : "");
}

static tess_status check_replicas(const tess_holdings *holdings, const tess_catalog_tensor *tensor,
                                  const family *f) {
    const tess_replica_check *check = &holdings->check;
    if (check->all || (check->doubtful && f->doubtful))
        return compare_replicas(holdings, tensor, f);
    if (!f->doubtful || !check->doubted) return TESS_OK;
    return tess_bytes_append(check->doubted, &tensor->id, sizeof(int64_t));
}

tess_status tess_plan_assign(const tess_holdings *holdings, const tess_catalog *catalog,
                             tess_manifest *manifest) {
    tess_status status = TESS_OK;
    const int64_t count = catalog->info.tensor_count;
    tess_tensor_row *rows = (tess_tensor_row *)manifest->tables[TESS_TABLE_TENSORS].data;
    family f = {0};
    ranked_tensor *ranked;
    TESS_TRY(TESS_NEW(ranked, count));
    for (int64_t t = 0; t < count; t++) ranked[t] = rank_tensor(holdings, &catalog->tensors[t]);
    qsort(ranked, (size_t)count, sizeof *ranked, compare_ranked);

    for (int64_t i = 0, eldest = 0, turn = 0; i < count; i++) {
        const tess_catalog_tensor *tensor = &catalog->tensors[ranked[i].id];
        if (i == 0 || !held_alike(holdings, tensor, &catalog->tensors[ranked[eldest].id])) {
            eldest = i;
            TESS_TRY_GOTO(gather_family(holdings, tensor, ranked[i].bytes, &f));
        }
        if (i - eldest < f.period) {
            TESS_TRY_GOTO(add_tiling(holdings, tensor, &f, turn, manifest));
        } else {
            rows[tensor->id].tiling = rows[ranked[i - f.period].id].tiling;
        }
        turn += f.period > 1;
        TESS_TRY_GOTO(check_replicas(holdings, tensor, &f));
    }
cleanup:
    free(ranked);
    free(f.boxes);
    free(f.chosen);
    return status;
}
