//! Walks the corpus group by group, and fills in whatever the ledgers still lack.

use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use kengine_base::{Reporter, Unit};
use kengine_corpus::Corpus;
use kengine_host::{Discard, Pass, PassOption, ProbeSet};
use kengine_store::Sequence;
use kengine_store::plan::Design;

use super::ablations::Ablations;
use super::changes::{Reach, changes};
use super::cost::Costs;
use super::probes::SweepProbes;
use super::progress::Progress;
use super::round::{Round, Size, take_passes};
use super::sampler::Sampler;
use super::sums::{Ledgers, Usage};
use crate::ablation::pass_options;
use crate::measure::{Baseline, Needs, Untouched};

use crate::{Cell, LoadedModel};

pub(super) struct Runner<'a> {
    pub model: &'a LoadedModel,
    pub sizes: &'a [Size],
    pub design: &'a Design,
    pub costs: &'a Costs,
    /// The cells whose usage is kept.
    pub cells: &'a [Cell],
    pub probes: &'a SweepProbes,
    pub ledgers: &'a Ledgers,
    /// The folder in which the untouched model's logits wait.
    pub scratch: &'a Path,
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
    pub fn run(&self, round: &Round, later: f64, corpus: &mut Corpus) -> Result<()> {
        let mut untouched = Untouched::new(self.scratch, self.model)?;
        let (own, sizes, costs) = (&self.ledgers.items.own, self.sizes, round.costs(self.costs));
        let (size, groups) = (Size::total(&sizes[own.clone()]), round.groups(sizes, own.clone(), self.model));
        let fed = |items: &Range<usize>| Size::total(&sizes[items.clone()]).fed as f64;
        let mut progress = Progress::new(self.reporter, later * size.fed as f64);
        for group in &groups {
            let due = self.due(round, group)?;
            if !due.is_empty() {
                progress.expect(fed(group), fed(group) * due.targets.iter().map(|&target| costs[target]).sum::<f64>());
            }
        }
        let mut sampler = round.samples.map(|most| self.survey(round, &groups, most, corpus)).transpose()?;

        let mut items = corpus.items()?.skip(own.start);
        progress.begin(round.title, (1.0 + costs.iter().sum::<f64>()) * size.fed as f64);
        for group in &groups {
            let (passes, due) = (take_passes(&mut items, group)?, self.due(round, group)?);
            if !due.is_empty() {
                let baseline = self.baseline(round, &passes, &due, &mut untouched)?;
                progress.ran_baseline(fed(group));
                self.ablate(round, baseline, &untouched, &due, sampler.as_ref(), |targets| {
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
        let statistics = !self.ledgers.has_statistics(self.cells.len(), items)?;
        let mut due = Due { items: items.clone(), statistics, targets: Vec::new() };
        for target in 0..round.targets.len() {
            due.targets.extend((!round.effects.has(target, items)?).then_some(target));
        }
        Ok(due)
    }

    fn baseline(&self, round: &Round, passes: &[Pass], due: &Due, untouched: &mut Untouched) -> Result<Baseline> {
        let usage = Usage::tap();
        let needs_usage = due.statistics && !self.cells.is_empty();
        let readers = if needs_usage { self.probes.expert_stats() } else { &[] };
        let mut readers = ProbeSet::start(readers, &self.model.view, |_| usage.around(Box::new(Discard)))?;
        let needs = round.needs(due.targets.iter().copied(), self.model.info().layers);
        let baseline = Baseline::run(self.model, passes, &needs, &mut readers, Some(untouched))?;
        readers.finish()?;

        if due.statistics {
            let mut nlls = untouched.predictions().iter().map(|prediction| prediction.nll);
            let nlls: Vec<_> =
                self.sizes[due.items.clone()].iter().map(|size| [nlls.by_ref().take(size.scored).sum()]).collect();
            self.ledgers.write_statistics(self.cells, &usage.state(), due.items.start, &nlls)?;
        }
        Ok(baseline)
    }

    fn ablate(
        &self,
        round: &Round,
        baseline: Baseline,
        untouched: &Untouched,
        due: &Due,
        sampler: Option<&Sampler>,
        mut on_done: impl FnMut(&[usize]),
    ) -> Result<()> {
        let (mode, probe) = (self.design.mode, &self.probes.ablate);
        let layers = round.needs(due.targets.iter().copied(), self.model.info().layers).routings;
        let reach = Reach::new(&baseline, &layers, mode)?;
        let mut ablator = self.start_ablator()?;
        let mut ablations = Ablations::new(self.model, &baseline, untouched, &mut ablator);
        let mut advance = |ablations: &mut Ablations, all: bool| {
            let mut done = Vec::new();
            ablations.advance(all, |target, effects| {
                done.push(target);
                round.effects.write(target, due.items.start, effects)
            })?;
            on_done(&done);
            anyhow::Ok(())
        };
        for &index in &due.targets {
            let target = &round.targets[index];
            let pass = target_pass(index, pass_options(probe, mode, &target.0)?);
            ablations.ablator.begin_pass(&pass)?;
            let changes = changes(&baseline, &reach, target, mode, pass.index, ablations.ablator)?;
            let mut includes = sampler.map(|sampler| sampler.includes(index, target));
            ablations.add(pass, &target.0, round.scope, &changes, || {
                includes.as_mut().is_none_or(|is_included| is_included())
            });
            advance(&mut ablations, false)?;
        }
        advance(&mut ablations, true)?;
        ablator.finish()
    }

    fn start_ablator(&self) -> Result<ProbeSet> {
        ProbeSet::start(std::slice::from_ref(&self.probes.ablate), &self.model.view, |_| Box::new(Discard))
    }

    /// Counts the scored tokens that each target changes, and returns a sampler of up to `most` of them per target.
    fn survey(&self, round: &Round, groups: &[Range<usize>], most: usize, corpus: &mut Corpus) -> Result<Sampler> {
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
                let reach = Reach::new(&baseline, &needs.routings, mode)?;
                for (index, target) in round.targets.iter().enumerate() {
                    let pass = target_pass(index, pass_options(&self.probes.ablate, mode, &target.0)?);
                    ablator.begin_pass(&pass)?;
                    let mut counts = vec![[0.0]; group.len()];
                    for (token, change) in
                        baseline.tokens.iter().zip(changes(&baseline, &reach, target, mode, pass.index, &mut ablator)?)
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

/// Makes the one pass that covers a target's rows in all items of a group. It has no tokens, since the probe needs only
/// its options.
fn target_pass(index: usize, options: Vec<PassOption>) -> Pass {
    Sequence { tokens: Vec::new(), prompt_length: 0 }.into_pass(index as u32, options)
}
