//! A row of finite logits as probabilities. Every figure has the same bits on every CPU.

use crate::Kernel;

#[derive(Clone, Copy, Debug)]
pub struct Distribution<'a> {
    pub kernel: Kernel,
    pub logits: &'a [f32],
    /// The logarithm of the softmax's denominator.
    pub log_total: f64,
}

impl<'a> Distribution<'a> {
    /// `best` is the index of the largest logit.
    pub fn new(kernel: Kernel, logits: &'a [f32], best: usize) -> Self {
        let largest = logits[best].into();
        Self { kernel, logits, log_total: largest + libm::log(kernel.sum_exp(logits, largest)) }
    }

    /// The negative log-likelihood of a token, in nats.
    pub fn nll(&self, token: u32) -> f64 {
        self.log_total - f64::from(self.logits[token as usize])
    }

    /// KL(self ‖ other) over the whole vocabulary, in nats. Equal logits give exactly 0.
    pub fn divergence(&self, other: &Self) -> f64 {
        let lead = self.kernel.expected_difference(self.logits, self.log_total, other.logits);
        divergence(lead, [self.log_total, other.log_total])
    }
}

/// Completes a KL divergence from `lead`, the mean difference of the logits under the first distribution.
pub(crate) fn divergence(lead: f64, [own, other]: [f64; 2]) -> f64 {
    // Rounding can make a divergence that is almost 0 slightly negative.
    (lead + (other - own)).max(0.0)
}
