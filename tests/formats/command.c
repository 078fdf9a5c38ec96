#include "tests/formats/command.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

run launch(const char *program, const char *arguments, int terminal) {
    char *argv[32] = {(char *)program}, *words = (char *)printed("%s", arguments);
    for (int i = 1; (argv[i] = strtok_r(i == 1 ? words : NULL, " ", &words)); i++) {
        if (argv[i][0] == '@') argv[i] = (char *)printed(FIXTURE("%s"), argv[i] + 1);
    }
    run r = {.output = memfd_create("output", MFD_CLOEXEC)};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, r.output, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, terminal < 0 ? r.output : terminal, STDERR_FILENO);
    assert_int_equal(posix_spawnp(&r.process, program, &actions, NULL, argv, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    return r;
}

run await(run r, int exit_code) {
    int status = 0;
    struct rusage usage;
    assert_int_equal(wait4(r.process, &status, 0, &usage), r.process);
    r.exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
    r.peak_bytes = usage.ru_maxrss * 1024;
    r.text = file_bytes(printed("/proc/self/fd/%d", r.output), NULL);
    close(r.output);
    if (r.exit_code != exit_code)
        fail_msg("exit status %d, not %d, after:\n%s", r.exit_code, exit_code, r.text);
    return r;
}

run expect_run(int exit_code, const char *arguments, const char *const *parts) {
    const run r = await(launch(TOOL, arguments, -1), exit_code);
    for (; *parts; parts++) {
        if (!strstr(r.text, *parts))
            fail_msg("`%s` did not print '%s' but:\n%s", arguments, *parts, r.text);
    }
    return r;
}
