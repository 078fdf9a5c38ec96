/* What `tessera convert` makes of a model means what went in, or the tool says so. */
#include "tests/formats/command.h"

#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* Element i is `first` + i % `period`. With `tied_to` it is only another name. */
typedef struct spec {
    const char *name;
    tess_shape shape;
    double first;
    int64_t period; /* 0: none */
    tess_dtype dtype;
    const char *tied_to;
} spec;

#define PUT(path, config, ...) put_model(path, config, 0, (const spec[]){__VA_ARGS__, {0}})
#define PUT_LORA(path, config, fingerprint, ...)                                                   \
    put_model(path, config, fingerprint, (const spec[]){__VA_ARGS__, {0}})
#define S TESS_SHAPE

static double element(const spec *s, int64_t i) {
    return s->first + (double)(s->period ? i % s->period : i);
}

/* A Hugging Face folder, or with a fingerprint a checkpoint of adapters whose alpha is 6. */
static void put_model(const char *path, const char *config, int64_t fingerprint,
                      const spec *specs) {
    const tess_writer_opts opts =
        TESS_WRITER_OPTS(.format = fingerprint ? TESS_FORMAT_SHARDED : TESS_FORMAT_SAFETENSORS,
                         .overwrite = 1);
    tess_writer *w = NULL;
    assert_ok(tess_writer_create(path, &opts, &w));
    for (const spec *s = specs; s->name; s++) {
        const tess_layout layout = {.shape = s->shape};
        assert_ok(s->tied_to ? tess_writer_add_alias(w, s->name, s->tied_to)
                             : tess_writer_add_tensor(w, s->name, s->dtype ? s->dtype : TESS_F32,
                                                      &layout));
    }
    const tess_value values[] = {
        {TESS_VALUE_STRING, .data = json(config), .bytes = (int64_t)strlen(config)},
        {TESS_VALUE_INT, .integer = fingerprint},
        {TESS_VALUE_FLOAT, .real = 6},
        {TESS_VALUE_STRING, .data = "base", .bytes = 4}};
    const char *names[] = {"config", "base_fingerprint", "lora_alpha", "base"};
    for (int i = 0; i < (fingerprint ? 4 : 1); i++)
        assert_ok(tess_writer_add_value(w, names[i], TESS_EVERY_RANK, &values[i]));
    assert_ok(tess_writer_begin(w));
    for (const spec *s = specs; s->name; s++) {
        const int64_t numel = s->tied_to ? 0 : tess_shape_numel(&s->shape);
        double *wide = scratch_memory((size_t)numel * 16 + 1);
        for (int64_t i = 0; i < numel; i++) wide[i] = element(s, i);
        assert_ok(
            tess_host_cast(wide + numel, s->dtype ? s->dtype : TESS_F32, wide, TESS_F64, numel));
        assert_ok(tess_writer_append(w, s->name, wide + numel, numel));
    }
    assert_ok(tess_writer_publish(w));
    tess_writer_release(&w);
}

static const float *floats(const char *path, const char *name, const char *shape) {
    tess_reader *reader = open_checkpoint(path);
    const tess_stored_tensor *tensor = tess_reader_find(reader, name);
    assert_non_null(tensor);
    assert_string_equal(tess_shape_format(&tensor->shape).text, shape);
    const int64_t numel = tess_shape_numel(&tensor->shape);
    float *data = scratch_memory((size_t)numel * sizeof *data);
    assert_ok(tess_reader_read_range(reader, name, TESS_F32, 0, numel, data));
    return data;
}

#define ASSERT_HOLDS(path, name, shape, ...)                                                       \
    assert_memory_equal(floats(path, name, shape), ((const float[]){__VA_ARGS__}),                 \
                        sizeof((const float[]){__VA_ARGS__}))

