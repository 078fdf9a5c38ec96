/* DTensors to and from DLPack's two structs. It builds with any DLPack header since 0.6. */
#include "dtensor/runtime/runtime.h"
#include "dtensor/tensor/tensor.h"

#include <dlpack/dlpack.h>
#include <stdlib.h>
#include <tessera/dlpack.h>

#ifndef DLPACK_MAJOR_VERSION
/* Headers before 1.0 lack the versioned struct, whose layout the specification fixes. */
typedef struct DLManagedTensorVersioned {
    struct {
        uint32_t major, minor;
    } version;
    void *manager_ctx;
    void (*deleter)(struct DLManagedTensorVersioned *self);
    uint64_t flags;
    DLTensor dl_tensor;
} DLManagedTensorVersioned;
#endif

/* 1.1 brought the codes for fp8. */
enum { VERSION_MAJOR = 1, VERSION_MINOR = 1, FLAG_READ_ONLY = 1 };

/* Type codes that older headers do not name. */
enum { CODE_BOOL = 6, CODE_F8_E4M3FN = 10, CODE_F8_E5M2 = 12 };

static const uint8_t type_codes[] = {[TESS_F32] = kDLFloat,
                                     [TESS_BF16] = kDLBfloat,
                                     [TESS_F16] = kDLFloat,
                                     [TESS_F64] = kDLFloat,
                                     [TESS_F8_E4M3] = CODE_F8_E4M3FN,
                                     [TESS_F8_E5M2] = CODE_F8_E5M2,
                                     [TESS_I8] = kDLInt,
                                     [TESS_I16] = kDLInt,
                                     [TESS_I32] = kDLInt,
                                     [TESS_I64] = kDLInt,
                                     [TESS_U8] = kDLUInt,
                                     [TESS_U16] = kDLUInt,
                                     [TESS_U32] = kDLUInt,
                                     [TESS_U64] = kDLUInt,
                                     [TESS_BOOL] = CODE_BOOL};

static DLDataType type_of(tess_dtype dtype) {
    return (DLDataType){type_codes[dtype], (uint8_t)(8 * tess_dtype_bytes(dtype)), 1};
}

static DLDevice device_of(const tess_context *context, tess_memory memory) {
    if (tess_context_device(context) == TESS_DEVICE_CPU || memory == TESS_MEMORY_HOST) {
        return (DLDevice){kDLCPU, 0};
    }
    if (memory == TESS_MEMORY_PINNED) return (DLDevice){kDLCUDAHost, 0};
    return (DLDevice){kDLCUDA, context->opts.gpu - 1};
}

typedef struct exported {
    DLManagedTensor plain;
    struct DLManagedTensorVersioned versioned; /* the consumer gets one of the two */
    tess_dtensor *dtensor;
    tess_box extents; /* has the arrays that both point at */
} exported;

static void free_export(exported *export) {
    tess_dtensor_release(&export->dtensor);
    free(export);
}

static void delete_plain_export(DLManagedTensor *managed) {
    if (managed) free_export(managed->manager_ctx);
}

static void delete_versioned_export(struct DLManagedTensorVersioned *managed) {
    if (managed) free_export(managed->manager_ctx);
}

static tess_status make_export(tess_dtensor *dtensor, exported **out) {
    TESS_TRY(tess_dtensor_check_storage(dtensor, "the tensor to export"));
    const tess_tensor *local = &dtensor->local;
    TESS_TRY(TESS_NEW(*out, 1));
    exported *export = *out;
    export->dtensor = tess_dtensor_retain(dtensor);
    export->extents = tess_box_whole(&local->shape);
    const DLTensor view = {.data = local->data,
                           .device = device_of(tess_mesh_context(dtensor->mesh), local->memory),
                           .ndim = export->extents.ndim,
                           .dtype = type_of(local->dtype),
                           .shape = export->extents.size,
                           .strides = export->extents.stride};
    export->plain = (DLManagedTensor){view, export, delete_plain_export};
    export->versioned = (struct DLManagedTensorVersioned){
        {VERSION_MAJOR, VERSION_MINOR}, export, delete_versioned_export, 0, view};
    return TESS_OK;
}

tess_status tess_dtensor_to_dlpack(tess_dtensor *dtensor, struct DLManagedTensor **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(dtensor);
    exported *export = NULL;
    TESS_TRY(make_export(dtensor, &export));
    *out = &export->plain;
    return TESS_OK;
}

tess_status tess_dtensor_to_dlpack_versioned(tess_dtensor *dtensor,
                                             struct DLManagedTensorVersioned **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(dtensor);
    exported *export = NULL;
    TESS_TRY(make_export(dtensor, &export));
    *out = &export->versioned;
    return TESS_OK;
}

