//! The second model of a score that compares two.

use anyhow::{Context, Result, ensure};
use kengine_base::setting::AGAINST;
use kengine_corpus::Encoder;
use kengine_store::Guard;
use kengine_store::plan::ModelPlan;

use crate::job::Prepared;
use crate::{LoadedModel, Session};

/// Loads the model `name` beside the job's own, with the same settings. Fails unless both can score the same tokens.
pub(super) fn load(session: &Session, guard: &Guard, name: &str, job: &mut Prepared) -> Result<LoadedModel> {
    let (plan, Prepared { model, corpus, .. }) = (ModelPlan { name: name.into(), ..job.model.plan.clone() }, job);
    let check = |other: &Encoder| {
        check_vocabulary(model, other)?;
        let positions = other.info.context_length;
        corpus.check_each(|item| {
            let longest = item.sequences.iter().map(|sequence| sequence.tokens.len() - 1).max().unwrap_or(0);
            ensure!(
                longest <= positions,
                "the item has {longest} tokens to feed, and this model only {positions} positions"
            );
            Ok(())
        })
    };
    let opened = LoadedModel::open(&plan, session.reporter(), session.cancel_token(), check);
    let (other, ()) = opened.with_context(|| format!("{AGAINST} {name}"))?;
    other.protect(guard).map(|()| other)
}

fn check_vocabulary(model: &LoadedModel, other: &Encoder) -> Result<()> {
    let (own, size) = (model.info().vocab_size, other.info.vocab_size);
    ensure!(own == size, "a KL needs one vocabulary, but this model has {size} tokens and the other {own}");
    let Some((ours, theirs)) = model.tokenizer().zip(other.tokenizer().ok()) else { return Ok(()) };
    // A fine-tune may rename the tokens that were held in reserve, which leaves the vocabulary the same.
    for token in (0..size as u32).filter(|&token| !ours.is_added(token) && !theirs.is_added(token)) {
        if let Some((our, their)) = ours.token_text(token).zip(theirs.token_text(token)) {
            ensure!(
                our == their,
                "a KL needs one vocabulary, but token {token} is {their:?} in this model and {our:?} in the other"
            );
        }
    }
    Ok(())
}
