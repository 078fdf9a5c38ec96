/* tess_state_dict_digest. */
#include "dtensor/core/digest.h"

#include "dtensor/core/util.h"
#include "shard/state/dict.h"

#include <stdlib.h>
#include <tessera/ops.h>

enum { CHUNK_NUMEL = 1 << 18 };

static tess_status add_piece(tess_stream *stream, const tess_state_tensor *entry,
                             const tess_piece *piece, uint64_t *chunk, uint64_t *sum) {
    const tess_sharded_tensor *tensor = &entry->tensor;
    int64_t end = piece->box.offset + 1;
    for (int32_t d = 0; d < piece->box.ndim; d++)
        end += (piece->box.size[d] - 1) * piece->box.stride[d];
    for (int64_t at = piece->box.offset; at < end; at += CHUNK_NUMEL) {
        const int64_t numel = tess_min(CHUNK_NUMEL, end - at);
        TESS_TRY(tess_op_download(stream, chunk, tess_element(piece->data, tensor->dtype, at),
                                  (size_t)numel * tess_dtype_bytes(tensor->dtype)));
        tess_box boxes[TESS_MAX_SLICE_BOXES];
        const int32_t count = tess_box_slice(&piece->box, at, at + numel, boxes);
        for (int32_t i = 0; i < count; i++) {
            *sum += tess_digest_box(entry->name, &tensor->shape, tensor->dtype, &boxes[i], chunk);
        }
    }
    return TESS_OK;
}

static tess_status add_shards(const tess_state_dict *dict, uint64_t *sum) {
    tess_status status = TESS_OK;
    uint64_t *chunk = NULL;
    TESS_TRY(TESS_NEW(chunk, CHUNK_NUMEL));
    for (size_t i = 0; i < dict->tensor_count; i++) {
        const tess_sharded_tensor *tensor = &dict->tensors[i]->tensor;
        for (const tess_piece *p = tensor->pieces; p < tensor->pieces + tensor->piece_count; p++) {
            if (p->box.replica > 0) continue;
            TESS_TRY_GOTO(
                add_piece(tess_context_stream(dict->context), dict->tensors[i], p, chunk, sum));
        }
    }
cleanup:
    free(chunk);
    return status;
}

tess_status tess_state_dict_digest(tess_mesh *mesh, const tess_state_dict *dict, uint64_t *digest) {
    TESS_REQUIRE(mesh);
    TESS_REQUIRE(dict);
    TESS_REQUIRE(digest);
    uint64_t own = 0;
    TESS_TRY(tess_group_agree(tess_mesh_group(mesh), add_shards(dict, &own)));
    double quarters[4]; /* which add up exactly */
    for (int i = 0; i < 4; i++) quarters[i] = (uint16_t)(own >> 16 * i);
    TESS_TRY(tess_group_host_all_reduce(tess_mesh_group(mesh), quarters, 4, TESS_SUM));
    *digest = 0;
    for (int i = 0; i < 4; i++) *digest += (uint64_t)quarters[i] << 16 * i;
    return TESS_OK;
}
