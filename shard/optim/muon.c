/* Muon: momentum on the shards, a Newton-Schulz iteration on each whole matrix's owner, and the
 * step on the shards again. It rounds to bf16 where torch.optim.Muon does, because the iteration
 * magnifies rounding errors some hundred times. */
#include "dtensor/runtime/services.h"
#include "shard/optim/groups.h"

#include <math.h>

/* The iteration is X = A X + (B G + C G G) X, where G = X X^T. */
#define A 3.4445F
#define B (-4.7750F)
#define C 2.0315F
#define ITERATIONS 5

/* Offsets in the workspace, which starts with an f32 product. */
typedef struct workspace {
    int64_t gram, squares, bytes;
} workspace;

static workspace lay_out(const tess_shape *shape) {
    const int64_t side = tess_min(shape->dims[0], shape->dims[1]);
    const int64_t gram = tess_round_up(tess_shape_numel(shape) * 4, 256);
    const int64_t squares = gram + tess_round_up(side * side * 2, 256);
    return (workspace){gram, squares, squares + (int64_t)sizeof(double)};
}

static void needs(void *user, const tess_shape *shape, int64_t *workspace_bytes, double *cost) {
    (void)user;
    const double side = (double)tess_min(shape->dims[0], shape->dims[1]);
    *workspace_bytes = lay_out(shape).bytes;
    *cost = side * (2 * (double)tess_shape_numel(shape) + side * side);
}

/* Nesterov's update is the same blend again, of the new momentum. */
static tess_status add_momentum(void *user, tess_stream *stream, const tess_update *update) {
    (void)user;
    const tess_kernel_ops *kernels = tess_kernels(stream, update->memory);
    tess_blend_args blend = {.dst = update->states[0],
                             .x = update->states[0],
                             .y = update->grad,
                             .dst_dtype = TESS_F32,
                             .x_dtype = TESS_F32,
                             .numel = update->numel,
                             .x_factor = (float)update->group->beta1,
                             .y_factor = (float)(1 - update->group->beta1),
                             .y_scale = update->grad_scale,
                             .grad_scale = update->grad_scale,
                             .used = update->used};
    TESS_TRY(kernels->blend(stream, &blend));
    blend.dst = update->carried;
    blend.dst_dtype = TESS_BF16;
    return kernels->blend(stream, &blend);
}

/* x = scale * (factor * x + the product), rounded once. */
static tess_status add_product(tess_stream *stream, void *x, float factor, const tess_gemm *product,
                               float scale) {
    TESS_TRY(tess_op_gemm(stream, product));
    const tess_blend_args blend = {
        x,    x, product->c.data, TESS_BF16, TESS_BF16, product->m * product->n, scale * factor,
        scale};
    return tess_kernels(stream, TESS_MEMORY_DEVICE)->blend(stream, &blend);
}

static tess_status normalize(tess_stream *stream, const tess_matrix_update *update) {
    const tess_kernel_ops *kernels = tess_kernels(stream, TESS_MEMORY_DEVICE);
    const tess_norm_item wide = {update->workspace, tess_shape_numel(&update->matrix.shape)};
    void *x = update->matrix.data;
    double *squares =
        tess_element(update->workspace, TESS_U8, lay_out(&update->matrix.shape).squares);
    TESS_TRY(tess_op_cast(stream, update->workspace, TESS_F32, x, TESS_BF16, wide.numel, 1));
    TESS_TRY(kernels->norm(stream, &(tess_norm_args){&wide, 1, 2, squares}));
    const tess_blend_args divide = {x,
                                    x,
                                    wide.data,
                                    TESS_BF16,
                                    TESS_BF16,
                                    wide.numel,
                                    .y_factor = 1,
                                    .y_squares = squares,
                                    .least_norm = fmaxf((float)update->group->eps, 1e-30F)};
    return kernels->blend(stream, &divide);
}

/* A tall matrix takes the transposed iteration, so that G is the smaller square. The result also
 * gets the shape's share of the learning rate, which differs between the parts of a parameter. */
static tess_status orthogonalize(void *user, tess_stream *stream,
                                 const tess_matrix_update *update) {
    (void)user;
    const tess_shape *shape = &update->matrix.shape;
    const int64_t rows = shape->dims[0], columns = shape->dims[1];
    const int64_t side = tess_min(rows, columns), length = tess_max(rows, columns);
    const bool tall = rows > columns;
    const double rate = update->group->algorithm == TESS_MUON
                            ? sqrt(fmax(1, (double)rows / (double)columns))
                            : 0.2 * sqrt((double)length);
    const tess_matrix x = {update->matrix.data, TESS_BF16}, transposed = {x.data, TESS_BF16, true};
    const tess_matrix g = {tess_element(update->workspace, TESS_U8, lay_out(shape).gram),
                           TESS_BF16};
    const tess_matrix wide = {update->workspace, TESS_F32};
    const tess_gemm gram =
        TESS_GEMM(side, side, length, tall ? transposed : x, tall ? x : transposed, g);
    const tess_gemm square = TESS_GEMM(side, side, side, g, g, wide, .alpha = C);
    const tess_gemm step = TESS_GEMM(rows, columns, side, tall ? x : g, tall ? g : x, wide);

    TESS_TRY(normalize(stream, update));
    for (int i = 1; i <= ITERATIONS; i++) {
        TESS_TRY(tess_op_gemm(stream, &gram));
        TESS_TRY(add_product(stream, g.data, B, &square, 1));
        TESS_TRY(add_product(stream, x.data, A, &step, i == ITERATIONS ? (float)rate : 1));
    }
    return TESS_OK;
}

static tess_status take_step(void *user, tess_stream *stream, const tess_update *update) {
    (void)user;
    const tess_blend_args blend = {.dst = update->weights,
                                   .x = update->carried,
                                   .y = update->weights,
                                   .dst_dtype = TESS_F32,
                                   .x_dtype = TESS_BF16,
                                   .numel = update->numel,
                                   .x_factor = (float)-update->lr,
                                   .y_factor =
                                       (float)(1 - update->lr * update->group->weight_decay),
                                   .grad_scale = update->grad_scale,
                                   .used = update->used};
    return tess_kernels(stream, update->memory)->blend(stream, &blend);
}

void tess_muon_install(tess_optim_group *group) {
    static const tess_optim_state_spec momentum =
        TESS_OPTIM_STATE_SPEC(.name = "momentum_buffer", .dtype = TESS_F32);
    group->states = &momentum;
    group->state_count = 1;
    group->carried_dtype = TESS_BF16;
    group->rule = add_momentum;
    group->matrix_rule = orthogonalize;
    group->finish_rule = take_step;
    group->matrix_needs = needs;
}
