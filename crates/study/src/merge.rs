//! `kengine merge`: from all shards of a job, writes the folder that the unsharded job would have.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kengine_base::CancelToken;
use kengine_corpus::{Corpus, Item};
use kengine_store::names::{CHOICES, INPUTS_FOLDER, ITEMS_FILE, LOG_FILE, PASSES, SHARD_FOLDER, TOKENS, WORDS_FILE};
use kengine_store::plan::{ModelPlan, Plan};
use kengine_store::{Destination, Guard, RunFolder, RunRecord, StoredRun, StoredTable, files_under, plain_file};
use serde::Serialize;

use crate::job::in_folder;
use crate::passes::write_items;
use crate::shard::{check_and_sort, items_digest, kept};
use crate::{LoadedModel, Session, score, sweep};

#[derive(Serialize)]
#[serde(untagged)]
pub enum Summary {
    Sweep(Box<sweep::Summary>),
    Score(Box<score::Summary>),
}

/// Merges all shards of one job. Each shard's record must have its plan. `model` says where their model is now, for a
/// merge that has to run it.
pub fn merge(
    session: &Session,
    shards: &[StoredRun],
    model: Option<&str>,
    destination: &Destination,
) -> Result<Summary> {
    let (guard, parts) = (Guard::default(), check_and_sort(shards)?);
    parts.iter().try_for_each(|part| guard.reads_run("shard", &part.folder))?;
    let first = &parts[0];
    let (mut corpus, mut plan) = (corpus(first)?, first.plan()?.clone());
    plan.shard_mut().and_then(Option::take);

    let loaded = match &plan {
        Plan::Sweep(plan) if sweep::needs_model(plan) => Some(load_model(session, &guard, first, &plan.model, model)?),
        _ => None,
    };

    let RunRecord {
        model,
        against,
        kernel,
        threads,
        probes,
        corpus_sha256,
        corrections,
        input_warnings,
        recipe,
        outputs,
        ..
    } = first.record.clone();
    let merged = Some(kengine_store::Merged { command: destination.command.clone(), shards: parts.len() });
    let record = RunRecord {
        model,
        against,
        kernel,
        threads,
        probes,
        corpus_sha256,
        corrections,
        input_warnings,
        merged,
        ..RunRecord::new(plan.clone())
    };
    // A recipe names no shard, so it is also the command that would have made the whole.
    let recipe = recipe.unwrap_or_default();
    let destination = Destination { command: recipe.clone(), recipe, ..destination.clone() };
    let entries: Vec<String> = outputs.into_iter().filter(|entry| entry != SHARD_FOLDER).collect();
    in_folder(session, &guard, &destination, &entries, record, |folder| {
        for entry in [INPUTS_FOLDER, WORDS_FILE] {
            files_under(&first.folder, Path::new(entry))?.iter().try_for_each(|path| copy(first, path, folder))?;
        }
        write_items(folder, &mut corpus)?;
        match &plan {
            Plan::Sweep(plan) => sweep::merge(session, &parts, plan, loaded.as_ref(), &mut corpus, folder)
                .map(|summary| Summary::Sweep(Box::new(summary))),
            Plan::Score(plan) => {
                let summary = score::merge(&parts, plan, &mut corpus, folder)?;
                let tables = [PASSES, TOKENS, CHOICES].map(|table| plan.format.file_name(table));
                let probes = first.record.probes.iter().map(|probe| &probe.name).filter(|name| entries.contains(name));
                tables
                    .iter()
                    .chain(probes)
                    .try_for_each(|entry| join(&parts, entry, folder, session.cancel_token()))?;
                join_logs(&parts, folder).map(|()| Summary::Score(Box::new(summary)))
            }
            _ => bail!("only a sweep or a score has shards"),
        }
    })
}

/// Loads the shards' model with this machine's threads, kernel and memory.
fn load_model(
    session: &Session,
    guard: &Guard,
    shard: &StoredRun,
    plan: &ModelPlan,
    name: Option<&str>,
) -> Result<LoadedModel> {
    let plan = ModelPlan { threads: None, kernel: None, cache_bytes: None, ..plan.clone() };
    let model = session
        .load_recorded(shard.record.model.as_ref(), &plan, name)
        .context("the merge runs the model to confirm the strongest cells")?;
    model.protect(guard).map(|()| model)
}

fn corpus(part: &StoredRun) -> Result<Corpus> {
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
    let recorded = part.record.shard.as_ref().map(|shard| &shard.items_sha256);
    ensure!(!corpus.is_empty() && recorded == Some(&items_digest(&mut corpus)?), altered());
    Ok(corpus)
}

fn copy(part: &StoredRun, path: &Path, to: &RunFolder) -> Result<()> {
    let from = part.folder.join(path);
    let mut copy = to.file(&path.to_string_lossy())?;
    let copied = plain_file(&from).and_then(|mut file| Ok(std::io::copy(&mut file, &mut copy)?));
    copied.map(drop).with_context(|| format!("cannot copy {}", from.display()))
}

/// Merges the files at or under `entry`. Tables are concatenated in shard order. Any other file belongs to one pass, so
/// only one shard may have it.
fn join(parts: &[StoredRun], entry: &str, folder: &RunFolder, cancel: &CancelToken) -> Result<()> {
    let mut holders = BTreeMap::<PathBuf, Vec<&StoredRun>>::new();
    for part in parts {
        files_under(&part.folder, Path::new(entry))?
            .into_iter()
            .for_each(|path| holders.entry(path).or_default().push(part));
    }
    for (path, holders) in holders {
        cancel.check()?;
        let tables: Option<Vec<_>> =
            holders.iter().map(|part| StoredTable::at(part.folder.join(&path), folder.format())).collect();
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
                bail!("several shards have the file {}, which is no table and cannot be merged", path.display())
            }
        }
    }
    Ok(())
}

/// Concatenates the shards' probe logs. What a probe says of one shard need not hold for all, so each line names its
/// shard.
fn join_logs(parts: &[StoredRun], folder: &RunFolder) -> Result<()> {
    let mut log = None;
    let has_items = |index: usize| parts[index].record.findings()["items"] != 0;
    for (index, path) in parts
        .iter()
        .map(|part| part.folder.join(LOG_FILE))
        .enumerate()
        .filter(|(index, path)| has_items(*index) && path.is_file())
    {
        let text = plain_file(&path).and_then(|file| Ok(std::io::read_to_string(file)?));
        let text = text.with_context(|| format!("cannot read {}", path.display()))?;
        let lines: String = text.lines().map(|line| format!("[shard {index}] {line}\n")).collect();
        let mut file = log.take().map_or_else(|| folder.file(LOG_FILE), Ok)?;
        file.write_all(lines.as_bytes()).with_context(|| format!("cannot write {LOG_FILE}"))?;
        log = Some(file);
    }
    Ok(())
}
