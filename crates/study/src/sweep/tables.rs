//! Turns the ledgers into a sweep's tables.

use anyhow::Result;
use kengine_corpus::Group;
use kengine_store::names::{
    CELL_ITEMS, CELLS, CELLS_BY_LABEL, MATCHED_SETS, MATCHED_SETS_BY_LABEL, SETS, SETS_BY_LABEL,
};
use kengine_store::plan::Design;
use kengine_store::{RunFolder, Schema, Table};

use super::figures::{CellFigures, Impact, Labelled, Proxies, SetFigures, sampling_weight};
use super::round::{Round, Size};
use super::schemas::{CellItem, cell_item_schema, cell_schema, labelled, set_schema};
use super::sums::{Effect, Ledgers};
use super::targets::Place;
use crate::Cell;
use crate::ablation::spell;

/// About this many records of a ledger are in memory at once.
pub(super) const RECORDS_AT_ONCE: usize = 1 << 18;

/// A table over the whole corpus, and the same table by label if there are labels.
struct WithLabels<'a, R> {
    whole: Table<R>,
    by_label: Option<Table<Labelled<R>>>,
    groups: &'a [Group],
}

impl<R: Clone> WithLabels<'_, R> {
    /// Writes `rows`, which are for the whole corpus and then for each group.
    fn push(&mut self, rows: &[R]) -> Result<()> {
        if let Some(table) = &mut self.by_label {
            rows[1..]
                .iter()
                .zip(self.groups)
                .try_for_each(|(row, group)| table.push(&Labelled::new(group, row.clone())))?;
        }
        self.whole.push(&rows[0])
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
        let by_label =
            (!self.groups.is_empty()).then(|| self.folder.table(by_label, labelled(schema()))).transpose()?;
        Ok(WithLabels { whole: self.folder.table(whole, schema())?, by_label, groups: self.groups })
    }

    /// Returns the item indices of the whole corpus, and then of each group.
    fn parts(&self) -> Vec<Vec<usize>> {
        [self.ledgers.items.own.clone().collect()]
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
            let of_part = |items: &Vec<usize>| Impact::of_each(&effects, round, items, self.sizes, self.design.seed);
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
        let mut push = |cell: Cell, round: Option<&Round>, impacts: Vec<Impact>| {
            let usage = self.ledgers.usage.row(cells.partition_point(|other| *other < cell))?;
            let figures = |(items, impact): (&Vec<usize>, Impact)| {
                let proxies = Proxies::of(&usage, items, self.sizes);
                let unobserved = proxies.routed == 0 || impact.changed == Some(0);
                let (scope, method) = round.map(|round| (round.scope, round.method)).unzip();
                CellFigures { cell, mode: round.map(|_| self.design.mode), scope, unobserved, impact, proxies, method }
            };
            let all: Vec<CellFigures> = parts.iter().zip(impacts).map(figures).collect();
            rows.push(all[0]);
            tables.push(&all)
        };
        if rounds.is_empty() {
            cells.iter().try_for_each(|&cell| push(cell, None, vec![Impact::default(); parts.len()]))?;
        } else {
            let mut by_item = self.folder.table(CELL_ITEMS, cell_item_schema())?;
            for round in rounds {
                self.each_target(round, |index, effects, impacts| {
                    let cell = round.targets[index].0[0];
                    self.push_items(&mut by_item, cell, round, effects)?;
                    push(cell, Some(round), impacts)
                })?;
            }
            by_item.close()?;
        }
        tables.close().map(|()| rows)
    }

    fn push_items(&self, table: &mut Table<CellItem>, cell: Cell, round: &Round, effects: &[Effect]) -> Result<()> {
        let Round { scope, method, .. } = *round;
        let weight = sampling_weight(effects, scope);
        effects.iter().enumerate().filter(|(_, effect)| effect.is_known(method)).try_for_each(|(item, &effect)| {
            table.push(&CellItem { cell, scope, method, item, tokens: self.sizes[item].scored, weight, effect })
        })
    }

    /// Writes the tables of a test of sets, and returns each set's figures on each of [`Results::parts`].
    pub fn write_sets(&self, round: &Round, places: &[Place]) -> Result<Vec<Vec<SetFigures>>> {
        let (mut tables, mut all) = (self.tables(SETS, SETS_BY_LABEL, set_schema)?, Vec::new());
        let is_matching = self.design.matched_sets > 0;
        let mut matched =
            is_matching.then(|| self.tables(MATCHED_SETS, MATCHED_SETS_BY_LABEL, set_schema)).transpose()?;
        self.each_target(round, |index, _, impacts| {
            let (Place { number: set, is_matched, frequency }, mode) = (places[index], self.design.mode);
            let (cells, is_random, scope) = (spell(&round.targets[index].0, usize::MAX), set > 0, round.scope);
            let figures = |impact| SetFigures { set, is_random, cells: cells.clone(), mode, scope, impact, frequency };
            let rows: Vec<SetFigures> = impacts.into_iter().map(figures).collect();
            matched.as_mut().filter(|_| is_matched).unwrap_or(&mut tables).push(&rows)?;
            all.push(rows);
            Ok(())
        })?;
        matched.into_iter().chain([tables]).try_for_each(WithLabels::close).map(|()| all)
    }
}
