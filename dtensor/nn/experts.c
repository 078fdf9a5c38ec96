/* A mixture of experts. Every TP rank routes every token, and runs its features of the experts, so
 * one sum over TP ends each pass. */
#include "dtensor/nn/mlp.h"
#include "dtensor/nn/router.h"

#include <stdlib.h>

typedef struct expert {
    tess_nn_linear up, down;
} expert;

typedef struct experts {
    tess_residual block; /* without its linear modules */
    tess_router router;
    expert first; /* the others' parameters follow its two */
    expert shared;
    bool has_shared, gated;
    tess_activation function;
    /* Experts take their rows in pieces no larger than a micro-batch. The projections of the first
     * `saved_rows` are saved, and backward computes those of any more again, in `spill`. */
    int64_t piece_rows, saved_rows;
    int64_t projected;
    tess_nn_buffer spill, shared_projected, activated, activated_grad;
} experts;

/* `number` is -1 for the shared expert. */
static tess_status declare_expert(expert *out, tess_layer_setup *setup, const tess_mlp_opts *mlp,
                                  const char *module, int64_t number, int32_t ep_owner) {
    if (!module || !mlp->up || !mlp->down)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a module has no name");
    tess_mlp_specs specs;
    TESS_TRY(tess_mlp_describe(mlp, setup, &specs));
    for (int i = 0; i < 2; i++) {
        tess_nn_linear_spec spec = i ? specs.down : specs.up;
        char *name = NULL;
        TESS_TRY(number < 0
                     ? tess_string_format(&name, "%s.%s", module, spec.name)
                     : tess_string_format(&name, "%s.%" PRId64 ".%s", module, number, spec.name));
        spec.name = name;
        spec.ep_owner = ep_owner;
        spec.in_block = spec.of_experts = true;
        const tess_status status = tess_nn_linear_declare(i ? &out->down : &out->up, setup, spec);
        free(name);
        TESS_TRY(status);
    }
    if (!out->up.float8 && !out->down.float8) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "experts do not compute in fp8, whose buffers and "
                                           "scales need a fixed number of tokens");
}

static tess_status declare_experts(experts *layer, tess_layer_setup *setup,
                                   const tess_experts_opts *o, tess_mlp_opts mlp) {
    const double cost = setup->cost;
    for (int64_t e = 0; e < o->experts; e++) {
        expert other;
        const int32_t owner = setup->ep_size > 1 ? 1 + tess_router_owner(&layer->router, e) : 0;
        TESS_TRY(declare_expert(e ? &other : &layer->first, setup, &mlp, o->name, e, owner));
    }
    setup->cost = cost + (setup->cost - cost) * (double)o->top_k / (double)o->experts;
    layer->has_shared = o->shared != NULL;
    if (!o->shared && o->shared_width) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "there is a shared_width, but no shared expert");
    }
    if (o->shared_width) mlp.width = o->shared_width;
    return o->shared ? declare_expert(&layer->shared, setup, &mlp, o->shared, -1, 0) : TESS_OK;
}

/* Saved memory holds a quarter more than an even load. */
static void reserve(experts *layer, tess_layer_setup *setup) {
    const tess_router *r = &layer->router;
    const int64_t tokens = setup->samples * setup->length, width = layer->first.up.outputs;
    const int64_t even = r->ep_size * tokens * r->top_k * (r->own.end - r->own.begin) / r->experts;
    layer->piece_rows = tokens;
    layer->saved_rows = tess_min(r->most_rows, even + even / 4);
    layer->projected =
        tess_nn_take(&setup->saved_bytes, layer->saved_rows * tess_nn_stride(width, setup->dtype) *
                                              (int64_t)tess_dtype_bytes(setup->dtype));
    if (layer->saved_rows < r->most_rows) {
        layer->spill = tess_nn_reserve(setup, width, TESS_NN_SPLIT);
    }
    layer->shared_projected =
        tess_nn_reserve(setup, layer->shared.up.outputs, TESS_NN_SAVED | TESS_NN_SPLIT);
    const int64_t widest = tess_max(layer->first.down.inputs, layer->shared.down.inputs);
    layer->activated = tess_nn_reserve(setup, widest, TESS_NN_SPLIT);
    layer->activated_grad = tess_nn_reserve(setup, widest, TESS_NN_SPLIT);
}

