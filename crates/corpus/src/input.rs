//! Opens an input, and reads it into a corpus.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kengine_base::setting::{CHAT, INPUT, INPUT_FORMAT, PROMPT, WINDOW};
use kengine_base::{Reporter, counted};
use kengine_host::Probe;
use kengine_store::plan::{Input, InputFormat, InputSource};
use kengine_store::{Guard, Lines};
use serde_json::{Value as Json, json};

use crate::fields::Fields;
use crate::formats::{self, Record, Sink};
use crate::{Corpus, Encoder, Item, Purpose, names, tokenise, windows};

/// A folder may have a note for each of its files, and only this many are shown.
const MAX_FILE_NOTES: usize = 10;

/// An input that is known to exist. It is opened first, so that a mistyped name fails before a model is downloaded.
pub struct OpenInput {
    /// What errors call the input.
    name: String,
    contents: Contents,
    input: Input,
}

enum Contents {
    Stream(Box<dyn Read>),
    Folder(PathBuf),
    Values(Vec<Json>),
}

/// Opens a file, or stdin if there is no `path`. Also returns what errors call it.
fn open_stream(path: Option<&Path>, role: &'static str, guard: &Guard) -> Result<(String, Box<dyn Read>)> {
    let Some(path) = path else {
        guard.reads_stdin(role)?;
        return Ok(("stdin".into(), Box::new(std::io::stdin())));
    };
    ensure!(!path.is_dir(), "{} is a folder, not a file", path.display());
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    guard.reads(role, path)?;
    Ok((path.display().to_string(), Box::new(file)))
}

/// Opens the lines of a file, or of stdin if there is no `path`. Also returns what errors call it.
pub fn open_lines(path: Option<&Path>, role: &'static str, guard: &Guard) -> Result<(String, Lines)> {
    open_stream(path, role, guard).map(|(name, reader)| (name, Lines::new(reader)))
}

impl OpenInput {
    pub fn open(input: &Input, guard: &Guard) -> Result<Self> {
        let text = |text: &str| Contents::Values(vec![json!({"text": text})]);
        let stream = |path| open_stream(path, "input", guard).map(|(name, reader)| (name, Contents::Stream(reader)));
        let (name, contents) = match &input.source {
            InputSource::Prompt(prompt) => (PROMPT.to_string(), text(prompt)),
            InputSource::Example(prompt) => ("the example prompt".into(), text(prompt)),
            InputSource::Values { name, items } => (name.clone(), Contents::Values(items.clone())),
            InputSource::Stdin => stream(None)?,
            InputSource::File(path) if path.is_dir() => {
                guard.reads("input", path)?;
                (path.display().to_string(), Contents::Folder(path.clone()))
            }
            InputSource::File(path) => stream(Some(path))?,
        };
        Ok(Self { name, contents, input: input.clone() })
    }

    /// Reads and tokenises all items. It also tells `probes` which of their options the items set.
    pub fn read(
        self,
        encoder: &Encoder,
        purpose: Purpose,
        probes: &mut [Probe],
        reporter: &dyn Reporter,
    ) -> Result<Corpus> {
        let Self { name, contents, mut input } = self;
        if let InputSource::Example(text) = &input.source {
            reporter.note(&format!("No {PROMPT} or {INPUT}, so here is an example: {text}"));
            input.chat |= encoder.template()?.is_some();
        }
        let (chat, reading) = (input.chat, &input.reading);
        let window = reading.window.unwrap_or_else(|| windows::default_window(encoder, purpose));
        let is_lone_prompt = matches!(input.source, InputSource::Prompt(_) | InputSource::Example(_));
        let (mut corpus, mut notes, mut file_notes) = (Corpus::new()?, BTreeSet::new(), BTreeSet::new());
        let mut has_windows = false;
        let mut take = |Record { place, fields, is_document }| {
            let add = || {
                let fields = names::settle(fields, reading.text_field.as_deref())?;
                let parts = if is_document { windows::cut(fields, window, encoder, purpose)? } else { vec![fields] };
                let is_cut = is_document && parts.first().is_some_and(|first| !first.contains_key("text"));
                ensure!(
                    !(is_cut && chat),
                    "{CHAT} needs a text that fits one window: raise {WINDOW}, or give {INPUT_FORMAT} lines"
                );
                has_windows |= is_document;
                parts.into_iter().try_for_each(|fields| {
                    corpus.original.push(&fields)?;
                    let Fields { id, content, labels, options } = Fields::sort(fields, probes, &mut notes)?;
                    let (sequences, answer) = tokenise::tokenise(content, encoder, purpose, chat, &mut notes)?;
                    let (index, place) = (corpus.len(), (!is_lone_prompt).then(|| String::clone(&place)));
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
            add().context(place)
        };
        let mut sink = Sink { reading, notes: &mut file_notes, name: name.clone(), take: &mut take };
        match contents {
            Contents::Stream(reader) => formats::read(reader, InputFormat::Json, &mut sink)?,
            Contents::Folder(root) => formats::read_folder(&root, &mut sink)?,
            Contents::Values(items) => {
                for (index, item) in items.into_iter().enumerate() {
                    let place = if is_lone_prompt { name.clone() } else { format!("{name}, item {index}") };
                    sink.item(place, serde_json::from_value(item).context("an item must be an object"))?;
                }
            }
        }
        ensure!(!corpus.is_empty(), "{name} holds no items");
        if has_windows && reading.format.is_none() {
            let windows = counted(corpus.len() as usize, "window");
            reporter.note(&format!(
                "{name} was read as running text, in {windows}. {INPUT_FORMAT} lines makes an item of each line"
            ));
        }
        file_notes.iter().take(MAX_FILE_NOTES).chain(&notes).for_each(|note| reporter.note(note));
        if file_notes.len() > MAX_FILE_NOTES {
            reporter.note(&format!("There are {} more such notes", file_notes.len() - MAX_FILE_NOTES));
        }
        if has_windows {
            input.reading.window = Some(window);
        }
        corpus.input = Some(input);
        Ok(corpus)
    }
}
