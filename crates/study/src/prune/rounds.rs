//! Removes experts in rounds. Each later round estimates, on the model as it is masked so far, how much further from the
//! original each remaining expert's removal would take it.
//!
//! A sweep measures each expert alone, so it finds two experts that can stand in for each other both safe to remove.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use kengine_base::{Silent, Unit};
use kengine_engine::ModelInfo;
use kengine_host::{Discard, Pass, Probe, ProbeSet};
use kengine_store::names::PROGRESS_FOLDER;
use kengine_store::plan::{Design, Mode};
use kengine_store::{RunFolder, read_json, write_atomically};
use serde::{Deserialize, Serialize};

use super::choice::weakest;
use crate::ablation::masking_probe;
use crate::gradients::{self, Terms};
use crate::measure::{Untouched, Walker};
use crate::sweep::StoredSweep;
use crate::{Cell, LoadedModel, Session};

/// The drawn estimate needs a factor of about 1.6 to reach the exact KL. It gets more, because the first-order term
/// beside it is noisy, and promises every layer the same gain, which they cannot all have in one round.
const DRAWN_WEIGHT: f64 = 4.0;

/// Returns how many experts a layer has after each round. Every round removes at least one from each group of experts,
/// so there may be fewer rounds than were asked for.
pub(super) fn schedule(info: &ModelInfo, keep: usize, rounds: usize) -> Vec<usize> {
    let from_a_group = (info.experts - keep) / info.expert_groups;
    let rounds = rounds.min(from_a_group).max(1);
    (1..=rounds).map(|round| info.experts - (from_a_group * round).div_ceil(rounds) * info.expert_groups).collect()
}

pub(super) fn probe(session: &Session, sweep: &StoredSweep) -> Result<Probe> {
    let draws = sweep.record.sweep.as_ref().map(|design| design.draws).filter(|&draws| draws > 0);
    let options = vec![
        ("mode", Mode::Mask.to_string()),
        ("draws", draws.unwrap_or(Design::DEFAULT_DRAWS).to_string()),
        ("gold", "false".into()),
        ("kl", "true".into()),
    ];
    gradients::probe(options).load(session)
}

/// How far the rounds have come. It is saved after each group of items.
#[derive(Serialize, Deserialize)]
struct State {
    /// The number of finished rounds, and the experts that they removed.
    round: usize,
    removed: Vec<Cell>,
    /// The number of items that the next round has seen.
    items: usize,
    /// The bits of each cell's cost on those items, by layer and expert. A cell has none until it changes a token.
    costs: Vec<Vec<Option<u64>>>,
}

impl State {
    fn after(round: usize, removed: Vec<Cell>, info: &ModelInfo) -> Self {
        Self { round, removed, items: 0, costs: vec![vec![None; info.experts]; info.layers] }
    }

    fn fits(&self, info: &ModelInfo, schedule: &[usize]) -> bool {
        let left = self.round.checked_sub(1).and_then(|round| schedule.get(round));
        left.is_some_and(|left| self.removed.len() == (info.experts - left) * info.expert_layers.len())
            && self.costs.len() == info.layers
            && self.costs.iter().all(|costs| costs.len() == info.experts)
    }

    fn add(&mut self, layer: usize, expert: usize, terms: &Terms) {
        let cost = &mut self.costs[layer][expert];
        *cost = Some((cost.map_or(0.0, f64::from_bits) + terms.kl + DRAWN_WEIGHT * terms.draw_squares / 2.0).to_bits());
    }

    /// Experts that are gone stay gone, and those that no token chose go next. The `spared` ones go last.
    fn worth(&self, layer: usize, expert: usize, spared: &[Cell]) -> f64 {
        let cell = Cell { layer, expert, replacement: None };
        if self.removed.binary_search(&cell).is_ok() {
            f64::NEG_INFINITY
        } else if spared.contains(&cell) {
            f64::INFINITY
        } else {
            self.costs[layer][expert].map_or(f64::MIN, f64::from_bits)
        }
    }
}

