//! The parts that families share, under the names that most checkpoints give them.

use anyhow::{Result, bail, ensure};

use crate::Stage;
use crate::architecture::{
    Architecture, Attention, Block, Experts, Grouped, Heads, Layer, Linear, Mlp, ModelInfo, Moe, Norm, Operator,
    Projections, QkNorms, Stack,
};
use crate::formats::{Config, Layout};
use crate::inventory::{Inventory, Role, Weight};
use crate::rope::Rope;
use crate::routing::RoutingRule;

/// How a family names its experts.
#[derive(Clone, Copy)]
pub(super) struct ExpertNames {
    /// The names that the module of the experts may have.
    pub blocks: &'static [&'static str],
    /// The names of the gate, up and down projections, where each expert has its own tensors.
    pub parts: [&'static str; 3],
}

pub(super) const USUAL_NAMES: ExpertNames =
    ExpertNames { blocks: &["mlp"], parts: ["gate_proj", "up_proj", "down_proj"] };

/// The two values that `layer_types` may hold.
pub(super) const WINDOWS: [&str; 2] = ["full_attention", "sliding_attention"];

/// How a layer's grouped-query attention departs from Llama's.
#[derive(Clone, Copy)]
pub(super) struct Extras {
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub norms: Option<NormSpan>,
    pub clip: Option<f32>,
    pub rotates: bool,
    pub window: Option<usize>,
}

/// What a norm on the queries and on the keys runs over.
#[derive(Clone, Copy)]
pub(super) enum NormSpan {
    EachHead,
    AllHeads,
}

impl Extras {
    pub const NONE: Self =
        Self { qkv_bias: false, output_bias: false, norms: None, clip: None, rotates: true, window: None };
}

impl Config {
    pub fn heads(&self) -> Result<Heads> {
        self.heads_or(None)
    }

    /// Reads the heads' shape. Without `head_dim` or a default for it, a head's size is the hidden size divided by the
    /// number of query heads.
    pub fn heads_or(&self, default_size: Option<usize>) -> Result<Heads> {
        let queries = self.size("num_attention_heads")?;
        let key_values = self.optional_size("num_key_value_heads")?.unwrap_or(queries);
        ensure!(
            queries.is_multiple_of(key_values),
            "num_attention_heads ({queries}) is no multiple of num_key_value_heads ({key_values})"
        );
        let size = self.optional_size("head_dim")?.or(default_size).unwrap_or(self.size("hidden_size")? / queries);
        ensure!(size > 0, "num_attention_heads ({queries}) is above hidden_size");
        Ok(Heads { queries, key_values, size, value_size: size, scale: (1.0 / (size as f64).sqrt()) as f32 })
    }
}

impl Inventory {
    pub fn linear(&mut self, name: &str, [outputs, inputs]: [usize; 2], bias: bool) -> Linear {
        Linear {
            weight: self.add(vec![format!("{name}.weight")], &[outputs, inputs], Role::Common),
            bias: bias.then(|| self.add(vec![format!("{name}.bias")], &[outputs], Role::Common)),
            transposed: false,
        }
    }

    pub fn norm(&mut self, names: impl IntoIterator<Item = String>, width: usize, epsilon: f32) -> Norm {
        let names = names.into_iter().map(|name| name + ".weight").collect();
        Norm { weight: self.add(names, &[width], Role::Common), epsilon, bias: None }
    }
}

pub(super) struct Decoder<'a> {
    config: &'a Config,
    layout: Layout,
    pub tensors: Inventory,
    pub hidden: usize,
    pub layers: usize,
    epsilon: f32,
}

impl<'a> Decoder<'a> {
    pub fn new(config: &'a Config, layout: Layout, default_epsilon: f32) -> Result<Self> {
        config.allow_only("hidden_act", &["silu", "swish"])?;
        Ok(Self {
            config,
            layout,
            tensors: Inventory::default(),
            hidden: config.size("hidden_size")?,
            layers: config.layers()?,
            epsilon: config.number_or("rms_norm_eps", default_epsilon)?,
        })
    }

    pub fn norm(&mut self, layer: usize, names: &[&str], width: usize) -> Norm {
        self.tensors.norm(in_layer(layer, names), width, self.epsilon)
    }