static tess_status declare(void *state, const void *given, tess_layer_setup *setup) {
    experts *layer = state;
    tess_experts_opts o;
    tess_mlp_opts mlp;
    TESS_TRY(TESS_IMPORT(tess_experts_opts, &o, given));
    TESS_TRY(TESS_IMPORT(tess_mlp_opts, &mlp, o.mlp));
    TESS_TRY(tess_reserved_check(o.reserved, "tess_experts_opts"));
    TESS_TRY(tess_nn_check_whole_input(setup));
    if (tess_nn_site_of(setup)->exact) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "exact mode does not hold with experts, whose sums have no fixed order");
    }
    if (mlp.bias) return TESS_FAIL(TESS_ERR_UNSUPPORTED, "experts have no biases");
    layer->function = mlp.activation;
    layer->gated = mlp.gated;
    const tess_nn_phase ends = mlp.post_norm ? TESS_NN_FORWARD : TESS_NN_OUTPUT;
    TESS_TRY(tess_residual_declare_start(&layer->block, setup, mlp.pre_norm));
    TESS_TRY(tess_router_declare(&layer->router, setup, &o, ends));
    TESS_TRY(declare_experts(layer, setup, &o, mlp));
    tess_nn_count_column(setup, setup->input_width, true, false);
    tess_nn_count_row(setup, setup->input_width, ends, false);
    reserve(layer, setup);
    return tess_residual_declare_end(&layer->block, setup, mlp.post_norm, mlp.residual_scale);
}

/* Some rows of one expert. */
typedef struct piece {
    expert expert;
    tess_tensor x, projected, activated, activated_grad;
    tess_tensor dy;
    float *scores;  /* NULL for the shared expert */
    bool spilled;   /* `projected` is not saved */
    unsigned flags; /* of its products in backward */
} piece;

static tess_tensor rows_at(const tess_layer_pass *pass, void *base, int64_t offset, tess_span rows,
                           int64_t width) {
    const tess_dtype dtype = pass->run->dtype;
    return (tess_tensor){
        tess_element((char *)base + offset, dtype, rows.begin * tess_nn_stride(width, dtype)),
        dtype, TESS_MEMORY_DEVICE, TESS_SHAPE(rows.end - rows.begin, width)};
}

static piece open_piece(const experts *layer, const tess_layer_pass *pass, expert e, int64_t rows) {
    const tess_span all = {0, rows};
    const int64_t width = e.down.inputs;
    return (piece){.expert = e,
                   .activated = rows_at(pass, pass->scratch, layer->activated.offset, all, width),
                   .activated_grad =
                       rows_at(pass, pass->scratch, layer->activated_grad.offset, all, width),
                   .flags = TESS_NN_LOCAL};
}

static piece shared_piece(const experts *layer, const tess_layer_pass *pass) {
    piece p = open_piece(layer, pass, layer->shared, pass->run->tokens);
    p.projected = tess_nn_rows(pass, layer->shared_projected);
    return p;
}

static piece routed_piece(const experts *layer, const tess_layer_pass *pass, int64_t number,
                          tess_span rows) {
    const tess_router *r = &layer->router;
    const int64_t count = rows.end - rows.begin, width = layer->first.up.outputs;
    piece p = open_piece(layer, pass, layer->first, count);
    p.expert.up.weight += 2 * (int32_t)number;
    p.expert.down.weight += 2 * (int32_t)number;
    p.x = rows_at(pass, pass->scratch, r->values.arrived, rows, r->values.width);
    p.dy = rows_at(pass, pass->scratch, r->grads.arrived, rows, r->grads.width);
    p.scores = (float *)((char *)pass->scratch + r->scores.arrived) + rows.begin;
    p.spilled = rows.end > layer->saved_rows;
    p.projected =
        p.spilled ? rows_at(pass, pass->scratch, layer->spill.offset, (tess_span){0, count}, width)
                  : rows_at(pass, pass->saved, layer->projected, rows, width);
    return p;
}

