#include "dtensor/nn/router.h"

#include "dtensor/tp/tp.h"

#include <stdlib.h>

/* What the routers of one model share. */
typedef struct tess_routers {
    tess_context *context;
    tess_event *counted;
    tess_collective *messages;
    /* Router i has the experts from starts[i] up to starts[i + 1]. `loads` has this rank's choices
     * of each in the step, and then room for their sums over the ranks. */
    int32_t *starts;
    double *loads;
    size_t message_capacity, start_capacity, load_capacity;
    int32_t count;
    int64_t experts, top_k; /* the first router's, like `balance` */
    double balance;
    double *pooled; /* in device memory; of one micro-batch */
} tess_routers;

static void release(void *state) {
    tess_routers *all = state;
    tess_event_release(&all->counted);
    if (all->pooled) tess_memory_free(all->context, all->pooled);
    free(all->messages);
    free(all->starts);
    free(all->loads);
    free(all);
}

static tess_status create_routers(tess_nn_site *site, const tess_experts_opts *o) {
    tess_routers *all = NULL;
    TESS_TRY(TESS_NEW(all, 1));
    site->experts = (tess_nn_common){all, release};
    *all = (tess_routers){.context = site->setup.context,
                          .experts = o->experts,
                          .top_k = o->top_k,
                          .balance = o->balance};
    const int64_t bytes = o->balance ? 2 * o->experts * (int64_t)sizeof(double) : 0;
    site->table_bytes += bytes;
    if (!all->context) return TESS_OK;
    void *pooled = NULL;
    if (bytes) TESS_TRY(tess_memory_alloc(all->context, TESS_MEMORY_DEVICE, bytes, &pooled));
    all->pooled = pooled;
    return tess_event_create(all->context, &all->counted);
}

static tess_status join(tess_router *r, tess_nn_site *site, const tess_experts_opts *o) {
    if (!site->experts.state) TESS_TRY(create_routers(site, o));
    tess_routers *all = r->all = site->experts.state;
    if (o->balance != all->balance ||
        (o->balance && (o->experts != all->experts || o->top_k != all->top_k))) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the balancing loss pools all layers, so they need the "
                                            "same balance, experts and top_k");
    }
    r->index = all->count++;
    TESS_TRY(TESS_RESERVE(all->starts, all->start_capacity, all->count + 1));
    all->starts[all->count] = all->starts[r->index] + (int32_t)r->experts;
    TESS_TRY(TESS_RESERVE(all->loads, all->load_capacity, 2 * (int64_t)all->starts[all->count]));
    return TESS_RESERVE(all->messages, all->message_capacity,
                        r->experts + r->ep_size * (r->own.end - r->own.begin));
}

static tess_status check(tess_layer_setup *setup, const tess_experts_opts *o) {
    if (o->top_k < 1 || o->top_k > o->experts || o->experts > 1 << 14) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "tokens choose %" PRId64 " of %" PRId64
                         " experts, but need 1 <= top_k <= experts <= 16384",
                         o->top_k, o->experts);
    }
    if (!isfinite(o->balance) || o->balance < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "balance is %g", o->balance);
    }
    if (o->balance && tess_nn_site_of(setup)->pp_size > 1) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "the balancing loss pools all layers' choices, which a pipeline spreads "
                         "over its stages: give it the weight 0");
    }
    if ((double)(setup->samples * setup->length * o->top_k) * setup->ep_size <= INT32_MAX) {
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_MEMORY, "a micro-batch makes more than 2^31 choices of experts");
}

static int64_t stride_of(const tess_routed *rows) {
    return rows->width == 0 ? 1 : tess_nn_stride(rows->width, rows->dtype);
}

static int64_t row_bytes(const tess_routed *rows) {
    return stride_of(rows) * (int64_t)tess_dtype_bytes(rows->dtype);
}

static tess_routed reserve(const tess_router *r, tess_layer_setup *setup, tess_routed rows,
                           const tess_routed *sorted_like) {
    const int64_t choices = setup->samples * setup->length * r->top_k;
    rows.sorted = rows.arrived =
        tess_nn_take(&setup->scratch_bytes, r->most_rows * row_bytes(&rows));
    if (r->ep_size == 1) return rows;
    rows.sorted = sorted_like ? sorted_like->sorted
                              : tess_nn_take(&setup->scratch_bytes, choices * row_bytes(&rows));
    return rows;
}

