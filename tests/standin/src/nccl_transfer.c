/* Runs a batch of NCCL operations on the device's thread.
 *
 * For each collective, every member sends every member a message: the operation's signature, which
 * must equal the receiver's, and then whatever data that member needs. A batch ends only when its
 * messages have been read, so a send waits for its receive. */
#include "dtensor/core/scalar.h"
#include "nccl_internal.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>

typedef struct signature {
    int32_t kind, type, reduction, root;
    uint64_t count;
} signature;

typedef struct standin_message {
    int peer;
    bool outgoing, owns_data;
    signature expected, header;
    char *data;
    size_t bytes, moved; /* `moved` counts the header too */
} message;

static pthread_mutex_t order_lock = PTHREAD_MUTEX_INITIALIZER;
static standin_batch *launched;

static tess_dtype dtype_of(ncclDataType_t type) {
    static const tess_dtype dtypes[] = {TESS_I8,  TESS_U8,  TESS_I32, TESS_U32, TESS_I64,
                                        TESS_U64, TESS_F16, TESS_F32, TESS_F64, TESS_BF16};
    return dtypes[type];
}

size_t standin_nccl_bytes(const standin_op *op) {
    return op->count * tess_dtype_bytes(dtype_of(op->type));
}

static bool reduces(const standin_op *op) {
    return op->kind == STANDIN_ALL_REDUCE || op->kind == STANDIN_REDUCE_SCATTER;
}

static void add_message(standin_batch *batch, const standin_op *op, int peer, bool outgoing) {
    const bool direct = op->kind == STANDIN_SEND || op->kind == STANDIN_RECV;
    const signature own = {direct ? STANDIN_SEND : (int32_t)op->kind, op->type, op->reduction,
                           direct ? 0 : op->peer, op->count};
    const size_t bytes = standin_nccl_bytes(op);
    message *m = &batch->messages[batch->message_count++];
    *m = (message){peer,  outgoing, false, own, own, outgoing ? (char *)op->send : op->recv,
                   bytes, 0};
    if (op->kind == (outgoing ? STANDIN_REDUCE_SCATTER : STANDIN_ALL_GATHER)) {
        m->data += (size_t)peer * bytes;
    }
    if (op->kind == STANDIN_BROADCAST && op->peer != (outgoing ? batch->comm->rank : peer))
        m->bytes = 0;
    if (reduces(op) && !outgoing) {
        m->data = standin_new(bytes);
        m->owns_data = true;
    }
}

static void plan_messages(standin_batch *batch) {
    const int size = batch->comm->size;
    batch->messages = standin_new((size_t)batch->count * 2 * (size_t)size * sizeof(message));
    for (const standin_op *op = batch->ops; op < batch->ops + batch->count; op++) {
        if (op->kind == STANDIN_SEND || op->kind == STANDIN_RECV) {
            add_message(batch, op, op->peer, op->kind == STANDIN_SEND);
            continue;
        }
        for (int i = 0; i < 2 * size; i++) add_message(batch, op, i % size, i < size);
    }
}

static standin_pipe *pipe_of(ncclComm_t comm, int peer, bool outgoing) {
    return &comm->meeting
                ->pipes[outgoing ? comm->rank * comm->size + peer : peer * comm->size + comm->rank];
}

/* Moves as many of the bytes as the pipe allows without wrapping around. */
static size_t pump(standin_pipe *pipe, bool outgoing, char *data, size_t bytes) {
    const size_t filled = pipe->written - pipe->consumed;
    const size_t possible = outgoing ? STANDIN_PIPE_BYTES - filled : filled;
    const size_t at = (outgoing ? pipe->written : pipe->consumed) % STANDIN_PIPE_BYTES;
    if (bytes > possible) bytes = possible;
    if (bytes > STANDIN_PIPE_BYTES - at) bytes = STANDIN_PIPE_BYTES - at;
    memcpy(outgoing ? pipe->bytes + at : data, outgoing ? data : pipe->bytes + at, bytes);
    *(outgoing ? &pipe->written : &pipe->consumed) += bytes;
    return bytes;
}

static void check_signature(ncclComm_t comm, const message *m) {
    static const char *const names[] = {"all-gather", "reduce-scatter", "all-reduce", "broadcast",
                                        "message"};
    const signature *own = &m->expected;
    const signature *other = &m->header;
    if (memcmp(own, other, sizeof *own) == 0) return;
    standin_violation("NCCL ranks disagree: rank %d has %s of %llu (type %d, op %d, root %d), and "
                      "rank %d has %s of %llu (type %d, op %d, root %d)",
                      comm->rank, names[own->kind], (unsigned long long)own->count, own->type,
                      own->reduction, own->root, m->peer, names[other->kind],
                      (unsigned long long)other->count, other->type, other->reduction, other->root);
}

static bool finished(const message *m) {
    return m->moved == sizeof(signature) + m->bytes;
}

static bool move_message(ncclComm_t comm, message *m) {
    standin_pipe *pipe = pipe_of(comm, m->peer, m->outgoing);
    const size_t before = m->moved;
    for (size_t moved = 1; moved && !finished(m); m->moved += moved) {
        if (m->moved < sizeof(signature)) {
            moved = pump(pipe, m->outgoing, (char *)&m->header + m->moved,
                         sizeof(signature) - m->moved);
            if (m->moved + moved == sizeof(signature)) check_signature(comm, m);
        } else {
            const size_t done = m->moved - sizeof(signature);
            moved = pump(pipe, m->outgoing, m->data + done, m->bytes - done);
        }
    }
    return m->moved != before;
}

