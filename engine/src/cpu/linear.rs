//! Prepares a product of activations and weights for its kernel, and cuts it into tasks for the thread pool.

use rayon::prelude::*;

use super::kernels::PairKernel;
use super::{Kernel, each_row};
use crate::formats::StoredRows;
use crate::precision::bf16_bits;
use crate::{Matrix, Precision};

/// The size of a panel, which is the weights of one task: enough to be worth a task, and small enough to stay in the L2
/// cache.
const PANEL_BYTES: usize = 128 * 1024;

/// Panels hold whole kernel tiles and fill whole cache lines of the output.
const PANEL_MULTIPLE: usize = 16;

/// The most inputs in a task.
pub(super) const BLOCK_ROWS: usize = 192;

/// The most inputs that are multiplied by quantised weights directly. With more, it pays to dequantise a panel once.
const QUANTISED_INPUTS: usize = 2;

/// A block of inputs, in the form that its kernel takes.
enum Prepared {
    /// Inputs in their usual layout: a copy that is rounded to bf16, or `None` if the originals serve.
    Plain(Option<Matrix>),
    Paired(PairKernel, Matrix),
    #[cfg(target_arch = "x86_64")]
    Packed(super::kernels::Packed, Matrix),
}

impl Prepared {
    fn new(kernel: Kernel, inputs: &[&[f32]], weights: &[StoredRows], precision: Precision) -> Self {
        let (width, is_rounded) = (weights[0].width(), precision == Precision::Bf16);
        let pairs = weights.iter().map(|&weights| kernel.pairs_for(weights)).reduce(Option::and).flatten();
        if is_rounded && let Some(pairs) = pairs {
            let pack = |&[low, high]: &[f32; 2]| f32::from_bits(bf16_bits(low) >> 16 | bf16_bits(high));
            let paired = copies(inputs, width / 2, Precision::F32, |input, copy| {
                copy.iter_mut().zip(input.as_chunks().0).for_each(|(lane, pair)| *lane = pack(pair));
            });
            return Self::Paired(pairs, paired);
        }
        #[cfg(target_arch = "x86_64")]
        if let Some(packed) = kernel.packed_for(inputs.len(), weights[0]) {
            let tiles: Vec<_> = packed.tiles(inputs.len()).collect();
            let mut interleaved = Matrix::unfilled(tiles.len(), packed.tile_width(width));
            each_row(&mut interleaved, precision, |tile, row| packed.interleave(&inputs[tiles[tile].clone()], row));
            return Self::Packed(packed, interleaved);
        }
        Self::Plain(is_rounded.then(|| copies(inputs, width, precision, |input, copy| copy.copy_from_slice(input))))
    }

    /// The prepared rows, or `None` if the original inputs serve as they are.
    fn rows(&self) -> Option<Vec<&[f32]>> {
        match self {
            Self::Plain(rounded) => rounded.as_ref().map(rows),
            Self::Paired(_, paired) => Some(rows(paired)),
            #[cfg(target_arch = "x86_64")]
            Self::Packed(_, tiles) => Some(rows(tiles)),
        }
    }

    fn multiply(&self, kernel: Kernel, panel: StoredRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
        match (self, panel.codes().filter(|_| inputs.len() <= QUANTISED_INPUTS)) {
            (Self::Plain(_), Some(codes)) => kernel.matmul_quantised(panel, codes, inputs, outputs),
            (Self::Plain(_), None) => kernel.with_floats(panel, &mut |panel| kernel.matmul(panel, inputs, outputs)),
            (Self::Paired(pairs, _), _) => kernel.with_floats(panel, &mut |panel| pairs.matmul(panel, inputs, outputs)),
            #[cfg(target_arch = "x86_64")]
            (Self::Packed(packed, _), _) => {
                kernel.with_floats(panel, &mut |panel| packed.matmul(panel, inputs, outputs))
            }
        }
    }
}

/// Computes `inputs * weights^T`.
pub(super) fn multiply(kernel: Kernel, inputs: &[&[f32]], weights: StoredRows, precision: Precision) -> Matrix {
    let [product] = multiply_each(kernel, inputs, [weights], precision);
    product
}

/// Computes `inputs * weights^T` for several weights, which share the preparation of the inputs and one round of tasks.
pub(super) fn multiply_each<const N: usize>(
    kernel: Kernel,
    inputs: &[&[f32]],
    weights: [StoredRows; N],
    precision: Precision,
) -> [Matrix; N] {
    // The blocks are of nearly equal size, since a last block of a few rows would read all the weights for little work.
    let block_rows = inputs.len().div_ceil(inputs.len().div_ceil(BLOCK_ROWS).max(1)).max(1);
    let mut products = weights.map(|weights| Matrix::unfilled(inputs.len(), weights.count()));
    let mut parts = products.each_mut().map(|product| {
        let size = block_rows * product.width();
        product.values_mut().chunks_mut(size.max(1))
    });
    let with_outputs = |inputs| (inputs, parts.each_mut().map(|blocks| blocks.next().unwrap_or_default()));
    let blocks: Vec<_> = inputs.chunks(block_rows).map(with_outputs).collect();
    blocks
        .into_par_iter()
        .with_max_len(1)
        .for_each(|(inputs, outputs)| multiply_block(kernel, inputs, weights, outputs, precision));
    products
}

fn multiply_block<const N: usize>(
    kernel: Kernel,
    inputs: &[&[f32]],
    weights: [StoredRows; N],
    outputs: [&mut [f32]; N],
    precision: Precision,
) {
    // `parts` holds, for each panel in turn, every input's slice of the output.
    let (mut panels, mut parts) = (Vec::new(), Vec::new());
    for (weights, block) in weights.into_iter().zip(outputs) {
        let (count, size) = (weights.count(), panel_rows(weights, inputs.len()));
        let mut rows: Vec<_> = block.chunks_exact_mut(count).map(|row| row.chunks_mut(size)).collect();
        parts.reserve(count.div_ceil(size) * inputs.len());
        for first in (0..count).step_by(size) {
            panels.push(weights.slice(first..count.min(first + size)));
            parts.extend(rows.iter_mut().filter_map(Iterator::next));
        }
    }
    let prepared = Prepared::new(kernel, inputs, &weights, precision);
    let rows = prepared.rows();
    parts.par_chunks_exact_mut(inputs.len()).zip(panels).with_max_len(1).for_each(|(parts, panel)| {
        prepared.multiply(kernel, panel, rows.as_deref().unwrap_or(inputs), parts);
        parts.iter_mut().for_each(|part| precision.round(part));
    });
}

fn panel_rows(weights: StoredRows, inputs: usize) -> usize {
    let value_bytes = match weights {
        StoredRows::Plain(rows) => rows.encoding.bytes(),
        _ if inputs <= QUANTISED_INPUTS && weights.codes().is_some() => 1,
        _ => size_of::<f32>(),
    };
    (PANEL_BYTES / (value_bytes * weights.width())).max(1).next_multiple_of(PANEL_MULTIPLE)
}

pub(super) fn copies(
    inputs: &[&[f32]],
    width: usize,
    precision: Precision,
    copy: impl Fn(&[f32], &mut [f32]) + Sync,
) -> Matrix {
    let mut copies = Matrix::unfilled(inputs.len(), width);
    each_row(&mut copies, precision, |index, row| copy(inputs[index], row));
    copies
}

fn rows(matrix: &Matrix) -> Vec<&[f32]> {
    matrix.rows().collect()
}