static tess_status import_type(DLDataType type, tess_dtype *out) {
    for (size_t dtype = TESS_F32; dtype < TESS_COUNT_OF(type_codes); dtype++) {
        const DLDataType known = type_of((tess_dtype)dtype);
        if (type.code != known.code || type.bits != known.bits || type.lanes != 1) continue;
        *out = (tess_dtype)dtype;
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "no dtype has DLPack code %d, %d bits and %d lanes",
                     type.code, type.bits, type.lanes);
}

/* On the CPU back end the host is the device, so its tensors come in as device memory. */
static tess_status import_device(const tess_context *context, DLDevice device, tess_memory *out) {
    const DLDevice own = device_of(context, TESS_MEMORY_DEVICE);
    if (device.device_type == own.device_type && device.device_id == own.device_id) {
        *out = TESS_MEMORY_DEVICE;
    } else if (device.device_type == kDLCPU) {
        *out = TESS_MEMORY_HOST;
    } else if (device.device_type == kDLCUDAHost) {
        *out = TESS_MEMORY_PINNED;
    } else {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "the DLPack tensor is on device %d of type %d, but the context is on "
                         "device %d of type %d",
                         device.device_id, (int)device.device_type, own.device_id,
                         (int)own.device_type);
    }
    return TESS_OK;
}

static tess_status import_extents(const DLTensor *tensor, tess_shape *out) {
    if (tensor->ndim < 0 || tensor->ndim > TESS_MAX_DIMS || (tensor->ndim > 0 && !tensor->shape)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the DLPack tensor needs a shape of 0 to %d dimensions",
                         TESS_MAX_DIMS);
    }
    out->ndim = tensor->ndim;
    for (int d = 0; d < tensor->ndim; d++) out->dims[d] = tensor->shape[d];
    int64_t numel = 0;
    TESS_TRY(tess_shape_check(out, "the DLPack tensor", &numel));

    const tess_box packed = tess_box_whole(out);
    for (int d = 0; d < tensor->ndim && tensor->strides && numel > 0; d++) {
        if (out->dims[d] == 1 || tensor->strides[d] == packed.stride[d]) continue;
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "the DLPack tensor is not contiguous: dimension %d has stride %" PRId64
                         ", expected %" PRId64,
                         d, tensor->strides[d], packed.stride[d]);
    }
    return TESS_OK;
}

static tess_status import_tensor(tess_mesh *mesh, const tess_layout *layout, const DLTensor *theirs,
                                 const tess_dtensor_opts *opts, tess_dtensor **out) {
    tess_tensor ours = {.data = theirs->data ? (char *)theirs->data + theirs->byte_offset : NULL};
    TESS_TRY(import_type(theirs->dtype, &ours.dtype));
    TESS_TRY(import_device(tess_mesh_context(mesh), theirs->device, &ours.memory));
    TESS_TRY(import_extents(theirs, &ours.shape));
    TESS_TRY(tess_tensor_check(&ours, &ours.shape, "the DLPack tensor"));
    return tess_dtensor_from_local(mesh, layout, &ours, opts, out);
}

static void delete_plain_import(void *lender) {
    DLManagedTensor *managed = lender;
    if (managed->deleter) managed->deleter(managed);
}

static void delete_versioned_import(void *lender) {
    struct DLManagedTensorVersioned *managed = lender;
    if (managed->deleter) managed->deleter(managed);
}

tess_status tess_dtensor_from_dlpack(tess_mesh *mesh, const tess_layout *layout,
                                     struct DLManagedTensor *local, const tess_dtensor_opts *opts,
                                     tess_dtensor **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(mesh);
    TESS_REQUIRE(local);
    TESS_TRY(import_tensor(mesh, layout, &local->dl_tensor, opts, out));
    (*out)->lender = local;
    (*out)->free_lender = delete_plain_import;
    return TESS_OK;
}

tess_status tess_dtensor_from_dlpack_versioned(tess_mesh *mesh, const tess_layout *layout,
                                               struct DLManagedTensorVersioned *local,
                                               const tess_dtensor_opts *opts, tess_dtensor **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(mesh);
    TESS_REQUIRE(local);
    if (local->version.major != VERSION_MAJOR) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "the tensor is of DLPack %u.%u, not of version %d",
                         local->version.major, local->version.minor, VERSION_MAJOR);
    }
    if (local->flags & FLAG_READ_ONLY) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "the DLPack tensor is read-only, and a DTensor can be written to");
    }
    TESS_TRY(import_tensor(mesh, layout, &local->dl_tensor, opts, out));
    (*out)->lender = local;
    (*out)->free_lender = delete_versioned_import;
    return TESS_OK;
}
