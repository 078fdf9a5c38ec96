/* Collectives as a sequence of rounds, and the two transports that carry a round.
 *
 * rounds.c cuts a batch into rounds, and does all copying and arithmetic. A transport only makes
 * each member's outgoing bytes visible to the others, so both transports give the same bits. */
#ifndef TESS_DTENSOR_BACKEND_CPU_TRANSPORT_H
#define TESS_DTENSOR_BACKEND_CPU_TRANSPORT_H

#include "dtensor/backend/cpu/cpu.h"

/* Who sends what to whom in a round. A value from 0 up means: that member alone, to all. */
enum {
    TESS_ROUTE_TO_ALL = -1,  /* every member sends one slot, the same to all */
    TESS_ROUTE_TO_EACH = -2, /* every member sends each other member a slot of its own */
    TESS_ROUTE_OFFERS = -3   /* as TO_ALL, with the addresses for direct reads */
};

typedef struct tess_transport tess_transport;

/* The part of a batch's message that is in flight. */
typedef struct tess_message_cursor {
    int32_t position; /* in the batch */
    size_t offset, bytes;
} tess_message_cursor;

typedef struct tess_transport_ops {
    /* Starts a round by setting `out` and `in`. */
    void (*begin)(tess_transport *transport, int32_t route);
    /* Delivers the first `bytes` of each slot. `what` names the collective in errors. */
    tess_status (*exchange)(tess_transport *transport, int32_t route, size_t bytes,
                            const char *what);
    void (*destroy)(tess_transport *transport);
    bool movable_slots; /* `out` and `in` may be pointed elsewhere before the exchange */
} tess_transport_ops;

struct tess_transport {
    const tess_transport_ops *ops;
    void *impl;
    const tess_group *group;
    const tess_control *control; /* the group's members, on a communicator for stream work only */
    size_t all_slot_bytes;       /* a slot's room, except on TESS_ROUTE_TO_EACH */
    size_t each_slot_bytes;      /* and on that route; at most all_slot_bytes */
    bool background;             /* computation goes on beside the current batch */
    /* Each of these has an item for every member. */
    char **out; /* the slot to that member; on other routes than TO_EACH only [0], to all */
    char **in;  /* the slot from that member */
    const void **sources; /* scratch for reductions */
    /* These have two: [0, size) to receive from each member, and [size, 2 * size) to send to it. */
    MPI_Request *requests;
    tess_message_cursor *cursors;

    /* Copies from a member's own memory; NULL if the group does not read directly. */
    tess_status (*read)(const tess_transport *transport, int32_t peer, void *dst, const void *src,
                        size_t bytes, const char *what);
};

/* Sets up shared memory, or leaves `ops` NULL on every member if some member cannot have it.
 * Collective over the group. */
tess_status tess_shared_transport_create(tess_transport *transport);

/* Local. */
tess_status tess_message_transport_create(tess_transport *transport);

/* Runs a batch of collectives. */
tess_status tess_rounds_run(tess_transport *transport, const tess_collective *batch, int32_t count,
                            const char *what);

/* Runs those collectives of a batch that go by direct reads; tess_rounds_run calls it. */
bool tess_direct_takes(const tess_transport *transport, const tess_collective *op);
tess_status tess_direct_run(tess_transport *transport, const tess_collective *batch, int32_t count,
                            const char *what);

/* Fails the context over a member that has not come. */
tess_status tess_transport_time_out(const tess_transport *transport, int32_t peer,
                                    const char *what);

/* The error for a member that is in some other collective. */
tess_status tess_transport_mismatch(const tess_transport *transport, int32_t peer,
                                    const char *what);

/* Runs a batch of sends and receives, over MPI whatever the transport. */
tess_status tess_messages_run(tess_transport *transport, const tess_collective *batch,
                              int32_t count, const char *what);

#endif
