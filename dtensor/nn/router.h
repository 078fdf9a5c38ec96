/* The part of an expert layer that chooses experts, and moves rows to their ranks and back. */
#ifndef TESS_DTENSOR_NN_ROUTER_H
#define TESS_DTENSOR_NN_ROUTER_H

#include "dtensor/nn/linear.h"
#include "dtensor/nn/routing.h"

/* Rows for each choice, at two offsets in scratch memory: in the order of this rank's slots, and as
 * its experts get them, by expert and then by rank. Without other ranks they are one. */
typedef struct tess_routed {
    int64_t sorted, arrived;
    int64_t width;
    tess_dtype dtype;
} tess_routed;

typedef struct tess_router {
    struct tess_routers *all;
    int32_t index; /* among them */
    tess_nn_linear linear;
    int64_t experts, top_k;
    tess_span own;     /* this rank's experts */
    int64_t most_rows; /* that they get together */
    int32_t ep_size, tp_rank;
    bool renormalise;
    int64_t probabilities, choices, slots, weights; /* offsets in saved memory */
    int64_t counts, host_counts;                    /* [ep_size, experts] */
    tess_nn_buffer logits_grad;
    tess_routed values, grads; /* with the same `sorted`, if ranks exchange rows */
    tess_routed scores;        /* of width 0, which stands for one float without padding */
} tess_router;

/* Counts the traffic along "ep". `returns` is the phase in which the experts' results come back. */
tess_status tess_router_declare(tess_router *router, tess_layer_setup *setup,
                                const tess_experts_opts *opts, tess_nn_phase returns);

/* The rank along "ep" that holds an expert. */
int32_t tess_router_owner(const tess_router *router, int64_t expert);

/* Routes every token of `x`. Work that is enqueued before the wait overlaps it. */
tess_status tess_router_choose(const tess_router *router, const tess_layer_pass *pass,
                               const tess_tensor *x);
tess_status tess_router_wait(const tess_router *router, const tess_layer_pass *pass);

/* The rows that an expert gets from all ranks. */
int64_t tess_router_rows(const tess_router *router, const tess_layer_pass *pass, int64_t expert);

/* Sends each token's row of `x`, perhaps times the choice's weight, to its experts. */
tess_status tess_router_dispatch(const tess_router *router, const tess_layer_pass *pass,
                                 const tess_routed *rows, const tess_tensor *x, bool weighted);

/* Brings the rows back, and writes or adds each token's sum to `x`. */
tess_status tess_router_combine(const tess_router *router, const tess_layer_pass *pass,
                                const tess_routed *rows, const tess_tensor *x, bool weighted,
                                bool add);

/* From the scores to this TP rank's terms of the router's gradient and of `dx`. */
tess_status tess_router_backward(const tess_router *router, const tess_layer_pass *pass,
                                 const tess_tensor *x, const tess_tensor *dx);

/* tess_model_imbalance, for a site's `experts.state`. Collective over `everyone`. */
tess_status tess_routers_imbalance(struct tess_routers *all, tess_group *everyone, double *out);

#endif
