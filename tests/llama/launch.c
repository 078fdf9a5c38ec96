#include "tests/llama/launch.h"

#include "tests/support/filter.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *program, *device, *bad_disk;
static char folder_path[PATH_MAX];
static pid_t running;

static struct {
    void *pointer;
    bool is_json;
} kept[1 << 18];
static size_t kept_count;

static void *keep(void *pointer, bool is_json) {
    if (!pointer || kept_count == sizeof kept / sizeof *kept) abort();
    kept[kept_count].pointer = pointer;
    kept[kept_count++].is_json = is_json;
    return pointer;
}

__attribute__((format(printf, 1, 0))) static char *format_text(const char *format, va_list args) {
    char *text = NULL;
    if (vasprintf(&text, format, args) < 0) abort();
    return keep(text, false);
}

const char *text_of(const char *format, ...) {
    va_list args;
    va_start(args, format);
    const char *text = format_text(format, args);
    va_end(args);
    return text;
}

void expect_contains(const char *text, const char *part) {
    if (!strstr(text, part)) fail_msg("\"%s\" is not in:\n%s", part, text);
}

static char *slurp(const char *path, size_t *bytes) {
    struct stat info = {0};
    FILE *file = fopen(path, "rb");
    if (!file || fstat(fileno(file), &info) != 0) fail_msg("cannot read %s", path);
    char *data = calloc(info.st_size + 1, 1);
    const size_t got = fread(data, 1, info.st_size, file);
    fclose(file);
    if (bytes) *bytes = got;
    return data;
}

char *read_file(const char *path, size_t *bytes) {
    return keep(slurp(path, bytes), false);
}

json_t *read_json(const char *path) {
    return keep(json_load_file(path, 0, NULL), true);
}

/* Replaces a link instead of writing through it, so no test can change a fixture. */
void write_file(const char *path, const void *data, size_t bytes) {
    unlink(path);
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

void write_text(const char *path, const char *text) {
    write_file(path, text, strlen(text));
}

bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

static const char *setting(const char *variable, const char *fallback) {
    const char *value = getenv(variable);
    return value && *value ? value : fallback;
}

static const char *fixtures(void) {
    return setting("TESSERA_FIXTURES", TESTS_DIR "/oracle/fixtures");
}

static void link_entries(const char *into, const char *from, bool with_weights) {
    DIR *listing = opendir(from);
    assert_non_null(listing);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *name = entry->d_name;
        if (name[0] == '.' || (!with_weights && strstr(name, "safetensors"))) continue;
        assert_int_equal(symlink(text_of("%s/%s", from, name), text_of("%s/%s", into, name)), 0);
    }
    closedir(listing);
}

void derive_model(const char *folder, const char *base, const char *changes, bool with_weights) {
    assert_int_equal(mkdir(folder, 0777), 0);
    link_entries(folder, text_of("%s/%s", fixtures(), base), with_weights);
    const char *path = text_of("%s/config.json", folder);
    json_t *config = read_json(path);
    assert_int_equal(json_object_update(config, keep(json_loads(changes, 0, NULL), true)), 0);
    write_text(path, keep(json_dumps(config, JSON_INDENT(2)), false));
}

const char *trainer(void) {
    return program;
}

void use_bad_disk(const char *plan) {
    bad_disk = plan;
}

