//! From an item's content to the tokens that a job feeds.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value as Json, json};

use super::corpus::Sequence;
use super::fields::Content;
use crate::subject::Subject;

/// Far above real text. It lets a huge item be refused without tokenising it.
const MAX_BYTES_PER_POSITION: usize = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    /// The context must have room for this many more tokens.
    Generate { room: usize },
}

/// An item's sequences, and the index of the right one if it is a multiple-choice question.
pub(super) fn tokenise(
    content: Content,
    subject: &Subject,
    purpose: Purpose,
    chat: bool,
    notes: &mut BTreeSet<String>,
) -> Result<(Vec<Sequence>, Option<usize>)> {
    let reader = Reader { subject, chat };
    let Purpose::Generate { room } = purpose;
    let tokens = reader.prompt(content, notes)?;
    ensure!(!tokens.is_empty(), "the prompt is empty");
    reader.check(&tokens, room)?;
    Ok((vec![Sequence { prompt_length: tokens.len(), tokens }], None))
}

struct Reader<'a> {
    subject: &'a Subject,
    chat: bool,
}

impl Reader<'_> {
    fn prompt(&self, content: Content, notes: &mut BTreeSet<String>) -> Result<Vec<u32>> {
        let text = match content {
            Content::Tokens(ids) => return self.given_tokens(&ids),
            Content::Messages(mut messages) => {
                if messages.pop_if(|last| last["role"] == "assistant").is_some() {
                    notes.insert("a final assistant message is left out, because the model writes that turn".into());
                }
                return self.conversation(&messages);
            }
            Content::Endings { prompt, .. } => {
                notes.insert("continuations and choices are left out, because the model continues the prompt".into());
                prompt
            }
            Content::Text { text, .. } => text,
        };
        if self.chat {
            return self.conversation(&[user_message(&text)]);
        }
        self.subject.tokenizer()?.encode(self.not_huge(&text)?)
    }

    fn conversation(&self, messages: &[Json]) -> Result<Vec<u32>> {
        self.subject.tokenizer()?.encode_templated(self.not_huge(&self.question(messages)?)?)
    }

    /// The conversation up to where the assistant's answer begins.
    fn question(&self, messages: &[Json]) -> Result<String> {
        ensure!(!messages.is_empty(), "messages holds nothing before the assistant's answer");
        self.subject.render_chat(messages, true)
    }

    fn given_tokens(&self, ids: &[u64]) -> Result<Vec<u32>> {
        ensure!(!self.chat, "--chat applies to text, but the item has input_ids");
        ids.iter().map(|&id| self.check_token(id)).collect()
    }

    fn check_token(&self, id: u64) -> Result<u32> {
        let size = self.subject.info().vocab_size;
        let known = u32::try_from(id).ok().filter(|&id| (id as usize) < size);
        known.with_context(|| format!("token {id} is out of range: the vocabulary has ids 0 to {}", size - 1))
    }

    fn not_huge<'t>(&self, text: &'t str) -> Result<&'t str> {
        let context = self.subject.info().context_length;
        ensure!(
            text.len() <= context * MAX_BYTES_PER_POSITION,
            "a text of {} bytes is too long for the model's context of {context} tokens",
            text.len()
        );
        Ok(text)
    }

    /// A tokenizer may know more tokens than the model does.
    fn check(&self, tokens: &[u32], room: usize) -> Result<()> {
        let (count, context) = (tokens.len(), self.subject.info().context_length);
        ensure!(count <= context, "{count} tokens are too long for the model's context of {context}");
        if room > context - count {
            bail!(
                "{count} tokens and {room} to generate are too long for the model's context of {context}: \
                 set --max-tokens to {} or less",
                context - count
            );
        }
        tokens.iter().try_for_each(|&token| self.check_token(token.into()).map(drop))
    }
}

fn user_message(text: &str) -> Json {
    json!({"role": "user", "content": text})
}
