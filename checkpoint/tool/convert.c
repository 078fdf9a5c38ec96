#include "tool.h"

#include <fnmatch.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define WRITER_BYTES (17 * MIB) /* its queue of writes */

typedef struct conversion {
    options *opts;
    tess_reader *reader;
    tess_writer *writer;
    tensor_list tensors;
    char **names; /* of those tensors in the output */
    plan *plan;
    char *buffer;
    int64_t buffer_bytes, written_bytes;
    progress bar;
} conversion;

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

static bool is_folder(const char *path) {
    struct stat found;
    return stat(path, &found) == 0 && S_ISDIR(found.st_mode);
}

static bool is_or_holds(const char *outer, const char *inner) {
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
    /* No writer replaces a file of a sharded checkpoint, but it may any safetensors file. */
    if ((format == TESS_FORMAT_SAFETENSORS || format == TESS_FORMAT_DCP_SAFETENSORS) &&
        access(destination, F_OK) == 0) {
        TRY(holds_payload(c, destination, &clash));
    }
    if (!clash) return TESS_OK;
    return FAIL(TESS_ERR_EXISTS, "writing %s would destroy the source %s", destination, source);
}

/* Integers stay, and so does an optimizer's step count, which PyTorch keeps as a float. */
static tess_dtype output_dtype(const options *opts, const tess_stored_tensor *tensor) {
    const bool is_step = fnmatch("optim/*/step", tensor->name, 0) == 0;
    return opts->dtype && tess_dtype_is_float(tensor->dtype) && !is_step ? opts->dtype
                                                                         : tensor->dtype;
}

static tess_status declare_tensor(conversion *c, const tess_stored_tensor *tensor, char **name) {
    const char *first = selected_name(c->opts, tensor);
    TRY(apply_renames(c->opts, first, true, name));
    tess_layout layout = {.shape = tensor->shape};
    plan_place(c->plan, *name, &layout);
    TRY(tess_writer_add_tensor(c->writer, *name, output_dtype(c->opts, tensor), &layout));
    for (int32_t i = 0; i < tensor->alias_count; i++) {
        if (tensor->aliases[i] == first || !is_selected(c->opts, tensor->aliases[i])) continue;
        char *alias = NULL;
        TRY(apply_renames(c->opts, tensor->aliases[i], true, &alias));
        const tess_status status = tess_writer_add_alias(c->writer, alias, *name);
        free(alias);
        TRY(status);
    }
    return TESS_OK;
}

static tess_status declare_given_config(conversion *c) {
    char path[PATH_MAX + 16], *text = NULL;
    snprintf(path, sizeof path, "%s%s", c->opts->config,
             is_folder(c->opts->config) ? "/config.json" : "");
    TRY(tess_error_wrap(tess_file_read_text(path, &text), "--config"));
    const tess_value value = {
        .kind = TESS_VALUE_STRING, .data = text, .bytes = (int64_t)strlen(text)};
    const tess_status status = tess_writer_add_value(c->writer, "config", TESS_EVERY_RANK, &value);
    free(text);
    return status;
}

