/* Seeded random redistributions: any shape, dtype and memory, between any two layouts and meshes.
 */
#include "dtensor/runtime/runtime.h"
#include "tests/dtensor/support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_RANKS 8
#define MAX_MESHES 32
#define MAX_TEST_PARTS 3

typedef struct trial {
    uint64_t seed, draws; /* the same on all ranks */
    tess_shape shape;
    tess_dtype dtype;
} trial;

static int64_t below(trial *t, int64_t limit) {
    return (int64_t)(hash_of(t->seed, t->draws++) % (uint64_t)limit);
}

typedef struct mesh_list {
    tess_mesh *items[MAX_MESHES];
    int count;
} mesh_list;

/* The ranks as one axis, and as every grid of two; some reversed, and some with a third axis. */
static mesh_list make_meshes(void) {
    mesh_list list = {0};
    const int32_t size = test_size();
    int32_t reversed[MAX_RANKS];
    ALL_TRUE(size <= MAX_RANKS);
    for (int32_t i = 0; i < size; i++) reversed[i] = size - 1 - i;
    const tess_mesh_opts backwards = TESS_MESH_OPTS(.ranks = reversed, .rank_count = size);
    const tess_axis line[] = {{"a", size}};
    ALL_OK(tess_mesh_create(test_context(), line, 1, NULL, &list.items[list.count++]));
    for (int32_t rows = 1; rows <= size; rows++) {
        if (size % rows != 0) continue;
        const int32_t rest = size / rows, depth = rest > 2 && rest % 2 == 0 ? 2 : 1;
        const tess_axis grid[] = {{"a", rows}, {"b", rest}};
        const tess_axis cube[] = {{"a", rows}, {"b", depth}, {"c", TESS_INFER}};
        ALL_OK(tess_mesh_create(test_context(), grid, 2, NULL, &list.items[list.count++]));
        if (rows == size) continue;
        ALL_OK(tess_mesh_create(test_context(), cube, 3, &backwards, &list.items[list.count++]));
    }
    return list;
}

static void draw_parts(trial *t, tess_layout *layout, tess_part *parts) {
    static const char *const names[MAX_TEST_PARTS] = {"q", "k", "v"};
    layout->parts = parts;
    layout->part_count = 1 + (int32_t)below(t, MAX_TEST_PARTS);
    layout->part_dim = (int32_t)below(t, t->shape.ndim);
    int64_t left = t->shape.dims[layout->part_dim];
    for (int32_t i = 0; i < layout->part_count; i++) {
        const int64_t size = i == layout->part_count - 1 ? left : below(t, left + 1);
        int32_t groups = (int32_t)below(t, 4);
        if (groups > 0 && size % groups != 0) groups = 1;
        parts[i] = (tess_part){names[i], size, 0, groups, groups > 0 && below(t, 2)};
        left -= size;
    }
}

static tess_placement draw_placement(trial *t, const tess_layout *layout, bool partial) {
    tess_placement placement = TESS_REPLICATE;
    const int64_t choice = below(t, 8), ndim = t->shape.ndim;
    if (partial && choice < 4) {
        placement = (tess_placement)TESS_PARTIAL((tess_reduce_op)below(t, 4));
        if (placement.op == TESS_AVG && !tess_dtype_is_float(t->dtype)) placement.op = TESS_SUM;
        if (placement.op == TESS_SUM && t->dtype == TESS_BOOL) placement.op = TESS_MAX;
    } else if (layout->part_count > 0 && choice % 2 == 1) {
        placement = (tess_placement)TESS_SHARD_PARTS;
    } else if (ndim > 0 && choice % 4 != 0) {
        placement.kind = TESS_PLACE_SHARD;
        placement.dim = (int32_t)(below(t, 2 * ndim) - ndim);
        placement.order = (int32_t)below(t, 2);
        placement.granule = below(t, 3) == 0 ? 2 + below(t, 2) : 0;
    }
    return placement;
}