    pub fn attention(&mut self, layer: usize, heads: Heads, extras: Extras) -> Attention {
        let (hidden, Heads { queries, key_values, size, .. }) = (self.hidden, heads);
        let Extras { qkv_bias, output_bias, norms, clip, rotates, window } = extras;
        let mut projection = |name: &str, shape, bias| {
            self.tensors.linear(&format!("model.layers.{layer}.self_attn.{name}"), shape, bias)
        };
        let [q_proj, k_proj, v_proj] = [("q_proj", queries), ("k_proj", key_values), ("v_proj", key_values)]
            .map(|(name, count)| projection(name, [count * size, hidden], qkv_bias));
        let o_proj = projection("o_proj", [hidden, queries * size], output_bias);
        let norms = norms.map(|span| {
            let width = |heads: usize| match span {
                NormSpan::EachHead => size,
                NormSpan::AllHeads => heads * size,
            };
            QkNorms {
                query: self.norm(layer, &["self_attn.q_norm"], width(queries)),
                key: self.norm(layer, &["self_attn.k_norm"], width(key_values)),
            }
        });
        Attention {
            projections: Projections::Grouped(Grouped { q_proj, k_proj, v_proj, norms, clip, rotates }),
            o_proj,
            heads,
            sinks: None,
            window,
        }
    }

    /// Whether each layer is of the second of two `kinds`, by the list under `key` or else by `default`.
    pub fn either(&self, key: &str, kinds: [&str; 2], default: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let Some(listed) = self.config.optional::<Vec<String>>(key)? else {
            return Ok((0..self.layers).map(default).collect());
        };
        ensure!(listed.len() == self.layers, "{key} has {} entries for {} layers", listed.len(), self.layers);
        if let Some(other) = listed.iter().find(|kind| !kinds.contains(&kind.as_str())) {
            bail!("{key} holds \"{other}\", which kengine does not implement");
        }
        Ok(listed.iter().map(|kind| kind == kinds[1]).collect())
    }

    /// The MLP of a dense layer, or a shared expert.
    pub fn mlp(&mut self, layer: usize, name: &str, inner: usize, bias: bool) -> Mlp {
        let mut part =
            |part: &str, shape| self.tensors.linear(&format!("model.layers.{layer}.{name}.{part}"), shape, bias);
        let hidden = self.hidden;
        Mlp::new(
            part("gate_proj", [inner, hidden]),
            part("up_proj", [inner, hidden]),
            part("down_proj", [hidden, inner]),
        )
    }

    /// Declares a tensor whose first dimension runs over the layer's experts.
    pub fn stacked(&mut self, layer: usize, names: &[impl AsRef<str>], shape: &[usize]) -> Weight {
        self.tensors.add(in_layer(layer, names), shape, Role::Stacked { layer })
    }

    /// Declares experts that share tensors. In a fused tensor each expert's gate rows come before its up rows. The
    /// shapes could not reveal that order, nor whether a square matrix is transposed.
    pub fn fused_experts<N: AsRef<str>>(
        &mut self,
        layer: usize,
        gate_up: &[N],
        down: &[N],
        count: usize,
        inner: usize,
    ) -> Experts {
        let hidden = self.hidden;
        let (gate, up, stride) = if let Layout::Stacked = self.layout {
            let [gate, up] = ["gate", "up"]
                .map(|part| self.stacked(layer, &[format!("mlp.experts.{part}_proj")], &[count, inner, hidden]));
            (gate, up, inner)
        } else {
            let both = self.stacked(layer, gate_up, &[count, 2 * inner, hidden]);
            (both.clone(), both.slice(inner, both.rows.len() - inner), 2 * inner)
        };
        let down = self.stacked(layer, down, &[count, hidden, inner]);
        let stack = |all: Weight, rows: usize, stride| Stack::Strided { first: all.slice(0, rows).into(), stride };
        Experts { stacks: Mlp::new(stack(gate, inner, stride), stack(up, inner, stride), stack(down, hidden, hidden)) }
    }

