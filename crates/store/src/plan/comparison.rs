//! The plans of the jobs that compare two runs.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use kengine_engine::Operation;
use serde::{Deserialize, Serialize};

use super::ModelPlan;
use super::path::lossy;
use crate::Format;

/// One of the two runs of a comparison, as the user names it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Side {
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// The token positions of the forward passes in a log or a trace, such as `0-4,skip,4-`.
    pub positions: Option<String>,
    /// The arm to read, if the run is a stage log.
    pub arm: Option<String>,
}

/// The gate that a candidate must pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// A flip whose logit gap is more than this many nats is hard.
    pub band: f64,
    /// A flip is also hard if the reference's token is not in the candidate's top-k, for this k.
    pub top: usize,
    /// The decode positions that are judged.
    pub window: Option<RangeInclusive<usize>>,
    /// A decode position is judged only if it lies within this many steps, counting the prompt's tokens.
    pub walk_steps: Option<usize>,
    /// The largest difference, in ULPs, that rounding explains. `None` takes the default for the runs' precision.
    pub rounding_ulps: Option<f64>,
}

impl Rule {
    pub fn judges(&self, decode_position: usize, prompt_length: usize) -> bool {
        self.window.as_ref().is_none_or(|window| window.contains(&decode_position))
            && self.walk_steps.is_none_or(|steps| prompt_length + decode_position < steps)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ComparePlan {
    pub reference: Side,
    pub candidate: Side,
    /// Whether the user named one file for both sides.
    pub needs_two_arms: bool,
    /// The length of the prompt, for logs that do not record it.
    pub prompt_length: Option<usize>,
    pub rule: Rule,
    /// The kernel that computes the KL. `None` asks for the fastest.
    pub kernel: Option<String>,
    pub format: Format,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum Repair {
    /// kengine runs the candidate again with these kinds of operation taken from the reference.
    Kinds(Vec<Operation>),
    /// The recording comes from a patched build of another engine.
    Recorded {
        name: String,
        #[serde(serialize_with = "lossy")]
        path: PathBuf,
    },
}

impl FromStr for Repair {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((name, path)) = text.split_once('=') {
            ensure!(!name.is_empty() && !path.is_empty(), "expected NAME=RECORDING");
            ensure!(name != Self::NONE, "the row {name} is the candidate itself");
            return Ok(Self::Recorded { name: name.into(), path: path.into() });
        }
        let kinds = text.split([',', '+']).map(|kind| kind.trim().parse()).collect::<Result<BTreeSet<_>>>()?;
        Ok(Self::Kinds(kinds.into_iter().collect()))
    }
}

impl Repair {
    /// The name of the row that repairs nothing.
    pub const NONE: &str = "none";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExplainPlan {
    pub comparison: ComparePlan,
    pub model: ModelPlan,
    /// Whether the user named the model. If not, the model is the one that a recording names, or `model.name` if
    /// neither recording names one.
    pub names_model: bool,
    pub repairs: Vec<Repair>,
}
