/* Each rule makes a new list of outputs from the one before it. */
#include "convert.h"

typedef struct pass {
    conversion *c;
    filter *rule;
    fusion fusion;
    const output *old;
    int64_t old_count;
    json_t *places; /* --join: each old name's index */
} pass;

static tess_status choose_dim(const fusion *f, const output *out, int *dim) {
    const tess_shape *shape = &out->tensor->shape;
    *dim = f->dim < 0 ? f->dim + (int)shape->ndim : f->dim;
    if (*dim >= 0 && *dim < shape->ndim) return TESS_OK;
    return FAIL(TESS_ERR_ARGUMENT, "'%s' of shape %s has no dimension %d; @-1 is the last of each",
                out->name, tess_shape_format(shape).text, f->dim);
}

static tess_status start_pieced(conversion *c, const view *like, int dim, int64_t room, view **v) {
    TRY(view_derive(c, PIECED, like, v));
    (*v)->pieced.dim = dim;
    (*v)->shape.dims[dim] = 0;
    return NEW((*v)->pieced.segments, room);
}

static void add_segment(view *v, const view *input, int64_t from, int64_t size) {
    int64_t *extent = &v->shape.dims[v->pieced.dim];
    v->pieced.segments[v->pieced.count++] = (segment){input, from, *extent, size};
    *extent += size;
    v->computed |= input->computed;
}

/* Each part gets its own copy of a scalar, such as an optimizer's step count. */
static tess_status split(pass *p, const output *out) {
    const fusion *f = &p->fusion;
    const view *whole = out->tensor;
    int dim = 0;
    int64_t shares = 0, from = 0;
    for (int i = 0; i < f->count; i++) shares += f->shares[i];
    if (whole->shape.ndim) TRY(choose_dim(f, out, &dim));
    const int64_t period = whole->shape.ndim ? whole->shape.dims[dim] / f->groups : 0;
    if (whole->shape.ndim && whole->shape.dims[dim] % (shares * f->groups)) {
        return FAIL(TESS_ERR_ARGUMENT,
                    "dimension %d of '%s', of shape %s, does not divide into %" PRId64 " shares",
                    dim, out->name, tess_shape_format(&whole->shape).text, shares * f->groups);
    }
    for (int i = 0; i < f->count; i++) {
        view *part = NULL;
        const int64_t size = period / shares * f->shares[i];
        if (whole->shape.ndim) {
            TRY(start_pieced(p->c, whole, dim, f->groups, &part));
            for (int64_t g = 0; g < f->groups; g++)
                add_segment(part, whole, g * period + from, size);
        } else {
            TRY(view_derive(p->c, STORED, whole, &part));
            part->stored = whole->stored;
            part->is_step = whole->is_step;
        }
        from += size;
        name_text name;
        substitute(out->name, f->whole, f->parts[i], &name);
        TRY(add_output(p->c, name.text, part));
    }
    return TESS_OK;
}

static tess_status check_joinable(const fusion *f, const output *first, const output *other,
                                  int dim) {
    const view *a = first->tensor, *b = other->tensor;
    tess_shape rest = b->shape;
    if (a->shape.ndim) rest.dims[dim] = a->shape.dims[dim];
    const char *a_type = a->opaque_type ? a->opaque_type : tess_dtype_name(a->dtype);
    const char *b_type = b->opaque_type ? b->opaque_type : tess_dtype_name(b->dtype);
    if (strcmp(a_type, b_type) != 0 || !tess_shape_equal(&a->shape, &rest)) {
        return FAIL(TESS_ERR_ARGUMENT, "'%s' is %s %s, but '%s' is %s %s", first->name, a_type,
                    tess_shape_format(&a->shape).text, other->name, b_type,
                    tess_shape_format(&b->shape).text);
    }
    if (a->shape.ndim) {
        if (b->shape.dims[dim] % f->groups == 0 && b->shape.dims[dim] < INT64_MAX / MAX_PARTS)
            return TESS_OK;
        return FAIL(TESS_ERR_ARGUMENT, "'%s' of shape %s does not divide into %" PRId64 " groups",
                    other->name, tess_shape_format(&b->shape).text, f->groups);
    }
    uint64_t bits[2] = {0};
    TRY(view_read_range(a, a->dtype, 0, 1, &bits[0]));
    TRY(view_read_range(b, b->dtype, 0, 1, &bits[1]));
    if (bits[0] == bits[1]) return TESS_OK;
    return FAIL(TESS_ERR_ARGUMENT, "the scalars '%s' and '%s' differ", first->name, other->name);
}

