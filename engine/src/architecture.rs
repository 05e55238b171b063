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

/// An RMS norm. It normalises each run of values that is as long as its weight, which is a whole row or one head.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub weight: Weight,
    pub epsilon: f32,
    /// With a bias this is a layer norm: the mean is taken away first, and the bias added last.
    pub bias: Option<Weight>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub queries: usize,
    pub key_values: usize,
    /// The width of a query head and of a key head.
    pub size: usize,
    pub value_size: usize,
    /// This factor multiplies each query-key product.
    pub scale: f32,
}

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub projections: Projections,
    pub o_proj: Linear,
    /// The heads as the KV cache holds them. MLA has a single wide key head.
    pub heads: Heads,
    /// The attention sinks: for each head, a score that takes part in the softmax but has no value vector.
    pub sinks: Option<Weight>,
    /// The size of the sliding window, which includes the token's own position.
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
            Projections::Grouped(grouped) => parts.extend(grouped.projections()),
            Projections::Latent(latent) => {
                parts.extend(
                    latent
                        .query_compression
                        .iter()
                        .map(|compression| &compression.projection)
                        .chain([&latent.q_proj, &latent.kv_proj]),
                );
                parts.extend(latent.queries_in.iter().chain(&latent.values_out));
            }
        }
        parts
    }
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each layer")]
pub(crate) enum Projections {
    Grouped(Grouped),
    Latent(Latent),
}

#[derive(Clone, Debug)]
pub(crate) struct Grouped {
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub v_proj: Linear,
    pub norms: Option<QkNorms>,
    /// Queries, keys and values are clamped to within this much of 0, after the norms.
    pub clip: Option<f32>,
    pub rotates: bool,
}

impl Grouped {
    pub fn projections(&self) -> [&Linear; 3] {
        [&self.q_proj, &self.k_proj, &self.v_proj]
    }
}

/// The norms that queries and keys pass before their rotation.
#[derive(Clone, Debug)]
pub(crate) struct QkNorms {
    pub query: Norm,
    pub key: Norm,
}

/// MLA's low-rank query projection, from whose output all heads' queries are made.
#[derive(Clone, Debug)]
pub(crate) struct QueryCompression {
    pub projection: Linear,
    pub norm: Norm,
}

/// Multi-head latent attention (MLA). All heads' keys and values are made from one short latent vector, and from one
/// RoPE part that the keys share.
#[derive(Clone, Debug)]
pub(crate) struct Latent {
    pub query_compression: Option<QueryCompression>,
    /// The query projection, which gives each head's plain (NoPE) part and then its RoPE part.
    pub q_proj: Linear,
    /// The key-value projection, which gives the latent vector and then the RoPE part.
    pub kv_proj: Linear,
    pub kv_norm: Norm,
    /// Each head's projection from its query's plain part into the latent space.
    pub queries_in: Vec<Linear>,
    /// Each head's projection from the latent space to its value.
    pub values_out: Vec<Linear>,
    pub plain_size: usize,
    pub rotated_size: usize,
    pub rank: usize,
    pub sparsity: Sparsity,
}

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each layer")]
pub(crate) enum Sparsity {
    None,
    Own(Indexer),
    /// The layer attends to the positions that the last indexer below it selected.
    Shared,
}

/// The indexer of sparse attention. It scores a position as the sum over heads of `weight * relu(query . key)`, and a
/// token attends only to its `top_k` best positions.
#[derive(Clone, Debug)]
pub(crate) struct Indexer {
    /// This projection reads the compressed query.
    pub q_proj: Linear,
    pub k_proj: Linear,
    pub k_norm: Norm,
    pub head_weights: Linear,
    pub heads: Heads,
    pub top_k: usize,
}

/// A gated MLP: a dense layer's, a shared expert, or one routed expert. With [`Stack`]s it is all routed experts.
#[derive(Clone, Debug)]
pub(crate) struct Mlp<P = Linear> {
    pub gating: Gating<P>,
    pub down: P,
}

#[derive(Clone, Debug)]
pub(crate) enum Gating<P = Linear> {
    /// The activation is `silu(gate) * up`.
    Silu { gate: P, up: P },
    /// The activation is `gate * sigmoid(alpha * gate) * (up + 1)`. Gate and up alternate in one projection's output.
    /// The gate is clamped from above, and `up` on both sides.
    Clamped { both: P, alpha: f32, limit: f32 },
}

impl<P> Mlp<P> {
    pub fn new(gate: P, up: P, down: P) -> Self {
        Self { gating: Gating::Silu { gate, up }, down }
    }

