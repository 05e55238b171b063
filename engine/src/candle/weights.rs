//! A checkpoint's tensors on the device, and products with them.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::link::Link;
use super::{rounded, wide};
use crate::Precision;
use crate::architecture::Linear;
use crate::checkpoint::fp8::{self, Blocks};
use crate::checkpoint::{MappedTensor, StoredRows, mxfp4};
use crate::inventory::Weight;

/// At most this many weights are widened at a time.
const PANEL_VALUES: usize = if cfg!(test) { 100 } else { 1 << 24 };

#[derive(Clone)]
enum Stored {
    Plain(Tensor),
    /// The codes are bytes, since only the latest GPUs can convert FP8, and `values` has the value of each.
    Fp8 {
        codes: Tensor,
        values: Tensor,
        scales: Tensor,
        blocks: Blocks,
    },
    /// `values` has the two values of each byte, and `powers` the value of each scale.
    Mxfp4 {
        codes: Tensor,
        values: Tensor,
        scales: Tensor,
        powers: Tensor,
    },
}

impl Stored {
    fn upload(rows: StoredRows, link: &Link) -> Result<Self> {
        Ok(match rows {
            StoredRows::Plain(rows) => Self::Plain(link.upload_weights(rows)?),
            StoredRows::Mxfp4(mxfp4::Mxfp4Rows { codes, scales, width }) => Self::Mxfp4 {
                codes: link.upload(codes, (rows.count(), width / 2))?,
                values: link.upload(&(0..=255).flat_map(mxfp4::widen).collect::<Vec<_>>(), (256, 2))?,
                scales: link.upload(scales, (rows.count(), width / mxfp4::RUN))?,
                powers: link.upload(&(0..=255).map(mxfp4::scale).collect::<Vec<_>>(), (256, 1))?,
            },
            StoredRows::Fp8(fp8::Fp8Rows { codes, width, blocks, scales, .. }) => Self::Fp8 {
                codes: link.upload(codes, (rows.count(), width))?,
                values: link.upload(&(0..=255).map(fp8::widen).collect::<Vec<_>>(), 256)?,
                scales: link.upload_weights(scales)?,
                blocks,
            },
        })
    }

    fn values(&self) -> &Tensor {
        let (Self::Plain(values) | Self::Fp8 { codes: values, .. } | Self::Mxfp4 { codes: values, .. }) = self;
        values
    }

    /// As floats. They lie within one matrix.
    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let stored = self.values().narrow(0, rows.start, rows.len())?;
        let look_up =
            |table: &Tensor, bytes: &Tensor| table.index_select(&bytes.flatten_all()?.to_dtype(DType::U32)?, 0);
        let (values, scales, blocks) = match self {
            Self::Plain(_) => return Ok(stored),
            Self::Fp8 { values, scales, blocks, .. } => (values, scales, blocks),
            Self::Mxfp4 { values, scales, powers, .. } => {
                let powers = look_up(powers, &scales.narrow(0, rows.start, rows.len())?)?;
                return Ok(look_up(values, &stored)?
                    .reshape(((), mxfp4::RUN))?
                    .broadcast_mul(&powers)?
                    .reshape((rows.len(), ()))?);
            }
        };
        let unscaled = look_up(values, &stored)?.reshape(stored.shape())?;
        let ([height, width], first) = (blocks.size, blocks.scale_row(rows.start));
        let (down, across) = (blocks.scale_row(rows.end - 1) + 1 - first, scales.dim(1)?);
        let scales = wide(&scales.narrow(0, first, down)?)?.reshape((down, 1, across, 1))?;
        let spread = scales.broadcast_as((down, height, across, width))?.reshape((down * height, across * width))?;
        let spread =
            spread.narrow(0, rows.start % blocks.matrix_rows % height, rows.len())?.narrow(1, 0, stored.dim(1)?)?;
        Ok((unscaled * spread)?)
    }

    /// `input * rows^T`. The layouts are those that cuBLAS takes: dense rows, and the transpose of dense rows.
    fn multiply(&self, input: &Tensor, rows: Range<usize>, precision: Precision) -> Result<Tensor> {
        let input = input.contiguous()?;
        if is_native(&input, self.values()) {
            return Ok(input.matmul(&self.rows(rows)?.t()?)?);
        }
        let (input, panel) = (wide(&input)?, PANEL_VALUES.div_ceil(self.values().dim(1)?));
        let part = |first: usize| {
            let widened = wide(&self.rows(first..rows.end.min(first + panel))?)?;
            rounded(&input.matmul(&widened.t()?)?, precision)
        };
        Ok(Tensor::cat(&rows.clone().step_by(panel).map(part).collect::<Result<Vec<_>>>()?, 1)?)
    }
}

