//! A run folder that a job is writing.

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::{FORCE, OUT, RESTART};
use kengine_base::{Classify, ErrorKind};
use serde::{Deserialize, Serialize};

use crate::files::{create_new, print_atomically};
use crate::names::{PROGRESS_FOLDER, RECORD_FILE, REPORT_FILE};
use crate::stored_run::Remains;
use crate::{Format, Guard, RunRecord, Schema, StoredRun, Table, to_json, write_atomically};

const DEFAULT_PARENT: &str = "kengine-runs";

/// Where a job's results go, and what its record says of how it was asked for. None of this changes a result.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Destination {
    /// The run folder. `None` asks for a new one under `kengine-runs`.
    pub out: Option<PathBuf>,
    /// Whether earlier results in the folder may be replaced.
    pub force: bool,
    /// Whether an unfinished run is begun again, where it would otherwise be resumed or refused.
    pub restart: bool,
    /// The command as it was typed. It is only shown, and never parsed.
    pub command: Vec<String>,
    /// The command without the arguments that only say where and how fast the job runs.
    pub recipe: Vec<String>,
    /// The warnings of a run that is repeated. The items that it kept no longer show what it left out.
    #[serde(skip)]
    pub input_warnings: Option<Vec<String>>,
}

impl Destination {
    /// Fails if a job could not write `entries` at the top level of the folder. It changes nothing on disk.
    pub fn check(&self, guard: &Guard, entries: &[String]) -> Result<()> {
        self.check_taking_over(guard, entries, false)
    }

    /// Makes the same check for a job that can resume, before it knows whether an unfinished run is its own.
    pub fn check_resumable(&self, guard: &Guard, entries: &[String]) -> Result<()> {
        self.check_taking_over(guard, entries, self.out.as_deref().is_some_and(|out| Remains::of(out).can_resume()))
    }

    /// With `takes_over`, the job may replace the earlier run's files without `force`. Any other file that is in the
    /// way is treated as it is for every job.
    fn check_taking_over(&self, guard: &Guard, entries: &[String], takes_over: bool) -> Result<()> {
        let Some(out) = &self.out else { return Ok(()) };
        let check = || {
            ensure!(out.symlink_metadata().is_err() || out.is_dir(), "{OUT} {} is not a folder", out.display());
            let (earlier, mut entries) = (Remains::of(out).entries(), with_report(entries));
            entries.push(RECORD_FILE.into());
            entries.iter().chain(&earlier).try_for_each(|name| guard.writes_entry(out, name))?;
            for name in &entries {
                let Ok(found) = out.join(name).symlink_metadata() else { continue };
                if earlier.contains(name) || (name == RECORD_FILE && !earlier.is_empty()) {
                    let out = out.display();
                    ensure!(
                        self.force || takes_over,
                        "{out} holds earlier results ({name}): add {FORCE} to replace them"
                    );
                } else if found.is_dir() || !self.force {
                    let advice = if found.is_dir() { "move it".into() } else { format!("add {FORCE} to replace it") };
                    let path = out.join(name);
                    bail!(
                        "{} is in the way, and no earlier run wrote it: {advice}, or choose another {OUT}",
                        path.display()
                    );
                }
            }
            Ok(())
        };
        check().classify(ErrorKind::Output)
    }

    /// Finds the folder of an unfinished run with this fingerprint: the folder that the user chose or, if there is no
    /// choice, the latest of the default folders.
    fn unfinished(&self, fingerprint: &str) -> Option<PathBuf> {
        let defaults = || fs::read_dir(DEFAULT_PARENT).into_iter().flatten().flatten().map(|entry| entry.path());
        let folders: Vec<PathBuf> = self.out.clone().map_or_else(|| defaults().collect(), |out| vec![out]);
        folders.into_iter().filter(|folder| Remains::of(folder).fingerprint_to_resume() == Some(fingerprint)).max()
    }
}

/// What becomes of the run that a folder already holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Earlier {
    /// The earlier run is replaced if the destination allows that.
    Replaced,
    Restarted,
    Resumed,
}

pub struct RunFolder {
    run: StoredRun,
    format: Format,
    is_resumed: bool,
    /// The lock keeps a second run out of the folder. It is `None` where the file system cannot lock.
    _lock: Option<File>,
}

impl RunFolder {
    /// Clears the way for `entries`, which are all that the job will write at the top level, and saves `record` as
    /// unfinished. `guard` must by now have seen all that the job reads.
    ///
    /// If the record has a fingerprint, an unfinished run with the same one is resumed. Of what that run wrote, only
    /// [`PROGRESS_FOLDER`] is kept.
    pub fn create(guard: &Guard, destination: &Destination, entries: &[String], mut record: RunRecord) -> Result<Self> {
        let (mut destination, mut earlier) = (destination.clone(), Earlier::Replaced);
        if let Some(fingerprint) = &record.fingerprint {
            if let Some(out) = destination.unfinished(fingerprint) {
                earlier = if destination.restart { Earlier::Restarted } else { Earlier::Resumed };
                destination.out = Some(out);
            } else if let Some(out) = destination.out.as_deref().filter(|out| Remains::of(out).can_resume()) {
                if !destination.restart && !destination.force {
                    return Err(ErrorKind::Output.error(format!(
                        "{} holds an unfinished {} of another model, input, settings or build of kengine: resume it \
                         with the command and the build that began it, or add {RESTART} or {FORCE} to replace it",
                        out.display(),
                        record.job
                    )));
                }
                earlier = Earlier::Restarted;
            }
        }
        (record.command, record.recipe) = (destination.command.clone(), Some(destination.recipe.clone()));
        record.input_warnings = destination.input_warnings.take().unwrap_or(record.input_warnings);
        Self::open(guard, destination, entries, record, earlier).classify(ErrorKind::Output)
    }

