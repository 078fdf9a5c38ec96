/* How redistribution moves data on four ranks: which collectives, in how much memory, and when.
 * The property suite checks what arrives. */
#include "dtensor/runtime/runtime.h"
#include "dtensor/tensor/pieces.h"
#include "tests/dtensor/support.h"

typedef struct traffic {
    int batches;
    unsigned kinds; /* a bit for each tess_collective_kind */
    int32_t group_size;
    int64_t scratch_bytes;
} traffic;

#define KIND(kind) (1U << (kind))
#define MESSAGES (KIND(TESS_SEND) | KIND(TESS_RECV))

static void note_batch(void *user, const tess_issue *issue) {
    traffic *seen = user;
    if (issue->kind != TESS_ISSUE_COLLECTIVES) return;
    seen->batches++;
    seen->group_size = tess_group_size(issue->group);
    for (int32_t i = 0; i < issue->count; i++) seen->kinds |= KIND(issue->batch[i].kind);
}

static traffic observe(tess_mesh *mesh, tess_layout before, tess_layout after) {
    tess_dtensor *from = counting_dtensor(mesh, &before, TESS_F32);
    tess_dtensor *to = counting_dtensor(mesh, &after, TESS_F32);
    tess_redistribution *plan = NULL;
    const int64_t bytes = current_stats().device_bytes;
    ALL_OK(tess_redistribution_create(from, to, &plan));
    traffic seen = {.scratch_bytes = current_stats().device_bytes - bytes};
    test_context()->observer = (tess_observer){note_batch, &seen};
    EXPECT_OK(tess_redistribution_run(plan, test_stream(), from, to));
    test_context()->observer = (tess_observer){0};
    tess_redistribution_release(&plan);
    tess_dtensor_release(&from);
    tess_dtensor_release(&to);
    return seen;
}

static bool is_one_direct(traffic seen, tess_collective_kind kind, int32_t group_size) {
    return seen.batches == 1 && seen.kinds == KIND(kind) && seen.group_size == group_size &&
           seen.scratch_bytes == 0;
}

static void native_collectives_run_without_buffers(void **state) {
    tess_mesh *mesh = test_mesh(2, 2);
    const tess_shape shape = TESS_SHAPE(8, 6);
    const tess_layout whole = {shape};
    const tess_layout rows = {shape, {TESS_REPLICATE, TESS_SHARD(0)}};
    const tess_layout all_rows = {shape, {TESS_SHARD(0), TESS_SHARD(0)}};
    const tess_layout fsdp = {shape, {TESS_SHARD_ORDERED(0, 1), TESS_SHARD(0)}};
    const tess_layout sum = {shape, {TESS_REPLICATE, TESS_PARTIAL(TESS_SUM)}};
    const tess_layout sums = {shape, {TESS_PARTIAL(TESS_SUM), TESS_PARTIAL(TESS_SUM)}};
    EXPECT(is_one_direct(observe(mesh, rows, whole), TESS_ALL_GATHER, 2));
    EXPECT(is_one_direct(observe(mesh, fsdp, rows), TESS_ALL_GATHER, 2));
    EXPECT(is_one_direct(observe(mesh, all_rows, whole), TESS_ALL_GATHER, 4));
    EXPECT(is_one_direct(observe(mesh, sum, whole), TESS_ALL_REDUCE, 2));
    EXPECT(is_one_direct(observe(mesh, sums, whole), TESS_ALL_REDUCE, 4));
    EXPECT(is_one_direct(observe(mesh, sums, sum), TESS_ALL_REDUCE, 2));
    EXPECT(is_one_direct(observe(mesh, sum, rows), TESS_REDUCE_SCATTER, 2));
    EXPECT(is_one_direct(observe(mesh, sums, all_rows), TESS_REDUCE_SCATTER, 4));
    EXPECT(observe(mesh, whole, fsdp).batches == 0);
    EXPECT(observe(mesh, whole, sums).batches == 0);
    EXPECT(observe(mesh, sums, sums).batches == 0);

    tess_dtensor *replica = counting_dtensor(mesh, &whole, TESS_F32);
    const tess_tensor source = device_tensor(shape, TESS_F32, NULL);
    traffic seen = {0};
    test_context()->observer = (tess_observer){note_batch, &seen};
    EXPECT_OK(tess_dtensor_distribute(replica, 1, &source));
    test_context()->observer = (tess_observer){0};
    EXPECT(is_one_direct(seen, TESS_BROADCAST, 4));
    tess_dtensor_release(&replica);
}

