//! Walks the tokens that both runs share once more, and judges the logits against one of them.

use std::sync::Arc;

use anyhow::{Context, Result};
use kengine_base::Unit;
use kengine_host::{Discard, Pass, Probe, ProbeSet};
use kengine_recording::{Run, opener_of};
use kengine_store::Sequence;
use kengine_store::plan::Rule;

use crate::compare::{Judge, Judgement, Pair, Tally};
use crate::measure::{Scored, Walker};
use crate::probes::OwnProbe;
use crate::{LoadedModel, Session};

/// The side whose place a rerun takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Reference,
    Candidate,
}

#[derive(Clone, Copy)]
pub(super) struct Replayer<'a> {
    pub pair: &'a Pair,
    pub rule: &'a Rule,
    pub session: &'a Session,
}

pub(super) fn listed<T: ToString>(values: impl IntoIterator<Item = T>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(",")
}

impl Replayer<'_> {
    /// Loads a probe that plays back `run`.
    pub fn playing(&self, probe: &OwnProbe, run: &Arc<Run>) -> Result<Probe> {
        let mut probe = probe.load(self.session)?;
        probe.set_recording("from", run.name.as_ref(), run.name.as_ref(), opener_of(run.clone()))?;
        Ok(probe)
    }

    pub fn judge(&self, title: &str, model: &LoadedModel, probes: &[Probe], role: Role) -> Result<Tally> {
        let hooks = ProbeSet::start(probes, &model.view, |_| Box::new(Discard))?;
        self.walk(title, model, hooks, Some(role))
    }

    /// Feeds the shared tokens to `model`, and judges its logits in `role`. Without a role, nothing is judged.
    pub fn walk(&self, title: &str, model: &LoadedModel, mut hooks: ProbeSet, role: Option<Role>) -> Result<Tally> {
        let (pair, reporter) = (self.pair, self.session.reporter());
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
        reporter.task_begins(title, Unit::Tokens, 0, rows as u64);
        Walker::new(model, &mut hooks, reporter).run_with_logits(
            pair.indices().map(pass),
            read,
            // The judgements are summed item by item, as in `compare`, so that the totals round alike.
            |_, (), judgements| {
                let mut tally = Tally::default();
                judgements.iter().flatten().for_each(|judgement| tally.add(judgement));
                total.merge(&tally);
                Ok(())
            },
        )?;
        reporter.task_ends();
        hooks.finish().map(|()| total)
    }
}
