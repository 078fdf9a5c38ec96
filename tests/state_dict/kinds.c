/* Getting and setting each kind of state dict, in memory. */
#include "tests/state_dict/suite.h"
#include "tests/support/allocation_faults.h"

#include <string.h>

static const tess_state_dict_opts kinds[] = {
    {.kind = TESS_STATE_LOCAL},
    {.kind = TESS_STATE_SHARD_LIST},
    {.kind = TESS_STATE_DTENSOR},
    {.kind = TESS_STATE_FULL},
    {.kind = TESS_STATE_SHARD_LIST, .offload_to_cpu = 1},
    {.kind = TESS_STATE_FULL, .offload_to_cpu = 1, .rank0_only = 1}};
enum { KINDS = sizeof kinds / sizeof kinds[0] };

static tess_stats stats_now(void) {
    tess_stats stats = TESS_STATS;
    tess_context_stats(test_context(), &stats);
    return stats;
}

static model first_variant(void) {
    model_opts opts;
    model_variant(0, &opts);
    return model_create(opts);
}

void a_local_dict_is_live_and_needs_no_communication(void **state) {
    model m = first_variant();
    const tess_stats before = stats_now();
    if (test_rank() == 0) { /* the other ranks would be missed by any collective */
        tess_state_dict *dict = NULL;
        tess_param *embed = NULL;
        EXPECT_OK(tess_state_dict_create(test_context(), NULL, &dict));
        EXPECT_OK(tess_fsdp_get_state_dict(m.fsdp, dict));
        EXPECT(tess_state_dict_count(dict) == MODEL_TENSORS);
        expect_pattern(dict, 0);
        EXPECT_OK(tess_optim_get_state_dict(m.optim, dict));
        EXPECT(tess_state_dict_count(dict) == MODEL_TENSORS + OPTIM_TENSORS);
        EXPECT_OK(tess_fsdp_find_param(m.fsdp, "embed", &embed));
        EXPECT(tess_state_dict_find(dict, "model/head")->pieces->data ==
               tess_param_shard(embed)->pieces->data);
        EXPECT(tess_state_dict_find(dict, "optim/norm/velocity")->dtype == TESS_BF16);
        EXPECT(!tess_state_dict_find(dict, "optim/frozen/exp_avg"));
        EXPECT_ERROR(tess_fsdp_get_state_dict(m.fsdp, dict), TESS_ERR_EXISTS, "model/embed");
        tess_state_dict_release(&dict);
    }
    model_set(&m, m.live);
    EXPECT(stats_now().collectives == before.collectives);
    EXPECT(stats_now().allocations == before.allocations);
    model_release(&m);
}

/* Each variant takes half of the kinds; odd and even numbers of ranks take different halves. */
void every_kind_has_the_models_values(void **state) {
    model_opts opts;
    for (int variant = 0; model_variant(variant, &opts); variant++) {
        model m = model_create(opts);
        for (int64_t i = 0; i < MODEL_TENSORS; i++) {
            expect_tensor_pattern(m.live, tess_state_dict_name(m.live, i), 0);
        }
        tess_state_dict *dicts[KINDS] = {0};
        const int first = (variant + test_size()) % 2;
        fill_pattern(m.live, 1);
        for (int kind = first; kind < KINDS; kind += 2) dicts[kind] = model_get(&m, kinds[kind]);
        fill_pattern(m.live, 2);
        for (int kind = first; kind < KINDS; kind += 2) {
            EXPECT(tess_state_dict_count(dicts[kind]) == MODEL_TENSORS + OPTIM_TENSORS);
            expect_pattern(dicts[kind], kinds[kind].kind == TESS_STATE_LOCAL ? 2 : 1);
            expect_coverage(dicts[kind]);
            tess_state_dict_release(&dicts[kind]);
        }
        model_release(&m);
    }
}

/* Each variant is a source and a destination once; the pairs shift with the ranks. */
void every_kind_sets_a_model_on_another_mesh(void **state) {
    model models[KINDS] = {0};
    model_opts opts;
    for (int i = 0; model_variant(i, &opts); i++) models[i] = model_create(opts);
    for (int i = 0; i < KINDS; i++) {
        const model *from = &models[i], *to = &models[(i + 1 + test_size() % 2) % KINDS];
        fill_pattern(from->live, i + 1);
        tess_state_dict *dict = model_get(from, kinds[(i + test_size()) % KINDS]);
        model_set(to, dict);
        expect_pattern(to->live, i + 1);
        tess_state_dict_release(&dict);
    }
    for (int i = 0; i < KINDS; i++) model_release(&models[i]);
}

