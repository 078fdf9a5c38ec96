#include "tool.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

/* The name without its "model/" or "optim/": the one that PyTorch users know. */
static const char *short_name(const char *name) {
    return strncmp(name, "model/", 6) == 0 || strncmp(name, "optim/", 6) == 0 ? name + 6 : name;
}

bool matches(const char *pattern, const char *name) {
    return strcmp(pattern, name) == 0 || fnmatch(pattern, name, 0) == 0 ||
           fnmatch(pattern, short_name(name), 0) == 0;
}

bool matches_parameter(const char *pattern, const char *name) {
    if (matches(pattern, name)) return true;
    const char *key = strrchr(name, '/');
    if (!starts_with(name, "optim/") || key <= name + 5) return false;
    name_text parameter;
    snprintf(parameter.text, sizeof parameter.text, "model/%.*s", (int)(key - name - 6), name + 6);
    return matches(pattern, parameter.text);
}

static bool is_under(const char *group, const char *name) {
    size_t length = strlen(group);
    length -= group[length - 1] == '/';
    return strncmp(name, group, length) == 0 && (name[length] == '/' || name[length] == 0);
}

bool is_selected(options *opts, const char *name) {
    bool given[RENAME] = {false}, hit[RENAME] = {false};
    for (filter *f = opts->filters; f < opts->filters + opts->filter_count; f++) {
        if (f->kind >= RENAME) continue;
        given[f->kind] = true;
        if (f->kind == ONLY ? is_under(f->text, name) : matches(f->text, name))
            hit[f->kind] = f->used = true;
    }
    /* A converted model is of little use without its config. */
    if (opts->command == CONVERT && strcmp(name, "config") == 0) return !hit[EXCLUDE];
    return hit[ONLY] == given[ONLY] && hit[INCLUDE] == given[INCLUDE] && !hit[EXCLUDE];
}

const char *name_at(const tess_stored_tensor *tensor, int32_t index) {
    return index ? tensor->aliases[index - 1] : tensor->name;
}

const char *selected_name(options *opts, const tess_stored_tensor *tensor) {
    const char *first = NULL;
    for (int32_t i = tensor->alias_count; i >= 0; i--) {
        if (is_selected(opts, name_at(tensor, i))) first = name_at(tensor, i);
    }
    return first;
}

/* The OLD of a rename that applies anywhere: "*OLD=NEW", or "_wrapper.=". Otherwise NULL. */
static const char *inner_pattern(const filter *f) {
    const char *equals = f->kind == RENAME ? strchr(f->text, '=') : NULL;
    if (equals && f->text[0] == '*' && equals > f->text + 1) return f->text + 1;
    return equals && f->text[0] == '_' && equals[-1] == '.' && !equals[1] ? f->text : NULL;
}

static tess_status rename_inside(filter *f, const char *old, char **name) {
    const size_t length = strcspn(old, "=");
    const char *replacement = old + length + 1;
    for (size_t at = 0; (*name)[at];) {
        const bool begins = at == 0 || strchr("./", (*name)[at - 1]) || strchr("./", *old);
        if (!begins || strncmp(*name + at, old, length) != 0) {
            at++;
            continue;
        }
        char *changed = NULL;
        if (asprintf(&changed, "%.*s%s%s", (int)at, *name, replacement, *name + at + length) < 0)
            return FAIL(TESS_ERR_MEMORY, "out of memory");
        free(*name);
        *name = changed;
        at += strlen(replacement);
        f->used = true;
    }
    return TESS_OK;
}

tess_status apply_renames(options *opts, const char *name, bool is_tensor, char **renamed) {
    const char *start = name, *rest = name, *replacement = "";
    for (filter *f = opts->filters; f < opts->filters + opts->filter_count; f++) {
        if (f->kind != RENAME) continue;
        const size_t length = strcspn(f->text, "=");
        const char *at = strncmp(name, f->text, length) == 0 ? name : short_name(name);
        if (strncmp(at, f->text, length) != 0 || (length == 0 && !is_tensor)) continue;
        start = at;
        rest = at + length;
        replacement = f->text + length + 1;
        f->used = true;
        break;
    }
    if (asprintf(renamed, "%.*s%s%s", (int)(start - name), name, replacement, rest) < 0) {
        *renamed = NULL;
        return FAIL(TESS_ERR_MEMORY, "out of memory");
    }
    for (filter *f = opts->filters; f < opts->filters + opts->filter_count; f++) {
        if (inner_pattern(f)) TRY(rename_inside(f, inner_pattern(f), renamed));
    }
    return TESS_OK;
}

tess_status check_filters_used(const options *opts) {
    static const char *const names[] = {"only",  "include", "exclude",  "rename",
                                        "split", "join",    "transpose"};
    for (const filter *f = opts->filters; f < opts->filters + opts->filter_count; f++) {
        if (f->used) continue;
        if (f->kind != EXCLUDE) {
            return FAIL(TESS_ERR_NOT_FOUND,
                        "--%s '%s' matches no name; `tessera inspect` lists them", names[f->kind],
                        f->text);
        }
        complain("warning: --exclude '%s' matches no name", f->text);
    }
    return TESS_OK;
}

static int compare_tensors(const void *a, const void *b) {
    return strverscmp((*(const tess_stored_tensor *const *)a)->name,
                      (*(const tess_stored_tensor *const *)b)->name);
}

tess_status select_tensors(options *opts, const tess_reader *reader, tensor_list *list) {
    const tess_file_info *info = tess_reader_info(reader);
    *list = (tensor_list){0};
    TRY(NEW(list->items, info->tensor_count));
    for (int64_t i = 0; i < info->tensor_count; i++) {
        const tess_stored_tensor *tensor = tess_reader_tensor(reader, i);
        if (!selected_name(opts, tensor)) continue;
        list->items[list->count++] = tensor;
        if (__builtin_add_overflow(list->bytes, tensor_bytes(tensor), &list->bytes)) {
            return FAIL(TESS_ERR_CORRUPT, "the tensors claim more than 2^63 bytes in all");
        }
    }
    qsort((void *)list->items, (size_t)list->count, sizeof *list->items, compare_tensors);
    /* A filter that matches only these has been of use too. */
    for (int64_t i = 0; i < info->value_count; i++)
        is_selected(opts, tess_reader_value(reader, i)->name);
    for (int64_t i = 0; i < info->skipped_count; i++)
        is_selected(opts, tess_reader_skipped(reader, i)->name);
    return TESS_OK;
}

tess_status check_skipped(options *opts, const tess_reader *reader, const char *path) {
    const tess_skipped_entry *entry;
    for (int64_t i = 0; (entry = tess_reader_skipped(reader, i)); i++) {
        if (!is_selected(opts, entry->name)) continue;
        if (entry->is_tensor || entry->status == TESS_ERR_CORRUPT) {
            return FAIL(entry->status, "%s: cannot read '%s': %s; --exclude leaves it out", path,
                        entry->name, entry->reason);
        }
        complain("warning: %s: leaving out '%s': %s", path, entry->name, entry->reason);
    }
    return TESS_OK;
}
