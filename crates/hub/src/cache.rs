//! One repository's folder in the Hugging Face cache, in the layout that other clients share.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub(crate) struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub fn new(root: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_hex(revision, 40) {
            return Some(revision.to_owned());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().to_owned();
        is_hex(&commit, 40).then_some(commit)
    }

    pub fn remember_commit(&self, revision: &str, commit: &str) -> Result<()> {
        create(&self.folder.join("refs").join(revision), |path| fs::write(path, commit))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    fn missing_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn is_known_missing(&self, commit: &str, file: &str) -> bool {
        self.missing_marker(commit, file).exists()
    }

    pub fn remember_missing(&self, commit: &str, file: &str) -> Result<()> {
        create(&self.missing_marker(commit, file), |path| fs::write(path, ""))
    }

    /// The names of all of a commit's files, if `hf download` has left its listing.
    pub fn listing(&self, commit: &str) -> Option<BTreeSet<String>> {
        let text = fs::read(self.folder.join("trees").join(format!("{commit}.json"))).ok()?;
        let tree: serde_json::Value = serde_json::from_slice(&text).ok()?;
        let files = tree["files"].as_object().filter(|_| tree["format_version"] == 1)?;
        Some(files.keys().cloned().collect())
    }

    /// This marker stands among the locks, where other clients take no notice of it.
    fn unexplained_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.locks.join("unexplained").join(commit).join(file)
    }

    /// Whether the hub once refused the file without saying that it is missing, so that it is worth asking again.
    pub fn was_unexplained(&self, commit: &str, file: &str) -> bool {
        self.unexplained_marker(commit, file).exists()
    }

    pub fn remember_unexplained(&self, commit: &str, file: &str) -> Result<()> {
        create(&self.unexplained_marker(commit, file), |path| fs::write(path, ""))
    }

    /// Takes the lock on a blob, waiting for any other process that is downloading it.
    pub fn lock(&self, etag: &str) -> Result<File> {
        create(&self.locks.join(format!("{etag}.lock")), |path| {
            let file = File::options().create(true).append(true).open(path)?;
            file.lock()?;
            Ok(file)
        })
    }

    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        create(&self.snapshot(commit).join(file), |path| {
            if path.exists() {
                return Ok(());
            }
            if path.is_symlink() {
                fs::remove_file(path)?;
            }
            #[cfg(unix)]
            return std::os::unix::fs::symlink(
                format!("{}blobs/{etag}", "../".repeat(file.split('/').count() + 1)),
                path,
            );
            #[cfg(not(unix))]
            return fs::hard_link(self.blob(etag), path);
        })
    }
}

/// Makes the folders above `path`, then calls `make`.
pub(crate) fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| make(path))
        .with_context(|| format!("cannot write {}", path.display()))
}
