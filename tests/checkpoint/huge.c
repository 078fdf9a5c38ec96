/* A shard of more than 2^31 bytes, really. */
#include "tests/checkpoint/states.h"

#define BYTES (((int64_t)1 << 31) + 8)

static const int64_t marks[] = {0, INT32_MAX, (int64_t)1 << 31, BYTES - 1};

static void markers_survive_past_two_gibibytes(void **state) {
    tess_mesh *mesh = test_mesh(1, 1);
    uint8_t *data = test_host((size_t)BYTES);
    const tess_tensor tensor = {data, TESS_U8, TESS_MEMORY_HOST, TESS_SHAPE(BYTES)};
    tess_state_dict *dict = new_dict();
    ALL_OK(tess_state_dict_add_tensor(dict, "w", &tensor, TESS_SCOPE_REPLICATED));
    for (tess_format format = TESS_FORMAT_SHARDED; format <= TESS_FORMAT_FULL; format++) {
        const char *path = test_path(tess_format_name(format));
        for (int i = 0; i < 4; i++) data[marks[i]] = (uint8_t)(i + 1);
        ALL_OK(tess_checkpoint_save(mesh, dict, path, SAVE_OPTS(.format = format)));
        for (int i = 0; i < 4; i++) data[marks[i]] = 0;
        ALL_OK(tess_checkpoint_load(mesh, dict, path, NULL, NULL));
        for (int i = 0; i < 4; i++) EXPECT(data[marks[i]] == i + 1);

        tess_reader *reader;
        uint8_t tail[9] = {0};
        ALL_OK(tess_reader_create(path, NULL, &reader));
        EXPECT_OK(tess_reader_read_range(reader, "w", TESS_U8, INT32_MAX, 9, tail));
        EXPECT(tail[0] == 2 && tail[1] == 3 && tail[8] == 4 &&
               tess_reader_bytes_read(reader) < 9000);
        tess_reader_release(&reader);
        remove_tree(path);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {STATE_TEST(markers_survive_past_two_gibibytes)};
    return RUN_RANK_TESTS(tests);
}
