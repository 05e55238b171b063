//! `words.json`: the text of a run's tokens, so that its report needs neither the model nor other runs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use kengine_engine::Tokenizer;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::names::WORDS_FILE;
use crate::{RunFolder, read_json};

const FORMAT_VERSION: u32 = 1;
/// Before the token that a context is for.
const CONTEXT_TOKENS: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct Words {
    format_version: u32,
    /// By id: a text, or the bytes of a part of a character.
    pub pieces: BTreeMap<u32, Json>,
    /// By `ITEM:POSITION`.
    pub contexts: BTreeMap<String, Context>,
}

#[derive(Serialize, Deserialize)]
pub struct Context {
    start: usize,
    tokens: Vec<u32>,
}

impl Default for Words {
    fn default() -> Self {
        Self { format_version: FORMAT_VERSION, pieces: BTreeMap::new(), contexts: BTreeMap::new() }
    }
}

impl Words {
    /// A report shows this many rows of a table, so no more flips than that need a context.
    pub const SHOWN_ROWS: usize = 2000;

    /// Another engine's recording has none.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(WORDS_FILE);
        let words: Self = if path.is_file() { read_json(&path)? } else { Self::default() };
        ensure!(words.format_version <= FORMAT_VERSION, "a later kengine wrote {}", path.display());
        Ok(words)
    }

    pub fn write(&self, folder: &RunFolder) -> Result<()> {
        folder.write_json(WORDS_FILE, self)
    }

    pub fn of(tokenizer: Option<&Tokenizer>, tokens: impl IntoIterator<Item = u32>) -> Self {
        let piece = |token: u32| {
            let text = String::from_utf8(tokenizer?.token_bytes(token)?);
            Some((token, text.map_or_else(|error| error.into_bytes().into(), Json::from)))
        };
        Self { pieces: tokens.into_iter().filter_map(piece).collect(), ..Self::default() }
    }

    /// Whether a page would show another flip, which it does for hard ones first.
    pub fn has_room(&self, is_hard: bool) -> bool {
        self.contexts.len() < Self::SHOWN_ROWS * (1 + usize::from(is_hard))
    }

    /// Keeps the tokens that lead up to a row, and the one that it predicts.
    pub fn add_context(&mut self, item: usize, position: usize, tokens: &[u32]) {
        let start = position.saturating_sub(CONTEXT_TOKENS);
        if let Some(tokens) = tokens.get(start..tokens.len().min(position + 2)).filter(|_| position < tokens.len()) {
            self.contexts.insert(format!("{item}:{position}"), Context { start, tokens: tokens.to_vec() });
        }
    }

    /// Takes the text of its contexts and of `more` from `find`.
    pub fn spell(&mut self, mut more: BTreeSet<u32>, find: impl FnOnce(&BTreeSet<u32>) -> Result<Self>) -> Result<()> {
        more.extend(self.contexts.values().flat_map(|context| &context.tokens));
        self.pieces.extend(find(&more)?.pieces.into_iter().filter(|(token, _)| more.contains(token)));
        Ok(())
    }
}
