#include "dtensor/core/cast.h"

#include "dtensor/core/util.h"

#include <tessera/context.h>

tess_cast_function *tess_cast_best(void) {
    static tess_cast_function *const variants[] = {tess_cast_run_baseline, tess_cast_run_avx2,
                                                   tess_cast_run_avx512};
    return variants[tess_cpu_best_isa()];
}

tess_status tess_host_cast(void *dst, tess_dtype dst_dtype, const void *src, tess_dtype src_dtype,
                           int64_t numel) {
    TESS_TRY(tess_dtype_check(dst_dtype, "the destination"));
    TESS_TRY(tess_dtype_check(src_dtype, "the source"));
    if (numel < 0) return TESS_FAIL(TESS_ERR_ARGUMENT, "cannot cast %" PRId64 " elements", numel);
    if (numel == 0) return TESS_OK;
    TESS_REQUIRE(dst);
    TESS_REQUIRE(src);
    tess_cast_best()(dst, dst_dtype, src, src_dtype, numel);
    return TESS_OK;
}
