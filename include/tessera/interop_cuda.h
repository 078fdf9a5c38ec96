/* For programs that use CUDA or NCCL themselves. Needs neither's headers: `struct CUstream_st *` is
 * cudaStream_t and `struct ncclComm *` is ncclComm_t. Every call fails with TESS_ERR_UNSUPPORTED on
 * the CPU back end. Creating or using a context makes its GPU the thread's current CUDA device. */
#ifndef TESSERA_INTEROP_CUDA_H
#define TESSERA_INTEROP_CUDA_H

#include <tessera/group.h>

TESS_BEGIN_DECLS

struct CUstream_st;
struct ncclComm;

/* Makes tess_context_stream() run on `native` from now on, after waiting for the work that it has.
 * `native` is a stream of the context's GPU, or NULL for the legacy default stream, but not
 * cudaStreamPerThread. It stays the caller's, and must live until it is replaced or the context is
 * destroyed. */
TESS_API tess_status tess_context_use_cuda_stream(tess_context *context,
                                                  struct CUstream_st *native);

/* tess_stream_create around `native`, which stays the caller's and must outlive the result. */
TESS_API tess_status tess_stream_create_on_cuda(tess_context *context, const char *name,
                                                tess_stream_role role, struct CUstream_st *native,
                                                tess_stream **out);

/* Runs the group's stream collectives on `comm` from now on, after waiting for all enqueued work.
 * `comm` has the group's members in the group's order. Collective over `group`.
 *
 * `comm` stays the caller's and must outlive the context, unless the context fails: Tessera never
 * aborts it, so then call ncclCommAbort before tess_context_destroy. The time-out cannot interrupt
 * a call into a blocking communicator. Order your own collectives against Tessera's with events. */
TESS_API tess_status tess_group_use_nccl_comm(tess_group *group, struct ncclComm *comm);

TESS_END_DECLS
#endif
