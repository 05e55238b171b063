//! A checkpoint's tensors on the device, and products with them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use candle_core::quantized::QTensor;
use candle_core::{DType, Tensor};

use super::link::Link;
use super::{rounded, wide};
use crate::Precision;
use crate::architecture::Linear;
use crate::formats::fp8::{self, Blocks};
use crate::formats::{MappedTensor, StoredRows, mxfp4};
use crate::inventory::{TensorSpec, Weight};

/// At most this many weights are widened at a time.
const PANEL_VALUES: usize = if cfg!(test) { 100 } else { 1 << 24 };

#[derive(Clone)]
enum Stored {
    Plain(Tensor),
    /// FP8 codes, kept as bytes since only the latest GPUs can convert FP8. `values` maps each code to its value.
    Fp8 {
        codes: Tensor,
        values: Tensor,
        scales: Tensor,
        blocks: Blocks,
    },
    /// MXFP4 codes. `values` maps each byte to its two values, and `powers` maps each scale to its power of two.
    Mxfp4 {
        codes: Tensor,
        values: Tensor,
        scales: Tensor,
        powers: Tensor,
    },
    /// INT4 or NVFP4 codes. `values` maps each byte to two whole numbers, and each group has a scale and a zero point.
    Nibbles {
        codes: Tensor,
        values: Tensor,
        scales: Tensor,
        zero_points: Option<Tensor>,
        group: usize,
        width: usize,
    },
    /// GGUF blocks, cut into parts because candle dequantises only a whole `QTensor`. All parts but the last have the
    /// same number of rows.
    Blocks(Arc<[QTensor]>),
}

impl Stored {
    fn upload(rows: StoredRows, spec: &TensorSpec, link: &Link) -> Result<Self> {
        Ok(match rows {
            StoredRows::Plain(rows) => Self::Plain(link.upload_weights(rows)?),
            StoredRows::Blocks(blocks) => {
                let height =
                    if let [_, height, _] = spec.shape[..] { height } else { PANEL_VALUES.div_ceil(blocks.width) };
                let part = |first: usize| link.upload_blocks(blocks.slice(first..rows.count().min(first + height)));
                Self::Blocks((0..rows.count()).step_by(height).map(part).collect::<Result<_>>()?)
            }
            StoredRows::Mxfp4(mxfp4::Mxfp4Rows { codes, scales, width }) => Self::Mxfp4 {
                codes: link.upload(codes, (rows.count(), width / 2))?,
                values: link.upload(&(0..=255).flat_map(mxfp4::widen).collect::<Vec<_>>(), (256, 2))?,
                scales: link.upload(scales, (rows.count(), width / mxfp4::RUN))?,
                powers: link.upload(&(0..=255).map(mxfp4::scale).collect::<Vec<_>>(), (256, 1))?,
            },
            StoredRows::Nibbles(nibbles) => {
                let (count, groups) = (rows.count(), nibbles.groups());
                let mut scales = vec![0.0; count * groups];
                scales.chunks_mut(groups).enumerate().for_each(|(row, scales)| nibbles.scales(row, scales));
                let zero_points = (0..count * groups).map(|at| f32::from(nibbles.zero_point(at / groups, at % groups)));
                let values = (0..=255u8)
                    .flat_map(|byte| [byte & 15, byte >> 4].map(|code| f32::from(nibbles.integer(code).cast_signed())));
                Self::Nibbles {
                    codes: link.upload(nibbles.codes, (count, nibbles.layout.row_bytes))?,
                    values: link.upload(&values.collect::<Vec<_>>(), (256, 2))?,
                    scales: link.upload(&scales, (count, groups, 1))?,
                    zero_points: nibbles
                        .zero_points
                        .map(|_| link.upload(&zero_points.collect::<Vec<_>>(), (count, groups, 1)))
                        .transpose()?,
                    group: nibbles.layout.group,
                    width: nibbles.width,
                }
            }
            StoredRows::Fp8(fp8::Fp8Rows { codes, width, blocks, scales, .. }) => Self::Fp8 {
                codes: link.upload(codes, (rows.count(), width))?,
                values: link.upload(&(0..=255).map(fp8::widen).collect::<Vec<_>>(), 256)?,
                scales: link.upload_weights(scales)?,
                blocks,
            },
        })
    }

