/* Background saves. The thread has a communicator of its own and never touches a stream, so it can
 * neither block training's collectives nor be confused with them. Where only one thread may call
 * MPI, it just writes this rank's files, and a later poll or wait does the rest. */
#include "checkpoint/distributed/save/save.h"

#include <unistd.h>

#define WAITING "waiting for a background save"

struct tess_saver {
    tess_mesh *mesh;
    tess_control control; /* the thread's */
    bool thread_finishes; /* every rank's thread may communicate */
    char *staging;
    int64_t staging_bytes;

    bool in_flight, threaded, asked;
    tess_save save;
    pthread_t thread;
    tess_latch judged, ended;
    tess_failure result; /* of the thread */
};

static const tess_control *foreground(const tess_saver *saver) {
    return tess_group_control(tess_mesh_group(saver->mesh));
}

tess_status tess_saver_create(tess_mesh *mesh, tess_saver **out) {
    if (out) *out = NULL;
    TESS_REQUIRE(mesh);
    const char *what = "creating a saver";
    const tess_control *control = tess_group_control(tess_mesh_group(mesh));
    tess_saver *saver = NULL;
    tess_status status =
        out ? TESS_NEW(saver, 1) : TESS_FAIL(TESS_ERR_ARGUMENT, "%s: out is NULL", __func__);
    int32_t threads = control->size == 1 || tess_context_allows_threads(control->context);
    TESS_TRY_GOTO(tess_control_agree(control, status, 0, what));
    TESS_TRY_GOTO(tess_control_all_reduce(control, &threads, 1, TESS_I32, TESS_MIN, what));
    TESS_TRY_GOTO(tess_control_duplicate(control, &saver->control));
    saver->thread_finishes = threads;
    saver->mesh = tess_mesh_retain(mesh);
    *out = saver;
    saver = NULL;
cleanup:
    free(saver);
    return status;
}

static void *run_save(void *argument) {
    tess_saver *saver = argument;
    const tess_control *control = &saver->control;
    if (tess_context_size(control->context) > 1)
        tess_error_set_rank(tess_context_rank(control->context));
    tess_status status;
    if (saver->thread_finishes) {
        status = tess_together_work(control, tess_save_write, &saver->save, TESS_SAVING);
        status = tess_save_finish(&saver->save, control, status);
    } else {
        status = tess_save_write(&saver->save);
    }
    tess_failure_capture(&saver->result, status);
    tess_latch_raise(&saver->ended);
    return NULL;
}

static void join(tess_saver *saver) {
    tess_latch_raise(&saver->judged);
    if (saver->threaded) pthread_join(saver->thread, NULL);
    saver->save.judged = NULL;
    tess_latch_destroy(&saver->judged);
    tess_latch_destroy(&saver->ended);
    saver->in_flight = false;
}

static tess_status settle(tess_saver *saver, bool wait, bool *done) {
    *done = true;
    if (!saver->in_flight) return TESS_OK;
    const tess_control *control = foreground(saver);
    /* If the transport fails the save stays in flight, so that a stuck disk cannot hold up the
     * report of it. */
    *done = false;
    if (saver->save.opts.keep > 0 && !saver->asked) {
        saver->asked = true;
        TESS_TRY(tess_save_judge(&saver->save, control));
        tess_latch_raise(&saver->judged);
    }
    TESS_TRY(tess_together_poll(control, &saver->ended, wait, done, WAITING));
    if (!*done) return TESS_OK;
    join(saver);
    tess_status status = tess_failure_raise(&saver->result);
    if (!saver->thread_finishes) {
        status = tess_control_agree(control, status, 0, TESS_SAVING);
        status = tess_save_finish(&saver->save, control, status);
    }
    status = tess_error_wrap(status, "saving %s", saver->save.path);
    tess_save_close(&saver->save);
    return status;
}

tess_status tess_saver_poll(tess_saver *saver, bool *done) {
    TESS_REQUIRE(saver);
    TESS_REQUIRE(done);
    return settle(saver, false, done);
}

tess_status tess_saver_wait(tess_saver *saver) {
    TESS_REQUIRE(saver);
    bool done;
    return settle(saver, true, &done);
}

/* The program may change its working directory while the thread writes. */
static tess_status anchor(const char *path, char **out) {
    char *directory = path && *path && *path != '/' ? getcwd(NULL, 0) : NULL;
    const tess_status status =
        directory ? tess_string_format(out, "%s/%s", directory, path) : tess_string_copy(path, out);
    free(directory);
    return status;
}

static tess_status stage(void *user) {
    tess_saver *saver = user;
    tess_context *context = tess_mesh_context(saver->mesh);
    const int64_t bytes = tess_save_staging_bytes(&saver->save);
    if (bytes > saver->staging_bytes) {
        tess_memory_free(context, saver->staging);
        saver->staging = NULL;
        saver->staging_bytes = 0;
        TESS_TRY(tess_error_wrap(
            tess_memory_alloc(context, TESS_MEMORY_PINNED, (size_t)bytes, (void **)&saver->staging),
            "the staging buffer"));
        saver->staging_bytes = bytes;
    }
    return tess_save_stage(&saver->save, saver->staging);
}

tess_status tess_saver_start(tess_saver *saver, const tess_state_dict *state, const char *path,
                             const tess_save_opts *opts) {
    TESS_TRY(tess_saver_wait(saver));
    const tess_control *control = foreground(saver);
    char *absolute = NULL;
    tess_status status = tess_control_agree(control, anchor(path, &absolute), 0, TESS_SAVING);
    if (status == TESS_OK)
        status = tess_save_prepare(&saver->save, saver->mesh, state, absolute, opts);
    free(absolute);
    if (status == TESS_OK) status = tess_together_work(control, stage, saver, TESS_SAVING);
    if (status != TESS_OK) {
        saver->save.rank = control->rank;
        status = tess_save_finish(&saver->save, control, status);
        tess_save_close(&saver->save);
        return tess_error_wrap(status, "saving %s", path ? path : "a checkpoint");
    }
    tess_latch_init(&saver->ended);
    tess_latch_init(&saver->judged);
    saver->save.judged = &saver->judged;
    saver->in_flight = true;
    saver->threaded = tess_io_thread_start(&saver->thread, run_save, saver) == TESS_OK;
    /* Without a thread this rank does its part now, so the others' threads must not wait. */
    int32_t all_threaded = saver->threaded;
    status = tess_control_all_reduce(control, &all_threaded, 1, TESS_I32, TESS_MIN, TESS_SAVING);
    saver->asked = !all_threaded;
    if (!all_threaded) tess_latch_raise(&saver->judged);
    if (!saver->threaded) run_save(saver);
    return status;
}

void tess_saver_release(tess_saver **handle) {
    if (!handle || !*handle) return;
    tess_saver *saver = *handle;
    if (saver->in_flight) join(saver);
    tess_save_close(&saver->save);
    tess_memory_free(tess_mesh_context(saver->mesh), saver->staging);
    tess_control_free(&saver->control);
    tess_mesh_release(&saver->mesh);
    free(saver);
    *handle = NULL;
}
