//! Turns an item's content into the token ids that a job feeds to the model.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::{ADD_BOS, CHAT, FIELD, JOIN, MAX_TOKENS};
use kengine_engine::{ModelInfo, Tokenizer};
use kengine_store::plan::Prompting;
use kengine_store::{Correction, Sequence};
use serde_json::{Map, Value as Json, json};

use crate::fields::Content;
use crate::remarks::Remarks;
use crate::turn::FinishedTurn;
use crate::{Encoder, Purpose, chat};

/// A bound on bytes per token that is far above real text. It lets a huge item be refused without tokenising it.
const MAX_BYTES_PER_POSITION: usize = 32;

/// The scripts from here on, such as Chinese and Japanese, put no spaces between words. Korean does.
const FIRST_UNSPACED_SCRIPT: char = '\u{2e80}';
const HANGUL: RangeInclusive<char> = '가'..='힣';

/// Tokenises one item.
pub(crate) struct Tokeniser<'a> {
    pub encoder: &'a Encoder<'a>,
    pub prompting: &'a Prompting,
    /// Whether a text or a prompt is a user's message.
    pub is_chat: bool,
    /// The chat template's variables for this item.
    pub variables: Map<String, Json>,
    pub remarks: &'a mut Remarks,
}

impl<'a> Tokeniser<'a> {
    /// Returns the item's sequences, and the index of the right one if the item is a multiple-choice question.
    pub fn tokenise(mut self, content: Content, purpose: Purpose) -> Result<(Vec<Sequence>, Option<usize>)> {
        let Purpose::Generate { room } = purpose else {
            let (sequences, answer) = self.scored(content)?;
            // The last token is only predicted, so it needs no place in the context.
            sequences.iter().try_for_each(|sequence| self.check_fitting(&sequence.tokens, 0, 1))?;
            return Ok((sequences, answer));
        };
        let tokens = self.prompt(content)?;
        ensure!(!tokens.is_empty(), "the prompt is empty");
        self.check(&tokens, room)?;
        self.remarks.correct_if(self.encoder.text.is_gguf(), Correction::GgufEndTokens);
        Ok((vec![Sequence { prompt_length: tokens.len(), tokens }], None))
    }

    pub fn prompt(&mut self, content: Content) -> Result<Vec<u32>> {
        let text = match content {
            Content::Tokens { ids, prompt_length } => {
                return self.given_tokens(&ids[..prompt_length.unwrap_or(ids.len())]);
            }
            Content::Messages(mut messages) => {
                if messages.pop_if(|last| last["role"] == "assistant").is_some() {
                    self.remarks.note("a final assistant message is left out, because the model writes that turn");
                }
                return self.question(&messages);
            }
            Content::Endings { prompt, .. } => {
                self.remarks.note("continuations and choices are left out, because the model continues the prompt");
                prompt
            }
            Content::Text { text, .. } => text,
        };
        if self.is_chat {
            return self.question(&[message("user", &text)]);
        }
        self.plain(&text)
    }

    fn scored(&mut self, content: Content) -> Result<(Vec<Sequence>, Option<usize>)> {
        let tokens = match content {
            Content::Tokens { ids, prompt_length: None } => self.given_tokens(&ids)?,
            Content::Tokens { ids, prompt_length: Some(prompt_length) } => {
                return Ok((vec![Sequence { tokens: self.given_tokens(&ids)?, prompt_length }], None));
            }
            Content::Text { is_prompt: true, .. } => bail!(
                "a prompt alone has nothing to score: add a continuation or choices ({FIELD} names their columns), or \
                 call the field text"
            ),
            Content::Text { text, .. } => {
                ensure!(!text.is_empty(), "the text is empty, but scoring needs 2 tokens or more");
                ensure!(
                    !self.is_chat,
                    "{CHAT} needs an answer to score: give a prompt and a continuation, or messages"
                );
                self.plain(&text)?
            }
            Content::Endings { prompt, endings, answer } => {
                let ended = |(index, ending): (usize, &String)| {
                    let name = || answer.map_or("the continuation".into(), |_| format!("choice {index}"));
                    ensure!(!ending.is_empty(), "{}: it has no tokens to score", name());
                    if self.is_chat { self.replied(&prompt, ending) } else { self.continued(&prompt, ending) }
                        .with_context(name)
                };
                return Ok((endings.iter().enumerate().map(ended).collect::<Result<_>>()?, answer));
            }
            Content::Messages(messages) => return Ok((vec![self.answered(&messages)?], None)),
        };
        ensure!(tokens.len() >= 2, "scoring needs 2 tokens or more, but the item has {}", tokens.len());
        Ok((vec![Sequence { tokens, prompt_length: 1 }], None))
    }

