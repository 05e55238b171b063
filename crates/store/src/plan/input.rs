//! Where a job's items come from, and how they are read.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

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
pub struct Input {
    pub source: InputSource,
    /// Whether a `text` or `prompt` is a user's message, to be put in the chat template.
    pub chat: bool,
    pub reading: Reading,
}

impl Input {
    /// Returns an input with no chat template, whose format follows from its file name.
    pub fn plain(source: InputSource) -> Self {
        Self { source, chat: false, reading: Reading::default() }
    }
}

/// The user's settings for how an input file is read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reading {
    /// The format of the input. `None` infers it from each file's name.
    pub format: Option<InputFormat>,
    pub text_field: Option<String>,
    /// The number of tokens in each item that is cut from running text. A stored plan has the number if any text was
    /// cut.
    pub window: Option<usize>,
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
