/* The back end is compiled to call these instead of dlopen and its kin, and so finds the stand-in's
 * cuBLAS and NCCL. A file name that contains STANDIN_MISSING cannot be opened. */
#include "dtensor/backend/cuda/libraries.h"
#include "internal.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct export {
    const char *name;
    void *address;
}
export;

#define EXPORT(name) {#name, (void *)(name)},
static export cublas_exports[] = {TESS_CUBLAS_FUNCTIONS(EXPORT){NULL, NULL}};
static export nccl_exports[] = {TESS_NCCL_FUNCTIONS(EXPORT){NULL, NULL}};

static _Thread_local char failure[256];

void *dlopen(const char *file, int mode) {
    const char *missing = getenv("STANDIN_MISSING");
    snprintf(failure, sizeof failure, "%s: cannot open shared object file", file);
    if (missing && strstr(file, missing)) return NULL;
    if (strstr(file, "libcublas.so.13")) return cublas_exports;
    if (strstr(file, "libcudnn.so.9")) return failure; /* any handle, as cudnn.c ignores it */
    if (!strstr(file, "libnccl.so.2")) return NULL;
    if (!(mode & RTLD_NOLOAD)) standin_nccl_loaded = true;
    return standin_nccl_loaded ? nccl_exports : NULL;
}

void *dlsym(void *restrict handle, const char *restrict name) {
    const export *entry = handle;
    while (entry->name && strcmp(entry->name, name) != 0) entry++;
    return entry->address;
}

int dlclose(void *handle) {
    (void)handle;
    return 0;
}

char *dlerror(void) {
    return failure;
}
