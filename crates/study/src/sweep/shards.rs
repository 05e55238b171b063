//! Shards a sweep by targets, and merges the shards. Each shard confirms its own strongest cells, so the strongest
//! cells of the whole map are always among those confirmed.

use anyhow::{Context, Result, ensure};
use kengine_corpus::Corpus;
use kengine_store::names::TARGETS_FILE;
use kengine_store::plan::{Design, SweepPlan};
use kengine_store::{RunFolder, StoredRun};
use serde::{Deserialize, Serialize};

use super::Summary;
use super::conclusion::{Conclusion, strongest};
use super::ledger::Storage;
use super::round::{Round, Size};
use super::sums::Ledgers;
use super::targets::{Target, Work};
use crate::shard;

/// A line of `targets.jsonl`, which says what one row of a shard's ledgers measured.
#[derive(Serialize, Deserialize)]
struct Kept {
    /// The target's index in the unsharded sweep.
    number: usize,
    target: Target,
    /// The target's row among the confirmations.
    confirmation: Option<usize>,
}

/// Saves the items, the ledgers and the targets that a merge needs. `confirmed` are indices into `work`.
pub(super) fn keep(
    folder: &RunFolder,
    design: &Design,
    work: &Work,
    confirmed: &[usize],
    ledgers: &Ledgers,
    corpus: &mut Corpus,
) -> Result<()> {
    shard::keep_items(folder, corpus)?;
    let copies = Ledgers::kept(folder.path(), corpus.len() as usize, Storage::Writable)?;
    ledgers.nll.copy_row(0, &copies.nll, 0)?;
    (0..work.targets.len()).try_for_each(|row| copy_target(design, ledgers, row, &copies, row))?;
    (0..confirmed.len()).try_for_each(|row| ledgers.confirmations.copy_row(row, &copies.confirmations, row))?;
    let kept = |(index, (&number, target)): (usize, (&usize, &Target))| {
        Ok(Kept { number, target: target.clone(), confirmation: confirmed.iter().position(|&own| own == index) })
    };
    shard::keep(folder, TARGETS_FILE, work.numbers.iter().zip(&work.targets).enumerate().map(kept))
}

fn copy_target(design: &Design, from: &Ledgers, row: usize, to: &Ledgers, to_row: usize) -> Result<()> {
    if design.together.is_none() {
        from.usage.copy_row(row, &to.usage, to_row)?;
    }
    if design.proxies_only { Ok(()) } else { from.effects.copy_row(row, &to.effects, to_row) }
}

pub(crate) fn merge(parts: &[StoredRun], plan: &SweepPlan, corpus: &mut Corpus, folder: &RunFolder) -> Result<Summary> {
    let (design, by) = (&plan.design, &plan.by);
    design.check()?;
    let (sizes, groups) = (Size::of_each(corpus)?, corpus.groups_by(by)?);
    let ledgers = Ledgers::temporary(folder.path(), sizes.len())?;
    let of_shard = |part: &StoredRun| Ledgers::kept(&part.folder, sizes.len(), Storage::Readable);
    of_shard(&parts[0])?.nll.copy_row(0, &ledgers.nll, 0)?;

    let mut all = Vec::new();
    for part in parts {
        let kept: Vec<Kept> = shard::kept(&part.folder, TARGETS_FILE)?.collect::<Result<_>>()?;
        all.extend(kept.into_iter().enumerate().map(|(row, kept)| (kept, row, part)));
    }
    all.sort_by_key(|(kept, ..)| kept.number);
    let is_whole =
        all.iter().enumerate().all(|(number, (kept, ..))| kept.number == number && !kept.target.0.is_empty());
    let is_ordered = design.together.is_some() || all.is_sorted_by_key(|(kept, ..)| kept.target.0.first().copied());
    ensure!(is_whole && is_ordered, "the shards do not hold every cell once");
    for (kept, row, part) in &all {
        copy_target(design, &of_shard(part)?, *row, &ledgers, kept.number)?;
    }
    let work =
        Work { numbers: (0..all.len()).collect(), targets: all.iter().map(|(kept, ..)| kept.target.clone()).collect() };
    let confirmed = strongest(&Round::main(&work.targets, design, &ledgers), design.confirm)?;
    for (to_row, (kept, _, part)) in confirmed.iter().map(|&index| &all[index]).enumerate() {
        let row = kept
            .confirmation
            .with_context(|| format!("{} has not confirmed one of its strongest cells", part.folder.display()))?;
        of_shard(part)?.confirmations.copy_row(row, &ledgers.confirmations, to_row)?;
    }
    Conclusion { design, work: &work, confirmed: &confirmed, ledgers: &ledgers, sizes: &sizes, groups: &groups }
        .write(folder, corpus)
}
