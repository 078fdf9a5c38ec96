#include "tool.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <wchar.h>
#include <wctype.h>

#define SHOWN_CHARACTERS 60

/* Decodes one character; a malformed byte gives WEOF. Returns the bytes taken. */
static size_t next_character(const char *text, wint_t *character) {
    mbstate_t state = {0};
    wchar_t wide = 0;
    const size_t bytes = mbrtowc(&wide, text, strnlen(text, 4), &state);
    const bool valid = bytes >= 1 && bytes <= 4 && wide <= 0x10FFFF;
    *character = valid ? (wint_t)wide : WEOF;
    return valid ? bytes : 1;
}

/* Invisible and direction-changing characters could make one name look like another. */
static bool is_safe(wint_t c) {
    const bool invisible = (c >= 0x200B && c <= 0x200F) || (c >= 0x2028 && c <= 0x202E) ||
                           (c >= 0x2060 && c <= 0x2069) || c == 0x61C || c == 0xFEFF;
    return c != WEOF && iswprint(c) && !invisible;
}

int put_escaped(FILE *to, const char *text) {
    int columns = 0;
    for (size_t bytes; *text; text += bytes) {
        wint_t c;
        bytes = next_character(text, &c);
        char escape[16] = "";
        if (c == '\\' || c == '\n' || c == '\t') {
            snprintf(escape, sizeof escape, "\\%c", c == '\n' ? 'n' : c == '\t' ? 't' : '\\');
        } else if (!is_safe(c) && bytes == 1) {
            snprintf(escape, sizeof escape, "\\x%02x", (unsigned char)*text);
        } else if (!is_safe(c)) {
            snprintf(escape, sizeof escape, c > 0xFFFF ? "\\U%08x" : "\\u%04x", (unsigned)c);
        }
        columns += *escape ? (int)strlen(escape) : wcwidth((wchar_t)c);
        if (to) fwrite(*escape ? escape : text, 1, *escape ? strlen(escape) : bytes, to);
    }
    return columns;
}

void put_padded(const char *text, int width) {
    const int taken = put_escaped(stdout, text);
    printf("%*s", taken < width ? width - taken : 0, "");
}

json_t *as_json_text(const char *text) {
    char *valid = malloc(4 * strlen(text) + 1), *end = valid;
    for (size_t bytes; valid && *text; text += bytes) {
        wint_t c;
        bytes = next_character(text, &c);
        end = c == WEOF ? end + sprintf(end, "\\x%02x", (unsigned char)*text)
                        : mempcpy(end, text, bytes);
    }
    json_t *string = valid ? json_stringn(valid, (size_t)(end - valid)) : NULL;
    free(valid);
    return string;
}

short_text format_number(double value) {
    short_text out;
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(out.text, sizeof out.text, "%.*g", digits, value);
        if (strtod(out.text, NULL) == value) break;
    }
    return out;
}

json_t *as_json_number(double value) {
    if (isfinite(value)) return json_real(value);
    return json_string(isnan(value) ? "nan" : value > 0 ? "inf" : "-inf");
}

/* In ASCII, so that no name can control a terminal. */
static void dump(json_report *report, const char *before, json_t *value, size_t flags) {
    fputs(before, stdout);
    report->failed |= !value;
    json_dumpf(value, stdout, flags | JSON_ENSURE_ASCII);
    json_decref(value);
}

static const char *next_member(json_report *report) {
    const char *before = report->in_list ? "],\n " : report->begun ? ",\n " : "{";
    *report = (json_report){.begun = true, .failed = report->failed};
    return before;
}

void report_fields(json_report *report, json_t *object) {
    dump(report, next_member(report), object, JSON_EMBED);
}

void report_list(json_report *report, const char *key) {
    dump(report, next_member(report), json_string(key), JSON_ENCODE_ANY);
    fputs(": [", stdout);
    report->in_list = true;
}

void report_item(json_report *report, json_t *item) {
    dump(report, report->items++ ? ",\n  " : "\n  ", item, 0);
}

void report_reason(json_report *report, const char *name, const char *reason) {
    report_item(report,
                json_pack("{so so}", "name", as_json_text(name), "reason", as_json_text(reason)));
}

tess_status report_end(json_report *report) {
    puts(report->in_list ? "]}" : "}");
    return report->failed ? FAIL(TESS_ERR_MEMORY, "out of memory") : TESS_OK;
}

json_t *joined(json_t *object, json_t *more) {
    if (json_object_update_new(object, more) == 0) return object;
    json_decref(object);
    return NULL;
}

json_t *appended(json_t *array, json_t *item) {
    if (json_array_append_new(array, item) == 0) return array;
    json_decref(array);
    return NULL;
}

void put_line(const char *name, const char *text) {
    put_escaped(stdout, name);
    fputs(": ", stdout);
    put_escaped(stdout, text);
    putchar('\n');
}

void put_value(const tess_value *value) {
    if (value->kind == TESS_VALUE_INT) {
        printf("%" PRId64, value->integer);
    } else if (value->kind == TESS_VALUE_FLOAT) {
        fputs(format_number(value->real).text, stdout);
    } else if (value->kind == TESS_VALUE_BYTES) {
        printf("(%s)", format_count(value->bytes, "byte").text);
    } else {
        char start[SHOWN_CHARACTERS + 1];
        snprintf(start, sizeof start, "%s", (const char *)value->data);
        put_escaped(stdout, start);
        if (value->bytes > SHOWN_CHARACTERS)
            printf("... (%s)", format_count(value->bytes, "byte").text);
    }
}

void complain(const char *format, ...) {
    char line[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    fflush(stdout);
    fputs("tessera: ", stderr);
    put_escaped(stderr, line);
    fputc('\n', stderr);
}

short_text format_bytes(int64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    int unit = 0;
    while (bytes >> (10 * unit) >= 1024) unit++;
    short_text out;
    snprintf(out.text, sizeof out.text, "%.*f %s", unit > 0, ldexp((double)bytes, -10 * unit),
             units[unit]);
    return out;
}

short_text format_count(int64_t count, const char *noun) {
    short_text out;
    snprintf(out.text, sizeof out.text, "%" PRId64 " %s%s", count, noun, count == 1 ? "" : "s");
    return out;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

progress progress_start(const options *opts, int64_t total_bytes) {
    return (progress){.total_bytes = total_bytes,
                      .started = now(),
                      .enabled = !opts->quiet && isatty(STDERR_FILENO)};
}

void progress_add(progress *p, int64_t bytes) {
    p->done_bytes += bytes;
    if (!p->enabled || p->done_bytes == 0 || now() - p->shown < 0.1) return;
    p->shown = now();
    p->visible = true;
    const double rate = (double)p->done_bytes / fmax(p->shown - p->started, 1e-3);
    fprintf(stderr, "\r%3.0f%%  %s of %s  %s/s  %.0f s left\x1b[K",
            100.0 * (double)p->done_bytes / (double)p->total_bytes,
            format_bytes(p->done_bytes).text, format_bytes(p->total_bytes).text,
            format_bytes((int64_t)rate).text, (double)(p->total_bytes - p->done_bytes) / rate);
}

double progress_hide(progress *p) {
    if (p->visible) fputs("\r\x1b[K", stderr);
    p->visible = false;
    return now() - p->started;
}
