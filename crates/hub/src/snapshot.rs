//! One revision of a repository, whose files are fetched as they are needed.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::{Reporter, Unit};

use crate::cache::RepoCache;
use crate::client::{Client, Lookup, RemoteFile};
use crate::{download, settings};

/// The hub serves a larger file only through its Xet protocol.
const MAX_HTTP_BYTES: u64 = 50_000_000_000;

/// Whether a name is safe as one part of a path and of a URL.
pub fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

pub struct Snapshot<'a> {
    cache: RepoCache,
    client: Client<'a>,
    pub commit: String,
    /// The names of all the revision's files, if the cache has them.
    listing: Option<BTreeSet<String>>,
    reporter: &'a dyn Reporter,
}

impl<'a> Snapshot<'a> {
    /// Resolves a revision by the cache, or else by asking the hub for `file`. Returns `None` if the hub lacks that
    /// file. Each part of `repo` and of `revision` must be [a plain name](is_plain_name).
    pub fn find(repo: &str, revision: &str, file: &str, reporter: &'a dyn Reporter) -> Result<Option<Self>> {
        let (cache, client) = (RepoCache::new(&settings::cache_folder()?, repo), Client::new(repo, reporter));
        let commit = match cache.commit(revision) {
            Some(commit) => commit,
            None => {
                let Lookup::Found(found) = client.find(revision, file)? else { return Ok(None) };
                cache.remember_commit(revision, &found.commit)?;
                found.commit
            }
        };
        Ok(Some(Self { listing: cache.listing(&commit), cache, client, commit, reporter }))
    }

    /// The folder that holds the files that have been fetched.
    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    pub fn has(&self, file: &str) -> bool {
        self.folder().join(file).exists()
    }

    /// Whether the cache gives a reason to think that the hub has this file, which the snapshot lacks.
    pub fn expects(&self, file: &str) -> bool {
        match &self.listing {
            Some(listing) => listing.contains(file),
            None => self.cache.was_unexplained(&self.commit, file),
        }
    }

    /// Whether the snapshot lacks this file although the hub has never said that the revision has none.
    pub fn is_in_doubt(&self, file: &str) -> bool {
        !self.has(file) && !self.is_missing(file)
    }

    fn is_missing(&self, file: &str) -> bool {
        match &self.listing {
            Some(listing) => !listing.contains(file),
            None => self.cache.is_known_missing(&self.commit, file),
        }
    }

    /// Returns a file's size on the hub, or `None` if the revision has no such file.
    pub fn size(&self, file: &str) -> Result<Option<u64>> {
        Ok(self.look_up(file)?.map(|remote| remote.size))
    }

    /// Opens a file on the hub without caching it, for a caller that needs only its beginning. Also returns its size.
    pub fn stream(&self, file: &str) -> Result<(impl Read + use<>, u64)> {
        let remote = self.required(file)?;
        let opened = self.client.get(&remote, 0).and_then(|response| self.client.body(response));
        let (body, _) = opened.or_else(|error| self.check_size(file, &remote).and(Err(error)))?;
        Ok((body.into_reader(), remote.size))
    }

    /// Puts files in the snapshot. None is downloaded unless all of them can be.
    pub fn require(&self, files: &[impl AsRef<str>]) -> Result<()> {
        let mut remotes = Vec::new();
        for file in files.iter().map(AsRef::as_ref).filter(|file| !self.has(file)) {
            let remote = self.required(file)?;
            self.check_size(file, &remote)?;
            remotes.push((file, remote));
        }
        remotes.iter().try_for_each(|(file, remote)| self.download(file, remote))
    }

    /// Puts a file in the snapshot, downloading it if necessary. Returns false if the revision has no such file.
    pub fn fetch(&self, file: &str) -> Result<bool> {
        if self.has(file) {
            return Ok(true);
        }
        let Some(remote) = self.look_up(file)? else { return Ok(false) };
        self.download(file, &remote).map(|()| true)
    }

    /// Fetches those of `files` that the revision has, for a job that can do without them. If the hub does not answer,
    /// the user is warned, and the result is false.
    pub fn fetch_if_possible(&self, files: &[impl AsRef<str>]) -> bool {
        for file in files.iter().map(AsRef::as_ref) {
            if let Err(error) = self.fetch(file) {
                if !settings::offline() || self.listing.is_some() {
                    self.reporter.note(&format!("warning: only cached files are used, since {error:#}"));
                }
                return false;
            }
        }
        true
    }

    fn look_up(&self, file: &str) -> Result<Option<RemoteFile>> {
        if self.is_missing(file) {
            return Ok(None);
        }
        // In a read-only cache an answer cannot be remembered, which only means asking the hub again next time.
        let _ = match self.client.find(&self.commit, file).with_context(|| format!("{file} is not cached"))? {
            Lookup::Found(remote) => return Ok(Some(remote)),
            Lookup::Missing => self.cache.remember_missing(&self.commit, file),
            Lookup::Unexplained if self.listing.is_some() => bail!("the hub lists {file}, but answers 404 for it"),
            Lookup::Unexplained => self.cache.remember_unexplained(&self.commit, file),
        };
        Ok(None)
    }

    fn required(&self, file: &str) -> Result<RemoteFile> {
        self.look_up(file)?.with_context(|| format!("the hub has no {file} for it"))
    }

    fn check_size(&self, file: &str, remote: &RemoteFile) -> Result<()> {
        ensure!(
            remote.size <= MAX_HTTP_BYTES || self.cache.blob(&remote.etag).exists(),
            "{file} has {:.1} GB, which is too large for the hub's plain HTTP (50 GB). Fetch it with \
             `pip install huggingface_hub hf_xet` and `hf download {} {file} --revision {}`, and kengine will find it",
            remote.size as f64 / 1e9,
            self.client.repo,
            self.commit
        );
        Ok(())
    }

    fn download(&self, file: &str, remote: &RemoteFile) -> Result<()> {
        let _lock = self.cache.lock(&remote.etag)?;
        let blob = self.cache.blob(&remote.etag);
        if !blob.exists() {
            self.reporter.task_begins(&format!("Downloading {file}"), Unit::Bytes, 0, remote.size);
            let outcome = download::download(&self.client, remote, &blob, self.reporter);
            self.reporter.task_ends();
            outcome.with_context(|| format!("cannot download {file}"))?;
        }
        self.cache.link(&self.commit, file, &remote.etag)
    }
}
