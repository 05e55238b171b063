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

/// Data sets often have a message's reasoning in its content, up to this tag.
const END_OF_REASONING: &str = "</think>";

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
        let content = answer["content"].as_str().unwrap_or_default();
        let has_text = !content.is_empty();
        let around_marker = |last: &Json| {
            anyhow::Ok(ended_by(last)?.rsplit_once(MARKER).map(|(before, after)| (before.to_owned(), after.to_owned())))
        };
        for mut stand_in in has_text.then_some(marked).into_iter().chain([without_calls]) {
            let Some((mut before, after)) = around_marker(&stand_in)? else { continue };
            // A template that puts such reasoning where it would put a reasoning field makes it context, like that field.
            if let Some((reasoning, rest)) =
                content.rsplit_once(END_OF_REASONING).filter(|_| !text.starts_with(&before))
            {
                let space = &rest[..rest.len() - rest.trim_start().len()];
                stand_in["content"] = format!("{reasoning}{END_OF_REASONING}{space}{MARKER}").into();
                before = around_marker(&stand_in)?.map_or(before, |(before, _)| before);
            }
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
