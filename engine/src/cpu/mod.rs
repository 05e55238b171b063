//! The CPU backend: our own kernels on the memory-mapped checkpoint.
//!
//! Work is divided between threads by outputs, never within a sum, so no value depends on the
//! number of threads or on the other rows of a batch.

mod adjoint;
mod attention;
mod cache;
mod kernels;
mod linear;
mod recurrence;
mod transposed;

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

pub(crate) use cache::bytes_per_token as cache_bytes_per_token;
pub use kernels::Kernel;
pub(crate) use recurrence::{Scanner, history_bytes_per_token, state_bytes};

use crate::architecture::{Activation, Experts, Gating, Heads, Indexer, Linear, Mlp, Norm, Scan};
use crate::backend::{AttentionParams, Backend, CacheSlot, Retention};
use crate::device_matrix::Place;
use crate::formats::{MappedTensor, StoredRows};
use crate::inventory::Weight;
use crate::matrix::VALUES_PER_TASK;
use crate::rope::Pairing;
use crate::routing::ExpertGroup;
use crate::{Access, DeviceMatrix, Matrix, Precision};

pub(crate) struct Cpu {
    tensors: Vec<MappedTensor>,
    pub kernel: Kernel,
    /// Whether the weights may not all stay in memory, in which case the chosen experts are prefetched from the disk.
    is_large: bool,
    weights_bytes: usize,
}

impl Cpu {
    pub fn new(tensors: Vec<MappedTensor>, kernel: Kernel) -> Self {
        let bytes: usize = tensors.iter().map(|tensor| tensor.all().bytes().len()).sum();
        Self {
            tensors,
            kernel,
            weights_bytes: bytes,
            is_large: crate::memory::available_bytes().is_none_or(|free| 2 * bytes > free),
        }
    }

