#include "tests/formats/suite.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define ONE(name) "{'" name "':{'dtype':'F32','shape':[2],'data_offsets':[0,8]}}"

static void reads_what_the_reference_library_wrote(void **state) {
    tess_reader *reader = open_checkpoint(FIXTURE("dtypes.safetensors"));
    assert_int_equal(tess_reader_info(reader)->format, TESS_FORMAT_SAFETENSORS);
    assert_int_equal(tess_reader_info(reader)->tensor_count, 18);
    assert_int_equal(tess_reader_info(reader)->value_count, 0);
    for (tess_dtype dtype = TESS_F32; dtype <= TESS_BOOL; dtype++) {
        const char *name = printed("model/%s", tess_dtype_name(dtype));
        assert_int_equal(tess_reader_find(reader, name)->dtype, dtype);
        assert_boxes_match_whole(reader, name);
    }
    const uint32_t nans[] = {0x7F800001, 0x7FC12345, 0xFFFFFFFF};
    assert_memory_equal(whole_tensor(reader, "model/nans", NULL), nans, sizeof nans);
    assert_true(*(float *)whole_tensor(reader, "model/scalar", NULL) == 2.5F);
    assert_string_equal(tess_shape_format(&tess_reader_find(reader, "model/empty")->shape).text,
                        "[0, 3]");
    assert_ok(tess_reader_verify(reader, "model/empty"));
}

static void a_rank_reads_only_its_own_part(void **state) {
    enum { N = 1024, RANKS = 8 };
    put_safetensors("w", "{'w':{'dtype':'F32','shape':[1024,1024],'data_offsets':[0,4194304]}} ",
                    0);
    float *all = scratch_memory(sizeof(float[N][N])), *mine = scratch_memory(sizeof(float[N][N]));
    for (int i = 0; i < N * N; i++) all[i] = (float)i;
    const int file = open("w", O_WRONLY | O_APPEND);
    assert_int_equal(write(file, all, sizeof(float[N][N])), sizeof(float[N][N]));
    close(file);
    for (int32_t dim = 0; dim < 2; dim++) {
        tess_reader *reader = open_checkpoint("w");
        const tess_layout layout = {.shape = TESS_SHAPE(N, N), .placements = {TESS_SHARD(dim)}};
        const tess_shape mesh = TESS_SHAPE(RANKS);
        const int64_t rank = 5;
        tess_piece piece = {mine};
        assert_ok(tess_layout_shard(&layout, &mesh, &rank, NULL, &piece.box, NULL));
        assert_ok(tess_reader_read(reader, "model/w", TESS_F32, &piece, 1));
        assert_int_equal(tess_reader_bytes_read(reader), sizeof(float[N][N]) / RANKS);
        const tess_box *box = &piece.box;
        for (int64_t i = 0; i < N * N / RANKS; i++) {
            const int64_t row = box->start[0] + i / box->size[1],
                          column = box->start[1] + i % box->size[1];
            assert_true(mine[i] == all[row * N + column]);
        }
    }
}

static void offsets_past_four_gibibytes_are_read(void **state) {
    const char *header =
        "{'w':{'dtype':'U8','shape':[5,1000000000],'data_offsets':[0,5000000000]}}";
    put_safetensors("w", header, 5000000000);
    const int file = open("w", O_WRONLY);
    assert_int_equal(pwrite(file, "mark", 4, 8 + (off_t)strlen(header) + 4999999996), 4);
    close(file);
    char found[5] = "";
    assert_ok(
        tess_reader_read_range(open_checkpoint("w"), "model/w", TESS_U8, 4999999996, 4, found));
    assert_string_equal(found, "mark");
}

#define EMPTY "{'dtype':'U8','shape':[0],'data_offsets':[0,0]}"

