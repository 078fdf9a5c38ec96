/* A context's options: the caller's first, then the environment, then the defaults. */
#include "dtensor/runtime/parts.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

#define MAX_THREADS 4096
#define MAX_TP_CHUNKS 1024

static const char *variable(const char *name) {
    const char *text = getenv(name);
    return text && *text ? text : NULL;
}

/* Sets *value, if it is 0, to the number in the variable. */
static tess_status read_number(const char *name, double limit, bool whole, double *value) {
    const char *text = variable(name);
    if (*value != 0 || !text) return TESS_OK;
    char *end;
    *value = strtod(text, &end);
    if (*end == '\0' && *value >= 0 && *value <= limit && (!whole || *value == floor(*value))) {
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is '%s'; expected a %s from 0 to %.0f", name, text,
                     whole ? "whole number" : "number", limit);
}

/* Sets *index to the variable's place among four `words`, if it is set. */
static tess_status read_word(const char *name, const char *const words[4], int32_t *index) {
    const char *text = variable(name);
    if (!text) return TESS_OK;
    for (*index = 0; *index < 4; ++*index) {
        if (strcasecmp(text, words[*index]) == 0) return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s is '%s'; expected %s, %s, %s or %s", name, text,
                     words[0], words[1], words[2], words[3]);
}

static tess_status read_environment(tess_context_opts *opts) {
    static const char *const modes[] = {"auto", "inline", "threads", "delayed"};
    static const char *const isas[] = {"auto", "baseline", "avx2", "avx512"};
    double threads = opts->threads, check = opts->check, seed = opts->delay_seed;
    int32_t mode = (int32_t)opts->stream_mode, isa = 0;
    TESS_TRY(read_number("TESSERA_THREADS", MAX_THREADS, true, &threads));
    TESS_TRY(read_number("TESSERA_CHECK", 1, true, &check));
    TESS_TRY(read_number("TESSERA_DELAY_SEED", UINT32_MAX, true, &seed));
    TESS_TRY(read_number("TESSERA_TIMEOUT", 1e9, false, &opts->timeout_seconds));
    if (mode == TESS_STREAMS_AUTO) TESS_TRY(read_word("TESSERA_STREAMS", modes, &mode));
    /* tess_cpu_best_isa has no way to refuse a misspelling. */
    TESS_TRY(read_word("TESSERA_ISA", isas, &isa));
    opts->threads = (int32_t)threads;
    opts->check = check != 0;
    opts->delay_seed = (uint32_t)seed;
    opts->stream_mode = (tess_stream_mode)mode;
    if (!opts->delay_stream) opts->delay_stream = variable("TESSERA_DELAY_STREAM");
    if (!opts->trace_path) opts->trace_path = variable("TESSERA_TRACE");
    return TESS_OK;
}

static tess_status check_ranges(const tess_context_opts *opts) {
    const char *field = NULL;
    if ((uint32_t)opts->device > TESS_DEVICE_CUDA) field = "device";
    if (opts->gpu < 0) field = "gpu";
    if (opts->threads < 0 || opts->threads > MAX_THREADS) field = "threads";
    if (!(opts->timeout_seconds >= 0)) field = "timeout_seconds";
    if ((uint32_t)opts->stream_mode > TESS_STREAMS_DELAYED) field = "stream_mode";
    if (field) return TESS_FAIL(TESS_ERR_ARGUMENT, "tess_context_opts.%s is out of range", field);
    if (!opts->allocator.alloc == !opts->allocator.free) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "tess_context_opts.allocator needs both alloc and free");
}

tess_status tess_settings_load(tess_context *context, const tess_context_opts *opts) {
    tess_context_opts loaded;
    TESS_TRY(TESS_IMPORT(tess_context_opts, &loaded, opts));
    TESS_TRY(check_ranges(&loaded));
    TESS_TRY(read_environment(&loaded));
    double chunks = 0;
    TESS_TRY(read_number("TESSERA_TP_CHUNKS", MAX_TP_CHUNKS, true, &chunks));
    context->tp_chunks = (int64_t)chunks;
    TESS_TRY(tess_string_copy(loaded.delay_stream, &context->delay_stream));
    TESS_TRY(tess_string_copy(loaded.trace_path, &context->trace_path));
    loaded.delay_stream = context->delay_stream;
    loaded.trace_path = context->trace_path;
    if (loaded.timeout_seconds == 0) loaded.timeout_seconds = context->opts.timeout_seconds;
    context->opts = loaded;
    return TESS_OK;
}
