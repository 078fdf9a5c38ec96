#include "dtensor/backend/philox.h"
#include "tests/backend/cases.h"

/* The last is long enough for several threads, or several passes of a GPU's grid. */
static const int64_t sizes[] = {0, 1, 7, 1031, 70001};

void copies_bytes_between_all_kinds_of_memory(void **state) {
    enum { BYTES = 100003 };
    const tess_memory route[] = {TESS_MEMORY_HOST,   TESS_MEMORY_DEVICE, TESS_MEMORY_DEVICE,
                                 TESS_MEMORY_PINNED, TESS_MEMORY_PINNED, TESS_MEMORY_DEVICE,
                                 TESS_MEMORY_HOST};
    enum { STOPS = TESS_COUNT_OF(route) };
    void *stops[STOPS];
    for (int i = 0; i < STOPS; i++) {
        ALL_OK(tess_memory_alloc(test_context(), route[i], BYTES + STOPS, &stops[i]));
        EXPECT((uintptr_t)stops[i] % 256 == 0);
    }
    for (int i = 0; i < BYTES; i++) ((uint8_t *)stops[0])[i] = (uint8_t)(i % 251);
    for (int i = 1; i < STOPS; i++) {
        EXPECT_OK(
            tess_op_copy(test_stream(), (char *)stops[i] + i, (char *)stops[i - 1] + i - 1, BYTES));
    }
    ALL_OK(tess_stream_sync(test_stream()));
    EXPECT(memcmp((char *)stops[STOPS - 1] + STOPS - 1, stops[0], BYTES) == 0);
    for (int i = 0; i < STOPS; i++) tess_memory_free(test_context(), stops[i]);
}

static void check_fill(tess_dtype dtype, int64_t numel, int64_t skew, double value) {
    const buffer dst = buffer_of(dtype, NULL, numel, skew);
    ALL_OK(kernels()->fill(test_stream(), &(tess_fill_args){dst.data, dtype, numel, value}));
    for (int64_t i = 0; i < numel; i++) dst.values[i] = rounded(dtype, value);
    EXPECT_BUFFER(&dst, dst.values, 0, 0);
}

void fills_every_type(void **state) {
    for (tess_dtype dtype = TESS_F32; dtype <= TESS_BOOL; dtype++) {
        check_fill(dtype, 1031, 1, 2.7);
        check_fill(dtype, 37, 0, -300.5);
        check_fill(dtype, 5, 3, 0);
    }
    for (size_t i = 0; i < TESS_COUNT_OF(sizes); i++) check_fill(TESS_BF16, sizes[i], 1, 0.1);
    check_fill(TESS_F32, 9, 0, NAN);
}

static void check_cast(tess_dtype dst_dtype, const buffer *src, int64_t skew) {
    const buffer dst = buffer_of(dst_dtype, NULL, src->numel, skew);
    const tess_cast_args args = {dst.data, src->data, dst_dtype, src->dtype, src->numel, 1};
    ALL_OK(kernels()->cast(test_stream(), &args));
    for (int64_t i = 0; i < src->numel; i++) dst.values[i] = rounded(dst_dtype, src->values[i]);
    EXPECT_THAT(EXPECT_BUFFER(&dst, dst.values, 0, 0), "from %s", tess_dtype_name(src->dtype));
}

void casts_between_all_types(void **state) {
    const double special[] = {0, NAN, INFINITY, -INFINITY, 1e-7, 65520, -1e12, 1 + 0x1p-8, 464.5};
    double *values = noise_array(1, 67, 300);
    memcpy(values, special, sizeof special);
    for (tess_dtype from = TESS_F32; from <= TESS_BOOL; from++) {
        const buffer src = buffer_of(from, values, 67, from % 2);
        for (tess_dtype to = TESS_F32; to <= TESS_BOOL; to++) check_cast(to, &src, to % 3);
    }
    for (size_t i = 0; i < TESS_COUNT_OF(sizes); i++) {
        const buffer src = buffer_of_noise(TESS_F32, 2, sizes[i], 0);
        check_cast(TESS_BF16, &src, 0);
        check_cast(TESS_F16, &src, 1);
    }
}

static void check_scale(tess_dtype to, tess_dtype from, int64_t numel, int64_t skew, bool add) {
    const buffer src = buffer_of_noise(from, 3, numel, skew);
    const buffer dst = add ? buffer_of_noise(to, 4, numel, skew) : buffer_of(to, NULL, numel, skew);
    const tess_cast_args args = {dst.data, src.data, to, from, numel, -0.3, NULL, add};
    ALL_OK(kernels()->cast(test_stream(), &args));
    for (int64_t i = 0; i < numel; i++) {
        dst.values[i] = (add ? dst.values[i] : 0) - 0.3 * src.values[i];
    }
    EXPECT_BUFFER(&dst, dst.values, rounding_error(to), 1e-7);
}

