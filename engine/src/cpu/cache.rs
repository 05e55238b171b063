//! The KV cache of one layer, in blocks that are aligned to absolute positions.

use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::kernels::SUMS;
use super::recurrence::RecurrenceCache;
use crate::Matrix;
use crate::architecture::Heads;

/// The number of positions in a block.
pub(super) const BLOCK: usize = 64;

/// The keys and values of [`BLOCK`] positions. Each matrix has a row for each head.
#[derive(Clone)]
pub(super) struct Block {
    /// A head's keys are `[element][position]`, so that a SIMD vector holds one element of neighbouring keys. Latent
    /// attention has none here.
    pub keys: Matrix,
    /// A head's values are `[position][element]`, padded with zeros to [`value_width`]. In latent attention a value is
    /// the start of its key, so the whole key stands here, once for both uses.
    pub values: Matrix,
}

/// One layer's cache. Its blocks are copy-on-write, so clones share them until one of the clones writes.
#[derive(Clone, Default)]
pub(crate) struct LayerCache {
    pub(super) blocks: Vec<Arc<Block>>,
    /// A recurrent layer has this in place of blocks.
    pub(super) recurrence: RecurrenceCache,
}

pub(super) fn value_width(heads: Heads) -> usize {
    (if heads.values_in_keys { heads.size } else { heads.value_size }).next_multiple_of(SUMS)
}

fn key_width(heads: Heads) -> usize {
    if heads.values_in_keys { 0 } else { heads.size }
}

pub(crate) fn bytes_per_token(heads: Heads) -> usize {
    heads.key_values * (key_width(heads) + value_width(heads)) * size_of::<f32>()
}

impl LayerCache {
    /// Shares the blocks that cover the first `positions`. Whatever the last block holds past them is overwritten
    /// before any row can use it.
    pub(super) fn fork(&self, positions: usize) -> Result<Self> {
        let blocks = self.blocks.iter().take(positions.div_ceil(BLOCK)).cloned().collect();
        Ok(Self { blocks, recurrence: self.recurrence.fork(positions)? })
    }

    /// Appends entries, each a position with its keys and values. The positions must be consecutive, and follow those
    /// that are already stored.
    pub(super) fn store(&mut self, heads: Heads, entries: &[Entry]) {
        let Some((&(first, _), &(last, _))) = entries.first().zip(entries.last()) else { return };
        let runs: Vec<&[Entry]> = entries.chunk_by(|a, b| a.0 / BLOCK == b.0 / BLOCK).collect();
        let empty = |_| Arc::new(Block::empty(heads));
        self.blocks.par_extend((self.blocks.len()..last / BLOCK + 1).into_par_iter().map(empty));
        self.blocks[first / BLOCK..]
            .par_iter_mut()
            .zip(runs)
            .for_each(|(block, run)| Arc::make_mut(block).store(heads, run));
    }
}

type Entry<'a> = (usize, [&'a [f32]; 2]);

impl Block {
    fn empty(heads: Heads) -> Self {
        let [keys, values] =
            [key_width(heads), value_width(heads)].map(|width| Matrix::zeros(heads.key_values, BLOCK * width));
        Self { keys, values }
    }

    /// Stores the entries head by head, so that the keys that are being transposed stay in the L1 cache.
    fn store(&mut self, heads: Heads, entries: &[Entry]) {
        let (size, width) = (heads.size, value_width(heads));
        let value_size = if heads.values_in_keys { size } else { heads.value_size };
        for head in 0..heads.key_values {
            let (own_keys, own_values) = (self.keys.row_mut(head), self.values.row_mut(head));
            for &(position, [keys, values]) in entries {
                let (offset, values) = (position % BLOCK, if heads.values_in_keys { keys } else { values });
                for (element, &key) in own_keys.as_chunks_mut::<BLOCK>().0.iter_mut().zip(&keys[head * size..][..size])
                {
                    element[offset] = key;
                }
                own_values[offset * width..][..value_size].copy_from_slice(&values[head * value_size..][..value_size]);
            }
        }
    }
}
