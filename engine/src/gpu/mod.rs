//! The GPU backend: our own CUDA kernels, which give the CPU backend's bits.
//!
//! This code only plans. It describes each operation in the records that `kernels/` reads, and the [`Queue`] fuses
//! them into launches on a [`Driver`], which is a real GPU or the tests' emulator.

mod adjoints;
mod attention;
#[cfg(feature = "cuda")]
mod cuda;
mod driver;
mod emulator;
mod kept;
mod mlps;
mod products;
mod queue;
mod records;
mod recurrence;
mod residency;
mod steps;
mod weights;

use std::collections::HashMap;
use std::ops::Range;
use std::process::Command;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};

pub(crate) use residency::Residency;

use crate::architecture::{Activation, Architecture, Experts, Heads, Indexer, Linear, Mlp, Norm, Scan};
use crate::backend::{AttentionParams, Backend, CacheSlot, Retention, Traffic};
use crate::cpu::Cpu;
use crate::device_matrix::Place;
use crate::formats::MappedTensor;
use crate::inventory::Weight;
use crate::rope::Pairing;
use crate::routing::ExpertGroup;
use crate::{Access, DeviceMatrix, Kernel, Matrix, Precision};
use attention::{AttentionPlan, LayerCache};
use driver::Driver;
use kept::Kept;
use mlps::Mixture;
use products::Part;
use queue::{Queue, Tensor};
use records::{Operation, PAGE};
use steps::Step;
use weights::{DeviceLinear, Weights};

#[cfg(not(feature = "cuda"))]
mod cuda {
    use anyhow::{Result, bail};

    const ABSENT: &str = "this kengine was built without CUDA: build it with --features cuda";

    pub(super) fn check(_: usize) -> Result<()> {
        bail!(ABSENT)
    }

    pub(super) fn open(_: usize) -> Result<super::emulator::Emulator> {
        bail!(ABSENT)
    }
}

/// Fails if there is no GPU with this ordinal.
pub(crate) fn check_gpu(ordinal: usize) -> Result<()> {
    cuda::check(ordinal)
}

/// What runs the kernels.
pub(crate) enum Target {
    Cuda(usize),
    Emulator(Command),
}

pub(crate) struct Gpu {
    queue: Arc<Queue>,
    weights: Weights,
    /// The mapped checkpoint, from which small weights are widened and streamed experts are prefetched.
    host: Cpu,
    /// The scans that have run, by their `a_log` tensor.
    scans: Mutex<HashMap<usize, recurrence::DeviceScan>>,
    spare_bytes: usize,
}

impl Gpu {
    /// Opens a device, and uploads the weights that stay on it.
    pub fn new(
        target: Target,
        tensors: &[MappedTensor],
        architecture: &Architecture,
        batch_tokens: usize,
        kernel: Kernel,
    ) -> Result<Self> {
        let driver: Arc<dyn Driver> = match target {
            Target::Cuda(ordinal) => Arc::new(cuda::open(ordinal)?),
            Target::Emulator(command) => Arc::new(emulator::Emulator::start(command)?),
        };
        let (residency, queue) =
            (Residency::plan(tensors, architecture, batch_tokens, driver.free_bytes()?)?, Arc::new(Queue::new(driver)));
        let weights = Weights::upload(&queue, tensors, &residency).context("cannot upload the weights")?;
        Ok(Self {
            queue,
            weights,
            host: Cpu::new(tensors.to_vec(), kernel),
            scans: Mutex::default(),
            spare_bytes: residency.spare_bytes,
        })
    }

    /// Replaces a tensor by an operation on each of its values, which takes one factor.
    fn apply(&self, tensor: &mut Tensor, operation: Operation, factor: f32, precision: Precision) -> Result<()> {
        *tensor = self.queue.map(tensor, Step::new(operation, [&*tensor]).factors([factor]).rounding(precision))?;
        Ok(())
    }
}

fn rotation<'a>(heads: &'a Tensor, head_size: usize, rotations: &'a Tensor, pairing: Pairing) -> Step<'a> {
    Step::new(Operation::Rotate, [heads, rotations]).sizes([head_size, (pairing == Pairing::Neighbours).into()])
}

impl Backend for Gpu {
    type Tensor = Tensor;
    type Cache = LayerCache;
    type AttentionPlan = AttentionPlan;
    type Mixture = Mixture;

    fn finish(&self) -> Result<()> {
        self.queue.flush()
    }

    fn traffic(&self) -> Traffic {
        self.queue.traffic()
    }

    fn spare_bytes(&self) -> Option<usize> {
        Some(self.spare_bytes)
    }

