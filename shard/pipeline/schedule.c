/* Every rank's order of passes is fixed by 1F1B. A simulation of all ranks, in which forward takes
 * one tick and backward two, places each message at a tick when both its ranks are between passes.
 * So the exchanges have one order on all ranks, which rules out deadlock. */
#include "dtensor/core/util.h"

#include <stdlib.h>
#include <tessera/pipeline.h>

enum { MOST_PASSES = 1 << 24 };

typedef struct pass {
    int32_t stage, micro_batch;
    bool backward;
} pass;

/* What becomes of a pass's input. Buffers and slots are numbered on the schedule's rank alone. */
typedef struct pass_state {
    bool arrived;
    int32_t sent_from, received_in, slot;
} pass_state;

/* Numbers that are handed out, the lowest first, and given back. */
typedef struct pool {
    bool *taken;
    size_t capacity;
    int32_t count;
} pool;

typedef struct schedule {
    tess_schedule public; /* first */
    tess_action *actions;
    size_t capacity;
    int64_t count;
} schedule;

typedef struct simulation {
    tess_schedule_opts o;
    schedule *out;
    pass_state *passes;
    struct {
        int64_t done, busy_until;
    } * ranks;
    pass *waiting; /* the passes whose input is written or being written, but not sent */
    size_t waiting_capacity;
    int64_t waiting_count, now;
    pool slots, buffers;
} simulation;

static tess_status take(pool *p, int32_t *number) {
    for (*number = 0; *number < p->count && p->taken[*number];) ++*number;
    if (*number == p->count) TESS_TRY(TESS_RESERVE(p->taken, p->capacity, p->count + 1));
    p->count = (int32_t)tess_max(p->count, *number + 1);
    p->taken[*number] = true;
    return TESS_OK;
}

static tess_status emit(simulation *s, tess_action_kind kind, pass p, tess_action action) {
    schedule *out = s->out;
    TESS_TRY(TESS_RESERVE(out->actions, out->capacity, out->count + 1));
    action.struct_size = sizeof action;
    action.kind = kind;
    action.stage = p.stage;
    action.micro_batch = p.micro_batch;
    action.gradient = p.backward;
    out->actions[out->count++] = action;
    return TESS_OK;
}

static pass_state *state_of(const simulation *s, pass p) {
    return &s->passes[2 * ((int64_t)p.stage * s->o.micro_batches + p.micro_batch) + p.backward];
}

/* The pass before (-1) or after (1) this one in its direction. */
static pass neighbour(pass p, int32_t step) {
    p.stage += p.backward ? -step : step;
    return p;
}

static bool exists(const simulation *s, pass p) {
    return p.stage >= 0 && p.stage < s->o.ranks * s->o.interleave;
}

/* Micro-batches go in rounds of at least one for each rank, each round through all of a rank's
 * stages. */
static pass pass_number(const tess_schedule_opts *o, int32_t rank, int64_t number) {
    const int64_t v = o->interleave, m = o->micro_batches, total = m * v;
    const int64_t rounds = v > 1 ? tess_max(1, m / o->ranks) : 1, size = m / rounds;
    const int64_t longer = m % rounds, behind = o->ranks - 1 - rank;
    const int64_t lead = (v - 1) * (size + (longer > 0)) + (v > 1 ? 2 : 1) * behind;
    const int64_t warm_up = o->forward_only ? total : tess_min(total, lead);
    bool backward = false;
    if (number >= 2 * total - warm_up) {
        backward = true;
        number -= total;
    } else if (number >= warm_up) {
        backward = (number - warm_up) % 2;
        number = (number - warm_up) / 2 + (backward ? 0 : warm_up);
    }
    const int64_t early = longer * (size + 1);
    const int64_t start = number < early * v ? 0 : early, length = size + (number < early * v);
    const int64_t within = (number - start * v) % (length * v), chunk = within / length;
    const int64_t micro_batch = (number - within) / v + within % length;
    return (pass){(int32_t)((backward ? v - 1 - chunk : chunk) * o->ranks + rank),
                  (int32_t)micro_batch, backward};
}

static bool is_free(const simulation *s, int32_t rank) {
    return s->ranks[rank].busy_until <= s->now;
}

