/* The DTensor object on four ranks: shards, whole tensors, wrappers, DLPack, pictures, errors. */
#include "tests/dtensor/support.h"

#include <dlpack/dlpack.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/dlpack.h>

static void expect_local_shape(const tess_dtensor *dtensor, tess_shape expected) {
    const tess_shape *found = &tess_dtensor_local(dtensor)->shape;
    EXPECT_THAT(tess_shape_equal(found, &expected), "the local shape is %s, expected %s",
                tess_shape_format(found).text, tess_shape_format(&expected).text);
}

static values counting(int64_t count) {
    double *items = test_host((size_t)count * sizeof *items);
    for (int64_t i = 0; i < count; i++) items[i] = (double)i;
    return (values){items, count};
}

/* Distributes 0, 1, 2, ... from the last rank, and checks that it gathers to the same. */
static tess_dtensor *distribute_counting(tess_mesh *mesh, const tess_layout *layout) {
    const values expected = counting(tess_shape_numel(&layout->shape));
    const tess_tensor whole = device_tensor(layout->shape, TESS_F32, expected.items);
    const tess_tensor gathered = device_tensor(layout->shape, TESS_F32, NULL);
    tess_dtensor *dtensor = NULL;
    ALL_OK(tess_dtensor_create(mesh, layout, TESS_F32, NULL, &dtensor));
    ALL_OK(tess_dtensor_distribute(dtensor, 3, test_rank() == 3 ? &whole : NULL));
    ALL_OK(tess_dtensor_full_tensor(dtensor, TESS_EVERY_RANK, &gathered));
    expect_values(&gathered, expected);
    EXPECT(tess_shape_equal(&tess_dtensor_layout(dtensor)->shape, &layout->shape));
    return dtensor;
}

static void expect_shards(tess_mesh *mesh, tess_layout layout, const values *by_rank) {
    tess_dtensor *dtensor = distribute_counting(mesh, &layout);
    expect_values(tess_dtensor_local(dtensor), by_rank[test_rank()]);
    tess_dtensor_release(&dtensor);
}

static void uneven_shards_are_short_at_the_end_and_contiguous(void **state) {
    tess_dtensor *rows =
        distribute_counting(test_mesh(4, 1), &(tess_layout){TESS_SHAPE(10, 2), {TESS_SHARD(0)}});
    expect_local_shape(rows, (tess_shape)TESS_SHAPE(test_rank() < 3 ? 3 : 1, 2));
    tess_dtensor_release(&rows);

    const values left = VALUES(0, 1, 2, 3, 4, 9, 10, 11, 12, 13, 18, 19, 20, 21, 22);
    const values right = VALUES(5, 6, 7, 8, 14, 15, 16, 17, 23, 24, 25, 26);
    expect_shards(test_mesh(2, 2),
                  (tess_layout){TESS_SHAPE(3, 9), {TESS_REPLICATE, TESS_SHARD(-1)}},
                  (values[]){left, right, left, right});
}

static void trailing_shards_may_be_empty(void **state) {
    expect_shards(test_mesh(4, 1), (tess_layout){TESS_SHAPE(6), {TESS_SHARD(0)}},
                  (values[]){VALUES(0, 1), VALUES(2, 3), VALUES(4, 5), NO_VALUES});
    expect_shards(test_mesh(2, 2), (tess_layout){TESS_SHAPE(2), {TESS_SHARD(0), TESS_SHARD(0)}},
                  (values[]){VALUES(0), NO_VALUES, VALUES(1), NO_VALUES});
}

static void fsdp_cuts_the_piece_that_tp_left(void **state) {
    expect_shards(test_mesh(2, 2),
                  (tess_layout){TESS_SHAPE(6), {TESS_SHARD_ORDERED(0, 1), TESS_SHARD(0)}},
                  (values[]){VALUES(0, 1), VALUES(3, 4), VALUES(2), VALUES(5)});
}

static void fused_parts_are_cut_one_by_one(void **state) {
    const tess_part parts[] = {{"q", 4}, {"k", 2}, {"v", 2}};
    const values first = VALUES(0, 1, 4, 6), second = VALUES(2, 3, 5, 7);
    expect_shards(test_mesh(2, 2),
                  (tess_layout){TESS_SHAPE(8), {TESS_REPLICATE, TESS_SHARD_PARTS}, parts, 3},
                  (values[]){first, second, first, second});
}

