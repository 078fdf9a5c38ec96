/* Keeps MPI's own leaks out of LeakSanitizer's reports, so that ours show. Linked into every
 * program of a build with AddressSanitizer; it finds MPI at run time, as the tool has none. */
#include <dlfcn.h>
#include <sanitizer/lsan_interface.h>

#define EXPORTED __attribute__((visibility("default")))

EXPORTED int MPI_Init_thread(int *argc, char ***argv, int required, int *provided);
EXPORTED int MPI_Finalize(void);

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
    int (*real)(int *, char ***, int, int *) = dlsym(RTLD_NEXT, "MPI_Init_thread");
    __lsan_disable();
    const int code = real(argc, argv, required, provided);
    __lsan_enable();
    return code;
}

int MPI_Finalize(void) {
    int (*real)(void) = dlsym(RTLD_NEXT, "MPI_Finalize");
    __lsan_disable();
    const int code = real();
    __lsan_enable();
    return code;
}

/* MPI's plug-ins stay loaded, or the suppressions could not name them. */
EXPORTED int dlclose(void *handle) {
    (void)handle;
    return 0;
}

EXPORTED const char *__lsan_default_suppressions(void) {
    return "leak:libpmix\nleak:libevent\nleak:libopen-pal\nleak:libopen-rte\nleak:libhwloc\n"
           "leak:/mca_\nleak:/pmix_mca_\n";
}

EXPORTED const char *__lsan_default_options(void) {
    return "print_suppressions=0";
}
