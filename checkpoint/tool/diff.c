#include "tool.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK_NUMEL 1024

typedef enum verdict { IDENTICAL, CLOSE, DIFFERENT, VERDICT_COUNT } verdict;

typedef struct side {
    const char *path;
    tess_reader *reader;
    tensor_list tensors;
    char *buffer;
} side;

typedef struct comparison {
    options *opts;
    side sides[2];
    int64_t buffer_bytes;
    int64_t counts[VERDICT_COUNT];
    json_report json;
    progress bar;
} comparison;

/* How the elements of two tensors differ. */
typedef struct distance {
    int64_t unequal, beyond; /* those that differ at all, and by more than the tolerance */
    double largest;          /* infinite where only one is NaN */
    int64_t largest_at;
} distance;

/* long double holds every 64-bit integer, which double does not. */
static tess_status widen(const char *data, tess_dtype dtype, int64_t count, long double *out) {
    double doubles[BLOCK_NUMEL];
    TRY(tess_host_cast(doubles, TESS_F64, data, dtype, count));
    for (int64_t i = 0; i < count; i++) {
        out[i] = doubles[i];
        if (dtype == TESS_I64) out[i] = (long double)((const int64_t *)data)[i];
        if (dtype == TESS_U64) out[i] = (long double)((const uint64_t *)data)[i];
    }
    return TESS_OK;
}

static tess_status compare_block(const options *opts, const char *a, tess_dtype a_dtype,
                                 const char *b, tess_dtype b_dtype, int64_t begin, int64_t count,
                                 distance *d) {
    const size_t item_bytes = tess_dtype_bytes(a_dtype);
    const bool same_type = a_dtype == b_dtype;
    if (same_type && memcmp(a, b, (size_t)count * item_bytes) == 0) return TESS_OK;
    long double x[BLOCK_NUMEL], y[BLOCK_NUMEL];
    TRY(widen(a, a_dtype, count, x));
    TRY(widen(b, b_dtype, count, y));
    for (int64_t i = 0; i < count; i++) {
        const bool equal = x[i] == y[i] || (isnan(x[i]) && isnan(y[i]));
        if (equal &&
            (!same_type || memcmp(a + i * item_bytes, b + i * item_bytes, item_bytes) == 0))
            continue;
        double gap = equal ? 0 : (double)fabsl(x[i] - y[i]);
        if (isnan(gap)) gap = INFINITY;
        if (d->unequal++ == 0 || gap > d->largest) {
            d->largest = gap;
            d->largest_at = begin + i;
        }
        const bool close = equal || (isfinite(gap) && gap <= opts->atol + opts->rtol * fabsl(y[i]));
        d->beyond += !opts->tolerant || !close;
    }
    return TESS_OK;
}

static tess_status measure(comparison *c, const tess_stored_tensor *a, const tess_stored_tensor *b,
                           distance *d) {
    const int64_t a_bytes = (int64_t)tess_dtype_bytes(a->dtype),
                  b_bytes = (int64_t)tess_dtype_bytes(b->dtype);
    const int64_t numel = tess_shape_numel(&a->shape);
    const int64_t step = smaller(c->buffer_bytes / a_bytes, c->buffer_bytes / b_bytes);
    char *x = c->sides[0].buffer, *y = c->sides[1].buffer;
    for (int64_t begin = 0; begin < numel; begin += step) {
        const int64_t count = smaller(step, numel - begin);
        TRY(tess_reader_read_range(c->sides[0].reader, a->name, a->dtype, begin, count, x));
        TRY(tess_reader_read_range(c->sides[1].reader, b->name, b->dtype, begin, count, y));
        for (int64_t i = 0; i < count; i += BLOCK_NUMEL) {
            TRY(compare_block(c->opts, x + i * a_bytes, a->dtype, y + i * b_bytes, b->dtype,
                              begin + i, smaller(BLOCK_NUMEL, count - i), d));
        }
    }
    return TESS_OK;
}

