/* TESSERA_TEST_FILTER=<glob> picks the tests that a program runs. */
#ifndef TESS_TESTS_SUPPORT_FILTER_H
#define TESS_TESTS_SUPPORT_FILTER_H

#include <fnmatch.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cmocka.h>

__attribute__((weak)) size_t test_picked_in_all_groups;

static inline void test_fail_if_none_picked(void) {
    if (test_picked_in_all_groups > 0) return;
    fputs("TESSERA_TEST_FILTER matches no test of this program\n", stderr);
    _exit(1);
}

/* Runs the picked tests and returns how many failed. `picked` receives their number. A program in
 * which the filter picks no test of any group fails as it exits. */
static inline int test_run_picked(const char *name, const struct CMUnitTest *tests, size_t count,
                                  size_t *picked) {
    const char *filter = getenv("TESSERA_TEST_FILTER");
    struct CMUnitTest *list = calloc(count, sizeof *list);
    if (!list) abort();
    *picked = 0;
    for (size_t i = 0; i < count; i++) {
        if (!filter || fnmatch(filter, tests[i].name, 0) == 0) list[(*picked)++] = tests[i];
    }
    test_picked_in_all_groups += *picked;
    if (*picked == 0) atexit(test_fail_if_none_picked);
    const int failed = *picked ? _cmocka_run_group_tests(name, list, *picked, NULL, NULL) : 0;
    free(list);
    return failed;
}

#endif
