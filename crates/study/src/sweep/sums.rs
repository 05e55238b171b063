//! What a sweep keeps of each item, and the ledgers that it keeps it in.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kengine_store::names::SHARD_FOLDER;

use super::ledger::{Items, Ledger, Storage};
use crate::Cell;
use crate::tap::Tap;

/// Defines a struct of doubles that a [`Ledger`] can hold.
macro_rules! record {
    ($(#[$about:meta])* $name:ident[$count:literal] { $($(#[$meaning:meta])* $field:ident,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Default)]
        pub(super) struct $name { $($(#[$meaning])* pub $field: f64,)* }

        impl From<[f64; $count]> for $name {
            fn from([$($field),*]: [f64; $count]) -> Self {
                Self { $($field),* }
            }
        }

        impl From<$name> for [f64; $count] {
            fn from(record: $name) -> Self {
                [$(record.$field),*]
            }
        }
    };
}

record! {
    /// The use of one expert by the untouched model in one item, as sums over the tokens that chose the expert.
    Usage[4] {
        routed,
        gate,
        /// The sum of the norms of the expert's output. It is NaN if a gate of 0 hid that output.
        norm,
        gate_norm,
    }
}

record! {
    /// The effect of one ablation on one item, as sums over its scored tokens. An estimate recomputes no
    /// token, and its `flips` are NaN.
    Effect[8] {
        /// The number of tokens whose experts or routing weights the ablation alters. At token scope, only scored
        /// tokens count.
        changed,
        rerun,
        delta_nll,
        kl,
        flips,
        /// The position with the largest KL.
        peak_position,
        peak_kl,
        /// This is NaN, except in shards from a release whose GPU backend measured the noise of batch shapes.
        noise_kl,
    }
}

/// The usage by item, layer and expert.
pub(super) type AllUsage = HashMap<[usize; 3], Usage>;

impl Usage {
    /// Returns a tap on the table of the `expert-stats` probe.
    pub fn tap() -> Tap<AllUsage, 7> {
        let columns = ["item", "layer", "expert", "routed", "gate", "norm", "gate_norm"];
        Tap::new("experts", columns, HashMap::new(), |usage, [item, layer, expert, sums @ ..]| {
            usage.insert([item, layer, expert].map(|id| id as usize), Self::from(sums));
        })
    }
}

pub(super) type Effects = Ledger<Effect, 8>;

/// A ledger with a single number for each row and item.
pub(super) type Numbers = Ledger<[f64; 1], 1>;

pub(super) struct Ledgers {
    pub items: Items,
    /// The untouched model's total NLL of each item, in a single row.
    pub nll: Numbers,
    /// The experts' usage, with a row for each cell of the map.
    pub usage: Ledger<Usage, 4>,
    /// The number of scored tokens that each target changes, which must be known before they are sampled.
    pub survey: Numbers,
    pub effects: Effects,
    pub confirmations: Effects,
}

impl Ledgers {
    /// Opens or creates the ledgers in `parent`. Their file names hold the fingerprint, so that another sweep's sums
    /// can never be taken for this one's.
    pub fn open(parent: &Path, fingerprint: &str, items: Items) -> Result<Self> {
        std::fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
        Self::with(|name| Storage::Writable(parent.join(format!("{name}-{fingerprint}"))), items)
    }

    /// Creates ledgers in unnamed files, which even a killed process does not leave behind.
    pub fn temporary(parent: &Path, items: Items) -> Result<Self> {
        Self::with(|_| Storage::TemporaryIn(parent.to_owned()), items)
    }

    /// Opens the ledgers that a shard keeps for the merge.
    pub fn kept(shard: &Path, items: Items, storage: fn(PathBuf) -> Storage) -> Result<Self> {
        Self::with(|name| storage(shard.join(SHARD_FOLDER).join(name)), items)
    }

    /// Whether the untouched model's NLL and the usage of all `cells` are known for these items.
    pub fn has_statistics(&self, cells: usize, items: &Range<usize>) -> Result<bool> {
        (0..cells).try_fold(self.nll.has(0, items)?, |all, row| Ok(all && self.usage.has(row, items)?))
    }

    /// Writes the statistics of the items from `first` on, which have these total NLLs.
    pub fn write_statistics(&self, cells: &[Cell], usage: &AllUsage, first: usize, nlls: &[[f64; 1]]) -> Result<()> {
        for (row, cell) in cells.iter().enumerate() {
            let of_item = |item| usage.get(&[item, cell.layer, cell.expert]).copied().unwrap_or_default();
            self.usage.write(row, first, &(first..first + nlls.len()).map(of_item).collect::<Vec<_>>())?;
        }
        self.nll.write(0, first, nlls)
    }

    fn with(storage: impl Fn(&str) -> Storage, items: Items) -> Result<Self> {
        Ok(Self {
            nll: Ledger::open(storage("nll"), items.clone())?,
            usage: Ledger::open(storage("usage"), items.clone())?,
            survey: Ledger::open(storage("survey"), items.clone())?,
            effects: Ledger::open(storage("effects"), items.clone())?,
            confirmations: Ledger::open(storage("confirmations"), items.clone())?,
            items,
        })
    }
}
