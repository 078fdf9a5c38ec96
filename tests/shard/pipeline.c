/* Schedules, replayed by ranks that block in every exchange, and the cutting of stages. */
#include "tests/support/harness.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/pipeline.h>

enum { MOST = 16, MOST_INTERLEAVED = 4, MOST_HELD = 2 * MOST * MOST_INTERLEAVED };

/* Buffers and slots hold the name of the pass that is to read them, or 0. */
typedef struct rank {
    tess_schedule *schedule;
    int64_t next, clock, passes;
    int32_t buffers[MOST_HELD], slots[MOST_HELD];
} rank;

static int32_t name_of(const tess_action *a, int32_t stages_on) {
    const int32_t stage = a->stage + (a->gradient ? -stages_on : stages_on);
    return 1 + 2 * (stage * MOST + a->micro_batch) + a->gradient;
}

static void run_pass(rank *r, const tess_action *a, const tess_schedule_opts *o) {
    const int32_t last = o->ranks * o->interleave - 1;
    assert_int_equal(a->input < 0, a->stage == (a->gradient ? last : 0));
    assert_int_equal(a->output < 0, a->stage == (a->gradient ? 0 : last));
    assert_true(a->slot < r->schedule->slots && a->output < r->schedule->buffers);
    if (a->output >= 0) {
        assert_int_equal(r->buffers[a->output], 0);
        r->buffers[a->output] = name_of(a, 1);
    }
    if (a->input >= 0) {
        assert_int_equal(r->buffers[a->input], name_of(a, 0));
        r->buffers[a->input] = 0;
    }
    assert_int_equal(r->slots[a->slot], a->gradient ? name_of(a, 0) : 0);
    r->slots[a->slot] = a->gradient || o->forward_only ? 0 : name_of(a, 0) + 1;
    r->clock += 1 + a->gradient;
    r->passes++;
}

static const tess_action *ahead(const rank *r, int64_t places) {
    return tess_schedule_action(r->schedule, r->next + places);
}

/* Every message of this round must meet its counterpart in this round, in a pair's order. */
static void run_exchange(rank *ranks, int32_t count) {
    int64_t taken[MOST][MOST] = {{0}}, clocks[MOST];
    int32_t unmatched = 0;
    for (int32_t i = 0; i < count; i++) clocks[i] = ranks[i].clock;
    for (int32_t to = 0; to < count; to++) {
        for (const tess_action *a = ahead(&ranks[to], 0); a->kind != TESS_ACTION_EXCHANGE; a++) {
            unmatched += a->kind == TESS_ACTION_SEND ? 1 : -1;
            if (a->kind == TESS_ACTION_SEND) continue;
            rank *from = &ranks[a->peer];
            const tess_action *send = NULL;
            do {
                send = ahead(from, taken[a->peer][to]++);
                assert_int_not_equal(send->kind, TESS_ACTION_EXCHANGE);
            } while (send->kind != TESS_ACTION_SEND || send->peer != to);
            assert_true(a->input < ranks[to].schedule->buffers && !ranks[to].buffers[a->input]);
            assert_int_equal(from->buffers[send->output], name_of(send, 1));
            ranks[to].buffers[a->input] = from->buffers[send->output];
            const int64_t met = clocks[to] > clocks[a->peer] ? clocks[to] : clocks[a->peer];
            if (met > from->clock) from->clock = met;
            if (met > ranks[to].clock) ranks[to].clock = met;
        }
    }
    assert_int_equal(unmatched, 0);
    for (rank *r = ranks; r < ranks + count; r++) {
        for (; ahead(r, 0)->kind != TESS_ACTION_EXCHANGE; r->next++) {
            if (ahead(r, 0)->kind == TESS_ACTION_SEND) r->buffers[ahead(r, 0)->output] = 0;
        }
        r->next++;
    }
}

