#include "report.h"

#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

const char *const llama_link_names[LLAMA_LINKS] = {"pp", "replicate", "dp",    "ep",
                                                   "cp", "tp",        "matrix"};

llama_traffic llama_traffic_of(const tess_model_info *i) {
    return (llama_traffic){{i->pp_bytes, i->replicate_bytes, i->dp_bytes, i->ep_bytes, i->cp_bytes,
                            i->tp_bytes, i->matrix_bytes}};
}

llama_traffic llama_traffic_so_far(const llama_trainer *t) {
    tess_model_info info = TESS_MODEL_INFO;
    tess_model_describe(t->model, &info);
    return llama_traffic_of(&info);
}

llama_traffic llama_traffic_since(const llama_trainer *t, const llama_traffic *before) {
    llama_traffic traffic = llama_traffic_so_far(t);
    for (int i = 0; i < LLAMA_LINKS; i++) traffic.bytes[i] -= before->bytes[i];
    return traffic;
}

bool llama_traffic_to_json(const llama_traffic *traffic, json_t *object) {
    int failed = 0;
    for (int i = 0; i < LLAMA_LINKS; i++) {
        char key[32];
        snprintf(key, sizeof key, "%s_bytes", llama_link_names[i]);
        failed |= json_object_set_new(object, key, json_integer(traffic->bytes[i]));
    }
    return !failed;
}

llama_meter llama_meter_start(const llama_trainer *t) {
    tess_context_reset_peaks(t->context);
    return (llama_meter){.first_step = t->step, .run_started = now(), .stats = TESS_STATS};
}

void llama_meter_begin_step(llama_meter *meter, const llama_trainer *t) {
    meter->step_started = now();
    meter->traffic = llama_traffic_so_far(t);
    tess_context_stats(t->context, &meter->stats);
}

tess_status llama_meter_end_step(llama_meter *meter, const llama_trainer *t, llama_record *record) {
    tess_stats stats = TESS_STATS;
    struct rusage usage = {0};
    tess_context_stats(t->context, &stats);
    getrusage(RUSAGE_SELF, &usage);
    enum { STOPPING, EXPOSED, RSS, DEVICE, HOST, ALLOCATIONS };
    double most[] = {[STOPPING] = record->stopping,
                     [EXPOSED] = stats.exposed_seconds - meter->stats.exposed_seconds,
                     [RSS] = 1024.0 * (double)usage.ru_maxrss,
                     [DEVICE] = (double)stats.device_peak_bytes,
                     [HOST] = (double)stats.host_peak_bytes,
                     [ALLOCATIONS] = (double)(stats.allocations - meter->stats.allocations)};
    TRY(tess_group_host_all_reduce(t->everyone, most, COUNT(most), TESS_MAX));
    record->stopping = most[STOPPING] > 0;
    record->exposed_seconds = most[EXPOSED];
    record->peak_rss_bytes = (int64_t)most[RSS];
    record->device_peak_bytes = (int64_t)most[DEVICE];
    record->host_peak_bytes = (int64_t)most[HOST];
    record->allocations = (int64_t)most[ALLOCATIONS];

    /* Muon's transfers span the mesh, so the figure of an axis that does too has counted them. */
    record->traffic = llama_traffic_since(t, &meter->traffic);
    record->traffic.bytes[LLAMA_MATRICES] = record->muon.bytes[LLAMA_MATRICES];
    for (int i = 0; i < LLAMA_MATRICES; i++) {
        record->traffic.bytes[i] -= record->muon.bytes[i];
        record->traffic.bytes[LLAMA_MATRICES] += record->muon.bytes[i];
    }
    const double ended = now();
    record->seconds = ended - meter->step_started;
    record->seconds_left = (ended - meter->run_started) / (double)(t->step - meter->first_step) *
                           (double)(t->options->steps - t->step);
    return TESS_OK;
}

static bool prints(const llama_trainer *t) {
    return tess_context_rank(t->context) == 0;
}

static FILE *log_file;

tess_status llama_report_open_log(const llama_trainer *t) {
    const char *path = t->options->log;
    if (!path || !prints(t)) return TESS_OK;
    log_file = fopen(path, "a+");
    if (!log_file) return FAIL(TESS_ERR_IO, "%s: %s", path, strerror(errno));
    struct stat info;
    char first = '{', last = '\n';
    if (fstat(fileno(log_file), &info) == 0 && S_ISREG(info.st_mode) && info.st_size > 0) {
        TRY(read_exactly(fileno(log_file), 0, &first, 1));
        TRY(read_exactly(fileno(log_file), info.st_size - 1, &last, 1));
    }
    if (first != '{' && last != '\n') {
        return FAIL(TESS_ERR_EXISTS, "%s is there already, and is not a log", path);
    }
    if (last != '\n') fputc('\n', log_file); /* a run was killed in the middle of a line */
    return TESS_OK;
}

