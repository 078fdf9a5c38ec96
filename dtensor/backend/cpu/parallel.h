/* The back end's one use of OpenMP. */
#ifndef TESS_DTENSOR_BACKEND_CPU_PARALLEL_H
#define TESS_DTENSOR_BACKEND_CPU_PARALLEL_H

#include <stdint.h>

/* Below this many elements, waking another thread costs more than it saves. */
#define TESS_PARALLEL_GRAIN 32768

typedef void (*tess_parallel_body)(const void *job, int64_t begin, int64_t end);

/* Calls `body` on disjoint ranges that cover [0, count) and start at multiples of `grain`, using
 * up to `threads` threads. */
void tess_parallel_for(int32_t threads, int64_t count, int64_t grain, tess_parallel_body body,
                       const void *job);

#endif