/* Returns the ticks until the last rank is done. */
static int64_t replay(tess_schedule_opts o) {
    static rank ranks[MOST];
    memset(ranks, 0, sizeof ranks);
    for (o.rank = 0; o.rank < o.ranks; o.rank++) {
        assert_int_equal(tess_schedule_create(&o, &ranks[o.rank].schedule), TESS_OK);
    }
    for (bool more = true; more;) {
        for (rank *r = ranks; r < ranks + o.ranks; r++) {
            for (; ahead(r, 0) && ahead(r, 0)->kind <= TESS_ACTION_BACKWARD; r->next++) {
                assert_int_equal(ahead(r, 0)->stage % o.ranks, r - ranks);
                run_pass(r, ahead(r, 0), &o);
            }
            assert_int_equal(!ahead(r, 0), !ahead(ranks, 0));
        }
        more = ahead(ranks, 0);
        if (more) run_exchange(ranks, o.ranks);
    }
    int64_t ticks = 0;
    for (rank *r = ranks; r < ranks + o.ranks; r++) {
        assert_int_equal(r->passes, (o.forward_only ? 1 : 2) * o.micro_batches * o.interleave);
        if (o.interleave == 1) assert_true(r->schedule->slots <= o.ranks - (r - ranks));
        if (r->clock > ticks) ticks = r->clock;
        tess_schedule_release(&r->schedule);
    }
    return ticks;
}

static void no_schedule_deadlocks_or_idles_beyond_its_theory(void **state) {
    for (int32_t p = 1; p <= MOST; p++) {
        for (int32_t m = 1; m <= MOST; m++) {
            for (int32_t v = 1; v <= (p > 1 ? MOST_INTERLEAVED : 1); v++) {
                const int64_t ticks = replay((tess_schedule_opts)TESS_SCHEDULE_OPTS(p, 0, m, v));
                if (v == 1 || m % p == 0) assert_int_equal(ticks, 3 * (m * v + p - 1));
                replay((tess_schedule_opts)TESS_SCHEDULE_OPTS(p, 0, m, v, .forward_only = 1));
            }
        }
    }
}

static void bad_schedules_are_refused(void **state) {
    const tess_schedule_opts cases[] = {TESS_SCHEDULE_OPTS(2, 2, 1), TESS_SCHEDULE_OPTS(2, 0, 0),
                                        TESS_SCHEDULE_OPTS(4, 0, INT32_MAX, INT32_MAX)};
    tess_schedule *schedule = NULL;
    for (int i = 0; i < 3; i++) {
        EXPECT_ERROR(tess_schedule_create(&cases[i], &schedule), TESS_ERR_ARGUMENT, "no schedule");
    }
    EXPECT_ERROR(
        tess_schedule_create(&(tess_schedule_opts)TESS_SCHEDULE_OPTS(1, 0, 1, 2), &schedule),
        TESS_ERR_ARGUMENT, "several ranks");
}

static void stages_are_balanced_by_cost(void **state) {
    /* An embedding, seven layers and a head that costs as much as three. */
    const double costs[] = {0, 1, 1, 1, 1, 1, 1, 1, 3};
    int32_t ends[9];
    EXPECT_OK(tess_pipeline_partition(costs, 9, 2, ends));
    EXPECT(ends[0] == 6 && ends[1] == 9);
    EXPECT_OK(tess_pipeline_partition(costs, 9, 8, ends));
    for (int i = 0; i < 8; i++) EXPECT(ends[i] == i + 2);
    /* The head alone bounds the dearest stage, and the rest is still spread evenly. */
    EXPECT_OK(tess_pipeline_partition((double[]){1, 1, 1, 1, 9}, 5, 3, ends));
    EXPECT(ends[0] == 2 && ends[1] == 4);
    EXPECT_ERROR(tess_pipeline_partition(costs, 9, 10, ends), TESS_ERR_ARGUMENT, "cannot fill");
    EXPECT_ERROR(tess_pipeline_partition((double[]){NAN}, 1, 1, ends), TESS_ERR_ARGUMENT, "nan");
}

int main(void) {
    const struct CMUnitTest tests[] = {RANK_TEST(no_schedule_deadlocks_or_idles_beyond_its_theory),
                                       RANK_TEST(bad_schedules_are_refused),
                                       RANK_TEST(stages_are_balanced_by_cost)};
    return RUN_RANK_TESTS(tests);
}