static tess_dtensor *draw_dtensor(trial *t, tess_mesh *mesh, bool partial) {
    const tess_shape *grid = tess_mesh_shape(mesh);
    tess_part parts[MAX_TEST_PARTS];
    tess_layout layout;
    do {
        layout = (tess_layout){.shape = t->shape};
        if (t->shape.ndim > 0 && below(t, 3) == 0) draw_parts(t, &layout, parts);
        for (int axis = 0; axis < grid->ndim; axis++) {
            layout.placements[axis] = draw_placement(t, &layout, partial);
        }
    } while (tess_layout_check(&layout, grid) != TESS_OK);

    /* Ranks need not keep their shards in the same kind of memory. */
    const uint64_t kind = hash_of((uint64_t)below(t, 1000), (uint64_t)test_rank()) % 6;
    const tess_dtensor_opts opts = TESS_DTENSOR_OPTS(.memory = kind < 3 ? (tess_memory)kind : 0);
    tess_dtensor *dtensor = NULL;
    ALL_OK(tess_dtensor_create(mesh, &layout, t->dtype, &opts, &dtensor));
    return dtensor;
}

static trial draw_trial(uint64_t seed) {
    trial t = {.seed = hash_of(seed, (uint64_t)test_size())};
    t.dtype = (tess_dtype)(TESS_F32 + below(&t, TESS_BOOL));
    t.shape.ndim = below(&t, 12) == 0 ? 0 : 1 + below(&t, 4);
    for (int d = 0; d < t.shape.ndim; d++) {
        t.shape.dims[d] = below(&t, 30) == 0 ? 0 : 1 + below(&t, t.shape.ndim > 2 ? 6 : 14);
    }
    return t;
}

static void describe_failure(const trial *t, const tess_dtensor *from, const tess_dtensor *to) {
    char *before = NULL, *after = NULL;
    if (tess_dtensor_draw(from, &before) == TESS_OK && tess_dtensor_draw(to, &after) == TESS_OK) {
        EXPECT_THAT(false, "with seed %" PRIu64 ", from\n%sto\n%s", t->seed, before, after);
    }
    free(before);
    free(after);
}

static int64_t received_bytes(void) {
    int64_t bytes = 0;
    for (const tess_group *group = test_context()->groups; group; group = group->next) {
        bytes += tess_group_received_bytes(group);
    }
    return bytes;
}

/* Plans and runs the move, over a target that starts as garbage. Returns the bytes received. */
static int64_t move(const tess_dtensor *from, tess_dtensor *to) {
    const size_t bytes = (size_t)local_numel(to) * tess_dtype_bytes(tess_dtensor_local(to)->dtype);
    EXPECT_OK(tess_op_upload(test_stream(), tess_dtensor_local(to)->data,
                             memset(test_host(bytes), 0x5A, bytes), bytes));
    tess_redistribution *plan = NULL;
    ALL_OK(tess_redistribution_create(from, to, &plan));
    const int64_t before = received_bytes();
    EXPECT_OK(tess_redistribution_run(plan, test_stream(), from, to));
    tess_redistribution_release(&plan);
    return received_bytes() - before;
}

/* Arbitrary bits, NaNs included, for the elements at these global indices, or for all of them. */
static uint8_t *bit_patterns(const trial *t, const int64_t *indices, int64_t count) {
    const size_t width = tess_dtype_bytes(t->dtype);
    uint8_t *bytes = test_host((size_t)count * width);
    for (int64_t i = 0; i < count; i++) {
        const uint64_t bits = hash_of(t->seed, (uint64_t)(indices ? indices[i] : i));
        memcpy(bytes + (size_t)i * width, &bits, width);
        if (t->dtype == TESS_BOOL) bytes[i] &= 1U;
    }
    return bytes;
}

static bool holds_patterns(const trial *t, const tess_tensor *tensor, const int64_t *indices) {
    const int64_t numel = tess_shape_numel(&tensor->shape);
    const size_t bytes = (size_t)numel * tess_dtype_bytes(t->dtype);
    return memcmp(test_to_host(tensor->data, bytes), bit_patterns(t, indices, numel), bytes) == 0;
}

