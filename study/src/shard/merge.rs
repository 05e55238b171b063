//! Writes the folder that the unsharded job would have.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{ITEMS_FILE, PART, Part, items_digest, kept, set, without_flags};
use crate::folder::{LOG_FILE, RECORD_FILE, RunFolder, files_under, listed_entries, plain_file, table_format};
use crate::input::{Corpus, Item};
use crate::passes::{PASSES, write_items};
use crate::report::WORDS_FILE;
use crate::table::StoredTable;
use crate::{Destination, Format, score, sweep};

/// Fields of a shard's record that are not the merged run's.
const OWN_FIELDS: [&str; 9] =
    ["format_version", "job", "finished", "error", "started", "outputs", "summary", "shard", "fingerprint"];

#[derive(Serialize)]
#[serde(untagged)]
pub enum Merged {
    Sweep(sweep::Summary),
    Score(score::Summary),
}

pub fn merge(shards: &[PathBuf], out: Option<PathBuf>, force: bool, command: &[String]) -> Result<Merged> {
    let parts = set::open_all(shards)?;
    let (first, format) = (&parts[0], table_format(&parts[0].record));
    let job = first.record["job"]
        .as_str()
        .filter(|job| ["sweep", "score"].contains(job))
        .context("only a sweep or a score has shards")?;
    let mut corpus = corpus(first)?;
    let by = Vec::<String>::deserialize(&first.record["shard"]["by"]).context("the shard's record is damaged")?;

    let mut facts = first.record.clone();
    facts.as_object_mut().into_iter().for_each(|fields| fields.retain(|name, _| !OWN_FIELDS.contains(&&name[..])));
    facts["command"] = json!(without_flags(&first.record["command"], &[("--shard", 1), ("--out", 1), ("--force", 0)]));
    facts["merged"] = json!({"command": command, "shards": parts.len()});
    let entries: Vec<String> = listed_entries(&first.record).into_iter().filter(|entry| entry != PART).collect();
    let destination =
        Destination { out, force, format, inputs: shards.iter().map(|shard| shard.join(RECORD_FILE)).collect() };
    RunFolder::create(&destination, job, &entries, &[facts])?.conclude(|folder| {
        for entry in [crate::rerun::KEPT, WORDS_FILE] {
            files_under(&first.folder, Path::new(entry))?.iter().try_for_each(|path| copy(first, path, folder))?;
        }
        write_items(folder, &mut corpus)?;
        if job == "sweep" {
            return sweep::merge(&parts, &by, &mut corpus, folder).map(Merged::Sweep);
        }
        let summary = score::merge(&parts, &by, &mut corpus, folder)?;
        let probes = first.record["probes"].as_array().into_iter().flatten().filter_map(|probe| probe["name"].as_str());
        let tables = [PASSES, score::TOKENS, score::CHOICES].map(|table| format.file_name(table));
        for entry in
            tables.iter().map(String::as_str).chain(probes.filter(|probe| entries.iter().any(|entry| entry == probe)))
        {
            join(&parts, entry, format, folder)?;
        }
        join_logs(&parts, folder).map(|()| Merged::Score(summary))
    })
}

fn corpus(part: &Part) -> Result<Corpus> {
    let (mut corpus, altered) =
        (Corpus::new()?, || format!("the items of {} have been altered", part.folder.display()));
    for item in kept::<Item>(&part.folder, ITEMS_FILE)? {
        let item = item?;
        let has_answer = item.answer.unwrap_or(0) < item.sequences.len() && item.index == corpus.len();
        ensure!(
            has_answer && item.sequences.iter().all(|own| (1..own.tokens.len()).contains(&own.prompt_length)),
            altered()
        );
        corpus.push(&item)?;
    }
    ensure!(corpus.len() > 0 && part.record["shard"]["items_sha256"] == items_digest(&mut corpus)?, altered());
    Ok(corpus)
}

fn copy(part: &Part, path: &Path, to: &RunFolder) -> Result<()> {
    let from = part.folder.join(path);
    let mut copy = to.file(&path.to_string_lossy())?;
    let copied = plain_file(&from).and_then(|mut file| Ok(std::io::copy(&mut file, &mut copy)?));
    copied.map(drop).with_context(|| format!("cannot copy {}", from.display()))
}

/// Tables at or under `entry` follow one another. Any other file is for one pass, and so in one shard.
fn join(parts: &[Part], entry: &str, format: Format, folder: &RunFolder) -> Result<()> {
    let mut holders = BTreeMap::<PathBuf, Vec<&Part>>::new();
    for part in parts {
        files_under(&part.folder, Path::new(entry))?
            .into_iter()
            .for_each(|path| holders.entry(path).or_default().push(part));
    }
    for (path, holders) in holders {
        kengine_engine::interrupt::check()?;
        let tables: Option<Vec<_>> =
            holders.iter().map(|part| StoredTable::at(part.folder.join(&path), format)).collect();
        match (tables, &holders[..]) {
            (_, [only]) => copy(only, &path, folder)?,
            (Some(tables), _) => {
                StoredTable::concatenate(
                    &tables,
                    folder.file(&path.to_string_lossy())?,
                    folder.path().join(&path).display().to_string(),
                )?;
            }
            (None, _) => {
                anyhow::bail!("several shards have the file {}, which is no table and cannot be merged", path.display())
            }
        }
    }
    Ok(())
}

/// What a probe says of one shard need not hold for all, so each line names its own.
fn join_logs(parts: &[Part], folder: &RunFolder) -> Result<()> {
    let mut log = None;
    let has_items = |index: usize| parts[index].record["summary"]["items"] != 0;
    for (index, path) in parts
        .iter()
        .map(|part| part.folder.join(LOG_FILE))
        .enumerate()
        .filter(|(index, path)| has_items(*index) && path.is_file())
    {
        let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let lines: String = text.lines().map(|line| format!("[shard {index}] {line}\n")).collect();
        let mut file = log.take().map_or_else(|| folder.file(LOG_FILE), Ok)?;
        file.write_all(lines.as_bytes()).with_context(|| format!("cannot write {LOG_FILE}"))?;
        log = Some(file);
    }
    Ok(())
}