    /// Returns `rows` as floats, dequantising them if necessary. The rows must lie within one matrix.
    fn rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let narrow = |tensor: &Tensor| tensor.narrow(0, rows.start, rows.len());
        let look_up =
            |table: &Tensor, bytes: &Tensor| table.index_select(&bytes.flatten_all()?.to_dtype(DType::U32)?, 0);
        let (stored, values, scales, blocks) = match self {
            Self::Plain(values) => return Ok(narrow(values)?),
            Self::Fp8 { codes, values, scales, blocks } => (narrow(codes)?, values, scales, blocks),
            Self::Mxfp4 { codes, values, scales, powers } => {
                let runs = look_up(values, &narrow(codes)?)?.reshape(((), mxfp4::RUN))?;
                return Ok(runs.broadcast_mul(&look_up(powers, &narrow(scales)?)?)?.reshape((rows.len(), ()))?);
            }
            &Self::Nibbles { ref codes, ref values, ref scales, ref zero_points, group, width } => {
                let spread = |by_group: &Tensor| {
                    let shape = (rows.len(), by_group.dim(1)?, group);
                    narrow(by_group)?.broadcast_as(shape)?.reshape((rows.len(), ()))?.narrow(1, 0, width)
                };
                let mut whole = look_up(values, &narrow(codes)?)?.reshape((rows.len(), ()))?.narrow(1, 0, width)?;
                if let Some(zero_points) = zero_points {
                    whole = (whole - spread(zero_points)?)?;
                }
                return Ok((whole * spread(scales)?)?);
            }
            Self::Blocks(parts) => {
                let height = parts[0].shape().dims()[0];
                let parts = parts[rows.start / height..rows.end.div_ceil(height)].iter();
                let widened = parts.map(|part| part.dequantize(&part.device())).collect::<Result<Vec<_>, _>>()?;
                return Ok(Tensor::cat(&widened, 0)?.narrow(0, rows.start % height, rows.len())?);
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

    /// Computes `input * rows^T`, in the layouts that cuBLAS takes: dense rows, and the transpose of dense rows.
    fn multiply(&self, input: &Tensor, rows: Range<usize>, precision: Precision) -> Result<Tensor> {
        let input = input.contiguous()?;
        if matches!(self, Self::Plain(weights) if is_native(&input, weights)) {
            return Ok(input.matmul(&self.rows(rows)?.t()?)?);
        }
        let (input, panel) = (wide(&input)?, PANEL_VALUES.div_ceil(input.dim(1)?));
        let part = |first: usize| {
            let widened = wide(&self.rows(first..rows.end.min(first + panel))?)?;
            rounded(&input.matmul(&widened.t()?)?, precision)
        };
        Ok(Tensor::cat(&rows.clone().step_by(panel).map(part).collect::<Result<Vec<_>>>()?, 1)?)
    }
}

/// Whether the device can multiply `input` and `weights` in bf16 without converting them.
fn is_native(input: &Tensor, weights: &Tensor) -> bool {
    input.dtype() == DType::BF16 && weights.dtype() == DType::BF16 && input.device().supports_bf16()
}

pub(super) struct Weights(Vec<Stored>);

/// Identifies a tensor by its address, so that a head that is tied to the embedding is uploaded only once.
fn identity(rows: StoredRows) -> usize {
    rows.bytes().as_ptr().addr()
}

pub(super) fn distinct_bytes(tensors: &[MappedTensor]) -> usize {
    let scale_bytes = |rows: StoredRows| match rows {
        StoredRows::Plain(_) | StoredRows::Blocks(_) => 0,
        StoredRows::Fp8(fp8) => fp8.scales.bytes.len(),
        StoredRows::Mxfp4(mxfp4) => mxfp4.scales.len(),
        StoredRows::Nibbles(nibbles) => {
            rows.count() * nibbles.groups() * size_of::<f32>() * (1 + usize::from(nibbles.zero_points.is_some()))
        }
    };
    let sizes: HashMap<_, _> = tensors
        .iter()
        .map(MappedTensor::all)
        .map(|rows| (identity(rows), rows.bytes().len() + scale_bytes(rows)))
        .collect();
    sizes.values().sum()
}

impl Weights {
    pub fn upload(tensors: &[MappedTensor], specs: &[TensorSpec], link: &Link) -> Result<Self> {
        let mut uploaded = HashMap::<usize, Stored>::new();
        let upload = |(rows, spec): (StoredRows, &TensorSpec)| {
            let stored = uploaded.get(&identity(rows)).cloned().map_or_else(|| Stored::upload(rows, spec, link), Ok)?;
            uploaded.insert(identity(rows), stored.clone());
            Ok(stored)
        };
        tensors.iter().map(MappedTensor::all).zip(specs).map(upload).collect::<Result<_>>().map(Self)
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

    /// Here a panel holds 100 weights, so every quantised matrix has many. The CPU backend unpacks the reference.
    #[test]
    fn panels_of_quantised_weights_make_one_product() {
        let models = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/models");
        let mut formats = std::collections::BTreeSet::new();
        for entry in [models.join("gguf"), models].iter().flat_map(|folder| std::fs::read_dir(folder).unwrap()) {
            let path = entry.unwrap().path();
            if path.ends_with("gguf") {
                continue;
            }
            let checkpoint = crate::Checkpoint::open(&path).unwrap();
            for (tensor, spec) in checkpoint.tensors.iter().zip(&checkpoint.architecture.tensors.specs) {
                let (all, [.., height, width]) = (tensor.all(), &spec.shape[..]) else { continue };
                if matches!(all, StoredRows::Plain(_))
                    || (height - 1) * width <= 2 * PANEL_VALUES
                    || !formats.insert(tensor.format_name())
                {
                    continue;
                }
                let identity = Tensor::eye(*width, DType::F32, &Device::Cpu).unwrap();
                let stored = Stored::upload(all, spec, &Link::new(Device::Cpu)).unwrap();
                let product = stored.multiply(&identity, 1..*height, Precision::F32).unwrap();
                let product = product.t().unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap();
                let expected = all.slice(1..*height).to_f32();
                assert_eq!(product.len(), expected.len());
                assert!(product.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-6), "{}", tensor.name);
            }
        }
        assert!(
            ["FP8", "INT4", "MXFP4", "NVFP4", "Q8_0", "Q4_K"].iter().all(|name| formats.contains(*name)),
            "{formats:?}"
        );
    }
}
