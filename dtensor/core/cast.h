/* Conversion of contiguous runs in host memory. */
#ifndef TESS_DTENSOR_CORE_CAST_H
#define TESS_DTENSOR_CORE_CAST_H

#include <tessera/base.h>

/* tess_host_cast for valid arguments. */
typedef void tess_cast_function(void *dst, tess_dtype dst_dtype, const void *src,
                                tess_dtype src_dtype, int64_t numel);

tess_cast_function tess_cast_run_baseline, tess_cast_run_avx2, tess_cast_run_avx512;

/* The fastest of the three on this CPU. */
tess_cast_function *tess_cast_best(void);

#endif
