/* Layers and their runner, against what tests/oracle/record_layers.py recorded in f64. */
#include "examples/adapter.h"
#include "tests/standin/include/standin.h"
#include "tests/support/harness.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <tessera/tessera.h>

#define COUNT(array) ((int32_t)(sizeof(array) / sizeof *(array)))

enum { SAMPLES = 3, LENGTH = 7, TOKENS = SAMPLES * LENGTH, WIDTH = 15, HIDDEN = 13, CLASSES = 11 };
enum { PATCH = 9, HEADS = 3, PREDICTED = 2 };

static const tess_norm_opts ln_1 = TESS_NORM_OPTS("ln_1", .kind = TESS_LAYER_NORM);
static const tess_norm_opts ln_2 = TESS_NORM_OPTS("ln_2", .kind = TESS_LAYER_NORM);
static const tess_norm_opts ln_f = TESS_NORM_OPTS("ln_f", .kind = TESS_LAYER_NORM);
static const tess_embedding_opts wte = TESS_EMBEDDING_OPTS("wte", CLASSES, WIDTH);
static const tess_embedding_opts wpe = TESS_EMBEDDING_OPTS("wpe", 8, WIDTH, .by_position = 1);
static const tess_attention_opts c_attn =
    TESS_ATTENTION_OPTS(&ln_1, .qkv = "attn.c_attn", .output = "attn.c_proj", .heads = HEADS,
                        .causal = 1, .qkv_bias = 1, .output_bias = 1, .transposed = 1);
static const tess_mlp_opts c_fc =
    TESS_MLP_OPTS(&ln_2, .up = "mlp.c_fc", .down = "mlp.c_proj", .width = HIDDEN,
                  .activation = TESS_GELU_TANH, .bias = 1, .transposed = 1);
static const tess_head_opts lm_head = TESS_HEAD_OPTS(&ln_f, "lm_head", "wte.weight", CLASSES);

static const tess_norm_opts norm1 = TESS_NORM_OPTS("norm1", .kind = TESS_LAYER_NORM);
static const tess_norm_opts norm2 = TESS_NORM_OPTS("norm2", .kind = TESS_LAYER_NORM);
static const tess_linear_opts patch = TESS_LINEAR_OPTS("patch", PATCH, WIDTH, .bias = 1);
static const tess_embedding_opts position =
    TESS_EMBEDDING_OPTS("position", LENGTH, WIDTH, .by_position = 1);
static const tess_attention_opts qkv = TESS_ATTENTION_OPTS(
    &norm1, .qkv = "qkv", .output = "proj", .heads = HEADS, .qkv_bias = 1, .output_bias = 1);
static const tess_mlp_opts fc = TESS_MLP_OPTS(NULL, &norm2, 0.5, "fc1", "fc2", .width = HIDDEN,
                                              .activation = TESS_GELU, .bias = 1);
static const int64_t adapter_rank = 4;
static const tess_linear_opts column = TESS_LINEAR_OPTS("column", WIDTH, 5, TESS_TP_COLUMN, 1);
static const tess_linear_opts row = TESS_LINEAR_OPTS("row", 5, 6, TESS_TP_ROW, 1);
static const tess_norm_opts norm = TESS_NORM_OPTS("norm", .kind = TESS_LAYER_NORM_NO_BIAS);
static const tess_head_opts head = TESS_HEAD_OPTS(.name = "head", .classes = CLASSES, .bias = 1);

static const tess_mlp_opts plain_expert = TESS_MLP_OPTS(
    NULL, NULL, 0.5, "up", "down", .width = HIDDEN, .activation = TESS_GELU, .transposed = 1);
static const tess_mlp_opts gated_expert =
    TESS_MLP_OPTS(&norm1, &norm2, 1, "up", "down", .width = 3, .gated = 1);
static const tess_experts_opts crowded =
    TESS_EXPERTS_OPTS(&plain_expert, "router", "experts", NULL, 3, 1);
static const tess_experts_opts sharing =
    TESS_EXPERTS_OPTS(&gated_expert, "router", "experts", "shared", 5, 2, 6, .renormalise = 1);