/* Backward sends the input again, so that no layer keeps room for the most that could arrive. */
static void count_traffic(const tess_router *r, tess_nn_site *site, tess_nn_phase returns) {
    const int64_t own = r->own.end - r->own.begin, row = row_bytes(&r->values);
    const int64_t arriving = (r->ep_size - 1) * r->top_k * own * row / r->experts;
    const int64_t away = r->top_k * (r->experts - own);
    site->traffic[TESS_NN_FORWARD].ep_bytes += arriving;
    site->traffic[returns].ep_bytes += away * row / r->experts;
    site->traffic[TESS_NN_BACKWARD].ep_bytes +=
        2 * arriving + away * (row + row_bytes(&r->scores)) / r->experts;
}

tess_status tess_router_declare(tess_router *r, tess_layer_setup *setup, const tess_experts_opts *o,
                                tess_nn_phase returns) {
    tess_nn_site *site = tess_nn_site_of(setup);
    TESS_TRY(check(setup, o));
    *r = (tess_router){.experts = o->experts,
                       .top_k = o->top_k,
                       .own = tess_even_share(o->experts, setup->ep_size, setup->ep_rank),
                       .ep_size = setup->ep_size,
                       .tp_rank = site->tp_rank,
                       .renormalise = o->renormalise};
    TESS_TRY(join(r, site, o));
    const tess_nn_linear_spec spec = {.name = o->router,
                                      .inputs = setup->input_width,
                                      .outputs = o->experts,
                                      .style = TESS_TP_SHARED,
                                      .of_experts = true};
    TESS_TRY(tess_nn_linear_declare(&r->linear, setup, spec));

    const int64_t tokens = setup->samples * setup->length, word = sizeof(int32_t);
    r->most_rows = r->ep_size * tokens * tess_min(r->top_k, r->own.end - r->own.begin);
    r->probabilities =
        tess_nn_take(&setup->saved_bytes, tokens * tess_nn_stride(r->experts, TESS_F32) * word);
    r->choices = tess_nn_take(&setup->saved_bytes, tokens * r->top_k * word);
    r->slots = tess_nn_take(&setup->saved_bytes, tokens * r->top_k * word);
    r->weights = tess_nn_take(&setup->saved_bytes, tokens * r->top_k * word);
    r->counts = tess_nn_take(&setup->scratch_bytes, r->ep_size * r->experts * word);
    r->host_counts = tess_nn_take(&site->host_bytes, r->ep_size * r->experts * word);
    r->logits_grad = tess_nn_reserve(setup, r->experts, TESS_NN_SPLIT);
    const tess_routed rows = {.width = setup->input_width, .dtype = setup->dtype};
    r->values = reserve(r, setup, rows, NULL);
    r->grads = reserve(r, setup, rows, &r->values);
    r->scores = reserve(r, setup, (tess_routed){.dtype = TESS_F32}, NULL);
    count_traffic(r, site, returns);
    return TESS_OK;
}

int32_t tess_router_owner(const tess_router *r, int64_t expert) {
    int32_t rank = 0;
    while (tess_even_share(r->experts, r->ep_size, rank).end <= expert) rank++;
    return rank;
}

static void *at(void *base, int64_t offset) {
    return (char *)base + offset;
}

static tess_routing_args arguments(const tess_router *r, const tess_layer_pass *pass) {
    return (tess_routing_args){
        .dtype = pass->run->dtype,
        .renormalise = r->renormalise,
        .tokens = pass->run->tokens,
        .experts = r->experts,
        .top_k = r->top_k,
        .probabilities = {at(pass->saved, r->probabilities), tess_nn_stride(r->experts, TESS_F32)},
        .choices = at(pass->saved, r->choices),
        .slots = at(pass->saved, r->slots),
        .weights = at(pass->saved, r->weights)};
}

