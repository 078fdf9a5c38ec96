/* Who holds what. layouts.jsonl was recorded from PyTorch by tests/core/record_layouts.py. */
#include "dtensor/core/util.h"
#include "tests/support/offline.h"

#include <jansson.h>
#include <stdio.h>
#include <tessera/layout.h>

enum { MAX_NUMEL = 256 };

typedef struct shard {
    tess_shape shape;
    int32_t box_count;
    tess_box boxes[3];
    int32_t values[MAX_NUMEL]; /* of a tensor that counts 0, 1, 2, ... */
} shard;

static shard shard_of(const tess_layout *layout, const tess_shape *mesh, int64_t rank) {
    int32_t counting[MAX_NUMEL];
    for (int32_t i = 0; i < MAX_NUMEL; i++) counting[i] = i;
    int64_t coordinate[TESS_MAX_AXES];
    for (int64_t axis = mesh->ndim - 1; axis >= 0; rank /= mesh->dims[axis--]) {
        coordinate[axis] = rank % mesh->dims[axis];
    }
    shard s = {0};
    assert_ok(tess_layout_shard(layout, mesh, coordinate, &s.shape, s.boxes, &s.box_count));
    const tess_box whole = tess_box_whole(&layout->shape);
    for (int32_t i = 0; i < s.box_count; i++) {
        assert_ok(tess_host_copy_box(s.values, TESS_I32, &s.boxes[i], counting, TESS_I32, &whole));
    }
    return s;
}

/* `expected` lists each rank's values, as "0 1|2 3||". */
static void assert_ranks_hold(const tess_layout *layout, tess_shape mesh, const char *expected) {
    char text[1024] = "";
    size_t at = 0;
    for (int64_t rank = 0; rank < tess_shape_numel(&mesh); rank++) {
        const shard s = shard_of(layout, &mesh, rank);
        if (rank > 0) text[at++] = '|';
        for (int64_t i = 0; i < tess_shape_numel(&s.shape); i++) {
            at += (size_t)snprintf(text + at, sizeof text - at, i ? " %d" : "%d", s.values[i]);
        }
    }
    assert_string_equal(text, expected);
}

static tess_shape shape_from(const json_t *list) {
    tess_shape shape = {.ndim = (int64_t)json_array_size(list)};
    for (size_t d = 0; d < json_array_size(list); d++) {
        shape.dims[d] = json_integer_value(json_array_get(list, d));
    }
    return shape;
}

static tess_placement placement_from(const json_t *name) {
    const char *text = json_string_value(name);
    return *text == 'R' ? (tess_placement)TESS_REPLICATE
                        : (tess_placement)TESS_SHARD(text[1] - '0');
}

static void assert_matches_record(const json_t *row) {
    const tess_shape mesh = shape_from(json_object_get(row, "mesh"));
    const json_t *under_fsdp = json_object_get(row, "fsdp2_over_tp");
    const json_t *names = json_object_get(row, "placements");
    tess_layout layout = {shape_from(json_object_get(row, "shape")), {TESS_SHARD_ORDERED(0, 1)}};
    if (!under_fsdp) layout.placements[0] = placement_from(json_array_get(names, 0));
    layout.placements[1] = placement_from(under_fsdp ? under_fsdp : json_array_get(names, 1));
    for (int64_t rank = 0; rank < tess_shape_numel(&mesh); rank++) {
        const json_t *values = json_array_get(json_object_get(row, "ranks"), (size_t)rank);
        const shard s = shard_of(&layout, &mesh, rank);
        assert_int_equal(tess_shape_numel(&s.shape), json_array_size(values));
        for (size_t i = 0; i < json_array_size(values); i++) {
            assert_int_equal(s.values[i], json_integer_value(json_array_get(values, i)));
        }
    }
}

static void all_recorded_pytorch_layouts_match(void **state) {
    FILE *file = fopen(TESTS_DIR "/core/layouts.jsonl", "r");
    assert_non_null(file);
    int rows = 0;
    for (json_t *row; (row = json_loadf(file, JSON_DISABLE_EOF_CHECK, NULL)); rows++) {
        assert_matches_record(row);
        json_decref(row);
    }
    fclose(file);
    assert_int_equal(rows, 180);
}

