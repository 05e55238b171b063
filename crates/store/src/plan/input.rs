//! Where a job's items come from, and how they are read.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use kengine_base::setting::{FIELD, INPUT, LIMIT, SHUFFLE};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::Field;
use super::path::lossy;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum InputSource {
    Prompt(String),
    /// This text stands in for a prompt that the user left out. It is a chat if the model has a template.
    Example(String),
    /// A file of items, or a folder of text files.
    File(#[serde(serialize_with = "lossy")] PathBuf),
    Stdin,
    /// Items as values, each with the fields that a line of JSON Lines would have.
    Values {
        /// The name by which error messages refer to the items.
        name: String,
        /// A stored plan leaves the items out, since the run folder keeps them.
        #[serde(default, skip_serializing)]
        items: Vec<Json>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    pub contents: InputSource,
    /// The value of its items' label `source`. They have that label only if the job has several sources.
    pub label: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Input {
    pub sources: Vec<Source>,
    pub reading: Reading,
    pub prompting: Prompting,
}

impl Input {
    /// Returns an input with no chat template, whose format follows from its file name.
    pub fn plain(contents: InputSource) -> Self {
        Self {
            sources: vec![Source { contents, label: None }],
            reading: Reading::default(),
            prompting: Prompting::default(),
        }
    }

    /// Whether the input is one text that the plan itself holds.
    pub fn is_lone_prompt(&self) -> bool {
        matches!(self.sources[..], [Source { contents: InputSource::Prompt(_) | InputSource::Example(_), .. }])
    }

    pub fn check(&self) -> Result<()> {
        let labels: Vec<&String> = self.sources.iter().flat_map(|source| &source.label).collect();
        ensure!(!self.sources.is_empty(), "there is no {INPUT}");
        for (index, label) in labels.iter().enumerate() {
            ensure!(!labels[..index].contains(label), "{INPUT} {label} is given twice");
        }
        for source in self.reading.fields.iter().flat_map(|field| &field.source) {
            let known = labels.iter().map(|label| label.as_str()).collect::<Vec<_>>().join(", ");
            ensure!(!labels.is_empty(), "{FIELD} names the input {source}, but there is only one: leave the name out");
            ensure!(labels.contains(&source), "{FIELD} names the input {source}, but the inputs are {known}");
        }
        ensure!(self.reading.limit != Some(0), "{LIMIT} must be 1 or more");
        ensure!(self.reading.shuffle_seed.is_none() || self.reading.limit.is_some(), "{SHUFFLE} needs {LIMIT}");
        Ok(())
    }
}

/// The user's settings for how files become items. A run folder keeps the items that result.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reading {
    /// The format of the input. `None` infers it from each file's name.
    pub format: Option<InputFormat>,
    pub text_field: Option<String>,
    pub fields: Vec<Field>,
    /// The number of tokens in each item that is cut from running text. A stored plan has the number if any text was
    /// cut.
    pub window: Option<usize>,
    /// The most items that are taken from each source.
    pub limit: Option<usize>,
    /// With a seed, the items under `limit` are a sample and not the first.
    pub shuffle_seed: Option<u64>,
    /// Whether an item that cannot be used is left out with a warning, and does not stop the job.
    pub skips_invalid: bool,
    /// Whether running text is cut and scored as `llama-perplexity` does it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub llama_perplexity: bool,
}

/// The user's settings for how an item becomes tokens.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prompting {
    /// Whether a `text` or `prompt` is a user's message, to be put in the chat template.
    pub chat: bool,
    /// The chat template's variables, unless an item sets them itself.
    pub template_variables: Map<String, Json>,
    /// The text between a prompt and its continuation. `None` is empty, but warns if that glues two words together.
    pub join: Option<String>,
    /// Whether plain text begins with a BOS even if the tokenizer adds none.
    pub add_bos: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InputFormat {
    /// The file is JSON Lines, or one JSON array.
    Json,
    /// The file is a table with any of the usual delimiters.
    Csv,
    Parquet,
    /// The file is one running text, which is cut into windows.
    Text,
    /// The file is plain text with an item on each line.
    Lines,
}