typedef struct network {
    const char *name;
    int32_t count;
    tess_layer layers[9];
} network;

static network gpt2(void) {
    return (network){
        "gpt2",
        5,
        {TESS_LAYER(tess_embedding_layer(), &wte), TESS_LAYER(tess_embedding_layer(), &wpe),
         TESS_LAYER(tess_attention_layer(), &c_attn, "h.0"),
         TESS_LAYER(tess_mlp_layer(), &c_fc, "h.0"), TESS_LAYER(tess_head_layer(), &lm_head)}};
}

static network vit(void) {
    return (network){
        "vit",
        9,
        {TESS_LAYER(tess_linear_layer(), &patch), TESS_LAYER(tess_embedding_layer(), &position),
         TESS_LAYER(tess_attention_layer(), &qkv, "block"),
         TESS_LAYER(tess_mlp_layer(), &fc, "block"),
         TESS_LAYER(&adapter_layer, &adapter_rank, "block"),
         TESS_LAYER(tess_linear_layer(), &column, "neck"),
         TESS_LAYER(tess_linear_layer(), &row, "neck"),
         TESS_LAYER(tess_norm_layer(), &norm, "neck"), TESS_LAYER(tess_head_layer(), &head)}};
}

/* All tokens take one expert of "a", and one of "b" gets none. */
static network moe(void) {
    return (network){
        "moe",
        4,
        {TESS_LAYER(tess_linear_layer(), &patch), TESS_LAYER(tess_experts_layer(), &crowded, "a"),
         TESS_LAYER(tess_experts_layer(), &sharing, "b"), TESS_LAYER(tess_head_layer(), &head)}};
}

static const char *recording(void) {
    static char path[4096];
    const char *folder = getenv("TESSERA_FIXTURES");
    snprintf(path, sizeof path, "%s/layers.safetensors",
             folder ? folder : TESTS_DIR "/oracle/fixtures");
    return path;
}

static void *recorded(const network *n, const char *kind, const char *name, tess_dtype dtype) {
    char key[128];
    snprintf(key, sizeof key, "model/%s.%s%s", n->name, kind, name);
    tess_reader *reader = NULL;
    EXPECT_OK(tess_reader_create(recording(), NULL, &reader));
    const tess_stored_tensor *tensor = tess_reader_find(reader, key);
    const int64_t numel = tensor ? tess_shape_numel(&tensor->shape) : 0;
    void *data = test_host(numel * tess_dtype_bytes(dtype));
    EXPECT_OK(tess_reader_read_range(reader, key, dtype, 0, numel, data));
    tess_reader_release(&reader);
    return data;
}

static void load(const network *n, tess_mesh *mesh, tess_model *model) {
    char prefix[32];
    snprintf(prefix, sizeof prefix, "model/%s.", n->name);
    const tess_rename rename = {prefix, "model/"};
    const tess_load_opts opts =
        TESS_LOAD_OPTS(.allow = TESS_KEY_UNEXPECTED, .renames = &rename, .rename_count = 1);
    tess_state_dict *state = NULL;
    ALL_OK(tess_state_dict_create(test_context(), NULL, &state));
    ALL_OK(tess_fsdp_get_state_dict(tess_model_fsdp(model), state));
    tess_param *tied = NULL;
    if (tess_fsdp_find_param(tess_model_fsdp(model), "lm_head.weight", &tied) == TESS_OK)
        EXPECT_OK(tess_state_dict_remove(state, "model/lm_head.weight"));
    ALL_OK(tess_checkpoint_load(mesh, state, recording(), &opts, NULL));
    tess_state_dict_release(&state);
}

