//! The GPU backend's part in the backward pass.

use std::ops::Range;

use anyhow::Result;

use super::Gpu;
use super::mlps::MlpsTrace;
use super::queue::Tensor;
use super::records::Operation;
use super::steps::Step;
use crate::Precision::F32;
use crate::Routing;
use crate::adjoints::{Adjoints, AttentionTrace};
use crate::architecture::{Activation, Experts, Mlp, Norm, Scan};
use crate::backend::{Backend, CacheSlot};
use crate::rope::Pairing;

pub(crate) struct ExpertsTrace {
    chosen: MlpsTrace,
    /// The outputs of the experts that only stand by.
    standby: Tensor,
    /// For each row of the batch, the address of each expert's output with that expert.
    outputs: [Tensor; 2],
    rows: usize,
    experts: usize,
}

impl Adjoints for Gpu {
    type MlpTrace = MlpsTrace;
    type ExpertsTrace = ExpertsTrace;

    fn width(tensor: &Tensor) -> usize {
        tensor.width
    }

    fn scaled(&self, gradient: &Tensor, factor: f32) -> Result<Tensor> {
        self.queue.map(gradient, Step::new(Operation::Scale, [gradient]).factors([factor]))
    }

    fn times(&self, gradient: &Tensor, slopes: &Tensor) -> Result<Tensor> {
        self.queue.map(gradient, Step::new(Operation::Multiply, [gradient, slopes]).factors([1.0]))
    }

    fn gate_slopes(&self, gate: &Tensor, values: &Tensor, activation: Activation) -> Result<[Tensor; 2]> {
        let slopes =
            |operation| self.queue.map(gate, Step::new(operation, [gate, values]).sizes([activation as usize]));
        Ok([slopes(Operation::GateSlope)?, slopes(Operation::UpSlope)?])
    }

    fn clamp_adjoint(&self, gradient: &Tensor, input: &Tensor, limit: f32) -> Result<Tensor> {
        self.queue.map(gradient, Step::new(Operation::ClampAdjoint, [gradient, input]).factors([limit]))
    }

    fn norm_adjoint(&self, gradient: &Tensor, input: &Tensor, norm: &Norm) -> Result<Tensor> {
        let weight = self.weights.optional_floats(&self.queue, norm.weight.as_ref())?.map(Tensor::into_row);
        let step = Step::new(Operation::NormAdjoint, [Some(gradient), Some(input), weight.as_ref()]);
        self.queue.map(gradient, step.sizes([norm.size, norm.is_zero_centred.into()]).factors([norm.epsilon]))
    }

    fn rotate_adjoint(
        &self,
        gradient: &Tensor,
        head_size: usize,
        rotations: &Tensor,
        pairing: Pairing,
    ) -> Result<Tensor> {
        self.queue.map(gradient, super::rotation(gradient, head_size, rotations, pairing).factors([-1.0]))
    }

    fn columns_adjoint(&self, gradient: &Tensor, head_size: usize, columns: Range<usize>) -> Result<Tensor> {
        let (count, heads) = (columns.len(), gradient.width / columns.len());
        let copy = Step::copy_columns(gradient, [count, 0], [head_size, columns.start], count, heads);
        self.queue.run(gradient.rows, heads * head_size, [Step::without_inputs(Operation::Fill), copy])
    }

    fn attention_adjoint(&self, gradient: &Tensor, trace: &AttentionTrace<Tensor>) -> Result<[Tensor; 3]> {
        self.attention_backwards(gradient, trace)
    }

    fn scan_adjoint(
        &self,
        gradient: &Tensor,
        projected: &[&Tensor],
        scan: &Scan,
        rows: &[CacheSlot],
    ) -> Result<Vec<Tensor>> {
        self.scan_backwards(gradient, projected, scan, rows)
    }

    fn trace_mlp(&self, input: &Tensor, mlp: &Mlp, gate: Option<&Tensor>) -> Result<(Tensor, MlpsTrace)> {
        let step = gate
            .map_or(Step::without_inputs(Operation::Fill).factors([1.0]), |gate| Step::new(Operation::Sigmoid, [gate]));
        self.single_mlp(mlp, input.rows)?.trace(&self.queue, input, self.queue.run(input.rows, 1, [step])?)
    }

    fn mlp_adjoint(&self, gradient: &Tensor, trace: &MlpsTrace) -> Result<Tensor> {
        trace.by_terms(&self.queue, gradient, trace.outputs.rows)
    }

    fn shared_gate_adjoint(&self, gradient: &Tensor, trace: &MlpsTrace) -> Result<Tensor> {
        self.queue.run(
            gradient.rows,
            1,
            [Step::new(Operation::SharedGateAdjoint, [gradient, &trace.outputs, &trace.weights])],
        )
    }

    fn trace_experts(&self, input: &Tensor, experts: &Experts, routing: &Routing) -> Result<(Tensor, ExpertsTrace)> {
        let (queue, groups, standby_groups) = (&*self.queue, routing.groups(), routing.standby_groups());
        let [chosen, standby] = self.chosen_experts(experts, [&groups, &standby_groups])?;
        let (weighted, chosen) = chosen.trace(queue, input, queue.term_weights(&groups)?)?;
        let output = self.accumulate(input, &groups, chosen.mlps.split(&weighted), F32)?;
        let standby = standby.run(queue, input, None, F32)?.1;

        let mut lists = vec![Vec::new(); input.rows];
        for (groups, outputs) in [(groups, &chosen.outputs), (standby_groups, &standby)] {
            let terms = groups.iter().flat_map(|group| group.rows.iter().map(|&row| (row, group.expert as u64)));
            terms.enumerate().for_each(|(term, (row, expert))| lists[row].push([outputs.at(term, 0), expert]));
        }
        let (outputs, experts) = (queue.upload_lists(&lists)?, routing.scores().logits.width());
        Ok((output, ExpertsTrace { chosen, standby, outputs, rows: input.rows, experts }))
    }

    fn experts_adjoint(&self, gradient: &Tensor, ExpertsTrace { chosen, rows, .. }: &ExpertsTrace) -> Result<Tensor> {
        let (terms, sources) =
            (chosen.by_terms(&self.queue, gradient, *rows)?, chosen.mlps.sources(gradient.rows / rows, *rows));
        self.queue.accumulate(
            gradient,
            [(&terms, sources.into_iter().flatten().map(|row| row as usize))].into_iter(),
            F32,
        )
    }

    fn gates_adjoint(&self, gradient: &Tensor, trace: &ExpertsTrace) -> Result<Tensor> {
        let ExpertsTrace { chosen, standby, outputs: [bounds, entries], rows, experts } = trace;
        let step = Step::new(Operation::GatesAdjoint, [gradient, bounds]).sizes([*rows]).table(entries);
        self.queue.run(gradient.rows, *experts, [step.reading([&chosen.outputs, standby])])
    }
}
