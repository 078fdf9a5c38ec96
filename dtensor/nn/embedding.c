/* The embedding layer. A table of tokens is cut over the TP ranks, and one of positions is whole.
 */
#include "dtensor/nn/exact.h"
#include "dtensor/tp/tp.h"

#include <math.h>

typedef struct embedding {
    int32_t weight;
    bool by_position;
    double scale;
    int64_t frozen; /* as in tess_embedding_args */
} embedding;

static tess_status check_positions(const tess_embedding_opts *o, const tess_layer_setup *setup) {
    TESS_TRY(tess_nn_check_whole_input(setup));
    if (o->width == setup->input_width && o->rows >= setup->whole_length) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "a table of %" PRId64 " positions of width %" PRId64
                     " cannot serve samples of %" PRId64 " tokens of width %" PRId64,
                     o->rows, o->width, setup->whole_length, setup->input_width);
}

static tess_status declare(void *state, const void *given, tess_layer_setup *setup) {
    embedding *layer = state;
    tess_nn_site *site = tess_nn_site_of(setup);
    tess_embedding_opts o;
    TESS_TRY(TESS_IMPORT(tess_embedding_opts, &o, given));
    TESS_TRY(tess_reserved_check(o.reserved, "tess_embedding_opts"));
    TESS_TRY(tess_nn_check_extent(o.rows, "rows"));
    TESS_TRY(tess_nn_check_extent(o.width, "width"));
    if (!isfinite(o.scale)) return TESS_FAIL(TESS_ERR_ARGUMENT, "scale is %g", o.scale);
    if (o.padding && (*o.padding < 0 || *o.padding >= o.rows)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the padding id %" PRId64 " has no row", *o.padding);
    }
    if (o.by_position) {
        TESS_TRY(check_positions(&o, setup));
    } else if (setup->input_width > 0 || setup->input_split) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "an embedding of ids takes no input");
    } else {
        site->vocabulary = o.rows;
        /* All ranks but one add zeros, so this sum is exact as it is. */
        const int64_t row_bytes =
            tess_nn_stride(o.width, setup->dtype) * (int64_t)tess_dtype_bytes(setup->dtype);
        site->traffic[TESS_NN_FORWARD].moved_bytes = (2 - site->sequence_parallel) * row_bytes;
        site->traffic[TESS_NN_BACKWARD].moved_bytes = site->sequence_parallel * row_bytes;
    }
    *layer = (embedding){0, o.by_position, o.scale ? o.scale : 1, o.padding ? 1 + *o.padding : 0};
    setup->output_width = o.width;
    setup->backward_reads_nothing = true;
    const tess_layer_param weight = {.name = "weight",
                                     .shape = TESS_SHAPE(o.rows, o.width),
                                     .style = o.by_position ? TESS_TP_SEQUENCE : TESS_TP_VOCABULARY,
                                     .deviation = site->init_deviation};
    TESS_TRY(tess_nn_add_param(setup, o.name, weight, &layer->weight, NULL));
    setup->cost = 0; /* a lookup multiplies nothing */
    return TESS_OK;
}

static tess_embedding_args lookup(const embedding *layer, const tess_layer_pass *pass,
                                  const tess_tensor *table, const tess_tensor *rows) {
    const tess_nn_run *run = pass->run;
    const tess_sharded_tensor *held = tess_dtensor_sharded(pass->params[layer->weight]);
    return (tess_embedding_args){.table = table->data,
                                 .activations = rows->data,
                                 .table_dtype = table->dtype,
                                 .activation_dtype = rows->dtype,
                                 .ids = layer->by_position ? pass->positions + run->first_row
                                                           : pass->ids,
                                 .tokens = layer->by_position ? run->rows : run->tokens,
                                 .width = table->shape.dims[1],
                                 .first_row = held->piece_count ? held->pieces[0].box.start[0] : 0,
                                 .rows = table->shape.dims[0],
                                 .padding = pass->output_stride - table->shape.dims[1],
                                 .frozen = layer->frozen};
}

static tess_status forward(void *state, const tess_layer_pass *pass) {
    const embedding *layer = state;
    const tess_tensor output = tess_nn_with_padding(pass->output);
    tess_tensor partial = output;
    if (!layer->by_position)
        TESS_TRY(tess_tp_terms(pass->tp, &output, pass->run->tokens, &partial));
    const tess_embedding_args args =
        lookup(layer, pass, tess_dtensor_local(pass->params[layer->weight]), &partial);
    TESS_TRY(tess_tp_kernels(pass->tp)->embedding_forward(pass->stream, &args));
    if (!layer->by_position) TESS_TRY(tess_tp_reduce(pass->tp, &output, pass->run->tokens));
    TESS_TRY(tess_nn_scale(pass, &output, &output, layer->scale, false));
    return layer->by_position ? tess_nn_scale(pass, &output, &pass->input, 1, true) : TESS_OK;
}

static tess_status backward(void *state, const tess_layer_pass *pass) {
    const embedding *layer = state;
    const tess_tensor own = tess_nn_with_padding(pass->output_grad);
    tess_tensor grad = own;
    if (layer->by_position) TESS_TRY(tess_nn_scale(pass, &pass->input_grad, &own, 1, false));
    TESS_TRY(tess_nn_scale(pass, &own, &own, layer->scale, false));
    if (!layer->by_position) TESS_TRY(tess_tp_gather(pass->tp, &own, pass->run->tokens, &grad));
    const tess_tensor *table = pass->grads[layer->weight].tensor;
    if (!table) return TESS_OK;
    const tess_embedding_args args = lookup(layer, pass, table, &grad);
    if (pass->order) {
        const tess_nn_terms_args terms = {.dtype = grad.dtype,
                                          .rows = args.tokens,
                                          .groups = 1,
                                          .columns = args.width,
                                          .terms = {grad.data, pass->output_stride},
                                          .ids = args.ids,
                                          .first_id = args.first_row,
                                          .id_count = args.rows,
                                          .frozen = args.frozen};
        return tess_exact_sum_rows(pass, pass->grads[layer->weight], terms);
    }
    if (!pass->grads[layer->weight].add) {
        TESS_TRY(tess_op_fill(pass->stream, table->data, table->dtype,
                              tess_shape_numel(&table->shape), 0));
    }
    return tess_tp_kernels(pass->tp)->embedding_backward(pass->stream, &args);
}

const tess_layer_ops *tess_embedding_layer(void) {
    static const tess_layer_ops ops = TESS_LAYER_OPS(sizeof(embedding), declare, forward, backward);
    return &ops;
}