/* Appends the part of a launcher's command that starts `ranks` ranks. */
static void add_ranks(const char **words, size_t *count, int ranks, const char *flags) {
    /* A launcher reports one exit status, so each rank is wrapped to leave its own, and its id. */
    static const char wrapper[] = "trap : USR1; sh -c 'echo $$ >>pids; exec \"$0\" \"$@\"' \"$0\" "
                                  "\"$@\"; echo $? >>exit-codes";
    const char *const first[] = {"-n", text_of("%d", ranks), "sh", "-c", wrapper};
    for (int i = 0; i < 5; i++) words[(*count)++] = first[i];
    if (bad_disk) {
        words[(*count)++] = "env";
        words[(*count)++] = "LD_PRELOAD=" BAD_DISK_LIBRARY;
        words[(*count)++] = "ASAN_OPTIONS=verify_asan_link_order=0";
        words[(*count)++] = text_of("BAD_DISK=%s", bad_disk);
    }
    words[(*count)++] = program;
    char *rest = keep(strdup(text_of("--device %s %s", device, flags)), false);
    for (const char *word; (word = strsep(&rest, " "));) {
        if (*word && *count < 127) words[(*count)++] = word;
    }
}

static run spawn(const char **words, int ranks, const char *flags) {
    words[0] = setting("TESSERA_MPIEXEC", MPIEXEC);
    const char *const *command = ranks == 1 ? words + 3 : words;
    const char *const outputs[] = {"pids", "exit-codes", "stdout", "stderr"};
    for (int i = 0; i < 4; i++) write_text(outputs[i], "");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "stdout", O_WRONLY, 0);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "stderr", O_WRONLY, 0);
    const int error = posix_spawnp(&running, command[0], &actions, NULL, (char **)command, environ);
    posix_spawn_file_actions_destroy(&actions);
    assert_int_equal(error, 0);
    return (run){.ranks = ranks, .launcher = running, .flags = flags};
}

run start(int ranks, const char *flags) {
    const char *words[128] = {0};
    add_ranks(words, &(size_t){1}, ranks, flags);
    return spawn(words, ranks, flags);
}

run start_mixed(const char *flags, const char *other_flags) {
    const char *words[144] = {0};
    size_t count = 1;
    add_ranks(words, &count, 1, flags);
    words[count++] = ":";
    add_ranks(words, &count, 1, other_flags);
    return spawn(words, 2, other_flags);
}

void await_output(const run *started, const char *text) {
    for (int tries = 0; tries < 6000; tries++, usleep(20000)) {
        char *out = slurp("stdout", NULL), *err = slurp("stderr", NULL);
        char *exited = slurp("exit-codes", NULL);
        const bool found = strstr(out, text) || strstr(err, text), over = *exited;
        free(out);
        free(err);
        free(exited);
        if (found) return;
        if (over) break;
    }
    fail_msg("%s never printed \"%s\":\n%s", started->flags, text, read_file("stderr", NULL));
}

pid_t last_rank(const run *started) {
    char *ids = read_file("pids", NULL);
    long id = 0;
    for (int rank = 0; rank < started->ranks; rank++) id = strtol(ids, &ids, 10);
    assert_true(id > 1);
    return (pid_t)id;
}

run finish(run r) {
    assert_int_equal(waitpid(r.launcher, NULL, 0), r.launcher);
    running = 0;
    r.out = read_file("stdout", NULL);
    r.err = read_file("stderr", NULL);
    char *codes = read_file("exit-codes", NULL);
    for (int rank = 0; rank < r.ranks; rank++) {
        const char *before = codes;
        const int code = (int)strtol(before, &codes, 10);
        if (codes == before || (rank > 0 && code != r.exit_code)) {
            fail_msg("the ranks of %s ended differently:\n%s", r.flags, r.err);
        }
        r.exit_code = code;
    }
    r.lines = keep(json_array(), true);
    for (const char *line = r.out; *line; line += strspn(line, "\n")) {
        const size_t length = strcspn(line, "\n");
        json_t *object = json_loadb(line, length, 0, NULL);
        if (object) json_array_append_new(r.lines, object);
        if (!object && strstr(r.flags, "--json")) fail_msg("not JSON: %s", line);
        line += length;
    }
    return r;
}

static int axis_size(const char *flags, const char *flag) {
    const char *at = strstr(flags, flag);
    return at ? (int)strtol(at + strlen(flag), NULL, 10) : 1;
}

