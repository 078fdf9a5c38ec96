/* Reading torch.save's files, and writing DCP. */
#include "tests/formats/suite.h"

#include "tests/support/archive.h"
#include <stdlib.h>
#include <unistd.h>

static const tess_skipped_entry *skipped(tess_reader *reader, const char *name) {
    const tess_skipped_entry *entry;
    for (int64_t i = 0; (entry = tess_reader_skipped(reader, i)); i++) {
        if (strcmp(entry->name, name) == 0) break;
    }
    assert_non_null(entry);
    return entry;
}

static void copy_fixture(const char *fixture, const char *path) {
    size_t bytes = 0;
    const char *data = file_bytes(fixture, &bytes);
    put_file(path, data, bytes);
}

static void nesting_ties_and_views_are_read_in_both_formats(void **state) {
    const char *paths[] = {FIXTURE("torch.pt"), FIXTURE("torch_old.pt")};
    for (int i = 0; i < 2; i++) {
        tess_reader *reader = open_checkpoint(paths[i]);
        assert_int_equal(tess_reader_info(reader)->format, TESS_FORMAT_TORCH);
        assert_int_equal(tess_reader_info(reader)->checksummed, i == 0);
        assert_pattern(reader, "model/embed.weight", TESS_F32, "[9, 13]");
        assert_ptr_equal(tess_reader_find(reader, "model/head.weight"),
                         tess_reader_find(reader, "model/embed.weight"));
        assert_pattern(reader, "model/slice", TESS_F32, "[2, 11]");
        assert_int_equal(tess_reader_find(reader, "model/slice")->alias_count, 0);
        assert_pattern(reader, "model/transposed", TESS_BF16, "[5, 7]");
        assert_pattern(reader, "model/expanded", TESS_I64, "[3, 11]");
        assert_pattern(reader, "model/empty", TESS_F32, "[0, 3]");
        assert_boxes_match_whole(reader, "model/transposed");
        assert_boxes_match_whole(reader, "model/expanded");
        assert_pattern(reader, "optim/0/exp_avg", TESS_F32, "[4]");
        if (i == 0) assert_pattern(reader, "module/0.weight", TESS_F32, "[2]");
        assert_null(tess_reader_find(reader, "module/0.cache"));
        assert_pattern(reader, "history/1", TESS_F32, "[]");
        assert_int_equal(value_of(reader, "epoch", TESS_VALUE_INT)->integer, 3);
        assert_true(value_of(reader, "args/lr", TESS_VALUE_FLOAT)->real == 0.25);
        assert_int_equal(value_of(reader, "counts/a", TESS_VALUE_INT)->integer, 2);
        assert_string_equal(
            value_of(reader, "optim/param_groups/0/params", TESS_VALUE_STRING)->data, "[0]");
        assert_false(skipped(reader, "call")->is_tensor);
        assert_non_null(strstr(skipped(reader, "call")->reason, "mkdir"));
        assert_false(skipped(reader, "seed")->is_tensor);
        assert_true(skipped(reader, "sparse")->is_tensor);
        assert_true(skipped(reader, "complex")->is_tensor);
    }
    assert_string_equal(names_in("."), "");
}

static void a_folder_is_read_with_or_without_its_index(void **state) {
    copy_folder(FIXTURE("torch_folder"), "m");
    const char *paths[] = {"m/pytorch_model.bin.index.json", "m", "m"};
    for (int i = 0; i < 3; i++) {
        if (i == 2) assert_int_equal(unlink(paths[0]), 0);
        tess_reader *reader = open_checkpoint(paths[i]);
        assert_pattern(reader, "model/model.a", TESS_F32, "[3]");
        assert_pattern(reader, "model/model.b", TESS_F32, "[4]");
    }
    assert_int_equal(unlink("m/pytorch_model-00002-of-00002.bin"), 0);
    assert_refused("m", TESS_ERR_CORRUPT, "incomplete");
    copy_folder(FIXTURE("torch_folder"), "m");
    patch_file(paths[0], "model.b", "model.c");
    assert_refused("m", TESS_ERR_CORRUPT, "'model.c' in pytorch_model-00002-of-00002.bin");
}

