//! From router logits to experts and weights. Every backend uses this code, on the host.
//!
//! Edits are checked here, so that a backend never sees a bad expert id or weight.

mod counterfactual;
mod rule;

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;

pub(crate) use rule::{Gate, RoutingRule};

use crate::Matrix;
use crate::ranking::best_first;

const ROWS_PER_TASK: usize = 32;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Standing {
    #[default]
    Free,
    Forced,
    Excluded,
}

/// The router's output for a batch, before top-k.
#[derive(Clone, Debug, Default)]
pub struct Scores {
    rule: RoutingRule,
    /// The raw router logits, before any bias. Whoever rewrites them must keep them finite.
    pub logits: Matrix,
    standings: Vec<Standing>,
}

impl Scores {
    pub(crate) fn new(rule: RoutingRule, logits: Matrix) -> Self {
        Self { rule, standings: vec![Standing::Free; logits.values().len()], logits }
    }

    /// Returns the scores of these rows alone.
    pub fn of_rows(&self, rows: &[usize]) -> Self {
        let logits = self.logits.select_rows(rows);
        Self {
            rule: self.rule.clone(),
            logits,
            standings: rows.iter().flat_map(|&row| self.standings(row)).copied().collect(),
        }
    }

    /// Routes `row` as if the checkpoint did not have `expert`. It overrides an earlier `force`.
    pub fn exclude(&mut self, row: usize, expert: u32) -> Result<()> {
        let RoutingRule { experts, top_k, .. } = self.rule;
        let index = self.rule.check_expert(expert)?;
        let standings = self.standings_mut(row)?;
        standings[index] = Standing::Excluded;
        let left = experts - count(standings, Standing::Excluded);
        ensure!(left >= top_k, "excluding expert {expert} leaves {left} experts, but the model chooses {top_k}");
        Ok(())
    }

    /// Gives `expert` one of the k slots of `row`, whatever its score.
    pub fn force(&mut self, row: usize, expert: u32) -> Result<()> {
        let top_k = self.rule.top_k;
        let index = self.rule.check_expert(expert)?;
        let standings = self.standings_mut(row)?;
        ensure!(standings[index] != Standing::Excluded, "expert {expert} is excluded, so it cannot be forced");
        standings[index] = Standing::Forced;
        ensure!(
            count(standings, Standing::Forced) <= top_k,
            "more experts are forced than the {top_k} that the model chooses"
        );
        Ok(())
    }

    fn standings(&self, row: usize) -> &[Standing] {
        &self.standings[row * self.rule.experts..][..self.rule.experts]
    }

    fn standings_mut(&mut self, row: usize) -> Result<&mut [Standing]> {
        let experts = self.rule.experts;
        let rows = self.standings.len() / experts;
        ensure!(row < rows, "row {row} does not exist: there are {rows}");
        Ok(&mut self.standings[row * experts..][..experts])
    }

    /// The scores that top-k compares, with minus infinity for an expert that is excluded or in a rejected group.
    pub fn selection_scores(&self, row: usize) -> Vec<f32> {
        self.rule.selection_scores(self.logits.row(row), self.standings(row))
    }

    /// The experts that top-k chooses for `row`: best first, and a tie goes to the lowest id. There are fewer
    /// than k only if exclusions have emptied the best groups.
    pub fn chosen(&self, row: usize) -> impl Iterator<Item = u32> + use<> {
        self.chosen_under(row, self.standings(row))
    }

    fn chosen_under(&self, row: usize, standings: &[Standing]) -> impl Iterator<Item = u32> + use<> {
        let top_k = self.rule.top_k;
        let unforced = |candidate: &(f32, u32)| standings[candidate.1 as usize] != Standing::Forced;
        let precedes = |a: &(f32, u32), b: &(f32, u32)| unforced(a).cmp(&unforced(b)).then(best_first(a, b)).is_lt();
        let mut candidates: Vec<(f32, u32)> = Vec::with_capacity(top_k + 1);
        for candidate in self.rule.ranking(self.logits.row(row), standings).into_iter().zip(0..) {
            // Of hundreds of experts, nearly all fail this one comparison with the last of the best so far.
            if candidates.get(top_k - 1).is_some_and(|last| candidate.0 < last.0 && unforced(&candidate)) {
                continue;
            }
            candidates.insert(candidates.partition_point(|other| precedes(other, &candidate)), candidate);
            candidates.truncate(top_k);
        }
        candidates.retain(|candidate| candidate.0 > f32::NEG_INFINITY || !unforced(candidate));
        candidates.sort_unstable_by(best_first);
        candidates.into_iter().map(|(_, expert)| expert)
    }

