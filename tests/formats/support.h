/* Files for the tests of formats. Each test runs in an empty working folder, and whatever these
 * functions return is freed when it ends. */
#ifndef TESS_TESTS_FORMATS_SUPPORT_H
#define TESS_TESTS_FORMATS_SUPPORT_H

#include "tests/support/offline.h"
#include <tessera/files.h>

#define FIXTURE(name) TESTS_DIR "/formats/fixtures/" name
#define FOLDER_TEST(function)                                                                      \
    cmocka_unit_test_setup_teardown(function, enter_scratch, leave_scratch)

int enter_scratch(void **state);
int leave_scratch(void **state);

/* Zeroed memory. */
void *scratch_memory(size_t bytes);
const char *printed(const char *format, ...) TESS_PRINTF(1);

/* The file's bytes and a NUL. `bytes` may be NULL. */
char *file_bytes(const char *path, size_t *bytes);
/* Makes the file's folder if need be. */
void put_file(const char *path, const void *data, size_t bytes);
void put_text(const char *path, const char *text);
void copy_folder(const char *from, const char *to);
void assert_same_bytes(const char *a, const char *b);
/* The names in a folder, in order, each followed by a space. */
const char *names_in(const char *folder);

/* Overwrites the first `old` in a file with as many bytes of `replacement`. */
void patch_file(const char *path, const char *old, const char *replacement);
/* Flips a bit at the first place where a file has these bytes. False if it has none. */
bool flip_bit_at(const char *path, const void *data, size_t bytes);

/* A safetensors file of this header, in which ' stands for ", and a sparse payload of zeros. */
void put_safetensors(const char *path, const char *header, int64_t payload_bytes);
/* `text` with ' replaced by ". */
const char *json(const char *text);

tess_reader *open_checkpoint(const char *path);
void assert_refused(const char *path, tess_status status, const char *text);

/* A whole tensor in its own type. */
void *whole_tensor(tess_reader *reader, const char *name, size_t *bytes);
/* The tensor has this type and shape, and element i is i % 11 (a bool: i % 2). */
void assert_pattern(tess_reader *reader, const char *name, tess_dtype dtype, const char *shape);
/* Random boxes, read into transposed memory as f64, match the whole tensor. */
void assert_boxes_match_whole(tess_reader *reader, const char *name);
/* Every tensor of `a` is in `b` with the same type, shape, aliases and bits. */
void assert_tensors_in(tess_reader *a, tess_reader *b);
const tess_value *value_of(tess_reader *reader, const char *name, tess_value_kind kind);

#endif
