//! Input items. All are checked and tokenised before any work, and wait in a temporary file.

mod corpus;
mod fields;
mod groups;
mod labels;
mod lines;
mod original;
mod tokenise;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kengine_host::Probe;
use serde_json::json;

pub(crate) use corpus::{Corpus, Item, Sequence};
pub(crate) use groups::Group;
pub(crate) use labels::label_text;
pub(crate) use lines::Lines;
pub(crate) use original::Original;
pub(crate) use tokenise::{Purpose, check_token};

use crate::Reporter;
use crate::subject::Subject;
use fields::Fields;

#[derive(Clone, Debug)]
pub enum InputSource {
    Prompt(String),
    /// Stands in for a prompt that the user left out. It is a chat if the model has a template.
    Example(&'static str),
    /// JSON Lines.
    File(PathBuf),
    Stdin,
    /// JSON Lines that a job has made from the file of this name.
    Derived {
        name: String,
        lines: String,
    },
}

#[derive(Clone, Debug)]
pub struct Input {
    pub source: InputSource,
    /// Whether a `text` or `prompt` is a user's message, to be put in the chat template.
    pub chat: bool,
}

/// An input that is known to exist. Opening it first spares a download before a mistyped name.
pub(crate) struct OpenInput {
    /// What errors call it.
    name: String,
    lines: Lines,
    original: Original,
    input: Input,
}

impl InputSource {
    /// What errors call it, and its lines.
    pub(crate) fn open(&self) -> Result<(String, Lines)> {
        self.reader().map(|(name, reader)| (name, Lines::new(reader)))
    }

    fn reader(&self) -> Result<(String, Box<dyn Read>)> {
        let as_line = |text: &str| Box::new(std::io::Cursor::new(json!({"text": text}).to_string()));
        Ok(match self {
            InputSource::Prompt(text) => ("--prompt".into(), as_line(text)),
            InputSource::Example(text) => ("the example prompt".into(), as_line(text)),
            InputSource::Derived { name, lines } => (name.clone(), Box::new(std::io::Cursor::new(lines.clone()))),
            InputSource::Stdin => ("stdin".into(), Box::new(std::io::stdin())),
            InputSource::File(path) => {
                ensure!(!path.is_dir(), "{} is a folder, not a file", path.display());
                let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
                (path.display().to_string(), Box::new(file))
            }
        })
    }
}

impl Input {
    pub(crate) fn open(&self) -> Result<OpenInput> {
        let (name, reader) = self.source.reader()?;
        let (original, reader) = Original::of(reader)?;
        Ok(OpenInput { name, lines: Lines::new(reader), original, input: self.clone() })
    }
}

impl OpenInput {
    /// Also tells `probes` which of their options the items set.
    pub fn read(
        mut self,
        subject: &Subject,
        purpose: Purpose,
        probes: &mut [Probe],
        reporter: &dyn Reporter,
    ) -> Result<Corpus> {
        let Input { source, mut chat } = self.input;
        if let InputSource::Example(text) = source {
            reporter.note(&format!("No --prompt or --input, so here is an example: {text}"));
            chat |= subject.template()?.is_some();
        }
        let numbered = matches!(source, InputSource::File(_) | InputSource::Stdin);
        let mut corpus = Corpus::new(numbered.then(|| self.name.clone()), self.original)?;
        let mut notes = BTreeSet::new();
        loop {
            let mut read_line = || -> Result<bool> {
                let Some(line) = self.lines.next_filled()? else { return Ok(false) };
                let Fields { id, content, labels, options } = Fields::parse(&line, probes, &mut notes)?;
                let (sequences, answer) = tokenise::tokenise(content, subject, purpose, chat, &mut notes)?;
                let index = corpus.len();
                let id = id.unwrap_or(index.into());
                corpus.push(&Item { index, line: self.lines.number(), id, labels, options, sequences, answer })?;
                Ok(true)
            };
            let more = read_line();
            let place = || match source {
                InputSource::Derived { .. } => format!("{}, item {}", self.name, corpus.len()),
                _ if numbered => format!("{}, line {}", self.name, self.lines.number()),
                _ => self.name.clone(),
            };
            if !more.with_context(place)? {
                break;
            }
        }
        ensure!(corpus.len() > 0, "{} holds no items", self.name);
        notes.iter().for_each(|note| reporter.note(note));
        Ok(corpus)
    }
}
