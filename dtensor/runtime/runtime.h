/* The insides of contexts, streams, events and groups, and their use of MPI. Only for dtensor/. */
#ifndef TESS_DTENSOR_RUNTIME_RUNTIME_H
#define TESS_DTENSOR_RUNTIME_RUNTIME_H

#include "dtensor/runtime/backend.h"
#include "dtensor/runtime/services.h"

#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>

#define TESS_LABEL_BYTES 128
#define TESS_MAX_RANGE_DEPTH 16

typedef struct tess_range {
    const char *phase, *subject;
} tess_range;

struct tess_stream {
    tess_context *context;
    void *impl;
    void *native;
    bool borrowed; /* `native` is the caller's */
    tess_stream_role role;
    char name[32];
    int32_t range_depth;
    tess_range ranges[TESS_MAX_RANGE_DEPTH];
    tess_stream *next; /* in the context's list */
};

struct tess_event {
    tess_context *context;
    void *impl;
    bool timed;
};

struct tess_group {
    tess_control control; /* holds the context, this rank's position and the size */
    void *impl;
    int32_t *ranks;
    int64_t received_bytes;
    tess_group *next; /* in the context's list, newest first */
};

typedef enum tess_issue_kind {
    TESS_ISSUE_RANGE_BEGIN,
    TESS_ISSUE_RANGE_END,
    TESS_ISSUE_RECORD,
    TESS_ISSUE_WAIT,
    TESS_ISSUE_COLLECTIVES,
    TESS_ISSUE_HOST_WAIT /* the host waited for `stream` or for `event` */
} tess_issue_kind;

/* A stream operation at the moment that it is issued. Fields that do not apply are zero. */
typedef struct tess_issue {
    tess_issue_kind kind;
    tess_stream *stream;
    tess_range range; /* the stream's innermost */
    tess_event *event;
    tess_group *group;
    const tess_collective *batch;
    int32_t count;
} tess_issue;

/* Sees every operation in issue order. Tests of scheduling rules attach one. */
typedef struct tess_observer {
    void (*notify)(void *user, const tess_issue *issue);
    void *user;
} tess_observer;

typedef struct tess_roll_member {
    int32_t stage; /* its index along "pp", if `staged` */
    bool staged;
    uint8_t answer;
} tess_roll_member;

/* What stall.c needs to find the rank behind a time-out. */
typedef struct tess_roll {
    pthread_mutex_t lock;      /* held for the whole call */
    tess_roll_member *members; /* one for each rank */
    atomic_bool called;
    atomic_int held_up; /* above 0 while computation is waiting for communication */
} tess_roll;

/* Tags on the context's control communicator; tess_control_gather uses 0. */
enum { TESS_TAG_MEETING = 1, TESS_TAG_CREATION, TESS_TAG_ROLL };

struct tess_context {
    tess_context_opts opts; /* with the environment and the defaults filled in */
    const tess_backend *backend;
    void *impl;
    char description[256];

    tess_control control; /* all ranks */
    int32_t *hosts;       /* for each rank, the lowest rank on its host */
    int32_t host_count;
    int32_t local_rank, local_size; /* on this host */
    bool oversubscribed;            /* the host has more ranks than cores, so never spin */
    bool mpi_threads;               /* any thread may call MPI */

    int64_t stage_bytes; /* how much of a large tensor a redistribution moves at a time */
    int64_t tp_chunks;   /* TESSERA_TP_CHUNKS, or 0 */

    tess_stream *compute, *streams;
    tess_group *world, *groups;
    tess_observer observer;
    tess_roll roll;
    tess_attachment extension;  /* the default FSDP extension */
    tess_attachment journal;    /* of checkpoints */
    struct tess_optim *stepped; /* the optimizer that took the latest step, while it lives */

    /* The rest belongs to dtensor/runtime/. */
    tess_stats stats;
    void *allocations; /* a tsearch tree of the live ones */
    tess_collective *batch;
    size_t batch_capacity;
    struct tess_trace *trace;
    char *delay_stream, *trace_path;
    bool holds_mpi;
    atomic_bool failed;
    pthread_mutex_t failure_lock;
    tess_failure failure;
};

/* The communicator of a connected control. It returns errors. */
MPI_Comm tess_control_comm(const tess_control *control);

/* Hands `control` the communicator that an MPI call made with result `code`. */
tess_status tess_control_connect(tess_control *control, int code, const MPI_Comm *comm,
                                 const char *what);

/* Local, and safe on any thread. Turn an MPI error code, or a wait that outlasts the time-out, into
 * the context's failure. Waiting yields the core, and ends early if the context fails. */
tess_status tess_mpi_check(tess_context *context, int code, const char *what);
tess_status tess_mpi_wait(tess_context *context, MPI_Request *requests, int count,
                          const char *what);

/* For every wait for another rank, on any thread. It is over at the time-out, or once another rank
 * has met that. tess_time_out then finds the stalled ranks, adds them to the message of `status`
 * and makes that the context's failure. `held_up`: this rank's computation depends on the wait. */
bool tess_wait_is_over(tess_context *context, double waited_seconds);
tess_status tess_time_out(tess_context *context, bool held_up, tess_status status);
void tess_roll_set_stage(tess_context *context, int32_t rank, int32_t stage);

static inline void tess_context_notify(const tess_context *context, const tess_issue *issue) {
    if (context->observer.notify) context->observer.notify(context->observer.user, issue);
}

/* tess_stream_create around the caller's cudaStream_t, which may be the NULL default stream. */
tess_status tess_stream_adopt(tess_context *context, const char *name, tess_stream_role role,
                              void *native, tess_stream **out);

tess_status tess_event_create_timed(tess_context *context, tess_event **out);

/* The stream's innermost range, or one of NULLs. */
tess_range tess_stream_range(const tess_stream *stream);

/* In a traced context, begins a span on the stream, or ends one if `phase` is NULL. */
void tess_trace_add_mark(tess_stream *stream, const char *phase, const char *subject);
static inline void tess_trace_mark(tess_stream *stream, const char *phase, const char *subject) {
    if (stream->context->trace) tess_trace_add_mark(stream, phase, subject);
}

bool tess_group_on_one_host(const tess_group *group);

/* "all-gather", "reduce-scatter" and so on. */
const char *tess_collective_name(tess_collective_kind kind);

#endif
