#include "tool.h"

#include <stdlib.h>
#include <string.h>

typedef struct verification {
    options *opts;
    tess_reader *reader;
    tensor_list tensors;
    int64_t damaged;
    json_report json;
} verification;

/* The reader's message without the path and the name, which the report gives itself. */
static const char *cause(const char *name) {
    char prefix[TESS_FILE_MAX_NAME_BYTES + 16];
    snprintf(prefix, sizeof prefix, "tensor '%s': ", name);
    const char *found = strstr(tess_error_message(), prefix);
    return found ? found + strlen(prefix) : tess_error_message();
}

static void report(verification *v, const char *name, const char *reason) {
    v->damaged++;
    if (v->opts->json) {
        report_reason(&v->json, name, reason);
        return;
    }
    fputs("damaged: ", stdout);
    put_line(name, reason);
}

static tess_status check_all(verification *v) {
    progress bar = progress_start(v->opts, v->tensors.bytes);
    for (int64_t i = 0; i < v->tensors.count; i++) {
        const tess_stored_tensor *tensor = v->tensors.items[i];
        const tess_status status = tess_reader_verify(v->reader, tensor->name);
        if (status != TESS_OK) progress_hide(&bar);
        if (status == TESS_ERR_MEMORY || status == TESS_ERR_IO) return status;
        if (status == TESS_ERR_UNSUPPORTED) {
            complain("warning: '%s' is not checked: %s", tensor->name, cause(tensor->name));
        } else if (status != TESS_OK) {
            report(v, tensor->name, cause(tensor->name));
        }
        progress_add(&bar, tensor_bytes(tensor));
    }
    progress_hide(&bar);
    const tess_skipped_entry *entry;
    for (int64_t i = 0; (entry = tess_reader_skipped(v->reader, i)); i++) {
        if (!is_selected(v->opts, entry->name)) continue;
        if (entry->status == TESS_ERR_CORRUPT) {
            report(v, entry->name, entry->reason);
        } else if (entry->is_tensor) {
            complain("warning: '%s' is not checked: %s", entry->name, entry->reason);
        }
    }
    return TESS_OK;
}

static tess_status verify(verification *v) {
    TRY(open_reader(v->opts, v->opts->paths[0], &v->reader));
    TRY(select_tensors(v->opts, v->reader, &v->tensors));
    TRY(check_filters_used(v->opts));
    int64_t unused = 0; /* the reader has its own buffer, but there must be room for it */
    TRY(buffer_size(v->opts, 1, 4 * MIB, wants_large_reads(v->reader), &unused));
    const bool checksummed = tess_reader_info(v->reader)->checksummed;
    if (v->opts->json) report_list(&v->json, "damaged");
    TRY(check_all(v));
    if (v->opts->json) {
        report_fields(&v->json, json_pack("{sb sb sI sI}", "ok", !v->damaged, "checksums",
                                          checksummed, "tensors", (json_int_t)v->tensors.count,
                                          "bytes", (json_int_t)v->tensors.bytes));
        return report_end(&v->json);
    }
    put_escaped(stdout, v->opts->paths[0]);
    if (v->damaged) {
        printf(": DAMAGED in %s\n", format_count(v->damaged, "place").text);
    } else {
        printf(": ok: %s, %s, %s\n", format_count(v->tensors.count, "tensor").text,
               format_bytes(v->tensors.bytes).text,
               checksummed ? "complete and true to their checksums"
                           : "complete and readable (this format need not have checksums)");
    }
    return TESS_OK;
}

tess_status run_verify(options *opts, bool *clean) {
    verification v = {.opts = opts};
    const tess_status status = verify(&v);
    *clean = v.damaged == 0;
    free((void *)v.tensors.items);
    tess_reader_release(&v.reader);
    return status;
}
