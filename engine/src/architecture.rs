//! What a family says about a model: its operations, and the tensors that they need.
//!
//! An [`Architecture`] comes from `config.json` alone, before any weight is read or downloaded.

use crate::Stage;
use crate::inventory::{Inventory, Weight};
use crate::rope::Rope;
use crate::routing::RoutingRule;

#[derive(Clone, Debug)]
pub(crate) struct Linear {
    pub weight: Weight,
    pub bias: Option<Weight>,
}

impl From<Weight> for Linear {
    fn from(weight: Weight) -> Self {
        Self { weight, bias: None }
    }
}

/// RMS normalisation of each run of values that is as long as its weight: a row, or a head.
#[derive(Debug)]
pub(crate) struct Norm {
    pub weight: Weight,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub queries: usize,
    pub key_values: usize,
    pub size: usize,
    /// Multiplies each query-key product.
    pub scale: f32,
}

#[derive(Debug)]
pub(crate) struct Attention {
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    pub o_proj: Linear,
    pub heads: Heads,
    /// Of the queries and the keys, before their rotation.
    pub norms: Option<[Norm; 2]>,
    /// Bounds queries, keys and values on both sides, after the norms.
    pub clip: Option<f32>,
    pub rotates: bool,
    /// The positions that a token sees, its own included.
    pub window: Option<usize>,
}

/// `down(silu(gate(x)) * up(x))`.
#[derive(Debug)]
pub(crate) struct Expert {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

impl Expert {
    pub fn parts(&self) -> [&Linear; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

#[derive(Debug)]
pub(crate) struct Moe {
    pub router: Linear,
    /// Becomes the rule's bias when the checkpoint is opened.
    pub bias: Option<Weight>,
    pub rule: RoutingRule,
    pub experts: Vec<Expert>,
    /// Runs on every token, and no ablation mode touches it.
    pub shared: Option<Expert>,
    /// The sigmoid of its one output weighs the shared expert.
    pub shared_gate: Option<Linear>,
}

impl Moe {
    pub fn new(router: Weight, rule: RoutingRule, experts: Vec<Expert>) -> Self {
        Self { router: router.into(), bias: None, rule, experts, shared: None, shared_gate: None }
    }
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each layer")]
pub(crate) enum FeedForward {
    Dense(Expert),
    Moe(Moe),
}

impl From<Expert> for FeedForward {
    fn from(mlp: Expert) -> Self {
        Self::Dense(mlp)
    }
}

impl From<Moe> for FeedForward {
    fn from(moe: Moe) -> Self {
        Self::Moe(moe)
    }
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub attention_norm: Norm,
    pub attention: Attention,
    pub moe_norm: Norm,
    pub feed_forward: FeedForward,
    /// After each half, before it joins the residual stream.
    pub output_norms: Option<[Norm; 2]>,
}

impl Layer {
    pub fn moe(&self) -> Option<&Moe> {
        let FeedForward::Moe(moe) = &self.feed_forward else { return None };
        Some(moe)
    }
}

#[derive(Debug)]
pub(crate) struct Architecture {
    pub info: ModelInfo,
    pub tensors: Inventory,
    pub embedding: Weight,
    pub embedding_multiplier: f32,
    pub rope: Rope,
    pub layers: Vec<Layer>,
    /// Scales a sublayer's output as it joins the residual stream.
    pub residual_multiplier: f32,
    pub final_norm: Norm,
    pub head: Linear,
    pub logits_divisor: f32,
}

impl Architecture {
    /// The weights that a token is multiplied by, from the start of `first_layer` to its logits.
    pub fn weights_per_token(&self, first_layer: usize) -> usize {
        let size = |linear: &Linear| self.tensors.size(&linear.weight);
        let of_expert = |expert: &Expert| expert.parts().into_iter().map(size).sum::<usize>();
        let in_layer = |Layer { attention, feed_forward, .. }: &Layer| {
            let projections = [&attention.q_proj, &attention.k_proj, &attention.v_proj, &attention.o_proj];
            projections.into_iter().map(size).sum::<usize>()
                + match feed_forward {
                    FeedForward::Dense(mlp) => of_expert(mlp),
                    FeedForward::Moe(moe) => {
                        size(&moe.router)
                            + self.info.top_k * of_expert(&moe.experts[0])
                            + moe.shared.as_ref().map_or(0, of_expert)
                    }
                }
        };
        self.layers[first_layer..].iter().map(in_layer).sum::<usize>() + size(&self.head)
    }
}

/// The facts about a model that jobs and probes may rely on.
#[derive(Clone, Debug)]
pub struct ModelInfo {
    /// The `model_type` of `config.json`.
    pub family: String,
    pub layers: usize,
    /// The layers that have experts, ascending.
    pub expert_layers: Vec<usize>,
    /// In each of those layers. 0 in a dense model.
    pub experts: usize,
    pub top_k: usize,
    /// The equal runs of experts that compete as groups. Most models have one.
    pub expert_groups: usize,
    /// Whether the weights of a token's experts sum to a constant.
    pub renormalises: bool,
    pub hidden_size: usize,
    pub vocab_size: usize,
    /// The number of positions that the model is made for.
    pub context_length: usize,
    pub stages: Vec<Stage>,
}
