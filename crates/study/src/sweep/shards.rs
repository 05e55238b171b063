//! Shares a sweep out among shards, and merges them.
//!
//! An exact sweep is shared out by targets. Each shard confirms its own strongest cells, so the strongest cells of the
//! whole map are always among those confirmed. A gradient sweep is shared out by items, since one backward pass serves
//! all cells. No shard then knows the strongest cells, so the merge confirms them.

use anyhow::{Context, Result, bail, ensure};
use kengine_corpus::Corpus;
use kengine_store::names::TARGETS_FILE;
use kengine_store::plan::{Design, Plan, Shard, SweepPlan};
use kengine_store::{RunFolder, StoredRun};
use serde::{Deserialize, Serialize};

use super::checks::Checks;
use super::cost::Costs;
use super::ledger::{Items, Storage};
use super::round::{Round, Size};
use super::sums::Ledgers;
use super::targets::{Place, Target, Work};
use crate::shard;

/// Costs are dealt to shards as whole numbers, and one plain run over the corpus costs this much.
const COST_STEPS: f64 = 1e9;

/// A line of `targets.jsonl`, which says what one row of a shard's ledgers measured.
#[derive(Serialize, Deserialize)]
struct Kept {
    #[serde(flatten)]
    place: Place,
    target: Target,
    /// The target's row among the confirmations.
    confirmation: Option<usize>,
}

pub(super) fn own_items(SweepPlan { design, shard, .. }: &SweepPlan, sizes: &[Size]) -> Items {
    let costs: Vec<u64> = sizes.iter().map(|size| size.fed as u64).collect();
    let own = shard.filter(|_| design.is_estimate()).map_or(0..sizes.len(), |shard| shard::stretch(shard, &costs));
    Items { count: sizes.len(), own }
}

pub(super) fn own_work(work: Work, shard: Option<Shard>, design: &Design, costs: &Costs) -> Work {
    let Some(shard) = shard.filter(|_| !design.is_estimate()) else { return work };
    let cost = |target| (costs.of_target(target, design.scope, design.samples) * COST_STEPS) as u64;
    work.select(&shard::dealt(shard, &work.targets.iter().map(cost).collect::<Vec<_>>()))
}

/// Saves the items, the ledgers and the targets that a merge needs.
pub(super) fn keep(
    folder: &RunFolder,
    design: &Design,
    work: &Work,
    checks: &Checks,
    ledgers: &Ledgers,
    corpus: &mut Corpus,
) -> Result<()> {
    shard::keep_items(folder, corpus)?;
    let (copies, checked) = (Ledgers::kept(folder.path(), ledgers.items.clone(), Storage::Writable)?, checks.rows());
    ledgers.nll.copy_row(0, &copies.nll, 0)?;
    (0..work.targets.len()).try_for_each(|row| copy_target(design, ledgers, row, &copies, row))?;
    (0..checked.len()).try_for_each(|row| ledgers.confirmations.copy_row(row, &copies.confirmations, row))?;
    let kept = |(index, (&place, target)): (usize, (&Place, &Target))| {
        Ok(Kept { place, target: target.clone(), confirmation: checked.iter().position(|&own| own == index) })
    };
    shard::keep(folder, TARGETS_FILE, work.places.iter().zip(&work.targets).enumerate().map(kept))
}

fn copy_target(design: &Design, from: &Ledgers, row: usize, to: &Ledgers, to_row: usize) -> Result<()> {
    if design.together.is_none() {
        from.usage.copy_row(row, &to.usage, to_row)?;
    }
    if design.proxies_only { Ok(()) } else { from.effects.copy_row(row, &to.effects, to_row) }
}

/// Copies all that the shards have measured into `ledgers`, and returns the work and the checks of the whole sweep.
pub(super) fn gather(
    parts: &[StoredRun],
    design: &Design,
    sizes: &[Size],
    ledgers: &Ledgers,
) -> Result<(Work, Checks)> {
    let of_shard = |part: &StoredRun| {
        let Plan::Sweep(plan) = part.plan()? else { bail!("{} is no sweep", part.folder.display()) };
        Ledgers::kept(&part.folder, own_items(plan, sizes), Storage::Readable)
    };
    let mut all = Vec::new();
    for part in parts {
        of_shard(part)?.nll.copy_row(0, &ledgers.nll, 0)?;
        let kept: Vec<Kept> = shard::kept(&part.folder, TARGETS_FILE)?.collect::<Result<_>>()?;
        all.extend(kept.into_iter().enumerate().map(|(row, kept)| (kept, row, part)));
    }
    all.sort_by_key(|(kept, ..)| kept.place.number);
    let by_target: Vec<_> = all.chunk_by(|a, b| a.0.place.number == b.0.place.number).collect();
    let (places, targets): (Vec<Place>, Vec<Target>) =
        by_target.iter().map(|holders| (holders[0].0.place, holders[0].0.target.clone())).unzip();
    let holders = if design.is_estimate() { parts.len() } else { 1 };
    let is_whole = by_target.iter().all(|own| own.len() == holders)
        && places.iter().map(|place| place.number).eq(0..places.len())
        && targets.iter().all(|target| !target.0.is_empty());
    let is_ordered = design.together.is_some() || targets.is_sorted_by_key(|target| target.0.first().copied());
    ensure!(is_whole && is_ordered, "the shards do not hold every cell once");
    for (kept, row, part) in &all {
        copy_target(design, &of_shard(part)?, *row, ledgers, kept.place.number)?;
    }

    let checks = Checks::after(&Round::main(&targets, design, ledgers), design)?;
    let measured = if design.is_estimate() { checks.audited.clone() } else { checks.rows() };
    for (to_row, target) in measured.into_iter().enumerate() {
        for (kept, _, part) in by_target[target] {
            let row =
                kept.confirmation.with_context(|| format!("{} lacks one of its exact cells", part.folder.display()))?;
            of_shard(part)?.confirmations.copy_row(row, &ledgers.confirmations, to_row)?;
        }
    }
    Ok((Work { targets, places }, checks))
}
