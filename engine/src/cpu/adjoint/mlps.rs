//! MLPs and routed experts, run so that they can be differentiated by their input and by the weights on their output.

use anyhow::Result;
use rayon::prelude::*;

use crate::Precision::F32;
use crate::architecture::{Experts, Gating, Mlp};
use crate::backend::Backend;
use crate::cpu::{Cpu, add, each_row};
use crate::routing::ExpertGroup;
use crate::{Matrix, Routing};

/// What the adjoint of an MLP needs of its forward run.
pub(crate) struct MlpTrace {
    mlp: Mlp,
    /// The derivatives of the activation, in the layout of the projections before it.
    slopes: Vec<Matrix>,
    /// The MLP's output, before `weights`.
    output: Matrix,
    /// The factor on each row of the output.
    weights: Vec<f32>,
}

fn every_other_column(pairs: &Matrix, start: usize) -> Matrix {
    let mut columns = Matrix::unfilled(pairs.row_count(), pairs.width() / 2);
    columns.values_mut().iter_mut().zip(pairs.values().chunks_exact(2)).for_each(|(to, pair)| *to = pair[start]);
    columns
}

impl MlpTrace {
    /// Runs an MLP, and also returns its weighted output.
    pub fn run(cpu: &Cpu, inputs: &[&[f32]], mlp: Mlp, weights: Vec<f32>) -> (Matrix, Self) {
        let mut slopes = cpu.gate_and_up(inputs, &mlp, F32);
        let output = cpu.activate(slopes.clone(), &mlp, F32);
        let (first, second) = slopes.split_at_mut(1);
        match mlp.gating {
            Gating::SquaredRelu { .. } => first[0].values_mut().iter_mut().for_each(|up| *up = 2.0 * up.max(0.0)),
            Gating::Gated { activation, .. } => {
                cpu.kernel.gate_slopes(activation, first[0].values_mut(), second[0].values_mut())
            }
            Gating::Clamped { alpha, limit, .. } => cpu.kernel.clamped_slopes(first[0].values_mut(), alpha, limit),
            Gating::ClampedApart { alpha, limit, .. } => {
                cpu.kernel.clamped_slopes(first[0].values_mut(), alpha, limit);
                slopes = [0, 1].map(|start| every_other_column(&first[0], start)).into();
            }
        }
        let mut weighted = Matrix::unfilled(output.row_count(), output.width());
        each_row(&mut weighted, F32, |index, row| {
            row.iter_mut().zip(output.row(index)).for_each(|(to, value)| *to = value * weights[index]);
        });
        (weighted, Self { mlp, slopes, output, weights })
    }

    pub fn by_input(&self, cpu: &Cpu, gradient: &[&[f32]]) -> Matrix {
        let Self { mlp, slopes, weights, .. } = self;
        let inner = cpu.project(gradient, &mlp.down.reversed(), F32);
        let mut through = slopes.iter().zip(mlp.parts()).map(|(slopes, projection)| {
            let mut projected = Matrix::unfilled(inner.row_count(), slopes.width());
            each_row(&mut projected, F32, |index, row| {
                let (slopes, weight) = (slopes.row(index % weights.len()), weights[index % weights.len()]);
                let (inner, terms) = (inner.row(index).iter(), row.iter_mut().zip(slopes));
                match mlp.gating {
                    Gating::Gated { .. } | Gating::SquaredRelu { .. } | Gating::ClampedApart { .. } => {
                        terms.zip(inner).for_each(|((to, slope), inner)| *to = inner * weight * slope)
                    }
                    Gating::Clamped { .. } => terms
                        .zip(inner.flat_map(|inner| [inner; 2]))
                        .for_each(|((to, slope), inner)| *to = inner * weight * slope),
                }
            });
            cpu.project(&projected.rows().collect::<Vec<_>>(), &projection.reversed(), F32)
        });
        let mut total = through.next().unwrap_or_default();
        through.for_each(|other| each_row(&mut total, F32, |index, row| add(row, other.row(index))));
        total
    }

