//! Rows of finite logits as probabilities. Every figure has the same bits on every device.

use anyhow::{Context, Result};
use rayon::prelude::*;

use crate::device_matrix::Place;
use crate::{DeviceMatrix, Kernel, Prediction, argmax, largest};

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
fn divergence(lead: f64, [own, other]: [f64; 2]) -> f64 {
    // Rounding can make a divergence that is almost 0 slightly negative.
    (lead + (other - own)).max(0.0)
}

impl Prediction {
    pub fn new(kernel: Kernel, logits: &[f32], gold: u32) -> Self {
        let (best, at) = (argmax(logits), gold as usize);
        let distribution = Distribution::new(kernel, logits, best);
        let rival = if best == at { largest(&logits[..at]).max(largest(&logits[at + 1..])) } else { logits[best] };
        Self::from_figures(gold, [logits[at], rival], best as u32, distribution.log_total)
    }
}

impl DeviceMatrix {
    /// The best token of each row of logits.
    pub fn argmaxes(&self) -> Result<Vec<u32>> {
        Ok(match &self.0 {
            Place::Host(matrix) => matrix.values().par_chunks(matrix.width()).map(|row| argmax(row) as u32).collect(),
            Place::Gpu(matrix) => {
                matrix.predictions(&vec![0; self.row_count()])?.iter().map(|row| row.argmax).collect()
            }
        })
    }

    /// What each row of logits says about its token in `golds`.
    pub fn predictions(&self, kernel: Kernel, golds: &[u32]) -> Result<Vec<Prediction>> {
        match &self.0 {
            Place::Host(matrix) => {
                let rows = matrix.values().par_chunks(matrix.width()).zip(golds);
                Ok(rows.map(|(logits, &gold)| Prediction::new(kernel, logits, gold)).collect())
            }
            Place::Gpu(matrix) => matrix.predictions(golds),
        }
    }

    /// Returns KL(self ‖ others) for each row of logits, given the predictions of both. `others` must be
    /// [beside](Self::is_beside) this matrix.
    pub fn divergences(&self, own: &[Prediction], others: &Self, theirs: &[Prediction]) -> Result<Vec<f64>> {
        let (matrix, others) = self
            .on_gpu()
            .zip(others.on_gpu())
            .filter(|_| self.is_beside(others))
            .context("the logits are on different devices")?;
        let leads = matrix.leads(&Vec::from_iter(own.iter().map(|prediction| prediction.log_total)), others)?;
        let log_totals = own.iter().zip(theirs).map(|(own, other)| [own.log_total, other.log_total]);
        Ok(leads.into_iter().zip(log_totals).map(|(lead, log_totals)| divergence(lead, log_totals)).collect())
    }
}
