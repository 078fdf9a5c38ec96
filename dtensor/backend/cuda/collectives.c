/* Batches of collectives as NCCL groups.
 *
 * Hazard: two communicators at once. An NCCL kernel holds its part of the GPU until its peers
 * arrive, so two ranks that start the kernels of two communicators in opposite orders can deadlock.
 * Streams do not promise any order, so each batch waits for the one issued before it, on whichever
 * stream. Where NCCL keeps that order itself, a batch waits only for its own group's. */
#include "dtensor/backend/cuda/device.h"

/* NCCL cannot reduce these. */
static bool needs_widening(const tess_collective *op) {
    return (op->kind == TESS_ALL_REDUCE || op->kind == TESS_REDUCE_SCATTER) &&
           (op->dtype == TESS_I16 || op->dtype == TESS_U16);
}

static ncclDataType_t reduced_type(tess_dtype dtype) {
    switch (dtype) {
    case TESS_F32: return ncclFloat32;
    case TESS_BF16: return ncclBfloat16;
    case TESS_F16: return ncclFloat16;
    case TESS_F64: return ncclFloat64;
    case TESS_I8: return ncclInt8;
    case TESS_I32: return ncclInt32;
    case TESS_I64: return ncclInt64;
    case TESS_U32: return ncclUint32;
    case TESS_U64: return ncclUint64;
    default: return ncclUint8;
    }
}

static ncclRedOp_t reduction(tess_reduce_op op) {
    if (op == TESS_SUM) return ncclSum;
    return op == TESS_MAX ? ncclMax : ncclMin;
}

/* What is only moved travels as bytes, which covers the types that NCCL lacks. */
static ncclResult_t add_to_group(const tess_nccl *nccl, const tess_collective *op, ncclComm_t comm,
                                 cudaStream_t stream) {
    const size_t numel = (size_t)op->numel;
    const size_t bytes = numel * tess_dtype_bytes(op->dtype);
    switch (op->kind) {
    case TESS_ALL_GATHER:
        return nccl->ncclAllGather(op->send, op->recv, bytes, ncclUint8, comm, stream);
    case TESS_REDUCE_SCATTER:
        return nccl->ncclReduceScatter(op->send, op->recv, numel, reduced_type(op->dtype),
                                       reduction(op->op), comm, stream);
    case TESS_ALL_REDUCE:
        return nccl->ncclAllReduce(op->send, op->recv, numel, reduced_type(op->dtype),
                                   reduction(op->op), comm, stream);
    case TESS_BROADCAST:
        return nccl->ncclBroadcast(op->send ? op->send : op->recv, op->recv, bytes, ncclUint8,
                                   op->peer, comm, stream);
    case TESS_SEND: return nccl->ncclSend(op->send, bytes, ncclUint8, op->peer, comm, stream);
    default: return nccl->ncclRecv(op->recv, bytes, ncclUint8, op->peer, comm, stream);
    }
}

/* Enqueues the operations that NCCL can do as they are. */
static tess_status launch(tess_group *group, tess_stream *stream, const tess_collective *batch,
                          int32_t count, const char *label) {
    tess_cuda *cuda = tess_cuda_of(stream);
    const tess_cuda_comm *comm = group->impl;
    TESS_TRY(tess_cuda_comm_lock(cuda, comm));
    ncclResult_t result = cuda->nccl.ncclGroupStart();
    if (result == ncclSuccess) {
        for (int32_t i = 0; i < count && result == ncclSuccess; i++) {
            if (needs_widening(&batch[i])) continue;
            result = add_to_group(&cuda->nccl, &batch[i], comm->handle, stream->native);
            if (result == ncclInProgress) result = ncclSuccess;
        }
        const ncclResult_t ended = cuda->nccl.ncclGroupEnd();
        if (result == ncclSuccess) result = ended;
    }
    tess_cuda_comm_unlock(cuda, comm);
    /* Until the group has settled its kernel is not in the stream, and later work would pass it. */
    return tess_cuda_comm_settle(cuda, comm, result, label);
}

/* Reduces 16-bit integers as 32-bit ones, a piece at a time in the stream's scratch memory. Keeping
 * the low half of each result makes sums wrap, as those of the other integer types do. */
static tess_status reduce_widened(tess_group *group, tess_stream *stream, const tess_collective *op,
                                  const char *label) {
    int32_t *scratch = ((tess_cuda_stream *)stream->impl)->scratch;
    const bool scatter = op->kind == TESS_REDUCE_SCATTER;
    const int64_t slots = scatter ? group->control.size : 1;
    const int64_t most = (int64_t)(TESS_CUDA_SCRATCH_BYTES / sizeof *scratch) / slots;
    for (int64_t done = 0; done < op->numel; done += most) {
        const int64_t numel = tess_min(most, op->numel - done);
        int32_t *result = scratch + (scatter ? group->control.rank * numel : 0);
        const tess_copy_args widen = {
            scratch, op->send, TESS_I32, op->dtype,
            .walk = {2, 0, done, {slots, numel}, {numel, 1}, {op->numel, 1}}};
        const tess_collective wide = {op->kind, TESS_I32, op->op, 0, scratch, result, numel};
        const tess_copy_args narrow = {op->recv, result, TESS_U16, TESS_U16,
                                       .walk = {1, done, 0, {numel}, {1}, {2}}};
        TESS_TRY(tess_cuda_kernels.copy(stream, &widen));
        TESS_TRY(launch(group, stream, &wide, 1, label));
        TESS_TRY(tess_cuda_kernels.copy(stream, &narrow));
    }
    return TESS_OK;
}

tess_status tess_cuda_run(tess_group *group, tess_stream *stream, const tess_collective *batch,
                          int32_t count, const char *label) {
    if (count == 0) return TESS_OK;
    tess_cuda *cuda = tess_cuda_of(stream);
    const tess_cuda_comm *comm = group->impl;
    cudaEvent_t turn = cuda->nccl.orders_launches ? comm->turn : cuda->turn;
    TESS_TRY(tess_cuda_enter(cuda));
    TESS_TRY(tess_cuda_span_begin(stream, label));
    TESS_CUDA_TRY(cuda, cudaStreamWaitEvent(stream->native, turn, 0));
    TESS_TRY(launch(group, stream, batch, count, label));
    for (int32_t i = 0; i < count; i++) {
        if (needs_widening(&batch[i])) TESS_TRY(reduce_widened(group, stream, &batch[i], label));
    }
    TESS_CUDA_TRY(cuda, cudaEventRecord(turn, stream->native));
    return tess_cuda_span_end(stream);
}
