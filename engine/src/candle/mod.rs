//! The backend for CUDA, on candle. The same code runs on the CPU, where it can be tested.
//!
//! A tensor is bf16 if an operation rounded it, and otherwise f32. Every operation takes either, and
//! computes in f32. Its bits may depend on the shape of the batch.

mod attention;
mod device;
mod experts;
mod link;
mod weights;

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Tensor};

pub(crate) use device::check_gpu;

use crate::architecture::{Activation, Architecture, Experts, Heads, Indexer, Linear, Mlp, Norm, Scan};
use crate::backend::{AttentionParams, Backend, CacheSlot, Retention, Transfers};
use crate::formats::MappedTensor;
use crate::inventory::Weight;
use crate::rope::Pairing;
use crate::routing::ExpertGroup;
use crate::{Access, Matrix, Precision};
use attention::{AttentionPlan, LayerCache};
use experts::Mixture;
use link::Link;
use weights::Weights;

const CPU_ONLY: &str = "only the CPU backend has this operation";

/// Fails if the model needs an operation that this backend lacks.
pub(crate) fn check_model(architecture: &Architecture) -> Result<()> {
    ensure!(!architecture.needs_cpu, "the family {} runs only on the CPU backend", architecture.info.family);
    Ok(())
}

pub(crate) struct Candle {
    link: Link,
    weights: Weights,
    spare_bytes: Option<usize>,
}

impl Candle {
    /// Uploads the weights to the GPU with the ordinal `gpu`. Without one, the backend runs on the CPU.
    pub fn new(tensors: &[MappedTensor], architecture: &Architecture, gpu: Option<usize>) -> Result<Self> {
        check_model(architecture)?;
        let (device, spare_bytes) = device::open(gpu, weights::distinct_bytes(tensors))?;
        let link = Link::new(device);
        let weights =
            Weights::upload(tensors, &architecture.tensors.specs, &link).context("cannot upload the weights")?;
        link.wait().map(|()| Self { link, weights, spare_bytes })
    }

    fn indices(&self, rows: impl Iterator<Item = usize>) -> Result<Tensor> {
        let rows: Vec<u32> = rows.map(|row| row as u32).collect();
        self.link.upload(&rows, rows.len())
    }
}

fn wide(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.to_dtype(DType::F32)?)
}

/// Clamps a tensor in f32. A value that is not finite becomes NaN, because candle's own comparisons could hide it.
fn clamped(tensor: &Tensor, [low, high]: [f32; 2]) -> Result<Tensor> {
    let values = wide(tensor)?;
    // Bounds that are computed from these zeros need no upload.
    let zeros = (&values * 0.0)?;
    Ok((values.minimum(&(&zeros + f64::from(high))?)?.maximum(&(&zeros + f64::from(low))?)? + zeros)?)
}

fn rounded(tensor: &Tensor, precision: Precision) -> Result<Tensor> {
    Ok(tensor.to_dtype(if precision == Precision::Bf16 { DType::BF16 } else { DType::F32 })?)
}

impl Backend for Candle {
    type Tensor = Tensor;
    type Cache = LayerCache;
    type AttentionPlan = AttentionPlan;
    /// The mixture is `None` if no expert runs.
    type Mixture = Option<Mixture>;

    fn finish(&self) -> Result<()> {
        self.link.wait()
    }

    fn transfers(&self) -> Transfers {
        self.link.transfers()
    }

    fn spare_bytes(&self) -> Option<usize> {
        self.spare_bytes
    }

    fn cache_bytes(&self, heads: Heads, positions: usize) -> usize {
        positions * heads.key_values * (heads.size + heads.value_size) * size_of::<f32>()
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
        let (weight, shape) = (wide(&self.weights.get(norm.weight.as_ref().context(CPU_ONLY)?)?)?, input.shape());
        let mut input = wide(input)?.reshape(((), weight.dim(1)?))?;
        if norm.bias.is_some() {
            input = input.broadcast_sub(&input.mean_keepdim(1)?)?;
        }
        let squares = input.sqr()?.sum_keepdim(1)?;
        let root = squares.affine(1.0 / input.dim(1)? as f64, norm.epsilon.into())?.sqrt()?;
        // An overflow would give a row of zeros, which looks like a result. Infinity minus itself makes it NaN instead.
        let root = (root + squares.sub(&squares)?)?;
        let mut output = input.broadcast_div(&root)?.broadcast_mul(&weight)?;
        if let Some(bias) = &norm.bias {
            output = output.broadcast_add(&wide(&self.weights.get(bias)?)?)?;
        }
        rounded(&output.reshape(shape)?, precision)
    }

