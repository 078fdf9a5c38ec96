/* Box arithmetic against brute force, on random boxes whose dimensions lie in any order. */
#include "dtensor/core/util.h"
#include "tests/support/offline.h"

#include <tessera/layout.h>

enum { ROUNDS = 3000, MAX_NUMEL = 6 * 6 * 6 * 6, NOTHING = -1 };

/* A random rectangle of a random local tensor, with its dimensions shuffled in global space. */
static tess_box random_box(uint64_t *seed, int32_t ndim, tess_shape *local) {
    *local = (tess_shape){.ndim = ndim};
    int32_t order[4] = {0, 1, 2, 3};
    for (int32_t d = 0; d < ndim; d++) {
        local->dims[d] = 1 + test_draw(seed, 6);
        const int64_t other = test_draw(seed, d + 1);
        order[d] = order[other];
        order[other] = d;
    }
    const tess_box buffer = tess_box_whole(local);
    tess_box box = {.ndim = ndim};
    for (int32_t d = 0; d < ndim; d++) {
        const int64_t extent = local->dims[order[d]], first = test_draw(seed, extent / 2 + 1);
        box.start[d] = test_draw(seed, 3);
        box.size[d] = extent - first - test_draw(seed, (extent - first + 1) / 2);
        box.stride[d] = buffer.stride[order[d]];
        box.offset += first * box.stride[d];
    }
    return box;
}

static void clear(int32_t *buffer) {
    for (int i = 0; i < MAX_NUMEL; i++) buffer[i] = NOTHING;
}

/* Writes each element's global position at its place in the buffer, which must be free. */
static void paint(const tess_box *box, int32_t *buffer) {
    for (int64_t n = 0; n < tess_box_numel(box); n++) {
        int64_t at = box->offset, position = 0, rest = n;
        for (int32_t d = 0; d < box->ndim; rest /= box->size[d++]) {
            at += rest % box->size[d] * box->stride[d];
            position = position * 10 + box->start[d] + rest % box->size[d];
        }
        assert_in_range(at, 0, MAX_NUMEL - 1);
        assert_int_equal(buffer[at], NOTHING);
        buffer[at] = (int32_t)position;
    }
}

static void a_slice_keeps_exactly_the_offsets_in_range(void **state) {
    uint64_t seed = 1;
    int32_t whole[MAX_NUMEL], sliced[MAX_NUMEL];
    for (int round = 0; round < ROUNDS; round++) {
        tess_shape local;
        const tess_box box = random_box(&seed, round % 5, &local);
        const int64_t numel = tess_shape_numel(&local), begin = test_draw(&seed, numel + 1);
        const int64_t end = begin + test_draw(&seed, numel - begin + 1);
        tess_box pieces[TESS_MAX_SLICE_BOXES];
        const int32_t count = tess_box_slice(&box, begin, end, pieces);
        assert_true(count <= tess_max(1, 2 * box.ndim - 1));
        clear(whole);
        clear(sliced);
        paint(&box, whole);
        for (int32_t i = 0; i < count; i++) paint(&pieces[i], sliced);
        for (int64_t i = 0; i < MAX_NUMEL; i++) {
            assert_int_equal(sliced[i], begin + i < end ? whole[begin + i] : NOTHING);
        }
    }
}

static void narrowing_matches_a_contiguous_copy_of_the_range(void **state) {
    uint64_t seed = 2;
    int32_t whole[MAX_NUMEL], narrowed[MAX_NUMEL];
    for (int round = 0; round < ROUNDS; round++) {
        tess_shape local;
        tess_box box = random_box(&seed, 1 + round % 4, &local), cut;
        const int32_t dim = (int32_t)test_draw(&seed, local.ndim);
        const int64_t extent = local.dims[dim], begin = test_draw(&seed, extent + 1);
        const int64_t end = begin + test_draw(&seed, extent - begin + 1);
        assert_ok(tess_box_narrow(&box, &local, dim, begin, end, &cut));
        clear(whole);
        clear(narrowed);
        paint(&box, whole);
        paint(&cut, narrowed);
        const int64_t stride = tess_box_whole(&local).stride[dim];
        int64_t at = 0;
        for (int64_t i = 0; i < tess_shape_numel(&local); i++) {
            const int64_t index = i / stride % extent;
            if (index >= begin && index < end) assert_int_equal(narrowed[at++], whole[i]);
        }
        for (; at < MAX_NUMEL; at++) assert_int_equal(narrowed[at], NOTHING);
    }
}

static void narrowing_refuses_a_box_that_wraps_around_rows(void **state) {
    const tess_box wrapping = {.ndim = 1, .offset = 2, .size = {4}, .stride = {1}};
    tess_box cut;
    assert_error(tess_box_narrow(&wrapping, &(tess_shape)TESS_SHAPE(2, 4), 1, 0, 2, &cut),
                 TESS_ERR_UNSUPPORTED, "[2, 4]");
}

static void a_copy_moves_the_shared_elements_and_no_others(void **state) {
    uint64_t seed = 3;
    int32_t src[MAX_NUMEL], wanted[MAX_NUMEL];
    int64_t moved = 0;
    for (int round = 0; round < ROUNDS; round++) {
        tess_shape local;
        const tess_box from = random_box(&seed, round % 5, &local);
        const tess_box to = random_box(&seed, round % 5, &local);
        double dst[MAX_NUMEL];
        bool in_source[10000] = {false};
        clear(src);
        clear(wanted);
        paint(&from, src);
        paint(&to, wanted);
        for (int i = 0; i < MAX_NUMEL; i++) {
            dst[i] = NOTHING;
            if (src[i] != NOTHING) in_source[src[i]] = true;
        }
        assert_ok(tess_host_copy_box(dst, TESS_F64, &to, src, TESS_I32, &from));
        for (int i = 0; i < MAX_NUMEL; i++) {
            const bool shared = wanted[i] != NOTHING && in_source[wanted[i]];
            assert_true(dst[i] == (shared ? wanted[i] : NOTHING));
            moved += shared;
        }
    }
    assert_true(moved > ROUNDS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_slice_keeps_exactly_the_offsets_in_range),
        cmocka_unit_test(narrowing_matches_a_contiguous_copy_of_the_range),
        cmocka_unit_test(narrowing_refuses_a_box_that_wraps_around_rows),
        cmocka_unit_test(a_copy_moves_the_shared_elements_and_no_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