    pub(crate) fn route(self) -> Routing {
        let mut slots = vec![None; self.logits.row_count() * self.rule.top_k];
        let choose = |(row, slots): (usize, &mut [Option<Slot>])| {
            slots
                .iter_mut()
                .zip(self.chosen(row))
                .for_each(|(slot, expert)| *slot = Some(Slot { expert, weight: 0.0 }));
            self.weigh(row, slots);
        };
        // A sweep routes saved scores outside the model's pool, and must not start threads beyond --threads.
        if rayon::current_thread_index().is_some() {
            slots.par_chunks_exact_mut(self.rule.top_k).enumerate().with_min_len(ROWS_PER_TASK).for_each(choose);
        } else {
            slots.chunks_exact_mut(self.rule.top_k).enumerate().for_each(choose);
        }
        Routing { scores: self, slots, standby: BTreeSet::new() }
    }

    fn weigh(&self, row: usize, slots: &mut [Option<Slot>]) {
        self.rule.weigh(self.logits.row(row), self.standings(row), slots);
    }
}

fn count(standings: &[Standing], wanted: Standing) -> usize {
    standings.iter().filter(|&&standing| standing == wanted).count()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slot {
    pub expert: u32,
    pub weight: f32,
}

/// The k slots of each row of a batch. A slot may be empty, and two may name the same expert.
#[derive(Clone, Debug, Default)]
pub struct Routing {
    scores: Scores,
    slots: Vec<Option<Slot>>,
    /// The experts, each with a row, that the backward pass runs besides those in the slots.
    standby: BTreeSet<(u32, usize)>,
}

/// The rows of a batch that one expert runs on, ascending, and its weight in each.
#[derive(Debug)]
pub(crate) struct ExpertGroup {
    pub expert: usize,
    pub rows: Vec<usize>,
    pub weights: Vec<f32>,
}

impl Routing {
    pub fn top_k(&self) -> usize {
        self.scores.rule.top_k
    }

    pub fn scores(&self) -> &Scores {
        &self.scores
    }

    /// The slots of all rows, in row-major order.
    pub fn slots(&self) -> &[Option<Slot>] {
        &self.slots
    }

    /// Replaces the experts and the weights of `row` with `slots`, without renormalising them.
    pub fn write(&mut self, row: usize, slots: &[Option<Slot>]) -> Result<()> {
        let (top_k, rows) = (self.top_k(), self.scores.logits.row_count());
        ensure!(row < rows, "row {row} does not exist: there are {rows}");
        ensure!(slots.len() == top_k, "a row has {top_k} slots, not {}", slots.len());
        for &Slot { expert, weight } in slots.iter().flatten() {
            if self.scores.standings(row)[self.scores.rule.check_expert(expert)?] == Standing::Excluded {
                bail!("expert {expert} is excluded, so it cannot be given a slot");
            }
            ensure!(weight.is_finite(), "the weight of expert {expert} is {weight}");
        }
        self.slots[row * top_k..][..top_k].copy_from_slice(slots);
        Ok(())
    }

    /// Replaces the experts of `row`, and weighs them by the model's rule from this run's scores.
    pub fn select(&mut self, row: usize, experts: &[Option<u32>]) -> Result<()> {
        let slots: Vec<_> = experts.iter().map(|expert| expert.map(|expert| Slot { expert, weight: 0.0 })).collect();
        self.write(row, &slots)?;
        let top_k = self.top_k();
        self.scores.weigh(row, &mut self.slots[row * top_k..][..top_k]);
        Ok(())
    }

    /// Groups the rows by expert, in ascending order of expert id. An expert in two slots of a row runs once, with the
    /// sum of both weights.
    pub(crate) fn groups(&self) -> Vec<ExpertGroup> {
        let empty = |expert| ExpertGroup { expert, rows: Vec::new(), weights: Vec::new() };
        let mut groups: Vec<_> = (0..self.scores.rule.experts).map(empty).collect();
        for (row, slots) in self.slots.chunks_exact(self.top_k()).enumerate() {
            for slot in slots.iter().flatten() {
                let group = &mut groups[slot.expert as usize];
                match group.weights.last_mut() {
                    Some(weight) if group.rows.last() == Some(&row) => *weight += slot.weight,
                    _ => {
                        group.rows.push(row);
                        group.weights.push(slot.weight);
                    }
                }
            }
        }
        groups.retain(|group| !group.rows.is_empty());
        groups
    }
}

#[cfg(test)]
mod tests;
