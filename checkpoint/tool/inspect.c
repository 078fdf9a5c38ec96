#include "tool.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/dtensor.h>

#define MAX_NAME_COLUMNS 80

typedef struct statistics {
    double min, max; /* of what is not NaN; min > max if there is nothing */
    int64_t nans, infinities;
} statistics;

typedef struct inspection {
    options *opts;
    tess_reader *reader;
    tensor_list tensors;
    double *buffer;
    int64_t buffer_numel;
    int name_columns, shape_columns;
    char digest[17];
    bool clean;
} inspection;

static tess_status measure(inspection *in, const tess_stored_tensor *tensor, statistics *stats) {
    *stats = (statistics){.min = INFINITY, .max = -INFINITY};
    const int64_t numel = tess_shape_numel(&tensor->shape);
    for (int64_t begin = 0; begin < numel; begin += in->buffer_numel) {
        const int64_t count = smaller(in->buffer_numel, numel - begin);
        TRY(tess_reader_read_range(in->reader, tensor->name, TESS_F64, begin, count, in->buffer));
        for (int64_t i = 0; i < count; i++) {
            const double x = in->buffer[i];
            stats->nans += isnan(x) != 0;
            stats->infinities += isinf(x) != 0;
            stats->min = x < stats->min ? x : stats->min;
            stats->max = x > stats->max ? x : stats->max;
        }
    }
    return TESS_OK;
}

static void print_statistics(inspection *in, const tess_stored_tensor *tensor) {
    statistics stats;
    if (tensor->opaque_type) return;
    if (measure(in, tensor, &stats) != TESS_OK) {
        in->clean = false;
        fputs("  ", stdout);
        put_escaped(stdout, tess_error_message());
        return;
    }
    if (stats.min <= stats.max) {
        printf(" %13.6g %13.6g", stats.min, stats.max);
    } else {
        printf(" %13s %13s", "-", "-");
    }
    printf(" %7" PRId64 " %7" PRId64, stats.nans, stats.infinities);
}

static void print_summary(const inspection *in) {
    const tess_file_info *info = tess_reader_info(in->reader);
    int64_t numel = 0;
    for (int64_t i = 0; i < in->tensors.count; i++)
        numel += tess_shape_numel(&in->tensors.items[i]->shape);
    put_escaped(stdout, in->opts->paths[0]);
    printf(": %s, %s, %s, %s\n", tess_format_name(info->format),
           format_count(in->tensors.count, "tensor").text, format_count(numel, "element").text,
           format_bytes(in->tensors.bytes).text);
    if (in->opts->digest) printf("digest %s\n", in->digest);
    if (info->run) {
        printf("checkpoint %016" PRIx64 " of run %016" PRIx64, info->id, info->run);
        if (info->parent) printf(", trained from %016" PRIx64, info->parent);
        putchar('\n');
    }
    if (info->rank_count == 0) return;
    printf("saved by %s", format_count(info->rank_count, "rank").text);
    for (int axis = 0; axis < info->mesh.ndim; axis++) {
        fputs(axis ? " x " : " on the mesh ", stdout);
        put_escaped(stdout, info->axis_names[axis]);
        printf("=%" PRId64, info->mesh.dims[axis]);
    }
    putchar('\n');
}

static void print_tensors(inspection *in) {
    in->name_columns = (int)strlen("tensor");
    in->shape_columns = (int)strlen("shape");
    for (int64_t i = 0; i < in->tensors.count; i++) {
        const tess_stored_tensor *tensor = in->tensors.items[i];
        const int name = put_escaped(NULL, tensor->name);
        const int shape = (int)strlen(tess_shape_format(&tensor->shape).text);
        if (name > in->name_columns && name <= MAX_NAME_COLUMNS) in->name_columns = name;
        if (shape > in->shape_columns) in->shape_columns = shape;
    }
    if (in->tensors.count == 0) return;
    printf("\n%-*s  %-7s  %-*s %10s", in->name_columns, "tensor", "dtype", in->shape_columns,
           "shape", "size");
    if (in->opts->stats) printf(" %13s %13s %7s %7s", "min", "max", "nan", "inf");
    putchar('\n');
    for (int64_t i = 0; i < in->tensors.count; i++) {
        const tess_stored_tensor *tensor = in->tensors.items[i];
        put_padded(tensor->name, in->name_columns);
        printf("  %-7s  %-*s %10s", type_name(tensor), in->shape_columns,
               tess_shape_format(&tensor->shape).text, format_bytes(tensor_bytes(tensor)).text);
        if (in->opts->stats) print_statistics(in, tensor);
        for (int32_t a = 0; a < tensor->alias_count; a++) {
            fputs(a ? ", " : "  tied: ", stdout);
            put_escaped(stdout, tensor->aliases[a]);
        }
        putchar('\n');
    }
}

