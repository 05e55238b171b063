//! Cuts a document into items that fit the context.

use anyhow::{Result, ensure};
use serde_json::{Map, Value as Json};

use super::Purpose;
use crate::subject::Subject;

const DEFAULT_WINDOW: usize = 512;

/// The windows do not overlap, and each has the special tokens that any text gets. A text that fits one stays text.
pub(super) fn cut(
    document: Map<String, Json>,
    window: Option<usize>,
    subject: &Subject,
    purpose: Purpose,
) -> Result<Vec<Map<String, Json>>> {
    let (room, least) = match purpose {
        Purpose::Generate { room } => (room, 1),
        Purpose::Score => (0, 2),
    };
    let window = window.unwrap_or(DEFAULT_WINDOW.min(subject.info().context_length.saturating_sub(room).max(2)));
    let (tokens, [before, after]) = subject.tokenizer()?.encode_bare(document["text"].as_str().unwrap_or_default())?;
    let own = window.saturating_sub(before.len() + after.len());
    ensure!(own > 0, "--window {window} leaves no room beside the special tokens");
    if tokens.len() <= own {
        return Ok(vec![document]);
    }
    let context = subject.info().context_length;
    ensure!(window <= context, "--window {window} is longer than the model's context of {context}");
    let labels: Vec<_> = document.into_iter().filter(|(name, _)| name != "text").collect();
    let item =
        |ids: Vec<u32>| [("input_ids".to_owned(), ids.into())].into_iter().chain(labels.iter().cloned()).collect();
    // A window's first token is never scored, so a last window of one token loses nothing.
    Ok(tokens
        .chunks(own)
        .map(|part| [&before, part, &after].concat())
        .filter(|ids| ids.len() >= least)
        .map(item)
        .collect())
}
