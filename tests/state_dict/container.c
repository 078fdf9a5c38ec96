/* The dict by itself, with what a caller adds. */
#include "tests/state_dict/suite.h"

#include <string.h>

static tess_state_dict *empty_dict(void) {
    tess_state_dict *dict = NULL;
    ALL_OK(tess_state_dict_create(test_context(), NULL, &dict));
    return dict;
}

static void expect_refusal(tess_state_dict_opts opts, const char *text) {
    tess_state_dict *dict = NULL;
    opts.struct_size = sizeof opts;
    EXPECT_ERROR(tess_state_dict_create(test_context(), &opts, &dict), TESS_ERR_ARGUMENT, text);
}

void settings_are_checked_and_read_back(void **state) {
    char prefix[] = "ema/";
    const tess_state_dict_opts given =
        TESS_STATE_DICT_OPTS(.kind = TESS_STATE_FULL, .offload_to_cpu = 1, .rank0_only = 1,
                             .optim_keys = TESS_KEYS_BY_INDEX, .model_prefix = prefix);
    tess_state_dict_opts found = TESS_STATE_DICT_OPTS();
    tess_state_dict *dict = NULL;
    ALL_OK(tess_state_dict_create(test_context(), &given, &dict));
    prefix[0] = 'x';
    tess_state_dict_settings(dict, &found);
    EXPECT(found.kind == TESS_STATE_FULL && found.offload_to_cpu && found.rank0_only);
    EXPECT(found.optim_keys == TESS_KEYS_BY_INDEX);
    EXPECT(strcmp(found.model_prefix, "ema/") == 0 && strcmp(found.optim_prefix, "optim/") == 0);
    tess_state_dict_release(&dict);

    expect_refusal((tess_state_dict_opts){.kind = (tess_state_kind)9}, "not a kind");
    expect_refusal((tess_state_dict_opts){.offload_to_cpu = 1}, "offload_to_cpu needs");
    expect_refusal((tess_state_dict_opts){.kind = TESS_STATE_DTENSOR, .rank0_only = 1},
                   "rank0_only needs");
}

void small_values_keep_their_type(void **state) {
    const tess_scope shared = TESS_SCOPE_REPLICATED;
    tess_state_dict *dict = empty_dict();
    tess_rng rng = {UINT64_MAX, 3};
    EXPECT_OK(tess_state_dict_set_string(dict, "step", "soon", shared));
    EXPECT_OK(tess_state_dict_set_int(dict, "step", INT64_MIN, shared));
    EXPECT_OK(tess_state_dict_set_float(dict, "lr", 0.1, shared));
    EXPECT_OK(tess_state_dict_set_string(dict, "config", "", shared));
    EXPECT_OK(tess_state_dict_set_bytes(dict, "cursor", "a\0b", 3, TESS_SCOPE_PER_RANK));
    EXPECT_OK(tess_state_dict_set_rng(dict, "rng", &rng, shared));

    int64_t integer = 0;
    double real = 0;
    const char *text = NULL;
    const void *data = NULL;
    size_t bytes = 0;
    rng = (tess_rng){0};
    ALL_OK(tess_state_dict_get_int(dict, "step", &integer));
    ALL_OK(tess_state_dict_get_float(dict, "lr", &real));
    ALL_OK(tess_state_dict_get_string(dict, "config", &text));
    ALL_OK(tess_state_dict_get_bytes(dict, "cursor", &data, &bytes));
    ALL_OK(tess_state_dict_get_rng(dict, "rng", &rng));
    EXPECT(integer == INT64_MIN && real == 0.1 && strcmp(text, "") == 0);
    EXPECT(bytes == 3 && memcmp(data, "a\0b", 3) == 0 && rng.seed == UINT64_MAX && rng.draw == 3);
    EXPECT_ERROR(tess_state_dict_get_int(dict, "lr", &integer), TESS_ERR_MISMATCH,
                 "\"lr\" is a float, not an integer");
    EXPECT_ERROR(tess_state_dict_get_rng(dict, "cursor", &rng), TESS_ERR_MISMATCH, "has 3 bytes");
    EXPECT_ERROR(tess_state_dict_get_int(dict, "epoch", &integer), TESS_ERR_NOT_FOUND, "epoch");
    tess_state_dict_release(&dict);
}

