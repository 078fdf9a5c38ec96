/* Reads a Python pickle (protocols 2 to 5) into an inert graph. Nothing is imported or called: a
 * call is only recorded as such. */
#ifndef TESS_CHECKPOINT_FOREIGN_TORCH_PICKLE_H
#define TESS_CHECKPOINT_FOREIGN_TORCH_PICKLE_H

#include "checkpoint/format/catalog.h"

typedef enum tess_pickled_kind {
    TESS_PICKLED_NONE,
    TESS_PICKLED_BOOL,   /* integer */
    TESS_PICKLED_INT,    /* integer */
    TESS_PICKLED_HUGE,   /* an integer of over 64 bits */
    TESS_PICKLED_FLOAT,  /* real */
    TESS_PICKLED_STRING, /* `count` bytes of text, then a NUL */
    TESS_PICKLED_BYTES,  /* the same */
    TESS_PICKLED_GLOBAL, /* the same: "module.name" */
    TESS_PICKLED_TUPLE,  /* `count` items; also a torch.Size and a persistent id */
    TESS_PICKLED_LIST,   /* the same; also a set */
    TESS_PICKLED_DICT,   /* `count` items, keys and values in turn; also any subclass */
    TESS_PICKLED_OBJECT  /* three items: a global, a tuple of arguments, and the state or NULL */
} tess_pickled_kind;

/* Nodes may be shared, and may contain themselves. */
typedef struct tess_pickled {
    tess_pickled_kind kind;
    uint32_t count;
    union {
        int64_t integer;
        double real;
        const char *text;
        struct tess_pickled **items;
    };
} tess_pickled;

typedef struct tess_pickle {
    const tess_pickled *root;
    tess_pickled persistent; /* a list of the persistent ids */
    const char *odd_call;    /* the first global called that DCP's metadata has no use for */
    size_t bytes;            /* how far it was read */
    bool truncated;
    struct tess_pickle_page *pages;
} tess_pickle;

#define TESS_PICKLE_MAX_BYTES (1 << 30)

/* Fails with UNSUPPORTED for an operation that Python no longer writes. Clear it after a failure
 * too. */
tess_status tess_pickle_parse(const uint8_t *data, size_t bytes, tess_pickle *pickle);
void tess_pickle_clear(tess_pickle *pickle);

/* Each of these takes NULL or a node of the wrong kind, and then gives NULL, 0 or false. */

static inline bool tess_pickled_is(const tess_pickled *node, tess_pickled_kind kind) {
    return node && node->kind == kind;
}

/* Whether it is an object made by the global "module.name". */
bool tess_pickled_is_a(const tess_pickled *node, const char *global);
/* The length, and the items, of a tuple or list. */
int64_t tess_pickled_length(const tess_pickled *node);
const tess_pickled *tess_pickled_item(const tess_pickled *node, int64_t index);
/* An object's attribute. */
const tess_pickled *tess_pickled_field(const tess_pickled *node, const char *name);
/* A string that has no NUL inside. */
const char *tess_pickled_string(const tess_pickled *node);
/* An integer from 0 up. */
bool tess_pickled_size(const tess_pickled *node, int64_t *out);
/* A tuple of at most TESS_MAX_DIMS such integers. */
bool tess_pickled_shape(const tess_pickled *node, tess_shape *out);

typedef struct tess_torch_type {
    const char *name, *storage; /* in the module torch */
    tess_dtype dtype;
    bool opaque;
    bool paired; /* an element is two of `dtype`, along an added last dimension */
} tess_torch_type;

/* The element type that a global such as torch.float32 or torch.FloatStorage stands for. */
const tess_torch_type *tess_pickled_type(const tess_pickled *node);
/* The one that is ours, or that is opaque under that name; or NULL. */
const tess_torch_type *tess_torch_type_of(tess_foreign_type wanted);

static inline tess_foreign_type tess_torch_foreign_type(const tess_torch_type *type) {
    return (tess_foreign_type){type->dtype, type->opaque ? type->name : NULL};
}

/* Whether DCP's metadata may call "module.name". */
bool tess_pickle_expects_call(const char *global);

#endif
