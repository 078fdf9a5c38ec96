#include "data.h"

#include "common.h"

enum { BLOCK_TOKENS = 2048 };

/* These read at most BLOCK_TOKENS tokens. */
static tess_status read_ids(const llama_data *data, int64_t first, int64_t count, int64_t *ids) {
    if (llama_data_has(data, LLAMA_TOKENS)) {
        return llama_dataset_read(&data->set, LLAMA_TOKENS, first, count, ids);
    }
    uint8_t raw[BLOCK_TOKENS * sizeof(int64_t)] = {0};
    TRY(data->text ? llama_text_read(data->text, first, count, raw)
                   : read_exactly(fileno(data->file), data->offset + first * data->width, raw,
                                  count * data->width));
    const uint64_t sign = (uint64_t)data->is_signed << (8 * data->width - 1);
    for (int64_t i = 0; i < count; i++) {
        ids[i] =
            (int64_t)((decode(raw + i * data->width, data->width, data->big_endian) ^ sign) - sign);
    }
    return TESS_OK;
}

static tess_status read_block(const llama_data *data, int64_t first, int64_t count, int32_t *out) {
    int64_t ids[BLOCK_TOKENS];
    TRY(read_ids(data, first, count, ids));
    for (int64_t i = 0; i < count; i++) {
        const uint64_t id = ids[i];
        if (id >= (uint64_t)data->vocab) {
            return FAIL(TESS_ERR_ARGUMENT,
                        "token %lld at position %lld is outside the model's vocabulary of %lld "
                        "(the file was read as %s)%s",
                        (long long)id, (long long)(first + i), (long long)data->vocab, data->format,
                        strncmp(data->format, "raw", 3) ? "" : LLAMA_WIDTH_HINT);
        }
        out[i] = (int32_t)id;
    }
    return TESS_OK;
}

tess_status llama_data_tokens(const llama_data *data, int64_t first, int64_t count, int32_t *out) {
    for (int64_t done = 0; done < count; done += BLOCK_TOKENS) {
        const int64_t block = min64(BLOCK_TOKENS, count - done);
        TRY(tess_error_wrap(read_block(data, first + done, block, out + done), "%s", data->path));
    }
    return TESS_OK;
}

/* Blocks overlap by one, so that every pair of neighbours is compared. */
static tess_status check_starts(const llama_dataset *set, int64_t share, int64_t shares) {
    const int64_t total = min64(set->numel[LLAMA_STARTS], 1 << 28), step = BLOCK_TOKENS - 1;
    int64_t starts[BLOCK_TOKENS];
    const llama_range mine = even_share(total, shares, share);
    for (int64_t at = mine.first; at < mine.first + mine.count; at += step) {
        TRY(llama_dataset_read(set, LLAMA_STARTS, at, min64(BLOCK_TOKENS, total - at), starts));
    }
    return TESS_OK;
}

tess_status llama_data_check(const llama_data *data, int64_t share, int64_t shares) {
    TRY(tess_error_wrap(check_starts(&data->set, share, shares), "%s", data->path));
    if (data->text && data->vocab >= 256) return TESS_OK;
    const llama_range mine = even_share(min64(data->tokens, 1 << 28), shares, share);
    int32_t tokens[BLOCK_TOKENS];
    for (int64_t done = 0; done < mine.count; done += BLOCK_TOKENS) {
        TRY(llama_data_tokens(data, mine.first + done, min64(BLOCK_TOKENS, mine.count - done),
                              tokens));
    }
    return TESS_OK;
}
