/* The operands of a linear layer whose weight is in fp8.
 *
 * Both operands of an fp8 product must have their rows along the sum. So an activation is quantised
 * once into two layouts: by token for the products with the weight, and by feature for the weight's
 * gradient. A scattered one has one scale on all ranks, crosses them as codes, and is transposed
 * when it has arrived. */
#include "dtensor/runtime/float8.h"

#include "dtensor/tp/linear.h"

typedef tess_linear_call layer;

/* Each scalar has 16 bytes, since cuBLASLt may refuse a scale that is less aligned. */
typedef struct scalars {
    _Alignas(16) float absmax;
    _Alignas(16) float operand_scale;
    _Alignas(16) float weight_scale;
} scalars;

/* The scalars of a workspace, and the scale in `saved`, come first. */
enum { HEADER_BYTES = 256 };

/* The rest of the workspace. */
enum { BY_TOKEN, GRAD_BY_FEATURE, INPUT_BY_FEATURE, OWN_SAVED, WEIGHT, EMULATION, REGIONS };

static int64_t codes_bytes(int64_t rows, int64_t width) {
    return tess_round_up(tess_float8_stride(rows) * tess_float8_stride(width), HEADER_BYTES);
}

static int64_t offset_of(int region, int64_t tokens, int64_t inputs, int64_t outputs) {
    const int64_t forward = tess_float8_gemm_bytes(tokens, outputs, inputs);
    const int64_t input_grad = tess_float8_gemm_bytes(tokens, inputs, outputs);
    const int64_t weight_grad = tess_float8_gemm_bytes(outputs, inputs, tokens);
    const int64_t bytes[] = {[BY_TOKEN] = codes_bytes(tokens, tess_max(inputs, outputs)),
                             [GRAD_BY_FEATURE] = codes_bytes(outputs, tokens),
                             [INPUT_BY_FEATURE] = codes_bytes(inputs, tokens),
                             [OWN_SAVED] = HEADER_BYTES + codes_bytes(tokens, inputs),
                             [WEIGHT] = codes_bytes(inputs, outputs),
                             [EMULATION] = tess_max(forward, tess_max(input_grad, weight_grad))};
    int64_t offset = HEADER_BYTES;
    for (int i = 0; i < region; i++) offset += bytes[i];
    return offset;
}

size_t tess_tp_float8_workspace_bytes(int64_t tokens, int64_t inputs, int64_t outputs) {
    return (size_t)offset_of(REGIONS, tokens, inputs, outputs);
}

size_t tess_tp_float8_saved_bytes(int64_t rows, int64_t inputs) {
    return (size_t)(HEADER_BYTES + codes_bytes(rows, inputs));
}

static uint8_t *region(const layer *l, int which) {
    return (uint8_t *)l->args.workspace + offset_of(which, l->tokens, l->inputs, l->outputs);
}

static scalars *scalars_of(const layer *l) {
    return l->args.workspace;
}

static uint8_t *saved_of(const layer *l) {
    return l->args.saved ? l->args.saved : region(l, OWN_SAVED);
}

static tess_rows codes_at(void *data, tess_dtype dtype, int64_t count, int64_t width) {
    return tess_rows_padded((tess_rows){data, dtype, count, width, 0});
}

static tess_float8_args reading(tess_rows rows, tess_dtype dtype) {
    return (tess_float8_args){.src = rows.data,
                              .src_dtype = rows.dtype,
                              .rows = rows.count,
                              .width = rows.width,
                              .src_stride = tess_rows_stride(rows),
                              .dtype = dtype,
                              .dst_stride = tess_float8_stride(rows.width)};
}

/* Finds the largest magnitude unless it is `known`, and quantises. */
static tess_status quantize(const layer *l, tess_float8_args args, const float *known,
                            bool scattered) {
    const tess_tp *tp = l->tp;
    float *own = &scalars_of(l)->absmax;
    args.absmax = known ? (float *)known : own;
    if (!known) {
        TESS_TRY(tess_op_fill(tp->stream, own, TESS_F32, 1, 0));
        TESS_TRY(tess_tp_kernels(tp)->absmax(tp->stream, &args));
    }
    if (scattered) {
        TESS_TRY(
            tess_group_all_reduce(tp->group, tp->stream, args.absmax, own, 1, TESS_F32, TESS_MAX));
        args.absmax = own;
    }
    return tess_tp_kernels(tp)->quantize(tp->stream, &args);
}