/// Whether the device multiplies them in bf16 as they are.
fn is_native(input: &Tensor, weights: &Tensor) -> bool {
    input.dtype() == DType::BF16 && weights.dtype() == DType::BF16 && input.device().supports_bf16()
}

pub(super) struct Weights(Vec<Stored>);

/// A tied head is the embedding's very bytes.
fn identity(rows: StoredRows) -> usize {
    rows.bytes().as_ptr().addr()
}

pub(super) fn distinct_bytes(tensors: &[MappedTensor]) -> usize {
    let sizes: HashMap<_, _> =
        tensors.iter().map(MappedTensor::all).map(|rows| (identity(rows), rows.bytes().len())).collect();
    sizes.values().sum()
}

impl Weights {
    pub fn upload(tensors: &[MappedTensor], link: &Link) -> Result<Self> {
        let mut uploaded = HashMap::<usize, Stored>::new();
        let upload = |rows: StoredRows| {
            let stored = uploaded.get(&identity(rows)).cloned().map_or_else(|| Stored::upload(rows, link), Ok)?;
            uploaded.insert(identity(rows), stored.clone());
            Ok(stored)
        };
        tensors.iter().map(MappedTensor::all).map(upload).collect::<Result<_>>().map(Self)
    }

    pub fn get(&self, weight: &Weight) -> Result<Tensor> {
        self.0[weight.tensor].rows(weight.rows.clone())
    }

    pub fn linear(
        &self,
        input: &Tensor,
        Linear { weight, bias, transposed }: &Linear,
        precision: Precision,
    ) -> Result<Tensor> {
        let input = rounded(input, precision)?.contiguous()?;
        let product = match transposed.then(|| self.get(weight)).transpose()? {
            Some(weights) if is_native(&input, &weights) => input.matmul(&weights)?,
            Some(weights) => rounded(&wide(&input)?.matmul(&wide(&weights)?.contiguous()?)?, precision)?,
            None => self.0[weight.tensor].multiply(&input, weight.rows.clone(), precision)?,
        };
        let Some(bias) = bias else { return Ok(product) };
        rounded(&wide(&product)?.broadcast_add(&wide(&self.get(bias)?)?)?, precision)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    #[test]
    fn panels_of_weights_make_one_product() {
        let numbers = |count: u32| Tensor::arange(0, count, &Device::Cpu).unwrap().to_dtype(DType::F32).unwrap();
        for outputs in [9, 10, 11, 25] {
            let (input, weights) =
                (numbers(30).reshape((3, 10)).unwrap(), numbers(outputs * 10).reshape(((), 10)).unwrap());
            let product = Stored::Plain(weights.to_dtype(DType::BF16).unwrap())
                .multiply(&input, 0..outputs as usize, Precision::F32)
                .unwrap();
            let dot =
                |row: u32, output: u32| (0..10).map(|at| (row * 10 + at) * (output * 10 + at)).sum::<u32>() as f32;
            let expected: Vec<Vec<f32>> =
                (0..3).map(|row| (0..outputs).map(|output| dot(row, output)).collect()).collect();
            assert_eq!(product.to_vec2::<f32>().unwrap(), expected);
        }
    }
}
