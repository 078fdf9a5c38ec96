#include "data.h"

#include "common.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <tessera/files.h>
#include <unistd.h>

enum {
    HEAD_BYTES = 4096, /* enough of a file to tell its format */
    BLOCK_TOKENS = 2048,
    LLMC_HEADER_BYTES = 1024,
    LLMC_MAGIC_U16 = 20240520,
    LLMC_MAGIC_U32 = 20240801
};

static tess_status read_bytes(const llama_data *data, int64_t offset, void *out, int64_t bytes) {
    if (data->text) {
        memcpy(out, data->text + offset, bytes);
        return TESS_OK;
    }
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got =
            pread(fileno(data->file), (char *)out + done, bytes - done, offset + done);
        if (got == 0) return FAIL(TESS_ERR_IO, "the file has become shorter");
        if (got < 0 && errno != EINTR) return FAIL(TESS_ERR_IO, "%s", strerror(errno));
        done += max64(got, 0);
    }
    return TESS_OK;
}

static uint64_t decode(const uint8_t *bytes, int32_t width, bool big_endian) {
    uint64_t value = 0;
    for (int32_t i = 0; i < width; i++) value = value << 8 | bytes[big_endian ? i : width - 1 - i];
    return value;
}

/* The text after `'key':` in the Python dict that heads an .npy file, or "". */
static const char *npy_field(const char *header, const char *key) {
    const char *at = strstr(header, key);
    at = at ? strchr(at, ':') : NULL;
    return at ? at + 1 + strspn(at + 1, " '\"(") : "";
}

static tess_status open_npy(llama_data *data, uint8_t *head) {
    const int32_t length_bytes = head[6] == 1 ? 2 : 4;
    data->format = ".npy";
    data->offset = 8 + length_bytes + (int64_t)decode(head + 8, length_bytes, false);
    if (data->offset > HEAD_BYTES) return FAIL(TESS_ERR_CORRUPT, "its .npy header is too long");
    head[data->offset] = 0;
    const char *header = (const char *)head + 8 + length_bytes, *type = npy_field(header, "descr");
    if (strcspn(type, "'\"") != 3 || !type[3] || !strchr("<>|=", type[0]) ||
        !strchr("iu", type[1]) || !strchr("1248", type[2])) {
        return FAIL(TESS_ERR_UNSUPPORTED, "token ids are integers, but its dtype is '%.*s'",
                    (int)strspn(type, "<>|=abcdfimuMOSUV0123456789"), type);
    }
    data->big_endian = type[0] == '>';
    data->is_signed = type[1] == 'i';
    data->width = type[2] - '0';
    data->tokens = 1;
    int long_dims = 0;
    for (const char *at = npy_field(header, "shape"); *at != ')'; at += strspn(at, "L, ")) {
        char *end = NULL;
        const int64_t extent = strtoll(at, &end, 10);
        if (end == at || extent < 0 ||
            __builtin_mul_overflow(data->tokens, extent, &data->tokens)) {
            return FAIL(TESS_ERR_CORRUPT, "its .npy header has no valid shape");
        }
        long_dims += extent > 1;
        at = end;
    }
    if (long_dims > 1 && *npy_field(header, "fortran_order") == 'T') {
        return FAIL(TESS_ERR_UNSUPPORTED, "it is in Fortran order; save array.ravel() instead");
    }
    return TESS_OK;
}

static bool has_extension(const char *path, const char *extension) {
    const char *dot = strrchr(path, '.');
    return dot && strcasecmp(dot, extension) == 0;
}

static bool is_wide_text(const uint8_t *head) {
    return !memcmp(head, "\xFF\xFE", 2) || !memcmp(head, "\xFE\xFF", 2) ||
           !memcmp(head, "\0\0\xFE\xFF", 4);
}

static bool is_narrow_text(const uint8_t *head, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i++) {
        if (head[i] < '\b' || (head[i] > '\r' && head[i] < 0x1A)) return false;
    }
    return true;
}

/* Text trains the same whichever editor saved it, as UTF-8 with LF. Bytes that are not text, and
 * files too large to hold in memory, count as they are. */
static tess_status open_text(llama_data *data, const uint8_t *head, int64_t bytes) {
    data->format = "text";
    data->width = 1;
    data->tokens = bytes;
    if (is_wide_text(head)) {
        TRY(tess_file_read_text(data->path, &data->text));
    } else if (bytes <= TESS_FILE_MAX_VALUE_BYTES &&
               is_narrow_text(head, min64(bytes, HEAD_BYTES))) {
        const tess_status status = tess_file_read_text(data->path, &data->text);
        if (status != TESS_ERR_CORRUPT) TRY(status);
    }
    if (data->text) data->tokens = (int64_t)strlen(data->text);
    return TESS_OK;
}

