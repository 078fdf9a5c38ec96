/* Names that differ between a checkpoint and a state dict, and arguments that make no sense. */
#include "tests/checkpoint/suite.h"

#include <math.h>

typedef struct differing {
    tess_mesh *mesh;
    tess_state_dict *dict;
    shard same, reshaped, added;
} differing;

/* Saves one set of names, and makes a dict that differs from it in every way. */
static differing save_differing(void) {
    differing d = {test_mesh(test_size(), 1), new_dict()};
    const tess_layout pair = {TESS_SHAPE(2)};
    tess_state_dict *saved = new_dict();
    add_matrix(saved, "same", d.mesh, 6, 4, 0, 1);
    add_matrix(saved, "reshaped", d.mesh, 6, 4, 0, 2);
    add_matrix(saved, "removed", d.mesh, 6, 4, 0, 3);
    add_shard(saved, "retyped", d.mesh, &pair, TESS_I32, 4);
    EXPECT_OK(tess_state_dict_set_int(saved, "lr", 1, TESS_SCOPE_REPLICATED));
    ALL_OK(tess_checkpoint_save(d.mesh, saved, test_path("c"), NULL));

    d.same = add_matrix(d.dict, "same", d.mesh, 6, 4, 1, BLANK);
    d.reshaped = add_matrix(d.dict, "reshaped", d.mesh, 6, 5, 0, 8);
    if (test_rank() == test_size() - 1) d.added = add_matrix(d.dict, "added", d.mesh, 6, 4, 0, 9);
    add_shard(d.dict, "retyped", d.mesh, &pair, TESS_F32, BLANK);
    EXPECT_OK(tess_state_dict_set_float(d.dict, "lr", 0.5, TESS_SCOPE_REPLICATED));
    EXPECT_OK(tess_state_dict_set_int(d.dict, "epoch", 3, TESS_SCOPE_REPLICATED));
    return d;
}

static void expect_all_problems(tess_load_report *report, bool touched) {
    static const tess_key_report expected[] = {
        {"added", "not in the checkpoint", TESS_KEY_MISSING},
        {"epoch", "not in the checkpoint", TESS_KEY_MISSING},
        {"lr", "stored as an integer, expected a float", TESS_KEY_MISMATCHED},
        {"removed", "not in the state dict", TESS_KEY_UNEXPECTED},
        {"reshaped", "stored as f32 [6, 4], expected f32 [6, 5]", TESS_KEY_MISMATCHED},
        {"retyped", "stored as i32 [2], expected f32 [2]", TESS_KEY_MISMATCHED}};
    EXPECT(report->key_count == 6 && report->touched == touched);
    for (int64_t i = 0; i < report->key_count && i < 6; i++) {
        const tess_key_report *key = &report->keys[i];
        EXPECT_THAT(!strcmp(key->name, expected[i].name) && key->problem == expected[i].problem &&
                        !strcmp(key->detail, expected[i].detail),
                    "%s: %s", key->name, key->detail);
    }
    tess_load_report_release(&report);
}

void a_strict_load_reports_every_problem(void **state) {
    const differing d = save_differing();
    tess_load_report *report;
    ALL_ERROR(tess_checkpoint_load(d.mesh, d.dict, test_path("c"), NULL, &report),
              TESS_ERR_MISMATCH,
              "missing 'added', 'epoch'; unexpected 'removed'; mismatched 'lr' (stored as");
    EXPECT(strstr(tess_error_message(), "; the state dict was not touched"));
    expect_all_problems(report, false);
    const char *left[] = {"missing", "unexpected", "mismatched"};
    for (int kind = 0; kind < 3; kind++) {
        ALL_ERROR(tess_checkpoint_load(d.mesh, d.dict, test_path("c"),
                                       LOAD_OPTS(.allow = 7 - (1 << kind)), NULL),
                  TESS_ERR_MISMATCH, left[kind]);
    }
    EXPECT(shard_holds(&d.same, BLANK));
}

void a_lenient_load_fills_the_rest(void **state) {
    const differing d = save_differing();
    tess_load_report *report;
    const int32_t all = TESS_KEY_MISSING | TESS_KEY_UNEXPECTED | TESS_KEY_MISMATCHED;
    ALL_OK(tess_checkpoint_load(d.mesh, d.dict, test_path("c"), LOAD_OPTS(.allow = all), &report));
    expect_all_problems(report, true);
    double lr = 0;
    EXPECT_OK(tess_state_dict_get_float(d.dict, "lr", &lr));
    EXPECT(lr == 0.5 && shard_holds(&d.same, 1) && shard_holds(&d.reshaped, 8));
    EXPECT(!d.added.data || shard_holds(&d.added, 9));
}