void scales_and_accumulates(void **state) {
    for (int pair = 0; pair < COMPUTE_TYPES * COMPUTE_TYPES; pair++) {
        const tess_dtype to = compute_types[pair / COMPUTE_TYPES];
        const tess_dtype from = compute_types[pair % COMPUTE_TYPES];
        for (int variant = 0; variant < 4; variant++) {
            check_scale(to, from, 1031, variant / 2, variant % 2);
        }
    }
    for (size_t i = 0; i < TESS_COUNT_OF(sizes); i++) {
        check_scale(TESS_F32, TESS_BF16, sizes[i], 0, true);
    }
}

void scales_in_place_by_a_device_scalar(void **state) {
    const buffer factor = buffer_of_one(TESS_F32, 0.25);
    for (int i = 0; i < COMPUTE_TYPES; i++) {
        const tess_dtype dtype = compute_types[i];
        const buffer x = buffer_of_noise(dtype, 5, 1031, 1);
        const tess_cast_args args = {x.data, x.data, dtype, dtype, x.numel, -8, factor.data};
        ALL_OK(kernels()->cast(test_stream(), &args));
        for (int64_t j = 0; j < x.numel; j++) x.values[j] *= -2;
        EXPECT_BUFFER(&x, x.values, 0, 0);
    }
}

void scales_wide_types_in_f64(void **state) {
    const buffer src = buffer_of(TESS_I32, (double[]){16777217, -3, 5}, 3, 1);
    const buffer wide = buffer_of(TESS_F64, (double[]){1e-3, 0, 1}, 3, 1);
    const buffer narrow = buffer_of(TESS_I8, (double[]){1, 1, 1}, 3, 1);
    tess_cast_args args = {wide.data, src.data, TESS_F64, TESS_I32, 3, 0.5, NULL, true};
    ALL_OK(kernels()->cast(test_stream(), &args));
    EXPECT_BUFFER(&wide, ((double[]){8388608.501, -1.5, 3.5}), 1e-15, 0);
    args.dst = narrow.data;
    args.dst_dtype = TESS_I8;
    ALL_OK(kernels()->cast(test_stream(), &args));
    EXPECT_BUFFER(&narrow, ((double[]){127, 0, 3}), 0, 0);
}

static const tess_strided walks[] = {
    {1, 3, 2, {1031}, {1}, {1}},
    {1, 0, 1, {33}, {2}, {3}},
    {2, 8, 16, {9, 32}, {40, 1}, {64, 1}},
    {2, 1, 0, {37, 29}, {29, 1}, {1, 37}},
    {3, 5, 7, {3, 5, 7}, {100, 9, 1}, {61, 11, 1}},
    {8,
     0,
     1,
     {2, 2, 2, 2, 2, 2, 2, 3},
     {192, 96, 48, 24, 12, 6, 3, 1},
     {3, 6, 12, 24, 48, 96, 192, 1}},
    {2, 0, 0, {0, 4}, {4, 1}, {5, 1}},
    {2, 1, 2, {35, 2003}, {2004, 1}, {2005, 1}},
};

static int64_t walk_numel(const tess_strided *walk) {
    int64_t numel = 1;
    for (int64_t d = 0; d < walk->ndim; d++) numel *= walk->size[d];
    return numel;
}

static int64_t position(const tess_strided *walk, int64_t element, bool of_dst) {
    int64_t at = of_dst ? walk->dst_offset : walk->src_offset;
    for (int64_t d = walk->ndim - 1; d >= 0; element /= walk->size[d--]) {
        at += element % walk->size[d] * (of_dst ? walk->dst_stride[d] : walk->src_stride[d]);
    }
    return at;
}

static int64_t extent(const tess_strided *walk, bool of_dst) {
    return walk_numel(walk) ? position(walk, walk_numel(walk) - 1, of_dst) + 1 : 0;
}

static void check_copy(const tess_strided *walk, tess_dtype to, tess_dtype from, bool add) {
    const buffer src = buffer_of_noise(from, 6, extent(walk, false), 0);
    const buffer dst = buffer_of_noise(to, 7, extent(walk, true), 0);
    ALL_OK(kernels()->copy(test_stream(),
                           &(tess_copy_args){dst.data, src.data, to, from, *walk, add}));
    for (int64_t i = 0; i < walk_numel(walk); i++) {
        double *value = &dst.values[position(walk, i, true)];
        *value = rounded(to, (add ? *value : 0) + src.values[position(walk, i, false)]);
    }
    EXPECT_BUFFER(&dst, dst.values, 0, 0);
}

void copies_strided_boxes(void **state) {
    const tess_dtype pairs[][2] = {{TESS_F32, TESS_F32}, {TESS_BF16, TESS_F32},
                                   {TESS_F32, TESS_F16}, {TESS_U8, TESS_U8},
                                   {TESS_I64, TESS_I64}, {TESS_F64, TESS_I16}};
    for (const tess_strided *walk = walks; walk < walks + TESS_COUNT_OF(walks); walk++) {
        const size_t count = walk_numel(walk) > 10000 ? 1 : TESS_COUNT_OF(pairs);
        for (size_t i = 0; i < 2 * count; i++)
            check_copy(walk, pairs[i / 2][0], pairs[i / 2][1], i % 2);
    }
}

