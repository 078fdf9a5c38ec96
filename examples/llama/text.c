#include "text.h"

#include "common.h"

#include <iconv.h>
#include <stdlib.h>

enum { BLOCK_BYTES = 1 << 16 };

typedef struct block {
    int64_t offset, first; /* where it starts in the file, and in the UTF-8 */
    bool after_cr;
} block;

struct llama_text {
    int fd;
    int64_t bytes;
    const char *encoding;
    iconv_t converter;
    int64_t count, held; /* of blocks, and the one in `utf8` */
    char raw[BLOCK_BYTES], utf8[2 * BLOCK_BYTES];
    block blocks[];
};

const char *llama_text_marked_encoding(const uint8_t *head) {
    if (!memcmp(head, "\xFF\xFE\0\0", 4)) return "UTF-32LE";
    if (!memcmp(head, "\0\0\xFE\xFF", 4)) return "UTF-32BE";
    if (!memcmp(head, "\xFF\xFE", 2)) return "UTF-16LE";
    if (!memcmp(head, "\xFE\xFF", 2)) return "UTF-16BE";
    return memcmp(head, "\xEF\xBB\xBF", 3) ? NULL : "UTF-8";
}

/* Puts the whole characters of a block in `utf8`, and says where the next block starts. */
static tess_status convert(llama_text *t, int64_t index, block *next) {
    *next = t->blocks[index];
    size_t left = min64(BLOCK_BYTES, t->bytes - next->offset), room = sizeof t->utf8;
    const bool last = next->offset + (int64_t)left == t->bytes;
    char *in = t->raw, *end = t->utf8, *out = t->utf8;
    t->held = -1;
    TRY(read_exactly(t->fd, next->offset, in, (int64_t)left));
    (void)iconv(t->converter, &in, &left, &end, &room);
    const char *at = t->utf8, *nul = memchr(at, 0, end - at);
    if (nul) {
        return FAIL(TESS_ERR_CORRUPT, "it has a NUL near byte %lld",
                    (long long)(next->offset + (nul - at)));
    }
    next->offset += in - t->raw;
    if (left && (last || errno != EINVAL)) {
        return FAIL(TESS_ERR_CORRUPT, "it is not %s at byte %lld", t->encoding,
                    (long long)next->offset);
    }
    while (index == 0 && end - at >= 3 && !memcmp(at, "\xEF\xBB\xBF", 3)) at += 3;
    if (last && end > at && end[-1] == '\x1A') end--; /* DOS's end mark */
    for (; at < end; at++) {
        const char c = *at;
        if (c != '\n' || !next->after_cr) *out++ = (char)(c == '\r' ? '\n' : c);
        next->after_cr = c == '\r';
    }
    next->first += out - t->utf8;
    t->held = index;
    return TESS_OK;
}

tess_status llama_text_open(int fd, int64_t bytes, const char *encoding, llama_text **text,
                            int64_t *length) {
    /* A block leaves to the next only the bytes of one cut character. */
    llama_text *t = *text = calloc(1, sizeof *t + (bytes / (BLOCK_BYTES - 8) + 2) * sizeof(block));
    if (!t) return FAIL(TESS_ERR_MEMORY, "out of memory");
    t->fd = fd;
    t->bytes = bytes;
    t->encoding = encoding;
    t->converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)t->converter == -1) {
        return FAIL(TESS_ERR_UNSUPPORTED, "iconv from %s: %s", encoding, strerror(errno));
    }
    for (; t->blocks[t->count].offset < bytes; t->count++) {
        TRY(convert(t, t->count, &t->blocks[t->count + 1]));
    }
    *length = t->blocks[t->count].first;
    return TESS_OK;
}

static int locate(const void *position, const void *item) {
    const block *b = item;
    const int64_t at = *(const int64_t *)position;
    return at < b->first ? -1 : at >= b[1].first;
}

tess_status llama_text_read(llama_text *t, int64_t first, int64_t count, uint8_t *out) {
    for (int64_t at = first, part; at < first + count; at += part) {
        const block *b = bsearch(&at, t->blocks, t->count, sizeof *b, locate);
        block next = b[1];
        if (b - t->blocks != t->held) TRY(convert(t, b - t->blocks, &next));
        if (next.first != b[1].first) return FAIL(TESS_ERR_IO, "the file has changed");
        part = min64(first + count, next.first) - at;
        memcpy(out + (at - first), t->utf8 + (at - b->first), part);
    }
    return TESS_OK;
}

void llama_text_release(llama_text *text) {
    if (text && (intptr_t)text->converter != -1) iconv_close(text->converter);
    free(text);
}
