/* The control plane: blocking host-memory exchanges over MPI, each under the context's time-out.
 * It carries set-up, agreement and checkpoint metadata on both back ends. One rank needs no MPI. */
#ifndef TESS_DTENSOR_RUNTIME_CONTROL_H
#define TESS_DTENSOR_RUNTIME_CONTROL_H

#include <tessera/group.h>

TESS_BEGIN_DECLS

typedef struct tess_control {
    tess_context *context;
    int32_t rank, size;
    bool connected; /* it has a communicator, as any of two or more ranks has once it is set up */
    char comm[8];   /* read with tess_control_comm */
} tess_control;

const tess_control *tess_group_control(const tess_group *group);

/* In the calls below `what` names the caller's operation in errors. All are collective over the
 * control, and a failure of the transport fails the context. */

/* The same ranks with an order of their own, for use by another thread. */
tess_status tess_control_duplicate(const tess_control *control, tess_control *out);
void tess_control_free(tess_control *control);

/* One round that gives all ranks the first failing rank's status and message, or TESS_ERR_MISMATCH
 * if all succeeded with different digests of their arguments. */
tess_status tess_control_vote(const tess_control *control, tess_status status, uint64_t digest,
                              const char *what);

/* tess_control_vote, in a form that shows static analysis that a failure stays one. */
static inline tess_status tess_control_agree(const tess_control *control, tess_status status,
                                             uint64_t digest, const char *what) {
    const tess_status agreed = tess_control_vote(control, status, digest, what);
    return agreed != TESS_OK ? agreed : status;
}

tess_status tess_control_broadcast(const tess_control *control, void *data, size_t bytes,
                                   int32_t root, const char *what);
tess_status tess_control_all_gather(const tess_control *control, const void *send, void *recv,
                                    size_t bytes, const char *what);
/* Of u8, i32, i64 or f64 values. TESS_AVG only sums. */
tess_status tess_control_all_reduce(const tess_control *control, void *values, int32_t count,
                                    tess_dtype dtype, tess_reduce_op op, const char *what);

/* Concatenates each rank's `bytes` on `root`: *data, and size + 1 *offsets into it, both for
 * free(). They are NULL on other ranks. */
tess_status tess_control_gather(const tess_control *control, const void *send, size_t bytes,
                                int32_t root, void **data, size_t **offsets, const char *what);

TESS_END_DECLS
#endif
