//! Reads an earlier run of any engine, in any supported format, into one type: [`Run`].
//!
//! This crate is internal to kengine and its API is not stable.

mod colibri;
mod folder;
pub mod goldens;
mod held;
pub mod kl_base;
mod llama_results;
pub mod log_probs;
mod npy;
mod playback;
mod positions;
mod rounding;
mod series;
mod shape;
mod stage_id;
mod stage_log;
mod trace;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use flate2::bufread::MultiGzDecoder;
use kengine_host::MAX_OPEN_PASSES;
use kengine_store::names::RECORD_FILE;
use kengine_store::{Lines, ModelRecord, RunRecord};
use serde_json::Value as Json;

pub use playback::{opener, opener_of};
pub use positions::Positions;
pub use rounding::{Float, Rounding};
pub use series::Series;
pub use shape::Shape;
pub use stage_id::{EXPERTS, LOG_PROBS, SCORES, StageId, in_layer};
pub use trace::Trace;

/// The number of leading bytes that are read to detect a file's format.
const SNIFFED_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Recording,
    Goldens,
    StageLog,
    RouteTrace,
    RoutedExperts,
    LlamaResults,
    KlBase,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Recording => "recording",
            Self::Goldens => "goldens",
            Self::StageLog => "stage log",
            Self::RouteTrace => "route trace",
            Self::RoutedExperts => "routed_experts",
            Self::LlamaResults => "llama-results",
            Self::KlBase => "kl-divergence-base",
        }
    }

    /// Whether such a run has all its tokens, so that a model can walk them again.
    pub fn has_tokens(self) -> bool {
        matches!(self, Self::Recording | Self::Goldens | Self::LlamaResults | Self::KlBase)
    }
}

/// What a run says about the tokens of one item. A log may say nothing.
#[derive(Clone, Debug, Default)]
pub struct Walk {
    pub id: Option<Json>,
    pub prompt_length: Option<usize>,
    /// The token ids of the prompt and of the continuation that the run took.
    pub tokens: Option<Vec<u32>>,
    /// The token ids that the run itself chose, unless it only walked given ones.
    pub generated: Option<Vec<u32>>,
    /// Whether the continuation in `tokens` was forced to follow another run.
    pub is_followed: bool,
    /// The top-k token ids and logits at the last decode position. Only goldens have them.
    pub final_logits: Vec<(u32, f64)>,
}

/// What the user says about a log or a trace.
#[derive(Clone, Copy, Default)]
pub struct Hints<'a> {
    pub positions: Option<&'a Positions>,
    pub arm: Option<&'a str>,
    /// Whether this run is the reference. In a log with two arms, the CPU arm is the reference by default.
    pub is_reference: bool,
}

/// How a run's rows were assigned to items and positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Itself,
    User,
    /// The file gives positions and tokens, but not the item.
    Tokens,
    /// The rows were placed by the format's convention, which has to be checked.
    Custom,
}

pub struct Run {
    /// The run's path, as the user gave it.
    pub name: String,
    pub source: Source,
    /// A recording has a `run.json`, and the other formats have none.
    pub record: Option<RunRecord>,
    /// What the run says of its model, which may be only a name.
    pub model: ModelRecord,
    pub engine: Option<String>,
    pub shape: Shape,
    /// The precision that the run computed in, or `None` if it has no activations.
    pub rounding: Option<Rounding>,
    /// Each item's tokens, by item index.
    pub walks: BTreeMap<usize, Walk>,
    pub basis: Basis,
    /// The arm that was read, if the run is a stage log.
    pub arm: Option<String>,
    /// Sentences for the user that say which part of the file was read, and where its rows were put.
    pub mapping: Vec<String>,
    /// The number of layers in a `.npy` array, which may or may not count the dense layers.
    stacked_layers: Option<usize>,
    /// The folder of a recording, from which traces are read on demand. Other runs hold all their traces in memory.
    pub folder: Option<PathBuf>,
    traces: Mutex<BTreeMap<usize, Arc<Trace>>>,
}

