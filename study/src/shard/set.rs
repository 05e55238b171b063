//! Checks that some folders are all the shards of one job.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{FORMAT_VERSION, MAX_SHARDS, Shard};
use crate::folder::{read_record, table_format};

pub(crate) struct Part {
    pub folder: PathBuf,
    pub record: Json,
    shard: Shard,
}

impl Part {
    fn open(folder: &Path) -> Result<Self> {
        let (record, name) = (read_record(folder)?, folder.display());
        let shard = Shard::deserialize(&record["shard"])
            .ok()
            .filter(|shard| shard.index < shard.count && shard.count <= MAX_SHARDS);
        let shard = shard.with_context(|| format!("{name} is no shard: it was not run with --shard"))?;
        ensure!(
            record["shard"]["format_version"].as_u64() <= Some(FORMAT_VERSION.into()),
            "a later kengine wrote {name}"
        );
        ensure!(record["finished"] == true, "the shard in {name} is unfinished: run its command again, with --force");
        let found = super::file_sizes(folder, &record)?;
        let mut written = record["shard"]["files"].as_object().into_iter().flatten();
        if let Some((file, _)) = written.find(|(file, size)| found[file] != **size) {
            bail!("{} is missing or has changed: copy the shard again", folder.join(file).display());
        }
        Ok(Self { folder: folder.to_owned(), record, shard })
    }

    /// All that a result depends on, by the name that an error gives it. Paths are not among it.
    fn settings(&self) -> Vec<(String, Json)> {
        let (record, model) = (&self.record, &self.record["model"]);
        let (is_f32, is_cpu) = (record["precision"] == "f32", record["device"] == "cpu");
        let option = |value: &Json| value.get("sha256").unwrap_or(value).clone();
        let probe = |probe: &Json| {
            let options =
                probe["options"].as_object().into_iter().flatten().map(|(key, value)| (key.clone(), option(value)));
            json!([probe["name"], probe["sha256"], options.collect::<Json>()])
        };
        // A sweep gives its own probes only the layers of the shard.
        let probes = record["probes"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|own| if record["job"] == "sweep" { own["sha256"].clone() } else { probe(own) });
        let fixed = [
            ("job", record["job"].clone()),
            ("number of shards", self.shard.count.into()),
            ("version of kengine", record["kengine_version"].clone()),
            ("model", json!([model["config_sha256"], model["weights_fingerprint"]])),
            ("precision", record["precision"].clone()),
            ("device", record["device"].as_str().and_then(|device| device.split(':').next()).into()),
            ("kernel", (!is_f32).then(|| record["kernel"] == "avx512-bf16").into()),
            ("--batch-tokens", if is_cpu { Json::Null } else { record["batch_tokens"].clone() }),
            ("input", json!([record["shard"]["items_sha256"]])),
            ("--by", record["shard"]["by"].clone()),
            ("--format", table_format(record).file_name("").trim_start_matches('.').into()),
            ("probes or their options", probes.collect()),
        ];
        let own = ["sweep", "scoring"].into_iter().filter_map(|key| record[key].as_object()).flatten();
        let own = own.map(|(key, value)| (format!("--{}", key.replace('_', "-")), value.clone()));
        // The fingerprint only samples the weights, and this depends on all that the corpus uses.
        let nll = (is_cpu && record["job"] == "sweep")
            .then(|| ("untouched NLL, and so their weights".into(), record["summary"]["untouched_nll"].clone()));
        fixed.into_iter().map(|(name, value)| (name.into(), value)).chain(own).chain(nll).collect()
    }
}

/// In order. There is at least one folder.
pub(super) fn open_all(folders: &[PathBuf]) -> Result<Vec<Part>> {
    let mut parts: Vec<Part> = folders.iter().map(|folder| Part::open(folder)).collect::<Result<_>>()?;
    parts.sort_by_key(|part| part.shard.index);
    let (first, count) = parts.first().map(|first| (first, first.shard.count)).context("name the shards' folders")?;
    let wanted = first.settings();
    for (before, part) in parts.iter().zip(&parts[1..]) {
        if let Some(((what, ours), (_, theirs))) =
            wanted.iter().zip(part.settings()).find(|(ours, theirs)| *ours != theirs)
        {
            let values =
                if ours.is_array() || ours.is_boolean() { String::new() } else { format!(" ({ours} and {theirs})") };
            bail!(
                "{} and {} are not shards of one job: they differ in their {what}{values}",
                first.folder.display(),
                part.folder.display()
            );
        }
        let (index, [one, other]) = (part.shard.index, [before, part].map(|part| part.folder.display()));
        ensure!(before.shard.index != index, "shard {index}/{count} is repeated: it is in {one} and in {other}");
    }
    let missing = (0..count).filter(|index| parts.binary_search_by_key(index, |part| part.shard.index).is_err());
    let named: Vec<String> = missing.take(20).map(|index| format!("{index}/{count}")).collect();
    ensure!(named.is_empty(), "{} of {count} shards are missing: {}", count - parts.len(), named.join(", "));
    Ok(parts)
}
