//! What one call of the forward pass works on: a list of rows, with no padding.

use std::fmt;

use crate::Matrix;

/// One token at one position of one pass. Hooks see these; the maths uses only the last two.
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

/// Names a key-value cache that a [`Model`](crate::Model) holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheId(pub(crate) u64);

/// What a row attends to, besides itself: the earlier positions of a cache.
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

/// A row's place in a batch.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub row: Row,
    pub context: Context,
    pub wants_logits: bool,
}

/// All that a forward pass carries from one layer to the next, for some rows.
#[derive(Clone, Debug)]
pub struct SavedState {
    pub(crate) next_layer: usize,
    pub(crate) hidden: Matrix,
}

impl SavedState {
    /// The state of some of the rows, in the order given. An index may repeat.
    pub fn select_rows(&self, indices: &[usize]) -> Self {
        Self { next_layer: self.next_layer, hidden: self.hidden.select_rows(indices) }
    }
}

#[derive(Debug, Default)]
pub struct Batch {
    pub seats: Vec<Seat>,
    /// Go on from here instead of starting at the embedding.
    pub resume: Option<SavedState>,
    /// Stop before this layer and return the state instead of computing logits.
    pub pause_before: Option<usize>,
}

impl Batch {
    pub fn new(seats: Vec<Seat>) -> Self {
        Self { seats, ..Self::default() }
    }
}
