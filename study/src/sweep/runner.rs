//! Walks the corpus group by group, and fills in whatever the ledgers still lack.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use kengine_host::{Discard, Pass, PassOption, Probe, ProbeSet};

use super::baseline::{Baseline, Needs};
use super::plan::Design;
use super::rerun::Rerun;
use super::round::{Round, Size};
use super::sampler::Sampler;
use super::sums::{Ledgers, Usage};
use crate::ablation::pass_options;
use crate::input::{Corpus, Item, Sequence};
use crate::measure::Untouched;
use crate::subject::Subject;
use crate::tap::Tap;
use crate::{Cell, Reporter, Unit};

/// A plain run over one token counts as this much progress.
const STEPS: f64 = 1000.0;

pub(super) struct Runner<'a> {
    pub subject: &'a mut Subject,
    pub sizes: &'a [Size],
    pub design: &'a Design,
    /// Those whose usage is kept.
    pub cells: &'a [Cell],
    /// `ablate` and `expert-stats`.
    pub probes: &'a [Probe; 2],
    pub ledgers: &'a Ledgers,
    pub untouched: Untouched,
    /// See [`Rerun::new`].
    pub control: Option<Untouched>,
    pub reporter: &'a dyn Reporter,
}

/// What a group of items still needs.
struct Due {
    items: Range<usize>,
    /// The untouched model's NLL and the experts' usage.
    statistics: bool,
    targets: Vec<usize>,
}

impl Due {
    fn is_empty(&self) -> bool {
        !self.statistics && self.targets.is_empty()
    }
}

