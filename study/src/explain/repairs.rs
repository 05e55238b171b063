//! What remains of the divergence once some operations are the reference's, and the verdict on that.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use serde::Serialize;

use super::OwnError;
use super::limits::operation;
use crate::Operation;
use crate::compare::Tally;

pub(super) const NONE: &str = "none";
pub(super) const ALL: &str = "all";
/// A repair clears the divergence if it leaves no more than this share.
const CLEARED: f64 = 0.2;
/// A repair of more kinds than this localises nothing.
const MAX_LOCAL_KINDS: usize = 2;
/// Without a KL, fewer flips than this are too few to go by.
const MIN_FLIPS: usize = 10;

pub(super) const RULE: &str = "localised: a repair of one or two kinds, or a patched build, leaves at most 20% of the KL, \
    and without suspects of the median KL too; or no repair was tried, every stage was checked, and all suspects are of one kind. \
    spread: every kind was repaired alone and none did that, though all together do. undetermined: anything else";

#[derive(Clone, Debug)]
pub enum Repair {
    Kinds(Vec<Operation>),
    /// From a patched build of another engine.
    Recorded {
        name: String,
        path: PathBuf,
    },
}

impl FromStr for Repair {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some((name, path)) = text.split_once('=') {
            ensure!(!name.is_empty() && !path.is_empty(), "expected NAME=RECORDING");
            ensure!(name != NONE, "the row {NONE} is the candidate itself");
            return Ok(Self::Recorded { name: name.into(), path: path.into() });
        }
        let kinds = text.split([',', '+']).map(|kind| kind.trim().parse()).collect::<Result<BTreeSet<_>>>()?;
        Ok(Self::Kinds(kinds.into_iter().collect()))
    }
}

#[derive(Debug, Serialize)]
pub struct RepairRow {
    pub repair: String,
    /// "rerun" by kengine, or a "recording".
    pub source: &'static str,
    #[serde(flatten)]
    pub tally: Tally,
    /// The share of the unrepaired KL, or of its flips if it has no KL.
    pub remaining: Option<f64>,
    /// How many kinds it repairs, as far as its name says.
    #[serde(skip)]
    kinds: usize,
    #[serde(skip)]
    clears_median: bool,
}

pub(super) fn name_of(kinds: &[Operation]) -> String {
    match kinds.len() {
        0 => NONE.into(),
        count if count == Operation::ALL.len() => ALL.into(),
        _ => kinds.iter().map(|kind| kind.name()).collect::<Vec<_>>().join("+"),
    }
}

impl RepairRow {
    pub(super) fn new(repair: String, source: &'static str, tally: Tally, unrepaired: &Tally) -> Self {
        let remaining = match (unrepaired.kl, unrepaired.flips) {
            (Some(before), _) => tally.kl.filter(|_| before > 0.0).map(|kl| kl / before),
            (None, Some(before @ MIN_FLIPS..)) => tally.flips.map(|flips| flips as f64 / before as f64),
            _ => None,
        };
        let kinds = match (repair.as_str(), repair.parse()) {
            (NONE, _) => 0,
            (ALL, _) => Operation::ALL.len(),
            (_, Ok(Repair::Kinds(kinds))) => kinds.len(),
            _ => 1,
        };
        let clears_median =
            tally.median_kl().zip(unrepaired.median_kl()).is_none_or(|(kl, before)| kl <= CLEARED * before);
        Self { repair, source, tally, remaining, kinds, clears_median }
    }

    /// A few tipped routers can make most of a mean, and any change may happen to tip them back.
    fn clears(&self, has_suspects: bool) -> bool {
        self.remaining.is_some_and(|remaining| remaining <= CLEARED) && (has_suspects || self.clears_median)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Localised,
    Spread,
    Undetermined,
}

/// With its reason in words.
pub(super) fn verdict(rows: &[RepairRow], suspects: &[OwnError], is_all_checked: bool) -> (Verdict, String) {
    let clears = |row: &RepairRow| row.clears(!suspects.is_empty());
    let share = |row: &RepairRow| format!("{:.0}%", 100.0 * row.remaining.unwrap_or(1.0));
    let remaining = |row: &&RepairRow| row.remaining.unwrap_or(f64::INFINITY);
    let local = rows.iter().filter(|row| (1..=MAX_LOCAL_KINDS).contains(&row.kinds));
    let order = |a: &&RepairRow, b: &&RepairRow| {
        (clears(b).cmp(&clears(a)))
            .then(if clears(a) { a.kinds.cmp(&b.kinds) } else { std::cmp::Ordering::Equal })
            .then(remaining(a).total_cmp(&remaining(b)))
    };
    let (best, row_of) = (local.min_by(order), |name: &str| rows.iter().find(|row| row.repair == name));
    let kinds: BTreeSet<Operation> = suspects.iter().map(|suspect| operation(suspect.spot)).collect();
    let is_exhaustive = Operation::ALL.iter().all(|kind| row_of(kind.name()).is_some());
    let undetermined = |why: &str| (Verdict::Undetermined, why.to_owned());
    match best {
        Some(best) if clears(best) => (Verdict::Localised, format!("repairing {} leaves {}", best.repair, share(best))),
        _ if rows.iter().all(|row| row.kinds == 0) && kinds.len() == 1 && is_all_checked => (
            Verdict::Localised,
            format!("all suspects are in {}; no repair was tried", name_of(&Vec::from_iter(kinds))),
        ),
        _ if row_of(NONE).is_some_and(|none| none.tally.kl == Some(0.0)) => undetermined("the logits do not diverge"),
        None => undetermined("no repair was tried, and the own errors do not single out one kind of operation"),
        Some(best) if best.remaining.is_none() => undetermined("there is no KL, and there are too few flips to go by"),
        Some(best) if is_exhaustive && row_of(ALL).is_some_and(clears) => {
            let luck = if remaining(&best) <= CLEARED { ", but only by changing a few positions" } else { "" };
            (Verdict::Spread, format!("the best repair, {}, leaves {}{luck}", best.repair, share(best)))
        }
        Some(_) if is_exhaustive && row_of(ALL).is_some() => {
            undetermined("even all repairs together do not clear it, so the reference differs in something else")
        }
        Some(_) => undetermined("no repair clears it, and not every kind was tried"),
    }
}
