//! Sums over a whole vocabulary. They are in f64, because a KL of 1e-7 is a difference between two sums near 10.

use super::SUMS;
use super::simd::Simd;

/// Computes `e^x` for `x <= 0`, to about one unit in the last place. Results below `e^-700` are 0.
#[inline(always)]
fn exp(x: f64) -> f64 {
    /// Adding this leaves the nearest integer in the low bits of the sum.
    const ROUNDER: f64 = (3u64 << 51) as f64;
    /// The rounding error of `LN_2`: the true value minus the f64.
    const LN_2_LOW: f64 = 2.319_046_813_846_299_6e-17;
    /// The Taylor coefficients `1 / n!`.
    const TAYLOR: [f64; 14] = {
        let (mut terms, mut n) = ([1.0; 14], 2);
        while n < terms.len() {
            terms[n] = terms[n - 1] / n as f64;
            n += 1;
        }
        terms
    };

    let rounded = x.mul_add(std::f64::consts::LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let rest = twos.mul_add(-LN_2_LOW, twos.mul_add(-std::f64::consts::LN_2, x));
    let mut series: f64 = 0.0;
    for power in 0..TAYLOR.len() {
        series = series.mul_add(rest, TAYLOR[TAYLOR.len() - 1 - power]);
    }
    let scale = f64::from_bits(rounded.to_bits().wrapping_add(1023) << 52);
    if x < -700.0 { 0.0 } else { series * scale }
}

/// Adds `term(left[i], right[i])` to partial sum `i % SUMS`, and then adds up the partial sums in order.
#[inline(always)]
fn sum(left: &[f32], right: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    let mut sums = [0.0; SUMS];
    let ((left, left_tail), (right, right_tail)) = (left.as_chunks::<SUMS>(), right.as_chunks::<SUMS>());
    for (left, right) in left.iter().zip(right) {
        for lane in 0..SUMS {
            sums[lane] += term(left[lane].into(), right[lane].into());
        }
    }
    for (sum, (&left, &right)) in sums.iter_mut().zip(left_tail.iter().zip(right_tail)) {
        *sum += term(left.into(), right.into());
    }
    sums.into_iter().sum()
}

/// The sum of `e^(logit - largest)`.
#[inline(always)]
pub(super) fn sum_exp(_: impl Simd, logits: &[f32], largest: f64) -> f64 {
    sum(
        logits,
        logits,
        #[inline(always)]
        |logit, _| exp(logit - largest),
    )
}

/// The mean of `logits - others` under the softmax of `logits`.
#[inline(always)]
pub(super) fn expected_difference(_: impl Simd, logits: &[f32], log_total: f64, others: &[f32]) -> f64 {
    sum(
        logits,
        others,
        #[inline(always)]
        |logit, other| exp(logit - log_total) * (logit - other),
    )
}
