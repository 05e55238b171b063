//! One revision of a model, and the files of it that are needed.

use std::io::BufReader;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::cache::RepoCache;
use super::client::{Client, RemoteFile, Unreachable};
use super::{Preview, Progress, download, settings};
use crate::checkpoint::gguf::{self, Header};
use crate::checkpoint::{self, CONFIG_FILE, GENERATION_FILE, INDEX_FILE, SINGLE_FILE};
use crate::text::TEXT_FILES;

/// Safe as one part of a path and of a URL.
fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

pub(super) struct Snapshot<'a> {
    cache: RepoCache,
    client: Client,
    pub commit: String,
    /// The file in the repository, if the model is one.
    gguf: Option<String>,
    progress: &'a mut dyn Progress,
    unreachable: bool,
}

impl<'a> Snapshot<'a> {
    pub fn find(model: &str, progress: &'a mut dyn Progress) -> Result<Self> {
        let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
        let (repo, gguf) = id.match_indices('/').nth(1).map_or((id, None), |(at, _)| (&id[..at], Some(&id[at + 1..])));
        let is_id = repo.contains('/')
            && !repo.ends_with(".gguf")
            && gguf.is_none_or(|file| file.ends_with(".gguf"))
            && id.split('/').chain(revision.split('/')).all(is_plain_name);
        ensure!(is_id, "the model \"{model}\" is neither a folder, a file, nor a hub id such as owner/name");

        let (cache, client) = (RepoCache::new(&settings::cache_folder()?, repo), Client::new(repo));
        let commit = match cache.commit(revision) {
            Some(commit) => commit,
            None => {
                let (name, kind) = gguf.map_or((CONFIG_FILE, "folder"), |file| (file, "file"));
                let file = client
                    .find(revision, name)
                    .with_context(|| format!("the model {model} is no {kind} and is not cached"))?;
                let file =
                    file.with_context(|| format!("the model {model} is no {kind}, and the hub has no {name} for it"))?;
                cache.remember_commit(revision, &file.commit)?;
                file.commit
            }
        };
        Ok(Self { cache, client, commit, gguf: gguf.map(str::to_owned), progress, unreachable: false })
    }

    fn path(&self, file: &str) -> PathBuf {
        self.cache.snapshot(&self.commit).join(file)
    }

    /// A model that we cannot run is refused before its weights are fetched.
    pub fn complete(&mut self) -> Result<PathBuf> {
        if let Some(file) = self.gguf.clone() {
            if let Preview::Gguf { header, .. } = self.preview()? {
                checkpoint::describe_gguf(&header)?;
            }
            gguf::part_names(&file).iter().try_for_each(|part| self.require(part))?;
            return Ok(self.path(&file));
        }
        let folder = self.cache.snapshot(&self.commit);
        self.require(CONFIG_FILE)?;
        checkpoint::describe_folder(&folder)?;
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

    pub fn preview(&mut self) -> Result<Preview> {
        if let Some(file) = &self.gguf {
            return self.preview_gguf(file);
        }
        let (folder, index) = (self.cache.snapshot(&self.commit), self.path(INDEX_FILE));
        self.require(CONFIG_FILE)?;
        if self.path(SINGLE_FILE).exists() {
            return Ok(Preview::Whole(folder));
        }
        if checkpoint::describe_folder(&folder).is_err() {
            return Ok(Preview::Config { folder, weights_bytes: None });
        }
        self.fetch_if_reachable(INDEX_FILE)?;
        let weights_bytes = if index.exists() {
            if checkpoint::shard_names(&index)?.iter().all(|shard| self.path(shard).exists()) {
                return Ok(Preview::Whole(folder));
            }
            checkpoint::indexed_bytes(&index)
        } else if self.unreachable {
            None
        } else {
            Some(self.remote(SINGLE_FILE)?.size as usize)
        };
        Ok(Preview::Config { folder, weights_bytes })
    }

    fn preview_gguf(&self, file: &str) -> Result<Preview> {
        let parts = gguf::part_names(file);
        if parts.iter().all(|part| self.path(part).exists()) {
            return Ok(Preview::Whole(self.path(file)));
        }
        let (mut headers, mut weights_bytes) = (Vec::new(), 0usize);
        for part in &parts {
            let remote = self.remote(part)?;
            let body = self.client.get(&remote, 0)?.0.into_reader();
            headers.push(Header::read(BufReader::new(body)).with_context(|| part.clone())?);
            weights_bytes = weights_bytes.saturating_add(remote.size as usize);
        }
        Ok(Preview::Gguf { header: gguf::join(headers)?, weights_bytes })
    }

    fn remote(&self, file: &str) -> Result<RemoteFile> {
        let remote = self.client.find(&self.commit, file).with_context(|| format!("{file} is not cached"))?;
        remote.with_context(|| format!("the hub has no {file} for it"))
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
