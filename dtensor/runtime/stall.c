/* Finding the rank behind a time-out, which need not be the one that was waited for.
 *
 * The first rank to time out calls the roll. Every rank that is in a long wait hears that, gives up
 * too, and answers all the others. Whoever stays silent is waiting for nobody, and so has stalled.
 * A healthy job sends nothing, and a stalled rank has to do nothing. */
#include "dtensor/runtime/parts.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define LISTEN_AFTER_SECONDS 0.1
#define LONGEST_CALL_SECONDS 5.0
#define NAP_NANOSECONDS 2000000
#define MOST_NAMED 4

/* A rank that stalled with a message under way answers too, but its computation is not held up. */
enum { SILENT, IN_BACKGROUND, HELD_UP };

/* Streams wait on threads of their own, so this needs an MPI that any thread may call. */
static bool has_roll(const tess_context *context) {
    return context->roll.members && context->control.connected && context->mpi_threads;
}

static bool has_mail(const tess_context *context, MPI_Status *from) {
    int found = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, TESS_TAG_ROLL, tess_control_comm(&context->control), &found, from);
    return found;
}

bool tess_wait_is_over(tess_context *context, double waited_seconds) {
    if (waited_seconds > context->opts.timeout_seconds) return true;
    return waited_seconds > LISTEN_AFTER_SECONDS && has_roll(context) &&
           (atomic_load(&context->roll.called) || has_mail(context, MPI_STATUS_IGNORE));
}

/* Nobody waits for these sends, since some will never be received. */
static void tell(const tess_control *job, int32_t rank, uint8_t note) {
    static const uint8_t notes[] = {SILENT, IN_BACKGROUND, HELD_UP};
    MPI_Request request;
    if (rank != job->rank && MPI_Isend(&notes[note], 1, MPI_BYTE, rank, TESS_TAG_ROLL,
                                       tess_control_comm(job), &request) == MPI_SUCCESS)
        MPI_Request_free(&request);
}

/* Returns the lowest answer of any rank so far. SILENT tells this rank that it answered too late.
 */
static uint8_t read_mail(tess_context *context) {
    const tess_control *job = &context->control;
    tess_roll_member *members = context->roll.members;
    uint8_t note, lowest = HELD_UP;
    for (MPI_Status from; has_mail(context, &from);) {
        if (MPI_Recv(&note, 1, MPI_BYTE, from.MPI_SOURCE, TESS_TAG_ROLL, tess_control_comm(job),
                     MPI_STATUS_IGNORE) != MPI_SUCCESS)
            break;
        members[note == SILENT ? job->rank : from.MPI_SOURCE].answer = note;
    }
    for (int32_t rank = 0; rank < job->size; rank++)
        lowest = (uint8_t)tess_min(lowest, members[rank].answer);
    return lowest;
}

static uint8_t call_roll(tess_context *context) {
    const tess_control *job = &context->control;
    tess_roll *roll = &context->roll;
    const double limit = fmin(context->opts.timeout_seconds / 2, LONGEST_CALL_SECONDS);
    atomic_store(&roll->called, true);
    uint8_t lowest = SILENT, told = SILENT;
    for (tess_stopwatch watch = {0}; lowest < HELD_UP && tess_stopwatch_read(&watch, 0) < limit;) {
        const uint8_t own = atomic_load(&roll->held_up) > 0 ? HELD_UP : IN_BACKGROUND;
        if (own > told) {
            told = roll->members[job->rank].answer = own;
            for (int32_t rank = 0; rank < job->size; rank++) tell(job, rank, own);
        }
        nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
        lowest = read_mail(context);
    }
    for (int32_t rank = 0; rank < job->size; rank++)
        if (roll->members[rank].answer == SILENT) tell(job, rank, SILENT);
    return lowest;
}

TESS_PRINTF(2) static void append(tess_failure *failure, const char *format, ...) {
    const size_t used = strlen(failure->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure->text + used, sizeof failure->text - used, format, arguments);
    va_end(arguments);
}

static void blame(const tess_context *context, uint8_t lowest, tess_failure *failure) {
    if (lowest == HELD_UP) {
        append(failure,
               "; all ranks are waiting: their calls differ, one came late or a link is down");
        return;
    }
    int32_t count = 0;
    for (int32_t rank = 0; rank < context->control.size; rank++) {
        const tess_roll_member *member = &context->roll.members[rank];
        if (member->answer != lowest || ++count > MOST_NAMED) continue;
        append(failure, "%s rank %d", count == 1 ? ";" : ",", rank);
        if (member->staged) append(failure, " (pipeline stage %d)", member->stage);
    }
    if (count > MOST_NAMED) append(failure, " and %d more", count - MOST_NAMED);
    append(failure, " %s%s stalled", count == 1 ? "has" : "have",
           lowest == SILENT ? "" : " probably");
}

tess_status tess_time_out(tess_context *context, bool held_up, tess_status status) {
    tess_failure failure;
    tess_failure_capture(&failure, status);
    atomic_fetch_add(&context->roll.held_up, held_up);
    pthread_mutex_lock(&context->roll.lock);
    if (has_roll(context) && !tess_context_failed(context))
        blame(context, call_roll(context), &failure);
    status = tess_context_fail(context, tess_failure_raise(&failure));
    pthread_mutex_unlock(&context->roll.lock);
    return status;
}

void tess_roll_set_stage(tess_context *context, int32_t rank, int32_t stage) {
    pthread_mutex_lock(&context->roll.lock);
    context->roll.members[rank] = (tess_roll_member){.stage = stage, .staged = true};
    pthread_mutex_unlock(&context->roll.lock);
}
