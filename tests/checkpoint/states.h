/* State dicts whose tensors are filled from their global indices. */
#ifndef TESS_TESTS_CHECKPOINT_STATES_H
#define TESS_TESTS_CHECKPOINT_STATES_H

#include "tests/checkpoint/files.h"
#include "tests/support/harness.h"

#include <tessera/checkpoint.h>

#define SAVE_OPTS(...) (&(const tess_save_opts)TESS_SAVE_OPTS(__VA_ARGS__))
#define LOAD_OPTS(...) (&(const tess_load_opts)TESS_LOAD_OPTS(__VA_ARGS__))
#define ON_RANK_0(condition) ALL_TRUE(test_rank() != 0 || (condition))

/* The seed of a tensor that is all zeros, which no other seed gives an element. */
#define BLANK 0

/* This rank's part of a test tensor, in device memory. */
typedef struct shard {
    tess_sharded_tensor tensor;
    void *data;
    size_t bytes;
} shard;

/* An empty dict, released by the next call of release_dicts, or with the test by STATE_TEST. */
tess_state_dict *new_dict(void);
int release_dicts(void **state);
#define STATE_TEST(function) cmocka_unit_test_teardown(function, release_dicts)

/* Adds a tensor with the elements of `seed`. */
shard add_shard(tess_state_dict *dict, const char *name, const tess_mesh *mesh,
                const tess_layout *layout, tess_dtype dtype, int seed);

/* The same for pieces of one buffer of `numel` elements. */
shard add_boxes(tess_state_dict *dict, const char *name, tess_sharded_tensor tensor,
                const tess_box *boxes, int64_t numel, int seed);

/* An f32 [rows, columns] tensor cut on `dim` over all of a mesh's first axis. */
shard add_matrix(tess_state_dict *dict, const char *name, const tess_mesh *mesh, int64_t rows,
                 int64_t columns, int32_t dim, int seed);

/* Enqueues giving the shard the elements of `seed`. */
void fill_shard(const shard *s, int seed);

/* Whether the shard has the elements of `seed`, as they are after a stay in `stored`. */
bool shard_holds_via(const shard *s, int seed, tess_dtype stored);
bool shard_holds(const shard *s, int seed);

/* A mesh of the first dp * tp ranks; NULL on the others. Released with the dicts. */
tess_mesh *first_ranks(int64_t dp, int64_t tp);

/* A matrix "w" and a value "step" that both tell the version. `w` may be NULL. */
tess_state_dict *version_dict(tess_mesh *mesh, int version, shard *w);
tess_status save_version(tess_mesh *mesh, const char *path, int version,
                         const tess_save_opts *opts);
/* The version at `path`, or -1 if it does not load or is not all of one version. */
int load_version(tess_mesh *mesh, const char *path);
/* The same for the newest whole checkpoint of a series, which must have one. */
int newest_version(tess_mesh *mesh, const char *run);

#endif
