/* The trainer of before.cu on any number of GPUs, with FSDP and checkpoints.
 *
 *     mpirun -n 4 porting_after STEPS CHECKPOINT */
#include "engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <tessera/interop_cuda.h>
#include <tessera/tessera.h>
#include <unistd.h>

static tess_context *context;

static void check(tess_status status) {
    if (status == TESS_OK) return;
    fprintf(stderr, "porting_after: %s\n", tess_error_message());
    if (context) tess_context_abort(context, 1);
    exit(1);
}

static void *alloc_from_pool(void *pool, size_t bytes) {
    return pool_alloc((memory_pool *)pool, bytes);
}

static void leave_in_pool(void *, void *, size_t) {}

/* One layer is whole at a time, in `scratch`; FSDP copies this rank's share out of it. */
static tess_unit *add_layer(tess_fsdp *fsdp, const engine *e, int layer, float *scratch) {
    char name[32];
    snprintf(name, sizeof name, "layers.%d.weight", layer);
    engine_init_weight(e, layer, scratch);
    tess_tensor weight = {scratch, TESS_F32, TESS_MEMORY_DEVICE, TESS_SHAPE(WIDTH, WIDTH)};
    const tess_param_spec spec = TESS_PARAM_SPEC(.name = name, .param = &weight);
    tess_unit *unit;
    check(tess_fsdp_add_unit(fsdp, name, &spec, 1, NULL, &unit));
    return unit;
}

static void forward(const engine *e, int layer, tess_unit *unit) {
    tess_view weight;
    check(tess_unit_pre_forward(unit));
    check(tess_param_value(tess_unit_param(unit, 0), &weight));
    engine_forward(e, layer, (float *)weight.local.data);
    check(tess_unit_post_forward(unit));
}

static void backward(const engine *e, int layer, tess_unit *unit) {
    tess_view weight, grad;
    check(tess_unit_pre_backward(unit));
    check(tess_param_value(tess_unit_param(unit, 0), &weight));
    check(tess_param_grad(tess_unit_param(unit, 0), &grad));
    engine_backward(e, layer, (float *)weight.local.data, (float *)grad.local.data,
                    grad.accumulate);
    check(tess_unit_post_backward(unit));
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: porting_after STEPS CHECKPOINT\n");
        return 2;
    }
    memory_pool pool = {};
    const tess_context_opts opts =
        TESS_CONTEXT_OPTS(.device = TESS_DEVICE_CUDA,
                          .allocator = {alloc_from_pool, leave_in_pool, &pool});
    check(tess_context_create(&opts, &context));
    const int rank = tess_context_rank(context), ranks = tess_context_size(context);
    const int first = BATCH * rank / ranks;
    engine e = engine_create(&pool, BATCH * (rank + 1) / ranks - first);
    check(tess_context_use_cuda_stream(context, e.stream));

    const tess_axis axis = {"dp", TESS_INFER};
    tess_mesh *mesh;
    tess_fsdp *fsdp;
    tess_unit *units[LAYERS];
    float *scratch = (float *)pool_alloc(&pool, sizeof(float) * WEIGHTS);
    check(tess_mesh_create(context, &axis, 1, NULL, &mesh));
    check(tess_fsdp_create(mesh, "dp", NULL, &fsdp));
    for (int i = 0; i < LAYERS; i++) units[i] = add_layer(fsdp, &e, i, scratch);
    check(tess_fsdp_set_grad_divisor(fsdp, NULL, 1)); /* the loss is scaled for the whole batch */
    check(tess_fsdp_prepare(fsdp));

    const tess_optim_group adam = TESS_OPTIM_GROUP(.lr = 0.03);
    tess_optim *optim;
    tess_state_dict *saved;
    int64_t step = 0;
    check(tess_optim_create(fsdp, &adam, 1, NULL, &optim));
    check(tess_state_dict_create(context, NULL, &saved));
    check(tess_fsdp_get_state_dict(fsdp, saved));
    check(tess_optim_get_state_dict(optim, saved));
    if (access(argv[2], F_OK) == 0) {
        check(tess_checkpoint_load(mesh, saved, argv[2], NULL, NULL));
        check(tess_fsdp_set_state_dict(fsdp, saved, NULL));
        check(tess_optim_set_state_dict(optim, saved, NULL));
        check(tess_state_dict_get_int(saved, "step", &step));
    }

    for (; step < strtol(argv[1], NULL, 10); step++) {
        engine_load(&e, (int)step * BATCH + first);
        for (int i = 0; i < LAYERS; i++) forward(&e, i, units[i]);
        double loss = engine_loss(&e, 1.0F / (BATCH * WIDTH));
        for (int i = LAYERS - 1; i >= 0; i--) backward(&e, i, units[i]);
        check(tess_fsdp_end_backward(fsdp));
        check(tess_optim_step(optim));
        check(tess_group_host_all_reduce(tess_mesh_group(mesh), &loss, 1, TESS_SUM));
        if (rank == 0) printf("step %d loss %.6f\n", (int)step + 1, loss / (BATCH * WIDTH));
    }

    check(tess_state_dict_set_int(saved, "step", step, TESS_SCOPE_REPLICATED));
    check(tess_checkpoint_save(mesh, saved, argv[2], NULL));
    tess_state_dict_release(&saved);
    tess_optim_release(&optim);
    tess_fsdp_release(&fsdp);
    tess_mesh_release(&mesh);
    check(tess_context_destroy(&context));
    engine_destroy(&e);
    pool_destroy(&pool);
    return 0;
}
