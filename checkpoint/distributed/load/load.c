#include "checkpoint/distributed/load/load.h"

#include "checkpoint/distributed/series/journal.h"

#include <stdio.h>

static tess_status check_arguments(tess_load *load, const tess_context *context,
                                   const tess_load_opts *opts, uint64_t *digest) {
    if (!load->state) return TESS_FAIL(TESS_ERR_ARGUMENT, "the state dict is NULL");
    if (!load->path || !*load->path)
        return TESS_FAIL(TESS_ERR_ARGUMENT, "the path is NULL or empty");
    if (load->state->context != context) {
        return TESS_FAIL(TESS_ERR_ARGUMENT,
                         "the state dict and the mesh are of different contexts");
    }
    TESS_TRY(TESS_IMPORT(tess_load_opts, &load->opts, opts));
    const tess_load_opts *o = &load->opts;
    if (o->allow & ~(TESS_KEY_MISSING | TESS_KEY_UNEXPECTED | TESS_KEY_MISMATCHED)) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "allow is %d, which is no set of key problems",
                         o->allow);
    }
    bool valid = o->only_count >= 0 && o->only_count <= TESS_FILE_MAX_ENTRIES &&
                 o->rename_count >= 0 && (o->only || !o->only_count) &&
                 (o->renames || !o->rename_count);
    *digest = tess_digest_int(tess_digest_string((uint64_t)o->allow, load->path), !o->verify_first);
    for (int64_t i = 0; valid && i < o->only_count; i++) {
        valid = o->only[i];
        *digest = tess_digest_string(*digest, o->only[i]);
    }
    for (int64_t i = 0; valid && i < o->rename_count; i++) {
        valid = o->renames[i].from && o->renames[i].to;
        *digest =
            tess_digest_string(tess_digest_string(*digest, o->renames[i].from), o->renames[i].to);
    }
    if (valid) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "the patterns or the renames have a NULL or a bad count");
}

tess_status tess_load_slab(tess_load *load, const char *name, tess_dtype dtype, const tess_box *box,
                           int64_t begin, int64_t end, char **out) {
    TESS_TRY(tess_transfer_slab(&load->transfer, out));
    tess_slab slab;
    tess_piece pieces[TESS_MAX_SLICE_BOXES];
    tess_slab_cut(box, begin, end, &slab);
    for (int32_t i = 0; i < slab.count; i++) pieces[i] = (tess_piece){*out, slab.boxes[i]};
    return tess_reader_read(load->reader, name, dtype, pieces, slab.count);
}

/* Reads this rank's pieces of a tensor; without `keep` only to verify them. */
static tess_status read_tensor(tess_load *load, const char *name, const tess_sharded_tensor *tensor,
                               bool keep) {
    if (keep && tess_transfer_is_direct(&load->transfer, tensor->memory)) {
        return tess_reader_read(load->reader, name, tensor->dtype, tensor->pieces,
                                tensor->piece_count);
    }
    const int64_t step = TESS_SLAB_BYTES / (int64_t)tess_dtype_bytes(tensor->dtype);
    for (int64_t i = 0; i < tensor->piece_count; i++) {
        const tess_held_piece held = {tensor->pieces[i], tensor->dtype, tensor->memory};
        const int64_t numel = tess_box_numel(&held.piece.box);
        for (int64_t begin = 0; begin < numel; begin += step) {
            const int64_t end = tess_min(numel, begin + step);
            char *slab;
            TESS_TRY(tess_load_slab(load, name, tensor->dtype, &held.piece.box, begin, end, &slab));
            if (keep) TESS_TRY(tess_transfer_upload(&load->transfer, &held, slab, begin, end));
        }
    }
    return TESS_OK;
}

typedef struct ordered_read {
    const char *name;
    tess_load *load;
    size_t tensor;
} ordered_read;

static tess_status read_values(void *user, const tess_sharded_tensor *values) {
    const ordered_read *read = user;
    TESS_TRY(tess_stream_sync(tess_context_stream(read->load->state->context)));
    TESS_TRY(read_tensor(read->load, read->name, values, true));
    return tess_transfer_wait(&read->load->transfer);
}

static tess_status read_entry(ordered_read *read, bool keep) {
    tess_load *load = read->load;
    const tess_state_tensor *entry = load->state->tensors[read->tensor];
    if (keep && entry->param) tess_param_written(entry->param);
    if (!load->from_values[read->tensor])
        return read_tensor(load, read->name, &entry->tensor, keep);
    if (!entry->wire->first) return TESS_OK;
    if (keep) return tess_state_fill_values(entry, read_values, read);
    /* Between them the ranks verify all of it. */
    const tess_shape *shape = &load->sources[read->tensor]->shape;
    const tess_box whole = tess_box_whole(shape);
    const tess_span mine = tess_chunk(tess_shape_numel(shape), load->rank_count, load->rank);
    const int64_t step = TESS_SLAB_BYTES / (int64_t)sizeof(float);
    for (int64_t begin = mine.begin; begin < mine.end; begin += step) {
        char *slab;
        TESS_TRY(tess_load_slab(load, read->name, TESS_F32, &whole, begin,
                                tess_min(mine.end, begin + step), &slab));
    }
    return TESS_OK;
}

