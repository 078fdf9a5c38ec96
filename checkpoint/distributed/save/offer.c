#include "checkpoint/distributed/save/plan.h"
#include "checkpoint/native/checksum.h"

enum { WORD_BYTES = sizeof(int64_t), RECENT_LISTS = 256 };

static tess_status append_padded(tess_bytes *bytes, const void *data, int64_t count) {
    const int64_t zero = 0;
    TESS_TRY(tess_bytes_append(bytes, data, count));
    return tess_bytes_append(bytes, &zero, tess_round_up(count, WORD_BYTES) - count);
}

static tess_status add_entry(tess_bytes *part, tess_entry entry, const char *name,
                             const void *data) {
    entry.name_bytes = (int64_t)strlen(name) + 1;
    TESS_TRY(tess_bytes_append(part, &entry, sizeof entry));
    TESS_TRY(append_padded(part, name, entry.name_bytes));
    return append_padded(part, data, entry.data_bytes);
}

static tess_status add_value(tess_offer *offer, const tess_state_value *held, int32_t rank) {
    const tess_value *value = &held->value;
    const bool own = held->scope == TESS_SCOPE_PER_RANK;
    tess_entry entry = {TESS_ENTRY_VALUE, (int32_t)value->kind, own ? rank : TESS_EVERY_RANK,
                        .data_bytes = WORD_BYTES};
    const void *data = value->kind == TESS_VALUE_INT ? (const void *)&value->integer : &value->real;
    if (value->kind == TESS_VALUE_STRING || value->kind == TESS_VALUE_BYTES) {
        data = value->data;
        entry.data_bytes = value->bytes;
    }
    return add_entry(&offer->parts[own ? TESS_OFFER_OWN : TESS_OFFER_COMMON], entry, held->name,
                     data);
}

/* Those behind them are copies of blocks that a cut crosses. */
static int64_t offered_pieces(const tess_state_tensor *entry) {
    return entry->tensor.piece_count - (entry->wire ? entry->wire->borrowed : 0);
}

static tess_status append_list(tess_bytes *lists, const tess_state_tensor *entry) {
    const tess_sharded_tensor *tensor = &entry->tensor;
    const int64_t ndim = tensor->shape.ndim;
    const int64_t head[] = {offered_pieces(entry), ndim, entry->assumes_replicas};
    TESS_TRY(tess_bytes_append(lists, head, sizeof head));
    for (int64_t i = 0; i < offered_pieces(entry); i++) {
        const tess_box *box = &tensor->pieces[i].box;
        const int64_t copy[] = {box->replica, tess_max(1, box->replicas)};
        TESS_TRY(tess_bytes_append(lists, copy, sizeof copy));
        TESS_TRY(tess_bytes_append(lists, box->start, ndim * WORD_BYTES));
        TESS_TRY(tess_bytes_append(lists, box->size, ndim * WORD_BYTES));
    }
    return TESS_OK;
}

/* The byte offsets of the latest distinct lists. A model has few: its layers are alike. */
typedef struct recent_lists {
    int64_t starts[RECENT_LISTS];
    int64_t count;
} recent_lists;

static tess_status add_list(tess_bytes *lists, recent_lists *recent,
                            const tess_state_tensor *tensor, int32_t *word) {
    const int64_t start = lists->count;
    TESS_TRY(append_list(lists, tensor));
    if (lists->count > INT32_MAX) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the state dict has too many pieces to save");
    }
    for (int64_t i = 0; i < tess_min(recent->count, RECENT_LISTS); i++) {
        if (memcmp(lists->data + recent->starts[i], lists->data + start,
                   (size_t)(lists->count - start)) == 0) {
            lists->count = start;
            *word = (int32_t)(recent->starts[i] / WORD_BYTES);
            return TESS_OK;
        }
    }
    recent->starts[recent->count++ % RECENT_LISTS] = start;
    *word = (int32_t)(start / WORD_BYTES);
    return TESS_OK;
}

