/* Runs the `tessera` command as a user does. */
#ifndef TESS_TESTS_FORMATS_COMMAND_H
#define TESS_TESTS_FORMATS_COMMAND_H

#include "tests/formats/support.h"

#include <sys/types.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define SANITIZED true
#elif defined(__has_feature)
#define SANITIZED (__has_feature(address_sanitizer) || __has_feature(thread_sanitizer))
#else
#define SANITIZED false
#endif

typedef struct run {
    pid_t process;
    int output; /* receives standard output and, unless that goes to a terminal, standard error */
    int exit_code;
    int64_t peak_bytes;
    const char *text;
} run;

/* `arguments` are separated by spaces; one that starts with @ names a fixture. */
run launch(const char *program, const char *arguments, int terminal);
run await(run r, int exit_code);

/* Runs the tool, which must exit with `exit_code` and print each of the further arguments. */
#define TESSERA(exit_code, arguments, ...)                                                         \
    expect_run(exit_code, arguments, (const char *[]){__VA_ARGS__, NULL})
run expect_run(int exit_code, const char *arguments, const char *const *parts);

#endif
