//! Input items. All are checked and tokenised before any work, and wait in a temporary file.

mod corpus;
mod fields;
mod formats;
mod groups;
mod labels;
mod lines;
mod names;
mod original;
mod tokenise;
mod windows;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use kengine_host::Probe;
use serde_json::json;

pub(crate) use corpus::{Corpus, Item, Sequence};
pub use formats::InputFormat;
pub(crate) use groups::Group;
pub(crate) use labels::label_text;
pub(crate) use lines::Lines;
pub(crate) use original::Original;
pub(crate) use tokenise::{Purpose, check_token};

use crate::Reporter;
use crate::subject::Subject;
use fields::Fields;
use formats::{Record, Sink};

/// A folder may have one for each of its files.
const MAX_FILE_NOTES: usize = 10;

#[derive(Clone, Debug)]
pub enum InputSource {
    Prompt(String),
    /// Stands in for a prompt that the user left out. It is a chat if the model has a template.
    Example(&'static str),
    /// Or a folder.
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
    pub reading: Reading,
}

/// What the user says about a file.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub format: Option<InputFormat>,
    pub text_field: Option<String>,
    /// The tokens in an item that is cut from plain text.
    pub window: Option<usize>,
}

impl Reading {
    fn check(&self, format: InputFormat) -> Result<()> {
        ensure!(
            self.window.is_none() || format == InputFormat::Text,
            "--window applies only to plain text that is read whole"
        );
        let has_fields = !matches!(format, InputFormat::Text | InputFormat::Lines);
        ensure!(self.text_field.is_none() || has_fields, "--text-field names a column, and plain text has none");
        Ok(())
    }
}

/// An input that is known to exist. Opening it first spares a download before a mistyped name.
pub(crate) struct OpenInput {
    /// What errors call it.
    name: String,
    contents: Contents,
    input: Input,
}

enum Contents {
    Stream(Box<dyn Read>),
    Folder(PathBuf),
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
    /// With no chat template, and in the format that its name says.
    pub fn plain(source: InputSource) -> Self {
        Self { source, chat: false, reading: Reading::default() }
    }

    pub(crate) fn open(&self) -> Result<OpenInput> {
        let (name, contents) = match &self.source {
            InputSource::File(path) if path.is_dir() => (path.display().to_string(), Contents::Folder(path.clone())),
            source => source.reader().map(|(name, reader)| (name, Contents::Stream(reader)))?,
        };
        Ok(OpenInput { name, contents, input: self.clone() })
    }
}

impl OpenInput {
    /// Also tells `probes` which of their options the items set.
    pub fn read(
        self,
        subject: &Subject,
        purpose: Purpose,
        probes: &mut [Probe],
        reporter: &dyn Reporter,
    ) -> Result<Corpus> {
        let Self { name, contents, input: Input { source, mut chat, mut reading } } = self;
        if let InputSource::Example(text) = source {
            reporter.note(&format!("No --prompt or --input, so here is an example: {text}"));
            chat |= subject.template()?.is_some();
        }
        if !matches!(source, InputSource::File(_) | InputSource::Stdin) {
            reading = Reading { format: Some(InputFormat::Json), ..Reading::default() };
        }
        let (mut corpus, mut notes, mut file_notes) = (Corpus::new()?, BTreeSet::new(), BTreeSet::new());
        let mut has_windows = false;
        let mut take = |Record { place, fields, is_document }| {
            let place = match source {
                InputSource::File(_) | InputSource::Stdin => Some(place),
                InputSource::Derived { .. } => Some(format!("{name}, item {}", corpus.len())),
                _ => None,
            };
            let add = || {
                let fields = names::settle(fields, reading.text_field.as_deref())?;
                let parts =
                    if is_document { windows::cut(fields, reading.window, subject, purpose)? } else { vec![fields] };
                let is_cut = is_document && !parts[0].contains_key("text");
                ensure!(
                    !(is_cut && chat),
                    "--chat needs a text that fits one window: raise --window, or give --input-format lines"
                );
                has_windows |= is_document;
                parts.into_iter().try_for_each(|fields| {
                    corpus.original.push(&fields)?;
                    let Fields { id, content, labels, options } = Fields::sort(fields, probes, &mut notes)?;
                    let (sequences, answer) = tokenise::tokenise(content, subject, purpose, chat, &mut notes)?;
                    let (index, place) = (corpus.len(), place.clone());
                    corpus.push(&Item {
                        index,
                        place,
                        id: id.unwrap_or(index.into()),
                        labels,
                        options,
                        sequences,
                        answer,
                    })
                })
            };
            add().with_context(|| place.unwrap_or_else(|| name.clone()))
        };
        let mut sink = Sink { reading: &reading, notes: &mut file_notes, name: name.clone(), take: &mut take };
        match contents {
            Contents::Stream(reader) => formats::read(reader, InputFormat::Json, &mut sink)?,
            Contents::Folder(root) => formats::read_folder(&root, &mut sink)?,
        }
        let items =
            Some(corpus.len() as usize).filter(|&items| items > 0).ok_or_else(|| anyhow!("{name} holds no items"))?;
        if has_windows && reading.format.is_none() {
            let windows = crate::counted(items, "window");
            reporter.note(&format!(
                "{name} was read as running text, in {windows}. --input-format lines makes an item of each line"
            ));
        }
        file_notes.iter().take(MAX_FILE_NOTES).chain(&notes).for_each(|note| reporter.note(note));
        if file_notes.len() > MAX_FILE_NOTES {
            reporter.note(&format!("There are {} more such notes", file_notes.len() - MAX_FILE_NOTES));
        }
        Ok(corpus)
    }
}