/* Counts an entry and prints it, as text only if it is not identical. `d` may be NULL. */
static void report(comparison *c, const char *name, verdict v, const char *reason,
                   const distance *d) {
    static const char *const words[] = {"identical", "close", "different"};
    c->counts[v]++;
    if (v != IDENTICAL || c->opts->json) progress_hide(&c->bar);
    if (!c->opts->json) {
        if (v == IDENTICAL) return;
        printf("%s: ", words[v]);
        put_line(name, reason);
        return;
    }
    json_t *entry = json_pack("{so ss}", "name", as_json_text(name), "result", words[v]);
    if (v != IDENTICAL) entry = joined(entry, json_pack("{so}", "reason", as_json_text(reason)));
    if (d) {
        entry = joined(entry, json_pack("{sI sI so}", "unequal", (json_int_t)d->unequal,
                                        "beyond_tolerance", (json_int_t)d->beyond,
                                        "largest_difference", as_json_number(d->largest)));
    }
    report_item(&c->json, entry);
}

static tess_shape index_of(const tess_shape *shape, int64_t position) {
    tess_shape index = *shape;
    for (int64_t d = shape->ndim - 1; d >= 0; position /= shape->dims[d--])
        index.dims[d] = position % shape->dims[d];
    return index;
}

static tess_status compare_tensors(comparison *c, const char *name, const tess_stored_tensor *a,
                                   const tess_stored_tensor *b) {
    char reason[512] = "";
    if (!tess_shape_equal(&a->shape, &b->shape)) {
        snprintf(reason, sizeof reason, "shapes %s and %s", tess_shape_format(&a->shape).text,
                 tess_shape_format(&b->shape).text);
        report(c, name, DIFFERENT, reason, NULL);
        return TESS_OK;
    }
    const bool opaque = a->opaque_type || b->opaque_type;
    if (opaque && strcmp(type_name(a), type_name(b)) != 0) {
        snprintf(reason, sizeof reason, "types %s and %s", type_name(a), type_name(b));
        report(c, name, DIFFERENT, reason, NULL);
        return TESS_OK;
    }
    distance d = {0};
    TRY(measure(c, a, b, &d));
    if (opaque) {
        report(c, name, d.unequal ? DIFFERENT : IDENTICAL, "the bits differ", NULL);
        return TESS_OK;
    }
    int length = 0;
    if (a->dtype != b->dtype) {
        length = snprintf(reason, sizeof reason, "types %s and %s; %s", tess_dtype_name(a->dtype),
                          tess_dtype_name(b->dtype), d.unequal ? "" : "equal values");
    }
    if (d.unequal) {
        const tess_shape index = index_of(&a->shape, d.largest_at);
        length += snprintf(
            reason + length, sizeof reason - (size_t)length,
            "largest difference %.6g at %s; %" PRId64 " of %" PRId64 " elements differ", d.largest,
            tess_shape_format(&index).text, d.unequal, tess_shape_numel(&a->shape));
    }
    if (d.beyond && c->opts->tolerant) {
        snprintf(reason + length, sizeof reason - (size_t)length,
                 ", %" PRId64 " beyond the tolerance", d.beyond);
    }
    verdict v = d.unequal || a->dtype != b->dtype ? CLOSE : IDENTICAL;
    if (v == CLOSE && (d.beyond || !c->opts->tolerant)) v = DIFFERENT;
    report(c, name, v, reason, &d);
    return TESS_OK;
}

static void report_missing(comparison *c, const side *holder, const char *name, verdict v) {
    char reason[512];
    snprintf(reason, sizeof reason, "%sonly in %s", v == CLOSE ? "a tied name " : "", holder->path);
    report(c, name, v, reason, NULL);
}

/* Goes through one side's names. Those that both have are compared when it is the first side's
 * turn. A name that one file leaves out because it is tied, as Hugging Face folders do, loses
 * nothing. */
static tess_status compare_names(comparison *c, int from, const tess_stored_tensor *tensor) {
    const tess_reader *other = c->sides[1 - from].reader;
    const tess_stored_tensor *twin = NULL;
    bool twin_selected = false;
    for (int32_t n = 0; n <= tensor->alias_count; n++) {
        const tess_stored_tensor *match = tess_reader_find(other, name_at(tensor, n));
        if (match) twin = match;
        twin_selected |= match && is_selected(c->opts, name_at(tensor, n));
    }
    const tess_stored_tensor *compared = NULL;
    for (int32_t n = 0; n <= tensor->alias_count; n++) {
        const char *name = name_at(tensor, n);
        const tess_stored_tensor *match = tess_reader_find(other, name);
        if (!is_selected(c->opts, name)) continue;
        if (twin && !twin_selected) {
            /* The filters left out every name under which the values would have been compared. */
            return compare_tensors(c, name, from == 0 ? tensor : twin, from == 0 ? twin : tensor);
        }
        if (!match) report_missing(c, &c->sides[from], name, twin ? CLOSE : DIFFERENT);
        if (!match || from == 1 || match == compared) continue;
        TRY(compare_tensors(c, name, tensor, match));
        compared = match;
    }
    return TESS_OK;
}

