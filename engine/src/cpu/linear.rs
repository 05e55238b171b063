//! Prepares a product of activations and weights for its kernel, and cuts it into tasks for the thread pool.

use rayon::prelude::*;

use super::kernels::{SUMS, Strided};
use super::{Kernel, each_row};
use crate::checkpoint::{StoredRows, WeightRows};
use crate::precision::bf16_bits;
use crate::{Matrix, Precision};

/// A task's weights: enough to be worth a task, and few enough to stay in the L2 cache.
const PANEL_BYTES: usize = 128 * 1024;
/// Panels hold whole kernel tiles and fill whole cache lines of the output.
const PANEL_MULTIPLE: usize = 16;
/// The most inputs in a task.
pub(super) const BLOCK_ROWS: usize = 192;
/// More for the kernel that transposes its weights anew in each task.
#[cfg(target_arch = "x86_64")]
const PACKED_BLOCK_ROWS: usize = 4 * BLOCK_ROWS;

/// With more inputs it pays to widen quantised weights once for all.
const QUANTISED_INPUTS: usize = 2;

/// `inputs * weights^T`.
pub(super) fn multiply(kernel: Kernel, inputs: &[&[f32]], weights: StoredRows, precision: Precision) -> Matrix {
    let product = Product { kernel, weights, precision };
    if let Some(pairs) = kernel.pairs_for(weights).filter(|_| precision == Precision::Bf16) {
        let paired = copies(inputs, weights.width() / 2, Precision::F32, |input, copy| {
            let pack = |&[low, high]: &[f32; 2]| f32::from_bits(bf16_bits(low) >> 16 | bf16_bits(high));
            copy.iter_mut().zip(input.as_chunks().0).for_each(|(lane, pair)| *lane = pack(pair));
        });
        return product
            .run(&rows(&paired), BLOCK_ROWS, |weights, inputs, outputs| pairs.matmul(weights, inputs, outputs));
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(packed) = kernel.packed_for(inputs.len()) {
        let width = super::kernels::Packed::interleaved_width(weights.width());
        let interleaved = copies(inputs, width, precision, |input, copy| packed.interleave(input, copy));
        let matmul = |weights: WeightRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]| {
            packed.matmul(weights, inputs, outputs)
        };
        return product.run(&rows(&interleaved), PACKED_BLOCK_ROWS, matmul);
    }
    let rounded = (precision == Precision::Bf16)
        .then(|| copies(inputs, weights.width(), precision, |input, copy| copy.copy_from_slice(input)));
    let rounded = rounded.as_ref().map(rows);
    let inputs = rounded.as_deref().unwrap_or(inputs);
    if let Some(codes) = weights.codes().filter(|_| inputs.len() <= QUANTISED_INPUTS) {
        return product.run_stored(inputs, BLOCK_ROWS, weights.width(), |weights, inputs, outputs| {
            kernel.matmul_quantised(weights, codes, inputs, outputs)
        });
    }
    product.run(inputs, BLOCK_ROWS, |weights, inputs, outputs| kernel.matmul(weights, inputs, outputs))
}

/// `inputs * weights`, summed term by term, on the calling thread.
pub(super) fn multiply_transposed(
    kernel: Kernel,
    inputs: &[&[f32]],
    weights: StoredRows,
    precision: Precision,
) -> Matrix {
    let (depth, outputs) = (weights.count(), weights.width());
    let inputs = copies(inputs, depth, precision, |input, copy| copy.copy_from_slice(input));
    let (left, width) = (Strided { values: inputs.values(), stride: depth }, outputs.next_multiple_of(SUMS));
    let terms = (PANEL_BYTES / (width * size_of::<f32>())).clamp(8, 64).min(depth);
    let (mut sums, mut panel) = (Matrix::zeros(inputs.row_count(), width), Matrix::zeros(terms, width));
    for first in (0..depth).step_by(terms) {
        kernel.with_floats(weights.slice(first..depth.min(first + terms)), &mut |rows| {
            rows.bytes
                .chunks(rows.row_bytes())
                .zip(panel.rows_mut())
                .for_each(|(row, out)| rows.encoding.widen(row, out));
            let right = &panel.values()[..rows.count() * width];
            kernel.add_products(inputs.row_count(), left.from(0, first), right, width, sums.values_mut(), width);
        });
    }
    copies(&rows(&sums), outputs, precision, |sums, copy| copy.copy_from_slice(&sums[..outputs]))
}

fn copies(inputs: &[&[f32]], width: usize, precision: Precision, copy: impl Fn(&[f32], &mut [f32]) + Sync) -> Matrix {
    let mut copies = Matrix::zeros(inputs.len(), width);
    each_row(&mut copies, precision, |index, row| copy(inputs[index], row));
    copies
}

fn rows(matrix: &Matrix) -> Vec<&[f32]> {
    matrix.rows().collect()
}

struct Product<'a> {
    kernel: Kernel,
    weights: StoredRows<'a>,
    precision: Precision,
}

impl Product<'_> {
    fn run(
        &self,
        inputs: &[&[f32]],
        most_rows: usize,
        matmul: impl Fn(WeightRows, &[&[f32]], &mut [&mut [f32]]) + Sync,
    ) -> Matrix {
        let value_bytes =
            if let StoredRows::Plain(rows) = self.weights { rows.encoding.bytes() } else { size_of::<f32>() };
        self.run_stored(inputs, most_rows, value_bytes * self.weights.width(), |panel, inputs, outputs| {
            self.kernel.with_floats(panel, &mut |panel| matmul(panel, inputs, outputs))
        })
    }

    /// `row_bytes` is the room that a row of weights takes in the cache.
    fn run_stored(
        &self,
        inputs: &[&[f32]],
        most_rows: usize,
        row_bytes: usize,
        matmul: impl Fn(StoredRows, &[&[f32]], &mut [&mut [f32]]) + Sync,
    ) -> Matrix {
        let (weights, outputs) = (self.weights, self.weights.count());
        let panel = (PANEL_BYTES / row_bytes).max(1).next_multiple_of(PANEL_MULTIPLE);
        // Blocks of even size, since a last one of a few rows would read all weights for little.
        let block_rows = inputs.len().div_ceil(inputs.len().div_ceil(most_rows).max(1)).max(1);
        let mut product = Matrix::zeros(inputs.len(), outputs);
        let blocks = product.values_mut().par_chunks_mut(block_rows * outputs).zip(inputs.par_chunks(block_rows));
        blocks.with_max_len(1).for_each(|(block, inputs)| {
            // Panel after panel, each input's part of the output.
            let mut rows: Vec<_> = block.chunks_exact_mut(outputs).map(|row| row.chunks_mut(panel)).collect();
            let mut parts = Vec::with_capacity(outputs.div_ceil(panel) * inputs.len());
            for _ in 0..outputs.div_ceil(panel) {
                parts.extend(rows.iter_mut().filter_map(Iterator::next));
            }
            parts.par_chunks_exact_mut(inputs.len()).with_max_len(1).enumerate().for_each(|(index, parts)| {
                let first = index * panel;
                matmul(weights.slice(first..outputs.min(first + panel)), inputs, parts);
                parts.iter_mut().for_each(|part| self.precision.round(part));
            });
        });
        product
    }
}