static void no_rank_holds_the_whole_tensor(void **state) {
    tess_mesh *mesh = test_mesh(4, 1);
    const tess_shape shape = TESS_SHAPE(63, 64);
    const int64_t shard_bytes = (int64_t)sizeof(float) * 16 * 64;
    const tess_layout rows = {shape, {TESS_SHARD(0)}}, columns = {shape, {TESS_SHARD(1)}};
    const traffic turned = observe(mesh, rows, columns);
    EXPECT(turned.batches == 1 && turned.kinds == MESSAGES);
    EXPECT(turned.scratch_bytes <= shard_bytes);

    const traffic reduced = observe(mesh, (tess_layout){shape, {TESS_PARTIAL(TESS_MAX)}}, columns);
    EXPECT(reduced.kinds == (KIND(TESS_REDUCE_SCATTER) | MESSAGES));
    EXPECT(reduced.scratch_bytes <= 2 * shard_bytes);
    EXPECT(observe(mesh, rows, (tess_layout){shape}).scratch_bytes == 0);
}

/* Gathers to the host and distributes from there again. Returns the most scratch that this took. */
static int64_t round_trip_scratch(const tess_layout *layout, tess_memory memory, int32_t root) {
    const tess_dtensor_opts opts = TESS_DTENSOR_OPTS(.memory = memory);
    tess_dtensor *from = counting_dtensor(test_mesh(2, 2), layout, TESS_I32), *to = NULL;
    ALL_OK(tess_dtensor_create(tess_dtensor_mesh(from), layout, TESS_I32, &opts, &to));
    const size_t bytes = (size_t)tess_shape_numel(&layout->shape) * sizeof(int32_t);
    const tess_tensor whole = {test_host(bytes), TESS_I32, TESS_MEMORY_HOST, layout->shape};
    tess_context_reset_peaks(test_context());
    EXPECT_OK(tess_dtensor_full_tensor(from, root, &whole));
    EXPECT_OK(tess_dtensor_distribute(to, root, &whole));
    const tess_stats stats = current_stats();
    expect_counting(to);
    tess_dtensor_release(&from);
    tess_dtensor_release(&to);
    return tess_max(stats.device_peak_bytes - stats.device_bytes,
                    stats.host_peak_bytes - stats.host_bytes);
}

static void a_large_host_tensor_moves_through_bounded_scratch(void **state) {
    const tess_shape shape = TESS_SHAPE(128, 101);
    const tess_layout layouts[] = {{shape},
                                   {shape, {TESS_SHARD(0), TESS_SHARD(0)}},
                                   {shape, {TESS_SHARD(0), TESS_SHARD(1)}},
                                   {shape, {TESS_REPLICATE, TESS_SHARD(1)}}};
    const int64_t usual = test_context()->stage_bytes, stage_bytes = 8192, alignment_bytes = 1024;
    test_context()->stage_bytes = stage_bytes;
    for (size_t i = 0; i < TESS_COUNT_OF(layouts); i++) {
        int64_t bytes = round_trip_scratch(&layouts[i], TESS_MEMORY_DEVICE, 2);
        bytes = tess_max(bytes, round_trip_scratch(&layouts[i], TESS_MEMORY_HOST, 2));
        EXPECT_THAT(bytes <= stage_bytes + alignment_bytes, "layout %zu took %" PRId64, i, bytes);
        if (test_device() == TESS_DEVICE_CPU) continue;
        bytes = round_trip_scratch(&layouts[i], TESS_MEMORY_DEVICE, TESS_EVERY_RANK);
        EXPECT_THAT(bytes <= 2 * stage_bytes, "layout %zu took %" PRId64, i, bytes);
    }
    test_context()->stage_bytes = usual;
}

static tess_tensor tensor_in(tess_memory memory, tess_dtype dtype, int64_t numel) {
    const size_t bytes = (size_t)numel * tess_dtype_bytes(dtype);
    void *data = memory == TESS_MEMORY_HOST ? test_host(bytes) : test_to_device(NULL, bytes);
    return (tess_tensor){data, dtype, memory, TESS_SHAPE(numel)};
}

/* Ranks hold every fourth row, each in an allocation of its own, and want some columns transposed
 * and in another type. */
static void move_rows_to_columns(tess_memory source, tess_memory target) {
    enum { ROWS = 20, COLUMNS = 12, HELD = ROWS / 4, WANTED = COLUMNS / 4 };
    tess_piece rows[HELD];
    double items[WANTED * ROWS];
    for (int i = 0; i < HELD; i++) {
        const int row = 4 * i + test_rank();
        const tess_tensor own = tensor_in(source, TESS_F32, COLUMNS);
        for (int j = 0; j < COLUMNS; j++) items[j] = row * COLUMNS + j;
        write_values(&own, items);
        rows[i] = (tess_piece){own.data,
                               {2, .start = {row}, .size = {1, COLUMNS}, .stride = {COLUMNS, 1}}};
    }
    const int first = WANTED * test_rank();
    const tess_tensor result = tensor_in(target, TESS_BF16, WANTED * ROWS);
    const tess_piece columns = {
        result.data, {2, .start = {0, first}, .size = {ROWS, WANTED}, .stride = {1, ROWS}}};
    const tess_shape shape = TESS_SHAPE(ROWS, COLUMNS);
    const tess_sharded_tensor from = {shape, TESS_F32, source, .pieces = rows, .piece_count = HELD};
    const tess_sharded_tensor to = {shape, TESS_BF16, target, .pieces = &columns, .piece_count = 1};
    ALL_OK(tess_pieces_move(test_context()->world, &from, &to));
    for (int i = 0, column = first; column < first + WANTED; column++) {
        for (int row = 0; row < ROWS; row++) items[i++] = row * COLUMNS + column;
    }
    expect_values(&result, (values){items, WANTED * ROWS});
}

