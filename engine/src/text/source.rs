//! Where a checkpoint keeps its tokenizer and chat template.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use jiff::civil::Date;
use serde_json::Value as Json;

use super::gguf::Recipe;
use super::{ChatTemplate, SPECIAL_TOKENS_FILE, TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, Tokenizer};
use crate::formats::{Config, read_text};

/// Each special token's name in a chat template, and its name in GGUF metadata.
const SPECIAL_TOKENS: [(&str, &str); 7] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("sep_token", "seperator"),
    ("pad_token", "padding"),
    ("cls_token", "cls"),
    ("mask_token", "mask"),
];

#[derive(Clone)]
pub struct TextSource {
    /// The checkpoint's folder, or the GGUF file whose metadata is in `gguf`.
    pub(crate) path: PathBuf,
    pub(crate) gguf: Option<Arc<Config>>,
}

impl TextSource {
    /// Loads the tokenizer. Returns `None` if the checkpoint has none that we can use, and
    /// [`Self::instead_of_tokenizer`] then says what it has.
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        let Some(metadata) = &self.gguf else {
            let path = self.path.join(TOKENIZER_FILE);
            let parse =
                |text: String| Tokenizer::parse(&text).with_context(|| format!("{} is damaged", path.display()));
            return read_text(&path)?.map(parse).transpose();
        };
        let build = |recipe: Recipe| Tokenizer::parse(&recipe.tokenizer_json(metadata)?.to_string());
        let tokenizer = Recipe::of(metadata).ok().map(build).transpose();
        tokenizer.with_context(|| format!("the vocabulary of {} is damaged", self.path.display()))
    }

    pub fn instead_of_tokenizer(&self) -> String {
        self.gguf.as_ref().and_then(|metadata| Recipe::of(metadata).err()).unwrap_or(format!("no {TOKENIZER_FILE}"))
    }

    /// Loads the chat template, or returns `None` if the checkpoint has none. `today` is the date that the template
    /// sees.
    pub fn template(&self, today: Date) -> Result<Option<ChatTemplate>> {
        let Some(metadata) = &self.gguf else { return template_in(&self.path, today) };
        let token = |&(name, kind): &(&'static str, &str)| {
            let id = metadata.value(&format!("tokenizer.ggml.{kind}_token_id"))?.as_u64()?;
            Some((name, metadata.value("tokenizer.ggml.tokens")?.get(id as usize)?.as_str()?))
        };
        let parse = |source: String| ChatTemplate::parse(&source, SPECIAL_TOKENS.iter().filter_map(token), today);
        let template = metadata.optional("tokenizer.chat_template").and_then(|source| source.map(parse).transpose());
        template.with_context(|| self.path.display().to_string())
    }
}

fn template_in(folder: &Path, today: Date) -> Result<Option<ChatTemplate>> {
    let config_path = folder.join(TOKENIZER_CONFIG_FILE);
    let config = Config::read(&config_path)?.unwrap_or_default();
    let (path, source) = match read_text(&folder.join(TEMPLATE_FILE))? {
        Some(source) => (folder.join(TEMPLATE_FILE), Some(source)),
        None => (config_path.clone(), default_template(&config).with_context(|| config_path.display().to_string())?),
    };
    let Some(source) = source else { return Ok(None) };
    let token_map = Config::read(&folder.join(SPECIAL_TOKENS_FILE))?.unwrap_or_default();
    let token = |&(name, _): &(&'static str, &str)| {
        let token = config.value(name).or(token_map.value(name))?;
        Some((name, token.get("content").unwrap_or(token).as_str()?))
    };
    let template = ChatTemplate::parse(&source, SPECIAL_TOKENS.iter().filter_map(token), today);
    template.map(Some).with_context(|| path.display().to_string())
}

fn default_template(config: &Config) -> Result<Option<String>> {
    let source = match config.value("chat_template") {
        None => return Ok(None),
        Some(Json::Array(named)) => {
            named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
        }
        other => other,
    };
    let Some(Json::String(source)) = source else { bail!("chat_template holds no default template") };
    Ok(Some(source.clone()))
}
