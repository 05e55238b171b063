//! Measures many targets at once on one baseline, and adds up their effects on each item.

use std::collections::{BTreeSet, VecDeque};

use anyhow::Result;
use kengine_engine::Site;
use kengine_host::{Pass, ProbeSet};
use kengine_store::plan::Scope;

use super::sums::Effect;
use crate::measure::{Baseline, Change, Recomputation, SiteFilter, Task, Untouched};
use crate::{Cell, LoadedModel};

/// A target that has been queued, and whose effects have not been reported yet.
struct OpenTarget {
    pass: Pass,
    cells: Vec<Cell>,
    /// The target's effect so far on each item of the baseline.
    effects: Vec<Effect>,
    tasks_left: usize,
}

pub(super) struct Ablations<'a> {
    model: &'a LoadedModel,
    baseline: &'a Baseline,
    untouched: &'a Untouched,
    pub ablator: &'a mut ProbeSet,
    recomputation: Recomputation<'a>,
    open: VecDeque<OpenTarget>,
}

impl<'a> Ablations<'a> {
    pub fn new(
        model: &'a LoadedModel,
        baseline: &'a Baseline,
        untouched: &'a Untouched,
        ablator: &'a mut ProbeSet,
    ) -> Self {
        Self {
            model,
            baseline,
            untouched,
            ablator,
            recomputation: Recomputation::new(model, baseline),
            open: VecDeque::new(),
        }
    }

    /// Queues the tasks of a target whose pass is open in the ablator. `changes` come from [`super::changes`]. At
    /// token scope `is_sampled` is asked about each changed and scored token in turn.
    pub fn add(
        &mut self,
        pass: Pass,
        cells: &[Cell],
        scope: Scope,
        changes: &[Option<usize>],
        mut is_sampled: impl FnMut() -> bool,
    ) {
        let (queued, layers) = (self.recomputation.queued(), self.model.info().layers);
        let mut effects = Vec::new();
        for member in &self.baseline.members {
            let (before, tokens) = (self.recomputation.queued(), member.tokens.clone());
            let changed: Vec<(usize, usize)> =
                tokens.clone().filter_map(|token| Some((token, changes[token]?))).collect();
            let scored = changed.iter().filter(|&&(token, _)| self.baseline.tokens[token].scored.is_some());
            // A change reaches other tokens through the next layer's keys and values, so one in the last layer does not
            // spread.
            let spreads_from = changed.iter().map(|&(_, layer)| layer + 1).min().filter(|&layer| layer < layers);
            if let (Scope::Sequence, Some(layer)) = (scope, spreads_from) {
                self.recomputation.add_fork(pass.index, changed[0].0..tokens.end, layer, |token| changes[token]);
            } else {
                for &(token, entry) in scored.clone().filter(|_| scope == Scope::Sequence || is_sampled()) {
                    self.recomputation.add_branch(pass.index, token, entry);
                }
            }
            let changed = if scope == Scope::Token { scored.count() } else { changed.len() };
            effects.push(Effect {
                changed: changed as f64,
                rerun: (self.recomputation.queued() - before) as f64,
                noise_kl: f64::NAN,
                ..Effect::default()
            });
        }
        self.open.push_back(OpenTarget {
            pass,
            cells: cells.to_vec(),
            effects,
            tasks_left: self.recomputation.queued() - queued,
        });
    }

    /// Runs as many full batches as are queued, or with `all` every task. `on_done` gets the index and the effects of
    /// each finished target, in order.
    pub fn advance(&mut self, all: bool, mut on_done: impl FnMut(usize, &[Effect]) -> Result<()>) -> Result<()> {
        loop {
            while let Some(OpenTarget { pass, effects, .. }) = self.open.pop_front_if(|open| open.tasks_left == 0) {
                self.ablator.end_pass(&pass)?;
                on_done(pass.index as usize, &effects)?;
            }
            let Some(tasks) = self.recomputation.next_batch(all) else { return Ok(()) };
            let changes = self.measure(&tasks)?;
            self.accumulate(&tasks, changes);
        }
    }

    /// Runs one batch of tasks, and returns the change in the prediction of each scored one.
    fn measure(&mut self, tasks: &[Task]) -> Result<Vec<Change>> {
        let rows: Vec<usize> = tasks.iter().filter_map(|task| self.baseline.tokens[task.token].scored).collect();
        let (untouched, mut changes) = (self.untouched, Vec::new());
        let cells =
            BTreeSet::from_iter(self.open.iter().flat_map(|open| &open.cells).map(|cell| (cell.layer, cell.expert)));
        let admits = |site| matches!(site, Site::Contribution { layer, expert } if cells.contains(&(layer, expert)));
        self.recomputation.run(tasks, &mut SiteFilter { probes: self.ablator, admits }, &mut |_, logits| {
            let compared = untouched.compare(&rows[changes.len()..][..logits.row_count()], logits)?;
            changes.extend(compared.into_iter().map(|(_, change)| change));
            Ok(())
        })?;
        Ok(changes)
    }

    /// Adds the changes to their targets' effects. Each item's sums grow in the order of positions, as in a plain run,
    /// so they round the same however the tasks were batched.
    fn accumulate(&mut self, tasks: &[Task], changes: Vec<Change>) {
        let mut changes = changes.into_iter();
        let open = self.open.iter_mut().filter(|open| open.tasks_left > 0);
        for (tasks, open) in tasks.chunk_by(|a, b| a.pass == b.pass).zip(open) {
            open.tasks_left -= tasks.len();
            let scored =
                tasks.iter().map(|task| &self.baseline.tokens[task.token]).filter(|token| token.scored.is_some());
            for (token, Change { delta_nll, kl, flips }) in scored.zip(&mut changes) {
                let effect = &mut open.effects[token.member];
                effect.delta_nll += delta_nll;
                effect.kl += kl;
                effect.flips += flips as f64;
                if kl > effect.peak_kl {
                    (effect.peak_position, effect.peak_kl) = (token.row.position.into(), kl);
                }
            }
        }
    }
}
