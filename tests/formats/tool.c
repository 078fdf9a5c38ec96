/* The `tessera` command, run as a user runs it. */
#include "tests/formats/command.h"

#include <fcntl.h>
#include <jansson.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <termios.h>
#include <unistd.h>

static void assert_json(const char *text) {
    json_t *parsed = json_loads(text, 0, NULL);
    if (!parsed) fail_msg("not JSON:\n%s", text);
    json_decref(parsed);
}

/* Writes one vector "model/w", and the value "step". */
static void put_vector(const char *path, tess_dtype dtype, const void *data, int64_t numel,
                       int64_t step) {
    const tess_writer_opts opts = TESS_WRITER_OPTS(.format = TESS_FORMAT_FULL);
    const tess_layout layout = {.shape = TESS_SHAPE(numel)};
    const tess_value value = {.kind = TESS_VALUE_INT, .integer = step};
    tess_writer *writer = NULL;
    assert_ok(tess_writer_create(path, &opts, &writer));
    assert_ok(tess_writer_add_tensor(writer, "model/w", dtype, &layout));
    assert_ok(tess_writer_add_value(writer, "step", TESS_EVERY_RANK, &value));
    assert_ok(tess_writer_begin(writer));
    assert_ok(tess_writer_append(writer, "model/w", data, numel));
    assert_ok(tess_writer_publish(writer));
    tess_writer_release(&writer);
}

static void it_links_no_mpi_onednn_or_cuda(void **state) {
    const run r = await(launch("ldd", TOOL, -1), 0);
    assert_non_null(strstr(r.text, "libhdf5"));
    const char *banned[] = {"libmpi", "libdnnl", "libcuda", "libcublas", "libnccl", "libpython"};
    for (int i = 0; i < 6; i++) assert_null(strstr(r.text, banned[i]));
}

