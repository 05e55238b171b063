//! OLMoE: one norm over all query heads and one over all key heads, and perhaps a clip after them.

use anyhow::{Result, ensure};

use super::decoder::{Decoder, Extras, NormSpan, USUAL_NAMES};
use crate::architecture::Architecture;
use crate::formats::{Config, Layout};
use crate::rope::Rope;
use crate::routing::{Gate, RoutingRule};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.refuse("sliding_window")?;
    let mut decoder = Decoder::new(config, layout, 1e-5)?;
    let (heads, inner) = (config.heads()?, config.size("intermediate_size")?);
    let (bias, clip) = (config.flag_or("attention_bias", false)?, config.bound("clip_qkv")?);
    ensure!(clip.is_none_or(|clip| clip > 0.0), "clip_qkv must be positive");
    let rule =
        RoutingRule::from_config(config, "num_experts", Gate::Softmax, config.flag_or("norm_topk_prob", false)?)?;
    let norms = Some(NormSpan::AllHeads);
    let extras = Extras { qkv_bias: bias, output_bias: bias, norms, clip, ..Extras::NONE };
    let layer = |index: usize| {
        let attention = decoder.attention(index, heads, extras);
        let moe = decoder.moe(index, USUAL_NAMES, &rule, inner);
        decoder.layer(index, attention, moe)
    };
    let layers = (0..config.layers()?).map(layer).collect();
    decoder.finish(layers, [Rope::whole(config, heads.size, 1e4)?], 4096)
}
