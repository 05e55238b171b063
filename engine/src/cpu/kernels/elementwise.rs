//! Kernels in scalar code, which the compiler vectorises without changing a bit.

use super::simd::Simd;
use super::{SUMS, total};
use crate::architecture::Activation;

/// Computes `e^x` to about one unit in the last place. Results below `e^-87` are 0, so that no subnormal slows a kernel
/// down, and results above `e^88` are infinite.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits of the sum.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - std::f32::consts::LN_2 as f64) as f32;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = twos.mul_add(-LN_2_LOW, twos.mul_add(-std::f32::consts::LN_2, x));
    let mut series: f32 = 1.0 / 5040.0;
    for coefficient in TAYLOR {
        series = series.mul_add(rest, coefficient);
    }
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -87.0 {
        0.0
    } else if x > 88.0 {
        f32::INFINITY
    } else {
        series * power
    }
}

/// Folds value `i` into accumulator `i % SUMS`.
#[inline(always)]
fn interleaved(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; SUMS] {
    let mut folded = [start; SUMS];
    let (chunks, tail) = values.as_chunks::<SUMS>();
    for chunk in chunks {
        for (folded, &value) in folded.iter_mut().zip(chunk) {
            *folded = fold(*folded, value);
        }
    }
    for (folded, &value) in folded.iter_mut().zip(tail) {
        *folded = fold(*folded, value);
    }
    folded
}

/// A dot product summed term by term, as `add_products` sums it.
#[inline(always)]
pub(super) fn ordered_dot(_: impl Simd, left: &[f32], right: &[f32]) -> f32 {
    let mut sum = 0.0;
    for (left, &right) in left.iter().zip(right) {
        sum = left.mul_add(right, sum);
    }
    sum
}

/// Turns `scores * scale` into the numerators of their softmax. Returns the denominator, which includes the term of the
/// attention sink.
#[inline(always)]
pub(super) fn exponentiate(_: impl Simd, scores: &mut [f32], scale: f32, sink: f32) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let largest = interleaved(scores, f32::NEG_INFINITY, |largest, score| larger(largest, score * scale));
    let largest = largest.into_iter().fold(sink, larger);
    for score in scores.iter_mut() {
        *score = exp(*score * scale - largest);
    }
    total(interleaved(scores, 0.0, |sum, share| sum + share)) + exp(sink - largest)
}

/// GELU's tanh form is `x * sigmoid(GELU_SLOPE * (x + GELU_CUBIC * x³))`.
const GELU_SLOPE: f32 = (std::f64::consts::FRAC_2_SQRT_PI * std::f64::consts::SQRT_2) as f32;
const GELU_CUBIC: f32 = 0.044_715;

#[inline(always)]
fn gelu_logit(x: f32) -> f32 {
    GELU_SLOPE * (x + GELU_CUBIC * x * x * x)
}

#[inline(always)]
pub(super) fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// Computes `gate = activation(gate) * up`.
#[inline(always)]
pub(super) fn gate_times(_: impl Simd, activation: Activation, gate: &mut [f32], up: &[f32]) {
    let pairs = gate.iter_mut().zip(up);
    match activation {
        Activation::Sigmoid => {
            for (gate, up) in pairs {
                *gate = up / (1.0 + exp(-*gate));
            }
        }
        Activation::Silu => {
            for (gate, up) in pairs {
                *gate = silu(*gate) * up;
            }
        }
        Activation::Gelu => {
            for (gate, up) in pairs {
                *gate = *gate / (1.0 + exp(-gelu_logit(*gate))) * up;
            }
        }
    }
}

/// Replaces each value by `cap * tanh(value / cap)`.
#[inline(always)]
pub(super) fn soft_cap(_: impl Simd, values: &mut [f32], cap: f32) {
    const TAYLOR: [f32; 7] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0];
    for value in values {
        let twice = (2.0 * *value / cap).abs();
        // Near 0 the series gives `e^x - 1` without the cancellation of a subtraction.
        let mut series = 1.0 / 40320.0_f32;
        for coefficient in TAYLOR {
            series = series.mul_add(twice, coefficient);
        }
        let grown = if twice < 0.5 { series * twice } else { exp(twice.min(40.0)) - 1.0 };
        // An overflow must not pass for a logit at the cap.
        *value = if value.is_finite() { (cap * (grown / (grown + 2.0))).copysign(*value) } else { f32::NAN };
    }
}

