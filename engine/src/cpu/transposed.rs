//! The product of activations and weights that have a row for each input value. Every product of the backward pass is
//! of this kind.
//!
//! The weights are widened a slab at a time, into strips of a few columns. A task adds a slab's terms to one strip of
//! the output for a block of inputs, so each sum still runs term by term in one thread.

use rayon::prelude::*;

use super::Kernel;
use super::kernels::Strided;
use super::linear::{copies, input_rounding};
use crate::formats::StoredRows;
use crate::{Matrix, Precision};

/// The columns in a strip, which is the widest tile of any kernel.
const STRIP: usize = 64;

/// The rows of weights that are widened together. A strip of that many stays in the L1 cache.
const TERMS: usize = 96;

/// With few inputs the widening is most of the work, and smaller pieces keep it in the cache.
const FEW_INPUTS: usize = 6;
const TERMS_FOR_FEW: usize = 16;

/// The pieces in a slab.
const PIECES: usize = 6;

/// The most inputs in a task.
const BLOCK_ROWS: usize = 96;

/// Computes `inputs * weights`.
pub(super) fn multiply(kernel: Kernel, inputs: &[&[f32]], weights: StoredRows, precision: Precision) -> Matrix {
    let (count, depth, strips) = (inputs.len(), weights.count(), weights.width().div_ceil(STRIP));
    let terms = depth.min(if count < FEW_INPUTS { TERMS_FOR_FEW } else { TERMS });
    // The padding keeps rows from mapping to the same sets of the CPU cache.
    let stride = depth + STRIP / 4;
    let inputs = copies(inputs, stride, |input, copy| {
        copy[..depth].copy_from_slice(input);
        input_rounding(weights, precision).round(&mut copy[..depth]);
    });
    let (left, block) = (Strided { values: inputs.values(), stride }, BLOCK_ROWS.min(count).max(1));
    let mut product = Matrix::unfilled(count, weights.width());
    // Each task has one strip of the output, as a part of each of its rows.
    let mut tasks: Vec<Vec<&mut [f32]>> = Vec::new();
    tasks.resize_with(count.div_ceil(block) * strips, || Vec::with_capacity(block));
    for (index, row) in product.rows_mut().enumerate() {
        tasks[index / block * strips..].iter_mut().zip(row.chunks_mut(STRIP)).for_each(|(task, part)| task.push(part));
    }
    let mut slab = Matrix::unfilled(PIECES.min(depth.div_ceil(terms)), strips * terms * STRIP);
    for first in (0..depth).step_by(terms * PIECES) {
        let pieces: Vec<_> = (first..depth).step_by(terms).take(PIECES).map(|at| at..depth.min(at + terms)).collect();
        let widened = slab.values_mut().par_chunks_exact_mut(strips * terms * STRIP);
        widened.zip(&pieces).for_each(|(to, piece)| widen(kernel, weights.slice(piece.clone()), to, terms));
        tasks.par_iter_mut().enumerate().for_each(|(task, parts)| {
            let (row, strip) = (task / strips * block, task % strips);
            // The sums lie together while they grow, so that they stay in the L1 cache.
            let mut sums = Matrix::zeros(parts.len(), STRIP);
            if first > 0 {
                sums.rows_mut().zip(&*parts).for_each(|(sums, part)| sums[..part.len()].copy_from_slice(part));
            }
            for (piece, widened) in pieces.iter().zip(slab.rows()) {
                let right = &widened[strip * terms * STRIP..][..piece.len() * STRIP];
                kernel.add_products(parts.len(), left.from(row, piece.start), right, STRIP, sums.values_mut(), STRIP);
            }
            parts.iter_mut().zip(sums.rows()).for_each(|(part, sums)| part.copy_from_slice(&sums[..part.len()]));
            if first + terms * PIECES >= depth {
                parts.iter_mut().for_each(|part| precision.round(part));
            }
        });
    }
    product
}

/// Writes `weights` as f32, strip after strip. Each strip has room for `terms` rows.
fn widen(kernel: Kernel, weights: StoredRows, to: &mut [f32], terms: usize) {
    kernel.with_floats(weights, &mut |rows| {
        for (term, row) in rows.bytes.chunks(rows.row_bytes()).enumerate() {
            for (part, strip) in row.chunks(STRIP * rows.encoding.bytes()).zip(to.chunks_exact_mut(terms * STRIP)) {
                let (values, padding) = strip[term * STRIP..][..STRIP].split_at_mut(part.len() / rows.encoding.bytes());
                rows.encoding.widen(part, values);
                padding.fill(0.0);
            }
        }
    });
}
