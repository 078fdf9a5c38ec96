/* Brings the ranks' problems together into one report. */
#include "checkpoint/distributed/load/load.h"

#include <stdarg.h>
#include <stdio.h>

enum { NAMES_IN_MESSAGE = 5 };

static tess_status append_key(tess_bytes *problems, const tess_key_report *key) {
    const char kind = (char)key->problem;
    TESS_TRY(tess_bytes_append(problems, &kind, 1));
    TESS_TRY(tess_bytes_append(problems, key->name, (int64_t)strlen(key->name) + 1));
    return tess_bytes_append(problems, key->detail, (int64_t)strlen(key->detail) + 1);
}

tess_status tess_load_note(tess_load *load, tess_key_problem problem, const char *name,
                           const char *format, ...) {
    char detail[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    load->used[load->used_count - 1] = true;
    return append_key(&load->problems, &(tess_key_report){name, detail, problem});
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(((const tess_key_report *)a)->name, ((const tess_key_report *)b)->name);
}

/* Reads one problem, and returns where the next starts. */
static const char *parse_key(const char *at, tess_key_report *key) {
    *key = (tess_key_report){at + 1, at + strlen(at) + 1, (tess_key_problem)*at};
    return key->detail + strlen(key->detail) + 1;
}

/* The problems as a sorted list with each name once, in one block with its strings. */
static tess_status parse_keys(const char *problems, int64_t bytes, tess_key_report **keys,
                              int64_t *count) {
    *count = 0;
    if (bytes == 0) return TESS_OK;
    int64_t found = 0;
    tess_key_report key;
    for (const char *at = problems; at < problems + bytes; at = parse_key(at, &key)) found++;
    *keys = tess_heap_alloc((size_t)found * sizeof key + (size_t)bytes, 1);
    if (!*keys) return TESS_ERR_MEMORY;
    const char *at = memcpy(*keys + found, problems, (size_t)bytes);
    for (int64_t i = 0; i < found; i++) at = parse_key(at, &(*keys)[i]);
    qsort(*keys, (size_t)found, sizeof key, compare_keys);
    for (int64_t i = 0; i < found; i++) {
        if (i == 0 || compare_keys(&(*keys)[*count - 1], &(*keys)[i]))
            (*keys)[(*count)++] = (*keys)[i];
    }
    return TESS_OK;
}

/* Replaces each rank's problems by those of all. */
static tess_status pool_problems(tess_load *load, const tess_control *control) {
    void *all;
    size_t *offsets;
    TESS_TRY(tess_control_gather(control, load->problems.data, (size_t)load->problems.count, 0,
                                 &all, &offsets, TESS_LOADING));
    load->problems.count = 0;
    tess_key_report *keys = NULL;
    int64_t count = 0;
    tess_status status =
        offsets ? parse_keys(all, (int64_t)offsets[control->size], &keys, &count) : TESS_OK;
    for (int64_t i = 0; i < count && status == TESS_OK; i++) {
        status = append_key(&load->problems, &keys[i]);
    }
    free(keys);
    free(all);
    free(offsets);
    TESS_TRY(tess_control_agree(control, status, 0, TESS_LOADING));
    return tess_together_share(control, &load->problems, 1, TESS_LOADING);
}

static tess_status list_keys(tess_load *load, tess_load_report *report) {
    for (int64_t i = 0; i < load->tensors.count; i++) {
        const tess_stored_name *stored = &load->tensors.items[i];
        if (load->used[stored->index]) continue;
        TESS_TRY(tess_load_note(load, TESS_KEY_UNEXPECTED, stored->name, "not in the state dict"));
    }
    return parse_keys(load->problems.data, load->problems.count, (tess_key_report **)&report->keys,
                      &report->key_count);
}

/* Fails with the first few problems of each kind that is not allowed. */
static tess_status judge(const tess_load_report *report, int32_t allow) {
    static const char *const kinds[] = {"missing", "unexpected", "mismatched"};
    char text[1600] = "";
    for (int k = 0; k < 3; k++) {
        int64_t count = 0;
        for (int64_t i = 0; i < report->key_count; i++) {
            const tess_key_report *key = &report->keys[i];
            if (key->problem != 1U << k || (allow & 1 << k) || ++count > NAMES_IN_MESSAGE) continue;
            const size_t end = strlen(text);
            const bool plain = strncmp(key->detail, "not in ", strlen("not in ")) == 0;
            snprintf(text + end, sizeof text - end, "%s%s '%s'%s%s%s", count > 1 ? "," : "; ",
                     count > 1 ? "" : kinds[k], key->name, plain ? "" : " (",
                     plain ? "" : key->detail, plain ? "" : ")");
        }
        if (count <= NAMES_IN_MESSAGE) continue;
        const size_t end = strlen(text);
        snprintf(text + end, sizeof text - end, " and %" PRId64 " more", count - NAMES_IN_MESSAGE);
    }
    return text[0] ? TESS_FAIL(TESS_ERR_MISMATCH, "%s", text + strlen("; ")) : TESS_OK;
}

bool tess_load_reported(const tess_load_report *report, const char *name) {
    const tess_key_report key = {.name = name};
    return report->key_count > 0 &&
           bsearch(&key, report->keys, (size_t)report->key_count, sizeof key, compare_keys);
}

static tess_status check_patterns(const tess_load *load) {
    const uint8_t *patterns = load->used + tess_reader_info(load->reader)->tensor_count;
    for (int64_t i = 0; i < load->opts.only_count; i++) {
        if (patterns[i]) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the pattern '%s' matches no name", load->opts.only[i]);
    }
    return TESS_OK;
}

tess_status tess_load_compare(tess_load *load, const tess_control *control,
                              tess_load_report *report) {
    TESS_TRY(tess_control_all_reduce(control, load->used, (int32_t)load->used_count, TESS_U8,
                                     TESS_MAX, TESS_LOADING));
    if (load->used[load->used_count - 1]) TESS_TRY(pool_problems(load, control));
    tess_status status = check_patterns(load);
    if (status == TESS_OK) status = list_keys(load, report);
    if (status == TESS_OK) status = judge(report, load->opts.allow);
    TESS_TRY(tess_control_agree(control, status, 0, TESS_LOADING));
    for (size_t t = 0; t < load->state->tensor_count; t++) {
        if (tess_load_reported(report, load->state->tensors[t]->name)) load->sources[t] = NULL;
    }
    return TESS_OK;
}

void tess_load_report_release(tess_load_report **report) {
    if (!report || !*report) return;
    free((void *)(*report)->keys);
    free(*report);
    *report = NULL;
}