    fn cache_bytes(&self, heads: Heads, positions: usize) -> usize {
        positions.div_ceil(PAGE) * attention::page_size(heads) * size_of::<f32>()
    }

    fn fork(&self, cache: &LayerCache, positions: usize) -> Result<LayerCache> {
        cache.fork(positions)
    }

    fn upload(&self, matrix: Matrix) -> Result<Tensor> {
        self.queue.upload_rows(matrix.row_count(), matrix.values())
    }

    fn download(&self, tensor: Tensor) -> Result<Matrix> {
        self.queue.matrix(&tensor)
    }

    fn keep(&self, tensor: Tensor) -> DeviceMatrix {
        DeviceMatrix(Place::Gpu(Arc::new(Kept { queue: self.queue.clone(), tensor })))
    }

    fn restore(&self, matrix: DeviceMatrix) -> Result<Tensor> {
        match matrix.0 {
            Place::Host(matrix) => self.upload(matrix),
            Place::Gpu(matrix) => self.queue.tensor_of(&*matrix).cloned(),
        }
    }

    fn lend(&self, tensor: &mut Tensor, access: Access, visit: impl FnOnce(&mut Matrix) -> Result<()>) -> Result<()> {
        let mut matrix = self.queue.matrix(tensor)?;
        visit(&mut matrix)?;
        if access == Access::Write {
            *tensor = self.upload(matrix)?;
        }
        Ok(())
    }

    fn first_non_finite_row(&self, tensor: &Tensor) -> Result<Option<usize>> {
        let found: Vec<f32> = self.queue.reduce(tensor, Step::new(Operation::FindNonFinite, [tensor]))?;
        Ok(found.into_iter().position(|found| found != 0.0))
    }

    fn select_rows(&self, tensor: &Tensor, rows: &[usize]) -> Result<Tensor> {
        self.queue.gather(&Vec::from_iter(rows.iter().map(|&row| (tensor, row))), tensor.width)
    }

    fn embed(&self, table: &Weight, tokens: &[u32], multiplier: f32, precision: Precision) -> Result<Tensor> {
        let rows = self.weights.rows(&self.queue, table)?;
        let (ids, record) = (self.queue.upload(tokens)?, self.queue.upload(&[rows.record])?);
        let step = Step::new(Operation::Embed, [&ids]).table(&record).reading(&*rows.memory).factors([multiplier]);
        self.queue.run(tokens.len(), rows.record.width as usize, [step.rounding(precision)])
    }

    fn norm(&self, input: &Tensor, norm: &Norm, precision: Precision) -> Result<Tensor> {
        let floats = |weight: &Option<Weight>| self.weights.optional_floats(&self.queue, weight.as_ref());
        let (weight, bias) = (floats(&norm.weight)?.map(Tensor::into_row), floats(&norm.bias)?);
        let step = Step::new(Operation::Norm, [Some(input), weight.as_ref(), bias.as_ref()]).factors([norm.epsilon]);
        self.queue.map(input, step.sizes([norm.size, norm.is_zero_centred.into()]).rounding(precision))
    }

    fn linear(&self, input: &Tensor, linear: &Linear, precision: Precision) -> Result<Tensor> {
        self.linear_by_head(input, std::slice::from_ref(linear), precision)
    }

    fn linear_by_head(&self, input: &Tensor, linears: &[Linear], precision: Precision) -> Result<Tensor> {
        let linears: Vec<DeviceLinear> =
            linears.iter().map(|linear| self.weights.linear(&self.queue, linear)).collect::<Result<_>>()?;
        let (inputs, outputs) = (input.width / linears.len(), linears[0].outputs());
        let part = |(head, linear)| Part {
            linear,
            rows: 0..input.rows,
            input_column: head * inputs,
            output_column: head * outputs,
        };
        let parts: Vec<Part> = linears.iter().enumerate().map(part).collect();
        self.queue.project(input.into(), &parts, [input.rows, parts.len() * outputs], precision)
    }

    fn rotate(
        &self,
        heads: &mut Tensor,
        head_size: usize,
        rotations: &Tensor,
        pairing: Pairing,
        precision: Precision,
    ) -> Result<()> {
        *heads =
            self.queue.map(heads, rotation(heads, head_size, rotations, pairing).factors([1.0]).rounding(precision))?;
        Ok(())
    }

    fn columns(&self, tensor: &Tensor, head_size: usize, columns: Range<usize>) -> Result<Tensor> {
        let (count, heads) = (columns.len(), tensor.width / head_size);
        self.queue.run(
            tensor.rows,
            heads * count,
            [Step::copy_columns(tensor, [head_size, columns.start], [count, 0], count, heads)],
        )
    }