    fn weights(&self, weight: &Weight) -> StoredRows<'_> {
        self.tensors[weight.tensor].all().slice(weight.rows.clone())
    }

    /// The factors that a norm multiplies by, which span whole runs.
    fn norm_factors(&self, norm: &Norm) -> Vec<f32> {
        let mut factors =
            norm.weight.as_ref().map_or_else(|| vec![1.0; norm.size], |weight| self.weights(weight).to_f32());
        if norm.is_zero_centred {
            factors.iter_mut().for_each(|factor| *factor += 1.0);
        }
        factors
    }

    fn project(&self, inputs: &[&[f32]], linear: &Linear, precision: Precision) -> Matrix {
        let [output] = self.project_each(inputs, [linear], precision);
        output
    }

    fn project_each<const N: usize>(
        &self,
        inputs: &[&[f32]],
        linears: [&Linear; N],
        precision: Precision,
    ) -> [Matrix; N] {
        let weights = linears.map(|linear| self.weights(&linear.weight));
        let mut outputs = if linears.iter().any(|linear| linear.transposed) {
            std::array::from_fn(|index| {
                multiply(self.kernel, inputs, weights[index], linears[index].transposed, precision)
            })
        } else {
            linear::multiply_each(self.kernel, inputs, weights, precision)
        };
        for (output, bias) in
            outputs.iter_mut().zip(linears).filter_map(|(output, linear)| Some((output, linear.bias.as_ref()?)))
        {
            let bias = self.weights(bias).to_f32();
            each_row(output, precision, |_, row| add(row, &bias));
        }
        outputs
    }

    /// Runs an MLP on `inputs`, and multiplies row `i` of the output by `weight(i)`.
    fn expert(
        &self,
        inputs: &[&[f32]],
        expert: &Mlp,
        weight: impl Fn(usize) -> f32 + Sync,
        precision: Precision,
    ) -> Matrix {
        let mut output = self.activate(self.gate_and_up(inputs, expert, precision), expert, precision);
        each_row(&mut output, precision, |index, row| scale(row, weight(index)));
        output
    }

    /// Returns an MLP's projections before its activation: the gate and `up`, one matrix with both, or `up` alone.
    fn gate_and_up(&self, inputs: &[&[f32]], mlp: &Mlp, precision: Precision) -> Vec<Matrix> {
        match &mlp.gating {
            Gating::SquaredRelu { up } => vec![self.project(inputs, up, precision)],
            Gating::Gated { gate, up, .. } => self.project_each(inputs, [gate, up], precision).into(),
            Gating::Clamped { both, .. } => vec![self.project(inputs, both, precision)],
            Gating::ClampedApart { gate, up, .. } => {
                let [gate, up] = self.project_each(inputs, [gate, up], precision);
                let mut both = Matrix::unfilled(gate.row_count(), 2 * gate.width());
                each_row(&mut both, Precision::F32, |index, row| {
                    let pairs = gate.row(index).iter().zip(up.row(index));
                    row.as_chunks_mut().0.iter_mut().zip(pairs).for_each(|(pair, (&gate, &up))| *pair = [gate, up]);
                });
                vec![both]
            }
        }
    }

    /// Applies an MLP's activation to the output of [`Self::gate_and_up`], and then its last projection.
    fn activate(&self, mut projected: Vec<Matrix>, mlp: &Mlp, precision: Precision) -> Matrix {
        let mut gated = projected.remove(0);
        match mlp.gating {
            Gating::Gated { activation, .. } => each_row(&mut gated, precision, |index, row| {
                self.kernel.gate_times(activation, row, projected[0].row(index))
            }),
            // Unlike `max`, the comparison keeps a NaN.
            Gating::SquaredRelu { .. } => each_row(&mut gated, precision, |_, row| {
                row.iter_mut().for_each(|up| *up = if *up < 0.0 { 0.0 } else { *up * *up })
            }),
            Gating::Clamped { alpha, limit, .. } | Gating::ClampedApart { alpha, limit, .. } => {
                let half = Matrix::unfilled(gated.row_count(), gated.width() / 2);
                let both = std::mem::replace(&mut gated, half);
                each_row(&mut gated, precision, |index, row| {
                    self.kernel.clamped_gate(both.row(index), alpha, limit, row)
                });
            }
        }
        self.project(&gated.rows().collect::<Vec<_>>(), &mlp.down, precision)
    }

    /// Starts to read the weights of these groups' experts from the disk, if they may not be in memory.
    pub fn prefetch(&self, experts: &Experts, groups: &[ExpertGroup]) {
        for expert in groups.iter().filter(|_| self.is_large).map(|group| experts.get(group.expert)) {
            for Linear { weight, .. } in expert.parts() {
                self.tensors[weight.tensor].prefetch(weight.rows.clone());
            }
        }
    }
}

pub(crate) fn multiply(
    kernel: Kernel,
    inputs: &[&[f32]],
    weights: StoredRows,
    transposed: bool,
    precision: Precision,
) -> Matrix {
    let multiply = if transposed { transposed::multiply } else { linear::multiply };
    multiply(kernel, inputs, weights, precision)
}

/// Calls `work` on each row in parallel, and then rounds the row to `precision`.
pub(crate) fn each_row(matrix: &mut Matrix, precision: Precision, work: impl Fn(usize, &mut [f32]) + Sync) {
    let width = matrix.width().max(1);
    (matrix.values_mut().par_chunks_exact_mut(width).enumerate())
        .with_min_len(VALUES_PER_TASK.div_ceil(width))
        .for_each(|(index, row)| {
            work(index, row);
            precision.round(row);
        });
}

fn store(keys_values: [&Matrix; 2], heads: Heads, rows: &[CacheSlot], caches: &mut [&mut cache::LayerCache]) {
    let mut by_cache = vec![Vec::new(); caches.len()];
    for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.stored) {
        by_cache[row.cache].push((row.position, keys_values.map(|matrix| matrix.row(index))));
    }
    caches.par_iter_mut().zip(by_cache).for_each(|(cache, entries)| cache.store(heads, &entries));
}

pub(crate) fn add(total: &mut [f32], addend: &[f32]) {
    total.iter_mut().zip(addend).for_each(|(total, addend)| *total += addend);
}

pub(crate) fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

pub(crate) fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-logit))
}

impl Backend for Cpu {
    const HAS_INT8: bool = true;

    type Tensor = Matrix;
    type Cache = cache::LayerCache;
    type AttentionPlan = (Vec<CacheSlot>, Option<usize>);
    type Mixture = Vec<Matrix>;

