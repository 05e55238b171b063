//! The run folder: who may write where, and `run.json`, which explains the rest.

mod earlier;
mod probe_outputs;
mod tensors;

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kengine_host::ColumnKind;
use serde_json::{Value as Json, json};

pub(crate) use earlier::{earlier_entries, findings, listed_entries, read_finished, read_record, table_format};
pub(crate) use probe_outputs::{LOG_FILE, ProbeFolders};

use crate::report::{self, REPORT_FILE};
use crate::table::{Table, specs};
use crate::{Destination, Format};

pub(crate) const RECORD_FILE: &str = "run.json";
/// Of `run.json` and of everything that it lists.
const FORMAT_VERSION: u32 = 1;
const DEFAULT_PARENT: &str = "kengine-runs";
/// The folder in which a job keeps what it needs to resume. It goes when the job has finished.
pub(crate) const PROGRESS: &str = "progress";

impl Destination {
    /// Fails if the job could not write `entries` there. It changes nothing.
    pub(crate) fn check(&self, entries: &[String]) -> Result<()> {
        let Some(out) = self.out.as_deref().filter(|out| out.symlink_metadata().is_ok()) else { return Ok(()) };
        ensure!(out.is_dir(), "--out {} is not a folder", out.display());
        let (earlier, entries) = (earlier_entries(out), with_report(entries));
        for name in entries.iter().chain(&earlier).map(String::as_str).chain([RECORD_FILE]) {
            let doomed = out.canonicalize()?.join(name);
            if let Some(input) =
                self.inputs.iter().find(|input| input.canonicalize().is_ok_and(|path| path.starts_with(&doomed)))
            {
                bail!(
                    "writing to {} would destroy {}, which this job reads: choose another --out",
                    out.display(),
                    input.display()
                );
            }
        }
        for name in entries.iter().map(String::as_str).chain([RECORD_FILE]) {
            let Ok(found) = out.join(name).symlink_metadata() else { continue };
            if earlier.iter().any(|entry| entry == name) || (name == RECORD_FILE && !earlier.is_empty()) {
                ensure!(self.force, "{} holds earlier results ({name}): add --force to replace them", out.display());
            } else if found.is_dir() || !self.force {
                let advice = if found.is_dir() { "move it" } else { "add --force to replace it" };
                bail!(
                    "{} is in the way, and no earlier run wrote it: {advice}, or choose another --out",
                    out.join(name).display()
                );
            }
        }
        Ok(())
    }
}

pub(crate) struct RunFolder {
    path: PathBuf,
    format: Format,
    record: Json,
    /// Keeps a second run out. `None` where the file system cannot lock.
    _lock: Option<File>,
}

impl RunFolder {
    /// Clears the way for `entries`, which are all that the job will write at the top level, and
    /// marks the run as unfinished. The fields of `facts` go into `run.json`.
    pub fn create(destination: &Destination, job: &str, entries: &[String], facts: &[Json]) -> Result<Self> {
        Self::open(destination, job, entries, facts, &[RECORD_FILE])
    }

    /// Takes over an unfinished run with the same `fingerprint` if there is one, and says so. Of what
    /// that run wrote, only [`PROGRESS`] is kept.
    pub fn resume_or_create(
        destination: &Destination,
        job: &str,
        entries: &[String],
        facts: &[Json],
        fingerprint: &str,
    ) -> Result<(Self, bool)> {
        let facts = [facts, &[json!({"fingerprint": fingerprint})]].concat();
        if let Some(out) = destination.unfinished(fingerprint) {
            let destination = Destination { out: Some(out), force: true, ..destination.clone() };
            return Ok((Self::open(&destination, job, entries, &facts, &[RECORD_FILE, PROGRESS])?, true));
        }
        if let Some(out) = destination.out.as_deref().filter(|_| destination.may_resume() && !destination.force) {
            bail!(
                "{} holds an unfinished {job} of another model, input or settings: \
                 run its command again to resume it, or add --force to replace it",
                out.display()
            );
        }
        Ok((Self::create(destination, job, entries, &facts)?, false))
    }

