//! Recomputes only the rows that an intervention can reach, with the rows of many passes in each batch.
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
use std::ops::Range;

use anyhow::Result;
use kengine_engine::{Batch, BatchRow, Cache, Context, Hooks, LogitsSink, Row, SavedState};

use super::Baseline;
use crate::LoadedModel;

/// The most forks that begin in one batch. Each fork copies a block of its KV cache, however few rows it has.
const MAX_FORKS: usize = 256;

/// One token to recompute in one pass.
#[derive(Clone, Copy)]
pub(crate) struct Task {
    pub pass: u32,
    pub token: usize,
    /// The entry layer: the token starts from the state that the baseline saved before this layer.
    entry: usize,
    fork: Option<Fork>,
}

/// The tokens of one item that extend a forked KV cache: from the first that is changed to the item's end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Fork {
    pass: u32,
    first_token: usize,
    end_token: usize,
    /// The layer at which the fork begins. Below it, the tokens' keys and values are the baseline's.
    layer: usize,
}

pub(crate) struct Recomputation<'a> {
    model: &'a LoadedModel,
    baseline: &'a Baseline,
    tasks: VecDeque<Task>,
    /// The KV caches of the forks that span more than one batch.
    long_forks: BTreeMap<Fork, Cache>,
}

impl<'a> Recomputation<'a> {
    pub fn new(model: &'a LoadedModel, baseline: &'a Baseline) -> Self {
        Self { model, baseline, tasks: VecDeque::new(), long_forks: BTreeMap::new() }
    }

    pub fn queued(&self) -> usize {
        self.tasks.len()
    }

    /// Queues a token that reads the baseline's KV cache from the layer `entry` to the end.
    pub fn add_branch(&mut self, pass: u32, token: usize, entry: usize) {
        self.tasks.push_back(Task { pass, token, entry, fork: None });
    }

    /// Queues an item's tokens from the first that is changed. Their keys and values may differ from `layer` on, and
    /// `changed_in` gives the layer in which a token itself is first changed, if it is.
    pub fn add_fork(
        &mut self,
        pass: u32,
        tokens: Range<usize>,
        layer: usize,
        changed_in: impl Fn(usize) -> Option<usize>,
    ) {
        let fork = Some(Fork { pass, first_token: tokens.start, end_token: tokens.end, layer });
        let entry = |token: usize| changed_in(token).map_or(layer, |own| own.min(layer));
        self.tasks.extend(tokens.map(|token| Task { pass, token, entry: entry(token), fork }));
    }

    /// Takes the tasks of the next batch if it is full. With `all`, it also takes a last batch that is not.
    pub fn next_batch(&mut self, all: bool) -> Option<Vec<Task>> {
        let (size, mut forks) = (self.model.plan.batch_tokens, 0);
        let fits = |task: &&Task| {
            forks += usize::from(task.fork.is_some_and(|fork| fork.first_token == task.token));
            forks <= MAX_FORKS
        };
        let is_due = self.tasks.len() >= if all { 1 } else { size };
        is_due
            .then(|| self.tasks.iter().take(size).take_while(fits).count())
            .map(|count| self.tasks.drain(..count).collect())
    }

    /// Runs the tasks from their entry layers to the end. `sink` gets the logits of the scored tasks, in order.
    pub fn run(&mut self, tasks: &[Task], hooks: &mut dyn Hooks, sink: &mut LogitsSink) -> Result<()> {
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
            // The first layer starts from the embedding, so that a hook can change that too.
            let resume =
                (layer > 0).then(|| SavedState::gather(&active.iter().map(source).collect::<Result<Vec<_>>>()?));
            let (batch, _short_forks) = self.batch(&active, layer)?;
            state = self.model.engine().forward(
                Batch { resume: resume.transpose()?, pause_before, ..batch },
                hooks,
                sink,
            )?;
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
}
