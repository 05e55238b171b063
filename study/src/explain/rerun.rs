//! Walks the tokens that both runs share once more, and judges the logits against one of them.

use anyhow::{Context, Result};
use kengine_host::{Discard, Limits, Pass, Probe, ProbeSet, Runtime};

use crate::compare::{Judge, Judgement, Pair, Rule, Tally};
use crate::input::Sequence;
use crate::measure::{Scored, Walker};
use crate::probes::OwnProbe;
use crate::recording::opener_of;
use crate::subject::Subject;
use crate::{Reporter, Unit};

/// The side whose place a rerun takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Reference,
    Candidate,
}

pub(super) struct Rerunner<'a> {
    pub pair: &'a Pair,
    pub rule: &'a Rule,
    pub reporter: &'a dyn Reporter,
    runtime: Runtime,
}

pub(super) fn listed<T: ToString>(values: impl IntoIterator<Item = T>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}

impl<'a> Rerunner<'a> {
    pub fn new(pair: &'a Pair, rule: &'a Rule, reporter: &'a dyn Reporter) -> Result<Self> {
        Ok(Self { pair, rule, reporter, runtime: Runtime::new(Limits::LIFTED)? })
    }

    pub fn on<'b>(&'b self, pair: &'b Pair) -> Rerunner<'b> {
        Rerunner { pair, rule: self.rule, reporter: self.reporter, runtime: self.runtime.clone() }
    }

    /// The probe, playing back one side's run.
    pub fn playing(&self, probe: &OwnProbe, side: usize) -> Result<Probe> {
        let (mut probe, run) = (probe.load(&self.runtime)?, &self.pair.runs[side]);
        probe.set_recording("from", run.name.as_ref(), run.name.as_ref(), opener_of(run.clone()))?;
        Ok(probe)
    }

    pub fn judge(&self, title: &str, subject: &mut Subject, probes: &[Probe], role: Role) -> Result<Tally> {
        let hooks = ProbeSet::start(probes, &subject.view, |_| Box::new(Discard))?;
        self.walk(title, subject, hooks, Some(role))
    }

    /// Without a role, nothing is judged.
    pub fn walk(&self, title: &str, subject: &mut Subject, mut hooks: ProbeSet, role: Option<Role>) -> Result<Tally> {
        let pair = self.pair;
        let pass = |index: usize| {
            let item = pair.item(index)?;
            let (tokens, prompt_length) = item.tokens().zip(item.prompt_length).context("a run has no tokens")?;
            Ok((Sequence { tokens: tokens.to_vec(), prompt_length }.into_pass(index as u32, Vec::new()), ()))
        };
        let rows: usize =
            pair.indices().map(|index| pass(index).map(|(pass, ())| pass.tokens.len() - 1)).sum::<Result<_>>()?;
        let rule = self.rule;
        let read = |pass: &Pass, Scored { position, .. }, logits: &[f32]| -> Result<Option<Judgement>> {
            let Some(role) =
                role.filter(|_| rule.judges(position as usize + 1 - pass.prompt_length, pass.prompt_length))
            else {
                return Ok(None);
            };
            let item = pair.item(pass.item as usize)?;
            let judge = Judge::new(&item, rule)?;
            match role {
                Role::Candidate => judge.judge(position, judge.row(0, position)?.as_deref(), logits).map(Some),
                Role::Reference => {
                    judge.row(1, position)?.map(|tested| judge.judge(position, Some(logits), &tested)).transpose()
                }
            }
        };
        let mut total = Tally::default();
        self.reporter.task_begins(title, Unit::Work, 0, rows as u64);
        Walker { subject, hooks: &mut hooks, untouched: None, feeds_last: false, reporter: self.reporter }.run(
            pair.indices().map(pass),
            read,
            // Item by item, as `compare` sums them.
            |_, (), judgements| {
                let mut tally = Tally::default();
                judgements.iter().flatten().for_each(|judgement| tally.add(judgement));
                total.merge(&tally);
                Ok(())
            },
        )?;
        self.reporter.task_ends();
        hooks.finish().map(|()| total)
    }
}
