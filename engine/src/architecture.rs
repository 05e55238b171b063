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
    /// Whether the weight has a row for each input, and not for each output.
    pub transposed: bool,
}

impl From<Weight> for Linear {
    fn from(weight: Weight) -> Self {
        Self { weight, bias: None, transposed: false }
    }
}

/// RMS normalisation of each run of values that is as long as its weight: a row, or a head.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub weight: Weight,
    pub epsilon: f32,
    /// With it, this is a layer norm: the mean is taken away first, and the bias added last.
    pub bias: Option<Weight>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub queries: usize,
    pub key_values: usize,
    /// Of a query and a key.
    pub size: usize,
    pub value_size: usize,
    /// Multiplies each query-key product.
    pub scale: f32,
}

#[derive(Debug)]
pub(crate) struct Attention {
    pub projections: Projections,
    pub o_proj: Linear,
    /// As they are cached.
    pub heads: Heads,
    /// For each head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<Weight>,
    /// The positions that a token sees, its own included.
    pub window: Option<usize>,
}

impl Attention {
    pub fn indexer(&self) -> Option<&Indexer> {
        let Projections::Latent(Latent { sparsity: Sparsity::Own(indexer), .. }) = &self.projections else {
            return None;
        };
        Some(indexer)
    }

    fn parts(&self) -> Vec<&Linear> {
        let mut parts = vec![&self.o_proj];
        match &self.projections {
            Projections::Grouped(grouped) => parts.extend(&grouped.projections),
            Projections::Latent(latent) => {
                parts.extend(
                    latent.query_compression.iter().map(|(linear, _)| linear).chain([&latent.q_proj, &latent.kv_proj]),
                );
                parts.extend(latent.queries_in.iter().chain(&latent.values_out));
            }
        }
        parts
    }
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each layer")]
pub(crate) enum Projections {
    Grouped(Grouped),
    Latent(Latent),
}

#[derive(Debug)]
pub(crate) struct Grouped {
    /// To queries, keys and values.
    pub projections: [Linear; 3],
    /// Of the queries and the keys, before their rotation.
    pub norms: Option<[Norm; 2]>,
    /// Bounds all three on both sides, after the norms.
    pub clip: Option<f32>,
    pub rotates: bool,
}

/// All heads' keys and values are made from one short vector, and one rotated part that the keys share.
#[derive(Debug)]
pub(crate) struct Latent {
    pub query_compression: Option<(Linear, Norm)>,
    /// To each head's plain part and then its rotated one.
    pub q_proj: Linear,
    /// To the latent vector and then the rotated part.
    pub kv_proj: Linear,
    pub kv_norm: Norm,
    /// For each head: from its query's plain part into the latent space, and from there to its value.
    pub queries_in: Vec<Linear>,
    pub values_out: Vec<Linear>,
    pub plain_size: usize,
    pub rotated_size: usize,
    pub rank: usize,
    pub sparsity: Sparsity,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each layer")]
pub(crate) enum Sparsity {
    None,
    Own(Indexer),
    /// The picks of the last indexer below.
    Shared,
}

/// Scores a position as the sum over heads of `weight * relu(query . key)`. A token attends only to the best.
#[derive(Debug)]
pub(crate) struct Indexer {
    /// From the compressed query.
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub k_norm: Norm,
    pub head_weights: Linear,
    pub heads: Heads,
    pub top_k: usize,
}

#[derive(Debug)]
pub(crate) struct Expert {
    pub gating: Gating,
    pub down: Linear,
}

#[derive(Debug)]
pub(crate) enum Gating {
    /// `silu(gate) * up`.
    Silu { gate: Linear, up: Linear },
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, of outputs that alternate, with the gate clamped from above
    /// and `up` on both sides.
    Clamped { both: Linear, alpha: f32, limit: f32 },
}

impl Expert {
    pub fn new(gate: Linear, up: Linear, down: Linear) -> Self {
        Self { gating: Gating::Silu { gate, up }, down }
    }

    pub fn parts(&self) -> Vec<&Linear> {
        match &self.gating {
            Gating::Silu { gate, up } => vec![gate, up, &self.down],
            Gating::Clamped { both, .. } => vec![both, &self.down],
        }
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

    /// In the order of computation.
    pub fn stages(&self) -> Vec<Stage> {
        let has_stage = |stage: &Stage| match stage {
            Stage::AttnPicks => self.attention.indexer().is_some(),
            Stage::Router => self.moe().is_some(),
            Stage::MoeShared => self.moe().is_some_and(|moe| moe.shared.is_some()),
            Stage::AttnPost | Stage::MoePost => self.output_norms.is_some(),
            _ => stage.is_in_layer(),
        };
        Stage::ALL.into_iter().filter(has_stage).collect()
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
    /// Of every cache that a sequence has.
    pub fn cached_heads(&self) -> impl Iterator<Item = Heads> {
        let heads =
            |Layer { attention, .. }: &Layer| [Some(attention.heads), attention.indexer().map(|indexer| indexer.heads)];
        self.layers.iter().flat_map(heads).flatten()
    }

    /// The weights that a token is multiplied by, from the start of `first_layer` to its logits.
    pub fn weights_per_token(&self, first_layer: usize) -> usize {
        let size = |linear: &Linear| self.tensors.size(&linear.weight);
        let of_expert = |expert: &Expert| expert.parts().into_iter().map(size).sum::<usize>();
        let in_layer = |Layer { attention, feed_forward, .. }: &Layer| {
            attention.parts().into_iter().map(size).sum::<usize>()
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
    /// Those of `stages` that each layer has.
    pub layer_stages: Vec<Vec<Stage>>,
}
