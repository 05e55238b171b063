//! What the backward pass needs of a backend besides its forward operations.
//!
//! A gradient holds the rows of one loss after those of another, so that the weights are read once for all of them.
//! Its row `i` therefore belongs to row `i % rows` of the activations. All arithmetic is in f32.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use crate::Routing;
use crate::architecture::{Activation, Experts, Heads, Linear, Mlp, Norm, Scan};
use crate::backend::{Backend, CacheSlot};
use crate::batch::Selection;
use crate::inventory::Weight;
use crate::rope::Pairing;

impl Linear {
    /// The projection that is this one's adjoint.
    pub(crate) fn reversed(&self) -> Self {
        Self { weight: self.weight.clone(), bias: None, transposed: !self.transposed }
    }
}

/// What the adjoint of attention needs of its forward run.
pub(crate) struct AttentionTrace<Tensor> {
    pub queries_keys_values: [Arc<Tensor>; 3],
    pub output: Arc<Tensor>,
    pub heads: Heads,
    pub sinks: Option<Weight>,
    pub picks: Option<Vec<Selection>>,
    /// Each item's rows are consecutive, and begin at position 0.
    pub rows: Vec<CacheSlot>,
    pub window: Option<usize>,
}

/// Each adjoint turns the gradient of an operation's output into that of its inputs.
pub(crate) trait Adjoints: Backend<Tensor: Clone + Sync + 'static> {
    type MlpTrace: Send;
    type ExpertsTrace: Send;

    fn width(tensor: &Self::Tensor) -> usize;

    fn scaled(&self, gradient: &Self::Tensor, factor: f32) -> Result<Self::Tensor>;

    /// Multiplies a gradient by the derivatives of an operation on single values.
    fn times(&self, gradient: &Self::Tensor, slopes: &Self::Tensor) -> Result<Self::Tensor>;

    /// Returns the derivatives of `activation(gate) * values` with respect to the gate and to the values.
    fn gate_slopes(
        &self,
        gate: &Self::Tensor,
        values: &Self::Tensor,
        activation: Activation,
    ) -> Result<[Self::Tensor; 2]>;

    fn clamp_adjoint(&self, gradient: &Self::Tensor, input: &Self::Tensor, limit: f32) -> Result<Self::Tensor>;

    /// The adjoint of an RMS norm.
    fn norm_adjoint(&self, gradient: &Self::Tensor, input: &Self::Tensor, norm: &Norm) -> Result<Self::Tensor>;

    fn rotate_adjoint(
        &self,
        gradient: &Self::Tensor,
        head_size: usize,
        rotations: &Self::Tensor,
        pairing: Pairing,
    ) -> Result<Self::Tensor>;

    fn columns_adjoint(&self, gradient: &Self::Tensor, head_size: usize, columns: Range<usize>)
    -> Result<Self::Tensor>;

    /// Returns the gradients of the queries, the keys and the values.
    fn attention_adjoint(
        &self,
        gradient: &Self::Tensor,
        trace: &AttentionTrace<Self::Tensor>,
    ) -> Result<[Self::Tensor; 3]>;

    /// Returns the gradient of each of the `projected` inputs. `rows` are as in an [`AttentionTrace`].
    fn scan_adjoint(
        &self,
        gradient: &Self::Tensor,
        projected: &[&Self::Tensor],
        scan: &Scan,
        rows: &[CacheSlot],
    ) -> Result<Vec<Self::Tensor>>;

    /// Runs [`Backend::mlp`], and keeps what its adjoint needs.
    fn trace_mlp(
        &self,
        input: &Self::Tensor,
        mlp: &Mlp,
        gate: Option<&Self::Tensor>,
    ) -> Result<(Self::Tensor, Self::MlpTrace)>;

    fn mlp_adjoint(&self, gradient: &Self::Tensor, trace: &Self::MlpTrace) -> Result<Self::Tensor>;

    /// Returns the gradient of the gate that weighed an MLP's output.
    fn shared_gate_adjoint(&self, gradient: &Self::Tensor, trace: &Self::MlpTrace) -> Result<Self::Tensor>;

    /// Returns the sum of the chosen experts' weighted outputs. It also runs the experts that stand by.
    fn trace_experts(
        &self,
        input: &Self::Tensor,
        experts: &Experts,
        routing: &Routing,
    ) -> Result<(Self::Tensor, Self::ExpertsTrace)>;

    fn experts_adjoint(&self, gradient: &Self::Tensor, trace: &Self::ExpertsTrace) -> Result<Self::Tensor>;

    /// Returns the product of the gradient with each expert's output, and NaN for an expert that did not run.
    fn gates_adjoint(&self, gradient: &Self::Tensor, trace: &Self::ExpertsTrace) -> Result<Self::Tensor>;
}