static void scattered_pieces_move_in_stages_between_any_memories(void **state) {
    const tess_memory memories[] = {TESS_MEMORY_DEVICE, TESS_MEMORY_HOST};
    const int64_t usual = test_context()->stage_bytes;
    test_context()->stage_bytes = 70;
    for (int i = 0; i < 4; i++) move_rows_to_columns(memories[i / 2], memories[i % 2]);
    test_context()->stage_bytes = usual;
}

/* Each rank's buffer goes from elements [4r, 4r + 4) to the four that start two further on. */
static void pieces_may_move_within_one_buffer(void **state) {
    const int at = 4 * test_rank(), next = test_rank() < 3 ? at + 2 : 0;
    const tess_tensor buffer =
        device_tensor((tess_shape)TESS_SHAPE(4), TESS_F32, (double[]){at, at + 1, at + 2, at + 3});
    const tess_piece before = {buffer.data, {1, .start = {at}, .size = {4}, .stride = {1}}};
    const tess_piece after = {buffer.data, {1, .start = {next}, .size = {4}, .stride = {1}}};
    const tess_sharded_tensor from = {TESS_SHAPE(16), TESS_F32, .pieces = &before,
                                      .piece_count = 1};
    const tess_sharded_tensor to = {TESS_SHAPE(16), TESS_F32, .pieces = &after, .piece_count = 1};
    ALL_OK(tess_pieces_move(test_context()->world, &from, &to));
    expect_values(&buffer, VALUES(next, next + 1, next + 2, next + 3));
}

static void count_host_waits(void *user, const tess_issue *issue) {
    *(int *)user += issue->kind == TESS_ISSUE_HOST_WAIT;
}

/* The runs share scratch but not streams, so only the plan keeps them apart. */
static void plans_run_again_on_any_stream_without_allocating_or_waiting(void **state) {
    enum { RUNS = 8 };
    tess_mesh *mesh = test_mesh(2, 2);
    const tess_layout before = {TESS_SHAPE(9, 7), {TESS_SHARD(0), TESS_SHARD(0)}};
    const tess_layout after = {TESS_SHAPE(9, 7), {TESS_SHARD(1), TESS_SHARD(1)}};
    tess_dtensor *from[RUNS], *to[RUNS];
    for (int i = 0; i < RUNS; i++) {
        from[i] = counting_dtensor(mesh, &before, TESS_F32);
        ALL_OK(tess_dtensor_create(mesh, &after, TESS_F32, NULL, &to[i]));
        void *data = tess_dtensor_local(from[i])->data;
        EXPECT_OK(tess_op_cast(test_stream(), data, TESS_F32, data, TESS_F32, local_numel(from[i]),
                               1 << i));
    }
    tess_redistribution *plan = NULL;
    tess_stream *streams[2] = {test_stream(), NULL};
    ALL_OK(tess_redistribution_create(from[0], to[0], &plan));
    ALL_OK(tess_stream_create(test_context(), "side", TESS_STREAM_COMMUNICATION, &streams[1]));
    ALL_OK(tess_context_sync(test_context()));

    int waits = 0;
    const int64_t allocations = current_stats().allocations;
    test_context()->observer = (tess_observer){count_host_waits, &waits};
    for (int i = 0; i < RUNS; i++) {
        EXPECT_OK(tess_redistribution_run(plan, streams[i % 2], from[i], to[i]));
    }
    test_context()->observer = (tess_observer){0};
    EXPECT(waits == 0 && current_stats().allocations == allocations);

    tess_stream_release(&streams[1]);
    tess_redistribution_release(&plan);
    for (int i = 0; i < RUNS; i++) {
        void *data = tess_dtensor_local(to[i])->data;
        EXPECT_OK(tess_op_cast(test_stream(), data, TESS_F32, data, TESS_F32, local_numel(to[i]),
                               1.0 / (1 << i)));
        expect_counting(to[i]);
        tess_dtensor_release(&from[i]);
        tess_dtensor_release(&to[i]);
    }
}