static void scalars_and_empty_tensors_work(void **state) {
    const values zero = VALUES(0);
    expect_shards(test_mesh(2, 2), (tess_layout){0}, (values[]){zero, zero, zero, zero});
    expect_shards(test_mesh(2, 2), (tess_layout){TESS_SHAPE(3, 0), {TESS_SHARD(0), TESS_SHARD(1)}},
                  (values[]){NO_VALUES, NO_VALUES, NO_VALUES, NO_VALUES});
}

static void new_storage_is_zero_in_every_memory(void **state) {
    for (tess_memory memory = TESS_MEMORY_DEVICE; memory <= TESS_MEMORY_PINNED; memory++) {
        const tess_dtensor_opts opts = TESS_DTENSOR_OPTS(.memory = memory);
        tess_dtensor *dtensor = NULL;
        ALL_OK(tess_dtensor_create(test_mesh(4, 1), &(tess_layout){TESS_SHAPE(8), {TESS_SHARD(0)}},
                                   TESS_BF16, &opts, &dtensor));
        EXPECT(tess_dtensor_local(dtensor)->memory == memory);
        expect_values(tess_dtensor_local(dtensor), VALUES(0, 0));
        EXPECT_ERROR(tess_dtensor_bind(dtensor, NULL), TESS_ERR_STATE, "owns its storage");
        tess_dtensor_release(&dtensor);
    }
}

static void offsets_pass_32_bits_without_storage(void **state) {
    const tess_layout layout = {TESS_SHAPE(19345706, 128), {TESS_SHARD(0)}};
    tess_box box;
    ALL_OK(
        tess_layout_shard(&layout, &(tess_shape)TESS_SHAPE(8), (int64_t[]){7}, NULL, &box, NULL));
    EXPECT(box.start[0] * 128 == 2166719744);

    /* Chunks of rows are contiguous, so planning their gather takes no memory either. */
    tess_mesh *mesh = test_mesh(4, 1);
    const tess_stats before = current_stats();
    tess_dtensor *rows = NULL, *whole = NULL;
    tess_redistribution *plan = NULL;
    ALL_OK(tess_dtensor_create_meta(mesh, &layout, TESS_F32, NULL, &rows));
    ALL_OK(tess_dtensor_create_meta(mesh, &(tess_layout){layout.shape}, TESS_F32, NULL, &whole));
    ALL_OK(tess_redistribution_create(rows, whole, &plan));
    EXPECT(local_numel(whole) == 2476250368);
    EXPECT(current_stats().device_bytes == before.device_bytes);
    EXPECT_ERROR(tess_redistribution_run(plan, test_stream(), rows, whole), TESS_ERR_STATE,
                 "without storage");
    tess_redistribution_release(&plan);
    tess_dtensor_release(&rows);
    tess_dtensor_release(&whole);
}

static void wrappers_use_the_callers_memory(void **state) {
    const tess_layout layout = {TESS_SHAPE(7), {TESS_SHARD(0)}};
    const tess_shape shape = TESS_SHAPE(test_rank() < 3 ? 2 : 1);
    const double first = 2 * test_rank();
    const tess_tensor own = device_tensor(shape, TESS_I16, (double[]){first, first + 1});
    const tess_tensor other = device_tensor(shape, TESS_I16, (double[]){-first, -first});
    const tess_tensor whole = device_tensor(layout.shape, TESS_I16, NULL);
    tess_dtensor *dtensor = NULL;
    ALL_OK(tess_dtensor_from_local(test_mesh(4, 1), &layout, &own, NULL, &dtensor));
    EXPECT(tess_dtensor_local(dtensor)->data == own.data);
    ALL_OK(tess_dtensor_full_tensor(dtensor, TESS_EVERY_RANK, &whole));
    expect_values(&whole, counting(7));

    EXPECT_ERROR(tess_dtensor_bind(dtensor, (char *)other.data + 1), TESS_ERR_ARGUMENT, "aligned");
    ALL_OK(tess_dtensor_bind(dtensor, other.data));
    EXPECT(tess_dtensor_sharded(dtensor)->pieces[0].data == other.data);
    ALL_OK(tess_dtensor_full_tensor(dtensor, TESS_EVERY_RANK, &whole));
    expect_values(&whole, VALUES(0, 0, -2, -2, -4, -4, -6));
    tess_dtensor_release(&dtensor);

    EXPECT_ERROR(tess_dtensor_from_local(test_mesh(4, 1), &layout, &whole, NULL, &dtensor),
                 TESS_ERR_ARGUMENT, "has shape [7], but this rank's shard of [7] is");
}