/* The known-answer vectors that come with Random123. */
void philox_gives_the_published_blocks(void **state) {
    const tess_philox_words expected[] = {{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8},
                                          {0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd},
                                          {0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}};
    const tess_philox_words found[] = {
        tess_philox(0, 0, 0), tess_philox(UINT64_MAX, UINT64_MAX, UINT64_MAX),
        tess_philox(0x299f31d0a4093822, 0x0370734413198a2e, 0x85a308d3243f6a88)};
    EXPECT(memcmp(found, expected, sizeof found) == 0);
}

static void check_random(tess_strided walk, tess_dtype dtype, tess_random_kind kind) {
    walk.src_offset += (int64_t)5 << 34;
    const buffer dst = buffer_of_noise(dtype, 8, extent(&walk, true), 1);
    const tess_random_args args = {dst.data, dtype,         kind,           0.3F,
                                   7.5F,     0x123456789AB, 1ULL << 40 | 3, walk};
    ALL_OK(kernels()->random(test_stream(), &args));
    for (int64_t i = 0; i < walk_numel(&walk); i++) {
        const float value = tess_random_value(&args, position(&walk, i, false));
        dst.values[position(&walk, i, true)] = rounded(dtype, value);
    }
    EXPECT_BUFFER(&dst, dst.values, 0, 0);
}

void random_values_depend_on_the_global_index_alone(void **state) {
    for (size_t i = 0; i < TESS_COUNT_OF(walks); i++) {
        check_random(walks[i], TESS_F32, TESS_RANDOM_NORMAL);
        if (walk_numel(&walks[i]) > 10000) continue;
        check_random(walks[i], TESS_F32, TESS_RANDOM_UNIFORM);
        check_random(walks[i], TESS_BOOL, TESS_RANDOM_BERNOULLI);
    }
    for (tess_dtype dtype = TESS_F32; dtype <= TESS_BOOL; dtype++) {
        check_random(walks[4], dtype, TESS_RANDOM_NORMAL);
    }
}

static buffer draw(tess_random_kind kind, float a, float b, int64_t numel) {
    const buffer dst = buffer_of(TESS_F32, NULL, numel, 0);
    const tess_random_args args = {dst.data, TESS_F32, kind, a,
                                   b,        42,       1,    {1, 0, 0, {numel}, {1}, {1}}};
    ALL_OK(kernels()->random(test_stream(), &args));
    return dst;
}

void normal_values_follow_box_muller(void **state) {
    const buffer found = draw(TESS_RANDOM_NORMAL, 0, 1, 4000);
    for (int64_t i = 0; i < found.numel; i += 2) {
        const tess_philox_words block = tess_philox(42, 1, (uint64_t)i / 4);
        const uint32_t first = i % 4 ? block.z : block.x;
        const uint32_t second = i % 4 ? block.w : block.y;
        const double u = rounded(TESS_F32, ((first >> 1) + 0.5) * 0x1p-31);
        const double radius = sqrt(-2 * log(u));
        const double near_zero = ((second >> 8) * 0x1p-24 - 0.5) * M_PI_2;
        const double angle =
            (second & 1 ? M_PI_2 - near_zero : near_zero) + (second & 2 ? M_PI : 0);
        found.values[i] = radius * cos(angle);
        found.values[i + 1] = radius * sin(angle);
    }
    EXPECT_BUFFER(&found, found.values, 1e-6, 2e-6);
}

static double share_below(const double *values, int64_t numel, double limit) {
    int64_t count = 0;
    for (int64_t i = 0; i < numel; i++) count += values[i] < limit;
    return (double)count / (double)numel;
}

void random_values_have_their_distribution(void **state) {
    enum { NUMEL = 40000 };
    const double four_sigma = 4 * 0.5 / sqrt(NUMEL);
    const buffer drawn[] = {draw(TESS_RANDOM_NORMAL, 3, 2, NUMEL),
                            draw(TESS_RANDOM_UNIFORM, -1, 3, NUMEL),
                            draw(TESS_RANDOM_BERNOULLI, 0.9F, 5, NUMEL),
                            draw(TESS_RANDOM_UNIFORM, 1, 1 + 0x1p-23F, 100)};
    const double *normal = buffer_read(&drawn[0]);
    const double *uniform = buffer_read(&drawn[1]);
    for (int z = -3; z <= 3; z++) {
        EXPECT_NEAR(share_below(normal, NUMEL, 3 + 2 * z), erfc(-z / sqrt(2)) / 2, four_sigma);
        EXPECT_NEAR(share_below(uniform, NUMEL, 1 + 0.5 * z), 0.5 + z / 8.0, four_sigma);
    }
    EXPECT(share_below(uniform, NUMEL, -1) == 0 && share_below(uniform, NUMEL, 3) == 1);
    EXPECT_NEAR(share_below(buffer_read(&drawn[2]), NUMEL, 5), 0.1, four_sigma);
    EXPECT(share_below(buffer_read(&drawn[3]), 100, 1 + 0x1p-23) == 1);
}
