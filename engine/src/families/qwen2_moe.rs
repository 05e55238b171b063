//! Qwen1.5 and Qwen2 MoE: a shared expert behind a sigmoid gate, and perhaps windows in every other layer.

use anyhow::{Result, ensure};

use super::decoder::{Decoder, Extras, USUAL_NAMES, WINDOWS};
use crate::architecture::{Architecture, Moe, Operator};
use crate::formats::{Config, Layout};
use crate::rope::Rope;
use crate::routing::{Gate, RoutingRule};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let mut decoder = Decoder::new(config, layout, 1e-6)?;
    let (heads, bias, window) = (config.heads()?, config.flag_or("qkv_bias", true)?, window(config)?);
    let window_layers = config.optional("max_window_layers")?.unwrap_or(28);
    let slides = decoder
        .is_second_kind("layer_types", WINDOWS, |layer| window.is_some() && layer % 2 == 0 && layer < window_layers)?;
    ensure!(window.is_some() || !slides.contains(&true), "layer_types has sliding layers, but there is no window");

    let layer = |index: usize| {
        let window = window.filter(|_| slides[index]);
        let attention = decoder.attention(index, heads, Extras { qkv_bias: bias, window, ..Extras::NONE });
        let feed_forward = feed_forward_with_shared(&mut decoder, config, index)?;
        Ok(decoder.layer(index, attention, feed_forward))
    };
    let layers = (0..config.layers()?).map(layer).collect::<Result<_>>()?;
    decoder.finish(layers, [Rope::whole(config, heads.size, 1e4)?], 32_768)
}

pub(super) fn window(config: &Config) -> Result<Option<usize>> {
    if config.flag_or("use_sliding_window", false)? { config.window(Some(4096)) } else { Ok(None) }
}

/// A layer's feed-forward operator, with a gated shared expert if it has experts.
pub(super) fn feed_forward_with_shared(decoder: &mut Decoder, config: &Config, layer: usize) -> Result<Operator> {
    let mut operator = feed_forward(decoder, config, layer)?;
    if let Operator::Moe(Moe { shared, shared_gate, .. }) = &mut operator {
        *shared = Some(decoder.mlp(layer, "mlp.shared_expert", config.size("shared_expert_intermediate_size")?, false));
        *shared_gate = Some(decoder.linear(layer, "mlp.shared_expert_gate", [1, decoder.hidden], false));
    }
    Ok(operator)
}

pub(super) fn feed_forward(decoder: &mut Decoder, config: &Config, layer: usize) -> Result<Operator> {
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    if config.value("num_experts").is_some_and(|count| count == 0)
        || dense_layers.contains(&layer)
        || !(layer + 1).is_multiple_of(config.optional_size("decoder_sparse_step")?.unwrap_or(1))
    {
        return Ok(decoder.mlp(layer, "mlp", config.size("intermediate_size")?, false).into());
    }
    let rule =
        RoutingRule::from_config(config, "num_experts", Gate::Softmax, config.flag_or("norm_topk_prob", false)?)?;
    Ok(decoder.moe(layer, USUAL_NAMES, &rule, config.size("moe_intermediate_size")?).into())
}
