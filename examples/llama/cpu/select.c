/* Picks among the copies of rows.c. */
#include "../kernels.h"

extern const llama_kernels llama_cpu_table_baseline, llama_cpu_table_avx2, llama_cpu_table_avx512;

const llama_kernels *llama_cpu_kernels(tess_cpu_isa isa) {
    if (isa == TESS_ISA_AVX512) return &llama_cpu_table_avx512;
    return isa == TESS_ISA_AVX2 ? &llama_cpu_table_avx2 : &llama_cpu_table_baseline;
}