static void print_others(const inspection *in) {
    const tess_stored_value *value;
    for (int64_t i = 0, shown = 0; (value = tess_reader_value(in->reader, i)); i++) {
        if (!is_selected(in->opts, value->name)) continue;
        if (shown++ == 0) puts("\nvalues");
        put_escaped(stdout, value->name);
        if (value->rank != TESS_EVERY_RANK) printf(" (rank %" PRId64 ")", value->rank);
        fputs(" = ", stdout);
        put_value(&value->value);
        putchar('\n');
    }
    const tess_skipped_entry *entry;
    for (int64_t i = 0, shown = 0; (entry = tess_reader_skipped(in->reader, i)); i++) {
        if (!is_selected(in->opts, entry->name)) continue;
        if (shown++ == 0) puts("\nnot readable");
        put_line(entry->name, entry->reason);
    }
}

static json_t *describe_integers(const int64_t *values, int64_t count) {
    json_t *array = json_array();
    for (int64_t i = 0; i < count; i++) array = appended(array, json_integer(values[i]));
    return array;
}

static json_t *describe_bytes(const uint8_t *data, int64_t bytes) {
    char *digits = calloc((size_t)bytes + 1, 2);
    for (int64_t i = 0; digits && i < bytes; i++) snprintf(digits + 2 * i, 3, "%02x", data[i]);
    json_t *string = json_string(digits);
    free(digits);
    return string;
}

static json_t *describe_value(const tess_stored_value *stored) {
    static const char *const kinds[] = {"", "int", "float", "string", "bytes"};
    const tess_value *value = &stored->value;
    json_t *content = value->kind == TESS_VALUE_INT     ? json_integer(value->integer)
                      : value->kind == TESS_VALUE_FLOAT ? as_json_number(value->real)
                      : value->kind == TESS_VALUE_STRING
                          ? as_json_text(value->data)
                          : describe_bytes(value->data, value->bytes);
    json_t *rank = stored->rank == TESS_EVERY_RANK ? NULL : json_integer(stored->rank);
    return json_pack("{so so* ss so}", "name", as_json_text(stored->name), "rank", rank, "kind",
                     kinds[value->kind], "value", content);
}

static json_t *describe_statistics(inspection *in, const tess_stored_tensor *tensor) {
    statistics stats;
    if (measure(in, tensor, &stats) != TESS_OK) {
        in->clean = false;
        return json_pack("{so}", "error", as_json_text(tess_error_message()));
    }
    const bool any = stats.min <= stats.max;
    return json_pack("{so so sI sI}", "min", any ? as_json_number(stats.min) : json_null(), "max",
                     any ? as_json_number(stats.max) : json_null(), "nans", (json_int_t)stats.nans,
                     "infinities", (json_int_t)stats.infinities);
}

static json_t *describe_tensor(inspection *in, const tess_stored_tensor *tensor) {
    json_t *aliases = json_array();
    for (int32_t a = 0; a < tensor->alias_count; a++) {
        aliases = appended(aliases, as_json_text(tensor->aliases[a]));
    }
    json_t *object = json_pack("{so ss so sI so}", "name", as_json_text(tensor->name), "dtype",
                               type_name(tensor), "shape",
                               describe_integers(tensor->shape.dims, tensor->shape.ndim), "bytes",
                               (json_int_t)tensor_bytes(tensor), "aliases", aliases);
    return in->opts->stats && !tensor->opaque_type ? joined(object, describe_statistics(in, tensor))
                                                   : object;
}

static tess_status print_json(inspection *in) {
    const tess_file_info *info = tess_reader_info(in->reader);
    json_report json = {0};
    report_fields(&json,
                  json_pack("{ss sI sI}", "format", tess_format_name(info->format), "bytes",
                            (json_int_t)in->tensors.bytes, "ranks", (json_int_t)info->rank_count));
    if (in->opts->digest) report_fields(&json, json_pack("{ss}", "digest", in->digest));
    report_list(&json, "mesh");
    for (int64_t axis = 0; axis < info->mesh.ndim; axis++) {
        report_item(&json, json_pack("{so sI}", "name", as_json_text(info->axis_names[axis]),
                                     "size", (json_int_t)info->mesh.dims[axis]));
    }
    report_list(&json, "tensors");
    for (int64_t i = 0; i < in->tensors.count; i++) {
        report_item(&json, describe_tensor(in, in->tensors.items[i]));
    }
    report_list(&json, "values");
    const tess_stored_value *value;
    for (int64_t i = 0; (value = tess_reader_value(in->reader, i)); i++) {
        if (is_selected(in->opts, value->name)) report_item(&json, describe_value(value));
    }
    report_list(&json, "skipped");
    const tess_skipped_entry *entry;
    for (int64_t i = 0; (entry = tess_reader_skipped(in->reader, i)); i++) {
        if (is_selected(in->opts, entry->name)) report_reason(&json, entry->name, entry->reason);
    }
    return report_end(&json);
}

