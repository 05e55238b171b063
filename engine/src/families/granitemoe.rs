//! IBM Granite MoE: fused experts, a softmax over the chosen logits, and four multipliers.

use anyhow::{Result, ensure};

use super::decoder::{Decoder, Extras};
use crate::architecture::{Architecture, Heads, Moe};
use crate::formats::{Config, Layout};
use crate::rope::Rope;
use crate::routing::{Gate, RoutingRule};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.refuse("sliding_window")?;
    let mut decoder = Decoder::new(config, layout, 1e-6)?;
    let heads = Heads { scale: config.number_or("attention_multiplier", 1.0)?, ..config.heads()? };
    let (inner, bias) = (config.size("intermediate_size")?, config.flag_or("attention_bias", false)?);
    let rule = RoutingRule::from_config(config, "num_local_experts", Gate::SoftmaxOfChosen, true)?;
    let logits_divisor = config.number_or("logits_scaling", 1.0)?;
    ensure!(logits_divisor != 0.0, "logits_scaling is 0");

    let layer = |index: usize| {
        // The second name is the one in transformers' own state dict.
        let [router, gate_up, down] = [
            ["router.layer.weight", "router.weight"],
            ["input_linear.weight", "experts.gate_up_proj"],
            ["output_linear.weight", "experts.down_proj"],
        ]
        .map(|names| names.map(|name| format!("block_sparse_moe.{name}")));
        let attention = decoder.attention(index, heads, Extras { qkv_bias: bias, output_bias: bias, ..Extras::NONE });
        let router = decoder.stacked(index, &router, &[rule.experts, decoder.hidden]);
        let experts = decoder.fused_experts(index, &gate_up, &down, rule.experts, inner);
        decoder.layer(index, attention, Moe::new(router, rule.clone(), experts))
    };
    let layers = (0..config.layers()?).map(layer).collect();
    Ok(Architecture {
        embedding_multiplier: config.number_or("embedding_multiplier", 1.0)?,
        residual_multiplier: config.number_or("residual_multiplier", 1.0)?,
        logits_divisor,
        ..decoder.finish(layers, Rope::whole(config, heads.size, 1e4)?, 2048)?
    })
}