static void two_sets_of_weights_in_a_folder_are_refused(void **state) {
    static const char *const pairs[][2] = {
        {"pytorch_model.bin", "ema.safetensors"},
        {"pytorch_model.fp16.bin", "pytorch_model_ema.bin"},
        {"ema.safetensors.index.json", "main.safetensors.index.json"}};
    for (int i = 0; i < 3; i++) {
        for (int f = 0; f < 2; f++)
            copy_fixture(FIXTURE("torch.pt"), printed("%d/%s", i, pairs[i][f]));
        assert_refused(printed("%d", i), TESS_ERR_UNSUPPORTED,
                       printed("both %s and %s", pairs[i][0], pairs[i][1]));
    }
}

static void damage_is_told_from_what_is_unsupported(void **state) {
    const float *weights =
        whole_tensor(open_checkpoint(FIXTURE("torch.pt")), "model/embed.weight", NULL);
    copy_fixture(FIXTURE("torch.pt"), "f");
    assert_true(flip_bit_at("f", weights, 400));
    assert_error(tess_reader_verify(open_checkpoint("f"), "model/slice"), TESS_ERR_CORRUPT,
                 "checksum");
    assert_int_equal(truncate("f", 3000), 0);
    assert_refused("f", TESS_ERR_CORRUPT, "truncated");
    size_t bytes = 0;
    const char *old = file_bytes(FIXTURE("torch_old.pt"), &bytes);
    put_file("f", old, bytes - 1);
    assert_refused("f", TESS_ERR_CORRUPT, "truncated");
    assert_refused(FIXTURE("torch_deflated.pt"), TESS_ERR_UNSUPPORTED, "compressed");
}

static void shared_and_cyclic_containers_take_bounded_work(void **state) {
    uint8_t archive[512 + ARCHIVE_OVERHEAD_BYTES];
    const char cyclic[] = "\x80\x02}q\0(K\1h\0K\2h\0u.";
    put_file("f", archive, build_archive(archive, cyclic, sizeof cyclic - 1));
    assert_int_equal(tess_reader_info(open_checkpoint("f"))->skipped_count, 2);
    /* Each level holds the one before twice: 2^40 empty dicts. */
    char doubling[512] = "\x80\x02}";
    size_t bytes = 3;
    for (int level = 0; level < 40; level++, bytes += 5)
        memcpy(doubling + bytes, (char[]){'q', 0, 'h', 0, (char)0x86}, 5);
    doubling[bytes++] = '.';
    put_file("f", archive, build_archive(archive, doubling, bytes));
    assert_refused("f", TESS_ERR_UNSUPPORTED, "too often");
}

static void write_dcp(tess_reader *reader, const char *path, int64_t max_file_bytes) {
    const tess_writer_opts opts = TESS_WRITER_OPTS(.format = TESS_FORMAT_DCP, .overwrite = 1,
                                                   .max_file_bytes = max_file_bytes);
    tess_writer *writer = NULL;
    const tess_stored_tensor *t;
    const tess_stored_value *v;
    assert_ok(tess_writer_create(path, &opts, &writer));
    for (int64_t i = 0; (t = tess_reader_tensor(reader, i)); i++) {
        assert_ok(
            tess_writer_add_tensor(writer, t->name, t->dtype, &(tess_layout){.shape = t->shape}));
        for (int32_t a = 0; a < t->alias_count; a++)
            assert_ok(tess_writer_add_alias(writer, t->aliases[a], t->name));
    }
    for (int64_t i = 0; (v = tess_reader_value(reader, i)); i++)
        assert_ok(tess_writer_add_value(writer, v->name, v->rank, &v->value));
    assert_ok(tess_writer_begin(writer));
    for (int64_t i = 0; (t = tess_reader_tensor(reader, i)); i++)
        assert_ok(tess_writer_append(writer, t->name, whole_tensor(reader, t->name, NULL),
                                     tess_shape_numel(&t->shape)));
    assert_ok(tess_writer_publish(writer));
    tess_writer_release(&writer);
}

