//! Writes a checkpoint again with only some of its experts. They keep their order, and are numbered from 0.

mod folder;
mod gguf;

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

pub use folder::PrunedFolder;
pub use gguf::PrunedGguf;

use super::Checkpoint;
use crate::ModelInfo;
use crate::formats::Stored;

/// The experts that each layer keeps, ascending.
type Kept = BTreeMap<usize, Vec<usize>>;

/// A checkpoint that is about to be written, in the format of its source.
pub enum Pruned<'a> {
    Folder(PrunedFolder<'a>),
    Gguf(PrunedGguf<'a>),
}

impl<'a> Pruned<'a> {
    pub fn new(source: &'a Checkpoint, kept: &'a Kept) -> Result<Self> {
        let experts = count(source.info(), kept)?;
        if source.path().is_dir() {
            PrunedFolder::new(source, kept, experts).map(Self::Folder)
        } else {
            PrunedGguf::new(source, kept, experts).map(Self::Gguf)
        }
    }

    /// Whether the source's multi-token prediction layers stay, or `None` if it has none.
    pub fn keeps_prediction_layers(&self) -> Option<bool> {
        match self {
            Self::Folder(pruned) => pruned.keeps_prediction_layers,
            Self::Gguf(pruned) => pruned.keeps_prediction_layers,
        }
    }
}

/// Returns the number of experts that each layer keeps, if the model can run with them.
fn count(info: &ModelInfo, kept: &Kept) -> Result<usize> {
    let experts = kept.values().next().map_or(0, Vec::len);
    let is_sound = |ids: &Vec<usize>| {
        ids.len() == experts && ids.is_sorted_by(|a, b| a < b) && ids.iter().all(|&id| id < info.experts)
    };
    ensure!(
        experts >= info.top_k && kept.keys().eq(&info.expert_layers) && kept.values().all(is_sound),
        "every layer must keep the same number of its experts, and at least {}",
        info.top_k
    );
    let (size, groups) = (info.experts / info.expert_groups, info.expert_groups);
    let is_even = |ids: &Vec<usize>| {
        (0..groups).all(|group| ids.iter().filter(|&id| id / size == group).count() * groups == experts)
    };
    ensure!(
        kept.values().all(is_even),
        "the model's experts compete in {groups} groups, so each group must keep as many"
    );

    Ok(experts)
}

struct Cut<'a> {
    stored: &'a Stored,
    shape: Vec<usize>,
    /// The indices that stay along the first dimension. `None` keeps all.
    kept: Option<&'a [usize]>,
}

impl<'a> Cut<'a> {
    fn whole(stored: &'a Stored) -> Self {
        Self { stored, shape: stored.shape.clone(), kept: None }
    }

    /// The stretches of the stored bytes that stay, in order.
    fn pieces(&self) -> Vec<&'a [u8]> {
        let bytes = self.stored.values();
        let Some(kept) = self.kept else { return vec![bytes] };
        let each = bytes.len() / self.stored.shape[0];
        kept.iter().map(|expert| &bytes[expert * each..][..each]).collect()
    }

    fn byte_count(&self) -> usize {
        self.pieces().iter().map(|piece| piece.len()).sum()
    }
}