/* Relative to the whole gradient's largest element. */
static void expect_gradient(const network *n, tess_param *param, double tolerance) {
    const tess_sharded_tensor *grad = NULL;
    if (!EXPECT_OK(tess_param_grad_shard(param, &grad))) return;
    const float *expected = recorded(n, "grad.", tess_param_name(param), TESS_F32);
    float *found = recorded(n, "grad.", tess_param_name(param), TESS_F32);
    const tess_box whole = tess_box_whole(&grad->shape);
    float *copy = test_to_device(found, tess_box_numel(&whole) * sizeof *found);
    for (const tess_piece *p = grad->pieces; p < grad->pieces + grad->piece_count; p++) {
        EXPECT_OK(
            tess_op_copy_box(test_stream(), copy, TESS_F32, &whole, p->data, TESS_F32, &p->box));
    }
    found = test_to_host(copy, tess_box_numel(&whole) * sizeof *found);
    double largest = 0;
    for (int64_t i = 0; i < tess_box_numel(&whole); i++)
        largest = fmax(largest, fabsf(expected[i]));
    for (int64_t i = 0; i < tess_box_numel(&whole); i++) {
        if (!EXPECT_THAT(fabsf(found[i] - expected[i]) <= tolerance * largest,
                         "%s[%ld] is %g, not %g", tess_param_name(param), (long)i, found[i],
                         expected[i])) {
            break;
        }
    }
}

static tess_batch batch_of(const network *n, const tess_model *model, int64_t *first) {
    static const int32_t starts[] = {3, 7, 15, 19};
    tess_batch batch = TESS_BATCH(tess_model_share(model, SAMPLES, first));
    const int64_t skipped = *first * LENGTH, tokens = batch.samples * LENGTH;
    batch.targets = (int32_t *)recorded(n, "", "targets", TESS_I32) + skipped;
    if (n->layers[0].opts == &patch) {
        const float *patches = (float *)recorded(n, "", "patches", TESS_F32) + skipped * PATCH;
        tess_tensor *features = test_host(sizeof *features);
        *features = (tess_tensor){test_to_device(patches, tokens * PATCH * sizeof(float)), TESS_F32,
                                  TESS_MEMORY_DEVICE, TESS_SHAPE(batch.samples, LENGTH, PATCH)};
        batch.features = features;
        return batch;
    }
    int32_t *own = test_host(sizeof starts);
    for (int i = 0; i < COUNT(starts); i++) {
        const int64_t start = starts[i] - skipped;
        if (start >= 0 && start < tokens) own[batch.document_count++] = (int32_t)start;
    }
    batch.document_starts = own;
    batch.ids = (int32_t *)recorded(n, "", "ids", TESS_I32) + skipped;
    return batch;
}

static void follow_recording(const network *n, tess_mesh *mesh, tess_model_opts opts) {
    const double tolerance = opts.dtype == TESS_BF16 ? 0.1 : 2e-5;
    opts.documents = n->layers[0].opts == &wte;
    opts.input_width = opts.documents ? 0 : PATCH;
    tess_model *model = NULL;
    ALL_OK(tess_model_create(mesh, n->layers, n->count, &opts, &model));
    load(n, mesh, model);
    int64_t first = 0;
    const tess_batch batch = batch_of(n, model, &first);

    double logits[SAMPLES * CLASSES], loss = 0, evaluated = 0;
    const float *expected = (float *)recorded(n, "", "logits", TESS_F32) + first * CLASSES;
    ALL_OK(tess_model_predict(model, &batch, PREDICTED, logits));
    for (int i = 0; i < batch.samples * CLASSES; i++)
        EXPECT_NEAR(logits[i], expected[i], tolerance);
    ALL_OK(tess_model_evaluate(model, &batch));
    ALL_OK(tess_model_loss(model, &evaluated, NULL));
    ALL_OK(tess_model_train(model, &batch));
    ALL_OK(tess_model_loss(model, &loss, NULL));
    EXPECT(loss == evaluated);
    EXPECT_NEAR(loss, *(float *)recorded(n, "", "loss", TESS_F32), tolerance / 5);
    double imbalance = -1;
    ALL_OK(tess_model_imbalance(model, &imbalance));
    EXPECT(imbalance == (n->layers[1].opts == &crowded ? crowded.experts : 0));
    tess_unit *unit;
    for (int32_t u = 0; (unit = tess_fsdp_unit(tess_model_fsdp(model), u)); u++) {
        for (int32_t i = 0; tess_unit_param(unit, i); i++) {
            expect_gradient(n, tess_unit_param(unit, i), tolerance);
        }
    }
    tess_model_release(&model);
}