impl Run {
    fn new(source: Source) -> Self {
        Self {
            name: String::new(),
            source,
            record: None,
            model: ModelRecord::default(),
            engine: None,
            shape: Shape::default(),
            rounding: None,
            walks: BTreeMap::new(),
            basis: Basis::Itself,
            arm: None,
            mapping: Vec::new(),
            stacked_layers: None,
            folder: None,
            traces: Mutex::default(),
        }
    }

    pub fn open(path: &Path, hints: Hints) -> Result<Self> {
        let name = path.display().to_string();
        let run = match path.file_name() {
            _ if path.is_dir() => folder::read(path)?,
            Some(file) if file == RECORD_FILE => folder::read(&path.with_file_name("."))?,
            _ => read_file(path, hints).with_context(|| name.clone())?,
        };
        Ok(Self { name, ..run })
    }

    pub fn trace(&self, item: usize) -> Result<Arc<Trace>> {
        let mut traces = self.traces.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(folder) =
            self.folder.as_deref().filter(|_| !traces.contains_key(&item) && self.walks.contains_key(&item))
        else {
            return Ok(traces.get(&item).cloned().unwrap_or_default());
        };
        if traces.len() > MAX_OPEN_PASSES {
            traces.clear();
        }
        let length = self.walks[&item].tokens.as_ref().map_or(0, Vec::len);
        let trace = Arc::new(Trace::of_folder(folder, item, length)?);
        traces.insert(item, trace.clone());
        Ok(trace)
    }

    fn held(&mut self) -> &mut BTreeMap<usize, Arc<Trace>> {
        self.traces.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Begins every chunk of a base file with `bos`, if the first chunk begins with it. llama.cpp does so as it runs a
    /// model that adds a BOS, but stores the token that it replaced.
    pub fn restore_bos(&mut self, bos: u32) {
        let mut firsts = self.walks.values_mut().filter_map(|walk| walk.tokens.as_mut()?.first_mut());
        if self.source == Source::KlBase && firsts.next().is_some_and(|first| *first == bos) {
            firsts.for_each(|first| *first = bos);
        }
    }

    /// Gives a one-item log its real item index, once its tokens have shown which item it is.
    pub fn renumber(&mut self, item: usize) {
        self.walks = self.walks.pop_first().map(|(_, walk)| (item, walk)).into_iter().collect();
        *self.held() = self.held().pop_first().map(|(_, trace)| (item, trace)).into_iter().collect();
        self.mapping.push(format!("its tokens are those of item {item}"));
    }
}

/// Reads a run from a single file. The format is detected from the contents, whatever the file's name.
fn read_file(path: &Path, hints: Hints) -> Result<Run> {
    let mut file = BufReader::new(File::open(path).context("cannot open it")?);
    let is_gzip = file.fill_buf().context("cannot read it")?.starts_with(&[0x1f, 0x8b]);
    let mut reader: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut start = Vec::new();
    reader.by_ref().take(SNIFFED_BYTES).read_to_end(&mut start).context("cannot read it")?;
    let mut whole = Cursor::new(start.clone()).chain(reader);
    if start.starts_with(kl_base::MAGIC) || start.starts_with(llama_results::MAGIC) {
        // These files are large and are read out of order, so one that cannot be is first copied to a plain file.
        let file = if is_gzip || !path.is_file() {
            let mut copy = tempfile::tempfile()?;
            std::io::copy(&mut whole, &mut copy).context("it is cut short, or there is no room to unpack it")?;
            copy.rewind().map(|()| copy)?
        } else {
            File::open(path)?
        };
        return if start.starts_with(kl_base::MAGIC) { kl_base::read(file) } else { llama_results::read(file) };
    }
    if start.starts_with(b"\x93NUMPY") {
        return npy::read(whole, hints);
    }
    let Some(first_line) = Lines::new(Cursor::new(start)).next_lossy()? else { bail!("it is empty") };
    match first_line {
        line if line.starts_with('{') => goldens::read(Lines::new(whole)),
        line if colibri::is_line(&line) => colibri::read(Lines::new(whole), hints),
        _ => stage_log::read(Lines::new(whole), hints),
    }
}

#[cfg(test)]
mod tests;
