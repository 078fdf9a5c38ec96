/* From name patterns and styles to each parameter's layout. */
#include "dtensor/tp/tp.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

typedef struct planned_param {
    char *name;
    tess_tp_style style; /* never a transposed one */
    bool transposed;
    tess_layout layout;
    tess_part *parts;
} planned_param;

struct tess_tp_plan {
    planned_param *params;
    int64_t count;
};

/* Where the name's final ".weight" or ".bias" starts, or else its end. */
static const char *suffix_of(const char *name) {
    const char *dot = strrchr(name, '.');
    const bool is_suffix = dot && (strcmp(dot, ".weight") == 0 || strcmp(dot, ".bias") == 0);
    return is_suffix ? dot : name + strlen(name);
}

/* The first rule that applies, or `count`. */
static tess_status find_rule(const tess_tp_rule *rules, int32_t count, const char *name,
                             int32_t *index) {
    char *module = NULL;
    TESS_TRY(tess_string_format(&module, "%.*s", (int)(suffix_of(name) - name), name));
    for (*index = 0; *index < count; ++*index) {
        const char *pattern = rules[*index].pattern;
        if (fnmatch(pattern, name, 0) == 0 || fnmatch(pattern, module, 0) == 0) break;
    }
    free(module);
    return TESS_OK;
}

static tess_status add_parts(planned_param *param, const tess_tp_rule *rule, int32_t dim) {
    const char *suffix = suffix_of(param->name), *component = suffix;
    while (component > param->name && component[-1] != '.') component--;

    TESS_TRY(TESS_NEW(param->parts, rule->part_count));
    param->layout.parts = param->parts;
    param->layout.part_count = rule->part_count;
    param->layout.part_dim = dim;
    for (int32_t i = 0; i < rule->part_count; i++) {
        char *name = NULL;
        if (rule->parts[i].name) {
            TESS_TRY(tess_string_format(&name, "%.*s%s%s", (int)(component - param->name),
                                        param->name, rule->parts[i].name, suffix));
        }
        param->parts[i] = rule->parts[i];
        param->parts[i].name = name;
    }
    return TESS_OK;
}

static tess_tp_style untransposed(tess_tp_style style) {
    if (style == TESS_TP_COLUMN_TRANSPOSED) return TESS_TP_COLUMN;
    return style == TESS_TP_ROW_TRANSPOSED ? TESS_TP_ROW : style;
}

static tess_status apply_rule(planned_param *param, const tess_tp_rule *rule) {
    const tess_tp_style style = untransposed(rule->style);
    const int64_t ndim = param->layout.shape.ndim;
    const bool cut = style == TESS_TP_COLUMN || style == TESS_TP_ROW || style == TESS_TP_VOCABULARY;
    if (cut && ndim != 1 && ndim != 2) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the shape %s is that of neither a weight nor a bias",
                         tess_shape_format(&param->layout.shape).text);
    }
    param->style = style;
    if (style == TESS_TP_ROW && ndim == 1) return TESS_OK;

    param->transposed = style != rule->style && ndim == 2;
    const int32_t dim = (style == TESS_TP_ROW) != param->transposed ? 1 : 0;
    if (rule->part_count > 0) TESS_TRY(add_parts(param, rule, dim));
    if (cut) {
        param->layout.placements[0] = rule->part_count > 0 ? (tess_placement)TESS_SHARD_PARTS
                                                           : (tess_placement)TESS_SHARD(dim);
    }
    const tess_shape one_rank = TESS_SHAPE(1);
    return tess_layout_check(&param->layout, &one_rank);
}

static tess_status check_rule(const tess_tp_rule *rule, int32_t index) {
    if (!rule->pattern) return TESS_FAIL(TESS_ERR_ARGUMENT, "rule %d has no pattern", index);
    if ((unsigned)rule->style > TESS_TP_ROW_TRANSPOSED) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "rule \"%s\": %d is not a style", rule->pattern,
                         (int)rule->style);
    }
    if (rule->part_count < 0 || rule->part_count > TESS_MAX_PARTS ||
        (rule->part_count > 0) != (rule->parts != NULL)) {
        return TESS_FAIL(
            TESS_ERR_ARGUMENT, "rule \"%s\": part_count is %d (at most %d) and parts is %s",
            rule->pattern, rule->part_count, TESS_MAX_PARTS, rule->parts ? "set" : "NULL");
    }
    /* A row layer sums over its ranks, so it would count a replicated part more than once. */
    const tess_tp_style style = untransposed(rule->style);
    const bool may_replicate = style != TESS_TP_ROW && style != TESS_TP_VOCABULARY;
    for (int32_t i = 0; i < rule->part_count; i++) {
        if (may_replicate || !rule->parts[i].replicate) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "rule \"%s\": this style cannot replicate a part",
                         rule->pattern);
    }
    return TESS_OK;
}

