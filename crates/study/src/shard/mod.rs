//! One job in parts that run on their own: how its work is shared out, and what each part keeps for the merge.

mod joinable;
mod set;

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Error, Result};
use kengine_base::hex;
use kengine_corpus::{Corpus, Item};
use kengine_store::names::{ITEMS_FILE, SHARD_FOLDER};
use kengine_store::plan::Shard;
use kengine_store::{RunFolder, ShardRecord, plain_file};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

pub(crate) use joinable::{Joinable, Phase};
pub(crate) use set::check_and_sort;

/// Returns the indices of a shard's tasks, ascending, for tasks that may run in any order. The costliest tasks are
/// dealt first, each to the shard that has the least work so far.
pub(crate) fn dealt(shard: Shard, costs: &[u64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..costs.len()).collect();
    order.sort_by_key(|&task| std::cmp::Reverse(costs[task]));
    let mut loads: std::collections::BTreeSet<(u64, usize)> = (0..shard.count).map(|index| (0, index)).collect();
    order.retain(|&task| {
        let (load, index) = loads.pop_first().unwrap_or_default();
        loads.insert((load + costs[task].max(1), index));
        index == shard.index
    });
    order.sort_unstable();
    order
}

/// Returns a shard's contiguous range of tasks, for tasks that must stay in order.
pub(crate) fn stretch(shard: Shard, costs: &[u64]) -> std::ops::Range<usize> {
    let (total, mut before) = (u128::from(costs.iter().sum::<u64>().max(1)), 0);
    let owner = |&cost: &u64| {
        before += u128::from(cost);
        ((2 * before - u128::from(cost)) * shard.count as u128 / (2 * total)).min(shard.count as u128 - 1) as usize
    };
    let owners: Vec<usize> = costs.iter().map(owner).collect();
    owners.partition_point(|&owner| owner < shard.index)..owners.partition_point(|&owner| owner <= shard.index)
}

/// Returns the shard's part of `run.json`. `by` are the labels that figures are wanted for.
pub(crate) fn record(shard: Shard, corpus: &mut Corpus, by: &[String]) -> Result<ShardRecord> {
    let (format_version, items_sha256) = (ShardRecord::FORMAT_VERSION, items_digest(corpus)?);
    Ok(ShardRecord { format_version, shard, by: by.to_vec(), items_sha256, files: Default::default() })
}

/// Returns the items without their `place`, which holds a path that may differ between machines.
fn portable_items(corpus: &mut Corpus) -> Result<impl Iterator<Item = Result<Item>>> {
    Ok(corpus.items()?.map(|item| Ok(Item { place: None, ..item? })))
}

pub(crate) fn items_digest(corpus: &mut Corpus) -> Result<String> {
    let mut digest = Sha256::new();
    portable_items(corpus)?
        .try_for_each(|item| serde_json::to_vec(&item?).map(|line| digest.update(line)).map_err(Error::from))?;
    Ok(hex(&digest.finalize()))
}

pub(crate) fn keep_items(folder: &RunFolder, corpus: &mut Corpus) -> Result<()> {
    keep(folder, ITEMS_FILE, portable_items(corpus)?)
}

/// Writes values as JSON Lines into the shard's own folder.
pub(crate) fn keep<T: Serialize>(
    folder: &RunFolder,
    name: &str,
    mut values: impl Iterator<Item = Result<T>>,
) -> Result<()> {
    let mut file = BufWriter::new(folder.file(&format!("{SHARD_FOLDER}/{name}"))?);
    let written = values.try_for_each(|value| anyhow::Ok(writeln!(file, "{}", serde_json::to_string(&value?)?)?));
    written.and_then(|()| Ok(file.flush()?)).with_context(|| format!("cannot write {SHARD_FOLDER}/{name}"))
}

pub(crate) fn kept<T: DeserializeOwned>(shard: &Path, name: &str) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    let path = shard.join(SHARD_FOLDER).join(name);
    let failed = format!("cannot read {}", path.display());
    let lines = BufReader::new(plain_file(&path).context(failed.clone())?).lines();
    Ok(lines.map(move |line| {
        line.map_err(Error::from).and_then(|line| Ok(serde_json::from_str(&line)?)).context(failed.clone())
    }))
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
            let hands: Vec<Vec<usize>> = shards().map(|shard| dealt(shard, &costs)).collect();
            let stretches: Vec<Vec<usize>> = shards().map(|shard| stretch(shard, &costs).collect()).collect();
            assert!(stretches.concat().is_sorted());
            for parts in [hands, stretches] {
                let mut all = parts.concat();
                all.sort_unstable();
                assert_eq!(all, Vec::from_iter(0..costs.len()));
                let most = parts.iter().map(|part| part.iter().map(|&task| costs[task]).sum::<u64>()).max().unwrap();
                assert!(most <= costs.iter().sum::<u64>() / count as u64 + costs.iter().max().unwrap_or(&0));
            }
        }
    }
}
