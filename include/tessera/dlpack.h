/* Sharing a DTensor's local tensor through DLPack, without copying. Include <dlpack/dlpack.h> to
 * look inside the structs. No call waits for enqueued work. */
#ifndef TESSERA_DLPACK_H
#define TESSERA_DLPACK_H

#include <tessera/dtensor.h>

TESS_BEGIN_DECLS

struct DLManagedTensor;
struct DLManagedTensorVersioned;

/* Exports the local tensor. The result keeps the DTensor alive until its deleter is called, which
 * counts as a use of the context and must come before the context's destruction. */
TESS_API tess_status tess_dtensor_to_dlpack(tess_dtensor *dtensor, struct DLManagedTensor **out);

/* As tess_dtensor_from_local, for a contiguous tensor on the host or on the context's GPU. On
 * success the DTensor owns `local`, and calls its deleter when it is freed. On failure `local`
 * stays the caller's. */
TESS_API tess_status tess_dtensor_from_dlpack(tess_mesh *mesh, const tess_layout *layout,
                                              struct DLManagedTensor *local,
                                              const tess_dtensor_opts *opts, tess_dtensor **out);

/* tess_dtensor_to_dlpack with the struct of DLPack 1.x, which NumPy needs to allow writes. */
TESS_API tess_status tess_dtensor_to_dlpack_versioned(tess_dtensor *dtensor,
                                                      struct DLManagedTensorVersioned **out);

/* tess_dtensor_from_dlpack with the struct of DLPack 1.x. Refuses a read-only tensor. */
TESS_API tess_status tess_dtensor_from_dlpack_versioned(tess_mesh *mesh, const tess_layout *layout,
                                                        struct DLManagedTensorVersioned *local,
                                                        const tess_dtensor_opts *opts,
                                                        tess_dtensor **out);

TESS_END_DECLS
#endif
