//! Choosing the next token from a row of finite logits.

use anyhow::{Result, ensure};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde::{Deserialize, Serialize};

use crate::argmax;

/// The settings for sampling. The filters apply in transformers' order: temperature, top-k, top-p.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sampling {
    /// A temperature of 0 means greedy decoding.
    pub temperature: f64,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub seed: u64,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: None, top_p: None, seed: 0 };

    pub fn check(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, .. } = *self;
        ensure!(
            temperature.is_finite() && temperature >= 0.0,
            "the temperature is {temperature}, but must be 0 or more"
        );
        ensure!(top_k != Some(0), "top-k must be 1 or more");
        ensure!(top_p.is_none_or(|share| share > 0.0 && share <= 1.0), "top-p must be above 0 and at most 1");
        ensure!(
            temperature > 0.0 || (top_k.is_none() && top_p.is_none()),
            "top-k and top-p need a temperature above 0; without one, decoding is greedy"
        );
        Ok(())
    }

    /// Makes a sampler. Each `stream` has its own random numbers, so an item's tokens do not depend on other items.
    pub fn sampler(self, stream: u64) -> Sampler {
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        random.set_stream(stream);
        Sampler { sampling: self, random }
    }
}

pub struct Sampler {
    sampling: Sampling,
    random: ChaCha8Rng,
}

impl Sampler {
    /// Whether the next token is always the best one, so that the logits are not needed.
    pub fn is_greedy(&self) -> bool {
        self.sampling.temperature == 0.0
    }

    pub fn next_token(&mut self, logits: &[f32]) -> u32 {
        let best = argmax(logits);
        if self.is_greedy() {
            return best as u32;
        }
        let candidates = self.candidates(logits, logits[best]);
        let uniform = (self.random.next_u64() >> 11) as f64 / (1u64 << 53) as f64;
        let mut left = uniform * total_mass(&candidates);
        let drawn = candidates.iter().find(|(_, mass)| {
            left -= mass;
            left < 0.0
        });
        drawn.map_or(best as u32, |&(token, _)| token)
    }

    /// The tokens that pass the filters, with unnormalised probabilities.
    fn candidates(&self, logits: &[f32], largest: f32) -> Vec<(u32, f64)> {
        let Sampling { temperature, top_k, top_p, .. } = self.sampling;
        let mass = |&logit: &f32| libm::exp((f64::from(logit) - f64::from(largest)) / temperature);
        let mut candidates: Vec<(u32, f64)> = (0..).zip(logits.iter().map(mass)).collect();
        let best_first = |a: &(u32, f64), b: &(u32, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if let Some(count) = top_k.filter(|&count| count < candidates.len()) {
            candidates.select_nth_unstable_by(count, best_first);
            candidates.truncate(count);
        }
        if top_k.is_some() || top_p.is_some() {
            candidates.sort_unstable_by(best_first);
        }
        if let Some(share) = top_p {
            let mut left = share * total_mass(&candidates);
            candidates.retain(|(_, mass)| {
                let needed = left > 0.0;
                left -= mass;
                needed
            });
        }
        candidates
    }
}

fn total_mass(candidates: &[(u32, f64)]) -> f64 {
    candidates.iter().map(|(_, mass)| mass).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frequencies(temperature: f64, top_k: Option<usize>, top_p: Option<f64>) -> [f64; 4] {
        const DRAWS: usize = 40_000;
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut sampler = Sampling { temperature, top_k, top_p, seed: 5 }.sampler(0);
        let mut shares = [0.0; 4];
        for _ in 0..DRAWS {
            shares[sampler.next_token(&logits) as usize] += 1.0 / DRAWS as f64;
        }
        shares
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        for (got, expected) in [
            (frequencies(0.0, None, None), [0.0, 1.0, 0.0, 0.0]),
            (frequencies(1.0, None, None), [0.1, 0.4, 0.2, 0.3]),
            (frequencies(0.5, None, None), [1.0, 16.0, 4.0, 9.0].map(|mass| mass / 30.0)),
            (frequencies(1.0, Some(3), None), [0.0, 4.0, 2.0, 3.0].map(|mass| mass / 9.0)),
            (frequencies(1.0, None, Some(0.6)), [0.0, 4.0, 0.0, 3.0].map(|mass| mass / 7.0)),
            (frequencies(1.0, Some(2), Some(0.5)), [0.0, 1.0, 0.0, 0.0]),
        ] {
            for (share, wanted) in got.into_iter().zip(expected) {
                assert!((share - wanted).abs() < 0.01 && (wanted > 0.0 || share == 0.0), "{got:?} {expected:?}");
            }
        }
    }
}
