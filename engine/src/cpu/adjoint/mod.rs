//! The adjoints of the CPU backend's operations.

mod attention;
mod mlps;
mod recurrence;

use std::ops::Range;

use anyhow::Result;

use super::{Cpu, each_row, scale, sigmoid};
use crate::Precision::F32;
use crate::adjoints::{Adjoints, AttentionTrace};
use crate::architecture::{Activation, Experts, Mlp, Norm, Scan};
use crate::backend::{Backend, CacheSlot};
use crate::rope::Pairing;
use crate::{Matrix, Routing};
use mlps::{MlpTrace, RoutedTrace};
use recurrence::ScanTrace;

/// Copies a gradient, and changes each value given its counterpart among `activations`.
fn changed(gradient: &Matrix, activations: &Matrix, change: impl Fn(f32, f32) -> f32 + Sync) -> Matrix {
    let mut result = Matrix::unfilled(gradient.row_count(), gradient.width());
    each_row(&mut result, F32, |index, row| {
        let pairs = gradient.row(index).iter().zip(activations.row(index % activations.row_count()));
        row.iter_mut().zip(pairs).for_each(|(to, (&gradient, &activation))| *to = change(gradient, activation));
    });
    result
}

impl Adjoints for Cpu {
    type MlpTrace = MlpTrace;
    type ExpertsTrace = RoutedTrace;

    fn width(tensor: &Matrix) -> usize {
        tensor.width()
    }

    fn scaled(&self, gradient: &Matrix, factor: f32) -> Result<Matrix> {
        Ok(changed(gradient, gradient, |gradient, _| gradient * factor))
    }

    fn times(&self, gradient: &Matrix, slopes: &Matrix) -> Result<Matrix> {
        Ok(changed(gradient, slopes, |gradient, slope| gradient * slope))
    }

    fn gate_slopes(&self, gate: &Matrix, values: &Matrix, activation: Activation) -> Result<[Matrix; 2]> {
        let [mut by_gate, mut by_values] = [gate.clone(), values.clone()];
        self.kernel.gate_slopes(activation, by_gate.values_mut(), by_values.values_mut());
        Ok([by_gate, by_values])
    }

    fn clamp_adjoint(&self, gradient: &Matrix, input: &Matrix, limit: f32) -> Result<Matrix> {
        Ok(changed(gradient, input, |gradient, input| if input.abs() > limit { 0.0 } else { gradient }))
    }

    fn norm_adjoint(&self, gradient: &Matrix, input: &Matrix, norm: &Norm) -> Result<Matrix> {
        let weight = self.norm_factors(norm);
        let (size, mut result) = (norm.size, Matrix::unfilled(gradient.row_count(), gradient.width()));
        each_row(&mut result, F32, |index, row| {
            let runs = gradient.row(index).chunks(size).zip(input.row(index % input.row_count()).chunks(size));
            for ((result, weight), (gradient, input)) in row.chunks_mut(size).zip(weight.chunks(size).cycle()).zip(runs)
            {
                result.iter_mut().zip(gradient.iter().zip(weight)).for_each(|(result, (a, b))| *result = a * b);
                let square = self.kernel.dot(input, input) / size as f32 + norm.epsilon;
                let (along, factor) = (self.kernel.dot(result, input) / size as f32 / square, 1.0 / square.sqrt());
                result.iter_mut().zip(input).for_each(|(result, input)| *result = (*result - input * along) * factor);
            }
        });
        Ok(result)
    }

    fn rotate_adjoint(
        &self,
        gradient: &Matrix,
        head_size: usize,
        rotations: &Matrix,
        pairing: Pairing,
    ) -> Result<Matrix> {
        let rows = (0..gradient.row_count()).map(|index| rotations.row(index % rotations.row_count()));
        let (mut backwards, mut gradient) = (Matrix::from_rows(rotations.width(), rows), gradient.clone());
        backwards.rows_mut().for_each(|row| scale(&mut row[rotations.width() / 2..], -1.0));
        self.rotate(&mut gradient, head_size, &backwards, pairing, F32).map(|()| gradient)
    }

    fn columns_adjoint(&self, gradient: &Matrix, head_size: usize, columns: Range<usize>) -> Result<Matrix> {
        let mut whole = Matrix::zeros(gradient.row_count(), gradient.width() / columns.len() * head_size);
        each_row(&mut whole, F32, |index, row| {
            for (head, part) in row.chunks_mut(head_size).zip(gradient.row(index).chunks(columns.len())) {
                head[columns.clone()].copy_from_slice(part);
            }
        });
        Ok(whole)
    }

    fn attention_adjoint(&self, gradient: &Matrix, trace: &AttentionTrace<Matrix>) -> Result<[Matrix; 3]> {
        Ok(self.through_attention(gradient, trace))
    }

    fn scan_adjoint(
        &self,
        gradient: &Matrix,
        projected: &[&Matrix],
        scan: &Scan,
        rows: &[CacheSlot],
    ) -> Result<Vec<Matrix>> {
        Ok(self.through_scan(gradient, &ScanTrace::new(scan, projected, rows)))
    }

    fn trace_mlp(&self, input: &Matrix, mlp: &Mlp, gate: Option<&Matrix>) -> Result<(Matrix, MlpTrace)> {
        let weights = (0..input.row_count()).map(|row| gate.map_or(1.0, |gate| sigmoid(gate.row(row)[0])));
        Ok(MlpTrace::run(self, &input.rows().collect::<Vec<_>>(), mlp.clone(), weights.collect()))
    }

    fn mlp_adjoint(&self, gradient: &Matrix, trace: &MlpTrace) -> Result<Matrix> {
        Ok(trace.by_input(self, &gradient.rows().collect::<Vec<_>>()))
    }

    fn shared_gate_adjoint(&self, gradient: &Matrix, trace: &MlpTrace) -> Result<Matrix> {
        Ok(trace.by_gate(self, gradient))
    }

    fn trace_experts(&self, input: &Matrix, experts: &Experts, routing: &Routing) -> Result<(Matrix, RoutedTrace)> {
        RoutedTrace::run(self, input, experts, routing)
    }

    fn experts_adjoint(&self, gradient: &Matrix, trace: &RoutedTrace) -> Result<Matrix> {
        trace.by_input(self, gradient)
    }

    fn gates_adjoint(&self, gradient: &Matrix, trace: &RoutedTrace) -> Result<Matrix> {
        Ok(trace.by_gates(self, gradient))
    }
}
