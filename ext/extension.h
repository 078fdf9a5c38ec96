/* What the files of ext/ share. */
#ifndef TESS_EXT_EXTENSION_H
#define TESS_EXT_EXTENSION_H

#include "ext/dispatch.h"
#include "ext/validate.h"

#include <stdatomic.h>

struct tess_extension {
    tess_ext_hooks hooks;    /* no slot before `inner` is NULL */
    tess_ext_hooks released; /* the same with the size of release 0.1, which ended there */
    bool built_in;           /* a constant, which is never counted or freed */
    bool frees_notes;        /* its author gave free_note */
    atomic_int references;
    void *library; /* from dlopen, or NULL */
};

/* The initialiser of a built-in extension's two vtables. */
#define TESS_BUILT_IN_HOOKS(...)                                                                   \
    .hooks = {sizeof(tess_ext_hooks), __VA_ARGS__},                                                \
    .released = {offsetof(tess_ext_hooks, inner), __VA_ARGS__}

tess_extension *tess_extension_retain(tess_extension *extension);

/* Puts the extension, the hook and the parameter before the message of a hook's failure. */
tess_status tess_ext_blame(const tess_ext_binding *binding, const char *hook, tess_status status);

/* Gives all ranks of call->group the whole of `local`, of which each has filled its share and left
 * the rest zero, unless any rank's `status` is a failure. Collective over call->mesh. */
tess_status tess_ext_merge(const tess_ext_call *call, const tess_tensor *local, tess_status status);

/* In the two calls below, `layout` is for call->mesh and replicates on FSDP's axes. */

/* tess_ext_set_layout for a parameter with these placements. */
tess_status tess_ext_set_placements(const tess_ext_call *call, const tess_layout *layout,
                                    bool partial_gradients);

/* chunk_dtensor for such a parameter: FSDP's axis cuts the rows of `local` last. */
tess_status tess_ext_chunk_rows(const tess_ext_call *call, const tess_layout *layout,
                                const tess_tensor *local, tess_dtensor **chunk);

/* The defaults that the DTensor extension shares. */
tess_status tess_ext_default_chunk_tensor(void *self, const tess_ext_call *call, void *param,
                                          const tess_tensor *local);
tess_status tess_ext_default_pre_load(void *self, const tess_ext_call *call,
                                      const tess_sharded_tensor *shards, const tess_tensor *local);
tess_status tess_ext_default_all_gather(void *self, const tess_ext_call *call, tess_dtensor *chunk,
                                        const tess_tensor *local);
void tess_ext_default_destroy(void *self);

#endif
