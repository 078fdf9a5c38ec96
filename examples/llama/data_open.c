/* Tells what a token file is: from its header, --data-format, its name or its bytes, in that order.
 */
#include "common.h"
#include "data.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>

enum {
    HEAD_BYTES = 4096, /* enough of a file to tell its format */
    LLMC_HEADER_BYTES = 1024,
    LLMC_MAGIC_U16 = 20240520,
    LLMC_MAGIC_U32 = 20240801
};

#define TOKENIZE "tessera-prepare tokenizes text and tables, and token ids can be an .npy"
#define WARN(data, ...) (snprintf((data)->warning, sizeof(data)->warning, __VA_ARGS__), TESS_OK)

static bool is_named(const char *path, const char *pattern) {
    return fnmatch(pattern, path, FNM_CASEFOLD | FNM_EXTMATCH) == 0;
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

/* Megatron's .idx has the type of the ids, then each sequence's length, then each one's offset. */
static tess_status read_index(llama_data *data, int fd) {
    static const int8_t widths[] = {0, 1, -1, -2, -4, -8, 0, 0, 2, 4, 8}; /* negative: signed */
    uint8_t head[34], size[4], offset[8];
    if (pread(fd, head, 9, 0) != 9 || memcmp(head, "MMIDIDX\0\0", 9) != 0) return TESS_OK;
    data->format = "Megatron";
    const int64_t bytes = lseek(fd, 0, SEEK_END), start = sizeof head;
    if (pread(fd, head, start, 0) != start ||
        decode(head + 18, 8, false) > (uint64_t)(bytes - start) / 12) {
        return FAIL(TESS_ERR_CORRUPT, "its .idx is truncated");
    }
    if (decode(head + 9, 8, false) != 1 || head[17] >= sizeof widths || !widths[head[17]]) {
        return FAIL(TESS_ERR_UNSUPPORTED, "its .idx is not of version 1, or not of integers");
    }
    data->is_signed = widths[head[17]] < 0;
    data->width = abs(widths[head[17]]);
    const int64_t count = (int64_t)decode(head + 18, 8, false);
    if (count == 0) return TESS_OK;
    TRY(read_exactly(fd, start + 4 * count - 4, size, sizeof size));
    TRY(read_exactly(fd, start + 12 * count - 8, offset, sizeof offset));
    data->tokens = (int64_t)(decode(offset, 8, false) / data->width + decode(size, 4, false));
    return TESS_OK;
}

/* Leaves `format` NULL unless `path` is a .bin with Megatron's .idx beside it. */
static tess_status open_megatron(llama_data *data, const char *path) {
    if (!is_named(path, "*.bin")) return TESS_OK;
    char name[PATH_MAX + 8];
    snprintf(name, sizeof name, "%.*sidx", (int)strlen(path) - 3, path);
    FILE *index = fopen(name, "rb");
    if (!index)
        return errno == ENOENT ? TESS_OK : FAIL(TESS_ERR_IO, "%s: %s", name, strerror(errno));
    const tess_status status = read_index(data, fileno(index));
    fclose(index);
    return status;
}

static tess_status refuse_containers(const char *path, const uint8_t *head) {
    static const struct {
        size_t offset;
        const char *magic, *what;
    } kinds[] = {{0, "\x1F\x8B\x08", "a gzip archive; unpack it first"},
                 {4, "1AY&SY", "a bzip2 archive; unpack it first"},
                 {0, "\xFD\x37zXZ", "an xz archive; unpack it first"},
                 {0, "\x28\xB5\x2F\xFD", "a zstd archive; unpack it first"},
                 {0, "\x04\x22\x4D\x18", "an LZ4 archive; unpack it first"},
                 {0, "7z\xBC\xAF", "a 7z archive; unpack it first"},
                 {0, "Rar!\x1A", "a RAR archive; unpack it first"},
                 {257, "ustar", "a tar archive; unpack it first"},
                 {0, "PK\3\4", "a zip archive, as .npz and .pt are; unpack it, or " TOKENIZE},
                 {0, "PAR1\x15", "a parquet table; " TOKENIZE},
                 {0, "ARROW1", "an Arrow table; " TOKENIZE},
                 {0, "SQLite format 3", "an SQLite database; " TOKENIZE},
                 {0, "%PDF-", "a PDF; " TOKENIZE},
                 {0, "MMIDIDX", "a Megatron index; name its .bin"},
                 {0, "version https://git-lfs", "a Git LFS pointer; run `git lfs pull`"}};
    static const char *const names[][2] = {{"*.arrow", "an Arrow table"},
                                           {"*.@(pkl|pickle)", "a pickle"},
                                           {"*.safetensors", "a safetensors file"}};
    for (int i = 0; i < COUNT(kinds); i++) {
        if (memcmp(head + kinds[i].offset, kinds[i].magic, strlen(kinds[i].magic)) != 0) continue;
        if (kinds[i].offset == 257 && !memchr(head, 0, 257)) continue; /* "mustard" in a text */
        return FAIL(TESS_ERR_UNSUPPORTED, "this is %s", kinds[i].what);
    }
    for (int i = 0; i < COUNT(names); i++) {
        if (!is_named(path, names[i][0])) continue;
        return FAIL(TESS_ERR_UNSUPPORTED, "this is %s; " TOKENIZE, names[i][1]);
    }
    return TESS_OK;
}

/* Text trains the same whichever editor saved it. What is not valid text is never guessed at. */
static tess_status open_text(llama_data *data, const uint8_t *head, int64_t bytes) {
    const char *marked = llama_text_marked_encoding(head), *encoding = marked ? marked : "UTF-8";
    data->format = "text";
    data->width = 1;
    data->tokens = bytes;
    const tess_status status =
        llama_text_open(fileno(data->file), bytes, encoding, &data->text, &data->tokens);
    if (status != TESS_ERR_CORRUPT || strcmp(encoding, "UTF-8") != 0) return status;
    llama_text_release(data->text);
    data->text = NULL;
    return WARN(data,
                "%s, so it trains as its bytes; `iconv -f ENCODING -t UTF-8` converts text, and "
                "with -c drops what is broken",
                tess_error_message());
}

/* A line of bare names between separators, and one of those in the next line too. */
static bool starts_with_columns(const char *text) {
    const size_t line = strcspn(text, "\n"), first = strcspn(text, ",;\t");
    return first > 0 && first + 1 < line && strcspn(text, " 0123456789") > first &&
           strcspn(text, " ") > line &&
           text[line + 1 + strcspn(text + line + 1, ",;\t\n")] == text[first];
}

/* Records are seldom meant as text, though a byte-level model can learn them. */
static tess_status check_for_records(llama_data *data) {
    char start[256] = {0};
    if (data->text) {
        TRY(llama_text_read(data->text, 0, min64(data->tokens, sizeof start - 1),
                            (uint8_t *)start));
    }
    const char *what = NULL, *object = start + strspn(start, "[ \t\n");
    if (is_named(data->path, "*.@(json|jsonl|ndjson)") || is_named(object, "{*\"*\":*")) {
        what = "JSON or JSONL";
    } else if (is_named(data->path, "*.[ct]sv") || starts_with_columns(start)) {
        what = "a CSV or TSV table";
    } else if (data->vocab > 256 && *start && !start[strspn(start, "0123456789[], \t\n")]) {
        what = "a list of numbers";
    }
    if (!what) return TESS_OK;
    const tess_status status = FAIL(TESS_ERR_UNSUPPORTED,
                                    "this is %s, whose characters would be the tokens; " TOKENIZE
                                    ", or confirm with --data-format text",
                                    what);
    if (data->vocab > 256 && !is_named(data->path, "*.txt")) return status;
    const size_t used = strlen(data->warning);
    snprintf(data->warning + used, sizeof data->warning - used, "%s%s", used ? "; and " : "",
             tess_error_message());
    return TESS_OK;
}

static bool looks_like_text(const llama_data *data, const uint8_t *head, int64_t bytes) {
    if (llama_text_marked_encoding(head) && decode(head, 4, false) >= (uint64_t)data->vocab) {
        return true;
    }
    for (int64_t i = 0; i < min64(bytes, HEAD_BYTES); i++) {
        if (head[i] < '\b' || (head[i] > '\r' && head[i] < 0x1A)) return false;
    }
    return true;
}

/* Whether the bytes make sense as ids of `width`. Too narrow a width does so for any file, with
 * zeros between the ids, so the widest that does is the file's. */
static bool suits(const llama_data *data, const uint8_t *sample, int64_t bytes, int32_t width) {
    /* Ids for a larger vocabulary than the model's still have their width. */
    const bool roomy = width >= 4 && width <= data->width;
    const uint64_t limit = roomy ? max64(data->vocab, 1 << 18) : data->vocab;
    int64_t inside = 0, outside = 0;
    for (int64_t at = 0; at + width <= bytes; at += width) {
        const uint64_t id = decode(sample + at, width, false);
        inside += id > 0 && id < limit;
        outside += id >= limit;
    }
    if (width > data->width && inside < 4) return false;
    return width >= 4 ? 10 * outside <= inside : !outside && (width > 1 || data->vocab <= 256);
}

/* The width that pieces from all over the file point to, or 0. */
static tess_status find_width(const llama_data *data, int64_t bytes, int32_t *width) {
    enum { PIECES = 16 };
    uint8_t sample[PIECES * HEAD_BYTES];
    const int64_t total = min64(bytes, sizeof sample);
    for (int64_t at = 0; at < total; at += HEAD_BYTES) {
        TRY(read_exactly(fileno(data->file),
                         at + (bytes - total) / PIECES / 8 * 8 * (at / HEAD_BYTES), sample + at,
                         min64(HEAD_BYTES, total - at)));
    }
    *width = 8;
    while (*width && !suits(data, sample, total, *width)) *width /= 2;
    return TESS_OK;
}

static tess_status open_raw(llama_data *data, int format, const uint8_t *head, int64_t bytes) {
    static const char *const names[] = {
        [1] = "raw uint8", [2] = "raw uint16", [4] = "raw uint32", [8] = "raw int64"};
    data->width = format == LLAMA_DATA_AUTO ? 4 : 1 << (format - LLAMA_DATA_UINT8);
    data->is_signed = data->width == 8;
    data->format = names[data->width];
    data->tokens = bytes / data->width;
    int32_t likely = 0;
    TRY(find_width(data, bytes, &likely));
    if (format == LLAMA_DATA_AUTO && bytes > 0 && likely < 4 &&
        looks_like_text(data, head, bytes)) {
        return FAIL(TESS_ERR_ARGUMENT, "it looks like text, not raw uint32 ids; if so, pass "
                                       "--data-format text, or run tessera-prepare");
    }
    if (likely && likely != data->width) {
        const tess_status status =
            FAIL(TESS_ERR_ARGUMENT, "it looks like %s ids, not %s; if so, pass --data-format %s",
                 names[likely], data->format + 4, names[likely] + 4);
        if (format == LLAMA_DATA_AUTO || bytes % data->width) return status;
        return WARN(data, "%s", tess_error_message());
    }
    if (bytes % data->width == 0) return TESS_OK;
    return FAIL(TESS_ERR_CORRUPT,
                "its %lld bytes are not a whole number of %s ids" LLAMA_WIDTH_HINT,
                (long long)bytes, data->format + 4);
}

static tess_status open_by_content(llama_data *data, const char *path, int format, int64_t bytes) {
    uint8_t head[HEAD_BYTES + 1] = {0};
    TRY(read_exactly(fileno(data->file), 0, head, min64(bytes, HEAD_BYTES)));
    const uint64_t magic = decode(head, 4, false);
    if (memcmp(head, "\x93NUMPY", 6) == 0) return open_npy(data, head);
    if (memcmp(head, "\x89HDF\r\n\x1A\n", 8) == 0 ||
        (format == LLAMA_DATA_AUTO && is_named(path, "*.@(h5|hdf5)"))) {
        data->format = "HDF5";
        TRY(llama_dataset_open(&data->set, path, data->warning, sizeof data->warning));
        data->tokens = data->set.numel[LLAMA_TOKENS];
        return TESS_OK;
    }
    if (magic == LLMC_MAGIC_U16 || magic == LLMC_MAGIC_U32) {
        data->format = "llm.c";
        data->offset = LLMC_HEADER_BYTES;
        data->width = magic == LLMC_MAGIC_U16 ? 2 : 4;
        data->tokens = (int64_t)decode(head + 8, 4, false);
        return TESS_OK;
    }
    TRY(open_megatron(data, path));
    if (data->format) return TESS_OK;
    if (format == LLAMA_DATA_TEXT) return open_text(data, head, bytes);
    if (format != LLAMA_DATA_UINT8) TRY(refuse_containers(path, head));
    if (format != LLAMA_DATA_AUTO) return open_raw(data, format, head, bytes);
    if (is_named(path, "*.npy")) return FAIL(TESS_ERR_CORRUPT, "it has no .npy header");
    if (is_named(path, "*.@(txt|json|jsonl|ndjson|csv|tsv)") ||
        (!is_named(path, "*.bin") && looks_like_text(data, head, bytes))) {
        TRY(open_text(data, head, bytes));
        return check_for_records(data);
    }
    return open_raw(data, format, head, bytes);
}

static tess_status open_file(llama_data *data, int format) {
    /* Megatron's pair goes by its common prefix, or by either name. */
    char pair[PATH_MAX + 8];
    const bool index = is_named(data->path, "*.idx");
    snprintf(pair, sizeof pair, "%.*s.bin", (int)strlen(data->path) - 4 * index, data->path);
    const bool paired = (index || access(data->path, F_OK) != 0) && access(pair, F_OK) == 0;
    const char *path = paired ? pair : data->path;
    struct stat info;
    if (stat(path, &info) != 0) return FAIL(TESS_ERR_IO, "%s", strerror(errno));
    if (!S_ISREG(info.st_mode)) return FAIL(TESS_ERR_ARGUMENT, "not a regular file");
    data->file = fopen(path, "rb");
    if (!data->file) return FAIL(TESS_ERR_IO, "%s", strerror(errno));
    TRY(open_by_content(data, path, format, info.st_size));
    if (paired && strcmp(data->format, "Megatron") != 0) {
        return FAIL(TESS_ERR_NOT_FOUND, "%s has no Megatron index beside it; name the .bin", pair);
    }
    if (llama_data_has(data, LLAMA_TOKENS)) return TESS_OK;
    const int64_t stored = max64(0, info.st_size - data->offset) / data->width;
    if (!data->text && data->tokens != stored) {
        return FAIL(TESS_ERR_CORRUPT, "its %s header counts %lld tokens, but it holds %lld",
                    data->format, (long long)data->tokens, (long long)stored);
    }
    return TESS_OK;
}

tess_status llama_data_open(llama_data *data, const char *path, const llama_options *options,
                            int64_t vocab) {
    *data = (llama_data){.path = path, .seq = options->seq, .vocab = vocab};
    return tess_error_wrap(open_file(data, options->data_format), "%s", path);
}

void llama_data_close(llama_data *data) {
    llama_dataset_close(&data->set);
    llama_text_release(data->text);
    if (data->file) fclose(data->file);
    *data = (llama_data){0};
}
