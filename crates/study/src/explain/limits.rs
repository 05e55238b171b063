//! How much of its own error an operation's precision explains. docs/diverging.md has the measurements.

use kengine_engine::{Operation, Stage};
use kengine_recording::{Float, Rounding, StageId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Check {
    /// The distance of a candidate's row from the recomputed row, divided by the recomputed row's norm.
    Values,
    /// The lead in score of a passed-over expert over a chosen one, divided by the spread of the scores.
    Selection,
    /// Whether an expert comes from a group that the rule rejects: 0 or 1.
    Groups,
    Weights,
    /// The share of the positions that an indexer selected which the recomputation does not select.
    Picks,
}

impl Check {
    pub fn name(self) -> &'static str {
        match self {
            Self::Values => "values",
            Self::Selection => "selection",
            Self::Groups => "groups",
            Self::Weights => "weights",
            Self::Picks => "picks",
        }
    }
}

/// The limits on the error of the median row, which shows a small fault in every token, and on that of the worst row,
/// which shows a large fault in a single token.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limit {
    pub median: f64,
    pub worst: f64,
    /// The share of rows that may be beyond `worst`, where a near-tie can put them there.
    pub excused: f64,
    /// Both limits grow by this much for each position, as the rounding error of f32 RoPE angles does.
    pub per_position: f64,
}

pub(super) fn operation(stage_id: StageId) -> Operation {
    match stage_id {
        StageId::Embed | StageId::In(_, Stage::Embed | Stage::ResidMid | Stage::ResidOut) => Operation::Residual,
        StageId::FinalNorm
        | StageId::In(_, Stage::AttnIn | Stage::AttnPost | Stage::MoeIn | Stage::MoePost | Stage::FinalNorm) => {
            Operation::Norms
        }
        StageId::In(_, Stage::AttnOut | Stage::AttnPicks) => Operation::Attention,
        StageId::In(_, Stage::Router) => Operation::Router,
        StageId::In(_, Stage::MoeShared | Stage::MoeOut) => Operation::Experts,
        StageId::Logits => Operation::Head,
    }
}

impl Limit {
    pub fn of(stage_id: StageId, check: Check, rounding: Rounding) -> Self {
        let kind = operation(stage_id);
        // Attention may have norms inside it.
        let float = if kind == Operation::Attention {
            rounding.of(kind).max(rounding.of(Operation::Norms))
        } else {
            rounding.of(kind)
        };
        let is_f32 = float == Float::F32;
        let exact = |median: f64, worst: f64| Self { median, worst, excused: 0.0, per_position: 0.0 };
        // In f32 the order of a long sum matters most; in 16 bits, the number of roundings.
        let epsilons = |in_f32: [f64; 2], in_16_bits: [f64; 2]| {
            let [median, worst] = if is_f32 { in_f32 } else { in_16_bits }.map(|count| count * float.epsilon());
            exact(median, worst)
        };
        let limit = match (check, kind) {
            (Check::Groups, _) => Self { excused: if is_f32 { 0.005 } else { 0.1 }, ..exact(0.5, 0.5) },
            (Check::Picks, _) if is_f32 => Self { excused: 0.05, ..exact(0.002, 0.002) },
            (Check::Picks, _) => Self { excused: 0.05, ..exact(0.1, 0.25) },
            (Check::Selection, _) => epsilons([64.0, 64.0], [2.0, 2.0]),
            (Check::Weights, _) => epsilons([16.0, 128.0], [2.0, 6.0]),
            (_, Operation::Residual | Operation::Norms) => epsilons([8.0, 32.0], [1.0, 2.0]),
            (_, Operation::Router | Operation::Head) => epsilons([32.0, 256.0], [1.0, 3.0]),
            (_, Operation::Experts) => epsilons([64.0, 512.0], [2.0, 8.0]),
            (_, Operation::Attention) => {
                Self { per_position: f32::EPSILON.into(), ..epsilons([128.0, 1024.0], [6.0, 24.0]) }
            }
        };
        if check != Check::Values {
            return limit;
        }
        let cache = if kind == Operation::Attention { rounding.cache_epsilon() } else { 0.0 };
        // The least difference before an input is rounded to 8 bits may tip a value by a whole step.
        let [median, worst] = match kind {
            _ if !rounding.is_int8(kind) => [0.0, 0.0],
            Operation::Attention if cache > 0.0 => [0.005, 0.02],
            Operation::Attention | Operation::Experts => [0.002, 0.02],
            Operation::Router | Operation::Head => [0.0, 0.005],
            Operation::Residual | Operation::Norms => [0.0, 0.0],
        };
        Self { median: limit.median + median + 6.0 * cache, worst: limit.worst + worst + 24.0 * cache, ..limit }
    }
}
