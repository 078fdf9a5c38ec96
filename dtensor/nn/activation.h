/* Activation functions, shared by both back ends. The includer defines exp_nonpositive. */
#ifndef TESS_DTENSOR_NN_ACTIVATION_H
#define TESS_DTENSOR_NN_ACTIVATION_H

#include <math.h>
#include <tessera/nn.h>

#ifdef __CUDACC__
#define TESS_ACTIVATION static __device__ __forceinline__
#else
#define TESS_ACTIVATION static inline __attribute__((always_inline))
#endif

/* Every function is x * gate(x). */
typedef struct tess_gate {
    float value, slope;
} tess_gate;

/* The logistic function of z, and its slope times `inner`. */
TESS_ACTIVATION tess_gate tess_logistic(float z, float inner) {
    const float e = exp_nonpositive(-fabsf(z)), larger = 1 / (1 + e), smaller = e * larger;
    const tess_gate gate = {z < 0 ? smaller : larger, larger * smaller * inner};
    return gate;
}

/* The normal distribution within 1e-7, by Abramowitz and Stegun's formula 7.1.26. */
TESS_ACTIVATION tess_gate tess_normal(float x) {
    const float t = 1 / (1 + 0.3275911F * 0.70710678F * fabsf(x));
    const float e = exp_nonpositive(-0.5F * x * x);
    const float series =
        0.254829592F +
        t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F)));
    const float tail = 0.5F * t * series * e;
    const tess_gate gate = {x < 0 ? tail : 1 - tail, 0.39894228F * e};
    return gate;
}

TESS_ACTIVATION tess_gate tess_gate_of(tess_activation function, float x) {
    if (function == TESS_SILU) return tess_logistic(x, 1);
    if (function == TESS_GELU) return tess_normal(x);
    /* (1 + tanh(z)) / 2 is the logistic function of 2z. */
    const float linear = 1.59576912F, cubic = linear * 0.044715F * x * x;
    return tess_logistic(x * (linear + cubic), linear + 3 * cubic);
}

#endif
