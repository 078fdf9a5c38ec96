/* What tess_ext_check measures with. Samples are small, so all of it is done on the host. */
#include "dtensor/core/util.h"
#include "ext/check.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <tessera/ops.h>

typedef struct place {
    int64_t global, local;
} place;

/* Where element `index` of `box`, counted row-major, is in the global tensor and in its buffer. */
static place locate(const tess_shape *shape, const tess_box *box, int64_t index) {
    place at = {0, box->offset};
    int64_t stride = 1;
    for (int32_t d = box->ndim - 1; d >= 0; d--) {
        const int64_t i = index % box->size[d];
        index /= box->size[d];
        at.global += (box->start[d] + i) * stride;
        at.local += i * box->stride[d];
        stride *= shape->dims[d];
    }
    return at;
}

static const tess_shape *global_shape(const tess_trial *trial) {
    return &trial->binding->call.layout->shape;
}

static tess_shape_text name_element(const tess_shape *shape, int64_t index) {
    tess_shape element = *shape;
    for (int64_t d = shape->ndim - 1; d >= 0; d--) {
        element.dims[d] = index % shape->dims[d];
        index /= shape->dims[d];
    }
    return tess_shape_format(&element);
}

static tess_status download(const tess_trial *trial, const void *data, int64_t numel, float **out) {
    TESS_TRY(TESS_NEW(*out, numel + 1));
    return tess_op_download(trial->binding->call.stream, *out, data, (size_t)numel * sizeof **out);
}

tess_status tess_probe_fill(const tess_trial *trial, void *data, int64_t numel,
                            const tess_box *boxes, int64_t box_count) {
    tess_status status = TESS_OK;
    float *host = NULL;
    TESS_TRY(TESS_NEW(host, numel + 1));
    for (int64_t b = 0; b < box_count; b++) {
        for (int64_t i = 0; i < tess_box_numel(&boxes[b]); i++) {
            const place at = locate(global_shape(trial), &boxes[b], i);
            if (host[at.local] != 0) {
                TESS_TRY_GOTO(
                    TESS_FAIL(TESS_ERR_MISMATCH, "two elements are at offset %" PRId64, at.local));
            }
            host[at.local] = (float)(at.global + 1);
        }
    }
    status = tess_op_upload(trial->binding->call.stream, data, host, (size_t)numel * sizeof *host);
cleanup:
    free(host);
    return status;
}

static tess_status check_piece(const tess_trial *trial, const tess_piece *piece) {
    const tess_shape *shape = global_shape(trial);
    const int64_t numel = tess_box_numel(&piece->box);
    float *host = NULL;
    tess_status status =
        download(trial, piece->data, locate(shape, &piece->box, numel - 1).local + 1, &host);
    for (int64_t i = 0; i < numel && status == TESS_OK; i++) {
        const place at = locate(shape, &piece->box, i);
        if (host[at.local] == (float)(at.global + 1)) continue;
        status = TESS_FAIL(TESS_ERR_MISMATCH, "element %s is %g instead of %" PRId64,
                           name_element(shape, at.global).text, host[at.local], at.global + 1);
    }
    free(host);
    return status;
}

tess_status tess_probe_values(const tess_trial *trial, const tess_sharded_tensor *tensor) {
    for (int64_t i = 0; i < tensor->piece_count; i++) {
        TESS_TRY(check_piece(trial, &tensor->pieces[i]));
    }
    return TESS_OK;
}

tess_status tess_probe_equal(const tess_trial *trial, const tess_tensor *found,
                             const tess_tensor *expected) {
    const int64_t numel = tess_shape_numel(&expected->shape);
    tess_status status = TESS_OK;
    float *ours = NULL;
    float *theirs = NULL;
    TESS_TRY_GOTO(download(trial, expected->data, numel, &ours));
    TESS_TRY_GOTO(download(trial, found->data, numel, &theirs));
    for (int64_t i = 0; i < numel; i++) {
        if (theirs[i] == ours[i]) continue;
        TESS_TRY_GOTO(TESS_FAIL(TESS_ERR_MISMATCH,
                                "element %s of the local tensor is %g instead of %g",
                                name_element(&expected->shape, i).text, theirs[i], ours[i]));
    }
cleanup:
    free(ours);
    free(theirs);
    return status;
}

/* A holder adds 1 / replicas to an element's weight, and its replica number's distance from the
 * middle to its balance. So a full set of replicas has weight 1 and balance 0. */
typedef struct tally {
    double weight, balance;
} tally;

tess_status tess_probe_coverage(const tess_trial *trial, const tess_sharded_tensor *tensor,
                                int64_t copies) {
    const tess_shape *shape = global_shape(trial);
    const int64_t numel = tess_shape_numel(shape);
    tess_status status = TESS_OK;
    tally *tallies = NULL;
    TESS_TRY_GOTO(tess_group_agree(trial->everyone, TESS_NEW(tallies, numel + 1)));
    for (int64_t p = 0; tallies && p < tensor->piece_count; p++) {
        const tess_box *box = &tensor->pieces[p].box;
        const double replicas = (double)tess_max(1, box->replicas);
        for (int64_t i = 0; i < tess_box_numel(box); i++) {
            tally *element = &tallies[locate(shape, box, i).global];
            element->weight += 1 / replicas;
            element->balance += box->replica - (replicas - 1) / 2;
        }
    }
    TESS_TRY_GOTO(tess_group_host_all_reduce(trial->everyone, (double *)tallies,
                                             (int32_t)(2 * numel), TESS_SUM));
    for (int64_t i = 0; tallies && i < numel && status == TESS_OK; i++) {
        const double times = tallies[i].weight / (double)copies;
        if (fabs(times - 1) > 1e-9) {
            status = TESS_FAIL(TESS_ERR_MISMATCH, "element %s is held %g times, replicas apart",
                               name_element(shape, i).text, times);
        } else if (tallies[i].balance != 0) {
            status = TESS_FAIL(TESS_ERR_MISMATCH, "the replicas of element %s are misnumbered",
                               name_element(shape, i).text);
        }
    }
cleanup:
    free(tallies);
    return status;
}
