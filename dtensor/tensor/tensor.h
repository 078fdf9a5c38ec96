/* The inside of a DTensor. */
#ifndef TESS_DTENSOR_TENSOR_TENSOR_H
#define TESS_DTENSOR_TENSOR_TENSOR_H

#include "dtensor/runtime/services.h"

#include <string.h>
#include <tessera/dtensor.h>

/* No address has these bits, so no tess_tensor starts with them. */
#define TESS_DTENSOR_TAG UINT64_C(0x726f736e65544424)

struct tess_dtensor {
    uint64_t tag;
    int64_t references;
    tess_mesh *mesh;
    tess_layout layout;
    uint64_t digest; /* of the mesh, the layout and the dtype */
    tess_tensor local;
    tess_sharded_tensor sharded;
    bool partial_grads;
    bool transposed; /* a linear layer's weight that is [in, out] */
    bool owns_storage;
    const float *absmax; /* of what e4m3 elements stand for; may be NULL */

    tess_part *parts;
    tess_piece *pieces;
    tess_group **replica_groups; /* one for each part; NULL until asked for */

    /* Called when the DTensor is freed, to let go of imported storage. */
    void (*free_lender)(void *lender);
    void *lender;
};

/* Tells a DTensor from a tess_tensor. */
static inline bool tess_is_dtensor(const void *param) {
    return memcmp(param, &(const uint64_t){TESS_DTENSOR_TAG}, sizeof(uint64_t)) == 0;
}

/* The local half of tess_dtensor_create. The storage is left uninitialised. */
tess_status tess_dtensor_allocate(tess_mesh *mesh, const tess_layout *layout, tess_dtype dtype,
                                  const tess_dtensor_opts *opts, tess_dtensor **out);

/* Fails, naming the DTensor as `what`, if it has local elements but no storage. */
tess_status tess_dtensor_check_storage(const tess_dtensor *dtensor, const char *what);

/* Checks that `tensor` is well formed, has this shape, and has data unless it is empty. */
tess_status tess_tensor_check(const tess_tensor *tensor, const tess_shape *shape, const char *what);

/* Whether two well-formed tensors share bytes. */
bool tess_tensors_overlap(const tess_tensor *a, const tess_tensor *b);

/* Whether the back end's kernels and collectives can use memory of this kind. */
static inline bool tess_device_reaches(const tess_context *context, tess_memory memory) {
    return memory == TESS_MEMORY_DEVICE || tess_context_device(context) == TESS_DEVICE_CPU;
}

static inline size_t tess_tensor_bytes(const tess_tensor *tensor) {
    return (size_t)tess_shape_numel(&tensor->shape) * tess_dtype_bytes(tensor->dtype);
}

#endif
