//! The one check that a job writes over nothing that it reads, and that no two of its outputs are one file.
//!
//! A job tells its guard each path as it learns of it, and opens no output until it has told all that it reads.
//! Paths are compared by what they lead to, so a link or another spelling does not get past the guard.

use std::cell::RefCell;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use kengine_base::ErrorKind;
use kengine_base::setting::OUT;

use crate::names::{RECORD_FILE, RECORDING_ENTRIES};
use crate::stored_run::Remains;

/// The longest chain of symbolic links that is followed, which is also Linux's limit.
const MAX_LINKS: usize = 40;

#[derive(Default)]
pub struct Guard {
    read: RefCell<Vec<Claim>>,
    written: RefCell<Vec<Claim>>,
}

struct Claim {
    /// What the path is to the job, such as "model".
    role: &'static str,
    /// The path as the user gave it.
    path: PathBuf,
    /// The run folder of which the path is an entry, if it is one.
    folder: Option<PathBuf>,
    /// Where the directory entry itself lies. This differs from `target` if the entry is a link.
    place: PathBuf,
    target: PathBuf,
    /// The device and inode, if the file exists and the system has them.
    identity: Option<(u64, u64)>,
}

impl Guard {
    /// Protects a file, or all that a folder holds.
    pub fn reads(&self, role: &'static str, path: &Path) -> Result<()> {
        let Some(read) = Claim::new(role, path, None) else { return Ok(()) };
        self.written.borrow().iter().try_for_each(|written| written.spares(&read))?;
        self.read.borrow_mut().push(read);
        Ok(())
    }

    /// Protects the file that a shell may have connected to stdin.
    pub fn reads_stdin(&self, role: &'static str) -> Result<()> {
        self.reads(role, Path::new("/dev/stdin"))
    }

    /// Protects the files of an earlier run, but not the user's other files beside them. `path` is the run's folder or
    /// its record, or the one file of another engine's run.
    pub fn reads_run(&self, role: &'static str, path: &Path) -> Result<()> {
        let folder = if path.ends_with(RECORD_FILE) { &path.with_file_name(".") } else { path };
        if !folder.is_dir() {
            return self.reads(role, path);
        }
        let listed = Remains::of(folder).entries();
        let entries = RECORDING_ENTRIES.into_iter().chain(listed.iter().map(String::as_str));
        entries.map(|name| folder.join(name)).filter(|path| path.exists()).try_for_each(|path| self.reads(role, &path))
    }

    pub(crate) fn writes_file(&self, role: &'static str, path: &Path) -> Result<()> {
        self.writes(Claim::new(role, path, None))
    }

    /// Claims an entry of a run folder, with all that lies under it.
    pub(crate) fn writes_entry(&self, folder: &Path, name: &str) -> Result<()> {
        self.writes(Claim::new("run's own files", &folder.join(name), Some(folder)))
    }

    fn writes(&self, claim: Option<Claim>) -> Result<()> {
        let Some(claim) = claim else { return Ok(()) };
        self.read.borrow().iter().try_for_each(|read| claim.spares(read))?;
        let mut written = self.written.borrow_mut();
        let collides = |other: &&Claim| other.role != claim.role && (claim.holds(other) || other.holds(&claim));
        if let Some(other) = written.iter().find(collides) {
            let (file, entry) = if claim.folder.is_some() { (other, &claim) } else { (&claim, other) };
            let path = file.path.display();
            return Err(ErrorKind::Output.error(match entry.folder {
                Some(_) => format!("{path} is the {}, and cannot also be one of the {}", file.role, entry.role),
                None => format!("{path} is both the {} and the {}", other.role, claim.role),
            }));
        }
        written.push(claim);
        Ok(())
    }
}

impl Claim {
    /// Returns `None` for a pipe or a device, which has no contents to lose and so needs no claim.
    fn new(role: &'static str, path: &Path, folder: Option<&Path>) -> Option<Self> {
        let target = resolve(path);
        let found = path.metadata().or_else(|_| target.metadata()).ok();
        if found.as_ref().is_some_and(|found| !found.is_file() && !found.is_dir()) {
            return None;
        }
        let place = path.file_name().map_or(target.clone(), |name| resolve(&path.with_file_name(".")).join(name));
        let (path, folder) = (path.to_owned(), folder.map(Path::to_owned));
        Some(Self { role, path, folder, place, target, identity: found.as_ref().and_then(identity) })
    }

    fn is_same(&self, other: &Self) -> bool {
        self.target == other.target || self.identity.is_some_and(|identity| Some(identity) == other.identity)
    }

    /// Whether `other` is this path, or lies under it.
    fn holds(&self, other: &Self) -> bool {
        self.is_same(other) || other.target.starts_with(&self.target) || other.place.starts_with(&self.place)
    }

    /// Fails if writing this path would destroy what `read` protects. Adding a new file to a folder that the job reads
    /// is allowed.
    fn spares(&self, read: &Self) -> Result<()> {
        let destroys = self.holds(read) || (read.holds(self) && self.target.exists());
        if !destroys {
            return Ok(());
        }
        let (ours, theirs, role) = (self.path.display(), read.path.display(), read.role);
        Err(ErrorKind::Output.error(match &self.folder {
            Some(out) => {
                let is_home = read.place.parent() == Some(&resolve(out));
                let why = if is_home { format!("it is the folder of the {role}, so ") } else { String::new() };
                format!(
                    "writing to {} would destroy {theirs}, which this job reads: {why}choose another {OUT}",
                    out.display()
                )
            }
            None if self.is_same(read) => {
                format!(
                    "{ours} is both the {role} and the {}: writing it would destroy a file that this job reads",
                    self.role
                )
            }
            None => format!("writing {ours} would destroy a part of {theirs}, which this job reads"),
        }))
    }
}

#[cfg(unix)]
pub(crate) fn identity(file: &std::fs::Metadata) -> Option<(u64, u64)> {
    use std::os::unix::fs::MetadataExt;
    Some((file.dev(), file.ino()))
}

#[cfg(not(unix))]
pub(crate) fn identity(_: &std::fs::Metadata) -> Option<(u64, u64)> {
    None
}

/// Returns the path without links or dots that `path` leads to, or would lead to once its missing parts were created.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    fn follow(path: &Path, links_left: &mut usize) -> PathBuf {
        let mut resolved = PathBuf::new();
        for part in path.components() {
            if part == Component::ParentDir {
                resolved.pop();
                continue;
            }
            resolved.push(part);
            if *links_left > 0
                && let Ok(target) = resolved.read_link()
            {
                *links_left -= 1;
                resolved = follow(&resolved.with_file_name(target), links_left);
            }
        }
        resolved
    }
    let mut links_left = MAX_LINKS;
    path.canonicalize().unwrap_or_else(|_| follow(&std::path::absolute(path).unwrap_or(path.into()), &mut links_left))
}
