//! A seeded sample of a stream whose length is not known.

use std::collections::BTreeMap;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// Each value draws a number, and the values with the smallest numbers are kept. So a smaller sample with the same seed
/// is the beginning of a larger one.
pub(crate) struct Sample<T> {
    random: ChaCha8Rng,
    size: usize,
    kept: BTreeMap<[u64; 2], T>,
}

impl<T> Sample<T> {
    pub fn new(size: usize, seed: u64) -> Self {
        Self { random: ChaCha8Rng::seed_from_u64(seed), size, kept: BTreeMap::new() }
    }

    pub fn offer(&mut self, value: T) {
        // 128 bits make it certain enough that no two values draw the same number.
        self.kept.insert([self.random.next_u64(), self.random.next_u64()], value);
        if self.kept.len() > self.size {
            self.kept.pop_last();
        }
    }

    pub fn into_values(self) -> impl Iterator<Item = T> {
        self.kept.into_values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_is_as_likely_to_be_kept() {
        let mut counts = [0; 10];
        for seed in 0..5000 {
            let mut sample = Sample::new(3, seed);
            (0..10).for_each(|value| sample.offer(value));
            sample.into_values().for_each(|value| counts[value] += 1);
        }
        // Each count is binomial, with a mean of 1500 and a standard deviation of 32.
        assert!(counts.iter().all(|count| (1370..1630).contains(count)), "{counts:?}");
    }
}
