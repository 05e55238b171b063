//! Finds a model's folder, downloading it from the Hugging Face hub into the standard cache.
//!
//! A cached revision is used without asking the hub, so a model never changes between two runs.

mod cache;
mod client;
mod download;
mod settings;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::checkpoint::{self, CONFIG_FILE, GENERATION_FILE, INDEX_FILE, SINGLE_FILE};
use crate::text::TEXT_FILES;
use cache::RepoCache;
use client::{Client, Unreachable};
pub use settings::user_cache;

/// Is told how downloads go.
pub trait Progress {
    fn download_begins(&mut self, file: &str, total_bytes: u64);
    fn download_reaches(&mut self, bytes: u64);
    fn download_ends(&mut self);
    fn note(&mut self, message: &str);
}

#[derive(Debug)]
pub struct Located {
    pub folder: PathBuf,
    /// The commit, for a model from the hub.
    pub revision: Option<String>,
}

/// `model` is a folder, or a hub id with an optional `@revision`.
pub fn locate(model: &str, progress: &mut dyn Progress) -> Result<Located> {
    let path = Path::new(model);
    if path.is_dir() {
        return Ok(Located { folder: path.to_owned(), revision: None });
    }
    ensure!(!path.exists(), "{model} is a file, but a model is a folder with {CONFIG_FILE} and safetensors weights");
    let (repo, revision) = model.split_once('@').unwrap_or((model, "main"));
    let is_id = repo.split('/').count() == 2 && repo.split('/').chain(revision.split('/')).all(is_plain_name);
    ensure!(is_id, "the model \"{model}\" is neither a folder nor a hub id such as owner/name");

    let cache = RepoCache::new(&settings::cache_folder()?, repo);
    let client = Client::new(repo);
    let commit = match cache.commit(revision) {
        Some(commit) => commit,
        None => {
            let file = client
                .find(revision, CONFIG_FILE)
                .with_context(|| format!("the model {model} is no folder and is not cached"))?;
            let file = file
                .with_context(|| format!("the model {model} is no folder, and the hub has no {CONFIG_FILE} for it"))?;
            cache.remember_commit(revision, &file.commit)?;
            file.commit
        }
    };
    let mut snapshot = Snapshot { cache, client, commit, progress, unreachable: false };
    let folder = snapshot.complete().with_context(|| format!("the model {model}"))?;
    Ok(Located { folder, revision: Some(snapshot.commit) })
}

/// Safe as one part of a path and of a URL.
fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

struct Snapshot<'a> {
    cache: RepoCache,
    client: Client,
    commit: String,
    progress: &'a mut dyn Progress,
    unreachable: bool,
}

impl Snapshot<'_> {
    fn complete(&mut self) -> Result<PathBuf> {
        let folder = self.cache.snapshot(&self.commit);
        self.require(CONFIG_FILE)?;
        // Refuse a model that we cannot run before fetching its weights.
        checkpoint::check_config(&folder)?;
        for file in [GENERATION_FILE].iter().chain(&TEXT_FILES) {
            self.fetch_if_reachable(file)?;
        }
        let sharded =
            !folder.join(SINGLE_FILE).exists() && (folder.join(INDEX_FILE).exists() || !self.fetch(SINGLE_FILE)?);
        if sharded {
            ensure!(self.fetch(INDEX_FILE)?, "the hub has neither {SINGLE_FILE} nor {INDEX_FILE} for it");
            for shard in checkpoint::shard_names(&folder.join(INDEX_FILE))? {
                self.require(&shard)?;
            }
        }
        Ok(folder)
    }

    fn require(&mut self, file: &str) -> Result<()> {
        if !self.fetch(file)? {
            bail!("the hub has no {file} for it");
        }
        Ok(())
    }

    /// A cache that another program filled does not say which optional files the hub lacks.
    fn fetch_if_reachable(&mut self, file: &str) -> Result<()> {
        if self.unreachable {
            return Ok(());
        }
        match self.fetch(file) {
            Err(error) if error.is::<Unreachable>() => {
                self.unreachable = true;
                if !settings::offline() {
                    self.progress.note("the hub cannot be reached, so only cached files are used");
                }
                Ok(())
            }
            other => other.map(drop),
        }
    }

    /// Whether the revision has the file, which is then in the snapshot.
    fn fetch(&mut self, file: &str) -> Result<bool> {
        if self.cache.snapshot(&self.commit).join(file).exists() {
            return Ok(true);
        }
        if self.cache.is_known_missing(&self.commit, file) {
            return Ok(false);
        }
        let Some(remote) = self.client.find(&self.commit, file).with_context(|| format!("{file} is not cached"))?
        else {
            self.cache.remember_missing(&self.commit, file);
            return Ok(false);
        };
        let _lock = self.cache.lock(&remote.etag)?;
        let blob = self.cache.blob(&remote.etag);
        if !blob.exists() {
            self.progress.download_begins(file, remote.size);
            let outcome = download::download(&self.client, &remote, &blob, self.progress);
            self.progress.download_ends();
            outcome.with_context(|| format!("cannot download {file}"))?;
        }
        self.cache.link(&self.commit, file, &remote.etag)?;
        Ok(true)
    }
}
