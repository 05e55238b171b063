//! Kolibri-1: a norm after each block as well as before it, a bias on the raw router logits, and RoPE only in the
//! sliding-window layers.

use anyhow::{Context, Result};

use super::decoder::{Decoder, Extras, NormSpan, USUAL_NAMES, WINDOWS};
use crate::architecture::{Architecture, Moe};
use crate::formats::{Config, Layout};
use crate::rope::Rope;
use crate::routing::{Gate, RoutingRule};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let mut decoder = Decoder::new(config, layout, 1e-6)?;
    let (heads, window) = (config.heads_or(Some(128))?, config.window(Some(513))?.context("sliding_window is null")?);
    let slides = decoder.is_second_kind("layer_types", WINDOWS, |layer| (layer + 1) % 5 != 0)?;
    let (inner, shared_inner) =
        (config.size("moe_intermediate_size")?, config.size("shared_expert_intermediate_size")?);
    let renormalises = config.flag_or("norm_topk_prob", false)?;
    let rule = RoutingRule::from_config(config, "num_experts", Gate::BiasBeforeSigmoid, renormalises)?;

    let layer = |index: usize| {
        let (rope, window) = (slides[index].then_some(0), slides[index].then_some(window));
        let attention =
            decoder.attention(index, heads, Extras { norms: Some(NormSpan::EachHead), rope, window, ..Extras::NONE });
        // The second name is the one in transformers' own state dict.
        let bias = ["moe.router.expert_bias", "mlp.gate.e_score_correction_bias"];
        let norms = [["post_attn_norm", "post_self_attn_layernorm"], ["post_ffn_norm", "post_mlp_layernorm"]];
        let moe = Moe {
            bias: Some(decoder.stacked(index, &bias, &[rule.experts])),
            shared: Some(decoder.mlp(index, "mlp.shared_experts", shared_inner, false)),
            ..decoder.moe(index, USUAL_NAMES, &rule, inner)
        };
        let mut layer = decoder.layer(index, attention, moe);
        for (block, names) in layer.blocks.iter_mut().zip(norms) {
            block.post_norm = Some(decoder.norm(index, &names, decoder.hidden));
        }
        layer
    };
    let layers = (0..config.layers()?).map(layer).collect();
    decoder.finish(layers, [Rope::whole(config, heads.size, 1e4)?], 262_144)
}
