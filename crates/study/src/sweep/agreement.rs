//! How well each proxy ranks the experts as their measured effect does.

use anyhow::Result;
use kengine_store::names::AGREEMENT;
use kengine_store::{RunFolder, Schema};
use serde::Serialize;

use super::CellFigures;
use crate::statistics::spearman;

type Measure = (&'static str, fn(&CellFigures) -> Option<f64>);

const PROXIES: [Measure; 4] = [
    ("frequency", |row| Some(row.proxies.frequency)),
    ("mean_gate", |row| row.proxies.mean_gate),
    ("mean_norm", |row| row.proxies.mean_norm),
    ("reap", |row| row.proxies.reap),
];
const EFFECTS: [Measure; 2] = [("kl", |row| row.impact.kl), ("delta_nll", |row| row.impact.delta_nll)];

#[derive(Debug, Serialize)]
pub struct Agreement {
    pub proxy: &'static str,
    pub effect: &'static str,
    /// The number of cells that have both the proxy and the effect.
    pub cells: usize,
    pub spearman: Option<f64>,
    /// The mean of the correlations within each layer, which is what matters for pruning.
    pub spearman_within_layers: Option<f64>,
}

/// Writes the table `agreement` and returns its rows. `rows` must be sorted by layer.
pub(super) fn write_agreement(folder: &RunFolder, rows: &[CellFigures]) -> Result<Vec<Agreement>> {
    let agreement = |proxy: Measure, effect: Measure| {
        let pairs = |rows: &[CellFigures]| -> Vec<_> {
            rows.iter().filter_map(|row| Some([proxy.1(row)?, effect.1(row)?])).collect()
        };
        let by_layer = rows.chunk_by(|a, b| a.cell.layer == b.cell.layer);
        let by_layer: Vec<f64> = by_layer.filter_map(|rows| spearman(&pairs(rows))).collect();
        Agreement {
            proxy: proxy.0,
            effect: effect.0,
            cells: pairs(rows).len(),
            spearman: spearman(&pairs(rows)),
            spearman_within_layers: (!by_layer.is_empty())
                .then(|| by_layer.iter().sum::<f64>() / by_layer.len() as f64),
        }
    };
    let all: Vec<_> = EFFECTS.into_iter().flat_map(|effect| PROXIES.map(|proxy| agreement(proxy, effect))).collect();
    let schema = Schema::<Agreement>::default()
        .column("proxy", |row| row.proxy)
        .column("effect", |row| row.effect)
        .column("cells", |row| row.cells)
        .column("spearman", |row| row.spearman)
        .column("spearman_within_layers", |row| row.spearman_within_layers);
    folder.table(AGREEMENT, schema)?.close_with(&all).map(|()| all)
}
