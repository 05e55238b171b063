//! Recomputes only the rows that an ablation can reach, with the rows of many targets in each batch.
//!
//! A row joins the forward pass at its *entry layer*, the lowest in which it can differ from the baseline, and starts
//! from the state that the baseline saved there. While every key and value is still the baseline's, the row is a
//! *branch*: it reads the baseline's KV cache and leaves it unchanged. From the layer in which keys and values can
//! differ, the row extends a *fork*: a new cache that shares the positions before the item's first changed token.
//!
//! # Example
//!
//! An item feeds five tokens to a model with layers 0 to 4. The target is an expert of layer 2, and it changes tokens 1
//! and 3. At sequence scope the rows run as follows, where a dot is work that the baseline has already done:
//!
//! ```text
//! token           0    1       2     3       4
//! layers 0, 1     .    .       .     .       .
//! layer 2         .    branch  .     branch  .
//! layers 3, 4     .    fork    fork  fork    fork
//! entry layer          2       3     2       3
//! ```
//!
//! Attention comes before the experts, so the keys and values of layer 2 are still the baseline's, and tokens 1 and 3
//! run that layer as branches. Their keys and values differ from layer 3 on, and tokens 2 and 4 attend to them. So the
//! forward pass pauses before layer 3, the KV cache is forked after token 0, and tokens 2 and 4 join the batch. Token 0
//! attends to no changed token and is never recomputed.
//!
//! At token scope there is no fork: tokens 1 and 3, if they are scored and sampled, stay branches up to the logits, so
//! neither sees the other's change. A target in the last layer needs no fork either.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anyhow::Result;
use kengine_engine::{Batch, BatchRow, Cache, Context, LogitsSink, Row, SavedState};
use kengine_host::{Pass, ProbeSet};
use kengine_store::plan::Scope;

use super::baseline::Baseline;
use super::cell_filter::CellFilter;
use super::sums::Effect;
use crate::measure::{Change, Untouched};
use crate::{Cell, LoadedModel};

/// The most forks that begin in one batch. Each fork copies a block of its KV cache, however few rows it has.
const MAX_FORKS: usize = 256;

/// One token to recompute under one target.
#[derive(Clone, Copy)]
struct Task {
    pass: u32,
    token: usize,
    /// The entry layer: the token starts from the state that the baseline saved before this layer.
    entry: usize,
    fork: Option<Fork>,
}

/// The tokens of one item that extend a forked KV cache: from the first that a target changes to the item's end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Fork {
    pass: u32,
    first_token: usize,
    end_token: usize,
    /// The layer at which the fork begins. Below it, the tokens' keys and values are the baseline's.
    layer: usize,
}

/// A target that has been queued, and whose effects have not been reported yet.
struct OpenTarget {
    pass: Pass,
    cells: Vec<Cell>,
    /// The target's effect so far on each item of the baseline.
    effects: Vec<Effect>,
    tasks_left: usize,
}

pub(super) struct Recomputation<'a> {
    model: &'a LoadedModel,
    baseline: &'a Baseline,
    untouched: &'a Untouched,
    pub ablator: &'a mut ProbeSet,
    tasks: VecDeque<Task>,
    open: VecDeque<OpenTarget>,
    /// The KV caches of the forks that span more than one batch.
    long_forks: BTreeMap<Fork, Cache>,
}

impl<'a> Recomputation<'a> {
    pub fn new(
        model: &'a LoadedModel,
        baseline: &'a Baseline,
        untouched: &'a Untouched,
        ablator: &'a mut ProbeSet,
    ) -> Self {
        let (tasks, open, long_forks) = Default::default();
        Self { model, baseline, untouched, ablator, tasks, open, long_forks }
    }

    /// Queues the tasks of a target whose pass is open in the ablator. `changes` come from [`Baseline::changes`]. At
    /// token scope `is_sampled` is asked about each changed and scored token in turn.
    pub fn add(
        &mut self,
        pass: Pass,
        cells: &[Cell],
        scope: Scope,
        changes: &[Option<usize>],
        mut is_sampled: impl FnMut() -> bool,
    ) {
        let (queued, layers) = (self.tasks.len(), self.model.info().layers);
        let mut effects = Vec::new();
        for member in &self.baseline.members {
            let (before, tokens) = (self.tasks.len(), member.tokens.clone());
            let changed: Vec<(usize, usize)> =
                tokens.clone().filter_map(|token| Some((token, changes[token]?))).collect();
            let scored = changed.iter().filter(|&&(token, _)| self.baseline.tokens[token].scored.is_some());
            // A change reaches other tokens through the next layer's keys and values, so one in the last layer does not
            // spread.
            let spreads_from = changed.iter().map(|&(_, layer)| layer + 1).min().filter(|&layer| layer < layers);
            if let (Scope::Sequence, Some(layer)) = (scope, spreads_from) {
                let fork = Fork { pass: pass.index, first_token: changed[0].0, end_token: tokens.end, layer };
                let entry = |token: usize| changes[token].map_or(layer, |changed_in| changed_in.min(layer));
                let task = |token| Task { pass: pass.index, token, entry: entry(token), fork: Some(fork) };
                self.tasks.extend((fork.first_token..fork.end_token).map(task));
            } else {
                let branch = |&(token, entry): &(usize, usize)| Task { pass: pass.index, token, entry, fork: None };
                self.tasks.extend(scored.clone().filter(|_| scope == Scope::Sequence || is_sampled()).map(branch));
            }
            let changed = if scope == Scope::Token { scored.count() } else { changed.len() };
            effects.push(Effect {
                changed: changed as f64,
                rerun: (self.tasks.len() - before) as f64,
                noise_kl: f64::NAN,
                ..Effect::default()
            });
        }
        self.open.push_back(OpenTarget { pass, cells: cells.to_vec(), effects, tasks_left: self.tasks.len() - queued });
    }