static void a_written_dcp_reads_back_the_same(void **state) {
    const char *paths[] = {FIXTURE("dcp"), FIXTURE("dcp_oddities"), FIXTURE("torch.pt")};
    for (int i = 0; i < 3; i++) {
        tess_reader *source = open_checkpoint(paths[i]);
        write_dcp(source, "d", i ? 0 : 20000);
        assert_int_equal(access("d/__0_1.distcp", F_OK) == 0, i == 0);
        tess_reader *copy = open_checkpoint("d");
        assert_tensors_in(source, copy);
        assert_tensors_in(copy, source);
        const tess_stored_value *v;
        for (int64_t n = 0; (v = tess_reader_value(source, n)); n++) {
            const tess_value *found = value_of(copy, v->name, v->value.kind);
            assert_true(found->integer == v->value.integer && found->real == v->value.real);
            assert_int_equal(found->bytes, v->value.bytes);
            if (found->bytes) assert_memory_equal(found->data, v->value.data, (size_t)found->bytes);
        }
    }
}

static void a_head_that_the_config_ties_gets_its_name(void **state) {
    static const char *const configs[] = {"{'tie_word_embeddings':true}",
                                          "{'model_type':'gemma3_text'}", "{'model_type':'llama'}"};
    put_safetensors("m/model.safetensors",
                    "{'model.embed_tokens.weight':{'dtype':'U8','shape':[1],'data_offsets':[0,1]}}",
                    1);
    for (int i = 0; i < 3; i++) {
        put_text("m/config.json", json(configs[i]));
        write_dcp(open_checkpoint("m"), "d", 0);
        assert_int_equal(tess_reader_find(open_checkpoint("d"), "model/lm_head.weight") != NULL,
                         i < 2);
    }
}

static void large_tensors_are_cut_by_rows_and_clashing_keys_refused(void **state) {
    enum { ROWS = 5, COLUMNS = 7 << 20 };
    const tess_writer_opts opts = TESS_WRITER_OPTS(.format = TESS_FORMAT_DCP, .skip_sync = 1);
    const tess_layout layout = {.shape = TESS_SHAPE(ROWS, COLUMNS)};
    uint8_t *data = scratch_memory((size_t)ROWS * COLUMNS);
    for (int i = 0; i < ROWS * COLUMNS; i += 4093) data[i] = (uint8_t)i;
    tess_writer *writer = NULL;
    assert_ok(tess_writer_create("d", &opts, &writer));
    assert_ok(tess_writer_add_tensor(writer, "model/w", TESS_U8, &layout));
    assert_ok(tess_writer_begin(writer));
    assert_ok(tess_writer_append(writer, "model/w", data, 3));
    assert_ok(tess_writer_append(writer, "model/w", data + 3, ROWS * COLUMNS - 3));
    assert_ok(tess_writer_publish(writer));
    tess_writer_release(&writer);
    tess_reader *reader = open_checkpoint("d");
    const tess_stored_box *boxes = NULL;
    int64_t count = 0;
    assert_ok(tess_reader_boxes(reader, "model/w", &boxes, &count));
    assert_int_equal(count, 2);
    assert_int_equal(memcmp(whole_tensor(reader, "model/w", NULL), data, (size_t)ROWS * COLUMNS),
                     0);

    assert_ok(tess_writer_create("e", &opts, &writer));
    assert_ok(tess_writer_add_tensor(writer, "a/b", TESS_U8, &layout));
    assert_ok(tess_writer_add_alias(writer, "a.b", "a/b"));
    assert_error(tess_writer_begin(writer), TESS_ERR_ARGUMENT, "DCP's key 'a.b'");
    tess_writer_release(&writer);
    assert_string_equal(names_in("."), "d ");
}

int run_torch_tests(void) {
    const struct CMUnitTest torch[] = {
        FOLDER_TEST(nesting_ties_and_views_are_read_in_both_formats),
        FOLDER_TEST(a_folder_is_read_with_or_without_its_index),
        FOLDER_TEST(two_sets_of_weights_in_a_folder_are_refused),
        FOLDER_TEST(damage_is_told_from_what_is_unsupported),
        FOLDER_TEST(shared_and_cyclic_containers_take_bounded_work),
        FOLDER_TEST(a_written_dcp_reads_back_the_same),
        FOLDER_TEST(a_head_that_the_config_ties_gets_its_name),
        FOLDER_TEST(large_tensors_are_cut_by_rows_and_clashing_keys_refused)};
    return cmocka_run_group_tests(torch, NULL, NULL);
}
