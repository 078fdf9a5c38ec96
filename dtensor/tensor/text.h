/* Heap strings that are written through stdio. */
#ifndef TESS_DTENSOR_TENSOR_TEXT_H
#define TESS_DTENSOR_TENSOR_TEXT_H

#include "dtensor/core/util.h"

#include <stdio.h>
#include <stdlib.h>

/* Closes the result of open_memstream(text, ...), which may be NULL. If that or a write failed, it
 * frees *text and fails. */
static inline tess_status tess_text_close(FILE *file, char **text) {
    const bool written = file && !ferror(file);
    if (file && fclose(file) == 0 && written && *text) return TESS_OK;
    free(*text);
    *text = NULL;
    return TESS_FAIL(TESS_ERR_MEMORY, "out of memory for a picture");
}

#endif
