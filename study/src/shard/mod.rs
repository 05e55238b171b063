//! One job in parts that run on their own, and `kengine merge`, which puts them together.

mod joinable;
mod merge;
mod set;

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use kengine_engine::hex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

pub(crate) use joinable::{Joinable, Phase};
pub use merge::{Merged, merge};
pub(crate) use set::Part;

use crate::folder::{PROGRESS, RunFolder, files_under, listed_entries, plain_file};
use crate::input::{Corpus, Item};
use crate::report::REPORT_FILE;

/// The folder in which a shard keeps what `merge` needs.
pub(crate) const PART: &str = "_shard";
const ITEMS_FILE: &str = "items.jsonl";
/// Of all that is in [`PART`].
const FORMAT_VERSION: u32 = 1;
const MAX_SHARDS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    pub index: usize,
    pub count: usize,
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers =
            text.split_once('/').and_then(|(index, count)| index.trim().parse().ok().zip(count.trim().parse().ok()));
        let (index, count) = numbers.context("expected I/N, such as 0/4")?;
        ensure!((1..=MAX_SHARDS).contains(&count), "there can be 1 to {MAX_SHARDS} shards");
        ensure!(index < count, "shards count from 0, so the last is {}/{count}", count - 1);
        Ok(Self { index, count })
    }
}

impl Shard {
    /// Its share of any tasks, ascending. The costliest goes first, each to the shard that has least.
    pub(crate) fn dealt(self, costs: &[u64]) -> Vec<usize> {
        let mut order: Vec<usize> = (0..costs.len()).collect();
        order.sort_by_key(|&task| std::cmp::Reverse(costs[task]));
        let mut loads: std::collections::BTreeSet<(u64, usize)> = (0..self.count).map(|index| (0, index)).collect();
        order.retain(|&task| {
            let (load, index) = loads.pop_first().unwrap_or_default();
            loads.insert((load + costs[task].max(1), index));
            index == self.index
        });
        order.sort_unstable();
        order
    }

    /// Its share of tasks that must stay in order.
    pub(crate) fn stretch(self, costs: &[u64]) -> std::ops::Range<usize> {
        let (total, mut before) = (u128::from(costs.iter().sum::<u64>().max(1)), 0);
        let owner = |&cost: &u64| {
            before += u128::from(cost);
            ((2 * before - u128::from(cost)) * self.count as u128 / (2 * total)).min(self.count as u128 - 1) as usize
        };
        let owners: Vec<usize> = costs.iter().map(owner).collect();
        owners.partition_point(|&owner| owner < self.index)..owners.partition_point(|&owner| owner <= self.index)
    }

    /// Its field of `run.json`. `by` are the labels that figures are wanted for.
    pub(crate) fn record(self, corpus: &mut Corpus, by: &[String]) -> Result<Json> {
        let Self { index, count } = self;
        Ok(
            json!({"format_version": FORMAT_VERSION, "index": index, "count": count, "by": by, "items_sha256": items_digest(corpus)?}),
        )
    }
}

/// Shards travel, and a table in text that was cut short would still read.
pub(crate) fn file_sizes(folder: &Path, record: &Json) -> Result<Json> {
    let mut sizes = serde_json::Map::new();
    for entry in listed_entries(record).iter().filter(|entry| ![PROGRESS, REPORT_FILE].contains(&entry.as_str())) {
        for path in files_under(folder, Path::new(entry))? {
            sizes.insert(path.to_string_lossy().into(), folder.join(&path).symlink_metadata()?.len().into());
        }
    }
    Ok(sizes.into())
}

/// Without their places, which hold a path.
fn portable_items(corpus: &mut Corpus) -> Result<impl Iterator<Item = Result<Item>>> {
    Ok(corpus.items()?.map(|item| Ok(Item { place: None, ..item? })))
}

fn items_digest(corpus: &mut Corpus) -> Result<String> {
    let mut digest = Sha256::new();
    portable_items(corpus)?
        .try_for_each(|item| serde_json::to_vec(&item?).map(|line| digest.update(line)).map_err(Error::from))?;
    Ok(hex(&digest.finalize()))
}

pub(crate) fn keep_items(folder: &RunFolder, corpus: &mut Corpus) -> Result<()> {
    keep(folder, ITEMS_FILE, portable_items(corpus)?)
}

/// As JSON Lines.
pub(crate) fn keep<T: Serialize>(
    folder: &RunFolder,
    name: &str,
    mut values: impl Iterator<Item = Result<T>>,
) -> Result<()> {
    let mut file = BufWriter::new(folder.file(&format!("{PART}/{name}"))?);
    let written = values.try_for_each(|value| anyhow::Ok(writeln!(file, "{}", serde_json::to_string(&value?)?)?));
    written.and_then(|()| Ok(file.flush()?)).with_context(|| format!("cannot write {PART}/{name}"))
}

pub(crate) fn kept<T: DeserializeOwned>(shard: &Path, name: &str) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    let path = shard.join(PART).join(name);
    let failed = format!("cannot read {}", path.display());
    let lines = BufReader::new(plain_file(&path).context(failed.clone())?).lines();
    Ok(lines.map(move |line| {
        line.map_err(Error::from).and_then(|line| Ok(serde_json::from_str(&line)?)).context(failed.clone())
    }))
}

/// A recorded command without some flags, each of which takes that many values.
pub(crate) fn without_flags(command: &Json, flags: &[(&str, usize)]) -> Vec<String> {
    let (mut words, mut kept) = (command.as_array().into_iter().flatten().filter_map(Json::as_str), Vec::new());
    while let Some(word) = words.next() {
        match flags.iter().find(|(flag, _)| word.split('=').next() == Some(flag)) {
            Some(&(flag, values)) if word == flag => words.by_ref().take(values).for_each(drop),
            Some(_) => {}
            // A prompt may look like a flag.
            None if word == "--prompt" => kept.extend([word].into_iter().chain(words.next())),
            None => kept.push(word),
        }
    }
    kept.into_iter().map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn shards_share_out_every_task_once_and_evenly() {
        let mut random = ChaCha8Rng::seed_from_u64(5);
        for _ in 0..500 {
            let costs: Vec<u64> = (0..random.next_u32() % 40).map(|_| 1 + random.next_u64() % 100).collect();
            let count = 1 + random.next_u32() as usize % 9;
            let shards = || (0..count).map(|index| Shard { index, count });
            let dealt: Vec<Vec<usize>> = shards().map(|shard| shard.dealt(&costs)).collect();
            let stretches: Vec<Vec<usize>> = shards().map(|shard| shard.stretch(&costs).collect()).collect();
            assert!(stretches.concat().is_sorted());
            for parts in [dealt, stretches] {
                let mut all = parts.concat();
                all.sort_unstable();
                assert_eq!(all, Vec::from_iter(0..costs.len()));
                let most = parts.iter().map(|part| part.iter().map(|&task| costs[task]).sum::<u64>()).max().unwrap();
                assert!(most <= costs.iter().sum::<u64>() / count as u64 + costs.iter().max().unwrap_or(&0));
            }
        }
    }
}