static void tensors_split_join_and_transpose_with_their_optimizer_state(void **state) {
    PUT("in", "{}", {"model/a.qkv.weight", S(8, 2)}, {"model/a.qkv.bias", S(8)},
        {"model/a.xqkv.bias", S(1)}, {"optim/a.qkv.weight/exp_avg", S(8, 2), 100},
        {"optim/a.qkv.weight/step", {0}, 7});
    TESSERA(0, "convert in apart --to sharded --mesh dp=2 --split qkv=q:2,k,v", "wrote 13 tensors");
    ASSERT_HOLDS("apart", "model/a.k.weight", "[2, 2]", 8, 9, 10, 11);
    ASSERT_HOLDS("apart", "model/a.q.bias", "[4]", 0, 1, 2, 3);
    ASSERT_HOLDS("apart", "optim/a.v.weight/exp_avg", "[2, 2]", 112, 113, 114, 115);
    ASSERT_HOLDS("apart", "optim/a.v.weight/step", "[]", 7);
    TESSERA(0, "convert apart again --to full --join q,k,v=qkv", "wrote 5 tensors");
    TESSERA(0, "diff in again", "0 different");
    /* Megatron interleaves the parts by KV head. */
    TESSERA(0, "convert in heads --to full --split *.qkv.*=*.q.*:2,*.k.*,*.v.*@0/2", "wrote");
    ASSERT_HOLDS("heads", "model/a.q.bias", "[4]", 0, 1, 4, 5);
    ASSERT_HOLDS("heads", "model/a.v.weight", "[2, 2]", 6, 7, 14, 15);
    TESSERA(0, "convert heads again --to full --force --join q,k,v=qkv@0/2", "wrote");
    TESSERA(0, "diff in again", "0 different");
    TESSERA(0, "convert in turned --to full --transpose *.weight --split qkv=x,y@-1 --dtype bf16",
            "wrote");
    ASSERT_HOLDS("turned", "model/a.y.weight", "[2, 4]", 8, 10, 12, 14, 9, 11, 13, 15);
    ASSERT_HOLDS("turned", "optim/a.x.weight/exp_avg", "[2, 4]", 100, 102, 104, 106, 101);
    assert_int_equal(tess_reader_find(open_checkpoint("turned"), "optim/a.x.weight/step")->dtype,
                     TESS_F32);

    TESSERA(1, "convert in out --to full --split qkv=q,k,v", "does not divide into 3 shares");
    TESSERA(1, "convert in out --to full --split qkv=q,k@1", "has no dimension 1");
    TESSERA(1, "convert in out --to full --split kv=k,v", "--split 'kv=k,v' matches no name");
    TESSERA(1, "convert in out --to full --transpose *.bias", "matches no name");
    TESSERA(1, "convert apart out --to full --join q,k,v=qkv --exclude *.q.bias",
            "but no 'model/a.q.bias'");
    TESSERA(1, "convert apart out --to full --join q.weight,k.weight=w@1", "[2, 2], but", "[4, 2]");
    const char *malformed[] = {"a",       "a=b",       "a=b,",   "a=b:0,c",
                               "a=b,c@x", "a=b,c@0/0", "*a=b,c", "a=b=c,d"};
    for (size_t i = 0; i < sizeof malformed / sizeof *malformed; i++)
        TESSERA(2, printed("convert in out --to full --split %s", malformed[i]), "is not a rule");
}

static void large_tensors_are_transposed_in_strips(void **state) {
    PUT("in", "{}", {"model/w", S(3, 301, 517)});
    TESSERA(0, "convert in out --to full --transpose w", "wrote");
    const float *turned = floats("out", "model/w", "[3, 517, 301]");
    for (int i = 0; i < 3 * 517 * 301; i++) {
        const int matrix = i / (517 * 301), column = i / 301 % 517, row = i % 301;
        assert_int_equal((int)turned[i], (matrix * 301 + row) * 517 + column);
    }
}

static void a_tie_lasts_only_while_both_names_are_treated_alike(void **state) {
    PUT("in", "{}", {"model/e", S(2, 3)}, {"model/h", .tied_to = "model/e"});
    TESSERA(0, "convert in both --to full --transpose *", "wrote 1 tensor");
    TESSERA(0, "convert in one --to full --transpose h", "wrote 2 tensors");
    ASSERT_HOLDS("one", "model/e", "[2, 3]", 0, 1, 2, 3, 4, 5);
    ASSERT_HOLDS("one", "model/h", "[3, 2]", 0, 3, 1, 4, 2, 5);
}

static void wrappers_are_dropped_anywhere_and_prefixes_only_in_front(void **state) {
    PUT("in", "{}", {"model/_orig_mod.model.0._orig_mod._checkpoint_wrapped_module.w", S(1), 1},
        {"model/model.my_orig_mod.model.fc1.w", S(1), 2}, {"optim/x._orig_mod.w/exp_avg", S(1), 3});
    TESSERA(0,
            "convert in out --to full --rename _orig_mod.= --rename _checkpoint_wrapped_module.= "
            "--rename model.= --rename *fc1.=up.",
            "wrote 3");
    ASSERT_HOLDS("out", "model/model.0.w", "[1]", 1);
    ASSERT_HOLDS("out", "model/my_orig_mod.model.up.w", "[1]", 2);
    ASSERT_HOLDS("out", "optim/x.w/exp_avg", "[1]", 3);
}

