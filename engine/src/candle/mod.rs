//! The backend for CUDA, on candle. The same code runs on the CPU, where it can be tested.
//!
//! A tensor is bf16 if an operation rounded it, and otherwise f32. Every operation takes either, and
//! computes in f32. Its bits may depend on the shape of the batch.

mod attention;
mod device;
mod experts;
mod link;
mod weights;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};

pub(crate) use device::check_gpu;

use crate::architecture::{Expert, Heads, Linear, Norm};
use crate::backend::{Attendance, Backend};
use crate::checkpoint::MappedTensor;
use crate::inventory::Weight;
use crate::routing::ExpertGroup;
use crate::{Access, Device, Matrix, Precision, Transfers};
use attention::{LayerCache, Seating};
use experts::Mixture;
use link::Link;
use weights::Weights;

pub(crate) struct Candle {
    link: Link,
    weights: Weights,
}

impl Candle {
    pub fn new(tensors: &[MappedTensor], device: Device) -> Result<Self> {
        let link = Link::new(device::open(device, weights::distinct_bytes(tensors))?);
        let weights = Weights::upload(tensors, &link).context("cannot upload the weights")?;
        link.wait().map(|()| Self { link, weights })
    }

    fn indices(&self, rows: impl Iterator<Item = usize>) -> Result<Tensor> {
        let rows: Vec<u32> = rows.map(|row| row as u32).collect();
        self.link.upload(&rows, rows.len())
    }
}

fn wide(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.to_dtype(DType::F32)?)
}

fn rounded(tensor: &Tensor, precision: Precision) -> Result<Tensor> {
    Ok(tensor.to_dtype(if precision == Precision::Bf16 { DType::BF16 } else { DType::F32 })?)
}

impl Backend for Candle {
    type Tensor = Tensor;
    type Cache = LayerCache;
    type Seating = Seating;
    /// `None` if no expert runs.
    type Mixture = Option<Mixture>;

    fn finish(&self) -> Result<()> {
        self.link.wait()
    }

    fn transfers(&self) -> Transfers {
        self.link.transfers()
    }

    fn cache_bytes(&self, heads: Heads, positions: usize) -> usize {
        2 * positions * heads.key_values * heads.size * size_of::<f32>()
    }

    fn fork(&self, cache: &LayerCache, positions: usize) -> Result<LayerCache> {
        cache.part(0..positions)
    }

    fn upload(&self, matrix: Matrix) -> Result<Tensor> {
        self.link.upload(matrix.values(), (matrix.row_count(), matrix.width()))
    }

    fn download(&self, tensor: Tensor) -> Result<Matrix> {
        self.link.download(&tensor)
    }

    fn lend(&self, tensor: &mut Tensor, access: Access, visit: impl FnOnce(&mut Matrix) -> Result<()>) -> Result<()> {
        let mut matrix = self.link.download(tensor)?;
        visit(&mut matrix)?;
        if access == Access::Write {
            *tensor = self.upload(matrix)?;
        }
        Ok(())
    }

    fn select_rows(&self, tensor: &Tensor, rows: &[usize]) -> Result<Tensor> {
        Ok(tensor.contiguous()?.index_select(&self.indices(rows.iter().copied())?, 0)?)
    }

    fn embed(&self, table: &Weight, tokens: &[u32], multiplier: f32, precision: Precision) -> Result<Tensor> {
        let rows =
            self.weights.get(table)?.index_select(&self.indices(tokens.iter().map(|&token| token as usize))?, 0)?;
        rounded(&(wide(&rows)? * f64::from(multiplier))?, precision)
    }

    fn norm(&self, input: &Tensor, norm: &Norm, precision: Precision) -> Result<Tensor> {
        let (weight, shape) = (wide(&self.weights.get(&norm.weight)?)?, input.shape());
        let input = wide(input)?.reshape(((), weight.dim(1)?))?;
        let squares = input.sqr()?.sum_keepdim(1)?;
        let root = squares.affine(1.0 / input.dim(1)? as f64, norm.epsilon.into())?.sqrt()?;
        // An overflow would give a row of zeros, which looks like a result. Infinity less itself is NaN.
        let root = (root + squares.sub(&squares)?)?;
        rounded(&input.broadcast_div(&root)?.broadcast_mul(&weight)?.reshape(shape)?, precision)
    }

