/* The head. Logits are the largest activation by far, so they exist for a chunk of tokens at a
 * time, and turn into their own gradient: in training all the work is in the backward pass. */
#include "dtensor/nn/exact_head.h"
#include "dtensor/nn/norm.h"
#include "dtensor/tp/tp.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Enough tokens for the products to run at full speed, and no more. */
enum { CPU_CHUNK_TOKENS = 512, CUDA_CHUNK_TOKENS = 4096 };

typedef struct head {
    tess_nn_norm norm;
    tess_nn_linear linear;
    tess_nn_buffer normed;
    double scale; /* applied to the input, which is far smaller than the logits */
    int64_t classes, chunk_tokens;
    int64_t logits; /* their offset in scratch memory */
    tess_exact_head exact;
} head;

static tess_status declare(void *state, const void *given, tess_layer_setup *setup) {
    head *layer = state;
    tess_nn_site *site = tess_nn_site_of(setup);
    tess_head_opts o;
    TESS_TRY(TESS_IMPORT(tess_head_opts, &o, given));
    TESS_TRY(tess_reserved_check(o.reserved, "tess_head_opts"));
    TESS_TRY(tess_nn_check_whole_input(setup));
    TESS_TRY(tess_nn_check_extent(o.classes, "classes"));
    if (!isfinite(o.scale)) return TESS_FAIL(TESS_ERR_ARGUMENT, "scale is %g", o.scale);
    layer->scale = o.scale ? o.scale : 1;
    layer->classes = o.classes;
    const tess_nn_linear_spec spec = {.name = o.name,
                                      .tied_to = o.tied_to,
                                      .inputs = setup->input_width,
                                      .outputs = o.classes,
                                      .style = TESS_TP_VOCABULARY,
                                      .bias = o.bias};
    TESS_TRY(tess_nn_norm_declare(&layer->norm, setup, o.norm));
    TESS_TRY(tess_nn_linear_declare(&layer->linear, setup, spec));
    site->head = 1 + site->first_param + layer->linear.weight;
    setup->output_width = 0;

    const int64_t tokens = setup->samples * setup->length;
    const int64_t most = setup->device == TESS_DEVICE_CUDA ? CUDA_CHUNK_TOKENS : CPU_CHUNK_TOKENS;
    const int64_t element = (int64_t)tess_dtype_bytes(setup->dtype);
    layer->chunk_tokens = tess_ceil_div(tokens, tess_ceil_div(tokens, most));
    layer->normed = tess_nn_reserve(setup, setup->input_width, 0);
    const int64_t gather =
        site->sequence_parallel * tess_nn_stride(setup->input_width, setup->dtype) * element;
    site->traffic[TESS_NN_BACKWARD] =
        (tess_nn_traffic){gather + tess_nn_plan_sum(setup, setup->input_width),
                          (site->tp_size - 1) * (int64_t)sizeof(tess_softmax_stats)};
    if (site->exact) {
        tess_exact_head_declare(&layer->exact, setup, &layer->linear, most);
        layer->logits = layer->exact.logits;
        return TESS_OK;
    }
    const int64_t row_bytes = tess_nn_stride(layer->linear.outputs, setup->dtype) * element;
    layer->logits = tess_nn_take(&setup->scratch_bytes, layer->chunk_tokens * row_bytes);
    return TESS_OK;
}

/* Sets *all to what the product reads, of every token, with its padding as columns. */
static tess_status gather_input(const head *layer, const tess_layer_pass *pass, tess_tensor *all) {
    const tess_tensor normed = tess_nn_with_padding(tess_nn_rows(pass, layer->normed));
    if (layer->norm.present) {
        tess_nn_norm_args args =
            tess_nn_norm_of(&layer->norm, pass, tess_nn_pitched(&pass->input, 0));
        args.y = tess_nn_pitched(&normed, 0);
        TESS_TRY(pass->run->kernels->norm(pass->stream, &args));
    }
    TESS_TRY(tess_nn_scale(pass, &normed, layer->norm.present ? &normed : &pass->input,
                           layer->scale, false));
    return tess_tp_gather(pass->tp, &normed, pass->run->tokens, all);
}

static tess_tensor some_rows(const head *layer, tess_tensor all, int64_t first, int64_t count) {
    all.data = tess_element(all.data, all.dtype, first * all.shape.dims[1]);
    all.shape = (tess_shape)TESS_SHAPE(count, layer->linear.inputs);
    return all;
}

static tess_status project(const head *layer, const tess_layer_pass *pass, const tess_tensor *x,
                           tess_tensor *logits) {
    *logits = (tess_tensor){(char *)pass->scratch + layer->logits, x->dtype, TESS_MEMORY_DEVICE,
                            TESS_SHAPE(x->shape.dims[0], layer->linear.outputs)};
    return tess_nn_linear_forward(&layer->linear, pass, x, logits, TESS_NN_LOCAL);
}

