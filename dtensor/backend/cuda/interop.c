/* The caller's own CUDA streams and NCCL communicators. */
#include "dtensor/backend/cuda/device.h"

#include <tessera/interop_cuda.h>

static tess_status require_cuda(const tess_context *context, const char *function) {
    if (context->opts.device == TESS_DEVICE_CUDA) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "%s: the context is on the CPU, not CUDA", function);
}

/* That handle means another stream on each thread, and NCCL launches from threads of its own. */
static tess_status require_shareable(cudaStream_t native, const char *function) {
    if (native != cudaStreamPerThread) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "%s: cudaStreamPerThread cannot be shared between threads; pass a stream "
                     "from cudaStreamCreate",
                     function);
}

tess_status tess_context_use_cuda_stream(tess_context *context, struct CUstream_st *native) {
    TESS_REQUIRE(context);
    TESS_TRY(require_cuda(context, __func__));
    TESS_TRY(require_shareable(native, __func__));
    tess_stream *stream = context->compute;
    if (stream->native == native) return TESS_OK;
    TESS_TRY(tess_stream_sync(stream));
    TESS_TRY(tess_cuda_wait_collectives(context->impl));
    tess_cuda_gemm_release(stream);
    if (!stream->borrowed) cudaStreamDestroy(stream->native);
    stream->native = native;
    stream->borrowed = true;
    return TESS_OK;
}

tess_status tess_stream_create_on_cuda(tess_context *context, const char *name,
                                       tess_stream_role role, struct CUstream_st *native,
                                       tess_stream **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(context);
    TESS_TRY(require_cuda(context, __func__));
    TESS_TRY(require_shareable(native, __func__));
    return tess_stream_adopt(context, name, role, native, out);
}

static tess_status check_members(const tess_group *group, ncclComm_t comm) {
    const tess_control *control = &group->control;
    const tess_cuda *cuda = control->context->impl;
    const tess_nccl *nccl = &cuda->nccl;
    if (!comm) return TESS_FAIL(TESS_ERR_ARGUMENT, "the NCCL communicator is NULL");
    if (control->size == 1) return TESS_OK; /* such a group never communicates */
    int size = 0;
    int rank = 0;
    int device = 0;
    ncclResult_t result = nccl->ncclCommCount(comm, &size);
    if (result == ncclSuccess) result = nccl->ncclCommUserRank(comm, &rank);
    if (result == ncclSuccess) result = nccl->ncclCommCuDevice(comm, &device);
    if (result != ncclSuccess) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the NCCL communicator is not ready for use: %s",
                         nccl->ncclGetErrorString(result));
    }
    if (size == control->size && rank == control->rank && device == cuda->device) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MISMATCH,
                     "the group has this rank as %d of %d on GPU %d, but the NCCL communicator has "
                     "it as %d of %d on GPU %d",
                     control->rank, control->size, cuda->device, rank, size, device);
}

tess_status tess_group_use_nccl_comm(tess_group *group, struct ncclComm *comm) {
    TESS_REQUIRE(group);
    tess_context *context = group->control.context;
    TESS_TRY(require_cuda(context, __func__));
    TESS_TRY(tess_context_sync(context));
    TESS_TRY(tess_control_agree(&group->control, check_members(group, comm), 0, __func__));
    return group->control.size == 1 ? TESS_OK : tess_cuda_comm_replace(group, comm);
}
