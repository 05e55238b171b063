//! The CPU backend: our own kernels on the memory-mapped checkpoint.
//!
//! Work is divided between threads by outputs, never within a sum, so no value depends on the
//! number of threads or on the other rows of a batch.

mod attention;
mod cache;
mod kernels;
mod linear;

use anyhow::Result;
use rayon::prelude::*;

pub use kernels::Kernel;

use crate::architecture::{Expert, Heads, Linear, Norm};
use crate::backend::{Attendance, Backend};
use crate::checkpoint::{MappedTensor, StoredRows};
use crate::inventory::Weight;
use crate::routing::ExpertGroup;
use crate::{Access, Matrix, Precision};

/// Element-wise work on fewer values than this is not worth handing to another thread.
const VALUES_PER_TASK: usize = 16 * 1024;

pub(crate) struct Cpu {
    tensors: Vec<MappedTensor>,
    kernel: Kernel,
    /// Whether the weights may not all stay in memory.
    is_large: bool,
}

impl Cpu {
    pub fn new(tensors: Vec<MappedTensor>, kernel: Kernel) -> Self {
        let bytes: usize = tensors.iter().map(|tensor| tensor.all().bytes().len()).sum();
        Self { tensors, kernel, is_large: crate::memory::available_bytes().is_none_or(|free| 2 * bytes > free) }
    }

    fn weights(&self, weight: &Weight) -> StoredRows<'_> {
        self.tensors[weight.tensor].all().slice(weight.rows.clone())
    }

    fn project(&self, inputs: &[&[f32]], linear: &Linear, precision: Precision) -> Matrix {
        let mut output = linear::multiply(self.kernel, inputs, self.weights(&linear.weight), precision);
        if let Some(bias) = &linear.bias {
            let bias = self.weights(bias).to_f32();
            each_row(&mut output, precision, |_, row| add(row, &bias));
        }
        output
    }

    /// Each row of the output is multiplied by its `weight`.
    fn expert(
        &self,
        inputs: &[&[f32]],
        expert: &Expert,
        weight: impl Fn(usize) -> f32 + Sync,
        precision: Precision,
    ) -> Matrix {
        let mut gated = self.project(inputs, &expert.gate, precision);
        let up = self.project(inputs, &expert.up, precision);
        each_row(&mut gated, precision, |index, row| self.kernel.silu_times(row, up.row(index)));
        let mut output = self.project(&gated.rows().collect::<Vec<_>>(), &expert.down, precision);
        each_row(&mut output, precision, |index, row| scale(row, weight(index)));
        output
    }
}

/// Each row is rounded after `work`.
fn each_row(matrix: &mut Matrix, precision: Precision, work: impl Fn(usize, &mut [f32]) + Sync) {
    let width = matrix.width();
    (matrix.values_mut().par_chunks_exact_mut(width).enumerate())
        .with_min_len(VALUES_PER_TASK.div_ceil(width))
        .for_each(|(index, row)| {
            work(index, row);
            precision.round(row);
        });
}

fn add(total: &mut [f32], addend: &[f32]) {
    total.iter_mut().zip(addend).for_each(|(total, addend)| *total += addend);
}

fn scale(values: &mut [f32], factor: f32) {
    values.iter_mut().for_each(|value| *value *= factor);
}

impl Backend for Cpu {
    type Tensor = Matrix;
    type Cache = cache::LayerCache;
    type Seating = (Vec<Attendance>, Option<usize>);
    type Mixture = Vec<Matrix>;

    fn cache_bytes(&self, heads: Heads, positions: usize) -> usize {
        cache::bytes(heads, positions)
    }

    fn fork(&self, cache: &Self::Cache, positions: usize) -> Result<Self::Cache> {
        Ok(cache.fork(positions))
    }

    fn upload(&self, matrix: Matrix) -> Result<Matrix> {
        Ok(matrix)
    }

    fn download(&self, tensor: Matrix) -> Result<Matrix> {
        Ok(tensor)
    }

    fn lend(&self, tensor: &mut Matrix, _: Access, visit: impl FnOnce(&mut Matrix) -> Result<()>) -> Result<()> {
        visit(tensor)
    }

    fn select_rows(&self, tensor: &Matrix, rows: &[usize]) -> Result<Matrix> {
        Ok(tensor.select_rows(rows))
    }

