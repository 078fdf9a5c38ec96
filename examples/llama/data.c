#include "data.h"

#include "common.h"

enum { BLOCK_TOKENS = 2048 };

/* Reads at most BLOCK_TOKENS tokens. */
static tess_status read_block(const llama_data *data, int64_t first, int64_t count, int32_t *out) {
    uint8_t raw[BLOCK_TOKENS * sizeof(int64_t)] = {0};
    TRY(data->text ? llama_text_read(data->text, first, count, raw)
                   : read_exactly(fileno(data->file), data->offset + first * data->width, raw,
                                  count * data->width));
    const uint64_t sign = (uint64_t)data->is_signed << (8 * data->width - 1);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t id =
            (decode(raw + i * data->width, data->width, data->big_endian) ^ sign) - sign;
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

tess_status llama_data_check(const llama_data *data, int64_t share, int64_t shares) {
    if (data->text && data->vocab >= 256) return TESS_OK;
    const llama_range mine = even_share(min64(data->tokens, 1 << 28), shares, share);
    int32_t tokens[BLOCK_TOKENS];
    for (int64_t done = 0; done < mine.count; done += BLOCK_TOKENS) {
        TRY(llama_data_tokens(data, mine.first + done, min64(BLOCK_TOKENS, mine.count - done),
                              tokens));
    }
    return TESS_OK;
}

tess_status llama_data_read(const llama_data *data, int64_t first, int64_t count, int32_t *inputs,
                            int32_t *targets) {
    const int64_t seq = data->seq, samples = (data->tokens - 1) / seq;
    for (int64_t i = 0; i < count; i++, inputs += seq, targets += seq) {
        const int64_t start = (first + i) % samples * seq;
        TRY(llama_data_tokens(data, start, 1, inputs));
        TRY(llama_data_tokens(data, start + 1, seq, targets));
        memcpy(inputs + 1, targets, (seq - 1) * sizeof *inputs);
    }
    return TESS_OK;
}