static tess_status draw(const tess_stored_tensor *tensor, const tess_stored_box *stored,
                        int64_t count) {
    tess_box *boxes = NULL;
    int32_t *holders = NULL;
    char *picture = NULL;
    tess_status status = NEW(boxes, count);
    if (status == TESS_OK) status = NEW(holders, count);
    for (int64_t i = 0; status == TESS_OK && i < count; i++) {
        boxes[i] = stored[i].box;
        holders[i] = (int32_t)(stored[i].rank < 0 ? i : stored[i].rank);
    }
    if (status == TESS_OK)
        status = tess_boxes_draw(&tensor->shape, boxes, holders, count, &picture);
    if (status == TESS_OK) printf("\n%s\n", picture);
    free(picture);
    free(holders);
    free(boxes);
    return status;
}

static void print_box(const tess_stored_box *stored, int64_t index) {
    const tess_box *box = &stored->box;
    printf("%s %" PRId64 ": [", stored->rank < 0 ? "piece" : "rank",
           stored->rank < 0 ? index : stored->rank);
    for (int32_t d = 0; d < box->ndim; d++) {
        printf("%s%" PRId64 ":%" PRId64, d ? ", " : "", box->start[d],
               box->start[d] + box->size[d]);
    }
    fputs(stored->file ? "] in " : "]", stdout);
    if (stored->file) put_escaped(stdout, stored->file);
    putchar('\n');
}

static json_t *describe_box(const tess_stored_box *stored) {
    const tess_box *box = &stored->box;
    return json_pack("{so so so* so*}", "start", describe_integers(box->start, box->ndim), "size",
                     describe_integers(box->size, box->ndim), "rank",
                     stored->rank >= 0 ? json_integer(stored->rank) : NULL, "file",
                     stored->file ? as_json_text(stored->file) : NULL);
}

static tess_status print_shards(inspection *in) {
    char in_model[TESS_FILE_MAX_NAME_BYTES + 8];
    snprintf(in_model, sizeof in_model, "model/%s", in->opts->shards);
    const char *name =
        tess_reader_find(in->reader, in_model) && !tess_reader_find(in->reader, in->opts->shards)
            ? in_model
            : in->opts->shards;
    const tess_stored_box *boxes = NULL;
    int64_t count = 0;
    TRY(tess_reader_boxes(in->reader, name, &boxes, &count));
    const tess_stored_tensor *tensor = tess_reader_find(in->reader, name);
    if (in->opts->json) {
        json_report json = {0};
        report_fields(&json, describe_tensor(in, tensor));
        report_list(&json, "shards");
        for (int64_t i = 0; i < count; i++) report_item(&json, describe_box(&boxes[i]));
        return report_end(&json);
    }
    put_escaped(stdout, tensor->name);
    printf(": %s %s in %s\n", type_name(tensor), tess_shape_format(&tensor->shape).text,
           format_count(count, "piece").text);
    if (count > 0) TRY(draw(tensor, boxes, count));
    for (int64_t i = 0; i < count; i++) print_box(&boxes[i], i);
    return TESS_OK;
}

static tess_status inspect(inspection *in) {
    TRY(open_reader(in->opts, in->opts->paths[0], &in->reader));
    TRY(select_tensors(in->opts, in->reader, &in->tensors));
    TRY(check_filters_used(in->opts));
    if (in->opts->stats) {
        TRY(buffer_size(in->opts, 1, 0, wants_large_reads(in->reader), &in->buffer_numel));
        in->buffer_numel /= (int64_t)sizeof *in->buffer;
        TRY(NEW(in->buffer, in->buffer_numel));
    }
    if (in->opts->shards) return print_shards(in);
    uint64_t sum = 0, digest = 0;
    for (int64_t i = 0; in->opts->digest && i < in->tensors.count; i++, sum += digest) {
        TRY(tess_reader_digest(in->reader, in->tensors.items[i]->name, &digest));
    }
    snprintf(in->digest, sizeof in->digest, "%016" PRIx64, sum);
    if (in->opts->json) return print_json(in);
    print_summary(in);
    print_tensors(in);
    print_others(in);
    return TESS_OK;
}

tess_status run_inspect(options *opts, bool *clean) {
    inspection in = {.opts = opts, .clean = true};
    const tess_status status = inspect(&in);
    *clean = in.clean;
    free(in.buffer);
    free((void *)in.tensors.items);
    tess_reader_release(&in.reader);
    return status;
}
