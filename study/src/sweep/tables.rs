//! Turns the ledgers into a sweep's tables.

use anyhow::Result;
use kengine_host::ColumnKind::{self, Boolean, Float64, Int64, Text, Uint32};
use serde::Serialize;
use serde_json::json;

use super::figures::{CellFigures, Impact, Proxies, sampling_weight};
use super::plan::{Design, Scope};
use super::round::{Round, Size};
use super::sums::{Effect, Ledgers};
use crate::ablation::spell;
use crate::folder::RunFolder;
use crate::input::Group;
use crate::table::Table;
use crate::{Cell, Mode};

pub(super) const CELLS: &str = "cells";
pub(super) const CELLS_BY_LABEL: &str = "cells_by_label";
pub(crate) const CELL_ITEMS: &str = "cell_items";
pub(super) const SETS: &str = "sets";
pub(super) const SETS_BY_LABEL: &str = "sets_by_label";

/// About this many records of a ledger are in memory at once.
const RECORDS_AT_ONCE: usize = 1 << 18;

type Columns = &'static [(&'static str, ColumnKind)];

const LABEL: Columns = &[("label", Text), ("value", Text)];
const CELL: Columns = &[("layer", Uint32), ("expert", Uint32), ("mode", Text), ("scope", Text), ("routed", Int64)];
const SET: Columns = &[("set", Uint32), ("is_random", Boolean), ("cells", Text), ("mode", Text), ("scope", Text)];
const IMPACT: Columns = &[
    ("rerun", Int64),
    ("delta_nll", Float64),
    ("delta_nll_low", Float64),
    ("delta_nll_high", Float64),
    ("kl", Float64),
    ("flips", Float64),
    ("changed", Int64),
    ("noise_kl", Float64),
];
const ABOUT_CELL: Columns = &[
    ("unobserved", Boolean),
    ("frequency", Float64),
    ("mean_gate", Float64),
    ("mean_norm", Float64),
    ("reap", Float64),
    ("replacement", Uint32),
];
const CELL_ITEM: Columns = &[
    ("layer", Uint32),
    ("expert", Uint32),
    ("scope", Text),
    ("item", Uint32),
    ("tokens", Uint32),
    ("rerun", Uint32),
    ("weight", Float64),
    ("total_delta_nll", Float64),
    ("total_kl", Float64),
    ("flips", Uint32),
    ("peak_position", Uint32),
    ("peak_kl", Float64),
];

#[derive(Clone, Debug, Serialize)]
pub struct SetFigures {
    /// 0 is the user's.
    pub set: usize,
    pub is_random: bool,
    pub cells: String,
    pub mode: Mode,
    pub scope: Scope,
    #[serde(flatten)]
    pub impact: Impact,
}

/// A table over the whole corpus, and its twin by label if there are labels.
struct Twin<'a> {
    whole: Table,
    by_label: Option<Table>,
    groups: &'a [Group],
}