static void a_cast_reports_the_finite_values_that_it_loses(void **state) {
    PUT("in", "{}", {"model/w", S(9000), 56523}, {"model/inf", S(3), INFINITY}, {"model/ok", S(3)},
        {"model/wide", S(1), 1e300, .dtype = TESS_F64}, {"model/edge", S(1), 3.4e38});
    const run r = TESSERA(0, "convert in f16 --to full --dtype f16",
                          "'model/w': 3 finite values too large for f16");
    assert_null(strstr(r.text, "model/inf"));
    assert_null(strstr(r.text, "model/ok"));
    TESSERA(0, "convert in e4m3 --to full --dtype f8_e4m3", "9000 finite values", "became NaN");
    TESSERA(0, "convert in e5m2 --to full --dtype f8_e5m2", "'model/w': 4083 finite");
    TESSERA(0, "convert in bf16 --to full --dtype bf16", "'model/edge': 1 finite");
    TESSERA(0, "convert in f32 --to full --dtype f32", "'model/wide': 1 finite");
}

#define FP8(more) "{'eps': 1e-05, 'quantization_config': {'quant_method': 'fp8'" more "}}"

static void casting_a_quantised_model_applies_its_scales_or_refuses(void **state) {
    PUT("in", FP8(", 'weight_block_size': [2, 4]"), {"model/a.weight", S(3, 6), 1, 1, TESS_F8_E4M3},
        {"model/a.weight_scale_inv", S(2, 2), 1}, {"model/a.input_scale", {0}},
        {"model/b.weight", S(2, 2), -1, .dtype = TESS_I8}, {"model/b.weight_scale", S(2), 2},
        {"model/experts", S(2, 1, 2), 1, .dtype = TESS_F8_E5M2},
        {"model/experts_scale_inv", S(2, 1, 1), 2}, {"model/norm.weight", S(2), 5},
        {"model/norm.scale", S(1), 5});
    TESSERA(0, "convert in out --to safetensors --dtype bf16", "wrote 5 tensors");
    ASSERT_HOLDS("out", "model/a.weight", "[3, 6]", 1, 1, 1, 1, 2, 2, 1, 1, 1, 1, 2, 2, 3, 3, 3, 3,
                 4, 4);
    ASSERT_HOLDS("out", "model/b.weight", "[2, 2]", -2, 0, 3, 6);
    ASSERT_HOLDS("out", "model/experts", "[2, 1, 2]", 2, 4, 9, 12);
    assert_string_equal(file_bytes("out/config.json", NULL), json("{\n  'eps': 1e-5\n}"));
    TESSERA(0,
            "convert in part --to full --dtype f32 --include a.weight --transpose * --split a=x,y",
            "wrote 2");
    ASSERT_HOLDS("part", "model/y.weight", "[3, 3]", 1, 1, 3, 2, 2, 4, 2, 2, 4);
    TESSERA(0, "convert in same --to safetensors", "wrote 9 tensors");
    TESSERA(0, "diff in same", "0 different");
    TESSERA(1, "convert in no --to full --dtype f8_e5m2", "without their scales");
    TESSERA(1, "convert in no --to full --transpose a.weight", "add --dtype");
    put_text("plain/config.json", "{}");
    TESSERA(1, "convert in no --to full --config plain",
            "lacks the checkpoint's quantization_config");
    TESSERA(1, "convert out no --to full --config in", "the weights are plain");

    PUT("in", "{}", {"model/a.weight", S(6, 1), 1, 1, TESS_F8_E4M3},
        {"model/a.weight_scale", S(2, 1)});
    TESSERA(1, "convert in no --to full --dtype f32", "cannot tell which part");
    PUT("in", FP8(""), {"model/a.weight", S(2, 2), 1, 1, TESS_F8_E4M3});
    TESSERA(1, "convert in no --to full --dtype f32", "no scales for 'model/a.weight'");
    PUT("in", "{'quantization_config': {'quant_method': 'aqlm'}}", {"model/a.codebooks", S(2)});
    TESSERA(1, "convert in no --to full --dtype f32", "the method 'aqlm'");
    const char *parts[] = {"a.qweight", "a.weight.absmax", "a.scales", "a.weight_zero_point",
                           "a.weight_scale"};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        PUT("in", "{}", {"model/a.weight", S(2, 2), .dtype = TESS_U8},
            {printed("model/%s", parts[i]), S(1)});
        TESSERA(1, "convert in no --to full --dtype f16", "--dtype cannot undo");
    }
}

