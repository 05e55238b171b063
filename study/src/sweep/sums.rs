//! What a sweep keeps of each item, and the ledgers that it keeps it in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::ledger::Ledger;
use crate::shard::PART;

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
        Self::with(|name| parent.join(format!("{name}-{fingerprint}")), items, true)
    }

    /// Those that a shard keeps.
    pub fn kept(shard: &Path, items: usize, is_writable: bool) -> Result<Self> {
        Self::with(|name| shard.join(PART).join(name), items, is_writable)
    }

    fn with(path: impl Fn(&str) -> PathBuf, items: usize, is_writable: bool) -> Result<Self> {
        Ok(Self {
            nll: Ledger::open(path("nll"), items, is_writable)?,
            usage: Ledger::open(path("usage"), items, is_writable)?,
            survey: Ledger::open(path("survey"), items, is_writable)?,
            effects: Ledger::open(path("effects"), items, is_writable)?,
            confirmations: Ledger::open(path("confirmations"), items, is_writable)?,
        })
    }
}
