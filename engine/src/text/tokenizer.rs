//! A checkpoint's `tokenizer.json`.

use anyhow::{Result, anyhow};

pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub(super) fn parse(json: &str) -> Result<Self> {
        let mut tokenizer: tokenizers::Tokenizer = json.parse().map_err(|error| anyhow!("{error}"))?;
        // Training leaves padding and truncation set in some files, and they would silently alter a prompt.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!("{error}"))?;
        Ok(Self(tokenizer))
    }

    /// Encodes text to token ids, with whatever special tokens the tokenizer adds by default.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, true)
    }

    /// Encodes the output of a chat template. No special tokens are added, since the template writes its own.
    pub fn encode_templated(&self, text: &str) -> Result<Vec<u32>> {
        self.ids(text, false)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self
            .0
            .encode_fast(text, add_special_tokens)
            .map_err(|error| anyhow!("cannot tokenise the text: {error}"))?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Encodes text, and also counts the tokens that end at or before the byte offset `join`. With `templated`, no
    /// special tokens are added.
    pub fn encode_split(&self, text: &str, join: usize, templated: bool) -> Result<(Vec<u32>, usize)> {
        let encoding = self.0.encode(text, !templated).map_err(|error| anyhow!("cannot tokenise the text: {error}"))?;
        let before = encoding.get_offsets().iter().take_while(|&&(_, end)| end <= join).count();
        Ok((encoding.get_ids().to_vec(), before))
    }

    /// Returns the token ids of `text` alone, and the special tokens that the tokenizer puts before and after them by
    /// default.
    pub fn encode_bare(&self, text: &str) -> Result<(Vec<u32>, [Vec<u32>; 2])> {
        let encoding = self.0.encode_fast(text, true).map_err(|error| anyhow!("cannot tokenise the text: {error}"))?;
        let (ids, added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let start = added.iter().take_while(|&&flag| flag == 1).count();
        let end = ids.len() - added[start..].iter().rev().take_while(|&&flag| flag == 1).count();
        Ok((ids[start..end].to_vec(), [ids[..start].to_vec(), ids[end..].to_vec()]))
    }

    /// The bytes that a token adds in the middle of a text, which may be only part of a character.
    pub fn token_bytes(&self, token: u32) -> Option<Vec<u8>> {
        let (spelling, alone) = (self.0.id_to_token(token)?, self.token_text(token)?);
        if alone.contains(char::REPLACEMENT_CHARACTER) {
            let fallback =
                spelling.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
            let bytes = fallback.map(|byte| vec![byte]).or_else(|| spelling.chars().map(byte_of).collect());
            return bytes.or(Some(alone.into()));
        }
        // Some decoders drop a text's leading space, so decode the token twice and take the second copy.
        let twice = self.0.decode(&[token, token], false).ok()?;
        Some(twice.strip_prefix(&alone).unwrap_or(&alone).into())
    }

    /// Decodes token ids to text, leaving out special tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.decode(tokens, true).map_err(|error| anyhow!("cannot decode tokens: {error}"))
    }

    /// One token's text, special or not. A part of a character reads as U+FFFD.
    pub fn token_text(&self, token: u32) -> Option<String> {
        self.0.id_to_token(token).and_then(|_| self.0.decode(&[token], false).ok())
    }
}

/// Byte-level vocabularies spell the bytes that are not printable with the letters from U+0100 on.
fn byte_of(letter: char) -> Option<u8> {
    let mut unprintable = (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
    u8::try_from(letter).ok().or_else(|| unprintable.nth(letter as usize - 0x100))
}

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
