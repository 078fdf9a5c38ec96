#include "shard/state/match.h"

#include "dtensor/runtime/services.h"
#include "dtensor/tensor/pieces.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NAMES_SHOWN 4

/* The names that have one kind of problem. */
typedef struct offenders {
    size_t count;
    char text[600];
} offenders;

/* What ranks tell each other of a part, reduced by maximum. */
typedef struct vote {
    double present, foreign;
} vote;

typedef struct matcher {
    const tess_state_dict *dict;
    const char *prefix;
    const tess_state_items *list;
    tess_state_match *matches;
    vote *votes;
    const tess_state_tensor **known; /* the entries that some name of an item leads to, sorted */
    size_t known_count;
    offenders missing, unexpected, misshaped;
} matcher;

static void add_offender(offenders *list, const char *text) {
    const size_t length = strlen(list->text);
    if (list->count <= NAMES_SHOWN) {
        (void)snprintf(list->text + length, sizeof list->text - length, "%s%s",
                       length ? ", " : ": ", list->count < NAMES_SHOWN ? text : "...");
    }
    list->count++;
}

static int compare_pointers(const void *a, const void *b) {
    const uintptr_t left = (uintptr_t) * (const void *const *)a;
    const uintptr_t right = (uintptr_t) * (const void *const *)b;
    return (left > right) - (left < right);
}

static void check_fit(matcher *m, const tess_state_item *item, int32_t part,
                      const tess_state_tensor *entry) {
    const tess_ext_layout *layout = item->info->binding->call.layout;
    const tess_sharded_tensor *found = &entry->tensor;
    const tess_dtype dtype = item->live->dtype;
    tess_shape shape = item->scalar || item->wire ? item->live->shape : layout->shape;
    if (!item->scalar && item->part_count > 1) {
        shape.dims[layout->part_dim] = layout->parts[part].size;
    }
    /* PyTorch counts steps in a float. */
    const bool convertible =
        item->scalar || tess_dtype_is_float(dtype) == tess_dtype_is_float(found->dtype);
    if (convertible && tess_shape_equal(&shape, &found->shape)) return;

    char text[sizeof m->misshaped.text];
    (void)snprintf(text, sizeof text, "%s is %s %s instead of %s %s", entry->name,
                   tess_dtype_name(found->dtype), tess_shape_format(&found->shape).text,
                   tess_dtype_name(dtype), tess_shape_format(&shape).text);
    add_offender(&m->misshaped, text);
}

static tess_status cast_vote(const tess_state_item *item, int32_t part,
                             const tess_state_tensor *entry, vote *out) {
    *out = (vote){.present = entry != NULL, .foreign = 1};
    if (!entry || entry->owner || tess_state_item_is_opaque(item)) return TESS_OK;
    tess_sharded_tensor live;
    TESS_TRY(tess_state_cut_part(item->live, part, &live));
    out->foreign = !tess_pieces_same(&live, &entry->tensor);
    free((void *)live.pieces);
    return TESS_OK;
}

static tess_status look_up_items(matcher *m) {
    size_t names = 1;
    for (size_t i = 0; i < m->list->count; i++) names += (size_t)m->list->items[i].name_count;
    TESS_TRY(TESS_NEW(m->matches, names));
    TESS_TRY(TESS_NEW(m->votes, names));
    TESS_TRY(TESS_NEW(m->known, names));

    size_t first = 0;
    for (size_t i = 0; i < m->list->count; i++) {
        const tess_state_item *item = &m->list->items[i];
        for (int32_t n = 0; n < item->name_count; n++) {
            const tess_state_tensor *entry = tess_state_find_tensor(m->dict, item->names[n]);
            tess_state_match *match = &m->matches[first + (size_t)(n % item->part_count)];
            if (entry) m->known[m->known_count++] = entry;
            if (!match->entry) match->entry = entry;
        }
        for (int32_t part = 0; part < item->part_count; part++, first++) {
            const tess_state_tensor *entry = m->matches[first].entry;
            if (entry) check_fit(m, item, part, entry);
            TESS_TRY(cast_vote(item, part, entry, &m->votes[first]));
        }
    }
    qsort((void *)m->known, m->known_count, sizeof *m->known, compare_pointers);
    return TESS_OK;
}

