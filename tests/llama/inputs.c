/* Model folders, token files and command lines: as people have them, and wrong. */
#include "tests/llama/launch.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <tessera/files.h>
#include <unistd.h>

#define QUICK "--steps 2 --batch 2 --seq 9 "
#define TINY "--model tiny --data tiny/tokens.bin " QUICK

static run train_tiny_on(const char *data) {
    return train(TINY "--data %s", data);
}

enum { TOKENS = 40 };

/* The first tokens of `tiny`, each `width` bytes wide, after a header. */
static void write_tokens(const char *path, const void *header, size_t header_bytes, size_t width,
                         bool big_endian) {
    uint8_t data[1024 + 8 * TOKENS] = {0};
    const char *source = read_file("tiny/tokens.bin", NULL);
    memcpy(data, header, header_bytes);
    for (size_t i = 0; i < TOKENS; i++) {
        data[header_bytes + i * width + (big_endian ? width - 1 : 0)] = (uint8_t)source[4 * i];
    }
    write_file(path, data, header_bytes + TOKENS * width);
}

static void write_npy(const char *path, const char *type, const char *order, const char *shape) {
    char header[129] = "\x93NUMPY\x01\x00\x76\x00";
    snprintf(header + 10, 119, "%-117s\n",
             text_of("{'descr': '%s', 'fortran_order': %s, 'shape': %s, }", type, order, shape));
    write_tokens(path, header, 128, type[2] - '0', type[0] == '>');
}

static void write_llmc(const char *path, int32_t magic, int32_t count, size_t width) {
    const int32_t header[256] = {magic, width == 2 ? 1 : 7, count};
    write_tokens(path, header, sizeof header, width, false);
}

static void every_data_format_gives_the_same_steps(void **state) {
    const run raw = train_tiny_on("tiny/tokens.bin");
    write_llmc("gpt2.bin", 20240520, TOKENS, 2);
    write_llmc("llama3.bin", 20240801, TOKENS, 4);
    write_npy("u2.npy", "<u2", "False", "(40,)");
    write_npy("i8.npy", "<i8", "False", "(4, 10)");
    write_npy("u1.npy", "|u1", "True", "(40, 1)");
    write_npy("big-endian.data", ">i4", "False", "(40,)");
    write_tokens("bytes.txt", "", 0, 1, false);
    static const char *const files[] = {"gpt2.bin", "llama3.bin",      "u2.npy",   "i8.npy",
                                        "u1.npy",   "big-endian.data", "bytes.txt"};
    for (size_t i = 0; i < sizeof files / sizeof *files; i++) {
        const run r = train_tiny_on(files[i]);
        expect_same_steps(&r, &raw, 1, 2, 0);
    }
}

static void text_is_the_same_from_any_editor(void **state) {
    static const char clean[] = "caf\xC3\xA9 au lait\nand two\nmore lines of it\n";
    static const uint16_t wide[] = u"\uFEFFcaf\u00E9 au lait\r\nand two\r\nmore lines of it\r\n";
    uint32_t ids[sizeof clean - 1];
    for (size_t i = 0; i < sizeof clean - 1; i++) ids[i] = (uint8_t)clean[i];
    write_file("ids.bin", ids, sizeof ids);
    write_text("clean.txt", clean);
    write_text("README", clean);
    write_text("NOTEPAD.TXT", "\xEF\xBB\xBF"
                              "caf\xC3\xA9 au lait\r\nand two\r\nmore lines of it\r\n");
    write_file("wide.txt", wide, sizeof wide - 2);
    const run raw = train_tiny_on("ids.bin");
    static const char *const files[] = {"clean.txt", "README", "NOTEPAD.TXT", "wide.txt"};
    for (size_t i = 0; i < sizeof files / sizeof *files; i++) {
        const run r = train_tiny_on(files[i]);
        expect_same_steps(&r, &raw, 1, 2, 0);
    }
}

