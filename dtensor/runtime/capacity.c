/* tess_memory_check. Linux grants more memory than it has, and kills whoever then uses it. */
#include "dtensor/runtime/parts.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#define GIB 1073741824.0

/* The number after `key` at the start of a line of the file, or `fallback`. */
static double read_figure(const char *path, const char *key, double fallback) {
    FILE *file = fopen(path, "re");
    if (!file) return fallback;
    for (char line[256], *end; fgets(line, sizeof line, file);) {
        if (strncmp(line, key, strlen(key)) != 0) continue;
        const double figure = strtod(line + strlen(key), &end);
        if (end != line + strlen(key)) fallback = figure;
        break;
    }
    fclose(file);
    return fallback;
}

/* The lowest limit on this process's control group and those above it, in cgroup v2 or v1. */
static double group_limit(void) {
    double least = INFINITY;
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file) return least;
    for (char line[PATH_MAX], path[PATH_MAX + 64]; fgets(line, sizeof line, file);) {
        const bool unified = strncmp(line, "0::", 3) == 0;
        char *group = strchr(line, '/');
        if (!group || (!unified && !strstr(line, ":memory:"))) continue;
        for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
            *end = 0;
            snprintf(path, sizeof path, "/sys/fs/cgroup%s%s/memory.%s", unified ? "" : "/memory",
                     group, unified ? "max" : "limit_in_bytes");
            least = fmin(least, read_figure(path, "", INFINITY));
        }
    }
    fclose(file);
    return least;
}

static tess_status check_process(double bytes, int resource, const char *key, const char *flag) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return TESS_OK;
    const double room = (double)limit.rlim_cur - 1024 * read_figure("/proc/self/status", key, 0);
    if (bytes <= room) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MEMORY, "%.2f GiB of memory are needed, but ulimit %s leaves %.2f",
                     bytes / GIB, flag, room / GIB);
}

static tess_status check_host(const tess_context *context, const double *needs) {
    const int32_t rank = context->control.rank;
    TESS_TRY(check_process(needs[rank], RLIMIT_AS, "VmSize:", "-v"));
    TESS_TRY(check_process(needs[rank], RLIMIT_DATA, "VmData:", "-d"));
    double bytes = 0;
    for (int32_t i = 0; i < context->control.size; i++) {
        if (context->hosts[i] == context->hosts[rank]) bytes += needs[i];
    }
    const double available = 1024 * read_figure("/proc/meminfo", "MemAvailable:", INFINITY);
    const double limit = group_limit();
    const double room =
        fmin(available, limit) + 1024 * read_figure("/proc/meminfo", "SwapFree:", 0);
    if (bytes <= room || getenv("TESSERA_OVERCOMMIT")) return TESS_OK;
    return TESS_FAIL(TESS_ERR_MEMORY,
                     "this host's ranks need %.2f GiB of memory, but %s %.2f "
                     "(TESSERA_OVERCOMMIT=1 tries anyway)",
                     bytes / GIB, limit < available ? "their cgroup allows" : "it has only",
                     room / GIB);
}

tess_status tess_memory_check(tess_context *context, int64_t device_bytes, int64_t host_bytes) {
    TESS_REQUIRE(context);
    const tess_control *world = &context->control;
    const bool on_host = context->opts.device == TESS_DEVICE_CPU;
    const double mine = (double)host_bytes + (on_host ? (double)device_bytes : 0);
    double *needs = NULL;
    tess_status status;
    TESS_TRY_GOTO(tess_control_agree(world, TESS_NEW(needs, world->size), 0, __func__));
    TESS_TRY_GOTO(tess_control_all_gather(world, &mine, needs, sizeof mine, __func__));
    status = tess_control_agree(world, check_host(context, needs), 0, __func__);
cleanup:
    free(needs);
    return status;
}
