/* Making, loading and releasing extensions. */
#include "ext/extension.h"

#include "dtensor/runtime/services.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* Fills the NULL slots from the wrapped extension, or else with the defaults. */
static tess_status inherit(tess_ext_hooks *hooks) {
    const tess_ext_hooks *plain = &tess_extension_plain()->hooks;
    const tess_ext_hooks *base = hooks->inner ? &hooks->inner->hooks : plain;
    if (!hooks->self) hooks->self = base->self;
    const bool other_self = base->self && base->self != hooks->self;
    const char *needs_self = NULL;
#define INHERIT(slot)                                                                              \
    if (!hooks->slot && other_self && base->slot != plain->slot) needs_self = #slot;               \
    if (!hooks->slot) hooks->slot = base->slot
    INHERIT(pre_flatten_transform);
    INHERIT(post_unflatten_transform);
    INHERIT(chunk_tensor);
    INHERIT(chunk_dtensor);
    INHERIT(pre_load_state_dict_transform);
    INHERIT(all_gather_dtensor);
    INHERIT(free_note);
    INHERIT(describe);
    INHERIT(statistics);
    INHERIT(pre_gather);
    INHERIT(post_gather);
#undef INHERIT
    if (!hooks->destroy) hooks->destroy = plain->destroy;
    if (!needs_self) return TESS_OK;
    return TESS_FAIL(TESS_ERR_ARGUMENT,
                     "%s of the wrapped extension \"%s\" needs that one's `self`; leave the "
                     "wrapper's NULL, or fill the slot and call it from there",
                     needs_self, base->name);
}

tess_status tess_extension_create(const tess_ext_hooks *hooks, tess_extension **out) {
    TESS_REQUIRE(out);
    *out = NULL;
    TESS_REQUIRE(hooks);
    tess_ext_hooks ours;
    TESS_TRY(TESS_IMPORT(tess_ext_hooks, &ours, hooks));
    const bool frees_notes = ours.free_note || (ours.inner && ours.inner->frees_notes);
    TESS_TRY(inherit(&ours));

    char *name = NULL;
    tess_extension *extension = NULL;
    TESS_TRY(tess_string_copy(ours.name ? ours.name : "unnamed", &name));
    if (TESS_NEW(extension, 1) != TESS_OK) {
        free(name);
        return TESS_ERR_MEMORY;
    }
    extension->hooks = ours;
    extension->hooks.name = name;
    extension->hooks.struct_size = sizeof ours;
    extension->released = extension->hooks;
    extension->released.struct_size = offsetof(tess_ext_hooks, inner);
    extension->frees_notes = frees_notes;
    tess_extension_retain(ours.inner);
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
    if (!extension) return;
    tess_extension *last = *extension;
    *extension = NULL;
    while (last && !last->built_in && atomic_fetch_sub(&last->references, 1) == 1) {
        tess_extension *inner = last->hooks.inner;
        last->hooks.destroy(last->hooks.self);
        /* The wrapped extension's code may be in this library too. */
        if (inner && !inner->built_in && !inner->library) {
            inner->library = last->library;
        } else if (last->library) {
            dlclose(last->library);
        }
        free((void *)last->hooks.name);
        free(last);
        last = inner;
    }
}

const tess_ext_hooks *tess_extension_hooks_v2(const tess_extension *extension) {
    return extension ? &extension->hooks : NULL;
}

#undef tess_extension_hooks
TESS_API const tess_ext_hooks *tess_extension_hooks(const tess_extension *extension);
const tess_ext_hooks *tess_extension_hooks(const tess_extension *extension) {
    return extension ? &extension->released : NULL;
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
