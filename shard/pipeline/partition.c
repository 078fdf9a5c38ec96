/* Cutting a model into stages. */
#include "dtensor/core/util.h"

#include <math.h>
#include <stdlib.h>
#include <tessera/pipeline.h>

/* best[s * (count + 1) + end] becomes the least score of the first `end` items in `s` runs, and
 * `begins` where the last of those runs begins. With no `limit` the score is the dearest run. With
 * one it is the sum of the runs' squares. */
static double search(const double *costs, int32_t count, int32_t stages, const double *limit,
                     double *best, int32_t *begins) {
    const int64_t row = count + 1;
    for (int64_t i = 0; i < (stages + 1) * row; i++) best[i] = i ? INFINITY : 0;
    for (int32_t s = 1; s <= stages; s++) {
        for (int32_t end = s; end <= count; end++) {
            double run = 0;
            for (int32_t begin = end - 1; begin >= s - 1; begin--) {
                run += costs[begin];
                if (limit && run > *limit) break;
                const double before = best[(s - 1) * row + begin];
                const double score = limit ? before + run * run : fmax(before, run);
                if (score >= best[s * row + end]) continue;
                best[s * row + end] = score;
                begins[s * row + end] = begin;
            }
        }
    }
    return best[stages * row + count];
}

tess_status tess_pipeline_partition(const double *costs, int32_t count, int32_t stages,
                                    int32_t *ends) {
    TESS_REQUIRE(costs);
    TESS_REQUIRE(ends);
    if (stages < 1 || count < stages) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%d items cannot fill %d stages", count, stages);
    }
    for (int32_t i = 0; i < count; i++) {
        if (costs[i] >= 0 && costs[i] < 1e100) continue;
        return TESS_FAIL(TESS_ERR_ARGUMENT, "item %d costs %g", i, costs[i]);
    }
    const int64_t row = count + 1;
    double *best = NULL;
    int32_t *begins = NULL;
    tess_status status = TESS_OK;
    TESS_TRY_GOTO(TESS_NEW(best, (stages + 1) * row));
    TESS_TRY_GOTO(TESS_NEW(begins, (stages + 1) * row));
    const double dearest = search(costs, count, stages, NULL, best, begins);
    search(costs, count, stages, &dearest, best, begins);
    for (int32_t s = stages, end = count; s > 0; end = begins[s-- * row + end]) ends[s - 1] = end;
cleanup:
    free(best);
    free(begins);
    return status;
}
