//! Shows a job's first items as the model would see them. It needs no weights and writes nothing.

use anyhow::{Result, bail};
use kengine_corpus::{Encoder, Item, OpenInput, Purpose};
use kengine_store::plan::{Plan, RecordPlan, Tokens};
use kengine_store::{Guard, Sequence};
use serde::Serialize;
use serde_json::Value as Json;

use crate::model::without_weights;
use crate::{Session, record, run};

/// The number of items that are shown of each source, unless the plan has a limit of its own.
const DEFAULT_ITEMS: usize = 3;

#[derive(Serialize)]
pub struct Preview {
    pub items: Vec<ItemPreview>,
}

#[derive(Serialize)]
pub struct ItemPreview {
    pub id: Json,
    pub place: Option<String>,
    /// The index of the right choice, if the item is a multiple-choice question.
    pub answer: Option<usize>,
    pub sequences: Vec<SequencePreview>,
}

#[derive(Serialize)]
pub struct SequencePreview {
    pub input_ids: Vec<u32>,
    /// The number of tokens before the scored ones.
    pub prompt_length: usize,
    /// The text of those tokens and of the scored ones, if the model has a tokenizer.
    pub context: Option<String>,
    pub scored: Option<String>,
}

pub fn preview(session: &Session, plan: &Plan) -> Result<Preview> {
    let (model, input, purpose) = match plan {
        Plan::Run(plan) => (&plan.model, &plan.input, run::purpose(plan)),
        Plan::Score(plan) => (&plan.model, &plan.input, Purpose::Score),
        Plan::Sweep(plan) => (&plan.model, &plan.input, Purpose::Score),
        Plan::Patch(plan) => (&plan.model, &plan.input, Purpose::Patch),
        Plan::Record(plan @ RecordPlan { tokens: Tokens::Own(input), .. }) => {
            (&plan.model, input, record::purpose(plan))
        }
        _ => bail!("this job reads no items"),
    };
    let mut input = input.clone();
    input.reading.limit.get_or_insert(DEFAULT_ITEMS);
    let input = OpenInput::open(&input, &Guard::default())?;
    let (located, tokenizer) = without_weights(model, session.reporter())?;
    let encoder = Encoder::new(model, located.info(), located.text(), tokenizer.as_ref());
    let mut corpus = input.read(&encoder, purpose, &mut [])?;
    corpus.report_notes(session.reporter());
    let spell = |tokens: &[u32]| tokenizer.as_ref().map(|tokenizer| tokenizer.spell(tokens)).transpose();
    let of_sequence = |Sequence { tokens, prompt_length }| {
        let (context, whole) = (spell(&tokens[..prompt_length])?, spell(&tokens)?);
        // Some decoders drop a text's leading space, so the scored part is cut from the whole where that is possible.
        let rest =
            whole.zip(context.as_ref()).and_then(|(whole, context)| Some(whole.strip_prefix(context)?.to_owned()));
        let scored = rest.or(spell(&tokens[prompt_length..])?);
        Ok(SequencePreview { input_ids: tokens, prompt_length, context, scored })
    };
    let of_item = |item: Result<Item>| {
        let Item { id, place, answer, sequences, .. } = item?;
        Ok(ItemPreview { id, place, answer, sequences: sequences.into_iter().map(of_sequence).collect::<Result<_>>()? })
    };
    Ok(Preview { items: corpus.items()?.map(of_item).collect::<Result<_>>()? })
}