    fn linear(&self, input: &Tensor, linear: &Linear, precision: Precision) -> Result<Tensor> {
        self.weights.linear(input, linear, precision)
    }

    fn rotate(&self, heads: &mut Tensor, head_size: usize, rotations: &Tensor, precision: Precision) -> Result<()> {
        let (rows, size) = rotations.dims2()?;
        let whole = wide(heads)?.reshape((rows, (), head_size))?;
        let halves = whole.narrow(2, 0, size)?.reshape((rows, (), 2, size / 2))?;
        let rotations = rotations.reshape((rows, 1, 2, size / 2))?.chunk(2, 2)?;
        let by_cosine = halves.broadcast_mul(&rotations[0])?.chunk(2, 2)?;
        let by_sine = halves.broadcast_mul(&rotations[1])?.chunk(2, 2)?;
        let turned = Tensor::cat(&[(&by_cosine[0] - &by_sine[1])?, (&by_cosine[1] + &by_sine[0])?], 2)?;
        let mut turned = turned.reshape((rows, (), size))?;
        if size < head_size {
            turned = Tensor::cat(&[turned, whole.narrow(2, size, head_size - size)?], 2)?;
        }
        *heads = rounded(&turned, precision)?.reshape((rows, ()))?;
        Ok(())
    }

    fn clamp(&self, tensor: &mut Tensor, limit: f32, precision: Precision) -> Result<()> {
        let values = wide(tensor)?;
        // Scalar bounds would each be a transfer. The zeros are NaN where a value is not finite, and keep that.
        let zeros = (&values * 0.0)?;
        let clamped = values.minimum(&(&zeros + f64::from(limit))?)?.maximum(&(&zeros - f64::from(limit))?)?;
        *tensor = rounded(&(clamped + zeros)?, precision)?;
        Ok(())
    }

    fn seat(&self, rows: &[Attendance], window: Option<usize>) -> Result<Seating> {
        Seating::new(rows, window, &self.link)
    }

    fn mlp(&self, input: &Tensor, expert: &Expert, gate: Option<&Tensor>, precision: Precision) -> Result<Tensor> {
        let gated = experts::activate(&experts::gate_and_up(input, expert, precision, &self.weights)?, precision)?;
        let output = self.weights.linear(&gated, &expert.down, precision)?;
        let Some(gate) = gate else { return Ok(output) };
        rounded(&wide(&output)?.broadcast_div(&(wide(gate)?.neg()?.exp()? + 1.0)?)?, precision)
    }

    fn attend(
        &self,
        queries_keys_values: [&Tensor; 3],
        heads: Heads,
        seating: &Seating,
        caches: &mut [&mut LayerCache],
        precision: Precision,
    ) -> Result<Tensor> {
        seating.attend(queries_keys_values, heads, caches, precision)
    }

    fn experts(
        &self,
        input: &Tensor,
        experts: &[Expert],
        groups: &[ExpertGroup],
        precision: Precision,
    ) -> Result<Self::Mixture> {
        groups.first().map(|_| Mixture::new(input, experts, groups, precision, &self.weights, &self.link)).transpose()
    }

    fn contribution<'m>(&self, mixture: &'m mut Self::Mixture, group: usize) -> Result<&'m mut Tensor> {
        let mixture = mixture.as_mut().context("no expert ran")?;
        mixture.is_lent = true;
        Ok(&mut mixture.parts[group])
    }

    fn accumulate(
        &self,
        input: &Tensor,
        _: &[ExpertGroup],
        mixture: Self::Mixture,
        precision: Precision,
    ) -> Result<Tensor> {
        mixture.map_or_else(|| Ok(input.zeros_like()?), |mixture| mixture.sum(input.dim(0)?, precision))
    }

    fn add_scaled(&self, total: &mut Tensor, addend: &Tensor, multiplier: f32, precision: Precision) -> Result<()> {
        *total = rounded(&(wide(total)? + (wide(addend)? * f64::from(multiplier))?)?, precision)?;
        Ok(())
    }

    fn divide(&self, tensor: &mut Tensor, divisor: f32, precision: Precision) -> Result<()> {
        *tensor = rounded(&(wide(tensor)? / f64::from(divisor))?, precision)?;
        Ok(())
    }
}