static tess_status compare_values(comparison *c, const char *name, const tess_value *a,
                                  const tess_value *b) {
    char reason[128] = "the values differ";
    distance d = {0};
    if (a->kind != b->kind || a->bytes != b->bytes) {
        d.unequal = d.beyond = 1;
    } else if (a->kind == TESS_VALUE_FLOAT) {
        TRY(compare_block(c->opts, (const char *)&a->real, TESS_F64, (const char *)&b->real,
                          TESS_F64, 0, 1, &d));
        snprintf(reason, sizeof reason, "values %s and %s", format_number(a->real).text,
                 format_number(b->real).text);
    } else if (a->kind == TESS_VALUE_INT) {
        d.unequal = d.beyond = a->integer != b->integer;
        snprintf(reason, sizeof reason, "values %" PRId64 " and %" PRId64, a->integer, b->integer);
    } else {
        d.unequal = d.beyond = memcmp(a->data, b->data, (size_t)a->bytes) != 0;
    }
    report(c, name, d.beyond ? DIFFERENT : d.unequal ? CLOSE : IDENTICAL, reason, NULL);
    return TESS_OK;
}

static tess_status compare_others(comparison *c, int from) {
    const side *own = &c->sides[from];
    const tess_stored_value *value;
    for (int64_t i = 0; !c->opts->ignore_values && (value = tess_reader_value(own->reader, i));
         i++) {
        if (!is_selected(c->opts, value->name)) continue;
        char name[TESS_FILE_MAX_NAME_BYTES + 32];
        snprintf(name, sizeof name, value->rank < 0 ? "%s" : "%s (rank %" PRId64 ")", value->name,
                 value->rank);
        const tess_stored_value *match =
            tess_reader_find_value(c->sides[1 - from].reader, value->name, value->rank);
        if (!match || match->rank != value->rank) {
            report_missing(c, own, name, DIFFERENT);
        } else if (from == 0) {
            TRY(compare_values(c, name, &value->value, &match->value));
        }
    }
    return TESS_OK;
}

static tess_status compare(comparison *c) {
    bool large = false;
    for (int s = 0; s < 2; s++) {
        side *own = &c->sides[s];
        own->path = c->opts->paths[s];
        TRY(open_reader(c->opts, own->path, &own->reader));
        TRY(select_tensors(c->opts, own->reader, &own->tensors));
        TRY(check_skipped(c->opts, own->reader, own->path));
        large |= wants_large_reads(own->reader);
    }
    TRY(check_filters_used(c->opts));
    TRY(buffer_size(c->opts, 2, 4 * MIB, large, &c->buffer_bytes));
    for (int s = 0; s < 2; s++) TRY(NEW(c->sides[s].buffer, c->buffer_bytes));
    if (c->opts->json) report_list(&c->json, "entries");
    c->bar = progress_start(c->opts, c->sides[0].tensors.bytes);
    for (int s = 0; s < 2; s++) {
        const tensor_list *tensors = &c->sides[s].tensors;
        for (int64_t i = 0; i < tensors->count; i++) {
            TRY(compare_names(c, s, tensors->items[i]));
            if (s == 0) progress_add(&c->bar, tensor_bytes(tensors->items[i]));
        }
    }
    for (int s = 0; s < 2; s++) TRY(compare_others(c, s));
    progress_hide(&c->bar);
    const json_int_t identical = c->counts[IDENTICAL], close = c->counts[CLOSE],
                     different = c->counts[DIFFERENT];
    if (!c->opts->json) {
        printf("%lld identical, %lld close, %lld different\n", identical, close, different);
        return TESS_OK;
    }
    report_fields(&c->json, json_pack("{sI sI sI}", "identical", identical, "close", close,
                                      "different", different));
    return report_end(&c->json);
}

tess_status run_diff(options *opts, bool *clean) {
    comparison c = {.opts = opts};
    const tess_status status = compare(&c);
    progress_hide(&c.bar);
    *clean = c.counts[DIFFERENT] == 0;
    for (int s = 0; s < 2; s++) {
        free(c.sides[s].buffer);
        free((void *)c.sides[s].tensors.items);
        tess_reader_release(&c.sides[s].reader);
    }
    return status;
}