    fn open(
        guard: &Guard,
        destination: Destination,
        entries: &[String],
        record: RunRecord,
        earlier: Earlier,
    ) -> Result<Self> {
        let path = match &destination.out {
            Some(out) => {
                destination.check_taking_over(guard, entries, earlier != Earlier::Replaced)?;
                fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
                out.clone()
            }
            None => new_folder(&record.job.to_string())
                .with_context(|| format!("cannot create a folder under {DEFAULT_PARENT}"))?,
        };
        // The check is repeated, since another run may have written to the folder before this one had the lock.
        let lock = lock(&path)?;
        destination.check_taking_over(guard, entries, earlier != Earlier::Replaced)?;

        let (entries, is_resumed) = (with_report(entries), earlier == Earlier::Resumed);
        let doomed = [Remains::of(&path).entries(), entries.clone()].concat();
        let format = record.plan.as_ref().map_or(Format::Parquet, |plan| plan.format());
        let mut folder = Self { run: StoredRun { folder: path, record }, format, is_resumed, _lock: lock };
        // If the job is stopped while it clears the folder, the record is unfinished and still lists what is left.
        folder.run.record.outputs.clone_from(&doomed);
        folder.save()?;
        for name in doomed.iter().filter(|&name| name != RECORD_FILE && !(is_resumed && name == PROGRESS_FOLDER)) {
            remove(&folder.path().join(name))?;
        }
        folder.run.record.outputs = entries;
        folder.save()?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.run.folder
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn is_resumed(&self) -> bool {
        self.is_resumed
    }

    pub fn write_json(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let written = self.file(name)?.write_all(format!("{}\n", to_json(value)?).as_bytes());
        written
            .with_context(|| format!("cannot write {}", self.path().join(name).display()))
            .classify(ErrorKind::Output)
    }

    /// Creates a new file in the run folder, and any subfolders that `name` needs.
    pub fn file(&self, name: &str) -> Result<File> {
        let path = self.path().join(name);
        let made =
            fs::create_dir_all(path.with_file_name("")).with_context(|| format!("cannot create {}", path.display()));
        made.and_then(|()| create_new(&path)).classify(ErrorKind::Output)
    }

    pub fn table<R>(&self, name: &str, schema: Schema<R>) -> Result<Table<R>> {
        let name = self.format.file_name(name);
        let writer =
            self.format.writer(self.file(&name)?, self.path().join(name).display().to_string(), &schema.specs())?;
        Ok(Table::new(schema, writer))
    }

    /// Records that the job has finished, once it has closed all its files. `page` makes the report.
    pub fn finish<P: Display>(
        mut self,
        summary: &impl Serialize,
        page: impl FnOnce(&StoredRun) -> Result<P>,
    ) -> Result<()> {
        (self.run.record.finished, self.run.record.summary) = (true, Some(to_json(summary)?));
        if let Some(mut shard) = self.run.record.shard.take() {
            shard.files = self.run.file_sizes()?;
            self.run.record.shard = Some(shard);
        }
        // The results are worth keeping even if they cannot be shown.
        let reported = page(&self.run).and_then(|page| print_atomically(&self.path().join(REPORT_FILE), &page));
        self.save()?;
        if self.run.record.fingerprint.is_some() {
            remove(&self.path().join(PROGRESS_FOLDER))?;
        }
        let path = self.path().display();
        reported
            .with_context(|| format!("the results in {path} are complete, but not their report"))
            .classify(ErrorKind::Output)
    }

    /// Records why the job failed, and returns the error to show.
    pub fn fail(mut self, error: anyhow::Error) -> anyhow::Error {
        self.run.record.error = Some(format!("{error:#}"));
        // The record on disk already says "unfinished", and the first error matters more than one in saving.
        let _ = self.save();
        if ErrorKind::of(&error) != ErrorKind::Interrupted {
            return error;
        }
        let advice = if self.run.record.fingerprint.is_some() { ", and the same command resumes it" } else { "" };
        ErrorKind::Interrupted.error(format!("interrupted: the run in {} is unfinished{advice}", self.path().display()))
    }

    fn save(&self) -> Result<()> {
        let text = serde_json::to_string_pretty(&self.run.record)? + "\n";
        write_atomically(&self.path().join(RECORD_FILE), text.as_bytes()).classify(ErrorKind::Output)
    }

    /// Replaces the report of a finished run, unless a job is writing to its folder.
    pub fn rewrite_report<P: Display>(run: &StoredRun, page: impl FnOnce(&StoredRun) -> Result<P>) -> Result<PathBuf> {
        let (_lock, path) = (lock(&run.folder).classify(ErrorKind::Output)?, run.folder.join(REPORT_FILE));
        print_atomically(&path, &page(run)?).classify(ErrorKind::Output).map(|()| path)
    }
}

fn with_report(entries: &[String]) -> Vec<String> {
    let added = (!entries.iter().any(|entry| entry == REPORT_FILE)).then(|| REPORT_FILE.to_owned());
    entries.iter().cloned().chain(added).collect()
}

fn new_folder(job: &str) -> io::Result<PathBuf> {
    fs::create_dir_all(DEFAULT_PARENT)?;
    let stem = format!("{}-{job}", jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S"));
    let mut attempt = 1;
    loop {
        let path =
            Path::new(DEFAULT_PARENT).join(if attempt == 1 { stem.clone() } else { format!("{stem}-{attempt}") });
        match fs::create_dir(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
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

/// Removes a file or a folder. A link is removed, and not what it points to.
fn remove(path: &Path) -> Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
        .with_context(|| format!("cannot remove {}", path.display()))
}
