/* tess_ext_check on sound extensions, and on the Megatron example with one hook broken at a time.
 */
#include "examples/extensions/megatron.h"
#include "examples/extensions/zorder.h"
#include "tests/ext/suite.h"

#include <string.h>

static tess_status make_tensor(void *user, const tess_shape *shape, void **param) {
    *(tess_tensor *)user = (tess_tensor){NULL, TESS_F32, TESS_MEMORY_DEVICE, *shape};
    *param = user;
    return TESS_OK;
}

/* A tess_tensor and a zorder_matrix both start with their data. */
static void *first_field(void *user, void *view) {
    return *(void **)view;
}

typedef struct dtensor_recipe {
    tess_mesh *mesh;
    tess_placement placement;
} dtensor_recipe;

static tess_status make_dtensor(void *user, const tess_shape *shape, void **param) {
    const dtensor_recipe *recipe = user;
    const tess_part parts[] = {{"q", 4 * shape->dims[0], 1, 2, 0}, {"k", 2, 1, 2, 1}};
    tess_layout layout = {*shape, {TESS_REPLICATE, recipe->placement}};
    if (recipe->placement.kind == TESS_PLACE_SHARD_PARTS) {
        layout.shape.dims[0] = parts[0].size + parts[1].size;
        layout.parts = parts;
        layout.part_count = 2;
    }
    return tess_dtensor_create_meta(recipe->mesh, &layout, TESS_F32, NULL, (tess_dtensor **)param);
}

static void release_dtensor(void *user, void *param) {
    tess_dtensor_release((tess_dtensor **)&param);
}

static void *dtensor_data(void *user, void *view) {
    return tess_dtensor_local(view)->data;
}

void the_built_in_extensions_conform(void **state) {
    const tess_placement placements[] = {TESS_REPLICATE, TESS_SHARD(0), TESS_SHARD(1),
                                         TESS_SHARD_PARTS};
    for (int64_t tp = 1; tp <= test_size(); tp++) {
        if (test_size() % tp != 0) continue;
        tess_tensor tensor;
        dtensor_recipe recipe = {test_mesh(test_size() / tp, tp)};
        const tess_ext_samples plain =
            TESS_EXT_SAMPLES(.make = make_tensor, .view_data = first_field, .user = &tensor);
        const tess_ext_samples dtensors =
            TESS_EXT_SAMPLES(.make = make_dtensor, .release = release_dtensor,
                             .view_data = dtensor_data, .user = &recipe);
        ALL_OK(tess_ext_check(tess_extension_plain(), recipe.mesh, "dp", &plain));
        for (int i = 0; i < 4; i++) {
            recipe.placement = placements[i];
            ALL_OK(tess_ext_check(tess_extension_dtensor(), recipe.mesh, "dp", &dtensors));
        }
        ALL_ERROR(tess_ext_check(tess_extension_plain(), recipe.mesh, "pp", &plain),
                  TESS_ERR_NOT_FOUND, "pp");
    }
}

static tess_status make_matrix(void *user, const tess_shape *shape, void **param) {
    *(zorder_matrix *)user = (zorder_matrix){NULL, shape->dims[0], shape->dims[1]};
    *param = user;
    return TESS_OK;
}

void the_example_extensions_conform(void **state) {
    tess_mesh *mesh = square_mesh();
    const tess_ext_samples weights = megatron_samples(mesh);
    tess_extension *extension = NULL;
    ALL_OK(megatron_extension_create(&extension));
    EXPECT_OK(tess_ext_check(extension, mesh, "dp", &weights));
    tess_extension_release(&extension);
    if (test_device() != TESS_DEVICE_CPU) return;

    zorder_matrix matrix;
    const tess_ext_samples matrices =
        TESS_EXT_SAMPLES(.make = make_matrix, .view_data = first_field, .user = &matrix);
    mesh = test_mesh(test_size(), 1);
    ALL_OK(tess_extension_load(ZORDER_LIBRARY, NULL, &extension));
    EXPECT_OK(tess_ext_check(extension, mesh, "dp", &matrices));

    /* Opaque storage gives the check no boxes to compare with, so only the round trip can tell. */
    tess_ext_hooks hooks = *tess_extension_hooks(extension);
    tess_extension *broken = NULL;
    hooks.pre_load_state_dict_transform = NULL;
    ALL_OK(tess_extension_create(&hooks, &broken));
    EXPECT_ERROR(tess_ext_check(broken, mesh, "dp", &matrices), TESS_ERR_MISMATCH,
                 "an opaque layout needs this hook");
    tess_extension_release(&broken);
    tess_extension_release(&extension);
}

