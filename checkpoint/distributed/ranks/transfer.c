#include "checkpoint/distributed/ranks/transfer.h"

#include <stdlib.h>
#include <string.h>
#include <tessera/ops.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

static bool on_gpu(const tess_transfer *transfer) {
    return transfer->context && tess_context_device(transfer->context) != TESS_DEVICE_CPU;
}

bool tess_transfer_is_direct(const tess_transfer *transfer, tess_memory memory) {
    return memory != TESS_MEMORY_DEVICE || !on_gpu(transfer);
}

tess_status tess_transfer_slab(tess_transfer *transfer, char **slab) {
    if (!transfer->slabs) {
        const size_t bytes = (size_t)2 * TESS_SLAB_BYTES;
        TESS_TRY(on_gpu(transfer) ? tess_memory_alloc(transfer->context, TESS_MEMORY_PINNED, bytes,
                                                      (void **)&transfer->slabs)
                                  : TESS_NEW(transfer->slabs, bytes));
    }
    transfer->turn ^= 1;
    *slab = transfer->slabs + transfer->turn * TESS_SLAB_BYTES;
    return TESS_OK;
}

/* A copy for memory that will not be read soon. Stores that pass by the cache need not fetch their
 * destination first; memcpy uses them only for runs far longer than most shards. */
static void copy_past_cache(char *to, const char *from, int64_t bytes) {
#ifdef __SSE2__
    enum { LINE_BYTES = 64, MIN_BYTES = 16 << 10 };
    if (bytes >= MIN_BYTES) {
        const int64_t head = (int64_t)(-(uintptr_t)to % LINE_BYTES);
        memcpy(to, from, (size_t)head);
        to += head, from += head, bytes -= head;
        for (; bytes >= LINE_BYTES; to += LINE_BYTES, from += LINE_BYTES, bytes -= LINE_BYTES) {
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i *)from + i));
            }
        }
        _mm_sfence();
    }
#endif
    memcpy(to, from, (size_t)bytes);
}

/* Copies at most a slab between a strided piece and the dense device slab. */
static tess_status copy_device_slab(tess_transfer *transfer, const tess_held_piece *held,
                                    int64_t begin, int64_t end, bool to_piece) {
    tess_stream *stream = tess_context_stream(transfer->context);
    const tess_piece *piece = &held->piece;
    tess_slab slab;
    tess_slab_cut(&piece->box, begin, end, &slab);
    for (int32_t i = 0; i < slab.count; i++) {
        const tess_piece dense = {transfer->device_slab, slab.boxes[i]};
        const tess_piece *to = to_piece ? piece : &dense, *from = to_piece ? &dense : piece;
        TESS_TRY(tess_op_copy_box(stream, to->data, held->dtype, &to->box, from->data, held->dtype,
                                  &from->box));
    }
    return TESS_OK;
}

static tess_status need_device_slab(tess_transfer *transfer) {
    if (transfer->device_slab) return TESS_OK;
    return tess_memory_alloc(transfer->context, TESS_MEMORY_DEVICE, TESS_SLAB_BYTES,
                             (void **)&transfer->device_slab);
}

tess_status tess_transfer_download(tess_transfer *transfer, void *out, const tess_held_piece *held,
                                   int64_t begin, int64_t end) {
    const int64_t size = (int64_t)tess_dtype_bytes(held->dtype);
    const char *dense = tess_dense_address(&held->piece, held->dtype);
    if (tess_transfer_is_direct(transfer, held->memory)) {
        if (!dense) return tess_dense_pack(out, &held->piece, held->dtype, begin, end);
        copy_past_cache(out, dense + begin * size, (end - begin) * size);
        return TESS_OK;
    }
    tess_stream *stream = tess_context_stream(transfer->context);
    transfer->pending = true;
    if (dense)
        return tess_op_copy(stream, out, dense + begin * size, (size_t)((end - begin) * size));
    TESS_TRY(need_device_slab(transfer));
    for (int64_t at = begin, stop; at < end; at = stop) {
        stop = tess_min(end, at + TESS_SLAB_BYTES / size);
        TESS_TRY(copy_device_slab(transfer, held, at, stop, false));
        TESS_TRY(tess_op_copy(stream, (char *)out + (at - begin) * size, transfer->device_slab,
                              (size_t)((stop - at) * size)));
    }
    return TESS_OK;
}

tess_status tess_transfer_upload(tess_transfer *transfer, const tess_held_piece *held,
                                 const char *slab, int64_t begin, int64_t end) {
    /* The previous upload ran while this slab was being filled. Its slab is the next to be lent. */
    TESS_TRY(tess_transfer_wait(transfer));
    tess_stream *stream = tess_context_stream(transfer->context);
    const size_t bytes = (size_t)(end - begin) * tess_dtype_bytes(held->dtype);
    char *dense = tess_dense_address(&held->piece, held->dtype);
    transfer->pending = true;
    if (dense) return tess_op_copy(stream, tess_element(dense, held->dtype, begin), slab, bytes);
    TESS_TRY(need_device_slab(transfer));
    TESS_TRY(tess_op_copy(stream, transfer->device_slab, slab, bytes));
    return copy_device_slab(transfer, held, begin, end, true);
}

tess_status tess_transfer_wait(tess_transfer *transfer) {
    if (!transfer->pending) return TESS_OK;
    transfer->pending = false;
    return tess_stream_sync(tess_context_stream(transfer->context));
}

tess_status tess_transfer_walk(tess_transfer *transfer, const tess_held_piece *held,
                               tess_run_visitor *visit, void *user) {
    const int64_t size = (int64_t)tess_dtype_bytes(held->dtype);
    const int64_t numel = tess_box_numel(&held->piece.box);
    const char *dense = tess_dense_address(&held->piece, held->dtype);
    if (dense && tess_transfer_is_direct(transfer, held->memory)) {
        return visit(user, dense, numel * size);
    }
    /* Each slab is shown while the next one is on its way. */
    char *ready = NULL, *coming = NULL;
    int64_t ready_bytes = 0;
    for (int64_t begin = 0, end; begin < numel || ready; begin = end) {
        end = tess_min(numel, begin + TESS_SLAB_BYTES / size);
        coming = NULL;
        if (begin < end) {
            TESS_TRY(tess_transfer_slab(transfer, &coming));
            TESS_TRY(tess_transfer_download(transfer, coming, held, begin, end));
        }
        if (ready) TESS_TRY(visit(user, ready, ready_bytes));
        TESS_TRY(tess_transfer_wait(transfer));
        ready = coming;
        ready_bytes = (end - begin) * size;
    }
    return TESS_OK;
}

void tess_transfer_close(tess_transfer *transfer) {
    if (on_gpu(transfer)) {
        tess_failure reason;
        tess_failure_capture(&reason, TESS_ERR_IO);
        (void)tess_transfer_wait(transfer);
        tess_memory_free(transfer->context, transfer->slabs);
        tess_memory_free(transfer->context, transfer->device_slab);
        (void)tess_failure_raise(&reason);
    } else {
        free(transfer->slabs);
    }
    *transfer = (tess_transfer){0};
}
