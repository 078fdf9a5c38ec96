/* --exact: seeded draws of a model, its training flags and two meshes, with not one differing bit.
 */
#include "tests/llama/arrays.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <tessera/files.h>

enum { STEPS = 5, TOKENS = 3000, MOST_RANKS = 6 };

static unsigned seed;

static int draw(int least, int most) {
    return least + (int)((unsigned)rand_r(&seed) >> 8) % (most - least + 1);
}

static const char *sometimes(const char *text) {
    return draw(0, 2) ? "" : text;
}

static void write_data(const char *path, int vocabulary, int length) {
    static int64_t tokens[TOKENS], mask[TOKENS], starts[TOKENS];
    int documents = 0;
    for (int i = 0; i < TOKENS; i++) {
        tokens[i] = draw(0, vocabulary - 1);
        mask[i] = draw(0, 4) > 0;
    }
    for (int at = 0; at < TOKENS; at += draw(1, length)) starts[documents++] = at;
    const hid_t file = H5Fcreate(path, H5F_ACC_TRUNC, H5P_DEFAULT, H5P_DEFAULT);
    put_array(file, "tokens", H5T_STD_I32LE, tokens, TOKENS);
    if (draw(0, 1)) put_array(file, "loss_mask", H5T_STD_I8LE, mask, TOKENS);
    if (draw(0, 1)) put_array(file, "document_starts", H5T_STD_I32LE, starts, documents);
    H5Fclose(file);
}

typedef struct job {
    const char *flags;
    int kv_heads, batch;
} job;

static job draw_job(int number) {
    static const char *const families[] = {"olmo2", "gemma3_text", "llama",   "qwen3",  "phi3",
                                           "qwen2", "granite",     "mistral", "smollm3"};
    static const int kv_heads[] = {1, 2, 2, 3, 4, 6};
    job j = {.kv_heads = kv_heads[draw(0, 5)]};
    j.batch = draw(1, 7);
    /* Some have sizes that the fast kernels take, and a few have sums longer than a block. */
    const int unit = draw(0, 2) ? 1 : 8, most = draw(0, 9) ? 40 / unit : 600 / unit;
    const int cut = unit > 1 ? unit * j.kv_heads : 1;
    const int hidden = unit * draw(2, most), ffn = cut * draw(1, most),
              classes = cut * draw(2, most);
    const int heads = j.kv_heads * draw(1, 3), head_dim = unit > 1 ? 16 : 2 * draw(1, 9);
    const int length = draw(2, 40), family = number % 9;
    const char *tied = draw(0, 1) ? "true" : "false", *biased = draw(0, 1) ? "true" : "false";
    const char *window = family == 1 || family == 4 || family == 7 ? "5" : "null";
    const char *folder = text_of("model-%d", number);
    assert_int_equal(mkdir(folder, 0777), 0);
    write_text(
        text_of("%s/config.json", folder),
        text_of("{\"model_type\": \"%s\", \"hidden_size\": %d, \"intermediate_size\": %d, "
                "\"vocab_size\": %d, \"num_hidden_layers\": 2, \"num_attention_heads\": %d, "
                "\"num_key_value_heads\": %d, \"head_dim\": %d, \"tie_word_embeddings\": %s, "
                "\"attention_bias\": %s, \"mlp_bias\": %s, \"sliding_window\": %s, "
                "\"pad_token_id\": 1, \"residual_multiplier\": 0.3, \"logits_scaling\": 3, "
                "\"initializer_range\": 0.2}",
                families[family], hidden, ffn, classes, heads, j.kv_heads, head_dim, tied, biased,
                biased, window));
    write_data(text_of("%d.h5", number), classes, length);
    const char *dtype = draw(0, 1) ? "bf16" : "f32", *lora = sometimes("--lora 3");
    j.flags = text_of("--model %s --data %d.h5 --steps %d --batch %d --seq %d --lr 1e-2 --clip 0.5 "
                      "--digest --dtype %s %s",
                      folder, number, STEPS, j.batch, length, dtype, lora);
    return j;
}

static const char *draw_mesh(job j, int most_ranks) {
    static const char *const strategies[] = {"full-shard", "shard-grad-op", "no-shard"};
    int tp, dp, replicate, pp, ranks;
    do {
        tp = draw(1, j.kv_heads);
        dp = draw(1, 5);
        replicate = draw(0, 2) ? 1 : draw(2, 5);
        pp = draw(0, 2) ? 1 : draw(2, 4);
        ranks = pp * replicate * dp * tp;
    } while (j.kv_heads % tp || ranks > most_ranks || ranks == 1);
    setenv("TESSERA_THREADS", text_of("%d", draw(1, 3)), 1);
    const char *flags = text_of("--pp %d --replicate %d --dp %d --tp %d", pp, replicate, dp, tp);
    if (pp > 1) flags = text_of("%s %s", flags, sometimes("--pp-reshard"));
    if (pp == 2) flags = text_of("%s --interleave %d", flags, draw(1, 2));
    flags = text_of("%s --accumulate %d", flags, draw(0, 1) ? 1 : draw(1, j.batch));
    flags = text_of("%s --strategy %s", flags, strategies[draw(0, 2)]);
    flags = text_of("%s %s", flags, draw(0, 1) ? "--sequence-parallel" : "");
    flags = text_of("%s %s", flags, sometimes("--recompute"));
    return text_of("%s %s", flags, sometimes("--storage flat"));
}