impl Twin<'_> {
    /// `rows` are for the whole corpus and then for each group. Returns the first.
    fn push<R: Serialize>(&mut self, mut rows: Vec<R>) -> Result<R> {
        for (row, group) in rows[1..].iter().zip(self.groups) {
            let mut row = serde_json::to_value(row)?;
            (row["label"], row["value"]) = (json!(group.label), json!(group.value));
            self.by_label.iter_mut().try_for_each(|table| table.push(&row))?;
        }
        self.whole.push(&rows[0]).map(|()| rows.swap_remove(0))
    }

    fn close(self) -> Result<()> {
        [self.whole].into_iter().chain(self.by_label).try_for_each(Table::close)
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
    fn twin(&self, [whole, by_label]: [&str; 2], columns: &[Columns]) -> Result<Twin<'_>> {
        let columns = columns.concat();
        let by_label = self.groups.first().map(|_| self.folder.table(by_label, &[LABEL, &columns].concat()));
        Ok(Twin { whole: self.folder.table(whole, &columns)?, by_label: by_label.transpose()?, groups: self.groups })
    }

    /// The items of the whole corpus, and then of each group.
    fn parts(&self) -> Vec<Vec<usize>> {
        [(0..self.sizes.len()).collect()]
            .into_iter()
            .chain(self.groups.iter().map(|group| group.items.clone()))
            .collect()
    }

    /// Shows each target's effects by item, and its impact on each of [`Results::parts`].
    fn each_target(
        &self,
        round: &Round,
        mut visit: impl FnMut(usize, &[Effect], Vec<Impact>) -> Result<()>,
    ) -> Result<()> {
        let (parts, indices) = (self.parts(), (0..round.targets.len()).collect::<Vec<_>>());
        // Each target of a chunk also holds a few thousand resampled means.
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

    /// `cells` are those of the usage ledger. Without rounds there are only proxies.
    pub fn write_cells(&self, cells: &[Cell], rounds: &[&Round]) -> Result<Vec<CellFigures>> {
        let mut twin = self.twin([CELLS, CELLS_BY_LABEL], &[CELL, IMPACT, ABOUT_CELL])?;
        let (parts, mut rows) = (self.parts(), Vec::new());
        let mut push = |cell: Cell, scope: Option<Scope>, impacts: Vec<Impact>| {
            let usage = self.ledgers.usage.row(cells.partition_point(|other| *other < cell))?;
            let figures = |(items, impact): (&Vec<usize>, Impact)| {
                let proxies = Proxies::of(&usage, items, self.sizes);
                let unobserved = proxies.routed == 0 || impact.changed == Some(0);
                CellFigures { cell, mode: scope.map(|_| self.design.mode), scope, unobserved, impact, proxies }
            };
            twin.push(parts.iter().zip(impacts).map(figures).collect()).map(|row| rows.push(row))
        };
        if rounds.is_empty() {
            cells.iter().try_for_each(|&cell| push(cell, None, vec![Impact::default(); parts.len()]))?;
        } else {
            let mut by_item = self.folder.table(CELL_ITEMS, CELL_ITEM)?;
            for round in rounds {
                self.each_target(round, |index, effects, impacts| {
                    let cell = round.targets[index].0[0];
                    self.push_items(&mut by_item, cell, round.scope, effects)?;
                    push(cell, Some(round.scope), impacts)
                })?;
            }
            by_item.close()?;
        }
        twin.close().map(|()| rows)
    }

    fn push_items(&self, table: &mut Table, cell: Cell, scope: Scope, effects: &[Effect]) -> Result<()> {
        let weight = sampling_weight(effects, scope);
        effects.iter().enumerate().filter(|(_, effect)| effect.rerun > 0.0).try_for_each(|(item, effect)| {
            table.push(&json!({
                "layer": cell.layer,
                "expert": cell.expert,
                "scope": scope,
                "item": item,
                "tokens": self.sizes[item].scored,
                "rerun": effect.rerun as u32,
                "weight": weight,
                "total_delta_nll": effect.delta_nll,
                "total_kl": effect.kl,
                "flips": effect.flips as u32,
                "peak_position": (effect.peak_kl > 0.0).then_some(effect.peak_position as u32),
                "peak_kl": effect.peak_kl,
            }))
        })
    }

    /// `numbers` has that of each target.
    pub fn write_sets(&self, round: &Round, numbers: &[usize]) -> Result<Vec<SetFigures>> {
        let (mut twin, mut rows) = (self.twin([SETS, SETS_BY_LABEL], &[SET, IMPACT])?, Vec::new());
        self.each_target(round, |index, _, impacts| {
            let (set, cells, mode) = (numbers[index], spell(&round.targets[index].0, usize::MAX), self.design.mode);
            let figures =
                |impact| SetFigures { set, is_random: set > 0, cells: cells.clone(), mode, scope: round.scope, impact };
            twin.push(impacts.into_iter().map(figures).collect()).map(|row| rows.push(row))
        })?;
        twin.close().map(|()| rows)
    }
}
