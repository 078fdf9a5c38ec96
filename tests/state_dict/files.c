/* State dicts through real checkpoints. */
#include "tests/state_dict/suite.h"

#include <string.h>

static const tess_state_dict_opts whole_on_host = {.kind = TESS_STATE_FULL, .offload_to_cpu = 1};

/* Loads through a dict of this kind. Collective over the model's mesh. */
static void load(const model *m, tess_state_dict_opts opts, const char *path) {
    tess_state_dict *dict = model_get(m, opts);
    EXPECT_OK(tess_checkpoint_load(m->mesh, dict, path, NULL, NULL));
    model_set(m, dict);
    tess_state_dict_release(&dict);
}

/* Runs on 1 to 4 ranks together try every pair of kinds. */
void every_kind_loads_what_the_others_saved(void **state) {
    const tess_state_dict_opts kinds[] = {
        {.kind = TESS_STATE_LOCAL},
        {.kind = TESS_STATE_SHARD_LIST},
        {.kind = TESS_STATE_DTENSOR},
        {.kind = TESS_STATE_FULL, .offload_to_cpu = 1, .rank0_only = 1}};
    const char *paths[] = {test_path("local"), test_path("shards"), test_path("dtensors"),
                           test_path("full.h5")};
    model_opts opts;
    model_variant(0, &opts);
    model from = model_create(opts);
    model_variant(1 + test_size() % 3, &opts);
    model to = model_create(opts);
    for (int i = 0; i < 4; i++) {
        const tess_save_opts format =
            TESS_SAVE_OPTS(.format = i == 3 ? TESS_FORMAT_FULL : TESS_FORMAT_SHARDED,
                           .check_replicas = 1);
        fill_pattern(from.live, i + 1);
        tess_state_dict *dict = model_get(&from, kinds[i]);
        ALL_OK(tess_checkpoint_save(from.mesh, dict, paths[i], &format));
        tess_state_dict_release(&dict);
    }
    for (int writer = 0; writer < 4; writer++) {
        load(&to, kinds[(writer + test_size()) % 4], paths[writer]);
        expect_pattern(to.live, writer + 1);
    }
    model_release(&to);
    model_release(&from);
}

static const void *data_of(const tess_state_dict *whole, const char *name) {
    return tess_state_dict_find(whole, name)->pieces->data;
}

void adam_resumes_bit_for_bit_on_another_mesh_and_storage(void **state) {
    NEED_RANKS(4);
    const char *path = test_path("step-3");
    model from = model_create((model_opts){
        .tp = 2, .fused = true, .storage = TESS_STORAGE_FLAT, .param_dtype = TESS_BF16});
    for (int step = 0; step < 3; step++) model_step(&from, step);

    /* The smallest step from 1 in f32, which a trip through the bf16 copies would lose. */
    tess_state_dict *whole = model_get(&from, whole_on_host);
    *(float *)data_of(whole, "model/k") = 1 + 0x1p-23F;
    model_set(&from, whole);
    EXPECT(*(const int64_t *)data_of(whole, "optim/v/step") == 3);
    EXPECT(*(const float *)data_of(whole, "optim/embed/exp_avg_sq") > 0);
    ALL_OK(tess_checkpoint_save(from.mesh, from.live, path, NULL));

    if (test_rank() < 3) {
        model to = model_create((model_opts){.ranks = 3, .storage = TESS_STORAGE_PER_PARAM});
        load(&to, (tess_state_dict_opts){0}, path);
        expect_same_bits(to.live, whole);
        model_release(&to);
    }
    tess_state_dict_release(&whole);
    model_release(&from);
}

static int64_t stored_numel(tess_reader *reader, const char *name) {
    const tess_stored_box *boxes = NULL;
    int64_t count = 0, numel = 0;
    EXPECT_OK(tess_reader_boxes(reader, name, &boxes, &count));
    for (int64_t i = 0; i < count; i++) numel += tess_box_numel(&boxes[i].box);
    return numel;
}

static void expect_each_element_once(const char *path) {
    tess_reader *reader = NULL;
    if (!EXPECT_OK(tess_reader_create(path, NULL, &reader))) return;
    EXPECT(tess_reader_info(reader)->tensor_count == MODEL_TENSORS + OPTIM_TENSORS);
    EXPECT(tess_reader_find(reader, "model/head") == tess_reader_find(reader, "model/embed"));
    EXPECT(!tess_reader_find(reader, "optim/head/exp_avg") &&
           !tess_reader_find(reader, "model/qkv"));
    EXPECT(stored_numel(reader, "model/head") == 15);
    EXPECT(tess_reader_find(reader, "model/k")->shape.dims[0] == 4); /* two heads of two rows */
    EXPECT(stored_numel(reader, "model/k") == 12 && stored_numel(reader, "optim/v/exp_avg") == 12);
    tess_reader_release(&reader);
}

