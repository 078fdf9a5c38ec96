/* Which ranks share a host, and how many of its cores are this rank's to use. */
#include "dtensor/runtime/parts.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char *const what = "finding the ranks' hosts";

/* The cores that a container's CPU quota pays for, or `cores` if there is no quota. */
static int64_t quota_cores(int64_t cores) {
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file) return cores;
    char line[64], *rest;
    if (fgets(line, sizeof line, file)) {
        const int64_t quota = strtoll(line, &rest, 10), period = strtoll(rest, NULL, 10);
        if (quota > 0 && period > 0) cores = tess_ceil_div(quota, period);
    }
    fclose(file);
    return cores;
}

/* Divides the cores that this rank may run on among the ranks that may run on them too. */
static tess_status share_cores(tess_context *context, const tess_control *host) {
    cpu_set_t mine, *all = NULL;
    if (sched_getaffinity(0, sizeof mine, &mine) != 0) {
        CPU_ZERO(&mine);
        for (long i = 0; i < tess_min(sysconf(_SC_NPROCESSORS_ONLN), CPU_SETSIZE); i++) {
            CPU_SET(i, &mine);
        }
    }
    tess_status status = TESS_OK;
    TESS_TRY_GOTO(tess_control_agree(&context->control, TESS_NEW(all, host->size), 0, what));
    TESS_TRY_GOTO(tess_control_all_gather(host, &mine, all, sizeof mine, what));
    int64_t sharers = 0;
    for (int32_t i = 0; i < host->size; i++) {
        CPU_AND(&all[i], &all[i], &mine);
        sharers += CPU_COUNT(&all[i]) > 0;
    }
    const int64_t share =
        tess_min(CPU_COUNT(&mine) / tess_max(sharers, 1), quota_cores(INT32_MAX) / host->size);
    context->oversubscribed = share < 1;
    if (context->opts.threads == 0) context->opts.threads = (int32_t)tess_max(share, 1);
cleanup:
    free(all);
    return status;
}

tess_status tess_topology_discover(tess_context *context) {
    const tess_control *world = &context->control;
    tess_control host = {context, 0, 1};
    tess_status status = TESS_OK;
    TESS_TRY(tess_control_agree(world, TESS_NEW(context->hosts, world->size), 0, what));
    if (world->size > 1) {
        MPI_Comm comm;
        const int code = MPI_Comm_split_type(tess_control_comm(world), MPI_COMM_TYPE_SHARED,
                                             world->rank, MPI_INFO_NULL, &comm);
        TESS_TRY_GOTO(tess_control_connect(&host, code, &comm, what));
        MPI_Comm_rank(comm, &host.rank);
        MPI_Comm_size(comm, &host.size);
    }
    context->local_rank = host.rank;
    context->local_size = host.size;
    TESS_TRY_GOTO(share_cores(context, &host));
    int32_t first = world->rank;
    TESS_TRY_GOTO(tess_control_broadcast(&host, &first, sizeof first, 0, what));
    TESS_TRY_GOTO(tess_control_all_gather(world, &first, context->hosts, sizeof first, what));
    for (int32_t i = 0; i < world->size; i++) context->host_count += context->hosts[i] == i;
cleanup:
    tess_control_free(&host);
    return status;
}