    fn plain(&mut self, text: &str) -> Result<Vec<u32>> {
        let [before, after] = frame(self.encoder, self.prompting, self.remarks)?;
        Ok([before, self.tokenizer_for(text)?.encode_bare(text)?, after].concat())
    }

    /// Returns the text between a prompt and its ending, and notes if there is none between two words.
    pub fn join(&mut self, prompt: &str, ending: &str) -> &'a str {
        let ends_word = prompt.ends_with(|last: char| is_spaced_letter(last) || ".,:;?!)".contains(last));
        if self.prompting.join.is_none() && ends_word && ending.starts_with(is_spaced_letter) {
            let last_word = prompt.split_whitespace().next_back().unwrap_or_default();
            self.remarks
                .glued
                .get_or_insert_with(|| format!("{last_word}{}", ending.split_whitespace().next().unwrap_or_default()));
        }
        self.prompting.join.as_deref().unwrap_or_default()
    }

    /// Tokenises a prompt and its ending as one text. White space at the end of the join is scored with the ending. Some endings
    /// share a token with it and others do not, and they could otherwise not be compared.
    fn continued(&mut self, prompt: &str, ending: &str) -> Result<Sequence> {
        let join = self.join(prompt, ending);
        let frame = frame(self.encoder, self.prompting, self.remarks)?;
        self.split(&format!("{prompt}{join}{ending}"), prompt.len() + join.trim_end().len(), frame)
    }

    /// Tokenises a prompt as a user's message, and an ending as the assistant's, without the end of the turn.
    fn replied(&mut self, prompt: &str, ending: &str) -> Result<Sequence> {
        if self.prompting.join.is_some() {
            self.remarks.note(format!("{JOIN} is not used in a chat, where the template stands before the answer"));
        }
        let FinishedTurn { text, answer } = self.finished(&[message("user", prompt)], &message("assistant", ending))?;
        self.remarks.correct_if(text[answer.clone()] != *ending, Correction::ScoredAnswer);
        self.split(&text[..answer.end], answer.start, Default::default())
    }

    /// Tokenises a conversation for scoring. The final answer is scored, with whatever the template writes to end it.
    fn answered(&mut self, messages: &[Json]) -> Result<Sequence> {
        let (answer, earlier) = (messages.split_last())
            .filter(|(last, _)| last["role"] == "assistant")
            .context("messages must end with the assistant's message, which is the one scored")?;
        let FinishedTurn { text, answer } = self.finished(earlier, answer)?;
        self.split(&text, answer.start, Default::default()).context("the final assistant message")
    }

    fn finished(&mut self, earlier: &[Json], answer: &Json) -> Result<FinishedTurn> {
        let question = self.open_turn(earlier)?;
        let template = self.encoder.template()?;
        let turn = FinishedTurn::render(earlier, answer, |messages| template.render(messages, &self.variables, false))?;
        self.remarks.correct_if(turn.text[..turn.answer.start] != question, Correction::ScoredAnswer);
        Ok(turn)
    }

    fn question(&mut self, messages: &[Json]) -> Result<Vec<u32>> {
        let text = self.open_turn(messages)?;
        self.tokenizer_for(&text)?.encode_bare(&text)
    }

    /// Renders the conversation up to where the assistant's answer begins.
    fn open_turn(&mut self, messages: &[Json]) -> Result<String> {
        ensure!(!messages.is_empty(), "messages holds nothing before the assistant's answer");
        chat::check_variables(&self.variables)?;
        let template = self.encoder.template()?;
        for name in template.unused(&self.variables)? {
            self.remarks.note(format!("warning: the chat template does not use {name}"));
        }
        self.remarks.corrections.insert(Correction::ChatRendering);
        template.render(messages, &self.variables, true)
    }

    /// Tokenises `text` within a frame of special tokens, so that the tokens that end after the byte offset `start` are
    /// scored.
    fn split(&mut self, text: &str, start: usize, [before, after]: [Vec<u32>; 2]) -> Result<Sequence> {
        let (tokens, unscored) = self.tokenizer_for(text)?.encode_split(text, start)?;
        let prompt_length = before.len() + unscored;
        ensure!(unscored < tokens.len(), "it has no tokens to score");
        ensure!(prompt_length > 0, "no whole token comes before it, so its first cannot be predicted");
        Ok(Sequence { tokens: [before, tokens, after].concat(), prompt_length })
    }

    fn given_tokens(&self, ids: &[u64]) -> Result<Vec<u32>> {
        ensure!(!self.is_chat, "{CHAT} applies to text, but the item has input_ids");
        ids.iter().map(|&id| check_token(id.into(), self.encoder.info)).collect()
    }

    /// Returns the tokenizer, unless the text is so long that tokenising it would only waste memory.
    pub fn tokenizer_for(&mut self, text: &str) -> Result<&'a Tokenizer> {
        let (tokenizer, context) = (self.encoder.tokenizer()?, self.encoder.info.context_length);
        ensure!(
            text.len() <= context * MAX_BYTES_PER_POSITION,
            "a text of {} bytes is too long for the model's context of {context} tokens",
            text.len()
        );
        self.remarks.correct_if(tokenizer.is_amended(), Correction::AddedTokens);
        self.remarks.correct_if(self.encoder.text.is_gguf_sentence_piece(), Correction::GgufSpaces);
        Ok(tokenizer)
    }

    /// Checks that the tokens fit the context with `room` to spare, and are in the model's vocabulary, which may be
    /// smaller than the tokenizer's.
    pub fn check(&self, tokens: &[u32], room: usize) -> Result<()> {
        self.check_fitting(tokens, room, 0)
    }

    fn check_fitting(&self, tokens: &[u32], room: usize, unfed: usize) -> Result<()> {
        let (count, context) = (tokens.len(), self.encoder.info.context_length);
        ensure!(count <= context + unfed, "{count} tokens are too long for the model's context of {context}");
        if room > context.saturating_sub(count) {
            bail!(
                "{count} tokens and {room} to generate are too long for the model's context of {context}: set \
                 {MAX_TOKENS} to {} or less",
                context - count
            );
        }
        tokens.iter().try_for_each(|&token| check_token(token.into(), self.encoder.info).map(drop))
    }
}