static void wrong_usage_exits_with_2(void **state) {
    TESSERA(0, "--help", "usage: tessera inspect");
    TESSERA(0, "convert -h", "--max-memory");
    TESSERA(0, "--version", printed("tessera %s\n", tess_version()));
    static const char *const cases[][2] = {
        {"", "name a command"},
        {"list x", "'list' is not a command"},
        {"diff a", "takes 2 paths, not 1"},
        {"verify a --force", "verify has no option --force"},
        {"convert a b", "needs --to"},
        {"convert a b --to full --no-sync --force", "could lose both"},
        {"convert a b --to", "--to needs a value"},
        {"convert a b --to=torch", "'torch' is not sharded"},
        {"convert a b --to full --dtype i32", "--dtype: 'i32'"},
        {"convert a b --to full --mesh dp=2", "--mesh needs --to sharded"},
        {"convert a b --to sharded --mesh 2x2", "such as dp=2,tp=2"},
        {"inspect a --max-memory lots", "not a size"},
        {"diff a b --atol -1", "from 0 up"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) TESSERA(2, cases[i][0], cases[i][1]);
    TESSERA(1, "inspect absent", "tessera: absent: No such file");
}

static void every_dtype_survives_every_format_bit_for_bit(void **state) {
    TESSERA(0, "convert @dtypes.safetensors sharded --to sharded --mesh dp=3,tp=2",
            "wrote 18 tensors");
    TESSERA(0, "convert sharded full.h5 --to full", "wrote 18 tensors");
    TESSERA(0, "convert full.h5 back.safetensors --to safetensors", "wrote 18 tensors");
    assert_same_bytes(FIXTURE("dtypes.safetensors"), "back.safetensors");
    TESSERA(0, "diff sharded back.safetensors", "18 identical, 0 close, 0 different");
}

static void a_dcp_checkpoint_converts_bit_for_bit(void **state) {
    tess_reader *gathered = open_checkpoint(FIXTURE("dcp_gathered.h5"));
    const char *formats[] = {"sharded", "full", "safetensors"};
    for (int i = 0; i < 3; i++) {
        TESSERA(0, printed("convert @dcp %s --to %s", formats[i], formats[i]), "wrote 16 tensors");
        assert_tensors_in(gathered, open_checkpoint(formats[i]));
        TESSERA(0, printed("diff @dcp %s", formats[i]), "0 close, 0 different");
    }
}

static void inspect_lists_and_draws(void **state) {
    put_text("plan.json", json("\xEF\xBB\xBF{'*': {'dp': {'dim': 0, 'granule': 1}},\r\n"
                               "'down.weight': {'dp': 0, 'tp': 1}}"));
    TESSERA(0, "convert @dcp s --to sharded --mesh dp=3,tp=2 --plan plan.json", "wrote");
    TESSERA(0, "inspect s", "s: sharded, 16 tensors", "saved by 6 ranks on the mesh dp=3 x tp=2",
            "f32      [6, 7]      168 B", "\nstep = 2\n");
    TESSERA(0, "inspect s --shards optim/down.weight/exp_avg", "f32 [7, 6] in 6 pieces",
            "rank 5: [6:7, 3:6] in ");
    assert_json(TESSERA(0, "inspect s --shards down.weight --json",
                        json("{'start': [3, 3], 'size': [3, 3], 'rank': 3"))
                    .text);
    assert_json(
        TESSERA(0, "inspect s --json", json("{'name': 'tp', 'size': 2}"),
                json("{'name': 'model/up.weight', 'dtype': 'f32', 'shape': [6, 7], 'bytes': 168"),
                json("{'name': 'step', 'kind': 'int', 'value': 2}"))
            .text);
    assert_json(TESSERA(0, "inspect @dcp_oddities --json --stats", json("'value': '00ff'"),
                        json("'min': null"), json("'dtype': 'complex64'"))
                    .text);
    TESSERA(0, "inspect @plain.h5", "tied: hard", "title = naïve");
    TESSERA(1, "inspect s --shards nothing", "no tensor 'nothing'");
}

static void inspect_counts_what_is_not_finite(void **state) {
    put_vector("v", TESS_F32, (float[]){NAN, -1.5F, INFINITY, NAN, 3}, 5, 0);
    assert_json(TESSERA(0, "inspect v --stats --json",
                        json("'min': -1.5, 'max': 'inf', 'nans': 2, 'infinities': 1"))
                    .text);
    TESSERA(0, "inspect v --stats", "-1.5           inf       2       1");
}

static void names_from_files_are_printed_escaped(void **state) {
    const char *header =
        "{'a\\u001b[2J\\n\\u009b\\u202eé':{'dtype':'U8','shape':[1],'data_offsets':[0,1]}}";
    put_safetensors("file", header, 1);
    TESSERA(0, "inspect file", "model/a\\x1b[2J\\n\\u009b\\u202eé");
    assert_json(
        TESSERA(0, "inspect file --json", "model/a\\u001B[2J\\n\\u009B\\u202E\\u00E9").text);
    put_safetensors("file", header, 0);
    TESSERA(1, "verify file", "truncated", "'a\\x1b[2J\\n");
}

static void verify_lists_every_damaged_tensor(void **state) {
    TESSERA(0, "convert @dcp full.h5 --to full", "wrote");
    TESSERA(0, "verify full.h5", "ok: 16 tensors");
    const char *names[] = {"model/up.weight", "optim/down.weight/exp_avg"};
    tess_reader *source = open_checkpoint(FIXTURE("dcp"));
    for (int i = 0; i < 2; i++)
        assert_true(
            flip_bit_at("full.h5", whole_tensor(source, names[i], NULL), 42 * sizeof(float)));
    TESSERA(1, "verify full.h5",
            "damaged: model/up.weight: ", "damaged: optim/down.weight/exp_avg: ", "in 2 places");
    assert_json(TESSERA(1, "verify full.h5 --json", names[0], names[1], json("'ok': false")).text);
    TESSERA(1, "convert full.h5 out --to sharded", "model/up.weight");
    assert_string_equal(names_in("."), "full.h5 ");
    TESSERA(0, "convert full.h5 out --to sharded --no-checksums", "wrote");
    TESSERA(1, "diff out @dcp", "different: model/up.weight: largest", "2 different");

    copy_folder(FIXTURE("dcp"), "d");
    assert_int_equal(unlink("d/__3_0.distcp"), 0);
    TESSERA(1, "verify d",
            "damaged: model/up.weight: ", "damaged: model/down.weight: ", "__3_0.distcp");
}

static void diff_compares_a_tied_name_that_one_side_lacks(void **state) {
    const tess_writer_opts opts = TESS_WRITER_OPTS(.format = TESS_FORMAT_FULL);
    tess_writer *writer;
    assert_ok(tess_writer_create("tied", &opts, &writer));
    assert_ok(tess_writer_add_tensor(writer, "model/w", TESS_F32, &(tess_layout){TESS_SHAPE(2)}));
    assert_ok(tess_writer_add_alias(writer, "model/head", "model/w"));
    assert_ok(tess_writer_begin(writer));
    assert_ok(tess_writer_append(writer, "model/w", (float[]){1, 2}, 2));
    assert_ok(tess_writer_publish(writer));
    tess_writer_release(&writer);
    put_vector("same", TESS_F32, (float[]){1, 2}, 2, 7);
    put_vector("other", TESS_F32, (float[]){1, 5}, 2, 7);
    TESSERA(0, "diff tied same --include model/head", "1 identical");
    TESSERA(1, "diff tied other --include model/head", "model/head: largest difference 3");
    TESSERA(1, "diff other tied --include model/head", "model/head: largest difference 3");
}

static void diff_reports_the_largest_difference(void **state) {
    put_vector("a", TESS_F32, (float[]){1, 100, NAN, 0}, 4, 7);
    put_vector("b", TESS_F32, (float[]){1.25F, 101, NAN, -0.0F}, 4, 7);
    TESSERA(1, "diff a b",
            "different: model/w: largest difference 1 at [1]; 3 of 4 elements differ");
    TESSERA(1, "diff a b --atol 0.5", "1 beyond the tolerance");
    TESSERA(0, "diff a b --atol 0.25 --rtol 0.01", "close: model/w: largest difference 1 at [1]");
    assert_json(TESSERA(1, "diff a b --json",
                        json("'unequal': 3, 'beyond_tolerance': 3, 'largest_difference': 1"))
                    .text);
    put_vector("nan", TESS_F32, (float[]){NAN, 100, NAN, 0}, 4, 7);
    TESSERA(1, "diff a nan --atol 1e30", "largest difference inf at [0]");
    put_vector("wide", TESS_F64, (double[]){1, 100, NAN, 0}, 4, 8);
    TESSERA(1, "diff a wide", "types f32 and f64; equal values", "different: step: values 7 and 8");
    TESSERA(0, "diff a wide --atol 0 --ignore-values", "0 different");
    put_vector("big", TESS_I64, (int64_t[]){INT64_MAX}, 1, 7);
    put_vector("near", TESS_I64, (int64_t[]){INT64_MAX - 1}, 1, 7);
    TESSERA(1, "diff big near --atol 0.5", "largest difference 1 at [0]");
    TESSERA(1, "diff a big", "shapes [4] and [1]");
    TESSERA(1, "diff @dcp_safetensors @dcp", "different: optim/gain/step: only in ");
    TESSERA(0, "diff @dcp_safetensors @dcp --only model", "4 identical");
}

static void opaque_types_are_copied_where_they_fit(void **state) {
    TESSERA(0, "inspect @opaque.safetensors --stats", "float8_e8m0fnu", "float4_e2m1fn_x2");
    TESSERA(0, "convert @opaque.safetensors d --to dcp --dtype f32", "wrote 6 tensors");
    TESSERA(0, "convert d back.safetensors --to safetensors", "wrote 6 tensors");
    assert_same_bytes("back.safetensors", FIXTURE("opaque.safetensors"));
    TESSERA(0, "diff d @opaque.safetensors", "6 identical");
    TESSERA(1, "convert d s --to sharded", "cannot hold 'model/complex64'", "--exclude");
    TESSERA(0, "convert d s --to sharded --include plain", "wrote 1 tensor");
    TESSERA(0, "convert d t --to dcp --transpose *e8m0*", "wrote");
    TESSERA(0, "inspect t --json", json("'dtype': 'float8_e8m0fnu', 'shape': [8, 3]"));
    TESSERA(1, "convert d u --to dcp --transpose float4*", "only copied whole");
    TESSERA(0, "convert @keras.h5 k --to safetensors --exclude unlabelled", "wrote 2 tensors");
    assert_pattern(open_checkpoint("k"), "layers/dense/vars/0", TESS_BF16, "[3, 4]");
}

static void a_choice_between_two_models_is_never_silent(void **state) {
    TESSERA(0, "convert @torch.pt a --to full --only model", "taking 'model/', not 'ema/model/'");
    TESSERA(0, "convert @torch.pt two --to dcp --include *weight --rename model/=train/model/",
            "wrote");
    TESSERA(1, "convert two b --to full --only model", "'ema/model/' and 'train/model/'");
    TESSERA(0, "convert two b --to full --only train/model --rename train/model/=model/", "wrote");
    assert_pattern(open_checkpoint("b"), "model/embed.weight", TESS_F32, "[9, 13]");
}

static void casting_leaves_integers_and_step_counts_alone(void **state) {
    TESSERA(1, "convert @dcp_oddities cast --to full --dtype bf16", "cannot hold 'model/complex'",
            "--exclude");
    TESSERA(0, "convert @dcp_oddities cast --to full --dtype bf16 --exclude complex", "wrote");
    tess_reader *reader = open_checkpoint("cast");
    for (tess_dtype dtype = TESS_F32; dtype <= TESS_BOOL; dtype++) {
        if (dtype == TESS_F8_E5M2) continue; /* it held the pattern's 9 as 8 */
        assert_pattern(reader, printed("model/%s", tess_dtype_name(dtype)),
                       tess_dtype_is_float(dtype) ? TESS_BF16 : dtype, "[3, 4]");
    }
    TESSERA(0, "convert @dcp half --to full --dtype float16", "wrote");
    reader = open_checkpoint("half");
    assert_int_equal(tess_reader_find(reader, "optim/gain/exp_avg")->dtype, TESS_F16);
    assert_int_equal(tess_reader_find(reader, "optim/gain/step")->dtype, TESS_F32);
}

static void filters_and_renames_choose_the_names(void **state) {
    TESSERA(0,
            "convert @dcp a --to full --include *.weight --exclude norm* --rename up.=mlp.up. "
            "--rename model/down=x",
            "wrote 2 tensors");
    tess_reader *reader = open_checkpoint("a");
    assert_string_equal(tess_reader_tensor(reader, 0)->name, "model/mlp.up.weight");
    assert_string_equal(tess_reader_tensor(reader, 1)->name, "x.weight");
    assert_int_equal(tess_reader_info(reader)->value_count, 0);
    TESSERA(0,
            "convert @plain.h5 b --to full --include hard --include big_endian/[fs][4o]* --rename "
            "=model/",
            "wrote 2 tensors");
    reader = open_checkpoint("b");
    assert_pattern(reader, "model/hard", TESS_F32, "[9, 13]");
    assert_string_equal(tess_reader_find(reader, "model/big_endian/soft")->name,
                        "model/big_endian/f4");
    TESSERA(1, "convert @dcp c --to full --include tpyo", "--include 'tpyo' matches no name");
    TESSERA(1, "convert @dcp c --to full --rename tpyo=x", "--rename 'tpyo=x' matches no name");
    TESSERA(1, "convert @dcp c --to full --rename up=down", "two tensors are named");
    put_text("plan", json("{'tpyo': {'dp': 0}}"));
    TESSERA(1, "convert @dcp c --to sharded --mesh dp=2 --plan plan",
            "rule 'tpyo' applies to no tensor");
    TESSERA(1, "convert @dcp c --to sharded --mesh x=2 --plan plan", "--mesh has no axis 'dp'");
    assert_string_equal(names_in("."), "a b plan ");
}

static void an_export_has_its_config_and_tokenizer(void **state) {
    TESSERA(0, "convert @dcp bare --to safetensors --only model",
            "warning: the source has no config");
    assert_string_equal(names_in("bare"), "model.safetensors ");
    put_text("original/config.json", json("\xEF\xBB\xBF{'torch_dtype': 'float32'}\r\n"));
    put_text("original/tokenizer.json", "tokens");
    put_text("original/notes.md", "");
    TESSERA(0,
            "convert @dcp export --to safetensors --only model --config original --dtype bf16 "
            "--max-file-size 100",
            "wrote 4 tensors");
    assert_string_equal(
        names_in("export"),
        "config.json model-00001-of-00002.safetensors model-00002-of-00002.safetensors "
        "model.safetensors.index.json notes.md tokenizer.json ");
    assert_string_equal(file_bytes("export/config.json", NULL),
                        json("{'torch_dtype': 'bfloat16'}\n"));
    TESSERA(0, "convert export again --to safetensors --only model", "wrote");
    assert_string_equal(names_in("again"),
                        "config.json model.safetensors notes.md tokenizer.json ");
    assert_same_bytes("original/tokenizer.json", "again/tokenizer.json");
    TESSERA(1, "convert @dcp same --to safetensors --dtype source", "needs the original model");
    TESSERA(0, "convert export wide.h5 --to full --dtype f32", "wrote");
    TESSERA(0, "convert wide.h5 by_config --to safetensors --dtype source", "wrote");
    put_text("export/config.json", json("{'dtype': 'float16'}"));
    TESSERA(0, "convert wide.h5 by_weights --to safetensors --dtype source --config export",
            "wrote");
    TESSERA(0, "diff again by_config", "0 different");
    assert_same_bytes("again/model.safetensors", "by_weights/model.safetensors");
    put_text("original/config.json", "{,}");
    TESSERA(1, "convert @dcp broken --to safetensors --config original",
            "the config is not valid JSON");
}

static void overwriting_takes_force_and_never_the_source(void **state) {
    TESSERA(0, "convert @dcp out --to sharded", "wrote");
    TESSERA(1, "convert @dtypes.safetensors out --to sharded",
            "out already exists; --force replaces it");
    TESSERA(1, "convert out/index.h5 ./out/ --to safetensors --force", "would destroy the source");
    TESSERA(1, "convert out out/index.h5 --to full --force", "part of a sharded checkpoint");
    TESSERA(0, "diff out @dcp", "0 different");
    TESSERA(0, "convert @dtypes.safetensors out --to safetensors --force", "wrote");
    TESSERA(1, "convert out out/model.safetensors --to safetensors --dtype f16 --force",
            "would destroy the source");
    TESSERA(0, "diff out @dtypes.safetensors", "0 different");
    TESSERA(0, "convert @dcp_safetensors out --to sharded --force", "wrote");
    assert_null(strstr(names_in("out"), "safetensors"));
    TESSERA(0, "diff out @dcp_safetensors", "4 identical");
    TESSERA(0, "index out", "has its virtual datasets already");
    TESSERA(1, "index @dcp", "dcp");
    assert_string_equal(names_in("."), "out ");
    TESSERA(1, "convert @dcp out --to sharded --no-sync", "already exists");
    TESSERA(0, "convert out quick --to safetensors --no-sync", "wrote");
    TESSERA(0, "diff out quick", "4 identical");
}

#define LARGE "{'w':{'dtype':'F32','shape':[2,8388608],'data_offsets':[0,67108864]}}"

static void a_tensor_larger_than_the_memory_limit_streams(void **state) {
    if (SANITIZED) skip(); /* a sanitizer's own memory would count */
    put_safetensors("large", LARGE, 64 << 20);
    const char *commands[] = {"convert large s --to sharded --mesh dp=2",
                              "convert s f --to safetensors --dtype bf16", "diff s f --atol 0",
                              "verify s", "inspect f --stats"};
    for (int i = 0; i < 5; i++) {
        assert_in_range(TESSERA(0, printed("%s --max-memory 40MiB", commands[i]), "").peak_bytes, 1,
                        40 << 20);
    }
    TESSERA(1, "convert large t --to full --max-memory 8MiB",
            "--max-memory 8.0 MiB is too little: this needs");
    assert_string_equal(names_in("."), "f large s ");
}

static void a_failed_write_leaves_nothing(void **state) {
    put_safetensors("large", LARGE, 64 << 20);
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    const struct rlimit small = {1 << 20, before.rlim_max};
    const char *formats[] = {"sharded", "full", "safetensors"};
    for (int i = 0; i < 3; i++) {
        setrlimit(RLIMIT_FSIZE, &small);
        const run started = launch(TOOL, printed("convert large out --to %s", formats[i]), -1);
        setrlimit(RLIMIT_FSIZE, &before);
        assert_non_null(strstr(await(started, 1).text, "File too large"));
        assert_string_equal(names_in("."), "large ");
    }
}

/* The terminal is stopped, so the tool blocks on its first line of progress until it is signalled.
 */
static void progress_shows_on_a_terminal_and_a_signal_leaves_nothing(void **state) {
    put_safetensors("large", LARGE, 64 << 20);
    const int master = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (master < 0 || unlockpt(master) != 0) skip();
    const int terminal = open(ptsname(master), O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (tcflow(terminal, TCOOFF) != 0) skip();
    const run started = launch(TOOL, "convert large out.safetensors --to safetensors", terminal);
    for (int i = 0; i < 3000 && strcmp(names_in("."), "large ") == 0; i++) usleep(10000);
    assert_int_equal(kill(started.process, SIGTERM), 0);
    assert_int_equal(tcflow(terminal, TCOON), 0);
    await(started, 1);
    assert_string_equal(names_in("."), "large ");
    await(launch(TOOL, "verify large", terminal), 0);
    close(terminal);
    char shown[4096] = "";
    for (ssize_t got, total = 0;
         (got = read(master, shown + total, sizeof shown - 1 - (size_t)total)) > 0;)
        total += got;
    close(master);
    assert_non_null(strstr(shown, " of 64.0 MiB"));
    assert_non_null(strstr(shown, "interrupted; nothing was written"));
    assert_null(strchr(TESSERA(0, "verify large", "ok").text, '\r'));
}

int main(void) {
    const struct CMUnitTest tool[] = {
        FOLDER_TEST(it_links_no_mpi_onednn_or_cuda),
        FOLDER_TEST(wrong_usage_exits_with_2),
        FOLDER_TEST(every_dtype_survives_every_format_bit_for_bit),
        FOLDER_TEST(a_dcp_checkpoint_converts_bit_for_bit),
        FOLDER_TEST(inspect_lists_and_draws),
        FOLDER_TEST(inspect_counts_what_is_not_finite),
        FOLDER_TEST(names_from_files_are_printed_escaped),
        FOLDER_TEST(verify_lists_every_damaged_tensor),
        FOLDER_TEST(diff_reports_the_largest_difference),
        FOLDER_TEST(diff_compares_a_tied_name_that_one_side_lacks),
        FOLDER_TEST(opaque_types_are_copied_where_they_fit),
        FOLDER_TEST(a_choice_between_two_models_is_never_silent),
        FOLDER_TEST(casting_leaves_integers_and_step_counts_alone),
        FOLDER_TEST(filters_and_renames_choose_the_names),
        FOLDER_TEST(an_export_has_its_config_and_tokenizer),
        FOLDER_TEST(overwriting_takes_force_and_never_the_source),
        FOLDER_TEST(a_tensor_larger_than_the_memory_limit_streams),
        FOLDER_TEST(a_failed_write_leaves_nothing),
        FOLDER_TEST(progress_shows_on_a_terminal_and_a_signal_leaves_nothing)};
    return cmocka_run_group_tests(tool, NULL, NULL);
}
