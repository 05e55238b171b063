//! The routed experts of one layer, run so that they can be differentiated by their input and their routing weights.

use anyhow::Result;
use rayon::prelude::*;

use crate::Precision::F32;
use crate::architecture::Experts;
use crate::backend::Backend;
use crate::cpu::{Cpu, MlpTrace, each_row};
use crate::routing::ExpertGroup;
use crate::{Matrix, Routing};

pub(super) struct RoutedTrace {
    groups: Vec<ExpertGroup>,
    traces: Vec<MlpTrace>,
    /// The experts that only stand by, with their outputs. No gradient flows through them.
    standby: Vec<(ExpertGroup, Matrix)>,
    rows: usize,
    experts: usize,
}

/// Multiplies each row of an expert's output by its weight.
pub(super) fn weighted(output: &Matrix, weights: &[f32]) -> Matrix {
    let mut result = Matrix::unfilled(output.row_count(), output.width());
    each_row(&mut result, F32, |index, row| {
        row.iter_mut().zip(output.row(index)).for_each(|(to, value)| *to = value * weights[index]);
    });
    result
}

impl RoutedTrace {
    /// Runs the experts, and also returns the sum of their weighted outputs.
    pub fn run(cpu: &Cpu, input: &Matrix, experts: &Experts, routing: &Routing) -> Result<(Self, Matrix)> {
        let (groups, standby) = (routing.groups(), routing.standby_groups());
        cpu.prefetch(experts, &groups);
        let inputs = |group: &ExpertGroup| group.rows.iter().map(|&row| input.row(row)).collect::<Vec<_>>();
        let trace = |group: &ExpertGroup| {
            let trace = cpu.trace_mlp(&inputs(group), experts.get(group.expert));
            (weighted(&trace.output, &group.weights), trace)
        };
        let (terms, traces) = groups.par_iter().with_max_len(1).map(trace).unzip();
        let output = cpu.accumulate(input, &groups, terms, F32)?;
        let stand_by = |group: ExpertGroup| {
            let output = cpu.mlp_output(&inputs(&group), &experts.get(group.expert));
            (group, output)
        };
        let standby = standby.into_par_iter().with_max_len(1).map(stand_by).collect();
        Ok((
            Self { groups, traces, standby, rows: input.row_count(), experts: routing.scores().logits.width() },
            output,
        ))
    }

    pub fn by_input(&self, cpu: &Cpu, gradient: &Matrix) -> Result<Matrix> {
        let starts = (0..gradient.row_count()).step_by(self.rows);
        let for_all_losses = |group: &ExpertGroup| ExpertGroup {
            expert: group.expert,
            rows: starts.clone().flat_map(|start| group.rows.iter().map(move |row| start + row)).collect(),
            weights: group.weights.clone(),
        };
        let groups: Vec<ExpertGroup> = self.groups.iter().map(for_all_losses).collect();
        let adjoint = |(group, trace): (&ExpertGroup, &MlpTrace)| {
            cpu.mlp_adjoint(&group.rows.iter().map(|&row| gradient.row(row)).collect::<Vec<_>>(), trace, &group.weights)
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
                .for_each(|&(expert, output)| gates[expert] = cpu.dot(gradient.row(index), output));
        });
        gates
    }
}
