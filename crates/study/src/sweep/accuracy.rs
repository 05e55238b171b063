//! How well the gradient method's estimates agree with exact figures of the same cells.

use serde::Serialize;

use super::CellFigures;
use crate::statistics::{median, spearman};

#[derive(Debug, Serialize)]
pub struct Accuracy {
    /// The cells are `audited`, which is a fair sample of the map, or `confirmed`, which are those of largest estimate.
    pub sample: &'static str,
    /// The number of those cells that have an effect on the corpus.
    pub cells: usize,
    /// The rank correlation between the estimated and the exact KL.
    pub spearman: Option<f64>,
    /// The median, the least and the largest ratio of the estimated KL to the exact one.
    pub median_ratio: Option<f64>,
    pub least_ratio: Option<f64>,
    pub largest_ratio: Option<f64>,
}

impl Accuracy {
    /// `map` must be sorted by cell. Returns `None` if no cell was measured.
    pub(super) fn of(sample: &'static str, measured: &[CellFigures], map: &[CellFigures]) -> Option<Self> {
        let pair = |exact: &CellFigures| {
            let estimate = &map[map.binary_search_by_key(&exact.cell, |row| row.cell).ok()?];
            Some([estimate.impact.kl?, exact.impact.kl.filter(|&kl| kl > 0.0)?])
        };
        let pairs: Vec<[f64; 2]> = measured.iter().filter_map(pair).collect();
        let ratios = || pairs.iter().map(|[estimate, exact]| estimate / exact);
        measured.first().map(|_| Self {
            sample,
            cells: pairs.len(),
            spearman: spearman(&pairs),
            median_ratio: median(ratios()),
            least_ratio: ratios().reduce(f64::min),
            largest_ratio: ratios().reduce(f64::max),
        })
    }
}