static const char *last_digest(const run *r) {
    const json_t *line = json_array_get(r->lines, json_array_size(r->lines) - 1);
    const char *digest = json_string_value(json_object_get(line, "digest"));
    assert_non_null(digest);
    return digest;
}

static void expect_same_bits(const run *found, const run *expected, int first) {
    if (strcmp(last_digest(found), last_digest(expected)) != 0) {
        fail_msg("%s ends in another digest than %s", found->flags, expected->flags);
    }
    for (int step = first; step <= STEPS; step++) {
        if (figure(expected, step, "targets") > 0)
            expect_same_steps(found, expected, step, step, 0);
    }
}

static void run_draws(int first, int count, int most_ranks) {
    for (int number = first; number < first + count; number++) {
        seed = 1000003U * (unsigned)number + 17;
        const job j = draw_job(number);
        setenv("TESSERA_THREADS", "1", 1);
        const run alone = train("%s --exact --save run-%d --save-every 2", j.flags, number);
        const run spread = train("%s --exact %s", j.flags, draw_mesh(j, most_ranks));
        expect_same_bits(&spread, &alone, 1);
        if (number % 3) continue;
        const run resumed = train("%s --exact %s --resume run-%d/step-2", j.flags,
                                  draw_mesh(j, most_ranks), number);
        expect_same_bits(&resumed, &alone, 3);
        assert_null(strstr(resumed.err, "will not have the bits"));
    }
    unsetenv("TESSERA_THREADS");
}

static void a_few_draws(void **state) {
    run_draws(0, 5, 4);
}

static void many_draws(void **state) {
    run_draws(5, 200, MOST_RANKS);
}

static void without_the_mode_the_same_draws_differ(void **state) {
    for (int number = 0; number < 2; number++) {
        seed = 1000003U * (unsigned)number + 17;
        const job j = draw_job(number);
        /* A pipeline alone changes no sum. */
        const char *mesh = draw_mesh(j, 4);
        while (!strstr(mesh, "--pp 1 ")) mesh = draw_mesh(j, 4);
        const run alone = train("%s", j.flags), spread = train("%s %s", j.flags, mesh);
        assert_string_not_equal(last_digest(&alone), last_digest(&spread));
    }
    unsetenv("TESSERA_THREADS");
}

#define TINY "--model tiny --data tiny/tokens.bin --seq 9 --digest "

static void a_checkpoint_has_the_runs_digest_and_knows_its_mode(void **state) {
    const run r = train(TINY "--exact --steps 2 --tp 2 --save a");
    tess_reader *reader = NULL;
    assert_int_equal(tess_reader_create("a/step-2", NULL, &reader), TESS_OK);
    uint64_t sum = 0, digest = 0;
    const tess_stored_tensor *tensor;
    for (int64_t i = 0; (tensor = tess_reader_tensor(reader, i)); i++, sum += digest) {
        assert_int_equal(tess_reader_digest(reader, tensor->name, &digest), TESS_OK);
    }
    tess_reader_release(&reader);
    assert_string_equal(last_digest(&r), text_of("%016llx", (unsigned long long)sum));
    expect_contains(train(TINY "--steps 3 --resume a").err, "will not have the bits");
    expect_contains(train(TINY "--exact --batch 3 --steps 3 --resume a").err,
                    "will not have the bits");
    expect_refusal(1, 1, "cannot hold with fp8", TINY "--exact --dtype fp8");
    expect_refusal(1, 2, "cannot hold with Muon", TINY "--exact --optimizer muon");
    expect_refusal(2, 1, "cannot hold with context parallelism", TINY "--exact --cp 2");
    expect_refusal(3, 1, "divides the 2 KV heads", TINY "--exact --tp 3");
}

int main(int argc, char **argv) {
    const struct CMUnitTest few[] = {RUN_TEST(a_few_draws)}, many[] = {RUN_TEST(many_draws)};
    const struct CMUnitTest rules[] = {
        RUN_TEST(without_the_mode_the_same_draws_differ),
        RUN_TEST(a_checkpoint_has_the_runs_digest_and_knows_its_mode)};
    const test_group groups[] = {TEST_GROUP("few", few), TEST_GROUP("many", many),
                                 TEST_GROUP("rules", rules)};
    return run_group(argc, argv, groups, sizeof groups / sizeof *groups);
}