static tess_status plan_param(planned_param *param, const tess_tp_param *given,
                              const tess_tp_rule *rules, int32_t rule_count, bool *used) {
    if (!given->name) return TESS_FAIL(TESS_ERR_ARGUMENT, "a parameter has no name");
    TESS_TRY(tess_shape_check(&given->shape, given->name, NULL));
    TESS_TRY(tess_string_copy(given->name, &param->name));
    param->layout.shape = given->shape;
    int32_t index = 0;
    TESS_TRY(find_rule(rules, rule_count, given->name, &index));
    if (index == rule_count) return TESS_OK;
    used[index] = true;
    return tess_error_wrap(apply_rule(param, &rules[index]), "\"%s\" under rule \"%s\"",
                           given->name, rules[index].pattern);
}

/* Says why no parameter got this rule. */
static tess_status refuse_unused(const tess_tp_plan *plan, const tess_tp_rule *rule) {
    for (int64_t i = 0; i < plan->count; i++) {
        int32_t index = 0;
        TESS_TRY(find_rule(rule, 1, plan->params[i].name, &index));
        if (index > 0) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "earlier rules take all that the pattern \"%s\" matches, such as \"%s\"",
                         rule->pattern, plan->params[i].name);
    }
    return TESS_FAIL(TESS_ERR_NOT_FOUND, "the pattern \"%s\" matches no parameter", rule->pattern);
}

tess_status tess_tp_plan_create(const tess_tp_rule *rules, int32_t rule_count,
                                const tess_tp_param *params, int64_t param_count,
                                tess_tp_plan **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    if (rule_count < 0 || param_count < 0) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: a count is negative", __func__);
    }
    if (rule_count > 0) TESS_REQUIRE(rules);
    if (param_count > 0) TESS_REQUIRE(params);
    for (int32_t i = 0; i < rule_count; i++) TESS_TRY(check_rule(&rules[i], i));

    tess_status status = TESS_OK;
    tess_tp_plan *plan = NULL;
    bool *used = NULL;
    TESS_TRY_GOTO(TESS_NEW(used, rule_count));
    TESS_TRY_GOTO(TESS_NEW(plan, 1));
    TESS_TRY_GOTO(TESS_NEW(plan->params, param_count));
    plan->count = param_count;
    for (int64_t i = 0; i < param_count; i++) {
        TESS_TRY_GOTO(plan_param(&plan->params[i], &params[i], rules, rule_count, used));
    }
    for (int32_t i = 0; i < rule_count; i++) {
        if (!used[i]) TESS_TRY_GOTO(refuse_unused(plan, &rules[i]));
    }
cleanup:
    free(used);
    if (status != TESS_OK) tess_tp_plan_release(&plan);
    *out = plan;
    return status;
}

void tess_tp_plan_release(tess_tp_plan **plan) {
    if (!plan || !*plan) return;
    for (int64_t i = 0; i < (*plan)->count; i++) {
        planned_param *param = &(*plan)->params[i];
        for (int32_t j = 0; j < param->layout.part_count; j++) free((char *)param->parts[j].name);
        free(param->parts);
        free(param->name);
    }
    free((*plan)->params);
    free(*plan);
    *plan = NULL;
}

const tess_layout *tess_tp_plan_layout(const tess_tp_plan *plan, int64_t index) {
    return plan && index >= 0 && index < plan->count ? &plan->params[index].layout : NULL;
}

static bool has_partial_grads(const planned_param *param, const tess_tp *tp) {
    if (param->style == TESS_TP_SEQUENCE) return tp->sequence_parallel;
    return param->style == TESS_TP_SHARED || tess_tp_replicates_parts(tp, &param->layout);
}

tess_status tess_tp_plan_dtensor(const tess_tp_plan *plan, int64_t index, const tess_tp *tp,
                                 tess_dtype dtype, tess_dtensor **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(plan);
    TESS_REQUIRE(tp);
    if (index < 0 || index >= plan->count) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "no parameter %" PRId64 " in a plan of %" PRId64, index,
                         plan->count);
    }
    const planned_param *param = &plan->params[index];
    const tess_dtensor_opts opts = TESS_DTENSOR_OPTS(.partial_grads = has_partial_grads(param, tp));
    TESS_TRY(tess_error_wrap(tess_dtensor_create_meta(tp->mesh, &param->layout, dtype, &opts, out),
                             "\"%s\"", param->name));
    (*out)->transposed = param->transposed;
    return TESS_OK;
}
