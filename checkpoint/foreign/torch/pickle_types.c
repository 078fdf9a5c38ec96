/* The types that a pickle may name, and ways to look into its graph. */
#include "checkpoint/foreign/torch/pickle.h"

#include "dtensor/core/util.h"
#include <string.h>

/* No listed class has more; the bound keeps look-ups quick in a hostile file. */
#define MAX_FIELDS 16

static const char *const classes[] = {
    "torch.distributed.checkpoint.metadata.Metadata",
    "torch.distributed.checkpoint.metadata.MetadataIndex",
    "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
    "torch.distributed.checkpoint.metadata.BytesStorageMetadata",
    "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
    "torch.distributed.checkpoint.metadata.TensorProperties",
    "torch.distributed.checkpoint.metadata.StorageMeta",
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.distributed._shard.sharded_tensor.metadata.TensorProperties",
    "torch.distributed._shard.sharded_tensor.metadata.MEM_FORMAT_ENCODING",
    "torch.serialization._get_layout",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
    "torch._utils._rebuild_parameter",
    "torch.storage.UntypedStorage",
    "torch.Size",
    "collections.OrderedDict",
    "_codecs.encode",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath"};

typedef struct torch_type {
    const char *name, *storage;
    tess_dtype dtype; /* DEFAULT: known, but not one of ours */
} torch_type;

static const torch_type torch_types[] = {{"float32", "FloatStorage", TESS_F32},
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
                                         {.name = "complex32"},
                                         {.name = "complex64"},
                                         {.name = "complex128"},
                                         {.name = "float8_e4m3fnuz"},
                                         {.name = "float8_e5m2fnuz"},
                                         {.name = "float8_e8m0fnu"},
                                         {.name = "float4_e2m1fn_x2"},
                                         {.name = "qint8"},
                                         {.name = "quint8"},
                                         {.name = "qint32"}};

static const torch_type *find_type(const char *global) {
    if (strncmp(global, "torch.", 6) != 0) return NULL;
    for (size_t i = 0; i < TESS_COUNT_OF(torch_types); i++) {
        const torch_type *type = &torch_types[i];
        if (strcmp(global + 6, type->name) == 0) return type;
        if (type->storage && strcmp(global + 6, type->storage) == 0) return type;
    }
    return NULL;
}

bool tess_pickle_allows(const char *global) {
    for (size_t i = 0; i < TESS_COUNT_OF(classes); i++) {
        if (strcmp(global, classes[i]) == 0) return true;
    }
    return find_type(global) != NULL;
}

tess_dtype tess_pickled_dtype(const tess_pickled *node) {
    const torch_type *type =
        tess_pickled_is(node, TESS_PICKLED_GLOBAL) ? find_type(node->text) : NULL;
    return type ? type->dtype : TESS_DTYPE_DEFAULT;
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
