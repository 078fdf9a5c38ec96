/* CMocka across ranks.
 *
 * A CMocka assertion jumps out on one rank and strands the others. The ALL_ macros therefore share
 * their verdict first: every rank must reach them together, and all pass or all fail. EXPECT notes
 * a local failure and goes on; the next ALL_ macro, or the end of the test, fails on every rank.
 *
 *     static void gathers_rows(void **state) { ...test_context()... }
 *     int main(void) {
 *         const struct CMUnitTest tests[] = {RANK_TEST(gathers_rows)};
 *         return RUN_RANK_TESTS(tests);
 *     }
 *
 * TESSERA_TEST_DEVICE=cuda runs a suite on the CUDA back end, and TESSERA_TEST_FILTER=<glob> picks
 * tests. A run that picks none fails, and one that skips them all exits with 77. */
#ifndef TESS_TESTS_SUPPORT_HARNESS_H
#define TESS_TESTS_SUPPORT_HARNESS_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <tessera/mesh.h>
#include <tessera/ops.h>

#include <cmocka.h>

/* The suite's context, its compute stream and the caller's place in it. */
tess_context *test_context(void);
tess_stream *test_stream(void);
int32_t test_rank(void);
int32_t test_size(void);
tess_device test_device(void);

#define RANK_TEST(function) cmocka_unit_test_teardown(function, test_teardown)
#define RUN_RANK_TESTS(tests) test_run(__FILE__, tests, sizeof(tests) / sizeof((tests)[0]))

/* Skips the test unless `condition` holds for `ranks`, the size of the job. Fails it instead if
 * CTest would skip it at every size that it has for this suite and back end. */
#define NEED_RANKS_THAT(condition)                                                                 \
    do {                                                                                           \
        uint32_t fitting = 0;                                                                      \
        for (int32_t ranks = 1; ranks < 32; ranks++) fitting |= (uint32_t)(condition) << ranks;    \
        test_need_size(fitting, __FILE__, __LINE__);                                               \
    } while (0)
#define NEED_RANKS(count) NEED_RANKS_THAT(ranks == (count))
#define NEED_CPU() (test_device() == TESS_DEVICE_CPU ? (void)0 : test_skip(__FILE__, __LINE__))

#define EXPECT(condition) test_expect((condition), __FILE__, __LINE__, "%s", #condition)
#define EXPECT_THAT(condition, ...) test_expect((condition), __FILE__, __LINE__, __VA_ARGS__)
#define EXPECT_OK(call) test_expect_status((call), TESS_OK, NULL, __FILE__, __LINE__, #call)
/* The call fails with `status` and a message that contains `text`. */
#define EXPECT_ERROR(call, status, text)                                                           \
    test_expect_status((call), (status), (text), __FILE__, __LINE__, #call)
#define EXPECT_NEAR(found, expected, tolerance)                                                    \
    test_expect_near((found), (expected), (tolerance), __FILE__, __LINE__, #found)

#define ALL_PASSED(here) ((here) ? test_share_verdict(__FILE__, __LINE__) : test_fail_all())
#define ALL_TRUE(condition) ALL_PASSED(EXPECT(condition))
#define ALL_OK(call) ALL_PASSED(EXPECT_OK(call))
#define ALL_ERROR(call, status, text) ALL_PASSED(EXPECT_ERROR(call, status, text))

/* The results below are freed when the test ends. A failure of these calls ends the job. */

/* Zeroed host memory. */
void *test_host(size_t bytes);
/* Device memory holding a copy of `host`, or NaN bytes if that is NULL. */
void *test_to_device(const void *host, size_t bytes);
/* A host copy of device memory, once the compute stream has got there. */
void *test_to_host(const void *device, size_t bytes);
/* A "dp" x "tp" mesh of all ranks. Collective. */
tess_mesh *test_mesh(int64_t dp, int64_t tp);
/* The path of `name` in a folder that all ranks share and that starts empty. The first call in a
 * test is collective. */
const char *test_path(const char *name);

/* The machinery behind the macros. */
int test_run(const char *name, const struct CMUnitTest *tests, size_t count);
int test_teardown(void **state);
bool test_expect(bool passed, const char *file, int line, const char *format, ...) TESS_PRINTF(4);
bool test_expect_status(tess_status found, tess_status expected, const char *text, const char *file,
                        int line, const char *call);
bool test_expect_near(double found, double expected, double tolerance, const char *file, int line,
                      const char *what);
void test_share_verdict(const char *file, int line);
void test_need_size(uint32_t fitting, const char *file, int line);
__attribute__((noreturn)) void test_fail_all(void);
__attribute__((noreturn)) void test_skip(const char *file, int line);

#endif