static int64_t lacking_numel(const trial *t, const tess_dtensor *from, const tess_dtensor *to) {
    bool *held = test_host((size_t)tess_shape_numel(&t->shape));
    const int64_t *had = global_indices(from), *wanted = global_indices(to);
    for (int64_t i = 0; i < local_numel(from); i++) held[had[i]] = true;
    int64_t lacking = 0;
    for (int64_t i = 0; i < local_numel(to); i++) lacking += !held[wanted[i]];
    return lacking;
}

static bool moves_bits(trial *t, tess_dtensor *from, tess_dtensor *to) {
    const int64_t numel = tess_shape_numel(&t->shape), width = (int64_t)tess_dtype_bytes(t->dtype);
    tess_tensor whole = {bit_patterns(t, NULL, numel), t->dtype, TESS_MEMORY_HOST, t->shape};
    ALL_OK(tess_dtensor_distribute(from, (int32_t)below(t, test_size() + 1) - 1, &whole));
    bool good = EXPECT(holds_patterns(t, tess_dtensor_local(from), global_indices(from)));

    const int64_t received = move(from, to);
    good &= EXPECT(holds_patterns(t, tess_dtensor_local(to), global_indices(to)));
    good &= EXPECT(received == lacking_numel(t, from, to) * width);

    const int32_t root = (int32_t)below(t, test_size() + 1) - 1;
    const bool gets =
        root == TESS_EVERY_RANK || root == tess_group_rank(tess_mesh_group(tess_dtensor_mesh(to)));
    whole.data = test_host((size_t)(numel * width));
    EXPECT_OK(tess_dtensor_full_tensor(to, root, gets ? &whole : NULL));
    return good & EXPECT(!gets || holds_patterns(t, &whole, NULL));
}

/* Which partial value of the pending reductions the rank at `position` holds. The first axis runs
 * fastest.
 */
static int64_t partial_number(const tess_dtensor *dtensor, int64_t position) {
    const tess_shape *grid = tess_mesh_shape(tess_dtensor_mesh(dtensor));
    int64_t number = 0;
    for (int64_t axis = grid->ndim - 1; axis >= 0; axis--) {
        if (tess_dtensor_layout(dtensor)->placements[axis].kind == TESS_PLACE_PARTIAL) {
            number = number * grid->dims[axis] + position % grid->dims[axis];
        }
        position /= grid->dims[axis];
    }
    return number;
}

/* Reduces one element's partial values along each Partial axis in turn. */
static double fold(const tess_dtensor *dtensor, double *partials) {
    const tess_shape *grid = tess_mesh_shape(tess_dtensor_mesh(dtensor));
    for (int axis = 0; axis < grid->ndim; axis++) {
        const tess_placement *placement = &tess_dtensor_layout(dtensor)->placements[axis];
        const int64_t ways = placement->kind == TESS_PLACE_PARTIAL ? grid->dims[axis] : 1;
        for (int64_t i = 0; i < test_size() / ways; i++) {
            double value = partials[i * ways];
            for (int64_t k = 1; k < ways; k++) {
                const double next = partials[i * ways + k];
                if (placement->op == TESS_MAX) value = fmax(value, next);
                if (placement->op == TESS_MIN) value = fmin(value, next);
                if (placement->op == TESS_SUM || placement->op == TESS_AVG) value += next;
            }
            partials[i] = placement->op == TESS_AVG ? value / (double)ways : value;
        }
    }
    return partials[0];
}

/* Multiples of the rank count, small enough that every sum and average is exact in the dtype. */
static double partial_value(const trial *t, int64_t index, int64_t number) {
    const uint64_t bits = hash_of(hash_of(t->seed, (uint64_t)index), (uint64_t)number);
    if (t->dtype == TESS_BOOL) return (double)(bits % 2);
    const int64_t range = tess_dtype_bytes(t->dtype) >= 4 ? 1000 : 4;
    const int64_t lowest = t->dtype >= TESS_U8 ? 0 : -range / 2;
    return (double)((lowest + (int64_t)(bits % (uint64_t)range)) * test_size());
}

