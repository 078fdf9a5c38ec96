/* Feeds arbitrary bytes to each parser, for libFuzzer and for the tests that replay inputs/. */
#ifndef TESS_TESTS_FORMATS_FUZZ_TARGETS_H
#define TESS_TESTS_FORMATS_FUZZ_TARGETS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct fuzz_target {
    const char *name; /* also of its folder in inputs/ */
    /* Returns whether the input was accepted, and aborts if a rule is broken. Keeps its files in
     * the working folder, which no other target may use. */
    bool (*run)(const uint8_t *data, size_t bytes);
} fuzz_target;

/* Ends with a NULL name. */
extern const fuzz_target fuzz_targets[];

#endif
