//! A checkpoint's tensors on the device, and products with them.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::link::Link;
use super::{rounded, wide};
use crate::Precision;
use crate::architecture::{Linear, Weight};
use crate::checkpoint::{MappedTensor, WeightRows};

/// At most this many weights are widened at a time.
const PANEL_VALUES: usize = if cfg!(test) { 100 } else { 1 << 24 };

pub(super) struct Weights(Vec<Tensor>);

/// A tied head is the embedding's very bytes.
fn identity(rows: WeightRows) -> usize {
    rows.bytes.as_ptr().addr()
}

pub(super) fn distinct_bytes(tensors: &[MappedTensor]) -> usize {
    let sizes: HashMap<_, _> =
        tensors.iter().map(MappedTensor::all).map(|rows| (identity(rows), rows.bytes.len())).collect();
    sizes.values().sum()
}

impl Weights {
    pub fn upload(tensors: &[MappedTensor], link: &Link) -> Result<Self> {
        let mut uploaded = HashMap::<usize, Tensor>::new();
        let upload = |rows: WeightRows| {
            let tensor = uploaded.get(&identity(rows)).cloned().map_or_else(|| link.upload_weights(rows), Ok)?;
            uploaded.insert(identity(rows), tensor.clone());
            Ok(tensor)
        };
        tensors.iter().map(MappedTensor::all).map(upload).collect::<Result<_>>().map(Self)
    }

    pub fn get(&self, weight: &Weight) -> Result<Tensor> {
        Ok(self.0[weight.tensor].narrow(0, weight.rows.start, weight.rows.len())?)
    }

    pub fn linear(&self, input: &Tensor, linear: &Linear, precision: Precision) -> Result<Tensor> {
        let product = multiply(&rounded(input, precision)?, &self.get(&linear.weight)?, precision)?;
        let Some(bias) = &linear.bias else { return Ok(product) };
        rounded(&wide(&product)?.broadcast_add(&wide(&self.get(bias)?)?)?, precision)
    }
}

/// `input * weights^T`. The layouts are those that cuBLAS takes: dense rows, and the transpose of dense rows.
fn multiply(input: &Tensor, weights: &Tensor, precision: Precision) -> Result<Tensor> {
    let input = input.contiguous()?;
    if input.dtype() == DType::BF16 && weights.dtype() == DType::BF16 && input.device().supports_bf16() {
        return Ok(input.matmul(&weights.t()?)?);
    }
    let (input, (outputs, width)) = (wide(&input)?, weights.dims2()?);
    let panel = PANEL_VALUES.div_ceil(width);
    let part = |first: usize| {
        let widened = wide(&weights.narrow(0, first, panel.min(outputs - first))?)?;
        rounded(&input.matmul(&widened.t()?)?, precision)
    };
    Ok(Tensor::cat(&(0..outputs).step_by(panel).map(part).collect::<Result<Vec<_>>>()?, 1)?)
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
            let product = multiply(&input, &weights.to_dtype(DType::BF16).unwrap(), Precision::F32).unwrap();
            let dot =
                |row: u32, output: u32| (0..10).map(|at| (row * 10 + at) * (output * 10 + at)).sum::<u32>() as f32;
            let expected: Vec<Vec<f32>> =
                (0..3).map(|row| (0..outputs).map(|output| dot(row, output)).collect()).collect();
            assert_eq!(product.to_vec2::<f32>().unwrap(), expected);
        }
    }
}
