//! The KV cache of one layer, in blocks that are aligned to absolute positions.

use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::Kernel;
use super::kernels::SUMS;
use super::recurrence::RecurrenceCache;
use crate::Matrix;
use crate::architecture::Heads;

/// The number of positions in a block.
pub(super) const BLOCK: usize = 64;

/// The keys and values of [`BLOCK`] positions. Each matrix has a row for each head.
#[derive(Clone)]
pub(super) struct Block {
    /// A head's keys are `[element][position]`, so that a SIMD vector holds one element of neighbouring keys.
    pub keys: Matrix,
    /// A head's values are `[position][element]`, padded with zeros to [`value_width`]. Values that are in the keys are
    /// not held again.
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
    heads.value_size.next_multiple_of(SUMS)
}

fn stored_value_width(heads: Heads) -> usize {
    if heads.values_in_keys { 0 } else { value_width(heads) }
}

pub(crate) fn bytes_per_token(heads: Heads) -> usize {
    heads.key_values * (heads.size + stored_value_width(heads)) * size_of::<f32>()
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
    pub fn empty(heads: Heads) -> Self {
        let [keys, values] =
            [heads.size, stored_value_width(heads)].map(|width| Matrix::zeros(heads.key_values, BLOCK * width));
        Self { keys, values }
    }

    /// Returns a head's values. Those that are in the keys are transposed into `room`, which must be as large as they.
    pub fn values_of<'a>(&'a self, kernel: Kernel, heads: Heads, head: usize, room: &'a mut [f32]) -> &'a [f32] {
        if !heads.values_in_keys {
            return self.values.row(head);
        }
        kernel.transpose(&self.keys.row(head)[..heads.value_size * BLOCK], BLOCK, room);
        room
    }

    /// Fills one head's first positions with those of `blocks` that `picks` names.
    pub fn gather(&mut self, heads: Heads, head: usize, blocks: &[Arc<Self>], picks: &[usize]) {
        let (keys, width) = (self.keys.row_mut(head).as_chunks_mut::<BLOCK>().0, stored_value_width(heads));
        for (offset, &pick) in picks.iter().enumerate() {
            let (block, from) = (&blocks[pick / BLOCK], pick % BLOCK);
            keys.iter_mut()
                .zip(block.keys.row(head).as_chunks::<BLOCK>().0)
                .for_each(|(to, element)| to[offset] = element[from]);
            self.values.row_mut(head)[offset * width..][..width]
                .copy_from_slice(&block.values.row(head)[from * width..][..width]);
        }
    }

    /// Stores the entries head by head, so that the keys that are being transposed stay in the L1 cache.
    fn store(&mut self, heads: Heads, entries: &[Entry]) {
        let (size, width) = (heads.size, stored_value_width(heads));
        let value_size = heads.value_size.min(width);
        for (head, own_keys) in self.keys.rows_mut().enumerate() {
            let own_values = self.values.row_mut(head);
            for &(position, [keys, values]) in entries {
                let offset = position % BLOCK;
                for (element, &key) in own_keys.as_chunks_mut::<BLOCK>().0.iter_mut().zip(&keys[head * size..][..size])
                {
                    element[offset] = key;
                }
                own_values[offset * width..][..value_size].copy_from_slice(&values[head * value_size..][..value_size]);
            }
        }
    }
}
