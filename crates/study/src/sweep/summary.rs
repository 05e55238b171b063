//! What a sweep found, in brief.

use kengine_store::plan::{Mode, Scope};
use serde::Serialize;

use super::{Agreement, CellFigures, SetFigures};

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    /// The mode of ablation. A sweep of proxies only has neither a mode nor a scope.
    pub mode: Option<Mode>,
    pub scope: Option<Scope>,
    pub items: usize,
    /// The number of scored tokens.
    pub tokens: usize,
    pub untouched_nll: f64,
    pub resumed: bool,
    /// The number of cells in the map, which is 0 for a test of sets.
    pub cells: usize,
    pub unobserved: usize,
    /// The few cells with the largest KL, or with the largest REAP score in a sweep of proxies only.
    pub strongest: Vec<CellFigures>,
    /// The cells that were measured again at sequence scope.
    pub confirmed: Vec<CellFigures>,
    pub agreement: Vec<Agreement>,
    pub together: Option<Together>,
    /// Every cell of the map. It is too large for `run.json`, and so is not serialised.
    #[serde(skip)]
    pub map: Vec<CellFigures>,
}

impl CellFigures {
    /// Returns the cell's KL, or its REAP score in a sweep of proxies only.
    pub fn strength(&self) -> Option<f64> {
        if self.scope.is_some() { self.impact.kl } else { self.proxies.reap }
    }
}

/// Returns the indices of the `count` largest values, largest first. A tie goes to the lowest index.
pub(super) fn largest(values: impl Iterator<Item = Option<f64>>, count: usize) -> Vec<usize> {
    let mut known: Vec<(usize, f64)> = values.enumerate().filter_map(|(index, value)| Some((index, value?))).collect();
    known.sort_by(|a, b| b.1.total_cmp(&a.1));
    known.into_iter().take(count).map(|(index, _)| index).collect()
}

/// How the user's set ranks among the random sets, by KL.
#[derive(Debug, Serialize)]
pub struct Together {
    #[serde(flatten)]
    pub set: SetFigures,
    pub random_sets: usize,
    pub random_median_kl: Option<f64>,
    pub random_as_strong: Option<usize>,
    /// The chance that a random set ranks as high: `(1 + random_as_strong) / (1 + random_sets)`.
    pub p_value: Option<f64>,
}

impl Together {
    pub(super) fn of(sets: &[SetFigures]) -> Option<Self> {
        let (given, random) = sets.split_first()?;
        // A set that changed no token of this corpus had no effect on it.
        let mut kls: Vec<f64> = random.iter().map(|set| set.impact.kl.unwrap_or(0.0)).collect();
        kls.sort_by(f64::total_cmp);
        let count = kls.len();
        let as_strong = given.impact.kl.filter(|_| count > 0).map(|own| kls.iter().filter(|&&kl| kl >= own).count());
        Some(Self {
            set: given.clone(),
            random_sets: count,
            random_median_kl: (count > 0).then(|| kls[(count - 1) / 2].midpoint(kls[count / 2])),
            random_as_strong: as_strong,
            p_value: as_strong.map(|as_strong| (1 + as_strong) as f64 / (1 + count) as f64),
        })
    }
}
