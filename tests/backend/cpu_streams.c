#include "tests/backend/cases.h"
#include "tests/backend/wrappers.h"

#include <semaphore.h>

static tess_stream *add_stream(tess_context *context, const char *name, tess_stream_role role) {
    tess_stream *stream;
    ALL_OK(tess_stream_create(context, name, role, &stream));
    return stream;
}

static tess_status pass_gate(const void *gate) {
    sem_wait(*(sem_t *const *)gate);
    return TESS_OK;
}

static tess_status note_thread(const void *thread) {
    **(pthread_t *const *)thread = pthread_self();
    return TESS_OK;
}

static bool has_thread(tess_stream *stream) {
    pthread_t thread = pthread_self();
    EXPECT_OK(
        tess_stream_enqueue(stream, note_thread, &(pthread_t *){&thread}, sizeof(pthread_t *)));
    EXPECT_OK(tess_stream_sync(stream));
    return !pthread_equal(thread, pthread_self());
}

void threads_leave_the_host_free(void **state) {
    tess_context *context = new_context((tess_context_opts){.stream_mode = TESS_STREAMS_THREADS});
    tess_stream *side = add_stream(context, "side", TESS_STREAM_COMPUTE);
    tess_stream *compute = tess_context_stream(context);
    tess_event *event;
    ALL_OK(tess_event_create(context, &event));
    sem_t gate;
    sem_init(&gate, 0, 0);
    EXPECT_OK(tess_stream_enqueue(side, pass_gate, &(sem_t *){&gate}, sizeof(sem_t *)));
    EXPECT(has_thread(compute));
    EXPECT_OK(tess_event_record(event, side));
    EXPECT_OK(tess_stream_wait(compute, event));
    EXPECT_OK(tess_event_record(event, compute));
    sleep_milliseconds(5);
    bool reached = true;
    EXPECT(tess_event_query(event, &reached) == TESS_OK && !reached);
    sem_post(&gate);
    EXPECT_OK(tess_event_sync(event));
    tess_event_release(&event);
    tess_stream_release(&side);
    ALL_OK(tess_context_destroy(&context));
    sem_destroy(&gate);
}

/* Atomic, so that the race below is one of order only. */
typedef struct relay {
    atomic_int written, read;
} relay;

static tess_status write_value(const void *args) {
    (*(relay *const *)args)->written = 1;
    return TESS_OK;
}

static tess_status read_value(const void *args) {
    relay *r = *(relay *const *)args;
    r->read = r->written;
    return TESS_OK;
}

void a_held_stream_shows_a_missing_wait(void **state) {
    enum { TRIES = 12 };
    tess_context *context = new_context(
        (tess_context_opts){.stream_mode = TESS_STREAMS_DELAYED, .delay_stream = "gather"});
    tess_stream *gather = add_stream(context, "gather", TESS_STREAM_COMMUNICATION);
    tess_stream *compute = tess_context_stream(context);
    tess_event *event;
    ALL_OK(tess_event_create(context, &event));
    int early[2] = {0};
    for (int i = 0; i < 2 * TRIES; i++) {
        relay r = {0};
        EXPECT_OK(tess_stream_enqueue(gather, write_value, &(relay *){&r}, sizeof(relay *)));
        EXPECT_OK(tess_event_record(event, gather));
        if (i % 2) EXPECT_OK(tess_stream_wait(compute, event));
        EXPECT_OK(tess_stream_enqueue(compute, read_value, &(relay *){&r}, sizeof(relay *)));
        EXPECT_OK(tess_context_sync(context));
        early[i % 2] += !r.read;
    }
    EXPECT_THAT(early[0] > 0 && early[1] == 0, "%d early reads without the wait, %d with", early[0],
                early[1]);

    void *fresh;
    ALL_OK(tess_memory_alloc(context, TESS_MEMORY_DEVICE, 3 << 20, &fresh));
    EXPECT(isnan(((float *)fresh)[12345]));
    tess_event_release(&event);
    tess_stream_release(&gather);
    ALL_OK(tess_context_destroy(&context));
}

void communication_gets_a_thread_between_hosts(void **state) {
    for (int hosts = 1; hosts <= 2; hosts++) {
        faked.two_hosts = hosts == 2;
        tess_context *context = new_context((tess_context_opts){0});
        tess_stream *link = add_stream(context, "link", TESS_STREAM_COMMUNICATION);
        tess_stream *compute = tess_context_stream(context);
        EXPECT(!has_thread(compute) && has_thread(link) == (hosts == 2));

        /* The inline collective must wait for the one on the thread. */
        tess_group *world = tess_context_group(context);
        int32_t value = 1;
        faked.mpi_sends = 0;
        for (int i = 0; i < 4; i++) {
            EXPECT_OK(tess_group_all_reduce(world, i % 2 ? compute : link, &value, &value, 1,
                                            TESS_I32, TESS_SUM));
        }
        EXPECT(value == pow(test_size(), 4) && (faked.mpi_sends > 0) == (hosts == 2));

        tess_group *neighbours;
        ALL_OK(tess_group_split(world, test_rank() % 2, &neighbours));
        faked.mpi_sends = 0;
        EXPECT_OK(
            tess_group_all_reduce(neighbours, compute, &value, &value, 1, TESS_I32, TESS_MAX));
        EXPECT(faked.mpi_sends == 0);
        tess_stream_release(&link);
        ALL_OK(tess_context_destroy(&context));
    }
}