static void malformed_files_are_refused_with_the_cause(void **state) {
    static const struct {
        const char *header;
        int64_t payload_bytes;
        const char *cause;
    } cases[] = {
        {ONE("a"), 7, "truncated: 1 bytes are missing, from tensor 'a'"},
        {ONE("a"), 9, "stray bytes"},
        {"{'a':{'dtype':'U8','shape':[4],'data_offsets':[0,4]},'b':{'dtype':'U8','shape':[4],'data_"
         "offsets':[3,7]}}",
         7, "'a' and 'b' overlap"},
        {"{'a':{'dtype':'U8','shape':[4],'data_offsets':[2,6]}}", 6, "a gap of 2 bytes"},
        {"{'a':{'dtype':'F32','shape':[3],'data_offsets':[0,8]}}", 8, "takes 12 bytes"},
        {"{'a':{'dtype':'F32','shape':[-2],'data_offsets':[0,8]}}", 8, "integers from 0 up"},
        {"{'a':{'dtype':'F32','shape':[2.0],'data_offsets':[0,8]}}", 8, "integers from 0 up"},
        {"{'a':{'dtype':'U8','shape':[4294967296,4294967296],'data_offsets':[0,0]}}", 0,
         "tensor 'a'"},
        {"{'a':{'dtype':'U8','shape':[0],'data_offsets':[]}}", 0, "data_offsets"},
        {"{'a':{'shape':[2],'data_offsets':[0,8]}}", 8, "no \"dtype\""},
        {"{'a':" EMPTY ",'\\u0061':" EMPTY "}", 0, "duplicate tensor 'a'"},
        {"{'a':" EMPTY ",}", 0, "not valid JSON"},
        {"{'a':" EMPTY "} x", 0, "not valid JSON"},
        {"{'a':null}", 0, "tensor 'a'"},
        {"{'a':", 0, "not valid JSON"},
        {"{'__metadata__':{'k':1}}", 0, "'k' is not a string"},
        {"{'__metadata__':{'tessera':'{\\'aliases\\':{\\'x\\':\\'y\\'}}'}}", 0,
         "'x' is tied to 'y'"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        put_safetensors("file", cases[i].header, cases[i].payload_bytes);
        assert_refused("file", TESS_ERR_CORRUPT, cases[i].cause);
    }
}

static void a_tensor_beyond_us_blocks_only_itself(void **state) {
    static const char *const cases[][2] = {
        {"'U64','shape':[1,1,1,1,1,1,1,1,1]", "9 dimensions; the limit is 8"},
        {"'C64','shape':[1]", "cannot compute with complex64"},
        {"'F4','shape':[16,1]", "not whole bytes"},
        {"'I2','shape':[32]", "unsupported dtype I2"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        put_safetensors("file",
                        printed("{'a':{'dtype':%s,'data_offsets':[0,8]},"
                                "'b':{'dtype':'F32','shape':[1],'data_offsets':[8,12]}}",
                                cases[i][0]),
                        12);
        tess_reader *reader = open_checkpoint("file");
        assert_pattern(reader, "model/b", TESS_F32, "[1]");
        assert_null(tess_reader_find(reader, "model/a"));
        assert_int_equal(tess_reader_skipped(reader, 0)->status, TESS_ERR_UNSUPPORTED);
        assert_non_null(strstr(tess_reader_skipped(reader, 0)->reason, cases[i][1]));
    }
}

static void files_over_a_limit_are_refused(void **state) {
    put_safetensors("file", printed(ONE("%01100d"), 0), 8);
    assert_refused("file", TESS_ERR_CORRUPT, "the limit is 1024");
    enum { NESTED_BYTES = 3000000 };
    char *nested = scratch_memory(8 + NESTED_BYTES);
    memcpy(nested, &(int64_t){NESTED_BYTES}, 8);
    for (int i = 0; i < NESTED_BYTES; i++)
        nested[8 + i] = *(i < 6 ? &"{\"a\":["[i] : &"{},"[i % 3]);
    put_file("file", nested, 8 + NESTED_BYTES);
    assert_refused("file", TESS_ERR_CORRUPT, "so many items");
    put_file("file", "\0\0\0\0\0\1\0\0{}", 10);
    assert_refused("file", TESS_ERR_CORRUPT, "the limit is 100000000");
    put_file("file", "\x40\0\0\0\0\0\0\0{}", 10);
    assert_refused("file", TESS_ERR_CORRUPT, "truncated: the header takes 72 bytes");
}

static void common_mistakes_are_named(void **state) {
    assert_refused("absent", TESS_ERR_NOT_FOUND, "No such file");
    put_text("empty", "");
    assert_refused("empty", TESS_ERR_CORRUPT, "the file is empty");
    put_text("lfs/model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    assert_refused("lfs", TESS_ERR_CORRUPT, "Git LFS pointer");
    put_text("old/pytorch_model.bin", "PK\3\4 and so on");
    assert_refused("old", TESS_ERR_CORRUPT, "pytorch_model.bin: the zip archive");
    put_text("model.gguf", "GGUF and so on");
    assert_refused("model.gguf", TESS_ERR_UNSUPPORTED, "GGUF");
    put_text("bare/config.json", "{}");
    assert_refused("bare", TESS_ERR_NOT_FOUND, "no checkpoint here");
    put_text("series/step-10", "");
    assert_refused("series", TESS_ERR_NOT_FOUND, "such as step-10");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    tess_reader *reader = NULL;
    assert_int_not_equal(tess_reader_create("pipe", NULL, &reader), TESS_OK);
}

static void put_folder(const char *weight_map) {
    put_safetensors("m/model-00001-of-00002.safetensors", ONE("a"), 8);
    put_safetensors("m/model-00002-of-00002.safetensors", ONE("b"), 8);
    if (weight_map)
        put_text("m/model.safetensors.index.json",
                 json(printed("\xEF\xBB\xBF{\r\n'weight_map': %s}\r\n", weight_map)));
}

static void reads_a_hugging_face_folder_as_people_have_it(void **state) {
    put_folder("{'a': 'model-00001-of-00002.safetensors', 'b': 'link.safetensors'}");
    put_safetensors("blob", ONE("b"), 8);
    assert_int_equal(symlink("../blob", "m/link.safetensors"), 0);
    put_safetensors("m/consolidated.safetensors", ONE("other"), 8);
    put_file("m/config.json", "\xFF\xFE{\0}\0\r\0\n\0", 10);
    const char *paths[] = {"m", "m/", "m/model.safetensors.index.json"};
    for (int i = 0; i < 3; i++) {
        tess_reader *reader = open_checkpoint(paths[i]);
        assert_int_equal(tess_reader_info(reader)->tensor_count, 2);
        assert_string_equal(value_of(reader, "config", TESS_VALUE_STRING)->data, "{}\n");
        const tess_stored_box *boxes = NULL;
        int64_t count = 0;
        assert_ok(tess_reader_boxes(reader, "model/b", &boxes, &count));
        assert_int_equal(count, 1);
        assert_string_equal(boxes->file, "link.safetensors");
    }
}

static void an_incomplete_or_escaping_folder_is_refused(void **state) {
    put_folder(NULL);
    put_text("m/._model-00001-of-00002.safetensors", "a resource fork");
    assert_int_equal(tess_reader_info(open_checkpoint("m"))->tensor_count, 2);
    put_safetensors("m/model-00002-of-00002.safetensors", ONE("a"), 8);
    assert_refused("m", TESS_ERR_CORRUPT, "tensor 'a' is in both");
    assert_int_equal(unlink("m/model-00002-of-00002.safetensors"), 0);
    assert_refused("m", TESS_ERR_CORRUPT, "one of 2 files, but the folder has 1");
    put_folder("{'a': 'gone.safetensors'}");
    assert_refused("m", TESS_ERR_CORRUPT, "gone.safetensors");
    put_folder("{'c': 'model-00001-of-00002.safetensors'}");
    assert_refused("m", TESS_ERR_CORRUPT, "puts tensor 'c' in");
    put_safetensors("outside", ONE("a"), 8);
    put_folder("{'a': '../outside'}");
    assert_refused("m", TESS_ERR_CORRUPT, "../outside");
    put_folder("[]");
    assert_refused("m", TESS_ERR_CORRUPT, "no \"weight_map\"");
    put_folder("{,}");
    assert_refused("m", TESS_ERR_CORRUPT, "not valid JSON: line 2");
}

static void a_file_replaced_while_open_is_noticed(void **state) {
    put_folder(NULL);
    tess_reader *reader = open_checkpoint("m");
    put_safetensors("m/model-00001-of-00002.safetensors", ONE("longer"), 8);
    assert_error(tess_reader_verify(reader, "model/a"), TESS_ERR_CORRUPT, "changed while");
}

static void metadata_gives_values_and_ties(void **state) {
    put_safetensors("file",
                    "{'__metadata__':{'format':'pt','author':'me','head.weight':'w'},"
                    "'w':{'dtype':'U8','shape':[],'data_offsets':[0,1]}}",
                    1);
    tess_reader *reader = open_checkpoint("file");
    assert_int_equal(tess_reader_info(reader)->value_count, 1);
    assert_string_equal(value_of(reader, "metadata/author", TESS_VALUE_STRING)->data, "me");
    assert_string_equal(tess_reader_find(reader, "model/head.weight")->name, "model/w");
}

static void wrong_requests_are_refused(void **state) {
    put_safetensors("file", ONE("a"), 8);
    tess_reader *reader = open_checkpoint("file");
    float data[3];
    tess_piece piece = {data, {.ndim = 1, .start = {1}, .size = {2}, .stride = {1}}};
    assert_error(tess_reader_read(reader, "model/a", TESS_F32, &piece, 1), TESS_ERR_ARGUMENT,
                 "outside the shape [2]");
    assert_error(tess_reader_read(reader, "a", TESS_F32, &piece, 1), TESS_ERR_NOT_FOUND,
                 "no tensor 'a'");
    assert_error(tess_reader_read_range(reader, "model/a", TESS_F32, 0, 3, data), TESS_ERR_ARGUMENT,
                 "no 3 elements");
    assert_error(tess_reader_read_range(reader, "model/a", TESS_F32, 0, 2, NULL), TESS_ERR_ARGUMENT,
                 "no memory");
    assert_null(tess_reader_tensor(reader, 1));
    assert_null(tess_reader_value(reader, 0));
    const tess_reader_opts opts = TESS_READER_OPTS(.reserved = 1);
    assert_error(tess_reader_create("file", &opts, &reader), TESS_ERR_UNSUPPORTED, "reserved");
}

int run_safetensors_tests(void) {
    const struct CMUnitTest safetensors[] = {
        FOLDER_TEST(reads_what_the_reference_library_wrote),
        FOLDER_TEST(a_rank_reads_only_its_own_part),
        FOLDER_TEST(offsets_past_four_gibibytes_are_read),
        FOLDER_TEST(malformed_files_are_refused_with_the_cause),
        FOLDER_TEST(a_tensor_beyond_us_blocks_only_itself),
        FOLDER_TEST(files_over_a_limit_are_refused),
        FOLDER_TEST(common_mistakes_are_named),
        FOLDER_TEST(reads_a_hugging_face_folder_as_people_have_it),
        FOLDER_TEST(an_incomplete_or_escaping_folder_is_refused),
        FOLDER_TEST(a_file_replaced_while_open_is_noticed),
        FOLDER_TEST(metadata_gives_values_and_ties),
        FOLDER_TEST(wrong_requests_are_refused)};
    return cmocka_run_group_tests(safetensors, NULL, NULL);
}