static void trailing_shards_are_short_or_empty(void **state) {
    const tess_shape four = TESS_SHAPE(4), two = TESS_SHAPE(2);
    const tess_layout rows = {TESS_SHAPE(10, 2), {TESS_SHARD(0)}};
    for (int rank = 0; rank < 4; rank++) {
        assert_int_equal(shard_of(&rows, &four, rank).shape.dims[0], rank < 3 ? 3 : 1);
    }
    const shard right = shard_of(&(tess_layout){TESS_SHAPE(3, 9), {TESS_SHARD(-1)}}, &two, 1);
    assert_true(tess_shape_equal(&right.shape, &(tess_shape)TESS_SHAPE(3, 4)));
    assert_int_equal(right.boxes[0].stride[0], 4);
    assert_ranks_hold(&(tess_layout){TESS_SHAPE(6), {TESS_SHARD(0)}}, four, "0 1|2 3|4 5|");
    assert_ranks_hold(&(tess_layout){TESS_SHAPE(2), {TESS_SHARD(0), TESS_SHARD(0)}},
                      (tess_shape)TESS_SHAPE(2, 2), "0||1|");
    assert_ranks_hold(&(tess_layout){TESS_SHAPE(6), {TESS_SHARD_GRANULES(0, 2)}}, two,
                      "0 1 2 3|4 5");
}

static void fsdp_cuts_the_piece_that_tp_left(void **state) {
    assert_ranks_hold(&(tess_layout){TESS_SHAPE(6), {TESS_SHARD_ORDERED(0, 1), TESS_SHARD(0)}},
                      (tess_shape)TESS_SHAPE(2, 2), "0 1|3 4|2|5");
}

static void fused_parts_are_cut_one_by_one(void **state) {
    const tess_part parts[] = {{"q", 4}, {"k", 2}, {"v", 2}};
    tess_layout fused = {TESS_SHAPE(8), {TESS_SHARD_PARTS}, parts, 3, 0};
    assert_ranks_hold(&fused, (tess_shape)TESS_SHAPE(2), "0 1 4 6|2 3 5 7");
    assert_ranks_hold(&fused, (tess_shape)TESS_SHAPE(1), "0 1 2 3 4 5 6 7");
    fused.placements[1] = (tess_placement)TESS_SHARD(0);
    assert_ranks_hold(&fused, (tess_shape)TESS_SHAPE(2, 2), "0 1|4 6|2 3|5 7");
}

static void query_heads_follow_their_replicated_kv_head(void **state) {
    const tess_part two[] = {{"q", 6, 1, 2, false}, {"k", 2, 1, 2, true}};
    const tess_part three[] = {{"q", 6, 1, 3, false}, {"k", 3, 1, 3, true}};
    const tess_layout two_heads = {TESS_SHAPE(8), {TESS_SHARD_PARTS}, two, 2, 0};
    const tess_layout three_heads = {TESS_SHAPE(9), {TESS_SHARD_PARTS}, three, 2, 0};
    assert_ranks_hold(&two_heads, (tess_shape)TESS_SHAPE(4), "0 1 6|2 6|3 4 7|5 7");
    assert_ranks_hold(&two_heads, (tess_shape)TESS_SHAPE(3), "0 1 6|2 6|3 4 5 7");
    assert_ranks_hold(&three_heads, (tess_shape)TESS_SHAPE(4), "0 6|1 6|2 3 7|4 5 8");
    assert_ranks_hold(&three_heads, (tess_shape)TESS_SHAPE(2), "0 1 2 3 6 7|4 5 8");
}

