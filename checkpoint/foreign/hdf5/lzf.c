#include "checkpoint/foreign/hdf5/lzf.h"

#include <string.h>

/* A control byte below 32 starts that many literal bytes, plus one. Any other starts a copy of
 * earlier output: its top three bits are the length less two (7: add the next byte), and its low
 * five, with one more byte, are the distance less one. */
size_t tess_lzf_decode(const uint8_t *in, size_t in_bytes, uint8_t *out) {
    size_t made = 0;
    for (size_t at = 0; at < in_bytes;) {
        const size_t control = in[at++];
        if (control < 32) {
            if (control + 1 > in_bytes - at) return 0;
            if (out) memcpy(out + made, in + at, control + 1);
            at += control + 1;
            made += control + 1;
            continue;
        }
        size_t length = (control >> 5) + 2;
        if (control >> 5 == 7 && at < in_bytes) length += in[at++];
        if (at == in_bytes) return 0;
        const size_t distance = ((control & 31) << 8 | in[at++]) + 1;
        if (distance > made) return 0;
        for (size_t i = 0; out && i < length; i++) out[made + i] = out[made + i - distance];
        made += length;
    }
    return made;
}
