//! The key-value cache of one layer, in blocks aligned to absolute positions.

use std::sync::Arc;

use super::kernels::SUMS;
use crate::Matrix;
use crate::architecture::Heads;

/// Positions in a block.
pub(super) const BLOCK: usize = 64;

/// A row for each head.
#[derive(Clone)]
pub(super) struct Block {
    /// `[element][position]`, so that a vector holds one element of neighbouring keys.
    pub keys: Matrix,
    /// `[position][element]`, padded with zeros to [`value_width`].
    pub values: Matrix,
}

/// Clones share blocks until one of them writes.
#[derive(Clone, Default)]
pub(crate) struct LayerCache {
    pub(super) blocks: Vec<Arc<Block>>,
}

pub(super) fn value_width(heads: Heads) -> usize {
    heads.value_size.next_multiple_of(SUMS)
}

pub(crate) fn bytes_per_token(heads: Heads) -> usize {
    heads.key_values * (heads.size + value_width(heads)) * size_of::<f32>()
}

impl LayerCache {
    /// What the last block holds past `positions` is overwritten before any row can use it.
    pub(super) fn fork(&self, positions: usize) -> Self {
        Self { blocks: self.blocks.iter().take(positions.div_ceil(BLOCK)).cloned().collect() }
    }

    /// All earlier positions must be stored already.
    pub(super) fn store(&mut self, heads: Heads, position: usize, keys: &[f32], values: &[f32]) {
        let (offset, width) = (position % BLOCK, value_width(heads));
        if position / BLOCK == self.blocks.len() {
            self.blocks.push(Arc::new(Block {
                keys: Matrix::zeros(heads.key_values, heads.size * BLOCK),
                values: Matrix::zeros(heads.key_values, BLOCK * width),
            }));
        }
        let block = Arc::make_mut(&mut self.blocks[position / BLOCK]);
        for (element, &key) in block.keys.values_mut().chunks_exact_mut(BLOCK).zip(keys) {
            element[offset] = key;
        }
        for (head, value) in block.values.rows_mut().zip(values.chunks_exact(heads.value_size)) {
            head[offset * width..][..heads.value_size].copy_from_slice(value);
        }
    }
}
