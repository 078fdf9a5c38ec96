#include "tests/formats/suite.h"

#include "checkpoint/format/format.h"
#include "checkpoint/format/torch_names.h"
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SHARD(n) "d/shard-0000" #n "-model-00001-of-00001.safetensors"

static void fsdp_and_tp_shards_read_as_pytorch_gathers_them(void **state) {
    tess_reader *reader = open_checkpoint(FIXTURE("dcp"));
    tess_reader *gathered = open_checkpoint(FIXTURE("dcp_gathered.h5"));
    assert_int_equal(tess_reader_info(reader)->format, TESS_FORMAT_DCP);
    assert_int_equal(tess_reader_info(reader)->rank_count, 4);
    assert_tensors_in(reader, gathered);
    assert_tensors_in(gathered, reader);
    assert_boxes_match_whole(reader, "model/up.weight");
    assert_boxes_match_whole(reader, "optim/down.weight/exp_avg_sq");
    assert_int_equal(value_of(reader, "step", TESS_VALUE_INT)->integer, 2);
    assert_true(value_of(reader, "optim/param_groups/0/lr", TESS_VALUE_FLOAT)->real == 0.125);
    const tess_stored_box *boxes = NULL;
    int64_t count = 0;
    assert_ok(tess_reader_boxes(reader, "model/up.weight", &boxes, &count));
    assert_int_equal(count, 4);
    /* TP cuts six rows in two, and FSDP each three in 2 and 1. */
    const int64_t first_row[] = {0, 3, 2, 5};
    for (int i = 0; i < 4; i++) assert_int_equal(boxes[i].box.start[0], first_row[boxes[i].rank]);
}

static void sharded_safetensors_read_the_same(void **state) {
    tess_reader *reader = open_checkpoint(FIXTURE("dcp_safetensors"));
    assert_int_equal(tess_reader_info(reader)->format, TESS_FORMAT_DCP_SAFETENSORS);
    assert_int_equal(tess_reader_info(reader)->tensor_count, 4);
    assert_tensors_in(reader, open_checkpoint(FIXTURE("dcp_gathered.h5")));
}

static void every_type_stride_and_kind_of_value_is_read(void **state) {
    tess_reader *reader = open_checkpoint(FIXTURE("dcp_oddities"));
    for (tess_dtype dtype = TESS_F32; dtype <= TESS_BOOL; dtype++) {
        assert_pattern(reader, printed("model/%s", tess_dtype_name(dtype)), dtype, "[3, 4]");
    }
    assert_pattern(reader, "model/transposed", TESS_F32, "[5, 7]");
    assert_pattern(reader, "model/channels_last", TESS_F32, "[2, 3, 4, 5]");
    assert_pattern(reader, "model/scalar", TESS_F32, "[]");
    assert_pattern(reader, "model/empty", TESS_F32, "[0, 3]");
    assert_boxes_match_whole(reader, "model/transposed");
    assert_boxes_match_whole(reader, "model/channels_last");
    assert_true(value_of(reader, "step", TESS_VALUE_INT)->integer == INT64_C(1) << 40);
    assert_true(value_of(reader, "negative", TESS_VALUE_INT)->integer == -3);
    assert_int_equal(value_of(reader, "flag", TESS_VALUE_INT)->integer, 1);
    assert_true(value_of(reader, "rate", TESS_VALUE_FLOAT)->real == 0.25);
    assert_string_equal(value_of(reader, "title", TESS_VALUE_STRING)->data, "naïve");
    assert_string_equal(value_of(reader, "betas", TESS_VALUE_STRING)->data, "[0.5,null,\"x\"]");
    assert_int_equal(value_of(reader, "raw", TESS_VALUE_BYTES)->bytes, 2);
    assert_memory_equal(value_of(reader, "raw", TESS_VALUE_BYTES)->data, "\0\xFF", 2);
    assert_memory_equal(value_of(reader, "opaque", TESS_VALUE_BYTES)->data, "PK\3\4", 4);
    assert_int_equal(tess_reader_info(reader)->skipped_count, 1);
    assert_string_equal(tess_reader_skipped(reader, 0)->name, "model/complex");
}

