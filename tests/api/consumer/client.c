/* A program written against the first release. Every later release must compile and run it as it
 * is, as C and as C++: add other clients, but do not edit this one.
 *
 *     mpirun -n 2 client CHECKPOINT_FOLDER
 *
 * It trains a linear classifier with FSDP, saving half-way, then resumes from there with tensor
 * parallelism and flat storage, and checks that both runs end at the same, lower, loss. */
#include <stdio.h>
#include <tessera/tessera.h>

enum { TOKENS = 8, FEATURES = 6, CLASSES = 5, SAVED_STEP = 10, LAST_STEP = 20 };

static tess_context *context;

static void check(tess_status status) {
    if (status == TESS_OK) return;
    fprintf(stderr, "%s: %s\n", tess_status_name(status), tess_error_message());
    tess_context_abort(context, 1);
}

typedef struct model {
    tess_mesh *mesh;
    tess_tp *tp;
    tess_tp_loss *loss;
    tess_fsdp *fsdp;
    tess_unit *unit;
    tess_optim *optim;
    tess_state_dict *state;
} model;

static void build(model *m, int64_t tp_ranks, tess_storage storage) {
    const tess_axis axes[] = {{"dp", TESS_INFER}, {"tp", tp_ranks}};
    check(tess_mesh_create(context, axes, 2, NULL, &m->mesh));
    check(tess_tp_create(m->mesh, "tp", NULL, &m->tp));

    const tess_tp_rule rule = {"head", TESS_TP_VOCABULARY, 0, NULL};
    const tess_tp_param head = {"head.weight", TESS_SHAPE(CLASSES, FEATURES)};
    tess_tp_plan *plan;
    tess_dtensor *weight;
    check(tess_tp_plan_create(&rule, 1, &head, 1, &plan));
    check(tess_tp_plan_dtensor(plan, 0, m->tp, TESS_F32, &weight));
    check(tess_tp_loss_create(m->tp, weight, TESS_IGNORE_INDEX, NULL, &m->loss));

    const tess_fsdp_opts opts =
        TESS_FSDP_OPTS(.storage = storage, .extension = tess_extension_dtensor());
    const tess_param_spec spec = TESS_PARAM_SPEC(.name = head.name, .param = weight);
    check(tess_fsdp_create(m->mesh, "dp", &opts, &m->fsdp));
    check(tess_fsdp_add_unit(m->fsdp, "head", &spec, 1, NULL, &m->unit));
    check(tess_fsdp_prepare(m->fsdp));
    tess_dtensor_release(&weight);
    tess_tp_plan_release(&plan);

    tess_rng rng = {7, 0};
    const tess_sharded_tensor *shard = tess_param_shard(tess_unit_param(m->unit, 0));
    check(tess_random_normal(tess_context_stream(context), &rng, shard, 0, 0.1F));
    const tess_optim_group group = TESS_OPTIM_GROUP(.lr = 0.1);
    check(tess_optim_create(m->fsdp, &group, 1, NULL, &m->optim));
    check(tess_state_dict_create(context, NULL, &m->state));
    check(tess_fsdp_get_state_dict(m->fsdp, m->state));
    check(tess_optim_get_state_dict(m->optim, m->state));
}

static void release(model *m) {
    tess_state_dict_release(&m->state);
    tess_optim_release(&m->optim);
    tess_fsdp_release(&m->fsdp);
    tess_tp_loss_release(&m->loss);
    tess_tp_release(&m->tp);
    tess_mesh_release(&m->mesh);
}

/* Every data-parallel rank takes the same batch, so any mesh gives the same gradient. */
static double step(model *m) {
    static float inputs[TOKENS][FEATURES], scores[TOKENS * CLASSES];
    static int32_t labels[TOKENS];
    for (int t = 0; t < TOKENS; t++) {
        labels[t] = t % CLASSES;
        inputs[t][labels[t]] = 1;
    }
    tess_param *param = tess_unit_param(m->unit, 0);
    tess_view weight, grad;
    check(tess_unit_pre_forward(m->unit));
    check(tess_param_value(param, &weight));
    const int64_t own_classes = weight.local.shape.dims[0];
    const tess_tensor x = {inputs, TESS_F32, TESS_MEMORY_DEVICE, TESS_SHAPE(TOKENS, FEATURES)};
    const tess_tensor y = {scores, TESS_F32, TESS_MEMORY_DEVICE, TESS_SHAPE(TOKENS, own_classes)};
    const tess_tensor targets = {labels, TESS_I32, TESS_MEMORY_DEVICE, TESS_SHAPE(TOKENS)};
    tess_tp_linear layer = TESS_TP_LINEAR(.weight = (tess_dtensor *)weight.object, .input = &x);
    layer.output.tensor = &y;
    check(tess_tp_column_forward(m->tp, &layer));
    check(tess_unit_post_forward(m->unit));

    check(tess_tp_loss_begin(m->loss, &targets, 1));
    check(tess_tp_cross_entropy(m->loss, &y, &targets, &y));
    check(tess_tp_loss_end(m->loss));

    check(tess_unit_pre_backward(m->unit));
    check(tess_param_value(param, &weight));
    check(tess_param_grad(param, &grad));
    layer.weight = (tess_dtensor *)weight.object;
    layer.output_grad = &y;
    layer.weight_grad.tensor = &grad.local;
    layer.weight_grad.add = grad.accumulate;
    check(tess_tp_column_backward(m->tp, &layer));
    check(tess_unit_post_backward(m->unit));
    check(tess_fsdp_end_backward(m->fsdp));
    check(tess_optim_step(m->optim));

    double loss;
    check(tess_tp_loss_read(m->loss, &loss, NULL));
    return loss;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    const tess_context_opts opts = TESS_CONTEXT_OPTS(.device = TESS_DEVICE_CPU);
    check(tess_context_create(&opts, &context));
    model m;
    double losses[LAST_STEP + 1] = {0}, resumed = 0;

    build(&m, 1, TESS_STORAGE_PER_PARAM);
    for (int64_t s = 1; s <= LAST_STEP; s++) {
        losses[s] = step(&m);
        if (s != SAVED_STEP) continue;
        check(tess_state_dict_set_int(m.state, "step", s, TESS_SCOPE_REPLICATED));
        check(tess_checkpoint_save(m.mesh, m.state, argv[1], NULL));
    }
    release(&m);

    build(&m, tess_context_size(context), TESS_STORAGE_FLAT);
    int64_t saved;
    check(tess_checkpoint_load(m.mesh, m.state, argv[1], NULL, NULL));
    check(tess_fsdp_set_state_dict(m.fsdp, m.state, NULL));
    check(tess_optim_set_state_dict(m.optim, m.state, NULL));
    check(tess_state_dict_get_int(m.state, "step", &saved));
    for (int64_t s = saved + 1; s <= LAST_STEP; s++) resumed = step(&m);
    release(&m);
    check(tess_context_destroy(&context));

    const double last = losses[LAST_STEP];
    printf("Tessera %s: loss %.6f to %.6f; resumed, %.6f\n", tess_version(), losses[1], last,
           resumed);
    return last < losses[1] / 4 && resumed > last - 1e-5 && resumed < last + 1e-5 ? 0 : 1;
}
