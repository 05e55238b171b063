//! Recurrent mixers. Gated DeltaNet and Mamba-2 are one operation here, with two rules for updating the state.

use std::ops::Range;

use super::{Linear, Norm};
use crate::inventory::Weight;

/// The most positions that a short convolution may span. Published models have 4.
pub(crate) const MAX_TAPS: usize = 16;

#[derive(Clone, Debug)]
pub(crate) struct Recurrent {
    pub in_projections: Vec<Linear>,
    pub scan: Scan,
    /// The SiLU of these values multiplies the scan's output.
    pub gate: Columns,
    pub gates_before_norm: bool,
    pub norm: Norm,
    pub out_proj: Linear,
}

/// Some outputs of one of a mixer's input projections: the same `range` of every `period` of them.
#[derive(Clone, Debug)]
pub(crate) struct Columns {
    pub projection: usize,
    pub period: usize,
    pub range: Range<usize>,
}

impl Columns {
    /// Cuts each period of a projection's outputs into consecutive parts of these sizes.
    pub fn split<const N: usize>(projection: usize, sizes: [usize; N]) -> [Self; N] {
        let (period, mut end) = (sizes.iter().sum(), 0);
        sizes.map(|size| {
            end += size;
            Self { projection, period, range: end - size..end }
        })
    }
}

/// A short causal convolution with a SiLU, which gives queries, keys and values, and then a recurrence over them.
///
/// Each head has a state `S` with a row for each element of a key. A token multiplies it by the decay
/// `exp(-exp(a_log) * step)`, where `step` is `softplus(input + dt_bias)`, then adds to it, and reads `Sᵀ query`.
#[derive(Clone, Debug)]
pub(crate) struct Scan {
    /// A token's inputs, in order: the convolution's channels, each head's step and, under the delta rule, its β.
    pub inputs: Vec<Columns>,
    pub convolution: Weight,
    pub convolution_bias: Option<Weight>,
    pub a_log: Weight,
    /// Whether the tensor `a_log` holds `-exp(a_log)` instead.
    pub holds_rates: bool,
    pub dt_bias: Weight,
    pub shape: ScanShape,
    pub head_order: HeadOrder,
    pub update: Update,
}

/// Which heads form a group, and so share a query and a key.
#[derive(Clone, Copy, Debug)]
pub(crate) enum HeadOrder {
    /// Each group is a run of heads.
    Consecutive,
    /// The first head of every group comes first, then the second of every group, and so on.
    Alternating,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ScanShape {
    pub heads: usize,
    /// The number of queries, and of keys. The heads of a group share one.
    pub groups: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The number of positions that the convolution spans.
    pub taps: usize,
}

impl ScanShape {
    pub fn key_width(self) -> usize {
        self.groups * self.key_size
    }

    pub fn value_width(self) -> usize {
        self.heads * self.value_size
    }

    pub fn channels(self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Update {
    /// Gated DeltaNet adds `key (sigmoid(β) * (value - Sᵀ key))ᵀ`. Its channels are the queries, keys and values, and
    /// it scales each query and key to unit length.
    Delta,
    /// Mamba-2 adds `key (step * value)ᵀ`, and its output gains `skip * value`. Its channels are the values (x), keys
    /// (B) and queries (C), and its step is clamped.
    Mamba { skip: Weight, step_limits: [f32; 2] },
}

impl Scan {
    /// How far apart the first heads of neighbouring groups are, and how far the neighbouring heads of one group.
    pub fn head_strides(&self) -> [usize; 2] {
        match self.head_order {
            HeadOrder::Consecutive => [self.shape.heads / self.shape.groups, 1],
            HeadOrder::Alternating => [1, self.shape.groups],
        }
    }

    pub fn group_of(&self, head: usize) -> usize {
        head / self.head_strides()[0] % self.shape.groups
    }

    /// The channels at which the queries, the keys and the values begin.
    pub fn starts(&self) -> [usize; 3] {
        let (keys, values) = (self.shape.key_width(), self.shape.value_width());
        match self.update {
            Update::Delta => [0, keys, 2 * keys],
            Update::Mamba { .. } => [values + keys, values, 0],
        }
    }

    /// The number of a token's inputs.
    pub fn input_width(&self) -> usize {
        self.shape.channels() + self.shape.heads * if matches!(self.update, Update::Delta) { 2 } else { 1 }
    }
}
