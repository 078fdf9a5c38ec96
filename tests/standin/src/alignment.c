/* Kernels are compiled with -fsanitize=alignment. This is the report, for builds that do not link
 * the sanitizer's own. */
#include "internal.h"

typedef struct source_location {
    const char *file;
    uint32_t line;
} source_location;

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler chooses the name.
void __ubsan_handle_type_mismatch_v1(const source_location *where, const void *pointer);
void __ubsan_handle_type_mismatch_v1(const source_location *where, const void *pointer) {
    standin_violation("%s:%u: misaligned address %p", where->file, where->line, pointer);
}
// NOLINTEND(bugprone-reserved-identifier)
