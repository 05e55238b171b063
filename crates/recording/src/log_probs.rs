//! A row of log-probabilities in 16-bit steps, as llama.cpp stores it.

use kengine_engine::largest;

/// A row keeps the logits that are within this many nats of its largest.
const RANGE: f32 = 16.0;

/// A row is a scale, the least log-probability, and an even number of steps.
pub(crate) fn row_bytes(vocabulary: usize) -> usize {
    2 * size_of::<f32>() + vocabulary.next_multiple_of(2) * size_of::<u16>()
}

/// Encodes one row. `log_total` is the logarithm of the sum of the logits' exponentials.
pub fn encode(logits: &[f32], log_total: f64) -> Vec<u8> {
    let most = largest(logits);
    let least = logits.iter().copied().fold(most, f32::min).max(most - RANGE);
    let scale = (most - least) / f32::from(u16::MAX);
    let mut row = [scale, (f64::from(least) - log_total) as f32].map(f32::to_le_bytes).concat();
    let step = |logit: f32| if logit > least { ((logit - least) / scale).round_ties_even() as u16 } else { 0 };
    row.extend(logits.iter().flat_map(|&logit| step(logit).to_le_bytes()));
    row.resize(row_bytes(logits.len()), 0);
    row
}

/// Whether a row's largest log-probability is one that a distribution can have. That of a row of zeros is not.
pub(crate) fn is_sound(row: &[u8], vocabulary: usize) -> bool {
    const ROUNDING: f32 = 1e-3;
    let [scale, least] = [0, 1].map(|index| f32::from_le_bytes(row.as_chunks().0[index]));
    let (most, of_uniform) = (scale.mul_add(u16::MAX.into(), least), -(vocabulary as f32).ln());
    scale >= 0.0 && (of_uniform - ROUNDING..=ROUNDING).contains(&most) && least <= of_uniform + ROUNDING
}

/// Decodes one row. A token that lay out of [`RANGE`] gets minus infinity.
pub(crate) fn decode(row: &[u8], vocabulary: usize) -> impl Iterator<Item = f32> {
    let [scale, least] = [0, 1].map(|index| f32::from_le_bytes(row.as_chunks().0[index]));
    let is_clipped = scale * f32::from(u16::MAX) > RANGE * 0.9999;
    let value = move |&step: &[u8; 2]| match u16::from_le_bytes(step) {
        0 if is_clipped => f32::NEG_INFINITY,
        step => scale.mul_add(step.into(), least),
    };
    row[2 * size_of::<f32>()..].as_chunks().0[..vocabulary].iter().map(value)
}

/// Fills in the tokens that only `own` has clipped. Each gets the value that `other` gives it, relative to the largest,
/// or else the most that would have been clipped. So the clipping itself adds nothing to a KL.
pub fn unclipped(own: &[f32], other: &[f32]) -> Vec<f32> {
    let (ours, theirs) = (largest(own), largest(other));
    let filled =
        |(&own, &other): (&f32, &f32)| if own == f32::NEG_INFINITY { ours + (other - theirs).min(-RANGE) } else { own };
    own.iter().zip(other).map(filled).collect()
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn a_row_keeps_each_log_probability_to_half_a_step_or_clips_it() {
        let mut random = ChaCha8Rng::seed_from_u64(9);
        for (vocabulary, spread) in (1..40).flat_map(|size| [(size, 0.0), (size, 3.0), (size, 40.0)]) {
            let logits = Vec::from_iter((0..vocabulary).map(|_| spread * (random.next_u32() as f32 / u32::MAX as f32)));
            let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            let row = encode(&logits, log_total);
            assert!(is_sound(&row, vocabulary) && is_sound(&vec![0; row.len()], vocabulary) == (vocabulary == 1));
            assert_eq!(row.len(), 8 + 4 * usize::div_ceil(vocabulary, 2));
            for (got, &logit) in decode(&row, vocabulary).zip(&logits) {
                let is_out = logit <= largest(&logits) - 15.9998;
                assert!(if is_out {
                    got == f32::NEG_INFINITY
                } else {
                    (f64::from(got - logit) + log_total).abs() < 1.3e-4
                });
            }
        }
    }
}
