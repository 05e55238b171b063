//! What a family says about a model: its operations, and the tensors that they need.
//!
//! An [`Architecture`] comes from `config.json` alone, before any weight is read or downloaded.

mod attention;
mod feed_forward;
mod recurrent;

pub(crate) use attention::{
    Attention, Grouped, Heads, Indexer, Latent, Projections, QkNorms, QueryCompression, Sparsity,
};
pub(crate) use feed_forward::{Activation, Adapter, Adapters, Experts, Gating, Mlp, Moe, Stack};
pub(crate) use recurrent::{Columns, HeadOrder, MAX_TAPS, Recurrent, Scan, ScanShape, Update};

use crate::Stage;
use crate::inventory::{Inventory, Weight};
use crate::rope::Rope;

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

/// An RMS norm.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    /// Each run of this many values is normalised by itself. A run is a whole row, one head, or a group of heads.
    pub size: usize,
    /// The weight spans whole runs, and repeats along a row that is longer.
    pub weight: Option<Weight>,
    /// Whether the values are multiplied by `1 + weight`.
    pub is_zero_centred: bool,
    pub epsilon: f32,
    /// With a bias this is a layer norm: the mean is taken away first, and the bias added last.
    pub bias: Option<Weight>,
}

impl Norm {
    pub fn unweighted(size: usize, epsilon: f32) -> Self {
        Self { size, weight: None, is_zero_centred: false, epsilon, bias: None }
    }
}

/// What a block computes from its normalised input.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "there are at most two for each layer")]
pub(crate) enum Operator {
    Attention(Attention),
    Recurrent(Recurrent),
    Dense(Mlp),
    Moe(Moe),
}

impl From<Attention> for Operator {
    fn from(attention: Attention) -> Self {
        Self::Attention(attention)
    }
}

impl From<Recurrent> for Operator {
    fn from(recurrent: Recurrent) -> Self {
        Self::Recurrent(recurrent)
    }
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
            Operator::Attention(_) | Operator::Recurrent(_) => {
                BlockStages { input: Stage::AttnIn, output: Stage::AttnOut, post_norm: Stage::AttnPost }
            }
            Operator::Dense(_) | Operator::Moe(_) => {
                BlockStages { input: Stage::MoeIn, output: Stage::MoeOut, post_norm: Stage::MoePost }
            }
        }
    }
}

/// A decoder layer. Stages and caches are identified by their layer, so a layer has at most one block that mixes
/// positions, followed by at most one that does not.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub blocks: Vec<Block>,
    /// This single weight multiplies the residual stream at the layer's end.
    pub scale: Option<Weight>,
}

impl Layer {
    pub fn attention(&self) -> Option<&Attention> {
        self.blocks.iter().find_map(|block| match &block.operator {
            Operator::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    pub fn recurrent(&self) -> Option<&Recurrent> {
        self.blocks.iter().find_map(|block| match &block.operator {
            Operator::Recurrent(recurrent) => Some(recurrent),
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
                Operator::Recurrent(_) | Operator::Dense(_) => {}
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
    /// The kinds of RoPE that the layers use. MLA uses the first.
    pub ropes: Vec<Rope>,
    pub layers: Vec<Layer>,
    /// This factor scales a block's output as it joins the residual stream.
    pub residual_multiplier: f32,
    pub final_norm: Norm,
    pub head: Linear,
    pub logits_divisor: f32,
    /// With a cap, each logit becomes `cap * tanh(logit / cap)`.
    pub logits_cap: Option<f32>,
}

impl Architecture {
    /// The head shapes of every KV cache that a sequence has, including the indexers' caches.
    pub fn cached_heads(&self) -> impl Iterator<Item = Heads> {
        let heads = |attention: &Attention| [Some(attention.heads), attention.indexer().map(|indexer| indexer.heads)];
        self.layers.iter().filter_map(Layer::attention).flat_map(heads).flatten()
    }

    pub fn scans(&self) -> impl Iterator<Item = &Scan> {
        self.layers.iter().filter_map(Layer::recurrent).map(|recurrent| &recurrent.scan)
    }

    /// The norms inside MLA, on whose epsilon engines disagree.
    pub fn latent_norms(&mut self) -> impl Iterator<Item = &mut Norm> {
        let blocks = self.layers.iter_mut().flat_map(|layer| &mut layer.blocks);
        let latents = blocks.filter_map(|block| match &mut block.operator {
            Operator::Attention(Attention { projections: Projections::Latent(latent), .. }) => Some(latent),
            _ => None,
        });
        latents.flat_map(|Latent { kv_norm, query_compression, .. }| {
            query_compression.iter_mut().map(|compression| &mut compression.norm).chain([kv_norm])
        })
    }

    /// The number of weights that a token is multiplied by, from the start of `first_layer` to its logits.
    pub fn weights_per_token(&self, first_layer: usize) -> usize {
        let size = |linear: &Linear| self.tensors.size(&linear.weight);
        self.layers[first_layer..].iter().map(|layer| self.sum_over_projections(layer, size)).sum::<usize>()
            + size(&self.head)
    }

    /// The most values that one token takes into and out of the projections of a layer.
    pub fn activations_per_token(&self) -> usize {
        let ends = |Linear { weight, .. }: &Linear| weight.rows.len() + self.tensors.size(weight) / weight.rows.len();
        self.layers.iter().map(|layer| self.sum_over_projections(layer, ends)).max().unwrap_or(0)
    }

    /// Adds up `measure` over the projections that one token passes in a layer.
    fn sum_over_projections(&self, layer: &Layer, measure: impl Fn(&Linear) -> usize + Copy) -> usize {
        let of_mlp = |mlp: &Mlp| mlp.parts().into_iter().map(measure).sum::<usize>();
        let in_block = |block: &Block| match &block.operator {
            Operator::Attention(attention) => attention.parts().into_iter().map(measure).sum(),
            Operator::Recurrent(mixer) => mixer.in_projections.iter().chain([&mixer.out_proj]).map(measure).sum(),
            Operator::Dense(mlp) => of_mlp(mlp),
            Operator::Moe(moe) => {
                measure(&moe.router)
                    + self.info.top_k * of_mlp(&moe.experts.get(0))
                    + moe.shared.as_ref().map_or(0, of_mlp)
                    + moe.around_experts.projections().map(measure).sum::<usize>()
            }
        };
        layer.blocks.iter().map(in_block).sum()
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
