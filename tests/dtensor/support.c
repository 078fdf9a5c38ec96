#include "tests/dtensor/support.h"

uint64_t hash_of(uint64_t a, uint64_t b) {
    return tess_digest_int(a, (int64_t)b);
}

int64_t local_numel(const tess_dtensor *dtensor) {
    return tess_shape_numel(&tess_dtensor_local(dtensor)->shape);
}

int64_t *global_indices(const tess_dtensor *dtensor) {
    const tess_sharded_tensor *sharded = tess_dtensor_sharded(dtensor);
    const tess_box whole = tess_box_whole(&sharded->shape);
    int64_t *indices = test_host((size_t)local_numel(dtensor) * sizeof *indices);
    for (int64_t p = 0; p < sharded->piece_count; p++) {
        const tess_box *box = &sharded->pieces[p].box;
        for (int64_t i = 0; i < tess_box_numel(box); i++) {
            int64_t rest = i, local = box->offset, global = 0;
            for (int d = box->ndim - 1; d >= 0; d--) {
                local += rest % box->size[d] * box->stride[d];
                global += (rest % box->size[d] + box->start[d]) * whole.stride[d];
                rest /= box->size[d];
            }
            indices[local] = global;
        }
    }
    return indices;
}

static size_t bytes_of(const tess_tensor *tensor) {
    return (size_t)tess_shape_numel(&tensor->shape) * tess_dtype_bytes(tensor->dtype);
}

tess_tensor device_tensor(tess_shape shape, tess_dtype dtype, const double *items) {
    tess_tensor tensor = {.dtype = dtype, .shape = shape};
    tensor.data = test_to_device(NULL, bytes_of(&tensor));
    if (items) write_values(&tensor, items);
    return tensor;
}

void write_values(const tess_tensor *tensor, const double *items) {
    void *host = test_host(bytes_of(tensor));
    EXPECT_OK(
        tess_host_cast(host, tensor->dtype, items, TESS_F64, tess_shape_numel(&tensor->shape)));
    EXPECT_OK(tess_op_upload(test_stream(), tensor->data, host, bytes_of(tensor)));
}

double *read_values(const tess_tensor *tensor) {
    const int64_t numel = tess_shape_numel(&tensor->shape);
    double *items = test_host((size_t)numel * sizeof *items);
    const void *host = test_to_host(tensor->data, bytes_of(tensor));
    EXPECT_OK(tess_host_cast(items, TESS_F64, host, tensor->dtype, numel));
    return items;
}

void expect_values(const tess_tensor *tensor, values expected) {
    const int64_t numel = tess_shape_numel(&tensor->shape);
    if (!EXPECT_THAT(numel == expected.count, "%" PRId64 " elements, expected %" PRId64, numel,
                     expected.count)) {
        return;
    }
    const double *found = read_values(tensor);
    for (int64_t i = 0; i < numel; i++) {
        EXPECT_THAT(found[i] == expected.items[i], "element %" PRId64 " is %g, expected %g", i,
                    found[i], expected.items[i]);
    }
}

static values counting_values(const tess_dtensor *dtensor) {
    const int64_t numel = local_numel(dtensor);
    double *items = test_host((size_t)numel * sizeof *items);
    EXPECT_OK(tess_host_cast(items, TESS_F64, global_indices(dtensor), TESS_I64, numel));
    return (values){items, numel};
}

tess_dtensor *counting_dtensor(tess_mesh *mesh, const tess_layout *layout, tess_dtype dtype) {
    tess_dtensor *dtensor = NULL;
    ALL_OK(tess_dtensor_create(mesh, layout, dtype, NULL, &dtensor));
    write_values(tess_dtensor_local(dtensor), counting_values(dtensor).items);
    return dtensor;
}

void expect_counting(const tess_dtensor *dtensor) {
    expect_values(tess_dtensor_local(dtensor), counting_values(dtensor));
}

tess_stats current_stats(void) {
    tess_stats stats = TESS_STATS;
    tess_context_stats(test_context(), &stats);
    return stats;
}
