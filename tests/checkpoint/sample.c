#include "tests/checkpoint/sample.h"

#include "dtensor/core/util.h"
#include "tests/checkpoint/files.h"

#include <stdio.h>
#include <string.h>

enum { MAX_NUMEL = 2048, OTHER_COUNT = 9, TENSOR_COUNT = OTHER_COUNT + TESS_BOOL };

typedef struct sample_tensor {
    char name[32];
    tess_dtype dtype;
    tess_layout layout;
} sample_tensor;

static sample_tensor tensor_at(int index) {
    static const sample_tensor others[OTHER_COUNT] = {
        {"model/embed", TESS_F32, {TESS_SHAPE(3, 600), {TESS_SHARD(0), TESS_SHARD(1)}}},
        {"model/cube", TESS_BF16, {TESS_SHAPE(3, 4, 5), {TESS_SHARD(2), TESS_SHARD(1)}}},
        {"optim/step", TESS_I64, {{0}}},
        {"empty", TESS_F32, {TESS_SHAPE(3, 0), {TESS_SHARD(0)}}},
        {"w", TESS_F32, {TESS_SHAPE(2), {TESS_SHARD(0)}}},
        {"w/x", TESS_F32, {TESS_SHAPE(2)}},
        {"w.x 100%", TESS_F32, {TESS_SHAPE(2)}},
        {"/../a//.", TESS_F32, {TESS_SHAPE(2)}},
        {".tessera/names", TESS_F32, {TESS_SHAPE(2)}}};
    if (index < OTHER_COUNT) return others[index];
    sample_tensor typed = {.dtype = (tess_dtype)(index - OTHER_COUNT + 1),
                           .layout = {TESS_SHAPE(5), {TESS_REPLICATE, TESS_SHARD(0)}}};
    snprintf(typed.name, sizeof typed.name, "types/%s", tess_dtype_name(typed.dtype));
    return typed;
}

/* Small enough that every type holds them exactly. */
static int64_t fill(const sample_tensor *tensor, int seed, uint64_t *data) {
    const int64_t numel = tess_shape_numel(&tensor->layout.shape);
    for (int64_t i = 0; i < numel; i++) {
        const double value = numel > 8 ? (double)((i + seed) % 251) : (double)((i + seed + 7) % 8);
        (void)tess_host_cast(tess_element(data, tensor->dtype, i), tensor->dtype, &value, TESS_F64,
                             1);
    }
    return numel;
}

static const tess_stored_value values[] = {
    {"config", TESS_EVERY_RANK, {TESS_VALUE_STRING, .data = "{\"n\xC3\xA9\": 1}", .bytes = 10}},
    {"lr", TESS_EVERY_RANK, {TESS_VALUE_FLOAT, .real = 0.25}},
    {"rng", 0, {TESS_VALUE_BYTES, .data = "a\0b", .bytes = 3}},
    {"rng", 3, {TESS_VALUE_BYTES, .data = "", .bytes = 0}},
    {"step", TESS_EVERY_RANK, {TESS_VALUE_INT, .integer = -7}}};

tess_status sample_write(const char *path, tess_format format, int seed) {
    const char *axes[] = {"dp", "tp"};
    const tess_writer_opts opts = TESS_WRITER_OPTS(.format = format, .overwrite = true,
                                                   .mesh = TESS_SHAPE(2, 2), .axis_names = axes);
    tess_status status;
    tess_writer *writer;
    TESS_TRY(tess_writer_create(path, &opts, &writer));
    for (int t = 0; t < TENSOR_COUNT; t++) {
        const sample_tensor tensor = tensor_at(t);
        TESS_TRY_GOTO(tess_writer_add_tensor(writer, tensor.name, tensor.dtype, &tensor.layout));
    }
    TESS_TRY_GOTO(tess_writer_add_alias(writer, "model/head", "model/embed"));
    for (size_t i = 0; i < TESS_COUNT_OF(values); i++) {
        TESS_TRY_GOTO(
            tess_writer_add_value(writer, values[i].name, values[i].rank, &values[i].value));
    }
    TESS_TRY_GOTO(tess_writer_begin(writer));
    for (int t = 0; t < TENSOR_COUNT; t++) {
        const sample_tensor tensor = tensor_at(t);
        uint64_t data[MAX_NUMEL];
        const int64_t numel = fill(&tensor, seed, data);
        if (numel) TESS_TRY_GOTO(tess_writer_append(writer, tensor.name, data, numel));
    }
    status = tess_writer_publish(writer);
cleanup:
    tess_writer_release(&writer);
    return status;
}

static tess_status expect(bool same, const char *what) {
    return same ? TESS_OK : TESS_FAIL(TESS_ERR_MISMATCH, "the sample differs in %s", what);
}

static tess_status check_tensor(tess_reader *reader, const sample_tensor *tensor, int seed) {
    uint64_t expected[MAX_NUMEL], found[MAX_NUMEL];
    const int64_t numel = fill(tensor, seed, expected);
    const tess_stored_tensor *stored = tess_reader_find(reader, tensor->name);
    TESS_TRY(expect(stored && stored->dtype == tensor->dtype &&
                        tess_shape_equal(&stored->shape, &tensor->layout.shape),
                    tensor->name));
    TESS_TRY(tess_reader_read_range(reader, tensor->name, tensor->dtype, 0, numel, found));
    return expect(!memcmp(found, expected, (size_t)numel * tess_dtype_bytes(tensor->dtype)),
                  tensor->name);
}

static bool same_value(const tess_stored_value *a, const tess_stored_value *b) {
    const tess_value *x = &a->value, *y = &b->value;
    return !strcmp(a->name, b->name) && a->rank == b->rank && x->kind == y->kind &&
           x->integer == y->integer && x->real == y->real && x->bytes == y->bytes &&
           (!x->bytes || !memcmp(x->data, y->data, (size_t)x->bytes));
}

tess_status sample_check(const char *path, int seed) {
    tess_status status;
    tess_reader *reader;
    TESS_TRY(tess_reader_create(path, NULL, &reader));
    const tess_file_info *info = tess_reader_info(reader);
    TESS_TRY_GOTO(expect(info->tensor_count == TENSOR_COUNT && info->checksummed &&
                             info->value_count == TESS_COUNT_OF(values),
                         "its counts"));
    if (info->format == TESS_FORMAT_SHARDED) {
        TESS_TRY_GOTO(expect(tess_shape_equal(&info->mesh, &(tess_shape)TESS_SHAPE(2, 2)) &&
                                 !strcmp(info->axis_names[0], "dp") &&
                                 !strcmp(info->axis_names[1], "tp"),
                             "its mesh"));
    }
    TESS_TRY_GOTO(
        expect(tess_reader_find(reader, "model/head") == tess_reader_find(reader, "model/embed"),
               "its tie"));
    for (int64_t i = 0; i < info->value_count; i++) {
        TESS_TRY_GOTO(expect(same_value(tess_reader_value(reader, i), &values[i]), values[i].name));
    }
    for (int t = 0; t < TENSOR_COUNT; t++) {
        const sample_tensor tensor = tensor_at(t);
        TESS_TRY_GOTO(check_tensor(reader, &tensor, seed));
    }
cleanup:
    tess_reader_release(&reader);
    return status;
}
