/* The pickle and zip readers, on input that torch.save would not write. */
#include "tests/formats/suite.h"

#include "checkpoint/foreign/torch/pickle.h"
#include "checkpoint/foreign/torch/torch_save.h"
#include "tests/support/archive.h"

#define PICKLE(literal) "\x80\x02" literal, sizeof(literal) + 1

/* A [3, 2] float tensor, of which the offset and the strides are pickled integers. */
#define TENSOR(offset, strides)                                                                    \
    PICKLE("ctorch._utils\n_rebuild_tensor_v2\n((Nctorch\nFloatStorage\n\x8C\x01"                  \
           "0tQ" offset "K\3K\2\x86" strides "\x86tR.")

static void assert_pickle_refused(const char *data, size_t bytes, tess_status status,
                                  const char *cause) {
    tess_pickle pickle;
    assert_error(tess_pickle_parse((const uint8_t *)data, bytes, &pickle), status, cause);
    tess_pickle_clear(&pickle);
}

static void assert_only_recorded(const char *data, size_t bytes, const char *global) {
    tess_pickle pickle;
    assert_ok(tess_pickle_parse((const uint8_t *)data, bytes, &pickle));
    assert_true(tess_pickled_is_a(pickle.root, global));
    assert_string_equal(pickle.odd_call, global);
    tess_pickle_clear(&pickle);
}

static void calls_are_only_recorded(void **state) {
    assert_only_recorded(PICKLE("cos\nmkdir\n\x8C\x01x\x85R."), "os.mkdir");
    assert_only_recorded(PICKLE("\x8C\x05torch\x8C\x04load\x93)R."), "torch.load");
    assert_pickle_refused(PICKLE("ctorch\nSize\0x\n."), TESS_ERR_CORRUPT, "has a NUL");
    assert_pickle_refused(PICKLE("(ios\nmkdir\n."), TESS_ERR_UNSUPPORTED, "operation 0x69");
    assert_string_equal(names_in("."), "");
}

static void malformed_pickles_are_refused(void **state) {
    assert_pickle_refused("N.", 2, TESS_ERR_CORRUPT, "not a pickle");
    assert_pickle_refused(PICKLE("N"), TESS_ERR_CORRUPT, "truncated");
    assert_pickle_refused(PICKLE("X\xFF\xFF\xFF\xFF."), TESS_ERR_CORRUPT, "truncated");
    assert_pickle_refused(PICKLE("."), TESS_ERR_CORRUPT, "runs empty");
    assert_pickle_refused(PICKLE("N(\x86."), TESS_ERR_CORRUPT, "a mark is where");
    assert_pickle_refused(PICKLE("Nt."), TESS_ERR_CORRUPT, "a mark is missing");
    assert_pickle_refused(PICKLE("}(Nu."), TESS_ERR_CORRUPT, "do not fit");
    assert_pickle_refused(PICKLE(")Na."), TESS_ERR_CORRUPT, "do not fit");
    assert_pickle_refused(PICKLE("h\0."), TESS_ERR_CORRUPT, "leads nowhere");
    assert_pickle_refused(PICKLE("Nr\xFF\xFF\xFF\x7F."), TESS_ERR_CORRUPT, "the memo has a gap");
    assert_pickle_refused(PICKLE("N)R."), TESS_ERR_CORRUPT, "a call lacks");
}

static void open_archive(const char *pickle, size_t bytes, tess_io_file *file) {
    uint8_t *data = scratch_memory(bytes + ARCHIVE_OVERHEAD_BYTES);
    put_file("archive", data, build_archive(data, pickle, bytes));
    assert_ok(tess_io_open(NULL, "archive", file));
}

static tess_status unwrap(const char *pickle, size_t bytes, tess_dtype dtype,
                          tess_file_chunk *chunk) {
    tess_io_file file = {0};
    open_archive(pickle, bytes, &file);
    *chunk = (tess_file_chunk){.box = {.ndim = 2, .size = {3, 2}}, .wrapper_bytes = file.bytes};
    const tess_status status = tess_torch_unwrap(&file, dtype, chunk);
    tess_io_close(&file);
    return status;
}

static void a_view_in_a_zip64_archive_stays_inside_its_storage(void **state) {
    tess_file_chunk chunk;
    assert_ok(unwrap(TENSOR("K\3", "K\1K\6"), TESS_F32, &chunk));
    float last = 0;
    const int64_t at = chunk.box.offset + 2 * chunk.box.stride[0] + chunk.box.stride[1];
    memcpy(&last, file_bytes("archive", NULL) + chunk.position + at * 4, sizeof last);
    assert_true(last == 11);
    assert_ok(unwrap(TENSOR("K\0", "K\0K\1"), TESS_F32, &chunk));
    assert_error(unwrap(TENSOR("K\4", "K\1K\6"), TESS_F32, &chunk), TESS_ERR_CORRUPT,
                 "reaches past its 48 bytes");
    assert_error(
        unwrap(TENSOR("K\0", "\x8A\x08\xFF\xFF\xFF\xFF\xFF\xFF\xFF\x7FK\1"), TESS_F32, &chunk),
        TESS_ERR_CORRUPT, "reaches past");
    assert_error(unwrap(TENSOR("K\0", "J\xFF\xFF\xFF\xFFK\1"), TESS_F32, &chunk), TESS_ERR_CORRUPT,
                 "not a plain tensor");
    assert_error(unwrap(TENSOR("K\0", "K\2K\1"), TESS_I32, &chunk), TESS_ERR_CORRUPT,
                 "is f32 [3, 2], but .metadata says i32 [3, 2]");
}

static tess_value_kind kind_as_value(const char *pickle, size_t bytes) {
    tess_io_file file = {0};
    tess_catalog catalog = {0};
    open_archive(pickle, bytes, &file);
    assert_ok(tess_torch_add_value(&file, 0, file.bytes, "value", &catalog));
    const tess_value_kind kind = catalog.values[0].value.kind;
    tess_catalog_clear(&catalog);
    tess_io_close(&file);
    return kind;
}

static void cyclic_and_exploding_values_stay_opaque(void **state) {
    assert_int_equal(kind_as_value(PICKLE("]q\0Na.")), TESS_VALUE_STRING);
    assert_int_equal(kind_as_value(PICKLE("]q\0h\0a.")), TESS_VALUE_BYTES);
    /* Each level holds the one before twice: 2^30 leaves in 150 bytes. */
    char doubling[256] = "\x80\x02N";
    size_t bytes = 3;
    for (int level = 0; level < 30; level++) {
        const char step[] = {'q', 0, 'h', 0, (char)0x86};
        memcpy(doubling + bytes, step, sizeof step);
        bytes += sizeof step;
    }
    doubling[bytes++] = '.';
    assert_int_equal(kind_as_value(doubling, bytes), TESS_VALUE_BYTES);
}

int run_pickle_tests(void) {
    const struct CMUnitTest pickle[] = {
        FOLDER_TEST(calls_are_only_recorded), FOLDER_TEST(malformed_pickles_are_refused),
        FOLDER_TEST(a_view_in_a_zip64_archive_stays_inside_its_storage),
        FOLDER_TEST(cyclic_and_exploding_values_stay_opaque)};
    return cmocka_run_group_tests(pickle, NULL, NULL);
}
