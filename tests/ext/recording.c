/* When FSDP calls each hook, shown by an extension that logs and then defers to the DTensor one.
 *
 * The log has a letter for each call, followed by the parameter's one-letter name:
 *   F pre_flatten_transform   P, G, S post_unflatten_transform for a parameter, gradient or state
 *   T chunk_tensor            L pre_load_state_dict_transform
 *   D chunk_dtensor           A all_gather_dtensor             N free_note      X destroy */
#include "tests/ext/suite.h"

#include <stdio.h>
#include <string.h>

typedef struct recorder {
    char log[256];
    char failing; /* the hook that fails on the last rank */
    const tess_ext_hooks *wrapped;
    tess_mesh *mesh;
    tess_fsdp *fsdp;
    tess_unit *unit;
    tess_optim *optim;
} recorder;

static tess_status record(recorder *r, char hook, const char *name) {
    const size_t length = strlen(r->log);
    (void)snprintf(r->log + length, sizeof r->log - length, "%s%c%s", length ? " " : "", hook,
                   name);
    if (hook != r->failing || test_rank() != test_size() - 1) return TESS_OK;
    return tess_error_set(TESS_ERR_IO, "told to fail");
}

/* Some hooks are collective, so the wrapped one runs even where its wrapper then fails. */
#define DEFER(hook, letter, ...)                                                                   \
    const tess_status status = ((recorder *)self)->wrapped->hook(NULL, call, __VA_ARGS__);         \
    return status == TESS_OK ? record(self, letter, call->name) : status

static tess_status pre_flatten(void *self, const tess_ext_call *call, void *param,
                               tess_tensor *local, void **note) {
    const tess_status status = record(self, 'F', call->name);
    if (status != TESS_OK) return status;
    return ((recorder *)self)->wrapped->pre_flatten_transform(NULL, call, param, local, note);
}

static tess_status post_unflatten(void *self, const tess_ext_call *call, tess_view_kind kind,
                                  tess_tensor *local, void **param) {
    DEFER(post_unflatten_transform, "PGS"[kind], kind, local, param);
}

static tess_status chunk_tensor(void *self, const tess_ext_call *call, void *param,
                                const tess_tensor *local) {
    EXPECT(tess_dtensor_local(param)->data == local->data);
    DEFER(chunk_tensor, 'T', param, local);
}

static tess_status chunk_dtensor(void *self, const tess_ext_call *call, void *param,
                                 const tess_tensor *local, tess_dtensor **chunk) {
    DEFER(chunk_dtensor, 'D', param, local, chunk);
}

static tess_status pre_load(void *self, const tess_ext_call *call,
                            const tess_sharded_tensor *shards, const tess_tensor *local) {
    DEFER(pre_load_state_dict_transform, 'L', shards, local);
}

static tess_status all_gather(void *self, const tess_ext_call *call, tess_dtensor *chunk,
                              const tess_tensor *local) {
    DEFER(all_gather_dtensor, 'A', chunk, local);
}

static void free_note(void *self, void *note) {
    record(self, 'N', "");
    ((recorder *)self)->wrapped->free_note(NULL, note);
}

static void destroy(void *self) {
    record(self, 'X', "");
}

/* Checks the calls since the last check. */
#define EXPECT_CALLS(r, expected)                                                                  \
    do {                                                                                           \
        EXPECT_THAT(strcmp((r)->log, expected) == 0, "the calls were \"%s\"", (r)->log);           \
        (r)->log[0] = 0;                                                                           \
    } while (0)

/* Makes the recorder the context's extension, and starts a root. */
static void start(recorder *r, tess_storage storage) {
    const tess_ext_hooks hooks =
        TESS_EXT_HOOKS(.name = "recorder", .self = r, .pre_flatten_transform = pre_flatten,
                       .post_unflatten_transform = post_unflatten, .chunk_tensor = chunk_tensor,
                       .chunk_dtensor = chunk_dtensor, .pre_load_state_dict_transform = pre_load,
                       .all_gather_dtensor = all_gather, .free_note = free_note,
                       .destroy = destroy);
    tess_extension *extension = NULL;
    *r = (recorder){.wrapped = tess_extension_hooks(tess_extension_dtensor()),
                    .mesh = square_mesh()};
    ALL_OK(tess_extension_create(&hooks, &extension));
    tess_context_set_extension(test_context(), extension);
    tess_extension_release(&extension);
    ALL_OK(tess_fsdp_create(r->mesh, "dp", &(tess_fsdp_opts)TESS_FSDP_OPTS(.storage = storage),
                            &r->fsdp));
}

/* A unit of the trainable "w" and the frozen "f". */
static tess_status add_unit(recorder *r) {
    const tess_layout layout = {TESS_SHAPE(5, 3), {TESS_REPLICATE, TESS_SHARD(0)}};
    tess_dtensor *param = NULL;
    ALL_OK(tess_dtensor_create_meta(r->mesh, &layout, TESS_F32, NULL, &param));
    const tess_param_spec specs[] = {
        TESS_PARAM_SPEC(.name = "w", .param = param),
        TESS_PARAM_SPEC(.name = "f", .param = param, .kind = TESS_PARAM_FROZEN)};
    const tess_status status = tess_fsdp_add_unit(r->fsdp, "unit", specs, 2, NULL, &r->unit);
    tess_dtensor_release(&param);
    return status;
}

static void build(recorder *r, tess_storage storage) {
    const tess_optim_group group = TESS_OPTIM_GROUP(.lr = 0.1);
    start(r, storage);
    ALL_OK(add_unit(r));
    ALL_OK(tess_fsdp_prepare(r->fsdp));
    ALL_OK(tess_optim_create(r->fsdp, &group, 1, NULL, &r->optim));
    EXPECT_CALLS(r, "Fw Ff");
}

