//! Runs teacher-forced passes, whose tokens are all given, packed into full batches.

use std::collections::VecDeque;

use anyhow::Result;
use kengine_base::Reporter;
use kengine_engine::{Batch, BatchRow, Cache, Context, DeviceMatrix, Goal, Loss, NoHooks, Prediction, Row};
use kengine_host::{MAX_OPEN_PASSES, Pass, ProbeSet};
use rayon::prelude::*;

use super::{Change, Untouched};
use crate::LoadedModel;
use crate::statistics::{Draws, Use};

/// What is known about one scored token.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scored {
    /// The position of the row that predicts the token, which is one before the token's own.
    pub position: u32,
    pub prediction: Prediction,
    pub untouched: Option<(Prediction, Change)>,
}

/// Returns the random numbers with which `losses` draw their tokens at one position.
pub(crate) fn uniforms(losses: &[Loss], seed: u64, item: u32, position: usize) -> Vec<[f64; 2]> {
    let draws = losses.iter().map(|loss| if let Loss::Draw(draw) = loss { usize::from(*draw) + 1 } else { 0 }).max();
    let mut dice = Draws::new(seed, Use::Labels, [item as usize, position]);
    (0..draws.unwrap_or(0)).map(|_| [dice.uniform(), dice.uniform()]).collect()
}

pub(crate) struct Walker<'a> {
    pub model: &'a LoadedModel,
    pub hooks: &'a mut ProbeSet,
    /// The store for the untouched logits. If it is set, every batch also runs without the hooks.
    pub untouched: Option<Untouched>,
    /// The model that runs without the hooks, if it is another one.
    pub original: Option<&'a LoadedModel>,
    /// The seed of the tokens that are drawn for gradients.
    pub seed: u64,
    /// Whether the last token is fed. It predicts nothing, so it is fed only for the probes' sake.
    pub feeds_last: bool,
    /// The reporter is told the number of rows fed so far.
    pub reporter: &'a dyn Reporter,
}

struct Walk<T, R> {
    pass: Pass,
    tag: T,
    readings: Vec<R>,
    fed: usize,
    end: usize,
    cache: Cache,
    /// The KV cache of the run without the hooks. It stays empty if there is no such run.
    untouched_cache: Cache,
}

impl<'a> Walker<'a> {
    pub fn new(model: &'a LoadedModel, hooks: &'a mut ProbeSet, reporter: &'a dyn Reporter) -> Self {
        Self { model, hooks, untouched: None, original: None, seed: 0, feeds_last: false, reporter }
    }

    /// Runs all `passes`. `read` maps each scored token to a reading, and `on_end` gets each pass with its readings, in
    /// input order. On a GPU the logits stay there.
    pub fn run<T, R: Send>(
        self,
        passes: impl Iterator<Item = Result<(Pass, T)>>,
        read: impl Fn(Scored) -> R + Sync,
        on_end: impl FnMut(Pass, T, Vec<R>) -> Result<()>,
    ) -> Result<()> {
        self.walk(passes, |tokens, _| Ok(tokens.iter().map(|&(_, scored)| read(scored)).collect()), on_end)
    }

    /// Runs all `passes` as [`Self::run`] does, but `read` also gets the token's pass and its logits.
    pub fn run_with_logits<T, R: Send>(
        self,
        passes: impl Iterator<Item = Result<(Pass, T)>>,
        read: impl Fn(&Pass, Scored, &[f32]) -> Result<R> + Sync,
        on_end: impl FnMut(Pass, T, Vec<R>) -> Result<()>,
    ) -> Result<()> {
        let read_all = |tokens: &[(&Pass, Scored)], logits: &DeviceMatrix| {
            let logits = logits.to_host()?;
            tokens.par_iter().enumerate().map(|(row, &(pass, scored))| read(pass, scored, logits.row(row))).collect()
        };
        self.walk(passes, read_all, on_end)
    }

    fn walk<T, R: Send>(
        mut self,
        mut passes: impl Iterator<Item = Result<(Pass, T)>>,
        read: impl Fn(&[(&Pass, Scored)], &DeviceMatrix) -> Result<Vec<R>> + Sync,
        mut on_end: impl FnMut(Pass, T, Vec<R>) -> Result<()>,
    ) -> Result<()> {
        let (mut walks, mut fed, losses) = (VecDeque::<Walk<T, R>>::new(), 0, self.hooks.losses());
        let original = self.original.unwrap_or(self.model);
        loop {
            let mut waiting: usize = walks.iter().map(|walk| walk.end - walk.fed).sum();
            while waiting < self.model.plan.batch_tokens && walks.len() < MAX_OPEN_PASSES {
                let Some((pass, tag)) = passes.next().transpose()? else { break };
                self.hooks.begin_pass(&pass)?;
                let end = pass.tokens.len() - usize::from(!self.feeds_last);
                let (cache, untouched_cache) = (self.model.engine().open_cache(), original.engine().open_cache());
                walks.push_back(Walk { pass, tag, readings: Vec::new(), fed: 0, end, cache, untouched_cache });
                waiting += end;
            }
            if walks.is_empty() {
                return Ok(());
            }
            fed += self.step(walks.make_contiguous(), &losses, &read)?;
            while let Some(walk) = walks.pop_front_if(|walk| walk.fed == walk.end) {
                self.hooks.end_pass(&walk.pass)?;
                on_end(walk.pass, walk.tag, walk.readings)?;
            }
            self.reporter.task_reaches(fed as u64);
        }
    }

