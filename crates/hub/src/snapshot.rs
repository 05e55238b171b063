//! One revision of a repository, whose files are fetched as they are needed.

use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use kengine_base::{Reporter, Unit};

use crate::cache::RepoCache;
use crate::client::{Client, RemoteFile, Unreachable};
use crate::{download, settings};

/// Whether a name is safe as one part of a path and of a URL.
pub fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

pub struct Snapshot<'a> {
    cache: RepoCache,
    client: Client,
    pub commit: String,
    reporter: &'a dyn Reporter,
    unreachable: bool,
}

impl<'a> Snapshot<'a> {
    /// Resolves a revision by the cache, or else by asking the hub for `file`. Returns `None` if the hub lacks that
    /// file.
    /// Each part of `repo` and of `revision` must be [a plain name](is_plain_name).
    pub fn find(repo: &str, revision: &str, file: &str, reporter: &'a dyn Reporter) -> Result<Option<Self>> {
        let (cache, client) = (RepoCache::new(&settings::cache_folder()?, repo), Client::new(repo));
        let commit = match cache.commit(revision) {
            Some(commit) => commit,
            None => {
                let Some(found) = client.find(revision, file)? else { return Ok(None) };
                cache.remember_commit(revision, &found.commit)?;
                found.commit
            }
        };
        Ok(Some(Self { cache, client, commit, reporter, unreachable: false }))
    }

    /// The folder that holds the files that have been fetched.
    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// Whether [`Snapshot::fetch_if_reachable`] has found that the hub cannot be reached.
    pub fn is_unreachable(&self) -> bool {
        self.unreachable
    }

    pub fn size(&self, file: &str) -> Result<u64> {
        Ok(self.remote(file)?.size)
    }

    /// Opens a file on the hub without caching it, for a caller that needs only its beginning. Also returns its size.
    pub fn stream(&self, file: &str) -> Result<(impl Read + use<>, u64)> {
        let remote = self.remote(file)?;
        Ok((self.client.get(&remote, 0)?.0.into_reader(), remote.size))
    }

    fn remote(&self, file: &str) -> Result<RemoteFile> {
        let remote = self.client.find(&self.commit, file).with_context(|| format!("{file} is not cached"))?;
        remote.with_context(|| format!("the hub has no {file} for it"))
    }

    pub fn require(&mut self, file: &str) -> Result<()> {
        if !self.fetch(file)? {
            bail!("the hub has no {file} for it");
        }
        Ok(())
    }

    /// Fetches an optional file, and does without it if the hub cannot be reached. A cache that another program filled
    /// does not record which optional files the hub lacks, and must still work offline.
    pub fn fetch_if_reachable(&mut self, file: &str) -> Result<()> {
        if self.unreachable {
            return Ok(());
        }
        match self.fetch(file) {
            Err(error) if error.is::<Unreachable>() => {
                self.unreachable = true;
                if !settings::offline() {
                    self.reporter.note("the hub cannot be reached, so only cached files are used");
                }
                Ok(())
            }
            other => other.map(drop),
        }
    }

    /// Puts a file in the snapshot, downloading it if necessary. Returns false if the revision has no such file.
    pub fn fetch(&mut self, file: &str) -> Result<bool> {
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
            self.reporter.task_begins(&format!("Downloading {file}"), Unit::Bytes, 0, remote.size);
            let outcome = download::download(&self.client, &remote, &blob, self.reporter);
            self.reporter.task_ends();
            outcome.with_context(|| format!("cannot download {file}"))?;
        }
        self.cache.link(&self.commit, file, &remote.etag)?;
        Ok(true)
    }
}