    fn embed(&self, table: &Weight, tokens: &[u32], multiplier: f32, precision: Precision) -> Result<Matrix> {
        let table = self.weights(table);
        let mut output = Matrix::zeros(tokens.len(), table.width());
        each_row(&mut output, precision, |index, row| {
            let token = tokens[index] as usize;
            row.copy_from_slice(&table.slice(token..token + 1).to_f32());
            scale(row, multiplier);
        });
        Ok(output)
    }

    fn norm(&self, input: &Matrix, norm: &Norm, precision: Precision) -> Result<Matrix> {
        let weight = self.weights(&norm.weight).to_f32();
        let mut output = Matrix::zeros(input.row_count(), input.width());
        each_row(&mut output, precision, |index, row| {
            for (input, output) in input.row(index).chunks(weight.len()).zip(row.chunks_mut(weight.len())) {
                self.kernel.rms_norm(input, &weight, norm.epsilon, output);
            }
        });
        Ok(output)
    }

    fn linear(&self, input: &Matrix, linear: &Linear, precision: Precision) -> Result<Matrix> {
        Ok(self.project(&input.rows().collect::<Vec<_>>(), linear, precision))
    }

    fn rotate(&self, heads: &mut Matrix, head_size: usize, rotations: &Matrix, precision: Precision) -> Result<()> {
        each_row(heads, precision, |index, row| self.kernel.rotate(row, head_size, rotations.row(index)));
        Ok(())
    }

    fn clamp(&self, tensor: &mut Matrix, limit: f32, precision: Precision) -> Result<()> {
        each_row(tensor, precision, |_, row| row.iter_mut().for_each(|value| *value = value.clamp(-limit, limit)));
        Ok(())
    }

    fn seat(&self, rows: &[Attendance], window: Option<usize>) -> Result<Self::Seating> {
        Ok((rows.to_vec(), window))
    }

    fn mlp(&self, input: &Matrix, expert: &Expert, gate: Option<&Matrix>, precision: Precision) -> Result<Matrix> {
        let weight = |row: usize| gate.map_or(1.0, |gate| 1.0 / (1.0 + libm::expf(-gate.row(row)[0])));
        Ok(self.expert(&input.rows().collect::<Vec<_>>(), expert, weight, precision))
    }

    fn attend(
        &self,
        [queries, keys, values]: [&Matrix; 3],
        heads: Heads,
        &(ref rows, window): &Self::Seating,
        caches: &mut [&mut Self::Cache],
        precision: Precision,
    ) -> Result<Matrix> {
        for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.stored) {
            caches[row.cache].store(heads, row.position, keys.row(index), values.row(index));
        }
        let mut mixed =
            attention::Attention { kernel: self.kernel, queries, keys, values, heads, rows, window, caches }.run();
        precision.round(mixed.values_mut());
        Ok(mixed)
    }

    fn experts(
        &self,
        input: &Matrix,
        experts: &[Expert],
        groups: &[ExpertGroup],
        precision: Precision,
    ) -> Result<Vec<Matrix>> {
        for part in groups.iter().filter(|_| self.is_large).flat_map(|group| experts[group.expert].parts()) {
            self.tensors[part.weight.tensor].prefetch(part.weight.rows.clone());
        }
        // A thread keeps to one expert, whose rows stay in its cache, until none is left to start;
        // then idle threads take panels from the experts that are still running.
        let run = |group: &ExpertGroup| {
            let inputs: Vec<&[f32]> = group.rows.iter().map(|&row| input.row(row)).collect();
            self.expert(&inputs, &experts[group.expert], |row| group.weights[row], precision)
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
        let mut total = Matrix::zeros(input.row_count(), input.width());
        each_row(&mut total, precision, |index, row| terms[index].iter().for_each(|term| add(row, term)));
        Ok(total)
    }

    fn add_scaled(&self, total: &mut Matrix, addend: &Matrix, multiplier: f32, precision: Precision) -> Result<()> {
        each_row(total, precision, |index, row| {
            row.iter_mut().zip(addend.row(index)).for_each(|(total, addend)| *total += addend * multiplier);
        });
        Ok(())
    }

    fn divide(&self, tensor: &mut Matrix, divisor: f32, precision: Precision) -> Result<()> {
        each_row(tensor, precision, |_, row| row.iter_mut().for_each(|value| *value /= divisor));
        Ok(())
    }
}

#[cfg(test)]
mod tests;