    fn open(destination: &Destination, job: &str, entries: &[String], facts: &[Json], spared: &[&str]) -> Result<Self> {
        let path = match &destination.out {
            Some(out) => fs::create_dir_all(out)
                .map(|()| out.clone())
                .with_context(|| format!("cannot create {}", out.display()))?,
            None => new_folder(job).with_context(|| format!("cannot create a folder under {DEFAULT_PARENT}"))?,
        };
        let lock = lock(&path)?;
        destination.check(entries)?;
        crate::signals::stop_gently();
        let entries = with_report(entries);

        let mut record = json!({
            "format_version": FORMAT_VERSION,
            "kengine_version": env!("CARGO_PKG_VERSION"),
            "job": job,
            "finished": false,
            "error": null,
            "started": jiff::Timestamp::now().strftime("%FT%TZ").to_string(),
        });
        for (key, value) in facts.iter().filter_map(Json::as_object).flatten() {
            record[key] = value.clone();
        }
        // If we are stopped while clearing, the record is unfinished and still lists what is left.
        let doomed = [earlier_entries(&path), entries.clone()].concat();
        record["outputs"] = json!(doomed);
        let mut folder = Self { path, format: destination.format, record, _lock: lock };
        folder.save()?;
        doomed
            .iter()
            .filter(|name| !spared.contains(&name.as_str()))
            .try_for_each(|name| remove(&folder.path.join(name)))?;
        folder.record["outputs"] = json!(entries);
        folder.save()?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn write_json(&self, name: &str, value: &impl serde::Serialize) -> Result<()> {
        let written = self.file(name)?.write_all((serde_json::to_string(value)? + "\n").as_bytes());
        written.with_context(|| format!("cannot write {}", self.path.join(name).display()))
    }

    /// `name` may lie in a folder that does not exist yet.
    pub fn file(&self, name: &str) -> Result<File> {
        let path = self.path.join(name);
        fs::create_dir_all(path.with_file_name("")).with_context(|| format!("cannot create {}", path.display()))?;
        create_new(&path)
    }

    pub fn table<N: ToString>(&self, name: &str, columns: &[(N, ColumnKind)]) -> Result<Table> {
        let (name, specs) = (self.format.file_name(name), specs(columns));
        let writer = self.format.writer(self.file(&name)?, self.path.join(name).display().to_string(), &specs)?;
        Ok(Table::new(specs, writer))
    }

    /// Runs `work`, which must close what it writes, and records how it ended.
    pub fn conclude<S: serde::Serialize>(mut self, work: impl FnOnce(&Self) -> Result<S>) -> Result<S> {
        match work(&self) {
            Ok(summary) => {
                self.record["finished"] = json!(true);
                self.record["summary"] = serde_json::to_value(&summary)?;
                if self.record["shard"].is_object() {
                    self.record["shard"]["files"] = crate::shard::file_sizes(&self.path, &self.record)?;
                }
                // The results are worth keeping even if they cannot be shown.
                let reported = report::write(&self.path, &self.record, None);
                self.save()?;
                if self.record["fingerprint"].is_string() {
                    remove(&self.path.join(PROGRESS))?;
                }
                reported.with_context(|| {
                    format!("the results in {} are complete, but not their report", self.path.display())
                })?;
                Ok(summary)
            }
            Err(error) => {
                self.record["error"] = json!(format!("{error:#}"));
                // The record on disk already says "unfinished", and the first error matters more.
                let _ = self.save();
                if crate::signals::exit_status().is_none() {
                    return Err(error);
                }
                let advice =
                    if self.record["fingerprint"].is_string() { ", and the same command resumes it" } else { "" };
                bail!("interrupted: the run in {} is unfinished{advice}", self.path.display())
            }
        }
    }

    fn save(&self) -> Result<()> {
        replace(&self.path.join(RECORD_FILE), format!("{:#}\n", self.record).as_bytes())
    }
}

fn with_report(entries: &[String]) -> Vec<String> {
    let added = (!entries.iter().any(|entry| entry == REPORT_FILE)).then(|| REPORT_FILE.to_owned());
    entries.iter().cloned().chain(added).collect()
}

/// Readers see the old contents or the new, never a part.
pub(crate) fn replace(path: &Path, mut contents: impl Read) -> Result<()> {
    let mut write = || {
        // With a file's usual permissions, which a temporary one would lack.
        let folder = path.with_file_name("");
        let mut draft = tempfile::Builder::new().prefix(".kengine-").make_in(folder, |path| File::create_new(path))?;
        std::io::copy(&mut contents, draft.as_file_mut())?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// The files at or under `start`, in order. All paths are relative to `root`, and links count as files.
pub(crate) fn files_under(root: &Path, start: &Path) -> Result<Vec<PathBuf>> {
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

/// The folder may be a stranger's: a link must not bring in one of our files, nor a pipe make us wait.
pub(crate) fn plain_file(path: &Path) -> Result<File> {
    ensure!(path.symlink_metadata()?.is_file(), "it is no plain file");
    Ok(File::open(path)?)
}

fn create_new(path: &Path) -> Result<File> {
    File::create_new(path).with_context(|| format!("cannot create {}", path.display()))
}

fn new_folder(job: &str) -> std::io::Result<PathBuf> {
    fs::create_dir_all(DEFAULT_PARENT)?;
    let stem = format!("{}-{job}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"));
    let mut attempt = 1;
    loop {
        let path =
            Path::new(DEFAULT_PARENT).join(if attempt == 1 { stem.clone() } else { format!("{stem}-{attempt}") });
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => attempt += 1,
            outcome => return outcome.map(|()| path),
        }
    }
}

fn lock(folder: &Path) -> Result<Option<File>> {
    let Ok(handle) = File::open(folder) else { return Ok(None) };
    match handle.try_lock() {
        Ok(()) => Ok(Some(handle)),
        Err(TryLockError::WouldBlock) => bail!("another kengine is writing to {}", folder.display()),
        Err(TryLockError::Error(_)) => Ok(None),
    }
}

/// A link is removed, and not what it points to.
fn remove(path: &Path) -> Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
        .with_context(|| format!("cannot remove {}", path.display()))
}
