//! An output file that appears only when it is complete. A kill leaves nothing behind.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::folder::replace;

pub(super) struct Staged {
    path: PathBuf,
    draft: BufWriter<File>,
}

/// A link, a pipe or a device such as `/dev/stdout` is written to, and never replaced.
fn is_special(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| !found.is_file())
}

fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether writing one would destroy the other. Neither need exist.
pub(super) fn is_same_file(first: &Path, second: &Path) -> bool {
    let resolve = |path: &Path| {
        let in_folder = || Some(parent(path).canonicalize().ok()?.join(path.file_name()?));
        path.canonicalize().ok().or_else(in_folder).or_else(|| std::path::absolute(path).ok())
    };
    first.metadata().map_or(true, |found| found.is_file()) && resolve(first) == resolve(second)
}

impl Staged {
    pub fn new(path: &Path) -> Result<Self> {
        let names_folder = path.is_dir() || path.as_os_str().to_string_lossy().ends_with(std::path::is_separator);
        ensure!(!names_folder, "{} is a folder, but the output is one file", path.display());
        let draft = if is_special(path) {
            tempfile::tempfile()
        } else {
            fs::create_dir_all(parent(path)).and_then(|()| tempfile::tempfile_in(parent(path)))
        };
        Ok(Self { draft: BufWriter::new(draft.with_context(|| failed(path))?), path: path.to_owned() })
    }

    pub fn write(&mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        write(&mut self.draft).with_context(|| failed(&self.path))
    }

    pub fn publish(mut self) -> Result<()> {
        self.draft.rewind().with_context(|| failed(&self.path))?;
        let mut draft = self.draft.get_ref();
        if !is_special(&self.path) {
            return replace(&self.path, draft);
        }
        // The shell has already opened what /dev/stdout leads to, perhaps for appending.
        let appends = self.path.starts_with("/dev");
        (File::options().create(true).write(true).append(appends).truncate(!appends).open(&self.path))
            .and_then(|mut file| io::copy(&mut draft, &mut file))
            .map(drop)
            .with_context(|| failed(&self.path))
    }
}

fn failed(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
