//! Walks the corpus group by group, and fills in whatever the ledgers still lack.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use kengine_base::{Reporter, Unit};
use kengine_corpus::{Corpus, Item};
use kengine_host::{Discard, Pass, PassOption, Probe, ProbeSet};
use kengine_store::Sequence;
use kengine_store::plan::Design;

use super::baseline::{Baseline, Needs};
use super::progress::Progress;
use super::recompute::Recomputation;
use super::round::{Round, Size};
use super::sampler::Sampler;
use super::sums::{Ledgers, Usage};
use crate::ablation::pass_options;
use crate::measure::Untouched;
use crate::tap::Tap;
use crate::{Cell, LoadedModel};

/// The built-in probes that do a sweep's work.
pub(super) struct SweepProbes {
    pub ablate: Probe,
    pub expert_stats: Probe,
}

pub(super) struct Runner<'a> {
    pub model: &'a LoadedModel,
    pub sizes: &'a [Size],
    pub design: &'a Design,
    /// The cells whose usage is kept.
    pub cells: &'a [Cell],
    pub probes: &'a SweepProbes,
    pub ledgers: &'a Ledgers,
    pub untouched: Untouched,
    /// The store for the control run's logits, on a backend that needs one. See [`Recomputation::new`].
    pub control: Option<Untouched>,
    pub reporter: &'a dyn Reporter,
}

/// The results that the ledgers still lack for a group of items.
struct Due {
    items: Range<usize>,
    /// Whether the untouched model's NLL or the experts' usage is missing.
    statistics: bool,
    targets: Vec<usize>,
}

impl Due {
    fn is_empty(&self) -> bool {
        !self.statistics && self.targets.is_empty()
    }
}

impl Runner<'_> {
    /// Runs one round over the corpus. `later` is the cost of the rounds after this one, in plain runs.
    pub fn run(&mut self, round: &Round, later: f64, corpus: &mut Corpus) -> Result<()> {
        let (size, groups) = (Size::total(self.sizes), round.groups(self.sizes, self.model));
        let (costs, sizes) = (round.costs(size, self.model), self.sizes);
        let fed = |items: &Range<usize>| Size::total(&sizes[items.clone()]).fed as f64;
        let mut progress = Progress::new(self.reporter, later * size.fed as f64);
        for group in &groups {
            let due = self.due(round, group)?;
            if !due.is_empty() {
                progress.expect(fed(group), fed(group) * due.targets.iter().map(|&target| costs[target]).sum::<f64>());
            }
        }
        let mut sampler = round.samples.map(|most| self.survey(round, &groups, most, corpus)).transpose()?;

        let mut items = corpus.items()?;
        progress.begin(round.title, (1.0 + costs.iter().sum::<f64>()) * size.fed as f64);
        for group in &groups {
            let (passes, due) = (take_passes(&mut items, group)?, self.due(round, group)?);
            if !due.is_empty() {
                let baseline = self.baseline(round, &passes, &due)?;
                progress.ran_baseline(fed(group));
                self.ablate(round, baseline, &due, sampler.as_ref(), |targets| {
                    progress.ran_ablations(fed(group) * targets.iter().map(|&target| costs[target]).sum::<f64>());
                })?;
                progress.end_group();
            }
            sampler.as_mut().map_or(Ok(()), |sampler| sampler.pass_over(&self.ledgers.survey, group))?;
        }
        self.reporter.task_ends();
        Ok(())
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
        let needs_usage = due.statistics && !self.cells.is_empty();
        let readers = if needs_usage { std::slice::from_ref(&self.probes.expert_stats) } else { &[] };
        let mut readers = ProbeSet::start(readers, &self.model.view, |_| usage.around(Box::new(Discard)))?;
        let needs = round.needs(due.targets.iter().copied(), self.model.info().layers);
        let baseline = Baseline::run(self.model, passes, &needs, &mut readers, Some(&mut self.untouched))?;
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
        mut on_done: impl FnMut(&[usize]),
    ) -> Result<()> {
        let (mode, probe) = (self.design.mode, &self.probes.ablate);
        let mut ablator = self.start_ablator()?;
        let mut recomputation =
            Recomputation::new(self.model, &baseline, &self.untouched, self.control.as_mut(), &mut ablator);
        let mut advance = |recomputation: &mut Recomputation, all: bool| {
            let mut done = Vec::new();
            recomputation.advance(all, |target, effects| {
                done.push(target);
                round.effects.write(target, due.items.start, effects)
            })?;
            on_done(&done);
            anyhow::Ok(())
        };
        for &index in &due.targets {
            let target = &round.targets[index];
            let pass = target_pass(index, pass_options(probe, mode, &target.0)?);
            recomputation.ablator.begin_pass(&pass)?;
            let changes = baseline.changes(target, mode, pass.index, recomputation.ablator)?;
            let mut includes = sampler.map(|sampler| sampler.includes(index, target));
            recomputation.add(pass, &target.0, round.scope, &changes, || {
                includes.as_mut().is_none_or(|is_included| is_included())
            });
            advance(&mut recomputation, false)?;
        }
        advance(&mut recomputation, true)?;
        ablator.finish()
    }

    fn start_ablator(&self) -> Result<ProbeSet> {
        ProbeSet::start(std::slice::from_ref(&self.probes.ablate), &self.model.view, |_| Box::new(Discard))
    }

    /// Counts the scored tokens that each target changes, and returns a sampler of up to `most` of them per target.
    fn survey(&mut self, round: &Round, groups: &[Range<usize>], most: usize, corpus: &mut Corpus) -> Result<Sampler> {
        let (ledger, mode, mut items) = (&self.ledgers.survey, self.design.mode, corpus.items()?);
        let needs =
            Needs { states: Default::default(), ..round.needs(0..round.targets.len(), self.model.info().layers) };
        self.reporter.task_begins("Finding the changed tokens", Unit::Tokens, 0, Size::total(self.sizes).fed as u64);
        let mut fed = 0;
        for group in groups {
            let passes = take_passes(&mut items, group)?;
            if !(0..round.targets.len()).try_fold(true, |all, target| anyhow::Ok(all && ledger.has(target, group)?))? {
                let mut ablator = self.start_ablator()?;
                let mut nobody = ProbeSet::start(&[], &self.model.view, |_| Box::new(Discard))?;
                let baseline = Baseline::run(self.model, &passes, &needs, &mut nobody, None)?;
                for (index, target) in round.targets.iter().enumerate() {
                    let pass = target_pass(index, pass_options(&self.probes.ablate, mode, &target.0)?);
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
            }
            fed += Size::total(&self.sizes[group.clone()]).fed as u64;
            self.reporter.task_reaches(fed);
        }
        Sampler::new(ledger, round.targets.len(), most, self.design.seed)
    }
}

fn take_passes(items: &mut impl Iterator<Item = Result<Item>>, group: &Range<usize>) -> Result<Vec<Pass>> {
    let pass = |item: Item| item.true_sequence().clone().into_pass(item.index, Vec::new());
    items.take(group.len()).map(|item| item.map(pass)).collect()
}

/// Makes the one pass that covers a target's rows in all items of a group. It has no tokens, since the probe needs only
/// its options.
fn target_pass(index: usize, options: Vec<PassOption>) -> Pass {
    Sequence { tokens: Vec::new(), prompt_length: 0 }.into_pass(index as u32, options)
}
