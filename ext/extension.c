/* Making, loading and releasing extensions. */
#include "ext/extension.h"

#include "dtensor/runtime/services.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

static void fill_defaults(tess_ext_hooks *hooks) {
    const tess_ext_hooks *plain = &tess_extension_plain()->hooks;
#define DEFAULT(slot) hooks->slot = hooks->slot ? hooks->slot : plain->slot
    DEFAULT(pre_flatten_transform);
    DEFAULT(post_unflatten_transform);
    DEFAULT(chunk_tensor);
    DEFAULT(chunk_dtensor);
    DEFAULT(pre_load_state_dict_transform);
    DEFAULT(all_gather_dtensor);
    DEFAULT(free_note);
    DEFAULT(destroy);
#undef DEFAULT
}

tess_status tess_extension_create(const tess_ext_hooks *hooks, tess_extension **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(hooks);
    tess_ext_hooks ours;
    TESS_TRY(TESS_IMPORT(tess_ext_hooks, &ours, hooks));

    char *name = NULL;
    tess_extension *extension = NULL;
    TESS_TRY(tess_string_copy(ours.name ? ours.name : "unnamed", &name));
    if (TESS_NEW(extension, 1) != TESS_OK) {
        free(name);
        return TESS_ERR_MEMORY;
    }
    extension->hooks = ours;
    extension->hooks.name = name;
    extension->frees_notes = ours.free_note != NULL;
    fill_defaults(&extension->hooks);
    atomic_init(&extension->references, 1);
    *out = extension;
    return TESS_OK;
}

static tess_status initialise(void *library, const char *config, tess_extension **out) {
    tess_status (*init)(const char *, tess_extension **) = NULL;
    void *symbol = dlsym(library, "tess_extension_init");
    if (!symbol) return TESS_FAIL(TESS_ERR_NOT_FOUND, "it does not export tess_extension_init");
    memcpy((void *)&init, (const void *)&symbol, sizeof init);
    TESS_TRY(init(config, out));
    if (!*out) return TESS_FAIL(TESS_ERR_ARGUMENT, "tess_extension_init gave no extension");
    return TESS_OK;
}

tess_status tess_extension_load(const char *path, const char *config, tess_extension **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(path);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return TESS_FAIL(TESS_ERR_NOT_FOUND, "cannot load an extension: %s", dlerror());

    tess_extension *extension = NULL;
    const tess_status status = initialise(library, config, &extension);
    if (status != TESS_OK) {
        dlclose(library);
        return tess_error_wrap(status, "cannot load the extension %s", path);
    }
    /* An object may hand on an extension whose code is not its own, or is held open already. */
    if (extension->built_in || extension->library) {
        dlclose(library);
    } else {
        extension->library = library;
    }
    *out = extension;
    return TESS_OK;
}

tess_extension *tess_extension_retain(tess_extension *extension) {
    if (extension && !extension->built_in) atomic_fetch_add(&extension->references, 1);
    return extension;
}

void tess_extension_release(tess_extension **extension) {
    if (!extension || !*extension) return;
    tess_extension *last = *extension;
    *extension = NULL;
    if (last->built_in || atomic_fetch_sub(&last->references, 1) > 1) return;
    last->hooks.destroy(last->hooks.self);
    if (last->library) dlclose(last->library);
    free((void *)last->hooks.name);
    free(last);
}

const tess_ext_hooks *tess_extension_hooks(const tess_extension *extension) {
    return extension ? &extension->hooks : NULL;
}

static void release_attached(void *data) {
    tess_extension *extension = data;
    tess_extension_release(&extension);
}

void tess_context_set_extension(tess_context *context, tess_extension *extension) {
    if (!context) return;
    tess_attachment *attached = tess_context_extension(context);
    void *previous = attached->data;
    *attached = (tess_attachment){tess_extension_retain(extension), release_attached};
    release_attached(previous);
}
