//! `kengine rerun`: what an earlier run's folder says, and whether a new run of it gave the same.

mod kept;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

pub(crate) use kept::{KEPT, keep, kept_probes};

use crate::folder::{RECORD_FILE, earlier_entries, files_under, findings, read_finished, read_record};
use crate::subject::{ModelRecord, Subject};
use crate::table::ParquetRows;
use crate::{ModelSettings, Reporter};

const JOBS: [&str; 4] = ["run", "score", "sweep", "record"];
/// These repeat the input or the tables.
const NO_RESULTS: [&str; 3] = [KEPT, crate::report::REPORT_FILE, crate::shard::PART];
/// Of `run.json`: what may explain a difference.
const CIRCUMSTANCES: [&str; 6] = ["kengine_version", "precision", "device", "kernel", "threads", "batch_tokens"];

pub struct Earlier {
    folder: PathBuf,
    record: Json,
    model: ModelRecord,
    pub command: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Summary {
    pub out: String,
    pub same: bool,
    pub files: usize,
    /// Those that differ, or that only one run has.
    pub different: Vec<String>,
    /// What else was not as it had been.
    pub changes: Vec<String>,
}

impl Earlier {
    pub fn open(folder: &Path) -> Result<Self> {
        let (job, name) = (read_record(folder)?["job"].as_str().unwrap_or_default().to_owned(), folder.display());
        ensure!(
            JOBS.contains(&&job[..]),
            "{name} is from {job}, and only the folders of {} can be rerun",
            JOBS.join(", ")
        );
        let record = read_finished(folder, &job)?;
        let kept = folder.join(KEPT).join(kept::ITEMS).symlink_metadata().is_ok_and(|found| found.is_file());
        ensure!(kept, "{name} has no {KEPT}/{}, so it cannot be rerun", kept::ITEMS);
        let command = Vec::deserialize(&record["command"]).with_context(|| format!("{name} records no command"))?;
        let model = ModelRecord::deserialize(&record["model"]).with_context(|| format!("{name} records no model"))?;
        Ok(Self { folder: folder.to_owned(), record, model, command })
    }

    pub fn input(&self) -> PathBuf {
        self.folder.join(KEPT).join(kept::ITEMS)
    }

    /// Points `settings` at the very model that ran. `name` says where it is now.
    pub fn find_model(
        &self,
        settings: &mut ModelSettings,
        name: Option<String>,
        reporter: &dyn Reporter,
    ) -> Result<()> {
        settings.name = name.unwrap_or_else(|| self.model.locator());
        let mut on_cpu = settings.clone();
        on_cpu.placement.device = crate::Device::Cpu;
        let subject = Subject::open(&on_cpu, reporter).context("the run's model (--model says where it is now)")?;
        ensure!(
            self.model.is_of(&subject),
            "{} is not the model that ran: its config or its weights differ",
            settings.name
        );
        Ok(())
    }

    pub fn compare(&self, out: &Path) -> Result<Summary> {
        let mut paths = BTreeSet::new();
        for folder in [&self.folder, out] {
            for entry in earlier_entries(folder).iter().filter(|entry| !NO_RESULTS.contains(&entry.as_str())) {
                paths.extend(files_under(folder, Path::new(entry))?);
            }
        }
        // File managers leave these behind.
        paths.retain(|path| !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".")));
        let differs = |path: &&PathBuf| !are_same(&self.folder.join(path), &out.join(path)).unwrap_or(false);
        let mut different: Vec<String> = paths.iter().filter(differs).map(|path| path.display().to_string()).collect();
        let (before, now) = (&self.record, read_record(out)?);
        different.extend(
            (findings(&before["summary"]) != findings(&now["summary"])).then(|| format!("{RECORD_FILE} (its summary)")),
        );
        let changed = CIRCUMSTANCES.into_iter().filter(|&key| before[key] != now[key]);
        Ok(Summary {
            out: out.display().to_string(),
            same: different.is_empty(),
            files: paths.len() + 1,
            different,
            changes: changed.map(|key| format!("{key} was {} and is {}", before[key], now[key])).collect(),
        })
    }
}

fn are_same(ours: &Path, theirs: &Path) -> Result<bool> {
    let is_table = ours.extension().is_some_and(|extension| extension == "parquet");
    Ok(have_same_bytes(ours, theirs)? || (is_table && have_same_rows(ours, theirs)?))
}

fn have_same_bytes(ours: &Path, theirs: &Path) -> Result<bool> {
    ensure!(ours.is_file() && theirs.is_file(), "it is no file");
    let (mut ours, mut theirs) = (BufReader::new(File::open(ours)?), BufReader::new(File::open(theirs)?));
    loop {
        let (a, b) = (ours.fill_buf()?, theirs.fill_buf()?);
        let length = a.len().min(b.len());
        if length == 0 || a[..length] != b[..length] {
            return Ok(a.is_empty() && b.is_empty());
        }
        ours.consume(length);
        theirs.consume(length);
    }
}

/// A Parquet file names the version of the library that wrote it.
fn have_same_rows(ours: &Path, theirs: &Path) -> Result<bool> {
    // As text, in which NaN equals NaN.
    let rows = |path: &Path| {
        anyhow::Ok(ParquetRows::new(File::open(path)?)?.rows().map(|row| row.map(|row| format!("{row:?}"))))
    };
    let (mut ours, mut theirs) = (rows(ours)?, rows(theirs)?);
    loop {
        match (ours.next().transpose()?, theirs.next().transpose()?) {
            (Some(a), Some(b)) if a == b => {}
            (a, b) => return Ok(a.is_none() && b.is_none()),
        }
    }
}
