/* Gathering blocks ahead of their turn, by the order of the previous pass or by explicit lists. A
 * wrong guess costs time and never a result: a bracket gathers whatever it finds missing. */
#include "shard/internal.h"

/* Stops counting what has been gathered ahead, which may never be asked for now. */
static void forget_ahead(tess_fsdp *fsdp) {
    fsdp->prefetch_turn++;
    fsdp->blocks_ahead = 0;
}

void tess_prefetch_rewind(tess_fsdp *fsdp) {
    for (size_t i = 0; i < TESS_COUNT_OF(fsdp->orders); i++) fsdp->orders[i].cursor = 0;
    forget_ahead(fsdp);
}

void tess_prefetch_note(tess_fsdp *fsdp, tess_block *block, tess_bracket bracket) {
    const bool foreseen = block->prefetch_turn == fsdp->prefetch_turn;
    if (foreseen) fsdp->blocks_ahead--;
    block->prefetch_turn = 0;

    /* Passes that no backward ends simply start over. */
    tess_order *order = &fsdp->orders[bracket];
    if (order->cursor == order->capacity ||
        (order->cursor > 0 && order->cursor == order->count && order->blocks[0] == block)) {
        order->cursor = 0;
        forget_ahead(fsdp);
    }
    if (order->cursor == order->count || order->blocks[order->cursor] != block) {
        if (order->cursor < order->count && !foreseen) forget_ahead(fsdp);
        order->blocks[order->cursor] = block;
        order->count = order->cursor + 1;
    }
    order->cursor++;
}

static tess_status prefetch_block(tess_fsdp *fsdp, tess_block *block, tess_bracket bracket) {
    const bool counted = block->prefetch_turn == fsdp->prefetch_turn;
    if (block->bracket != TESS_BRACKET_NONE ||
        (!counted && fsdp->blocks_ahead >= fsdp->opts.prefetch_depth))
        return TESS_OK;
    bool started = false;
    for (int32_t i = 0; i < block->needs.count; i++) {
        tess_unit *unit = block->needs.items[i];
        if (tess_block_reads(block, bracket, unit)) TESS_TRY(tess_weights_gather(unit, true));
        started = started || unit->weights.residence == TESS_GATHERING;
    }
    if (started && !counted) {
        block->prefetch_turn = fsdp->prefetch_turn;
        fsdp->blocks_ahead++;
    }
    return TESS_OK;
}

tess_status tess_prefetch_after(tess_fsdp *fsdp, tess_block *block, tess_bracket bracket) {
    const tess_pass pass =
        bracket == TESS_BRACKET_BACKWARD ? TESS_PASS_BACKWARD : TESS_PASS_FORWARD;
    if (block->listed[pass]) {
        for (int32_t i = 0; i < block->lists[pass].count; i++)
            TESS_TRY(prefetch_block(fsdp, block->lists[pass].items[i]->block, bracket));
        return TESS_OK;
    }
    if (pass == TESS_PASS_BACKWARD && fsdp->opts.backward_prefetch == TESS_BACKWARD_NONE)
        return TESS_OK;
    const tess_order *order = &fsdp->orders[bracket];
    const int64_t end = tess_min(order->count, (int64_t)order->cursor + fsdp->opts.prefetch_depth);
    for (int64_t i = order->cursor; i < end; i++)
        TESS_TRY(prefetch_block(fsdp, order->blocks[i], bracket));
    return TESS_OK;
}

tess_status tess_unit_set_prefetch(tess_unit *unit, tess_pass pass, tess_unit *const *targets,
                                   int32_t count) {
    TESS_REQUIRE(unit);
    if (pass != TESS_PASS_FORWARD && pass != TESS_PASS_BACKWARD)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "unit '%s': there is no pass %d", unit->name, pass);
    if (count < 0 || (count > 0 && !targets))
        return TESS_FAIL(TESS_ERR_ARGUMENT, "unit '%s': %d prefetch targets are given at %p",
                         unit->name, count, (const void *)targets);
    for (int32_t i = 0; i < count; i++)
        if (!targets[i] || targets[i]->root != unit->root)
            return TESS_FAIL(TESS_ERR_ARGUMENT, "unit '%s': prefetch target %d is not of its root",
                             unit->name, i);
    tess_units *list = &unit->block->lists[pass];
    TESS_TRY(TESS_RESERVE(list->items, list->capacity, count));
    for (int32_t i = 0; i < count; i++) list->items[i] = targets[i];
    list->count = count;
    unit->block->listed[pass] = targets != NULL;
    return TESS_OK;
}