static void partial_axes_reduce_in_mesh_order_and_in_place(void **state) {
    tess_mesh *mesh = test_mesh(2, 2);
    const tess_layout partial = {TESS_SHAPE(1), {TESS_PARTIAL(TESS_SUM), TESS_PARTIAL(TESS_MAX)}};
    const tess_tensor local =
        device_tensor(partial.shape, TESS_I64, &(double[]){1, 5, 7, 2}[test_rank()]);
    tess_dtensor *from = NULL, *to = NULL;
    tess_redistribution *plan = NULL;
    ALL_OK(tess_dtensor_from_local(mesh, &partial, &local, NULL, &from));
    ALL_OK(tess_dtensor_from_local(mesh, &(tess_layout){partial.shape}, &local, NULL, &to));
    ALL_OK(tess_redistribution_create(from, to, &plan));
    EXPECT_OK(tess_redistribution_run(plan, test_stream(), from, to));
    expect_values(&local, VALUES(8)); /* max(1 + 7, 5 + 2), not max(1, 5) + max(7, 2) */
    tess_redistribution_release(&plan);
    tess_dtensor_release(&from);
    tess_dtensor_release(&to);
}

static void a_tensor_moves_to_another_mesh(void **state) {
    const tess_layout fsdp = {TESS_SHAPE(5, 7), {TESS_SHARD_ORDERED(0, 1), TESS_SHARD(0)}};
    const tess_layout columns = {fsdp.shape, {TESS_SHARD(1)}};
    tess_dtensor *from = counting_dtensor(test_mesh(2, 2), &fsdp, TESS_BF16), *to = NULL;
    tess_mesh *line = test_mesh(4, 1);
    ALL_OK(tess_dtensor_redistribute(from, line, &columns, &to));
    EXPECT(tess_dtensor_mesh(to) == line && local_numel(to) == (test_rank() < 3 ? 10 : 5));
    expect_counting(to);
    tess_dtensor_release(&from);
    tess_dtensor_release(&to);
}

static void impossible_moves_are_named_on_every_rank(void **state) {
    tess_mesh *mesh = test_mesh(2, 2), *half = NULL;
    const tess_layout rows = {TESS_SHAPE(4, 4), {TESS_SHARD(0)}};
    const tess_layout columns = {rows.shape, {TESS_SHARD(1)}};
    const tess_layout bad = {rows.shape, {TESS_SHARD(2)}};
    tess_dtensor *from = counting_dtensor(mesh, &rows, TESS_F32), *to = NULL;
    EXPECT_ERROR(tess_dtensor_redistribute(from, NULL, test_rank() == 1 ? &bad : &columns, &to),
                 TESS_ERR_ARGUMENT, "Shard(2)");
    EXPECT_ERROR(tess_dtensor_redistribute(from, NULL, test_rank() == 1 ? &rows : &columns, &to),
                 TESS_ERR_MISMATCH, "tess_dtensor_redistribute");
    EXPECT_ERROR(tess_dtensor_redistribute(from, NULL, &(tess_layout){TESS_SHAPE(16)}, &to),
                 TESS_ERR_ARGUMENT, "f32 [4, 4] to f32 [16]");
    ALL_OK(tess_mesh_slice(mesh, (const char *[]){"tp"}, 1, &half));
    EXPECT_ERROR(tess_dtensor_redistribute(from, half, &columns, &to), TESS_ERR_ARGUMENT,
                 "same ranks");
    tess_mesh_release(&half);

    tess_redistribution *plan = NULL;
    ALL_OK(tess_dtensor_create_meta(mesh, &columns, TESS_F32, NULL, &to));
    ALL_OK(tess_dtensor_bind(to, tess_dtensor_local(from)->data));
    ALL_OK(tess_redistribution_create(from, to, &plan));
    EXPECT_ERROR(tess_redistribution_run(plan, test_stream(), from, to), TESS_ERR_ARGUMENT,
                 "overlaps");
    EXPECT_ERROR(tess_redistribution_run(plan, test_stream(), from, from), TESS_ERR_ARGUMENT,
                 "`to` differs");
    tess_redistribution_release(&plan);
    tess_dtensor_release(&from);
    tess_dtensor_release(&to);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(native_collectives_run_without_buffers),
        RANK_TEST(no_rank_holds_the_whole_tensor),
        RANK_TEST(a_large_host_tensor_moves_through_bounded_scratch),
        RANK_TEST(scattered_pieces_move_in_stages_between_any_memories),
        RANK_TEST(pieces_may_move_within_one_buffer),
        RANK_TEST(plans_run_again_on_any_stream_without_allocating_or_waiting),
        RANK_TEST(partial_axes_reduce_in_mesh_order_and_in_place),
        RANK_TEST(a_tensor_moves_to_another_mesh),
        RANK_TEST(impossible_moves_are_named_on_every_rank),
    };
    return RUN_RANK_TESTS(tests);
}