static void write_megatron(const char *prefix, uint8_t type, size_t width, int32_t last_size) {
    uint8_t index[34 + 2 * 12] = "MMIDIDX\0\0\1";
    const int32_t sizes[] = {30, last_size};
    const int64_t offsets[] = {0, 30 * (int64_t)width};
    index[17] = type;
    index[18] = 2;
    memcpy(index + 34, sizes, sizeof sizes);
    memcpy(index + 42, offsets, sizeof offsets);
    write_file(text_of("%s.idx", prefix), index, sizeof index);
    write_tokens(text_of("%s.bin", prefix), "", 0, width, false);
}

static void raw_ids_of_any_width_are_read_or_named(void **state) {
    static const char *const types[] = {"uint8", "uint16", "uint32", "int64"};
    const run usual = train(TINY);
    for (int i = 0; i < 4; i++) {
        write_tokens("ids.bin", "", 0, 1U << i, false);
        const char *flag = text_of("--data-format %s", types[i]);
        if (i != 2) expect_refusal(1, 1, flag, TINY "--data ids.bin");
        const run r = train(TINY "--data ids.bin %s", flag);
        expect_same_steps(&r, &usual, 1, 2, 0);
        assert_string_equal(r.err, "");
    }
    expect_contains(train(TINY "--data ids.bin --data-format uint16").err, "looks like raw int64");
    write_megatron("small", 8, 2, TOKENS - 30);
    write_megatron("large", 4, 4, TOKENS - 30);
    static const char *const pairs[] = {"small", "small.bin", "large.idx"};
    for (int i = 0; i < 3; i++) {
        const run r = train_tiny_on(pairs[i]);
        expect_same_steps(&r, &usual, 1, 2, 0);
    }
    write_megatron("cut", 8, 2, TOKENS - 29);
    expect_refusal(1, 1, "Megatron header counts 41 tokens, but it holds 40", TINY "--data cut");
}

/* Lines of five bytes put a block's end in every part of a character, and between CR and LF. */
static void long_text_is_converted_across_blocks(void **state) {
    enum { LINES = 70000 };
    static char dos[5 * LINES], clean[4 * LINES];
    for (size_t i = 0; i < LINES; i++) {
        const char last = (char)(0x80 + i % 61);
        memcpy(dos + 5 * i, (char[]){'\xE2', '\x82', last, '\r', '\n'}, 5);
        memcpy(clean + 4 * i, (char[]){'\xE2', '\x82', last, '\n'}, 4);
    }
    write_file("dos.txt", dos, sizeof dos);
    write_file("ids.bin", clean, sizeof clean);
    assert_int_equal(mkdir("small", 0777), 0);
    write_text("small/config.json",
               "{\"hidden_size\": 2, \"intermediate_size\": 2, \"vocab_size\": 256, "
               "\"num_hidden_layers\": 1, \"num_attention_heads\": 1}");
    const char *flags = "--model small --steps 2 --batch 5000 --seq 28";
    const run text = train("%s --data dos.txt", flags);
    const run ids = train("%s --data ids.bin --data-format uint8", flags);
    expect_same_steps(&text, &ids, 1, 2, 0);
}

static void what_is_not_utf8_trains_as_its_bytes(void **state) {
    static const char *const cases[][2] = {
        {"caf\xC3\xA9 au lait\r\nand caf\xC3", "not UTF-8 at byte 22"},
        {"caf\xE9 au lait\r\nand two more", "not UTF-8 at byte 3"},
        {"c\0a\0f\0e\0 \0a\0u\0 \0l\0a\0i\0t", "NUL near byte 1"}};
    for (int i = 0; i < 3; i++) {
        write_file("book.txt", cases[i][0], 23);
        const run r = train_tiny_on("book.txt"),
                  raw = train_tiny_on("book.txt --data-format uint8");
        expect_same_steps(&r, &raw, 1, 2, 0);
        expect_contains(r.err, cases[i][1]);
        expect_contains(r.err, "iconv");
    }
}