tess_status tess_offer_make(const tess_state_dict *state, int32_t rank, tess_offer *offer) {
    *offer = (tess_offer){0};
    tess_bytes *common = &offer->parts[TESS_OFFER_COMMON];
    recent_lists recent = {.count = 0};
    tess_pick pick = {0};
    for (size_t t = 0; t < state->tensor_count; t++) {
        const tess_sharded_tensor *tensor = &state->tensors[t]->tensor;
        const tess_entry entry = {TESS_ENTRY_TENSOR, (int32_t)tensor->dtype, TESS_EVERY_RANK,
                                  .data_bytes = tensor->shape.ndim * WORD_BYTES};
        TESS_TRY(add_entry(common, entry, state->tensors[t]->name, tensor->shape.dims));
        TESS_TRY(add_list(&offer->parts[TESS_OFFER_LISTS], &recent, state->tensors[t], &pick.list));
        TESS_TRY(tess_bytes_append(&offer->parts[TESS_OFFER_PICKS], &pick, sizeof pick));
        pick.first_piece += (int32_t)offered_pieces(state->tensors[t]);
    }
    for (size_t i = 0; i < state->alias_count; i++) {
        const char *target = state->aliases[i]->target->name;
        const tess_entry entry = {TESS_ENTRY_ALIAS, 0, TESS_EVERY_RANK,
                                  .data_bytes = (int64_t)strlen(target) + 1};
        TESS_TRY(add_entry(common, entry, state->aliases[i]->name, target));
    }
    for (size_t i = 0; i < state->value_count; i++)
        TESS_TRY(add_value(offer, state->values[i], rank));
    return TESS_OK;
}

/* A walk over one piece that keeps track of each element's index in the whole tensor. */
typedef struct fingerprint {
    const tess_box *box;
    tess_box whole;
    int64_t element_bytes, index;
    int64_t at[TESS_MAX_DIMS]; /* within the box */
    uint64_t sum;
} fingerprint;

static uint64_t mix(uint64_t x) {
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93U;
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93U;
    return x ^ x >> 32;
}

static tess_status add_run(void *user, const void *data, int64_t bytes) {
    fingerprint *f = user;
    for (int64_t i = 0; i < bytes; i += f->element_bytes) {
        uint64_t bits = 0;
        memcpy(&bits, (const char *)data + i, (size_t)f->element_bytes);
        f->sum += mix(bits ^ mix((uint64_t)f->index + 1));
        for (int32_t d = f->box->ndim - 1; d >= 0; d--) {
            f->index += f->whole.stride[d];
            if (++f->at[d] < f->box->size[d]) break;
            f->index -= f->at[d] * f->whole.stride[d];
            f->at[d] = 0;
        }
    }
    return TESS_OK;
}

tess_status tess_offer_add_fingerprints(const tess_state_dict *state, const char *const *chosen,
                                        size_t chosen_count, tess_transfer *transfer,
                                        tess_offer *offer) {
    for (size_t t = 0; t < state->tensor_count; t++) {
        const bool wanted = !chosen || bsearch(&state->tensors[t]->name, chosen, chosen_count,
                                               sizeof *chosen, tess_order_names);
        const tess_sharded_tensor *tensor = &state->tensors[t]->tensor;
        for (int64_t i = 0; i < offered_pieces(state->tensors[t]); i++) {
            const tess_held_piece held = {tensor->pieces[i], tensor->dtype, tensor->memory};
            fingerprint f = {&held.piece.box, tess_box_whole(&tensor->shape),
                             (int64_t)tess_dtype_bytes(tensor->dtype)};
            for (int32_t d = 0; d < f.box->ndim; d++)
                f.index += f.box->start[d] * f.whole.stride[d];
            if (wanted) TESS_TRY(tess_transfer_walk(transfer, &held, add_run, &f));
            TESS_TRY(
                tess_bytes_append(&offer->parts[TESS_OFFER_FINGERPRINTS], &f.sum, sizeof f.sum));
        }
    }
    return TESS_OK;
}

uint64_t tess_offer_digest(const tess_offer *offer) {
    const tess_bytes *common = &offer->parts[TESS_OFFER_COMMON];
    return tess_checksum(common->data, common->count);
}

int32_t tess_offer_representative(const uint64_t *digests, int32_t rank) {
    int32_t first = 0;
    while (digests[first] != digests[rank]) first++;
    return first;
}

tess_status tess_offer_pack(const tess_offer *offer, bool with_common, tess_bytes *message) {
    for (int i = 0; i < TESS_OFFER_PART_COUNT; i++) {
        const int64_t bytes = i != TESS_OFFER_COMMON || with_common ? offer->parts[i].count : 0;
        TESS_TRY(tess_bytes_append(message, &bytes, sizeof bytes));
        TESS_TRY(tess_bytes_append(message, offer->parts[i].data, bytes));
    }
    return TESS_OK;
}

void tess_offer_view(const char *message, tess_offer *view) {
    for (int i = 0; i < TESS_OFFER_PART_COUNT; i++) {
        view->parts[i] = (tess_bytes){(char *)message + WORD_BYTES, *(const int64_t *)message, 0};
        message += WORD_BYTES + view->parts[i].count;
    }
}

void tess_offer_free(tess_offer *offer) {
    for (int i = 0; i < TESS_OFFER_PART_COUNT; i++) tess_bytes_free(&offer->parts[i]);
}
