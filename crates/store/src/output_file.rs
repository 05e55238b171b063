//! An output that is one file, at a path that the user chose. It appears only when it is complete.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use atomic_write_file::AtomicWriteFile;
use kengine_base::setting::FORCE;
use kengine_base::{Classify, ErrorKind, cache_folder, sha256};

use crate::Guard;
use crate::guard::{identity, resolve};

pub struct OutputFile {
    /// The path as the user gave it.
    path: PathBuf,
    /// The file that will be replaced. It is `None` for a pipe or a device, which is written to instead.
    target: Option<PathBuf>,
    /// The state of the target file when it was claimed, by which `publish` detects another writer.
    found: Option<Version>,
    draft: Option<Draft>,
    _lock: Option<Lock>,
}

#[derive(PartialEq)]
struct Version {
    identity: Option<(u64, u64)>,
    length: u64,
    modified: Option<SystemTime>,
}

impl Version {
    fn at(path: &Path) -> Option<Self> {
        let found = path.metadata().ok()?;
        Some(Self { identity: identity(&found), length: found.len(), modified: found.modified().ok() })
    }
}

/// The contents that are not published yet. Neither kind of draft has a file name on Linux, so a killed process leaves
/// nothing behind.
enum Draft {
    Replacement(BufWriter<AtomicWriteFile>),
    Spooled(BufWriter<File>),
}

impl OutputFile {
    /// Reserves `path` for this job, and changes nothing there yet. `role` says what the file is, such as "output".
    /// A file that is not empty is refused unless `may_replace` passes it.
    pub fn claim(
        guard: &Guard,
        role: &'static str,
        path: &Path,
        may_replace: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<Self> {
        let claim = || {
            let resolved = resolve(path);
            let names_folder =
                resolved.is_dir() || path.as_os_str().to_string_lossy().ends_with(std::path::is_separator);
            ensure!(!names_folder, "{} is a folder, but the {role} is one file", path.display());
            guard.writes_file(role, path)?;
            // The shell has already opened what /dev/stdout leads to, perhaps for appending.
            let is_stream = path.metadata().is_ok_and(|found| !found.is_file())
                || ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(|special| path.starts_with(special));
            let lock = if is_stream { None } else { Lock::take(&resolved, path)? };
            let found = Version::at(&resolved);
            if resolved.is_file() && found.as_ref().is_some_and(|found| found.length > 0) {
                may_replace(&resolved)?;
            }
            Ok(Self {
                path: path.to_owned(),
                target: (!is_stream).then_some(resolved),
                found,
                draft: None,
                _lock: lock,
            })
        };
        claim().classify(ErrorKind::Output)
    }

    /// Claims a path at which an earlier file is replaced only with `force`.
    pub fn claim_new(guard: &Guard, role: &'static str, path: &Path, force: bool) -> Result<Self> {
        Self::claim(guard, role, path, |_| {
            ensure!(
                force,
                "{} exists, and may hold earlier results: remove it, or add {FORCE} to replace it",
                path.display()
            );
            Ok(())
        })
    }

    /// Adds to the draft. The first call creates the file's folder, and so shows whether the file can be written.
    pub fn write(&mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let written = self.take_draft().and_then(|draft| match self.draft.insert(draft) {
            Draft::Replacement(file) => write(file),
            Draft::Spooled(file) => write(file),
        });
        self.explain(written)
    }

    pub fn publish(mut self) -> Result<()> {
        // The target is checked again, since the lock does not keep out other users or machines.
        if self.target.as_deref().is_some_and(|target| Version::at(target) != self.found) {
            let path = self.path.display();
            return Err(ErrorKind::Output
                .error(format!("another program wrote {path} while this job ran, so it was left as it is")));
        }
        let published = self.take_draft().and_then(|draft| match draft {
            Draft::Replacement(file) => file.into_inner().map_err(|error| error.into_error())?.commit(),
            Draft::Spooled(mut file) => {
                file.rewind()?;
                io::copy(file.get_mut(), &mut File::options().append(true).open(&self.path)?).map(drop)
            }
        });
        self.explain(published)
    }

    pub fn publish_bytes(mut self, contents: &[u8]) -> Result<()> {
        self.write(|file| file.write_all(contents))?;
        self.publish()
    }

    fn take_draft(&mut self) -> io::Result<Draft> {
        Ok(match (self.draft.take(), &self.target) {
            (Some(draft), _) => draft,
            (None, None) => Draft::Spooled(BufWriter::new(tempfile::tempfile()?)),
            (None, Some(target)) => {
                fs::create_dir_all(target.with_file_name(""))?;
                Draft::Replacement(BufWriter::new(AtomicWriteFile::open(target)?))
            }
        })
    }

    fn explain(&self, outcome: io::Result<()>) -> Result<()> {
        outcome.with_context(|| format!("cannot write {}", self.path.display())).classify(ErrorKind::Output)
    }
}

/// A lock on a file that may not exist yet. The lock file lies in kengine's cache, so that a killed process leaves none
/// among the user's files.
struct Lock {
    path: PathBuf,
    _file: File,
}

impl Lock {
    /// Takes the lock, or returns `None` where no lock can be made. [`OutputFile::publish`] then still detects a second
    /// writer, though only at the end of the job.
    fn take(target: &Path, shown: &Path) -> Result<Option<Self>> {
        let Some(folder) = cache_folder("locks") else { return Ok(None) };
        let path = folder.join(sha256(target.as_os_str().as_encoded_bytes()));
        let Ok(file) = fs::create_dir_all(folder).and_then(|()| File::create(&path)) else { return Ok(None) };
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { path, _file: file })),
            Err(TryLockError::WouldBlock) => bail!("another kengine is writing to {}", shown.display()),
            Err(TryLockError::Error(_)) => Ok(None),
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // A failure is ignored, since a leftover lock file is empty and blocks nobody.
        let _ = fs::remove_file(&self.path);
    }
}
