#include "tests/formats/support.h"

#include "checkpoint/io/file.h"
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct held {
    struct held *next;
    tess_reader *reader;
    max_align_t memory[];
} held;

static held *holdings;
static char scratch[4096];

int enter_scratch(void **state) {
    const char *root = getenv("TMPDIR");
    snprintf(scratch, sizeof scratch, "%s/tessera-formats-XXXXXX", root ? root : "/tmp");
    return mkdtemp(scratch) ? chdir(scratch) : -1;
}

static int remove_entry(const char *path, const struct stat *found, int kind, struct FTW *walk) {
    return remove(path);
}

int leave_scratch(void **state) {
    while (holdings) {
        held *next = holdings->next;
        tess_reader_release(&holdings->reader);
        free(holdings);
        holdings = next;
    }
    return chdir("/") || nftw(scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS) ? -1 : 0;
}

void *scratch_memory(size_t bytes) {
    held *block = calloc(1, sizeof *block + bytes);
    if (!block) abort();
    block->next = holdings;
    holdings = block;
    return block->memory;
}

const char *printed(const char *format, ...) {
    char *text = scratch_memory(4096);
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(text, 4096, format, arguments);
    va_end(arguments);
    assert_in_range(length, 0, 4095);
    return text;
}

char *file_bytes(const char *path, size_t *bytes) {
    tess_io_file file = {0};
    assert_ok(tess_io_open(NULL, path, &file));
    char *data = scratch_memory((size_t)file.bytes + 1);
    assert_ok(tess_io_read(&file, data, file.bytes, 0));
    if (bytes) *bytes = (size_t)file.bytes;
    tess_io_close(&file);
    return data;
}

void put_file(const char *path, const void *data, size_t bytes) {
    const char *slash = strrchr(path, '/');
    if (slash) mkdir(printed("%.*s", (int)(slash - path), path), 0777);
    unlink(path); /* rewriting in place makes some file systems flush */
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, bytes, file), bytes);
    assert_int_equal(fclose(file), 0);
}

void put_text(const char *path, const char *text) {
    put_file(path, text, strlen(text));
}

void copy_folder(const char *from, const char *to) {
    tess_io_listing listing = {0};
    assert_ok(tess_io_list(from, &listing));
    for (int64_t i = 0; i < listing.count; i++) {
        size_t bytes = 0;
        const char *data = file_bytes(printed("%s/%s", from, listing.names[i]), &bytes);
        put_file(printed("%s/%s", to, listing.names[i]), data, bytes);
    }
    tess_io_listing_free(&listing);
}

void assert_same_bytes(const char *a, const char *b) {
    size_t a_bytes = 0, b_bytes = 0;
    const char *x = file_bytes(a, &a_bytes), *y = file_bytes(b, &b_bytes);
    assert_int_equal(a_bytes, b_bytes);
    assert_memory_equal(x, y, a_bytes);
}

const char *names_in(const char *folder) {
    tess_io_listing listing = {0};
    assert_ok(tess_io_list(folder, &listing));
    const char *text = "";
    for (int64_t i = 0; i < listing.count; i++) text = printed("%s%s ", text, listing.names[i]);
    tess_io_listing_free(&listing);
    return text;
}

void patch_file(const char *path, const char *old, const char *replacement) {
    size_t bytes = 0;
    char *data = file_bytes(path, &bytes), *at = memmem(data, bytes, old, strlen(old));
    assert_non_null(at);
    for (size_t i = 0; at && old[i]; i++) at[i] = replacement[i];
    put_file(path, data, bytes);
}

bool flip_bit_at(const char *path, const void *data, size_t bytes) {
    size_t total = 0;
    char *contents = file_bytes(path, &total), *at = memmem(contents, total, data, bytes);
    if (!at) return false;
    *at ^= 1;
    put_file(path, contents, total);
    return true;
}

const char *json(const char *text) {
    char *copy = scratch_memory(strlen(text) + 1);
    for (size_t i = 0; text[i]; i++) copy[i] = (char)(text[i] == '\'' ? '"' : text[i]);
    return copy;
}

void put_safetensors(const char *path, const char *header, int64_t payload_bytes) {
    const uint64_t length = strlen(header);
    char *data = scratch_memory(8 + length);
    memcpy(data, &length, 8);
    memcpy(data + 8, json(header), length);
    put_file(path, data, 8 + length);
    assert_int_equal(truncate(path, 8 + (int64_t)length + payload_bytes), 0);
}

tess_reader *open_checkpoint(const char *path) {
    scratch_memory(0);
    assert_ok(tess_reader_create(path, NULL, &holdings->reader));
    return holdings->reader;
}