    /// Runs one batch, and returns the number of rows fed.
    fn step<T, R: Send>(
        &mut self,
        walks: &mut [Walk<T, R>],
        losses: &[Loss],
        read: &(impl Fn(&[(&Pass, Scored)], &DeviceMatrix) -> Result<Vec<R>> + Sync),
    ) -> Result<usize> {
        let mut places = Vec::new();
        for (index, walk) in walks.iter_mut().enumerate() {
            let room = self.model.plan.batch_tokens.saturating_sub(places.len());
            // The backward pass takes whole items, so an item that does not fit waits for a batch of its own.
            let end = match losses {
                [] => walk.end.min(walk.fed + room),
                _ if walk.end <= room || places.is_empty() => walk.end,
                _ => break,
            };
            places.extend((std::mem::replace(&mut walk.fed, end)..end).map(|position| (index, position)));
        }
        let batch = |cache_of: fn(&Walk<T, R>) -> &Cache| {
            let row = |&(index, position): &(usize, usize)| {
                let (pass, cache) = (&walks[index].pass, cache_of(&walks[index]));
                BatchRow {
                    row: Row {
                        pass: pass.index,
                        item: pass.item,
                        position: position as u32,
                        token: pass.tokens[position],
                    },
                    context: Context::Extend(cache.id()),
                    wants_logits: (pass.prompt_length..pass.tokens.len()).contains(&(position + 1)),
                }
            };
            let close = walks.iter().filter(|walk| walk.fed == walk.end).map(|walk| cache_of(walk).id()).collect();
            Batch { close, ..self.model.batch(places.iter().map(row).collect()) }
        };
        let kernel = self.model.kernel();
        let passes: Vec<&Pass> = walks.iter().map(|walk| &walk.pass).collect();
        let gold = |row: usize| passes[places[row].0].tokens[places[row].1 + 1];

        let golds = |rows: &[usize]| Vec::from_iter(rows.iter().map(|&row| gold(row)));

        if let Some(untouched) = &mut self.untouched {
            untouched.clear();
            let mut keep = |rows: &[usize], logits: &_| untouched.push(logits, &golds(rows));
            self.original.unwrap_or(self.model).engine().forward(
                batch(|walk| &walk.untouched_cache),
                &mut NoHooks,
                &mut keep,
            )?;
        }
        let (mut readings, untouched) = (Vec::new(), self.untouched.as_ref());
        let mut read_rows = |rows: &[usize], logits: &DeviceMatrix| {
            let first = readings.len();
            let figures: Vec<_> = match untouched {
                None => logits.predictions(kernel, &golds(rows))?.into_iter().map(|own| (own, None)).collect(),
                Some(untouched) => {
                    let compared = untouched.compare(&Vec::from_iter(first..first + rows.len()), logits)?;
                    let pairs = compared.into_iter().zip(&untouched.predictions()[first..]);
                    pairs.map(|((own, change), &before)| (own, Some((before, change)))).collect()
                }
            };
            let token = |(&row, (prediction, untouched)): (&usize, _)| {
                let (walk, position) = places[row];
                (passes[walk], Scored { position: position as u32, prediction, untouched })
            };
            let tokens: Vec<_> = rows.iter().zip(figures).map(token).collect();
            readings.extend(rows.iter().map(|&row| places[row].0).zip(read(&tokens, logits)?));
            anyhow::Ok(first)
        };
        let (engine, batch, seed) = (self.model.engine(), batch(|walk| &walk.cache), self.seed);
        if losses.is_empty() {
            engine.forward(batch, self.hooks, &mut |rows, logits| read_rows(rows, logits).map(drop))?;
        } else {
            engine.differentiate(batch, losses, self.hooks, &mut |rows, logits| {
                let goal = |(&row, scored): (&usize, usize)| {
                    let (walk, position) = places[row];
                    let uniforms = uniforms(losses, seed, passes[walk].item, position);
                    let reference = untouched
                        .filter(|_| losses.contains(&Loss::Kl))
                        .map(|kept| kept.logits(scored, logits.width()));
                    Ok(Goal { gold: Some(gold(row)), uniforms, reference: reference.transpose()?.unwrap_or_default() })
                };
                rows.iter().zip(read_rows(rows, logits)?..).map(goal).collect()
            })?;
        }
        readings.into_iter().for_each(|(walk, reading)| walks[walk].readings.push(reading));
        Ok(places.len())
    }
}