/* Saved with every rank on the tensor-parallel axis, which from 3 on is more than the KV heads. */
void tied_fused_and_replicated_weights_are_stored_once(void **state) {
    const char *path = test_path("checkpoint");
    model from = model_create((model_opts){.tp = test_size(), .fused = true});
    fill_pattern(from.live, 7);
    ALL_OK(tess_checkpoint_save(from.mesh, from.live, path, NULL));
    model_release(&from);
    if (test_rank() == 0) expect_each_element_once(path);

    for (int fused = 0; fused <= 1; fused++) {
        model to = model_create((model_opts){.fused = fused});
        tess_param *embed = NULL, *head = NULL;
        load(&to, (tess_state_dict_opts){0}, path);
        expect_pattern(to.live, 7);
        EXPECT_OK(tess_fsdp_find_param(to.fsdp, "embed", &embed));
        EXPECT_OK(tess_fsdp_find_param(to.fsdp, "head", &head));
        EXPECT(embed == head && tess_state_dict_find(to.live, "model/head") ==
                                    tess_state_dict_find(to.live, "model/embed"));
        model_release(&to);
    }
}

typedef struct own_state {
    tess_state_dict *dict;
    tess_dtensor *average;
} own_state;

/* A per-rank tensor, a replicated one, and a DTensor that the "dp" axis knows nothing of. */
static own_state make_own_state(tess_mesh *mesh) {
    const tess_layout rows = {TESS_SHAPE(5, 2), {TESS_SHARD(0)}};
    const tess_tensor own = {test_to_device(NULL, 8), TESS_I32, TESS_MEMORY_DEVICE, TESS_SHAPE(2)};
    const tess_tensor same = {test_host(24), TESS_F64, TESS_MEMORY_HOST, TESS_SHAPE(3)};
    own_state s = {0};
    tess_mesh *tp = NULL;
    ALL_OK(tess_mesh_slice(mesh, (const char *[]){"tp"}, 1, &tp));
    ALL_OK(tess_dtensor_create(tp, &rows, TESS_F32, NULL, &s.average));
    tess_mesh_release(&tp);
    ALL_OK(tess_state_dict_create(test_context(), NULL, &s.dict));
    ALL_OK(tess_state_dict_add_tensor(s.dict, "own", &own, TESS_SCOPE_PER_RANK));
    ALL_OK(tess_state_dict_add_tensor(s.dict, "same", &same, TESS_SCOPE_REPLICATED));
    ALL_OK(tess_state_dict_add_dtensor(s.dict, "average", s.average));
    return s;
}

static void release_own_state(own_state *s) {
    tess_state_dict_release(&s->dict);
    tess_dtensor_release(&s->average);
}

void the_callers_own_state_travels_too(void **state) {
    const int64_t tp = test_size() % 2 == 0 ? 2 : 1;
    const char *path = test_path("checkpoint");
    tess_mesh *first = test_mesh(test_size() / tp, tp), *second = test_mesh(1, test_size());
    own_state saved = make_own_state(first), loaded = make_own_state(second);
    tess_rng rng = {.seed = 100 + (uint64_t)test_rank(), .draw = 5};
    const char *config = NULL;
    fill_pattern(saved.dict, 8);
    ALL_OK(tess_state_dict_set_rng(saved.dict, "rng", &rng, TESS_SCOPE_PER_RANK));
    ALL_OK(tess_state_dict_set_string(saved.dict, "config", "{}", TESS_SCOPE_REPLICATED));
    ALL_OK(tess_checkpoint_save(first, saved.dict, path, NULL));

    rng = (tess_rng){0};
    ALL_OK(tess_checkpoint_load(second, loaded.dict, path, NULL, NULL));
    expect_pattern(loaded.dict, 8);
    ALL_OK(tess_state_dict_get_rng(loaded.dict, "rng", &rng));
    ALL_OK(tess_state_dict_get_string(loaded.dict, "config", &config));
    EXPECT(rng.seed == 100 + (uint64_t)test_rank() && rng.draw == 5 && strcmp(config, "{}") == 0);
    release_own_state(&loaded);
    release_own_state(&saved);
}
