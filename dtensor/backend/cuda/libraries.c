#include "dtensor/backend/cuda/libraries.h"

#include "dtensor/core/util.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OLDEST_NCCL 22200
#define FIRST_NCCL_THAT_ORDERS_LAUNCHES 22600

typedef struct symbol {
    const char *name;
    size_t offset; /* in the table of functions */
} symbol;

typedef struct library {
    const char *title, *stem, *variable;
    int major;
    const symbol *symbols;
    size_t count;
} library;

static tess_status open_library(const library *wanted, void **handle) {
    const int flags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;
    const char *chosen = getenv(wanted->variable);
    if (chosen && *chosen) {
        *handle = dlopen(chosen, flags);
        if (*handle) return TESS_OK;
        return TESS_FAIL(TESS_ERR_UNSUPPORTED, "cannot load %s from %s: %s", wanted->title,
                         wanted->variable, dlerror());
    }

    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.so.%d", wanted->stem, wanted->major);
    *handle = dlopen(path, flags);
    if (*handle) return TESS_OK;
    char reason[512];
    snprintf(reason, sizeof reason, "%s", dlerror());
    snprintf(path, sizeof path, "%s/%s.so.%d", TESS_CUDA_LIBRARY_DIR, wanted->stem, wanted->major);
    *handle = dlopen(path, flags);
    if (*handle) return TESS_OK;
    return TESS_FAIL(TESS_ERR_UNSUPPORTED,
                     "%s is missing (%s); add its folder to LD_LIBRARY_PATH, or set %s to the file",
                     wanted->title, reason, wanted->variable);
}

static tess_status load(const library *wanted, void *table) {
    void *handle = NULL;
    TESS_TRY(open_library(wanted, &handle));
    tess_status status = TESS_OK;
    for (size_t i = 0; i < wanted->count && status == TESS_OK; i++) {
        void *address = dlsym(handle, wanted->symbols[i].name);
        memcpy((char *)table + wanted->symbols[i].offset, (void *)&address, sizeof address);
        if (!address) {
            status = TESS_FAIL(TESS_ERR_UNSUPPORTED, "this %s has no %s; a newer one is needed",
                               wanted->title, wanted->symbols[i].name);
        }
    }
    dlclose(handle);
    return status;
}

#define CUBLAS_SYMBOL(name) {#name, offsetof(tess_cublas, name)},
#define NCCL_SYMBOL(name) {#name, offsetof(tess_nccl, name)},

tess_status tess_cublas_load(tess_cublas *cublas) {
    static const symbol symbols[] = {TESS_CUBLAS_FUNCTIONS(CUBLAS_SYMBOL)};
    const library wanted = {"cuBLAS",         "libcublas", "TESSERA_CUBLAS",
                            CUBLAS_VER_MAJOR, symbols,     TESS_COUNT_OF(symbols)};
    return load(&wanted, cublas);
}

tess_status tess_cudnn_load(void **handle) {
    const library wanted = {"cuDNN", "libcudnn", "TESSERA_CUDNN", 9};
    return open_library(&wanted, handle);
}

/* NCCL reads the variable once in a process, no later than its first launch, and cannot be asked
 * what it read. So the default is ours to set only if nobody can have used NCCL yet. Before CUDA
 * 12.3 NCCL keeps the order by waiting for each kernel's end, which is as safe. */
static bool ask_for_launch_order(const tess_nccl *nccl, bool untouched) {
    static const char variable[] = "NCCL_LAUNCH_ORDER_IMPLICIT";
    if (nccl->version < FIRST_NCCL_THAT_ORDERS_LAUNCHES) return false;
    /* Its first call copies the user's nccl.conf into the environment. */
    if (untouched && nccl->ncclGroupStart() == ncclSuccess) nccl->ncclGroupEnd();
    const char *chosen = getenv(variable);
    if (chosen && *chosen) return strcmp(chosen, "1") == 0;
    return untouched && setenv(variable, "1", 1) == 0;
}

tess_status tess_nccl_load(tess_nccl *nccl) {
    static const symbol symbols[] = {TESS_NCCL_FUNCTIONS(NCCL_SYMBOL)};
    const library wanted = {"NCCL",     "libnccl", "TESSERA_NCCL",
                            NCCL_MAJOR, symbols,   TESS_COUNT_OF(symbols)};
    void *earlier = dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD);
    const bool untouched = !earlier;
    if (earlier) dlclose(earlier);
    TESS_TRY(load(&wanted, nccl));
    if (nccl->ncclGetVersion(&nccl->version) == ncclSuccess && nccl->version >= OLDEST_NCCL) {
        nccl->orders_launches = ask_for_launch_order(nccl, untouched);
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "NCCL is version %d.%d; 2.22 or newer is needed",
                     nccl->version / 10000, nccl->version / 100 % 100);
}