void subsets_and_renames_select_entries(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *path = test_path("c");
    tess_state_dict *saved = new_dict(), *loaded = new_dict();
    add_matrix(saved, "model/old.w", mesh, 6, 4, 0, 1);
    add_matrix(saved, "model/v", mesh, 6, 4, 0, 2);
    add_matrix(saved, "optim/v/exp_avg", mesh, 6, 4, 0, 3);
    EXPECT_OK(tess_state_dict_set_int(saved, "step", 4, TESS_SCOPE_REPLICATED));
    ALL_OK(tess_checkpoint_save(mesh, saved, path, NULL));

    const shard w = add_matrix(loaded, "ema/new.w", mesh, 6, 4, 1, BLANK);
    const shard v = add_matrix(loaded, "ema/v", mesh, 6, 4, 1, BLANK);
    const shard other = add_matrix(loaded, "other", mesh, 6, 4, 1, 5);
    const tess_rename renames[] = {{"model/old.", "ema/new."}, {"model/", "ema/"}};
    const char *only[] = {"ema/*", "emma/*"};
    tess_load_opts opts =
        TESS_LOAD_OPTS(.only = only, .only_count = 2, .renames = renames, .rename_count = 2);
    ALL_ERROR(tess_checkpoint_load(mesh, loaded, path, &opts, NULL), TESS_ERR_ARGUMENT,
              "'emma/*' matches no name");
    opts.only_count = 1;
    ALL_OK(tess_checkpoint_load(mesh, loaded, path, &opts, NULL));
    EXPECT(shard_holds(&w, 1) && shard_holds(&v, 2) && shard_holds(&other, 5));
    int64_t step;
    EXPECT(tess_state_dict_get_int(loaded, "step", &step) == TESS_ERR_NOT_FOUND);

    const tess_rename clash = {"model/old.w", "model/v"};
    ALL_ERROR(tess_checkpoint_load(mesh, loaded, path,
                                   LOAD_OPTS(.renames = &clash, .rename_count = 1), NULL),
              TESS_ERR_ARGUMENT, "two entries the name 'model/v'");
}

void tied_weights_are_stored_once_and_stay_tied(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *path = test_path("c");
    tess_state_dict *tied = new_dict(), *reversed = new_dict(), *untied = new_dict();
    add_matrix(tied, "embed", mesh, 5, 2, 0, 1);
    EXPECT_OK(tess_state_dict_add_alias(tied, "head", "embed"));
    const shard both = add_matrix(reversed, "head", mesh, 5, 2, 0, BLANK);
    EXPECT_OK(tess_state_dict_add_alias(reversed, "embed", "head"));
    const shard embed = add_matrix(untied, "embed", mesh, 5, 2, 1, BLANK);
    const shard head = add_matrix(untied, "head", mesh, 5, 2, 1, BLANK);

    ALL_OK(tess_checkpoint_save(mesh, tied, path, NULL));
    tess_reader *reader;
    ALL_OK(tess_reader_create(path, NULL, &reader));
    EXPECT(tess_reader_info(reader)->tensor_count == 1);
    EXPECT(tess_reader_find(reader, "head") == tess_reader_find(reader, "embed"));
    tess_reader_release(&reader);
    ALL_OK(tess_checkpoint_load(mesh, reversed, path, NULL, NULL));
    ALL_OK(tess_checkpoint_load(mesh, untied, path, NULL, NULL));
    EXPECT(shard_holds(&both, 1) && shard_holds(&embed, 1) && shard_holds(&head, 1));

    /* Stored apart, they load into one tensor only if they are equal. */
    fill_shard(&both, BLANK);
    ALL_OK(tess_checkpoint_save(mesh, untied, path, NULL));
    ALL_OK(tess_checkpoint_load(mesh, reversed, path, NULL, NULL));
    EXPECT(shard_holds(&both, 1));
    fill_shard(&head, 2);
    ALL_OK(tess_checkpoint_save(mesh, untied, path, NULL));
    ALL_ERROR(tess_checkpoint_load(mesh, reversed, path, NULL, NULL), TESS_ERR_MISMATCH,
              "tied to 'embed', which has other values");
}

void small_values_travel(void **state) {
    enum { LONG_BYTES = 100000 };
    tess_mesh *mesh = test_mesh(1, test_size());
    char *text = test_host(LONG_BYTES + 1);
    memset(text, 'x', LONG_BYTES);
    tess_state_dict *saved = new_dict();
    const tess_scope all = TESS_SCOPE_REPLICATED;
    EXPECT_OK(tess_state_dict_set_int(saved, "least", INT64_MIN, all));
    EXPECT_OK(tess_state_dict_set_float(saved, "zero", -0.0, all));
    EXPECT_OK(tess_state_dict_set_string(saved, "empty", "", all));
    EXPECT_OK(tess_state_dict_set_string(saved, "config", text, all));
    EXPECT_OK(tess_state_dict_set_bytes(saved, "rng", "a\0b", 3, all));
    FOR_EACH_FORMAT(format) {
        tess_state_dict *loaded = new_dict();
        ALL_OK(tess_checkpoint_save(mesh, saved, path_for(format), SAVE_OPTS(.format = format)));
        ALL_OK(tess_checkpoint_load(mesh, loaded, path_for(format), NULL, NULL));
        int64_t least;
        double zero;
        const char *empty, *config;
        const void *rng;
        size_t rng_bytes;
        ALL_OK(tess_state_dict_get_int(loaded, "least", &least));
        ALL_OK(tess_state_dict_get_float(loaded, "zero", &zero));
        ALL_OK(tess_state_dict_get_string(loaded, "empty", &empty));
        ALL_OK(tess_state_dict_get_string(loaded, "config", &config));
        ALL_OK(tess_state_dict_get_bytes(loaded, "rng", &rng, &rng_bytes));
        EXPECT(least == INT64_MIN && zero == 0 && signbit(zero) && !*empty &&
               !strcmp(config, text));
        EXPECT(rng_bytes == 3 && !memcmp(rng, "a\0b", 3));

        tess_reader *reader;
        ALL_OK(tess_reader_create(path_for(format), NULL, &reader));
        const tess_file_info *info = tess_reader_info(reader);
        EXPECT(info->format == format && tess_shape_equal(&info->mesh, tess_mesh_shape(mesh)));
        EXPECT(info->rank_count == test_size() && !strcmp(info->axis_names[1], "tp"));
        tess_reader_release(&reader);
    }
}

