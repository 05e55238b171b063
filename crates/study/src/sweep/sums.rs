//! What a sweep keeps of each item, and the ledgers that it keeps it in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kengine_store::names::SHARD_FOLDER;

use super::ledger::{Ledger, Storage};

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
    /// The effect of one ablation on one item, as sums over the tokens that were recomputed.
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
        /// The KL of the control run from the baseline, or NaN if there is no control.
        noise_kl,
    }
}

pub(super) type Effects = Ledger<Effect, 8>;

/// A ledger with a single number for each row and item.
pub(super) type Numbers = Ledger<[f64; 1], 1>;

pub(super) struct Ledgers {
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
    pub fn open(parent: &Path, fingerprint: &str, items: usize) -> Result<Self> {
        std::fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
        Self::with(|name| Storage::Writable(parent.join(format!("{name}-{fingerprint}"))), items)
    }

    /// Creates ledgers in unnamed files, which even a killed process does not leave behind.
    pub fn temporary(parent: &Path, items: usize) -> Result<Self> {
        Self::with(|_| Storage::TemporaryIn(parent.to_owned()), items)
    }

    /// Opens the ledgers that a shard keeps for the merge.
    pub fn kept(shard: &Path, items: usize, storage: fn(PathBuf) -> Storage) -> Result<Self> {
        Self::with(|name| storage(shard.join(SHARD_FOLDER).join(name)), items)
    }

    fn with(storage: impl Fn(&str) -> Storage, items: usize) -> Result<Self> {
        Ok(Self {
            nll: Ledger::open(storage("nll"), items)?,
            usage: Ledger::open(storage("usage"), items)?,
            survey: Ledger::open(storage("survey"), items)?,
            effects: Ledger::open(storage("effects"), items)?,
            confirmations: Ledger::open(storage("confirmations"), items)?,
        })
    }
}