static tess_status launch(const tess_layer_pass *pass, tess_routing_step step,
                          tess_routing_args args) {
    args.step = step;
    return pass->run->kernels->routing(pass->stream, &args);
}

/* The counts are those of all ranks. Each adds the loss of its own probabilities. */
static tess_status balance(const tess_router *r, const tess_layer_pass *pass,
                           tess_routing_args args) {
    const tess_nn_run *run = pass->run;
    TESS_TRY(tess_group_all_reduce(run->data_group, pass->stream, args.pooled, args.pooled,
                                   r->experts, TESS_F64, TESS_SUM));
    args.balance = r->all->balance / (double)run->filled_micro_batches;
    if (run->loss) args.loss = tess_tp_loss_arguments(run->loss).loss;
    return launch(pass, TESS_ROUTE_BALANCE, args);
}

tess_status tess_router_choose(const tess_router *r, const tess_layer_pass *pass,
                               const tess_tensor *x) {
    const tess_nn_run *run = pass->run;
    int32_t *counts = at(pass->scratch, r->counts);
    tess_routing_args args = arguments(r, pass);
    args.counts = counts + tess_group_rank(pass->ep_group) * r->experts;
    if (run->mode == TESS_NN_TRAIN && !run->recomputing) args.pooled = r->all->pooled;
    const tess_tensor logits = {args.probabilities.data, TESS_F32, TESS_MEMORY_DEVICE,
                                TESS_SHAPE(run->tokens, r->experts)};
    TESS_TRY(tess_nn_linear_forward(&r->linear, pass, x, &logits, TESS_NN_LOCAL));
    TESS_TRY(launch(pass, TESS_ROUTE_CHOOSE, args));
    if (args.pooled && r->index == 0) {
        TESS_TRY(tess_op_fill(pass->stream, args.pooled, TESS_F64, 2 * r->experts, 0));
    }
    TESS_TRY(launch(pass, TESS_ROUTE_SORT, args));
    if (run->recomputing) return TESS_OK;
    if (r->ep_size > 1) {
        TESS_TRY(tess_group_all_gather(pass->ep_group, pass->stream, args.counts, counts,
                                       r->experts, TESS_I32));
    }
    TESS_TRY(tess_op_copy(pass->stream, at(run->host_saved, r->host_counts), counts,
                          r->ep_size * r->experts * sizeof *counts));
    TESS_TRY(tess_event_record(r->all->counted, pass->stream));
    return args.pooled && r->index + 1 == r->all->count ? balance(r, pass, args) : TESS_OK;
}

static const int32_t *counts_of(const tess_router *r, const tess_layer_pass *pass, int32_t rank) {
    return (const int32_t *)at(pass->run->host_saved, r->host_counts) + rank * r->experts;
}

tess_status tess_router_wait(const tess_router *r, const tess_layer_pass *pass) {
    if (pass->run->recomputing) return TESS_OK;
    TESS_TRY(tess_event_sync(r->all->counted));
    const int32_t *counts = counts_of(r, pass, tess_group_rank(pass->ep_group));
    double *loads = r->all->loads + r->all->starts[r->index];
    for (int64_t e = 0; pass->run->mode == TESS_NN_TRAIN && e < r->experts; e++) {
        loads[e] = (pass->run->micro_batch ? loads[e] : 0) + counts[e];
    }
    return TESS_OK;
}

int64_t tess_router_rows(const tess_router *r, const tess_layer_pass *pass, int64_t expert) {
    int64_t rows = 0;
    for (int32_t rank = 0; rank < r->ep_size; rank++) rows += counts_of(r, pass, rank)[expert];
    return rows;
}

/* The message for `count` rows at *next, which it moves past them. */
static tess_collective message(const tess_routed *rows, bool send, int32_t peer, char **next,
                               int64_t count) {
    const tess_collective op = {.kind = send ? TESS_SEND : TESS_RECV,
                                .dtype = rows->dtype,
                                .peer = peer,
                                .send = send ? *next : NULL,
                                .recv = send ? NULL : *next,
                                .numel = count * stride_of(rows)};
    *next += count * row_bytes(rows);
    return op;
}