void bad_arguments_fail_on_every_rank(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *path = test_path("c");
    const bool last = test_rank() == test_size() - 1;
    tess_state_dict *dict = new_dict();
    ALL_ERROR(tess_checkpoint_save(mesh, last ? NULL : dict, path, NULL), TESS_ERR_ARGUMENT,
              "NULL");
    ALL_ERROR(tess_checkpoint_save(mesh, dict, last ? "" : path, NULL), TESS_ERR_ARGUMENT, "empty");
    ALL_ERROR(tess_checkpoint_save(mesh, dict, path, SAVE_OPTS(.format = TESS_FORMAT_DCP)),
              TESS_ERR_ARGUMENT, "not 'dcp'");
    ALL_ERROR(tess_checkpoint_save(mesh, dict, path, SAVE_OPTS(.keep = 1)), TESS_ERR_ARGUMENT,
              "DIR/step-N");
    ALL_ERROR(tess_checkpoint_load(mesh, dict, last ? NULL : path, NULL, NULL), TESS_ERR_ARGUMENT,
              "NULL");
    ALL_ERROR(tess_checkpoint_load(mesh, dict, path, LOAD_OPTS(.only_count = 1), NULL),
              TESS_ERR_ARGUMENT, "patterns");
    ALL_ERROR(tess_checkpoint_load(mesh, dict, path, NULL, NULL), TESS_ERR_NOT_FOUND, path);
    if (test_size() > 1) {
        ALL_ERROR(tess_checkpoint_save(mesh, dict, last ? test_path("d") : path, NULL),
                  TESS_ERR_MISMATCH, "different arguments");
    }
    tess_saver *saver;
    ALL_OK(tess_saver_create(mesh, &saver));
    EXPECT_ERROR(tess_saver_start(saver, dict, last ? NULL : path, NULL), TESS_ERR_ARGUMENT,
                 "NULL");
    EXPECT_OK(tess_saver_wait(saver));
    tess_saver_release(&saver);

    char *name = test_host(TESS_FILE_MAX_NAME_BYTES + 2);
    memset(name, 'n', TESS_FILE_MAX_NAME_BYTES + 1);
    EXPECT_OK(tess_state_dict_set_int(dict, name, 1, TESS_SCOPE_REPLICATED));
    ALL_ERROR(tess_checkpoint_save(mesh, dict, path, NULL), TESS_ERR_ARGUMENT, "the limit is 1024");
    ALL_TRUE(file_bytes(path) < 0);
}

void a_save_needs_exact_coverage(void **state) {
    tess_mesh *mesh = test_mesh(test_size(), 1);
    const char *path = test_path("c");
    const int64_t rank = test_rank(), size = test_size();
    const tess_box gap = {1, .start = {2 * rank}, .size = {1}, .stride = {1}};
    const tess_box overlap = {1, .start = {2 * rank}, .size = {3}, .stride = {1}};
    const tess_sharded_tensor tensor = {TESS_SHAPE(2 * size + 1), TESS_F32, .piece_count = 1};
    tess_state_dict *dict = new_dict();
    add_boxes(dict, "w", tensor, &gap, 1, 1);
    ALL_ERROR(tess_checkpoint_save(mesh, dict, path, NULL), TESS_ERR_MISMATCH,
              "do not cover tensor 'w' once: incomplete");
    if (size == 1) return;
    add_boxes(dict = new_dict(), "w", tensor, &overlap, 3, 1);
    ALL_ERROR(tess_checkpoint_save(mesh, dict, path, NULL), TESS_ERR_MISMATCH, "overlap");
    add_matrix(dict = new_dict(), "w", mesh, 8, rank == 1 ? 3 : 2, 0, 1);
    ALL_ERROR(tess_checkpoint_save(mesh, dict, path, NULL), TESS_ERR_MISMATCH,
              "'w' is f32 [8, 2] on rank 0, but f32 [8, 3] on rank 1");
    ALL_TRUE(file_bytes(path) < 0);
}
