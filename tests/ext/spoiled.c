/* tess_ext_check on the int4 example and on one with statistics, sound and with one fault each. */
#include "tests/ext/wire.h"

static const tess_ext_hooks *sound;

static tess_status forget_a_name(void *self, tess_ext_form *form) {
    const tess_status status = sound->describe(self, form);
    form->wires[1].name = NULL;
    return status;
}

static tess_status differ_by_rank(void *self, tess_ext_form *form) {
    const tess_status status = sound->describe(self, form);
    if (test_rank() == 1) form->wires[1].name = "steps";
    return status;
}

static tess_status skip_the_last_block(void *self, const tess_ext_call *call,
                                       const tess_ext_blocks *blocks) {
    tess_ext_blocks fewer = *blocks;
    fewer.count--;
    return sound->pre_gather(self, call, &fewer);
}

static tess_status write_one_more(void *self, const tess_ext_call *call,
                                  const tess_ext_blocks *blocks) {
    EXPECT_OK(tess_op_fill(call->stream, blocks->wires[1], TESS_F32, blocks->count + 1, 1));
    return sound->pre_gather(self, call, blocks);
}

static tess_status scale_in_place(void *self, const tess_ext_call *call,
                                  const tess_ext_blocks *blocks) {
    EXPECT_OK(tess_op_cast(call->stream, blocks->values, TESS_F32, blocks->values, TESS_F32, 1, 2));
    return sound->pre_gather(self, call, blocks);
}

static tess_status share_the_first_scale(void *self, const tess_ext_call *call,
                                         const tess_ext_blocks *blocks) {
    float *scales = blocks->wires[1];
    EXPECT_OK(sound->pre_gather(self, call, blocks));
    return tess_op_copy(call->stream, scales + 1, scales, sizeof *scales);
}

static tess_status take_scratch(void *self, const tess_ext_call *call,
                                const tess_ext_blocks *blocks) {
    void *scratch = NULL;
    EXPECT_OK(tess_memory_alloc(test_context(), TESS_MEMORY_DEVICE, 64, &scratch));
    tess_memory_free(test_context(), scratch);
    return sound->post_gather(self, call, blocks);
}

static tess_status assume_f32(void *self, const tess_ext_call *call,
                              const tess_ext_blocks *blocks) {
    tess_ext_blocks wide = *blocks;
    wide.dtype = TESS_F32;
    return sound->post_gather(self, call, &wide);
}

static tess_status flip_signs(void *self, const tess_ext_call *call,
                              const tess_ext_blocks *blocks) {
    EXPECT_OK(sound->post_gather(self, call, blocks));
    return tess_op_cast(call->stream, blocks->values, blocks->dtype, blocks->values, blocks->dtype,
                        blocks->count * call->form->block_numel, -1);
}

static tess_status count_blocks(void *self, const tess_ext_call *call,
                                const tess_ext_blocks *blocks) {
    return tess_op_fill(call->stream, call->statistics, TESS_F32, 1, (double)blocks->count);
}

static tess_status make_dtensor(void *mesh, const tess_shape *shape, void **param) {
    const tess_layout layout = {*shape, {TESS_REPLICATE, TESS_SHARD(1)}};
    return tess_dtensor_create_meta(mesh, &layout, TESS_F32, NULL, (tess_dtensor **)param);
}

static void release_dtensor(void *mesh, void *param) {
    tess_dtensor_release((tess_dtensor **)&param);
}

static void expect_verdict(tess_extension *inner, tess_ext_hooks hooks, const char *text) {
    const int64_t tp = test_size() % 2 == 0 ? 2 : 1;
    tess_mesh *mesh = test_mesh(test_size() / tp, tp);
    const tess_ext_samples samples =
        TESS_EXT_SAMPLES(.make = make_dtensor, .release = release_dtensor, .user = mesh);
    tess_extension *extension = NULL;
    hooks.struct_size = sizeof hooks;
    hooks.inner = inner;
    sound = tess_extension_hooks(inner);
    ALL_OK(tess_extension_create(&hooks, &extension));
    if (text)
        EXPECT_ERROR(tess_ext_check(extension, mesh, "dp", &samples), TESS_ERR_MISMATCH, text);
    else
        EXPECT_OK(tess_ext_check(extension, mesh, "dp", &samples));
    tess_extension_release(&extension);
}