/* An all-to-all with a message for each expert, so that an expert's rows arrive side by side. */
static tess_status exchange(const tess_router *r, const tess_layer_pass *pass,
                            const tess_routed *rows, bool outward) {
    if (r->ep_size == 1) return TESS_OK;
    const int32_t *own = counts_of(r, pass, tess_group_rank(pass->ep_group));
    char *sorted = at(pass->scratch, rows->sorted), *arrived = at(pass->scratch, rows->arrived);
    tess_collective *messages = r->all->messages;
    int32_t count = 0;
    for (int32_t peer = 0; peer < r->ep_size; peer++) {
        const tess_span theirs = tess_even_share(r->experts, r->ep_size, peer);
        for (int64_t e = theirs.begin; e < theirs.end; e++) {
            messages[count++] = message(rows, outward, peer, &sorted, own[e]);
        }
    }
    for (int64_t e = r->own.begin; e < r->own.end; e++) {
        for (int32_t peer = 0; peer < r->ep_size; peer++) {
            messages[count++] =
                message(rows, !outward, peer, &arrived, counts_of(r, pass, peer)[e]);
        }
    }
    return tess_group_run(pass->ep_group, pass->stream, messages, count);
}

static tess_routing_args movement(const tess_router *r, const tess_layer_pass *pass,
                                  const tess_routed *rows, const tess_tensor *x, bool weighted) {
    tess_routing_args args = arguments(r, pass);
    args.width = rows->width;
    args.x = tess_nn_pitched(x, 0);
    args.sorted = (tess_pitched){at(pass->scratch, rows->sorted), stride_of(rows)};
    if (!weighted) args.weights = NULL;
    return args;
}

tess_status tess_router_dispatch(const tess_router *r, const tess_layer_pass *pass,
                                 const tess_routed *rows, const tess_tensor *x, bool weighted) {
    TESS_TRY(launch(pass, TESS_ROUTE_DISPATCH, movement(r, pass, rows, x, weighted)));
    return exchange(r, pass, rows, true);
}

tess_status tess_router_combine(const tess_router *r, const tess_layer_pass *pass,
                                const tess_routed *rows, const tess_tensor *x, bool weighted,
                                bool add) {
    tess_routing_args args = movement(r, pass, rows, x, weighted);
    args.add = add;
    TESS_TRY(exchange(r, pass, rows, false));
    return launch(pass, TESS_ROUTE_COMBINE, args);
}

/* Scores are partial sums over TP, and all that follows is linear in them. */
tess_status tess_router_backward(const tess_router *r, const tess_layer_pass *pass,
                                 const tess_tensor *x, const tess_tensor *dx) {
    const tess_tensor grad = tess_nn_rows(pass, r->logits_grad);
    tess_routing_args args = arguments(r, pass);
    args.x = tess_nn_pitched(&grad, 0);
    args.scores = at(pass->scratch, r->scores.sorted);
    if (r->tp_rank == 0) args.pooled = r->all->pooled;
    TESS_TRY(exchange(r, pass, &r->scores, false));
    TESS_TRY(launch(pass, TESS_ROUTE_DIFFERENTIATE, args));
    return tess_nn_linear_backward(&r->linear, pass, x, &grad, dx, TESS_NN_LOCAL);
}

/* TP ranks repeat each other's counts, which leaves the ratio as it is. */
tess_status tess_routers_imbalance(tess_routers *all, tess_group *everyone, double *out) {
    *out = 0;
    if (!all) return TESS_OK;
    const int32_t total = all->starts[all->count];
    double *sums = memcpy(all->loads + total, all->loads, total * sizeof *sums);
    TESS_TRY(tess_group_host_all_reduce(everyone, sums, total, TESS_SUM));
    for (const int32_t *start = all->starts; start < all->starts + all->count; start++) {
        double sum = 0, most = 0;
        for (int32_t e = start[0]; e < start[1]; e++) {
            sum += sums[e];
            most = fmax(most, sums[e]);
        }
        if (sum > 0) *out = fmax(*out, most * (start[1] - start[0]) / sum);
    }
    return TESS_OK;
}