static void models_follow_pytorch_on_every_mesh(void **state) {
    const tess_fsdp_opts flat = TESS_FSDP_OPTS(.storage = TESS_STORAGE_FLAT);
    const tess_model_opts options[] = {
        TESS_MODEL_OPTS(SAMPLES, LENGTH),
        TESS_MODEL_OPTS(SAMPLES, LENGTH, 2, .sequence_parallel = 1, .exact = 1),
        TESS_MODEL_OPTS(SAMPLES, LENGTH, 2, .fsdp = &flat, .sequence_parallel = 1, .recompute = 1),
        TESS_MODEL_OPTS(2 * SAMPLES, LENGTH, .dtype = TESS_BF16, .sequence_parallel = 1)};
    const network networks[] = {gpt2(), vit()};
    for (int64_t tp = 1; tp <= test_size(); tp++) {
        for (int i = 0; test_size() % tp == 0 && i < 2 * COUNT(options); i++) {
            if (options[i / 2].exact && HEADS % tp) continue;
            follow_recording(&networks[i % 2], test_mesh(test_size() / tp, tp), options[i / 2]);
        }
    }
}

/* The axes may come in any order. */
static void models_follow_pytorch_in_stages_and_with_split_samples(void **state) {
    const network networks[] = {gpt2(), vit()};
    const int64_t size = test_size(), half = size % 2 ? size : 2;
    const int64_t meshes[][4] = {{half, size / half, 1, 1},
                                 {half, 1, size / half, 1},
                                 {1, 1, half, size / half},
                                 {half, 1, 1, size / half}};
    for (int i = 0; size > 1 && i < 2 * COUNT(meshes); i++) {
        const int64_t *sizes = meshes[i / 2];
        const tess_axis axes[] = {
            {"dp", sizes[1]}, {"tp", sizes[3]}, {"pp", sizes[0]}, {"cp", sizes[2]}};
        const tess_model_opts opts = TESS_MODEL_OPTS(
            SAMPLES, LENGTH, 1 + i % 4, .sequence_parallel = i >= 4, .recompute = i % 3 == 0,
            .pp_reshard = i / 2 % 2, .interleave = i % 2 && sizes[0] == 2 ? 2 : 1);
        tess_mesh *mesh = NULL;
        ALL_OK(tess_mesh_create(test_context(), axes, COUNT(axes), NULL, &mesh));
        follow_recording(&networks[i % 2], mesh, opts);
        tess_mesh_release(&mesh);
    }
}

static void experts_follow_pytorch_at_any_load(void **state) {
    const network n = moe();
    for (int64_t tp = 1; tp <= test_size(); tp++) {
        const int64_t dp = test_size() / tp;
        for (int64_t ep = 1; test_size() % tp == 0 && ep <= dp; ep++) {
            if (dp % ep) continue;
            tess_model_opts opts = TESS_MODEL_OPTS(SAMPLES, LENGTH, .ep = ep);
            follow_recording(&n, test_mesh(dp, tp), opts);
            opts.micro_batches = 2;
            opts.sequence_parallel = opts.recompute = 1;
            follow_recording(&n, test_mesh(dp, tp), opts);
            opts.dtype = TESS_BF16;
            if (ep == dp) follow_recording(&n, test_mesh(dp, tp), opts);
        }
    }
}

static double first_loss(const tess_model_opts *opts, int64_t tp, int64_t length) {
    const network n = gpt2();
    tess_model *model = NULL;
    ALL_OK(tess_model_create(test_mesh(test_size() / tp, tp), n.layers, n.count, opts, &model));
    ALL_OK(tess_model_init(model, 5));
    int64_t first = 0;
    const int64_t samples = tess_model_share(model, SAMPLES, &first);
    const int32_t *ids = (int32_t *)recorded(&n, "", "ids", TESS_I32) + first * length;
    double loss = 0;
    ALL_OK(tess_model_train(model, &(tess_batch)TESS_BATCH(samples, length, ids, ids + 1)));
    ALL_OK(tess_model_loss(model, &loss, NULL));
    tess_model_release(&model);
    return loss;
}

