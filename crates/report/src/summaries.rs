//! The parts of each job's summary that the page's headline reads.
//!
//! A summary may be from any release, so these types name only what they need. A field that is not optional here
//! must be there, and a summary that lacks it is an error rather than a zero on the page.

use kengine_base::{counted, figure};
use kengine_store::plan::{Method, Mode, Scope};
use kengine_store::{Basis, Figure};
use serde::Deserialize;

pub(crate) fn number(value: Option<Figure>) -> String {
    figure(value.map(|Figure(value)| value))
}

#[derive(Deserialize)]
pub(crate) struct Generation {
    pub items: usize,
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
}

/// Another engine's recording may have any of these fields, or no summary at all.
#[derive(Default, Deserialize)]
pub(crate) struct Recording {
    pub items: Option<usize>,
    pub decode_positions: Option<usize>,
    pub free_divergences: Option<usize>,
}

/// What an ablation or a probe did to the predictions.
#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Effect {
    pub kl: Option<Figure>,
    pub delta_nll: Option<Figure>,
    pub delta_nll_low: Option<Figure>,
    pub delta_nll_high: Option<Figure>,
    pub flips: Option<Figure>,
}

impl Effect {
    /// Words the change in NLL and the flips.
    pub fn describe(&self, is_estimate: bool) -> String {
        let interval = match self.delta_nll_low.zip(self.delta_nll_high) {
            Some((Figure(low), Figure(high))) if low <= 0.0 && high >= 0.0 => {
                format!("95% interval {} to {}, which includes 0", figure(low), figure(high))
            }
            Some((Figure(low), Figure(high))) => format!("95% interval {} to {}", figure(low), figure(high)),
            None => "too little text for an interval".into(),
        };
        let estimated = if is_estimate { "an estimated " } else { "" };
        let flips = self.flips.map_or(String::new(), |Figure(flips)| {
            format!(", and the likeliest token changes at {estimated}{}", counted(flips.round() as usize, "position"))
        });
        format!("The NLL changes by {estimated}{} nats a token ({interval}){flips}.", number(self.delta_nll))
    }
}

/// The warnings that a job kept. The first release kept none.
#[derive(Deserialize)]
pub(crate) struct Warned {
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Deserialize)]
pub(crate) struct Score {
    pub items: usize,
    pub tokens: usize,
    pub perplexity: Option<Figure>,
    pub untouched_perplexity: Option<Figure>,
    pub questions: Option<usize>,
    pub choice_accuracy: Option<f64>,
    pub untouched_choice_accuracy: Option<f64>,
    #[serde(flatten)]
    pub effect: Effect,
}

#[derive(Deserialize)]
pub(crate) struct Sweep {
    pub mode: Option<Mode>,
    pub scope: Option<Scope>,
    pub items: usize,
    pub tokens: usize,
    pub cells: usize,
    pub unobserved: usize,
    pub together: Option<Set>,
    pub method: Option<Method>,
    #[serde(default)]
    pub accuracy: Vec<Accuracy>,
    #[serde(default)]
    pub unchecked_super_experts: Vec<[usize; 2]>,
}

#[derive(Deserialize)]
pub(crate) struct Accuracy {
    pub sample: String,
    pub cells: usize,
    pub spearman: Option<f64>,
    pub median_ratio: Option<f64>,
}

#[derive(Deserialize)]
pub(crate) struct Set {
    pub cells: String,
    pub random_sets: usize,
    pub random_as_strong: Option<usize>,
    pub p_value: Option<f64>,
    #[serde(default)]
    pub matched_sets: usize,
    pub matched_as_strong: Option<usize>,
    pub matched_p_value: Option<f64>,
    pub frequency: Option<f64>,
    pub matched_median_frequency: Option<f64>,
    #[serde(flatten)]
    pub basis: Basis,
    #[serde(flatten)]
    pub effect: Effect,
}

#[derive(Deserialize)]
pub(crate) struct Patching {
    pub items: usize,
    pub patches: usize,
    pub unchanged: usize,
    pub prompt_metric: Figure,
    pub donor_metric: Figure,
    pub strongest: Vec<Patch>,
}

#[derive(Deserialize)]
pub(crate) struct Patch {
    pub item: u32,
    #[serde(flatten)]
    pub site: Stage,
    pub expert: Option<usize>,
    pub position: Option<usize>,
    pub recovered: f64,
}

#[derive(Deserialize)]
pub(crate) struct Pruning {
    pub experts: usize,
    pub experts_before: usize,
    #[serde(default)]
    pub held_out: bool,
    #[serde(flatten)]
    pub effect: Effect,
}

#[derive(Deserialize)]
pub(crate) struct Comparison {
    pub verdict: String,
    pub compared: usize,
    pub flips: Option<usize>,
    pub near_ties: Option<usize>,
    pub hard: Option<usize>,
    pub kl: Option<Figure>,
    pub not_compared: Vec<String>,
    pub rows_compared: usize,
    pub first_divergence: Option<Stage>,
    pub first_beyond_rounding: Option<Stage>,
    pub reference: Side,
    pub candidate: Side,
}

#[derive(Deserialize)]
pub(crate) struct Side {
    pub name: String,
    pub format: String,
    pub model: Option<String>,
    pub engine: Option<String>,
    pub precision: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct Stage {
    pub layer: Option<usize>,
    pub stage: String,
}

#[derive(Deserialize)]
pub(crate) struct Explanation {
    pub verdict: String,
    pub reason: String,
    pub suspects: Vec<Stage>,
    pub stages_checked: usize,
    pub pattern: Option<String>,
    pub routing: Option<RoutingShare>,
    pub comparison: Comparison,
}

#[derive(Deserialize)]
pub(crate) struct RoutingShare {
    pub share: Option<Figure>,
}
