/* The small values that travel with tensors: a step count, a data position, a model's config. */
#ifndef TESSERA_VALUE_H
#define TESSERA_VALUE_H

#include <tessera/base.h>

TESS_BEGIN_DECLS

typedef enum tess_value_kind {
    TESS_VALUE_INT = 1,
    TESS_VALUE_FLOAT = 2,
    TESS_VALUE_STRING = 3, /* UTF-8 without NUL bytes */
    TESS_VALUE_BYTES = 4
} tess_value_kind;

/* A view of one value: only the fields of its kind matter. */
typedef struct tess_value {
    tess_value_kind kind;
    int32_t reserved; /* zero */
    int64_t integer;  /* INT */
    double real;      /* FLOAT */
    const void *data; /* STRING and BYTES. Where Tessera lends it, a NUL follows the last byte. */
    int64_t bytes;    /* the length of `data`, without any NUL */
} tess_value;

TESS_END_DECLS
#endif
