/* Stream collectives on their way to a back end: checked, compared across ranks if asked, and
 * stripped of what needs no communication. */
#include "dtensor/runtime/parts.h"

#include <stdio.h>

const char *tess_collective_name(tess_collective_kind kind) {
    static const char *const names[] = {"all-gather", "reduce-scatter", "all-reduce",
                                        "broadcast",  "send",           "receive"};
    return (size_t)kind < TESS_COUNT_OF(names) ? names[kind] : "unknown collective";
}

static bool is_message(const tess_collective *op) {
    return op->kind == TESS_SEND || op->kind == TESS_RECV;
}

static bool is_reduction(const tess_collective *op) {
    return op->kind == TESS_REDUCE_SCATTER || op->kind == TESS_ALL_REDUCE;
}

static int64_t bytes_of(const tess_collective *op) {
    return op->numel * (int64_t)tess_dtype_bytes(op->dtype);
}

static tess_status check_reduction(const tess_collective *op) {
    static const char *const names[] = {"sum", "average", "maximum", "minimum"};
    if ((uint32_t)op->op > TESS_MIN) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "unknown reduction %d", (int)op->op);
    }
    if (op->dtype == TESS_F8_E4M3 || op->dtype == TESS_F8_E5M2 ||
        (op->op == TESS_SUM && op->dtype == TESS_BOOL) ||
        (op->op == TESS_AVG && !tess_dtype_is_float(op->dtype))) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "cannot take the %s of %s values", names[op->op],
                         tess_dtype_name(op->dtype));
    }
    return TESS_OK;
}

static tess_status check_operation(const tess_control *members, const tess_collective *op) {
    if ((uint32_t)op->kind > TESS_RECV)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "kind %d", (int)op->kind);
    TESS_TRY(tess_dtype_check(op->dtype, "it"));
    if (op->numel < 0 || op->numel > INT64_MAX / 16 / members->size) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the count %" PRId64 " is negative or overflows",
                         op->numel);
    }
    if (is_reduction(op)) TESS_TRY(check_reduction(op));
    const bool has_peer = is_message(op) || op->kind == TESS_BROADCAST;
    if (has_peer && (op->peer < 0 || op->peer >= members->size)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "peer %d is outside a group of %d", op->peer,
                         members->size);
    }
    const bool sends =
        op->kind == TESS_BROADCAST ? op->peer == members->rank : op->kind != TESS_RECV;
    if (op->numel > 0 && ((sends && !op->send) || (op->kind != TESS_SEND && !op->recv))) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a buffer of %" PRId64 " elements is NULL", op->numel);
    }
    return TESS_OK;
}

static tess_status check_batch(const tess_control *members, const tess_collective *batch,
                               int32_t count) {
    if (count < 0 || (count > 0 && !batch)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the batch is NULL or its count is negative");
    }
    for (int32_t i = 0; i < count; i++) {
        TESS_TRY(tess_error_wrap(check_operation(members, &batch[i]), "%s",
                                 tess_collective_name(batch[i].kind)));
        if (is_message(&batch[i]) == is_message(&batch[0])) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "a batch cannot mix collectives with messages");
    }
    return TESS_OK;
}

static const char *name_of_batch(const tess_collective *batch, int32_t count) {
    return count > 0 && batch && !is_message(batch) ? tess_collective_name(batch->kind)
                                                    : "exchange";
}

static void write_label(char label[TESS_LABEL_BYTES], const char *name, tess_range range) {
    if (!range.phase) {
        snprintf(label, TESS_LABEL_BYTES, "%s", name);
    } else {
        snprintf(label, TESS_LABEL_BYTES, "%s in '%s%s%s'", name, range.phase,
                 range.subject ? " " : "", range.subject ? range.subject : "");
    }
}

