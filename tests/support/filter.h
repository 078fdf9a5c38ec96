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

#include <cmocka.h>

/* Runs the picked tests and returns how many failed, or 1 if the filter picks none. `picked`
 * receives their number. */
static inline int test_run_picked(const char *name, const struct CMUnitTest *tests, size_t count,
                                  size_t *picked) {
    const char *filter = getenv("TESSERA_TEST_FILTER");
    struct CMUnitTest *list = calloc(count, sizeof *list);
    if (!list) abort();
    *picked = 0;
    for (size_t i = 0; i < count; i++) {
        if (!filter || fnmatch(filter, tests[i].name, 0) == 0) list[(*picked)++] = tests[i];
    }
    if (*picked == 0) fprintf(stderr, "TESSERA_TEST_FILTER matches no test of %s\n", name);
    const int failed = *picked ? _cmocka_run_group_tests(name, list, *picked, NULL, NULL) : 1;
    free(list);
    return failed;
}

#endif
