//! A checkpoint's `tokenizer.json`.

use std::collections::HashSet;

use anyhow::{Result, anyhow};
use serde_json::json;
use tokenizers::AddedToken;

use super::special_tokens::SpecialTokens;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    bos: Option<u32>,
    eos: Option<u32>,
    asks_for_bos: bool,
    is_amended: bool,
}

impl Tokenizer {
    pub(super) fn parse(json: &str, special: &SpecialTokens) -> Result<Self> {
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(|error| anyhow!("{error}"))?;
        // Training leaves padding and truncation set in some files, and they would silently alter a prompt.
        inner.with_padding(None).with_truncation(None).map_err(|error| anyhow!("{error}"))?;
        inner.set_encode_special_tokens(special.splits_special_tokens);

        let own: HashSet<AddedToken> = inner.get_added_tokens_decoder().into_values().collect();
        let mut known: HashSet<&String> = own.iter().chain(&special.restated).map(|token| &token.content).collect();
        let restated = special.restated.iter().filter(|token| !own.contains(token));
        let further = special.further.iter().filter(|token| known.insert(&token.content));
        let amendments: Vec<AddedToken> = restated.chain(further).cloned().collect();
        let is_amended = !amendments.is_empty();
        if is_amended {
            inner.add_tokens(amendments).map_err(|error| anyhow!("{error}"))?;
        }
        let [bos, eos] = ["bos_token", "eos_token"].map(|role| inner.token_to_id(special.named(role)?));
        Ok(Self { inner, bos, eos, asks_for_bos: special.asks_for_bos, is_amended })
    }

    /// Returns a tokenizer that makes token 0 of every four characters, with which a text's length can be estimated.
    pub fn stand_in() -> Result<Self> {
        let split =
            json!({"type": "Split", "pattern": {"Regex": r"[\s\S]{1,4}"}, "behavior": "Isolated", "invert": false});
        let model = json!({"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"});
        Self::parse(
            &json!({"version": "1.0", "pre_tokenizer": split, "model": model}).to_string(),
            &SpecialTokens::default(),
        )
    }

    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    pub fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// Whether `tokenizer_config.json` asks for a BOS before each text, whether or not the tokenizer adds one.
    pub fn asks_for_bos(&self) -> bool {
        self.asks_for_bos
    }

    /// Whether the checkpoint's other files add tokens to those of `tokenizer.json`, or change their flags.
    pub fn is_amended(&self) -> bool {
        self.is_amended
    }

    /// Encodes text to token ids, with whatever special tokens the tokenizer adds by default.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encoding(text, true)?.get_ids().to_vec())
    }

    /// Encodes text and adds no special tokens. A chat template, for one, writes its own.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encoding(text, false)?.get_ids().to_vec())
    }

    fn encoding(&self, text: &str, add_special_tokens: bool) -> Result<tokenizers::Encoding> {
        self.inner.encode_fast(text, add_special_tokens).map_err(|error| anyhow!("cannot tokenise the text: {error}"))
    }

    /// Encodes text, and also counts the tokens that end at or before the byte offset `join`. It adds no special tokens.
    pub fn encode_split(&self, text: &str, join: usize) -> Result<(Vec<u32>, usize)> {
        let encoding = self.inner.encode(text, false).map_err(|error| anyhow!("cannot tokenise the text: {error}"))?;
        let before = encoding.get_offsets().iter().take_while(|&&(_, end)| end <= join).count();
        Ok((encoding.get_ids().to_vec(), before))
    }

    /// Returns the special tokens that the tokenizer puts before and after a text by default.
    pub fn frame(&self) -> Result<[Vec<u32>; 2]> {
        let encoding = self.encoding("a", true)?;
        let (ids, added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let start = added.iter().take_while(|&&flag| flag == 1).count();
        let end = ids.len() - added[start..].iter().rev().take_while(|&&flag| flag == 1).count();
        Ok([ids[..start].to_vec(), ids[end..].to_vec()])
    }

    /// The bytes that a token adds in the middle of a text, which may be only part of a character.
    pub fn token_bytes(&self, token: u32) -> Option<Vec<u8>> {
        let (spelling, alone) = (self.inner.id_to_token(token)?, self.token_text(token)?);
        if alone.contains(char::REPLACEMENT_CHARACTER) {
            let fallback =
                spelling.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
            let bytes = fallback.map(|byte| vec![byte]).or_else(|| spelling.chars().map(byte_of).collect());
            return bytes.or(Some(alone.into()));
        }
        // Some decoders drop a text's leading space, so decode the token twice and take the second copy.
        let twice = self.inner.decode(&[token, token], false).ok()?;
        Some(twice.strip_prefix(&alone).unwrap_or(&alone).into())
    }

    /// Decodes token ids to text, leaving out special tokens.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(|error| anyhow!("cannot decode tokens: {error}"))
    }

    /// Decodes token ids to text, with the special tokens.
    pub fn spell(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(|error| anyhow!("cannot decode tokens: {error}"))
    }

    /// Whether the token was added to the vocabulary that the tokenizer learnt, as special tokens are.
    pub fn is_added(&self, token: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&token)
    }

    /// One token's text, special or not. A part of a character reads as U+FFFD.
    pub fn token_text(&self, token: u32) -> Option<String> {
        self.inner.id_to_token(token).and_then(|_| self.inner.decode(&[token], false).ok())
    }
}

/// Byte-level vocabularies spell these bytes with the letters from U+0100 on.
fn unprintable() -> impl Iterator<Item = u8> {
    (0..=b' ').chain(0x7f..=0xa0).chain([0xad])
}

fn byte_of(letter: char) -> Option<u8> {
    u8::try_from(letter).ok().or_else(|| unprintable().nth(letter as usize - 0x100))
}

pub(super) fn letter_of(byte: u8) -> char {
    unprintable().zip('\u{100}'..).find(|&(own, _)| own == byte).map_or(byte.into(), |(_, letter)| letter)
}
