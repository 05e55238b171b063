//! What a sweep keeps of each item, and the ledgers that it keeps it in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::ledger::{Ledger, Storage};
use kengine_store::names::SHARD_FOLDER;

/// A struct of doubles that a [`Ledger`] can hold.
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
    /// One expert in the untouched model: sums over the tokens that chose it.
    Usage[4] {
        routed,
        gate,
        /// NaN if a gate of 0 hid the expert's output.
        norm,
        gate_norm,
    }
}

record! {
    /// One ablation: sums over the tokens that were computed again.
    Effect[8] {
        /// The tokens whose experts or weights it alters. At token scope, only the scored ones.
        changed,
        rerun,
        delta_nll,
        kl,
        flips,
        /// The row with the largest KL.
        peak_position,
        peak_kl,
        /// From the baseline to the control. NaN without one.
        noise_kl,
    }
}

pub(super) type Effects = Ledger<Effect, 8>;
/// A single number for each target and item.
pub(super) type Numbers = Ledger<[f64; 1], 1>;

pub(super) struct Ledgers {
    /// One row: the untouched model's total NLL.
    pub nll: Numbers,
    /// A row for each cell of the map.
    pub usage: Ledger<Usage, 4>,
    /// The scored tokens that each target changes, which must be known before they are sampled.
    pub survey: Numbers,
    pub effects: Effects,
    pub confirmations: Effects,
}

impl Ledgers {
    /// The names hold the fingerprint, so that another sweep's sums can never be taken for ours.
    pub fn open(parent: &Path, fingerprint: &str, items: usize) -> Result<Self> {
        std::fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
        Self::with(|name| Storage::Writable(parent.join(format!("{name}-{fingerprint}"))), items)
    }

    /// Ledgers in files without names, which even a kill cannot leave behind.
    pub fn temporary(parent: &Path, items: usize) -> Result<Self> {
        Self::with(|_| Storage::TemporaryIn(parent.to_owned()), items)
    }

    /// The ledgers that a shard keeps for the merge.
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