typedef tess_status (*piece_work)(const experts *layer, const tess_layer_pass *pass,
                                  const piece *p);

/* In backward an expert has a piece even of no rows, since its gradients must be written. */
static tess_status for_each_piece(const experts *layer, const tess_layer_pass *pass,
                                  piece_work work) {
    const tess_router *r = &layer->router;
    for (int64_t e = r->own.begin, next = 0; e < r->own.end; e++) {
        const int64_t first = next, end = first + tess_router_rows(r, pass, e);
        if (first == end && !pass->grads) continue;
        do {
            tess_span rows = {next, tess_min(end, next + layer->piece_rows)};
            if (next < layer->saved_rows) rows.end = tess_min(rows.end, layer->saved_rows);
            piece p = routed_piece(layer, pass, e, rows);
            if (next > first) p.flags |= TESS_NN_ADD;
            TESS_TRY(work(layer, pass, &p));
            next = rows.end;
        } while (next < end);
    }
    return TESS_OK;
}

static tess_status activate(const experts *layer, const tess_layer_pass *pass, const piece *p,
                            bool backward) {
    const tess_nn_activation_args args = {
        .dtype = pass->run->dtype,
        .function = layer->function,
        .gated = layer->gated,
        .backward = backward,
        .tokens = p->activated.shape.dims[0],
        .width = p->activated.shape.dims[1],
        .x = tess_nn_pitched(&p->projected, 0),
        .y = tess_nn_pitched(backward ? &p->activated_grad : &p->activated, 0),
        .value_unwanted = true};
    return pass->run->kernels->activation(pass->stream, &args);
}

static tess_status project(const tess_layer_pass *pass, const piece *p) {
    return tess_nn_linear_forward(&p->expert.up, pass, &p->x, &p->projected, TESS_NN_LOCAL);
}

static tess_status run_expert(const experts *layer, const tess_layer_pass *pass, const piece *p,
                              const tess_tensor *y) {
    if (!tess_residual_runs_row(&layer->block, pass))
        return p->spilled ? TESS_OK : project(pass, p);
    TESS_TRY(project(pass, p));
    TESS_TRY(activate(layer, pass, p, false));
    return tess_nn_linear_forward(&p->expert.down, pass, &p->activated, y, TESS_NN_LOCAL);
}

/* The result takes the place of the input. */
static tess_status run_piece(const experts *layer, const tess_layer_pass *pass, const piece *p) {
    return run_expert(layer, pass, p, &p->x);
}

static tess_status every_input(const experts *layer, const tess_layer_pass *pass, tess_tensor *x) {
    tess_tensor normed;
    TESS_TRY(tess_residual_start(&layer->block, pass, &normed));
    return tess_nn_every_token(pass, &normed, x);
}

/* Sets *terms to the buffer for this rank's terms of `sum`. */
static tess_status open_sum(const tess_layer_pass *pass, tess_tensor sum, tess_tensor *terms) {
    const tess_tensor padded = tess_nn_with_padding(sum);
    TESS_TRY(tess_tp_terms(pass->tp, &padded, pass->run->tokens, terms));
    terms->shape.dims[1] = sum.shape.dims[1];
    return TESS_OK;
}

static tess_status close_sum(const tess_layer_pass *pass, tess_tensor sum) {
    sum = tess_nn_with_padding(sum);
    return tess_tp_reduce(pass->tp, &sum, pass->run->tokens);
}