/* With `partial`, also writes the gradients: this rank's partial sum of the input's, and the
 * parameters'. There is a chunk even of no tokens, since those must be written. */
static tess_status add_loss(const head *layer, const tess_layer_pass *pass, tess_tensor all,
                            const tess_tensor *partial) {
    const tess_nn_run *run = pass->run;
    if (pass->order) {
        all = some_rows(layer, all, 0, run->tokens);
        return tess_exact_head_run(&layer->exact, &layer->linear, pass, tess_operand_of_rows(&all));
    }
    for (int64_t first = 0; first == 0 || first < run->tokens; first += layer->chunk_tokens) {
        const int64_t count = tess_min(layer->chunk_tokens, run->tokens - first);
        const tess_tensor x = some_rows(layer, all, first, count);
        const tess_tensor targets = {(void *)(pass->targets + first), TESS_I32, TESS_MEMORY_DEVICE,
                                     TESS_SHAPE(count)};
        tess_tensor logits;
        TESS_TRY(project(layer, pass, &x, &logits));
        TESS_TRY(tess_tp_cross_entropy_padded(
            run->loss, &logits, &targets, partial ? &logits : NULL,
            tess_nn_pitched(&logits, 0).stride - logits.shape.dims[1]));
        if (!partial) continue;
        const tess_tensor dx = some_rows(layer, *partial, first, count);
        TESS_TRY(tess_nn_linear_backward(&layer->linear, pass, &x, &logits, &dx,
                                         TESS_NN_LOCAL | (first > 0 ? TESS_NN_ADD : 0)));
    }
    return TESS_OK;
}

static tess_status predict(const head *layer, const tess_layer_pass *pass, tess_tensor all) {
    const tess_sharded_tensor *held = tess_dtensor_sharded(pass->params[layer->linear.weight]);
    const int64_t first = held->piece_count ? held->pieces[0].box.start[0] : 0;
    const int64_t count = layer->linear.outputs;
    tess_status status = TESS_OK;
    float *piece = NULL;
    TESS_TRY(TESS_NEW(piece, count));
    for (int64_t sample = 0; sample < pass->samples; sample++) {
        const tess_tensor x = some_rows(layer, all, sample * pass->length + pass->run->position, 1);
        double *row = pass->run->logits + (pass->run->first_sample + sample) * layer->classes;
        tess_tensor logits;
        memset(row, 0, layer->classes * sizeof *row);
        TESS_TRY_GOTO(project(layer, pass, &x, &logits));
        TESS_TRY_GOTO(
            tess_op_download(pass->stream, piece, logits.data, tess_tensor_bytes(&logits)));
        TESS_TRY_GOTO(tess_host_cast(row + first, TESS_F64, piece, logits.dtype, count));
        TESS_TRY_GOTO(tess_group_host_all_reduce(tess_mesh_group(tess_tp_mesh(pass->tp)), row,
                                                 (int32_t)layer->classes, TESS_SUM));
    }
cleanup:
    free(piece);
    return status;
}

static tess_status forward(void *state, const tess_layer_pass *pass) {
    if (pass->run->mode == TESS_NN_TRAIN) return TESS_OK;
    if (pass->run->mode == TESS_NN_PREDICT && pass->run->position < 0) return TESS_OK;
    tess_tensor all;
    TESS_TRY(gather_input(state, pass, &all));
    if (pass->run->mode == TESS_NN_PREDICT) return predict(state, pass, all);
    return add_loss(state, pass, all, NULL);
}

static tess_status backward(void *state, const tess_layer_pass *pass) {
    const head *layer = state;
    const tess_tensor grad = tess_nn_with_padding(pass->input_grad);
    tess_tensor all, partial;
    TESS_TRY(gather_input(layer, pass, &all));
    TESS_TRY(tess_tp_terms(pass->tp, &grad, pass->run->tokens, &partial));
    TESS_TRY(add_loss(layer, pass, all, &partial));
    if (!pass->order) TESS_TRY(tess_tp_reduce(pass->tp, &grad, pass->run->tokens));
    TESS_TRY(tess_nn_scale(pass, &grad, &grad, layer->scale, false));
    if (!layer->norm.present) return TESS_OK;
    tess_nn_norm_args args = tess_nn_norm_of(&layer->norm, pass, tess_nn_pitched(&pass->input, 0));
    args.dy = args.dx = tess_nn_pitched(&grad, 0);
    return tess_nn_norm_differentiate(&layer->norm, pass, args);
}

const tess_layer_ops *tess_head_layer(void) {
    static const tess_layer_ops ops = TESS_LAYER_OPS(sizeof(head), declare, forward, backward);
    return &ops;
}