/* One reduction serves each run of items on the same mesh, which is usually all of them. */
static tess_status count_votes(matcher *m) {
    const tess_state_item *items = m->list->items;
    size_t begin = 0;
    size_t end = 0;
    for (size_t i = 0; i < m->list->count; i++) {
        end += (size_t)items[i].part_count;
        if (i + 1 < m->list->count && items[i + 1].group == items[i].group) continue;
        TESS_TRY(tess_group_host_all_reduce(items[i].group, (double *)(m->votes + begin),
                                            (int32_t)(2 * (end - begin)), TESS_MAX));
        begin = end;
    }
    for (size_t i = 0; i < end; i++) {
        const tess_state_action found =
            m->votes[i].foreign > 0 ? TESS_STATE_COPY : TESS_STATE_IN_PLACE;
        m->matches[i].action = m->votes[i].present > 0 ? found : TESS_STATE_ABSENT;
    }
    return TESS_OK;
}

static bool has_prefix(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

/* With an empty model prefix, "optim/w/step" is still the optimizer's. */
static bool is_ours(const matcher *m, const char *name) {
    const tess_state_dict_opts *opts = &m->dict->opts;
    const char *other = m->prefix == opts->model_prefix ? opts->optim_prefix : opts->model_prefix;
    return has_prefix(name, m->prefix) &&
           !(strlen(other) > strlen(m->prefix) && has_prefix(name, other));
}

static void visit_strays(matcher *m, void (*visit)(void *user, const char *name, bool missing),
                         void *user) {
    const tess_state_match *match = m->matches;
    for (size_t i = 0; i < m->list->count; i++) {
        const tess_state_item *item = &m->list->items[i];
        for (int32_t part = 0; part < item->part_count; part++, match++) {
            if (match->action == TESS_STATE_ABSENT) visit(user, item->names[part], true);
        }
    }
    for (size_t i = 0; i < m->dict->tensor_count; i++) {
        const tess_state_tensor *entry = m->dict->tensors[i];
        if (is_ours(m, entry->name) && !bsearch((const void *)&entry, (const void *)m->known,
                                                m->known_count, sizeof entry, compare_pointers)) {
            visit(user, entry->name, false);
        }
    }
}

static void note_stray(void *user, const char *name, bool missing) {
    matcher *m = user;
    add_offender(missing ? &m->missing : &m->unexpected, name);
}

static tess_status judge(matcher *m, const tess_set_state_opts *opts) {
    visit_strays(m, note_stray, m);
    if (m->misshaped.count == 0 && (m->missing.count == 0 || opts->allow_missing) &&
        (m->unexpected.count == 0 || opts->allow_unexpected)) {
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_MISMATCH,
                     "the state dict does not fit, and nothing was changed. %zu missing%s; "
                     "%zu unexpected%s; %zu mis-shaped%s",
                     m->missing.count, m->missing.text, m->unexpected.count, m->unexpected.text,
                     m->misshaped.count, m->misshaped.text);
}

tess_status tess_state_match_items(tess_group *everyone, const tess_state_dict *dict,
                                   const char *prefix, const tess_state_items *list,
                                   const tess_set_state_opts *opts, tess_status status,
                                   tess_state_match **out) {
    matcher m = {.dict = dict, .prefix = prefix, .list = list};
    if (status == TESS_OK) status = look_up_items(&m);
    const tess_status own = status;
    TESS_TRY_GOTO(tess_control_agree(tess_group_control(everyone), own,
                                     tess_digest_int(0, dict->opts.kind),
                                     "setting state from a state dict"));
    TESS_TRY_GOTO(own);
    TESS_TRY_GOTO(count_votes(&m));
    TESS_TRY_GOTO(tess_group_agree(everyone, judge(&m, opts)));
    if (opts->report) visit_strays(&m, opts->report, opts->user);
    *out = m.matches;
    m.matches = NULL;
cleanup:
    free(m.matches);
    free(m.votes);
    free((void *)m.known);
    return status;
}
