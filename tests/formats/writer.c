#include "tests/formats/suite.h"

#include <math.h>
#include <stdio.h>

static const struct {
    const char *path;
    tess_format format;
} targets[] = {{"sharded", TESS_FORMAT_SHARDED},
               {"full.h5", TESS_FORMAT_FULL},
               {"folder", TESS_FORMAT_SAFETENSORS},
               {"one.safetensors", TESS_FORMAT_SAFETENSORS}};
enum { TARGET_COUNT = sizeof targets / sizeof *targets };

static const tess_layout grid = {.shape = TESS_SHAPE(5, 7),
                                 .placements = {TESS_SHARD_ORDERED(0, 1), TESS_SHARD(1)}};

static tess_writer *start(const char *path, tess_format format, bool overwrite) {
    const tess_writer_opts opts = TESS_WRITER_OPTS(.format = format, .overwrite = overwrite,
                                                   .max_file_bytes = 200, .mesh = TESS_SHAPE(2, 3));
    tess_writer *writer = NULL;
    assert_ok(tess_writer_create(path, &opts, &writer));
    return writer;
}

/* Writes the pattern in steps that end in the middle of rows. */
static void append_grid(tess_writer *writer, const char *name) {
    float data[35];
    for (int i = 0; i < 35; i++) data[i] = (float)(i % 11);
    for (int begin = 0; begin < 35; begin += 5)
        assert_ok(tess_writer_append(writer, name, data + begin, 5));
}

static void finish(tess_writer *writer, const char *name) {
    assert_ok(tess_writer_begin(writer));
    append_grid(writer, name);
    assert_ok(tess_writer_publish(writer));
    tess_writer_release(&writer);
}

static void add_string(tess_writer *writer, const char *name, const char *text) {
    const tess_value value = {
        .kind = TESS_VALUE_STRING, .data = text, .bytes = (int64_t)strlen(text)};
    assert_ok(tess_writer_add_value(writer, name, TESS_EVERY_RANK, &value));
}

static void every_format_keeps_names_ties_and_values(void **state) {
    const tess_value values[] = {{.kind = TESS_VALUE_INT, .integer = INT64_MIN},
                                 {.kind = TESS_VALUE_FLOAT, .real = 0.1},
                                 {.kind = TESS_VALUE_FLOAT, .real = -INFINITY},
                                 {.kind = TESS_VALUE_BYTES, .data = "\0\xFF", .bytes = 2}};
    const char *names[] = {"model/w", "optim/w/exp_avg", "plain é%"};
    for (int t = 0; t < TARGET_COUNT; t++) {
        tess_writer *writer = start(targets[t].path, targets[t].format, false);
        for (int i = 0; i < 3; i++)
            assert_ok(tess_writer_add_tensor(writer, names[i], TESS_F32, &grid));
        assert_ok(tess_writer_add_alias(writer, "model/tied", "model/w"));
        for (int rank = 0; rank < 4; rank++)
            assert_ok(tess_writer_add_value(writer, "own", rank, &values[rank]));
        add_string(writer, "config", "{}");
        add_string(writer, "metadata/author", "me");
        assert_ok(tess_writer_begin(writer));
        for (int i = 0; i < 3; i++) append_grid(writer, names[i]);
        assert_ok(tess_writer_publish(writer));
        tess_writer_release(&writer);

        tess_reader *reader = open_checkpoint(targets[t].path);
        assert_int_equal(tess_reader_info(reader)->format, targets[t].format);
        assert_int_equal(tess_reader_info(reader)->tensor_count, 3);
        assert_int_equal(tess_reader_info(reader)->value_count, 6);
        for (int i = 0; i < 3; i++) assert_pattern(reader, names[i], TESS_F32, "[5, 7]");
        assert_string_equal(tess_reader_find(reader, "model/tied")->name, "model/w");
        assert_string_equal(value_of(reader, "config", TESS_VALUE_STRING)->data, "{}");
        assert_string_equal(value_of(reader, "metadata/author", TESS_VALUE_STRING)->data, "me");
        for (int rank = 0; rank < 4; rank++) {
            const tess_value *found = &tess_reader_find_value(reader, "own", rank)->value,
                             *given = &values[rank];
            assert_true(found->kind == given->kind && found->integer == given->integer &&
                        found->real == given->real);
            assert_int_equal(found->bytes, given->bytes);
            if (given->bytes) assert_memory_equal(found->data, given->data, 2);
        }
    }
    assert_string_equal(
        names_in("folder"),
        "config.json model-00001-of-00003.safetensors model-00002-of-00003.safetensors "
        "model-00003-of-00003.safetensors model.safetensors.index.json ");
    assert_non_null(
        strstr(file_bytes("folder/model.safetensors.index.json", NULL), "\"total_size\": 420"));
}

