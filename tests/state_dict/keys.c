/* Dicts whose names or shapes differ from the model's. */
#include "tests/state_dict/suite.h"

#include <stdio.h>
#include <string.h>

static model fused_model(void) {
    return model_create((model_opts){.tp = test_size() % 2 == 0 ? 2 : 1, .fused = true});
}

void strict_setting_names_what_does_not_fit_and_changes_nothing(void **state) {
    model m = fused_model();
    fill_pattern(m.live, 1);
    tess_state_dict *dict = model_get(&m, (tess_state_dict_opts){.kind = TESS_STATE_FULL});
    const tess_set_state_opts lenient =
        TESS_SET_STATE_OPTS(.allow_missing = 1, .allow_unexpected = 1);
    fill_pattern(dict, 2);
    EXPECT_OK(tess_state_dict_rename(dict, "model/k", "model/key"));
    ALL_ERROR(tess_fsdp_set_state_dict(m.fsdp, dict, NULL), TESS_ERR_MISMATCH,
              "nothing was changed. 1 missing: model/k; 1 unexpected: model/key; 0 mis-shaped");
    ALL_ERROR(tess_fsdp_set_state_dict(
                  m.fsdp, dict, &(tess_set_state_opts)TESS_SET_STATE_OPTS(.allow_missing = 1)),
              TESS_ERR_MISMATCH, "model/key");

    if (test_rank() == test_size() - 1)
        EXPECT_OK(tess_state_dict_rename(dict, "model/out", "model/k"));
    ALL_ERROR(tess_fsdp_set_state_dict(m.fsdp, dict, &lenient), TESS_ERR_MISMATCH,
              "1 mis-shaped: model/k is f32 [3, 7] instead of f32 [4, 3]");

    EXPECT_OK(tess_state_dict_rename(dict, "optim/q/step", "optim/q/steps"));
    ALL_ERROR(tess_optim_set_state_dict(m.optim, dict, NULL), TESS_ERR_MISMATCH,
              "1 missing: optim/q/step;");
    expect_pattern(m.live, 1);
    tess_state_dict_release(&dict);
    model_release(&m);
}

#define LOG_BYTES 128

static void log_name(void *log, const char *name, bool missing) {
    const size_t length = strlen(log);
    (void)snprintf((char *)log + length, LOG_BYTES - length, "%c%s ", missing ? '-' : '+', name);
}

void lenient_setting_reports_and_keeps_the_rest(void **state) {
    model m = fused_model();
    for (tess_state_kind kind = TESS_STATE_SHARD_LIST; kind <= TESS_STATE_FULL; kind++) {
        char log[LOG_BYTES] = "";
        const tess_set_state_opts opts =
            TESS_SET_STATE_OPTS(.allow_missing = 1, .allow_unexpected = 1, .report = log_name,
                                .user = log);
        tess_state_dict *dict = model_get(&m, (tess_state_dict_opts){.kind = kind});
        fill_pattern(m.live, 1);
        fill_pattern(dict, 2);
        EXPECT_OK(tess_state_dict_rename(dict, "model/k", "model/key"));
        ALL_OK(tess_fsdp_set_state_dict(m.fsdp, dict, &opts));
        EXPECT_THAT(strcmp(log, "-model/k +model/key ") == 0, "the report was \"%s\"", log);
        expect_tensor_pattern(m.live, "model/q", 2);
        expect_tensor_pattern(m.live, "model/k", 1);
        expect_tensor_pattern(m.live, "model/v", 2);
        tess_state_dict_release(&dict);
    }
    model_release(&m);
}

void a_tied_weight_is_found_under_either_name(void **state) {
    model m = fused_model();
    tess_state_dict *dict = model_get(&m, (tess_state_dict_opts){.kind = TESS_STATE_SHARD_LIST});
    fill_pattern(dict, 5);
    EXPECT_OK(tess_state_dict_remove(dict, "model/head"));
    EXPECT_OK(tess_state_dict_rename(dict, "model/embed", "model/head"));
    model_set(&m, dict);
    expect_pattern(m.live, 5);
    tess_state_dict_release(&dict);
    model_release(&m);
}

