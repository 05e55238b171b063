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
        let group = self.group();
        let skipped = self.rows[rows[0]].first_seen(self.window) / BLOCK;
        let positions: Vec<usize> = rows.iter().map(|&row| self.rows[row].position - skipped * BLOCK).collect();
        let last = positions[positions.len() - 1];
        let blocks = &self.caches[self.rows[rows[0]].cache].blocks[skipped..][..last.div_ceil(BLOCK)];
        let queries = self.queries_of(head, rows);

        // The padding keeps rows from mapping to the same sets of the CPU cache.
        let stride = (last + 1).next_multiple_of(BLOCK) + SUMS;
        let mut scores = if self.heads.values_in_keys {
            self.latent_scores(&queries, blocks.iter().map(|block| block.values.row(head)), stride)
        } else {
            let (count, mut scores) = (queries.row_count(), Matrix::zeros(queries.row_count(), stride));
            let queries = Strided { values: queries.values(), stride: queries.width() };
            for (index, block) in blocks.iter().enumerate() {
                let first = group * positions.partition_point(|&position| position <= index * BLOCK);
                let out = &mut scores.values_mut()[first * stride + index * BLOCK..];
                self.kernel.add_products(
                    count - first,
                    queries.from(first, 0),
                    block.keys.row(head),
                    BLOCK,
                    out,
                    stride,
                );
            }
            scores
        };
        for (index, (scores, query)) in scores.rows_mut().zip(queries.rows()).enumerate() {
            scores[positions[index / group]] = self.own_score(head, rows[index / group], query);
        }
        Scored { origin: skipped * BLOCK, positions, blocks, scores }
    }

    /// Copies the queries that read one key-value head, each into a row that is padded with zeros to the kernel's width.
    fn queries_of(&self, head: usize, rows: &[usize]) -> Matrix {
        let (size, group) = (self.heads.size, self.group());
        let mut queries = Matrix::zeros(rows.len() * group, size.next_multiple_of(SUMS));
        let of_row = |&row: &usize| self.queries.row(row).chunks(size).skip(head * group).take(group);
        queries.rows_mut().zip(rows.iter().flat_map(of_row)).for_each(|(to, query)| to[..size].copy_from_slice(query));
        queries
    }

    /// Returns a row of `stride` scores for each query, and then rows of padding. A latent cache has a row for each key,
    /// so the SIMD vectors run across the queries, which are transposed once, and the scores are transposed back.
    fn latent_scores<'k>(&self, queries: &Matrix, blocks: impl Iterator<Item = &'k [f32]>, stride: usize) -> Matrix {
        let (queries, width) = (self.kernel.transposed(queries.values(), queries.width()), queries.width());
        let (count, mut by_position) = (queries.width(), Matrix::zeros(stride, queries.width()));
        for (keys, out) in blocks.zip(by_position.values_mut().chunks_mut(BLOCK * count)) {
            let (left, right) = (Strided { values: keys, stride: width }, &queries.values()[..self.heads.size * count]);
            self.kernel.add_products(keys.len() / width, left, right, count, out, count);
        }
        self.kernel.transposed(by_position.values(), count)
    }

    fn own_score(&self, head: usize, row: usize, query: &[f32]) -> f32 {
        let size = self.heads.size;
        self.kernel.ordered_dot(&query[..size], &self.keys.row(row)[head * size..][..size])
    }

    fn attend(&self, Tile { head, rows, outputs }: Tile) {
        let (group, width) = (self.group(), value_width(self.heads));
        let Scored { origin, positions, blocks, mut scores } = self.scores(head, rows);
        let (count, stride) = (rows.len() * group, scores.width());
        let mut totals = Vec::with_capacity(count);
        for (query, scores) in scores.rows_mut().take(count).enumerate() {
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

        for (index, block) in blocks.iter().enumerate() {
            let (mut start, end) = (index * BLOCK, (index + 1) * BLOCK);
            let values = block.values.row(head);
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

    /// Attends for one row of latent attention to its picks alone. The bits are those of giving all other positions a
    /// probability of 0.
    fn attend_picked(&self, Tile { head, rows, outputs }: Tile, picks: &[u32]) {
        assert!(self.heads.values_in_keys, "only latent attention has an indexer");
        let (kernel, group, width) = (self.kernel, self.group(), value_width(self.heads));
        let (row, CacheSlot { cache, position, .. }) = (rows[0], self.rows[rows[0]]);
        let mut earlier = Vec::from_iter(picks.iter().map(|&pick| pick as usize));
        earlier.retain(|&pick| pick >= self.rows[row].first_seen(self.window));
        earlier.sort_unstable();
        earlier.dedup();
        let has_itself = earlier.pop_if(|last| *last == position).is_some();
        let latent =
            |&at: &usize| &self.caches[cache].blocks[at / BLOCK].values.row(head)[at % BLOCK * width..][..width];
        let (picked, queries) = (Matrix::from_rows(width, earlier.iter().map(latent)), self.queries_of(head, rows));
        let (blocks, stride) = (picked.values().chunks(BLOCK * width), earlier.len().next_multiple_of(BLOCK) + SUMS);
        let mut scores = self.latent_scores(&queries, blocks.clone(), stride);

        // The order of the softmax's sum goes by position, so the scores return to their positions for it.
        let (mut spread, mut totals) = (vec![0.0; position + 1], Vec::with_capacity(group));
        for (query, scores) in scores.rows_mut().take(group).enumerate() {
            spread.fill(f32::NEG_INFINITY);
            earlier.iter().zip(&*scores).for_each(|(&at, &score)| spread[at] = score);
            if has_itself {
                spread[position] = self.own_score(head, row, queries.row(query));
            }
            totals.push(self.exponentiate(head * group + query, &mut spread));
            scores.iter_mut().zip(earlier.iter().chain([&position])).for_each(|(share, &at)| *share = spread[at]);
        }

        let (shares, mut mixed) = (Strided { values: scores.values(), stride }, Matrix::zeros(group, width));
        let own = self.own_value(head, row);
        for (start, values) in (0..).step_by(BLOCK).zip(blocks).chain([(earlier.len(), &own[..])]) {
            kernel.add_products(group, shares.from(0, start), values, width, mixed.values_mut(), width);
        }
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
