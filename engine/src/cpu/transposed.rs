//! The product of activations and weights that have a row for each input value. Every product of the backward pass is
//! of this kind.
//!
//! The weights are widened a slab at a time, into strips of a few columns. A task adds a slab's terms to one band of
//! the output for a block of inputs, so each sum still runs term by term in one thread.

use rayon::prelude::*;

use super::Kernel;
use super::kernels::Strided;
use super::linear::{copies, input_rounding};
use crate::formats::StoredRows;
use crate::{Matrix, Precision};

/// The columns of the output that a task has, which are a whole number of strips for every kernel.
const BAND: usize = 64;

/// The rows of weights in a piece, which one task widens. A strip of that many stays in the L1 cache.
const TERMS: usize = 96;

/// The pieces in a slab.
const PIECES: usize = 6;

/// The most inputs in a task.
const BLOCK_ROWS: usize = 96;

/// With few inputs the widening is most of the work, and smaller pieces keep it in the cache.
const FEW_INPUTS: usize = 6;
const TERMS_FOR_FEW: usize = 16;

/// Computes `inputs * weights`.
pub(super) fn multiply(kernel: Kernel, inputs: &[&[f32]], weights: StoredRows, precision: Precision) -> Matrix {
    let (count, depth, bands) = (inputs.len(), weights.count(), weights.width().div_ceil(BAND));
    let strip = kernel.strip_width();
    let terms = depth.min(if count < FEW_INPUTS { TERMS_FOR_FEW } else { TERMS });

    // The padding keeps rows from mapping to the same sets of the CPU cache.
    let stride = depth + BAND / 4;
    let inputs = copies(inputs, stride, |input, copy| {
        copy[..depth].copy_from_slice(input);
        input_rounding(weights, precision).round(&mut copy[..depth]);
    });
    let (left, block) = (Strided { values: inputs.values(), stride }, BLOCK_ROWS.min(count).max(1));
    let mut product = Matrix::unfilled(count, weights.width());
    // Each task has one band of the output, as a part of each of its rows.
    let mut tasks: Vec<Vec<&mut [f32]>> = Vec::new();
    tasks.resize_with(count.div_ceil(block) * bands, || Vec::with_capacity(block));
    for (index, row) in product.rows_mut().enumerate() {
        tasks[index / block * bands..].iter_mut().zip(row.chunks_mut(BAND)).for_each(|(task, part)| task.push(part));
    }
    let mut slab = Matrix::unfilled(PIECES.min(depth.div_ceil(terms)), bands * terms * BAND);
    for first in (0..depth).step_by(terms * PIECES) {
        let pieces: Vec<_> = (first..depth).step_by(terms).take(PIECES).map(|at| at..depth.min(at + terms)).collect();
        let widened = slab.values_mut().par_chunks_exact_mut(bands * terms * BAND);
        widened.zip(&pieces).for_each(|(to, piece)| {
            kernel.with_floats(weights.slice(piece.clone()), &mut |rows| kernel.widen_strips(rows, to, terms))
        });
        tasks.par_iter_mut().enumerate().for_each(|(task, parts)| {
            let (row, band) = (task / bands * block, task % bands);
            // The sums lie together while they grow, so that they stay in the L1 cache.
            let mut sums = Matrix::zeros(parts.len(), BAND);
            if first > 0 {
                sums.rows_mut().zip(&*parts).for_each(|(sums, part)| sums[..part.len()].copy_from_slice(part));
            }
            for (piece, widened) in pieces.iter().zip(slab.rows()) {
                let strips = widened[band * terms * BAND..][..terms * BAND].chunks(terms * strip);
                for (column, right) in (0..parts[0].len()).step_by(strip).zip(strips) {
                    let (right, out) = (&right[..piece.len() * strip], &mut sums.values_mut()[column..]);
                    kernel.add_products(parts.len(), left.from(row, piece.start), right, strip, out, BAND);
                }
            }
            parts.iter_mut().zip(sums.rows()).for_each(|(part, sums)| part.copy_from_slice(&sums[..part.len()]));
            if first + terms * PIECES >= depth {
                parts.iter_mut().for_each(|part| precision.round(part));
            }
        });
    }
    product
}