    /// The system counts mapped weights as available memory, so they are subtracted. If the weights do not fit anyway,
    /// the KV caches still get a share, since large batches then save the most reading.
    fn spare_bytes(&self) -> Option<usize> {
        let available = crate::memory::available_bytes()?;
        Some(available.saturating_sub(self.weights_bytes).max((self.weights_bytes / 5).min(available / 2)))
    }

    fn cache_bytes(&self, heads: Heads, positions: usize) -> usize {
        positions.next_multiple_of(cache::BLOCK) * cache::bytes_per_token(heads)
    }

    fn fork(&self, cache: &Self::Cache, positions: usize) -> Result<Self::Cache> {
        cache.fork(positions)
    }

    fn upload(&self, matrix: Matrix) -> Result<Matrix> {
        Ok(matrix)
    }

    fn download(&self, tensor: Matrix) -> Result<Matrix> {
        Ok(tensor)
    }

    fn keep(&self, tensor: Matrix) -> DeviceMatrix {
        tensor.into()
    }

    fn restore(&self, matrix: DeviceMatrix) -> Result<Matrix> {
        match matrix.0 {
            Place::Host(matrix) => Ok(matrix),
            Place::Gpu(matrix) => matrix.download(),
        }
    }

    fn first_non_finite_row(&self, tensor: &Matrix) -> Result<Option<usize>> {
        Ok(tensor.first_non_finite_row())
    }

    fn lend(&self, tensor: &mut Matrix, _: Access, visit: impl FnOnce(&mut Matrix) -> Result<()>) -> Result<()> {
        visit(tensor)
    }

    fn select_rows(&self, tensor: &Matrix, rows: &[usize]) -> Result<Matrix> {
        let mut output = Matrix::unfilled(rows.len(), tensor.width());
        each_row(&mut output, Precision::F32, |index, row| row.copy_from_slice(tensor.row(rows[index])));
        Ok(output)
    }

    fn embed(&self, table: &Weight, tokens: &[u32], multiplier: f32, precision: Precision) -> Result<Matrix> {
        let table = self.weights(table);
        let mut output = Matrix::unfilled(tokens.len(), table.width());
        each_row(&mut output, precision, |index, row| {
            let token = tokens[index] as usize;
            row.copy_from_slice(&table.slice(token..token + 1).to_f32());
            scale(row, multiplier);
        });
        Ok(output)
    }

    fn norm(&self, input: &Matrix, norm: &Norm, precision: Precision) -> Result<Matrix> {
        let (weight, bias) = (self.norm_factors(norm), norm.bias.as_ref().map(|bias| self.weights(bias).to_f32()));
        let mut output = Matrix::unfilled(input.row_count(), input.width());
        each_row(&mut output, precision, |index, row| {
            let runs = input.row(index).chunks(norm.size).zip(row.chunks_mut(norm.size));
            for ((input, output), weight) in runs.zip(weight.chunks(norm.size).cycle()) {
                let Some(bias) = &bias else {
                    self.kernel.rms_norm(input, weight, norm.epsilon, output);
                    continue;
                };
                let mean = input.iter().sum::<f32>() / input.len() as f32;
                self.kernel.rms_norm(
                    &input.iter().map(|value| value - mean).collect::<Vec<_>>(),
                    weight,
                    norm.epsilon,
                    output,
                );
                add(output, bias);
            }
        });
        Ok(output)
    }

    fn linear(&self, input: &Matrix, linear: &Linear, precision: Precision) -> Result<Matrix> {
        Ok(self.project(&input.rows().collect::<Vec<_>>(), linear, precision))
    }

    fn linears(&self, input: &Matrix, linears: [&Linear; 3], precision: Precision) -> Result<[Matrix; 3]> {
        Ok(self.project_each(&input.rows().collect::<Vec<_>>(), linears, precision))
    }

    fn rotate(
        &self,
        heads: &mut Matrix,
        head_size: usize,
        rotations: &Matrix,
        pairing: Pairing,
        precision: Precision,
    ) -> Result<()> {
        let rotate = if pairing == Pairing::Halves { Kernel::rotate } else { Kernel::rotate_neighbours };
        each_row(heads, precision, |index, row| rotate(self.kernel, row, head_size, rotations.row(index)));
        Ok(())
    }

