//! Products with weights. All parts of one go to a single launch, as do other products that are ready by then.

use std::ops::Range;

use anyhow::Result;

use super::queue::{Queue, Tensor, Uses, address_of};
use super::records::{self, Kernel};
use super::steps::rounds;
use super::weights::DeviceLinear;
use crate::Precision;

/// The rows and columns that one block computes, in the kernels for plain and for transposed weights.
const SIDE: usize = 32;
const TRANSPOSED_SIDE: usize = 64;

/// One projection of some rows. Its inputs and its outputs may be only some of their tensors' columns.
pub(super) struct Part<'a> {
    pub linear: &'a DeviceLinear,
    pub rows: Range<usize>,
    pub input_column: usize,
    pub output_column: usize,
}

impl<'a> Part<'a> {
    pub fn new(linear: &'a DeviceLinear, rows: Range<usize>) -> Self {
        Self { linear, rows, input_column: 0, output_column: 0 }
    }
}

/// The input of a product.
#[derive(Clone, Copy)]
pub(super) struct Input<'a> {
    pub tensor: &'a Tensor,
    /// The input's row for each row of the output, if they are not the same.
    pub gather: Option<&'a Tensor>,
    /// A factor for each row of the output.
    pub row_scales: Option<&'a Tensor>,
}

impl<'a> From<&'a Tensor> for Input<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { tensor, gather: None, row_scales: None }
    }
}

impl Queue {
    /// Computes a tensor of this shape from `parts`, whose weights are all transposed or all not.
    pub fn project(
        &self,
        input: Input,
        parts: &[Part],
        [rows, width]: [usize; 2],
        precision: Precision,
    ) -> Result<Tensor> {
        let (Input { tensor, gather, row_scales }, output) = (input, self.allocate(rows, width)?);
        let is_transposed = parts.iter().any(|part| part.linear.transposed);
        let (kernel, side) =
            if is_transposed { (Kernel::MultiplyTransposed, TRANSPOSED_SIDE) } else { (Kernel::Multiply, SIDE) };
        let weights = parts.iter().flat_map(|part| part.linear.rows.memory.iter().chain(&part.linear.bias));
        let reads = weights.chain([tensor]).chain(gather).chain(row_scales).collect();
        self.enqueue(kernel, Uses { reads, writes: vec![&output], ..Uses::default() }, |launch| {
            for &Part { linear, ref rows, input_column, output_column } in parts {
                let from_first_row = |list: Option<&Tensor>| list.map_or(0, |list| list.at(rows.start, 0));
                launch.push(records::Product {
                    weights: linear.rows.record,
                    input: tensor.at(if gather.is_some() { 0 } else { rows.start }, input_column),
                    gather: from_first_row(gather),
                    output: output.at(rows.start, output_column),
                    bias: address_of(linear.bias.as_ref()),
                    row_scales: from_first_row(row_scales),
                    input_stride: tensor.width as u32,
                    output_stride: width as u32,
                    rows: rows.len() as u32,
                    weight_rows: linear.rows.count as u32,
                    rounds: rounds(precision),
                    first_block: launch.blocks as u32,
                });
                launch.blocks += rows.len().div_ceil(side) * linear.outputs().div_ceil(side);
            }
        });
        Ok(output)
    }
}
