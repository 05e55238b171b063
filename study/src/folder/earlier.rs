//! What the record of an earlier run says about its folder.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;

use super::{DEFAULT_PARENT, FORMAT_VERSION, RECORD_FILE};
use crate::{Destination, Format};

fn read(folder: &Path) -> Result<Json> {
    let path = folder.join(RECORD_FILE);
    let parse = || anyhow::Ok(serde_json::from_str(std::fs::read_to_string(&path)?.trim_start_matches('\u{feff}'))?);
    parse().with_context(|| format!("cannot read {}", path.display()))
}

/// What that run wrote at the top level.
pub(crate) fn earlier_entries(folder: &Path) -> Vec<String> {
    listed_entries(&read(folder).unwrap_or_default())
}

pub(crate) fn listed_entries(record: &Json) -> Vec<String> {
    let is_plain = |name: &&str| matches!(Path::new(name).components().collect::<Vec<_>>()[..], [Component::Normal(only)] if only == *name);
    let listed = record["outputs"].as_array().filter(|_| record["kengine_version"].is_string());
    listed.into_iter().flatten().filter_map(Json::as_str).filter(is_plain).map(str::to_owned).collect()
}

/// That of any job, in a format that we know.
pub(crate) fn read_record(folder: &Path) -> Result<Json> {
    let (record, name) =
        (read(folder).with_context(|| format!("{} is no run folder", folder.display()))?, folder.display());
    let version = record["format_version"].as_u64();
    ensure!(version.is_none_or(|version| version <= FORMAT_VERSION.into()), "a later kengine wrote {name}");
    Ok(record)
}

/// The record of a run of `job` that is complete.
pub(crate) fn read_finished(folder: &Path, job: &str) -> Result<Json> {
    let (record, name) = (read_record(folder)?, folder.display());
    let noun = if job == "record" { "recording" } else { job };
    ensure!(record["job"] == job, "{name} holds no {noun}: its job is {}", record["job"]);
    ensure!(record["finished"] == true, "the {noun} in {name} is unfinished: run its command again");
    Ok(record)
}

/// A summary without what only says where and how fast the job ran.
pub(crate) fn findings(summary: &Json) -> Json {
    let is_finding = |key: &str| !["out", "resumed"].contains(&key) && !key.contains("second");
    let fields = summary.as_object().into_iter().flatten().filter(|(key, _)| is_finding(key));
    fields
        .map(|(key, value)| (key.clone(), if key == "comparison" { findings(value) } else { value.clone() }))
        .collect()
}

/// The format of a run's tables. Every job with tables has one of these.
pub(crate) fn table_format(record: &Json) -> Format {
    let has = |name: String| listed_entries(record).contains(&name);
    let is_used = |format: &Format| ["items", "prompts"].iter().any(|table| has(format.file_name(table)));
    Format::ALL.into_iter().find(is_used).unwrap_or(Format::Parquet)
}

/// That of an unfinished run that can be resumed.
fn fingerprint_to_resume(folder: &Path) -> Option<String> {
    let record = read(folder).ok().filter(|record| record["finished"] == false)?;
    record["fingerprint"].as_str().map(str::to_owned)
}

impl Destination {
    /// Whether `--out` holds a run that some command would resume.
    pub(crate) fn may_resume(&self) -> bool {
        self.out.as_deref().and_then(fingerprint_to_resume).is_some()
    }

    /// The folder of an unfinished run with this fingerprint: `--out`, or else the latest of the default ones.
    pub(super) fn unfinished(&self, fingerprint: &str) -> Option<PathBuf> {
        let defaults = || std::fs::read_dir(DEFAULT_PARENT).into_iter().flatten().flatten().map(|entry| entry.path());
        let folders: Vec<PathBuf> = self.out.clone().map_or_else(|| defaults().collect(), |out| vec![out]);
        folders.into_iter().filter(|folder| fingerprint_to_resume(folder).as_deref() == Some(fingerprint)).max()
    }
}
