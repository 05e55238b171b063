//! What a row of logits says about the token that really comes next.

use kengine_engine::{Distribution, Kernel, argmax, largest};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Prediction {
    pub gold: u32,
    pub nll: f64,
    /// The largest logit other than the gold token's.
    pub rival: f32,
    /// The lead of the gold token's logit over `rival`.
    pub margin: f32,
    pub argmax: u32,
    pub log_total: f64,
}

impl Prediction {
    pub fn new(kernel: Kernel, logits: &[f32], gold: u32) -> Self {
        let (best, at) = (argmax(logits), gold as usize);
        let distribution = Distribution::new(kernel, logits, best);
        let rival = if best == at { largest(&logits[..at]).max(largest(&logits[at + 1..])) } else { logits[best] };
        Self {
            gold,
            nll: distribution.nll(gold),
            rival,
            margin: logits[at] - rival,
            argmax: best as u32,
            log_total: distribution.log_total,
        }
    }

    pub fn is_correct(&self) -> bool {
        self.argmax == self.gold
    }
}

/// The change from the untouched model's prediction to the altered model's, at one token or summed over many.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Change {
    pub delta_nll: f64,
    /// The divergence KL(untouched ‖ altered), in nats.
    pub kl: f64,
    /// The number of positions at which the argmax changed.
    pub flips: u64,
}

impl std::ops::AddAssign for Change {
    fn add_assign(&mut self, other: Self) {
        self.delta_nll += other.delta_nll;
        self.kl += other.kl;
        self.flips += other.flips;
    }
}
