/* One load: matching a checkpoint's names to a state dict's, and reporting where they differ. */
#ifndef TESS_CHECKPOINT_DISTRIBUTED_LOAD_LOAD_H
#define TESS_CHECKPOINT_DISTRIBUTED_LOAD_LOAD_H

#include "checkpoint/distributed/ranks/together.h"
#include "checkpoint/distributed/ranks/transfer.h"
#include "shard/state/dict.h"

#include <tessera/checkpoint.h>

#define TESS_LOADING "loading a checkpoint"

/* A name in the checkpoint, after renaming, that the options select. */
typedef struct tess_stored_name {
    char *name;
    int64_t index; /* in the reader, of its tensor or of its value's first entry */
    int64_t count; /* of its value's entries */
} tess_stored_name;

typedef struct tess_stored_names {
    tess_stored_name *items; /* sorted */
    int64_t count;
    size_t capacity;
} tess_stored_names;

/* Start from zeros, the first five fields and the transfer's context. */
typedef struct tess_load {
    tess_state_dict *state;
    const char *path;
    tess_load_opts opts;
    int32_t rank, rank_count;
    tess_transfer transfer;

    tess_reader *reader;
    tess_stored_names tensors, values;
    const tess_stored_tensor **sources; /* for each of the dict's tensors; NULL: it is not loaded */
    bool *from_values; /* for each: it is a wire tensor, and its source the values to store */
    /* What this rank has used: the reader's tensors, then the patterns, then the list of problems.
     */
    uint8_t *used;
    int64_t used_count;
    tess_bytes problems; /* each is a byte for its kind, its name and its detail */
} tess_load;

/* Opens the checkpoint, pairs the names and notes the problems. Reads payload only to compare tied
 * names that are stored apart. Local. */
tess_status tess_load_match(tess_load *load);

/* Checks that the files which this rank will read are there. Local. */
tess_status tess_load_check_files(tess_load *load);

/* Reads elements [begin, end) of a box, in its row-major order, into the transfer's next slab. */
tess_status tess_load_slab(tess_load *load, const char *name, tess_dtype dtype, const tess_box *box,
                           int64_t begin, int64_t end, char **out);

/* This rank's entry of a stored value; NULL if it has none, or another number of ranks saved it. */
const tess_stored_value *tess_load_value(const tess_load *load, const tess_stored_name *name);

/* Adds to the problems. */
tess_status tess_load_note(tess_load *load, tess_key_problem problem, const char *name,
                           const char *format, ...) TESS_PRINTF(4);

/* Fills the report's keys with all ranks' problems, fails if one is not allowed, and takes the
 * names in it out of the load. Collective over `control`. */
tess_status tess_load_compare(tess_load *load, const tess_control *control,
                              tess_load_report *report);

/* Whether the report has a problem with this name. */
bool tess_load_reported(const tess_load_report *report, const char *name);

void tess_load_close(tess_load *load);

#endif