void streams_stay_inline_without_mpi_threads(void **state) {
    faked.two_hosts = faked.no_mpi_threads = true;
    tess_context *context = new_context((tess_context_opts){0});
    tess_stream *link = add_stream(context, "link", TESS_STREAM_COMMUNICATION);
    EXPECT(!has_thread(link) && strstr(tess_context_describe(context), "streams: inline"));
    check_all_reduce(context, link);
    tess_stream_release(&link);
    ALL_OK(tess_context_destroy(&context));
    for (tess_stream_mode mode = TESS_STREAMS_THREADS; mode <= TESS_STREAMS_DELAYED; mode++) {
        const tess_context_opts opts = TESS_CONTEXT_OPTS(.stream_mode = mode);
        ALL_ERROR(tess_context_create(&opts, &context), TESS_ERR_UNSUPPORTED,
                  "MPI_THREAD_MULTIPLE");
    }
}

static double exposed_seconds(tess_context *context) {
    tess_stats stats = TESS_STATS;
    EXPECT_OK(tess_context_sync(context));
    tess_context_stats(context, &stats);
    return stats.exposed_seconds;
}

static tess_status open_gate(const void *gate) {
    sem_post(*(sem_t *const *)gate);
    return TESS_OK;
}

/* Makes the compute stream wait for a stream of `role`, and returns the time that this exposed. */
static double wait_for_role(tess_context *context, tess_stream_role role) {
    const double before = exposed_seconds(context);
    tess_stream *side = add_stream(context, "side", role);
    tess_stream *compute = tess_context_stream(context);
    tess_event *event;
    ALL_OK(tess_event_create(context, &event));
    sem_t started, held;
    sem_init(&started, 0, 0);
    sem_init(&held, 0, 0);
    EXPECT_OK(tess_stream_enqueue(side, pass_gate, &(sem_t *){&held}, sizeof(sem_t *)));
    EXPECT_OK(tess_event_record(event, side));
    EXPECT_OK(tess_stream_enqueue(compute, open_gate, &(sem_t *){&started}, sizeof(sem_t *)));
    EXPECT_OK(tess_stream_wait(compute, event));
    sem_wait(&started);
    sleep_milliseconds(60);
    sem_post(&held);
    tess_event_release(&event);
    tess_stream_release(&side);
    return exposed_seconds(context) - before;
}

void only_waits_for_communication_are_exposed(void **state) {
    tess_context *context = new_context((tess_context_opts){.stream_mode = TESS_STREAMS_THREADS});
    tess_stream *link = add_stream(context, "link", TESS_STREAM_COMMUNICATION);
    check_all_reduce(context, link);
    EXPECT(wait_for_role(context, TESS_STREAM_COMPUTE) == 0 && exposed_seconds(context) == 0);
    EXPECT(wait_for_role(context, TESS_STREAM_COMMUNICATION) > 0);
    const double before = exposed_seconds(context);
    check_all_reduce(context, tess_context_stream(context));
    EXPECT(exposed_seconds(context) > before);
    tess_stream_release(&link);
    ALL_OK(tess_context_destroy(&context));
}

static void take_step(tess_context *context, tess_stream *link, tess_event *event, float *data) {
    tess_stream *compute = tess_context_stream(context);
    const tess_matrix input = {data, TESS_F32};
    const tess_gemm gemm =
        TESS_GEMM(.m = 8, .n = 8, .k = 8, .a = input, .b = input, .c = {data + 64, TESS_F32});
    EXPECT_OK(tess_op_fill(compute, data, TESS_F32, 64, 1));
    EXPECT_OK(tess_op_gemm(compute, &gemm));
    EXPECT_OK(tess_event_record(event, compute));
    EXPECT_OK(tess_stream_wait(link, event));
    EXPECT_OK(tess_group_all_reduce(tess_context_group(context), link, data, data, 128, TESS_F32,
                                    TESS_AVG));
    EXPECT_OK(tess_event_record(event, link));
    EXPECT_OK(tess_stream_wait(compute, event));
}

void a_steady_step_allocates_nothing(void **state) {
    for (int hosts = 1; hosts <= 2; hosts++) {
        faked.two_hosts = hosts == 2;
        tess_context *context =
            new_context((tess_context_opts){.stream_mode = TESS_STREAMS_THREADS});
        tess_stream *link = add_stream(context, "link", TESS_STREAM_COMMUNICATION);
        tess_event *event;
        ALL_OK(tess_event_create(context, &event));
        float data[128];
        for (int step = 0; step < 30; step++) {
            take_step(context, link, event, data);
            if (step > 0) continue;
            EXPECT_OK(tess_context_sync(context));
            faked.allocations = 0;
        }
        EXPECT_OK(tess_context_sync(context));
        EXPECT(faked.allocations == 0);
        EXPECT_NEAR(data[127], 8, 1e-6);
        tess_event_release(&event);
        tess_stream_release(&link);
        ALL_OK(tess_context_destroy(&context));
    }
}