static void tables_and_archives_are_named(void **state) {
    static const char *const cases[][3] = {
        {"ids.jsonl", "{\"input_ids\": [1, 2]}\n", "JSONL"},
        {"ids", "\xEF\xBB\xBF{\"input_ids\": [1, 2]}\r\n", "JSONL"},
        {"TRAIN.CSV", "id,text\n1,a few words\n", "CSV"},
        {"table", "id;text\n1;a few words\n", "CSV"},
        {"numbers", "1 15043 3186 2\n", "list of numbers"},
        {"book.bin", "It was a dark and stormy night..", "--data-format text"},
        {"book.txt", "\x1F\x8B\x08 and what follows", "gzip"},
        {"train", "PAR1\x15 and what follows", "parquet"},
        {"ids.npy", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"}};
    derive_model("words", "tiny", "{\"vocab_size\": 300}", false);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_text(cases[i][0], cases[i][1]);
        expect_refusal(1, 1, cases[i][2], text_of(QUICK "--model words --data %s", cases[i][0]));
    }
    expect_contains(train_tiny_on("ids.jsonl").err, "warning: ids.jsonl: this is JSON");
    assert_string_equal(train_tiny_on("ids.jsonl --data-format text").err, "");
}

static void refuse_data(const char *path, const char *text) {
    expect_refusal(1, 1, text, text_of(TINY "--data %s", path));
}

static void bad_data_is_refused(void **state) {
    refuse_data("absent.bin", "absent.bin: No such file");
    refuse_data("tiny", "not a regular file");
    write_text("empty.txt", "");
    refuse_data("empty.txt", "holds 0 tokens");
    write_text("short.txt", "123456789");
    refuse_data("short.txt", "holds 9 tokens, but one sample of --seq 9 needs 10");
    write_file("odd.bin", read_file("tiny/tokens.bin", NULL), 4 * TOKENS + 1);
    refuse_data("odd.bin", "not a whole number of uint32");
    write_llmc("cut.bin", 20240520, TOKENS + 1, 2);
    refuse_data("cut.bin", "counts 41 tokens, but it holds 40");
    write_npy("real.npy", "<f4", "False", "(40,)");
    refuse_data("real.npy", "'<f4'");
    write_npy("columns.npy", "<u2", "True", "(4, 10)");
    refuse_data("columns.npy", "Fortran order");
    write_npy("huge.npy", "<u2", "False", "(4611686018427387904, 4)");
    refuse_data("huge.npy", "no valid shape");
    write_npy("negative.npy", "|i1", "False", "(40,)");
    refuse_data("negative.npy", "token -");
    write_tokens("plain.npy", "", 0, 4, false);
    refuse_data("plain.npy", "no .npy header");
    expect_refusal(1, 1, "--val-data: absent", TINY "--val-data absent");
}

static void a_token_outside_the_vocabulary_stops_every_rank(void **state) {
    uint32_t ids[TOKENS] = {[TOKENS - 1] = 256};
    write_file("ids.bin", ids, sizeof ids);
    expect_refusal(4, 1, "token 256 at position 39 is outside the model's vocabulary of 256",
                   TINY "--dp 2 --tp 2 --data ids.bin");
}

static void data_that_goes_bad_in_a_run_stops_every_rank(void **state) {
    write_tokens("ids.bin", "", 0, 4, false);
    run r = start(2, TINY "--dp 2 --data ids.bin --steps 1000000");
    await_output(&r, "loss");
    assert_int_equal(truncate("ids.bin", 3 * 9 * 4 + 4), 0);
    r = finish(r);
    assert_int_equal(r.exit_code, 1);
    assert_string_equal(r.err, "tessera-llama: rank 1: ids.bin: the file has become shorter\n");
}

static void expect_same_model(const char *newer, const char *older) {
    static int serial;
    const char *folders[] = {text_of("newer-%d", serial), text_of("older-%d", serial)};
    serial++;
    derive_model(folders[0], "tiny", newer, true);
    derive_model(folders[1], "tiny", older, true);
    const run a = train(TINY "--model %s", folders[0]), b = train(TINY "--model %s", folders[1]);
    expect_same_steps(&b, &a, 1, 2, 0);
}

#define LLAMA3_FIELDS                                                                              \
    "\"factor\": 8.0, \"low_freq_factor\": 1, \"high_freq_factor\": 4, "                           \
    "\"original_max_position_embeddings\": 64"

static void older_config_spellings_mean_the_same(void **state) {
    expect_same_model("{\"rope_parameters\": {\"rope_type\": \"default\", \"rope_theta\": 500.0}}",
                      "{\"rope_parameters\": null, \"rope_scaling\": null, \"rope_theta\": 500}");
    expect_same_model(
        "{\"rope_parameters\": {\"rope_type\": \"llama3\", \"rope_theta\": 500, " LLAMA3_FIELDS
        "}}",
        "{\"rope_theta\": 500, \"rope_parameters\": null, "
        "\"rope_scaling\": {\"rope_type\": \"llama3\", " LLAMA3_FIELDS "}}");
    expect_same_model("{\"rope_parameters\": {\"rope_type\": \"linear\", \"factor\": 2}}",
                      "{\"rope_scaling\": {\"type\": \"linear\", \"factor\": 2.0}}");
    expect_same_model(
        "{\"rope_parameters\": {\"rope_type\": \"llama3\", " LLAMA3_FIELDS "}}",
        "{\"rope_scaling\": {}, \"rope_parameters\": {\"rope_type\": \"llama3\", " LLAMA3_FIELDS
        ", \"original_max_position_embeddings\": 8}, \"original_max_position_embeddings\": 64}");

    derive_model("first", "tiny", "{}", true);
    write_text("first/config.json",
               "\xEF\xBB\xBF{\"architectures\": [\"LLaMAForCausalLM\"], \"hidden_size\": 64.0,\r\n"
               "\"intermediate_size\": 176, \"num_hidden_layers\": 2, \"vocab_size\": 256,\r\n"
               "\"num_attention_heads\": 4, \"num_key_value_heads\": 2,\r\n"
               "\"limits\": [NaN, -Infinity], \"_name_or_path\": \"caf\\udce9\",\r\n"
               "\"torch_dtype\": \"float16\", \"max_sequence_length\": 2048}\r\n");
    const run first = train(TINY "--model first/"), latest = train(TINY);
    expect_same_steps(&first, &latest, 1, 2, 0);
}

static void refuse_config(int ranks, const char *changes, const char *text) {
    static int serial;
    const char *folder = text_of("model-%d", serial++);
    derive_model(folder, "tiny", changes, true);
    expect_refusal(ranks, 1, text, text_of(TINY "--model %s --tp %d", folder, ranks));
}

static void bad_configs_are_refused(void **state) {
    static const char *const cases[][2] = {
        {"{\"model_type\": \"gpt2\"}", "\"model_type\" is \"gpt2\""},
        {"{\"architectures\": [\"LlamaForSequenceClassification\"]}", "\"architectures\""},
        {"{\"hidden_act\": \"relu\"}", "\"hidden_act\" is \"relu\""},
        {"{\"mlp_bias\": \"no\"}", "\"mlp_bias\" is \"no\""},
        {"{\"final_logit_softcapping\": 30.0}", "\"final_logit_softcapping\" is 30"},
        {"{\"model_type\": \"qwen3\", \"architectures\": null, \"layer_types\": "
         "[\"linear_attention\", \"full_attention\"]}",
         "\"layer_types\""},
        {"{\"rope_scaling\": {\"type\": \"longrope\", \"short_factor\": [1]}}", "\"short_factor\""},
        {"{\"attention_dropout\": 0.1}", "\"attention_dropout\" is 0.1"},
        {"{\"quantization_config\": {\"bits\": 4}}", "\"quantization_config\""},
        {"{\"rope_scaling\": {\"type\": \"dynamic\", \"factor\": 2}}", "\"type\" is \"dynamic\""},
        {"{\"rope_scaling\": {\"rope_type\": \"llama3\", \"factor\": 2}}", "\"low_freq_factor\""},
        {"{\"rope_parameters\": {\"rope_theta\": 500}, \"rope_scaling\": {\"type\": \"default\"}}",
         "of 500, but beside \"rope_scaling\" transformers takes 10000"},
        {"{\"rope_parameters\": {\"full_attention\": {\"rope_theta\": 500}}}", "by layer type"},
        {"{\"partial_rotary_factor\": 0.5}", "\"partial_rotary_factor\" is 0.5"},
        {"{\"vocab_size\": null}", "\"vocab_size\" is missing"},
        {"{\"hidden_size\": \"64\"}", "\"hidden_size\" is \"64\""},
        {"{\"hidden_size\": 1e30}", "\"hidden_size\""},
        {"{\"num_key_value_heads\": 3}", "\"num_key_value_heads\" is 3"},
        {"{\"head_dim\": 15}", "\"head_dim\" is 15"},
        {"{\"rms_norm_eps\": -1}", "\"rms_norm_eps\" is -1"},
        {"{\"pad_token_id\": 256}", "\"pad_token_id\" is 256"},
        {"{\"tie_word_embeddings\": \"yes\"}", "\"tie_word_embeddings\""},
        {"{\"num_hidden_layers\": 1}", "model.layers.1.input_layernorm.weight"},
        {"{\"intermediate_size\": 170}", "model.layers.0.mlp.down_proj.weight"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        refuse_config(1, cases[i][0], cases[i][1]);
    }
}

static void bad_folders_are_refused(void **state) {
    expect_refusal(1, 1, "absent/config.json", TINY "--model absent");
    derive_model("broken", "tiny", "{}", true);
    write_text("broken/config.json", "{\n\"hidden_size\": 64,\n");
    expect_refusal(1, 1, "broken/config.json: the config is not valid JSON: line 3",
                   TINY "--model broken");
    derive_model("pickled", "tiny", "{}", false);
    write_text("pickled/pytorch_model.bin", "PK");
    expect_refusal(1, 1, "pytorch_model.bin", TINY "--model pickled");
    derive_model("cut", "tiny", "{}", true);
    write_file("cut/model.safetensors", read_file("tiny/model.safetensors", NULL), 9000);
    expect_refusal(1, 1, "model.safetensors", TINY "--model cut");
    derive_model("partial", "three-kv-heads", "{}", true);
    assert_int_equal(unlink("partial/model-00002-of-00002.safetensors"), 0);
    expect_refusal(1, 1, "model-00002-of-00002", QUICK "--model partial --data scant/tokens.bin");
}

static void every_rank_stops_on_one_message(void **state) {
    refuse_config(2, "{\"attention_dropout\": 0.5}", "\"attention_dropout\" is 0.5");
    refuse_config(2, "{\"num_hidden_layers\": 3}", "model.layers.2.input_layernorm.weight");
    expect_refusal(3, 1, "--dp 2 x --tp 2 has 4 ranks, but the job has 3", TINY "--dp 2 --tp 2");
    expect_refusal(2, 2, "unknown option '--colour'", TINY "--dp 2 --colour 3");
}

static void wrong_usage_exits_with_2(void **state) {
    static const char *const cases[][2] = {
        {"", "--model is required"},
        {"--model tiny", "--data is required"},
        {TINY "extra", "unknown option 'extra'"},
        {TINY "--lr", "--lr needs a value"},
        {TINY "--save --json", "--save needs a value"},
        {TINY "--lr nan", "--lr takes a number"},
        {TINY "--batch 0", "--batch takes a whole number from 1"},
        {TINY "--steps 1e3", "--steps takes a whole number"},
        {TINY "--dtype=fp16", "--dtype takes f32|bf16|fp8, not 'fp16'"},
        {TINY "--recompute=no", "--recompute takes no value"},
        {TINY "--resume auto", "--resume auto needs --save"},
        {TINY "--save-every 2", "--save-every needs --save"},
        {TINY "--warmup 5 --decay-steps 5", "must be above --warmup"},
        {TINY "--accumulate 3", "--accumulate is above --batch"},
        {TINY "--batch 100000 --seq 100000", "above 2^31 tokens"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        expect_refusal(1, 2, cases[i][1], cases[i][0]);
    }
}

/* Copies the weights of `base`, with the tensor `from` also, or instead, under the name `to`. */
static void copy_weights(const char *path, const char *base, const char *from, const char *to,
                         bool instead) {
    static char data[1 << 17];
    tess_reader *reader = NULL;
    tess_writer *writer = NULL;
    const tess_writer_opts opts = TESS_WRITER_OPTS(.format = TESS_FORMAT_SAFETENSORS);
    assert_int_equal(tess_reader_create(base, NULL, &reader), TESS_OK);
    assert_int_equal(tess_writer_create(path, &opts, &writer), TESS_OK);
    const int64_t count = tess_reader_info(reader)->tensor_count;
    for (int64_t i = 0; i < 2 * (count + 1); i++) {
        const bool declaring = i <= count, renamed = i % (count + 1) == count;
        const tess_stored_tensor *t =
            renamed ? tess_reader_find(reader, from) : tess_reader_tensor(reader, i % (count + 1));
        const char *name = renamed ? to : t->name;
        const int64_t numel = tess_shape_numel(&t->shape);
        if (i == count + 1) assert_int_equal(tess_writer_begin(writer), TESS_OK);
        if (instead && strcmp(name, from) == 0) continue;
        assert_int_equal(tess_reader_read_range(reader, t->name, t->dtype, 0, numel, data),
                         TESS_OK);
        assert_int_equal(
            declaring ? tess_writer_add_tensor(writer, name, t->dtype, &(tess_layout){t->shape})
                      : tess_writer_append(writer, name, data, numel),
            TESS_OK);
    }
    assert_int_equal(tess_writer_publish(writer), TESS_OK);
    tess_writer_release(&writer);
    tess_reader_release(&reader);
}

static void tied_weights_and_old_buffers_may_be_stored_any_way(void **state) {
    static const char *const extras[] = {"model/lm_head.weight", "model/lm_head.weight",
                                         "model/model.layers.0.self_attn.rotary_emb.inv_freq"};
    const run usual = train(QUICK "--model uneven --data uneven/tokens.bin");
    for (int i = 0; i < 3; i++) {
        derive_model(text_of("%d", i), "uneven", "{}", false);
        copy_weights(text_of("%d/model.safetensors", i), "uneven",
                     "model/model.embed_tokens.weight", extras[i], i == 0);
        const run r = train(QUICK "--model %d --data uneven/tokens.bin", i);
        expect_same_steps(&r, &usual, 1, 2, 0);
    }
    const run staged = train(QUICK "--model 0 --data uneven/tokens.bin --pp 3");
    expect_same_steps(&staged, &usual, 1, 2, 1e-5);
}

/* The copy has the tensors alone, and so no position in the data. */
static void another_program_s_checkpoint_resumes(void **state) {
    const char *flags = QUICK "--model uneven --data uneven/tokens.bin";
    const run whole = train("%s --save run --save-every 1", flags);
    copy_weights("theirs.safetensors", "run/step-1", "model/model.embed_tokens.weight",
                 "model/lm_head.weight", false);
    const run rest = train("%s --pp 2 --resume theirs.safetensors", flags);
    expect_contains(rest.err, "is another program's");
    expect_same_steps(&rest, &whole, 2, 2, 1e-5);
}

static void other_weight_files_are_passed_over_and_an_adapter_is_mentioned(void **state) {
    derive_model("crowded", "tiny", "{}", true);
    write_text("crowded/consolidated.safetensors", "other names");
    write_text("crowded/pytorch_model.bin", "PK");
    write_text("crowded/adapter_model.safetensors", "low rank");
    write_text("crowded/adapter_config.json", "{}");
    const run crowded = train(TINY "--model crowded"), usual = train(TINY);
    expect_same_steps(&crowded, &usual, 1, 2, 0);
    expect_contains(crowded.err, "warning: the adapter in crowded is not applied");
    assert_string_equal(usual.err, "");
}

static void a_stored_head_that_differs_is_kept(void **state) {
    derive_model("tied", "tiny", "{\"tie_word_embeddings\": true}", true);
    const run first = train(TINY "--model tied --dp 2 --steps 1 --save run"), usual = train(TINY);
    const run second = train(TINY "--model tied --resume run");
    expect_contains(first.err, "keeps both and does not tie them");
    expect_same_steps(&first, &usual, 1, 1, 1e-5);
    expect_same_steps(&second, &usual, 2, 2, 1e-5);
}

static void weights_are_loaded_or_refused(void **state) {
    static const char *const cases[][2] = {
        {"model.pt", "PK\3\4"},
        {"last.ckpt", "PK\3\4"},
        {"best", "PK\3\4"},
        {"model.safetensors.part", "cut short"},
        {"model.safetensors", "version https://git-lfs.github.com/spec/v1\n"},
        {"__0_0.distcp", "without its .metadata"},
        {".cache/0a1b.incomplete", "cut short"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        derive_model(text_of("%zu", i), "tiny", "{}", false);
        assert_int_equal(mkdir(text_of("%zu/.cache", i), 0777), 0);
        write_text(text_of("%zu/%s", i, cases[i][0]), cases[i][1]);
        expect_refusal(1, 1, strchr(cases[i][0], '_') ? ".distcp" : cases[i][0],
                       text_of(TINY "--model %zu", i));
    }

    derive_model("renamed", "tiny", "{}", false);
    assert_int_equal(symlink("../tiny/model.safetensors", "renamed/final"), 0);
    const run renamed = train(TINY "--model renamed"), usual = train(TINY);
    expect_same_steps(&renamed, &usual, 1, 2, 0);
}

static void a_model_that_cannot_fit_is_refused(void **state) {
    derive_model("vast", "tiny", "{\"hidden_size\": 1048576, \"intermediate_size\": 4194304}",
                 false);
    expect_refusal(2, 1, "the model does not fit", TINY "--model vast --dp 2");
}

static void text_for_a_model_with_a_tokenizer_gets_a_warning(void **state) {
    derive_model("words", "tiny", "{\"vocab_size\": 300}", false);
    write_text("book.txt", "It was a dark and stormy night.");
    assert_null(strstr(train(TINY "--model words --data book.txt").err, "warning"));
    write_text("words/tokenizer.json", "{}");
    assert_null(strstr(train(TINY "--model words").err, "warning"));
    expect_contains(train(TINY "--model words --data book.txt").err,
                    "warning: book.txt is read as bytes");
}

static void random_weights_depend_on_the_seed_and_not_the_mesh(void **state) {
    derive_model("bare", "tiny", "{\"initializer_range\": 0.01}", false);
    const run one = train(TINY "--model bare"), four = train(TINY "--model bare --dp 2 --tp 2");
    expect_contains(one.err, "starting from random");
    assert_true(fabs(figure(&one, 1, "loss") - log(256)) < 0.1);
    expect_same_steps(&four, &one, 1, 2, 1e-5);
    const run reseeded = train(TINY "--model bare --seed 1");
    assert_true(figure(&reseeded, 1, "loss") != figure(&one, 1, "loss"));
}

int main(int argc, char **argv) {
    const struct CMUnitTest data[] = {RUN_TEST(every_data_format_gives_the_same_steps),
                                      RUN_TEST(text_is_the_same_from_any_editor),
                                      RUN_TEST(raw_ids_of_any_width_are_read_or_named),
                                      RUN_TEST(long_text_is_converted_across_blocks),
                                      RUN_TEST(what_is_not_utf8_trains_as_its_bytes),
                                      RUN_TEST(tables_and_archives_are_named),
                                      RUN_TEST(bad_data_is_refused),
                                      RUN_TEST(a_token_outside_the_vocabulary_stops_every_rank),
                                      RUN_TEST(data_that_goes_bad_in_a_run_stops_every_rank)};
    const struct CMUnitTest refusals[] = {
        RUN_TEST(bad_configs_are_refused), RUN_TEST(bad_folders_are_refused),
        RUN_TEST(every_rank_stops_on_one_message), RUN_TEST(wrong_usage_exits_with_2)};
    const struct CMUnitTest models[] = {
        RUN_TEST(older_config_spellings_mean_the_same),
        RUN_TEST(tied_weights_and_old_buffers_may_be_stored_any_way),
        RUN_TEST(another_program_s_checkpoint_resumes),
        RUN_TEST(other_weight_files_are_passed_over_and_an_adapter_is_mentioned),
        RUN_TEST(a_stored_head_that_differs_is_kept),
        RUN_TEST(weights_are_loaded_or_refused),
        RUN_TEST(a_model_that_cannot_fit_is_refused),
        RUN_TEST(text_for_a_model_with_a_tokenizer_gets_a_warning),
        RUN_TEST(random_weights_depend_on_the_seed_and_not_the_mesh)};
    const test_group groups[] = {TEST_GROUP("data", data), TEST_GROUP("refusals", refusals),
                                 TEST_GROUP("models", models)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
