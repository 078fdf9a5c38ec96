/* A soak of one series: 1,000 random mishaps, from the seed in TESSERA_TEST_SEED (default 1). The
 * test keeps its own family tree of checkpoints, from what each job resumed and left. */
#include "tests/llama/launch.h"

#include <errno.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <tessera/files.h>
#include <unistd.h>

enum { EVENTS = 1000, MAX_CHECKPOINTS = 1 << 14, MAX_ABANDONED = 12 };

typedef struct checkpoint {
    uint64_t id;
    int step;
    double lr;                 /* which tells the lines apart */
    struct checkpoint *parent; /* the nearest that the test saw */
    char path[64];             /* empty once it is gone */
    bool damaged, stalled, ruined;
} checkpoint;

static checkpoint all[MAX_CHECKPOINTS], *head;
static int count, keep; /* --keep of the latest job */
static unsigned short rng[3];
static struct { int jobs, resumes, fallbacks, killed, full, unread, deleted, moved; } tally;

static int draw(int choices) {
    return (int)(nrand48(rng) % choices);
}

static bool is_whole(const checkpoint *c) {
    return *c->path && !c->damaged;
}

static bool is_good(const checkpoint *c) {
    return is_whole(c) && !c->ruined;
}

static checkpoint *newest_whole(void) {
    checkpoint *c = head;
    while (c && !is_whole(c)) c = c->parent;
    return c;
}

/* How many in the head's line are newer than `older` and count for --keep; -1 if it is not in it.
 */
static int kept_after(const checkpoint *older) {
    int kept = 0;
    for (const checkpoint *c = head; c != older; c = c->parent) {
        if (!c) return -1;
        kept += is_whole(c) && !c->stalled;
    }
    return kept;
}

static int good_in_line(void) {
    int good = 0;
    for (const checkpoint *c = head; c; c = c->parent) good += is_good(c);
    return good;
}

/* The id of the checkpoint at `path` if it is whole, or else 0. */
static uint64_t identify(const char *path) {
    tess_reader *reader = NULL;
    bool whole = tess_reader_create(path, NULL, &reader) == TESS_OK;
    const tess_stored_tensor *t;
    for (int64_t i = 0; whole && (t = tess_reader_tensor(reader, i)); i++) {
        whole = tess_reader_verify(reader, t->name) == TESS_OK;
    }
    const uint64_t id = whole ? tess_reader_info(reader)->id : 0;
    tess_reader_release(&reader);
    return id;
}

static int by_step(const void *a, const void *b) {
    return ((const checkpoint *)a)->step - ((const checkpoint *)b)->step;
}

/* Enters what a job that started from `from` has left, and checks what it has removed. */
static void survey(checkpoint *from, double lr) {
    static bool seen[MAX_CHECKPOINTS];
    const int known = count;
    glob_t paths = {0};
    memset(seen, 0, sizeof seen);
    (void)glob("run/step-*", 0, NULL, &paths);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        const char *path = paths.gl_pathv[i];
        const uint64_t id = identify(path);
        if (!id) continue;
        checkpoint *c = all;
        while (c < all + count && c->id != id) c++;
        if (c == all + count) {
            assert_true(++count < MAX_CHECKPOINTS);
            *c = (checkpoint){id, (int)strtol(strchr(path, '-') + 1, NULL, 10), lr};
        }
        tally.moved += *c->path && strcmp(c->path, path) != 0;
        snprintf(c->path, sizeof c->path, "%s", path);
        seen[c - all] = true;
    }
    globfree(&paths);
    qsort(all + known, count - known, sizeof *all, by_step);
    for (checkpoint *c = all + known; c < all + count; c++) {
        c->parent = c == all + known ? from : c - 1;
        c->ruined = lr > 1;
        c->stalled = c->ruined && from && c->step > from->step + 1;
        head = c;
    }
    for (checkpoint *c = all; c < all + known; c++) {
        if (seen[c - all] || !is_whole(c)) continue;
        if (kept_after(c) < keep) fail_msg("%s is lost, with %d after it", c->path, kept_after(c));
        *c->path = 0;
        tally.deleted++;
    }
    assert_true(good_in_line() > 0);
}

