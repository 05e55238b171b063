//! What a family says about a model: its operations, and the tensors that they need.
//!
//! An [`Architecture`] comes from `config.json` alone, before any weight is read or downloaded.

use std::ops::Range;

use crate::Stage;
use crate::rope::Rope;
use crate::routing::RoutingRule;

/// A tensor that the checkpoint must hold.
#[derive(Debug)]
pub(crate) struct TensorSpec {
    /// The published name first, then other spellings.
    pub names: Vec<String>,
    pub shape: Vec<usize>,
    /// Set if its first dimension runs over a layer's experts.
    pub experts_of_layer: Option<usize>,
}

/// Some rows of a tensor, whose leading dimensions count as one.
#[derive(Clone, Debug)]
pub(crate) struct Weight {
    /// An index into [`Architecture::tensors`].
    pub tensor: usize,
    pub rows: Range<usize>,
}

impl Weight {
    /// `count` rows from `first`, both relative to this weight.
    pub fn slice(&self, first: usize, count: usize) -> Self {
        let start = self.rows.start + first;
        Self { tensor: self.tensor, rows: start..start + count }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Inventory(pub Vec<TensorSpec>);

impl Inventory {
    pub fn tensor(&mut self, name: String, shape: &[usize]) -> Weight {
        self.tensor_spelt(vec![name], shape)
    }

    pub fn tensor_spelt(&mut self, names: Vec<String>, shape: &[usize]) -> Weight {
        self.0.push(TensorSpec { names, shape: shape.to_vec(), experts_of_layer: None });
        Weight { tensor: self.0.len() - 1, rows: 0..shape[..shape.len() - 1].iter().product() }
    }

    /// A tensor whose first dimension runs over the experts of `layer`.
    pub fn by_expert(&mut self, layer: usize, names: Vec<String>, shape: &[usize]) -> Weight {
        let weight = self.tensor_spelt(names, shape);
        self.0[weight.tensor].experts_of_layer = Some(layer);
        weight
    }

    pub fn linear(&mut self, name: &str, [outputs, inputs]: [usize; 2], bias: bool) -> Linear {
        Linear {
            weight: self.tensor(format!("{name}.weight"), &[outputs, inputs]),
            bias: bias.then(|| self.tensor(format!("{name}.bias"), &[outputs])),
        }
    }

    pub fn norm(&mut self, name: &str, width: usize, epsilon: f32) -> Norm {
        Norm { weight: self.tensor(format!("{name}.weight"), &[width]), epsilon }
    }
}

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

/// RMS normalisation.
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
}

/// `down(silu(gate(x)) * up(x))`.
#[derive(Debug)]
pub(crate) struct Expert {
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

#[derive(Debug)]
pub(crate) struct Moe {
    pub router: Linear,
    pub rule: RoutingRule,
    pub experts: Vec<Expert>,
}

#[derive(Debug)]
pub(crate) struct Layer {
    pub attention_norm: Norm,
    pub attention: Attention,
    pub moe_norm: Norm,
    pub moe: Moe,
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
        let size = |linear: &Linear| {
            let shape = &self.tensors.0[linear.weight.tensor].shape;
            linear.weight.rows.len() * shape[shape.len() - 1]
        };
        let in_layer = |Layer { attention, moe, .. }: &Layer| {
            let Expert { gate, up, down } = &moe.experts[0];
            let always = [&attention.q_proj, &attention.k_proj, &attention.v_proj, &attention.o_proj, &moe.router];
            always.into_iter().map(size).sum::<usize>() + self.info.top_k * (size(gate) + size(up) + size(down))
        };
        self.layers[first_layer..].iter().map(in_layer).sum::<usize>() + size(&self.head)
    }
}

/// The facts about a model that jobs and probes may rely on.
#[derive(Clone, Debug)]
pub struct ModelInfo {
    /// The `model_type` of `config.json`.
    pub family: &'static str,
    pub layers: usize,
    /// The layers that have experts, ascending.
    pub expert_layers: Vec<usize>,
    pub experts: usize,
    pub top_k: usize,
    /// Whether the weights of a token's experts sum to a constant.
    pub renormalises: bool,
    pub hidden_size: usize,
    pub vocab_size: usize,
    /// The number of positions that the model is made for.
    pub context_length: usize,
    pub stages: Vec<Stage>,
}