/* Every part looks for all the others, and the first stands for the whole. */
static tess_status join(pass *p, const output *out, int which) {
    const fusion *f = &p->fusion;
    const output *parts[MAX_PARTS];
    name_text name;
    int dim = 0;
    if (out->tensor->shape.ndim) TRY(choose_dim(f, out, &dim));
    for (int i = 0; i < f->count; i++) {
        substitute(out->name, f->parts[which], f->parts[i], &name);
        const json_t *place = json_object_get(p->places, name.text);
        if (!place)
            return FAIL(TESS_ERR_NOT_FOUND, "there is '%s' but no '%s'", out->name, name.text);
        parts[i] = &p->old[json_integer_value(place)];
        TRY(check_joinable(f, out, parts[i], dim));
    }
    if (which > 0) return TESS_OK;
    view *whole = out->tensor;
    if (whole->shape.ndim) TRY(start_pieced(p->c, whole, dim, f->groups * f->count, &whole));
    for (int64_t g = 0; g < f->groups && whole->shape.ndim; g++) {
        for (int i = 0; i < f->count; i++) {
            const int64_t size = parts[i]->tensor->shape.dims[dim] / f->groups;
            add_segment(whole, parts[i]->tensor, g * size, size);
        }
    }
    substitute(out->name, f->parts[0], f->whole, &name);
    return add_output(p->c, name.text, whole);
}

static tess_status transpose(pass *p, const output *out) {
    conversion *c = p->c;
    view *tensor = out->tensor;
    /* Tied names are neighbours, and stay tied if both are transposed. */
    if (c->views->kind == TRANSPOSED && c->views->input == tensor) {
        tensor = c->views;
    } else {
        TRY(view_transpose(c, &tensor));
    }
    c->transposes = true;
    return add_output(c, out->name, tensor);
}

static tess_status apply(pass *p, const output *out) {
    const fusion *f = &p->fusion;
    const filter_kind kind = p->rule->kind;
    name_text name;
    int which = 0;
    while (kind == JOIN && which < f->count &&
           !substitute(out->name, f->parts[which], f->whole, &name))
        which++;
    const bool hit = kind == JOIN    ? which < f->count
                     : kind == SPLIT ? substitute(out->name, f->whole, f->whole, &name)
                                     : out->tensor->shape.ndim > 1 &&
                                           matches_parameter(p->rule->text, out->name);
    if (!hit) return add_output(p->c, out->name, out->tensor);
    p->rule->used = true;
    const char *opaque = out->tensor->opaque_type;
    if (opaque && !strstr(opaque, "float8") && !is_listed(opaque, "complex32 complex64"))
        return FAIL(TESS_ERR_UNSUPPORTED, "'%s' is %s, which is only copied whole", out->name,
                    opaque);
    if (p->c->quantised && !p->c->dequantising) {
        return FAIL(TESS_ERR_UNSUPPORTED,
                    "the model is quantised, and its scales would no longer fit; add --dtype");
    }
    return kind == JOIN ? join(p, out, which) : kind == SPLIT ? split(p, out) : transpose(p, out);
}

static tess_status run_pass(pass *p) {
    if (p->rule->kind != TRANSPOSE) TRY(fusion_parse(p->rule->kind, p->rule->text, &p->fusion));
    for (int64_t i = 0; i < p->old_count && p->rule->kind == JOIN; i++) {
        const char *name = p->old[i].name;
        if (json_object_get(p->places, name))
            return FAIL(TESS_ERR_ARGUMENT, "two tensors are named '%s'", name);
        if (json_object_set_new_nocheck(p->places, name, json_integer(i)) != 0)
            return FAIL(TESS_ERR_MEMORY, "out of memory");
    }
    for (int64_t i = 0; i < p->old_count; i++) TRY(apply(p, &p->old[i]));
    return TESS_OK;
}

tess_status reshape_outputs(conversion *c) {
    for (filter *f = c->opts->filters; f < c->opts->filters + c->opts->filter_count; f++) {
        if (f->kind < SPLIT) continue;
        output *old = c->outputs;
        pass p = {c, f, .old = old, .old_count = c->output_count, .places = json_object()};
        c->outputs = NULL;
        c->output_count = c->output_room = 0;
        const tess_status status = run_pass(&p);
        for (int64_t i = 0; i < p.old_count; i++) free(old[i].name);
        free(old);
        json_decref(p.places);
        TRY(tess_error_wrap(status, "the rule '%s'", f->text));
    }
    return TESS_OK;
}
