/* Other programs' checkpoints, loaded straight into shards. */
#include "tests/support/allocation_faults.h"
#include "tests/support/harness.h"

#include <string.h>
#include <tessera/checkpoint.h>
#include <tessera/state_dict.h>

#define FIXTURE(name) TESTS_DIR "/formats/fixtures/" name
#define MAX_TENSORS 16

/* The fixture was saved with FSDP on rows. Here the first axis cuts the last dimension instead. */
static tess_dtensor *add_destination(tess_state_dict *dict, tess_mesh *mesh,
                                     const tess_stored_tensor *tensor) {
    tess_layout layout = {.shape = tensor->shape};
    if (layout.shape.ndim > 0) {
        layout.placements[0] = (tess_placement)TESS_SHARD_ORDERED(-1, 1);
        layout.placements[1] = (tess_placement)TESS_SHARD(0);
    }
    tess_dtensor *dtensor = NULL;
    ALL_OK(tess_dtensor_create(mesh, &layout, TESS_F32, NULL, &dtensor));
    ALL_OK(tess_state_dict_add_dtensor(dict, tensor->name, dtensor));
    return dtensor;
}

static void expect_shard(tess_reader *gathered, const char *name, const tess_dtensor *dtensor) {
    const tess_tensor *local = tess_dtensor_local(dtensor);
    const size_t bytes = (size_t)tess_shape_numel(&local->shape) * sizeof(float);
    if (bytes == 0) return;
    const tess_piece piece = {test_host(bytes), tess_dtensor_sharded(dtensor)->pieces[0].box};
    EXPECT_OK(tess_reader_read(gathered, name, TESS_F32, &piece, 1));
    EXPECT_THAT(memcmp(piece.data, test_to_host(local->data, bytes), bytes) == 0, "%s differs",
                name);
}

/* Loads the first `count` tensors in order of name: the model's four, then the optimizer's. */
static void load_and_compare(const char *path, int count, const tess_load_opts *opts) {
    const int tp = test_size() % 2 ? 1 : 2;
    tess_mesh *mesh = test_mesh(test_size() / tp, tp);
    tess_reader *gathered = NULL;
    tess_state_dict *dict = NULL;
    tess_dtensor *dtensors[MAX_TENSORS];
    ALL_OK(tess_reader_create(FIXTURE("dcp_gathered.h5"), NULL, &gathered));
    ALL_OK(tess_state_dict_create(test_context(), NULL, &dict));
    for (int i = 0; i < count; i++)
        dtensors[i] = add_destination(dict, mesh, tess_reader_tensor(gathered, i));
    ALL_OK(tess_checkpoint_load(mesh, dict, path, opts, NULL));
    for (int i = 0; i < count; i++)
        expect_shard(gathered, tess_reader_tensor(gathered, i)->name, dtensors[i]);
    tess_state_dict_release(&dict);
    for (int i = 0; i < count; i++) tess_dtensor_release(&dtensors[i]);
    tess_reader_release(&gathered);
}

static void a_dcp_checkpoint_loads_on_another_mesh(void **state) {
    load_and_compare(FIXTURE("dcp"), MAX_TENSORS, NULL);
}

static void its_model_loads_alone(void **state) {
    const tess_load_opts opts =
        TESS_LOAD_OPTS(.only = (const char *[]){"model/*"}, .only_count = 1);
    load_and_compare(FIXTURE("dcp"), 4, &opts);
}

static void the_other_formats_load_too(void **state) {
    load_and_compare(FIXTURE("torch_gathered.pt"), 4, NULL);
    load_and_compare(FIXTURE("dcp_safetensors"), 4, NULL);
    load_and_compare(FIXTURE("dcp_gathered.h5"), MAX_TENSORS, NULL);
}

static tess_status open_and_verify(void *path) {
    tess_reader *reader = NULL;
    tess_status status = tess_reader_create(path, NULL, &reader);
    if (status == TESS_OK) status = tess_reader_verify(reader, tess_reader_tensor(reader, 0)->name);
    tess_reader_release(&reader);
    return status;
}

static tess_status export_folder(void *path) {
    const tess_writer_opts opts =
        TESS_WRITER_OPTS(.format =
                             strstr(path, "to_dcp") ? TESS_FORMAT_DCP : TESS_FORMAT_SAFETENSORS,
                         .overwrite = 1);
    const tess_layout scalar = {0};
    const tess_value config = {.kind = TESS_VALUE_STRING, .data = "{}", .bytes = 2};
    tess_writer *writer = NULL;
    tess_status status = tess_writer_create(path, &opts, &writer);
    if (status == TESS_OK) status = tess_writer_add_tensor(writer, "w", TESS_U8, &scalar);
    if (status == TESS_OK) status = tess_writer_add_alias(writer, "tied", "w");
    if (status == TESS_OK)
        status = tess_writer_add_value(writer, "config", TESS_EVERY_RANK, &config);
    if (status == TESS_OK) status = tess_writer_begin(writer);
    if (status == TESS_OK) status = tess_writer_append(writer, "w", "x", 1);
    if (status == TESS_OK) status = tess_writer_publish(writer);
    tess_writer_release(&writer);
    return status;
}

static void any_allocation_may_fail(void **state) {
    NEED_CPU();
    NEED_RANKS(1);
    char *folder = (char *)test_path("export");
    fail_each_allocation(export_folder, folder);
    fail_each_allocation(export_folder, (char *)test_path("to_dcp"));
    char *paths[] = {folder,
                     FIXTURE("dcp_oddities"),
                     FIXTURE("dcp_safetensors"),
                     FIXTURE("plain.h5"),
                     FIXTURE("torch.pt"),
                     FIXTURE("torch_old.pt"),
                     FIXTURE("torch_folder")};
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++)
        fail_each_allocation(open_and_verify, paths[i]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(a_dcp_checkpoint_loads_on_another_mesh), RANK_TEST(its_model_loads_alone),
        RANK_TEST(the_other_formats_load_too), RANK_TEST(any_allocation_may_fail)};
    return RUN_RANK_TESTS(tests);
}
