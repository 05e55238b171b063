//! MLPs that run side by side on their own rows: the chosen experts of a layer, or a single MLP on all rows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;

use super::Gpu;
use super::products::{Input, Part};
use super::queue::{Queue, Tensor};
use super::records::Operation;
use super::steps::Step;
use super::weights::DeviceLinear;
use crate::Precision::{self, F32};
use crate::architecture::{Experts, Gating, Mlp};
use crate::routing::ExpertGroup;

/// Their tensors have a row for each *term*, which is one MLP on one row of the batch.
pub(super) struct Mlps {
    /// A model of the MLPs, which all have its activation and its shape.
    kind: Mlp,
    /// Each MLP's projections in the order of [`Mlp::parts`], and its terms.
    members: Vec<(Vec<DeviceLinear>, Range<usize>)>,
    /// The batch's row for each term, or `None` for a single MLP on all rows.
    sources: Option<Vec<u32>>,
}

/// What the adjoint of some MLPs needs of their forward run.
pub(crate) struct MlpsTrace {
    pub(super) mlps: Mlps,
    /// The derivatives of the activation, in the layout of the projections before it.
    slopes: Vec<Tensor>,
    /// The outputs, before their weights.
    pub(super) outputs: Tensor,
    pub(super) weights: Tensor,
}

/// The weighted outputs of a layer's experts. A probe may replace any of them.
pub(crate) type Mixture = Vec<Tensor>;

impl Gpu {
    fn projections(&self, mlp: &Mlp) -> Result<Vec<DeviceLinear>> {
        mlp.parts().into_iter().map(|linear| self.weights.linear(&self.queue, linear)).collect()
    }

    pub(super) fn single_mlp(&self, mlp: &Mlp, rows: usize) -> Result<Mlps> {
        Ok(Mlps { kind: mlp.clone(), members: vec![(self.projections(mlp)?, 0..rows)], sources: None })
    }

    /// Readies the experts of each list of groups. A streamed expert is uploaded once, even if several lists name it.
    pub(super) fn chosen_experts<const N: usize>(
        &self,
        experts: &Experts,
        lists: [&[ExpertGroup]; N],
    ) -> Result<[Mlps; N]> {
        lists.iter().for_each(|groups| self.host.prefetch(experts, groups));
        let ids: BTreeSet<usize> = lists.iter().copied().flatten().map(|group| group.expert).collect();
        let ready: BTreeMap<_, _> =
            ids.into_iter().map(|id| Ok((id, self.projections(&experts.get(id))?))).collect::<Result<_>>()?;
        Ok(lists.map(|groups| {
            let (mut members, mut sources) = (Vec::new(), Vec::new());
            for group in groups {
                members.push((ready[&group.expert].clone(), sources.len()..sources.len() + group.rows.len()));
                sources.extend(group.rows.iter().map(|&row| row as u32));
            }
            Mlps { kind: experts.get(0), members, sources: Some(sources) }
        }))
    }
}

impl Queue {
    /// Uploads the routing weights as a column, with a row for each term.
    pub fn term_weights(&self, groups: &[ExpertGroup]) -> Result<Tensor> {
        let weights: Vec<f32> = groups.iter().flat_map(|group| &group.weights).copied().collect();
        self.upload_rows(weights.len(), &weights)
    }

    /// Adds up, for each row of `like`, the terms that name it. Each of `terms` is a tensor with the rows that its
    /// own rows are added to.
    pub fn accumulate<'a>(
        &self,
        like: &Tensor,
        terms: impl Iterator<Item = (&'a Tensor, impl IntoIterator<Item = usize>)>,
        precision: Precision,
    ) -> Result<Tensor> {
        let (mut lists, mut reads) = (vec![Vec::new(); like.rows], Vec::new());
        for (tensor, rows) in terms {
            rows.into_iter().enumerate().for_each(|(term, row)| lists[row].push([tensor.at(term, 0), 0]));
            reads.push(tensor);
        }
        let [bounds, addresses] = self.upload_lists(&lists)?;
        self.map(like, Step::new(Operation::Accumulate, [&bounds]).table(&addresses).reading(reads).rounding(precision))
    }
}

impl Mlps {
    fn terms(&self) -> usize {
        self.members.last().map_or(0, |(_, terms)| terms.end)
    }

    /// Splits a tensor of terms by MLP.
    pub fn split(&self, terms: &Tensor) -> Vec<Tensor> {
        self.members.iter().map(|(_, rows)| terms.slice(rows.clone())).collect()
    }

    /// The batch's row for each term, for each of `losses` that have `rows` rows.
    pub fn sources(&self, losses: usize, rows: usize) -> Option<Vec<u32>> {
        let sources = self.sources.as_ref()?;
        Some((0..losses).flat_map(|loss| sources.iter().map(move |row| (loss * rows) as u32 + row)).collect())
    }

    fn gather_table(&self, queue: &Queue, losses: usize, rows: usize) -> Result<Option<Tensor>> {
        self.sources(losses, rows).map(|sources| queue.upload_rows(sources.len(), &sources)).transpose()
    }

