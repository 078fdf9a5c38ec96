#include "dtensor/backend/cuda/libraries.h"

#include "dtensor/core/util.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first release that can abort several communicators as one group. */
#define OLDEST_NCCL 22200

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

tess_status tess_nccl_load(tess_nccl *nccl) {
    static const symbol symbols[] = {TESS_NCCL_FUNCTIONS(NCCL_SYMBOL)};
    const library wanted = {"NCCL",     "libnccl", "TESSERA_NCCL",
                            NCCL_MAJOR, symbols,   TESS_COUNT_OF(symbols)};
    TESS_TRY(load(&wanted, nccl));
    if (nccl->ncclGetVersion(&nccl->version) == ncclSuccess && nccl->version >= OLDEST_NCCL) {
        return TESS_OK;
    }
    return TESS_FAIL(TESS_ERR_UNSUPPORTED, "NCCL is version %d.%d; 2.22 or newer is needed",
                     nccl->version / 10000, nccl->version / 100 % 100);
}