#define SIZES                                                                                      \
    "'vocab_size': 5, 'hidden_size': 4, 'intermediate_size': 3, 'num_hidden_layers': 1, "          \
    "'num_attention_heads': 2"
#define LAYER "model/model.layers.0."

static void a_config_must_fit_the_weights_and_the_stored_one(void **state) {
    const spec embedding = {"model/model.embed_tokens.weight", S(5, 4)};
    PUT("in", "{" SIZES ", 'transformers_weights': 'model.safetensors', 'use_cache': true}",
        embedding, {"model/lm_head.weight", S(5, 4), 1}, {LAYER "self_attn.k_proj.weight", S(4, 4)},
        {LAYER "mlp.down_proj.weight", S(4, 3)});
    static const char *const refused[][2] = {
        {"'vocab_size': 6", "[6, 4], but that is [5, 4]"},
        {"'intermediate_size': 4", "down_proj.weight' [4, 4]"},
        {"'num_key_value_heads': 1", "k_proj.weight' [2, 4]"},
        {"'num_hidden_layers': 2", "2 layers, but the weights have 1"},
        {"'tie_word_embeddings': true", "their weights differ"},
        {"'num_attention_heads': 1", "is 1, but the checkpoint's is 2"},
        {"'rope_theta': 5e5", "\"rope_theta\" is 500000.0, but the checkpoint's is 10000"},
        {"'rope_parameters': {'rope_theta': 5e5}", "rope_theta"},
        {"'rope_scaling': {'type': 'linear', 'factor': 2}", "rope_type"},
        {"'rms_norm_eps': 1e-5", "rms_norm_eps"},
        {"'hidden_act': 'gelu'", "hidden_act"},
        {"'model_type': 'granite'", "model_type"}};
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++) {
        put_text("c/config.json", json(printed("{" SIZES ", %s}", refused[i][0])));
        TESSERA(1, "convert in out --to safetensors --config c", "--config c does not fit in",
                refused[i][1]);
    }
    TESSERA(0, "convert in meant --to safetensors --config c --exclude config", "wrote");
    put_text("c/config.json",
             json("{" SIZES ", 'use_cache': false, 'eos_token_id': 3, 'head_dim': 2, "
                  "'rope_parameters': {'rope_type': 'default', 'rope_theta': 1e4}, "
                  "'sliding_window': null}"));
    assert_null(
        strstr(TESSERA(0, "convert in out --to safetensors --config c", "wrote").text, "warning"));
    assert_same_bytes("c/config.json", "out/config.json");
    TESSERA(0, "convert in own --to safetensors --max-file-size 90", "wrote");
    assert_null(strstr(file_bytes("own/config.json", NULL), "transformers_weights"));
    put_text("c/config.json", json("{" SIZES ", 'logit_scale': 2}"));
    TESSERA(0, "convert in unsure --to safetensors --config c", "warning: \"logit_scale\" is 2");

    PUT("headless", "{}", embedding);
    TESSERA(1, "convert headless no --to safetensors --config c", "there is no lm_head.weight");
    PUT("copies", "{}", embedding, {"model/lm_head.weight", S(5, 4)});
    put_text("c/config.json", json("{'tie_word_embeddings': true}"));
    TESSERA(0, "convert copies tied --to safetensors --config c", "wrote");
}