/* Starts a job from `from`: by name and with a new rate, or with an `lr` of 0 automatically. */
static run launch(int ranks, const checkpoint *from, double lr, int steps, const char *more) {
    tally.jobs++;
    keep = 1 + draw(3);
    return start(
        ranks,
        text_of("--json --model scant --data scant/tokens.bin --stored-settings "
                "--save run --keep %d --save-every %d --dp %d --steps %d %s %s",
                keep, 1 + draw(3), ranks, from->step + steps,
                lr > 0 ? text_of("--resume %s --lr %.9g", from->path, lr) : "--resume auto", more));
}

static run conclude(run r, checkpoint *from, double lr) {
    r = finish(r);
    use_bad_disk(NULL);
    if (strstr(r.err, "resumed from")) {
        expect_contains(r.err, text_of("resumed from %s at step %d\n", from->path, from->step));
        tally.resumes++;
        tally.fallbacks += lr == 0 && from != head;
        if (lr == 0 && from != head) expect_contains(r.err, "passing over");
    }
    if (lr == 0) lr = from->lr;
    if (json_array_size(r.lines)) assert_true(figure(&r, from->step + 1, "lr") == lr);
    survey(from, lr);
    return r;
}

static void expect_exit(const run *r, int exit_code, const char *text) {
    if (r->exit_code != exit_code)
        fail_msg("%s exited with %d:\n%s", r->flags, r->exit_code, r->err);
    expect_contains(r->err, text);
}

static checkpoint *pick_good(void) {
    for (;;) {
        checkpoint *c = &all[draw(count)];
        if (is_good(c)) return c;
    }
}

static double new_rate(void) {
    return strtod(text_of("%de-9", 1000 + tally.jobs), NULL);
}

/* One in four of the jobs that meet a fault is a roll-back too. */
static run job_with(const char *fault) {
    const double lr = draw(4) ? 0 : new_rate();
    checkpoint *from = lr > 0 ? pick_good() : newest_whole();
    use_bad_disk(fault);
    return conclude(launch(1, from, lr, 2 + draw(6), ""), from, lr);
}

static void kill_it(void) {
    const run r = job_with(text_of("kill %d", draw(60)));
    tally.killed += r.exit_code != 0;
    if (r.exit_code) expect_exit(&r, 128 + SIGKILL, "");
}

static void fill_the_disk(void) {
    const run r = job_with(text_of("full %d", draw(60)));
    tally.full += r.exit_code != 0;
    if (r.exit_code) expect_exit(&r, 1, strerror(ENOSPC));
}

static void fail_reads(void) {
    const int call = draw(2) ? draw(40) : draw(900), times = (int[]){2, 7, 1000000}[draw(3)];
    const run r = job_with(text_of("read %d %d %d", call, times, EIO));
    tally.unread += r.exit_code != 0;
    if (r.exit_code) expect_exit(&r, times > 2, strerror(EIO));
}

static void go_on(checkpoint *from, double lr) {
    const int ranks = draw(10) ? 1 : 2;
    use_bad_disk("");
    const run r = conclude(launch(ranks, from, lr, 1 + draw(6), ""), from, lr);
    expect_exit(&r, 0, "resumed from");
}

static void roll_back(void) {
    go_on(pick_good(), new_rate());
}

