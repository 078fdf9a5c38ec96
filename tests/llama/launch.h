/* Runs tessera-llama as a user would, and reads what it printed.
 *
 * Each test starts in an empty working folder, but for links to the models of
 * tests/oracle/fixtures. Whatever the functions below return is freed when the test ends.
 * TESSERA_FIXTURES and TESSERA_MPIEXEC, as absolute paths, replace the folder and the launcher. */
#ifndef TESS_TESTS_LLAMA_LAUNCH_H
#define TESS_TESTS_LLAMA_LAUNCH_H

#include <jansson.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <tessera/base.h>

#include <cmocka.h>

typedef struct run {
    int ranks;
    pid_t launcher;
    const char *flags;
    int exit_code;         /* the same on every rank, or the test has failed */
    const char *out, *err; /* all that it printed */
    json_t *lines;         /* the lines of `out` that are JSON objects */
} run;

/* Starts `ranks` ranks. `flags` are separated by spaces. */
run start(int ranks, const char *flags);

/* Starts two ranks with different flags. */
run start_mixed(const char *flags, const char *other_flags);

/* Gives later runs the disk of bad_disk.c with this plan, or with NULL the real one. */
void use_bad_disk(const char *plan);

/* The path of the program. */
const char *trainer(void);

/* Waits until the run has printed `text` on either output. */
void await_output(const run *started, const char *text);

/* The process of the rank that was started last. */
pid_t last_rank(const run *started);

run finish(run r);

/* A whole run, which must succeed. It gets --json, and as many ranks as its flags ask for. */
run train(const char *format, ...) TESS_PRINTF(1);

/* Every rank must exit with `exit_code`, after one message in all that contains `text`. */
void expect_refusal(int ranks, int exit_code, const char *text, const char *flags);

/* The number called `key` in the run's line of step `step`. */
double figure(const run *r, int step, const char *key);

/* Steps `first` to `last` have the same loss within `tolerance`, and the same norm within ten times
 * that, relatively. A tolerance of 0 demands equal bits. */
void expect_same_steps(const run *found, const run *expected, int first, int last,
                       double tolerance);

const char *text_of(const char *format, ...) TESS_PRINTF(1);
void expect_contains(const char *text, const char *part);
json_t *read_json(const char *path);
char *read_file(const char *path, size_t *bytes);
void write_file(const char *path, const void *data, size_t bytes);
void write_text(const char *path, const char *text);
bool exists(const char *path);
int remove_folder(const char *path);

/* Makes `folder` the model `base`, with the fields of the JSON object `changes` in its config. */
void derive_model(const char *folder, const char *base, const char *changes, bool with_weights);

/* Runs the group of tests that argv names: `test_llama PROGRAM DEVICE GROUP`. */
typedef struct test_group {
    const char *name;
    const struct CMUnitTest *tests;
    size_t count;
} test_group;

#define TEST_GROUP(name, tests)                                                                    \
    { name, tests, sizeof(tests) / sizeof((tests)[0]) }
#define RUN_TEST(function) cmocka_unit_test_setup_teardown(function, enter_folder, leave_folder)

int run_group(int argc, char **argv, const test_group *groups, size_t count);
int enter_folder(void **state);
int leave_folder(void **state);

#endif
