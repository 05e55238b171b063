//! How far apart two rows are, from their values or from what digests tell of them.

use kengine_recording::Float;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Difference {
    /// Whether any bit differs.
    pub differs: bool,
    /// The distance in ULPs of the value that is furthest off. It is infinite if only one side's value is finite.
    pub ulps: f64,
    /// Whether `ulps` is exact, and not only a lower bound.
    pub is_exact: bool,
    /// The Euclidean distance between the rows, divided by the reference's norm.
    pub error: Option<f64>,
    /// The absolute difference of the rows' sums, relative to the reference's sum.
    pub sum_drift: Option<f64>,
}

/// Returns `|difference / size|`. The ratio is 0 whenever `difference` is 0, and infinite if only `size` is 0.
fn relative(difference: f64, size: f64) -> Option<f64> {
    Some(if difference == 0.0 { 0.0 } else { (difference / size).abs() })
}

impl Difference {
    pub const NONE: Self = Self { differs: false, ulps: 0.0, is_exact: true, error: Some(0.0), sum_drift: Some(0.0) };

    /// Compares two rows value by value. A small value is mostly a sum of larger ones and carries their rounding, so no
    /// value's ULP is taken as less than that of the row's root mean square.
    pub fn of_values(reference: &[f32], candidate: &[f32], float: Float) -> Self {
        let pairs = || reference.iter().copied().zip(candidate.iter().copied());
        let is_same = |(a, b): (f32, f32)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        if pairs().all(is_same) {
            return Self::NONE;
        }
        if pairs().any(|(a, b)| !(is_same((a, b)) || a.is_finite() && b.is_finite())) {
            return Self {
                differs: true,
                ulps: f64::INFINITY,
                is_exact: true,
                error: Some(f64::INFINITY),
                sum_drift: Some(f64::INFINITY),
            };
        }
        let finite = || pairs().filter(|(a, _)| a.is_finite()).map(|(a, b)| (f64::from(a), f64::from(b)));
        let [sum, squares, drift, distance] = finite().fold([0.0; 4], |[sum, squares, drift, distance], (a, b)| {
            [sum + a, squares + a * a, drift + (a - b), distance + (a - b) * (a - b)]
        });
        let floor = (squares / reference.len() as f64).sqrt();
        let ulps = finite().map(|(a, b)| (a - b).abs() / float.ulp(a.abs().max(floor) as f32)).fold(0.0, f64::max);
        let (error, sum_drift) = (relative(distance.sqrt(), squares.sqrt()), relative(drift, sum));
        Self { differs: true, ulps, is_exact: true, error, sum_drift }
    }

    /// Compares the positions that a sparse-attention indexer selected, in any order. A different selection is not a
    /// matter of rounding, so the difference has no size.
    pub fn of_picks(reference: &[f32], candidate: &[f32]) -> Self {
        let [ours, theirs] = [reference, candidate].map(|picks| {
            let mut picks: Vec<f32> = picks.iter().copied().filter(|&pick| pick >= 0.0).collect();
            picks.sort_unstable_by(f32::total_cmp);
            picks
        });
        Self { differs: ours != theirs, ..Self::default() }
    }

