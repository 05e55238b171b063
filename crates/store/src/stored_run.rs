//! A run folder that is opened for reading. It may come from someone else, or from another engine.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use crate::names::{ITEMS, PROGRESS_FOLDER, PROMPTS, RECORD_FILE, REPORT_FILE};
use crate::plan::{Job, Plan};
use crate::record::FORMAT_VERSION;
use crate::{Format, RunRecord, files_under, read_json};

/// The fields of `run.json` that the manual offers to other engines. Any other fields that they write are ignored.
const FOREIGN_FIELDS: [&str; 8] =
    ["format_version", "job", "finished", "precision", "kv_cache", "engine", "model", "summary"];

const FOREIGN_MODEL_FIELDS: [&str; 7] =
    ["name", "layers", "expert_layers", "experts", "top_k", "hidden_size", "vocab_size"];

#[derive(Clone, Debug)]
pub struct StoredRun {
    pub folder: PathBuf,
    pub record: RunRecord,
}

/// Reads `run.json`. It may be a symbolic link, as it is in a folder that a tool for large files manages.
fn read_record<T: serde::de::DeserializeOwned>(folder: &Path) -> Result<T> {
    let path = folder.join(RECORD_FILE);
    read_json(&if path.is_symlink() { path.canonicalize().unwrap_or(path) } else { path })
}

impl StoredRun {
    /// Opens a run of any job, whether or not it has finished.
    pub fn open(folder: &Path) -> Result<Self> {
        let name = folder.display();
        let mut fields: Map<String, Json> = read_record(folder).with_context(|| format!("{name} is no run folder"))?;
        let version = fields.get("format_version").and_then(Json::as_u64);
        ensure!(version <= Some(FORMAT_VERSION.into()), "a later kengine wrote {name}");
        if !fields.get("kengine_version").is_some_and(Json::is_string) {
            keep_foreign_fields(&mut fields);
        }
        let mut record = RunRecord::deserialize(Json::Object(fields)).with_context(|| {
            format!("{} is damaged, or a later kengine wrote it", folder.join(RECORD_FILE).display())
        })?;
        record.outputs.retain(|entry| is_plain(entry));
        ensure!(
            record.plan.as_ref().is_none_or(|plan| plan.job() == record.job),
            "the plan of {name} is not that of its job"
        );
        Ok(Self { folder: folder.to_owned(), record })
    }

    /// Opens a run, and fails unless it is a finished run of `job`.
    pub fn open_finished(folder: &Path, job: Job) -> Result<Self> {
        let run = Self::open(folder)?;
        ensure!(
            run.record.job == job,
            "{} holds no {}: its job is \"{}\"",
            folder.display(),
            job.noun(),
            run.record.job
        );
        run.check_finished().map(|()| run)
    }

    pub fn check_finished(&self) -> Result<()> {
        let (noun, name) = (self.record.job.noun(), self.folder.display());
        ensure!(self.record.finished, "the {noun} in {name} is unfinished: run its command again");
        Ok(())
    }

    pub fn plan(&self) -> Result<&Plan> {
        self.record.plan.as_ref().with_context(|| format!("{} records no plan", self.folder.display()))
    }

    /// Returns the format of the run's tables. For a record without a plan, the file name of the table `items` or
    /// `prompts` shows the format.
    pub fn format(&self) -> Format {
        let is_used = |format: &Format| {
            [ITEMS, PROMPTS].iter().any(|table| self.record.outputs.contains(&format.file_name(table)))
        };
        let listed = || Format::ALL.into_iter().find(is_used).unwrap_or(Format::Parquet);
        self.record.plan.as_ref().map_or_else(listed, Plan::format)
    }

    /// Returns the size of each file of results, by its path within the folder.
    pub fn file_sizes(&self) -> Result<BTreeMap<String, u64>> {
        let mut sizes = BTreeMap::new();
        for entry in self.record.outputs.iter().filter(|entry| ![PROGRESS_FOLDER, REPORT_FILE].contains(&&entry[..])) {
            for path in files_under(&self.folder, Path::new(entry))? {
                sizes.insert(path.to_string_lossy().into(), self.folder.join(&path).symlink_metadata()?.len());
            }
        }
        Ok(sizes)
    }
}

fn keep_foreign_fields(fields: &mut Map<String, Json>) {
    fields.retain(|name, value| match &name[..] {
        "engine" | "precision" | "kv_cache" => value.is_string(),
        "model" => value.is_object(),
        name => FOREIGN_FIELDS.contains(&name),
    });
    if let Some(Json::Object(model)) = fields.get_mut("model") {
        model.retain(|name, value| FOREIGN_MODEL_FIELDS.contains(&&name[..]) && (name != "name" || value.is_string()));
    }
}

/// Whether a listed entry names something directly in the folder, and so cannot lead out of it.
fn is_plain(name: &str) -> bool {
    matches!(Path::new(name).components().collect::<Vec<_>>()[..], [Component::Normal(only)] if only == name)
}

/// What an earlier run of any version has left in a folder that is about to be written.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Remains {
    kengine_version: Option<String>,
    finished: bool,
    fingerprint: Option<String>,
    outputs: Vec<String>,
}

impl Remains {
    /// Reads what the record in `folder` lists. A record that is unreadable or another engine's claims nothing, so all
    /// files in its folder count as the user's.
    pub fn of(folder: &Path) -> Self {
        read_record::<Self>(folder).ok().filter(|remains| remains.kengine_version.is_some()).unwrap_or_default()
    }

    /// Returns the files and folders that the run wrote at the top level.
    pub fn entries(self) -> Vec<String> {
        self.outputs.into_iter().filter(|entry| is_plain(entry)).collect()
    }

    pub fn fingerprint_to_resume(&self) -> Option<&str> {
        if self.finished { None } else { self.fingerprint.as_deref() }
    }

    pub fn can_resume(&self) -> bool {
        self.fingerprint_to_resume().is_some()
    }
}
