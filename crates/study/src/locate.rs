//! From a model's name to its files, which may have to be fetched from the hub.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kengine_base::{Classify, ErrorKind, Reporter};
use kengine_engine::Overview;
use kengine_engine::files::{
    CONFIG_FILE, GENERATION_FILE, GgufHeader, INDEX_FILE, SINGLE_FILE, TEXT_FILES, gguf_part_names, indexed_bytes,
    shard_names,
};
use kengine_hub::{Snapshot, is_plain_name};
use serde::Serialize;

pub(crate) struct Located {
    /// The model's folder or GGUF file.
    pub path: PathBuf,
    /// The commit, for a model from the hub.
    pub revision: Option<String>,
}

/// Finds a model's files, and downloads them if necessary. `model` is a path, or `owner/name` or `owner/name/file.gguf`
/// with an optional `@revision`.
pub(crate) fn locate(model: &str, reporter: &dyn Reporter) -> Result<Located> {
    if Path::new(model).exists() {
        return Ok(Located { path: model.into(), revision: None });
    }
    let mut remote = HubModel::find(model, reporter)?;
    let path = remote.fetch().with_context(|| format!("the model {model}"))?;
    Ok(Located { path, revision: Some(remote.snapshot.commit) })
}

#[derive(Serialize)]
pub struct Inspection {
    pub revision: Option<String>,
    pub supported: bool,
    /// Why the model is not supported.
    pub reason: Option<String>,
    #[serde(flatten)]
    pub overview: Option<Overview>,
}

/// Describes a model without downloading its weights. An unsupported model is no error: the result gives the reason.
pub fn inspect_model(model: &str, reporter: &dyn Reporter) -> Result<Inspection> {
    let (revision, overview) = if Path::new(model).exists() {
        (None, Overview::of_checkpoint(Path::new(model)))
    } else {
        let mut remote = HubModel::find(model, reporter).classify(ErrorKind::Model)?;
        let preview = remote.preview().with_context(|| format!("the model {model}")).classify(ErrorKind::Model)?;
        (Some(remote.snapshot.commit), preview.overview())
    };
    let reason = overview.as_ref().err().map(|error| format!("{error:#}"));
    Ok(Inspection { revision, supported: reason.is_none(), reason, overview: overview.ok() })
}

/// The parts of a model that are at hand without downloading its weights.
enum Preview {
    Whole(PathBuf),
    Config { folder: PathBuf, weights_bytes: Option<usize> },
    Gguf { parts: Vec<GgufHeader>, weights_bytes: usize },
}

impl Preview {
    fn overview(self) -> Result<Overview> {
        match self {
            Self::Whole(path) => Overview::of_checkpoint(&path),
            Self::Config { folder, weights_bytes } => Overview::of_config(&folder, weights_bytes),
            Self::Gguf { parts, weights_bytes } => Overview::of_gguf(parts, weights_bytes),
        }
    }
}

struct HubModel<'a> {
    snapshot: Snapshot<'a>,
    /// The GGUF file's path in the repository, if the model is such a file.
    gguf: Option<&'a str>,
}

impl<'a> HubModel<'a> {
    fn find(model: &'a str, reporter: &'a dyn Reporter) -> Result<Self> {
        let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
        let (repo, gguf) = id.match_indices('/').nth(1).map_or((id, None), |(at, _)| (&id[..at], Some(&id[at + 1..])));
        let is_id = repo.contains('/')
            && !repo.ends_with(".gguf")
            && gguf.is_none_or(|file| file.ends_with(".gguf"))
            && id.split('/').chain(revision.split('/')).all(is_plain_name);
        ensure!(is_id, "the model \"{model}\" is neither a folder, a file, nor a hub id such as owner/name");
        let (name, kind) = gguf.map_or((CONFIG_FILE, "folder"), |file| (file, "file"));
        let snapshot = Snapshot::find(repo, revision, name, reporter)
            .with_context(|| format!("the model {model} is no {kind} and is not cached"))?
            .with_context(|| format!("the model {model} is no {kind}, and the hub has no {name} for it"))?;
        Ok(Self { snapshot, gguf })
    }

    /// Fetches all of the model, and returns its path. An unsupported model is refused before its weights are fetched.
    fn fetch(&mut self) -> Result<PathBuf> {
        let folder = self.snapshot.folder();
        if let Some(file) = self.gguf {
            if let preview @ Preview::Gguf { .. } = self.preview_gguf(file)? {
                preview.overview()?;
            }
            gguf_part_names(file).iter().try_for_each(|part| self.snapshot.require(part))?;
            return Ok(folder.join(file));
        }
        let snapshot = &mut self.snapshot;
        snapshot.require(CONFIG_FILE)?;
        Overview::of_config(&folder, None)?;
        for file in [GENERATION_FILE].iter().chain(&TEXT_FILES) {
            snapshot.fetch_if_reachable(file)?;
        }
        let is_sharded =
            !folder.join(SINGLE_FILE).exists() && (folder.join(INDEX_FILE).exists() || !snapshot.fetch(SINGLE_FILE)?);
        if is_sharded {
            ensure!(snapshot.fetch(INDEX_FILE)?, "the hub has neither {SINGLE_FILE} nor {INDEX_FILE} for it");
            shard_names(&folder.join(INDEX_FILE))?.iter().try_for_each(|shard| snapshot.require(shard))?;
        }
        Ok(folder)
    }

    fn preview(&mut self) -> Result<Preview> {
        if let Some(file) = self.gguf {
            return self.preview_gguf(file);
        }
        let (folder, snapshot) = (self.snapshot.folder(), &mut self.snapshot);
        let index = folder.join(INDEX_FILE);
        snapshot.require(CONFIG_FILE)?;
        if folder.join(SINGLE_FILE).exists() {
            return Ok(Preview::Whole(folder));
        }
        if Overview::of_config(&folder, None).is_err() {
            return Ok(Preview::Config { folder, weights_bytes: None });
        }
        snapshot.fetch_if_reachable(INDEX_FILE)?;
        let weights_bytes = if index.exists() {
            if shard_names(&index)?.iter().all(|shard| folder.join(shard).exists()) {
                return Ok(Preview::Whole(folder));
            }
            indexed_bytes(&index)
        } else if snapshot.is_unreachable() {
            None
        } else {
            Some(snapshot.size(SINGLE_FILE)? as usize)
        };
        Ok(Preview::Config { folder, weights_bytes })
    }

    fn preview_gguf(&self, file: &str) -> Result<Preview> {
        let (folder, names) = (self.snapshot.folder(), gguf_part_names(file));
        if names.iter().all(|name| folder.join(name).exists()) {
            return Ok(Preview::Whole(folder.join(file)));
        }
        let (mut parts, mut weights_bytes) = (Vec::new(), 0usize);
        for name in &names {
            let (body, size) = self.snapshot.stream(name)?;
            parts.push(GgufHeader::read(BufReader::new(body)).with_context(|| name.clone())?);
            weights_bytes = weights_bytes.saturating_add(size as usize);
        }
        Ok(Preview::Gguf { parts, weights_bytes })
    }
}
