//! The adjoint of causal attention over whole items.
//!
//! A key's gradient is a sum over all later queries. A task therefore takes one item and a few query heads that share a
//! key, and goes through them in a fixed order. It computes the attention probabilities again, a tile at a time.

use std::ops::Range;
use std::slice;

use rayon::prelude::*;

use crate::Matrix;
use crate::Precision::F32;
use crate::architecture::Heads;
use crate::cpu::kernels::{SUMS, Strided};
use crate::cpu::{Cpu, Kernel, add, each_row};

/// The number of queries in a tile, and of keys in a block.
const TILE: usize = 64;

/// The most query heads in a task. Latent attention has a single key head, which would otherwise be a single task.
const HEADS_IN_TASK: usize = 8;

type AttentionTrace = crate::adjoints::AttentionTrace<Matrix>;

struct Task<'a> {
    kernel: Kernel,
    trace: &'a AttentionTrace,
    sinks: &'a [f32],
    item: Range<usize>,
    key_head: usize,
    query_heads: Range<usize>,
}

/// One task's gradients for one loss, with a row for each position and padded columns.
struct Part {
    /// A matrix for each of the task's query heads.
    queries: Vec<Matrix>,
    keys: Matrix,
    values: Matrix,
}

impl Part {
    /// The matrices of the queries, the keys and the values, each for consecutive heads.
    fn heads(&self) -> [&[Matrix]; 3] {
        [&self.queries, slice::from_ref(&self.keys), slice::from_ref(&self.values)]
    }
}

impl Cpu {
    /// Returns the gradients of the queries, the keys and the values.
    pub(super) fn through_attention(&self, gradient: &Matrix, trace: &AttentionTrace) -> [Matrix; 3] {
        let sinks = &trace.sinks.as_ref().map_or(Vec::new(), |sinks| self.weights(sinks).to_f32());
        let (Heads { queries, key_values, size, value_size, .. }, count) = (trace.heads, trace.rows.len());
        let (group, mut tasks, mut start) = (queries / key_values, Vec::new(), 0);
        for rows in trace.rows.chunk_by(|a, b| a.cache == b.cache) {
            for key_head in 0..key_values {
                let end = (key_head + 1) * group;
                tasks.extend((key_head * group..end).step_by(HEADS_IN_TASK).map(|first| {
                    let (item, query_heads) = (start..start + rows.len(), first..end.min(first + HEADS_IN_TASK));
                    Task { kernel: self.kernel, trace, sinks, item, key_head, query_heads }
                }));
            }
            start += rows.len();
        }
        let parts: Vec<Vec<Part>> = tasks.par_iter().with_max_len(1).map(|task| task.run(gradient)).collect();

        // A row gathers its terms from the tasks of its item in their order, whichever thread sums it.
        std::array::from_fn(|input| {
            let mut total = Matrix::unfilled(gradient.row_count(), trace.queries_keys_values[input].width());
            let size = [size, size, value_size][input];
            each_row(&mut total, F32, |index, sums| {
                let (loss, row) = (index / count, index % count);
                let own = tasks.partition_point(|task| task.item.end <= row)
                    ..tasks.partition_point(|task| task.item.start <= row);
                sums.fill(0.0);
                for (task, parts) in tasks[own.clone()].iter().zip(&parts[own]) {
                    let first_head = [task.query_heads.start, task.key_head, task.key_head][input];
                    for (sums, part) in sums[first_head * size..].chunks_mut(size).zip(parts[loss].heads()[input]) {
                        add(sums, part.row(row - task.item.start));
                    }
                }
            });
            total
        })
    }
}

/// Copies one head of some rows into a matrix of `count` rows, padded with zeros to the kernel's width.
fn head_of(matrix: &Matrix, rows: Range<usize>, count: usize, head: usize, size: usize) -> Matrix {
    let mut copy = Matrix::zeros(count, size.next_multiple_of(SUMS));
    for (to, row) in copy.rows_mut().zip(rows) {
        to[..size].copy_from_slice(&matrix.row(row)[head * size..][..size]);
    }
    copy
}

