//! The parts that families share, under the names that most checkpoints give them.

use anyhow::{Result, bail, ensure};

use crate::Stage;
use crate::architecture::{
    Activation, Architecture, Attention, Block, Experts, Grouped, Heads, Layer, Linear, Mlp, ModelInfo, Moe, Norm,
    Operator, Projections, QkNorms, Stack,
};
use crate::formats::{Config, Layout, PREDICTION_MODULE};
use crate::inventory::{Inventory, Role, Weight};
use crate::rope::Rope;
use crate::routing::RoutingRule;

/// How a family names its experts.
#[derive(Clone, Copy)]
pub(super) struct ExpertNames {
    /// The prefixes, within a layer, that the names of the router and of the experts may have.
    pub blocks: &'static [&'static str],
    /// The names of the gate, up and down projections, where each expert has its own tensors.
    pub parts: [&'static str; 3],
}

pub(super) const USUAL_NAMES: ExpertNames =
    ExpertNames { blocks: &["mlp."], parts: ["gate_proj", "up_proj", "down_proj"] };

/// The kinds of layer that `layer_types` names in a model with sliding windows.
pub(super) const WINDOWS: [&str; 2] = ["full_attention", "sliding_attention"];

/// How a layer's grouped-query attention departs from Llama's.
#[derive(Clone, Copy)]
pub(super) struct Extras {
    /// The name of the attention's module.
    pub module: &'static str,
    /// Whether the query, key and value projections have biases.
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub norms: Option<NormSpan>,
    pub clip: Option<f32>,
    pub gates_output: bool,
    /// Whether the key projection makes the values too.
    pub values_from_keys: bool,
    pub rope: Option<usize>,
    pub window: Option<usize>,
}

/// What a norm on the queries and on the keys runs over.
#[derive(Clone, Copy)]
pub(super) enum NormSpan {
    EachHead,
    AllHeads,
}

impl Extras {
    pub const NONE: Self = Self {
        module: "self_attn",
        qkv_bias: false,
        output_bias: false,
        norms: None,
        clip: None,
        gates_output: false,
        values_from_keys: false,
        rope: Some(0),
        window: None,
    };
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
        Ok(Heads {
            queries,
            key_values,
            size,
            value_size: size,
            values_in_keys: false,
            scale: (1.0 / (size as f64).sqrt()) as f32,
        })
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
        Norm { weight: Some(self.add(names, &[width], Role::Common)), ..Norm::unweighted(width, epsilon) }
    }
}