    fn linear_by_head(&self, input: &Matrix, linears: &[Linear], precision: Precision) -> Result<Matrix> {
        let size = input.width() / linears.len();
        let of_head = |(head, linear): (usize, &Linear)| {
            self.project(&input.rows().map(|row| &row[head * size..][..size]).collect::<Vec<_>>(), linear, precision)
        };
        let heads: Vec<Matrix> = linears.par_iter().enumerate().map(of_head).collect();
        let mut output = Matrix::unfilled(input.row_count(), heads.len() * heads[0].width());
        each_row(&mut output, Precision::F32, |index, row| {
            row.chunks_mut(heads[0].width()).zip(&heads).for_each(|(part, head)| part.copy_from_slice(head.row(index)));
        });
        Ok(output)
    }

    fn columns(&self, tensor: &Matrix, head_size: usize, columns: Range<usize>) -> Result<Matrix> {
        let mut output = Matrix::unfilled(tensor.row_count(), tensor.width() / head_size * columns.len());
        each_row(&mut output, Precision::F32, |index, row| {
            for (part, head) in row.chunks_mut(columns.len()).zip(tensor.row(index).chunks(head_size)) {
                part.copy_from_slice(&head[columns.clone()]);
            }
        });
        Ok(output)
    }

    fn join(&self, first: &Matrix, second: &Matrix, heads: usize) -> Result<Matrix> {
        let mut output = Matrix::unfilled(first.row_count(), first.width() + second.width());
        let sizes = [first, second].map(|part| part.width() / heads);
        each_row(&mut output, Precision::F32, |index, row| {
            let parts = first.row(index).chunks(sizes[0]).zip(second.row(index).chunks(sizes[1]));
            for (head, (first, second)) in row.chunks_mut(sizes[0] + sizes[1]).zip(parts) {
                head[..sizes[0]].copy_from_slice(first);
                head[sizes[0]..].copy_from_slice(second);
            }
        });
        Ok(output)
    }

    fn index(
        &self,
        [queries, keys, weights]: [&Matrix; 3],
        indexer: &Indexer,
        &(ref rows, window): &Self::AttentionPlan,
        caches: &mut [&mut Self::Cache],
    ) -> Result<Vec<Option<Vec<f32>>>> {
        let (kernel, heads) = (self.kernel, indexer.heads);
        store([keys, keys], heads, rows, caches);
        let attention = attention::Attention {
            kernel,
            queries,
            keys,
            values: keys,
            heads,
            rows,
            window,
            sinks: &[],
            picks: None,
            caches,
        };
        let scores = |row: usize| (rows[row].position >= indexer.top_k).then(|| attention.index(row, weights.row(row)));
        Ok((0..rows.len()).into_par_iter().map(scores).collect())
    }

    fn clamp(&self, tensor: &mut Matrix, limit: f32, precision: Precision) -> Result<()> {
        each_row(tensor, precision, |_, row| row.iter_mut().for_each(|value| *value = value.clamp(-limit, limit)));
        Ok(())
    }

    fn plan_attention(&self, rows: &[CacheSlot], window: Option<usize>) -> Result<Self::AttentionPlan> {
        Ok((rows.to_vec(), window))
    }

    fn scan(
        &self,
        projected: &[&Matrix],
        scan: &Scan,
        rows: &[CacheSlot],
        caches: &mut [(&mut Self::Cache, Retention)],
        precision: Precision,
    ) -> Result<Matrix> {
        let caches = caches.iter_mut().map(|(cache, retention)| (&mut cache.recurrence, *retention)).collect();
        let mut mixed = recurrence::Scanner::new(self, scan).run(projected, rows, caches)?;
        each_row(&mut mixed, precision, |_, _| ());
        Ok(mixed)
    }

    fn gate(&self, mut gate: Matrix, values: &Matrix, activation: Activation, precision: Precision) -> Result<Matrix> {
        each_row(&mut gate, precision, |index, row| self.kernel.gate_times(activation, row, values.row(index)));
        Ok(gate)
    }

