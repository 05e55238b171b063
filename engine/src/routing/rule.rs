//! How a model scores, limits and weighs its experts.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::{Slot, Standing};
use crate::formats::Config;
use crate::ranking::{largest, top};

/// How a router logit becomes a score for top-k, and a routing weight. A bias affects only the choice, never a weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Gate {
    /// Top-k on the logits, and then a softmax.
    #[default]
    SoftmaxOfChosen,
    /// A softmax over all experts, and then top-k.
    Softmax,
    /// Top-k on `logit + bias`. The weight is the logit's sigmoid.
    BiasBeforeSigmoid,
    /// Top-k on `sigmoid(logit) + bias`. The weight is that sigmoid.
    BiasAfterSigmoid,
}

/// Group-limited routing: the experts form `count` equal groups, and top-k chooses only from the best `kept` groups.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    pub count: usize,
    pub kept: usize,
    /// A group's score is the sum of this many of its best scores.
    pub scored_by: usize,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct RoutingRule {
    pub experts: usize,
    pub top_k: usize,
    pub gate: Gate,
    pub renormalises: bool,
    /// The factor on the final routing weights.
    pub scale: f32,
    /// A further factor on each expert's weight, or an empty list.
    pub expert_scales: Arc<[f32]>,
    pub groups: Option<Groups>,
    /// The selection bias of each expert, or an empty list. It is f32 in every precision.
    pub bias: Arc<[f32]>,
}

fn sigmoid(logit: f32) -> f64 {
    1.0 / (1.0 + libm::exp(-f64::from(logit)))
}

impl RoutingRule {
    pub fn new(experts: usize, top_k: usize, gate: Gate, renormalises: bool) -> Result<Self> {
        ensure!(top_k <= experts, "num_experts_per_tok is {top_k}, but there are only {experts} experts");
        Ok(Self { experts, top_k, gate, renormalises, scale: 1.0, ..Self::default() })
    }

    /// Reads the rule from a config. `count_key` is what the family's published checkpoints call the number of experts.
    pub fn from_config(config: &Config, count_key: &str, gate: Gate, renormalises: bool) -> Result<Self> {
        Self::new(config.experts(count_key)?, config.size("num_experts_per_tok")?, gate, renormalises)
    }

    pub fn limit_to_groups(&mut self, count: usize, kept: usize) -> Result<()> {
        // DeepSeek-V2, which has a softmax, goes by a group's best expert, and its successors by the best two.
        let scored_by = if self.gate == Gate::Softmax { 1 } else { 2 };
        let (experts, size) = (self.experts, self.experts / count);
        ensure!(kept <= count, "topk_group is {kept}, but n_group is only {count}");
        ensure!(
            count == 1 || (size * count == experts && size >= scored_by),
            "{experts} experts do not make {count} equal groups (n_group) of {scored_by} or more"
        );
        ensure!(
            kept * size >= self.top_k,
            "{kept} groups (topk_group) of {size} experts cannot fill {} slots",
            self.top_k
        );
        self.groups = (count > 1).then_some(Groups { count, kept, scored_by });
        Ok(())
    }

    pub(super) fn check_expert(&self, expert: u32) -> Result<usize> {
        ensure!(
            (expert as usize) < self.experts,
            "expert {expert} does not exist: the model has experts 0 to {}",
            self.experts - 1
        );
        Ok(expert as usize)
    }

    /// Returns the values that rank a row's experts, with minus infinity for one that is excluded or in a rejected
    /// group. The softmax is left out, because it keeps the order and could round two logits into a tie.
    pub(super) fn ranking(&self, logits: &[f32], standings: &[Standing]) -> Vec<f32> {
        let score = |(expert, (&logit, &standing)): (usize, (&f32, &Standing))| match self.gate {
            _ if standing == Standing::Excluded => f32::NEG_INFINITY,
            Gate::SoftmaxOfChosen | Gate::Softmax => logit,
            Gate::BiasBeforeSigmoid => logit + self.bias[expert],
            Gate::BiasAfterSigmoid => sigmoid(logit) as f32 + self.bias[expert],
        };
        let mut scores: Vec<f32> = logits.iter().zip(standings).enumerate().map(score).collect();
        if let Some(Groups { count, kept, scored_by }) = self.groups {
            let group_score = |group: &[f32]| top(group, scored_by).iter().map(|&(score, _)| score).sum();
            let size = self.experts / count;
            for (_, rejected) in top(&scores.chunks(size).map(group_score).collect::<Vec<f32>>(), count).split_off(kept)
            {
                scores[rejected as usize * size..][..size].fill(f32::NEG_INFINITY);
            }
        }
        scores
    }