static standin_progress move_messages(standin_batch *batch) {
    bool busy[2][STANDIN_MAX_MEMBERS] = {{false}};
    bool moved = false;
    bool done = true;
    for (message *m = batch->messages; m < batch->messages + batch->message_count; m++) {
        if (busy[m->outgoing][m->peer]) continue;
        moved |= move_message(batch->comm, m);
        busy[m->outgoing][m->peer] = !finished(m);
        done &= finished(m);
    }
    for (int peer = 0; peer < batch->comm->size; peer++) {
        const standin_pipe *pipe = pipe_of(batch->comm, peer, true);
        done &= pipe->consumed == pipe->written;
    }
    if (done) return STANDIN_DONE;
    return moved ? STANDIN_MOVED : STANDIN_BLOCKED;
}

/* As in a ring, the running result has the operands' type, so it is rounded at every rank. */
static void combine_floats(const standin_op *op, const char *term) {
    const tess_dtype dtype = dtype_of(op->type);
    for (int64_t i = 0; i < (int64_t)op->count; i++) {
        const double a = tess_scalar_load(op->recv, dtype, i);
        const double b = tess_scalar_load(term, dtype, i);
        double result = a + b;
        if (op->reduction != ncclSum) result = op->reduction == ncclMax ? fmax(a, b) : fmin(a, b);
        tess_scalar_store(op->recv, dtype, i, result);
    }
}

static void combine_integers(const standin_op *op, const char *term) {
    const tess_dtype dtype = dtype_of(op->type);
    const size_t bytes = tess_dtype_bytes(dtype);
    /* With its sign bit flipped, a signed integer compares as an unsigned one. */
    const uint64_t sign = dtype >= TESS_U8 ? 0 : (uint64_t)1 << (8 * bytes - 1);
    for (size_t at = 0; at < op->count * bytes; at += bytes) {
        uint64_t a = 0;
        uint64_t b = 0;
        memcpy(&a, op->recv + at, bytes);
        memcpy(&b, term + at, bytes);
        uint64_t result = a + b;
        if (op->reduction != ncclSum) {
            result = ((a ^ sign) > (b ^ sign)) == (op->reduction == ncclMax) ? a : b;
        }
        memcpy(op->recv + at, &result, bytes);
    }
}

static void reduce(const standin_batch *batch) {
    const message *m = batch->messages;
    for (const standin_op *op = batch->ops; op < batch->ops + batch->count; op++) {
        for (int peer = 0; reduces(op) && peer < batch->comm->size; peer++, m++) {
            while (!m->owns_data) m++;
            if (peer == 0) {
                memcpy(op->recv, m->data, m->bytes);
            } else if (tess_scalar_is_integer(dtype_of(op->type))) {
                combine_integers(op, m->data);
            } else {
                combine_floats(op, m->data);
            }
        }
    }
}

/* NCCL runs one communicator's work in order. If it is asked to, it also starts that of several in
 * order, and lets them run side by side. */
static bool has_turn(const standin_batch *batch) {
    bool turn = true;
    pthread_mutex_lock(&order_lock);
    for (const standin_batch *older = launched; turn && older != batch; older = older->next) {
        const bool apart = older->comm != batch->comm && !older->comm->aborted;
        if (apart && !batch->ordered) {
            standin_violation("two NCCL communicators run in no set order, which can deadlock");
        }
        turn = apart && older->messages;
    }
    pthread_mutex_unlock(&order_lock);
    if (!turn) standin_want_all();
    return turn;
}

void standin_batch_free(standin_batch *batch) {
    for (int i = 0; i < batch->message_count; i++) {
        if (batch->messages[i].owns_data) free(batch->messages[i].data);
    }
    free(batch->messages);
    free(batch->ops);
}

static standin_progress run_batch(void *payload) {
    standin_batch *batch = payload;
    if (!batch->comm->aborted) {
        if (standin_nccl_error != ncclSuccess || !has_turn(batch)) return STANDIN_BLOCKED;
        if (!batch->messages) plan_messages(batch);
        const standin_progress progress = move_messages(batch);
        if (progress != STANDIN_DONE) return progress;
        reduce(batch);
    }
    pthread_mutex_lock(&order_lock);
    standin_batch **link = &launched;
    while (*link != batch) link = &(*link)->next;
    *link = batch->next;
    pthread_mutex_unlock(&order_lock);
    standin_batch_free(batch);
    batch->comm->in_flight--;
    return STANDIN_DONE;
}

void standin_batch_launch(standin_batch *batch) {
    batch->comm->in_flight++;
    pthread_mutex_lock(&order_lock);
    static long implicit = -1; /* the first launch reads it for good */
    if (implicit < 0) implicit = standin_setting("NCCL_LAUNCH_ORDER_IMPLICIT", 0);
    batch->ordered = implicit && standin_nccl_version() >= 22600;
    standin_batch **link = &launched;
    while (*link) link = &(*link)->next;
    *link = batch;
    pthread_mutex_unlock(&order_lock);
    standin_enqueue(batch->stream, run_batch, batch);
}
