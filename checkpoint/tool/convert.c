#include "convert.h"

#include <fnmatch.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define WRITER_BYTES (17 * MIB) /* its queue of writes */

static volatile sig_atomic_t interrupted;

static void note_signal(int number) {
    interrupted = number;
}

/* A signal or a file size limit must end in a clean-up, not in a half-written draft. */
static void catch_signals(void) {
    static const int fatal[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < COUNT_OF(fatal); i++) {
        const struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
        struct sigaction before;
        if (sigaction(fatal[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(fatal[i], &action, NULL);
    }
    signal(SIGXFSZ, SIG_IGN);
}

static tess_status check_interruption(void) {
    return interrupted ? FAIL(TESS_ERR_STATE, "interrupted; nothing was written") : TESS_OK;
}

bool is_folder(const char *path) {
    struct stat found;
    return stat(path, &found) == 0 && S_ISDIR(found.st_mode);
}

bool is_or_holds(const char *outer, const char *inner) {
    char from[PATH_MAX], to[PATH_MAX];
    if (!realpath(inner, from) || !realpath(outer, to)) return false;
    const size_t length = strlen(to);
    return strncmp(from, to, length) == 0 && (!from[length] || from[length] == '/');
}

/* Whether the file at `path` has payload of a source that is several files. */
static tess_status holds_payload(const conversion *c, const char *path, bool *holds) {
    const char *source = c->opts->paths[0], *slash = strrchr(source, '/');
    char file[2 * PATH_MAX];
    /* The source is their folder, or an index in it. */
    const int start = is_folder(source) ? snprintf(file, PATH_MAX, "%s/", source)
                                        : snprintf(file, PATH_MAX, "%.*s",
                                                   slash ? (int)(slash + 1 - source) : 0, source);
    const tess_stored_tensor *tensor;
    for (int64_t t = 0; !*holds && (tensor = tess_reader_tensor(c->reader, t)); t++) {
        const tess_stored_box *boxes;
        int64_t count;
        TRY(tess_reader_boxes(c->reader, tensor->name, &boxes, &count));
        for (int64_t i = 0; i < count && boxes[i].file && !*holds; i++) {
            snprintf(file + smaller(start, PATH_MAX), PATH_MAX, "%s", boxes[i].file);
            *holds = is_or_holds(path, file);
        }
    }
    return TESS_OK;
}

static tess_status check_apart(const conversion *c) {
    const char *source = c->opts->paths[0], *destination = c->opts->paths[1];
    const tess_format format = tess_reader_info(c->reader)->format;
    bool clash = is_or_holds(destination, source);
    /* No writer replaces a file of a sharded checkpoint, but it may any other. */
    if (format != TESS_FORMAT_SHARDED && access(destination, F_OK) == 0) {
        TRY(holds_payload(c, destination, &clash));
    }
    if (c->opts->merge && is_or_holds(destination, c->opts->merge)) {
        source = c->opts->merge;
        clash = true;
    }
    if (!clash) return TESS_OK;
    return FAIL(TESS_ERR_EXISTS, "writing %s would destroy the source %s", destination, source);
}

tess_status add_output(conversion *c, const char *name, view *tensor) {
    if (c->output_count == c->output_room) {
        c->output_room = 2 * c->output_room + 64;
        output *larger = reallocarray(c->outputs, (size_t)c->output_room, sizeof *larger);
        if (!larger) return FAIL(TESS_ERR_MEMORY, "out of memory");
        c->outputs = larger;
    }
    output *added = &c->outputs[c->output_count++];
    *added = (output){strdup(name), tensor};
    return added->name ? TESS_OK : FAIL(TESS_ERR_MEMORY, "out of memory");
}

/* A stored tensor under its selected names, with its scales applied and its adapter merged. */
static tess_status take_tensor(conversion *c, const tess_stored_tensor *stored) {
    view *tensor = NULL;
    TRY(view_stored(c, c->reader, stored, &tensor));
    TRY(dequantise(c, stored, &tensor));
    if (!tensor) return TESS_OK;
    TRY(merge_adapter(c, stored, &tensor));
    tensor->is_step = fnmatch("optim/*/step", stored->name, 0) == 0;
    for (int32_t i = 0; i <= stored->alias_count; i++) {
        if (!is_selected(c->opts, name_at(stored, i))) continue;
        char *name = NULL;
        tess_status status = apply_renames(c->opts, name_at(stored, i), true, &name);
        if (status == TESS_OK) status = add_output(c, name, tensor);
        free(name);
        TRY(status);
    }
    return TESS_OK;
}

static tess_status choose_outputs(conversion *c) {
    TRY(read_configs(c));
    TRY(survey_quantisation(c));
    TRY(open_adapters(c));
    for (int64_t i = 0; i < c->tensors.count; i++) TRY(take_tensor(c, c->tensors.items[i]));
    TRY(reshape_outputs(c));
    TRY(settle_config(c));
    return c->opts->writer.adapter ? prepare_for_peft(c) : TESS_OK;
}

/* Integers stay, and so does an optimizer's step count, which PyTorch keeps as a float. */
static tess_dtype output_dtype(const options *opts, const view *tensor) {
    return opts->dtype && tess_dtype_is_float(tensor->dtype) && !tensor->is_step ? opts->dtype
                                                                                 : tensor->dtype;
}

static tess_status declare_tensor(conversion *c, const output *out) {
    view *tensor = out->tensor;
    if (tensor->name) return tess_writer_add_alias(c->writer, out->name, tensor->name);
    tensor->name = out->name;
    tess_layout layout = {.shape = tensor->shape};
    plan_place(c->plan, out->name, &layout);
    const tess_dtype dtype = output_dtype(c->opts, tensor);
    TRY(tess_writer_add_tensor(c->writer, out->name, dtype, &layout));
    if (tensor->opaque_type &&
        tess_writer_set_opaque_type(c->writer, tensor->opaque_type) != TESS_OK) {
        return FAIL(TESS_ERR_UNSUPPORTED,
                    "--to %s cannot hold '%s', which is %s; --exclude leaves it out",
                    tess_format_name(c->opts->writer.format), out->name, tensor->opaque_type);
    }
    c->written_count++;
    if (!__builtin_add_overflow(c->written_bytes,
                                tess_shape_numel(&tensor->shape) * (int64_t)tess_dtype_bytes(dtype),
                                &c->written_bytes)) {
        return TESS_OK;
    }
    return FAIL(TESS_ERR_ARGUMENT, "the tensors are too large for any file");
}

static tess_status declare_values(conversion *c) {
    bool has_config = c->config != NULL;
    if (has_config) {
        const tess_value text = {TESS_VALUE_STRING, .data = c->config,
                                 .bytes = (int64_t)strlen(c->config)};
        TRY(tess_writer_add_value(c->writer, "config", TESS_EVERY_RANK, &text));
    }
    const tess_stored_value *value;
    for (int64_t i = 0; !c->opts->writer.adapter && (value = tess_reader_value(c->reader, i));
         i++) {
        if (!is_selected(c->opts, value->name)) continue;
        char *name = NULL;
        tess_status status = apply_renames(c->opts, value->name, false, &name);
        const bool is_config = status == TESS_OK && strcmp(name, "config") == 0;
        if (status == TESS_OK && !(is_config && c->config))
            status = tess_writer_add_value(c->writer, name, value->rank, &value->value);
        has_config |=
            is_config && value->value.kind == TESS_VALUE_STRING && value->rank == TESS_EVERY_RANK;
        free(name);
        TRY(status);
    }
    if (!has_config && writes_hugging_face_folder(c->opts)) {
        complain("warning: the source has no config, so the folder gets no config.json and "
                 "transformers cannot load it alone; --config DIR supplies one");
    }
    return TESS_OK;
}

/* dcp.load refuses a state dict with keys that the checkpoint lacks. */
static void warn_of_param_groups(const conversion *c) {
    if (c->opts->writer.format != TESS_FORMAT_DCP) return;
    const tess_stored_value *groups =
        tess_reader_find_value(c->reader, "optim/param_groups/0/params", 0);
    for (int64_t i = 0; i < c->output_count && !groups; i++) {
        if (fnmatch("optim/*/*", c->outputs[i].name, 0) != 0) continue;
        complain("warning: the source has no param_groups, so give dcp.load {\"optim\": "
                 "{\"state\": optim[\"state\"]}}");
        return;
    }
}

static tess_status declare(conversion *c) {
    const options *opts = c->opts;
    TRY(check_apart(c));
    const tess_status status = tess_writer_create(opts->paths[1], &opts->writer, &c->writer);
    if (status == TESS_ERR_EXISTS && !opts->writer.overwrite) {
        return FAIL(status, "%s already exists; --force replaces it", opts->paths[1]);
    }
    TRY(status);
    TRY(plan_create(opts, &c->plan));
    TRY(choose_outputs(c));
    for (int64_t i = 0; i < c->output_count; i++) TRY(declare_tensor(c, &c->outputs[i]));
    TRY(declare_values(c));
    TRY(check_filters_used(opts));
    if (c->output_count == 0 && tess_reader_info(c->reader)->tensor_count > 0) {
        return FAIL(TESS_ERR_NOT_FOUND, "the filters leave no tensor");
    }
    TRY(plan_check_used(c->plan));
    warn_of_param_groups(c);
    return declare_side_files(c);
}

static bool reads_large(const conversion *c) {
    return wants_large_reads(c->reader) || c->transposes;
}

static tess_status copy_tensor(conversion *c, const view *tensor) {
    const tess_dtype dtype = output_dtype(c->opts, tensor);
    const int64_t numel = tess_shape_numel(&tensor->shape),
                  item_bytes = (int64_t)tess_dtype_bytes(dtype);
    int64_t step = c->buffer_bytes / view_element_bytes(tensor, dtype), overflows = 0;
    /* What is cast is searched for overflows, and so should stay in the core's cache. */
    if (dtype != tensor->dtype && !tensor->computed && !reads_large(c))
        step = smaller(step, MIB / 4 / item_bytes);
    /* Whole rows keep each read to one box. */
    const int64_t row = numel && tensor->shape.ndim ? numel / tensor->shape.dims[0] : 1;
    if (step > row) step -= step % row;
    for (int64_t begin = 0; begin < numel; begin += step) {
        const int64_t count = smaller(step, numel - begin);
        TRY(check_interruption());
        TRY(view_cast_range(tensor, dtype, begin, count, c->buffer, &overflows));
        TRY(tess_writer_append(c->writer, tensor->name, c->buffer, count));
        progress_add(&c->bar, count * item_bytes);
    }
    if (!overflows) return TESS_OK;
    progress_hide(&c->bar);
    complain("warning: '%s': %s too large for %s became %s", tensor->name,
             format_count(overflows, "finite value").text, tess_dtype_name(dtype),
             dtype == TESS_F8_E4M3 ? "NaN" : "infinite");
    return TESS_OK;
}

static tess_status convert(conversion *c) {
    options *opts = c->opts;
    TRY(open_reader(opts, opts->paths[0], &c->reader));
    TRY(resolve_source_dtype(opts, c->reader));
    TRY(select_tensors(opts, c->reader, &c->tensors));
    TRY(check_skipped(opts, c->reader, opts->paths[0]));
    TRY(check_models(opts, c->reader));
    TRY(declare(c));
    catch_signals();
    c->bar = progress_start(opts, c->written_bytes);
    TRY(tess_writer_begin(c->writer));
    const int64_t reserved = WRITER_BYTES + (c->adapters || c->transposes ? VIEW_BYTES : 0);
    TRY(buffer_size(opts, 1, reserved, reads_large(c), &c->buffer_bytes));
    TRY(NEW(c->buffer, c->buffer_bytes + 4));
    for (const output *out = c->outputs; out < c->outputs + c->output_count; out++) {
        if (out->tensor->name == out->name) TRY(copy_tensor(c, out->tensor));
    }
    TRY(check_interruption());
    return tess_writer_publish(c->writer);
}

tess_status run_convert(options *opts) {
    conversion c = {.opts = opts};
    const tess_status status = convert(&c);
    const double seconds = progress_hide(&c.bar);
    if (status == TESS_OK && !opts->quiet) {
        put_escaped(stdout, opts->paths[1]);
        printf(": wrote %s, %s, in %.1f s\n", format_count(c.written_count, "tensor").text,
               format_bytes(c.written_bytes).text, seconds);
    }
    tess_writer_release(&c.writer);
    tess_reader_release(&c.reader);
    close_adapters(c.adapters);
    for (int64_t i = 0; i < c.output_count; i++) free(c.outputs[i].name);
    free(c.outputs);
    views_release(c.views);
    json_decref(c.stored_config);
    json_decref(c.given_config);
    free(c.config);
    free((void *)c.tensors.items);
    free(c.buffer);
    plan_release(c.plan);
    return status;
}