static void finish(recorder *r) {
    tess_context_set_extension(test_context(), NULL);
    tess_optim_release(&r->optim);
    tess_fsdp_release(&r->fsdp);
}

void training_calls_only_the_two_flatten_hooks(void **state) {
    static recorder r;
    for (tess_storage storage = TESS_STORAGE_PER_PARAM; storage <= TESS_STORAGE_FLAT; storage++) {
        tess_view view;
        build(&r, storage);
        for (int step = 0; step < 2; step++) {
            ALL_OK(tess_unit_pre_forward(r.unit));
            ALL_OK(tess_param_value(tess_unit_param(r.unit, 1), &view));
            EXPECT(tess_dtensor_local(view.object)->data == view.local.data);
            ALL_OK(tess_unit_post_forward(r.unit));
            ALL_OK(tess_unit_pre_backward(r.unit));
            ALL_OK(tess_param_value(tess_unit_param(r.unit, 0), &view));
            ALL_OK(tess_param_grad_zeroed(tess_unit_param(r.unit, 0), &view));
            EXPECT_ERROR(tess_param_grad(tess_unit_param(r.unit, 1), &view), TESS_ERR_ARGUMENT,
                         "f");
            ALL_OK(tess_unit_post_backward(r.unit));
            ALL_OK(tess_fsdp_end_backward(r.fsdp));
            ALL_OK(tess_optim_step(r.optim));
            EXPECT_CALLS(&r, "Pf Pw Gw");
        }
        finish(&r);
        EXPECT_CALLS(&r, "N N X");
    }
}

void each_kind_of_state_dict_calls_its_own_hooks(void **state) {
    /* Getting the model, getting the optimizer, and setting each. */
    const char *const expected[][4] = {
        [TESS_STATE_LOCAL] = {"", "", "", ""},
        [TESS_STATE_SHARD_LIST] = {"Sw Tw Sf Tf", "Sw Tw Sw Tw", "Sw Tw Lw Sf Tf Lf",
                                   "Sw Tw Lw Sw Tw Lw"},
        [TESS_STATE_DTENSOR] = {"Sw Dw Sf Df", "Sw Dw Sw Dw", "Sw Dw Aw Sf Df Af",
                                "Sw Dw Aw Sw Dw Aw"},
        [TESS_STATE_FULL] = {"", "", "", ""}};
    static recorder r;
    build(&r, TESS_STORAGE_FLAT);
    for (tess_state_kind kind = TESS_STATE_LOCAL; kind <= TESS_STATE_FULL; kind++) {
        tess_state_dict *dict = make_dict(kind);
        ALL_OK(tess_fsdp_get_state_dict(r.fsdp, dict));
        EXPECT_CALLS(&r, expected[kind][0]);
        ALL_OK(tess_optim_get_state_dict(r.optim, dict));
        EXPECT_CALLS(&r, expected[kind][1]);
        ALL_OK(tess_fsdp_set_state_dict(r.fsdp, dict, NULL));
        EXPECT_CALLS(&r, expected[kind][2]);
        ALL_OK(tess_optim_set_state_dict(r.optim, dict, NULL));
        EXPECT_CALLS(&r, expected[kind][3]);
        tess_state_dict_release(&dict);
    }
    finish(&r);
}

void a_hook_that_fails_on_one_rank_fails_on_all(void **state) {
    const struct {
        tess_state_kind kind;
        char hook;
        const char *text;
    } cases[] = {
        {TESS_STATE_DTENSOR, 'S', "post_unflatten_transform of extension \"recorder\" for w"},
        {TESS_STATE_SHARD_LIST, 'T', "chunk_tensor of extension \"recorder\" for w: told to"},
        {TESS_STATE_DTENSOR, 'D', "chunk_dtensor of"},
        {TESS_STATE_SHARD_LIST, 'L', "pre_load_state_dict_transform of"},
        {TESS_STATE_DTENSOR, 'A', "all_gather_dtensor of"}};
    static recorder r;
    start(&r, TESS_STORAGE_DEFAULT);
    r.failing = 'F';
    ALL_ERROR(add_unit(&r), TESS_ERR_IO, "pre_flatten_transform of extension \"recorder\" for w");
    finish(&r);

    build(&r, TESS_STORAGE_DEFAULT);
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        tess_state_dict *dict = make_dict(cases[i].kind);
        r.failing = cases[i].hook;
        tess_status status = tess_fsdp_get_state_dict(r.fsdp, dict);
        EXPECT(tess_state_dict_count(dict) == (status == TESS_OK ? 2 : 0));
        if (status == TESS_OK) status = tess_fsdp_set_state_dict(r.fsdp, dict, NULL);
        ALL_ERROR(status, TESS_ERR_IO, cases[i].text);
        tess_state_dict_release(&dict);
    }
    finish(&r);
}

void a_unit_may_override_the_context_extension(void **state) {
    static recorder r;
    tess_tensor plain = {NULL, TESS_F32, TESS_MEMORY_DEVICE, TESS_SHAPE(4)};
    const tess_param_spec spec = TESS_PARAM_SPEC(.name = "p", .param = &plain);
    const tess_unit_opts opts = TESS_UNIT_OPTS(.extension = tess_extension_plain());
    start(&r, TESS_STORAGE_DEFAULT);
    ALL_OK(tess_fsdp_add_unit(r.fsdp, "plain", &spec, 1, &opts, NULL));
    EXPECT_CALLS(&r, "");
    ALL_OK(add_unit(&r));
    EXPECT_CALLS(&r, "Fw Ff");
    finish(&r);
}