/* The checking mode: every member must be at the same batch, and every send must meet a receive. */
static tess_status compare(const tess_control *members, tess_status status,
                           const tess_collective *batch, int32_t count, const char *label) {
    if (status != TESS_OK) return tess_control_agree(members, status, 0, label);
    uint64_t digest = 0;
    int64_t balance = 0, numel = 0;
    for (const tess_collective *op = batch; count > 0 && op < batch + count; op++) {
        if (!is_message(op)) {
            const int64_t fields[] = {op->kind, op->dtype, op->numel, is_reduction(op) ? op->op : 0,
                                      op->kind == TESS_BROADCAST ? op->peer : 0};
            digest = tess_digest_bytes(digest, fields, sizeof fields);
            numel += op->numel;
        } else if (op->numel > 0) {
            const bool sent = op->kind == TESS_SEND;
            const int64_t fields[] = {sent ? members->rank : op->peer,
                                      sent ? op->peer : members->rank, bytes_of(op)};
            const int64_t mark = (int64_t)(tess_digest_bytes(0, fields, sizeof fields) >> 32);
            balance += sent ? mark : -mark;
        }
    }
    const bool messages = count == 0 || is_message(batch);
    char what[TESS_LABEL_BYTES + 48];
    snprintf(what, sizeof what, "%s", label);
    if (!messages) {
        snprintf(what, sizeof what, "%s (%" PRId64 " %s)", label, numel,
                 tess_dtype_name(batch->dtype));
    }
    TESS_TRY(tess_control_agree(members, TESS_OK, digest, what));
    if (!messages) return TESS_OK;
    TESS_TRY(tess_control_all_reduce(members, &balance, 1, TESS_I64, TESS_SUM, what));
    if (balance == 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MISMATCH, "%s: the ranks' sends and receives do not match", what);
}

/* The first non-empty message of `kind` between this rank and itself, from `index` on. */
static int32_t next_to_self(const tess_control *members, const tess_collective *batch,
                            int32_t count, tess_collective_kind kind, int32_t index) {
    for (; index < count; index++) {
        const tess_collective *op = &batch[index];
        if (op->kind == kind && op->peer == members->rank && op->numel > 0) break;
    }
    return index;
}

static tess_status copy_to_self(const tess_control *members, tess_stream *stream,
                                const tess_collective *batch, int32_t count) {
    for (int32_t send = 0, recv = 0;; send++, recv++) {
        send = next_to_self(members, batch, count, TESS_SEND, send);
        recv = next_to_self(members, batch, count, TESS_RECV, recv);
        if (send == count && recv == count) return TESS_OK;
        if (send == count || recv == count || bytes_of(&batch[send]) != bytes_of(&batch[recv])) {
            return TESS_FAIL(TESS_ERR_ARGUMENT, "a rank's sends to itself and its receives differ");
        }
        TESS_TRY(tess_op_copy(stream, batch[recv].recv, batch[send].send,
                              (size_t)bytes_of(&batch[send])));
    }
}

static int64_t payload_received(const tess_control *members, const tess_collective *op) {
    const int64_t bytes = bytes_of(op), others = members->size - 1;
    switch (op->kind) {
    case TESS_ALL_GATHER:
    case TESS_REDUCE_SCATTER: return bytes * others;
    case TESS_ALL_REDUCE: return 2 * bytes * others / members->size;
    case TESS_BROADCAST: return op->peer == members->rank ? 0 : bytes;
    case TESS_RECV: return bytes;
    default: return 0;
    }
}

/* `remote` has room for the batch, and may be the batch itself if that has no averages. */
static tess_status communicate(tess_group *group, tess_stream *stream, const tess_collective *batch,
                               int32_t count, tess_collective *remote, const char *label) {
    const tess_control *members = &group->control;
    int32_t remote_count = 0;
    for (int32_t i = 0; i < count; i++) {
        tess_collective op = batch[i];
        if (op.numel == 0 || (is_message(&op) && op.peer == members->rank)) continue;
        if (!is_reduction(&op) || op.op == TESS_AVG) op.op = TESS_SUM;
        group->received_bytes += payload_received(members, &op);
        remote[remote_count++] = op;
    }
    members->context->stats.collectives++;
    TESS_TRY(members->context->backend->groups->run(group, stream, remote, remote_count, label));
    for (int32_t i = 0; batch != remote && i < count; i++) {
        const tess_collective *op = &batch[i];
        if (!is_reduction(op) || op->op != TESS_AVG) continue;
        TESS_TRY(tess_op_cast(stream, op->recv, op->dtype, op->recv, op->dtype, op->numel,
                              1.0 / members->size));
    }
    return TESS_OK;
}

static tess_status run_alone(tess_stream *stream, const tess_collective *batch, int32_t count) {
    for (int32_t i = 0; i < count && !is_message(&batch[i]); i++) {
        TESS_TRY(tess_op_copy(stream, batch[i].recv, batch[i].send, (size_t)bytes_of(&batch[i])));
    }
    return TESS_OK;
}

