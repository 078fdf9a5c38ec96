/* Usage: mpirun -n 4 PROGRAM TP STEPS CHECKPOINT [cuda] */
#include "trainer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WIDTH = 6, HIDDEN = 25, BATCH = 16 };
enum { UP, DOWN };

typedef struct trainer {
    tess_mesh *mesh;
    tess_group *dp, *tp;
    tess_stream *stream;
    tess_fsdp *fsdp;
    tess_optim *optim;
    tess_dtensor *batch;
    tess_rng rng;
    int64_t step, tokens, features; /* tokens and hidden features of this rank */
    tess_unit *unit;
    float *x, *y, *target;
    float *hidden, *squared, *squared_grad;
} trainer;

static tess_context *context;

static void check(tess_status status) {
    if (status == TESS_OK) return;
    fprintf(stderr, "%s: %s\n", tess_status_name(status), tess_error_message());
    if (context) tess_context_abort(context, 1);
    exit(1);
}

/* The context frees these when it is destroyed. */
static float *floats(int64_t count) {
    void *data;
    check(tess_memory_alloc(context, TESS_MEMORY_DEVICE, count * sizeof(float), &data));
    return data;
}

static tess_status make_weight(const tess_group *tp, const tess_shape *shape, int32_t dim,
                               void **weight) {
    *weight = weight_create(tp, shape, dim);
    return *weight ? TESS_OK : tess_error_set(TESS_ERR_MEMORY, "no memory for a weight");
}

static tess_status make_sample(void *tp, const tess_shape *shape, void **param) {
    return make_weight(tp, shape, 0, param);
}

static void release_sample(void *tp, void *param) {
    (void)tp;
    free(param);
}

static void *view_data(void *tp, void *view) {
    (void)tp;
    return weight_data(view);
}

/* Adds the one unit, and puts its first values in `initial` as ordinary whole matrices. */
static void add_unit(trainer *t, tess_state_dict *initial) {
    const tess_shape shapes[] = {
        [UP] = TESS_SHAPE(HIDDEN, WIDTH), [DOWN] = TESS_SHAPE(WIDTH, HIDDEN)};
    tess_param_spec specs[2];
    const char *const keys[] = {[UP] = "model/up.weight", [DOWN] = "model/down.weight"};
    for (int i = UP; i <= DOWN; i++) {
        specs[i] = (tess_param_spec)TESS_PARAM_SPEC(.name = keys[i] + strlen("model/"));
        check(make_weight(t->tp, &shapes[i], i == UP ? 0 : 1, &specs[i].param));
        const tess_tensor whole = {floats(HIDDEN * WIDTH), TESS_F32, TESS_MEMORY_DEVICE, shapes[i]};
        check(tess_state_dict_add_tensor(initial, keys[i], &whole, TESS_SCOPE_REPLICATED));
        check(tess_random_normal(t->stream, &t->rng, tess_state_dict_find(initial, keys[i]), 0,
                                 0.1F));
    }
    t->features = weight_rows(specs[UP].param);
    check(tess_fsdp_add_unit(t->fsdp, "mlp", specs, 2, NULL, &t->unit));
    free(specs[UP].param);
    free(specs[DOWN].param);
}

static void build_model(trainer *t, tess_extension *extension) {
    const tess_fsdp_opts opts =
        TESS_FSDP_OPTS(.storage = TESS_STORAGE_FLAT, .extension = extension);
    const tess_state_dict_opts full = TESS_STATE_DICT_OPTS(.kind = TESS_STATE_FULL);
    tess_state_dict *initial;
    check(tess_fsdp_create(t->mesh, "dp", &opts, &t->fsdp));
    check(tess_state_dict_create(context, &full, &initial));
    add_unit(t, initial);
    check(tess_fsdp_prepare(t->fsdp));
    check(tess_fsdp_set_state_dict(t->fsdp, initial, NULL));
    tess_state_dict_release(&initial);

    const tess_optim_group group = TESS_OPTIM_GROUP(.lr = 0.03, .weight_decay = 0.01);
    check(tess_optim_create(t->fsdp, &group, 1, NULL, &t->optim));
    t->y = floats(t->tokens * WIDTH);
    t->target = floats(t->tokens * WIDTH);
    t->hidden = floats(t->tokens * t->features);
    t->squared = floats(t->tokens * t->features);
    t->squared_grad = floats(t->tokens * t->features);
}

/* out = alpha * a * b for each element, as a batch of 1 x 1 products. */
static void multiply(const trainer *t, float *out, float *a, float *b, int64_t count, float alpha) {
    tess_gemm gemm = TESS_GEMM(.m = 1, .n = 1, .k = 1, .batch = count, .alpha = alpha);
    gemm.a = gemm.b = gemm.c = (tess_matrix){.dtype = TESS_F32, .batch_stride = 1};
    gemm.a.data = a;
    gemm.b.data = b;
    gemm.c.data = out;
    if (count > 0) check(tess_op_gemm(t->stream, &gemm));
}

static void linear(const trainer *t, int index, product which, float *x, float *y) {
    tess_param *param = tess_unit_param(t->unit, index);
    tess_view view;
    check(which == PRODUCT_WEIGHT_GRAD ? tess_param_grad(param, &view)
                                       : tess_param_value(param, &view));
    check(weight_multiply(t->stream, which, view.object, x, y, t->tokens));
}

