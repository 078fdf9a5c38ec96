/* PyTorch's types, and ways to look into a pickle's graph. */
#include "checkpoint/foreign/torch/pickle.h"

#include "checkpoint/format/text.h"
#include "dtensor/core/util.h"

/* No class that we look into has more; the bound keeps look-ups quick in a hostile file. */
#define MAX_FIELDS 32

static const tess_torch_type torch_types[] = {
    {"float32", "FloatStorage", TESS_F32},
    {"bfloat16", "BFloat16Storage", TESS_BF16},
    {"float16", "HalfStorage", TESS_F16},
    {"float64", "DoubleStorage", TESS_F64},
    {"float8_e4m3fn", NULL, TESS_F8_E4M3},
    {"float8_e5m2", NULL, TESS_F8_E5M2},
    {"int8", "CharStorage", TESS_I8},
    {"int16", "ShortStorage", TESS_I16},
    {"int32", "IntStorage", TESS_I32},
    {"int64", "LongStorage", TESS_I64},
    {"uint8", "ByteStorage", TESS_U8},
    {"uint16", NULL, TESS_U16},
    {"uint32", NULL, TESS_U32},
    {"uint64", NULL, TESS_U64},
    {"bool", "BoolStorage", TESS_BOOL},
    {"complex32", NULL, TESS_U32, true},
    {"complex64", "ComplexFloatStorage", TESS_U64, true},
    {"complex128", "ComplexDoubleStorage", TESS_U64, true, true},
    {"float8_e4m3fnuz", NULL, TESS_U8, true},
    {"float8_e5m2fnuz", NULL, TESS_U8, true},
    {"float8_e8m0fnu", NULL, TESS_U8, true},
    {"float4_e2m1fn_x2", NULL, TESS_U8, true}};

const tess_torch_type *tess_pickled_type(const tess_pickled *node) {
    if (!tess_pickled_is(node, TESS_PICKLED_GLOBAL) || !tess_starts_with(node->text, "torch."))
        return NULL;
    const char *name = strrchr(node->text, '.') + 1; /* old files have torch.cuda.FloatStorage */
    for (size_t i = 0; i < TESS_COUNT_OF(torch_types); i++) {
        const tess_torch_type *type = &torch_types[i];
        if (strcmp(name, type->name) == 0) return type;
        if (type->storage && strcmp(name, type->storage) == 0) return type;
    }
    return NULL;
}

const tess_torch_type *tess_torch_type_of(tess_foreign_type wanted) {
    for (size_t i = 0; i < TESS_COUNT_OF(torch_types); i++) {
        const tess_torch_type *type = &torch_types[i];
        if (wanted.opaque ? type->opaque && strcmp(type->name, wanted.opaque) == 0
                          : type->dtype == wanted.dtype)
            return type;
    }
    return NULL;
}

bool tess_pickle_expects_call(const char *global) {
    static const char *const starts[] = {"torch.distributed.",
                                         "torch.serialization._get_layout",
                                         "torch._utils._rebuild_",
                                         "torch.device",
                                         "megatron.",
                                         "collections.",
                                         "pathlib.",
                                         "numpy.",
                                         "builtins.slice",
                                         "builtins.range"};
    for (size_t i = 0; i < TESS_COUNT_OF(starts); i++) {
        if (tess_starts_with(global, starts[i])) return true;
    }
    return false;
}

bool tess_pickled_is_a(const tess_pickled *node, const char *global) {
    return tess_pickled_is(node, TESS_PICKLED_OBJECT) && strcmp(node->items[0]->text, global) == 0;
}

int64_t tess_pickled_length(const tess_pickled *node) {
    const bool sequence =
        tess_pickled_is(node, TESS_PICKLED_TUPLE) || tess_pickled_is(node, TESS_PICKLED_LIST);
    return sequence ? node->count : 0;
}

const tess_pickled *tess_pickled_item(const tess_pickled *node, int64_t index) {
    return index < tess_pickled_length(node) ? node->items[index] : NULL;
}

const tess_pickled *tess_pickled_field(const tess_pickled *node, const char *name) {
    const tess_pickled *state = tess_pickled_is(node, TESS_PICKLED_OBJECT) ? node->items[2] : NULL;
    if (!tess_pickled_is(state, TESS_PICKLED_DICT)) return NULL;
    for (uint32_t i = 0; i < state->count && i < 2 * MAX_FIELDS; i += 2) {
        const tess_pickled *key = state->items[i];
        if (key->kind == TESS_PICKLED_STRING && strcmp(key->text, name) == 0)
            return state->items[i + 1];
    }
    return NULL;
}

const char *tess_pickled_string(const tess_pickled *node) {
    if (!tess_pickled_is(node, TESS_PICKLED_STRING)) return NULL;
    return strlen(node->text) == node->count ? node->text : NULL;
}

bool tess_pickled_size(const tess_pickled *node, int64_t *out) {
    if (!tess_pickled_is(node, TESS_PICKLED_INT) || node->integer < 0) return false;
    *out = node->integer;
    return true;
}

bool tess_pickled_shape(const tess_pickled *node, tess_shape *out) {
    if (!tess_pickled_is(node, TESS_PICKLED_TUPLE) || node->count > TESS_MAX_DIMS) return false;
    *out = (tess_shape){.ndim = node->count};
    for (uint32_t d = 0; d < node->count; d++) {
        if (!tess_pickled_size(node->items[d], &out->dims[d])) return false;
    }
    return true;
}
