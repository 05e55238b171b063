//! Converts between text and tokens a piece at a time.

use anyhow::{Result, ensure};

use super::Tokenizer;

/// The text is tokenised whenever this much has gathered. The tokenizer needs about 150 bytes for each byte of text.
const STRETCH_BYTES: usize = 1 << 16;
const MAX_STRETCH_BYTES: usize = 1 << 20;

/// Each stretch begins this far before the end of the one before it.
const OVERLAP_BYTES: usize = 1 << 12;

/// In a long run of one letter, an overlap must begin where a token does. This many beginnings are tried.
const BEGINNINGS: usize = 128;

/// Tokenises a text of any length in bounded memory, with the ids that the whole text would get.
///
/// A stretch's first and last tokens are unreliable, since words are cut there. So the stretches overlap, and are
/// joined in the middle of the overlap, where both must agree.
pub struct TokenStream<'a> {
    tokenizer: &'a Tokenizer,
    stretch: String,
    /// The tokens with which `stretch` begins. Their text has been returned already.
    returned: Vec<u32>,
    next_attempt: usize,
}

impl<'a> TokenStream<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, stretch: String::new(), returned: Vec::new(), next_attempt: STRETCH_BYTES }
    }

    /// Takes more text, and returns the tokens that are now certain. It adds no special tokens.
    pub fn push(&mut self, text: &str) -> Result<Vec<u32>> {
        self.stretch.push_str(text);
        if self.stretch.len() < self.next_attempt {
            return Ok(Vec::new());
        }
        let mut tokens = self.new_tokens()?;
        let latest = self.stretch.len() - OVERLAP_BYTES;
        for start in (0..latest).rev().filter(|&at| self.stretch.is_char_boundary(at)).take(BEGINNINGS) {
            let mut overlap = self.tokenizer.encode_bare(&self.stretch[start..])?;
            let (joint, agreed) = (overlap.len() / 2, &overlap[overlap.len() / 4..]);
            if joint > 0 && tokens.ends_with(agreed) {
                tokens.truncate(tokens.len() - (overlap.len() - joint));
                overlap.truncate(joint);
                self.stretch.drain(..start);
                (self.returned, self.next_attempt) = (overlap, STRETCH_BYTES);
                return Ok(tokens);
            }
        }
        self.next_attempt *= 2;
        ensure!(self.next_attempt <= MAX_STRETCH_BYTES, UNCUTTABLE);
        Ok(Vec::new())
    }

    /// Returns the remaining tokens.
    pub fn finish(self) -> Result<Vec<u32>> {
        self.new_tokens()
    }

    fn new_tokens(&self) -> Result<Vec<u32>> {
        let mut tokens = self.tokenizer.encode_bare(&self.stretch)?;
        ensure!(tokens.starts_with(&self.returned), UNCUTTABLE);
        Ok(tokens.split_off(self.returned.len()))
    }
}

const UNCUTTABLE: &str = "it has a word or a blank of thousands of characters, which cannot be tokenised in parts";

/// Turns a growing list of tokens into pieces of text, never cutting a character.
#[derive(Default)]
pub struct TextStream {
    /// Decoding starts at this token, since a token's text can depend on the token before it.
    context_start: usize,
    shown_tokens: usize,
}

impl TextStream {
    /// Returns the text that `tokens` adds since the previous call. An incomplete character is held back unless `last`
    /// is set.
    pub fn advance(&mut self, tokenizer: &Tokenizer, tokens: &[u32], last: bool) -> Result<String> {
        let shown = tokenizer.decode(&tokens[self.context_start..self.shown_tokens])?;
        let text = tokenizer.decode(&tokens[self.context_start..])?;
        let added = text.get(shown.len()..).unwrap_or_default();
        if added.is_empty() || (!last && added.ends_with(char::REPLACEMENT_CHARACTER)) {
            return Ok(String::new());
        }
        (self.context_start, self.shown_tokens) = (self.shown_tokens, tokens.len());
        Ok(added.to_owned())
    }
}