static const tess_ext_hooks *sound;

/* Every rank claims the first rows, as if there were no tensor parallelism. */
static tess_status forget_the_offset(void *self, const tess_ext_call *call, void *param,
                                     tess_tensor *local, void **note) {
    const megatron_weight *weight = param;
    const tess_box box = tess_box_whole(&weight->local.shape);
    const tess_ext_layout layout =
        TESS_EXT_LAYOUT(.shape = TESS_SHAPE(weight->full_size, box.size[1]), .boxes = &box,
                        .box_count = 1);
    *local = weight->local;
    return tess_ext_set_layout(call, &layout);
}

/* The global shape is guessed from the local one. */
static tess_status assume_even_splits(void *self, const tess_ext_call *call, void *param,
                                      tess_tensor *local, void **note) {
    megatron_weight weight = *(const megatron_weight *)param;
    weight.full_size = 2 * weight.local.shape.dims[0];
    return sound->pre_flatten_transform(self, call, &weight, local, note);
}

static tess_status share_one_view(void *self, const tess_ext_call *call, tess_view_kind kind,
                                  tess_tensor *local, void **param) {
    return sound->post_unflatten_transform(self, call, TESS_VIEW_PARAM, local, param);
}

/* The context frees what these two leave behind. */
static tess_status allocate_each_view(void *self, const tess_ext_call *call, tess_view_kind kind,
                                      tess_tensor *local, void **param) {
    void *memory = NULL;
    EXPECT_OK(tess_memory_alloc(test_context(), TESS_MEMORY_HOST, 64, &memory));
    return sound->post_unflatten_transform(self, call, kind, local, param);
}

static tess_status keep_more_than_the_note(void *self, const tess_ext_call *call, void *param,
                                           tess_tensor *local, void **note) {
    void *memory = NULL;
    EXPECT_OK(tess_memory_alloc(test_context(), TESS_MEMORY_HOST, 64, &memory));
    return sound->pre_flatten_transform(self, call, param, local, note);
}

static tess_status drop_the_remainder(void *self, const tess_ext_call *call, void *param,
                                      const tess_tensor *local) {
    tess_tensor shorter = *local;
    shorter.shape.dims[0] -= local->shape.dims[0] % tess_group_size(call->group);
    return sound->chunk_tensor(self, call, param, &shorter);
}

static tess_status refuse_empty_shards(void *self, const tess_ext_call *call, void *param,
                                       const tess_tensor *local) {
    if (call->layout->box_count == 0) return tess_error_set(TESS_ERR_ARGUMENT, "no local shard");
    return sound->chunk_tensor(self, call, param, local);
}

static tess_status load_nothing(void *self, const tess_ext_call *call,
                                const tess_sharded_tensor *shards, const tess_tensor *local) {
    return TESS_OK;
}

static tess_status leave_the_dtensor_empty(void *self, const tess_ext_call *call, void *param,
                                           const tess_tensor *local, tess_dtensor **chunk) {
    const tess_layout layout = {call->layout->shape, {TESS_SHARD_ORDERED(0, 1), TESS_SHARD(0)}};
    return tess_dtensor_create(call->mesh, &layout, local->dtype, NULL, chunk);
}

static tess_status skip_the_gather(void *self, const tess_ext_call *call, tess_dtensor *chunk,
                                   const tess_tensor *local) {
    return sound->pre_load_state_dict_transform(self, call, tess_dtensor_sharded(chunk), local);
}