/* Room for one batch. Peers would wait for a rank that has none, so the context fails. */
static tess_status reserve_batch(tess_context *context, int32_t count) {
    const tess_status status = TESS_RESERVE(context->batch, context->batch_capacity, count);
    return status == TESS_OK ? TESS_OK : tess_context_fail(context, status);
}

tess_status tess_group_run(tess_group *group, tess_stream *stream, const tess_collective *batch,
                           int32_t count) {
    TESS_REQUIRE(group);
    TESS_REQUIRE(stream);
    const tess_control *members = &group->control;
    tess_context *context = members->context;
    if (stream->context != context) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the group and stream '%s' are of different contexts",
                         stream->name);
    }
    TESS_TRY(tess_context_status(context));
    const tess_range range = tess_stream_range(stream);
    char label[TESS_LABEL_BYTES] = "";
    if (members->size > 1) write_label(label, name_of_batch(batch, count), range);
    tess_status status = check_batch(members, batch, count);
    if (context->opts.check && members->size > 1) {
        status = compare(members, status, batch, count, label);
    }
    TESS_TRY(status);
    if (count > 0 && is_message(batch)) TESS_TRY(copy_to_self(members, stream, batch, count));
    if (members->size == 1) return run_alone(stream, batch, count);

    TESS_TRY(reserve_batch(context, count));
    tess_context_notify(context, &(tess_issue){.kind = TESS_ISSUE_COLLECTIVES,
                                               .stream = stream,
                                               .range = range,
                                               .group = group,
                                               .batch = batch,
                                               .count = count});
    tess_trace_mark(stream, name_of_batch(batch, count), NULL);
    status = communicate(group, stream, batch, count, context->batch, label);
    tess_trace_mark(stream, NULL, NULL);
    return status;
}

tess_status tess_group_all_gather(tess_group *group, tess_stream *stream, const void *send,
                                  void *recv, int64_t numel, tess_dtype dtype) {
    const tess_collective gather = {TESS_ALL_GATHER, dtype, TESS_SUM, 0, send, recv, numel};
    return tess_group_run(group, stream, &gather, 1);
}

tess_status tess_group_reduce_scatter(tess_group *group, tess_stream *stream, const void *send,
                                      void *recv, int64_t numel, tess_dtype dtype,
                                      tess_reduce_op op) {
    const tess_collective scatter = {TESS_REDUCE_SCATTER, dtype, op, 0, send, recv, numel};
    return tess_group_run(group, stream, &scatter, 1);
}

tess_status tess_group_all_reduce(tess_group *group, tess_stream *stream, const void *send,
                                  void *recv, int64_t numel, tess_dtype dtype, tess_reduce_op op) {
    const tess_collective reduce = {TESS_ALL_REDUCE, dtype, op, 0, send, recv, numel};
    return tess_group_run(group, stream, &reduce, 1);
}

tess_status tess_group_broadcast(tess_group *group, tess_stream *stream, void *data, int64_t numel,
                                 tess_dtype dtype, int32_t root) {
    const tess_collective broadcast = {TESS_BROADCAST, dtype, TESS_SUM, root, data, data, numel};
    return tess_group_run(group, stream, &broadcast, 1);
}

tess_status tess_group_all_to_all(tess_group *group, tess_stream *stream, const void *send,
                                  const int64_t *send_numels, void *recv,
                                  const int64_t *recv_numels, tess_dtype dtype) {
    TESS_REQUIRE(group);
    TESS_REQUIRE(send_numels);
    TESS_REQUIRE(recv_numels);
    tess_context *context = group->control.context;
    const int32_t size = group->control.size;
    TESS_TRY(reserve_batch(context, 2 * size));
    int64_t sent = 0, received = 0;
    for (int32_t peer = 0; peer < size; peer++) {
        context->batch[2 * peer] = (tess_collective){
            TESS_SEND,        dtype, TESS_SUM, peer, tess_element(send, dtype, sent), NULL,
            send_numels[peer]};
        context->batch[2 * peer + 1] = (tess_collective){
            TESS_RECV,        dtype, TESS_SUM, peer, NULL, tess_element(recv, dtype, received),
            recv_numels[peer]};
        sent += send_numels[peer];
        received += recv_numels[peer];
    }
    return tess_group_run(group, stream, context->batch, 2 * size);
}
