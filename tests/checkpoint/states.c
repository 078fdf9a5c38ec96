#include "tests/checkpoint/states.h"

#include "dtensor/core/util.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_HELD = 2048 };

static tess_state_dict *dicts[MAX_HELD];
static tess_mesh *meshes[MAX_HELD];
static int dict_count, mesh_count;

tess_state_dict *new_dict(void) {
    if (dict_count == MAX_HELD) abort();
    EXPECT_OK(tess_state_dict_create(test_context(), NULL, &dicts[dict_count]));
    return dicts[dict_count++];
}

int release_dicts(void **state) {
    while (dict_count > 0) tess_state_dict_release(&dicts[--dict_count]);
    while (mesh_count > 0) tess_mesh_release(&meshes[--mesh_count]);
    return test_teardown(state);
}

tess_mesh *first_ranks(int64_t dp, int64_t tp) {
    if (test_rank() >= dp * tp) return NULL;
    int32_t *ranks = test_host((size_t)(dp * tp) * sizeof *ranks);
    for (int32_t i = 0; i < dp * tp; i++) ranks[i] = i;
    const tess_mesh_opts opts = TESS_MESH_OPTS(.ranks = ranks, .rank_count = dp * tp);
    EXPECT_OK(tess_mesh_create(test_context(), (tess_axis[]){{"dp", dp}, {"tp", tp}}, 2, &opts,
                               &meshes[mesh_count]));
    return meshes[mesh_count++];
}

/* The shard's buffer on the host, for free(). */
static void *expected_bytes(const shard *s, int seed, tess_dtype stored) {
    void *host = calloc(1, s->bytes + 1);
    const tess_box whole = tess_box_whole(&s->tensor.shape);
    for (int64_t p = 0; seed != BLANK && p < s->tensor.piece_count; p++) {
        const tess_box *box = &s->tensor.pieces[p].box;
        const int64_t numel = tess_box_numel(box);
        for (int64_t i = 0; i < numel; i++) {
            int64_t local = box->offset, global = 0;
            for (int64_t d = box->ndim - 1, rest = i; d >= 0; rest /= box->size[d--]) {
                local += rest % box->size[d] * box->stride[d];
                global += (box->start[d] + rest % box->size[d]) * whole.stride[d];
            }
            const double value = pattern_value(seed, global);
            uint64_t kept = 0;
            (void)tess_host_cast(&kept, stored, &value, TESS_F64, 1);
            (void)tess_host_cast(tess_element(host, s->tensor.dtype, local), s->tensor.dtype, &kept,
                                 stored, 1);
        }
    }
    return host;
}

void fill_shard(const shard *s, int seed) {
    void *host = expected_bytes(s, seed, s->tensor.dtype);
    EXPECT_OK(tess_op_copy(test_stream(), s->data, test_to_device(host, s->bytes), s->bytes));
    free(host);
}

bool shard_holds_via(const shard *s, int seed, tess_dtype stored) {
    void *expected = expected_bytes(s, seed, stored);
    const bool equal = !s->bytes || !memcmp(expected, test_to_host(s->data, s->bytes), s->bytes);
    free(expected);
    return equal;
}

bool shard_holds(const shard *s, int seed) {
    return shard_holds_via(s, seed, s->tensor.dtype);
}

shard add_boxes(tess_state_dict *dict, const char *name, tess_sharded_tensor tensor,
                const tess_box *boxes, int64_t numel, int seed) {
    shard s = {tensor, .bytes = (size_t)numel * tess_dtype_bytes(tensor.dtype)};
    s.data = test_to_device(NULL, s.bytes);
    tess_piece *pieces = test_host((size_t)(tensor.piece_count + 1) * sizeof *pieces);
    for (int64_t i = 0; i < tensor.piece_count; i++) pieces[i] = (tess_piece){s.data, boxes[i]};
    s.tensor.pieces = pieces;
    EXPECT_OK(tess_state_dict_add_sharded(dict, name, &s.tensor));
    fill_shard(&s, seed);
    return s;
}

shard add_shard(tess_state_dict *dict, const char *name, const tess_mesh *mesh,
                const tess_layout *layout, tess_dtype dtype, int seed) {
    tess_shape local = {0};
    tess_box boxes[TESS_MAX_PARTS];
    int32_t count = 0;
    EXPECT_OK(tess_layout_shard(layout, tess_mesh_shape(mesh), tess_mesh_coordinate(mesh), &local,
                                boxes, &count));
    const tess_sharded_tensor tensor = {.shape = layout->shape,
                                        .dtype = dtype,
                                        .parts = layout->parts,
                                        .part_count = layout->part_count,
                                        .piece_count = count};
    return add_boxes(dict, name, tensor, boxes, tess_shape_numel(&local), seed);
}

shard add_matrix(tess_state_dict *dict, const char *name, const tess_mesh *mesh, int64_t rows,
                 int64_t columns, int32_t dim, int seed) {
    const tess_layout layout = {TESS_SHAPE(rows, columns), {TESS_SHARD(dim)}};
    return add_shard(dict, name, mesh, &layout, TESS_F32, seed);
}

tess_state_dict *version_dict(tess_mesh *mesh, int version, shard *w) {
    tess_state_dict *dict = new_dict();
    const shard added = add_matrix(dict, "w", mesh, 24, 400, 0, version);
    if (w) *w = added;
    EXPECT_OK(tess_state_dict_set_int(dict, "step", version, TESS_SCOPE_REPLICATED));
    return dict;
}

tess_status save_version(tess_mesh *mesh, const char *path, int version,
                         const tess_save_opts *opts) {
    return tess_checkpoint_save(mesh, version_dict(mesh, version, NULL), path, opts);
}

int load_version(tess_mesh *mesh, const char *path) {
    tess_state_dict *dict = new_dict();
    const shard w = add_matrix(dict, "w", mesh, 24, 400, 1, BLANK);
    int64_t step;
    if (tess_checkpoint_load(mesh, dict, path, NULL, NULL) != TESS_OK) return -1;
    if (tess_state_dict_get_int(dict, "step", &step) != TESS_OK) return -1;
    return shard_holds(&w, (int)step) ? (int)step : -1;
}

int newest_version(tess_mesh *mesh, const char *run) {
    tess_found_checkpoint *found;
    const bool whole = EXPECT_OK(tess_checkpoint_find(mesh, run, NULL, &found));
    const int version = whole ? load_version(mesh, found->path) : -1;
    tess_found_checkpoint_release(&found);
    return version;
}
