#include "tests/shard/support.h"

#include <math.h>

tess_mesh *all_ranks(void) {
    return test_mesh(test_size(), 1);
}

tess_mesh *hybrid_mesh(tess_context *context, int64_t replicate) {
    const tess_axis axes[] = {{"replicate", replicate}, {"dp", TESS_INFER}};
    tess_mesh *mesh = NULL;
    ALL_OK(tess_mesh_create(context, axes, 2, NULL, &mesh));
    return mesh;
}

double *count_up(int64_t numel) {
    double *values = test_host((size_t)numel * sizeof *values);
    for (int64_t i = 0; i < numel; i++) values[i] = (double)i;
    return values;
}

static tess_tensor *host_tensor(tess_shape shape, const double *values) {
    const int64_t numel = tess_shape_numel(&shape);
    tess_tensor *tensor = test_host(sizeof *tensor);
    *tensor = (tess_tensor){NULL, TESS_F32, TESS_MEMORY_HOST, shape};
    if (!values) return tensor;
    tensor->data = test_host((size_t)numel * sizeof(float));
    EXPECT_OK(tess_host_cast(tensor->data, TESS_F32, values, TESS_F64, numel));
    return tensor;
}

tess_param_spec plain_param(const char *name, tess_shape shape, const double *values) {
    return (tess_param_spec)TESS_PARAM_SPEC(.name = name, .param = host_tensor(shape, values));
}

tess_dtensor *make_dtensor(tess_mesh *mesh, const tess_layout *layout, const double *values,
                           bool partial_grads) {
    const tess_dtensor_opts opts = TESS_DTENSOR_OPTS(.partial_grads = partial_grads);
    tess_dtensor *dtensor = NULL;
    ALL_OK(tess_dtensor_create(mesh, layout, TESS_F32, &opts, &dtensor));
    if (values)
        ALL_OK(
            tess_dtensor_distribute(dtensor, TESS_EVERY_RANK, host_tensor(layout->shape, values)));
    return dtensor;
}

tess_fsdp *one_unit_root(tess_mesh *mesh, const tess_fsdp_opts *opts, const tess_param_spec *params,
                         int32_t count) {
    tess_fsdp *fsdp = NULL;
    ALL_OK(tess_fsdp_create(mesh, "dp", opts, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "unit", params, count, NULL, NULL));
    ALL_OK(tess_fsdp_prepare(fsdp));
    return fsdp;
}

tess_param *param_named(const tess_fsdp *fsdp, const char *name) {
    tess_param *param = NULL;
    EXPECT_OK(tess_fsdp_find_param(fsdp, name, &param));
    return param;
}

tess_optim *make_adamw(tess_fsdp *fsdp, double lr, double weight_decay, double max_norm) {
    const tess_optim_group group = TESS_OPTIM_GROUP(.lr = lr, .weight_decay = weight_decay);
    const tess_optim_opts opts = TESS_OPTIM_OPTS(.max_norm = max_norm);
    tess_optim *optim = NULL;
    ALL_OK(tess_optim_create(fsdp, &group, 1, &opts, &optim));
    return optim;
}

void finish(tess_optim **optim, tess_fsdp **fsdp) {
    tess_optim_release(optim);
    tess_fsdp_release(fsdp);
}

int64_t adam_steps(const tess_optim *optim, const tess_param *param) {
    const tess_sharded_tensor *step = NULL;
    if (!EXPECT_OK(tess_optim_state(optim, param, "step", &step))) return -1;
    return (int64_t)read_shard(test_context(), step).values[0];
}

double step_norm(tess_optim *optim) {
    double norm = -1;
    EXPECT_OK(tess_optim_step(optim));
    EXPECT_OK(tess_optim_result(optim, &norm, NULL));
    return norm;
}

void run_forward(tess_unit *unit) {
    EXPECT_OK(tess_unit_pre_forward(unit));
    EXPECT_OK(tess_unit_post_forward(unit));
}

void give_grad(tess_param *param, const double *values) {
    tess_view view;
    if (!EXPECT_OK(tess_param_grad(param, &view))) return;
    const int64_t numel = tess_shape_numel(&view.local.shape);
    const void *source = test_to_device(values, (size_t)numel * sizeof *values);
    EXPECT_OK((view.accumulate ? tess_op_add : tess_op_cast)(
        test_stream(), view.local.data, view.local.dtype, source, TESS_F64, numel, 1.0));
}

void run_pass(tess_fsdp *fsdp, const double *const *grads, int32_t count) {
    tess_unit *unit = tess_fsdp_unit(fsdp, 0);
    run_forward(unit);
    EXPECT_OK(tess_unit_pre_backward(unit));
    for (int32_t i = 0; i < count; i++)
        if (grads[i]) give_grad(tess_unit_param(unit, i), grads[i]);
    EXPECT_OK(tess_unit_post_backward(unit));
    EXPECT_OK(tess_fsdp_end_backward(fsdp));
}

