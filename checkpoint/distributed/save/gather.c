/* A full save. The tensors, one after another, are cut into rounds of a slab each. In a round every
 * rank sends what it has of them, and rank 0 puts that together and appends it to the file, so no
 * rank holds more than a few slabs. */
#include "checkpoint/distributed/save/save.h"

enum { WORD_BYTES = sizeof(int64_t) };

/* Elements [begin, end) of one tensor. */
typedef struct segment {
    int64_t tensor, begin, end;
    int64_t room; /* the bytes that its round has left after it */
} segment;

typedef struct gatherer {
    tess_save *save;
    segment start;      /* the last of the previous round, with the room of a new one */
    int64_t next_share; /* none before it has anything left to send */
    char *received;     /* these two on rank 0 only */
    size_t *offsets;
} gatherer;

/* Moves on to the round's next segment; false, with the segment unchanged, if it has no more. */
static bool advance(const tess_manifest *manifest, segment *s) {
    if (s->room == 0) return false;
    int64_t begin = s->end;
    for (int64_t t = s->tensor; t < tess_manifest_rows(manifest, TESS_TABLE_TENSORS); t++) {
        const tess_tiling_row *tiling = tess_manifest_tiling(manifest, t);
        const int64_t size = (int64_t)tess_dtype_bytes((tess_dtype)tiling->dtype);
        const int64_t numel = tess_min(tess_shape_numel(&tiling->shape) - begin, s->room / size);
        if (numel > 0) {
            *s = (segment){t, begin, begin + numel,
                           s->room - tess_round_up(numel * size, WORD_BYTES)};
            return true;
        }
        begin = 0;
    }
    return false;
}

static void cut(const tess_manifest *manifest, const segment *s, tess_slab *slab) {
    const tess_box whole = tess_box_whole(&tess_manifest_tiling(manifest, s->tensor)->shape);
    tess_slab_cut(&whole, s->begin, s->end, slab);
}

/* Both sides walk the segment's boxes, and within each the stored boxes, in the same order. */
static tess_status pack_segment(gatherer *g, const segment *s, char *out, int64_t *bytes) {
    tess_save *save = g->save;
    while (g->next_share < save->share_count &&
           save->shares[g->next_share].place.tensor < s->tensor) {
        g->next_share++;
    }
    tess_slab slab;
    cut(&save->manifest, s, &slab);
    for (int32_t k = 0; k < slab.count; k++) {
        for (int64_t i = g->next_share;
             i < save->share_count && save->shares[i].place.tensor == s->tensor; i++) {
            const tess_held_piece *source = &save->shares[i].source;
            tess_held_piece part = *source;
            if (!tess_box_intersect(&source->piece.box, &slab.boxes[k], &part.piece.box, NULL))
                continue;
            const int64_t numel = tess_box_numel(&part.piece.box);
            TESS_TRY(tess_transfer_download(&save->transfer, out + *bytes, &part, 0, numel));
            *bytes += numel * (int64_t)tess_dtype_bytes(part.dtype);
        }
    }
    *bytes = tess_round_up(*bytes, WORD_BYTES);
    return TESS_OK;
}

static tess_status append_segment(gatherer *g, const segment *s, char *whole) {
    const tess_manifest *manifest = &g->save->manifest;
    const tess_tiling_row *tiling = tess_manifest_tiling(manifest, s->tensor);
    const tess_dtype dtype = (tess_dtype)tiling->dtype;
    tess_slab slab;
    cut(manifest, s, &slab);
    for (int32_t k = 0; k < slab.count; k++) {
        const tess_box *box = &slab.boxes[k];
        for (int64_t i = tess_manifest_next_overlap(manifest, tiling, 0, box);
             i < tiling->box_count; i = tess_manifest_next_overlap(manifest, tiling, i + 1, box)) {
            tess_tile tile;
            tess_box part;
            tess_manifest_tile(manifest, tiling, i, &tile);
            (void)tess_box_intersect(&tile.box, box, &part, NULL);
            part = tess_dense_box(&part);
            size_t *offset = &g->offsets[tile.rank];
            TESS_TRY(tess_host_copy_box(whole, dtype, box, g->received + *offset, dtype, &part));
            *offset += (size_t)tess_box_numel(&part) * tess_dtype_bytes(dtype);
        }
    }
    for (int64_t rank = 0; rank < manifest->rank_count; rank++) {
        g->offsets[rank] = (size_t)tess_round_up((int64_t)g->offsets[rank], WORD_BYTES);
    }
    return tess_native_writer.append(g->save->writer, s->tensor, s->begin, whole,
                                     s->end - s->begin);
}

static tess_status pack_round(gatherer *g, char **out, int64_t *bytes) {
    TESS_TRY(tess_transfer_slab(&g->save->transfer, out));
    for (segment s = g->start; advance(&g->save->manifest, &s);) {
        TESS_TRY(pack_segment(g, &s, *out, bytes));
    }
    return tess_transfer_wait(&g->save->transfer);
}

static tess_status append_round(void *user) {
    gatherer *g = user;
    char *whole;
    TESS_TRY(tess_transfer_slab(&g->save->transfer, &whole));
    for (segment s = g->start; advance(&g->save->manifest, &s);) {
        TESS_TRY(append_segment(g, &s, whole));
    }
    return TESS_OK;
}

tess_status tess_save_gather(tess_save *save, const tess_control *control) {
    gatherer g = {save, .start.room = TESS_SLAB_BYTES};
    for (segment probe = g.start; advance(&save->manifest, &probe); probe = g.start) {
        char *packed = NULL;
        int64_t bytes = 0;
        TESS_TRY(tess_control_agree(control, pack_round(&g, &packed, &bytes), 0, TESS_SAVING));
        TESS_TRY(tess_control_gather(control, packed, (size_t)bytes, 0, (void **)&g.received,
                                     &g.offsets, TESS_SAVING));
        const tess_status status =
            tess_together_work(control, save->rank ? NULL : append_round, &g, TESS_SAVING);
        free(g.received);
        free(g.offsets);
        TESS_TRY(status);
        while (advance(&save->manifest, &g.start)) continue;
        g.start.room = TESS_SLAB_BYTES;
    }
    return TESS_OK;
}