/* The paths of one checkpoint's tensors, each followed by the name that it should get. */
static void assert_names(const char *const *pairs) {
    tess_torch_names names = {0};
    for (const char *const *pair = pairs; *pair; pair += 2) tess_torch_names_survey(&names, *pair);
    for (const char *const *pair = pairs; *pair; pair += 2)
        tess_torch_names_check_rival(&names, *pair);
    for (const char *const *pair = pairs; *pair; pair += 2) {
        char *name = NULL;
        assert_ok(tess_torch_names_map(&names, pair[0], true, &name));
        assert_string_equal(name, pair[1]);
        free(name);
    }
}
#define ASSERT_NAMES(...) assert_names((const char *[]){__VA_ARGS__, NULL})

static void state_dicts_of_every_nesting_get_our_names(void **state) {
    ASSERT_NAMES("model/model.norm.weight", "model/model.norm.weight",
                 "optimizer/state/a.b/exp_avg", "optim/a.b/exp_avg", "exp_avg/a.b", "exp_avg/a.b",
                 "rng", "rng");
    ASSERT_NAMES("app/model/w", "model/w", "app/optim/state/w/step", "optim/w/step", "rng", "rng");
    ASSERT_NAMES("app/model/w", "app/model/w", "teacher/model/w", "teacher/model/w");
    ASSERT_NAMES("ema/model/a.w", "ema/model/a.w", "a.w", "model/a.w");
    ASSERT_NAMES("swa/model/module.w", "swa/model/module.w", "net/w", "net/w");
    ASSERT_NAMES("decoder.w", "model/decoder.w", "optimizer.state.exp_avg_sq.decoder.w",
                 "optim/decoder.w/exp_avg_sq");
    ASSERT_NAMES("model.w", "model/w", "optim.state.w.exp_avg", "optim/w/exp_avg");
    ASSERT_NAMES("model.norm.weight", "model/model.norm.weight", "lm_head.weight",
                 "model/lm_head.weight");
    ASSERT_NAMES("model.embed_tokens.weight", "model/model.embed_tokens.weight");
    ASSERT_NAMES("model.model.norm.weight", "model/model.norm.weight", "ema.norm.weight",
                 "ema.norm.weight");
    ASSERT_NAMES("layers.0.w", "model/layers.0.w", "optimizer/state.layers.0.w.exp_avg",
                 "optim/layers.0.w/exp_avg");
}

static void a_flipped_bit_fails_the_checksum(void **state) {
    const char *name = "model/down.weight";
    float *weights = whole_tensor(open_checkpoint(FIXTURE("dcp")), name, NULL);
    copy_folder(FIXTURE("dcp"), "d");
    assert_true(flip_bit_at("d/__0_0.distcp", weights, 8));
    tess_reader *reader = open_checkpoint("d");
    assert_error(tess_reader_verify(reader, name), TESS_ERR_CORRUPT, "__0_0.distcp");
    assert_error(tess_reader_read_range(reader, name, TESS_F32, 0, 42, weights), TESS_ERR_CORRUPT,
                 "fail their checksum");
    assert_ok(tess_reader_verify(reader, "model/up.weight"));
    const tess_reader_opts opts = TESS_READER_OPTS(.skip_checksums = 1);
    assert_ok(tess_reader_create("d", &opts, &reader));
    assert_ok(tess_reader_read_range(reader, name, TESS_F32, 0, 42, weights));
    tess_reader_release(&reader);
}

static void lost_files_fail_only_what_needs_them(void **state) {
    copy_folder(FIXTURE("dcp"), "d");
    assert_int_equal(unlink("d/__3_0.distcp"), 0);
    assert_int_equal(truncate("d/__2_0.distcp", 100), 0);
    tess_reader *reader = open_checkpoint("d");
    tess_piece row = {NULL, {.ndim = 2, .size = {1, 7}, .stride = {7, 1}}};
    assert_ok(tess_reader_check(reader, "model/up.weight", &row, 1));
    row.box.start[0] = 2;
    assert_error(tess_reader_check(reader, "model/up.weight", &row, 1), TESS_ERR_CORRUPT,
                 "__2_0.distcp: truncated");
    row.box.start[0] = 5;
    assert_error(tess_reader_check(reader, "model/up.weight", &row, 1), TESS_ERR_CORRUPT,
                 "__3_0.distcp");
    assert_int_equal(tess_reader_bytes_read(reader), 0);
    assert_int_equal(tess_reader_skipped(reader, 0)->status, TESS_ERR_CORRUPT);
}