static tess_status exchange(simulation *s) {
    const int64_t first = s->out->count;
    int64_t kept = 0;
    for (int64_t i = 0; i < s->waiting_count; i++) {
        const pass reader = s->waiting[i], writer = neighbour(reader, -1);
        const int32_t from = writer.stage % s->o.ranks, to = reader.stage % s->o.ranks;
        pass_state *state = state_of(s, reader);
        state->arrived = is_free(s, from) && is_free(s, to);
        if (!state->arrived) {
            s->waiting[kept++] = reader;
        } else if (from == s->o.rank) {
            TESS_TRY(emit(s, TESS_ACTION_SEND, writer,
                          (tess_action){.input = -1, .output = state->sent_from, .peer = to}));
        } else if (to == s->o.rank) {
            TESS_TRY(take(&s->buffers, &state->received_in));
            TESS_TRY(emit(s, TESS_ACTION_RECV, reader,
                          (tess_action){.input = state->received_in, .output = -1, .peer = from}));
        }
    }
    if (kept == s->waiting_count) return TESS_OK;
    s->waiting_count = kept;
    for (int64_t i = first; i < s->out->count; i++) {
        const int32_t sent = s->out->actions[i].output;
        if (sent >= 0) s->buffers.taken[sent] = false;
    }
    return emit(s, TESS_ACTION_EXCHANGE, (pass){0}, (tess_action){.input = -1, .output = -1});
}

static tess_status emit_pass(simulation *s, pass p) {
    pass_state *forward = state_of(s, (pass){p.stage, p.micro_batch, false});
    tess_action action = {.input = -1, .output = -1};
    if (!p.backward) TESS_TRY(take(&s->slots, &forward->slot));
    action.slot = forward->slot;
    if (p.backward || s->o.forward_only) s->slots.taken[action.slot] = false;
    if (exists(s, neighbour(p, 1))) {
        TESS_TRY(take(&s->buffers, &action.output));
        state_of(s, neighbour(p, 1))->sent_from = action.output;
    }
    if (exists(s, neighbour(p, -1))) {
        action.input = state_of(s, p)->received_in;
        s->buffers.taken[action.input] = false;
    }
    return emit(s, p.backward ? TESS_ACTION_BACKWARD : TESS_ACTION_FORWARD, p, action);
}

static tess_status simulate(simulation *s) {
    const tess_schedule_opts *o = &s->o;
    const int64_t each = (int64_t)o->micro_batches * o->interleave * (o->forward_only ? 1 : 2);
    TESS_TRY(TESS_NEW(s->passes, 2 * (int64_t)o->micro_batches * o->interleave * o->ranks));
    TESS_TRY(TESS_NEW(s->ranks, o->ranks));
    for (int64_t left = each * o->ranks; left > 0; s->now++) {
        TESS_TRY(exchange(s));
        bool running = false;
        for (int32_t rank = 0; rank < o->ranks; rank++) {
            running |= !is_free(s, rank);
            if (!is_free(s, rank) || s->ranks[rank].done == each) continue;
            const pass p = pass_number(o, rank, s->ranks[rank].done);
            if (exists(s, neighbour(p, -1)) && !state_of(s, p)->arrived) continue;
            if (rank == o->rank) TESS_TRY(emit_pass(s, p));
            s->ranks[rank].done++;
            s->ranks[rank].busy_until = s->now + 1 + p.backward;
            left--;
            running = true;
            if (!exists(s, neighbour(p, 1))) continue;
            TESS_TRY(TESS_RESERVE(s->waiting, s->waiting_capacity, s->waiting_count + 1));
            s->waiting[s->waiting_count++] = neighbour(p, 1);
        }
        if (!running) return TESS_FAIL(TESS_ERR_STATE, "the pipeline's schedule would deadlock");
    }
    s->out->public = (tess_schedule){sizeof(tess_schedule), s->slots.count, s->buffers.count};
    return TESS_OK;
}

tess_status tess_schedule_create(const tess_schedule_opts *opts, tess_schedule **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    simulation s = {0};
    tess_schedule_opts *o = &s.o;
    TESS_TRY(TESS_IMPORT(tess_schedule_opts, o, opts));
    TESS_TRY(tess_reserved_check(o->reserved, "tess_schedule_opts"));
    if (!o->interleave) o->interleave = 1;
    if (o->rank < 0 || o->rank >= o->ranks || o->micro_batches < 1 || o->interleave < 1 ||
        (double)o->ranks * o->micro_batches * o->interleave > MOST_PASSES) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "there is no schedule for rank %d of %d with %d micro-batches and %d "
                         "stages a rank: all are positive, and their product is at most 2^24",
                         o->rank, o->ranks, o->micro_batches, o->interleave);
    }
    if (o->ranks == 1 && o->interleave > 1) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "stages can be interleaved only on several ranks");
    }
    TESS_TRY(TESS_NEW(s.out, 1));
    const tess_status status = simulate(&s);
    free(s.passes);
    free(s.ranks);
    free(s.waiting);
    free(s.slots.taken);
    free(s.buffers.taken);
    *out = &s.out->public;
    if (status != TESS_OK) tess_schedule_release(out);
    return status;
}

void tess_schedule_release(tess_schedule **given) {
    if (!given || !*given) return;
    free(((schedule *)*given)->actions);
    free(*given);
    *given = NULL;
}

const tess_action *tess_schedule_action(const tess_schedule *given, int64_t index) {
    const schedule *whole = (const schedule *)given;
    return whole && index >= 0 && index < whole->count ? &whole->actions[index] : NULL;
}