static tess_status declare_values(conversion *c) {
    bool has_config = c->opts->config != NULL;
    if (has_config) TRY(declare_given_config(c));
    const tess_stored_value *value;
    for (int64_t i = 0; (value = tess_reader_value(c->reader, i)); i++) {
        if (!is_selected(c->opts, value->name)) continue;
        char *name = NULL;
        TRY(apply_renames(c->opts, value->name, false, &name));
        const bool is_config = strcmp(name, "config") == 0;
        const tess_status status =
            is_config && c->opts->config
                ? TESS_OK
                : tess_writer_add_value(c->writer, name, value->rank, &value->value);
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

static tess_status declare_tokenizer(conversion *c) {
    static const char *const names[] = {"tokenizer.json",
                                        "tokenizer_config.json",
                                        "tokenizer.model",
                                        "special_tokens_map.json",
                                        "added_tokens.json",
                                        "vocab.json",
                                        "vocab.txt",
                                        "merges.txt",
                                        "spiece.model",
                                        "sentencepiece.bpe.model",
                                        "chat_template.jinja",
                                        "chat_template.json",
                                        "generation_config.json"};
    const char *folder = c->opts->config ? c->opts->config : c->opts->paths[0];
    for (size_t i = 0; i < COUNT_OF(names) && writes_hugging_face_folder(c->opts); i++) {
        char path[PATH_MAX + 32];
        struct stat found;
        snprintf(path, sizeof path, "%s/%s", folder, names[i]);
        if (stat(path, &found) == 0) TRY(tess_writer_add_file(c->writer, path));
    }
    return TESS_OK;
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
    TRY(NEW(c->names, c->tensors.count));
    for (int64_t i = 0; i < c->tensors.count; i++)
        TRY(declare_tensor(c, c->tensors.items[i], &c->names[i]));
    TRY(declare_values(c));
    TRY(declare_tokenizer(c));
    TRY(check_filters_used(opts));
    if (c->tensors.count == 0 && tess_reader_info(c->reader)->tensor_count > 0) {
        return FAIL(TESS_ERR_NOT_FOUND, "the filters leave no tensor");
    }
    return plan_check_used(c->plan);
}

static tess_status copy_tensor(conversion *c, const tess_stored_tensor *tensor, const char *name) {
    const tess_dtype dtype = output_dtype(c->opts, tensor);
    const int64_t numel = tess_shape_numel(&tensor->shape),
                  item_bytes = (int64_t)tess_dtype_bytes(dtype);
    int64_t step = c->buffer_bytes / item_bytes;
    /* Whole rows keep each read to one box. */
    const int64_t row = numel && tensor->shape.ndim ? numel / tensor->shape.dims[0] : 1;
    if (step > row) step -= step % row;
    for (int64_t begin = 0; begin < numel; begin += step) {
        const int64_t count = smaller(step, numel - begin);
        TRY(check_interruption());
        TRY(tess_reader_read_range(c->reader, tensor->name, dtype, begin, count, c->buffer));
        TRY(tess_writer_append(c->writer, name, c->buffer, count));
        c->written_bytes += count * item_bytes;
        progress_add(&c->bar, count * (int64_t)tess_dtype_bytes(tensor->dtype));
    }
    return TESS_OK;
}

static tess_status convert(conversion *c) {
    options *opts = c->opts;
    TRY(open_reader(opts, opts->paths[0], &c->reader));
    TRY(resolve_source_dtype(opts, c->reader));
    TRY(select_tensors(opts, c->reader, &c->tensors));
    TRY(check_skipped(opts, c->reader, opts->paths[0]));
    TRY(declare(c));
    catch_signals();
    c->bar = progress_start(opts, c->tensors.bytes);
    TRY(tess_writer_begin(c->writer));
    TRY(buffer_size(opts, 1, WRITER_BYTES, wants_large_reads(c->reader), &c->buffer_bytes));
    TRY(NEW(c->buffer, c->buffer_bytes));
    for (int64_t i = 0; i < c->tensors.count; i++)
        TRY(copy_tensor(c, c->tensors.items[i], c->names[i]));
    TRY(check_interruption());
    return tess_writer_publish(c->writer);
}

tess_status run_convert(options *opts) {
    conversion c = {.opts = opts};
    const tess_status status = convert(&c);
    const double seconds = progress_hide(&c.bar);
    if (status == TESS_OK && !opts->quiet) {
        put_escaped(stdout, opts->paths[1]);
        printf(": wrote %s, %s, in %.1f s\n", format_count(c.tensors.count, "tensor").text,
               format_bytes(c.written_bytes).text, seconds);
    }
    tess_writer_release(&c.writer);
    tess_reader_release(&c.reader);
    for (int64_t i = 0; c.names && i < c.tensors.count; i++) free(c.names[i]);
    free((void *)c.names);
    free((void *)c.tensors.items);
    free(c.buffer);
    plan_release(c.plan);
    return status;
}