static void side_files_are_copied_and_force_still_replaces_the_export(void **state) {
    PUT("in", "{}", {"model/w", S(1)});
    const char *files[] = {".gitattributes",
                           "README.md",
                           "templates/tool.jinja",
                           "tokenizer.model",
                           "1_Pooling/config.json",
                           ".git/HEAD",
                           "optimizer.pt",
                           "rng_state_0.pth",
                           "trainer_state.json",
                           "training_args.bin",
                           "checkpoint-5/x.json",
                           "original/consolidated.00.pth",
                           "pytorch_model.bin.index.json"};
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        put_text(printed("in/%s", files[i]), files[i]);
    assert_int_equal(symlink("README.md", "in/linked") | symlink("gone", "in/dangling") |
                         symlink("..", "in/templates/up") | mkfifo("in/pipe", 0600),
                     0);
    const char *expected = ".gitattributes 1_Pooling README.md config.json linked "
                           "model.safetensors templates tokenizer.model ";
    TESSERA(0, "convert in/ out --to safetensors", "consolidated.00.pth, which holds other weights",
            "dangling: it is a link to nothing", "up: it is a link to a folder",
            "pipe: it is not a regular");
    assert_string_equal(names_in("out"), expected);
    assert_same_bytes("in/templates/tool.jinja", "out/templates/tool.jinja");
    for (int i = 0; i < 2; i++) TESSERA(0, "convert in in/inner --to safetensors --force", "wrote");
    assert_string_equal(names_in("in/inner"), expected);
    TESSERA(0, "convert out kept --to sharded", "leaving out 6 side files");

    put_text("c/config.json", "{}");
    put_text("c/tokenizer.json", "");
    put_text("c/README.md", "new");
    TESSERA(0, "convert out mixed --to safetensors --config c", "since --config has the tokenizer");
    assert_same_bytes("c/README.md", "mixed/README.md");
    assert_same_bytes("in/templates/tool.jinja", "mixed/templates/tool.jinja");

    put_text("out/templates/mine", "");
    TESSERA(1, "convert kept out --to safetensors --force", "holds 'templates/mine'");
    assert_int_equal(unlink("out/templates/mine"), 0);
    TESSERA(0, "convert kept out --to safetensors --force", "wrote");
    assert_string_equal(names_in("out"), "config.json model.safetensors ");
}

static void the_weights_are_those_that_the_config_names(void **state) {
    PUT("in", "{'transformers_weights': 'tuned.safetensors'}", {"model/w", S(1), 1});
    ASSERT_HOLDS("in", "model/w", "[1]", 1);
    PUT("in/tuned.safetensors", "{}", {"model/w", S(1), 2});
    TESSERA(0, "convert in out --to safetensors", "model.safetensors, which holds other weights");
    ASSERT_HOLDS("out", "model/w", "[1]", 2);
    assert_string_equal(file_bytes("out/config.json", NULL), "{}");
}

static void a_parent_folder_is_answered_with_the_checkpoints_in_it(void **state) {
    PUT("out/checkpoint-10", "{}", {"model/w", S(1)});
    TESSERA(0, "convert out/checkpoint-10 out/checkpoint-9 --to sharded", "wrote");
    TESSERA(0, "convert out/checkpoint-10 out/snapshots/abc/last.h5 --to full", "wrote");
    TESSERA(0, "convert out/checkpoint-10 out/.hidden --to safetensors", "wrote");
    put_text("out/checkpoint-10/optimizer.pt", "");
    const char *list = "out/checkpoint-9, out/checkpoint-10, out/snapshots/abc/last.h5\n";
    TESSERA(1, "inspect out", list);
    TESSERA(1, "convert out/ no --to full", list);
    put_text("empty/a.txt", "");
    TESSERA(1, "verify empty", "no checkpoint here");
}

static void many_tensors_take_little_memory(void **state) {
    enum { COUNT = 6000 };
    char *header = scratch_memory(COUNT * 80), *end = header;
    for (int i = 0; i < COUNT; i++) {
        end += sprintf(end, "%c'w%d':{'dtype':'U8','shape':[1],'data_offsets':[%d,%d]}",
                       i ? ',' : '{', i, i, i + 1);
    }
    *end = '}';
    put_safetensors("in", header, COUNT);
    const int limit = SANITIZED ? 999 : 56;
    TESSERA(0, printed("convert in full --to full --max-memory %dM", limit), "wrote 6000");
    size_t bytes = 0; /* Structure after the payload would have put all of that in memory too. */
    const char *file = file_bytes("full", &bytes);
    assert_true(bytes % 64 == 1 && file[bytes - 1] == 0);
    TESSERA(0, printed("convert full sharded --to sharded --max-memory %dM", limit), "wrote 6000");
}

static int64_t fingerprint_of(const char *path) {
    int64_t value = 0;
    assert_ok(tess_reader_fingerprint(open_checkpoint(path), "model/", &value));
    return value;
}

