//! Turns the ledgers into a sweep's tables.

use anyhow::Result;
use kengine_corpus::Group;
use kengine_store::names::{CELL_ITEMS, CELLS, CELLS_BY_LABEL, SETS, SETS_BY_LABEL};
use kengine_store::plan::{Design, Mode, Scope};
use kengine_store::{RunFolder, Schema, Table};
use serde::Serialize;

use super::figures::{CellFigures, Impact, Proxies, sampling_weight};
use super::round::{Round, Size};
use super::sums::{Effect, Ledgers};
use crate::Cell;
use crate::ablation::spell;

/// About this many records of a ledger are in memory at once.
const RECORDS_AT_ONCE: usize = 1 << 18;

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

fn cell_schema() -> Schema<CellFigures> {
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
}

fn set_schema() -> Schema<SetFigures> {
    Schema::<SetFigures>::default()
        .column("set", |row| row.set)
        .column("is_random", |row| row.is_random)
        .column("cells", |row| row.cells.clone())
        .column("mode", |row| row.mode.to_string())
        .column("scope", |row| row.scope.to_string())
        .include(impact_schema(), |row| &row.impact)
}

/// The effect of ablating one cell on one item, as a row of the table `cell_items`.
struct CellItem {
    cell: Cell,
    scope: Scope,
    item: usize,
    /// The number of the item's scored tokens.
    tokens: usize,
    /// The factor by which the sums must be multiplied. It is 1 unless the tokens were sampled.
    weight: f64,
    effect: Effect,
}

fn cell_item_schema() -> Schema<CellItem> {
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
        .column("flips", |row| row.effect.flips as u32)
        .column("peak_position", |row| (row.effect.peak_kl > 0.0).then_some(row.effect.peak_position as u32))
        .column("peak_kl", |row| row.effect.peak_kl)
}

#[derive(Clone, Debug, Serialize)]
pub struct SetFigures {
    /// The number of the set. Set 0 is the user's, and the others are random.
    pub set: usize,
    pub is_random: bool,
    pub cells: String,
    pub mode: Mode,
    pub scope: Scope,
    #[serde(flatten)]
    pub impact: Impact,
}

/// A row's figures over the items that have one value of a label.
struct Labelled<R> {
    label: String,
    value: Option<String>,
    figures: R,
}

/// A table over the whole corpus, and the same table by label if there are labels.
struct WithLabels<'a, R> {
    whole: Table<R>,
    by_label: Option<Table<Labelled<R>>>,
    groups: &'a [Group],
}

impl<R> WithLabels<'_, R> {
    /// Writes `rows`, which are for the whole corpus and then for each group, and returns the first of them.
    fn push(&mut self, mut rows: Vec<R>) -> Result<R> {
        let whole = rows.remove(0);
        if let Some(table) = &mut self.by_label {
            for (figures, Group { label, value, .. }) in rows.into_iter().zip(self.groups) {
                table.push(&Labelled { label: label.clone(), value: value.clone(), figures })?;
            }
        }
        self.whole.push(&whole).map(|()| whole)
    }

    fn close(self) -> Result<()> {
        self.whole.close()?;
        self.by_label.map_or(Ok(()), Table::close)
    }
}

pub(super) struct Results<'a> {
    pub folder: &'a RunFolder,
    pub design: &'a Design,
    pub ledgers: &'a Ledgers,
    pub sizes: &'a [Size],
    pub groups: &'a [Group],
}

