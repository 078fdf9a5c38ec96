/* Fails each allocation of a root's life in turn. */
#include "tests/shard/support.h"
#include "tests/support/allocation_faults.h"

typedef struct setting {
    tess_mesh *mesh;
    tess_fsdp_opts opts;
    tess_param_spec params[3];
} setting;

static tess_status build(const setting *given, tess_fsdp **fsdp) {
    const tess_param_spec tie = TESS_PARAM_SPEC(.name = "again", .tied_to = "matrix");
    tess_unit *first = NULL;
    TESS_TRY(tess_fsdp_create(given->mesh, "dp", &given->opts, fsdp));
    TESS_TRY(tess_fsdp_add_unit(*fsdp, "first", given->params, 2, NULL, &first));
    TESS_TRY(tess_fsdp_add_unit(*fsdp, "second", given->params + 2, 1, NULL, NULL));
    TESS_TRY(tess_fsdp_add_unit(*fsdp, "third", &tie, 1,
                                &(tess_unit_opts)TESS_UNIT_OPTS(.parent = first), NULL));
    return tess_fsdp_prepare(*fsdp);
}

static tess_status live(void *user) {
    tess_fsdp *fsdp = NULL;
    tess_optim *optim = NULL;
    tess_summons *summons = NULL;
    const tess_optim_group groups[] = {
        TESS_OPTIM_GROUP(.pattern = "matrix", .algorithm = TESS_MUON), TESS_OPTIM_GROUP(.lr = 1)};
    tess_status status = TESS_OK;
    TESS_TRY_GOTO(build(user, &fsdp));
    TESS_TRY_GOTO(tess_optim_create(fsdp, groups, 2, NULL, &optim));
    TESS_TRY_GOTO(tess_fsdp_summon(
        fsdp, NULL, &(tess_summon_opts)TESS_SUMMON_OPTS(.offload_to_cpu = true), &summons));
    TESS_TRY_GOTO(tess_summons_end(&summons));

    /* These settings were not planned for, so the phases allocate. */
    tess_unit *second = tess_fsdp_unit(fsdp, 1);
    TESS_TRY_GOTO(tess_fsdp_set_reshard_after_backward(fsdp, NULL, false));
    TESS_TRY_GOTO(tess_fsdp_set_grad_sync(fsdp, NULL, TESS_SYNC_NONE));
    TESS_TRY_GOTO(tess_unit_pre_forward(second));
    TESS_TRY_GOTO(tess_unit_post_forward(second));
    status = tess_unit_pre_backward(second);
cleanup:
    finish(&optim, &fsdp);
    return status;
}

static void every_failed_allocation_is_an_error_on_all_ranks(void **state) {
    FOR_EACH_STORAGE(storage) {
        setting given = {
            all_ranks(),
            TESS_FSDP_OPTS(.storage = storage, .param_dtype = TESS_BF16, .reduce_dtype = TESS_BF16,
                           .offload = storage == TESS_STORAGE_FLAT ? TESS_OFFLOAD_PINNED : 0),
            {plain_param("matrix", SHAPE(2, 3), count_up(6)),
             plain_param("buffer", SHAPE(2), count_up(2)), plain_param("vector", SHAPE(3), NULL)}};
        given.params[0].shard_dim = 1;
        given.params[1].kind = TESS_PARAM_BUFFER;
        fail_each_allocation(live, &given);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {RANK_TEST(every_failed_allocation_is_an_error_on_all_ranks)};
    return RUN_RANK_TESTS(tests);
}
