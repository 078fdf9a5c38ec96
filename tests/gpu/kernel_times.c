/* Prints the GPU time of a program's last whole training step by kernel, on standard error.
 *
 *     CUDA_INJECTION64_PATH=$PWD/build/tests/bin/kernel_times.so PROGRAM ... */
#include <cupti.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ONCE_A_STEP "clip_kernel"

enum { MOST_EVENTS = 1 << 20, MOST_NAMES = 512, BUFFER_BYTES = 8 << 20, ROWS = 32 };

typedef struct event {
    const char *name; /* CUPTI keeps it */
    uint64_t start, end;
} event;

typedef struct total {
    const char *name;
    uint64_t nanoseconds;
    int calls;
} total;

static event events[MOST_EVENTS];
static size_t event_count;

static void CUPTIAPI give_buffer(uint8_t **buffer, size_t *bytes, size_t *most_records) {
    *buffer = malloc(BUFFER_BYTES);
    *bytes = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

static void CUPTIAPI take_buffer(CUcontext context, uint32_t stream, uint8_t *buffer, size_t bytes,
                                 size_t used) {
    (void)context, (void)stream, (void)bytes;
    CUpti_Activity *record = NULL;
    while (event_count < MOST_EVENTS && !cuptiActivityGetNextRecord(buffer, used, &record)) {
        const CUpti_ActivityKernel9 *kernel = (void *)record;
        const CUpti_ActivityMemcpy5 *copy = (void *)record;
        const CUpti_ActivityMemset4 *fill = (void *)record;
        if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
            events[event_count++] = (event){kernel->name, kernel->start, kernel->end};
        } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
            events[event_count++] = (event){"memcpy", copy->start, copy->end};
        } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
            events[event_count++] = (event){"memset", fill->start, fill->end};
        }
    }
    free(buffer);
}

static int by_start(const void *a, const void *b) {
    const event *x = a, *y = b;
    return (x->start > y->start) - (x->start < y->start);
}

static int by_time(const void *a, const void *b) {
    const total *x = a, *y = b;
    return (x->nanoseconds < y->nanoseconds) - (x->nanoseconds > y->nanoseconds);
}

static void report(void) {
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
    qsort(events, event_count, sizeof *events, by_start);
    size_t first = 0, end = 0, names = 0;
    for (size_t i = 0; i < event_count; i++) {
        if (strstr(events[i].name, ONCE_A_STEP)) first = end, end = i;
    }
    if (first == 0) return;
    static total totals[MOST_NAMES];
    uint64_t busy = 0, reached = 0;
    for (const event *e = events + first; e < events + end; e++) {
        size_t at = 0;
        while (at < names && strcmp(totals[at].name, e->name) != 0) at++;
        if (at == MOST_NAMES) continue;
        if (at == names) totals[names++].name = e->name;
        totals[at].nanoseconds += e->end - e->start;
        totals[at].calls++;
        if (e->end <= reached) continue;
        busy += e->end - (e->start > reached ? e->start : reached);
        reached = e->end;
    }
    qsort(totals, names, sizeof *totals, by_time);
    fprintf(stderr, "step %.2f ms, GPU busy %.2f ms, %zu launches\n",
            1e-6 * (double)(events[end].start - events[first].start), 1e-6 * (double)busy,
            end - first);
    for (size_t i = 0; i < names && i < ROWS; i++) {
        fprintf(stderr, "%8.2f ms %5d  %s\n", 1e-6 * (double)totals[i].nanoseconds, totals[i].calls,
                totals[i].name);
    }
}

/* The driver calls this. */
__attribute__((visibility("default"))) int InitializeInjection(void);

int InitializeInjection(void) {
    cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMSET);
    return atexit(report) == 0;
}