static void dlpack_shares_storage_both_ways(void **state) {
    /* Codes and widths from the DLPack specification, in the order of tess_dtype. */
    static const uint8_t types[][2] = {{2, 32}, {4, 16}, {2, 16}, {2, 64}, {10, 8},
                                       {12, 8}, {0, 8},  {0, 16}, {0, 32}, {0, 64},
                                       {1, 8},  {1, 16}, {1, 32}, {1, 64}, {6, 8}};
    const tess_layout layout = {TESS_SHAPE(2, 12), {TESS_SHARD(1)}};
    tess_mesh *mesh = test_mesh(4, 1);
    const tess_stats before = current_stats();
    for (tess_dtype dtype = TESS_F32; dtype <= TESS_BOOL; dtype++) {
        tess_dtensor *owner = NULL, *borrower = NULL;
        DLManagedTensor *managed = NULL;
        ALL_OK(tess_dtensor_create(mesh, &layout, dtype, NULL, &owner));
        ALL_OK(tess_dtensor_to_dlpack(owner, &managed));
        const DLTensor *view = &managed->dl_tensor;
        const void *data = tess_dtensor_local(owner)->data;
        EXPECT(view->data == data && view->byte_offset == 0 && view->ndim == 2);
        EXPECT(view->shape[0] == 2 && view->shape[1] == 3);
        EXPECT(view->strides[0] == 3 && view->strides[1] == 1);
        EXPECT(view->dtype.code == types[dtype - 1][0] && view->dtype.bits == types[dtype - 1][1]);
        EXPECT(view->device.device_type == (test_device() == TESS_DEVICE_CPU ? kDLCPU : kDLCUDA));
        EXPECT(view->device.device_id >= 0);

        tess_dtensor_release(&owner);
        ALL_OK(tess_dtensor_from_dlpack(mesh, &layout, managed, NULL, &borrower));
        const tess_tensor *local = tess_dtensor_local(borrower);
        EXPECT(local->data == data && local->dtype == dtype && local->memory == TESS_MEMORY_DEVICE);
        EXPECT(current_stats().device_bytes > before.device_bytes);
        tess_dtensor_release(&borrower);
        EXPECT(current_stats().device_bytes == before.device_bytes);
    }
}

static void versioned_dlpack_keeps_the_storage_alive(void **state) {
    const tess_layout layout = {TESS_SHAPE(2, 7), {TESS_SHARD(1)}};
    tess_mesh *mesh = test_mesh(4, 1);
    tess_dtensor *owner = counting_dtensor(mesh, &layout, TESS_F32), *borrower = NULL;
    struct DLManagedTensorVersioned *managed = NULL;
    ALL_OK(tess_dtensor_to_dlpack_versioned(owner, &managed));
    tess_dtensor_release(&owner);
    uint32_t *major_version = (uint32_t *)managed;
    ++*major_version;
    EXPECT_ERROR(tess_dtensor_from_dlpack_versioned(mesh, &layout, managed, NULL, &borrower),
                 TESS_ERR_UNSUPPORTED, "DLPack 2.1");
    --*major_version;
    ALL_OK(tess_dtensor_from_dlpack_versioned(mesh, &layout, managed, NULL, &borrower));
    expect_counting(borrower);
    const int64_t held = current_stats().device_bytes;
    tess_dtensor_release(&borrower);
    EXPECT(current_stats().device_bytes < held);
}

static void count_deletion(DLManagedTensor *managed) {
    ++*(int *)managed->manager_ctx;
}

