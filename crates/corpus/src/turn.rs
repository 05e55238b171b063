//! Finds the final answer in a rendered conversation.
//!
//! A search for the answer's text could find it in the end token, and the generation prompt may open a think block
//! that a finished turn does not have. So the conversation is rendered again with a marker for the answer, and the
//! answer is what differs.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use serde_json::Value as Json;

/// These characters are for private use, so that no answer begins or ends as the marker does.
const MARKER: &str = "\u{10fffd}answer\u{10fffd}";

pub(crate) struct FinishedTurn {
    pub text: String,
    /// The bytes of the answer, without what the template writes before and after it.
    pub answer: Range<usize>,
}

impl FinishedTurn {
    pub fn render(earlier: &[Json], answer: &Json, render: impl Fn(&[Json]) -> Result<String>) -> Result<Self> {
        let ended_by = |last: &Json| render(&[earlier, std::slice::from_ref(last)].concat());
        let text = ended_by(answer)?;
        let mut marked = answer.clone();
        marked["content"] = MARKER.into();
        // Some templates write only the calls of a message that has any. The answer then begins where a text would.
        let mut without_calls = marked.clone();
        without_calls.as_object_mut().map(|fields| fields.shift_remove("tool_calls"));
        let has_text = answer["content"].as_str().is_some_and(|content| !content.is_empty());
        for stand_in in has_text.then_some(marked).into_iter().chain([without_calls]) {
            let Some((before, after)) =
                ended_by(&stand_in)?.rsplit_once(MARKER).map(|(before, after)| (before.to_owned(), after.to_owned()))
            else {
                continue;
            };
            let start = shared_bytes(text.chars(), before.chars());
            let end = text.len() - shared_bytes(text[start..].chars().rev(), after.chars().rev());
            ensure!(
                start < end || has_text || answer["tool_calls"][0].is_null(),
                "the chat template does not write the final message's tool calls"
            );
            return Ok(Self { text, answer: start..end });
        }
        bail!("the chat template does not write the final assistant message")
    }
}

fn shared_bytes(ours: impl Iterator<Item = char>, theirs: impl Iterator<Item = char>) -> usize {
    ours.zip(theirs).take_while(|(a, b)| a == b).map(|(letter, _)| letter.len_utf8()).sum()
}
