/* A plan is a JSON object from patterns to cuts:
 *     {"*.q_proj.weight": {"tp": {"dim": 0, "granule": 64}, "dp": 0}, "*": {"dp": 0}}
 * Programs reorder JSON's keys, so their order means nothing: the longest pattern that matches a
 * tensor applies. */
#include "tool.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

typedef struct rule {
    const char *pattern; /* lent by the plan's JSON */
    tess_placement placements[TESS_MAX_AXES];
    bool used;
} rule;

struct plan {
    json_t *json;
    rule *rules;
    size_t count;
};

/* The last axis cuts first, as FSDP cuts what tensor parallelism leaves. */
static tess_placement cut_on(const options *opts, int axis, int64_t dim, int64_t granule) {
    return (tess_placement){.kind = TESS_PLACE_SHARD,
                            .dim = (int32_t)dim,
                            .order = (int32_t)opts->writer.mesh.ndim - 1 - axis,
                            .granule = granule};
}

static tess_status read_cut(const options *opts, const char *axis_name, json_t *cut, rule *r) {
    int axis = 0;
    while (axis < opts->writer.mesh.ndim && strcmp(opts->axis_names[axis], axis_name) != 0) axis++;
    if (axis == opts->writer.mesh.ndim)
        return FAIL(TESS_ERR_ARGUMENT, "--mesh has no axis '%s'", axis_name);
    json_int_t dim = json_integer_value(cut), granule = 1;
    const bool well_formed = json_is_integer(cut) || json_unpack(cut, "{s:I, s?I !}", "dim", &dim,
                                                                 "granule", &granule) == 0;
    if (!well_formed || dim < -TESS_MAX_DIMS || dim >= TESS_MAX_DIMS || granule < 1) {
        return FAIL(TESS_ERR_ARGUMENT,
                    "axis '%s' needs a dimension, or {\"dim\": D, \"granule\": G}", axis_name);
    }
    r->placements[axis] = cut_on(opts, axis, dim, granule);
    return TESS_OK;
}

static tess_status read_rule(const options *opts, json_t *cuts, rule *r) {
    if (!json_is_object(cuts))
        return FAIL(TESS_ERR_ARGUMENT, "it needs an object such as {\"dp\": 0}");
    const char *axis_name;
    json_t *cut;
    json_object_foreach(cuts, axis_name, cut) {
        TRY(read_cut(opts, axis_name, cut, r));
    }
    return TESS_OK;
}

static int compare_rules(const void *a, const void *b) {
    const char *x = ((const rule *)a)->pattern, *y = ((const rule *)b)->pattern;
    if (strlen(x) != strlen(y)) return strlen(x) > strlen(y) ? -1 : 1;
    return strcmp(x, y);
}

tess_status plan_parse(const options *opts, const char *text, plan **out) {
    TRY(NEW(*out, 1));
    plan *p = *out;
    json_error_t error;
    p->json = json_loads(text, JSON_REJECT_DUPLICATES, &error);
    if (!p->json) {
        return FAIL(TESS_ERR_ARGUMENT, "not valid JSON: line %d, column %d: %s", error.line,
                    error.column, error.text);
    }
    if (!json_is_object(p->json)) return FAIL(TESS_ERR_ARGUMENT, "not a JSON object");
    TRY(NEW(p->rules, json_object_size(p->json)));
    const char *pattern;
    json_t *cuts;
    json_object_foreach(p->json, pattern, cuts) {
        rule *r = &p->rules[p->count++];
        r->pattern = pattern;
        TRY(tess_error_wrap(read_rule(opts, cuts, r), "rule '%s'", pattern));
    }
    qsort(p->rules, p->count, sizeof *p->rules, compare_rules);
    return TESS_OK;
}

tess_status plan_create(const options *opts, plan **out) {
    if (opts->plan) {
        char *text = NULL;
        TRY(tess_file_read_text(opts->plan, &text));
        const tess_status status = plan_parse(opts, text, out);
        free(text);
        return tess_error_wrap(status, "%s", opts->plan);
    }
    TRY(NEW(*out, 1));
    TRY(NEW((*out)->rules, 1));
    rule *r = &(*out)->rules[(*out)->count++];
    *r = (rule){.pattern = "*", .used = true};
    for (int axis = 0; axis < opts->writer.mesh.ndim; axis++) {
        r->placements[axis] = cut_on(opts, axis, 0, 1);
    }
    return TESS_OK;
}

void plan_place(plan *p, const char *name, tess_layout *layout) {
    for (rule *r = p->rules; r < p->rules + p->count; r++) {
        if (!matches_parameter(r->pattern, name)) continue;
        r->used = true;
        if (layout->shape.ndim > 0) memcpy(layout->placements, r->placements, sizeof r->placements);
        return;
    }
}

tess_status plan_check_used(const plan *p) {
    for (const rule *r = p->rules; r < p->rules + p->count; r++) {
        if (!r->used && strcmp(r->pattern, "*") != 0) {
            return FAIL(TESS_ERR_NOT_FOUND, "the plan's rule '%s' applies to no tensor",
                        r->pattern);
        }
    }
    return TESS_OK;
}

void plan_release(plan *p) {
    if (!p) return;
    json_decref(p->json);
    free(p->rules);
    free(p);
}
