//! Helpers for files and folders that may come from someone else, and so cannot be trusted.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;

/// Replaces a file so that readers see the old contents or the new, never a part. A path that the user chose goes
/// through [`OutputFile`](crate::OutputFile) instead, so that the guard sees it.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    replace(path, |file| file.write_all(contents))
}

/// Replaces a file as [`write_atomically`] does, with a text that is never in memory as a whole.
pub(crate) fn print_atomically(path: &Path, text: &impl Display) -> Result<()> {
    replace(path, |file| {
        let mut buffered = BufWriter::new(file);
        write!(buffered, "{text}").and_then(|()| buffered.flush())
    })
}

fn replace(path: &Path, write: impl FnOnce(&mut AtomicWriteFile) -> io::Result<()>) -> Result<()> {
    let written = AtomicWriteFile::open(path).and_then(|mut file| write(&mut file).and_then(|()| file.commit()));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Lists the files at or under `start`, sorted. All paths are relative to `root`, and links count as files.
pub fn files_under(root: &Path, start: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut waiting) = (Vec::new(), vec![start.to_owned()]);
    while let Some(path) = waiting.pop() {
        match root.join(&path).symlink_metadata() {
            Ok(found) if found.is_dir() => {
                for entry in
                    fs::read_dir(root.join(&path)).with_context(|| format!("cannot read {}", path.display()))?
                {
                    waiting.push(path.join(entry?.file_name()));
                }
            }
            found => files.extend(found.ok().map(|_| path)),
        }
    }
    files.sort();
    Ok(files)
}

/// Opens a regular file in an untrusted folder. Anything else is refused, since a link could bring in one of the user's
/// own files, and a pipe could block for ever.
pub fn plain_file(path: &Path) -> Result<File> {
    ensure!(path.symlink_metadata()?.is_file(), "it is no plain file");
    Ok(File::open(path)?)
}

pub(crate) fn create_new(path: &Path) -> Result<File> {
    File::create_new(path).with_context(|| format!("cannot create {}", path.display()))
}
