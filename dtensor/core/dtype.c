/* Element types. */
#include "dtensor/core/util.h"

#include <string.h>

static const struct {
    const char *name;
    size_t bytes;
} dtypes[] = {
    [TESS_DTYPE_DEFAULT] = {"invalid", 0},
    [TESS_F32] = {"f32", 4},
    [TESS_BF16] = {"bf16", 2},
    [TESS_F16] = {"f16", 2},
    [TESS_F64] = {"f64", 8},
    [TESS_F8_E4M3] = {"f8_e4m3", 1},
    [TESS_F8_E5M2] = {"f8_e5m2", 1},
    [TESS_I8] = {"i8", 1},
    [TESS_I16] = {"i16", 2},
    [TESS_I32] = {"i32", 4},
    [TESS_I64] = {"i64", 8},
    [TESS_U8] = {"u8", 1},
    [TESS_U16] = {"u16", 2},
    [TESS_U32] = {"u32", 4},
    [TESS_U64] = {"u64", 8},
    [TESS_BOOL] = {"bool", 1},
};

static size_t row_of(tess_dtype dtype) {
    return (size_t)dtype < TESS_COUNT_OF(dtypes) ? (size_t)dtype : TESS_DTYPE_DEFAULT;
}

size_t tess_dtype_bytes(tess_dtype dtype) {
    return dtypes[row_of(dtype)].bytes;
}

const char *tess_dtype_name(tess_dtype dtype) {
    return dtypes[row_of(dtype)].name;
}

tess_status tess_dtype_parse(const char *name, tess_dtype *out) {
    TESS_REQUIRE(name);
    TESS_REQUIRE(out);
    for (size_t i = TESS_F32; i < TESS_COUNT_OF(dtypes); i++) {
        if (strcmp(name, dtypes[i].name) != 0) continue;
        *out = (tess_dtype)i;
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "unknown dtype '%s'; expected f32, bf16, f16, f64, f8_e4m3, f8_e5m2, "
                     "i8 to i64, u8 to u64, or bool",
                     name);
}

bool tess_dtype_is_float(tess_dtype dtype) {
    return dtype >= TESS_F32 && dtype <= TESS_F8_E5M2;
}

tess_status tess_dtype_check(tess_dtype dtype, const char *what) {
    if (tess_dtype_bytes(dtype) > 0) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT, "%s has dtype %d, which is not an element type", what,
                     (int)dtype);
}
