/* The part of NVTX that the stand-in implements. */
#ifndef TESS_TESTS_STANDIN_NVTOOLSEXT_H
#define TESS_TESTS_STANDIN_NVTOOLSEXT_H

#include <stdint.h>

typedef uint64_t nvtxRangeId_t;

nvtxRangeId_t nvtxRangeStartA(const char *message);
void nvtxRangeEnd(nvtxRangeId_t id);

#endif
