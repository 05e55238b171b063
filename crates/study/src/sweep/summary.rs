//! What a sweep found, in brief.

use kengine_store::Basis;
use kengine_store::plan::{Method, Mode, Scope};
use serde::Serialize;

use super::{Accuracy, Agreement, CellFigures, Contrast, Labelled, Together};

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    /// The mode of ablation. A sweep of proxies only has no mode, scope or method.
    pub mode: Option<Mode>,
    pub scope: Option<Scope>,
    pub method: Option<Method>,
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
    /// The strongest cells as they were measured again, exactly and at sequence scope.
    pub confirmed: Vec<CellFigures>,
    /// The randomly chosen cells that were measured in the same way.
    pub audited: Vec<CellFigures>,
    /// How well the estimates agree with the audited cells, and with the confirmed ones.
    pub accuracy: Vec<Accuracy>,
    /// The layer and the expert of each super expert whose figures may be far too small.
    pub unchecked_super_experts: Vec<[usize; 2]>,
    /// For each value of a label, the few cells that matter most for it beyond the other items.
    pub contrasts: Vec<Labelled<Contrast>>,
    pub agreement: Vec<Agreement>,
    pub together: Option<Together>,
    /// Every cell of the map. It is too large for `run.json`, and so is not serialised.
    #[serde(skip)]
    pub map: Vec<CellFigures>,
}

impl CellFigures {
    pub fn basis(&self) -> Basis {
        Basis { method: self.method, scope: self.scope, changed: self.impact.changed, rerun: self.impact.rerun }
    }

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
