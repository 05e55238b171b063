//! A layer's experts, on tokens that are sorted by expert. Only the products run expert by expert.

use anyhow::{Result, bail};
use candle_core::{DType, Tensor};
use kengine_base::ErrorKind;
use kengine_base::setting::BATCH_TOKENS;

use super::link::Link;
use super::weights::Weights;
use super::{CPU_ONLY, clamped, rounded, wide};
use crate::Precision;
use crate::architecture::{Activation, Experts, Gating, Linear, Mlp};
use crate::inventory::Weight;
use crate::routing::ExpertGroup;

/// Indices are uploaded with the routing weights as f32, which holds integers exactly up to this limit.
const MAX_TERMS: usize = 1 << 24;

/// The limit on a tensor's elements, because candle's CUDA kernels index in 32 bits.
const MAX_VALUES: usize = 1 << 31;

/// The weighted outputs of all groups, one after another.
pub(crate) struct Mixture {
    terms: Tensor,
    /// Each group's part of `terms`, which a probe may have replaced.
    pub(super) parts: Vec<Tensor>,
    pub(super) is_lent: bool,
    /// For each row of the batch, the same number of indices into `terms`, by ascending expert. The index one past the
    /// end is padding, and selects a row of zeros.
    order: Tensor,
    has_gaps: bool,
}

impl Mixture {
    /// Runs the experts of `groups`, which must not be empty.
    pub(super) fn new(
        input: &Tensor,
        experts: &Experts,
        groups: &[ExpertGroup],
        precision: Precision,
        weights: &Weights,
        link: &Link,
    ) -> Result<Self> {
        let sources: Vec<usize> = groups.iter().flat_map(|group| group.rows.iter().copied()).collect();
        let count = sources.len();
        let first = experts.get(0);
        let widest = first.parts().iter().map(|part| 2 * part.weight.rows.len()).fold(input.dim(1)?, usize::max);
        if count >= MAX_TERMS || count * widest >= MAX_VALUES {
            return Err(
                ErrorKind::OutOfMemory.error(format!("the batch is too large for this device: lower {BATCH_TOKENS}"))
            );
        }
        let mut by_row = vec![Vec::new(); input.dim(0)?];
        sources.iter().enumerate().for_each(|(term, &row)| by_row[row].push(term));
        let most = by_row.iter().map(Vec::len).max().unwrap_or(0);
        by_row.iter_mut().for_each(|terms| terms.resize(most, count));

        let gates = groups.iter().flat_map(|group| group.weights.iter().copied());
        let indices = sources.iter().chain(by_row.iter().flatten()).map(|&index| index as f32);
        let routing: Vec<f32> = gates.chain(indices).collect();
        let routing = link.upload(&routing, routing.len())?;
        let indices = routing.narrow(0, count, routing.dim(0)? - count)?.to_dtype(DType::U32)?;

        let each = |input: &Tensor, apply: &dyn Fn(&Tensor, &Mlp) -> Result<Tensor>| {
            let outputs = split(input, groups)?
                .into_iter()
                .zip(groups)
                .map(|(rows, group)| apply(&rows, &experts.get(group.expert)));
            wide(&Tensor::cat(&outputs.collect::<Result<Vec<_>>>()?, 0)?)
        };
        let sorted = rounded(input, precision)?.contiguous()?.index_select(&indices.narrow(0, 0, count)?, 0)?;
        let gated = activate(
            &each(&sorted, &|rows, expert| gate_and_up(rows, expert, precision, weights))?,
            &first.gating,
            precision,
        )?;
        let outputs = each(&gated, &|rows, expert| weights.linear(rows, &expert.down, precision))?;
        let terms = rounded(&outputs.broadcast_mul(&routing.narrow(0, 0, count)?.unsqueeze(1)?)?, precision)?;
        Ok(Self {
            parts: split(&terms, groups)?,
            terms,
            is_lent: false,
            order: indices.narrow(0, count, by_row.len() * most)?,
            has_gaps: by_row.len() * most > count,
        })
    }

    /// Sums each row's terms by a gather and a reduction, because candle's `index_add` has one GPU thread walk all
    /// rows.
    pub(super) fn sum(self, rows: usize, precision: Precision) -> Result<Tensor> {
        let parts = if self.is_lent { self.parts } else { vec![self.terms] };
        let mut parts: Vec<Tensor> = parts.iter().map(wide).collect::<Result<_>>()?;
        if self.has_gaps {
            parts.push(parts[0].narrow(0, 0, 1)?.zeros_like()?);
        }
        let terms = Tensor::cat(&parts, 0)?.contiguous()?;
        rounded(&terms.index_select(&self.order, 0)?.reshape((rows, (), terms.dim(1)?))?.sum(1)?, precision)
    }
}

fn split(sorted: &Tensor, groups: &[ExpertGroup]) -> Result<Vec<Tensor>> {
    let mut end = 0;
    let part = |group: &ExpertGroup| {
        end += group.rows.len();
        Ok(sorted.narrow(0, end - group.rows.len(), group.rows.len())?)
    };
    groups.iter().map(part).collect()
}

/// Returns the gate and up projections side by side, or interleaved if the checkpoint interleaves them. Weights that
/// are adjacent in one tensor take a single product.
pub(super) fn gate_and_up(input: &Tensor, expert: &Mlp, precision: Precision, weights: &Weights) -> Result<Tensor> {
    let (gate, up) = match &expert.gating {
        Gating::Gated { gate, up, .. } => (gate, up),
        Gating::SquaredRelu { .. } => bail!(CPU_ONLY),
        Gating::Clamped { both, .. } => return weights.linear(input, both, precision),
    };
    let (first, second) = (&gate.weight, &up.weight);
    if first.tensor == second.tensor && first.rows.end == second.rows.start && gate.bias.is_none() && up.bias.is_none()
    {
        let both = Weight { tensor: first.tensor, rows: first.rows.start..second.rows.end };
        return weights.linear(input, &Linear::from(both), precision);
    }
    Ok(Tensor::cat(&[weights.linear(input, gate, precision)?, weights.linear(input, up, precision)?], 1)?)
}

pub(super) fn activate(gate_and_up: &Tensor, gating: &Gating, precision: Precision) -> Result<Tensor> {
    let gated = match *gating {
        Gating::Gated { activation: Activation::Silu, .. } => {
            let halves = wide(gate_and_up)?.chunk(2, 1)?;
            (halves[0].silu()? * &halves[1])?
        }
        Gating::Clamped { alpha, limit, .. } => {
            let pairs = gate_and_up.reshape((gate_and_up.dim(0)?, (), 2))?.chunk(2, 2)?;
            let (gate, up) = (clamped(&pairs[0], [f32::MIN, limit])?, clamped(&pairs[1], [-limit, limit])?);
            ((up + 1.0)? * (&gate / ((&gate * f64::from(-alpha))?.exp()? + 1.0)?)?)?.squeeze(2)?
        }
        Gating::Gated { .. } | Gating::SquaredRelu { .. } => bail!(CPU_ONLY),
    };
    rounded(&gated, precision)
}