impl Results<'_> {
    fn tables<R: 'static>(&self, whole: &str, by_label: &str, schema: fn() -> Schema<R>) -> Result<WithLabels<'_, R>> {
        let labelled = Schema::<Labelled<R>>::default()
            .column("label", |row| row.label.clone())
            .column("value", |row| row.value.clone())
            .include(schema(), |row| &row.figures);
        let by_label = if self.groups.is_empty() { None } else { Some(self.folder.table(by_label, labelled)?) };
        Ok(WithLabels { whole: self.folder.table(whole, schema())?, by_label, groups: self.groups })
    }

    /// Returns the item indices of the whole corpus, and then of each group.
    fn parts(&self) -> Vec<Vec<usize>> {
        [(0..self.sizes.len()).collect()]
            .into_iter()
            .chain(self.groups.iter().map(|group| group.items.clone()))
            .collect()
    }

    /// Calls `visit` with each target's index, its effects by item, and its impact on each of [`Results::parts`].
    fn each_target(
        &self,
        round: &Round,
        mut visit: impl FnMut(usize, &[Effect], Vec<Impact>) -> Result<()>,
    ) -> Result<()> {
        let (parts, indices) = (self.parts(), (0..round.targets.len()).collect::<Vec<_>>());
        // Each target of a chunk also holds a few thousand resampled means, so a small corpus counts as 256 items.
        for indices in indices.chunks(RECORDS_AT_ONCE.div_ceil(self.sizes.len().max(256))) {
            let effects: Vec<_> = indices.iter().map(|&index| round.effects.row(index)).collect::<Result<_>>()?;
            let of_part =
                |items: &Vec<usize>| Impact::of_each(&effects, round.scope, items, self.sizes, self.design.seed);
            let impacts: Vec<Vec<Impact>> = parts.iter().map(of_part).collect();
            for (at, &index) in indices.iter().enumerate() {
                visit(index, &effects[at], impacts.iter().map(|part| part[at]).collect())?;
            }
        }
        Ok(())
    }

    /// Writes the tables of a map, and returns the rows of `cells`. The argument `cells` lists the rows of the usage
    /// ledger. Without rounds, only the proxies are written.
    pub fn write_cells(&self, cells: &[Cell], rounds: &[&Round]) -> Result<Vec<CellFigures>> {
        let mut tables = self.tables(CELLS, CELLS_BY_LABEL, cell_schema)?;
        let (parts, mut rows) = (self.parts(), Vec::new());
        let mut push = |cell: Cell, scope: Option<Scope>, impacts: Vec<Impact>| {
            let usage = self.ledgers.usage.row(cells.partition_point(|other| *other < cell))?;
            let figures = |(items, impact): (&Vec<usize>, Impact)| {
                let proxies = Proxies::of(&usage, items, self.sizes);
                let unobserved = proxies.routed == 0 || impact.changed == Some(0);
                CellFigures { cell, mode: scope.map(|_| self.design.mode), scope, unobserved, impact, proxies }
            };
            tables.push(parts.iter().zip(impacts).map(figures).collect()).map(|row| rows.push(row))
        };
        if rounds.is_empty() {
            cells.iter().try_for_each(|&cell| push(cell, None, vec![Impact::default(); parts.len()]))?;
        } else {
            let mut by_item = self.folder.table(CELL_ITEMS, cell_item_schema())?;
            for round in rounds {
                self.each_target(round, |index, effects, impacts| {
                    let cell = round.targets[index].0[0];
                    self.push_items(&mut by_item, cell, round.scope, effects)?;
                    push(cell, Some(round.scope), impacts)
                })?;
            }
            by_item.close()?;
        }
        tables.close().map(|()| rows)
    }

    fn push_items(&self, table: &mut Table<CellItem>, cell: Cell, scope: Scope, effects: &[Effect]) -> Result<()> {
        let weight = sampling_weight(effects, scope);
        effects.iter().enumerate().filter(|(_, effect)| effect.rerun > 0.0).try_for_each(|(item, &effect)| {
            table.push(&CellItem { cell, scope, item, tokens: self.sizes[item].scored, weight, effect })
        })
    }

    /// Writes the tables of a test of sets. `numbers` has each target's index in the unsharded sweep.
    pub fn write_sets(&self, round: &Round, numbers: &[usize]) -> Result<Vec<SetFigures>> {
        let (mut tables, mut rows) = (self.tables(SETS, SETS_BY_LABEL, set_schema)?, Vec::new());
        self.each_target(round, |index, _, impacts| {
            let (set, cells, mode) = (numbers[index], spell(&round.targets[index].0, usize::MAX), self.design.mode);
            let figures =
                |impact| SetFigures { set, is_random: set > 0, cells: cells.clone(), mode, scope: round.scope, impact };
            tables.push(impacts.into_iter().map(figures).collect()).map(|row| rows.push(row))
        })?;
        tables.close().map(|()| rows)
    }
}
