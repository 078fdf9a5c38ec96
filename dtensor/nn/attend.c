#include "dtensor/nn/attend.h"

#include "dtensor/nn/gpu.h"
#include "dtensor/nn/layer.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

struct tess_attention {
    tess_device device;
    bool is_fused;
    tess_fused fused;
    int64_t workspace_bytes;
    char warning[512];
};

tess_status tess_attention_check(const tess_attention_shape *s) {
    TESS_TRY(tess_nn_check_extent(s->heads, "heads"));
    if (s->kv_heads < 1 || s->heads % s->kv_heads) {
        return TESS_FAIL(TESS_ERR_ARGUMENT, "%" PRId64 " kv_heads do not divide %" PRId64 " heads",
                         s->kv_heads, s->heads);
    }
    TESS_TRY(tess_nn_check_extent(s->head_dim, "head_dim"));
    TESS_TRY(tess_nn_check_extent(s->heads * s->head_dim, "heads * head_dim"));
    if (!isfinite(s->scale)) return TESS_FAIL(TESS_ERR_ARGUMENT, "scale is %g", s->scale);
    return s->window < 0 ? TESS_FAIL(TESS_ERR_ARGUMENT, "window is %" PRId64, s->window) : TESS_OK;
}

static tess_status check_fused_limits(const tess_attention_shape *shape) {
    if (shape->head_dim % 8 || shape->head_dim > 256) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                         "cuDNN takes head sizes that are multiples of 8 up to 256, not %" PRId64,
                         shape->head_dim);
    }
    if (shape->keys > 1) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "cuDNN has no kernel for sequences of one token");
}

static void warn(tess_attention *attention, const char *consequence, tess_status status) {
    tess_failure reason;
    tess_failure_capture(&reason, status);
    snprintf(attention->warning, sizeof attention->warning, "%s: %s", consequence, reason.text);
}

static tess_status plan_deterministic(tess_fused *fused) {
    const int64_t bytes = tess_fused_least_bytes(fused);
    if (bytes <= TESS_FUSED_WORKSPACE_BYTES) return tess_fused_plan(fused);
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "the deterministic one needs %.1f GiB for one KV head of one sample, and the "
                     "limit is 1.5",
                     (double)bytes / (1 << 30));
}

static tess_status plan_fused(tess_attention *attention, bool exact) {
    tess_fused *fused = &attention->fused;
    TESS_TRY(check_fused_limits(&fused->shape));
    if (exact && fused->documents) {
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "exact mode runs packed documents one by one");
    }
    if (fused->context) TESS_TRY(tess_nn_gpu.open(fused->context, &fused->cudnn));
    if (fused->deterministic) {
        const tess_status status = plan_deterministic(fused);
        if (status != TESS_ERR_UNSUPPORTED || exact) return status;
        warn(attention, "attention takes its fast backward, so runs will not repeat bit for bit",
             status);
        fused->deterministic = false;
    }
    return tess_fused_plan(fused);
}

static tess_status choose_path(tess_attention *attention, const tess_attention_request *request) {
    const tess_attention_shape *shape = &request->shape;
    if (request->device != TESS_DEVICE_CUDA) {
        attention->workspace_bytes =
            tess_nn_kernels_for(request->device)->attention_bytes(shape, request->threads);
        return TESS_OK;
    }
    attention->workspace_bytes = tess_blocked_attention_bytes(shape, 0);
    if (shape->dtype != TESS_BF16) return TESS_OK;
    const tess_status status = plan_fused(attention, request->exact);
    attention->is_fused = status == TESS_OK;
    if (attention->is_fused) attention->workspace_bytes = attention->fused.workspace_bytes;
    if (status != TESS_ERR_UNSUPPORTED) return status;
    warn(attention, "attention is not fused, which is several times slower", status);
    return TESS_OK;
}

tess_status tess_attention_create(tess_context *context, const tess_attention_request *request,
                                  tess_attention **out) {
    TESS_TRY(TESS_NEW(*out, 1));
    (*out)->device = request->device;
    (*out)->fused = (tess_fused){.context = context,
                                 .shape = request->shape,
                                 .documents = request->documents,
                                 .deterministic = !request->fast_backward};
    const tess_status status = choose_path(*out, request);
    if (status != TESS_OK) tess_attention_release(out);
    return status;
}

void tess_attention_release(tess_attention **attention) {
    if (!*attention) return;
    const tess_fused *fused = &(*attention)->fused;
    if (fused->cudnn) tess_nn_gpu.close(fused->context, fused->cudnn);
    free(*attention);
    *attention = NULL;
}

int64_t tess_attention_workspace_bytes(const tess_attention *attention) {
    return attention->workspace_bytes;
}

const char *tess_attention_path(const tess_attention *attention) {
    if (!attention->is_fused) return "blocked";
    return attention->fused.deterministic ? "cuDNN, deterministic" : "cuDNN, fast backward";
}

const char *tess_attention_warning(const tess_attention *attention) {
    return *attention->warning ? attention->warning : NULL;
}

/* The keys [first, end) as one sample. */
static tess_attention_args document_of(const tess_attention_args *args, int64_t first,
                                       int64_t end) {
    const int64_t lead = args->shape.keys - args->shape.queries, query = tess_max(first - lead, 0);
    tess_attention_args one = *args;
    one.shape.samples = 1;
    one.shape.keys = end - first;
    one.shape.queries = end - lead - query;
    tess_pitched *rows[] = {&one.q, &one.out, &one.dout, &one.dq, &one.k, &one.v, &one.dk, &one.dv};
    for (size_t i = 0; i < TESS_COUNT_OF(rows); i++) {
        *rows[i] = tess_pitched_at(*rows[i], one.shape.dtype, i < 4 ? query : first, 0);
    }
    one.lse += query * one.shape.heads;
    return one;
}

tess_status tess_attention_run(tess_attention *attention, tess_stream *stream,
                               const tess_attention_args *args, const int32_t *starts,
                               int64_t documents) {
    if (attention->is_fused) {
        return tess_fused_run(&attention->fused, stream, args, starts, documents);
    }
    const tess_nn_kernels *kernels = tess_nn_kernels_for(attention->device);
    if (!starts) return kernels->attention(stream, args);
    for (int64_t i = 0; i < documents; i++) {
        const int64_t end =
            i + 1 < documents ? starts[i + 1] : args->shape.samples * args->shape.keys;
        const tess_attention_args one = document_of(args, starts[i], end);
        if (end > starts[i]) TESS_TRY(kernels->attention(stream, &one));
    }
    return TESS_OK;
}
