//! The adjoints of the CPU backend's operations: each turns the gradient of an output into that of the inputs.
//!
//! A gradient holds the rows of one loss after those of another, so that the weights are read once for all of them.
//! Its row `i` therefore belongs to row `i % rows` of the activations. All arithmetic is in f32.

mod attention;
mod recurrence;

pub(crate) use attention::AttentionTrace;
pub(crate) use recurrence::ScanTrace;

use super::{Cpu, add, each_row};
use crate::Matrix;
use crate::Precision::F32;
use crate::architecture::{Activation, Gating, Linear, Mlp, Norm};

/// What the adjoint of an MLP needs of its forward run.
pub(crate) struct MlpTrace {
    mlp: Mlp,
    /// The derivatives of the activation, in the layout of the projections before it.
    slopes: Vec<Matrix>,
    /// The MLP's output, before any routing weight.
    pub output: Matrix,
}

impl Linear {
    /// The projection that is this one's adjoint.
    pub(crate) fn reversed(&self) -> Self {
        Self { weight: self.weight.clone(), bias: None, transposed: !self.transposed }
    }
}

impl Cpu {
    pub fn dot(&self, left: &[f32], right: &[f32]) -> f32 {
        self.kernel.dot(left, right)
    }

    pub fn linear_adjoint(&self, gradient: &Matrix, linear: &Linear) -> Matrix {
        self.project(&gradient.rows().collect::<Vec<_>>(), &linear.reversed(), F32)
    }

    /// The adjoint of an RMS norm.
    pub fn norm_adjoint(&self, gradient: &Matrix, input: &Matrix, norm: &Norm) -> Matrix {
        let weight = self.norm_factors(norm);
        let (size, mut result) = (norm.size, Matrix::unfilled(gradient.row_count(), gradient.width()));
        each_row(&mut result, F32, |index, row| {
            let runs = gradient.row(index).chunks(size).zip(input.row(index % input.row_count()).chunks(size));
            for ((result, weight), (gradient, input)) in row.chunks_mut(size).zip(weight.chunks(size).cycle()).zip(runs)
            {
                result.iter_mut().zip(gradient.iter().zip(weight)).for_each(|(result, (a, b))| *result = a * b);
                let square = self.dot(input, input) / size as f32 + norm.epsilon;
                let (along, factor) = (self.dot(result, input) / size as f32 / square, 1.0 / square.sqrt());
                result.iter_mut().zip(input).for_each(|(result, input)| *result = (*result - input * along) * factor);
            }
        });
        result
    }

    /// Returns the derivatives of `activation(gate) * values` with respect to the gate and to the values.
    pub fn gate_slopes(&self, gate: &Matrix, values: &Matrix, activation: Activation) -> [Matrix; 2] {
        let [mut by_gate, mut by_values] = [gate.clone(), values.clone()];
        self.kernel.gate_slopes(activation, by_gate.values_mut(), by_values.values_mut());
        [by_gate, by_values]
    }

    pub fn mlp_output(&self, inputs: &[&[f32]], mlp: &Mlp) -> Matrix {
        self.activate(self.gate_and_up(inputs, mlp, F32), mlp, F32)
    }

    pub fn trace_mlp(&self, inputs: &[&[f32]], mlp: Mlp) -> MlpTrace {
        let mut slopes = self.gate_and_up(inputs, &mlp, F32);
        let output = self.activate(slopes.clone(), &mlp, F32);
        let (first, second) = slopes.split_at_mut(1);
        match mlp.gating {
            Gating::SquaredRelu { .. } => first[0].values_mut().iter_mut().for_each(|up| *up = 2.0 * up.max(0.0)),
            Gating::Gated { activation, .. } => {
                self.kernel.gate_slopes(activation, first[0].values_mut(), second[0].values_mut())
            }
            Gating::Clamped { alpha, limit, .. } => self.kernel.clamped_slopes(first[0].values_mut(), alpha, limit),
        }
        MlpTrace { mlp, slopes, output }
    }

    /// The adjoint of an MLP whose output is multiplied by `weights`, which has a factor for each row.
    pub fn mlp_adjoint(&self, gradient: &[&[f32]], MlpTrace { mlp, slopes, .. }: &MlpTrace, weights: &[f32]) -> Matrix {
        let inner = self.project(gradient, &mlp.down.reversed(), F32);
        let mut through = slopes.iter().zip(mlp.parts()).map(|(slopes, projection)| {
            let mut projected = Matrix::unfilled(inner.row_count(), slopes.width());
            each_row(&mut projected, F32, |index, row| {
                let (slopes, weight) = (slopes.row(index % weights.len()), weights[index % weights.len()]);
                let (inner, terms) = (inner.row(index).iter(), row.iter_mut().zip(slopes));
                match mlp.gating {
                    Gating::Gated { .. } | Gating::SquaredRelu { .. } => {
                        terms.zip(inner).for_each(|((to, slope), inner)| *to = inner * weight * slope)
                    }
                    Gating::Clamped { .. } => terms
                        .zip(inner.flat_map(|inner| [inner; 2]))
                        .for_each(|((to, slope), inner)| *to = inner * weight * slope),
                }
            });
            self.linear_adjoint(&projected, projection)
        });
        let mut total = through.next().unwrap_or_default();
        through.for_each(|other| each_row(&mut total, F32, |index, row| add(row, other.row(index))));
        total
    }
}