pub(super) struct Decoder<'a> {
    config: &'a Config,
    pub layout: Layout,
    pub tensors: Inventory,
    pub hidden: usize,
    pub layers: usize,
    pub epsilon: f32,
    /// The activation of the gates in all MLPs.
    pub activation: Activation,
    /// Whether the norms multiply by `1 + weight`.
    pub has_zero_centred_norms: bool,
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
            activation: Activation::Silu,
            has_zero_centred_norms: false,
        })
    }

    pub fn norm(&mut self, layer: usize, names: &[&str], width: usize) -> Norm {
        self.named_norm(in_layer(layer, names), width)
    }

    fn named_norm(&mut self, names: Vec<String>, width: usize) -> Norm {
        Norm { is_zero_centred: self.has_zero_centred_norms, ..self.tensors.norm(names, width, self.epsilon) }
    }

    pub fn linear(&mut self, layer: usize, name: &str, shape: [usize; 2], bias: bool) -> Linear {
        self.tensors.linear(&format!("model.layers.{layer}.{name}"), shape, bias)
    }

    /// Declares a tensor of a layer that has nothing to do with its experts.
    pub fn tensor(&mut self, layer: usize, name: &str, shape: &[usize]) -> Weight {
        self.tensors.add(in_layer(layer, &[name]), shape, Role::Common)
    }

    pub fn attention(&mut self, layer: usize, heads: Heads, extras: Extras) -> Attention {
        let (hidden, Heads { queries, key_values, size, .. }) = (self.hidden, heads);
        let Extras { module, qkv_bias, output_bias, norms, clip, gates_output, values_from_keys, rope, window } =
            extras;
        let mut projection = |name: &str, shape, bias| self.linear(layer, &format!("{module}.{name}"), shape, bias);
        let q_proj = projection("q_proj", [queries * size * (1 + usize::from(gates_output)), hidden], qkv_bias);
        let k_proj = projection("k_proj", [key_values * size, hidden], qkv_bias);
        let v_proj =
            if values_from_keys { k_proj.clone() } else { projection("v_proj", [key_values * size, hidden], qkv_bias) };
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
            projections: Projections::Grouped(Grouped {
                q_proj,
                k_proj,
                v_proj,
                norms,
                value_norm: None,
                gates_output,
                clip,
                rope,
            }),
            o_proj,
            heads,
            sinks: None,
            window,
        }
    }

    /// Whether each layer is of the second of two `kinds`, by the list under `key` or else by `default`.
    pub fn is_second_kind(&self, key: &str, kinds: [&str; 2], default: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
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
        let (hidden, activation) = (self.hidden, self.activation);
        let parts = [("gate_proj", [inner, hidden]), ("up_proj", [inner, hidden]), ("down_proj", [hidden, inner])];
        Mlp::new(activation, parts.map(|(part, shape)| self.linear(layer, &format!("{name}.{part}"), shape, bias)))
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
        Experts {
            stacks: Mlp::new(
                self.activation,
                [stack(gate, inner, stride), stack(up, inner, stride), stack(down, hidden, hidden)],
            ),
        }
    }

    /// Declares one projection of experts that each have their own tensors. `blocks` are as in [`ExpertNames`].
    pub fn separate(&mut self, layer: usize, blocks: &[&str], part: &str, count: usize, shape: [usize; 2]) -> Stack {
        let of_expert = |expert: usize| {
            let names = in_layer(layer, &spelt(blocks, &format!("experts.{expert}.{part}.weight")));
            self.tensors.add(names, &shape, Role::Single { layer, expert }).into()
        };
        Stack::Separate((0..count).map(of_expert).collect())
    }

    /// Declares a layer's experts in the checkpoint's layout.
    pub fn experts(
        &mut self,
        layer: usize,
        ExpertNames { blocks, parts }: ExpertNames,
        count: usize,
        inner: usize,
    ) -> Experts {
        if !matches!(self.layout, Layout::PerExpert) {
            let [gate_up, down] = ["experts.gate_up_proj", "experts.down_proj"].map(|name| spelt(blocks, name));
            return self.fused_experts(layer, &gate_up, &down, count, inner);
        }
        let shapes = [[inner, self.hidden], [inner, self.hidden], [self.hidden, inner]];
        let stacks = [0, 1, 2].map(|part| self.separate(layer, blocks, parts[part], count, shapes[part]));
        Experts { stacks: Mlp::new(self.activation, stacks) }
    }

    /// Declares a router without a bias, and its experts.
    pub fn moe(&mut self, layer: usize, names: ExpertNames, rule: &RoutingRule, inner: usize) -> Moe {
        let router = self.stacked(layer, &spelt(names.blocks, "gate.weight"), &[rule.experts, self.hidden]);
        Moe::new(router, rule.clone(), self.experts(layer, names, rule.experts, inner))
    }

    /// A block with the named norm before it, and none after it.
    pub fn block(&mut self, layer: usize, norm: &str, operator: impl Into<Operator>) -> Block {
        Block { norm: self.norm(layer, &[norm], self.hidden), operator: operator.into(), post_norm: None }
    }

    /// The usual layer: a block that mixes positions and a feed-forward block, each with a norm before it.
    pub fn layer(&mut self, index: usize, mixer: impl Into<Operator>, feed_forward: impl Into<Operator>) -> Layer {
        // Old checkpoints store the RoPE frequencies, which the config already determines.
        self.tensors.skipped.push(format!("model.layers.{index}.self_attn.rotary_emb.inv_freq"));
        let blocks = vec![
            self.block(index, "input_layernorm", mixer),
            self.block(index, "post_attention_layernorm", feed_forward),
        ];
        Layer { blocks, scale: None }
    }

    /// Skips the multi-token prediction layers, which draft tokens for speculative decoding. They follow the last
    /// layer, or have a module of their own.
    pub fn skip_prediction_layers(&mut self) -> Result<()> {
        let stated =
            self.config.optional::<u8>("num_nextn_predict_layers")?.or(self.config.optional("num_mtp_layers")?);
        let layers = self.layers..self.layers + usize::from(stated.unwrap_or(1));
        self.tensors.prediction_layers.extend(layers.map(|layer| format!("model.layers.{layer}.")));
        self.tensors.prediction_layers.push(PREDICTION_MODULE.into());
        Ok(())
    }

    pub fn finish(
        mut self,
        layers: Vec<Layer>,
        ropes: impl IntoIterator<Item = Rope>,
        default_context: usize,
    ) -> Result<Architecture> {
        let ropes = Vec::from_iter(ropes);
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
        let final_norm = self.named_norm(vec!["model.norm".into()], hidden_size);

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
            context_length: ropes.iter().map(|rope| rope.stretched_context).fold(stated_context, usize::max),
            stages: Stage::ALL.into_iter().filter(has_stage).collect(),
            layer_stages,
        };
        Ok(Architecture {
            info,
            tensors: self.tensors,
            embedding,
            embedding_multiplier: 1.0,
            ropes,
            layers,
            residual_multiplier: 1.0,
            final_norm,
            head: head.into(),
            logits_divisor: 1.0,
            logits_cap: None,
        })
    }
}

fn spelt(blocks: &[&str], name: &str) -> Vec<String> {
    blocks.iter().map(|block| format!("{block}{name}")).collect()
}

fn in_layer(layer: usize, names: &[impl AsRef<str>]) -> Vec<String> {
    names.iter().map(|name| format!("model.layers.{layer}.{}", name.as_ref())).collect()
}
