//! Causal attention over KV caches that are stored in blocks.
//!
//! A score is summed element by element and an output position by position, so neither depends on which rows share a
//! tile. Every row takes its own key and value from the batch, not from the cache: a branch therefore gets the bits
//! that a stored row would.

use std::sync::Arc;

use rayon::prelude::*;

use super::Kernel;
use super::cache::{BLOCK, Block, LayerCache, value_width};
use super::kernels::{SUMS, Strided};
use crate::Matrix;
use crate::architecture::Heads;
use crate::backend::CacheSlot;
use crate::batch::Selection;

/// About this many queries share each block of keys while it is in the L1 cache.
const TILE_QUERIES: usize = 24;

pub(super) struct Attention<'a> {
    pub kernel: Kernel,
    pub queries: &'a Matrix,
    pub keys: &'a Matrix,
    pub values: &'a Matrix,
    pub heads: Heads,
    pub rows: &'a [CacheSlot],
    pub window: Option<usize>,
    /// The attention sink of each query head, or an empty slice if the layer has none.
    pub sinks: &'a [f32],
    pub picks: Option<&'a [Selection]>,
    pub caches: &'a [&'a mut LayerCache],
}

/// One key-value head of some rows that read the same cache, in ascending position.
struct Tile<'a> {
    head: usize,
    rows: &'a [usize],
    outputs: Vec<&'a mut [f32]>,
}

/// The attention scores of a tile, with a row for each query. Positions count from `origin`, the start of the first
/// block that any of the queries can see.
struct Scored<'a> {
    origin: usize,
    positions: Vec<usize>,
    blocks: &'a [Arc<Block>],
    scores: Matrix,
}