void a_full_dict_spans_the_tensor_parallel_axis(void **state) {
    NEED_RANKS(4);
    float values[16];
    for (int i = 0; i < 16; i++) values[i] = (float)i;
    const tess_layout columns = {TESS_SHAPE(4, 4), {TESS_REPLICATE, TESS_SHARD(1)}};
    const tess_fsdp_opts opts =
        TESS_FSDP_OPTS(.storage = TESS_STORAGE_FLAT, .extension = tess_extension_dtensor());
    const tess_state_dict_opts full = TESS_STATE_DICT_OPTS(.kind = TESS_STATE_FULL);
    tess_mesh *mesh = test_mesh(2, 2);
    tess_dtensor *weight = NULL;
    tess_fsdp *fsdp = NULL;
    tess_state_dict *dict = NULL;
    ALL_OK(tess_dtensor_create(mesh, &columns, TESS_F32, NULL, &weight));
    ALL_OK(tess_dtensor_distribute(
        weight, 0, &(tess_tensor){values, TESS_F32, TESS_MEMORY_HOST, columns.shape}));
    ALL_OK(tess_fsdp_create(mesh, "dp", &opts, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "unit",
                              &(tess_param_spec)TESS_PARAM_SPEC(.name = "w", .param = weight), 1,
                              NULL, NULL));
    ALL_OK(tess_state_dict_create(test_context(), &full, &dict));
    ALL_OK(tess_fsdp_get_state_dict(fsdp, dict));

    const tess_sharded_tensor *found = tess_state_dict_find(dict, "model/w");
    ALL_TRUE(tess_shape_equal(&found->shape, &columns.shape) && found->piece_count == 1);
    const float *whole = test_to_host(found->pieces->data, sizeof values);
    for (int i = 0; i < 16; i++) EXPECT(whole[i] == values[i]);
    tess_state_dict_release(&dict);
    tess_fsdp_release(&fsdp);
    tess_dtensor_release(&weight);
}

void the_dtensor_form_lies_on_the_whole_mesh(void **state) {
    NEED_RANKS(4);
    model m = first_variant();
    tess_state_dict *dict = model_get(&m, (tess_state_dict_opts){.kind = TESS_STATE_DTENSOR});
    const tess_dtensor *embed = tess_state_dict_find_dtensor(dict, "model/head");
    ALL_TRUE(embed && tess_dtensor_mesh(embed) == m.mesh);
    const tess_placement *placements = tess_dtensor_layout(embed)->placements;
    const int64_t rows[] = {2, 1, 1, 1}; /* tensor parallelism cuts 5 into 3 and 2 first */
    EXPECT(placements[1].kind == TESS_PLACE_SHARD && placements[2].kind == TESS_PLACE_SHARD);
    EXPECT(placements[1].order > placements[2].order);
    EXPECT(tess_dtensor_local(embed)->shape.dims[0] == rows[test_rank()]);
    EXPECT(tess_state_dict_find_dtensor(dict, "model/k") ==
           tess_state_dict_find_dtensor(dict, "model/q"));
    EXPECT(tess_state_dict_find_dtensor(dict, "optim/out/exp_avg"));
    EXPECT(!tess_state_dict_find_dtensor(m.live, "model/embed"));
    tess_state_dict_release(&dict);
    model_release(&m);
}

void rank0_only_copies_live_on_one_host_and_are_broadcast(void **state) {
    model m = first_variant();
    const tess_stats before = stats_now();
    tess_state_dict *dict = model_get(&m, kinds[KINDS - 1]);
    const tess_sharded_tensor *out = tess_state_dict_find(dict, "model/out");
    EXPECT(out->memory == TESS_MEMORY_HOST && out->piece_count == (test_rank() == 0));
    EXPECT(stats_now().device_bytes == before.device_bytes);
    EXPECT((stats_now().host_bytes > before.host_bytes) == (test_rank() == 0));

    /* As a program does that has read a file on rank 0 alone: the others have not even the name. */
    double replacement[3] = {7, 8, 9};
    const tess_tensor norm = {replacement, TESS_F64, TESS_MEMORY_HOST, TESS_SHAPE(3)};
    fill_pattern(dict, 3);
    EXPECT_OK(tess_state_dict_remove(dict, "model/norm"));
    if (test_rank() == 0)
        EXPECT_OK(tess_state_dict_add_tensor(dict, "model/norm", &norm, TESS_SCOPE_REPLICATED));
    model_set(&m, dict);
    tess_state_dict_release(&dict);

    dict = model_get(&m, (tess_state_dict_opts){.kind = TESS_STATE_FULL, .offload_to_cpu = 1});
    const float *found = tess_state_dict_find(dict, "model/norm")->pieces->data;
    EXPECT(found[0] == 7 && found[1] == 8 && found[2] == 9);
    EXPECT_OK(tess_state_dict_remove(dict, "model/norm"));
    expect_pattern(dict, 3);
    tess_state_dict_release(&dict);
    model_release(&m);
}

