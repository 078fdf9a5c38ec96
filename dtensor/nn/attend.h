/* Runs attention by the best path that the device has. */
#ifndef TESS_DTENSOR_NN_ATTEND_H
#define TESS_DTENSOR_NN_ATTEND_H

#include "dtensor/nn/kernels.h"

#include <tessera/context.h>

TESS_BEGIN_DECLS

/* Checks the heads, the window and the scale that a program has asked for. */
tess_status tess_attention_check(const tess_attention_shape *shape);

/* Has no implicit padding, so that equal requests are equal bytes. */
typedef struct tess_attention_request {
    tess_attention_shape shape; /* a run may have fewer samples or positions; no extent is 0 */
    tess_device device;
    int32_t threads;       /* of a CPU stream */
    int32_t documents;     /* whether a run may have some */
    int32_t fast_backward; /* gives up results that repeat bit for bit */
    int64_t exact;         /* results may not depend on the other samples and heads of a run */
} tess_attention_request;

typedef struct tess_attention tess_attention;

/* Local. With no context the result cannot run, and assumes that the device has cuDNN. Release it
 * while its stream is idle, before the context. */
tess_status tess_attention_create(tess_context *context, const tess_attention_request *request,
                                  tess_attention **out);
void tess_attention_release(tess_attention **attention);

int64_t tess_attention_workspace_bytes(const tess_attention *attention);
/* For the start line, such as "cuDNN, deterministic". */
const char *tess_attention_path(const tess_attention *attention);
/* Why the path is slower or less repeatable than the request implies, or NULL. */
const char *tess_attention_warning(const tess_attention *attention);

/* `starts`, in host memory, is NULL or the first token of each of `documents` documents, ascending
 * and counted over the keys of all samples; every sample starts one. Then a token sees its own
 * document only, and the layout of `lse` is the path's affair. If queries are then fewer than keys,
 * there is one sample, whose first document has a query, and the request had fewer queries than
 * keys too. Rows and `lse` start on 16 bytes. */
tess_status tess_attention_run(tess_attention *attention, tess_stream *stream,
                               const tess_attention_args *args, const int32_t *starts,
                               int64_t documents);

TESS_END_DECLS
#endif
