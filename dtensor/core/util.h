/* Small tools for all library code: errors, heap, checked sizes, options, digests. */
#ifndef TESS_DTENSOR_CORE_UTIL_H
#define TESS_DTENSOR_CORE_UTIL_H

#include <inttypes.h>
#include <tessera/base.h>

TESS_BEGIN_DECLS

/* Sets the message and evaluates to `status`, visibly enough for static analysis. */
#define TESS_FAIL(status, ...) (tess_error_set((status), __VA_ARGS__), (status))

/* Returns a failure to the caller. */
#define TESS_TRY(call)                                                                             \
    do {                                                                                           \
        const tess_status tess_try_status = (call);                                                \
        if (tess_try_status != TESS_OK) return tess_try_status;                                    \
    } while (0)

/* Stores the result in the function's `status`, and on failure jumps to its `cleanup` label. */
#define TESS_TRY_GOTO(call)                                                                        \
    do {                                                                                           \
        status = (call);                                                                           \
        if (status != TESS_OK) goto cleanup;                                                       \
    } while (0)

/* Refuses a NULL argument of a public function by name. */
#define TESS_REQUIRE(pointer)                                                                      \
    do {                                                                                           \
        if (!(pointer)) return TESS_FAIL(TESS_ERR_ARGUMENT, "%s: %s is NULL", __func__, #pointer); \
    } while (0)

#define TESS_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* A failure lifted out of a thread's message, to cross threads or ranks or outlive a clean-up. */
typedef struct tess_failure {
    tess_status status;
    int32_t rank;   /* where it happened; -1 in a job of one rank */
    int32_t others; /* how many more ranks failed in the same call */
    char text[2036];
} tess_failure;

void tess_failure_capture(tess_failure *failure, tess_status status);
/* Makes it this thread's message again and returns its status. */
tess_status tess_failure_raise(const tess_failure *failure);
/* The rank that this thread's later messages name; -1 for none. */
void tess_error_set_rank(int32_t rank);

/* Zeroed heap memory, freed by free(). NULL only on failure, with the message set. */
void *tess_heap_alloc(size_t count, size_t item_bytes);
/* Points `pointer` at `count` zeroed items; evaluates to a status. */
#define TESS_NEW(pointer, count)                                                                   \
    (((pointer) = tess_heap_alloc((size_t)(count), sizeof *(pointer))) ? TESS_OK : TESS_ERR_MEMORY)

/* Grows the heap array whose pointer is at `items` to hold `needed` items; new ones are zero. */
tess_status tess_heap_reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes);
#define TESS_RESERVE(pointer, capacity, needed)                                                    \
    tess_heap_reserve((void *)&(pointer), &(capacity), (size_t)(needed), sizeof *(pointer))

/* A heap copy of `text`; NULL gives NULL. */
tess_status tess_string_copy(const char *text, char **out);
tess_status tess_string_format(char **out, const char *format, ...) TESS_PRINTF(2);

/* Copies a caller's size-led struct, or NULL, into ours: an older one is zero-extended, and a newer
 * one is refused if it sets a field that we do not know. */
tess_status tess_opts_import(void *ours, size_t our_bytes, const void *theirs, const char *type);
#define TESS_IMPORT(type, ours, theirs) tess_opts_import((ours), sizeof(type), (theirs), #type)
/* Refuses a `reserved` field that is set, so that a later version can give it a meaning. */
tess_status tess_reserved_check(int32_t reserved, const char *what);
/* Copies as much of our size-led struct as the caller's has room for. */
void tess_opts_export(void *theirs, const void *ours, size_t our_bytes);

/* Check an argument, naming it as `what` on failure. `numel` may be NULL. */
tess_status tess_dtype_check(tess_dtype dtype, const char *what);
tess_status tess_shape_check(const tess_shape *shape, const char *what, int64_t *numel);

/* Running digests of arguments that ranks must agree on. Start from 0. */
uint64_t tess_digest_bytes(uint64_t digest, const void *data, size_t bytes);
uint64_t tess_digest_int(uint64_t digest, int64_t value);
uint64_t tess_digest_string(uint64_t digest, const char *text);
uint64_t tess_digest_shape(uint64_t digest, const tess_shape *shape);

/* Seconds on the monotonic clock. */
double tess_clock_seconds(void);

/* Times a wait for a time-out, leaving out time that the process did not run, as in a suspended
 * job. All zeros is a wait that starts at the first reading. */
typedef struct tess_stopwatch {
    double read_at, seconds;
} tess_stopwatch;

/* The seconds waited. The caller has slept at most `nap_seconds` since it last asked, so of a
 * longer gap only a little more counts. */
double tess_stopwatch_read(tess_stopwatch *watch, double nap_seconds);

static inline int64_t tess_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t tess_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t tess_ceil_div(int64_t n, int64_t divisor) {
    return n / divisor + (n % divisor != 0);
}

static inline int64_t tess_round_up(int64_t n, int64_t multiple) {
    return tess_ceil_div(n, multiple) * multiple;
}

/* The address of element `index`. A NULL base, as empty tensors have, stays NULL. */
static inline void *tess_element(const void *base, tess_dtype dtype, int64_t index) {
    return base ? (char *)base + index * (int64_t)tess_dtype_bytes(dtype) : NULL;
}

typedef struct tess_span {
    int64_t begin, end;
} tess_span;

/* Piece `index` of `n` items cut `ways` ways in chunks of ceil(n / ways). */
static inline tess_span tess_chunk(int64_t n, int64_t ways, int64_t index) {
    const int64_t length = tess_ceil_div(n, ways);
    const tess_span span = {tess_min(n, index * length), tess_min(n, (index + 1) * length)};
    return span;
}

TESS_END_DECLS
#endif
