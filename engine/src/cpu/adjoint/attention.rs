//! The adjoint of causal attention over whole items.
//!
//! A key's gradient is a sum over all later queries. A task therefore takes one item and a few query heads that share a
//! key, and goes through them in a fixed order. It computes the attention probabilities again, a tile at a time.

use std::ops::Range;

use rayon::prelude::*;

use crate::Matrix;
use crate::architecture::Heads;
use crate::cpu::kernels::{SUMS, Strided};
use crate::cpu::{Cpu, Kernel, add};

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

        let mut totals =
            trace.queries_keys_values.each_ref().map(|input| Matrix::zeros(gradient.row_count(), input.width()));
        for (task, parts) in tasks.iter().zip(parts) {
            for (loss, Part { queries, keys, values }) in parts.iter().enumerate() {
                let mut add_head = |total: usize, head: usize, size: usize, part: &Matrix| {
                    for (row, values) in task.item.clone().zip(part.rows()) {
                        add(&mut totals[total].row_mut(loss * count + row)[head * size..][..size], values);
                    }
                };
                task.query_heads.clone().zip(queries).for_each(|(head, queries)| add_head(0, head, size, queries));
                add_head(1, task.key_head, size, keys);
                add_head(2, task.key_head, value_size, values);
            }
        }
        totals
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

fn transposed(matrix: &Matrix, rows: Range<usize>) -> Matrix {
    let mut result = Matrix::unfilled(matrix.width(), rows.len());
    let (values, width) = (matrix.values(), matrix.width());
    for (column, to) in result.rows_mut().enumerate() {
        to.iter_mut().zip(rows.clone()).for_each(|(to, row)| *to = values[row * width + column]);
    }
    result
}

impl Task<'_> {
    fn run(&self, gradient: &Matrix) -> Vec<Part> {
        let AttentionTrace { queries_keys_values: [queries, keys, values], heads, output, rows, window, .. } =
            self.trace;
        let (length, padded) = (self.item.len(), self.item.len().next_multiple_of(TILE));
        let keys = head_of(keys, self.item.clone(), padded, self.key_head, heads.size);
        let values = head_of(values, self.item.clone(), padded, self.key_head, heads.value_size);
        let blocks =
            |matrix: &Matrix| Vec::from_iter((0..padded).step_by(TILE).map(|at| transposed(matrix, at..at + TILE)));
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
                let shares_by_key = transposed(&shares, 0..count);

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
                    self.add_product(&transposed(&scores, 0..count), queries.values(), &mut part.keys, origin);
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