static void forward(const trainer *t) {
    check(tess_unit_pre_forward(t->unit));
    linear(t, UP, PRODUCT_OUTPUT, t->x, t->hidden);
    multiply(t, t->squared, t->hidden, t->hidden, t->tokens * t->features, 1);
    linear(t, DOWN, PRODUCT_OUTPUT, t->squared, t->y);
    check(
        tess_group_all_reduce(t->tp, t->stream, t->y, t->y, t->tokens * WIDTH, TESS_F32, TESS_SUM));
    check(tess_unit_post_forward(t->unit));
}

/* The gradient of the output is in `y`; that of `hidden` takes the place of `squared`. */
static void backward(const trainer *t) {
    check(tess_unit_pre_backward(t->unit));
    linear(t, DOWN, PRODUCT_WEIGHT_GRAD, t->squared, t->y);
    linear(t, DOWN, PRODUCT_INPUT_GRAD, t->squared_grad, t->y);
    multiply(t, t->squared, t->squared_grad, t->hidden, t->tokens * t->features, 2);
    linear(t, UP, PRODUCT_WEIGHT_GRAD, t->x, t->squared);
    check(tess_unit_post_backward(t->unit));
}

static double train_step(trainer *t) {
    const int64_t numel = t->tokens * WIDTH;
    float errors[BATCH * WIDTH];
    double sum = 0;
    check(tess_random_normal(t->stream, &t->rng, tess_dtensor_sharded(t->batch), 0, 1));
    multiply(t, t->target, t->x, t->x, numel, 1);
    forward(t);

    check(tess_op_add(t->stream, t->y, TESS_F32, t->target, TESS_F32, numel, -1));
    check(tess_op_download(t->stream, errors, t->y, numel * sizeof(float)));
    check(tess_op_cast(t->stream, t->y, TESS_F32, t->y, TESS_F32, numel,
                       2.0 * tess_group_size(t->dp) / (BATCH * WIDTH)));
    backward(t);
    check(tess_fsdp_end_backward(t->fsdp));
    check(tess_optim_step(t->optim));

    for (int64_t i = 0; i < numel; i++) sum += (double)errors[i] * errors[i];
    check(tess_group_host_all_reduce(t->dp, &sum, 1, TESS_SUM));
    return sum / (BATCH * WIDTH);
}

static tess_state_dict *get_state(const trainer *t) {
    const tess_state_dict_opts opts = TESS_STATE_DICT_OPTS(.kind = weight_state_kind);
    tess_state_dict *state;
    check(tess_state_dict_create(context, &opts, &state));
    check(tess_fsdp_get_state_dict(t->fsdp, state));
    check(tess_optim_get_state_dict(t->optim, state));
    check(tess_state_dict_set_int(state, "step", t->step, TESS_SCOPE_REPLICATED));
    check(tess_state_dict_set_rng(state, "rng", &t->rng, TESS_SCOPE_REPLICATED));
    return state;
}

static void resume(trainer *t, const char *path) {
    tess_state_dict *state = get_state(t);
    check(tess_checkpoint_load(t->mesh, state, path, NULL, NULL));
    check(tess_fsdp_set_state_dict(t->fsdp, state, NULL));
    check(tess_optim_set_state_dict(t->optim, state, NULL));
    check(tess_state_dict_get_int(state, "step", &t->step));
    check(tess_state_dict_get_rng(state, "rng", &t->rng));
    tess_state_dict_release(&state);
}

static void start(trainer *t, int64_t tp) {
    const tess_layout rows = {TESS_SHAPE(BATCH, WIDTH), {TESS_SHARD(0)}};
    t->stream = tess_context_stream(context);
    check(tess_mesh_create(context, (tess_axis[]){{"dp", TESS_INFER}, {"tp", tp}}, 2, NULL,
                           &t->mesh));
    check(tess_mesh_axis_group(t->mesh, "dp", &t->dp));
    check(tess_mesh_axis_group(t->mesh, "tp", &t->tp));
    check(tess_dtensor_create(t->mesh, &rows, TESS_F32, NULL, &t->batch));
    t->x = tess_dtensor_local(t->batch)->data;
    t->tokens = tess_dtensor_local(t->batch)->shape.dims[0];

    tess_extension *extension;
    check(weight_extension(&extension));
    const tess_ext_samples samples =
        TESS_EXT_SAMPLES(.make = make_sample, .release = release_sample, .view_data = view_data,
                         .user = t->tp);
    check(tess_ext_check(extension, t->mesh, "dp", &samples));
    build_model(t, extension);
    tess_extension_release(&extension);
}

int main(int argc, char **argv) {
    const bool cuda = argc == 5 && strcmp(argv[4], "cuda") == 0;
    if (argc != 4 + cuda) {
        fprintf(stderr, "usage: %s TP STEPS CHECKPOINT [cuda]\n", argv[0]);
        return 2;
    }
    tess_context_opts opts = TESS_CONTEXT_OPTS();
    trainer t = {.rng = {.seed = 1}};
    if (cuda) opts.device = TESS_DEVICE_CUDA;
    check(tess_context_create(&opts, &context));
    start(&t, strtol(argv[1], NULL, 10));
    if (access(argv[3], F_OK) == 0) resume(&t, argv[3]);

    for (const int64_t last = strtol(argv[2], NULL, 10); t.step < last; t.step++) {
        const double loss = train_step(&t);
        if (tess_context_rank(context) == 0) printf("step %ld loss %.6f\n", (long)t.step + 1, loss);
    }

    tess_state_dict *state = get_state(&t);
    check(tess_checkpoint_save(t.mesh, state, argv[3], NULL));
    tess_state_dict_release(&state);
    tess_optim_release(&t.optim);
    tess_fsdp_release(&t.fsdp);
    tess_dtensor_release(&t.batch);
    tess_mesh_release(&t.mesh);
    check(tess_context_destroy(&context));
    return 0;
}
