//! What one call of the forward pass works on: a list of rows, with no padding.

use std::fmt;
use std::sync::{Arc, Weak};

use anyhow::{Context as _, Result, ensure};

use crate::{DeviceMatrix, Precisions};

/// A sink receives logits a few rows at a time, with those rows' indices in the batch.
pub type LogitsSink<'a> = dyn FnMut(&[usize], &DeviceMatrix) -> Result<()> + Send + 'a;

/// One token at one position of one pass. Hooks see all the fields, but the model uses only `position` and `token`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub pass: u32,
    pub item: u32,
    pub position: u32,
    pub token: u32,
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "item {}, position {}", self.item, self.position)
    }
}

/// The name by which a batch refers to a [`Cache`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheId(pub(crate) u64);

/// A handle to one sequence's KV cache, which is freed when the handle is dropped.
pub struct Cache {
    pub(crate) id: CacheId,
    pub(crate) owner: Weak<dyn CacheOwner>,
}

pub(crate) trait CacheOwner: Send + Sync {
    fn free(&self, id: CacheId);
}

impl Cache {
    pub fn id(&self) -> CacheId {
        self.id
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.upgrade() {
            owner.free(self.id);
        }
    }
}

/// The KV cache whose earlier positions a row attends to, and whether the row is stored in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    /// The row is the cache's next position, and is stored in it.
    Extend(CacheId),
    /// The row reads the cache and writes nothing back.
    Branch(CacheId),
}

impl Context {
    pub fn cache(self) -> CacheId {
        let (Self::Extend(cache) | Self::Branch(cache)) = self;
        cache
    }
}

/// A row of a batch, with its KV cache and whether its logits are wanted.
#[derive(Clone, Copy, Debug)]
pub struct BatchRow {
    pub row: Row,
    pub context: Context,
    pub wants_logits: bool,
}

/// The positions that an indexer lets a row attend to. `None` allows all positions.
pub(crate) type Selection = Option<Arc<[u32]>>;

/// All that a forward pass carries from one layer to the next, for some rows.
#[derive(Clone, Debug)]
pub struct SavedState {
    pub(crate) next_layer: usize,
    pub(crate) hidden: DeviceMatrix,
    pub(crate) picks: Vec<Selection>,
}

impl SavedState {
    pub fn row_count(&self) -> usize {
        self.hidden.row_count()
    }

    /// Builds a state from single rows of other states, which must all be paused before the same layer.
    pub fn gather(rows: &[(&Self, usize)]) -> Result<Self> {
        let (first, _) = rows.first().context("there are no rows to gather")?;
        let next_layer = first.next_layer;
        ensure!(rows.iter().all(|(state, _)| state.next_layer == next_layer), "the states are of different layers");
        Ok(Self {
            next_layer,
            picks: rows.iter().map(|&(state, row)| state.picks[row].clone()).collect(),
            hidden: DeviceMatrix::gather(&Vec::from_iter(rows.iter().map(|&(state, row)| (&state.hidden, row))))?,
        })
    }
}

#[derive(Debug)]
pub struct Batch {
    pub rows: Vec<BatchRow>,
    pub precisions: Precisions,
    /// The pass goes on from this state instead of starting at the embedding.
    pub resume: Option<SavedState>,
    /// The pass stops before this layer and returns its state instead of computing logits.
    pub pause_before: Option<usize>,
    /// The KV caches that no later batch needs. Each of their layers is freed as soon as this batch has read it.
    pub close: Vec<CacheId>,
}

impl Batch {
    pub fn new(rows: Vec<BatchRow>, precisions: Precisions) -> Self {
        Self { rows, precisions, resume: None, pause_before: None, close: Vec::new() }
    }
}
