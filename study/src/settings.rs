//! What every job is told by the command line.

use std::path::PathBuf;

use crate::probes::ProbeRequests;
use crate::{Date, Format, Placement};

#[derive(Clone, Debug)]
pub struct ModelSettings {
    /// A folder or a hub id.
    pub name: String,
    pub placement: Placement,
    /// The most rows in one call of the forward pass.
    pub batch_tokens: usize,
    /// The day that a chat template sees.
    pub date: Date,
}

#[derive(Clone, Debug)]
pub struct Destination {
    /// `None` asks for a new folder.
    pub out: Option<PathBuf>,
    /// Whether earlier results there may be replaced.
    pub force: bool,
    pub format: Format,
    /// Files that the job reads, which it must not replace.
    pub inputs: Vec<PathBuf>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// As it was typed, for the record.
    pub command: Vec<String>,
    pub model: ModelSettings,
    pub probes: ProbeRequests,
    pub destination: Destination,
}
