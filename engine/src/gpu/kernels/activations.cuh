// The activations and their derivatives, as cpu/kernels/elementwise.rs rounds them.

#pragma once

#include "arithmetic.cuh"

constexpr float GELU_SLOPE = float(1.1283791670955126 * 1.4142135623730951), GELU_CUBIC = 0.044715f;

FUNCTION float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }
FUNCTION float silu(float x) { return x / (1.0f + exponential(-x)); }
FUNCTION float gelu_logit(float x) { return GELU_SLOPE * (x + GELU_CUBIC * x * x * x); }

FUNCTION float gate_times(Activation activation, float gate, float up) {
    if (activation == Activation::Sigmoid) return up / (1.0f + exponential(-gate));
    return gate / (1.0f + exponential(activation == Activation::Silu ? -gate : -gelu_logit(gate))) * up;
}

// The derivative of `activation(gate) * up` by the gate.
FUNCTION float gate_slope(Activation activation, float gate, float up) {
    float share = sigmoid(activation == Activation::Gelu ? gelu_logit(gate) : gate);
    if (activation == Activation::Sigmoid) return up * share * (1.0f - share);
    float inner = activation == Activation::Gelu ? GELU_SLOPE * (1.0f + 3.0f * GELU_CUBIC * gate * gate) : 1.0f;
    return up * share * (1.0f + gate * (1.0f - share) * inner);
}

FUNCTION float up_slope(Activation activation, float gate) {
    return activation == Activation::Sigmoid ? sigmoid(gate)
                                             : gate * sigmoid(activation == Activation::Gelu ? gelu_logit(gate) : gate);
}

FUNCTION float clamped_gate(const float* pair, float alpha, float limit) {
    float gate = pair[0] > limit ? limit : pair[0];
    return (clamped(pair[1], -limit, limit) + 1.0f) * (gate / (1.0f + exponential(-alpha * gate)));
}

// The derivative of `clamped_gate` by the first or by the second value of its pair.
FUNCTION float clamped_slope(const float* pair, int which, float alpha, float limit) {
    float gate = pair[0] > limit ? limit : pair[0], share = sigmoid(alpha * gate);
    if (which == 1) return fabsf(pair[1]) > limit ? 0 : gate * share;
    return pair[0] > limit ? 0
                           : (clamped(pair[1], -limit, limit) + 1.0f) * share * (1.0f + alpha * gate * (1.0f - share));
}

FUNCTION float soft_cap(float value, float cap) {
    float twice = fabsf(2.0f * value / cap);
    float series = fmaf(fmaf(fmaf(1.0f / 40320, twice, 1.0f / 5040), twice, 1.0f / 720), twice, 1.0f / 120);
    series = fmaf(fmaf(fmaf(fmaf(series, twice, 1.0f / 24), twice, 1.0f / 6), twice, 0.5f), twice, 1.0f);
    float grown = twice < 0.5f ? series * twice : exponential(twice < 40.0f ? twice : 40.0f) - 1.0f;
    return is_finite(value) ? copysignf(cap * (grown / (grown + 2.0f)), value) : not_a_number();
}