void the_check_names_each_broken_rule_of_the_gather(void **state) {
    const struct {
        tess_ext_hooks hooks;
        const char *text;
    } cases[] = {
        {{.name = "sound"}, NULL},
        {{.describe = forget_a_name}, "describe breaks the rule \"valid form\""},
        {{.describe = differ_by_rank},
         test_size() > 1 ? "describe breaks the rule \"ranks agree\"" : NULL},
        {{.pre_gather = skip_the_last_block}, "pre_gather breaks the rule \"writes all of its"},
        {{.pre_gather = write_one_more}, "pre_gather breaks the rule \"stays in bounds\""},
        {{.pre_gather = scale_in_place}, "pre_gather breaks the rule \"leaves its input alone\""},
        {{.pre_gather = share_the_first_scale}, "pre_gather breaks the rule \"blocks are indep"},
        {{.post_gather = take_scratch}, "post_gather breaks the rule \"allocates nothing\""},
        {{.post_gather = assume_f32}, "bf16: post_gather breaks the rule \"stays in bounds\""},
        {{.post_gather = flip_signs}, "post_gather breaks the rule \"round trip\""}};
    tess_extension *inner = NULL;
    ALL_OK(tess_extension_init(NULL, &inner));
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++)
        expect_verdict(inner, cases[i].hooks, cases[i].text);
    tess_extension_release(&inner);

    const tess_ext_hooks scaled = scaled_hooks();
    ALL_OK(tess_extension_create(&scaled, &inner));
    expect_verdict(inner, (tess_ext_hooks){0}, NULL);
    expect_verdict(inner, (tess_ext_hooks){.statistics = count_blocks},
                   "statistics breaks the rule \"shards combine by maximum\"");
    tess_extension_release(&inner);
}

static void count_destruction(void *self) {
    ++*(int *)self;
}

void wrappers_take_over_or_respect_the_inner_self(void **state) {
    int destroyed = 0, other = 0;
    tess_extension *inner = NULL, *wrapper = NULL;
    tess_ext_hooks hooks =
        TESS_EXT_HOOKS(.self = &destroyed, .describe = forget_a_name, .destroy = count_destruction);
    ALL_OK(tess_extension_create(&hooks, &inner));
    hooks = (tess_ext_hooks)TESS_EXT_HOOKS(.self = &other, .inner = inner);
    ALL_ERROR(tess_extension_create(&hooks, &wrapper), TESS_ERR_ARGUMENT,
              "describe of the wrapped");
    hooks.self = NULL;
    ALL_OK(tess_extension_create(&hooks, &wrapper));
    tess_extension_release(&inner);
    EXPECT(tess_extension_hooks(wrapper)->self == &destroyed && destroyed == 0);
    tess_extension_release(&wrapper);
    EXPECT(destroyed == 1);
}

#undef tess_extension_hooks
const tess_ext_hooks *tess_extension_hooks(const tess_extension *extension);

void programs_built_before_the_gather_slots_work_as_they_did(void **state) {
    /* Such a program copies the vtable, size and all, into its own shorter one. */
    EXPECT(tess_extension_hooks(tess_extension_dtensor())->struct_size ==
           offsetof(tess_ext_hooks, inner));
    tess_tensor weight = {NULL, TESS_BF16, TESS_MEMORY_DEVICE, TESS_SHAPE(8)};
    const tess_param_spec spec = {offsetof(tess_param_spec, extension), "w", &weight,
                                  TESS_PARAM_FROZEN};
    tess_fsdp *fsdp = NULL;
    tess_unit *unit = NULL;
    ALL_OK(tess_fsdp_create(test_mesh(test_size(), 1), "dp", NULL, &fsdp));
    ALL_OK(tess_fsdp_add_unit(fsdp, "u", &spec, 1, NULL, &unit));
    EXPECT(tess_param_shard(tess_unit_param(unit, 0))->dtype == TESS_F32);
    tess_fsdp_release(&fsdp);
}