void assert_refused(const char *path, tess_status status, const char *text) {
    tess_reader *reader = NULL;
    const tess_status found = tess_reader_create(path, NULL, &reader);
    if (found != status || !strstr(tess_error_message(), text)) {
        fail_msg("expected '%s', found %s: %s", text, tess_status_name(found),
                 tess_error_message());
    }
    assert_null(reader);
    assert_non_null(strstr(tess_error_message(), path));
}

static const tess_stored_tensor *tensor_of(tess_reader *reader, const char *name) {
    const tess_stored_tensor *tensor = tess_reader_find(reader, name);
    if (tensor) return tensor;
    fail_msg("there is no tensor '%s'", name);
    abort();
}

static void *read_as(tess_reader *reader, const char *name, tess_dtype dtype, size_t *bytes) {
    const int64_t numel = tess_shape_numel(&tensor_of(reader, name)->shape);
    void *data = scratch_memory((size_t)numel * tess_dtype_bytes(dtype));
    assert_ok(tess_reader_read_range(reader, name, dtype, 0, numel, data));
    if (bytes) *bytes = (size_t)numel * tess_dtype_bytes(dtype);
    return data;
}

void *whole_tensor(tess_reader *reader, const char *name, size_t *bytes) {
    return read_as(reader, name, tensor_of(reader, name)->dtype, bytes);
}

void assert_pattern(tess_reader *reader, const char *name, tess_dtype dtype, const char *shape) {
    const tess_stored_tensor *tensor = tensor_of(reader, name);
    assert_string_equal(tess_dtype_name(tensor->dtype), tess_dtype_name(dtype));
    assert_string_equal(tess_shape_format(&tensor->shape).text, shape);
    const int64_t numel = tess_shape_numel(&tensor->shape);
    int64_t *numbers = scratch_memory((size_t)numel * sizeof *numbers);
    for (int64_t i = 0; i < numel; i++) numbers[i] = i % (dtype == TESS_BOOL ? 2 : 11);
    size_t bytes = 0;
    const void *found = whole_tensor(reader, name, &bytes);
    void *expected = scratch_memory(bytes);
    assert_ok(tess_host_cast(expected, dtype, numbers, TESS_I64, numel));
    if (memcmp(found, expected, bytes) != 0) fail_msg("tensor '%s' has other elements", name);
    assert_ok(tess_reader_verify(reader, name));
}

void assert_boxes_match_whole(tess_reader *reader, const char *name) {
    const tess_shape *shape = &tensor_of(reader, name)->shape;
    const tess_box whole = tess_box_whole(shape);
    size_t bytes = 0;
    const double *all = read_as(reader, name, TESS_F64, &bytes);
    double *found = scratch_memory(bytes), *expected = scratch_memory(bytes);
    uint64_t seed = 1;
    for (int round = 0; round < 20; round++) {
        tess_piece piece = {found, {.ndim = whole.ndim}};
        int64_t numel = 1;
        for (int32_t d = 0; d < whole.ndim; d++) {
            piece.box.start[d] = test_draw(&seed, shape->dims[d]);
            piece.box.size[d] = 1 + test_draw(&seed, shape->dims[d] - piece.box.start[d]);
            piece.box.stride[d] = numel;
            numel *= piece.box.size[d];
        }
        memset(found, 0xFF, bytes);
        assert_ok(tess_reader_read(reader, name, TESS_F64, &piece, 1));
        assert_ok(tess_host_copy_box(expected, TESS_F64, &piece.box, all, TESS_F64, &whole));
        assert_int_equal(memcmp(found, expected, (size_t)numel * sizeof *found), 0);
    }
}

void assert_tensors_in(tess_reader *a, tess_reader *b) {
    assert_true(tess_reader_info(a)->tensor_count > 0);
    const tess_stored_tensor *tensor;
    for (int64_t i = 0; (tensor = tess_reader_tensor(a, i)); i++) {
        const tess_stored_tensor *match = tensor_of(b, tensor->name);
        assert_int_equal(tensor->dtype, match->dtype);
        assert_true(tess_shape_equal(&tensor->shape, &match->shape));
        for (int32_t n = 0; n < tensor->alias_count; n++)
            assert_ptr_equal(tensor_of(b, tensor->aliases[n]), match);
        size_t bytes = 0;
        const void *x = whole_tensor(a, tensor->name, &bytes),
                   *y = whole_tensor(b, tensor->name, NULL);
        if (memcmp(x, y, bytes) != 0) fail_msg("tensor '%s' differs", tensor->name);
    }
}

const tess_value *value_of(tess_reader *reader, const char *name, tess_value_kind kind) {
    const tess_stored_value *value = tess_reader_find_value(reader, name, TESS_EVERY_RANK);
    if (value && value->value.kind == kind) return &value->value;
    fail_msg("there is no value '%s' of kind %d", name, (int)kind);
    abort();
}
