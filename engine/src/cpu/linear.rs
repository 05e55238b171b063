//! Prepares a product of activations and weights for its kernel, and cuts it into tasks for the thread pool.

use rayon::prelude::*;

use super::kernels::{Blocking, Packed};
use super::{Kernel, each_row};
use crate::formats::{Encoding, StoredRows};
use crate::precision::bf16_bits;
use crate::{Matrix, Precision};

/// The size of a panel, which is the weights of one task: enough to be worth a task, and small enough to stay in the L2
/// cache.
const PANEL_BYTES: usize = 128 * 1024;

/// Panels hold whole kernel tiles and fill whole cache lines of the output.
const PANEL_MULTIPLE: usize = 32;

/// The most inputs in a task.
pub(super) const BLOCK_ROWS: usize = 192;

/// The form in which a kernel takes a block of inputs. A precision is what they are rounded to.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Plain(Precision),
    Packed(Packed, Precision),
    /// Two bf16 values in each lane.
    Paired,
    Integers(Blocking),
}

/// The precision that a product's input is rounded to, unless it is quantised.
pub(super) fn input_rounding(weights: StoredRows, precision: Precision) -> Precision {
    match (precision, weights) {
        (Precision::Bf16, _) => Precision::Bf16,
        (Precision::Int8, StoredRows::Plain(rows)) if rows.encoding == Encoding::Bf16 => Precision::Bf16,
        (Precision::Int8 | Precision::F32, _) => Precision::F32,
    }
}

impl Form {
    fn of(kernel: Kernel, inputs: usize, weights: StoredRows, precision: Precision) -> Self {
        let rounding = input_rounding(weights, precision);
        match Blocking::of(weights) {
            Some(blocking) if precision == Precision::Int8 => Self::Integers(blocking),
            _ if rounding == Precision::Bf16 && kernel.pairs_for(weights).is_some() => Self::Paired,
            _ => kernel
                .packed_for(inputs, weights)
                .map_or(Self::Plain(rounding), |packed| Self::Packed(packed, rounding)),
        }
    }

    /// Returns the inputs in this form, or `None` if they serve as they are.
    fn prepare(self, kernel: Kernel, inputs: &[&[f32]]) -> Option<Matrix> {
        let width = inputs[0].len();
        Some(match self {
            Self::Plain(Precision::F32) => return None,
            Self::Plain(rounding) => copies(inputs, width, |input, copy| {
                copy.copy_from_slice(input);
                rounding.round(copy);
            }),
            Self::Packed(packed, rounding) => {
                let tiles: Vec<_> = packed.tiles(inputs.len()).collect();
                let mut interleaved = Matrix::unfilled(tiles.len(), packed.tile_width(width));
                each_row(&mut interleaved, Precision::F32, |tile, row| {
                    kernel.interleave(&inputs[tiles[tile].clone()], row);
                    rounding.round(row);
                });
                interleaved
            }
            Self::Paired => copies(inputs, width / 2, |input, copy| {
                let pack = |&[low, high]: &[f32; 2]| f32::from_bits(bf16_bits(low) >> 16 | bf16_bits(high));
                copy.iter_mut().zip(input.as_chunks().0).for_each(|(lane, pair)| *lane = pack(pair));
            }),
            Self::Integers(blocking) => {
                copies(inputs, blocking.parts(width).end, |input, copy| kernel.quantise(blocking, input, copy))
            }
        })
    }

    fn multiply(self, kernel: Kernel, panel: StoredRows, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) {
        match (self, panel.codes().filter(|_| inputs.len() <= kernel.quantised_inputs()), kernel.pairs_for(panel)) {
            (Self::Integers(blocking), ..) => kernel.matmul_integers(blocking, panel, inputs, outputs),
            (Self::Packed(..), ..) => {
                kernel.with_floats(panel, &mut |panel| kernel.matmul_packed(panel, inputs, outputs))
            }
            (Self::Paired, _, Some(pairs)) => {
                kernel.with_floats(panel, &mut |panel| pairs.matmul(panel, inputs, outputs))
            }
            (_, Some(codes), _) => kernel.matmul_quantised(kernel, panel, codes, inputs, outputs),
            (_, None, _) => kernel.with_floats(panel, &mut |panel| kernel.matmul(panel, inputs, outputs)),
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
    let forms = weights.map(|weights| Form::of(kernel, inputs.len(), weights, precision));
    // Weights of one form share the inputs that are prepared for the first of them.
    let first_of = |index: usize| forms.iter().position(|&form| form == forms[index]).unwrap_or(index);
    for (index, (weights, block)) in weights.into_iter().zip(outputs).enumerate() {
        let (count, size) =
            (weights.count(), panel_rows(forms[index], weights, inputs.len() <= kernel.quantised_inputs()));
        let mut rows: Vec<_> = block.chunks_exact_mut(count).map(|row| row.chunks_mut(size)).collect();
        parts.reserve(count.div_ceil(size) * inputs.len());
        for first in (0..count).step_by(size) {
            panels.push((first_of(index), weights.slice(first..count.min(first + size))));
            parts.extend(rows.iter_mut().filter_map(Iterator::next));
        }
    }
    let prepared: [_; N] =
        std::array::from_fn(|index| (first_of(index) == index).then(|| forms[index].prepare(kernel, inputs)).flatten());
    let rows = prepared.each_ref().map(|matrix| matrix.as_ref().map(|matrix| Vec::from_iter(matrix.rows())));
    parts.par_chunks_exact_mut(inputs.len()).zip(panels).with_max_len(1).for_each(|(parts, (index, panel))| {
        forms[index].multiply(kernel, panel, rows[index].as_deref().unwrap_or(inputs), parts);
        parts.iter_mut().for_each(|part| precision.round(part));
    });
}

fn panel_rows(form: Form, weights: StoredRows, has_few_inputs: bool) -> usize {
    let value_bytes = match weights {
        StoredRows::Plain(rows) => rows.encoding.bytes(),
        _ if matches!(form, Form::Integers(_)) => 1,
        _ if has_few_inputs && weights.codes().is_some() => 1,
        _ => size_of::<f32>(),
    };
    (PANEL_BYTES / (value_bytes * weights.width())).max(1).next_multiple_of(PANEL_MULTIPLE)
}

pub(super) fn copies(inputs: &[&[f32]], width: usize, copy: impl Fn(&[f32], &mut [f32]) + Sync) -> Matrix {
    let mut copies = Matrix::unfilled(inputs.len(), width);
    each_row(&mut copies, Precision::F32, |index, row| copy(inputs[index], row));
    copies
}
