//! Where a checkpoint keeps its tokenizer and chat template.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use jiff::civil::Date;
use serde_json::Value as Json;

use super::chat::Sources;
use super::gguf::Recipe;
use super::special_tokens::SpecialTokens;
use super::{
    ChatTemplate, TEMPLATE_FILE, TIKTOKEN_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, TOOL_TEMPLATE_FILE, Tokenizer,
    tiktoken,
};
use crate::formats::{Config, read_text};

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
            let Some(json) = read_text(&path)? else { return self.tiktoken() };
            let tokenizer = Tokenizer::parse(&json, &self.special_tokens()?);
            return tokenizer.map(Some).with_context(|| format!("{} is damaged", path.display()));
        };
        let build =
            |recipe: Recipe| Tokenizer::parse(&recipe.tokenizer_json(metadata)?.to_string(), &self.special_tokens()?);
        let tokenizer = Recipe::of(metadata).ok().map(build).transpose();
        tokenizer.with_context(|| format!("the vocabulary of {} is damaged", self.path.display()))
    }

    fn tiktoken(&self) -> Result<Option<Tokenizer>> {
        let path = self.path.join(TIKTOKEN_FILE);
        let Some(file) = read_text(&path)? else { return Ok(None) };
        let config = Config::read(&self.path.join(TOKENIZER_CONFIG_FILE))?.unwrap_or_default();
        if config.value("tokenizer_class").is_none_or(|class| class != tiktoken::CLASS) {
            return Ok(None);
        }
        let json =
            tiktoken::tokenizer_json(&file, &config).with_context(|| format!("{} is damaged", path.display()))?;
        Tokenizer::parse(&json.to_string(), &self.special_tokens()?).map(Some)
    }

    pub fn instead_of_tokenizer(&self) -> String {
        if self.path.join(TIKTOKEN_FILE).exists() {
            return format!(
                "a {TIKTOKEN_FILE}, but its tokenizer_class is not {}, so how it splits text is unknown",
                tiktoken::CLASS
            );
        }
        self.gguf.as_ref().and_then(|metadata| Recipe::of(metadata).err()).unwrap_or(format!("no {TOKENIZER_FILE}"))
    }

    /// The BOS token, which a GGUF file names even if its tokenizer is unknown.
    pub fn bos(&self) -> Result<Option<u32>> {
        match &self.gguf {
            Some(metadata) => metadata.optional("tokenizer.ggml.bos_token_id"),
            None => Ok(self.tokenizer()?.and_then(|tokenizer| tokenizer.bos())),
        }
    }

    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    pub fn is_gguf_sentence_piece(&self) -> bool {
        self.gguf.as_ref().is_some_and(|metadata| matches!(Recipe::of(metadata), Ok(Recipe::SentencePiece)))
    }

    fn special_tokens(&self) -> Result<SpecialTokens> {
        self.gguf.as_deref().map(SpecialTokens::of_gguf).map_or_else(|| SpecialTokens::of_folder(&self.path), Ok)
    }

    /// Loads the chat template, or returns `None` if the checkpoint has none. `today` is the date that the template
    /// sees.
    pub fn template(&self, today: Date) -> Result<Option<ChatTemplate>> {
        let (path, sources) = match &self.gguf {
            Some(metadata) => {
                let source = |key: &str| metadata.optional(key).with_context(|| self.path.display().to_string());
                let (default, tool_use) =
                    (source("tokenizer.chat_template")?, source("tokenizer.chat_template.tool_use")?);
                (self.path.clone(), Sources { default, tool_use })
            }
            None => templates_in(&self.path)?,
        };
        if sources.default.is_none() && sources.tool_use.is_none() {
            return Ok(None);
        }
        ChatTemplate::new(&sources, &self.special_tokens()?, today)
            .map(Some)
            .with_context(|| path.display().to_string())
    }
}

/// Finds the templates, and the file that errors name. As in transformers, templates in files of their own replace all
/// those in the config.
fn templates_in(folder: &Path) -> Result<(PathBuf, Sources)> {
    let (default, tool_use) = (read_text(&folder.join(TEMPLATE_FILE))?, read_text(&folder.join(TOOL_TEMPLATE_FILE))?);
    if default.is_some() || tool_use.is_some() {
        return Ok((folder.join(TEMPLATE_FILE), Sources { default, tool_use }));
    }
    let path = folder.join(TOKENIZER_CONFIG_FILE);
    let config = Config::read(&path)?.unwrap_or_default();
    let sources = match config.value("chat_template") {
        None => Sources { default, tool_use },
        Some(Json::String(source)) => Sources { default: Some(source.clone()), tool_use },
        Some(entries) => {
            let named = |name: &str| {
                Some(entries.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()?.to_owned())
            };
            match (named("default"), named("tool_use")) {
                (None, None) => bail!("{}: chat_template holds no default template", path.display()),
                (default, tool_use) => Sources { default, tool_use },
            }
        }
    };
    Ok((path, sources))
}