    /// Applies one of `linears` to the terms of each MLP, once for each of `losses`.
    fn project(
        &self,
        queue: &Queue,
        input: Input,
        linears: &[&DeviceLinear],
        losses: usize,
        precision: Precision,
    ) -> Result<Tensor> {
        let of_loss = |start: usize| {
            let members = linears.iter().zip(&self.members);
            members.map(move |(linear, (_, terms))| Part::new(linear, start + terms.start..start + terms.end))
        };
        let parts: Vec<Part> = (0..losses).map(|loss| loss * self.terms()).flat_map(of_loss).collect();
        queue.project(
            input,
            &parts,
            [losses * self.terms(), linears.first().map_or(0, |linear| linear.outputs())],
            precision,
        )
    }

    fn linears(&self, part: usize) -> Vec<&DeviceLinear> {
        self.members.iter().map(|(linears, _)| &linears[part]).collect()
    }

    /// The index of the last projection.
    fn down(&self) -> usize {
        self.kind.parts().len() - 1
    }

    /// Returns the projections before the activation, and the outputs times `weights`.
    pub fn run(
        &self,
        queue: &Queue,
        input: &Tensor,
        weights: Option<&Tensor>,
        precision: Precision,
    ) -> Result<(Vec<Tensor>, Tensor)> {
        let gather = self.gather_table(queue, 1, input.rows)?;
        let input = Input { gather: gather.as_ref(), ..input.into() };
        let project = |part: usize| self.project(queue, input, &self.linears(part), 1, precision);
        let mut projected: Vec<Tensor> = (0..self.down()).map(project).collect::<Result<_>>()?;
        if let Gating::ClampedApart { .. } = self.kind.gating {
            let (rows, width) = (projected[0].rows, projected[0].width);
            let steps = [0, 1].map(|part| Step::copy_columns(&projected[part], [1, 0], [2, part], 1, width));
            projected = vec![queue.run(rows, 2 * width, steps)?];
        }
        let first = &projected[0];
        let (step, width) = match self.kind.gating {
            Gating::Gated { activation, .. } => {
                (Step::new(Operation::Gate, [first, &projected[1]]).sizes([activation as usize]), first.width)
            }
            Gating::SquaredRelu { .. } => (Step::new(Operation::SquaredRelu, [first]), first.width),
            Gating::Clamped { alpha, limit, .. } | Gating::ClampedApart { alpha, limit, .. } => {
                (Step::new(Operation::ClampedGate, [first]).factors([alpha, limit]), first.width / 2)
            }
        };
        let activated = queue.run(first.rows, width, [step.rounding(precision)])?;
        let input = Input { row_scales: weights, ..(&activated).into() };
        let outputs = self.project(queue, input, &self.linears(self.down()), 1, precision)?;
        Ok((projected, outputs))
    }

    /// Returns the outputs times `weights`, and what the adjoint needs.
    pub fn trace(self, queue: &Queue, input: &Tensor, weights: Tensor) -> Result<(Tensor, MlpsTrace)> {
        let (projected, outputs) = self.run(queue, input, None, F32)?;
        let first = &projected[0];
        let steps = match self.kind.gating {
            Gating::Gated { activation, .. } => [Operation::GateSlope, Operation::UpSlope]
                .map(|slope| Step::new(slope, [first, &projected[1]]).sizes([activation as usize]))
                .into(),
            Gating::SquaredRelu { .. } => vec![Step::new(Operation::SquaredReluSlope, [first])],
            Gating::Clamped { alpha, limit, .. } | Gating::ClampedApart { alpha, limit, .. } => {
                vec![Step::new(Operation::ClampedSlope, [first]).factors([alpha, limit])]
            }
        };
        let mut slopes: Vec<Tensor> = steps.into_iter().map(|step| queue.map(first, step)).collect::<Result<_>>()?;
        if let Gating::ClampedApart { .. } = self.kind.gating {
            let width = first.width / 2;
            let of_part =
                |part| queue.run(first.rows, width, [Step::copy_columns(&slopes[0], [2, part], [1, 0], 1, width)]);
            slopes = vec![of_part(0)?, of_part(1)?];
        }
        let weighted = queue.map(&outputs, Step::new(Operation::Multiply, [&outputs, &weights]).factors([1.0]))?;
        Ok((weighted, MlpsTrace { mlps: self, slopes, outputs, weights }))
    }
}

impl MlpsTrace {
    /// Returns the gradient of each term's input, for each loss. The batch has `rows` rows.
    pub(super) fn by_terms(&self, queue: &Queue, gradient: &Tensor, rows: usize) -> Result<Tensor> {
        let (mlps, losses) = (&self.mlps, gradient.rows / rows);
        let backwards = |input: Input, part: usize| {
            let reversed: Vec<DeviceLinear> = mlps.linears(part).into_iter().map(DeviceLinear::reversed).collect();
            mlps.project(queue, input, &Vec::from_iter(&reversed), losses, F32)
        };
        let gather = mlps.gather_table(queue, losses, rows)?;
        let inner = backwards(Input { gather: gather.as_ref(), ..gradient.into() }, mlps.down())?;
        let mut total = None;
        for (part, slopes) in self.slopes.iter().enumerate() {
            let step = Step::new(Operation::ThroughActivation, [&inner, slopes, &self.weights]);
            let projected = queue.run(inner.rows, slopes.width, [step.sizes([slopes.width / inner.width.max(1)])])?;
            let own = backwards((&projected).into(), part)?;
            total = Some(match &total {
                Some(total) => queue.map(total, Step::new(Operation::AddScaled, [total, &own]).factors([1.0]))?,
                None => own,
            });
        }
        Ok(total.unwrap_or(inner))
    }
}
