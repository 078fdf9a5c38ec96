#include "dtensor/nn/attend.h"

#include <stdlib.h>

struct tess_attention {
    tess_attention_request request;
    int64_t workspace_bytes;
};

tess_status tess_attention_create(tess_context *context, const tess_attention_request *request,
                                  tess_attention **out) {
    (void)context;
    TESS_TRY(TESS_NEW(*out, 1));
    (*out)->request = *request;
    (*out)->workspace_bytes =
        tess_nn_kernels_for(TESS_DEVICE_CPU)->attention_bytes(&request->shape, request->threads);
    return TESS_OK;
}

void tess_attention_release(tess_attention **attention) {
    free(*attention);
    *attention = NULL;
}

int64_t tess_attention_workspace_bytes(const tess_attention *attention) {
    return attention->workspace_bytes;
}

const char *tess_attention_path(const tess_attention *attention) {
    (void)attention;
    return "blocked";
}

const char *tess_attention_warning(const tess_attention *attention) {
    (void)attention;
    return NULL;
}

/* The tokens [first, end) as one sample. */
static tess_attention_args document_of(const tess_attention_args *args, int64_t first,
                                       int64_t end) {
    tess_attention_args one = *args;
    one.shape.samples = 1;
    one.shape.queries = one.shape.keys = end - first;
    tess_pitched *rows[] = {&one.q, &one.out, &one.dout, &one.dq, &one.k, &one.v, &one.dk, &one.dv};
    for (size_t i = 0; i < TESS_COUNT_OF(rows); i++) {
        *rows[i] = tess_pitched_at(*rows[i], one.shape.dtype, first, 0);
    }
    one.lse += first * one.shape.heads;
    return one;
}

tess_status tess_attention_run(tess_attention *attention, tess_stream *stream,
                               const tess_attention_args *args, const int32_t *starts,
                               int64_t documents) {
    const tess_nn_kernels *kernels = tess_nn_kernels_for(attention->request.device);
    if (!starts) return kernels->attention(stream, args);
    for (int64_t i = 0; i < documents; i++) {
        const int64_t end =
            i + 1 < documents ? starts[i + 1] : args->shape.samples * args->shape.keys;
        const tess_attention_args one = document_of(args, starts[i], end);
        if (end > starts[i]) TESS_TRY(kernels->attention(stream, &one));
    }
    return TESS_OK;
}
