/* Plain CMocka, for suites of one process that need no context. */
#ifndef TESS_TESTS_SUPPORT_OFFLINE_H
#define TESS_TESTS_SUPPORT_OFFLINE_H

#include "tests/support/filter.h"

#include <string.h>
#include <tessera/base.h>

/* So that every suite obeys the filter. Groups have no set-up of their own. */
#undef cmocka_run_group_tests
#define cmocka_run_group_tests(tests, no_setup, no_teardown)                                       \
    test_run_picked(#tests, tests, sizeof(tests) / sizeof *(tests), &(size_t){0})

#define assert_ok(call)                                                                            \
    do {                                                                                           \
        if ((call) != TESS_OK) fail_msg("%s: %s", #call, tess_error_message());                    \
    } while (0)

/* The call fails with `status` and a message that contains `text`. */
#define assert_error(call, status, text)                                                           \
    do {                                                                                           \
        assert_int_equal((call), (status));                                                        \
        if (!strstr(tess_error_message(), (text))) fail_msg("message: %s", tess_error_message());  \
    } while (0)

/* The next number in [0, limit) of a fixed pseudo-random sequence. */
static inline int64_t test_draw(uint64_t *seed, int64_t limit) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)((*seed >> 33) % (uint64_t)limit);
}

#endif
