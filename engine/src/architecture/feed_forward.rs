//! The blocks that work on each token alone: MLPs, and mixtures of them.

use super::{Linear, Norm};
use crate::inventory::Weight;
use crate::routing::RoutingRule;

/// An MLP: a dense layer's, a shared expert, or one routed expert. With [`Stack`]s it is all routed experts.
#[derive(Clone, Debug)]
pub(crate) struct Mlp<P = Linear> {
    pub gating: Gating<P>,
    pub down: P,
}

/// A function of a gate, which then multiplies another value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activation {
    Sigmoid,
    Silu,
    /// GELU in its tanh form.
    Gelu,
}

#[derive(Clone, Debug)]
pub(crate) enum Gating<P = Linear> {
    /// The activation is `activation(gate) * up`.
    Gated { gate: P, up: P, activation: Activation },
    /// The activation is `relu(up)²`, with no gate.
    SquaredRelu { up: P },
    /// The activation is `gate * sigmoid(alpha * gate) * (up + 1)`. Gate and up alternate in one projection's output.
    /// The gate is clamped from above, and `up` on both sides.
    Clamped { both: P, alpha: f32, limit: f32 },
    /// The activation is that of [`Self::Clamped`], but gate and up are two projections.
    ClampedApart { gate: P, up: P, alpha: f32, limit: f32 },
}

impl<P> Mlp<P> {
    pub fn new(activation: Activation, [gate, up, down]: [P; 3]) -> Self {
        Self { gating: Gating::Gated { gate, up, activation }, down }
    }

    pub fn parts(&self) -> Vec<&P> {
        match &self.gating {
            Gating::Gated { gate, up, .. } | Gating::ClampedApart { gate, up, .. } => vec![gate, up, &self.down],
            Gating::SquaredRelu { up } => vec![up, &self.down],
            Gating::Clamped { both, .. } => vec![both, &self.down],
        }
    }
}

/// One projection (such as gate, up or down) of all the routed experts of a layer.
#[derive(Clone, Debug)]
pub(crate) enum Stack {
    /// The experts share one tensor. Each expert's weights begin `stride` rows after the previous expert's, and its
    /// bias one row after.
    Strided { first: Linear, stride: usize },
    /// The checkpoint has a tensor for each expert.
    Separate(Vec<Linear>),
}

impl Stack {
    fn get(&self, expert: usize) -> Linear {
        match self {
            Self::Strided { first: Linear { weight, bias, transposed }, stride } => Linear {
                weight: weight.slice(expert * stride, weight.rows.len()),
                bias: bias.as_ref().map(|bias| bias.slice(expert, 1)),
                transposed: *transposed,
            },
            Self::Separate(each) => each[expert].clone(),
        }
    }
}

/// The routed experts of a layer, as the checkpoint stacks them.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    pub stacks: Mlp<Stack>,
}

impl Experts {
    pub fn get(&self, expert: usize) -> Mlp {
        let gating = match &self.stacks.gating {
            &Gating::Gated { ref gate, ref up, activation } => {
                Gating::Gated { gate: gate.get(expert), up: up.get(expert), activation }
            }
            Gating::SquaredRelu { up } => Gating::SquaredRelu { up: up.get(expert) },
            &Gating::Clamped { ref both, alpha, limit } => Gating::Clamped { both: both.get(expert), alpha, limit },
            &Gating::ClampedApart { ref gate, ref up, alpha, limit } => {
                Gating::ClampedApart { gate: gate.get(expert), up: up.get(expert), alpha, limit }
            }
        };
        Mlp { gating, down: self.stacks.down.get(expert) }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Moe {
    pub router: Linear,
    /// This tensor becomes the rule's bias when the checkpoint is opened.
    pub bias: Option<Weight>,
    /// This tensor becomes the rule's factors for each expert in the same way.
    pub expert_scales: Option<Weight>,
    pub rule: RoutingRule,
    pub experts: Experts,
    /// The shared expert runs on every token, and no ablation mode touches it.
    pub shared: Option<Mlp>,
    /// The sigmoid of this projection's one output weighs the shared expert.
    pub shared_gate: Option<Linear>,
    pub before_router: Option<Adapter>,
    /// The adapters of the routed experts. The one after them takes the sum of their weighted outputs.
    pub around_experts: Adapters,
    pub around_shared: Adapters,
}

/// A step that only one branch of an MoE block takes.
#[derive(Clone, Debug)]
pub(crate) enum Adapter {
    /// Each value is multiplied by its own weight, and by `factor`.
    Scale {
        weight: Weight,
        factor: f32,
    },
    Norm(Norm),
    Linear(Linear),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Adapters {
    pub before: Option<Adapter>,
    pub after: Option<Adapter>,
}

impl Adapters {
    pub fn projections(&self) -> impl Iterator<Item = &Linear> {
        self.before.iter().chain(&self.after).filter_map(|adapter| match adapter {
            Adapter::Linear(linear) => Some(linear),
            Adapter::Scale { .. } | Adapter::Norm(_) => None,
        })
    }
}

impl Moe {
    pub fn new(router: Weight, rule: RoutingRule, experts: Experts) -> Self {
        Self {
            router: router.into(),
            bias: None,
            expert_scales: None,
            rule,
            experts,
            shared: None,
            shared_gate: None,
            before_router: None,
            around_experts: Adapters::default(),
            around_shared: Adapters::default(),
        }
    }
}
