/* The CPU's slots of tess_nn_kernels. Their files are compiled once for each instruction set, and
 * their loops are plain C that the compiler vectorises. */
#ifndef TESS_DTENSOR_NN_CPU_SLOTS_H
#define TESS_DTENSOR_NN_CPU_SLOTS_H

#include "dtensor/backend/cpu/element.h"
#include "dtensor/backend/cpu/kernels.h"
#include "dtensor/nn/kernels.h"

tess_status TESS_ISA_NAME(tess_nn_norm)(tess_stream *stream, const tess_nn_norm_args *args);
tess_status TESS_ISA_NAME(tess_nn_norm_sums)(tess_stream *stream, const tess_nn_norm_args *args);
tess_status TESS_ISA_NAME(tess_nn_norm_backward)(tess_stream *stream,
                                                 const tess_nn_norm_args *args);
tess_status TESS_ISA_NAME(tess_nn_attend)(tess_stream *stream, const tess_attention_args *args);
int64_t TESS_ISA_NAME(tess_nn_attend_bytes)(const tess_attention_shape *shape, int32_t threads);
tess_status TESS_ISA_NAME(tess_nn_routing)(tess_stream *stream,
                                           const struct tess_routing_args *args);
tess_status TESS_ISA_NAME(tess_nn_add_terms)(tess_stream *stream, const tess_nn_terms_args *args);
tess_status TESS_ISA_NAME(tess_nn_sum_rows)(tess_stream *stream, const tess_nn_terms_args *args);
tess_status TESS_ISA_NAME(tess_nn_sum_squares)(tess_stream *stream,
                                               const tess_nn_squares_args *args);

/* Raises *absmax, unless that is NULL, by a run that has just been written and is still in L1. */
static inline void tess_nn_measure(const tess_cpu_launch *launch, float *absmax, tess_dtype dtype,
                                   const void *run, int64_t numel) {
    if (absmax) tess_cpu_raise(absmax, launch->simd->absmax(run, dtype, numel));
}

#endif
