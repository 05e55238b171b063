//! Cuts a document into items that fit the context.

use anyhow::{Result, ensure};
use kengine_base::setting::WINDOW;
use serde_json::{Map, Value as Json};

use crate::{Encoder, Purpose};

const DEFAULT_WINDOW: usize = 512;

/// The tokens in a window if the user names no number.
pub(crate) fn default_window(encoder: &Encoder, purpose: Purpose) -> usize {
    let room = match purpose {
        Purpose::Generate { room } => room,
        Purpose::Score => 0,
    };
    DEFAULT_WINDOW.min(encoder.info().context_length.saturating_sub(room).max(2))
}

/// Cuts a document into windows of token ids. The windows do not overlap, and each has the special tokens that any text
/// gets. A document that fits one window stays text.
pub(crate) fn cut(
    document: Map<String, Json>,
    window: usize,
    encoder: &Encoder,
    purpose: Purpose,
) -> Result<Vec<Map<String, Json>>> {
    let least = match purpose {
        Purpose::Generate { .. } => 1,
        Purpose::Score => 2,
    };
    let (tokens, [before, after]) = encoder.tokenizer()?.encode_bare(document["text"].as_str().unwrap_or_default())?;
    let own = window.saturating_sub(before.len() + after.len());
    ensure!(own > 0, "{WINDOW} {window} leaves no room beside the special tokens");
    if tokens.len() <= own {
        return Ok(vec![document]);
    }
    let context = encoder.info().context_length;
    ensure!(window <= context, "{WINDOW} {window} is longer than the model's context of {context}");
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
