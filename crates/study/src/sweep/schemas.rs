//! The columns of a sweep's tables. A new column goes last, since scripts may count them.

use kengine_store::Schema;
use kengine_store::plan::{Method, Scope};

use super::figures::{CellFigures, Impact, Labelled, SetFigures};
use super::sums::Effect;
use crate::Cell;

fn impact_schema() -> Schema<Impact> {
    Schema::<Impact>::default()
        .column("rerun", |row| row.rerun)
        .column("delta_nll", |row| row.delta_nll)
        .column("delta_nll_low", |row| row.delta_nll_low)
        .column("delta_nll_high", |row| row.delta_nll_high)
        .column("kl", |row| row.kl)
        .column("flips", |row| row.flips)
        .column("changed", |row| row.changed)
        .column("noise_kl", |row| row.noise_kl)
}

fn kl_interval_schema() -> Schema<Impact> {
    Schema::<Impact>::default().column("kl_low", |row| row.kl_low).column("kl_high", |row| row.kl_high)
}

pub(super) fn cell_schema() -> Schema<CellFigures> {
    Schema::<CellFigures>::default()
        .column("layer", |row| row.cell.layer)
        .column("expert", |row| row.cell.expert)
        .column("mode", |row| row.mode.map(|mode| mode.to_string()))
        .column("scope", |row| row.scope.map(|scope| scope.to_string()))
        .column("routed", |row| row.proxies.routed)
        .include(impact_schema(), |row| &row.impact)
        .column("unobserved", |row| row.unobserved)
        .column("frequency", |row| row.proxies.frequency)
        .column("mean_gate", |row| row.proxies.mean_gate)
        .column("mean_norm", |row| row.proxies.mean_norm)
        .column("reap", |row| row.proxies.reap)
        .column("replacement", |row| row.cell.replacement)
        .column("method", |row| row.method.map(|method| method.to_string()))
        .column("first_order_nll", |row| row.impact.first_order_nll)
        .include(kl_interval_schema(), |row| &row.impact)
}

pub(super) fn set_schema() -> Schema<SetFigures> {
    Schema::<SetFigures>::default()
        .column("set", |row| row.set)
        .column("is_random", |row| row.is_random)
        .column("cells", |row| row.cells.clone())
        .column("mode", |row| row.mode.to_string())
        .column("scope", |row| row.scope.to_string())
        .include(impact_schema(), |row| &row.impact)
        .include(kl_interval_schema(), |row| &row.impact)
        .column("frequency", |row| row.frequency)
}

/// The effect of ablating one cell on one item, as a row of the table `cell_items`.
pub(super) struct CellItem {
    pub cell: Cell,
    pub scope: Scope,
    pub method: Method,
    pub item: usize,
    /// The number of the item's scored tokens.
    pub tokens: usize,
    /// The factor by which the sums must be multiplied. It is 1 unless the tokens were sampled.
    pub weight: f64,
    pub effect: Effect,
}

pub(super) fn cell_item_schema() -> Schema<CellItem> {
    Schema::<CellItem>::default()
        .column("layer", |row| row.cell.layer)
        .column("expert", |row| row.cell.expert)
        .column("scope", |row| row.scope.to_string())
        .column("item", |row| row.item)
        .column("tokens", |row| row.tokens)
        .column("rerun", |row| row.effect.rerun as u32)
        .column("weight", |row| row.weight)
        .column("total_delta_nll", |row| row.effect.delta_nll)
        .column("total_kl", |row| row.effect.kl)
        .column("flips", |row| (row.method == Method::Exact).then_some(row.effect.flips as u32))
        .column("peak_position", |row| (row.effect.peak_kl > 0.0).then_some(row.effect.peak_position as u32))
        .column("peak_kl", |row| row.effect.peak_kl)
        .column("method", |row| row.method.to_string())
}

pub(super) fn labelled<R: 'static>(schema: Schema<R>) -> Schema<Labelled<R>> {
    Schema::<Labelled<R>>::default()
        .column("label", |row| row.label.clone())
        .column("value", |row| row.value.clone())
        .include(schema, |row| &row.figures)
}
