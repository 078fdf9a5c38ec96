/* Contexts: settings, communicators, memory, failure and the trace. */
#include "tests/runtime/suite.h"
#include "tests/support/allocation_faults.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/interop_mpi.h>

void bad_settings_on_one_rank_fail_all(void **state) {
    const bool last = test_rank() == test_size() - 1;
    tess_context *context = test_context();
    if (last) setenv("TESSERA_THREADS", "many", 1);
    EXPECT_ERROR(tess_context_create(NULL, &context), TESS_ERR_ARGUMENT,
                 "TESSERA_THREADS is 'many'");
    unsetenv("TESSERA_THREADS");
    EXPECT(context == NULL);
    const tess_context_opts unwritable = TESS_CONTEXT_OPTS(.trace_path = test_path("no/trace"));
    EXPECT_ERROR(tess_context_create(&unwritable, &context), TESS_ERR_IO, "no/trace");
}

void a_context_lives_on_the_callers_communicator(void **state) {
    NEED_RANKS(4);
    MPI_Comm half;
    MPI_Comm_split(MPI_COMM_WORLD, test_rank() % 2, -test_rank(), &half);
    tess_context *context;
    ALL_OK(tess_context_create_on_comm(half, NULL, &context));
    MPI_Comm_free(&half);
    EXPECT(tess_context_size(context) == 2 && tess_context_rank(context) == (test_rank() < 2));
    int32_t value = test_rank();
    EXPECT_OK(tess_group_all_reduce(tess_context_group(context), tess_context_stream(context),
                                    &value, &value, 1, TESS_I32, TESS_SUM));
    EXPECT_OK(tess_context_destroy(&context));
    EXPECT(value == (test_rank() % 2 ? 4 : 2));
}

static void *counting_alloc(void *held, size_t bytes) {
    if (bytes > 4096) return NULL;
    *(size_t *)held += bytes;
    return aligned_alloc(256, 4096);
}

static void counting_free(void *held, void *pointer, size_t bytes) {
    *(size_t *)held -= bytes;
    free(pointer);
}

void memory_is_counted_and_can_be_the_callers(void **state) {
    size_t held = 0;
    const tess_context_opts opts =
        TESS_CONTEXT_OPTS(.allocator = {counting_alloc, counting_free, &held});
    tess_context *context;
    ALL_OK(tess_context_create(&opts, &context));
    void *a, *b, *host;
    EXPECT_OK(tess_memory_alloc(context, TESS_MEMORY_DEVICE, 1000, &a));
    EXPECT_OK(tess_memory_alloc(context, TESS_MEMORY_DEVICE, 24, &b));
    EXPECT_OK(tess_memory_alloc(context, TESS_MEMORY_PINNED, 8, &host));
    EXPECT_ERROR(tess_memory_alloc(context, TESS_MEMORY_DEVICE, 5000, &b), TESS_ERR_MEMORY, "5000");
    tess_memory_free(context, a);
    tess_stats stats = TESS_STATS;
    tess_context_stats(context, &stats);
    EXPECT(held == 24 && stats.device_bytes == 24 && stats.device_peak_bytes == 1024);
    EXPECT(stats.host_bytes == 8 && stats.allocations == 3);
    EXPECT_OK(tess_context_destroy(&context));
    EXPECT(held == 0);
}

static tess_status refuse(const void *args) {
    return tess_error_set(TESS_ERR_ARGUMENT, "token %d is too large", *(const int *)args);
}

void a_failed_host_function_fails_the_context(void **state) {
    NEED_CPU();
    NEED_RANKS(1);
    const tess_context_opts opts = TESS_CONTEXT_OPTS(.stream_mode = TESS_STREAMS_THREADS);
    tess_context *context;
    ALL_OK(tess_context_create(&opts, &context));
    tess_stream_enqueue(tess_context_stream(context), refuse, &(int){77}, sizeof(int));
    EXPECT_ERROR(tess_context_sync(context), TESS_ERR_ARGUMENT, "token 77");
    EXPECT_ERROR(tess_op_copy(tess_context_stream(context), NULL, NULL, 0), TESS_ERR_ARGUMENT,
                 "token 77");
    EXPECT_ERROR(tess_context_destroy(&context), TESS_ERR_ARGUMENT, "token 77");
}

/* Counts the records whose phase is `phase`, and whose own or argument's name is `name` if given.
 */
static int count_records(const json_t *records, const char *phase, const char *name) {
    int count = 0;
    for (size_t i = 0; i < json_array_size(records); i++) {
        const json_t *record = json_array_get(records, i), *args = json_object_get(record, "args");
        const char *found = json_string_value(json_object_get(args ? args : record, "name"));
        count += strcmp(json_string_value(json_object_get(record, "ph")), phase) == 0 &&
                 (!name || strcmp(found, name) == 0);
    }
    return count;
}

void the_trace_shows_every_stream_of_every_rank(void **state) {
    enum { STEPS = 2100 }; /* enough marks to go round the ring */
    const tess_context_opts opts =
        TESS_CONTEXT_OPTS(.device = test_device(), .trace_path = test_path("trace.json"));
    tess_context *context;
    tess_stream *side;
    void *value;
    ALL_OK(tess_context_create(&opts, &context));
    ALL_OK(tess_stream_create(context, "side", TESS_STREAM_COMMUNICATION, &side));
    ALL_OK(tess_memory_alloc(context, TESS_MEMORY_DEVICE, 4, &value));
    for (int step = 0; step < STEPS; step++) {
        tess_stream_range_begin(tess_context_stream(context), "forward", "\"a\"");
        tess_stream_range_end(tess_context_stream(context));
    }
    tess_stream_range_begin(side, "sharing", NULL);
    EXPECT_OK(tess_group_broadcast(tess_context_group(context), side, value, 4, TESS_U8, 0));
    tess_stream_range_end(side);
    tess_stream_release(&side);
    ALL_OK(tess_context_destroy(&context));

    json_t *trace = json_load_file(opts.trace_path, 0, NULL);
    const json_t *records = json_object_get(trace, "traceEvents");
    EXPECT(count_records(records, "B", "forward \"a\"") == STEPS * test_size());
    EXPECT(count_records(records, "B", "broadcast") == (test_size() > 1 ? test_size() : 0));
    EXPECT(count_records(records, "B", NULL) == count_records(records, "E", NULL));
    EXPECT(count_records(records, "M", "side") == test_size());
    EXPECT(count_records(records, "M", "rank 0") == 1);
    json_decref(trace);
}

static tess_status set_up_a_job(void *trace_path) {
    const tess_context_opts opts = TESS_CONTEXT_OPTS(.trace_path = trace_path);
    const tess_axis axes[] = {{"dp", 2}, {"tp", 2}};
    tess_context *context;
    tess_mesh *mesh = NULL, *turned = NULL;
    tess_group *pair;
    tess_status status = tess_context_create(&opts, &context);
    if (status == TESS_OK) status = tess_mesh_create(context, axes, 2, NULL, &mesh);
    if (status == TESS_OK) status = tess_mesh_slice(mesh, (const char *[]){"tp", "dp"}, 2, &turned);
    if (status == TESS_OK) status = tess_group_split(tess_mesh_group(mesh), test_rank() % 3, &pair);
    tess_mesh_release(&turned);
    tess_mesh_release(&mesh);
    const tess_status ended = tess_context_destroy(&context);
    return status != TESS_OK ? status : ended;
}

void failing_any_allocation_fails_all_ranks(void **state) {
    NEED_CPU();
    NEED_RANKS(4);
    fail_each_allocation(set_up_a_job, (void *)test_path("trace.json"));
}