    /// Returns the gradient of the logits whose sigmoids are the weights.
    pub fn by_gate(&self, cpu: &Cpu, gradient: &Matrix) -> Matrix {
        let (mut by_gate, rows) = (Matrix::unfilled(gradient.row_count(), 1), self.weights.len());
        each_row(&mut by_gate, F32, |index, row| {
            let weight = self.weights[index % rows];
            row[0] = cpu.kernel.dot(gradient.row(index), self.output.row(index % rows)) * weight * (1.0 - weight);
        });
        by_gate
    }
}

pub(crate) struct RoutedTrace {
    groups: Vec<ExpertGroup>,
    traces: Vec<MlpTrace>,
    /// The experts that only stand by, with their outputs. No gradient flows through them.
    standby: Vec<(ExpertGroup, Matrix)>,
    rows: usize,
    experts: usize,
}

impl RoutedTrace {
    /// Runs the experts, and also returns the sum of their weighted outputs.
    pub fn run(cpu: &Cpu, input: &Matrix, experts: &Experts, routing: &Routing) -> Result<(Matrix, Self)> {
        let (groups, standby) = (routing.groups(), routing.standby_groups());
        cpu.prefetch(experts, &groups);
        let inputs = |group: &ExpertGroup| group.rows.iter().map(|&row| input.row(row)).collect::<Vec<_>>();
        let trace =
            |group: &ExpertGroup| MlpTrace::run(cpu, &inputs(group), experts.get(group.expert), group.weights.clone());
        let (terms, traces) = groups.par_iter().with_max_len(1).map(trace).unzip();
        let output = cpu.accumulate(input, &groups, terms, F32)?;
        let stand_by = |group: ExpertGroup| {
            let mlp = experts.get(group.expert);
            let output = cpu.activate(cpu.gate_and_up(&inputs(&group), &mlp, F32), &mlp, F32);
            (group, output)
        };
        let standby = standby.into_par_iter().with_max_len(1).map(stand_by).collect();
        Ok((
            output,
            Self { groups, traces, standby, rows: input.row_count(), experts: routing.scores().logits.width() },
        ))
    }

    pub fn by_input(&self, cpu: &Cpu, gradient: &Matrix) -> Result<Matrix> {
        let starts = (0..gradient.row_count()).step_by(self.rows);
        let for_all_losses = |group: &ExpertGroup| ExpertGroup {
            expert: group.expert,
            rows: starts.clone().flat_map(|start| group.rows.iter().map(move |row| start + row)).collect(),
            weights: Vec::new(),
        };
        let groups: Vec<ExpertGroup> = self.groups.iter().map(for_all_losses).collect();
        let adjoint = |(group, trace): (&ExpertGroup, &MlpTrace)| {
            trace.by_input(cpu, &group.rows.iter().map(|&row| gradient.row(row)).collect::<Vec<_>>())
        };
        let terms = groups.par_iter().zip(&self.traces).with_max_len(1).map(adjoint).collect();
        cpu.accumulate(gradient, &groups, terms, F32)
    }

    /// Returns the product of the gradient with each expert's output, and NaN for an expert that did not run.
    pub fn by_gates(&self, cpu: &Cpu, gradient: &Matrix) -> Matrix {
        let chosen = self.groups.iter().zip(self.traces.iter().map(|trace| &trace.output));
        let mut outputs = vec![Vec::new(); self.rows];
        for (group, output) in chosen.chain(self.standby.iter().map(|(group, output)| (group, output))) {
            group.rows.iter().zip(output.rows()).for_each(|(&row, output)| outputs[row].push((group.expert, output)));
        }
        let mut gates = Matrix::unfilled(gradient.row_count(), self.experts);
        gates.values_mut().par_chunks_exact_mut(self.experts).enumerate().for_each(|(index, gates)| {
            gates.fill(f32::NAN);
            outputs[index % self.rows]
                .iter()
                .for_each(|&(expert, output)| gates[expert] = cpu.kernel.dot(gradient.row(index), output));
        });
        gates
    }
}
