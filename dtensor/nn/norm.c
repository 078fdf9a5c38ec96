#include "dtensor/nn/norm.h"

#include "dtensor/nn/exact.h"

#include <math.h>

static tess_status declare_runs(tess_nn_norm *norm, tess_layer_setup *setup,
                                const tess_norm_opts *given, tess_layer_param param,
                                int64_t groups) {
    tess_norm_opts opts;
    TESS_TRY(TESS_IMPORT(tess_norm_opts, &opts, given));
    if ((unsigned)opts.kind > TESS_LAYER_NORM_NO_BIAS || !isfinite(opts.eps) || opts.eps < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a norm is of kind %d with eps %g", (int)opts.kind,
                         opts.eps);
    }
    tess_shape local;
    param.name = "weight";
    param.mean = !opts.plus_one;
    TESS_TRY(tess_nn_add_param(setup, opts.name, param, &norm->weight, &local));
    norm->present = true;
    norm->args = (tess_nn_norm_args){.dtype = setup->dtype,
                                     .grad_dtype = TESS_F32,
                                     .centred = opts.kind != TESS_RMS_NORM,
                                     .eps = opts.eps ? (float)opts.eps : 1e-5F,
                                     .weight_offset = opts.plus_one ? 1 : 0,
                                     .groups = groups,
                                     .width = local.dims[0],
                                     .whole_width = param.shape.dims[0],
                                     .share = 1};
    const int64_t runs = groups * (norm->split ? setup->samples * setup->length : setup->rows);
    norm->stats = tess_nn_take(&setup->saved_bytes, runs * (int64_t)sizeof(tess_norm_stats));
    tess_nn_need_workspace(setup, tess_norm_workspace_bytes(setup->device, runs, local.dims[0]));
    norm->discarded =
        tess_nn_take(&setup->scratch_bytes, 2 * local.dims[0] * (int64_t)sizeof(float));
    norm->bias = -1;
    if (opts.kind != TESS_LAYER_NORM) return TESS_OK;
    param.name = "bias";
    param.mean = 0;
    return tess_nn_add_param(setup, opts.name, param, &norm->bias, NULL);
}

tess_status tess_nn_norm_declare(tess_nn_norm *norm, tess_layer_setup *setup,
                                 const tess_norm_opts *opts) {
    const tess_layer_param weight = {.shape = TESS_SHAPE(setup->input_width),
                                     .style = TESS_TP_SEQUENCE};
    return opts ? declare_runs(norm, setup, opts, weight, 1) : TESS_OK;
}

tess_status tess_nn_norm_declare_split(tess_nn_norm *norm, tess_layer_setup *setup,
                                       const tess_norm_opts *opts, tess_layer_param weight,
                                       int64_t groups) {
    norm->split = true;
    return declare_runs(norm, setup, opts, weight, groups);
}

tess_nn_norm_args tess_nn_norm_of(const tess_nn_norm *norm, const tess_layer_pass *pass,
                                  tess_pitched x) {
    tess_nn_norm_args args = norm->args;
    args.tokens = norm->split ? pass->run->tokens : pass->run->rows;
    args.x = x;
    args.stats = (tess_norm_stats *)((char *)pass->saved + norm->stats);
    args.workspace = pass->run->workspace;
    args.weight = tess_dtensor_local(pass->params[norm->weight])->data;
    if (norm->bias >= 0) args.bias = tess_dtensor_local(pass->params[norm->bias])->data;
    return args;
}

tess_status tess_nn_norm_differentiate(const tess_nn_norm *norm, const tess_layer_pass *pass,
                                       tess_nn_norm_args args) {
    tess_tp_result weight = pass->grads[norm->weight], bias = {0};
    if (norm->bias >= 0) bias = pass->grads[norm->bias];
    if (pass->order) {
        tess_nn_terms_args terms = {.dtype = args.dtype,
                                    .rows = args.tokens,
                                    .groups = args.groups,
                                    .columns = args.width,
                                    .terms = args.dy,
                                    .stats = args.stats};
        TESS_TRY(tess_exact_sum_rows(pass, bias, terms));
        terms.x = args.x;
        TESS_TRY(tess_exact_sum_rows(pass, weight, terms));
        weight = bias = (tess_tp_result){0};
    }
    float *discarded = (float *)((char *)pass->scratch + norm->discarded);
    args.dweight = weight.tensor ? weight.tensor->data : discarded;
    args.accumulate_dweight = weight.add;
    if (norm->bias >= 0) args.dbias = bias.tensor ? bias.tensor->data : discarded + args.width;
    args.accumulate_dbias = bias.add;
    return pass->run->kernels->norm_backward(pass->stream, &args);
}

static tess_status declare(void *state, const void *opts, tess_layer_setup *setup) {
    TESS_TRY(tess_nn_check_whole_input(setup));
    if (!opts) return TESS_FAIL(TESS_ERR_ARGUMENT, "a norm has no options");
    return tess_nn_norm_declare(state, setup, opts);
}

static tess_status forward(void *state, const tess_layer_pass *pass) {
    tess_nn_norm_args args = tess_nn_norm_of(state, pass, tess_nn_pitched(&pass->input, 0));
    args.y = tess_nn_pitched(&pass->output, 0);
    return pass->run->kernels->norm(pass->stream, &args);
}

static tess_status backward(void *state, const tess_layer_pass *pass) {
    tess_nn_norm_args args = tess_nn_norm_of(state, pass, tess_nn_pitched(&pass->input, 0));
    args.dy = tess_nn_pitched(&pass->output_grad, 0);
    args.dx = tess_nn_pitched(&pass->input_grad, 0);
    return tess_nn_norm_differentiate(state, pass, args);
}

const tess_layer_ops *tess_norm_layer(void) {
    static const tess_layer_ops ops =
        TESS_LAYER_OPS(sizeof(tess_nn_norm), declare, forward, backward);
    return &ops;
}