double *read_tensor(tess_context *context, const tess_tensor *tensor) {
    const int64_t numel = tess_shape_numel(&tensor->shape);
    const size_t bytes = (size_t)numel * tess_dtype_bytes(tensor->dtype);
    void *raw = test_host(bytes);
    double *values = test_host((size_t)numel * sizeof *values);
    EXPECT_OK(tess_op_copy(tess_context_stream(context), raw, tensor->data, bytes));
    EXPECT_OK(tess_stream_sync(tess_context_stream(context)));
    EXPECT_OK(tess_host_cast(values, TESS_F64, raw, tensor->dtype, numel));
    return values;
}

/* Where element number `i` of a box lies in its buffer and in the global tensor. */
static void locate(const tess_box *box, const tess_shape *shape, int64_t i, int64_t *offset,
                   int64_t *index) {
    const tess_box whole = tess_box_whole(shape);
    *offset = box->offset;
    *index = 0;
    for (int32_t d = box->ndim - 1; d >= 0; d--) {
        *offset += i % box->size[d] * box->stride[d];
        *index += (box->start[d] + i % box->size[d]) * whole.stride[d];
        i /= box->size[d];
    }
}

held read_shard(tess_context *context, const tess_sharded_tensor *shard) {
    held mine = {0};
    for (int64_t p = 0; p < shard->piece_count; p++)
        mine.count += tess_box_numel(&shard->pieces[p].box);
    if (mine.count == 0) return mine;
    const tess_tensor buffer = {shard->pieces[0].data, shard->dtype, shard->memory,
                                TESS_SHAPE(mine.count)};
    mine.values = read_tensor(context, &buffer);
    mine.indices = test_host((size_t)mine.count * sizeof *mine.indices);
    for (int64_t p = 0; p < shard->piece_count; p++) {
        for (int64_t i = 0, offset, index; i < tess_box_numel(&shard->pieces[p].box); i++) {
            locate(&shard->pieces[p].box, &shard->shape, i, &offset, &index);
            if (EXPECT(offset < mine.count)) mine.indices[offset] = index;
        }
    }
    return mine;
}

void expect_shard(tess_context *context, const tess_sharded_tensor *shard, const double *global,
                  double tolerance, const char *what) {
    const held mine = read_shard(context, shard);
    for (int64_t i = 0; i < mine.count; i++) {
        const double expected = global[mine.indices[i]];
        if (!EXPECT_THAT(fabs(mine.values[i] - expected) <= tolerance,
                         "%s: element %" PRId64 " is %.9g, not %.9g", what, mine.indices[i],
                         mine.values[i], expected))
            return;
    }
}

void expect_weights(tess_param *param, const double *global, double tolerance) {
    expect_shard(test_context(), tess_param_shard(param), global, tolerance,
                 tess_param_name(param));
}

void expect_grad(tess_param *param, const double *global) {
    const tess_sharded_tensor *grad = NULL;
    if (EXPECT_OK(tess_param_grad_shard(param, &grad)))
        expect_shard(test_context(), grad, global, 1e-6, tess_param_name(param));
}

void expect_tensor(const tess_tensor *tensor, const double *values) {
    const double *found = read_tensor(test_context(), tensor);
    for (int64_t i = 0; i < tess_shape_numel(&tensor->shape); i++)
        if (!EXPECT_NEAR(found[i], values[i], 0)) return;
}

void expect_covered(const tess_sharded_tensor *shard) {
    /* Each holder adds 2^replica, and the share of all that which its count of replicas implies. */
    const int64_t numel = tess_shape_numel(&shard->shape);
    double *sums = test_host(2 * (size_t)numel * sizeof *sums);
    for (int64_t p = 0; p < shard->piece_count; p++) {
        const tess_box *box = &shard->pieces[p].box;
        for (int64_t i = 0, offset, index; i < tess_box_numel(box); i++) {
            locate(box, &shard->shape, i, &offset, &index);
            sums[index] += exp2(box->replica);
            sums[numel + index] += (exp2(box->replicas) - 1) / box->replicas;
        }
    }
    ALL_OK(tess_group_host_all_reduce(tess_context_group(test_context()), sums, 2 * (int32_t)numel,
                                      TESS_SUM));
    for (int64_t i = 0; i < numel; i++)
        if (!EXPECT(sums[i] >= 1) || !EXPECT_NEAR(sums[i], sums[numel + i], 1e-9)) return;
}
