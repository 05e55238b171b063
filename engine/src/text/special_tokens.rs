//! The tokens that a checkpoint lists beside its `tokenizer.json`, read by the rules of transformers.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value as Json};
use tokenizers::AddedToken;

use super::{ADDED_TOKENS_FILE, SPECIAL_TOKENS_FILE, TOKENIZER_CONFIG_FILE};
use crate::formats::Config;

/// Each standard special token's name in a chat template, and its name in GGUF metadata. Tokens that the vocabulary
/// lacks get their ids in this order.
const STANDARD: [(&str, &str); 7] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("sep_token", "seperator"),
    ("pad_token", "padding"),
    ("cls_token", "cls"),
    ("mask_token", "mask"),
];

#[derive(Default)]
pub(super) struct SpecialTokens {
    /// The tokens that a chat template knows by name, such as `bos_token`.
    pub named: Vec<(String, AddedToken)>,
    /// The tokens of `added_tokens_decoder` by ascending id. Their flags replace those in `tokenizer.json`.
    pub restated: Vec<AddedToken>,
    /// The tokens that are added only if `tokenizer.json` does not list them.
    pub further: Vec<AddedToken>,
    /// Whether the publisher asks for a BOS before each text. transformers ignores this, and goes by `tokenizer.json`.
    pub asks_for_bos: bool,
    /// Whether a special token's text is to be cut like any other text.
    pub splits_special_tokens: bool,
}

impl SpecialTokens {
    pub fn of_gguf(metadata: &Config) -> Self {
        let token = |&(name, kind): &(&str, &str)| {
            let id = metadata.value(&format!("tokenizer.ggml.{kind}_token_id"))?.as_u64()?;
            Some((name.to_owned(), token(metadata.value("tokenizer.ggml.tokens")?.get(id as usize)?, true)?))
        };
        Self { named: STANDARD.iter().filter_map(token).collect(), ..Self::default() }
    }

    pub fn of_folder(folder: &Path) -> Result<Self> {
        let read = |name: &str| anyhow::Ok(Config::read(&folder.join(name))?.unwrap_or_default());
        let in_file = |name: &str| folder.join(name).display().to_string();
        let config = read(TOKENIZER_CONFIG_FILE)?;
        let listed: Option<BTreeMap<String, Json>> =
            config.optional("added_tokens_decoder").with_context(|| in_file(TOKENIZER_CONFIG_FILE))?;
        let mut fields: Map<String, Json> = config.into();
        // The two older files count only where the config has no list of its own.
        let mut older = Map::new();
        if listed.is_none() {
            fields.extend(Map::from(read(SPECIAL_TOKENS_FILE)?));
            older = read(ADDED_TOKENS_FILE)?.into();
        }
        let restated = listed.iter().flatten().map(|(id, entry)| Some((id.parse::<u64>().ok()?, token(entry, false)?)));
        let restated: BTreeMap<u64, AddedToken> = (restated.collect::<Option<_>>())
            .with_context(|| format!("{}: added_tokens_decoder is damaged", in_file(TOKENIZER_CONFIG_FILE)))?;

        let (named, unnamed) = (named(&fields), unnamed(&fields));
        let special: Vec<AddedToken> = named.iter().map(|(_, token)| token.clone()).chain(unnamed).collect();
        let old_token = |(text, id): (&String, &Json)| {
            Some((id.as_u64()?, AddedToken::from(text, special.iter().any(|token| token.content == *text))))
        };
        let older: BTreeMap<u64, AddedToken> = (older.iter().map(old_token).collect::<Option<_>>())
            .with_context(|| format!("{} is damaged", in_file(ADDED_TOKENS_FILE)))?;
        let is_set = |key: &str| fields.get(key) == Some(&Json::Bool(true));
        Ok(Self {
            named,
            restated: restated.into_values().collect(),
            further: older.into_values().chain(special).collect(),
            asks_for_bos: is_set("add_bos_token"),
            splits_special_tokens: is_set("split_special_tokens"),
        })
    }

    pub fn named(&self, role: &str) -> Option<&str> {
        self.named.iter().find(|(name, _)| name == role).map(|(_, token)| token.content.as_str())
    }
}

/// The standard tokens, and then a model's own, such as `image_token`.
fn named(fields: &Map<String, Json>) -> Vec<(String, AddedToken)> {
    let standard = STANDARD.iter().filter_map(|(name, _)| fields.get_key_value(*name));
    let is_own = |name: &str| name.ends_with("_token") && STANDARD.iter().all(|(standard, _)| *standard != name);
    let extra = fields.get("extra_special_tokens").and_then(Json::as_object).into_iter().flatten();
    let all = standard.chain(fields.iter().filter(|(name, _)| is_own(name))).chain(extra);
    all.filter_map(|(name, entry)| Some((name.clone(), token(entry, true)?))).collect()
}

fn unnamed(fields: &Map<String, Json>) -> Vec<AddedToken> {
    let list = |key: &str| fields.get(key)?.as_array().filter(|list| !list.is_empty());
    let entries = list("extra_special_tokens").or_else(|| list("additional_special_tokens"));
    entries.into_iter().flatten().filter_map(|entry| token(entry, true)).collect()
}

/// Reads a token that is written as its text, or as an object with its text and its flags.
fn token(entry: &Json, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str| entry.get(name).and_then(Json::as_bool);
    let special = is_special || flag("special") == Some(true);
    Some(AddedToken {
        content: entry.get("content").unwrap_or(entry).as_str()?.to_owned(),
        single_word: flag("single_word").unwrap_or(false),
        lstrip: flag("lstrip").unwrap_or(false),
        rstrip: flag("rstrip").unwrap_or(false),
        normalized: flag("normalized").unwrap_or(!special),
        special,
    })
}
