/* Merges the ranks' names into one catalog, and lists the holders of each tensor. */
#include "checkpoint/distributed/save/plan.h"

/* An entry as one rank sent it. */
typedef struct mention {
    const tess_entry *entry;
    int32_t sender;
    int64_t slot; /* of a tensor, in merger.ids */
} mention;

typedef struct merger {
    const tess_offers *gathered;
    tess_offer *offers;
    mention *mentions;
    int64_t mention_count;
    size_t mention_capacity;
    int64_t *ids; /* for each representative's tensors, in its order, their places in the catalog */
    int64_t *first_slots; /* by rank: where its representative's ids start */
    int64_t slot_count;
} merger;

static const char *name_of(const tess_entry *entry) {
    return (const char *)(entry + 1);
}

static const char *data_of(const tess_entry *entry) {
    return name_of(entry) + tess_round_up(entry->name_bytes, sizeof(int64_t));
}

static tess_shape shape_of(const tess_entry *entry) {
    tess_shape shape = {.ndim = entry->data_bytes / (int64_t)sizeof(int64_t)};
    memcpy(shape.dims, data_of(entry), (size_t)entry->data_bytes);
    return shape;
}

static tess_status collect(merger *m, int32_t rank, tess_offer_part part) {
    const tess_bytes *bytes = &m->offers[rank].parts[part];
    for (const char *at = bytes->data; at < bytes->data + bytes->count;) {
        const tess_entry *entry = (const tess_entry *)at;
        TESS_TRY(TESS_RESERVE(m->mentions, m->mention_capacity, m->mention_count + 1));
        m->mentions[m->mention_count++] = (mention){entry, rank, m->slot_count};
        m->slot_count += entry->kind == TESS_ENTRY_TENSOR;
        at = data_of(entry) + tess_round_up(entry->data_bytes, sizeof(int64_t));
    }
    return TESS_OK;
}

static int by_name(const void *left, const void *right) {
    const mention *a = left, *b = right;
    int order = strcmp(name_of(a->entry), name_of(b->entry));
    if (order == 0) order = tess_order(a->entry->rank, b->entry->rank);
    return order ? order : tess_order(a->sender, b->sender);
}

/* Tensors of one type come together, so that each shard file is written front to back. */
static int by_type(const void *left, const void *right) {
    const tess_entry *a = ((const mention *)left)->entry, *b = ((const mention *)right)->entry;
    const int order =
        a->kind != b->kind ? tess_order(a->kind, b->kind) : tess_order(a->type, b->type);
    return order ? order : by_name(left, right);
}

/* Checks two neighbouring mentions of one name. */
static tess_status check_alike(const mention *first, const mention *second, bool check_replicas) {
    const tess_entry *a = first->entry, *b = second->entry;
    const bool own = a->rank != TESS_EVERY_RANK;
    if (a->kind != b->kind || own != (b->rank != TESS_EVERY_RANK) ||
        (a->kind == TESS_ENTRY_VALUE && !own && a->type != b->type)) {
        return TESS_FAIL(TESS_ERR_MISMATCH, "'%s' is not the same kind of entry on ranks %d and %d",
                         name_of(a), first->sender, second->sender);
    }
    if (own || (a->type == b->type && a->data_bytes == b->data_bytes &&
                memcmp(data_of(a), data_of(b), (size_t)a->data_bytes) == 0)) {
        return TESS_OK;
    }
    if (a->kind == TESS_ENTRY_TENSOR) {
        const tess_shape one = shape_of(a), other = shape_of(b);
        return TESS_FAIL(
            TESS_ERR_MISMATCH, "tensor '%s' is %s %s on rank %d, but %s %s on rank %d", name_of(a),
            tess_dtype_name((tess_dtype)a->type), tess_shape_format(&one).text, first->sender,
            tess_dtype_name((tess_dtype)b->type), tess_shape_format(&other).text, second->sender);
    }
    if (a->kind == TESS_ENTRY_ALIAS) {
        return TESS_FAIL(TESS_ERR_MISMATCH,
                         "'%s' is tied to '%s' on rank %d, but to '%s' on rank %d", name_of(a),
                         data_of(a), first->sender, data_of(b), second->sender);
    }
    if (!check_replicas) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MISMATCH, "the replicas of value '%s' differ between ranks %d and %d",
                     name_of(a), first->sender, second->sender);
}

static tess_status add_to_catalog(const tess_entry *entry, tess_catalog *catalog) {
    if (entry->kind == TESS_ENTRY_TENSOR) {
        const tess_shape shape = shape_of(entry);
        return tess_catalog_add_tensor(catalog, name_of(entry), (tess_dtype)entry->type, &shape);
    }
    if (entry->kind == TESS_ENTRY_ALIAS) {
        return tess_catalog_add_alias(catalog, name_of(entry), data_of(entry));
    }
    tess_value value = {(tess_value_kind)entry->type, .data = data_of(entry),
                        .bytes = entry->data_bytes};
    if (value.kind == TESS_VALUE_INT) memcpy(&value.integer, value.data, sizeof value.integer);
    if (value.kind == TESS_VALUE_FLOAT) memcpy(&value.real, value.data, sizeof value.real);
    return tess_catalog_add_value(catalog, name_of(entry), entry->rank, &value);
}