tess_status llama_report_flush(void) {
    static int cause;
    static const char *lost;
    FILE *const files[] = {stdout, log_file};
    for (int i = 0; i < COUNT(files); i++) {
        if (!files[i] || (fflush(files[i]) == 0 && !ferror(files[i])) || cause) continue;
        cause = errno ? errno : EIO;
        lost = files[i] == stdout ? "standard output" : "the --log file";
    }
    return cause ? FAIL(TESS_ERR_IO, "cannot write to %s: %s", lost, strerror(cause)) : TESS_OK;
}

__attribute__((format(printf, 3, 0))) static void print_line(FILE *out, const char *prefix,
                                                             const char *format, va_list args) {
    char line[2 * PATH_MAX];
    vsnprintf(line, sizeof line, format, args);
    fprintf(out, "%s%s\n", prefix, line);
    (void)llama_report_flush();
}

void llama_note(const llama_trainer *t, const char *format, ...) {
    va_list args;
    va_start(args, format);
    if (prints(t)) print_line(t->options->json ? stderr : stdout, "", format, args);
    va_end(args);
}

void llama_warn(const llama_trainer *t, const char *format, ...) {
    va_list args;
    va_start(args, format);
    if (prints(t)) print_line(stderr, "tessera-llama: warning: ", format, args);
    va_end(args);
}

llama_text llama_format_bytes(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    double value = (double)bytes;
    int unit = 0;
    for (; value >= 999.5 && unit < COUNT(units) - 1; unit++) value /= 1024;
    llama_text out;
    snprintf(out.text, sizeof out.text, "%.3g %s", value, units[unit]);
    return out;
}

llama_text llama_format_params(int64_t numel) {
    const double count = (double)numel;
    llama_text out;
    snprintf(out.text, sizeof out.text, "%.2f %s parameters", count / (count < 1e9 ? 1e6 : 1e9),
             count < 1e9 ? "M" : "B");
    return out;
}

llama_text llama_format_mesh(const llama_options *o, const char *prefix) {
    const int64_t sizes[] = {o->pp, o->replicate, o->dp, o->ep, o->cp, o->tp};
    llama_text out = {""};
    for (int i = 0, used = 0; i < COUNT(sizes); i++) {
        if (sizes[i] == 1 && (i == LLAMA_PP || i == LLAMA_EP || i == LLAMA_CP)) continue;
        const char *joint = i == LLAMA_EP ? " with " : used ? " x " : "";
        used += snprintf(out.text + used, sizeof out.text - used, "%s%s%s %lld", joint, prefix,
                         llama_link_names[i], (long long)sizes[i]);
    }
    return out;
}

static llama_text format_duration(double seconds) {
    const long long whole = llround(seconds);
    llama_text out;
    snprintf(out.text, sizeof out.text, "%lld:%02lld:%02lld", whole / 3600, whole / 60 % 60,
             whole % 60);
    return out;
}

static void report_packing(const llama_trainer *t, const llama_samples *samples) {
    const llama_packing *p = &samples->packing;
    if (!p->samples) return;
    const char *path = samples->data->path;
    const long long seq = t->options->seq;
    llama_note(t, "%s: packed %lld documents into %lld samples, with %.2f%% padding", path,
               (long long)p->ends[p->samples - 1], (long long)p->samples,
               100 - 100 * (double)p->tokens / (double)(p->samples * seq));
    if (!p->too_long) return;
    llama_warn(t,
               "%s: left out %lld documents (%lld tokens) that are longer than --seq %lld; the "
               "longest has %lld",
               path, (long long)p->too_long, (long long)p->too_long_tokens, seq,
               (long long)p->longest);
}

