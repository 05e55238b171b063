//! IBM Granite MoE: fused experts, a softmax over the chosen logits, and four multipliers.

use anyhow::{Result, ensure};

use super::decoder::{Decoder, Extras};
use crate::architecture::{Architecture, Attention, Heads, Moe};
use crate::formats::{Config, Layout};
use crate::rope::Rope;
use crate::routing::{Gate, RoutingRule};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let mut decoder = Decoder::new(config, layout, 1e-6)?;
    let layer = |index: usize| {
        let (attention, moe) = (attention(&mut decoder, config, index, Some(0))?, moe(&mut decoder, config, index)?);
        Ok(decoder.layer(index, attention, moe))
    };
    let layers = (0..config.layers()?).map(layer).collect::<Result<_>>()?;
    with_multipliers(decoder.finish(layers, [Rope::whole(config, config.heads()?.size, 1e4)?], 2048)?, config)
}

pub(super) fn attention(
    decoder: &mut Decoder,
    config: &Config,
    layer: usize,
    rope: Option<usize>,
) -> Result<Attention> {
    config.refuse("sliding_window")?;
    let heads = Heads { scale: config.number_or("attention_multiplier", 1.0)?, ..config.heads()? };
    let bias = config.flag_or("attention_bias", false)?;
    Ok(decoder.attention(layer, heads, Extras { qkv_bias: bias, output_bias: bias, rope, ..Extras::NONE }))
}

pub(super) fn moe(decoder: &mut Decoder, config: &Config, layer: usize) -> Result<Moe> {
    let rule = RoutingRule::from_config(config, "num_local_experts", Gate::SoftmaxOfChosen, true)?;
    // The second name is the one in transformers' own state dict.
    let [router, gate_up, down] = [
        ["router.layer.weight", "router.weight"],
        ["input_linear.weight", "experts.gate_up_proj"],
        ["output_linear.weight", "experts.down_proj"],
    ]
    .map(|names| names.map(|name| format!("block_sparse_moe.{name}")));
    let router = decoder.stacked(layer, &router, &[rule.experts, decoder.hidden]);
    let experts = decoder.fused_experts(layer, &gate_up, &down, rule.experts, config.size("intermediate_size")?);
    Ok(Moe::new(router, rule, experts))
}

pub(super) fn with_multipliers(architecture: Architecture, config: &Config) -> Result<Architecture> {
    let logits_divisor = config.number_or("logits_scaling", 1.0)?;
    ensure!(logits_divisor != 0.0, "logits_scaling is 0");
    Ok(Architecture {
        embedding_multiplier: config.number_or("embedding_multiplier", 1.0)?,
        residual_multiplier: config.number_or("residual_multiplier", 1.0)?,
        logits_divisor,
        ..architecture
    })
}
