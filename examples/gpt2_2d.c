/* Fine-tunes GPT-2 with FSDP and tensor parallelism.
 *
 *     mpirun -n 4 gpt2_2d TP STEPS MODEL TOKENS CHECKPOINT [cuda]
 *
 * MODEL is a download of openai-community/gpt2, and TOKENS a file of uint32 ids. It resumes from
 * CHECKPOINT if there is one, on any mesh, trains up to STEPS and saves there. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/tessera.h>
#include <unistd.h>

enum { VOCABULARY = 50257, POSITIONS = 1024, WIDTH = 768, HEADS = 12, BLOCKS = 12 };
enum { BATCH = 4, LENGTH = 64 };

static const tess_embedding_opts wte = TESS_EMBEDDING_OPTS("wte", VOCABULARY, WIDTH);
static const tess_embedding_opts wpe =
    TESS_EMBEDDING_OPTS("wpe", POSITIONS, WIDTH, .by_position = 1);
static const tess_norm_opts ln_1 = TESS_NORM_OPTS("ln_1", .kind = TESS_LAYER_NORM);
static const tess_norm_opts ln_2 = TESS_NORM_OPTS("ln_2", .kind = TESS_LAYER_NORM);
static const tess_norm_opts ln_f = TESS_NORM_OPTS("ln_f", .kind = TESS_LAYER_NORM);
static const tess_attention_opts attention =
    TESS_ATTENTION_OPTS(&ln_1, .qkv = "attn.c_attn", .output = "attn.c_proj", .heads = HEADS,
                        .causal = 1, .qkv_bias = 1, .output_bias = 1, .transposed = 1);
static const tess_mlp_opts mlp =
    TESS_MLP_OPTS(&ln_2, .up = "mlp.c_fc", .down = "mlp.c_proj", .width = 4 * WIDTH,
                  .activation = TESS_GELU_TANH, .bias = 1, .transposed = 1);
static const tess_head_opts head =
    TESS_HEAD_OPTS(&ln_f, "lm_head", .tied_to = "wte.weight", .classes = VOCABULARY);

static tess_context *context;

static void check(tess_status status) {
    if (status == TESS_OK) return;
    fprintf(stderr, "gpt2_2d: %s\n", tess_error_message());
    if (context) tess_context_abort(context, 1);
    exit(1);
}

static tess_model *create_model(tess_mesh *mesh) {
    char scopes[BLOCKS][16];
    tess_layer layers[2 * BLOCKS + 3] = {TESS_LAYER(tess_embedding_layer(), &wte),
                                         TESS_LAYER(tess_embedding_layer(), &wpe)};
    int count = 2;
    for (int i = 0; i < BLOCKS; i++) {
        snprintf(scopes[i], sizeof scopes[i], "h.%d", i);
        layers[count++] = (tess_layer)TESS_LAYER(tess_attention_layer(), &attention, scopes[i]);
        layers[count++] = (tess_layer)TESS_LAYER(tess_mlp_layer(), &mlp, scopes[i]);
    }
    layers[count++] = (tess_layer)TESS_LAYER(tess_head_layer(), &head);
    const tess_model_opts opts = TESS_MODEL_OPTS(BATCH, LENGTH, .sequence_parallel = 1);
    tess_model *model;
    check(tess_model_create(mesh, layers, count, &opts, &model));
    return model;
}

/* The download holds the tied head once, and each block's mask beside its weights. */
static void load_pretrained(tess_mesh *mesh, tess_fsdp *fsdp, const char *folder) {
    const tess_rename saved_by_transformers = {"model/transformer.", "model/"};
    const tess_load_opts opts =
        TESS_LOAD_OPTS(.allow = TESS_KEY_UNEXPECTED, .renames = &saved_by_transformers,
                       .rename_count = 1);
    tess_state_dict *weights;
    check(tess_state_dict_create(context, NULL, &weights));
    check(tess_fsdp_get_state_dict(fsdp, weights));
    check(tess_state_dict_remove(weights, "model/lm_head.weight"));
    check(tess_checkpoint_load(mesh, weights, folder, &opts, NULL));
    tess_state_dict_release(&weights);
}

static double train_step(tess_model *model, tess_optim *optim, const char *path, int64_t step) {
    int32_t tokens[BATCH * LENGTH + 1];
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, step * BATCH * LENGTH * 4, SEEK_SET) != 0 ||
        fread(tokens, sizeof tokens, 1, file) != 1) {
        check(tess_error_set(TESS_ERR_IO, "cannot read step %ld's ids from %s", (long)step + 1,
                             path));
    }
    if (file) fclose(file);
    int64_t first;
    const int64_t samples = tess_model_share(model, BATCH, &first);
    const int32_t *ids = tokens + first * LENGTH;
    const tess_batch batch = TESS_BATCH(samples, .ids = ids, .targets = ids + 1);
    double loss;
    check(tess_model_train(model, &batch));
    check(tess_optim_step(optim));
    check(tess_model_loss(model, &loss, NULL));
    return loss;
}

int main(int argc, char **argv) {
    if (argc < 6 || argc > 7 || (argc == 7 && strcmp(argv[6], "cuda") != 0)) {
        fprintf(stderr, "usage: gpt2_2d TP STEPS MODEL TOKENS CHECKPOINT [cuda]\n");
        return 2;
    }
    const tess_device device = argc == 7 ? TESS_DEVICE_CUDA : TESS_DEVICE_CPU;
    const tess_axis axes[] = {{"dp", TESS_INFER}, {"tp", strtol(argv[1], NULL, 10)}};
    tess_mesh *mesh;
    check(tess_context_create(&(tess_context_opts)TESS_CONTEXT_OPTS(.device = device), &context));
    check(tess_mesh_create(context, axes, 2, NULL, &mesh));
    tess_model *model = create_model(mesh);
    tess_fsdp *fsdp = tess_model_fsdp(model);

    const tess_optim_group adamw = TESS_OPTIM_GROUP(.lr = 3e-5, .weight_decay = 0.01);
    tess_optim *optim;
    tess_state_dict *state;
    int64_t step = 0;
    check(tess_optim_create(fsdp, &adamw, 1, &(tess_optim_opts)TESS_OPTIM_OPTS(.max_norm = 1),
                            &optim));
    check(tess_state_dict_create(context, NULL, &state));
    check(tess_fsdp_get_state_dict(fsdp, state));
    check(tess_optim_get_state_dict(optim, state));
    if (access(argv[5], F_OK) == 0) {
        check(tess_checkpoint_load(mesh, state, argv[5], NULL, NULL));
        check(tess_optim_set_state_dict(optim, state, NULL));
        check(tess_state_dict_get_int(state, "step", &step));
    } else {
        load_pretrained(mesh, fsdp, argv[3]);
    }

    for (const int64_t last = strtol(argv[2], NULL, 10); step < last; step++) {
        const double loss = train_step(model, optim, argv[4], step);
        if (tess_context_rank(context) == 0) printf("step %ld loss %.6f\n", (long)step + 1, loss);
    }
    check(tess_state_dict_set_int(state, "step", step, TESS_SCOPE_REPLICATED));
    check(tess_checkpoint_save(mesh, state, argv[5], NULL));

    tess_state_dict_release(&state);
    tess_optim_release(&optim);
    tess_model_release(&model);
    tess_mesh_release(&mesh);
    check(tess_context_destroy(&context));
    return 0;
}
