//! Plans: all that a job is asked to do, with its defaults filled in.
//!
//! `run.json` holds the plan, and reruns, merges and resumed sweeps read it from there. A field that is added later
//! needs a `serde` default that does what the job did before. A plan may be a stranger's, so the job that takes one
//! checks it and does not rely on the command line's checks.

mod comparison;
mod field;
mod input;
mod jobs;
mod model;
mod path;
mod sweep;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use comparison::{ComparePlan, ExplainPlan, Repair, Rule, Side};
pub use field::{Field, Role};
pub use input::{Input, InputFormat, InputSource, Prompting, Reading, Source};
pub use jobs::{
    Choice, PatchPlan, ProbePlan, PrunePlan, Ranking, RecordPlan, RunPlan, ScorePlan, Shard, SweepPlan, Tokens,
};
pub use model::ModelPlan;
pub use sweep::{Design, Method, Mode, Scope};

use crate::Format;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "job", rename_all = "lowercase")]
pub enum Plan {
    Run(RunPlan),
    Score(ScorePlan),
    Sweep(SweepPlan),
    Record(RecordPlan),
    Compare(ComparePlan),
    Explain(Box<ExplainPlan>),
    Prune(PrunePlan),
    Patch(PatchPlan),
}

/// The jobs that write a run folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Job {
    Run,
    Score,
    Sweep,
    Record,
    Compare,
    Explain,
    Prune,
    Patch,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Job {
    /// Returns the noun by which a message refers to a folder of this job.
    pub(crate) fn noun(self) -> &'static str {
        match self {
            Self::Score => "score",
            Self::Sweep => "sweep",
            Self::Record => "recording",
            Self::Run | Self::Compare | Self::Explain | Self::Prune | Self::Patch => "run",
        }
    }
}

impl Plan {
    pub fn job(&self) -> Job {
        match self {
            Self::Run(_) => Job::Run,
            Self::Score(_) => Job::Score,
            Self::Sweep(_) => Job::Sweep,
            Self::Record(_) => Job::Record,
            Self::Compare(_) => Job::Compare,
            Self::Explain(_) => Job::Explain,
            Self::Prune(_) => Job::Prune,
            Self::Patch(_) => Job::Patch,
        }
    }

    pub fn format(&self) -> Format {
        match self {
            Self::Run(RunPlan { format, .. })
            | Self::Score(ScorePlan { format, .. })
            | Self::Sweep(SweepPlan { format, .. })
            | Self::Record(RecordPlan { format, .. })
            | Self::Patch(PatchPlan { format, .. })
            | Self::Compare(ComparePlan { format, .. }) => *format,
            Self::Explain(plan) => plan.comparison.format,
            Self::Prune(_) => Format::Parquet,
        }
    }

    pub fn model(&self) -> Option<&ModelPlan> {
        match self {
            Self::Run(RunPlan { model, .. })
            | Self::Score(ScorePlan { model, .. })
            | Self::Sweep(SweepPlan { model, .. })
            | Self::Record(RecordPlan { model, .. })
            | Self::Patch(PatchPlan { model, .. })
            | Self::Prune(PrunePlan { model, .. }) => Some(model),
            Self::Explain(plan) => Some(&plan.model),
            Self::Compare(_) => None,
        }
    }

    pub fn model_mut(&mut self) -> Option<&mut ModelPlan> {
        match self {
            Self::Run(RunPlan { model, .. })
            | Self::Score(ScorePlan { model, .. })
            | Self::Sweep(SweepPlan { model, .. })
            | Self::Record(RecordPlan { model, .. })
            | Self::Patch(PatchPlan { model, .. })
            | Self::Prune(PrunePlan { model, .. }) => Some(model),
            Self::Explain(plan) => Some(&mut plan.model),
            Self::Compare(_) => None,
        }
    }

    /// Returns the input that the job reads, if the plan names one.
    pub fn input_mut(&mut self) -> Option<&mut Input> {
        match self {
            Self::Run(RunPlan { input, .. })
            | Self::Score(ScorePlan { input, .. })
            | Self::Sweep(SweepPlan { input, .. })
            | Self::Patch(PatchPlan { input, .. })
            | Self::Record(RecordPlan { tokens: Tokens::Own(input) | Tokens::Given(input), .. }) => Some(input),
            Self::Record(_) | Self::Compare(_) | Self::Explain(_) | Self::Prune(_) => None,
        }
    }

    /// Returns the user's probes, if the job takes any.
    pub fn probes_mut(&mut self) -> Option<&mut ProbePlan> {
        match self {
            Self::Run(RunPlan { probes, .. })
            | Self::Score(ScorePlan { probes, .. })
            | Self::Record(RecordPlan { probes, .. }) => Some(probes),
            Self::Sweep(_) | Self::Patch(_) | Self::Compare(_) | Self::Explain(_) | Self::Prune(_) => None,
        }
    }

    /// Returns the plan's `shard` field, if the job is one that can be sharded.
    pub fn shard_mut(&mut self) -> Option<&mut Option<Shard>> {
        match self {
            Self::Score(ScorePlan { shard, .. }) | Self::Sweep(SweepPlan { shard, .. }) => Some(shard),
            Self::Run(_) | Self::Record(_) | Self::Patch(_) | Self::Compare(_) | Self::Explain(_) | Self::Prune(_) => {
                None
            }
        }
    }
}