impl Runner<'_> {
    /// `later` is the cost of the rounds after this one, in plain runs.
    pub fn run(&mut self, round: &Round, later: f64, corpus: &mut Corpus) -> Result<()> {
        let (size, groups) = (Size::total(self.sizes), round.groups(self.sizes, self.subject));
        let (costs, sizes) = (round.costs(size, self.subject), self.sizes);
        let plain_run = |items: &Range<usize>| Size::total(&sizes[items.clone()]).fed as f64 * STEPS;
        let work = |due: &Due| {
            let runs = 1.0 + due.targets.iter().map(|&target| costs[target]).sum::<f64>();
            if due.is_empty() { 0.0 } else { runs * plain_run(&due.items) }
        };
        let total = (1.0 + costs.iter().sum::<f64>()) * plain_run(&(0..sizes.len()));
        let mut done = total;
        for items in &groups {
            done -= work(&self.due(round, items)?);
        }
        let mut sampler = round.samples.map(|most| self.survey(round, &groups, most, corpus)).transpose()?;

        let (mut items, mut is_timed, reporter) = (corpus.items()?, false, self.reporter);
        reporter.task_begins(round.title, Unit::Work, done as u64, total as u64);
        for group in &groups {
            let (passes, due) = (take_passes(&mut items, group)?, self.due(round, group)?);
            if !due.is_empty() {
                let start = Instant::now();
                let baseline = self.baseline(round, &passes, &due)?;
                done += plain_run(group);
                reporter.task_reaches(done as u64);
                if !std::mem::replace(&mut is_timed, true) {
                    let left = (total - done).max(0.0) + later * plain_run(&(0..sizes.len()));
                    self.forecast(start.elapsed().mul_f64(left / plain_run(group)));
                }
                self.ablate(round, baseline, &due, sampler.as_ref(), |target| {
                    done += costs[target] * plain_run(group);
                    reporter.task_reaches(done as u64);
                })?;
            }
            sampler.as_mut().map_or(Ok(()), |sampler| sampler.pass_over(&self.ledgers.survey, group))?;
        }
        reporter.task_ends();
        Ok(())
    }

    fn forecast(&self, left: Duration) {
        let time = match left.as_secs() {
            0..10 => return,
            seconds @ 10..120 => format!("{seconds} seconds"),
            seconds @ 120..7200 => format!("{} minutes", seconds / 60),
            seconds => format!("{:.1} hours", seconds as f64 / 3600.0),
        };
        self.reporter
            .note(&format!("At this speed that takes about {time}. If it is stopped, the same command resumes."));
    }

    fn due(&self, round: &Round, items: &Range<usize>) -> Result<Due> {
        let mut due = Due { items: items.clone(), statistics: !self.ledgers.nll.has(0, items)?, targets: Vec::new() };
        for cell in 0..self.cells.len() {
            due.statistics = due.statistics || !self.ledgers.usage.has(cell, items)?;
        }
        for target in 0..round.targets.len() {
            due.targets.extend((!round.effects.has(target, items)?).then_some(target));
        }
        Ok(due)
    }

    fn baseline(&mut self, round: &Round, passes: &[Pass], due: &Due) -> Result<Baseline> {
        let columns = ["item", "layer", "expert", "routed", "gate", "norm", "gate_norm"];
        let usage = Tap::new("experts", columns, HashMap::new(), |usage, [item, layer, expert, sums @ ..]| {
            usage.insert([item, layer, expert].map(|id| id as usize), Usage::from(sums));
        });
        let readers = &self.probes[1..][..usize::from(due.statistics && !self.cells.is_empty())];
        let mut readers = ProbeSet::start(readers, &self.subject.view, |_| usage.around(Box::new(Discard)))?;
        let needs = round.needs(due.targets.iter().copied(), self.subject.info().layers);
        let baseline = Baseline::run(self.subject, passes, &needs, &mut readers, Some(&mut self.untouched))?;
        readers.finish()?;

        if due.statistics {
            let usage = usage.state();
            for (row, cell) in self.cells.iter().enumerate() {
                let of_item = |item| usage.get(&[item, cell.layer, cell.expert]).copied().unwrap_or_default();
                self.ledgers.usage.write(row, due.items.start, &due.items.clone().map(of_item).collect::<Vec<_>>())?;
            }
            let mut nlls = self.untouched.predictions().iter().map(|prediction| prediction.nll);
            let nlls: Vec<_> =
                self.sizes[due.items.clone()].iter().map(|size| [nlls.by_ref().take(size.scored).sum()]).collect();
            self.ledgers.nll.write(0, due.items.start, &nlls)?;
        }
        Ok(baseline)
    }

    fn ablate(
        &mut self,
        round: &Round,
        baseline: Baseline,
        due: &Due,
        sampler: Option<&Sampler>,
        mut on_done: impl FnMut(usize),
    ) -> Result<()> {
        let (mode, probe) = (self.design.mode, &self.probes[0]);
        let mut ablator = self.start_ablator()?;
        let mut rerun = Rerun::new(self.subject, &baseline, &self.untouched, self.control.as_mut(), &mut ablator);
        let mut record =
            |target, effects: &[_]| round.effects.write(target, due.items.start, effects).map(|()| on_done(target));
        for &index in &due.targets {
            let target = &round.targets[index];
            let pass = target_pass(index, pass_options(probe, mode, &target.0)?);
            rerun.ablator.begin_pass(&pass)?;
            let changes = baseline.changes(target, mode, pass.index, rerun.ablator)?;
            let mut picks = sampler.map(|sampler| sampler.picks(index, target));
            rerun.add(pass, &target.0, round.scope, &changes, || picks.as_mut().is_none_or(|is_picked| is_picked()));
            rerun.advance(false, &mut record)?;
        }
        rerun.advance(true, &mut record)?;
        baseline.close(&mut *self.subject.model);
        ablator.finish()
    }

    fn start_ablator(&self) -> Result<ProbeSet> {
        ProbeSet::start(&self.probes[..1], &self.subject.view, |_| Box::new(Discard))
    }

    /// Counts the scored tokens that each target changes.
    fn survey(&mut self, round: &Round, groups: &[Range<usize>], most: usize, corpus: &mut Corpus) -> Result<Sampler> {
        let (ledger, mode, mut items) = (&self.ledgers.survey, self.design.mode, corpus.items()?);
        let needs =
            Needs { states: Default::default(), ..round.needs(0..round.targets.len(), self.subject.info().layers) };
        self.reporter.task_begins("Finding the changed tokens", Unit::Items, 0, self.sizes.len() as u64);
        for group in groups {
            let passes = take_passes(&mut items, group)?;
            if !(0..round.targets.len()).try_fold(true, |all, target| anyhow::Ok(all && ledger.has(target, group)?))? {
                let mut ablator = self.start_ablator()?;
                let mut nobody = ProbeSet::start(&[], &self.subject.view, |_| Box::new(Discard))?;
                let baseline = Baseline::run(self.subject, &passes, &needs, &mut nobody, None)?;
                for (index, target) in round.targets.iter().enumerate() {
                    let pass = target_pass(index, pass_options(&self.probes[0], mode, &target.0)?);
                    ablator.begin_pass(&pass)?;
                    let mut counts = vec![[0.0]; group.len()];
                    for (token, change) in
                        baseline.tokens.iter().zip(baseline.changes(target, mode, pass.index, &mut ablator)?)
                    {
                        counts[token.member][0] += f64::from(change.is_some() && token.scored.is_some());
                    }
                    ablator.end_pass(&pass)?;
                    ledger.write(index, group.start, &counts)?;
                }
                baseline.close(&mut *self.subject.model);
            }
            self.reporter.task_reaches(group.end as u64);
        }
        Sampler::new(ledger, round.targets.len(), most, self.design.seed)
    }
}

fn take_passes(items: &mut impl Iterator<Item = Result<Item>>, group: &Range<usize>) -> Result<Vec<Pass>> {
    let pass = |item: Item| item.true_sequence().clone().into_pass(item.index, Vec::new());
    items.take(group.len()).map(|item| item.map(pass)).collect()
}

/// One pass covers a target's rows of all items in a group: the probe needs only its options.
fn target_pass(index: usize, options: Vec<PassOption>) -> Pass {
    Sequence { tokens: Vec::new(), prompt_length: 0 }.into_pass(index as u32, options)
}
