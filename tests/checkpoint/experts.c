/* Parameters that differ along a mesh axis that their layout does not mention. */
#include "tests/checkpoint/suite.h"

#include <tessera/fsdp.h>

/* Saves a plain parameter, sharded over "dp" of `mesh`. */
static tess_status save_expert(tess_mesh *grid, tess_mesh *mesh, const char *name, float value) {
    float values[] = {value, value, value, value};
    tess_tensor expert = {values, TESS_F32, TESS_MEMORY_HOST, TESS_SHAPE(4)};
    const tess_param_spec spec = TESS_PARAM_SPEC(.name = name, .param = &expert);
    const tess_unit_opts opts = TESS_UNIT_OPTS(.mesh = mesh, .shard_axis = "dp");
    tess_state_dict *dict = new_dict();
    tess_fsdp *fsdp = NULL;
    tess_unit *unit = NULL;
    ALL_OK(tess_fsdp_create(grid, "dp", NULL, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "experts", &spec, 1, &opts, &unit));
    ALL_OK(tess_fsdp_prepare(fsdp));
    ALL_OK(tess_fsdp_get_state_dict(fsdp, dict));
    const tess_status status = tess_checkpoint_save(grid, dict, test_path("c"), NULL);
    tess_fsdp_release(&fsdp);
    return status;
}

static float stored_value(const char *name) {
    tess_reader *reader = NULL;
    float value = -1;
    EXPECT_OK(tess_reader_create(test_path("c"), NULL, &reader));
    EXPECT_OK(tess_reader_read_range(reader, name, TESS_F32, 3, 1, &value));
    tess_reader_release(&reader);
    return value;
}

void experts_are_never_taken_for_replicas(void **state) {
    NEED_RANKS_THAT(ranks % 2 == 0);
    tess_mesh *grid = test_mesh(test_size() / 2, 2), *slice = NULL;
    ALL_OK(tess_mesh_slice(grid, (const char *[]){"dp"}, 1, &slice));
    const int expert = test_rank() % 2;
    for (int sliced = 0; sliced < 2; sliced++) {
        tess_mesh *mesh = sliced ? slice : grid;
        ALL_OK(save_expert(grid, mesh, "w", 7));
        ALL_ERROR(save_expert(grid, mesh, "w", (float)expert), TESS_ERR_MISMATCH,
                  "name of its own");
        ALL_TRUE(stored_value("model/w") == 7);
    }
    ALL_OK(save_expert(grid, slice, expert ? "1.w" : "0.w", (float)expert));
    ALL_TRUE(stored_value("model/0.w") == 0 && stored_value("model/1.w") == 1);
    tess_mesh_release(&slice);
}
