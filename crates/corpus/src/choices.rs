//! Which choice a question's `answer` names.

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::FIELD;
use kengine_base::shortened;
use kengine_store::label_text;
use serde_json::Value as Json;

use crate::values::{list, whole_number};

/// Returns the index of the right one of `count` choices. With `labels` the answer is always one of them, since a
/// question's labels may be "1" to "4".
pub(crate) fn right_choice(answer: Option<Json>, labels: Option<Json>, count: usize) -> Result<usize> {
    let answer = answer.with_context(|| format!("choices need an answer ({FIELD} answer=COLUMN names its column)"))?;
    let shown = shortened(&answer.to_string(), 40);
    let Some(labels) = labels else {
        let index = number(&answer).filter(|&index| index < count as u64);
        let advice = format!("If it is a choice's label, give {FIELD} choice_labels=COLUMN");
        return Ok(index
            .with_context(|| format!("answer is {shown}, but must be an index from 0 to {}. {advice}", count - 1))?
            as usize);
    };
    let labels = list(labels, "choice_labels")?;
    ensure!(labels.len() == count, "there are {count} choices, but {} choice_labels", labels.len());
    let is_named = |label: &Json| {
        label_text(label).trim() == label_text(&answer).trim()
            || number(label).is_some_and(|own| Some(own) == number(&answer))
    };
    match (0..count).filter(|&index| is_named(&labels[index])).collect::<Vec<_>>()[..] {
        [index] => Ok(index),
        _ => bail!(
            "answer is {shown}, but must be just one of the choice_labels {}",
            shortened(&Json::from(labels).to_string(), 80)
        ),
    }
}

fn number(value: &Json) -> Option<u64> {
    match value.as_str() {
        Some(text) => whole_number(&text.trim().parse::<f64>().ok()?.into()),
        None => whole_number(value),
    }
}