/* Larger than a tile each way, and than the buffer. Small integers keep every sum exact. */
static void adapters_merge_into_their_base_within_the_memory_limit(void **state) {
    enum { OUT = 1100, IN = 1030, RANK = 3 };
    const spec w = {LAYER "q_proj.weight", S(OUT, IN), 0, 7},
               a = {LAYER "q_proj.lora_A.weight", S(RANK, IN), -2, 11},
               b = {LAYER "q_proj.lora_B.weight", S(OUT, RANK), -1, 13};
    PUT("base", "{}", w, {"model/norm.weight", S(2), 4});
    PUT_LORA("run", "{'num_hidden_layers': 1}", fingerprint_of("base"), a, b,
             {"optim/x/exp_avg", S(1)});
    TESSERA(1, "convert run out --to safetensors --only model", "holds LoRA adapters", "--to peft",
            "tessera convert base out --to safetensors --merge run");
    const int limit = SANITIZED ? 999 : 48;
    TESSERA(0, printed("convert base out --to safetensors --merge run --max-memory %dM", limit),
            "wrote 2");
    const float *merged = floats("out", w.name, "[1100, 1030]");
    for (int64_t i = 0; i < OUT * IN; i++) {
        double sum = element(&w, i);
        for (int64_t k = 0; k < RANK; k++)
            sum += 2 * element(&b, i / IN * RANK + k) * element(&a, k * IN + i % IN);
        if (merged[i] != sum) fail_msg("element %d is %g, not %g", (int)i, merged[i], sum);
    }
    TESSERA(1, "convert out twice --to safetensors --merge run", "trained on other weights (base)");
    TESSERA(1, "convert base run --to sharded --merge run --force", "would destroy the source run");
    TESSERA(1, "convert base no --to peft", "holds no adapters");
    for (int i = 0; i < 2; i++) TESSERA(0, "convert run peft --to peft --force", "wrote 2 tensors");
    assert_string_equal(names_in("peft"), "adapter_config.json adapter_model.safetensors ");
    assert_non_null(
        strstr(file_bytes("peft/adapter_config.json", NULL), json("[\n    'q_proj'\n  ]")));
    floats("peft", "model/base_model.model.model.layers.0.q_proj.lora_B.weight", "[1100, 3]");
    TESSERA(0, "convert base same --to safetensors --merge peft", "wrote 2");
    TESSERA(0, "diff out same", "0 different");
    static const char *const refused[] = {"use_dora': true", "init_lora_weights': 'pissa'",
                                          "peft_type': 'IA3'", "alpha_pattern': {'q': 1}",
                                          "later_idea': 1"};
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++) {
        put_text("peft/adapter_config.json",
                 json(printed("{'peft_type': 'LORA', 'lora_alpha': 6, '%s}", refused[i])));
        TESSERA(1, "convert base no --to full --merge peft", printed("%.8s", refused[i]));
    }
}

static void adapters_that_do_not_fit_are_refused(void **state) {
    const spec a = {"model/x.lora_A.weight", S(1, 2)}, b = {"model/x.lora_B.weight", S(3, 1)};
    const spec bases[][3] = {
        {{"model/y.weight", S(3, 2)}},
        {{"model/x.weight", S(2, 3)}},
        {{"model/x.weight", S(3, 2)}, {"model/y.weight", .tied_to = "model/x.weight"}}};
    const char *reasons[] = {"has no weight for", "its adapter is for [3, 2]", "is tied"};
    for (int i = 0; i < 3; i++) {
        put_model("base", "{}", 0, bases[i]);
        PUT_LORA("run", "{}", fingerprint_of("base"), a, b);
        TESSERA(1, "convert base no --to full --merge run", reasons[i]);
    }
    PUT_LORA("run", "{}", fingerprint_of("base"), a);
    TESSERA(1, "convert base no --to full --merge run", "half of an adapter");
}

int main(void) {
    const struct CMUnitTest convert[] = {
        FOLDER_TEST(tensors_split_join_and_transpose_with_their_optimizer_state),
        FOLDER_TEST(large_tensors_are_transposed_in_strips),
        FOLDER_TEST(a_tie_lasts_only_while_both_names_are_treated_alike),
        FOLDER_TEST(wrappers_are_dropped_anywhere_and_prefixes_only_in_front),
        FOLDER_TEST(a_cast_reports_the_finite_values_that_it_loses),
        FOLDER_TEST(casting_a_quantised_model_applies_its_scales_or_refuses),
        FOLDER_TEST(a_config_must_fit_the_weights_and_the_stored_one),
        FOLDER_TEST(side_files_are_copied_and_force_still_replaces_the_export),
        FOLDER_TEST(the_weights_are_those_that_the_config_names),
        FOLDER_TEST(a_parent_folder_is_answered_with_the_checkpoints_in_it),
        FOLDER_TEST(many_tensors_take_little_memory),
        FOLDER_TEST(adapters_merge_into_their_base_within_the_memory_limit),
        FOLDER_TEST(adapters_that_do_not_fit_are_refused)};
    return cmocka_run_group_tests(convert, NULL, NULL);
}