/* Checkpoints and norms pick one replica of each element by its number alone. */
static void each_element_has_one_holder_for_each_replica_number(void **state) {
    uint64_t seed = 4;
    for (int round = 0; round < 500; round++) {
        const int32_t heads = 1 + (int32_t)test_draw(&seed, 3);
        const tess_part parts[] = {{"q", 6 * heads, 2, heads, false},
                                   {"k", 2 * heads, 2, heads, true}};
        const tess_placement choices[] = {TESS_REPLICATE, TESS_SHARD_ORDERED(0, 1), TESS_SHARD(1)};
        const tess_layout layout = {
            TESS_SHAPE(8 * heads, 3),
            {choices[test_draw(&seed, 3)], TESS_SHARD_PARTS, choices[test_draw(&seed, 3)]},
            parts,
            2,
            0};
        tess_shape mesh = {.ndim = 3};
        for (int axis = 0; axis < 3; axis++)
            mesh.dims[axis] = 1 + test_draw(&seed, axis == 1 ? 5 : 3);
        uint64_t seen[MAX_NUMEL] = {0}, all[MAX_NUMEL] = {0};
        for (int64_t rank = 0; rank < tess_shape_numel(&mesh); rank++) {
            const shard s = shard_of(&layout, &mesh, rank);
            for (const tess_box *box = s.boxes; box < s.boxes + s.box_count; box++) {
                for (int64_t i = 0; i < tess_box_numel(box); i++) {
                    const int32_t element = s.values[box->offset + i];
                    assert_false(seen[element] >> box->replica & 1);
                    seen[element] |= UINT64_C(1) << box->replica;
                    all[element] = (UINT64_C(1) << box->replicas) - 1;
                }
            }
        }
        for (int i = 0; i < 24 * heads; i++) assert_true(seen[i] != 0 && seen[i] == all[i]);
    }
}

static void positions_pass_two_to_the_31(void **state) {
    const tess_layout layout = {TESS_SHAPE(19345706, 128), {TESS_SHARD(0)}};
    tess_box box, in_whole;
    assert_ok(
        tess_layout_shard(&layout, &(tess_shape)TESS_SHAPE(8), (int64_t[]){7}, NULL, &box, NULL));
    const tess_box whole = tess_box_whole(&layout.shape);
    assert_true(tess_box_intersect(&box, &whole, NULL, &in_whole));
    assert_int_equal(in_whole.offset, 2166719744);
}

static void bad_layouts_are_named(void **state) {
    const tess_part parts[] = {{"q", 4}, {"k", 4, 3}}, twins[] = {{"q", 4}, {"q", 4}};
    const tess_part half_named[] = {{NULL, 4}, {"k", 4}};
    const struct {
        tess_layout layout;
        const char *text;
    } cases[] = {
        {{TESS_SHAPE(4, 4), {TESS_REPLICATE, TESS_SHARD(2)}},
         "axis 1: Shard(2) names no dimension"},
        {{{0}, {TESS_SHARD(0)}}, "no dimension of shape []"},
        {{TESS_SHAPE(4), {[2] = TESS_SHARD(0)}}, "placement on mesh axis 2"},
        {{TESS_SHAPE(4), {TESS_PARTIAL(9)}}, "unknown reduction 9"},
        {{TESS_SHAPE(4), {TESS_SHARD_GRANULES(0, 3)}}, "granule 3"},
        {{TESS_SHAPE(8), {TESS_SHARD(0), TESS_SHARD_GRANULES(0, 2)}}, "earlier cut"},
        {{TESS_SHAPE(4), {TESS_SHARD_PARTS}}, "has none"},
        {{TESS_SHAPE(4), {TESS_SHARD(0), TESS_SHARD_PARTS}, parts, 1}, "must be the first"},
        {{TESS_SHAPE(5), {TESS_REPLICATE}, parts, 1}, "add up to 4"},
        {{TESS_SHAPE(8), {TESS_REPLICATE}, parts, 2}, "part 1 (k)"},
        {{TESS_SHAPE(8), {TESS_REPLICATE}, twins, 2}, "same name"},
        {{TESS_SHAPE(8), {TESS_REPLICATE}, half_named, 2}, "part 0 has no name"},
        {{TESS_SHAPE(INT64_MAX, 2)}, "overflows"},
    };
    for (size_t i = 0; i < TESS_COUNT_OF(cases); i++) {
        assert_error(tess_layout_check(&cases[i].layout, &(tess_shape)TESS_SHAPE(2, 2)),
                     TESS_ERR_ARGUMENT, cases[i].text);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_recorded_pytorch_layouts_match),
        cmocka_unit_test(trailing_shards_are_short_or_empty),
        cmocka_unit_test(fsdp_cuts_the_piece_that_tp_left),
        cmocka_unit_test(fused_parts_are_cut_one_by_one),
        cmocka_unit_test(query_heads_follow_their_replicated_kv_head),
        cmocka_unit_test(each_element_has_one_holder_for_each_replica_number),
        cmocka_unit_test(positions_pass_two_to_the_31),
        cmocka_unit_test(bad_layouts_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