static void damage(void) {
    while (good_in_line() < 2) go_on(newest_whole(), 0);
    checkpoint *c = draw(2) ? newest_whole() : pick_good();
    glob_t shards;
    assert_int_equal(glob(text_of("%s/shard-*", c->path), 0, NULL, &shards), 0);
    const char *path = text_of("%s", shards.gl_pathv[0]);
    globfree(&shards);
    if (draw(3) == 0) path = text_of("%s/index.h5", c->path);
    size_t bytes;
    char *data = read_file(path, &bytes);
    const int how = draw(4);
    if (how < 2) data[how && strstr(path, "shard-") ? bytes - 1 : (size_t)draw(512)] ^= 1;
    write_file(path, data, how == 2 ? (size_t)draw((int)bytes) : bytes);
    if (how == 3) assert_int_equal(unlink(path), 0);
    c->damaged = identify(c->path) == 0;
    if (draw(2)) go_on(newest_whole(), 0);
}

static void diverge(void) {
    checkpoint *from = newest_whole();
    use_bad_disk("");
    const run r = conclude(launch(1, from, 1e39, 99, "--max-skipped 7"), from, 1e39);
    /* The weights of `from` have made an update, and those of the next step have not. */
    expect_exit(&r, 1, text_of("go back with --resume %s\n", from->path));
    go_on(from, new_rate());
}

static void start_a_second_job(void) {
    checkpoint *from = newest_whole();
    use_bad_disk("");
    const run first = launch(1, from, 0, 1000000, "");
    await_output(&first, "\"loss\"");
    const pid_t holder = last_rank(&first);
    assert_int_equal(chdir("second"), 0);
    const run second = finish(start(1, "--model ../scant --data ../scant/tokens.bin --save ../run "
                                       "--seq 7 --keep 1 --resume auto"));
    assert_true(chdir("..") == 0 && kill(holder, draw(2) ? SIGKILL : SIGTERM) == 0);
    conclude(first, from, 0);
    expect_exit(&second, 1, "another job is saving");
}

/* As a user would, now and then. */
static void clear_abandoned(void) {
    int abandoned = 0;
    for (const checkpoint *c = all; c < all + count; c++)
        abandoned += *c->path && kept_after(c) < 0;
    for (checkpoint *c = all; abandoned > MAX_ABANDONED && c < all + count; c++) {
        if (!*c->path || kept_after(c) >= 0) continue;
        /* The path of a damaged one may have been taken since. */
        if (!c->damaged || !identify(c->path)) (void)remove_folder(c->path);
        *c->path = 0;
    }
}

static void no_mishap_loses_a_run(void **state) {
    static const struct {
        const char *name;
        void (*happen)(void);
    } kinds[] = {{"kills", kill_it},
                 {"roll-backs", roll_back},
                 {"damages", damage},
                 {"full disks", fill_the_disk},
                 {"I/O errors", fail_reads},
                 {"divergences", diverge},
                 {"second jobs", start_a_second_job}};
    const char *seed = getenv("TESSERA_TEST_SEED");
    rng[1] = seed ? (unsigned short)strtol(seed, NULL, 10) : 1;
    setenv("TESSERA_THREADS", "1", 1);
    assert_int_equal(mkdir("second", 0777), 0);
    train("--model scant --data scant/tokens.bin --batch 2 --seq 7 --steps 1 --save run");
    survey(NULL, 1e-3);
    int happened[7] = {0};
    for (int event = 0; event < EVENTS; event++) {
        const int kind = draw(7);
        kinds[kind].happen();
        happened[kind]++;
        clear_abandoned();
    }
    go_on(newest_whole(), 0);
    for (int kind = 0; kind < 7; kind++) printf("%d %s, ", happened[kind], kinds[kind].name);
    printf("in %d jobs\n%d died, %d met the full disk, %d stopped on a read error\n"
           "%d right resumes, %d of them past damage; %d checkpoints deleted and %d renamed\n",
           tally.jobs, tally.killed, tally.full, tally.unread, tally.resumes, tally.fallbacks,
           tally.deleted, tally.moved);
    assert_true(tally.killed && tally.full && tally.unread && tally.fallbacks && tally.moved);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {RUN_TEST(no_mishap_loses_a_run)};
    return run_group(argc, argv, &(test_group)TEST_GROUP("soak", tests), 1);
}
