//! One pass over one text, with logits for every token. It writes no run folder: the caller's probes keep what they see.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use kengine_base::Unit;
use kengine_corpus::{Encoder, OpenInput, Purpose};
use kengine_engine::{Batch, BatchRow, Context, Goal, Loss, Row};
use kengine_host::{Pass, PassKind, ProbeSet};
use kengine_store::plan::ScorePlan;
use kengine_store::{Guard, ProbeFolders, Sequence};

use crate::measure::uniforms;
use crate::{LoadedModel, Session, gradients, probes};

/// Feeds the plan's one item through its probes, whose files go under `folder`. With `is_scored` the item says which
/// of its tokens a gradient's loss covers. Otherwise that is all tokens but the first.
pub fn trace(session: &Session, plan: &ScorePlan, is_scored: bool, folder: &Path) -> Result<Sequence> {
    let guard = Guard::default();
    let (mut probes, input) =
        (probes::load(session, &guard, &plan.probes, &[])?, OpenInput::open(&plan.input, &guard)?);
    let purpose = if is_scored { Purpose::Score } else { Purpose::Generate { room: 0 } };
    let (model, mut corpus) =
        session.load_after(&plan.model, |encoder: &Encoder| input.read(encoder, purpose, &mut probes))?;
    corpus.report_notes(session.reporter());
    let item = corpus.items()?.next().context("there is no item")??;
    ensure!(item.sequences.len() == 1, "a trace takes one text, and no choices");
    let mut pass = item.pass(0, 0, PassKind::Forced, &probes)?;
    pass.prompt_length = if is_scored { pass.prompt_length } else { 1 };

    let folders = ProbeFolders::under(folder, plan.format, &session.reporter);
    let mut hooks = ProbeSet::start(&probes, &model.view, |probe| folders.outputs(probe))?;
    hooks.begin_pass(&pass)?;
    session.reporter.task_begins("Tracing", Unit::Tokens, 0, pass.tokens.len() as u64);
    feed(session, &model, &pass, &mut hooks, plan.seed)?;
    session.reporter.task_ends();
    hooks.end_pass(&pass)?;
    hooks.finish()?;
    model.check_weights().map(|()| Sequence { tokens: pass.tokens, prompt_length: pass.prompt_length })
}

fn feed(session: &Session, model: &LoadedModel, pass: &Pass, hooks: &mut ProbeSet, seed: u64) -> Result<()> {
    let (engine, losses) = (model.engine(), hooks.losses());
    let cache = engine.open_cache();
    let row = |(position, &token)| BatchRow {
        row: Row { pass: pass.index, item: pass.item, position, token },
        context: Context::Extend(cache.id()),
        wants_logits: true,
    };
    let rows: Vec<BatchRow> = (0..).zip(&pass.tokens).map(row).collect();
    if losses.is_empty() {
        for part in rows.chunks(model.plan.batch_tokens) {
            let fed = part[0].row.position as usize + part.len();
            let close = Vec::from_iter((fed == rows.len()).then(|| cache.id()));
            engine.forward(Batch { close, ..model.batch(part.into()) }, hooks, &mut |_, _| Ok(()))?;
            session.reporter.task_reaches(fed as u64);
        }
        return Ok(());
    }
    gradients::check(&model.plan)?;
    ensure!(!losses.contains(&Loss::Kl), "a trace runs no untouched model for the gradient of the KL: use `score`");
    ensure!(rows.len() > 1, "a gradient needs a token to predict, and so 2 tokens or more");
    let goal = |&position: &usize| Goal {
        gold: pass.tokens.get(position + 1).copied().filter(|_| position + 1 >= pass.prompt_length),
        uniforms: uniforms(&losses, seed, pass.item, position),
        reference: Vec::new(),
    };
    engine.differentiate(model.batch(rows), &losses, hooks, &mut |rows, _| Ok(rows.iter().map(goal).collect()))
}