pub fn check_token(id: i128, info: &ModelInfo) -> Result<u32> {
    let known = u32::try_from(id).ok().filter(|&id| (id as usize) < info.vocab_size);
    known.with_context(|| format!("token {id} is out of range: the vocabulary has ids 0 to {}", info.vocab_size - 1))
}

/// Returns the special tokens around a plain text, and warns if they lack a BOS that the publisher asks for.
pub(crate) fn frame(encoder: &Encoder, prompting: &Prompting, remarks: &mut Remarks) -> Result<[Vec<u32>; 2]> {
    let (frame, tokenizer) = (encoder.frame(prompting.add_bos)?, encoder.tokenizer()?);
    if tokenizer.asks_for_bos() && tokenizer.bos().is_some_and(|bos| !frame[0].contains(&bos)) {
        remarks.note(format!(
            "warning: tokenizer_config.json asks for a BOS before each text, but tokenizer.json adds none, so neither \
             transformers nor kengine does. Give {ADD_BOS} to add it"
        ));
    }
    Ok(frame)
}

fn is_spaced_letter(letter: char) -> bool {
    letter.is_alphanumeric() && (letter < FIRST_UNSPACED_SCRIPT || HANGUL.contains(&letter))
}

fn message(role: &str, text: &str) -> Json {
    json!({"role": role, "content": text})
}