void optimizer_state_is_keyed_by_index_and_rekeyed(void **state) {
    model fused = fused_model(), unfused = model_create((model_opts){0});
    tess_state_dict_opts settings = TESS_STATE_DICT_OPTS(.optim_keys = TESS_KEYS_BY_INDEX);
    fill_pattern(fused.live, 6);
    tess_state_dict *dict = model_get(&fused, settings);
    /* The first group has norm; the second embed, gain, out, q, k and v. */
    EXPECT(tess_state_dict_find(dict, "optim/0/velocity") &&
           tess_state_dict_find(dict, "optim/6/step"));
    EXPECT(tess_state_dict_find(dict, "optim/4/exp_avg")->shape.dims[0] == 8);
    EXPECT(!tess_state_dict_find(dict, "optim/q/exp_avg"));
    model_set(&unfused, dict);
    expect_pattern(unfused.live, 6);

    EXPECT_OK(tess_state_dict_set_int(dict, "optim/v/step", 0, TESS_SCOPE_REPLICATED));
    EXPECT_ERROR(tess_optim_rekey_state_dict(fused.optim, dict, TESS_KEYS_BY_NAME), TESS_ERR_EXISTS,
                 "optim/v/step");
    EXPECT(tess_state_dict_find(dict, "optim/0/velocity"));
    EXPECT_OK(tess_state_dict_remove(dict, "optim/v/step"));
    ALL_OK(tess_optim_rekey_state_dict(fused.optim, dict, TESS_KEYS_BY_NAME));
    tess_state_dict_settings(dict, &settings);
    EXPECT(settings.optim_keys == TESS_KEYS_BY_NAME &&
           !tess_state_dict_find(dict, "optim/0/velocity"));
    expect_pattern(dict, 6);
    ALL_OK(tess_optim_rekey_state_dict(unfused.optim, dict, TESS_KEYS_BY_INDEX));
    ALL_OK(tess_optim_set_state_dict(fused.optim, dict, NULL));
    tess_state_dict_release(&dict);
    model_release(&unfused);
    model_release(&fused);
}

void prefixes_keep_two_models_apart(void **state) {
    model m = fused_model();
    tess_state_dict *bare =
        model_get(&m, (tess_state_dict_opts){.model_prefix = "", .optim_prefix = "adam."});
    EXPECT(tess_state_dict_find(bare, "head") && tess_state_dict_find(bare, "adam.k/exp_avg"));
    model_set(&m, bare);
    ALL_OK(tess_state_dict_add_sharded(m.live, "ema/embed", tess_state_dict_find(bare, "embed")));
    model_set(&m, m.live);
    tess_state_dict_release(&bare);
    model_release(&m);
}

void an_incomplete_tensor_is_refused(void **state) {
    float data[2] = {0};
    const tess_piece piece = {data, {1, .size = {2}, .stride = {1}}};
    const tess_sharded_tensor two_of_three = {TESS_SHAPE(3), TESS_F32, TESS_MEMORY_HOST,
                                              .pieces = &piece, .piece_count = test_rank() == 0};
    model m = fused_model();
    EXPECT_OK(tess_state_dict_remove(m.live, "model/norm"));
    EXPECT_OK(tess_state_dict_add_sharded(m.live, "model/norm", &two_of_three));
    ALL_ERROR(tess_fsdp_set_state_dict(m.fsdp, m.live, NULL), TESS_ERR_MISMATCH,
              "model/norm: the ranks' pieces hold only");
    model_release(&m);
}

void the_parts_of_a_tied_fused_weight_have_aliases(void **state) {
    const tess_part parts[] = {{"enc.q.w", 4, 1, 1, 0}, {"enc.k.w", 2, 1, 1, 1}};
    const tess_layout layout = {TESS_SHAPE(6, 3), .parts = parts, .part_count = 2};
    const tess_fsdp_opts opts = TESS_FSDP_OPTS(.extension = tess_extension_dtensor());
    tess_mesh *mesh = test_mesh(test_size(), 1);
    tess_dtensor *weight = NULL;
    tess_fsdp *fsdp = NULL;
    tess_state_dict *live = NULL, *copy = NULL;
    ALL_OK(tess_dtensor_create(mesh, &layout, TESS_F32, NULL, &weight));
    const tess_param_spec specs[] = {TESS_PARAM_SPEC(.name = "enc.qk.w", .param = weight),
                                     TESS_PARAM_SPEC(.name = "decoder.qk.w", .tied_to = "enc.qk.w"),
                                     TESS_PARAM_SPEC(.name = "other", .tied_to = "enc.qk.w")};
    ALL_OK(tess_fsdp_create(mesh, "dp", &opts, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "unit", specs, 3, NULL, NULL));
    ALL_OK(tess_state_dict_create(test_context(), NULL, &live));
    ALL_OK(tess_state_dict_create(
        test_context(), &(tess_state_dict_opts)TESS_STATE_DICT_OPTS(.kind = TESS_STATE_FULL),
        &copy));
    ALL_OK(tess_fsdp_get_state_dict(fsdp, live));
    ALL_OK(tess_fsdp_get_state_dict(fsdp, copy));
    const tess_sharded_tensor *k = tess_state_dict_find(live, "model/enc.k.w");
    EXPECT(tess_state_dict_count(live) == 2 && k);
    EXPECT(tess_state_dict_find(live, "model/decoder.k.w") == k);
    EXPECT(tess_state_dict_find(live, "model/other.enc.k.w") == k);

    fill_pattern(copy, 3);
    EXPECT_OK(tess_state_dict_remove(copy, "model/decoder.k.w"));
    EXPECT_OK(tess_state_dict_rename(copy, "model/enc.k.w", "model/decoder.k.w"));
    ALL_OK(tess_fsdp_set_state_dict(fsdp, copy, NULL));
    expect_pattern(live, 3);
    tess_state_dict_release(&copy);
    tess_state_dict_release(&live);
    tess_fsdp_release(&fsdp);
    tess_dtensor_release(&weight);
}
