//! Nemotron-H and Nemotron 3: each layer is a single block of Mamba-2, attention without RoPE, an MLP or an MoE. The
//! MLPs have no gate, and the experts may work in a narrower latent space.

use anyhow::{Result, bail};

use super::decoder::{Decoder, Extras};
use super::deepseek_v3::routing_rule;
use super::recurrent::Mamba;
use crate::architecture::{
    Adapter, Adapters, Architecture, Experts, Gating, Layer, Mlp, Moe, Operator, ScanShape, Stack,
};
use crate::formats::{Config, Layout};

const DEFAULT_SIZES: [(&str, usize); 6] = [
    ("num_key_value_heads", 8),
    ("mamba_num_heads", 128),
    ("mamba_head_dim", 64),
    ("n_groups", 8),
    ("ssm_state_size", 128),
    ("conv_kernel", 4),
];

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.refuse("sliding_window")?;
    config.allow_only("mlp_hidden_act", &["relu2"])?;
    config.allow_only("mamba_hidden_act", &["silu", "swish"])?;
    let (key, kinds) = layer_kinds(config)?;
    let config = &config.with_default_sizes(DEFAULT_SIZES).with("num_hidden_layers", kinds.len());
    let mut decoder = Decoder::new(config, layout, 1e-5)?;
    decoder.epsilon = config.number_or("layer_norm_epsilon", 1e-5)?;
    decoder.skip_prediction_layers()?;

    let layer = |(index, kind): (usize, &String)| {
        let operator: Operator = match kind.as_str() {
            "M" | "mamba" | "linear_attention" => decoder.mamba(index, "mixer", mamba(config)?).into(),
            "*" | "attention" | "full_attention" => {
                let extras = Extras { module: "mixer", rope: None, ..Extras::NONE };
                decoder.attention(index, config.heads_or(Some(128))?, extras).into()
            }
            "-" | "mlp" => mlp(&mut decoder, config, index, "mixer", "intermediate_size")?.into(),
            "E" | "moe" => moe(&mut decoder, config, index)?.into(),
            other => bail!("{key} holds \"{other}\", which kengine does not implement"),
        };
        Ok(Layer { blocks: vec![decoder.block(index, "norm", operator)], scale: None })
    };
    let layers = kinds.iter().enumerate().map(layer).collect::<Result<_>>()?;
    let mut architecture = decoder.finish(layers, [], 4096)?;
    architecture.tensors.rename("model.embed_tokens.", "model.embeddings.");
    architecture.tensors.rename("model.norm.", "model.norm_f.");
    Ok(architecture)
}

/// The kind of each layer, from a list of names or from a pattern of letters, and the key that gave them.
fn layer_kinds(config: &Config) -> Result<(&'static str, Vec<String>)> {
    Ok(match config.spelling(["layers_block_type", "layer_types", "hybrid_override_pattern"]) {
        key @ "hybrid_override_pattern" => (key, config.required::<String>(key)?.chars().map(String::from).collect()),
        key => (key, config.required(key)?),
    })
}

/// Where a setting has two spellings, the older one takes precedence, as in transformers.
fn mamba(config: &Config) -> Result<Mamba> {
    let (groups, taps) =
        (config.spelling(["mamba_n_groups", "n_groups"]), config.spelling(["mamba_d_conv", "conv_kernel"]));
    let keys = ["mamba_num_heads", groups, "ssm_state_size", taps];
    Ok(Mamba {
        shape: ScanShape::from_config(config, keys, config.size("mamba_head_dim")?)?,
        projection_bias: config.flag_or("use_bias", false)?,
        convolution_bias: config.flag_or(config.spelling(["mamba_conv_bias", "use_conv_bias"]), true)?,
        step_limits: config.bounds(config.spelling(["mamba_dt_limit", "time_step_limit"]))?,
    })
}

fn mlp(decoder: &mut Decoder, config: &Config, layer: usize, module: &str, size_key: &str) -> Result<Mlp> {
    let (hidden, inner, bias) = (decoder.hidden, config.size(size_key)?, config.flag_or("mlp_bias", false)?);
    let up = decoder.linear(layer, &format!("{module}.up_proj"), [inner, hidden], bias);
    let down = decoder.linear(layer, &format!("{module}.down_proj"), [hidden, inner], bias);
    Ok(Mlp { gating: Gating::SquaredRelu { up }, down })
}

fn moe(decoder: &mut Decoder, config: &Config, layer: usize) -> Result<Moe> {
    let (rule, inner) = (routing_rule(config, 1.0, [1, 1])?, config.size("moe_intermediate_size")?);
    let (count, hidden, latent) = (rule.experts, decoder.hidden, config.optional_size("moe_latent_size")?);
    let (width, bias) = (latent.unwrap_or(hidden), config.flag_or("mlp_bias", false)?);
    let [up, down] = [("up_proj", [inner, width]), ("down_proj", [width, inner])].map(|(part, [outputs, inputs])| {
        if let Layout::PerExpert = decoder.layout {
            return decoder.separate(layer, &["mixer."], part, count, [outputs, inputs]);
        }
        let all = decoder.stacked(layer, &[format!("mixer.experts.{part}")], &[count, outputs, inputs]);
        Stack::Strided { first: all.slice(0, outputs).into(), stride: outputs }
    });
    let mut projection = |name: &str, shape| latent.map(|_| Adapter::Linear(decoder.linear(layer, name, shape, bias)));
    let around_experts = Adapters {
        before: projection("mixer.fc1_latent_proj", [width, hidden]),
        after: projection("mixer.fc2_latent_proj", [hidden, width]),
    };
    let router = decoder.stacked(layer, &["mixer.gate.weight"], &[count, hidden]);
    Ok(Moe {
        bias: Some(decoder.stacked(layer, &["mixer.gate.e_score_correction_bias"], &[count])),
        shared: Some(mlp(decoder, config, layer, "mixer.shared_experts", "moe_shared_expert_intermediate_size")?),
        around_experts,
        ..Moe::new(router, rule, Experts { stacks: Mlp { gating: Gating::SquaredRelu { up }, down } })
    })
}