static void first_values_and_short_batches_do_not_depend_on_the_plan(void **state) {
    const tess_model_opts exact = TESS_MODEL_OPTS(SAMPLES, 5, .init_deviation = 0.5);
    const tess_model_opts roomy =
        TESS_MODEL_OPTS(9, 8, .init_deviation = 0.5, .sequence_parallel = 1);
    const double loss = first_loss(&exact, 1, 5);
    EXPECT(fabs(loss - log(CLASSES)) > 0.1);
    EXPECT_NEAR(first_loss(&roomy, test_size(), 5), loss, 1e-5);
}

static void adapt(const network *n, int64_t tp, int32_t sequence_parallel, double losses[3]) {
    tess_model_opts opts = TESS_MODEL_OPTS(SAMPLES, LENGTH, .sequence_parallel = sequence_parallel,
                                           .recompute = sequence_parallel, .lora_rank = 2);
    opts.documents = n->layers[0].opts == &wte;
    opts.input_width = opts.documents ? 0 : PATCH;
    tess_model *model = NULL;
    tess_optim *optim = NULL;
    const tess_optim_group adamw = TESS_OPTIM_GROUP(.lr = 0.01, .eps = 1e-3);
    opts.init_deviation = 0.3;
    ALL_OK(tess_model_create(test_mesh(test_size() / tp, tp), n->layers, n->count, &opts, &model));
    ALL_OK(tess_model_init(model, 1));
    ALL_OK(tess_optim_create(tess_model_fsdp(model), &adamw, 1, NULL, &optim));
    int64_t first = 0;
    const tess_batch batch = batch_of(n, model, &first);
    for (int step = 0; step < 3; step++) {
        ALL_OK(tess_model_train(model, &batch));
        ALL_OK(tess_optim_step(optim));
        ALL_OK(tess_model_loss(model, &losses[step], NULL));
    }
    tess_optim_release(&optim);
    tess_model_release(&model);
}

/* The trainer's tests compare with PEFT. These models add transposed and whole weights. */
static void adapters_learn_alike_on_every_mesh(void **state) {
    const network networks[] = {gpt2(), vit()};
    for (int i = 0; i < 2; i++) {
        double expected[3], found[3];
        adapt(&networks[i], 1, false, expected);
        EXPECT(expected[2] < expected[1] - 0.01 && expected[1] < expected[0] - 0.01);
        for (int32_t sequence_parallel = 0; sequence_parallel < 2; sequence_parallel++) {
            adapt(&networks[i], test_size(), sequence_parallel, found);
            EXPECT_NEAR(found[2], expected[2], 1e-5);
        }
    }
}

static uint64_t digest_after_two_steps(const network *n, int64_t tp, tess_model_opts opts) {
    opts.documents = n->layers[0].opts == &wte;
    opts.input_width = opts.documents ? 0 : PATCH;
    tess_mesh *mesh = test_mesh(test_size() / tp, tp);
    tess_model *model = NULL;
    tess_optim *optim = NULL;
    tess_state_dict *state = NULL;
    ALL_OK(tess_model_create(mesh, n->layers, n->count, &opts, &model));
    load(n, mesh, model);
    const tess_optim_group adamw = TESS_OPTIM_GROUP(.lr = 0.01);
    const tess_optim_opts clipping = TESS_OPTIM_OPTS(.max_norm = 0.1);
    ALL_OK(tess_optim_create(tess_model_fsdp(model), &adamw, 1, &clipping, &optim));
    int64_t first = 0;
    const tess_batch batch = batch_of(n, model, &first);
    for (int step = 0; step < 2; step++) {
        ALL_OK(tess_model_train(model, &batch));
        ALL_OK(tess_optim_step(optim));
    }
    uint64_t digest = 0;
    ALL_OK(tess_state_dict_create(test_context(), NULL, &state));
    ALL_OK(tess_optim_get_state_dict(optim, state));
    ALL_OK(tess_state_dict_digest(mesh, state, &digest));
    tess_state_dict_release(&state);
    tess_optim_release(&optim);
    tess_model_release(&model);
    return digest;
}

