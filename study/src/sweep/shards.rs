//! A sweep is shared out by targets. Each shard confirms its own strongest cells, among which the whole map's must be.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::conclusion::{Conclusion, strongest};
use super::plan::{Design, Target};
use super::round::Size;
use super::sums::Ledgers;
use super::{Summary, Work};
use crate::folder::RunFolder;
use crate::input::Corpus;
use crate::shard::{self, Part};

const TARGETS_FILE: &str = "targets.jsonl";

/// A row of a shard's ledgers.
#[derive(Serialize, Deserialize)]
struct Kept {
    /// In the whole sweep.
    number: usize,
    target: Target,
    /// Its row among the confirmations.
    confirmation: Option<usize>,
}

/// `confirmed` are indices into `work`.
pub(super) fn keep(
    folder: &RunFolder,
    design: &Design,
    work: &Work,
    confirmed: &[usize],
    ledgers: &Ledgers,
    corpus: &mut Corpus,
) -> Result<()> {
    shard::keep_items(folder, corpus)?;
    let copies = Ledgers::kept(folder.path(), corpus.len() as usize, true)?;
    ledgers.nll.copy_row(0, &copies.nll, 0)?;
    (0..work.targets.len()).try_for_each(|row| copy_target(design, [ledgers, &copies], [row, row]))?;
    (0..confirmed.len()).try_for_each(|row| ledgers.confirmations.copy_row(row, &copies.confirmations, row))?;
    let kept = |(index, (&number, target)): (usize, (&usize, &Target))| {
        Ok(Kept { number, target: target.clone(), confirmation: confirmed.iter().position(|&own| own == index) })
    };
    shard::keep(folder, TARGETS_FILE, work.numbers.iter().zip(&work.targets).enumerate().map(kept))
}

fn copy_target(design: &Design, [from, to]: [&Ledgers; 2], [row, to_row]: [usize; 2]) -> Result<()> {
    if design.together.is_none() {
        from.usage.copy_row(row, &to.usage, to_row)?;
    }
    if design.proxies_only { Ok(()) } else { from.effects.copy_row(row, &to.effects, to_row) }
}

pub(crate) fn merge(parts: &[Part], by: &[String], corpus: &mut Corpus, folder: &RunFolder) -> Result<Summary> {
    let design = &Design::deserialize(&parts[0].record["sweep"]).context("the shard's record is damaged")?;
    let (sizes, groups) = (Size::of_each(corpus)?, corpus.groups_by(by)?);
    let scratch = tempfile::tempdir_in(folder.path()).context("cannot make a temporary folder")?;
    let ledgers = Ledgers::open(scratch.path(), "merged", sizes.len())?;
    let of_shard = |part: &Part| Ledgers::kept(&part.folder, sizes.len(), false);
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
        copy_target(design, [&of_shard(part)?, &ledgers], [*row, kept.number])?;
    }
    let work =
        Work { numbers: (0..all.len()).collect(), targets: all.iter().map(|(kept, ..)| kept.target.clone()).collect() };
    let confirmed = strongest(&work.main_round(design, &ledgers), design.confirm)?;
    for (to_row, (kept, _, part)) in confirmed.iter().map(|&index| &all[index]).enumerate() {
        let row = kept
            .confirmation
            .with_context(|| format!("{} has not confirmed one of its strongest cells", part.folder.display()))?;
        of_shard(part)?.confirmations.copy_row(row, &ledgers.confirmations, to_row)?;
    }
    Conclusion { design, work: &work, confirmed: &confirmed, ledgers: &ledgers, sizes: &sizes, groups: &groups }
        .write(folder, corpus)
}
