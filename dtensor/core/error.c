/* Statuses and the per-thread error message. */
#include "dtensor/core/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define STRINGIFY(x) #x
#define VERSION_TEXT(a, b, c) STRINGIFY(a) "." STRINGIFY(b) "." STRINGIFY(c)

static _Thread_local tess_failure latest = {.rank = -1};
static _Thread_local int32_t thread_rank = -1;

const char *tess_version(void) {
    return VERSION_TEXT(TESS_VERSION_MAJOR, TESS_VERSION_MINOR, TESS_VERSION_PATCH);
}

const char *tess_status_name(tess_status status) {
    static const char *const names[] = {
        [TESS_OK] = "ok",
        [TESS_ERR_ARGUMENT] = "bad argument",
        [TESS_ERR_STATE] = "call out of order",
        [TESS_ERR_MEMORY] = "out of memory",
        [TESS_ERR_UNSUPPORTED] = "unsupported",
        [TESS_ERR_NOT_FOUND] = "not found",
        [TESS_ERR_EXISTS] = "already exists",
        [TESS_ERR_IO] = "input/output error",
        [TESS_ERR_CORRUPT] = "damaged file",
        [TESS_ERR_MISMATCH] = "mismatch",
        [TESS_ERR_DEVICE] = "device error",
        [TESS_ERR_TRANSPORT] = "communication error",
        [TESS_ERR_TIMEOUT] = "timed out",
    };
    return (size_t)status < TESS_COUNT_OF(names) ? names[status] : "unknown status";
}

const char *tess_error_message(void) {
    static _Thread_local char message[sizeof latest.text + 64];
    if (latest.rank < 0) {
        snprintf(message, sizeof message, "%s", latest.text);
    } else if (latest.others == 0) {
        snprintf(message, sizeof message, "rank %d: %s", latest.rank, latest.text);
    } else {
        snprintf(message, sizeof message, "rank %d (and %d more): %s", latest.rank, latest.others,
                 latest.text);
    }
    return message;
}

tess_status tess_error_set(tess_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(latest.text, sizeof latest.text, format, arguments);
    va_end(arguments);
    latest.rank = thread_rank;
    latest.others = 0;
    return status;
}

tess_status tess_error_wrap(tess_status status, const char *format, ...) {
    if (status == TESS_OK) return status;
    char prefix[sizeof latest.text / 2];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(prefix, sizeof prefix, format, arguments);
    va_end(arguments);
    const tess_failure cause = latest;
    snprintf(latest.text, sizeof latest.text, "%s: %s", prefix, cause.text);
    return status;
}

void tess_failure_capture(tess_failure *failure, tess_status status) {
    *failure = latest;
    failure->status = status;
}

tess_status tess_failure_raise(const tess_failure *failure) {
    if (failure->status != TESS_OK) latest = *failure;
    return failure->status;
}

void tess_error_set_rank(int32_t rank) {
    thread_rank = rank;
}