static void dlpack_refuses_what_it_cannot_wrap(void **state) {
    const tess_layout layout = {TESS_SHAPE(2, 2)};
    tess_mesh *mesh = test_mesh(4, 1);
    float data[] = {9, 0, 1, 2, 3};
    int64_t shape[] = {2, 2}, transposed[] = {1, 2};
    int deletions = 0;
    const DLTensor good = {data, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, sizeof(float)};
    DLTensor bad[] = {good, good, good, good};
    const char *const causes[] = {"not contiguous", "code 5", "4 lanes", "of type 10"};
    bad[0].strides = transposed;
    bad[1].dtype.code = kDLComplex;
    bad[2].dtype.lanes = 4;
    bad[3].device.device_type = kDLROCM;
    DLManagedTensor managed = {.manager_ctx = &deletions, .deleter = count_deletion};
    tess_dtensor *dtensor = NULL;
    for (size_t i = 0; i < TESS_COUNT_OF(bad); i++) {
        managed.dl_tensor = bad[i];
        EXPECT_ERROR(tess_dtensor_from_dlpack(mesh, &layout, &managed, NULL, &dtensor),
                     TESS_ERR_UNSUPPORTED, causes[i]);
    }
    managed.dl_tensor = good;
    managed.dl_tensor.data = NULL;
    EXPECT_ERROR(tess_dtensor_from_dlpack(mesh, &layout, &managed, NULL, &dtensor),
                 TESS_ERR_ARGUMENT, "has no data");
    managed.dl_tensor = good;
    ALL_OK(tess_dtensor_from_dlpack(mesh, &layout, &managed, NULL, &dtensor));
    expect_counting(dtensor);
    EXPECT(deletions == 0);
    tess_dtensor_release(&dtensor);
    EXPECT(deletions == 1);
}

static void expect_text(char *found, const char *expected) {
    EXPECT_THAT(found && strcmp(found, expected) == 0, "drew\n%s", found ? found : "nothing");
    free(found);
}

static void the_picture_shows_who_holds_what(void **state) {
    const tess_part parts[] = {{"q", 4, 2, 1}, {"k", 2, 2, 1, true}};
    const tess_layout layout = {TESS_SHAPE(6, 9), {TESS_SHARD(1), TESS_SHARD_PARTS}, parts, 2};
    tess_dtensor *dtensor = NULL;
    char *text = NULL;
    ALL_OK(tess_dtensor_create_meta(test_mesh(2, 2), &layout, TESS_BF16, NULL, &dtensor));
    EXPECT_OK(tess_dtensor_draw(dtensor, &text));
    expect_text(text, "bf16 [6, 9] on dp=2 Shard(1), tp=2 ShardParts(0)\n"
                      "part q is 0:4 of dimension 0\n"
                      "part k is 4:6 of dimension 0\n"
                      "      0:5   5:9\n"
                      "    +-----+-----+\n"
                      "0:2 | 0   | 2   |\n"
                      "2:4 | 1   | 3   |\n"
                      "4:6 | 0,1 | 2,3 |\n"
                      "    +-----+-----+\n");
    tess_dtensor_release(&dtensor);
}

static void pictures_show_gaps_and_abridge(void **state) {
    tess_box boxes[20];
    int32_t holders[20];
    for (int32_t i = 0; i < 20; i++) {
        boxes[i] = (tess_box){.ndim = 1, .start = {i}, .size = {1}};
        holders[i] = i;
    }
    char *text = NULL;
    EXPECT_OK(tess_boxes_draw(&(tess_shape)TESS_SHAPE(25), boxes, holders, 20, &text));
    expect_text(text, "  0:1   1:2   2:3   3:4   4:5   5:6         20:25\n"
                      "+-----+-----+-----+-----+-----+-----+-----+-------+\n"
                      "| 0   | 1   | 2   | 3   | 4   | 5   | ... | -     |\n"
                      "+-----+-----+-----+-----+-----+-----+-----+-------+\n");
    EXPECT_ERROR(tess_boxes_draw(&(tess_shape)TESS_SHAPE(19), boxes, holders, 20, &text),
                 TESS_ERR_ARGUMENT, "box 19 lies outside the shape [19]");

    for (int32_t i = 0; i < 20; i++) {
        boxes[i].ndim = 0;
        holders[i] = i < 4 ? i : 2 * i;
    }
    EXPECT_OK(tess_boxes_draw(&(tess_shape){0}, boxes, holders, 20, &text));
    expect_text(text, "+--------------------------+\n"
                      "| 0-3,8,10,12,14,16,18,... |\n"
                      "+--------------------------+\n");
}