static void a_pre_split_tensor_lies_where_its_ranks_would_hold_it(void **state) {
    tess_writer *writer = start("sharded", TESS_FORMAT_SHARDED, false);
    assert_ok(tess_writer_add_tensor(writer, "w", TESS_F32, &grid));
    finish(writer, "w");
    tess_reader *reader = open_checkpoint("sharded");
    assert_string_equal(tess_shape_format(&tess_reader_info(reader)->mesh).text, "[2, 3]");
    const tess_stored_box *boxes = NULL;
    int64_t count = 0;
    assert_ok(tess_reader_boxes(reader, "w", &boxes, &count));
    assert_int_equal(count, 6);
    for (int i = 0; i < 6; i++) {
        assert_int_equal(boxes[i].box.start[0], boxes[i].rank / 3 * 3);
        assert_int_equal(boxes[i].box.start[1], boxes[i].rank % 3 * 3);
    }
}

static tess_reader *export_tied(const char *path, const char *config) {
    tess_writer *writer = start(path, TESS_FORMAT_SAFETENSORS, false);
    assert_ok(tess_writer_add_tensor(writer, "model/lm_head.weight", TESS_F32, &grid));
    assert_ok(
        tess_writer_add_alias(writer, "model/model.embed_tokens.weight", "model/lm_head.weight"));
    add_string(writer, "config", json(config));
    finish(writer, "model/lm_head.weight");
    return open_checkpoint(path);
}

static void ties_are_exported_as_transformers_expects(void **state) {
    tess_reader *reader = export_tied("tied", "{'tie_word_embeddings': true, 'dtype': 'bfloat16'}");
    assert_int_equal(tess_reader_info(reader)->tensor_count, 1);
    assert_string_equal(tess_reader_tensor(reader, 0)->name, "model/model.embed_tokens.weight");
    assert_string_equal(file_bytes("tied/config.json", NULL),
                        json("{'tie_word_embeddings': true, 'dtype': 'float32'}"));
    reader = export_tied("untied", "{'tie_word_embeddings': false}");
    assert_int_equal(tess_reader_info(reader)->tensor_count, 2);
    for (int i = 0; i < 2; i++)
        assert_pattern(reader, tess_reader_tensor(reader, i)->name, TESS_F32, "[5, 7]");
}

static void an_abandoned_write_leaves_the_old_checkpoint_or_nothing(void **state) {
    for (int t = 0; t < TARGET_COUNT; t++) {
        const char *path = targets[t].path;
        for (int existing = 0; existing < 2; existing++) {
            const char *before = printed("%s", names_in("."));
            tess_writer *writer = start(path, targets[t].format, existing);
            assert_ok(tess_writer_add_tensor(writer, "first", TESS_F32, &grid));
            assert_ok(tess_writer_add_tensor(writer, "second", TESS_F32, &grid));
            assert_ok(tess_writer_begin(writer));
            append_grid(writer, "first");
            assert_error(tess_writer_publish(writer), TESS_ERR_STATE,
                         "'second' has 0 of its 35 elements");
            tess_writer_release(&writer);
            assert_string_equal(names_in("."), before);
            if (existing) assert_pattern(open_checkpoint(path), "old", TESS_F32, "[5, 7]");

            const char *name = existing ? "new" : "old";
            writer = start(path, targets[t].format, existing);
            assert_ok(tess_writer_add_tensor(writer, name, TESS_F32, &grid));
            finish(writer, name);
            assert_string_equal(tess_reader_tensor(open_checkpoint(path), 0)->name, name);
        }
    }
}

