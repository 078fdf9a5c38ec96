/* Fails each allocation of one rank in turn, while a program sets up DTensors and a TP model. */
#include "tests/dtensor/support.h"

#include <dlpack/dlpack.h>
#include <stdlib.h>
#include <tessera/dlpack.h>
#include <tessera/tp.h>

static int64_t countdown = -1; /* allocations until the one that fails */

static bool fails_now(void) {
    return countdown >= 0 && countdown-- == 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap chooses these names
void *__real_calloc(size_t count, size_t bytes);
void *__wrap_calloc(size_t count, size_t bytes);
void *__real_realloc(void *pointer, size_t bytes);
void *__wrap_realloc(void *pointer, size_t bytes);
tess_status __real_tess_memory_alloc(tess_context *, tess_memory, size_t, void **);
tess_status __wrap_tess_memory_alloc(tess_context *context, tess_memory memory, size_t bytes,
                                     void **out);

void *__wrap_calloc(size_t count, size_t bytes) {
    return fails_now() ? NULL : __real_calloc(count, bytes);
}

void *__wrap_realloc(void *pointer, size_t bytes) {
    return fails_now() ? NULL : __real_realloc(pointer, bytes);
}

tess_status __wrap_tess_memory_alloc(tess_context *context, tess_memory memory, size_t bytes,
                                     void **out) {
    *out = NULL;
    if (fails_now()) return TESS_FAIL(TESS_ERR_MEMORY, "out of device memory");
    return __real_tess_memory_alloc(context, memory, bytes, out);
}
// NOLINTEND(bugprone-reserved-identifier)

/* The outcome of a local call, on all ranks. */
static tess_status shared(tess_status status) {
    return tess_group_agree(tess_context_group(test_context()), status);
}

static tess_status use_dtensors(tess_mesh *mesh) {
    const tess_part parts[] = {{"q", 3}, {"k", 2, 0, 1, true}};
    const tess_layout partial = {TESS_SHAPE(5, 3), {TESS_PARTIAL(TESS_SUM), TESS_SHARD(1)}};
    const tess_layout fused = {partial.shape, {TESS_SHARD(1), TESS_SHARD_PARTS}, parts, 2};
    float data[15] = {0};
    const tess_tensor whole = {data, TESS_F32, TESS_MEMORY_HOST, partial.shape};

    tess_status status = TESS_OK;
    tess_dtensor *from = NULL, *to = NULL;
    tess_group *group = NULL;
    DLManagedTensor *managed = NULL;
    char *text = NULL;
    TESS_TRY_GOTO(tess_dtensor_create(mesh, &partial, TESS_F32, NULL, &from));
    TESS_TRY_GOTO(tess_dtensor_distribute(from, 1, &whole));
    TESS_TRY_GOTO(tess_dtensor_redistribute(from, NULL, &fused, &to));
    TESS_TRY_GOTO(tess_dtensor_full_tensor(to, TESS_EVERY_RANK, &whole));
    TESS_TRY_GOTO(tess_dtensor_replica_group(to, 1, &group));
    TESS_TRY_GOTO(shared(tess_dtensor_draw(to, &text)));
    TESS_TRY_GOTO(shared(tess_dtensor_to_dlpack(to, &managed)));
cleanup:
    if (managed) managed->deleter(managed);
    free(text);
    tess_dtensor_release(&from);
    tess_dtensor_release(&to);
    return status;
}

static tess_status set_up_tp(tess_mesh *mesh) {
    const tess_part parts[] = {{"gate", 3}, {"up", 3}};
    const tess_tp_rule rules[] = {{"head", TESS_TP_VOCABULARY}, {"mlp", TESS_TP_COLUMN, 2, parts}};
    const tess_tp_param params[] = {{"head.weight", TESS_SHAPE(5, 2)},
                                    {"mlp.weight", TESS_SHAPE(6, 2)}};
    const tess_tp_opts opts =
        TESS_TP_OPTS(.sequence_parallel = true, .max_tokens = 4, .max_width = 2);
    tess_tp_loss_opts loss_opts = TESS_TP_LOSS_OPTS(.grad_scale = 2);

    tess_status status = TESS_OK;
    tess_tp *tp = NULL;
    tess_tp_plan *plan = NULL;
    tess_dtensor *head = NULL;
    tess_tp_loss *loss = NULL;
    TESS_TRY_GOTO(tess_mesh_axis_group(mesh, "dp", &loss_opts.data_group));
    TESS_TRY_GOTO(tess_tp_create(mesh, "tp", &opts, &tp));
    TESS_TRY_GOTO(shared(tess_tp_plan_create(rules, 2, params, 2, &plan)));
    TESS_TRY_GOTO(shared(tess_tp_plan_dtensor(plan, 0, tp, TESS_F32, &head)));
    TESS_TRY_GOTO(tess_tp_loss_create(tp, head, TESS_IGNORE_INDEX, &loss_opts, &loss));
cleanup:
    tess_tp_loss_release(&loss);
    tess_dtensor_release(&head);
    tess_tp_plan_release(&plan);
    tess_tp_release(&tp);
    return status;
}

static void fail_each_allocation(tess_status (*program)(tess_mesh *)) {
    tess_mesh *mesh = test_mesh(2, 2);
    ALL_OK(program(mesh)); /* the context keeps the groups and buffers that this makes */
    const tess_stats before = current_stats();
    int64_t turn = 0;
    for (double injected = 1; injected > 0; turn++) {
        countdown = test_rank() == 1 ? turn : -1;
        const tess_status status = program(mesh);
        injected = test_rank() == 1 && countdown < 0;
        countdown = -1;
        ALL_OK(tess_group_host_all_reduce(tess_mesh_group(mesh), &injected, 1, TESS_MAX));
        ALL_TRUE(status == (injected > 0 ? TESS_ERR_MEMORY : TESS_OK));
        EXPECT(current_stats().device_bytes == before.device_bytes);
        EXPECT(current_stats().host_bytes == before.host_bytes);
    }
    EXPECT(turn > 20);
}

static void dtensor_calls_fail_on_every_rank_without_leaks(void **state) {
    fail_each_allocation(use_dtensors);
}

static void tp_set_up_fails_on_every_rank_without_leaks(void **state) {
    fail_each_allocation(set_up_tp);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        RANK_TEST(dtensor_calls_fail_on_every_rank_without_leaks),
        RANK_TEST(tp_set_up_fails_on_every_rank_without_leaks),
    };
    return RUN_RANK_TESTS(tests);
}