/* Every mesh position's copy of the global tensor, with infinity for what it does not hold. */
static double *collect_partials(const tess_dtensor *dtensor, int64_t numel) {
    const size_t bytes = (size_t)numel * sizeof(double);
    double *mine = test_host(bytes), *all = test_host(bytes * (size_t)test_size());
    const double *local = read_values(tess_dtensor_local(dtensor));
    const int64_t *indices = global_indices(dtensor);
    for (int64_t i = 0; i < numel; i++) mine[i] = INFINITY;
    for (int64_t i = 0; i < local_numel(dtensor); i++) mine[indices[i]] = local[i];
    tess_group *group = tess_mesh_group(tess_dtensor_mesh(dtensor));
    EXPECT_OK(tess_group_host_all_gather(group, mine, all, bytes));
    return all;
}

static bool keeps_value(trial *t, tess_dtensor *from, tess_dtensor *to) {
    const int64_t mine =
        partial_number(from, tess_group_rank(tess_mesh_group(tess_dtensor_mesh(from))));
    const int64_t *indices = global_indices(from), numel = tess_shape_numel(&t->shape);
    double *local = test_host((size_t)local_numel(from) * sizeof *local);
    for (int64_t i = 0; i < local_numel(from); i++) local[i] = partial_value(t, indices[i], mine);
    write_values(tess_dtensor_local(from), local);
    move(from, to);
    expect_values(tess_dtensor_local(from), (values){local, local_numel(from)});

    const double *all = collect_partials(to, numel);
    for (int64_t index = 0; index < numel; index++) {
        double before[MAX_RANKS] = {0}, after[MAX_RANKS] = {0};
        bool seen[MAX_RANKS] = {false}, replicas_agree = true;
        for (int64_t rank = 0; rank < test_size(); rank++) {
            before[rank] = partial_value(t, index, rank);
            const double partial = all[rank * numel + index];
            const int64_t number = partial_number(to, rank);
            if (isinf(partial)) continue;
            replicas_agree &= !seen[number] || after[number] == partial;
            seen[number] = true;
            after[number] = partial;
        }
        if (!EXPECT(replicas_agree) || !EXPECT_NEAR(fold(to, after), fold(from, before), 0)) {
            return false;
        }
    }
    return true;
}

/* The stand-in and the delayed streams are slower, and take a fraction of the trials. */
static uint64_t trial_count(void) {
    const bool plain = test_device() == TESS_DEVICE_CPU &&
                       test_context()->opts.stream_mode != TESS_STREAMS_DELAYED;
    return plain ? 1000 : 100;
}

static void run_trials(bool partial) {
    mesh_list meshes = make_meshes();
    const int64_t stage_bytes = test_context()->stage_bytes;
    for (uint64_t seed = 0; seed < trial_count(); seed++) {
        trial t = draw_trial(2 * seed + partial);
        if (partial && (t.dtype == TESS_F8_E4M3 || t.dtype == TESS_F8_E5M2)) t.dtype = TESS_F32;
        /* Some tensors count as large, and move in up to five stages. */
        const int64_t bytes = tess_shape_numel(&t.shape) * (int64_t)tess_dtype_bytes(t.dtype);
        test_context()->stage_bytes = below(&t, 3) ? stage_bytes : 1 + bytes / (2 + below(&t, 4));
        tess_mesh *source = meshes.items[below(&t, meshes.count)];
        tess_mesh *target = below(&t, 3) ? source : meshes.items[below(&t, meshes.count)];
        tess_dtensor *from = draw_dtensor(&t, source, partial);
        tess_dtensor *to = draw_dtensor(&t, target, partial && below(&t, 2));
        if (!(partial ? keeps_value : moves_bits)(&t, from, to)) describe_failure(&t, from, to);
        tess_dtensor_release(&from);
        tess_dtensor_release(&to);
    }
    test_context()->stage_bytes = stage_bytes;
    for (int i = 0; i < meshes.count; i++) tess_mesh_release(&meshes.items[i]);
}

static void moves_every_bit_and_receives_only_what_is_lacking(void **state) {
    run_trials(false);
}

static void keeps_the_value_through_partial_layouts(void **state) {
    run_trials(true);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(moves_every_bit_and_receives_only_what_is_lacking),
        RANK_TEST(keeps_the_value_through_partial_layouts),
    };
    return RUN_RANK_TESTS(tests);
}