/* Only rank 2 passes the bad layout, and all ranks hear of it. */
static void expect_refusal(tess_mesh *mesh, tess_layout bad, tess_dtype dtype, tess_status status,
                           const char *text) {
    const tess_layout good = {TESS_SHAPE(4)};
    tess_dtensor *dtensor = NULL;
    EXPECT_ERROR(tess_dtensor_create(mesh, test_rank() == 2 ? &bad : &good, dtype, NULL, &dtensor),
                 status, text);
    EXPECT(dtensor == NULL);
}

static void bad_layouts_are_named_on_every_rank(void **state) {
    tess_mesh *mesh = test_mesh(2, 2);
    const tess_shape four = TESS_SHAPE(4);
    expect_refusal(mesh, (tess_layout){four, {TESS_REPLICATE, TESS_SHARD(1)}}, TESS_F32,
                   TESS_ERR_ARGUMENT, "Shard(1) names no dimension of shape [4]");
    expect_refusal(mesh, (tess_layout){four, {[2] = TESS_SHARD(0)}}, TESS_F32, TESS_ERR_ARGUMENT,
                   "mesh axis 2");
    expect_refusal(mesh, (tess_layout){four, {TESS_SHARD_GRANULES(0, 3)}}, TESS_F32,
                   TESS_ERR_ARGUMENT, "granule 3");
    expect_refusal(mesh, (tess_layout){four, {TESS_REPLICATE, TESS_PARTIAL(TESS_AVG)}}, TESS_I32,
                   TESS_ERR_ARGUMENT, "axis \"tp\" is Partial, but i32 cannot be averaged");
    expect_refusal(mesh, (tess_layout){four, {TESS_PARTIAL(TESS_MAX)}}, TESS_F8_E4M3,
                   TESS_ERR_ARGUMENT, "storage only");
    expect_refusal(mesh, (tess_layout){TESS_SHAPE(1LL << 40, 1LL << 40)}, TESS_F32,
                   TESS_ERR_ARGUMENT, "[1099511627776, 1099511627776]");
    expect_refusal(mesh, (tess_layout){four, {TESS_SHARD(0)}}, TESS_F32, TESS_ERR_MISMATCH,
                   "tess_dtensor_create");
}

static void a_bad_whole_tensor_is_named_on_every_rank(void **state) {
    const tess_layout layout = {TESS_SHAPE(8), {TESS_SHARD(0)}};
    tess_dtensor *dtensor = counting_dtensor(test_mesh(4, 1), &layout, TESS_F32);
    const tess_tensor longer = device_tensor((tess_shape)TESS_SHAPE(9), TESS_F32, NULL);
    const tess_tensor wider = device_tensor(layout.shape, TESS_F64, NULL);
    EXPECT_ERROR(tess_dtensor_distribute(dtensor, 1, &longer), TESS_ERR_ARGUMENT,
                 "has shape [9], expected [8]");
    EXPECT_ERROR(tess_dtensor_distribute(dtensor, 1, NULL), TESS_ERR_ARGUMENT, "is NULL");
    EXPECT_ERROR(tess_dtensor_full_tensor(dtensor, 1, &wider), TESS_ERR_ARGUMENT, "is f64");
    EXPECT_ERROR(tess_dtensor_full_tensor(dtensor, 4, &wider), TESS_ERR_ARGUMENT, "root 4");
    expect_counting(dtensor);
    tess_dtensor_release(&dtensor);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(uneven_shards_are_short_at_the_end_and_contiguous),
        RANK_TEST(trailing_shards_may_be_empty),
        RANK_TEST(fsdp_cuts_the_piece_that_tp_left),
        RANK_TEST(fused_parts_are_cut_one_by_one),
        RANK_TEST(scalars_and_empty_tensors_work),
        RANK_TEST(new_storage_is_zero_in_every_memory),
        RANK_TEST(offsets_pass_32_bits_without_storage),
        RANK_TEST(wrappers_use_the_callers_memory),
        RANK_TEST(dlpack_shares_storage_both_ways),
        RANK_TEST(versioned_dlpack_keeps_the_storage_alive),
        RANK_TEST(dlpack_refuses_what_it_cannot_wrap),
        RANK_TEST(the_picture_shows_who_holds_what),
        RANK_TEST(pictures_show_gaps_and_abridge),
        RANK_TEST(bad_layouts_are_named_on_every_rank),
        RANK_TEST(a_bad_whole_tensor_is_named_on_every_rank),
    };
    return RUN_RANK_TESTS(tests);
}