    pub fn of_digests(reference: Digest, candidate: Digest, float: Float) -> Self {
        if reference.hash == candidate.hash {
            return Self { error: None, ..Self::NONE };
        }
        let sum_drift = relative(reference.sum - candidate.sum, reference.sum);
        if reference.max.is_finite() != candidate.max.is_finite() {
            return Self { differs: true, ulps: f64::INFINITY, is_exact: true, error: Some(f64::INFINITY), sum_drift };
        }
        // Some value differs by at least as much as the maxima do, and the rows by at least as much as their norms.
        let gap = (reference.max - candidate.max).abs() - reference.resolution.max(candidate.resolution);
        let by_max = gap / float.ulp(reference.max as f32);
        let norms = [reference.sq.sqrt(), candidate.sq.sqrt()];
        let by_norm =
            ((norms[0] - norms[1]).abs() / norms[0] - f64::from(f32::EPSILON)) / float.epsilon() / 2f64.sqrt();
        let ulps = [by_max, by_norm].into_iter().filter(|bound| bound.is_finite()).fold(0.0, f64::max);
        Self { differs: true, ulps, is_exact: false, error: None, sum_drift }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Digest {
    pub hash: u32,
    pub sum: f64,
    pub sq: f64,
    pub max: f64,
    /// The precision that `max` may have lost when it was printed.
    pub resolution: f64,
}

impl Digest {
    pub fn of_row(values: &[f32]) -> Self {
        let kengine_host::Digest { sum, sq, max, hash } = kengine_host::digest(values);
        Self { hash, sum, sq, max: max.into(), resolution: 0.0 }
    }

    pub fn from_log(hash: f64, sum: f64, sq: f64, max: f64) -> Self {
        Self { hash: hash as u32, sum, sq, max, resolution: 1e-6 }
    }

    /// The digest that a stage log has before any value is added.
    pub const EMPTY_LOG: Self = Self { hash: 2_166_136_261, sum: 0.0, sq: 0.0, max: 0.0, resolution: 0.0 };

    /// Adds values as a stage log does: in bf16, and with a step of the hash for each.
    pub fn log(&mut self, values: &[f32]) {
        for rounded in values.iter().map(|&value| half::bf16::from_f32(value)) {
            let value = rounded.to_f64();
            self.hash = (self.hash ^ u32::from(rounded.to_bits())).wrapping_mul(16_777_619);
            (self.sum, self.sq, self.max) = (self.sum + value, self.sq + value * value, self.max.max(value.abs()));
        }
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    use super::*;

    /// The example of vllm.cpp's format.
    #[test]
    fn a_logged_hash_takes_a_step_for_each_word() {
        let mut digest = Digest::EMPTY_LOG;
        digest.log(&[1.0, -2.0, 0.5, 0.25]);
        assert_eq!((digest.hash, digest.sum, digest.sq, digest.max), (0xedda_1815, -0.25, 5.3125, 2.0));
    }

    #[test]
    fn ulps_are_those_of_the_value_or_of_the_root_mean_square() {
        let ulps = |candidate: [f32; 4], float| Difference::of_values(&[4.0, 2.0, 2.0, 0.0], &candidate, float).ulps;
        assert_eq!(ulps([4.0 + 3.0 / 32.0, 2.0, 2.0, 0.0], Float::Bf16), 3.0);
        assert_eq!(ulps([4.0, 2.0, 2.0, 1.0 / 128.0], Float::Bf16), 0.5);
        assert_eq!(ulps([4f32.next_up(), 2.0, 2.0, 0.0], Float::F32), 1.0);
        assert_eq!(ulps([4.0, 2.0, f32::NAN, 0.0], Float::F32), f64::INFINITY);
        assert!(Difference::of_values(&[0.0], &[-0.0], Float::F32).differs);
    }

    #[test]
    fn digests_never_claim_more_ulps_than_the_values_have() {
        let mut random = ChaCha8Rng::seed_from_u64(6);
        let mut draw = || random.next_u32() as f32 / u32::MAX as f32 - 0.5;
        let mut telling = 0;
        for _ in 0..2000 {
            let (noise, scale) = (draw().powi(5), 1.0 + 4.0 * draw().powi(3));
            let reference: Vec<f32> = (0..9).map(|_| draw().powi(3) * 100.0).collect();
            let candidate: Vec<f32> = reference.iter().map(|value| value * scale + noise * draw()).collect();
            let bound = Difference::of_digests(Digest::of_row(&reference), Digest::of_row(&candidate), Float::Bf16);
            assert!(bound.ulps <= Difference::of_values(&reference, &candidate, Float::Bf16).ulps * 1.000_001);
            telling += usize::from(bound.ulps > 4.0);
        }
        assert!(telling > 500, "{telling}");
    }
}