static tess_status forward(void *state, const tess_layer_pass *pass) {
    const experts *layer = state;
    const tess_router *r = &layer->router;
    const tess_tensor branch = tess_residual_branch(&layer->block, pass);
    piece shared = shared_piece(layer, pass);
    tess_tensor y;
    TESS_TRY(every_input(layer, pass, &shared.x));
    TESS_TRY(open_sum(pass, branch, &y));
    TESS_TRY(tess_router_choose(r, pass, &shared.x));
    if (layer->has_shared) TESS_TRY(run_expert(layer, pass, &shared, &y));
    TESS_TRY(tess_router_wait(r, pass));
    TESS_TRY(tess_router_dispatch(r, pass, &r->values, &shared.x, false));
    TESS_TRY(for_each_piece(layer, pass, run_piece));
    if (!tess_residual_runs_row(&layer->block, pass)) return TESS_OK;
    TESS_TRY(tess_router_combine(r, pass, &r->values, &y, true, layer->has_shared));
    TESS_TRY(close_sum(pass, branch));
    return tess_residual_end(&layer->block, pass);
}

/* Turns `projected` into its gradient. `dy` carries the choice's weight, so the activation times
 * its gradient is the score that the router needs, and no expert's output has to be saved. */
static tess_status down_backward(const experts *layer, const tess_layer_pass *pass,
                                 const piece *p) {
    TESS_TRY(activate(layer, pass, p, false));
    TESS_TRY(tess_nn_linear_backward(&p->expert.down, pass, &p->activated, &p->dy,
                                     &p->activated_grad, p->flags));
    const tess_routing_args args = {.step = TESS_ROUTE_SCORE,
                                    .dtype = pass->run->dtype,
                                    .tokens = p->activated.shape.dims[0],
                                    .top_k = 1,
                                    .width = p->activated.shape.dims[1],
                                    .x = tess_nn_pitched(&p->activated, 0),
                                    .sorted = tess_nn_pitched(&p->activated_grad, 0),
                                    .scores = p->scores};
    if (p->scores) TESS_TRY(pass->run->kernels->routing(pass->stream, &args));
    return activate(layer, pass, p, true);
}

/* The input's gradient takes the place of `dy`. */
static tess_status piece_backward(const experts *layer, const tess_layer_pass *pass,
                                  const piece *p) {
    if (p->spilled) TESS_TRY(project(pass, p));
    TESS_TRY(down_backward(layer, pass, p));
    return tess_nn_linear_backward(&p->expert.up, pass, &p->x, &p->projected, &p->dy, p->flags);
}

/* TP has room for one gathered activation: first the output's gradient, and then the input. */
static tess_status backward(void *state, const tess_layer_pass *pass) {
    const experts *layer = state;
    const tess_router *r = &layer->router;
    const tess_tensor *grad = NULL;
    piece shared = shared_piece(layer, pass);
    tess_tensor dx;
    TESS_TRY(tess_residual_row_grad(&layer->block, pass, &grad));
    TESS_TRY(tess_nn_every_token(pass, grad, &shared.dy));
    TESS_TRY(tess_router_dispatch(r, pass, &r->grads, &shared.dy, true));
    if (layer->has_shared) TESS_TRY(down_backward(layer, pass, &shared));
    TESS_TRY(every_input(layer, pass, &shared.x));
    TESS_TRY(tess_router_dispatch(r, pass, &r->values, &shared.x, false));
    TESS_TRY(for_each_piece(layer, pass, piece_backward));

    TESS_TRY(open_sum(pass, pass->input_grad, &dx));
    TESS_TRY(tess_router_backward(r, pass, &shared.x, &dx));
    TESS_TRY(tess_router_combine(r, pass, &r->grads, &dx, false, true));
    if (layer->has_shared) {
        tess_tensor term = dx;
        term.data = (char *)pass->scratch + r->grads.sorted;
        TESS_TRY(tess_nn_linear_backward(&shared.expert.up, pass, &shared.x, &shared.projected,
                                         &term, shared.flags));
        TESS_TRY(tess_nn_scale(pass, &dx, &term, 1, true));
    }
    TESS_TRY(close_sum(pass, pass->input_grad));
    return tess_residual_start_backward(&layer->block, pass, false);
}

const tess_layer_ops *tess_experts_layer(void) {
    static const tess_layer_ops ops = TESS_LAYER_OPS(sizeof(experts), declare, forward, backward);
    return &ops;
}
