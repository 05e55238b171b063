//! The plans of the jobs that feed items to a model.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use kengine_engine::Sampling;
use kengine_host::Limits;
use serde::{Deserialize, Serialize};

use super::path::{lossy, lossy_if_any};
use super::{Design, Input, ModelPlan};
use crate::Format;

/// The user's probes, in the order in which they run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProbePlan {
    /// Each probe is a file, a built-in name or `oci://REF`, perhaps with `ALIAS=` before it.
    pub probes: Vec<String>,
    /// Each option is `PROBE.KEY=VALUE`.
    pub options: Vec<String>,
    /// A run folder whose probes come first, with the options that they had.
    #[serde(serialize_with = "lossy_if_any")]
    pub kept_in: Option<PathBuf>,
    pub limits: Limits,
}

impl ProbePlan {
    pub const NONE: Self = Self { probes: Vec::new(), options: Vec::new(), kept_in: None, limits: Limits::DEFAULT };
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RunPlan {
    pub model: ModelPlan,
    pub input: Input,
    pub probes: ProbePlan,
    pub format: Format,
    pub max_tokens: usize,
    /// Whether an item is refused if the context has no room for `max_tokens`. Otherwise it stops at the context's end.
    pub needs_room: bool,
    pub ignore_eos: bool,
    pub sampling: Sampling,
    /// An item stops once its answer holds one of these texts.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stop: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScorePlan {
    pub model: ModelPlan,
    pub input: Input,
    pub probes: ProbePlan,
    pub format: Format,
    /// The labels to give figures for. An empty list asks for all that look like categories.
    pub by: Vec<String>,
    /// The seed of the bootstrap intervals, and of the tokens that are drawn for gradients.
    pub seed: u64,
    pub shard: Option<Shard>,
    /// The model to compare with, named as `model` is. `None` compares with the same model without its probes.
    #[serde(default)]
    pub against: Option<String>,
    /// Whether the untouched model is left out, although a probe writes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub probed_only: bool,
    /// Where to write the file that `llama-perplexity --kl-divergence` reads.
    #[serde(default, skip_serializing_if = "Option::is_none", serialize_with = "lossy_if_any")]
    pub kl_base: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PatchPlan {
    pub model: ModelPlan,
    pub input: Input,
    pub format: Format,
    /// Each site is a stage, or `experts` for the experts' weighted terms.
    pub sites: Vec<String>,
    /// This and the next two are lists such as `0-3,7`. `None` means all layers that have the site.
    pub layers: Option<String>,
    /// A negative position counts from the prompt's end. `None` means all that are aligned.
    pub positions: Option<String>,
    /// `None` means each expert that either side chose.
    pub experts: Option<String>,
    /// Whether an item's positions are patched all at once, and not each alone.
    pub together: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SweepPlan {
    pub model: ModelPlan,
    pub input: Input,
    pub format: Format,
    /// The labels to give figures for.
    pub by: Vec<String>,
    pub design: Design,
    pub shard: Option<Shard>,
}

/// The source of the tokens that a recording feeds to the model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tokens {
    /// The model continues these items.
    Own(Input),
    /// The model walks the tokens of a recording or a goldens file.
    Followed(#[serde(serialize_with = "lossy")] PathBuf),
    /// The model walks the tokens that an earlier recording followed, as its folder keeps them.
    Given(Input),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordPlan {
    pub model: ModelPlan,
    pub tokens: Tokens,
    pub probes: ProbePlan,
    pub format: Format,
    /// The most tokens to record after each prompt. `None` is allowed only when following another run's tokens, and
    /// then takes all of them.
    pub max_tokens: Option<usize>,
    pub ignore_eos: bool,
    /// The layers whose stages are saved whole, in the syntax of `stage-dump`. `None` means all layers.
    pub whole_layers: Option<String>,
    #[serde(serialize_with = "lossy_if_any")]
    pub goldens: Option<PathBuf>,
    /// Whether the free run is left out, as it is when the followed run had none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub walks_only: bool,
}

impl RecordPlan {
    pub fn follows(&self) -> bool {
        !matches!(self.tokens, Tokens::Own(_))
    }

    pub fn followed(&self) -> Option<&Path> {
        if let Tokens::Followed(path) = &self.tokens { Some(path) } else { None }
    }

    /// Whether generation goes on past an EOS token. Following another run and writing a goldens file both need a fixed
    /// number of tokens, so they always do.
    pub fn ignores_eos(&self) -> bool {
        self.ignore_eos || self.follows() || self.goldens.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ranking {
    Kl,
    DeltaNll,
    Reap,
    Frequency,
    MeanNorm,
    Random,
}

impl Ranking {
    pub fn is_causal(self) -> bool {
        matches!(self, Self::Kl | Self::DeltaNll)
    }
}

/// Which experts a pruning removes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Choice {
    /// Each layer keeps this many experts.
    Keep { count: usize, by: Ranking },
    /// The experts in a file, or in a list such as `3:7,5:1`, are removed.
    Remove(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PrunePlan {
    #[serde(serialize_with = "lossy")]
    pub sweep: PathBuf,
    pub model: ModelPlan,
    /// Whether the user named the model. If not, the sweep's record says where it is.
    pub names_model: bool,
    pub choice: Choice,
    pub seed: u64,
    /// The number of rounds in which the experts go. `None` is one round, which needs only the sweep's figures.
    #[serde(default)]
    pub rounds: Option<usize>,
    /// The text on which the pruned model is measured. `None` stands for the sweep's corpus.
    #[serde(default)]
    pub held_out: Option<Input>,
}

/// One of the parts in which a job is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub index: usize,
    pub count: usize,
}

impl Shard {
    const MAX_COUNT: usize = 4096;

    pub fn check(self) -> Result<()> {
        let Self { index, count } = self;
        ensure!((1..=Self::MAX_COUNT).contains(&count), "there can be 1 to {} shards", Self::MAX_COUNT);
        ensure!(index < count, "shards count from 0, so the last is {}/{count}", count - 1);
        Ok(())
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers =
            text.split_once('/').and_then(|(index, count)| index.trim().parse().ok().zip(count.trim().parse().ok()));
        let shard = numbers.map(|(index, count)| Self { index, count }).context("expected I/N, such as 0/4")?;
        shard.check().map(|()| shard)
    }
}