pub(super) struct Rounds<'a> {
    pub session: &'a Session,
    pub model: &'a LoadedModel,
    pub sweep: &'a StoredSweep,
    pub schedule: &'a [usize],
    /// The super experts, which no estimate can show to be safe to remove.
    pub spared: &'a [Cell],
    pub seed: u64,
    pub folder: &'a RunFolder,
    pub fingerprint: &'a str,
}

impl Rounds<'_> {
    /// Runs the rounds after the first, which removed `first`. Returns all removed cells, in ascending order.
    pub fn run(&self, first: Vec<Cell>) -> Result<Vec<Cell>> {
        let (info, reporter) = (self.model.info(), self.session.reporter());
        let mut state = State::after(1, first, info);
        if self.path().exists() {
            reporter.note(&format!("Resuming the unfinished pruning in {}", self.folder.path().display()));
            state =
                read_json(&self.path()).ok().filter(|saved: &State| saved.fits(info, self.schedule)).unwrap_or(state);
        }
        let fed: Vec<usize> =
            self.sweep.sequences()?.map(|sequence| Ok(sequence?.tokens.len() - 1)).collect::<Result<_>>()?;
        while let Some(&keep) = self.schedule.get(state.round) {
            let (round, rounds) = (state.round + 1, self.schedule.len());
            let mut done = fed.iter().take(state.items).sum::<usize>() as u64;
            let title = format!("Round {round} of {rounds}, to {keep} experts");
            reporter.task_begins(&title, Unit::Tokens, done, fed.iter().sum::<usize>() as u64);
            let probes = [masking_probe(self.session, &state.removed)?, probe(self.session, self.sweep)?];
            let mut passes = self.sweep.passes()?.skip(state.items);
            for group in gradients::groups(state.items..fed.len(), |item| fed[item], &self.model.plan) {
                self.estimate(&probes, passes.by_ref().take(group.len()), &group, &mut state)?;
                done += fed[group].iter().sum::<usize>() as u64;
                reporter.task_reaches(done);
            }
            reporter.task_ends();
            state = State::after(
                round,
                weakest(info, keep, |layer, expert| Ok(state.worth(layer, expert, self.spared)))?,
                info,
            );
        }
        Ok(state.removed)
    }

    fn estimate(
        &self,
        probes: &[Probe],
        passes: impl Iterator<Item = Result<Pass>>,
        group: &Range<usize>,
        state: &mut State,
    ) -> Result<()> {
        let (terms, untouched) = (gradients::tap(), Some(Untouched::new(self.folder.path(), self.model)?));
        let mut hooks = ProbeSet::start(probes, &self.model.view, |_| terms.around(Box::new(Discard)))?;
        // Each round draws other tokens, so that one unlucky draw does not decide them all.
        let seed = self.seed.wrapping_add(state.round as u64);
        let walker = Walker { untouched, seed, ..Walker::new(self.model, &mut hooks, &Silent) };
        walker.run(passes.map(|pass| Ok((pass?, ()))), drop, |_, (), _| Ok(()))?;
        hooks.finish()?;
        terms.state().iter().for_each(|(&[_, layer, expert], terms)| state.add(layer, expert, terms));
        state.items = group.end;
        let parent = self.folder.path().join(PROGRESS_FOLDER);
        std::fs::create_dir_all(&parent).with_context(|| format!("cannot create {}", parent.display()))?;
        write_atomically(&self.path(), &serde_json::to_vec(state)?)
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join(PROGRESS_FOLDER).join(format!("rounds-{}.json", self.fingerprint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spared_expert_outranks_every_estimate_unless_it_is_gone() {
        let cell = |expert| Cell { layer: 0, expert, replacement: None };
        let costs = vec![[0.0, 9.0, 0.0].map(|cost: f64| Some(cost.to_bits())).to_vec()];
        let state = State { round: 1, removed: vec![cell(2)], items: 0, costs };
        let [spared, costly, gone] = [0, 1, 2].map(|expert| state.worth(0, expert, &[cell(0), cell(2)]));
        assert!(spared > costly && gone < 0.0);
    }
}