#[inline(always)]
pub(super) fn rms_norm(_: impl Simd, input: &[f32], weight: &[f32], epsilon: f32, output: &mut [f32]) {
    let squares = total(interleaved(
        input,
        0.0,
        #[inline(always)]
        |sum, value| value.mul_add(value, sum),
    ));
    // An overflow here would give a row of zeros, which looks like a result.
    let factor = if squares.is_finite() { 1.0 / (squares / input.len() as f32 + epsilon).sqrt() } else { f32::NAN };
    for ((output, value), weight) in output.iter_mut().zip(input).zip(weight) {
        *output = weight * (value * factor);
    }
}

/// Applies RoPE to the first `rotation.len()` values of each head, pairing the two halves of those values. `rotation`
/// holds the cosines and then the sines.
#[inline(always)]
pub(super) fn rotate(_: impl Simd, heads: &mut [f32], head_size: usize, rotation: &[f32]) {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    for head in heads.chunks_exact_mut(head_size) {
        let (firsts, seconds) = head.split_at_mut(cosines.len());
        for ((first, second), (cosine, sine)) in firsts.iter_mut().zip(seconds).zip(cosines.iter().zip(sines)) {
            (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
        }
    }
}

/// Applies RoPE as [`rotate`] does, but pairs neighbouring values.
#[inline(always)]
pub(super) fn rotate_neighbours(_: impl Simd, heads: &mut [f32], head_size: usize, rotation: &[f32]) {
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    for head in heads.chunks_exact_mut(head_size) {
        for ([first, second], (cosine, sine)) in head.as_chunks_mut().0.iter_mut().zip(cosines.iter().zip(sines)) {
            (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
        }
    }
}

/// See [`Gating::Clamped`](crate::architecture::Gating::Clamped).
#[inline(always)]
pub(super) fn clamped_gate(_: impl Simd, pairs: &[f32], alpha: f32, limit: f32, output: &mut [f32]) {
    for (output, &[gate, up]) in output.iter_mut().zip(pairs.as_chunks().0) {
        let gate = if gate > limit { limit } else { gate };
        *output = (up.clamp(-limit, limit) + 1.0) * (gate / (1.0 + exp(-alpha * gate)));
    }
}

/// A dot product with interleaved partial sums.
#[inline(always)]
pub(super) fn dot(_: impl Simd, left: &[f32], right: &[f32]) -> f32 {
    let mut sums = [0.0; SUMS];
    let ((left, left_tail), (right, right_tail)) = (left.as_chunks::<SUMS>(), right.as_chunks::<SUMS>());
    for (left, right) in left.iter().zip(right) {
        for lane in 0..SUMS {
            sums[lane] = left[lane].mul_add(right[lane], sums[lane]);
        }
    }
    for (sum, (left, &right)) in sums.iter_mut().zip(left_tail.iter().zip(right_tail)) {
        *sum = left.mul_add(right, *sum);
    }
    total(sums)
}

/// Replaces `gate` and `up` by the derivatives of `activation(gate) * up` with respect to each.
#[inline(always)]
pub(super) fn gate_slopes(_: impl Simd, activation: Activation, gate: &mut [f32], up: &mut [f32]) {
    let pairs = gate.iter_mut().zip(up);
    match activation {
        Activation::Sigmoid => {
            for (gate, up) in pairs {
                let sigmoid = 1.0 / (1.0 + exp(-*gate));
                (*gate, *up) = (*up * sigmoid * (1.0 - sigmoid), sigmoid);
            }
        }
        Activation::Silu => {
            for (gate, up) in pairs {
                let sigmoid = 1.0 / (1.0 + exp(-*gate));
                (*gate, *up) = (*up * sigmoid * (1.0 + *gate * (1.0 - sigmoid)), *gate * sigmoid);
            }
        }
        Activation::Gelu => {
            for (gate, up) in pairs {
                let sigmoid = 1.0 / (1.0 + exp(-gelu_logit(*gate)));
                let inner = GELU_SLOPE * (1.0 + 3.0 * GELU_CUBIC * *gate * *gate);
                (*gate, *up) = (*up * sigmoid * (1.0 + *gate * (1.0 - sigmoid) * inner), *gate * sigmoid);
            }
        }
    }
}

/// Replaces each pair by the derivatives of [`clamped_gate`] with respect to its two values.
#[inline(always)]
pub(super) fn clamped_slopes(_: impl Simd, pairs: &mut [f32], alpha: f32, limit: f32) {
    for [gate, up] in pairs.as_chunks_mut().0 {
        let clamped = if *gate > limit { limit } else { *gate };
        let sigmoid = 1.0 / (1.0 + exp(-alpha * clamped));
        let by_gate = (up.clamp(-limit, limit) + 1.0) * sigmoid * (1.0 + alpha * clamped * (1.0 - sigmoid));
        (*gate, *up) =
            (if *gate > limit { 0.0 } else { by_gate }, if up.abs() > limit { 0.0 } else { clamped * sigmoid });
    }
}