impl Task<'_> {
    fn run(&self, gradient: &Matrix) -> Vec<Part> {
        let AttentionTrace { queries_keys_values: [queries, keys, values], heads, output, rows, window, .. } =
            self.trace;
        let (length, padded) = (self.item.len(), self.item.len().next_multiple_of(TILE));
        let keys = head_of(keys, self.item.clone(), padded, self.key_head, heads.size);
        let values = head_of(values, self.item.clone(), padded, self.key_head, heads.value_size);
        let blocks = |matrix: &Matrix| {
            let transposed = |block| self.kernel.transposed(block, matrix.width());
            Vec::from_iter(matrix.values().chunks(TILE * matrix.width()).map(transposed))
        };
        let (key_blocks, value_blocks) = (blocks(&keys), blocks(&values));
        let empty = |_| Part {
            queries: vec![Matrix::zeros(length, keys.width()); self.query_heads.len()],
            keys: Matrix::zeros(padded, keys.width()),
            values: Matrix::zeros(padded, values.width()),
        };
        let mut parts: Vec<Part> = (0..gradient.row_count() / rows.len()).map(empty).collect();

        for (place, head) in self.query_heads.clone().enumerate() {
            for start in (0..length).step_by(TILE) {
                let tile = self.item.start + start..self.item.start + length.min(start + TILE);
                let (count, first_block) = (tile.len(), rows[tile.start].first_seen(*window) / TILE);
                let (seen_blocks, origin) = (first_block..start / TILE + 1, first_block * TILE);
                let queries = head_of(queries, tile.clone(), count, head, heads.size);
                let mut shares = self.times_blocks(&queries, &key_blocks[seen_blocks.clone()]);
                shares.rows_mut().zip(tile.clone()).for_each(|(scores, row)| self.normalise(scores, row, head, origin));
                let shares_by_key = self.kernel.transposed(shares.values(), shares.width());

                for (loss, part) in parts.iter_mut().enumerate() {
                    let own = loss * rows.len() + tile.start..loss * rows.len() + tile.end;
                    let mixed = head_of(gradient, own, count, head, heads.value_size);
                    let mut scores = self.times_blocks(&mixed, &value_blocks[seen_blocks.clone()]);
                    for (index, scores) in scores.rows_mut().enumerate() {
                        let output = &output.row(tile.start + index)[head * heads.value_size..][..heads.value_size];
                        let mean = self.kernel.dot(&mixed.row(index)[..heads.value_size], output);
                        let terms = scores.iter_mut().zip(shares.row(index));
                        terms.for_each(|(score, share)| *score = (*score - mean) * share * heads.scale);
                    }
                    let seen_keys = &keys.values()[origin * keys.width()..][..scores.width() * keys.width()];
                    self.add_product(&scores, seen_keys, &mut part.queries[place], start);
                    let scores_by_key = self.kernel.transposed(scores.values(), scores.width());
                    self.add_product(&scores_by_key, queries.values(), &mut part.keys, origin);
                    self.add_product(&shares_by_key, mixed.values(), &mut part.values, origin);
                }
            }
        }
        parts
    }

    /// Turns a row's scores, which begin at the position `origin`, into its attention probabilities.
    fn normalise(&self, scores: &mut [f32], row: usize, head: usize, origin: usize) {
        let (slot, picks) = (self.trace.rows[row], self.trace.picks.as_ref().and_then(|picks| picks[row].as_deref()));
        if let Some(picks) = picks {
            let picked: Vec<f32> = picks.iter().map(|&at| scores[at as usize]).collect();
            scores.fill(f32::NEG_INFINITY);
            picks.iter().zip(picked).for_each(|(&at, score)| scores[at as usize] = score);
        }
        let (earlier, later) = scores.split_at_mut(slot.position + 1 - origin);
        let (unseen, seen) = earlier.split_at_mut(slot.first_seen(self.trace.window) - origin);
        [unseen, later].into_iter().for_each(|scores| scores.fill(0.0));
        let sink = self.sinks.get(head).copied().unwrap_or(f32::NEG_INFINITY);
        let total = self.kernel.exponentiate(seen, self.trace.heads.scale, sink);
        seen.iter_mut().for_each(|share| *share /= total);
    }

    /// Multiplies `left` by transposed blocks that stand side by side.
    fn times_blocks(&self, left: &Matrix, blocks: &[Matrix]) -> Matrix {
        let (count, width) = (left.row_count(), blocks.len() * TILE);
        let (mut product, left) =
            (Matrix::zeros(count, width), Strided { values: left.values(), stride: left.width() });
        for (index, block) in blocks.iter().enumerate() {
            self.kernel.add_products(
                count,
                left,
                block.values(),
                TILE,
                &mut product.values_mut()[index * TILE..],
                width,
            );
        }
        product
    }

    /// Adds `left * right` to the rows of `total` from `first` on.
    fn add_product(&self, left: &Matrix, right: &[f32], total: &mut Matrix, first: usize) {
        let (width, rows) = (total.width(), Strided { values: left.values(), stride: left.width() });
        self.kernel.add_products(left.row_count(), rows, right, width, &mut total.values_mut()[first * width..], width);
    }
}