    /// The scores that the model's own code gives to top-k.
    pub(super) fn selection_scores(&self, logits: &[f32], standings: &[Standing]) -> Vec<f32> {
        let mut scores = self.ranking(logits, standings);
        if self.gate == Gate::Softmax {
            // A rejected group's experts still take part in the softmax.
            let shares = self.shares_of_all(logits, standings);
            scores
                .iter_mut()
                .zip(shares)
                .filter(|(score, _)| score.is_finite())
                .for_each(|(score, share)| *score = share as f32);
        }
        scores
    }

    /// The derivative by its logit of the logarithm of an expert's weight, before any normalisation.
    pub(super) fn log_slope(&self, logit: f32) -> f64 {
        match self.gate {
            Gate::SoftmaxOfChosen | Gate::Softmax => 1.0,
            Gate::BiasBeforeSigmoid | Gate::BiasAfterSigmoid => sigmoid(-logit),
        }
    }

    /// The softmax over all experts that are not excluded.
    pub(super) fn shares_of_all(&self, logits: &[f32], standings: &[Standing]) -> Vec<f64> {
        let present = |(&logit, &standing): (&f32, &Standing)| {
            if standing == Standing::Excluded { f32::NEG_INFINITY } else { logit }
        };
        let logits: Vec<f32> = logits.iter().zip(standings).map(present).collect();
        logits.iter().copied().map(softmax(&logits)).collect()
    }

    /// Whether excluding an expert can change a row that did not choose it.
    pub fn couples_experts(&self) -> bool {
        self.groups.is_some() || self.shares_among_all()
    }

    /// Whether a weight is a share of a softmax over all experts.
    pub(super) fn shares_among_all(&self) -> bool {
        matches!(self.gate, Gate::SoftmaxOfChosen | Gate::Softmax) && !self.renormalises
    }

    /// The weights of a row's chosen experts before any factor, in the order of their slots.
    pub(super) fn shares(&self, logits: &[f32], standings: &[Standing], slots: &[Option<Slot>]) -> Vec<f64> {
        let chosen: Vec<f32> = slots.iter().flatten().map(|slot| logits[slot.expert as usize]).collect();
        match self.gate {
            Gate::SoftmaxOfChosen | Gate::Softmax => {
                let present = logits.iter().zip(standings).filter(|&(_, &standing)| standing != Standing::Excluded);
                let rivals =
                    if self.renormalises { chosen.clone() } else { present.map(|(&logit, _)| logit).collect() };
                chosen.into_iter().map(softmax(&rivals)).collect()
            }
            Gate::BiasBeforeSigmoid | Gate::BiasAfterSigmoid => {
                let shares: Vec<f64> = chosen.into_iter().map(sigmoid).collect();
                let total = if self.renormalises { shares.iter().sum::<f64>() + 1e-20 } else { 1.0 };
                shares.into_iter().map(|share| share / total).collect()
            }
        }
    }

    pub(super) fn weigh(&self, logits: &[f32], standings: &[Standing], slots: &mut [Option<Slot>]) {
        let shares = self.shares(logits, standings, slots);
        for (slot, share) in slots.iter_mut().flatten().zip(shares) {
            let own_scale = self.expert_scales.get(slot.expert as usize).copied().unwrap_or(1.0);
            slot.weight = (share * f64::from(self.scale) * f64::from(own_scale)) as f32;
        }
    }
}

/// Returns a function that maps a logit to its softmax probability among `logits`.
fn softmax(logits: &[f32]) -> impl Fn(f32) -> f64 + use<> {
    let largest = f64::from(largest(logits));
    let mass = move |logit: f32| libm::exp(f64::from(logit) - largest);
    let total: f64 = logits.iter().copied().map(mass).sum();
    move |logit| mass(logit) / total
}
