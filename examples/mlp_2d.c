/* An MLP, y = down(up(x)^2), that learns to square its input, with FSDP and tensor parallelism.
 *
 *     mpirun -n 4 mlp_2d TP STEPS CHECKPOINT [cuda]
 *
 * It resumes from CHECKPOINT if there is one, on any mesh, trains up to STEPS and saves there. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/tessera.h>
#include <unistd.h>

enum { WIDTH = 6, HIDDEN = 25, BATCH = 16 };

static const tess_tp_param params[] = {{"up.weight", TESS_SHAPE(HIDDEN, WIDTH)},
                                       {"down.weight", TESS_SHAPE(WIDTH, HIDDEN)}};
static const tess_tp_rule rules[] = {{"up", TESS_TP_COLUMN}, {"down", TESS_TP_ROW}};

static tess_context *context;
static tess_stream *stream;
static tess_tp *tp;
static tess_rng rng = {.seed = 1};

static void check(tess_status status) {
    if (status == TESS_OK) return;
    fprintf(stderr, "mlp_2d: %s\n", tess_error_message());
    if (context) tess_context_abort(context, 1);
    exit(1);
}

static tess_tensor activation(int64_t rows, int64_t columns) {
    tess_tensor t = {NULL, TESS_F32, TESS_MEMORY_DEVICE, TESS_SHAPE(rows, columns)};
    check(tess_memory_alloc(context, t.memory, rows * columns * sizeof(float), &t.data));
    return t;
}

/* out = alpha * a * b, element by element. A real program launches a kernel of its own on the
 * stream here; a batch of 1 x 1 products does the job on either device. */
static void multiply(tess_tensor out, tess_tensor a, tess_tensor b, float alpha) {
    const tess_gemm gemm =
        TESS_GEMM(.m = 1, .n = 1, .k = 1, .a = {a.data, TESS_F32, 0, 1, 1},
                  .b = {b.data, TESS_F32, 0, 1, 1}, .c = {out.data, TESS_F32, 0, 1, 1},
                  .batch = tess_shape_numel(&out.shape), .alpha = alpha);
    if (gemm.batch > 0) check(tess_op_gemm(stream, &gemm));
}

/* Adds a unit of one weight, and returns how many of its rows tensor parallelism gives this rank.
 */
static int64_t add_layer(tess_fsdp *fsdp, const tess_tp_plan *plan, int index) {
    tess_dtensor *weight;
    tess_unit *unit;
    check(tess_tp_plan_dtensor(plan, index, tp, TESS_F32, &weight));
    const tess_param_spec spec = TESS_PARAM_SPEC(.name = params[index].name, .param = weight);
    check(tess_fsdp_add_unit(fsdp, spec.name, &spec, 1, NULL, &unit));
    check(tess_random_normal(stream, &rng, tess_param_shard(tess_unit_param(unit, 0)), 0, 0.1F));
    const int64_t rows = tess_dtensor_local(weight)->shape.dims[0];
    tess_dtensor_release(&weight);
    return rows;
}

typedef tess_status (*layer_pass)(tess_tp *, const tess_tp_linear *);

static void forward(tess_unit *unit, layer_pass pass, const tess_tensor *x, const tess_tensor *y) {
    tess_view w;
    check(tess_unit_pre_forward(unit));
    check(tess_param_value(tess_unit_param(unit, 0), &w));
    check(pass(tp, &(tess_tp_linear)TESS_TP_LINEAR(.weight = w.object, .input = x, .output = {y})));
    check(tess_unit_post_forward(unit));
}

static void backward(tess_unit *unit, layer_pass pass, const tess_tensor *x, const tess_tensor *dy,
                     const tess_tensor *dx) {
    tess_view w, dw;
    check(tess_unit_pre_backward(unit));
    check(tess_param_value(tess_unit_param(unit, 0), &w));
    check(tess_param_grad(tess_unit_param(unit, 0), &dw));
    tess_tp_linear args = TESS_TP_LINEAR(.weight = w.object, .input = x, .output_grad = dy);
    args.input_grad.tensor = dx;
    args.weight_grad = (tess_tp_result){&dw.local, dw.accumulate};
    check(pass(tp, &args));
    check(tess_unit_post_backward(unit));
}

/* Returns the mean squared error over all ranks' rows, and leaves its gradient in `y`. */
static double loss(tess_group *dp, tess_tensor y, tess_tensor target) {
    const int64_t numel = tess_shape_numel(&y.shape);
    float errors[BATCH * WIDTH];
    double mean = 0;
    check(tess_op_add(stream, y.data, TESS_F32, target.data, TESS_F32, numel, -1));
    check(tess_op_download(stream, errors, y.data, numel * sizeof(float)));
    for (int64_t i = 0; i < numel; i++) mean += (double)errors[i] * errors[i] / (BATCH * WIDTH);
    check(tess_group_host_all_reduce(dp, &mean, 1, TESS_SUM));
    const double scale = 2.0 * tess_group_size(dp) / (BATCH * WIDTH); /* FSDP averages over dp */
    check(tess_op_cast(stream, y.data, TESS_F32, y.data, TESS_F32, numel, scale));
    return mean;
}

