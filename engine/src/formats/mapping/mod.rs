//! Memory-mapped weight files, and the check that nobody has written to them since they were opened.

#![allow(unsafe_code)]

#[cfg(all(unix, not(miri)))]
mod bus_errors;

use std::fs::{File, Metadata};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use kengine_base::ErrorKind;
use memmap2::Mmap;

/// The sample of a file has this many pieces, evenly spread.
const SAMPLE_PIECES: usize = 64;
const PIECE_BYTES: usize = 64;

#[derive(Debug)]
pub(super) struct Mapping {
    /// This field comes before `bytes`, so that the watch ends before the addresses are given back.
    bus_errors: bus_errors::Watch,
    bytes: Mmap,
    /// The path as the user knows it, for messages.
    path: PathBuf,
    /// The open file is what is checked, since its path may come to name another file, or none.
    file: File,
    opened: Metadata,
    /// The contents at a few places, which give away a writer that puts the modification time back.
    sample: Vec<u8>,
}

impl Mapping {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let failed = || format!("cannot open {}", path.display());
        allow_many_open_files();
        let file = File::open(path).with_context(failed)?;
        let opened = file.metadata().with_context(failed)?;
        // SAFETY: the mapping is read-only, and any bytes are valid weights. Another process may still write to the
        // file, so no result is trusted until `WeightFiles::check` has found that none did.
        let bytes = unsafe { Mmap::map(&file) }.with_context(|| format!("cannot map {}", path.display()))?;
        let bus_errors = bus_errors::Watch::new(&bytes);
        let sample = sample(&bytes).copied().collect();
        Ok(Arc::new(Self { bus_errors, bytes, path: path.to_owned(), file, opened, sample }))
    }

    /// Says what has happened to the file since it was opened, if that may have changed what is read from it.
    fn damage(&self) -> Option<&'static str> {
        let now = self.file.metadata().ok();
        let stamp = |file: &Metadata| (file.len(), file.modified().ok());
        // A rename, a link or a new owner moves the change time too, so that time only says when to look at the sample.
        let has_other_sample =
            |now: &Metadata| change_time(now) != change_time(&self.opened) && !sample(&self.bytes).eq(&self.sample);
        if now.as_ref().is_some_and(|now| now.len() < self.opened.len()) {
            Some("was truncated")
        } else if now.is_some_and(|now| stamp(&now) != stamp(&self.opened) || has_other_sample(&now)) {
            Some("was changed")
        } else if self.bus_errors.has_fired() {
            Some("was truncated, or its disk failed,")
        } else {
            None
        }
    }
}

impl Deref for Mapping {
    type Target = Mmap;

    fn deref(&self) -> &Mmap {
        &self.bytes
    }
}

fn sample(bytes: &[u8]) -> impl Iterator<Item = &u8> {
    bytes.rchunks(bytes.len().div_ceil(SAMPLE_PIECES).max(1)).flat_map(|stretch| stretch.iter().rev().take(PIECE_BYTES))
}

#[cfg(unix)]
fn change_time(file: &Metadata) -> (i64, i64) {
    use std::os::unix::fs::MetadataExt;
    (file.ctime(), file.ctime_nsec())
}

#[cfg(not(unix))]
fn change_time(_: &Metadata) -> (i64, i64) {
    (0, 0)
}

/// Every shard stays open, and a checkpoint can have more than the usual soft limit of 256 or 1024 files.
fn allow_many_open_files() {
    #[cfg(all(unix, not(miri)))]
    // SAFETY: both calls get a pointer to a live `rlimit`. If either fails, the limit stays as it was.
    unsafe {
        /// macOS refuses a higher soft limit.
        const WANTED: libc::rlim_t = 10240;
        let mut limit = libc::rlimit { rlim_cur: WANTED, rlim_max: WANTED };
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        if limit.rlim_cur < WANTED {
            limit.rlim_cur = WANTED.min(limit.rlim_max);
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}

/// The mapped files of a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct WeightFiles(pub(super) Vec<Arc<Mapping>>);

impl WeightFiles {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|mapping| mapping.path.as_path())
    }

    /// When each file had last been written, at the time that it was opened.
    pub fn modified(&self) -> Vec<Option<SystemTime>> {
        self.0.iter().map(|mapping| mapping.opened.modified().ok()).collect()
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    /// Fails if what has been read from the files may not be what they held when they were opened.
    pub fn check(&self) -> Result<()> {
        for mapping in &self.0 {
            if let Some(damage) = mapping.damage() {
                let path = mapping.path.display();
                return Err(ErrorKind::Model.error(format!("{path} {damage} while its weights were in use")));
            }
        }
        Ok(())
    }
}

/// A stub for Miri and for Windows, which refuses to truncate a file that is mapped.
#[cfg(not(all(unix, not(miri))))]
mod bus_errors {
    #[derive(Debug)]
    pub(super) struct Watch;

    impl Watch {
        pub fn new(_: &[u8]) -> Self {
            Self
        }

        pub fn has_fired(&self) -> bool {
            false
        }
    }
}