run train(const char *format, ...) {
    va_list args;
    va_start(args, format);
    const char *flags = text_of("--json %s", format_text(format, args));
    va_end(args);
    static const char *const axes[] = {"--pp ", "--replicate ", "--dp ", "--cp ", "--tp "};
    int mesh = 1;
    for (size_t i = 0; i < sizeof axes / sizeof *axes; i++) mesh *= axis_size(flags, axes[i]);
    const run r = finish(start(strstr(flags, "--plan") ? 1 : mesh, flags));
    if (r.exit_code != 0) fail_msg("%s exited with %d:\n%s", flags, r.exit_code, r.err);
    return r;
}

void expect_refusal(int ranks, int exit_code, const char *text, const char *flags) {
    const run r = finish(start(ranks, flags));
    if (r.exit_code != exit_code) fail_msg("%s exited with %d:\n%s", flags, r.exit_code, r.err);
    expect_contains(r.err, text);
    if (strchr(r.err, '\n') != r.err + strlen(r.err) - 1) fail_msg("not one line:\n%s", r.err);
}

double figure(const run *r, int step, const char *key) {
    for (size_t i = 0; i < json_array_size(r->lines); i++) {
        const json_t *line = json_array_get(r->lines, i), *value = json_object_get(line, key);
        if (json_integer_value(json_object_get(line, "step")) == step && json_is_number(value)) {
            return json_number_value(value);
        }
    }
    fail_msg("%s has no %s at step %d:\n%s", r->flags, key, step, r->out);
    return NAN;
}

void expect_same_steps(const run *found, const run *expected, int first, int last,
                       double tolerance) {
    for (int step = first; step <= last; step++) {
        const double loss = figure(found, step, "loss"), norm = figure(found, step, "grad_norm");
        const double loss_there = figure(expected, step, "loss");
        const double norm_there = figure(expected, step, "grad_norm");
        if (fabs(loss - loss_there) > tolerance || fabs(norm / norm_there - 1) > 10 * tolerance) {
            fail_msg("step %d of %s: loss %.17g and norm %.9g, expected %.17g and %.9g", step,
                     found->flags, loss, norm, loss_there, norm_there);
        }
    }
}

int enter_folder(void **state) {
    snprintf(folder_path, sizeof folder_path, "%s/tessera-llama-XXXXXX", setting("TMPDIR", "/tmp"));
    if (!mkdtemp(folder_path) || chdir(folder_path) != 0) return -1;
    link_entries(".", fixtures(), true);
    return 0;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    return remove(path);
}

int remove_folder(const char *path) {
    return nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

int leave_folder(void **state) {
    bad_disk = NULL;
    if (running && waitpid(running, NULL, WNOHANG) == 0) {
        char *ids = read_file("pids", NULL);
        for (long id; (id = strtol(ids, &ids, 10)) > 1;) kill((pid_t)id, SIGKILL);
        waitpid(running, NULL, 0);
    }
    running = 0;
    for (; kept_count > 0; kept_count--) {
        if (kept[kept_count - 1].is_json) {
            json_decref(kept[kept_count - 1].pointer);
        } else {
            free(kept[kept_count - 1].pointer);
        }
    }
    return chdir("/") || remove_folder(folder_path);
}

int run_group(int argc, char **argv, const test_group *groups, size_t count) {
    /* Tests run side by side, where threads that spin would take each other's cores. */
    setenv("OMP_WAIT_POLICY", "passive", 0);
    for (size_t i = 0; argc == 4 && i < count; i++) {
        if (strcmp(argv[3], groups[i].name) != 0) continue;
        program = argv[1];
        device = argv[2];
        size_t picked = 0;
        return test_run_picked(argv[3], groups[i].tests, groups[i].count, &picked) != 0;
    }
    fprintf(stderr, "usage: %s /PATH/TO/tessera-llama cpu|cuda GROUP\n", argv[0]);
    return 2;
}
