/* The parts of the `tessera` command. It uses the library's public headers only. */
#ifndef TESSERA_TOOL_H
#define TESSERA_TOOL_H

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/files.h>

enum { EXIT_USAGE = 2 };

#define MIB (INT64_C(1) << 20)
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define FAIL(status, ...) (tess_error_set((status), __VA_ARGS__), (status))

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const tess_status try_status = (call);                                                     \
        if (try_status != TESS_OK) return try_status;                                              \
    } while (0)

/* Points `pointer` at `count` zeroed items and one to spare; evaluates to a status. */
#define NEW(pointer, count)                                                                        \
    (((pointer) = calloc((size_t)(count) + 1, sizeof *(pointer)))                                  \
         ? TESS_OK                                                                                 \
         : FAIL(TESS_ERR_MEMORY, "out of memory"))

static inline bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static inline bool ends_with(const char *text, const char *suffix) {
    const size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

static inline int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

/* options.c: the command line. */

typedef enum command { INSPECT, VERIFY, DIFF, CONVERT, INDEX } command;

typedef enum filter_kind { ONLY, INCLUDE, EXCLUDE, RENAME, SPLIT, JOIN, TRANSPOSE } filter_kind;

typedef struct filter {
    filter_kind kind;
    const char *text;
    bool used;
} filter;

typedef struct options {
    command command;
    const char *paths[2];
    filter *filters;
    int filter_count;
    int64_t max_memory_bytes;
    bool help, version, json, skip_checksums;
    bool stats, digest;           /* inspect */
    const char *shards;           /* inspect */
    bool tolerant, ignore_values; /* diff */
    double atol, rtol;            /* diff */
    /* convert */
    tess_writer_opts writer;
    char *axis_names[TESS_MAX_AXES];
    tess_dtype dtype;
    bool source_dtype;
    const char *config, *plan, *merge;
    bool quiet, force, no_sync;
} options;

/* A failure is wrong usage. Clear the options after one too. */
tess_status options_parse(int argc, char **argv, options *opts);
void options_clear(options *opts);
void print_help(void);
bool writes_hugging_face_folder(const options *opts);
tess_status parse_float_dtype(const char *text, tess_dtype *dtype);

/* source_dtype.c: sets opts->dtype if --dtype is "source". */
tess_status resolve_source_dtype(options *opts, const tess_reader *reader);

/* selection.c: which names the filters keep, and what they are renamed to. */

bool is_selected(options *opts, const char *name);
/* The first of the tensor's names that is selected, or NULL. */
const char *selected_name(options *opts, const tess_stored_tensor *tensor);
/* Name number `index` of a tensor: its own is 0, and its aliases follow. */
const char *name_at(const tess_stored_tensor *tensor, int32_t index);
bool matches(const char *pattern, const char *name);
/* Whether the pattern matches the name, or model/X where that is optim/X/<state>. */
bool matches_parameter(const char *pattern, const char *name);
/* The new name, for free(). */
tess_status apply_renames(options *opts, const char *name, bool is_tensor, char **renamed);
/* Fails if a filter has matched nothing so far; an idle --exclude is only a warning. */
tess_status check_filters_used(const options *opts);

typedef struct tensor_list {
    const tess_stored_tensor **items;
    int64_t count, bytes;
} tensor_list;

/* The selected tensors, with numbers in their names in numerical order. Free `items`. */
tess_status select_tensors(options *opts, const tess_reader *reader, tensor_list *list);

/* Fails if a selected tensor or a damaged value cannot be read, and warns of lesser things. */
tess_status check_skipped(options *opts, const tess_reader *reader, const char *path);

/* rule.c: the argument of --split or --join. */

enum { MAX_PARTS = 64 };

typedef struct fusion {
    char text[4 * TESS_FILE_MAX_NAME_BYTES];
    const char *whole, *parts[MAX_PARTS]; /* patterns, in `text` */
    int64_t shares[MAX_PARTS], groups;
    int count, dim;
} fusion;

typedef struct name_text {
    char text[2 * TESS_FILE_MAX_NAME_BYTES];
} name_text;

tess_status fusion_parse(filter_kind kind, const char *text, fusion *f);
/* If `from` matches a run of whole components of `name`, puts `to` in its place. */
bool substitute(const char *name, const char *from, const char *to, name_text *out);

/* models.c: checkpoints with several copies of the weights. */

/* Warns if the filters choose among copies. Fails if they ask for "model" and none is called so. */
tess_status check_models(options *opts, const tess_reader *reader);

/* plan.c: how convert cuts tensors over a mesh. */

typedef struct plan plan;
/* Reads --plan, or makes the default. Release it after a failure too. */
tess_status plan_create(const options *opts, plan **out);
tess_status plan_parse(const options *opts, const char *text, plan **out);
/* Sets the placements of a layout that has its shape. */
void plan_place(plan *p, const char *name, tess_layout *layout);
tess_status plan_check_used(const plan *p);
void plan_release(plan *p);

/* reading.c: reading within the memory limit. */

tess_status open_reader(const options *opts, const char *path, tess_reader **reader);
int64_t tensor_bytes(const tess_stored_tensor *tensor);
const char *type_name(const tess_stored_tensor *tensor);

/* How large each of `count` buffers may be, given what the process holds and `reserved_bytes` more.
 * `large` asks for all that there is room for, where a few MiB would otherwise do. */
tess_status buffer_size(const options *opts, int count, int64_t reserved_bytes, bool large,
                        int64_t *bytes);
/* Whether the reader gains from large reads, as compressed chunks that span many rows do. */
bool wants_large_reads(const tess_reader *reader);

/* output.c: whatever comes from a file is printed through these. */

/* Escapes control characters and malformed UTF-8. Returns the columns taken; `to` may be NULL. */
int put_escaped(FILE *to, const char *text);
/* Prints to standard output, escaped and padded to `width` columns. */
void put_padded(const char *text, int width);
/* "<name>: <text>" on a line of standard output. */
void put_line(const char *name, const char *text);
/* A value for people: long ones are cut short. */
void put_value(const tess_value *value);
/* One escaped line on standard error. */
void complain(const char *format, ...) TESS_PRINTF(1);

/* Malformed UTF-8 is spelt out, and a number that is not finite is a string. */
json_t *as_json_text(const char *text);
json_t *as_json_number(double value);
/* These take over both arguments. Like Jansson's constructors they give NULL if memory is short. */
json_t *joined(json_t *object, json_t *more);
json_t *appended(json_t *array, json_t *item);

/* One JSON object on standard output, written an item at a time so that a list of any length needs
 * no memory. Starts as zeros. The calls take over their values, and the last reports any NULL. */
typedef struct json_report {
    bool begun, in_list, failed;
    int64_t items;
} json_report;

void report_fields(json_report *report, json_t *object);
void report_list(json_report *report, const char *key);
void report_item(json_report *report, json_t *item);
void report_reason(json_report *report, const char *name, const char *reason);
tess_status report_end(json_report *report);

typedef struct short_text {
    char text[40];
} short_text;

short_text format_bytes(int64_t bytes);
/* The shortest text that reads back as `value`. */
short_text format_number(double value);
/* "1 tensor", "2 tensors". */
short_text format_count(int64_t count, const char *noun);

/* Shown on standard error, and only if that is a terminal. */
typedef struct progress {
    int64_t total_bytes, done_bytes;
    double started, shown;
    bool enabled, visible;
} progress;

progress progress_start(const options *opts, int64_t total_bytes);
void progress_add(progress *p, int64_t bytes);
/* Wipes the line, which the next update draws again. Returns the seconds since the start. */
double progress_hide(progress *p);

/* The commands. `*clean` starts true, and false makes the exit status 1 with no further message. */
tess_status run_inspect(options *opts, bool *clean);
tess_status run_verify(options *opts, bool *clean);
tess_status run_diff(options *opts, bool *clean);
tess_status run_convert(options *opts);

#endif