    fn multiply(&self, input: &Matrix, weight: &Weight, factor: f32, precision: Precision) -> Result<Matrix> {
        let weights: Vec<f32> = self.weights(weight).to_f32().into_iter().cycle().take(input.width()).collect();
        let mut output = Matrix::unfilled(input.row_count(), input.width());
        each_row(&mut output, precision, |index, row| {
            let terms = input.row(index).iter().zip(&weights);
            row.iter_mut().zip(terms).for_each(|(output, (value, weight))| *output = value * weight * factor);
        });
        Ok(output)
    }

    fn mlp(&self, input: &Matrix, expert: &Mlp, gate: Option<&Matrix>, precision: Precision) -> Result<Matrix> {
        let weight = |row: usize| gate.map_or(1.0, |gate| sigmoid(gate.row(row)[0]));
        Ok(self.expert(&input.rows().collect::<Vec<_>>(), expert, weight, precision))
    }

    fn attend(
        &self,
        [queries, keys, values]: [&Matrix; 3],
        AttentionParams { heads, sinks, picks }: AttentionParams,
        &(ref rows, window): &Self::AttentionPlan,
        caches: &mut [&mut Self::Cache],
        precision: Precision,
    ) -> Result<Matrix> {
        store([keys, values], heads, rows, caches);
        let (kernel, sinks) = (self.kernel, &sinks.map_or(Vec::new(), |sinks| self.weights(sinks).to_f32()));
        let mut mixed =
            attention::Attention { kernel, queries, keys, values, heads, rows, window, sinks, picks, caches }.run();
        if precision == Precision::Bf16 {
            each_row(&mut mixed, precision, |_, _| ());
        }
        Ok(mixed)
    }

    fn experts(
        &self,
        input: &Matrix,
        experts: &Experts,
        groups: &[ExpertGroup],
        precision: Precision,
    ) -> Result<Vec<Matrix>> {
        self.prefetch(experts, groups);
        // A thread keeps to one expert, whose rows stay in its cache, until none is left to start;
        // then idle threads take panels from the experts that are still running.
        let run = |group: &ExpertGroup| {
            let inputs: Vec<&[f32]> = group.rows.iter().map(|&row| input.row(row)).collect();
            self.expert(&inputs, &experts.get(group.expert), |row| group.weights[row], precision)
        };
        Ok(groups.par_iter().with_max_len(1).map(run).collect())
    }

    fn contribution<'m>(&self, mixture: &'m mut Vec<Matrix>, group: usize) -> Result<&'m mut Matrix> {
        Ok(&mut mixture[group])
    }

    fn accumulate(
        &self,
        input: &Matrix,
        groups: &[ExpertGroup],
        mixture: Vec<Matrix>,
        precision: Precision,
    ) -> Result<Matrix> {
        let mut terms: Vec<Vec<&[f32]>> = vec![Vec::new(); input.row_count()];
        for (group, contribution) in groups.iter().zip(&mixture) {
            for (&row, term) in group.rows.iter().zip(contribution.rows()) {
                terms[row].push(term);
            }
        }
        let mut total = Matrix::unfilled(input.row_count(), input.width());
        each_row(&mut total, precision, |index, row| {
            row.fill(0.0);
            terms[index].iter().for_each(|term| add(row, term));
        });
        Ok(total)
    }

    fn add_scaled(&self, total: &mut Matrix, addend: &Matrix, multiplier: f32, precision: Precision) -> Result<()> {
        each_row(total, precision, |index, row| {
            row.iter_mut().zip(addend.row(index)).for_each(|(total, addend)| *total += addend * multiplier);
        });
        Ok(())
    }

    fn divide(&self, tensor: &mut Matrix, divisor: f32, precision: Precision) -> Result<()> {
        if divisor != 1.0 {
            each_row(tensor, precision, |_, row| row.iter_mut().for_each(|value| *value /= divisor));
        }
        Ok(())
    }

    fn soft_cap(&self, tensor: &mut Matrix, cap: f32, precision: Precision) -> Result<()> {
        each_row(tensor, precision, |_, row| self.kernel.soft_cap(row, cap));
        Ok(())
    }
}

#[cfg(test)]
mod tests;
