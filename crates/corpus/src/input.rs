//! Opens an input, and reads it into a corpus.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kengine_base::counted;
use kengine_base::setting::{FIELD, INPUT, INPUT_FORMAT, PROMPT, TEXT_FIELD, WINDOW};
use kengine_host::Probe;
use kengine_store::plan::{Input, InputFormat, InputSource, Reading};
use kengine_store::{Guard, Lines};
use serde_json::{Value as Json, json};

use crate::collector::Collector;
use crate::formats::{self, Sink};
use crate::mapping::Mapping;
use crate::source_reader::SourceReader;
use crate::{Corpus, Encoder, Purpose, windows};

/// A folder may have a note for each of its files, and only this many are shown.
const MAX_FILE_NOTES: usize = 10;

/// An input that is known to exist. It is opened first, so that a mistyped name fails before a model is downloaded.
pub struct OpenInput {
    /// What errors call each source, and its contents.
    sources: Vec<(String, Contents)>,
    input: Input,
}

enum Contents {
    Stream(Box<dyn Read>),
    File(File),
    Folder(PathBuf),
    Prompt(String),
    Values(Vec<Json>),
}

fn open_file(path: &Path, role: &'static str, guard: &Guard) -> Result<File> {
    ensure!(!path.is_dir(), "{} is a folder, not a file", path.display());
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    guard.reads(role, path).map(|()| file)
}

/// Opens the lines of a file, or of stdin if there is no `path`. Also returns what errors call it.
pub fn open_lines(path: Option<&Path>, role: &'static str, guard: &Guard) -> Result<(String, Lines)> {
    match path {
        Some(path) => Ok((path.display().to_string(), Lines::new(open_file(path, role, guard)?))),
        None => guard.reads_stdin(role).map(|()| ("stdin".into(), Lines::new(std::io::stdin()))),
    }
}

impl Contents {
    fn open(source: &InputSource, guard: &Guard) -> Result<(String, Self)> {
        Ok(match source {
            InputSource::Prompt(prompt) => (PROMPT.to_string(), Self::Prompt(prompt.clone())),
            InputSource::Example(prompt) => ("the example prompt".into(), Self::Prompt(prompt.clone())),
            InputSource::Values { name, items } => (name.clone(), Self::Values(items.clone())),
            InputSource::Stdin => {
                guard.reads_stdin("input")?;
                ("stdin".into(), Self::Stream(Box::new(std::io::stdin())))
            }
            InputSource::File(path) if path.is_dir() => {
                guard.reads("input", path)?;
                (path.display().to_string(), Self::Folder(path.clone()))
            }
            InputSource::File(path) => (path.display().to_string(), Self::File(open_file(path, "input", guard)?)),
        })
    }

    fn read(self, sink: &mut Sink) -> Result<()> {
        let object = |item: Json| serde_json::from_value(item).context("an item must be an object");
        match self {
            Self::Stream(reader) => formats::read(reader, InputFormat::Json, sink),
            Self::File(file) => formats::read_file(file, InputFormat::Json, sink),
            Self::Folder(root) => formats::read_folder(&root, sink),
            Self::Prompt(text) => sink.item(sink.name.clone(), object(json!({"text": text}))),
            Self::Values(items) => {
                let mut numbered = items.into_iter().enumerate();
                while let Some((index, item)) = numbered.next().filter(|_| sink.wants_more()) {
                    sink.item(format!("{}, item {index}", sink.name), object(item))?;
                }
                Ok(())
            }
        }
    }
}

impl OpenInput {
    pub fn open(input: &Input, guard: &Guard) -> Result<Self> {
        input.check()?;
        let sources = input.sources.iter().map(|source| Contents::open(&source.contents, guard));
        Ok(Self { sources: sources.collect::<Result<_>>()?, input: input.clone() })
    }

    /// Reads and tokenises all items. It also tells `probes` which of their options the items set.
    pub fn read(self, encoder: &Encoder, purpose: Purpose, probes: &mut [Probe]) -> Result<Corpus> {
        let (Self { sources, mut input }, mut notes) = (self, Vec::new());
        if let InputSource::Example(text) = &input.sources[0].contents {
            notes.push(format!("No {PROMPT} or {INPUT}, so here is an example: {text}"));
            input.prompting.chat |= encoder.template_if_any()?.is_some();
        }
        let reading = &input.reading;
        let window = reading.window.unwrap_or_else(|| windows::default_window(encoder, purpose));
        let mut collector = Collector::new(&input, encoder, purpose, probes)?;
        let (mut file_notes, mut fitted, mut position, mut has_windows) = (BTreeSet::new(), Vec::new(), 0, false);
        for ((name, contents), source) in sources.into_iter().zip(&input.sources) {
            let (label, mapping) = (source.label.as_ref(), &Mapping::new(reading, source.label.as_ref(), purpose));
            let mut reader = SourceReader::new(&mut collector, label, window, position);
            contents.read(&mut Sink::new(reading, mapping, &mut file_notes, name.clone(), &mut |record| {
                reader.take(record)
            }))?;
            let items = reader.finish(&name)?;
            if reader.has_windows && reading.format.is_none() {
                let windows = counted(items, "window");
                notes.push(format!(
                    "{name} was read as running text, which gave {windows}. {INPUT_FORMAT} lines makes an item of \
                     each line"
                ));
            }
            fitted.extend(reader.fitted);
            (position, has_windows) = (reader.position, has_windows || reader.has_windows);
        }
        if input.sources.len() > 1 {
            check_all_used(reading, &fitted, has_windows)?;
        }
        notes.extend(file_notes.iter().take(MAX_FILE_NOTES).cloned());
        if file_notes.len() > MAX_FILE_NOTES {
            notes.push(format!("There are {} more such notes", file_notes.len() - MAX_FILE_NOTES));
        }
        let mut corpus = collector.finish(notes);
        if has_windows {
            input.reading.window = Some(window);
        }
        corpus.input = Some(input);
        Ok(corpus)
    }
}

/// Each of several sources takes only the settings that fit it, so a mistyped one shows only once all are read.
fn check_all_used(reading: &Reading, fitted: &[Mapping], has_windows: bool) -> Result<()> {
    let is_used = |field| fitted.iter().any(|mapping| mapping.fields.contains(&field));
    if let Some(field) = reading.fields.iter().find(|field| !is_used(field)) {
        bail!("{FIELD} {field} fits the first item of none of the inputs");
    }
    if let Some(name) = reading.text_field.as_ref().filter(|_| fitted.iter().all(|own| own.text_field.is_none())) {
        bail!("{TEXT_FIELD} {name} fits the first item of none of the inputs");
    }
    ensure!(has_windows || reading.window.is_none(), "{WINDOW} applies only to plain text that is read whole");
    Ok(())
}
