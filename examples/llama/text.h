/* A text file of any size as UTF-8 with LF line ends, converted a block at a time. */
#ifndef LLAMA_TEXT_H
#define LLAMA_TEXT_H

#include <tessera/base.h>

typedef struct llama_text llama_text;

/* The encoding that a file's first four bytes declare, or NULL. */
const char *llama_text_marked_encoding(const uint8_t *head);

/* Goes once through the `bytes` of `fd`, which it borrows, and counts their UTF-8 in *length. Fails
 * with CORRUPT at a NUL or at what is no character. Release *text after a failure too. */
tess_status llama_text_open(int fd, int64_t bytes, const char *encoding, llama_text **text,
                            int64_t *length);

tess_status llama_text_read(llama_text *text, int64_t first, int64_t count, uint8_t *out);

void llama_text_release(llama_text *text);

#endif
