#include "tests/support/allocation_faults.h"

#include "tests/support/harness.h"

/* Allocations to let through before one fails; negative for none. Stream threads are not counted.
 */
static _Thread_local int64_t countdown = -1;

static bool fails_now(void) {
    return countdown >= 0 && countdown-- == 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names
void *__real_calloc(size_t count, size_t bytes);
void *__wrap_calloc(size_t count, size_t bytes);
void *__real_realloc(void *pointer, size_t bytes);
void *__wrap_realloc(void *pointer, size_t bytes);

void *__wrap_calloc(size_t count, size_t bytes) {
    return fails_now() ? NULL : __real_calloc(count, bytes);
}

void *__wrap_realloc(void *pointer, size_t bytes) {
    return fails_now() ? NULL : __real_realloc(pointer, bytes);
}
// NOLINTEND(bugprone-reserved-identifier)

static int64_t bytes_held(void) {
    tess_stats stats = TESS_STATS;
    tess_context_stats(test_context(), &stats);
    return stats.device_bytes + stats.host_bytes;
}

void fail_each_allocation(tess_status (*attempt)(void *user), void *user) {
    /* The first run makes the groups and buffers that the context keeps. */
    ALL_OK(attempt(user));
    const int64_t held = bytes_held();
    for (int64_t n = 0;; n++) {
        countdown = test_rank() == test_size() - 1 ? n : INT64_MAX;
        const tess_status status = attempt(user);
        double injected = countdown < 0;
        countdown = -1;
        EXPECT_THAT(bytes_held() == held, "failing allocation %ld leaks memory", (long)n);
        EXPECT_OK(
            tess_group_host_all_reduce(tess_context_group(test_context()), &injected, 1, TESS_MAX));
        EXPECT_THAT(status == (injected > 0 ? TESS_ERR_MEMORY : TESS_OK),
                    "failing allocation %ld gives %s: %s", (long)n, tess_status_name(status),
                    tess_error_message());
        ALL_TRUE(injected > 0 || n > 0);
        if (injected == 0) return;
    }
}