    /// Declares a router without a bias, and its experts in the checkpoint's layout.
    pub fn moe(&mut self, layer: usize, names: ExpertNames, rule: &RoutingRule, inner: usize) -> Moe {
        let (count, hidden) = (rule.experts, self.hidden);
        let spelt = |name: &str| names.blocks.iter().map(|block| format!("{block}.{name}")).collect::<Vec<_>>();
        let router = self.stacked(layer, &spelt("gate.weight"), &[count, hidden]);
        let experts = match self.layout {
            Layout::Fused | Layout::Mxfp4 | Layout::Stacked => {
                self.fused_experts(layer, &spelt("experts.gate_up_proj"), &spelt("experts.down_proj"), count, inner)
            }
            Layout::PerExpert => {
                let mut stack = |part: &str, shape: [usize; 2]| {
                    let of_expert = |expert: usize| {
                        let names = in_layer(layer, &spelt(&format!("experts.{expert}.{part}.weight")));
                        self.tensors.add(names, &shape, Role::Single { layer, expert }).into()
                    };
                    Stack::Separate((0..count).map(of_expert).collect())
                };
                let [gate, up, down] = names.parts;
                let (widening, narrowing) = ([inner, hidden], [hidden, inner]);
                Experts { stacks: Mlp::new(stack(gate, widening), stack(up, widening), stack(down, narrowing)) }
            }
        };
        Moe::new(router, rule.clone(), experts)
    }

    /// The usual layer: an attention block and a feed-forward block, each with a norm before it.
    pub fn layer(&mut self, index: usize, attention: Attention, feed_forward: impl Into<Operator>) -> Layer {
        // Old checkpoints store the RoPE frequencies, which the config already determines.
        self.tensors.skipped.push(format!("model.layers.{index}.self_attn.rotary_emb.inv_freq"));
        let mut block =
            |norm: &str, operator| Block { norm: self.norm(index, &[norm], self.hidden), operator, post_norm: None };
        let blocks = vec![
            block("input_layernorm", Operator::Attention(attention)),
            block("post_attention_layernorm", feed_forward.into()),
        ];
        Layer { blocks }
    }

    /// Skips the multi-token prediction layers after the last layer, which draft tokens for speculative decoding.
    pub fn skip_prediction_layers(&mut self) -> Result<()> {
        let stated =
            self.config.optional::<u8>("num_nextn_predict_layers")?.or(self.config.optional("num_mtp_layers")?);
        let layers = self.layers..self.layers + usize::from(stated.unwrap_or(1));
        self.tensors.prediction_layers.extend(layers.map(|layer| format!("model.layers.{layer}.")));
        Ok(())
    }

    pub fn finish(mut self, layers: Vec<Layer>, rope: Rope, default_context: usize) -> Result<Architecture> {
        let (vocab_size, hidden_size) = (self.config.size("vocab_size")?, self.hidden);
        let mut table = |names: &[&str]| {
            self.tensors.add(
                names.iter().map(|name| format!("{name}.weight")).collect(),
                &[vocab_size, hidden_size],
                Role::Common,
            )
        };
        // A tied checkpoint may store the one table under either name. If it has both, transformers uses both.
        let is_tied = self.config.flag_or("tie_word_embeddings", false)?;
        let embedding = table(if is_tied { &["model.embed_tokens", "lm_head"] } else { &["model.embed_tokens"] });
        let head = table(if is_tied { &["lm_head", "model.embed_tokens"] } else { &["lm_head"] });
        let final_norm = self.tensors.norm(["model.norm".into()], hidden_size, self.epsilon);

        let moe = layers.iter().find_map(Layer::moe);
        let rule = moe.map(|moe| moe.rule.clone()).unwrap_or_default();
        let layer_stages: Vec<Vec<Stage>> = layers.iter().map(Layer::stages).collect();
        let has_stage = |stage: &Stage| !stage.is_in_layer() || layer_stages.iter().any(|own| own.contains(stage));
        let stated_context = self.config.optional_size("max_position_embeddings")?.unwrap_or(default_context);
        let info = ModelInfo {
            family: self.config.required("model_type")?,
            layers: layers.len(),
            expert_layers: (0..layers.len()).filter(|&layer| layers[layer].moe().is_some()).collect(),
            experts: rule.experts,
            top_k: rule.top_k,
            expert_groups: rule.groups.map_or(1, |groups| groups.count),
            renormalises: rule.renormalises,
            couples_experts: rule.couples_experts(),
            hidden_size,
            vocab_size,
            context_length: stated_context.max(rope.stretched_context),
            stages: Stage::ALL.into_iter().filter(has_stage).collect(),
            layer_stages,
        };
        Ok(Architecture {
            info,
            tensors: self.tensors,
            embedding,
            embedding_multiplier: 1.0,
            rope,
            layers,
            residual_multiplier: 1.0,
            final_norm,
            head: head.into(),
            logits_divisor: 1.0,
        })
    }
}

fn in_layer(layer: usize, names: &[impl AsRef<str>]) -> Vec<String> {
    names.iter().map(|name| format!("model.layers.{layer}.{}", name.as_ref())).collect()
}