/* The trainer's tests draw many meshes. These models add the other layers, and one's own. */
static void exact_mode_keeps_every_bit(void **state) {
    const network networks[] = {gpt2(), vit()};
    const int64_t tp = HEADS % test_size() ? 1 : test_size();
    for (int i = 0; i < 4; i++) {
        tess_model_opts opts =
            TESS_MODEL_OPTS(SAMPLES, LENGTH, .dtype = i / 2 ? TESS_BF16 : TESS_F32, .exact = 1);
        const uint64_t expected = digest_after_two_steps(&networks[i % 2], 1, opts);
        opts.micro_batches = 2;
        opts.sequence_parallel = opts.recompute = 1;
        EXPECT(digest_after_two_steps(&networks[i % 2], tp, opts) == expected);
        opts.exact = 0;
        EXPECT(digest_after_two_steps(&networks[i % 2], tp, opts) != expected);
    }
}

static void uneven_models_have_no_misaligned_product(void **state) {
    const tess_attention_opts heads = TESS_ATTENTION_OPTS(&ln_1, .qkv = "qkv", .output = "o",
                                                          .heads = 3, .head_dim = 8, .causal = 1);
    const tess_mlp_opts gated =
        TESS_MLP_OPTS(&ln_2, .up = "up", .down = "down", .width = HIDDEN, .gated = 1);
    network n = gpt2();
    const int32_t ids[TOKENS] = {0};
    for (int i = 0; i < 4; i++) {
        const tess_model_opts opts = TESS_MODEL_OPTS(SAMPLES, LENGTH, .sequence_parallel = i % 2,
                                                     .dtype = i % 2 ? TESS_BF16 : TESS_F32);
        if (i == 2) n.layers[2].opts = &heads;
        if (i == 2) n.layers[3].opts = &gated;
        const int64_t before = standin_count ? standin_count().misaligned_products : 0;
        tess_model *model = NULL;
        ALL_OK(tess_model_create(test_mesh(1, test_size()), n.layers, n.count, &opts, &model));
        ALL_OK(tess_model_train(model, &(tess_batch)TESS_BATCH(SAMPLES, 0, ids, ids)));
        ALL_OK(tess_model_loss(model, NULL, NULL));
        if (standin_count) EXPECT(standin_count().misaligned_products == before);
        tess_model_release(&model);
    }
}

/* Only the stand-in counts. The step's other wait is for the upload of the batch before it. */
static void experts_wait_once_a_layer_and_allocate_nothing(void **state) {
    if (!standin_count) test_skip(__FILE__, __LINE__);
    const network n = moe();
    const tess_model_opts opts = TESS_MODEL_OPTS(SAMPLES, LENGTH, 2, .input_width = PATCH,
                                                 .recompute = 1, .ep = test_size());
    tess_mesh *mesh = test_mesh(test_size(), 1);
    tess_model *model = NULL;
    ALL_OK(tess_model_create(mesh, n.layers, n.count, &opts, &model));
    load(&n, mesh, model);
    int64_t first = 0;
    const tess_batch batch = batch_of(&n, model, &first);
    ALL_OK(tess_model_train(model, &batch));
    ALL_OK(tess_model_loss(model, NULL, NULL));
    const standin_counters before = standin_count();
    EXPECT_OK(tess_model_train(model, &batch));
    const standin_counters after = standin_count();
    EXPECT(after.host_waits - before.host_waits <= 2 * opts.micro_batches + 1);
    EXPECT(after.allocations == before.allocations);
    EXPECT(after.misaligned_products == before.misaligned_products);
    tess_model_release(&model);
}

/* A loss of the program's own: the sum of the input. */
static tess_status declare_sum(void *state, const void *opts, tess_layer_setup *setup) {
    setup->output_width = 0;
    return opts ? tess_layer_add_param(setup, opts, NULL) : TESS_OK;
}

static tess_status forward_sum(void *state, const tess_layer_pass *p) {
    return TESS_OK;
}

static tess_status backward_sum(void *state, const tess_layer_pass *p) {
    return tess_op_fill(p->stream, p->input_grad.data, p->input_grad.dtype,
                        p->input_grad.shape.dims[0] * p->input_stride, 1);
}