static int compare_reads(const void *a, const void *b) {
    return strcmp(((const ordered_read *)a)->name, ((const ordered_read *)b)->name);
}

/* Files hold tensors in the order of their names, and disks read fastest from front to back. */
static tess_status read_tensors(tess_load *load, bool keep) {
    ordered_read *reads;
    size_t count = 0;
    TESS_TRY(TESS_NEW(reads, load->state->tensor_count));
    for (size_t t = 0; t < load->state->tensor_count; t++) {
        if (!load->sources[t]) continue;
        reads[count++] = (ordered_read){load->sources[t]->name, load, t};
    }
    qsort(reads, count, sizeof *reads, compare_reads);
    tess_status status = TESS_OK;
    for (size_t i = 0; i < count && status == TESS_OK; i++) {
        status = read_entry(&reads[i], keep);
    }
    free(reads);
    return status == TESS_OK ? tess_transfer_wait(&load->transfer) : status;
}

static tess_status open_and_match(void *user) {
    tess_load *load = user;
    /* Any stream may still be reading the old values, as a prefetch does. */
    TESS_TRY(tess_context_sync(load->state->context));
    return tess_load_match(load);
}

static tess_status check_source(void *user) {
    tess_load *load = user;
    TESS_TRY(tess_load_check_files(load));
    return load->opts.verify_first ? read_tensors(load, false) : TESS_OK;
}

static tess_status fill_tensors(void *load) {
    return read_tensors(load, true);
}

static tess_status put_values(tess_load *load, const tess_load_report *report) {
    for (int64_t i = 0; i < load->values.count; i++) {
        const tess_stored_name *name = &load->values.items[i];
        const tess_stored_value *stored = tess_load_value(load, name);
        if (!stored || tess_load_reported(report, name->name)) continue;
        if (tess_state_find_tensor(load->state, name->name)) continue;
        const bool shared = stored->rank == TESS_EVERY_RANK;
        TESS_TRY(tess_state_put_value(load->state, name->name, &stored->value,
                                      shared ? TESS_SCOPE_REPLICATED : TESS_SCOPE_PER_RANK));
    }
    return TESS_OK;
}

static tess_status conclude(tess_load *load, const tess_load_report *report) {
    TESS_TRY(put_values(load, report));
    if (load->rank > 0) return TESS_OK;
    return tess_journal_add_load(load->state, load->path, load->opts.only_count > 0);
}

static tess_status run(tess_load *load, const tess_control *control, tess_load_report *report) {
    TESS_TRY(tess_together_work(control, open_and_match, load, TESS_LOADING));
    const tess_file_info *info = tess_reader_info(load->reader);
    const uint64_t identity = tess_digest_int(info->id, info->tensor_count);
    const tess_status status = tess_control_agree(control, TESS_OK, identity, TESS_LOADING);
    if (status == TESS_ERR_MISMATCH) {
        return TESS_FAIL(status, "the ranks see different checkpoints at this path");
    }
    TESS_TRY(status);
    TESS_TRY(tess_load_compare(load, control, report));
    TESS_TRY(tess_together_work(control, check_source, load, TESS_LOADING));
    report->touched = true;
    TESS_TRY(tess_together_work(control, fill_tensors, load, TESS_LOADING));
    return tess_control_agree(control, conclude(load, report), 0, TESS_LOADING);
}

/* Words a failure as "loading <path>: <cause>; <what became of the state dict>". */
static tess_status explain(tess_status status, const char *path, bool touched) {
    if (status == TESS_OK) return status;
    tess_failure cause, failure;
    tess_failure_capture(&cause, status);
    const char *text = cause.text;
    const size_t length = strlen(path);
    if (strncmp(text, path, length) == 0 && strncmp(text + length, ": ", 2) == 0)
        text += length + 2;
    failure = cause;
    snprintf(failure.text, sizeof failure.text, "loading %.300s: %.1650s; the state dict %s", path,
             text, touched ? "was partly overwritten" : "was not touched");
    return tess_failure_raise(&failure);
}

tess_status tess_checkpoint_load(tess_mesh *mesh, tess_state_dict *state, const char *path,
                                 const tess_load_opts *opts, tess_load_report **report) {
    if (report) *report = NULL;
    TESS_REQUIRE(mesh);
    const tess_control *control = tess_group_control(tess_mesh_group(mesh));
    tess_load load = {.state = state,
                      .path = path,
                      .rank = control->rank,
                      .rank_count = control->size,
                      .transfer.context = control->context};
    tess_load_report *found;
    uint64_t digest = 0;
    tess_status status = TESS_NEW(found, 1);
    if (status == TESS_OK) status = check_arguments(&load, control->context, opts, &digest);
    status = tess_control_agree(control, status, digest, TESS_LOADING);
    if (status == TESS_OK) status = run(&load, control, found);
    if (found) found->bytes_read = tess_reader_bytes_read(load.reader);
    status = explain(status, path ? path : "a checkpoint", found && found->touched);
    tess_load_close(&load);
    if (report) {
        *report = found;
    } else {
        tess_load_report_release(&found);
    }
    return status;
}
