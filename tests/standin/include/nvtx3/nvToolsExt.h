/* The part of NVTX that the stand-in implements. */
#ifndef TESS_TESTS_STANDIN_NVTOOLSEXT_H
#define TESS_TESTS_STANDIN_NVTOOLSEXT_H

int nvtxRangePushA(const char *message);
int nvtxRangePop(void);

#endif