static const tess_layer_ops sum_layer = TESS_LAYER_OPS(0, declare_sum, forward_sum, backward_sum);

static tess_status declare_param(void *state, const void *opts, tess_layer_setup *setup) {
    return tess_layer_add_param(setup, opts, NULL);
}

static void a_chain_of_ties_across_stages_is_refused(void **state) {
    const tess_layer_ops ops = TESS_LAYER_OPS(0, declare_param, forward_sum, backward_sum);
    const tess_layer_param first = TESS_LAYER_PARAM("w", TESS_SHAPE(WIDTH), TESS_TP_SEQUENCE);
    tess_layer_param second = first, third = first;
    second.tied_to = "a.w";
    third.tied_to = "b.w";
    const tess_layer layers[] = {TESS_LAYER(&ops, &first, "a"), TESS_LAYER(&ops, &second, "b"),
                                 TESS_LAYER(&sum_layer, &third, "c")};
    const tess_axis axes[] = {{"pp", 3}, {"dp", 1}, {"tp", 1}};
    const tess_model_opts opts = TESS_MODEL_OPTS(SAMPLES, LENGTH, .input_width = WIDTH);
    tess_model_info info = TESS_MODEL_INFO;
    EXPECT_ERROR(tess_model_estimate(axes, 3, 0, TESS_DEVICE_CPU, 1, layers, 3, &opts, &info),
                 TESS_ERR_UNSUPPORTED, "itself tied to \"a\"");
    third.tied_to = "a.w";
    EXPECT_OK(tess_model_estimate(axes, 3, 0, TESS_DEVICE_CPU, 1, layers, 3, &opts, &info));
}

static void a_model_may_end_in_its_own_loss(void **state) {
    const tess_embedding_opts table = TESS_EMBEDDING_OPTS("table", 1, 4 * 12);
    const tess_layer layers[] = {TESS_LAYER(tess_embedding_layer(), &table),
                                 TESS_LAYER(&sum_layer, NULL, "sum")};
    const tess_model_opts opts = TESS_MODEL_OPTS(SAMPLES, LENGTH);
    tess_model *model = NULL;
    ALL_OK(tess_model_create(test_mesh(test_size(), 1), layers, 2, &opts, &model));
    const int32_t ids[TOKENS] = {0};
    ALL_OK(tess_model_train(
        model, &(tess_batch)TESS_BATCH(tess_model_share(model, SAMPLES, NULL), .ids = ids)));
    const tess_sharded_tensor *grad = NULL;
    ALL_OK(tess_param_grad_shard(tess_unit_param(tess_fsdp_unit(tess_model_fsdp(model), 0), 0),
                                 &grad));
    if (test_rank() == 0)
        EXPECT(*(float *)test_to_host(grad->pieces[0].data, sizeof(float)) == TOKENS);
    EXPECT_ERROR(tess_model_loss(model, NULL, NULL), TESS_ERR_ARGUMENT, "ends in a head");
    tess_model_release(&model);
}

static void refuse(network n, int index, tess_layer layer, tess_status status, const char *text) {
    const tess_model_opts opts = TESS_MODEL_OPTS(SAMPLES, LENGTH);
    tess_model *model = NULL;
    if (test_rank() == test_size() - 1) n.layers[index] = layer;
    ALL_ERROR(tess_model_create(test_mesh(1, test_size()), n.layers, n.count, &opts, &model),
              status, text);
    EXPECT(!model);
}