static bool same_name(const mention *a, const mention *b) {
    return strcmp(name_of(a->entry), name_of(b->entry)) == 0;
}

static tess_status merge_names(merger *m, tess_catalog *catalog) {
    TESS_TRY(TESS_NEW(m->ids, m->slot_count));
    mention *mentions = m->mentions;
    if (!mentions) return tess_catalog_seal(catalog);
    qsort(mentions, (size_t)m->mention_count, sizeof *mentions, by_name);
    for (int64_t i = 1; i < m->mention_count; i++) {
        if (!same_name(&mentions[i - 1], &mentions[i])) continue;
        TESS_TRY(check_alike(&mentions[i - 1], &mentions[i], m->gathered->check.all));
    }
    qsort(mentions, (size_t)m->mention_count, sizeof *mentions, by_type);
    for (int64_t i = 0; i < m->mention_count; i++) {
        const tess_entry *entry = mentions[i].entry;
        if (i == 0 || entry->rank != TESS_EVERY_RANK ||
            !same_name(&mentions[i - 1], &mentions[i])) {
            TESS_TRY(add_to_catalog(entry, catalog));
        }
        if (entry->kind == TESS_ENTRY_TENSOR) {
            m->ids[mentions[i].slot] = catalog->info.tensor_count - 1;
        }
    }
    return tess_catalog_seal(catalog);
}

/* Counts each tensor's holders in `next` or, given `holders`, enters them where `next` says. */
static void scan_picks(const merger *m, int64_t *next, tess_holder *holders) {
    for (int32_t rank = 0; rank < m->gathered->rank_count; rank++) {
        const tess_bytes *parts = m->offers[rank].parts;
        const tess_pick *picks = (const tess_pick *)parts[TESS_OFFER_PICKS].data;
        const int64_t *lists = (const int64_t *)parts[TESS_OFFER_LISTS].data;
        const int64_t *ids = m->ids + m->first_slots[rank];
        for (int64_t i = 0; i < parts[TESS_OFFER_PICKS].count / (int64_t)sizeof *picks; i++) {
            if (lists[picks[i].list] == 0) continue;
            if (holders) holders[next[ids[i]]] = (tess_holder){rank, picks[i]};
            next[ids[i]]++;
        }
    }
}

static tess_status list_holders(const merger *m, int64_t tensor_count, tess_holdings *holdings) {
    /* Counted two places on, the sums become starts one place on, which the filling turns to ends.
     */
    TESS_TRY(TESS_NEW(holdings->firsts, tensor_count + 2));
    int64_t *firsts = holdings->firsts;
    scan_picks(m, firsts + 2, NULL);
    for (int64_t t = 0; t < tensor_count; t++) firsts[t + 2] += firsts[t + 1];
    TESS_TRY(TESS_NEW(holdings->holders, firsts[tensor_count + 1]));
    scan_picks(m, firsts + 1, holdings->holders);
    return TESS_OK;
}

tess_status tess_plan_save(const tess_offers *offers, tess_catalog *catalog,
                           tess_manifest *manifest) {
    tess_status status;
    merger m = {.gathered = offers};
    tess_holdings holdings = {.check = offers->check};
    TESS_TRY_GOTO(TESS_NEW(m.offers, offers->rank_count));
    TESS_TRY_GOTO(TESS_NEW(m.first_slots, offers->rank_count));
    for (int32_t rank = 0; rank < offers->rank_count; rank++) {
        tess_offer_view(offers->messages + offers->offsets[rank], &m.offers[rank]);
        m.first_slots[rank] = m.slot_count;
        m.first_slots[rank] = m.first_slots[tess_offer_representative(offers->digests, rank)];
        TESS_TRY_GOTO(collect(&m, rank, TESS_OFFER_COMMON));
        TESS_TRY_GOTO(collect(&m, rank, TESS_OFFER_OWN));
    }
    TESS_TRY_GOTO(merge_names(&m, catalog));
    TESS_TRY_GOTO(tess_manifest_describe(manifest, catalog));
    holdings.offers = m.offers;
    TESS_TRY_GOTO(list_holders(&m, catalog->info.tensor_count, &holdings));
    TESS_TRY_GOTO(tess_plan_assign(&holdings, catalog, manifest));
    status = tess_manifest_check_limits(manifest);
cleanup:
    free(holdings.holders);
    free(holdings.firsts);
    free(m.offers);
    free(m.mentions);
    free(m.ids);
    free(m.first_slots);
    return status;
}