void setting_drops_gathered_weights(void **state) {
    model m = first_variant();
    tess_unit *unit = tess_fsdp_unit(m.fsdp, 1);
    tess_state_dict *gathered = NULL;
    tess_view view;
    ALL_OK(tess_unit_unshard(unit, NULL));
    ALL_OK(tess_context_sync(test_context()));
    fill_pattern(m.live, 4);
    ALL_OK(tess_fsdp_set_state_dict(m.fsdp, m.live, NULL));

    ALL_OK(tess_unit_enter(unit));
    ALL_OK(tess_param_value(tess_unit_param(unit, 0), &view));
    ALL_OK(tess_state_dict_create(test_context(), NULL, &gathered));
    ALL_OK(tess_state_dict_add_dtensor(gathered, "model/out", view.object));
    expect_pattern(gathered, 4);
    ALL_ERROR(tess_fsdp_set_state_dict(m.fsdp, m.live, NULL), TESS_ERR_STATE, "block");
    ALL_OK(tess_unit_leave(unit));
    tess_state_dict_release(&gathered);
    model_release(&m);
}

typedef struct round_trip {
    tess_fsdp *fsdp;
    tess_optim *optim;
    tess_state_dict_opts opts;
} round_trip;

static tess_status get_and_set(void *user) {
    const round_trip *trip = user;
    tess_group *everyone = tess_context_group(test_context());
    tess_state_dict *dict = NULL;
    tess_status status = tess_state_dict_create(test_context(), &trip->opts, &dict);
    if (status == TESS_OK) status = tess_state_dict_set_string(dict, "a", "b", TESS_SCOPE_PER_RANK);
    status = tess_group_agree(everyone, status);
    if (status == TESS_OK) status = tess_fsdp_get_state_dict(trip->fsdp, dict);
    if (status == TESS_OK && trip->opts.kind == TESS_STATE_LOCAL) {
        status = tess_optim_get_state_dict(trip->optim, dict);
        if (status == TESS_OK)
            status = tess_optim_rekey_state_dict(trip->optim, dict, TESS_KEYS_BY_INDEX);
    }
    if (trip->opts.kind == TESS_STATE_LOCAL) status = tess_group_agree(everyone, status);
    if (status == TESS_OK) status = tess_fsdp_set_state_dict(trip->fsdp, dict, NULL);
    tess_state_dict_release(&dict);
    return status;
}

void every_failed_allocation_is_reported(void **state) {
    NEED_CPU();
    NEED_RANKS_THAT(ranks <= 2);
    const tess_part parts[] = {{"gate", 3}, {"up", 2}};
    const tess_layout layout = {TESS_SHAPE(5, 2), {TESS_REPLICATE, TESS_SHARD_PARTS}, parts, 2};
    const tess_fsdp_opts opts = TESS_FSDP_OPTS(.extension = tess_extension_dtensor());
    const tess_optim_group group = TESS_OPTIM_GROUP(.lr = 1);
    tess_mesh *mesh = test_mesh(test_size(), 1);
    tess_dtensor *weight = NULL;
    round_trip trip = {0};
    ALL_OK(tess_dtensor_create_meta(mesh, &layout, TESS_F32, NULL, &weight));
    ALL_OK(tess_fsdp_create(mesh, "dp", &opts, &trip.fsdp));
    ALL_OK(tess_fsdp_add_unit(trip.fsdp, "unit",
                              &(tess_param_spec)TESS_PARAM_SPEC(.name = "w", .param = weight), 1,
                              NULL, NULL));
    ALL_OK(tess_fsdp_prepare(trip.fsdp));
    ALL_OK(tess_optim_create(trip.fsdp, &group, 1, NULL, &trip.optim));
    for (int kind = 0; kind < KINDS; kind++) {
        trip.opts = kinds[kind];
        trip.opts.struct_size = sizeof trip.opts;
        fail_each_allocation(get_and_set, &trip);
    }
    tess_optim_release(&trip.optim);
    tess_fsdp_release(&trip.fsdp);
    tess_dtensor_release(&weight);
}