static void bad_models_are_refused_on_every_rank(void **state) {
    const tess_layer_param unstyled = TESS_LAYER_PARAM("gain", TESS_SHAPE(WIDTH));
    const tess_attention_opts four_heads =
        TESS_ATTENTION_OPTS(.qkv = "a", .output = "b", .heads = 4);
    const tess_embedding_opts few = TESS_EMBEDDING_OPTS("wpe", LENGTH - 1, WIDTH, .by_position = 1);
    const tess_head_opts stray = TESS_HEAD_OPTS(NULL, "lm_head", "wte", CLASSES);
    const tess_head_opts wider = TESS_HEAD_OPTS(NULL, "lm_head", "wte.weight", CLASSES + 1);
    const tess_experts_opts greedy =
        TESS_EXPERTS_OPTS(&gated_expert, "router", "experts", NULL, 2, 3);
    const struct {
        int index;
        tess_layer layer;
        const char *text;
    } cases[] = {
        {4, TESS_LAYER(&sum_layer, &unstyled), "\"gain\" has no TP style"},
        {2, TESS_LAYER(tess_attention_layer(), &four_heads, "h.0"), "layer 2 in h.0: 4 heads"},
        {1, TESS_LAYER(tess_embedding_layer(), &few), "6 positions"},
        {0, TESS_LAYER(tess_norm_layer(), &norm), "it has no input"},
        {4, TESS_LAYER(tess_norm_layer(), &norm), "nothing takes the last layer's output"},
        {3, TESS_LAYER(tess_head_layer(), &head), "the layer before it has no output"},
        {3, TESS_LAYER(tess_linear_layer(), &column), "its input is split"},
        {3, TESS_LAYER(tess_linear_layer(), &row), "needs the output of a COLUMN"},
        {3, TESS_LAYER(tess_linear_layer(), &patch), "takes 9 features"},
        {3, TESS_LAYER(tess_experts_layer(), &greedy), "choose 3 of 2 experts"},
        {3, TESS_LAYER(NULL), "its ops lack"},
        {4, TESS_LAYER(tess_head_layer(), &wider), "of another shape"}};
    for (int i = 0; i < COUNT(cases); i++) {
        refuse(gpt2(), cases[i].index, cases[i].layer, TESS_ERR_ARGUMENT, cases[i].text);
    }
    refuse(gpt2(), 4, (tess_layer)TESS_LAYER(tess_head_layer(), &stray), TESS_ERR_NOT_FOUND,
           "no earlier parameter");
}

static void bad_batches_are_refused(void **state) {
    const network n = gpt2();
    const tess_model_opts opts = TESS_MODEL_OPTS(1, LENGTH);
    tess_model *model = NULL;
    ALL_OK(tess_model_create(test_mesh(1, test_size()), n.layers, n.count, &opts, &model));
    const int32_t ids[TOKENS] = {1}, outside[LENGTH] = {0, CLASSES};
    const struct {
        tess_batch batch;
        const char *text;
    } cases[] = {{TESS_BATCH(2, 0, ids, ids), "at most 1 of 7"},
                 {TESS_BATCH(1, LENGTH + 1, ids, ids), "at most 1 of 7"},
                 {TESS_BATCH(1, 0, NULL, ids), "no ids"},
                 {TESS_BATCH(1, 0, ids), "no targets"},
                 {TESS_BATCH(1, 0, outside, ids), "token 1 has the id 11"},
                 {TESS_BATCH(1, 0, ids, ids, ids, 1), "`documents`"}};
    for (int i = 0; i < COUNT(cases); i++) {
        EXPECT_ERROR(tess_model_train(model, &cases[i].batch), TESS_ERR_ARGUMENT, cases[i].text);
    }
    ALL_OK(tess_model_train(model, &(tess_batch)TESS_BATCH(1, 0, ids, ids)));
    tess_model_release(&model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(models_follow_pytorch_on_every_mesh),
        RANK_TEST(models_follow_pytorch_in_stages_and_with_split_samples),
        RANK_TEST(experts_follow_pytorch_at_any_load),
        RANK_TEST(first_values_and_short_batches_do_not_depend_on_the_plan),
        RANK_TEST(exact_mode_keeps_every_bit),
        RANK_TEST(uneven_models_have_no_misaligned_product),
        RANK_TEST(experts_wait_once_a_layer_and_allocate_nothing),
        RANK_TEST(adapters_learn_alike_on_every_mesh),
        RANK_TEST(a_chain_of_ties_across_stages_is_refused),
        RANK_TEST(a_model_may_end_in_its_own_loss),
        RANK_TEST(bad_models_are_refused_on_every_rank),
        RANK_TEST(bad_batches_are_refused)};
    return RUN_RANK_TESTS(tests);
}
