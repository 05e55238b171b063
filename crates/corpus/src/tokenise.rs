//! Turns an item's content into the token ids that a job feeds to the model.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::{CHAT, MAX_TOKENS};
use kengine_engine::ModelInfo;
use kengine_store::Sequence;
use serde_json::{Value as Json, json};

use crate::Encoder;
use crate::fields::Content;

/// A bound on bytes per token that is far above real text. It lets a huge item be refused without tokenising it.
const MAX_BYTES_PER_POSITION: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum Purpose {
    /// The item is a prompt, and the context must have `room` for that many generated tokens.
    Generate {
        room: usize,
    },
    Score,
}

/// Returns an item's sequences, and the index of the right one if the item is a multiple-choice question.
pub(crate) fn tokenise(
    content: Content,
    encoder: &Encoder,
    purpose: Purpose,
    chat: bool,
    notes: &mut BTreeSet<String>,
) -> Result<(Vec<Sequence>, Option<usize>)> {
    let reader = Reader { encoder, chat };
    let Purpose::Generate { room } = purpose else {
        let (sequences, answer) = reader.scored(content)?;
        sequences.iter().try_for_each(|sequence| reader.check(&sequence.tokens, 0))?;
        return Ok((sequences, answer));
    };
    let tokens = reader.prompt(content, notes)?;
    ensure!(!tokens.is_empty(), "the prompt is empty");
    reader.check(&tokens, room)?;
    Ok((vec![Sequence { prompt_length: tokens.len(), tokens }], None))
}

struct Reader<'a> {
    encoder: &'a Encoder<'a>,
    chat: bool,
}

impl Reader<'_> {
    fn prompt(&self, content: Content, notes: &mut BTreeSet<String>) -> Result<Vec<u32>> {
        let text = match content {
            Content::Tokens { ids, prompt_length } => {
                return self.given_tokens(&ids[..prompt_length.unwrap_or(ids.len())]);
            }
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
        self.encoder.tokenizer()?.encode(self.not_huge(&text)?)
    }

    fn scored(&self, content: Content) -> Result<(Vec<Sequence>, Option<usize>)> {
        let tokens = match content {
            Content::Tokens { ids, prompt_length: None } => self.given_tokens(&ids)?,
            Content::Tokens { ids, prompt_length: Some(prompt_length) } => {
                return Ok((vec![Sequence { tokens: self.given_tokens(&ids)?, prompt_length }], None));
            }
            Content::Text { is_prompt: true, .. } => {
                bail!("a prompt alone has nothing to score: add a continuation or choices, or call the field text")
            }
            Content::Text { text, .. } => {
                ensure!(!text.is_empty(), "the text is empty, but scoring needs 2 tokens or more");
                ensure!(!self.chat, "{CHAT} needs an answer to score: give a prompt and a continuation, or messages");
                self.encoder.tokenizer()?.encode(self.not_huge(&text)?)?
            }
            Content::Endings { prompt, endings, answer } => {
                let prompt = if self.chat { self.question(&[user_message(&prompt)])? } else { prompt };
                let ended = |(index, ending): (usize, String)| {
                    let name = || answer.map_or("the continuation".into(), |_| format!("choice {index}"));
                    self.split(&format!("{prompt}{ending}"), prompt.len(), self.chat).with_context(name)
                };
                return Ok((endings.into_iter().enumerate().map(ended).collect::<Result<_>>()?, answer));
            }
            Content::Messages(messages) => return Ok((vec![self.answered(&messages)?], None)),
        };
        ensure!(tokens.len() >= 2, "scoring needs 2 tokens or more, but the item has {}", tokens.len());
        Ok((vec![Sequence { tokens, prompt_length: 1 }], None))
    }

    /// Tokenises a conversation for scoring. The final message is scored, with whatever the template writes to end it.
    fn answered(&self, messages: &[Json]) -> Result<Sequence> {
        let (answer, earlier) = (messages.split_last())
            .filter(|(last, _)| last["role"] == "assistant")
            .context("messages must end with the assistant's message, which is the one scored")?;
        let (question, whole) = (self.question(earlier)?, self.encoder.render_chat(messages, false)?);
        // In some templates the generation prompt differs from the opening of a finished answer.
        let content = answer["content"].as_str().map(str::trim).filter(|content| !content.is_empty());
        let join =
            if whole.starts_with(&question) { Some(question.len()) } else { content.and_then(|c| whole.rfind(c)) };
        let join = join.context("the final assistant message cannot be found in the chat template's output")?;
        self.split(&whole, join, true).context("the final assistant message")
    }

    /// Tokenises `text` so that the tokens that end after the byte offset `join` are scored.
    fn split(&self, text: &str, join: usize, templated: bool) -> Result<Sequence> {
        let (tokens, prompt_length) = self.encoder.tokenizer()?.encode_split(self.not_huge(text)?, join, templated)?;
        ensure!(prompt_length < tokens.len(), "it has no tokens to score");
        ensure!(prompt_length > 0, "no whole token comes before it, so its first cannot be predicted");
        Ok(Sequence { tokens, prompt_length })
    }

    fn conversation(&self, messages: &[Json]) -> Result<Vec<u32>> {
        self.encoder.tokenizer()?.encode_templated(self.not_huge(&self.question(messages)?)?)
    }

    /// Renders the conversation up to where the assistant's answer begins.
    fn question(&self, messages: &[Json]) -> Result<String> {
        ensure!(!messages.is_empty(), "messages holds nothing before the assistant's answer");
        self.encoder.render_chat(messages, true)
    }

    fn given_tokens(&self, ids: &[u64]) -> Result<Vec<u32>> {
        ensure!(!self.chat, "{CHAT} applies to text, but the item has input_ids");
        ids.iter().map(|&id| check_token(id.into(), self.encoder.info())).collect()
    }

    fn not_huge<'t>(&self, text: &'t str) -> Result<&'t str> {
        let context = self.encoder.info().context_length;
        ensure!(
            text.len() <= context * MAX_BYTES_PER_POSITION,
            "a text of {} bytes is too long for the model's context of {context} tokens",
            text.len()
        );
        Ok(text)
    }

    /// Checks that the tokens fit the context with `room` to spare, and are in the model's vocabulary, which may be
    /// smaller than the tokenizer's.
    fn check(&self, tokens: &[u32], room: usize) -> Result<()> {
        let (count, context) = (tokens.len(), self.encoder.info().context_length);
        ensure!(count <= context, "{count} tokens are too long for the model's context of {context}");
        if room > context - count {
            bail!(
                "{count} tokens and {room} to generate are too long for the model's context of {context}: \
                 set {MAX_TOKENS} to {} or less",
                context - count
            );
        }
        tokens.iter().try_for_each(|&token| check_token(token.into(), self.encoder.info()).map(drop))
    }
}

pub fn check_token(id: i128, info: &ModelInfo) -> Result<u32> {
    let known = u32::try_from(id).ok().filter(|&id| (id as usize) < info.vocab_size);
    known.with_context(|| format!("token {id} is out of range: the vocabulary has ids 0 to {}", info.vocab_size - 1))
}

fn user_message(text: &str) -> Json {
    json!({"role": "user", "content": text})
}
