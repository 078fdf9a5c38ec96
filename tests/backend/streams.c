#include "tests/backend/cases.h"

#include <tessera/interop_mpi.h>
#include <time.h>

typedef struct history {
    int64_t next;
    bool broken;
} history;

typedef struct step_args {
    history *history;
    int64_t number, padding_bytes;
    uint8_t padding[];
} step_args;

static tess_status take_step(const void *data) {
    const step_args *args = data;
    bool right =
        args->number == args->history->next++ && (uintptr_t)data % _Alignof(max_align_t) == 0;
    for (int64_t i = 0; i < args->padding_bytes; i++)
        right &= args->padding[i] == (uint8_t)args->number;
    args->history->broken |= !right;
    return TESS_OK;
}

static tess_status nap(const void *milliseconds) {
    const struct timespec span = {.tv_nsec = *(const int *)milliseconds * 1000000L};
    nanosleep(&span, NULL);
    return TESS_OK;
}

static void enqueue_nap(tess_stream *stream, int milliseconds) {
    EXPECT_OK(tess_stream_enqueue(stream, nap, &milliseconds, sizeof milliseconds));
}

/* Enough bytes to go round an argument ring several times, and one list larger than a ring. */
void functions_run_in_order_on_copies_of_their_arguments(void **state) {
    enum { STEPS = 700, LARGEST = 1500000 };
    history seen = {0};
    step_args *args = test_host(sizeof *args + LARGEST);
    enqueue_nap(test_stream(), 5);
    for (int64_t i = 0; i < STEPS; i++) {
        *args = (step_args){&seen, i, i == STEPS - 9 ? LARGEST : i * 37 % 4001};
        memset(args->padding, (uint8_t)i, (size_t)args->padding_bytes);
        EXPECT_OK(tess_stream_enqueue(test_stream(), take_step, args,
                                      sizeof *args + (size_t)args->padding_bytes));
    }
    ALL_OK(tess_stream_sync(test_stream()));
    EXPECT(seen.next == STEPS && !seen.broken);
}

static tess_stream *new_stream(void) {
    tess_stream *stream;
    ALL_OK(tess_stream_create(test_context(), "side", TESS_STREAM_COMMUNICATION, &stream));
    return stream;
}

static tess_event *new_event(void) {
    tess_event *event;
    ALL_OK(tess_event_create(test_context(), &event));
    return event;
}

static void hand_over(tess_event *event, tess_stream *from, tess_stream *to) {
    EXPECT_OK(tess_event_record(event, from));
    EXPECT_OK(tess_stream_wait(to, event));
}

/* Two streams take turns to double a number and to add one to it. */
void events_order_streams(void **state) {
    const buffer x = buffer_of_one(TESS_F32, 0);
    const buffer one = buffer_of_one(TESS_F32, 1);
    tess_stream *side = new_stream();
    tess_event *event = new_event();
    for (int turn = 0; turn < 10; turn++) {
        if (turn == 3) enqueue_nap(test_stream(), 3);
        EXPECT_OK(tess_op_cast(test_stream(), x.data, TESS_F32, x.data, TESS_F32, 1, 2));
        hand_over(event, test_stream(), side);
        if (turn == 6) enqueue_nap(side, 3);
        EXPECT_OK(tess_op_add(side, x.data, TESS_F32, one.data, TESS_F32, 1, 1));
        hand_over(event, side, test_stream());
    }
    tess_event_release(&event);
    EXPECT_BUFFER(&x, (double[]){1023}, 0, 0);
    tess_stream_release(&side);
}

void a_wait_keeps_the_record_that_it_saw(void **state) {
    const buffer x = buffer_of_one(TESS_F32, 0);
    ALL_OK(tess_stream_sync(test_stream()));
    tess_stream *slow = new_stream();
    tess_stream *idle = new_stream();
    tess_event *event = new_event();
    enqueue_nap(slow, 10);
    EXPECT_OK(tess_op_fill(slow, x.data, TESS_F32, 1, 7));
    enqueue_nap(test_stream(), 1);
    hand_over(event, slow, test_stream());
    EXPECT_OK(tess_event_record(event, idle));
    tess_event_release(&event);
    EXPECT_BUFFER(&x, (double[]){7}, 0, 0);
    tess_stream_release(&slow);
    tess_stream_release(&idle);
}

static bool is_reached(tess_event *event) {
    bool reached = false;
    EXPECT_OK(tess_event_query(event, &reached));
    return reached;
}

void events_outlive_their_stream(void **state) {
    tess_event *event = new_event();
    EXPECT(is_reached(event));
    EXPECT_OK(tess_event_sync(event));
    EXPECT_OK(tess_stream_wait(test_stream(), event));

    history seen = {0};
    tess_stream *side = new_stream();
    enqueue_nap(side, 5);
    EXPECT_OK(tess_stream_enqueue(side, take_step, &(step_args){&seen}, sizeof(step_args)));
    EXPECT_OK(tess_event_record(event, side));
    EXPECT_OK(tess_event_sync(event));
    EXPECT(seen.next == 1 && is_reached(event));

    tess_stream_release(&side);
    side = new_stream();
    EXPECT(is_reached(event));
    EXPECT_OK(tess_stream_wait(side, event));
    EXPECT_OK(tess_stream_sync(side));
    tess_stream_release(&side);
    tess_event_release(&event);
}

void timed_events_measure_the_work_between_them(void **state) {
    tess_event *start, *end;
    ALL_OK(tess_event_create_timed(test_context(), &start));
    ALL_OK(tess_event_create_timed(test_context(), &end));
    const double before = tess_clock_seconds();
    EXPECT_OK(tess_event_record(start, test_stream()));
    enqueue_nap(test_stream(), 10);
    EXPECT_OK(tess_event_record(end, test_stream()));
    EXPECT_OK(tess_event_sync(end));
    double seconds = 0;
    EXPECT_OK(test_context()->backend->streams->event_seconds(start, end, &seconds));
    EXPECT_THAT(seconds > 0.009 && seconds < tess_clock_seconds() - before + 0.001, "%g s",
                seconds);

    enqueue_nap(test_stream(), 2);
    EXPECT_OK(tess_event_record(end, test_stream()));
    tess_event_release(&start);
    tess_event_release(&end);
}

static tess_status refuse(const void *args) {
    return tess_error_set(TESS_ERR_IO, "the kernel gave up");
}

void a_failing_function_fails_the_context(void **state) {
    tess_context *context;
    const tess_context_opts opts = TESS_CONTEXT_OPTS(.device = test_device());
    ALL_OK(test_size() == 1 ? tess_context_create(&opts, &context)
                            : tess_context_create_on_comm(MPI_COMM_SELF, &opts, &context));
    tess_stream *stream = tess_context_stream(context);
    history seen = {0};
    /* Either call may report the failure already. */
    (void)tess_stream_enqueue(stream, refuse, NULL, 0);
    (void)tess_stream_enqueue(stream, take_step, &(step_args){&seen}, sizeof(step_args));
    EXPECT_ERROR(tess_stream_sync(stream), TESS_ERR_IO, "the kernel gave up");
    EXPECT_ERROR(tess_context_destroy(&context), TESS_ERR_IO, "the kernel gave up");
    EXPECT(seen.next == 0);
}
