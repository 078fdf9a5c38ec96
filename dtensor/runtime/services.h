/* What the runtime gives the layers above dtensor/, beyond its public headers. */
#ifndef TESS_DTENSOR_RUNTIME_SERVICES_H
#define TESS_DTENSOR_RUNTIME_SERVICES_H

#include "dtensor/core/util.h"
#include "dtensor/runtime/control.h"
#include "dtensor/runtime/kernels.h"

TESS_BEGIN_DECLS

/* Makes `status` and this thread's message the context's failure, unless it has one already, and
 * returns the context's failure. These two are safe on any thread, as is tess_context_status. */
tess_status tess_context_fail(tess_context *context, tess_status status);
bool tess_context_failed(const tess_context *context);

/* The caller's options, with the environment and the defaults filled in. */
const tess_context_opts *tess_context_options(const tess_context *context);

/* Whether threads other than the context's own may use a control. */
bool tess_context_allows_threads(const tess_context *context);

/* State that a higher layer keeps in the context, which releases it first when destroyed. */
typedef struct tess_attachment {
    void *data;
    void (*release)(void *data);
} tess_attachment;

/* Where the default FSDP extension is kept. */
tess_attachment *tess_context_extension(tess_context *context);

/* Where the record of what it did with checkpoints is kept. */
tess_attachment *tess_context_journal(tess_context *context);

/* Where the optimizer that took the latest step notes itself, for as long as it lives. */
struct tess_optim **tess_context_stepped(tess_context *context);

/* Makes later work on `stream` follow what is now on `leader`. `handoff` is free again on return.
 */
static inline tess_status tess_stream_follow(tess_stream *stream, tess_stream *leader,
                                             tess_event *handoff) {
    if (stream == leader) return TESS_OK;
    TESS_TRY(tess_event_record(handoff, leader));
    return tess_stream_wait(stream, handoff);
}

/* In the delayed mode, enqueues overwriting a buffer that is being given up with NaN bytes, so that
 * a late reader shows. Does nothing in other modes. */
tess_status tess_stream_poison(tess_stream *stream, void *data, size_t bytes);

TESS_END_DECLS
#endif