void names_are_unique_and_can_change(void **state) {
    const tess_scope shared = TESS_SCOPE_REPLICATED;
    float data[2];
    const tess_tensor tensor = {data, TESS_F32, TESS_MEMORY_HOST, TESS_SHAPE(2)};
    tess_state_dict *dict = empty_dict();
    EXPECT_OK(tess_state_dict_add_tensor(dict, "w", &tensor, shared));
    EXPECT_OK(tess_state_dict_add_tensor(dict, "b", &tensor, shared));
    EXPECT_OK(tess_state_dict_add_alias(dict, "tied", "w"));
    EXPECT_OK(tess_state_dict_set_int(dict, "step", 1, shared));
    EXPECT_ERROR(tess_state_dict_add_tensor(dict, "step", &tensor, shared), TESS_ERR_EXISTS,
                 "step");
    EXPECT_ERROR(tess_state_dict_set_int(dict, "tied", 1, shared), TESS_ERR_EXISTS, "tied");
    EXPECT_ERROR(tess_state_dict_add_alias(dict, "x", "step"), TESS_ERR_NOT_FOUND, "no tensor");
    EXPECT_ERROR(tess_state_dict_rename(dict, "w", "b"), TESS_ERR_EXISTS, "\"b\"");
    EXPECT_ERROR(tess_state_dict_rename(dict, "w", ""), TESS_ERR_ARGUMENT, "empty");

    EXPECT_OK(tess_state_dict_rename(dict, tess_state_dict_name(dict, 0), "a"));
    EXPECT(!tess_state_dict_find(dict, "w") && strcmp(tess_state_dict_name(dict, 0), "a") == 0);
    EXPECT(tess_state_dict_find(dict, "tied") == tess_state_dict_find(dict, "a"));
    EXPECT_OK(tess_state_dict_remove(dict, "a"));
    EXPECT_OK(tess_state_dict_remove(dict, "step"));
    EXPECT_ERROR(tess_state_dict_remove(dict, "tied"), TESS_ERR_NOT_FOUND, "tied");
    EXPECT(tess_state_dict_count(dict) == 1 && strcmp(tess_state_dict_name(dict, 0), "b") == 0);
    EXPECT(tess_state_dict_name(dict, 1) == NULL);
    tess_state_dict_release(&dict);
}

void plain_tensors_are_replicated_or_stacked_by_rank(void **state) {
    const tess_tensor tensor = {test_to_device(NULL, 8), TESS_F32, TESS_MEMORY_DEVICE,
                                TESS_SHAPE(2)};
    tess_state_dict *dict = empty_dict();
    ALL_OK(tess_state_dict_add_tensor(dict, "same", &tensor, TESS_SCOPE_REPLICATED));
    ALL_OK(tess_state_dict_add_tensor(dict, "own", &tensor, TESS_SCOPE_PER_RANK));
    const tess_sharded_tensor *own = tess_state_dict_find(dict, "own");
    EXPECT(tess_shape_equal(&own->shape, &(tess_shape)TESS_SHAPE(test_size(), 2)));
    EXPECT(own->pieces->data == tensor.data && own->pieces->box.start[0] == test_rank());
    expect_coverage(dict);
    tess_state_dict_release(&dict);
}

void fused_dtensors_are_added_part_by_part(void **state) {
    const tess_part parts[] = {{"gate", 5}, {"up", 3}};
    const tess_layout layout = {TESS_SHAPE(2, 8), {TESS_REPLICATE, TESS_SHARD_PARTS}, parts, 2, 1};
    tess_state_dict *dict = empty_dict();
    tess_dtensor *dtensor = NULL;
    float whole[2][8];
    ALL_OK(tess_dtensor_create(test_mesh(1, test_size()), &layout, TESS_F32, NULL, &dtensor));
    for (int i = 0; i < 16; i++) whole[i / 8][i % 8] = (float)i;
    ALL_OK(tess_dtensor_distribute(
        dtensor, 0, &(tess_tensor){whole, TESS_F32, TESS_MEMORY_HOST, layout.shape}));
    ALL_OK(tess_state_dict_add_dtensor(dict, "ema/gate_up", dtensor));
    const tess_sharded_tensor *up = tess_state_dict_find(dict, "ema/up");
    ALL_TRUE(tess_state_dict_count(dict) == 2 && up && up->shape.dims[1] == 3);
    if (up && up->piece_count > 0) {
        const tess_box *box = &up->pieces->box;
        const float *first = test_to_host((float *)up->pieces->data + box->offset, sizeof(float));
        EXPECT(*first == (float)(5 + box->start[1]));
    }
    expect_coverage(dict);

    EXPECT_OK(tess_state_dict_remove(dict, "ema/gate"));
    EXPECT_ERROR(tess_state_dict_add_dtensor(dict, "ema/again", dtensor), TESS_ERR_EXISTS,
                 "ema/up");
    EXPECT(tess_state_dict_count(dict) == 1);
    tess_state_dict_release(&dict);
    tess_dtensor_release(&dtensor);
}

void malformed_tensors_are_refused(void **state) {
    float data[4];
    const tess_piece piece = {data, {1, .start = {2}, .size = {4}, .stride = {1}}};
    const tess_sharded_tensor outside = {TESS_SHAPE(5), TESS_F32, .pieces = &piece,
                                         .piece_count = 1};
    const tess_tensor no_data = {NULL, TESS_F32, TESS_MEMORY_HOST, TESS_SHAPE(2)};
    const tess_layout partial = {TESS_SHAPE(2), {TESS_PARTIAL(TESS_SUM)}};
    tess_state_dict *dict = empty_dict();
    tess_dtensor *dtensor = NULL;
    ALL_OK(tess_dtensor_create(test_mesh(test_size(), 1), &partial, TESS_F32, NULL, &dtensor));
    EXPECT_ERROR(tess_state_dict_add_sharded(dict, "w", &outside), TESS_ERR_ARGUMENT,
                 "outside [0, 5)");
    EXPECT_ERROR(tess_state_dict_add_tensor(dict, "w", &no_data, TESS_SCOPE_REPLICATED),
                 TESS_ERR_ARGUMENT, "\"w\" to a state dict: it has no storage");
    EXPECT_ERROR(tess_state_dict_add_dtensor(dict, "w", dtensor), TESS_ERR_ARGUMENT,
                 "Partial on axis \"dp\"");
    EXPECT(tess_state_dict_count(dict) == 0);
    tess_dtensor_release(&dtensor);
    tess_state_dict_release(&dict);
}