    /// Runs as many full batches as are queued, or with `all` every task. `on_done` gets the index and the effects of
    /// each finished target, in order.
    pub fn advance(&mut self, all: bool, mut on_done: impl FnMut(usize, &[Effect]) -> Result<()>) -> Result<()> {
        let size = self.model.plan.batch_tokens;
        loop {
            while let Some(OpenTarget { pass, effects, .. }) = self.open.pop_front_if(|open| open.tasks_left == 0) {
                self.ablator.end_pass(&pass)?;
                on_done(pass.index as usize, &effects)?;
            }
            if self.tasks.len() < if all { 1 } else { size } {
                return Ok(());
            }
            let mut forks = 0;
            let fits = |task: &&Task| {
                forks += usize::from(task.fork.is_some_and(|fork| fork.first_token == task.token));
                forks <= MAX_FORKS
            };
            let count = self.tasks.iter().take(size).take_while(fits).count();
            let tasks: Vec<Task> = self.tasks.drain(..count).collect();
            let changes = self.measure(&tasks)?;
            self.accumulate(&tasks, changes);
        }
    }

    /// Runs one batch of tasks, and returns the change in the prediction of each scored one.
    fn measure(&mut self, tasks: &[Task]) -> Result<Vec<Change>> {
        let rows: Vec<usize> = tasks.iter().filter_map(|task| self.baseline.tokens[task.token].scored).collect();
        let (untouched, mut changes) = (self.untouched, Vec::new());
        self.run(tasks, &mut |_, logits| {
            let compared = untouched.compare(&rows[changes.len()..][..logits.row_count()], logits)?;
            changes.extend(compared.into_iter().map(|(_, change)| change));
            Ok(())
        })?;
        Ok(changes)
    }

    /// Runs the tasks from their entry layers to the end. `sink` gets the logits of the scored tasks, in order.
    fn run(&mut self, tasks: &[Task], sink: &mut LogitsSink) -> Result<()> {
        let baseline = self.baseline;
        // The forward pass pauses before each layer at which a row enters or a fork begins, and then resumes with more
        // rows or other KV caches.
        let stops: BTreeSet<usize> =
            tasks.iter().flat_map(|task| [task.entry].into_iter().chain(task.fork.map(|fork| fork.layer))).collect();
        let mut state: Option<SavedState> = None;
        for (&layer, pause_before) in stops.iter().zip(stops.iter().skip(1).copied().map(Some).chain([None])) {
            let active: Vec<Task> = tasks.iter().copied().filter(|task| task.entry <= layer).collect();
            // A row that is under way brings its own state, and one that enters here takes the baseline's.
            let mut carried = state.iter().flat_map(|state| (0..state.row_count()).map(move |row| (state, row)));
            let source = |task: &Task| {
                let under_way = (task.entry < layer).then(|| carried.next()).flatten();
                under_way.map_or_else(|| baseline.state(layer, task.token), Ok)
            };
            let resume = SavedState::gather(&active.iter().map(source).collect::<Result<Vec<_>>>()?)?;
            let (batch, _short_forks) = self.batch(&active, layer)?;
            let batch = Batch { resume: Some(resume), pause_before, ..batch };
            let cells = self.open.iter().flat_map(|open| &open.cells).map(|cell| (cell.layer, cell.expert)).collect();
            let mut ablator = CellFilter { probes: self.ablator, cells };

            state = self.model.engine().forward(batch, &mut ablator, sink)?;
        }

        let ended = tasks.iter().filter_map(|task| task.fork.filter(|fork| fork.end_token == task.token + 1));
        ended.for_each(|fork| drop(self.long_forks.remove(&fork)));
        Ok(())
    }

    /// Returns the batch for a stretch of layers that begins at `layer`, and the forked KV caches that only this batch
    /// needs.
    fn batch(&mut self, tasks: &[Task], layer: usize) -> Result<(Batch, Vec<Cache>)> {
        let (mut batch, mut short_forks) = (self.model.batch(Vec::new()), Vec::new());
        for tasks in tasks.chunk_by(|a, b| a.fork.is_some() && a.fork == b.fork) {
            let first = &self.baseline.tokens[tasks[0].token];
            let source = self.baseline.members[first.member].cache.id();
            let context = match tasks[0].fork.filter(|fork| fork.layer <= layer) {
                None => Context::Branch(source),
                Some(fork) if self.long_forks.contains_key(&fork) => Context::Extend(self.long_forks[&fork].id()),
                Some(fork) => {
                    let cache = self.model.engine().fork_cache(source, first.row.position as usize)?;
                    let id = cache.id();
                    // No later batch reads a fork that lies whole in this one, so its KV cache is needed for only one
                    // layer at a time.
                    if tasks.len() == fork.end_token - fork.first_token {
                        batch.close.push(id);
                        short_forks.push(cache);
                    } else {
                        self.long_forks.insert(fork, cache);
                    }
                    Context::Extend(id)
                }
            };
            batch.rows.extend(tasks.iter().map(|task| {
                let token = &self.baseline.tokens[task.token];
                BatchRow { row: Row { pass: task.pass, ..token.row }, context, wants_logits: token.scored.is_some() }
            }));
        }
        Ok((batch, short_forks))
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
