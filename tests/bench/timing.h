/* What the back end's benchmarks share: options, failures and medians. */
#ifndef TESS_TESTS_BENCH_TIMING_H
#define TESS_TESTS_BENCH_TIMING_H

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/context.h>

#define MOST_REPEATS 1001

/* Prints one line of results, and frees them. */
static inline void print_json(json_t *results) {
    if (json_dumpf(results, stdout, JSON_REAL_PRECISION(6)) != 0 || putchar('\n') == EOF) exit(1);
    json_decref(results);
}

/* A whole number from 1 to `most`. */
typedef struct option {
    const char *name;
    int64_t *value, most;
} option;

static inline void parse_options(int argc, char **argv, const option *options, size_t count) {
    for (int i = 1; i < argc; i += 2) {
        const option *o = options;
        while (o < options + count && strcmp(o->name, argv[i]) != 0) o++;
        char *end = NULL;
        const int64_t value = i + 1 < argc ? strtoll(argv[i + 1], &end, 10) : 0;
        if (o < options + count && end && !*end && value >= 1 && value <= o->most) {
            *o->value = value;
            continue;
        }
        fprintf(stderr, "usage: %s", argv[0]);
        for (o = options; o < options + count; o++) {
            fprintf(stderr, " [%s 1..%lld]", o->name, (long long)o->most);
        }
        fputc('\n', stderr);
        exit(2);
    }
}

static inline void must(tess_status status) {
    if (status == TESS_OK) return;
    fprintf(stderr, "%s\n", tess_error_message());
    exit(1);
}

static inline int by_value(const void *a, const void *b) {
    const double x = *(const double *)a;
    const double y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Sorts `values`. */
static inline double median(double *values, int64_t count) {
    qsort(values, (size_t)count, sizeof *values, by_value);
    return values[count / 2];
}

#endif