impl Attention<'_> {
    /// The number of query heads for each key-value head.
    fn group(&self) -> usize {
        self.heads.queries / self.heads.key_values
    }

    pub fn run(&self) -> Matrix {
        let mut order: Vec<usize> = (0..self.rows.len()).collect();
        order.sort_by_key(|&row| (self.rows[row].cache, self.rows[row].position));
        let mut output = Matrix::unfilled(self.rows.len(), self.heads.queries * self.heads.value_size);
        let mut parts: Vec<_> =
            output.rows_mut().map(|row| row.chunks_exact_mut(self.group() * self.heads.value_size)).collect();

        let mut tiles = Vec::new();
        for same_cache in order.chunk_by(|&a, &b| self.rows[a].cache == self.rows[b].cache) {
            for head in 0..self.heads.key_values {
                for rows in same_cache.chunks(TILE_QUERIES.div_ceil(self.group())) {
                    let outputs = rows.iter().filter_map(|&row| parts[row].next()).collect();
                    tiles.push(Tile { head, rows, outputs });
                }
            }
        }
        tiles.into_par_iter().with_max_len(1).for_each(|tile| self.attend(tile));
        output
    }

    /// Returns one row's indexer score for each position: the sum over query heads of `weight * relu(query . key)`.
    pub fn index(&self, row: usize, weights: &[f32]) -> Vec<f32> {
        let mut totals = vec![0.0; self.rows[row].position + 1];
        for (scores, weight) in self.scores(0, &[row]).scores.rows().zip(weights) {
            // Unlike `max`, the comparison below keeps a NaN.
            totals
                .iter_mut()
                .zip(scores)
                .for_each(|(total, &score)| *total += weight * if score < 0.0 { 0.0 } else { score });
        }
        totals
    }

    fn scores(&self, head: usize, rows: &[usize]) -> Scored<'_> {
        let (size, group) = (self.heads.size, self.group());
        let skipped = self.rows[rows[0]].first_seen(self.window) / BLOCK;
        let positions: Vec<usize> = rows.iter().map(|&row| self.rows[row].position - skipped * BLOCK).collect();
        let last = positions[positions.len() - 1];
        let blocks = &self.caches[self.rows[rows[0]].cache].blocks[skipped..][..last.div_ceil(BLOCK)];
        let group_queries = |&row: &usize| &self.queries.row(row)[head * group * size..][..group * size];
        let queries = Matrix::from_rows(group * size, rows.iter().map(group_queries));
        let queries = Strided { values: queries.values(), stride: size };
        let count = rows.len() * group;

        // The padding keeps rows from mapping to the same sets of the CPU cache.
        let stride = (last + 1).next_multiple_of(BLOCK) + SUMS;
        let mut scores = Matrix::zeros(count, stride);
        for (index, block) in blocks.iter().enumerate() {
            let first = group * positions.partition_point(|&position| position <= index * BLOCK);
            let out = &mut scores.values_mut()[first * stride + index * BLOCK..];
            self.kernel.add_products(count - first, queries.from(first, 0), block.keys.row(head), BLOCK, out, stride);
        }
        for (query, scores) in scores.rows_mut().enumerate() {
            let own_key = &self.keys.row(rows[query / group])[head * size..][..size];
            scores[positions[query / group]] = self.kernel.ordered_dot(&queries.from(query, 0).values[..size], own_key);
        }
        Scored { origin: skipped * BLOCK, positions, blocks, scores }
    }

    fn attend(&self, Tile { head, rows, outputs }: Tile) {
        let (size, group, width) = (self.heads.value_size, self.group(), value_width(self.heads));
        let Scored { origin, positions, blocks, mut scores } = self.scores(head, rows);
        let (count, stride) = (scores.row_count(), scores.width());
        let mut totals = Vec::with_capacity(count);
        for (query, scores) in scores.rows_mut().enumerate() {
            let (row, position) = (rows[query / group], positions[query / group]);
            if let Some(picks) = self.picks.and_then(|picks| picks[row].as_deref()) {
                let picked: Vec<f32> = picks.iter().map(|&at| scores[at as usize]).collect();
                scores.fill(f32::NEG_INFINITY);
                picks.iter().zip(picked).for_each(|(&at, score)| scores[at as usize] = score);
            }
            // Positions outside the window get probability 0 and add nothing, so the tile's extent does not matter.
            let (unseen, seen) = scores[..=position].split_at_mut(self.rows[row].first_seen(self.window) - origin);
            unseen.fill(0.0);
            let sink = self.sinks.get(head * group + query % group).copied().unwrap_or(f32::NEG_INFINITY);
            totals.push(self.kernel.exponentiate(seen, self.heads.scale, sink));
        }

        let shares = Strided { values: scores.values(), stride };
        let mut mixed = Matrix::zeros(count, width);
        // Adds the weighted `values`, which begin at position `start`, to the outputs of some of the tile's rows.
        let mut mix = |rows: std::ops::Range<usize>, start: usize, values: &[f32]| {
            let out = &mut mixed.values_mut()[rows.start * group * width..];
            self.kernel.add_products(
                rows.len() * group,
                shares.from(rows.start * group, start),
                values,
                width,
                out,
                width,
            );
        };
        for (index, block) in blocks.iter().enumerate() {
            let (mut start, end, values) = (index * BLOCK, (index + 1) * BLOCK, block.values.row(head));
            // Each stretch of positions goes at once to all the rows that lie past it.
            let mut first = positions.partition_point(|&position| position <= start);
            while start < end
                && let Some(&position) = positions.get(first)
            {
                let stop = position.min(end);
                mix(first..rows.len(), start, &values[start % BLOCK * width..][..(stop - start) * width]);
                (start, first) = (stop, positions.partition_point(|&position| position <= stop));
            }
        }
        let mut own_value = vec![0.0; width];
        for (index, &row) in rows.iter().enumerate() {
            own_value[..size].copy_from_slice(&self.values.row(row)[head * size..][..size]);
            mix(index..index + 1, positions[index], &own_value);
        }

        let outputs = outputs.into_iter().flat_map(|output| output.chunks_exact_mut(size));
        for ((output, mixed), total) in outputs.zip(mixed.rows()).zip(totals) {
            output.iter_mut().zip(mixed).for_each(|(output, mixed)| *output = mixed / total);
        }
    }
}
