/* The way of every piece of a matrix to its owner and back, planned once.
 *
 * Note [The gradient's memory carries the update]
 * Once a rule has read a gradient shard, nothing else will. So the rank's parcels of that parameter
 * are packed into it, sent from it, and received into it again, and take no memory of their own.
 * Offloaded ones pass through an outbox on the device. */
#ifndef TESS_SHARD_OPTIM_ROUTES_H
#define TESS_SHARD_OPTIM_ROUTES_H

#include "shard/optim/optim.h"

/* A rectangle of one matrix that one rank holds. */
typedef struct tess_parcel {
    tess_box box; /* in that rank's shard */
    int32_t matrix, rank;
    int64_t packed; /* its offset among that rank's parcels of the parameter */
    /* In bytes. A rank's own: in the outbox, or -1 if it is on the device anyway. Another's: in the
     * owner's staging, or -1 if it is one stretch of the matrix. */
    int64_t staged;
    bool source; /* of its replicas, this one goes to the owner */
} tess_parcel;

typedef struct tess_parcels {
    tess_parcel *items;
    size_t count, capacity;
} tess_parcels;

typedef struct tess_round {
    tess_group *mesh;
    const tess_matrix_plan *owned; /* may be NULL */
    tess_parcels mine;             /* of any of its matrices */
    tess_parcels theirs;           /* the other ranks' of the one that this rank owns */
} tess_round;

typedef struct tess_routes {
    tess_round *rounds;
    tess_parcels mine; /* in the order of the matrices */
    tess_collective *batch;
    tess_event *arrived[2];

    void *device;     /* holds those below, but the host's `carried` */
    void *carried[2]; /* one shard's, on the device and on the host */
    void *matrix[2], *outbox[2], *staging, *workspace;
    float *used;
} tess_routes;

static inline tess_param *tess_parcel_param(const tess_optim *optim, const tess_parcel *parcel) {
    return optim->entries[optim->matrices.items[parcel->matrix].entry].param;
}

#endif
