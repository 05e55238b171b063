//! Random choices that depend only on a seed, their use and a key, never on what else is drawn.

use std::collections::BTreeSet;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};

/// What random numbers are drawn for. The discriminants go into the seed, so changing one changes seeded results.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    Bootstrap = 0,
    Replacement = 1,
    Tokens = 2,
    Set = 3,
    Pruning = 4,
    Labels = 5,
    Audit = 6,
    MatchedSet = 7,
}

pub(crate) struct Draws(ChaCha8Rng);

impl Draws {
    pub fn new(seed: u64, purpose: Use, key: [usize; 2]) -> Self {
        let words = [seed, purpose as u64, key[0] as u64, key[1] as u64].map(u64::to_le_bytes);
        Self(ChaCha8Rng::from_seed(std::array::from_fn(|byte| words[byte / 8][byte % 8])))
    }

    /// Draws a uniform number below `limit`. The bias is under `limit / 2^64`.
    pub fn below(&mut self, limit: usize) -> usize {
        ((u128::from(self.0.next_u64()) * limit as u128) >> 64) as usize
    }

    /// Draws a uniform number from 0 up to 1.
    pub fn uniform(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Draws `count` distinct numbers below `limit`, or all of them if there are fewer. Every subset is equally likely
    /// (Floyd's method).
    pub fn subset(&mut self, count: usize, limit: usize) -> BTreeSet<usize> {
        let mut chosen = BTreeSet::new();
        for top in limit.saturating_sub(count)..limit {
            if !chosen.insert(self.below(top + 1)) {
                chosen.insert(top);
            }
        }
        chosen
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn every_subset_is_as_likely() {
        let mut counts = BTreeMap::<_, u32>::new();
        for key in 0..20_000 {
            *counts.entry(Draws::new(1, Use::Set, [key, 0]).subset(2, 5)).or_default() += 1;
        }
        // Four standard deviations around 2000.
        assert!(counts.len() == 10 && counts.values().all(|count| count.abs_diff(2000) < 170), "{counts:?}");
        assert_eq!(Draws::new(1, Use::Set, [0, 0]).subset(9, 3), [0, 1, 2].into());
    }
}
