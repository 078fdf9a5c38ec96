/* --plan --gpus: tries every way to factor the GPUs into axes, and lists those that fit. */
#include "estimate.h"

#include <stdlib.h>

typedef struct layout {
    llama_text flags;
    llama_estimate most; /* of any rank, in each figure */
    int64_t traffic, number;
} layout;

typedef struct search {
    const llama_options *given;
    const llama_config *config;
    layout *found;
    int64_t count;
    layout nearest; /* of those that do not fit */
} search;

static bool fits(const search *s, const layout *l) {
    return (double)l->most.bytes[LLAMA_DEVICE_BYTES] <= s->given->gpu_memory * 1e9;
}

static llama_text flags_of(const llama_options *o) {
    const int64_t values[] = {o->pp, o->replicate, o->dp, o->ep, o->cp, o->tp, o->accumulate};
    llama_text out;
    int used = 0;
    for (int i = 0; i < COUNT(values); i++) {
        if (values[i] == 1 && i != LLAMA_DP) continue;
        used +=
            snprintf(out.text + used, sizeof out.text - used, "%s--%s %lld", used ? " " : "",
                     i < LLAMA_MATRICES ? llama_link_names[i] : "accumulate", (long long)values[i]);
    }
    snprintf(out.text + used, sizeof out.text - used, "%s%s", o->recompute ? " --recompute" : "",
             o->pp_reshard ? " --pp-reshard" : "");
    return out;
}

/* Stops at the first rank that does not fit. */
static tess_status measure(const search *s, const llama_options *o, layout *l) {
    *l = (layout){flags_of(o), .number = s->count};
    llama_network network = {0};
    tess_status status = llama_network_create(&network, s->config, o);
    /* Where the KV heads are cut evenly, the first TP rank holds the most. */
    const int64_t kv_heads = s->config->kv_heads,
                  stride = kv_heads % o->tp && o->tp % kv_heads ? 1 : o->tp;
    for (int64_t i = 0; i < o->pp * o->tp && status == TESS_OK && fits(s, l); i += stride) {
        llama_estimate e = {0};
        status = llama_estimate_rank(o, &network, i / o->tp * (o->gpus / o->pp) + i % o->tp, &e);
        int64_t traffic = 0;
        for (int j = 0; j < LLAMA_MEMORY_FIGURES; j++)
            l->most.bytes[j] = max64(l->most.bytes[j], e.bytes[j]);
        for (int j = 0; j < LLAMA_LINKS; j++) traffic += e.traffic.bytes[j];
        if (traffic > l->traffic) l->most.traffic = e.traffic;
        l->traffic = max64(l->traffic, traffic);
    }
    llama_network_release(&network);
    return status;
}

/* Takes the next step that saves memory, the cheapest first. */
static bool economize(llama_options *o, int64_t samples) {
    if (o->accumulate < samples) {
        o->accumulate = min64(2 * o->accumulate, samples);
        return true;
    }
    bool *flag = o->recompute && o->pp > 1 ? &o->pp_reshard : &o->recompute;
    const bool was_set = *flag;
    *flag = true;
    return !was_set;
}

/* A mesh that the model refuses is left out. */
static tess_status try_mesh(search *s, llama_options o) {
    const llama_options *given = s->given;
    const struct {
        const char *flag;
        bool changed;
    } pins[] = {{"--pp", o.pp != given->pp},
                {"--dp", o.dp != given->dp},
                {"--ep", o.ep != given->ep},
                {"--cp", o.cp != given->cp},
                {"--tp", o.tp != given->tp}};
    for (int i = 0; i < COUNT(pins); i++) {
        if (pins[i].changed && llama_options_given(given, pins[i].flag)) return TESS_OK;
    }
    if (o.replicate * o.dp > o.batch || o.cp > o.seq || o.tp > s->config->heads) return TESS_OK;
    const int64_t samples = ceil_div(o.batch, o.replicate * o.dp);
    /* With fewer micro-batches than stages, a pipeline is idle most of the time. */
    if (o.pp > samples && given->pp == 1) return TESS_OK;
    if (o.pp > 1) o.accumulate = max64(o.accumulate, min64(samples, 4 * o.pp));
    layout l;
    do {
        if (measure(s, &o, &l) != TESS_OK) return TESS_OK;
    } while (!fits(s, &l) && economize(&o, samples));
    if (!fits(s, &l)) {
        const int64_t least = s->nearest.most.bytes[LLAMA_DEVICE_BYTES];
        if (!least || l.most.bytes[LLAMA_DEVICE_BYTES] < least) s->nearest = l;
        return TESS_OK;
    }
    layout *grown = realloc(s->found, (s->count + 1) * sizeof l);
    if (!grown) return FAIL(TESS_ERR_MEMORY, "out of memory");
    s->found = grown;
    s->found[s->count++] = l;
    return TESS_OK;
}

/* Gives the axes from number `axis` on every choice of sizes for which `ranks` are left. */
static tess_status try_sizes(search *s, llama_options *o, int axis, int64_t ranks) {
    int64_t *const sizes[] = {&o->pp, &o->cp, &o->tp, &o->ep};
    if (axis == COUNT(sizes)) return try_mesh(s, *o);
    o->dp = ranks;
    for (int64_t size = 1; size <= ranks; size++) {
        if (ranks % size) continue;
        *sizes[axis] = size;
        TRY(try_sizes(s, o, axis + 1, ranks / size));
    }
    return TESS_OK;
}

static int by_traffic(const void *first, const void *second) {
    const layout *a = first, *b = second;
    const int64_t order =
        a->traffic != b->traffic ? a->traffic - b->traffic : a->number - b->number;
    return (order > 0) - (order < 0);
}

static tess_status print_found(const search *s) {
    const llama_options *o = s->given;
    if (!s->count && s->nearest.most.bytes[LLAMA_DEVICE_BYTES]) {
        return FAIL(TESS_ERR_MEMORY,
                    "no layout fits in %g GB: the nearest, %s, needs at least %.3g GB",
                    o->gpu_memory, s->nearest.flags.text,
                    (double)s->nearest.most.bytes[LLAMA_DEVICE_BYTES] / 1e9);
    }
    if (!s->count) {
        return FAIL(TESS_ERR_ARGUMENT,
                    "this model and batch have no layout on %lld GPUs with these "
                    "flags; --plan without --gpus tells why one is refused",
                    (long long)o->gpus);
    }
    qsort(s->found, s->count, sizeof *s->found, by_traffic);
    if (!o->json) printf("%9s  %9s  flags\n", "memory", "traffic");
    for (const layout *l = s->found; l < s->found + s->count; l++) {
        if (o->json) {
            TRY(llama_estimate_print_json(&l->most, json_pack("{ss}", "flags", l->flags.text)));
        } else {
            printf("%6.1f GB  %6.1f GB  %s\n", (double)l->most.bytes[LLAMA_DEVICE_BYTES] / 1e9,
                   (double)l->traffic / 1e9, l->flags.text);
        }
    }
    return TESS_OK;
}

tess_status llama_layouts_print(const llama_options *options, const llama_config *config) {
    search s = {options, config};
    llama_options o = *options;
    o.device = LLAMA_CUDA;
    tess_status status =
        o.gpus % o.replicate ? TESS_OK : try_sizes(&s, &o, 0, o.gpus / o.replicate);
    if (status == TESS_OK) status = print_found(&s);
    free(s.found);
    return status;
}