/* Checks the Megatron extension with the slots that `broken` has in place of its own, and then
 * under a sound wrapper. */
static void expect_verdict(tess_mesh *mesh, tess_ext_hooks broken, const char *text) {
    const tess_ext_samples samples = megatron_samples(mesh);
    tess_extension *extension = NULL, *wrapper = NULL;
    ALL_OK(megatron_extension_create(&broken.inner));
    sound = tess_extension_hooks(broken.inner);
    broken.struct_size = sizeof broken;
    ALL_OK(tess_extension_create(&broken, &extension));
    ALL_OK(tess_nf4_create(extension, &wrapper));
    EXPECT_ERROR(tess_ext_check(extension, mesh, "dp", &samples), TESS_ERR_MISMATCH, text);
    EXPECT_ERROR(tess_ext_check(wrapper, mesh, "dp", &samples), TESS_ERR_MISMATCH, text);
    if (broken.name) EXPECT(strstr(tess_error_message(), "\"NF4\": wrapped extension \"mine\""));
    tess_extension_release(&extension);
    tess_extension_release(&broken.inner);
    tess_extension_release(&wrapper);
}

void the_check_names_the_hook_and_the_rule(void **state) {
    NEED_RANKS(4);
    const struct {
        tess_ext_hooks hooks;
        const char *text;
    } cases[] = {
        {{.name = "mine", .pre_flatten_transform = forget_the_offset},
         "extension \"mine\": pre_flatten_transform breaks the rule \"coverage\" on the even shape "
         "[8, 4]: element [0, 0] is held 2 times"},
        {{.pre_flatten_transform = assume_even_splits},
         "pre_flatten_transform breaks the rule \"ranks agree\" on the uneven shape"},
        {{.post_unflatten_transform = share_one_view},
         "post_unflatten_transform breaks the rule \"one view of each kind\""},
        {{.post_unflatten_transform = allocate_each_view},
         "post_unflatten_transform breaks the rule \"views are reused\""},
        {{.chunk_tensor = drop_the_remainder},
         "chunk_tensor breaks the rule \"coverage\" on the uneven shape [9, 5]: element [4, 0] is "
         "held 0 times"},
        {{.chunk_tensor = refuse_empty_shards},
         "chunk_tensor breaks the rule \"valid shards\" on the nearly empty shape"},
        {{.pre_load_state_dict_transform = load_nothing},
         "pre_load_state_dict_transform breaks the rule \"round trip\""},
        {{.chunk_dtensor = leave_the_dtensor_empty},
         "chunk_dtensor breaks the rule \"values follow the layout\""},
        {{.all_gather_dtensor = skip_the_gather},
         "all_gather_dtensor breaks the rule \"round trip\""},
        {{.pre_flatten_transform = keep_more_than_the_note},
         "free_note breaks the rule \"no leaked notes\""}};
    tess_mesh *mesh = test_mesh(2, 2);
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        expect_verdict(mesh, cases[i].hooks, cases[i].text);
    }
}

static tess_status give_param_as_note(void *self, const tess_ext_call *call, void *param,
                                      tess_tensor *local, void **note) {
    *local = *(tess_tensor *)param;
    *note = param;
    return TESS_OK;
}

void the_check_sees_notes_that_nobody_frees(void **state) {
    tess_tensor tensor;
    const tess_ext_samples samples = TESS_EXT_SAMPLES(.make = make_tensor, .user = &tensor);
    const tess_ext_hooks hooks = TESS_EXT_HOOKS(.pre_flatten_transform = give_param_as_note);
    tess_extension *extension = NULL;
    tess_mesh *mesh = square_mesh();
    ALL_OK(tess_extension_create(&hooks, &extension));
    EXPECT_ERROR(tess_ext_check(extension, mesh, "dp", &samples), TESS_ERR_MISMATCH,
                 "gives a note, but the slot is NULL");
    tess_extension_release(&extension);
}