static tess_status open_by_content(llama_data *data, int64_t bytes) {
    uint8_t head[HEAD_BYTES + 1] = {0};
    TRY(read_bytes(data, 0, head, min64(bytes, HEAD_BYTES)));
    const uint64_t magic = decode(head, 4, false);
    if (memcmp(head, "\x93NUMPY", 6) == 0) return open_npy(data, head);
    if (magic == LLMC_MAGIC_U16 || magic == LLMC_MAGIC_U32) {
        data->format = "llm.c";
        data->offset = LLMC_HEADER_BYTES;
        data->width = magic == LLMC_MAGIC_U16 ? 2 : 4;
        data->tokens = (int64_t)decode(head + 8, 4, false);
        return TESS_OK;
    }
    if (has_extension(data->path, ".npy")) return FAIL(TESS_ERR_CORRUPT, "it has no .npy header");
    /* Every uint32 id has a zero byte, which text has not. */
    if (has_extension(data->path, ".txt") ||
        (!has_extension(data->path, ".bin") && is_narrow_text(head, min64(bytes, HEAD_BYTES)))) {
        return open_text(data, head, bytes);
    }
    data->format = "raw uint32";
    data->width = 4;
    data->tokens = bytes / 4;
    if (bytes % 4 == 0) return TESS_OK;
    return FAIL(TESS_ERR_CORRUPT, "its %lld bytes are not a whole number of uint32 ids",
                (long long)bytes);
}

static tess_status open_file(llama_data *data) {
    struct stat info;
    if (stat(data->path, &info) != 0) return FAIL(TESS_ERR_IO, "%s", strerror(errno));
    if (!S_ISREG(info.st_mode)) return FAIL(TESS_ERR_ARGUMENT, "not a regular file");
    data->file = fopen(data->path, "rb");
    if (!data->file) return FAIL(TESS_ERR_IO, "%s", strerror(errno));
    TRY(open_by_content(data, info.st_size));
    const int64_t stored = max64(0, info.st_size - data->offset) / data->width;
    if (!data->text && data->tokens != stored) {
        return FAIL(TESS_ERR_CORRUPT, "its %s header counts %lld tokens, but it holds %lld",
                    data->format, (long long)data->tokens, (long long)stored);
    }
    if (data->tokens > data->seq) return TESS_OK;
    return FAIL(TESS_ERR_ARGUMENT, "it holds %lld tokens, but one sample of --seq %lld needs %lld",
                (long long)data->tokens, (long long)data->seq, (long long)data->seq + 1);
}

tess_status llama_data_open(llama_data *data, const char *path, int64_t seq, int64_t vocab) {
    *data = (llama_data){.path = path, .seq = seq, .vocab = vocab};
    return tess_error_wrap(open_file(data), "%s", path);
}

void llama_data_close(llama_data *data) {
    if (data->file) fclose(data->file);
    free(data->text);
    *data = (llama_data){0};
}

/* Reads at most BLOCK_TOKENS tokens. */
static tess_status read_block(const llama_data *data, int64_t first, int64_t count, int32_t *out) {
    uint8_t raw[BLOCK_TOKENS * sizeof(int64_t)] = {0};
    TRY(read_bytes(data, data->offset + first * data->width, raw, count * data->width));
    const uint64_t sign = (uint64_t)data->is_signed << (8 * data->width - 1);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t id =
            (decode(raw + i * data->width, data->width, data->big_endian) ^ sign) - sign;
        if (id >= (uint64_t)data->vocab) {
            return FAIL(TESS_ERR_ARGUMENT,
                        "token %lld at position %lld is outside the model's vocabulary of %lld "
                        "(the file was read as %s)",
                        (long long)id, (long long)(first + i), (long long)data->vocab,
                        data->format);
        }
        out[i] = (int32_t)id;
    }
    return TESS_OK;
}

static tess_status read_tokens(const llama_data *data, int64_t first, int64_t count, int32_t *out) {
    for (int64_t done = 0; done < count; done += BLOCK_TOKENS) {
        const int64_t block = min64(BLOCK_TOKENS, count - done);
        TRY(tess_error_wrap(read_block(data, first + done, block, out + done), "%s", data->path));
    }
    return TESS_OK;
}

tess_status llama_data_check(const llama_data *data, int64_t share, int64_t shares) {
    const llama_range mine = even_share(min64(data->tokens, 1 << 28), shares, share);
    int32_t tokens[BLOCK_TOKENS];
    for (int64_t done = 0; done < mine.count; done += BLOCK_TOKENS) {
        TRY(read_tokens(data, mine.first + done, min64(BLOCK_TOKENS, mine.count - done), tokens));
    }
    return TESS_OK;
}

tess_status llama_data_read(const llama_data *data, int64_t first, int64_t count, int32_t *inputs,
                            int32_t *targets) {
    const int64_t seq = data->seq, samples = (data->tokens - 1) / seq;
    for (int64_t i = 0; i < count; i++, inputs += seq, targets += seq) {
        const int64_t start = (first + i) % samples * seq;
        TRY(read_tokens(data, start, 1, inputs));
        TRY(read_tokens(data, start + 1, seq, targets));
        memcpy(inputs + 1, targets, (seq - 1) * sizeof *inputs);
    }
    return TESS_OK;
}
