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

    fn picks_of(&self, row: usize) -> Option<&[u32]> {
        self.picks?[row].as_deref()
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
                // A row with picks has a tile to itself.
                let runs = same_cache.chunk_by(|&a, &b| self.picks_of(a).or(self.picks_of(b)).is_none());
                for rows in runs.flat_map(|run| run.chunks(TILE_QUERIES.div_ceil(self.group()))) {
                    let outputs = rows.iter().filter_map(|&row| parts[row].next()).collect();
                    tiles.push(Tile { head, rows, outputs });
                }
            }
        }
        tiles.into_par_iter().with_max_len(1).for_each(|tile| match self.picks_of(tile.rows[0]) {
            Some(picks) => self.attend_picked(tile, picks),
            None => self.attend(tile),
        });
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
        let (group, width) = (self.group(), value_width(self.heads));
        let Scored { origin, positions, blocks, mut scores } = self.scores(head, rows);
        let (count, stride) = (scores.row_count(), scores.width());
        let mut totals = Vec::with_capacity(count);
        for (query, scores) in scores.rows_mut().enumerate() {
            let (row, position) = (rows[query / group], positions[query / group]);

            // Positions outside the window get probability 0 and add nothing, so the tile's extent does not matter.
            let (unseen, seen) = scores[..=position].split_at_mut(self.rows[row].first_seen(self.window) - origin);
            unseen.fill(0.0);
            totals.push(self.exponentiate(head * group + query % group, seen));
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
        let mut room = Matrix::unfilled(usize::from(self.heads.values_in_keys), BLOCK * width);
        for (index, block) in blocks.iter().enumerate() {
            let (mut start, end) = (index * BLOCK, (index + 1) * BLOCK);
            let values = block.values_of(self.kernel, self.heads, head, room.values_mut());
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
        for (index, &row) in rows.iter().enumerate() {
            mix(index..index + 1, positions[index], &self.own_value(head, row));
        }
        self.finish(outputs, &mixed, totals);
    }

    /// Attends for one row to its picks alone. The bits are those of giving all other positions a probability of 0.
    fn attend_picked(&self, Tile { head, rows, outputs }: Tile, picks: &[u32]) {
        let (kernel, heads, group, width) = (self.kernel, self.heads, self.group(), value_width(self.heads));
        let (row, CacheSlot { cache, position, .. }) = (rows[0], self.rows[rows[0]]);
        let mut earlier = Vec::from_iter(picks.iter().map(|&pick| pick as usize));
        earlier.retain(|&pick| pick >= self.rows[row].first_seen(self.window));
        earlier.sort_unstable();
        earlier.dedup();
        let has_itself = earlier.pop_if(|last| *last == position).is_some();
        let gathered = |picks: &[usize]| {
            let mut block = Block::empty(heads);
            block.gather(heads, head, &self.caches[cache].blocks, picks);
            block
        };
        let blocks = Vec::from_iter(earlier.chunks(BLOCK).map(gathered));

        let queries = Strided { values: &self.queries.row(row)[head * group * heads.size..], stride: heads.size };
        let stride = blocks.len() * BLOCK + SUMS;
        let mut scores = Matrix::zeros(group, stride);
        for (index, block) in blocks.iter().enumerate() {
            kernel.add_products(
                group,
                queries,
                block.keys.row(head),
                BLOCK,
                &mut scores.values_mut()[index * BLOCK..],
                stride,
            );
        }
        // The order of the softmax's sum goes by position, so the scores return to their positions for it.
        let (own_key, mut spread) = (&self.keys.row(row)[head * heads.size..][..heads.size], vec![0.0; position + 1]);
        let mut totals = Vec::with_capacity(group);
        for (query, scores) in scores.rows_mut().enumerate() {
            spread.fill(f32::NEG_INFINITY);
            earlier.iter().zip(&*scores).for_each(|(&at, &score)| spread[at] = score);
            if has_itself {
                spread[position] = kernel.ordered_dot(&queries.from(query, 0).values[..heads.size], own_key);
            }
            totals.push(self.exponentiate(head * group + query, &mut spread));
            scores.iter_mut().zip(earlier.iter().chain([&position])).for_each(|(share, &at)| *share = spread[at]);
        }

        let (shares, mut mixed) = (Strided { values: scores.values(), stride }, Matrix::zeros(group, width));
        let mut room = Matrix::unfilled(1, BLOCK * width);
        for (index, (block, picks)) in blocks.iter().zip(earlier.chunks(BLOCK)).enumerate() {
            let values = &block.values_of(kernel, heads, head, room.values_mut())[..picks.len() * width];
            kernel.add_products(group, shares.from(0, index * BLOCK), values, width, mixed.values_mut(), width);
        }
        kernel.add_products(
            group,
            shares.from(0, earlier.len()),
            &self.own_value(head, row),
            width,
            mixed.values_mut(),
            width,
        );
        self.finish(outputs, &mixed, totals);
    }

    /// Turns a query head's scores into shares, and returns their total.
    fn exponentiate(&self, query_head: usize, scores: &mut [f32]) -> f32 {
        self.kernel.exponentiate(
            scores,
            self.heads.scale,
            self.sinks.get(query_head).copied().unwrap_or(f32::NEG_INFINITY),
        )
    }

    fn own_value(&self, head: usize, row: usize) -> Vec<f32> {
        let (size, mut padded) = (self.heads.value_size, vec![0.0; value_width(self.heads)]);
        padded[..size].copy_from_slice(&self.values.row(row)[head * size..][..size]);
        padded
    }

    fn finish(&self, outputs: Vec<&mut [f32]>, mixed: &Matrix, totals: Vec<f32>) {
        let outputs = outputs.into_iter().flat_map(|output| output.chunks_exact_mut(self.heads.value_size));
        for ((output, mixed), total) in outputs.zip(mixed.rows()).zip(totals) {
            output.iter_mut().zip(mixed).for_each(|(output, mixed)| *output = mixed / total);
        }
    }
}
