#include "tests/formats/suite.h"

#include "checkpoint/foreign/safetensors/hf_config.h"
#include <stdlib.h>
#include <unistd.h>

#define BYTES(literal) literal, sizeof(literal) - 1

static void assert_reads_as(const char *data, size_t bytes, const char *expected) {
    put_file("file", data, bytes);
    char *text = NULL;
    assert_ok(tess_file_read_text("file", &text));
    assert_string_equal(text, expected);
    free(text);
}

static void text_reads_the_same_however_it_was_saved(void **state) {
    const char *clean = "{\n\"é😀\"}";
    assert_reads_as(BYTES("{\n\"é😀\"}"), clean);
    assert_reads_as(BYTES("\xEF\xBB\xBF{\r\n\"é😀\"}"), clean);
    assert_reads_as(BYTES("{\r\"é😀\"}\x1A"), clean);
    assert_reads_as(BYTES("\xFF\xFE{\0\r\0\n\0\"\0\xE9\0\x3D\xD8\0\xDE\"\0}\0"), clean);
    assert_reads_as(BYTES("{\0\n\0\"\0\xE9\0\x3D\xD8\0\xDE\"\0}\0"), clean);
    assert_reads_as(BYTES("\xFE\xFF\0{\0\n\0\"\0\xE9\xD8\x3D\xDE\0\0\"\0}"), clean);
    assert_reads_as(BYTES("\xFF\xFE\0\0{\0\0\0\0\xF6\x01\0"), "{😀");
    assert_reads_as(BYTES("\0\0\xFE\xFF\0\0\0{\0\x01\xF6\0"), "{😀");
    assert_reads_as(BYTES("\"\xE9\x80\""), "\"é€\"");
    assert_reads_as(BYTES(""), "");
}

static void what_is_not_text_is_refused(void **state) {
    char *text = NULL;
    assert_error(tess_file_read_text("absent", &text), TESS_ERR_NOT_FOUND, "absent");
    put_file("file", BYTES("{\"a\": \0}"));
    assert_error(tess_file_read_text("file", &text), TESS_ERR_CORRUPT, "no character at byte 6");
    put_file("file", BYTES("\xFF\xFE{\0\x3D\xD8"));
    assert_error(tess_file_read_text("file", &text), TESS_ERR_CORRUPT, "no character at byte 4");
    assert_int_equal(truncate("file", TESS_FILE_MAX_VALUE_BYTES + 1), 0);
    assert_error(tess_file_read_text("file", &text), TESS_ERR_CORRUPT, "the limit");
    assert_null(text);
}

static void a_config_changes_only_in_its_dtype(void **state) {
    const char *config = json(
        "{'note': 'say \\'dtype\\': \\'float16\\'', 'eps': 1e-05, 'limit': [NaN, -Infinity],\n"
        " 'torch_dtype' : 'float16', 'inner': {'dtype':'float32'}, 'tie_word_embeddings': false}");
    bool untied = false;
    assert_ok(tess_hf_config_check(config, &untied));
    assert_true(untied);
    char *text = NULL;
    assert_ok(tess_hf_config_with_dtype(config, TESS_BF16, &text));
    assert_string_equal(
        text,
        json("{'note': 'say \\'dtype\\': \\'float16\\'', 'eps': 1e-05, 'limit': [NaN, -Infinity],\n"
             " 'torch_dtype' : 'bfloat16', 'inner': {'dtype':'bfloat16'}, 'tie_word_embeddings': "
             "false}"));
    free(text);
    assert_error(tess_hf_config_check("{\n\"a\": }", &untied), TESS_ERR_ARGUMENT, "line 2");
    assert_error(tess_hf_config_check("[]", &untied), TESS_ERR_ARGUMENT, "not a JSON object");
}

static void what_python_writes_becomes_strict_json(void **state) {
    char *text = NULL;
    assert_ok(tess_config_to_json(
        json("{'a': [NaN,-Infinity, 7, -1000000000000000019884624838656, 0.12345678901234567890],"
             " 'NaN': 'Infinity \\\\ud800 \\ud83d\\ude00 \\udce9\\ud83d \\u0000', 'b': 1, 'b': 2}"),
        &text));
    assert_string_equal(
        text, json("{'a': [{'__float__': 'NaN'},{'__float__': '-Infinity'}, 7, "
                   "-1000000000000000019884624838656.0, 0.12345678901234567890], 'NaN': "
                   "'Infinity \\\\ud800 \\ud83d\\ude00 \\ufffd\\ufffd \\ufffd', 'b': 1, 'b': 2}"));
    free(text);
    assert_error(tess_config_to_json("{\"a\": nan}", &text), TESS_ERR_ARGUMENT, "line 1");
    assert_null(text);
}

int run_text_tests(void) {
    const struct CMUnitTest text[] = {FOLDER_TEST(text_reads_the_same_however_it_was_saved),
                                      FOLDER_TEST(what_is_not_text_is_refused),
                                      FOLDER_TEST(a_config_changes_only_in_its_dtype),
                                      FOLDER_TEST(what_python_writes_becomes_strict_json)};
    return cmocka_run_group_tests(text, NULL, NULL);
}
