/* A job of three ranks whose last one misbehaves in the way that argv[1] names. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <tessera/mesh.h>
#include <unistd.h>

/* The last rank suspends the others, while they wait for it, for longer than the time-out. */
static tess_status suspend_others(tess_context *context, bool in_set_up) {
    tess_group *everyone = tess_context_group(context);
    tess_stream *stream = tess_context_stream(context);
    const pid_t own = getpid();
    pid_t ranks[3];
    tess_status status = tess_group_host_all_gather(everyone, &own, ranks, sizeof own);
    if (status != TESS_OK) return status;
    if (tess_context_rank(context) == 2) {
        usleep(200000);
        for (int i = 0; i < 2; i++) kill(ranks[i], SIGSTOP);
        usleep(3200000);
        for (int i = 0; i < 2; i++) kill(ranks[i], SIGCONT);
        usleep(200000);
    }
    if (in_set_up) return tess_group_agree(everyone, TESS_OK);
    static float value;
    status = tess_group_all_reduce(everyone, stream, &value, &value, 1, TESS_F32, TESS_SUM);
    return status != TESS_OK ? status : tess_stream_sync(stream);
}

static tess_status step(tess_context *context, const char *fault) {
    if (strstr(fault, "suspends")) return suspend_others(context, strstr(fault, "set-up"));
    tess_stream *stream = tess_context_stream(context);
    if (tess_context_rank(context) == 2) {
        if (strcmp(fault, "dies") == 0) raise(SIGKILL);
        if (strcmp(fault, "skips") == 0)
            return tess_group_agree(tess_context_group(context), TESS_OK);
        sleep(100);
    }
    if (strcmp(fault, "stalls-in-set-up") == 0) {
        tess_mesh *mesh;
        return tess_mesh_create(context, &(tess_axis){"dp", 3}, 1, NULL, &mesh);
    }
    if (strcmp(fault, "stays-out-of-a-group") == 0) {
        tess_group *group;
        const tess_status status = tess_group_get(context, (int32_t[]){2, 0, 1}, 3, &group);
        if (tess_context_rank(context) == 0) sleep(100); /* rank 1 must notice by itself */
        return status;
    }
    static float value;
    tess_stream_range_begin(stream, "backward", "layer.7");
    const tess_status status = tess_group_all_reduce(tess_context_group(context), stream, &value,
                                                     &value, 1, TESS_F32, TESS_SUM);
    return status != TESS_OK ? status : tess_stream_sync(stream);
}

int main(int argc, char **argv) {
    tess_context *context = NULL;
    if (argc == 2 && tess_context_create(NULL, &context) == TESS_OK) {
        if (step(context, argv[1]) == TESS_OK) return tess_context_destroy(&context) != TESS_OK;
    }
    fprintf(stderr, "%s\n", tess_error_message());
    tess_context_abort(context, 1);
}