    pub fn parts(&self) -> Vec<&P> {
        match &self.gating {
            Gating::Silu { gate, up } => vec![gate, up, &self.down],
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
            Gating::Silu { gate, up } => Gating::Silu { gate: gate.get(expert), up: up.get(expert) },
            &Gating::Clamped { ref both, alpha, limit } => Gating::Clamped { both: both.get(expert), alpha, limit },
        };
        Mlp { gating, down: self.stacks.down.get(expert) }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Moe {
    pub router: Linear,
    /// This tensor becomes the rule's bias when the checkpoint is opened.
    pub bias: Option<Weight>,
    pub rule: RoutingRule,
    pub experts: Experts,
    /// The shared expert runs on every token, and no ablation mode touches it.
    pub shared: Option<Mlp>,
    /// The sigmoid of this projection's one output weighs the shared expert.
    pub shared_gate: Option<Linear>,
}

impl Moe {
    pub fn new(router: Weight, rule: RoutingRule, experts: Experts) -> Self {
        Self { router: router.into(), bias: None, rule, experts, shared: None, shared_gate: None }
    }
}

/// What a block computes from its normalised input.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "there is one for each block")]
pub(crate) enum Operator {
    Attention(Attention),
    Dense(Mlp),
    Moe(Moe),
}

impl From<Mlp> for Operator {
    fn from(mlp: Mlp) -> Self {
        Self::Dense(mlp)
    }
}

impl From<Moe> for Operator {
    fn from(moe: Moe) -> Self {
        Self::Moe(moe)
    }
}

/// The stages at which probes meet one block.
pub(crate) struct BlockStages {
    pub input: Stage,
    pub output: Stage,
    pub post_norm: Stage,
}

/// One addition to the residual stream: `post_norm(operator(norm(residual)))`.
#[derive(Clone, Debug)]
pub(crate) struct Block {
    pub norm: Norm,
    pub operator: Operator,
    pub post_norm: Option<Norm>,
}

impl Block {
    pub fn stages(&self) -> BlockStages {
        match self.operator {
            Operator::Attention(_) => {
                BlockStages { input: Stage::AttnIn, output: Stage::AttnOut, post_norm: Stage::AttnPost }
            }
            Operator::Dense(_) | Operator::Moe(_) => {
                BlockStages { input: Stage::MoeIn, output: Stage::MoeOut, post_norm: Stage::MoePost }
            }
        }
    }
}

/// A decoder layer. Stages and KV caches are identified by their layer, so a layer has at most one block that mixes
/// positions, followed by at most one that does not.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub blocks: Vec<Block>,
}

impl Layer {
    pub fn attention(&self) -> Option<&Attention> {
        self.blocks.iter().find_map(|block| match &block.operator {
            Operator::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    pub fn moe(&self) -> Option<&Moe> {
        self.blocks.iter().find_map(|block| match &block.operator {
            Operator::Moe(moe) => Some(moe),
            _ => None,
        })
    }

    /// The stage that names the residual stream after the block with this index.
    pub fn residual_stage(&self, block: usize) -> Stage {
        if block + 1 < self.blocks.len() { Stage::ResidMid } else { Stage::ResidOut }
    }

    /// The layer's stages, in the order of computation.
    pub fn stages(&self) -> Vec<Stage> {
        let mut stages = Vec::new();
        for (index, block) in self.blocks.iter().enumerate() {
            let own = block.stages();
            stages.push(own.input);
            match &block.operator {
                Operator::Attention(attention) => stages.extend(attention.indexer().map(|_| Stage::AttnPicks)),
                Operator::Dense(_) => {}
                Operator::Moe(moe) => {
                    stages.push(Stage::Router);
                    stages.extend(moe.shared.as_ref().map(|_| Stage::MoeShared));
                }
            }
            stages.push(own.output);
            stages.extend(block.post_norm.as_ref().map(|_| own.post_norm));
            stages.push(self.residual_stage(index));
        }
        stages
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Architecture {
    pub info: ModelInfo,
    pub tensors: Inventory,
    pub embedding: Weight,
    pub embedding_multiplier: f32,
    pub rope: Rope,
    pub layers: Vec<Layer>,
    /// This factor scales a block's output as it joins the residual stream.
    pub residual_multiplier: f32,
    pub final_norm: Norm,
    pub head: Linear,
    pub logits_divisor: f32,
}

impl Architecture {
    /// The head shapes of every KV cache that a sequence has, including the indexers' caches.
    pub fn cached_heads(&self) -> impl Iterator<Item = Heads> {
        let heads = |attention: &Attention| [Some(attention.heads), attention.indexer().map(|indexer| indexer.heads)];
        self.layers.iter().filter_map(Layer::attention).flat_map(heads).flatten()
    }

    /// The number of weights that a token is multiplied by, from the start of `first_layer` to its logits.
    pub fn weights_per_token(&self, first_layer: usize) -> usize {
        let size = |linear: &Linear| self.tensors.size(&linear.weight);
        let of_mlp = |mlp: &Mlp| mlp.parts().into_iter().map(size).sum::<usize>();
        let in_block = |block: &Block| match &block.operator {
            Operator::Attention(attention) => attention.parts().into_iter().map(size).sum(),
            Operator::Dense(mlp) => of_mlp(mlp),
            Operator::Moe(moe) => {
                size(&moe.router)
                    + self.info.top_k * of_mlp(&moe.experts.get(0))
                    + moe.shared.as_ref().map_or(0, of_mlp)
            }
        };
        self.layers[first_layer..].iter().flat_map(|layer| &layer.blocks).map(in_block).sum::<usize>()
            + size(&self.head)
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
    /// The number of routed experts in each of those layers. It is 0 in a dense model.
    pub experts: usize,
    pub top_k: usize,
    /// The number of equal groups of experts in group-limited routing. Most models have one.
    pub expert_groups: usize,
    /// Whether the routing weights of a token's experts are renormalised to a constant sum.
    pub renormalises: bool,
    /// Whether excluding an expert can change a token that did not choose it.
    pub couples_experts: bool,
    pub hidden_size: usize,
    pub vocab_size: usize,
    /// The number of positions that the model is made for.
    pub context_length: usize,
    pub stages: Vec<Stage>,
    /// The stages that each layer has.
    pub layer_stages: Vec<Vec<Stage>>,
}