void llama_report_start(const llama_trainer *t) {
    const llama_options *o = t->options;
    tess_model_info info = TESS_MODEL_INFO;
    tess_model_describe(t->model, &info);
    if (info.warning) llama_warn(t, "%s", info.warning);
    if (t->config.bidirectional) llama_warn(t, "the config lets each token see its own target");
    report_packing(t, &t->samples);
    report_packing(t, &t->val_samples);
    if (o->json) return;
    llama_note(t, "%s in %s on %s; %s; attention: %s", llama_format_params(info.param_numel).text,
               llama_dtype_name(o), llama_format_mesh(o, "").text,
               tess_context_describe(t->context), info.attention);
    if (info.trained_numel < info.param_numel) {
        llama_note(t, "%s are trained", llama_format_params(info.trained_numel).text);
    }
    if (o->data) {
        llama_note(t, "%s: %lld tokens (%s), %lld x %lld a step", o->data,
                   (long long)t->data.tokens, t->data.format, (long long)o->batch,
                   (long long)o->seq);
    }
    if (o->steps > 0 && t->step >= o->steps) {
        llama_note(t, "nothing to train: %s is %lld", o->epochs ? "the last step" : "--steps",
                   (long long)o->steps);
    }
}

/* JSON has no NaN or infinity, so those are null. */
static json_t *result(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

static void print_object(const llama_options *o, json_t *object) {
    if (o->json && json_dumpf(object, stdout, 0) == 0) putchar('\n');
    if (log_file && json_dumpf(object, log_file, 0) == 0) fputc('\n', log_file);
    json_decref(object);
}

static void print_json(const llama_options *o, const llama_record *r, double tokens_per_second) {
    // clang-format off
    json_t *line = json_pack("{sI so so so sI so* sb so so so sI sI sI sI so so* ss*}",
        "step", (json_int_t)r->step,
        "loss", result(r->loss),
        "grad_norm", result(r->grad_norm),
        "seconds", result(r->seconds),
        "peak_rss_mb", (json_int_t)(r->peak_rss_bytes >> 20),
        "val_loss", r->validated ? result(r->val_loss) : NULL,
        "skipped", r->skipped,
        "lr", result(r->lr),
        "tokens_per_second", result(tokens_per_second),
        "exposed_seconds", result(r->exposed_seconds),
        "device_bytes", (json_int_t)r->device_peak_bytes,
        "host_bytes", (json_int_t)r->host_peak_bytes,
        "allocations", (json_int_t)r->allocations,
        "targets", (json_int_t)r->targets,
        "epoch", result(r->epoch),
        "imbalance", r->imbalance ? result(r->imbalance) : NULL,
        "digest", *r->digest ? r->digest : NULL);
    // clang-format on
    llama_traffic_to_json(&r->traffic, line);
    print_object(o, line);
}

static void print_text(const llama_options *o, const llama_record *r, double tokens_per_second) {
    const int64_t memory = o->device == LLAMA_CUDA ? r->device_peak_bytes : r->peak_rss_bytes;
    printf(
        "step %*lld/%lld  loss %.4f  norm %.3f  lr %.2e  %.0f tokens/s  comm %2.0f%%  memory %s  "
        "%s left",
        snprintf(NULL, 0, "%lld", (long long)o->steps), (long long)r->step, (long long)o->steps,
        r->loss, r->grad_norm, r->lr, tokens_per_second, 100 * r->exposed_seconds / r->seconds,
        llama_format_bytes(memory).text, format_duration(r->seconds_left).text);
    if (r->imbalance) printf("  imbalance %.2f", r->imbalance);
    if (r->validated) printf("  validation loss %.4f", r->val_loss);
    if (*r->digest) printf("  digest %s", r->digest);
    putchar('\n');
}

bool llama_report_due(const llama_options *o, const llama_record *record) {
    return record->step == 1 || record->step % o->log_every == 0 || record->step == o->steps ||
           record->validated || record->stopping;
}

void llama_report_step(const llama_trainer *t, const llama_record *record) {
    if (!prints(t)) return;
    const llama_options *o = t->options;
    const double tokens_per_second = (double)record->tokens / record->seconds;
    const bool due = llama_report_due(o, record);
    if (due) print_json(o, record, tokens_per_second);
    if (due && !o->json) print_text(o, record, tokens_per_second);
    (void)llama_report_flush();
    if (record->skipped) {
        llama_warn(t, "skipped step %lld: %s", (long long)record->step,
                   record->targets ? "the gradient norm is not finite" : "it has no target");
    }
}

void llama_report_validation(const llama_trainer *t, const llama_record *record) {
    if (!prints(t)) return;
    print_object(t->options, json_pack("{sI so}", "step", (json_int_t)record->step, "val_loss",
                                       result(record->val_loss)));
    if (!t->options->json) {
        printf("step %lld  validation loss %.4f\n", (long long)record->step, record->val_loss);
    }
    (void)llama_report_flush();
}
