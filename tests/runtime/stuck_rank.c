/* A job of three ranks whose last one misbehaves in the way that argv[1] names. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/mesh.h>
#include <unistd.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const tess_status tried = (call);                                                          \
        if (tried != TESS_OK) return tried;                                                        \
    } while (0)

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

/* Each stage waits for the next, so rank 0 has never heard from the one that stalls. That one may
 * leave a receive under way, or close the circle by waiting for it. */
static tess_status wait_in_line(tess_context *context, const char *fault) {
    const int32_t rank = tess_context_rank(context);
    tess_mesh *mesh;
    tess_stream *stream;
    tess_event *arrived;
    tess_collective receive = {TESS_RECV, TESS_F32, .peer = (rank + 1) % 3, .numel = 1};
    const tess_mesh_opts opts = TESS_MESH_OPTS(.ranks = (int32_t[]){0, 2, 1}, .rank_count = 3);
    TRY(tess_mesh_create(context, (tess_axis[]){{"pp", 3}, {"tp", 1}}, 2, &opts, &mesh));
    TRY(tess_stream_create(context, "receive", TESS_STREAM_COMMUNICATION, &stream));
    TRY(tess_event_create(context, &arrived));
    TRY(tess_memory_alloc(context, TESS_MEMORY_DEVICE, sizeof(float), &receive.recv));
    if (rank == 2 && strcmp(fault, "stalls-in-line") == 0) sleep(100);
    TRY(tess_group_run(tess_context_group(context), stream, &receive, 1));
    if (rank == 2 && strcmp(fault, "stalls-in-line-receiving") == 0) sleep(100);
    TRY(tess_event_record(arrived, stream));
    TRY(tess_stream_wait(tess_context_stream(context), arrived));
    return tess_stream_sync(tess_context_stream(context));
}

static tess_status step(tess_context *context, const char *fault) {
    if (strstr(fault, "suspends")) return suspend_others(context, strstr(fault, "set-up"));
    if (strstr(fault, "in-line")) return wait_in_line(context, fault);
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
    const char *device = getenv("TESSERA_TEST_DEVICE");
    const tess_context_opts opts =
        TESS_CONTEXT_OPTS(.device = device && strcmp(device, "cuda") == 0 ? TESS_DEVICE_CUDA
                                                                          : TESS_DEVICE_CPU);
    if (argc == 2 && tess_context_create(&opts, &context) == TESS_OK) {
        if (step(context, argv[1]) == TESS_OK) return tess_context_destroy(&context) != TESS_OK;
    }
    fprintf(stderr, "%s\n", tess_error_message());
    tess_context_abort(context, 1);
}