/* Gives the weight its scale, and rows along its inputs or else its outputs. */
static tess_status lay_weight(layer *l, bool along_inputs) {
    tess_float8_args args = reading(l->weight, TESS_F8_E4M3);
    args.absmax = (float *)l->args.weight->absmax;
    args.scale = &scalars_of(l)->weight_scale;
    if (along_inputs == l->transposed) {
        args.transposed = region(l, WEIGHT);
        l->weight = codes_at(args.transposed, args.dtype, args.width, args.rows);
    }
    return tess_tp_kernels(l->tp)->quantize(l->tp->stream, &args);
}

/* What `saved` holds is by token if it has yet to be gathered, and otherwise by feature. */
static tess_status quantize_input(layer *l, const float *known, bool for_product, bool to_save) {
    tess_float8_args args = reading(l->input, TESS_F8_E4M3);
    const bool scattered = tess_linear_gathers(l, TESS_LINEAR_FORWARD);
    uint8_t *kept = saved_of(l) + HEADER_BYTES;
    args.scale = (float *)saved_of(l);
    if (scattered || for_product) args.dst = scattered ? kept : region(l, BY_TOKEN);
    if (!scattered && to_save) args.transposed = kept;
    l->input = codes_at(args.dst, args.dtype, args.rows, args.width);
    return quantize(l, args, known, scattered);
}

tess_status tess_linear_float8_forward(layer *l) {
    TESS_TRY(quantize_input(l, l->args.absmax, l->output.wanted, l->args.saved));
    return l->output.wanted ? lay_weight(l, true) : TESS_OK;
}

tess_status tess_linear_float8_backward(layer *l) {
    const bool scattered = tess_linear_gathers(l, TESS_LINEAR_BACKWARD);
    tess_float8_args args = reading(l->output_grad, TESS_F8_E5M2);
    args.scale = &scalars_of(l)->operand_scale;
    if (scattered || l->input_grad.wanted) args.dst = region(l, BY_TOKEN);
    if (!scattered && l->weight_grad.wanted) args.transposed = region(l, GRAD_BY_FEATURE);
    l->output_grad = codes_at(args.dst, args.dtype, args.rows, args.width);
    TESS_TRY(quantize(l, args, l->args.absmax, scattered));
    if (l->weight_grad.wanted && !l->args.saved) TESS_TRY(quantize_input(l, NULL, false, true));
    l->input = codes_at(saved_of(l) + HEADER_BYTES, TESS_F8_E4M3,
                        tess_tp_tokens(l->tp, l->tokens, NULL), l->inputs);
    return l->input_grad.wanted ? lay_weight(l, false) : TESS_OK;
}

tess_status tess_linear_float8_multiply(const layer *l, const tess_gemm *gemm) {
    const bool forward = gemm->a.dtype == TESS_F8_E4M3;
    const tess_float8_gemm product = {
        *gemm, forward ? (const float *)saved_of(l) : &scalars_of(l)->operand_scale,
        &scalars_of(l)->weight_scale, forward};
    return tess_float8_multiply(l->tp->stream, &product, region(l, EMULATION));
}

static tess_status transpose(const layer *l, tess_rows codes, uint8_t *to) {
    tess_float8_args args = reading(codes, codes.dtype);
    args.absmax = &scalars_of(l)->absmax;
    args.transposed = to;
    return tess_tp_kernels(l->tp)->quantize(l->tp->stream, &args);
}

tess_status tess_linear_float8_weight_grad(const layer *l, tess_rows dy, tess_rows x) {
    const bool x_gathered = tess_linear_gathers(l, TESS_LINEAR_FORWARD);
    const int64_t k = tess_float8_stride(l->tokens);
    const tess_matrix operands[] = {
        {region(l, GRAD_BY_FEATURE), dy.dtype, l->transposed, k, 0},
        {x_gathered ? region(l, INPUT_BY_FEATURE) : x.data, x.dtype, !l->transposed, k, 0}};
    const float *const scales[] = {&scalars_of(l)->operand_scale, (const float *)saved_of(l)};
    if (tess_linear_gathers(l, TESS_LINEAR_BACKWARD)) TESS_TRY(transpose(l, dy, operands[0].data));
    if (x_gathered) TESS_TRY(transpose(l, x, operands[1].data));
    const tess_rows dw = l->weight_grad.rows;
    const tess_float8_gemm product = {
        TESS_GEMM(.m = dw.count, .n = dw.width, .k = k, .a = operands[l->transposed],
                  .b = operands[!l->transposed], .c = {dw.data, dw.dtype, false, dw.width, 0},
                  .accumulate = l->weight_grad.add),
        scales[l->transposed], scales[!l->transposed], false};
    return tess_float8_multiply(l->tp->stream, &product, region(l, EMULATION));
}