    fn join(&self, first: &Tensor, second: &Tensor, heads: usize) -> Result<Tensor> {
        let width = first.width + second.width;
        let steps = [(first, 0), (second, first.width / heads)].map(|(part, start)| {
            Step::copy_columns(part, [part.width / heads, 0], [width / heads, start], part.width / heads, heads)
        });
        self.queue.run(first.rows, width, steps)
    }

    fn index(
        &self,
        queries_keys_weights: [&Tensor; 3],
        indexer: &Indexer,
        plan: &AttentionPlan,
        caches: &mut [&mut LayerCache],
    ) -> Result<Vec<Option<Vec<f32>>>> {
        self.index_positions(queries_keys_weights, indexer, plan, caches)
    }

    fn clamp(&self, tensor: &mut Tensor, limit: f32, precision: Precision) -> Result<()> {
        self.apply(tensor, Operation::Clamp, limit, precision)
    }

    fn plan_attention(&self, rows: &[CacheSlot], window: Option<usize>) -> Result<AttentionPlan> {
        AttentionPlan::new(&self.queue, rows, window)
    }

    fn attend(
        &self,
        queries_keys_values: [&Tensor; 3],
        params: AttentionParams,
        plan: &AttentionPlan,
        caches: &mut [&mut LayerCache],
        precision: Precision,
    ) -> Result<Tensor> {
        self.attention(queries_keys_values, params, plan, caches, precision)
    }

    fn scan(
        &self,
        projected: &[&Tensor],
        scan: &Scan,
        rows: &[CacheSlot],
        caches: &mut [(&mut LayerCache, Retention)],
        precision: Precision,
    ) -> Result<Tensor> {
        let caches = caches.iter_mut().map(|(cache, retention)| (&mut cache.recurrence, *retention)).collect();
        self.run_scan(projected, scan, rows, caches, precision)
    }

    fn gate(&self, gate: Tensor, values: &Tensor, activation: Activation, precision: Precision) -> Result<Tensor> {
        self.queue
            .map(values, Step::new(Operation::Gate, [&gate, values]).sizes([activation as usize]).rounding(precision))
    }

    fn multiply(&self, input: &Tensor, weight: &Weight, factor: f32, precision: Precision) -> Result<Tensor> {
        let weight = self.weights.floats(&self.queue, weight)?;
        self.queue.map(input, Step::new(Operation::Multiply, [input, &weight]).factors([factor]).rounding(precision))
    }

    fn mlp(&self, input: &Tensor, mlp: &Mlp, gate: Option<&Tensor>, precision: Precision) -> Result<Tensor> {
        let weights = gate.map(|gate| self.queue.map(gate, Step::new(Operation::Sigmoid, [gate]))).transpose()?;
        Ok(self.single_mlp(mlp, input.rows)?.run(&self.queue, input, weights.as_ref(), precision)?.1)
    }

    fn experts(
        &self,
        input: &Tensor,
        experts: &Experts,
        groups: &[ExpertGroup],
        precision: Precision,
    ) -> Result<Mixture> {
        let ([chosen], weights) = (self.chosen_experts(experts, [groups])?, self.queue.term_weights(groups)?);
        Ok(chosen.split(&chosen.run(&self.queue, input, Some(&weights), precision)?.1))
    }

    fn contribution<'m>(&self, mixture: &'m mut Mixture, group: usize) -> Result<&'m mut Tensor> {
        Ok(&mut mixture[group])
    }

    fn accumulate(
        &self,
        input: &Tensor,
        groups: &[ExpertGroup],
        mixture: Mixture,
        precision: Precision,
    ) -> Result<Tensor> {
        self.queue.accumulate(
            input,
            mixture.iter().zip(groups.iter().map(|group| group.rows.iter().copied())),
            precision,
        )
    }

    fn add_scaled(&self, total: &mut Tensor, addend: &Tensor, multiplier: f32, precision: Precision) -> Result<()> {
        *total = self
            .queue
            .map(total, Step::new(Operation::AddScaled, [&*total, addend]).factors([multiplier]).rounding(precision))?;
        Ok(())
    }

    fn divide(&self, tensor: &mut Tensor, divisor: f32, precision: Precision) -> Result<()> {
        if divisor == 1.0 { Ok(()) } else { self.apply(tensor, Operation::Divide, divisor, precision) }
    }

    fn soft_cap(&self, tensor: &mut Tensor, cap: f32, precision: Precision) -> Result<()> {
        self.apply(tensor, Operation::SoftCap, cap, precision)
    }
}

#[cfg(test)]
mod tests;
