#include "dtensor/backend/cpu/parallel.h"

#include "dtensor/core/util.h"

/* ThreadSanitizer cannot see how the OpenMP runtime starts and joins a team, so it is told. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define HAPPENS_BEFORE(address) __tsan_release(address)
#define HAPPENS_AFTER(address) __tsan_acquire(address)
#else
#define HAPPENS_BEFORE(address) (void)(address)
#define HAPPENS_AFTER(address) (void)(address)
#endif

__attribute__((no_sanitize("thread"))) void tess_parallel_for(int32_t threads, int64_t count,
                                                              int64_t grain,
                                                              tess_parallel_body body,
                                                              const void *job) {
    const int64_t grains = tess_ceil_div(count, grain);
    const int64_t parts = tess_min(threads, grains);
    if (parts <= 1) {
        if (count > 0) body(job, 0, count);
        return;
    }
    char marks[2];
    HAPPENS_BEFORE(&marks[0]);
    /* The team keeps its size, since libgomp ends and restarts threads when that changes. */
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int64_t part = 0; part < parts; part++) {
        HAPPENS_AFTER(&marks[0]);
        const int64_t begin = grains * part / parts * grain;
        body(job, begin, tess_min(count, grains * (part + 1) / parts * grain));
        HAPPENS_BEFORE(&marks[1]);
    }
    HAPPENS_AFTER(&marks[1]);
}
