/* Statuses, error messages, element types and plain tensors. Needs no context.
 *
 * Conventions of every Tessera header:
 * - A call is local unless its comment says "Collective over X". Then every rank of X makes it, in
 *   the same order relative to its other collective calls.
 * - A collective set-up or checkpoint call that fails, fails on all its ranks with one status and
 *   message. A failed `_create` leaves *out NULL.
 * - `_create` pairs with `_release(&p)`, which is local, accepts a NULL handle and sets it to NULL.
 *   Getters lend: the result lives as long as the object it came from.
 * - Strings, arrays and option structs passed in are copied unless a comment says otherwise.
 * - An option struct starts with its size. Initialise it with its macro; a zero field, or a NULL
 *   `opts`, means the default.
 * - A context and everything made from it is used by one thread at a time. */
#ifndef TESSERA_BASE_H
#define TESSERA_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TESS_VERSION_MAJOR 0
#define TESS_VERSION_MINOR 1
#define TESS_VERSION_PATCH 0

#define TESS_API __attribute__((visibility("default")))
#define TESS_PRINTF(format_index)                                                                  \
    __attribute__((format(printf, (format_index), (format_index) + 1)))

#ifdef __cplusplus
#define TESS_BEGIN_DECLS extern "C" {
#define TESS_END_DECLS }
#else
#define TESS_BEGIN_DECLS
#define TESS_END_DECLS
#endif

/* The initialiser behind every option macro. In C++, name the fields in declaration order. */
#define TESS_SIZED(type, ...)                                                                      \
    { .struct_size = sizeof(type), __VA_ARGS__ }

TESS_BEGIN_DECLS

typedef enum tess_status {
    TESS_OK = 0,
    TESS_ERR_ARGUMENT = 1,    /* a value that the call cannot take */
    TESS_ERR_STATE = 2,       /* a call out of order */
    TESS_ERR_MEMORY = 3,      /* an allocation failed */
    TESS_ERR_UNSUPPORTED = 4, /* valid, but not possible in this build or on this machine */
    TESS_ERR_NOT_FOUND = 5,   /* no such name or file */
    TESS_ERR_EXISTS = 6,      /* the name or file is taken */
    TESS_ERR_IO = 7,          /* the file system refused */
    TESS_ERR_CORRUPT = 8,     /* a file is damaged or malformed */
    TESS_ERR_MISMATCH = 9,    /* ranks, or a file and its destination, disagree */
    TESS_ERR_DEVICE = 10,     /* the device or its libraries failed */
    TESS_ERR_TRANSPORT = 11,  /* communication failed; the context is unusable */
    TESS_ERR_TIMEOUT = 12     /* a peer did not arrive in time; the context is unusable */
} tess_status;

/* The version of the linked library, as "major.minor.patch". */
TESS_API const char *tess_version(void);

/* A short fixed description of `status`. Never NULL. */
TESS_API const char *tess_status_name(tess_status status);

/* The message of this thread's latest failure. In a job of several ranks it starts with the rank
 * that failed. Never NULL; valid until the thread's next Tessera call. */
TESS_API const char *tess_error_message(void);

/* Sets this thread's message and returns `status`. For callbacks and extensions to fail with. */
TESS_API tess_status tess_error_set(tess_status status, const char *format, ...) TESS_PRINTF(2);

/* Puts "<text>: " before this thread's message and returns `status`. Does nothing for TESS_OK. */
TESS_API tess_status tess_error_wrap(tess_status status, const char *format, ...) TESS_PRINTF(2);

typedef enum tess_dtype {
    TESS_DTYPE_DEFAULT = 0, /* only in options */
    TESS_F32 = 1,
    TESS_BF16 = 2,
    TESS_F16 = 3,
    TESS_F64 = 4,
    TESS_F8_E4M3 = 5, /* for storage and float8.h; no infinities, as PyTorch's float8_e4m3fn */
    TESS_F8_E5M2 = 6, /* likewise */
    TESS_I8 = 7,
    TESS_I16 = 8,
    TESS_I32 = 9,
    TESS_I64 = 10,
    TESS_U8 = 11,
    TESS_U16 = 12,
    TESS_U32 = 13,
    TESS_U64 = 14,
    TESS_BOOL = 15 /* one byte, 0 or 1 */
} tess_dtype;

/* The size of one element; 0 if `dtype` is not an element type. */
TESS_API size_t tess_dtype_bytes(tess_dtype dtype);

/* "f32", "bf16", "f8_e4m3", "i64", "bool" and so on; "invalid" for anything else. */
TESS_API const char *tess_dtype_name(tess_dtype dtype);

/* The inverse of tess_dtype_name. */
TESS_API tess_status tess_dtype_parse(const char *name, tess_dtype *out);

/* Whether `dtype` is one of the six floating-point types. */
TESS_API bool tess_dtype_is_float(tess_dtype dtype);

/* Converts `numel` elements in host memory, now. The buffers need no alignment and must not
 * overlap. Floats round to nearest even and overflow to infinity (e4m3: to NaN). Conversion to an
 * integer truncates and saturates, and NaN becomes 0. Equal types are copied bit for bit. */
TESS_API tess_status tess_host_cast(void *dst, tess_dtype dst_dtype, const void *src,
                                    tess_dtype src_dtype, int64_t numel);

#define TESS_MAX_DIMS 8

/* The extents of a tensor or a mesh. No dimensions is a scalar; an extent may be 0. */
typedef struct tess_shape {
    int64_t ndim;
    int64_t dims[TESS_MAX_DIMS];
} tess_shape;

/* Initialises a tess_shape from one to eight extents: `tess_shape s = TESS_SHAPE(rows, cols);` */
#define TESS_SHAPE(...)                                                                            \
    {                                                                                              \
        TESS_NINTH_ARGUMENT(__VA_ARGS__, 8, 7, 6, 5, 4, 3, 2, 1, 0), {                             \
            __VA_ARGS__                                                                            \
        }                                                                                          \
    }
#define TESS_NINTH_ARGUMENT(a, b, c, d, e, f, g, h, ninth, ...) ninth

/* The number of elements; -1 if the shape is malformed or its size in bytes could pass 2^63. */
TESS_API int64_t tess_shape_numel(const tess_shape *shape);

/* Whether the two shapes have the same dimensions and extents. */
TESS_API bool tess_shape_equal(const tess_shape *a, const tess_shape *b);

typedef struct tess_shape_text {
    char text[184];
} tess_shape_text;

/* The shape as "[4, 5]", for messages: `printf("%s", tess_shape_format(&s).text)`. */
TESS_API tess_shape_text tess_shape_format(const tess_shape *shape);

/* Where bytes live. On the CPU back end all three are ordinary memory. */
typedef enum tess_memory {
    TESS_MEMORY_DEVICE = 0, /* the context's device; touch it only through a stream */
    TESS_MEMORY_HOST = 1,   /* pageable host memory */
    TESS_MEMORY_PINNED = 2  /* host memory that streams copy to and from without blocking */
} tess_memory;

/* A contiguous row-major view. It owns nothing. `data` may be NULL when there are no elements. */
typedef struct tess_tensor {
    void *data;
    tess_dtype dtype;
    tess_memory memory;
    tess_shape shape;
} tess_tensor;

/* In place of one rank's number, where a call says that it may stand. */
#define TESS_EVERY_RANK (-1)

typedef enum tess_reduce_op {
    TESS_SUM = 0,
    TESS_AVG = 1, /* floating-point types only; the sum, which must fit the type, is scaled */
    TESS_MAX = 2,
    TESS_MIN = 3
} tess_reduce_op;

TESS_END_DECLS
#endif
