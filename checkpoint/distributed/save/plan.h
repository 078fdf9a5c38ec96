/* Planning a save: each rank describes what it holds in an *offer*, and rank 0 merges the offers
 * into the manifest, which says who writes what. No communication happens here. */
#ifndef TESS_CHECKPOINT_DISTRIBUTED_SAVE_PLAN_H
#define TESS_CHECKPOINT_DISTRIBUTED_SAVE_PLAN_H

#include "checkpoint/distributed/ranks/transfer.h"
#include "checkpoint/native/manifest.h"
#include "shard/state/dict.h"

typedef enum tess_offer_part {
    TESS_OFFER_COMMON, /* entries that most ranks have alike; only the first with these sends them
                        */
    TESS_OFFER_OWN,    /* entries of per-rank values */
    TESS_OFFER_PICKS,  /* for each tensor, a tess_pick */
    TESS_OFFER_LISTS,  /* distinct lists of boxes: the words count, ndim and assumes_replicas, then
                          for each box  replica, replicas, start[ndim] and size[ndim] */
    TESS_OFFER_FINGERPRINTS, /* empty, or one word for each piece of each tensor */
    TESS_OFFER_PART_COUNT
} tess_offer_part;

typedef struct tess_offer {
    tess_bytes parts[TESS_OFFER_PART_COUNT];
} tess_offer;

typedef struct tess_pick {
    int32_t list;        /* a word of TESS_OFFER_LISTS */
    int32_t first_piece; /* among the fingerprints */
} tess_pick;

typedef enum tess_entry_kind {
    TESS_ENTRY_TENSOR,
    TESS_ENTRY_ALIAS,
    TESS_ENTRY_VALUE
} tess_entry_kind;

/* Followed by its name and then its data, each padded with zeros to whole words. The data is a
 * tensor's extents, an alias's target, or a value's bytes. */
typedef struct tess_entry {
    int32_t kind;
    int32_t type; /* a tess_dtype or a tess_value_kind */
    int64_t rank; /* of a per-rank value; otherwise TESS_EVERY_RANK */
    int64_t name_bytes, data_bytes;
} tess_entry;

tess_status tess_offer_make(const tess_state_dict *state, int32_t rank, tess_offer *offer);

/* Adds a fingerprint of each piece's values, whose sum over a tensor ignores how it is cut. Given
 * `chosen`, a sorted array of names, other tensors get zeros. */
tess_status tess_offer_add_fingerprints(const tess_state_dict *state, const char *const *chosen,
                                        size_t chosen_count, tess_transfer *transfer,
                                        tess_offer *offer);

/* Equal for offers whose common parts are. */
uint64_t tess_offer_digest(const tess_offer *offer);

/* The lowest rank whose digest equals that of `rank`. */
int32_t tess_offer_representative(const uint64_t *digests, int32_t rank);

/* The offer as one message of whole words, and a view of such a message that owns nothing. */
tess_status tess_offer_pack(const tess_offer *offer, bool with_common, tess_bytes *message);
void tess_offer_view(const char *message, tess_offer *view);

void tess_offer_free(tess_offer *offer);

/* A tensor is *doubtful* if ranks hold the same part of it, and no layout makes them replicas. */
typedef struct tess_replica_check {
    bool all;            /* the offers have fingerprints of every tensor: compare them */
    bool doubtful;       /* they have those of the doubtful ones */
    tess_bytes *doubted; /* if neither, and not NULL: gets those tensors' ids, as int64_t */
} tess_replica_check;

/* All ranks' offers on rank 0. */
typedef struct tess_offers {
    const char *messages;
    const size_t *offsets;
    const uint64_t *digests;
    int32_t rank_count;
    tess_replica_check check;
} tess_offers;

/* Fills a catalog that has only its mesh, with tensors ordered by type and name, and the manifest.
 */
tess_status tess_plan_save(const tess_offers *offers, tess_catalog *catalog,
                           tess_manifest *manifest);

/* One rank's list of boxes of one tensor. */
typedef struct tess_holder {
    int32_t rank;
    tess_pick pick;
} tess_holder;

/* The holders of catalog tensor t, by rising rank, are holders[firsts[t]] to holders[firsts[t+1]].
 */
typedef struct tess_holdings {
    const tess_offer *offers; /* by rank */
    tess_holder *holders;
    int64_t *firsts;
    tess_replica_check check;
} tess_holdings;

/* The second half of tess_plan_save: chooses a writer for every element, and sets the tilings. */
tess_status tess_plan_assign(const tess_holdings *holdings, const tess_catalog *catalog,
                             tess_manifest *manifest);

#endif