/* Trains from `step` up to `last`, and returns the step reached. */
static int64_t train(tess_mesh *mesh, tess_fsdp *fsdp, tess_optim *optim, int64_t features,
                     int64_t step, int64_t last) {
    const tess_layout by_rows = {TESS_SHAPE(BATCH, WIDTH), {TESS_SHARD(0), TESS_REPLICATE}};
    tess_unit *up = tess_fsdp_unit(fsdp, 0), *down = tess_fsdp_unit(fsdp, 1);
    tess_dtensor *batch;
    tess_group *dp;
    check(tess_dtensor_create(mesh, &by_rows, TESS_F32, NULL, &batch));
    check(tess_mesh_axis_group(mesh, "dp", &dp));
    const tess_tensor x = *tess_dtensor_local(batch);
    const int64_t rows = x.shape.dims[0];
    const tess_tensor y = activation(rows, WIDTH), target = activation(rows, WIDTH);
    const tess_tensor h = activation(rows, features), dh = activation(rows, features);
    const tess_tensor squared = activation(rows, features), dsquared = activation(rows, features);

    for (; step < last; step++) {
        check(tess_random_normal(stream, &rng, tess_dtensor_sharded(batch), 0, 1));
        multiply(target, x, x, 1);
        forward(up, tess_tp_column_forward, &x, &h);
        multiply(squared, h, h, 1);
        forward(down, tess_tp_row_forward, &squared, &y);
        const double error = loss(dp, y, target);
        backward(down, tess_tp_row_backward, &squared, &y, &dsquared);
        multiply(dh, dsquared, h, 2);
        backward(up, tess_tp_column_backward, &x, &dh, NULL);
        check(tess_fsdp_end_backward(fsdp));
        check(tess_optim_step(optim));
        if (tess_context_rank(context) == 0) printf("step %ld loss %.6f\n", (long)step + 1, error);
    }
    tess_dtensor_release(&batch);
    return step;
}

int main(int argc, char **argv) {
    if (argc < 4 || argc > 5 || (argc == 5 && strcmp(argv[4], "cuda") != 0)) {
        fprintf(stderr, "usage: mlp_2d TP STEPS CHECKPOINT [cuda]\n");
        return 2;
    }
    const tess_device device = argc == 5 ? TESS_DEVICE_CUDA : TESS_DEVICE_CPU;
    const tess_axis axes[] = {{"dp", TESS_INFER}, {"tp", strtol(argv[1], NULL, 10)}};
    tess_mesh *mesh;
    check(tess_context_create(&(tess_context_opts)TESS_CONTEXT_OPTS(.device = device), &context));
    stream = tess_context_stream(context);
    check(tess_mesh_create(context, axes, 2, NULL, &mesh));

    tess_tp_plan *plan;
    tess_fsdp *fsdp;
    tess_optim *optim;
    const tess_optim_group adamw = TESS_OPTIM_GROUP(.lr = 0.03, .weight_decay = 0.01);
    tess_context_set_extension(context, tess_extension_dtensor());
    check(tess_tp_create(mesh, "tp", NULL, &tp));
    check(tess_tp_plan_create(rules, 2, params, 2, &plan));
    check(tess_fsdp_create(mesh, "dp", NULL, &fsdp));
    const int64_t features = add_layer(fsdp, plan, 0);
    add_layer(fsdp, plan, 1);
    check(tess_fsdp_prepare(fsdp));
    check(tess_optim_create(fsdp, &adamw, 1, NULL, &optim));

    tess_state_dict *state;
    int64_t step = 0;
    check(tess_state_dict_create(context, NULL, &state));
    check(tess_fsdp_get_state_dict(fsdp, state));
    check(tess_optim_get_state_dict(optim, state));
    if (access(argv[3], F_OK) == 0) {
        check(tess_checkpoint_load(mesh, state, argv[3], NULL, NULL));
        check(tess_fsdp_set_state_dict(fsdp, state, NULL));
        check(tess_optim_set_state_dict(optim, state, NULL));
        check(tess_state_dict_get_int(state, "step", &step));
        check(tess_state_dict_get_rng(state, "rng", &rng));
    }
    step = train(mesh, fsdp, optim, features, step, strtol(argv[2], NULL, 10));
    check(tess_state_dict_set_int(state, "step", step, TESS_SCOPE_REPLICATED));
    check(tess_state_dict_set_rng(state, "rng", &rng, TESS_SCOPE_REPLICATED));
    check(tess_checkpoint_save(mesh, state, argv[3], NULL));

    tess_state_dict_release(&state);
    tess_optim_release(&optim);
    tess_fsdp_release(&fsdp);
    tess_tp_plan_release(&plan);
    tess_tp_release(&tp);
    tess_mesh_release(&mesh);
    check(tess_context_destroy(&context));
    return 0;
}
