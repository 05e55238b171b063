//! `words.json`: the text of a run's tokens, so that its report needs neither the model nor other runs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use kengine_engine::Tokenizer;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::names::WORDS_FILE;
use crate::{RunFolder, read_json};

const FORMAT_VERSION: u32 = 1;

/// A context has up to this many tokens before the position that it is for.
const CONTEXT_TOKENS: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct Words {
    format_version: u32,
    /// Each token's text by token id, or its bytes if they are not valid UTF-8 by themselves.
    pub pieces: BTreeMap<u32, Json>,
    /// The tokens around each flip, keyed by `ITEM:POSITION`.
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

    /// Reads a run's `words.json`. The result is empty if there is no such file, as in another engine's recording.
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

    /// Whether there is room for the context of another flip. Hard flips get more room, since a report shows them
    /// first.
    pub fn has_room(&self, is_hard: bool) -> bool {
        self.contexts.len() < Self::SHOWN_ROWS * (1 + usize::from(is_hard))
    }

    /// Returns the context of `position` among `length` tokens: those up to and including it, and the next one, which
    /// that position predicts.
    pub fn around(position: usize, length: usize) -> Range<usize> {
        position.saturating_sub(CONTEXT_TOKENS)..length.min(position + 2)
    }

    pub fn add_context(&mut self, item: usize, position: usize, tokens: &[u32]) {
        if position < tokens.len() {
            let around = Self::around(position, tokens.len());
            let context = Context { start: around.start, tokens: tokens[around].to_vec() };
            self.contexts.insert(format!("{item}:{position}"), context);
        }
    }

    /// Returns the text of some tokens. A token whose text is not known is spelt `⟨17⟩`, as on the page.
    pub fn text(&self, tokens: &[u32]) -> String {
        let bytes = |token: &u32| match self.pieces.get(token) {
            Some(Json::String(text)) => text.clone().into_bytes(),
            piece => {
                piece.and_then(|bytes| Vec::deserialize(bytes).ok()).unwrap_or_else(|| format!("⟨{token}⟩").into())
            }
        };
        String::from_utf8_lossy(&tokens.iter().flat_map(bytes).collect::<Vec<u8>>()).into_owned()
    }

    /// Adds the text of the tokens in the contexts and in `more`, which `find` looks up.
    pub fn spell(&mut self, mut more: BTreeSet<u32>, find: impl FnOnce(&BTreeSet<u32>) -> Result<Self>) -> Result<()> {
        more.extend(self.contexts.values().flat_map(|context| &context.tokens));
        self.pieces.extend(find(&more)?.pieces.into_iter().filter(|(token, _)| more.contains(token)));
        Ok(())
    }
}