    fn linear(&self, input: &Tensor, linear: &Linear, precision: Precision) -> Result<Tensor> {
        self.weights.linear(input, linear, precision)
    }

    fn rotate(
        &self,
        heads: &mut Tensor,
        head_size: usize,
        rotations: &Tensor,
        pairing: Pairing,
        precision: Precision,
    ) -> Result<()> {
        let (rows, size) = rotations.dims2()?;
        let whole = wide(heads)?.reshape((rows, (), head_size))?;
        // Interleaved pairs come out as halves. That happens to queries and keys alike, so their products are the same.
        let halves = match (whole.narrow(2, 0, size)?, pairing) {
            (turning, Pairing::Halves) => turning.reshape((rows, (), 2, size / 2))?,
            (turning, Pairing::Neighbours) => turning.reshape((rows, (), size / 2, 2))?.transpose(2, 3)?,
        };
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

    fn linear_by_head(&self, input: &Tensor, linears: &[Linear], precision: Precision) -> Result<Tensor> {
        let heads = input.chunk(linears.len(), 1)?.into_iter().zip(linears);
        let outputs: Vec<Tensor> =
            heads.map(|(head, linear)| self.weights.linear(&head, linear, precision)).collect::<Result<_>>()?;
        Ok(Tensor::cat(&outputs, 1)?)
    }

    fn columns(&self, tensor: &Tensor, head_size: usize, columns: Range<usize>) -> Result<Tensor> {
        let rows = tensor.dim(0)?;
        Ok(tensor.reshape((rows, (), head_size))?.narrow(2, columns.start, columns.len())?.reshape((rows, ()))?)
    }

    fn join(&self, first: &Tensor, second: &Tensor, heads: usize) -> Result<Tensor> {
        let rows = first.dim(0)?;
        // The two tensors may differ in precision, so both are widened.
        let parts = [wide(first)?.reshape((rows, heads, ()))?, wide(second)?.reshape((rows, heads, ()))?];
        Ok(Tensor::cat(&parts, 2)?.reshape((rows, ()))?)
    }

    fn index(
        &self,
        tensors: [&Tensor; 3],
        indexer: &Indexer,
        plan: &AttentionPlan,
        caches: &mut [&mut LayerCache],
    ) -> Result<Vec<Option<Vec<f32>>>> {
        plan.index(tensors, indexer, caches, &self.link)
    }

    fn clamp(&self, tensor: &mut Tensor, limit: f32, precision: Precision) -> Result<()> {
        *tensor = rounded(&clamped(tensor, [-limit, limit])?, precision)?;
        Ok(())
    }

    fn plan_attention(&self, rows: &[CacheSlot], window: Option<usize>) -> Result<AttentionPlan> {
        AttentionPlan::new(rows, window, &self.link)
    }

    fn scan(
        &self,
        _: &[&Tensor],
        _: &Scan,
        _: &[CacheSlot],
        _: &mut [(&mut LayerCache, Retention)],
        _: Precision,
    ) -> Result<Tensor> {
        bail!(CPU_ONLY)
    }

    fn gate(&self, _: Tensor, _: &Tensor, _: Activation, _: Precision) -> Result<Tensor> {
        bail!(CPU_ONLY)
    }

    fn multiply(&self, _: &Tensor, _: &Weight, _: f32, _: Precision) -> Result<Tensor> {
        bail!(CPU_ONLY)
    }

    fn soft_cap(&self, _: &mut Tensor, _: f32, _: Precision) -> Result<()> {
        bail!(CPU_ONLY)
    }

    fn mlp(&self, input: &Tensor, expert: &Mlp, gate: Option<&Tensor>, precision: Precision) -> Result<Tensor> {
        let gated = experts::activate(
            &experts::gate_and_up(input, expert, precision, &self.weights)?,
            &expert.gating,
            precision,
        )?;
        let output = self.weights.linear(&gated, &expert.down, precision)?;
        let Some(gate) = gate else { return Ok(output) };
        rounded(&wide(&output)?.broadcast_div(&(wide(gate)?.neg()?.exp()? + 1.0)?)?, precision)
    }

    fn attend(
        &self,
        queries_keys_values: [&Tensor; 3],
        params: AttentionParams,
        plan: &AttentionPlan,
        caches: &mut [&mut LayerCache],
        precision: Precision,
    ) -> Result<Tensor> {
        let sinks = params.sinks.map(|sinks| wide(&self.weights.get(sinks)?)).transpose()?;
        plan.attend(queries_keys_values, params, sinks, caches, precision, &self.link)
    }

    fn experts(
        &self,
        input: &Tensor,
        experts: &Experts,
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