static void only_a_checkpoint_is_replaced_and_only_on_request(void **state) {
    tess_writer_opts opts = TESS_WRITER_OPTS(.format = TESS_FORMAT_SAFETENSORS);
    tess_writer *writer = NULL;
    put_text("taken/model.safetensors", "");
    assert_error(tess_writer_create("taken", &opts, &writer), TESS_ERR_EXISTS, "already exists");
    assert_error(tess_writer_create("taken/model.safetensors", &opts, &writer), TESS_ERR_EXISTS,
                 "already exists");
    opts.overwrite = 1;
    put_text("taken/thesis.tex", "");
    assert_error(tess_writer_create("taken", &opts, &writer), TESS_ERR_EXISTS,
                 "holds 'thesis.tex'");
    put_text("data/results.h5", "");
    assert_error(tess_writer_create("data", &opts, &writer), TESS_ERR_EXISTS, "holds 'results.h5'");
    const char *strangers[][2] = {{"a", "eval.json"}, {"b", "data.h5"}, {"c", "old.safetensors/x"}};
    for (int i = 0; i < 3; i++) {
        put_text(printed("%s/model.safetensors", strangers[i][0]), "");
        put_text(printed("%s/%s", strangers[i][0], strangers[i][1]), "");
        assert_error(tess_writer_create(strangers[i][0], &opts, &writer), TESS_ERR_EXISTS, "holds");
    }

    /* Nor is a file deleted that is put in the folder while its successor is written. */
    put_text("busy/model.safetensors", "");
    for (int sharded = 0; sharded < 2; sharded++) {
        writer = start("busy", sharded ? TESS_FORMAT_SHARDED : TESS_FORMAT_SAFETENSORS, true);
        assert_ok(tess_writer_begin(writer));
        put_text("busy/notes.txt", "");
        assert_error(tess_writer_publish(writer), TESS_ERR_EXISTS, "holds 'notes.txt'");
        tess_writer_release(&writer);
        assert_int_equal(remove("busy/notes.txt"), 0);
    }

    /* A checkpoint that appears meanwhile is not overwritten either. */
    writer = start("late.safetensors", TESS_FORMAT_SAFETENSORS, false);
    assert_ok(tess_writer_begin(writer));
    put_text("late.safetensors", "mine");
    assert_int_equal(tess_writer_publish(writer), TESS_ERR_EXISTS);
    tess_writer_release(&writer);
    assert_string_equal(file_bytes("late.safetensors", NULL), "mine");
}

static void misuse_is_refused(void **state) {
    const float data[36] = {0};
    tess_writer *writer = NULL;
    const tess_writer_opts opts = TESS_WRITER_OPTS(.format = TESS_FORMAT_TORCH);
    assert_error(tess_writer_create("out", &opts, &writer), TESS_ERR_ARGUMENT,
                 "'torch' cannot be written");
    writer = start("out", TESS_FORMAT_SHARDED, false);
    const tess_layout partial = {.shape = TESS_SHAPE(2), .placements = {TESS_PARTIAL(TESS_SUM)}};
    assert_error(tess_writer_add_tensor(writer, "p", TESS_F32, &partial), TESS_ERR_ARGUMENT,
                 "partial");
    assert_error(tess_writer_add_tensor(writer, "", TESS_F32, &grid), TESS_ERR_ARGUMENT,
                 "empty name");
    assert_error(tess_writer_add_file(writer, "tokenizer.json"), TESS_ERR_ARGUMENT,
                 "Hugging Face folder");
    const tess_value value = {.kind = TESS_VALUE_INT, .reserved = 1};
    assert_error(tess_writer_add_value(writer, "v", 0, &value), TESS_ERR_UNSUPPORTED, "reserved");
    assert_ok(tess_writer_add_tensor(writer, "a", TESS_F32, &grid));
    assert_ok(tess_writer_add_tensor(writer, "b", TESS_F32, &grid));
    assert_error(tess_writer_append(writer, "a", data, 1), TESS_ERR_STATE, "tess_writer_begin");
    assert_ok(tess_writer_begin(writer));
    assert_error(tess_writer_add_alias(writer, "c", "a"), TESS_ERR_STATE,
                 "declarations have ended");
    assert_error(tess_writer_append(writer, "b", data, 1), TESS_ERR_STATE, "belong to 'a'");
    assert_error(tess_writer_append(writer, "a", data, 36), TESS_ERR_ARGUMENT, "room for 35");
    tess_writer_release(&writer);

    const char *clashes[][3] = {{"a", "a", "two tensors are named 'a'"},
                                {"model/a", "a", "stored as 'a', which is taken"},
                                {"a", "\xFF", "UTF-8"}};
    for (int i = 0; i < 3; i++) {
        writer = start("out", TESS_FORMAT_SAFETENSORS, false);
        for (int n = 0; n < 2; n++)
            assert_ok(tess_writer_add_tensor(writer, clashes[i][n], TESS_F32, &grid));
        assert_error(tess_writer_begin(writer), TESS_ERR_ARGUMENT, clashes[i][2]);
        assert_error(tess_writer_publish(writer), TESS_ERR_STATE, "an earlier call failed");
        tess_writer_release(&writer);
    }
    assert_string_equal(names_in("."), "");
}

int run_writer_tests(void) {
    const struct CMUnitTest writer[] = {
        FOLDER_TEST(every_format_keeps_names_ties_and_values),
        FOLDER_TEST(a_pre_split_tensor_lies_where_its_ranks_would_hold_it),
        FOLDER_TEST(ties_are_exported_as_transformers_expects),
        FOLDER_TEST(an_abandoned_write_leaves_the_old_checkpoint_or_nothing),
        FOLDER_TEST(only_a_checkpoint_is_replaced_and_only_on_request),
        FOLDER_TEST(misuse_is_refused)};
    return cmocka_run_group_tests(writer, NULL, NULL);
}
