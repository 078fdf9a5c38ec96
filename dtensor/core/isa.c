/* The choice among the copies of a kernel that cmake/IsaVariants.cmake builds. */
#include <pthread.h>
#include <stdlib.h>
#include <strings.h>
#include <tessera/context.h>

static tess_cpu_isa best_isa;

static tess_cpu_isa supported_isa(void) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
        !__builtin_cpu_supports("bmi2")) {
        return TESS_ISA_BASELINE;
    }
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512cd") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl");
    return avx512 ? TESS_ISA_AVX512 : TESS_ISA_AVX2;
#else
    return TESS_ISA_BASELINE;
#endif
}

static void choose_isa(void) {
    const char *cap = getenv("TESSERA_ISA");
    best_isa = supported_isa();
    if (!cap) return;
    if (strcasecmp(cap, "baseline") == 0) best_isa = TESS_ISA_BASELINE;
    if (strcasecmp(cap, "avx2") == 0 && best_isa > TESS_ISA_AVX2) best_isa = TESS_ISA_AVX2;
}

tess_cpu_isa tess_cpu_best_isa(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_isa);
    return best_isa;
}
