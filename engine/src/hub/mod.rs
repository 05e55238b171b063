//! Finds a model's files, downloading them from the Hugging Face hub into the standard cache.
//!
//! A cached revision is used without asking the hub, so a model never changes between two runs.

mod cache;
mod client;
mod download;
mod settings;
mod snapshot;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::checkpoint::gguf::Header;
pub use client::agent_config;
pub use settings::user_cache;
use snapshot::Snapshot;

/// Is told how downloads go.
pub trait Progress {
    fn download_begins(&mut self, file: &str, total_bytes: u64);
    fn download_reaches(&mut self, bytes: u64);
    fn download_ends(&mut self);
    fn note(&mut self, message: &str);
}

#[derive(Debug)]
pub struct Located {
    /// A folder or a GGUF file.
    pub path: PathBuf,
    /// The commit, for a model from the hub.
    pub revision: Option<String>,
}

/// What there is of a model before its weights are downloaded.
pub(crate) enum Preview {
    Whole(PathBuf),
    Config { folder: PathBuf, weights_bytes: Option<usize> },
    Gguf { header: Header, weights_bytes: usize },
}

/// `model` is a path, or `owner/name` or `owner/name/file.gguf` with an optional `@revision`.
pub fn locate(model: &str, progress: &mut dyn Progress) -> Result<Located> {
    if Path::new(model).exists() {
        return Ok(Located { path: model.into(), revision: None });
    }
    let mut snapshot = Snapshot::find(model, progress)?;
    let path = snapshot.complete().with_context(|| format!("the model {model}"))?;
    Ok(Located { path, revision: Some(snapshot.commit) })
}

/// With the commit, for a model from the hub.
pub(crate) fn preview(model: &str, progress: &mut dyn Progress) -> Result<(Option<String>, Preview)> {
    if Path::new(model).exists() {
        return Ok((None, Preview::Whole(model.into())));
    }
    let mut snapshot = Snapshot::find(model, progress)?;
    let preview = snapshot.preview().with_context(|| format!("the model {model}"))?;
    Ok((Some(snapshot.commit), preview))
}
