/* Making, sharing, loading and ending extensions. */
#include "ext/dispatch.h"
#include "tests/ext/suite.h"
#include "tests/support/allocation_faults.h"

#include <dlfcn.h>
#include <string.h>

static void count_call(void *self) {
    ++*(int *)self;
}

void older_and_newer_vtables_are_understood(void **state) {
    int destroyed = 0;
    struct {
        tess_ext_hooks hooks;
        void (*future_hook)(void *);
    } vtable = {TESS_EXT_HOOKS(.self = &destroyed, .destroy = count_call), NULL};
    tess_extension *extension = NULL;

    vtable.hooks.struct_size = offsetof(tess_ext_hooks, destroy);
    ALL_OK(tess_extension_create(&vtable.hooks, &extension));
    EXPECT(tess_extension_hooks(extension)->chunk_tensor ==
           tess_extension_hooks(tess_extension_plain())->chunk_tensor);
    tess_extension_release(&extension);
    EXPECT(destroyed == 0);

    vtable.hooks.struct_size = sizeof vtable;
    ALL_OK(tess_extension_create(&vtable.hooks, &extension));
    tess_extension_release(&extension);
    EXPECT(destroyed == 1);

    vtable.future_hook = count_call;
    EXPECT_ERROR(tess_extension_create(&vtable.hooks, &extension), TESS_ERR_UNSUPPORTED,
                 "tess_ext_hooks");
    EXPECT(extension == NULL && destroyed == 1);
}

void a_context_and_its_units_keep_an_extension_alive(void **state) {
    int destroyed = 0;
    const tess_ext_hooks hooks = TESS_EXT_HOOKS(.self = &destroyed, .destroy = count_call);
    tess_tensor param = {NULL, TESS_F32, TESS_MEMORY_HOST, TESS_SHAPE(3)};
    tess_extension *extension = NULL;
    tess_ext_binding *binding = NULL;
    ALL_OK(tess_extension_create(&hooks, &extension));
    tess_context_set_extension(test_context(), extension);
    tess_extension_release(&extension);
    ALL_OK(tess_ext_bind(NULL, &(tess_ext_site){square_mesh(), 0, -1}, "w", &param, &binding));
    tess_context_set_extension(test_context(), NULL);
    EXPECT(destroyed == 0);
    tess_ext_unbind(&binding);
    EXPECT(destroyed == 1);
}

static bool is_loaded(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (library) dlclose(library);
    return library != NULL;
}

/* Builds with AddressSanitizer keep every shared object open, for its leak reports. */
static bool is_unloaded(const char *path) {
    return !is_loaded(path) || dlsym(RTLD_DEFAULT, "__asan_init");
}

void extensions_load_from_shared_objects(void **state) {
    tess_extension *extension = NULL;
    ALL_OK(tess_extension_load(ZORDER_LIBRARY, NULL, &extension));
    EXPECT(strcmp(tess_extension_hooks(extension)->name, "Z order") == 0);
    EXPECT(is_loaded(ZORDER_LIBRARY));
    tess_extension_release(&extension);
    EXPECT(is_unloaded(ZORDER_LIBRARY));

    EXPECT_ERROR(tess_extension_load(ZORDER_LIBRARY, "fast", &extension), TESS_ERR_ARGUMENT,
                 "no setting \"fast\"");
    EXPECT_ERROR(tess_extension_load(TESTS_DIR "/absent.so", NULL, &extension), TESS_ERR_NOT_FOUND,
                 "absent.so");
    EXPECT_ERROR(tess_extension_load("libm.so.6", NULL, &extension), TESS_ERR_NOT_FOUND,
                 "does not export tess_extension_init");
    EXPECT(extension == NULL && is_unloaded(ZORDER_LIBRARY));
}

static tess_status use_every_hook(void *param) {
    const tess_ext_site site = {tess_dtensor_mesh(param), 0, -1};
    const tess_tensor *local = tess_dtensor_local(param);
    tess_group *everyone = tess_mesh_group(site.mesh);
    tess_extension *extension = NULL;
    tess_ext_binding *binding = NULL;
    tess_dtensor *chunk = NULL;
    tess_shard_list shards = {0};
    tess_status status =
        tess_extension_create(tess_extension_hooks(tess_extension_dtensor()), &extension);
    if (status == TESS_OK) status = tess_ext_bind(extension, &site, "w", param, &binding);
    if (status == TESS_OK) status = tess_ext_chunk_tensor(binding, local, &shards);
    status = tess_group_agree(everyone, status);
    if (status == TESS_OK) status = tess_ext_load_shards(binding, &shards.tensor, local);
    if (status == TESS_OK) status = tess_ext_chunk_dtensor(binding, local, &chunk);
    if (status == TESS_OK) status = tess_ext_load_dtensor(binding, chunk, local);
    tess_dtensor_release(&chunk);
    tess_shard_list_clear(test_context(), &shards);
    tess_ext_unbind(&binding);
    tess_extension_release(&extension);
    return status;
}

void every_failed_allocation_in_a_hook_is_reported(void **state) {
    const tess_part parts[] = {{"gate", 5}, {"up", 7}};
    const tess_layout layout = {TESS_SHAPE(12, 2), {TESS_REPLICATE, TESS_SHARD_PARTS}, parts, 2, 0};
    tess_dtensor *param = NULL;
    NEED_CPU(); /* the stand-in's own heap must not fail */
    ALL_OK(tess_dtensor_create(square_mesh(), &layout, TESS_F32, NULL, &param));
    fail_each_allocation(use_every_hook, param);
    tess_dtensor_release(&param);
}