static void bad_metadata_is_refused(void **state) {
    copy_folder(FIXTURE("dcp"), "d");
    patch_file("d/.metadata", "__0_0.distcp", "../elsewhere");
    assert_refused("d", TESS_ERR_CORRUPT, "../elsewhere");
    copy_folder(FIXTURE("dcp"), "d");
    patch_file("d/.metadata", "_get_layout", "load_tensor");
    assert_refused("d", TESS_ERR_UNSUPPORTED, "'torch.serialization.load_tensor' is not among");
    copy_folder(FIXTURE("dcp"), "d");
    assert_int_equal(truncate("d/.metadata", 5000), 0);
    assert_refused("d", TESS_ERR_CORRUPT, "truncated");
    assert_int_equal(unlink("d/.metadata"), 0);
    assert_refused("d", TESS_ERR_CORRUPT, "no .metadata");
}

static void other_programs_metadata_is_read_or_called_unsupported(void **state) {
    assert_pattern(open_checkpoint(FIXTURE("dcp_subclassed")), "model/decoder.weight", TESS_F32,
                   "[3, 4]");
    assert_refused(FIXTURE("dcp_serialized"), TESS_ERR_UNSUPPORTED,
                   "SerializationFormat.SAFETENSORS");
    copy_folder(FIXTURE("dcp"), "d");
    assert_int_equal(rename("d/.metadata", "d/__0.metadata"), 0);
    assert_refused("d", TESS_ERR_UNSUPPORTED, "use_collectives=False");
}

static void a_missing_or_repeated_shard_is_refused(void **state) {
    const char *shards[] = {SHARD(1), SHARD(2), SHARD(3), SHARD(4)};
    for (int i = 0; i < 4; i++) {
        copy_folder(FIXTURE("dcp_safetensors"), "d");
        assert_int_equal(unlink(shards[i]), 0);
        assert_refused("d", TESS_ERR_CORRUPT, "incomplete");
    }
    copy_folder(FIXTURE("dcp_safetensors"), "d");
    assert_int_equal(link(SHARD(2), SHARD(5)), 0);
    assert_refused("d", TESS_ERR_CORRUPT, "overlap");
}

/* Random cuts tile the shape; moving any box breaks that, though the volumes still add up. */
static void the_cover_check_tells_tilings_from_all_else(void **state) {
    const tess_shape shape = TESS_SHAPE(9, 8, 7);
    uint64_t seed = 3;
    for (int round = 0; round < 200; round++) {
        tess_stored_box boxes[12] = {{.box = tess_box_whole(&shape)}};
        int64_t count = 1;
        while (count < 12) {
            tess_box *box = &boxes[test_draw(&seed, count)].box;
            const int32_t dim = (int32_t)test_draw(&seed, 3);
            if (box->size[dim] < 2) continue;
            const int64_t cut = 1 + test_draw(&seed, box->size[dim] - 1);
            boxes[count++].box = tess_box_cut(box, dim, cut, box->size[dim]);
            box->size[dim] = cut;
        }
        assert_ok(tess_stored_boxes_check(&shape, boxes, count));
        assert_error(tess_stored_boxes_check(&shape, boxes, count - 1), TESS_ERR_CORRUPT,
                     "incomplete");
        int64_t *start = boxes[1 + test_draw(&seed, count - 1)].box.start;
        start[start[0] ? 0 : start[1] ? 1 : 2]--;
        assert_error(tess_stored_boxes_check(&shape, boxes, count), TESS_ERR_CORRUPT,
                     "overlap and leave a gap");
    }
}

int run_dcp_tests(void) {
    const struct CMUnitTest dcp[] = {
        FOLDER_TEST(fsdp_and_tp_shards_read_as_pytorch_gathers_them),
        FOLDER_TEST(sharded_safetensors_read_the_same),
        FOLDER_TEST(every_type_stride_and_kind_of_value_is_read),
        FOLDER_TEST(state_dicts_of_every_nesting_get_our_names),
        FOLDER_TEST(a_flipped_bit_fails_the_checksum),
        FOLDER_TEST(lost_files_fail_only_what_needs_them),
        FOLDER_TEST(bad_metadata_is_refused),
        FOLDER_TEST(other_programs_metadata_is_read_or_called_unsupported),
        FOLDER_TEST(a_missing_or_repeated_shard_is_refused),
        FOLDER_TEST(the_cover_check_tells_tilings_from_all_else)};
    return cmocka_run_group_tests(dcp, NULL, NULL);
}
