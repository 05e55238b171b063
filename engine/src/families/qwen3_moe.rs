//! Qwen3 MoE: Qwen2 MoE with a norm on each head, no shared expert, and one window for all layers.

use anyhow::Result;

use super::decoder::{Decoder, Extras, NormSpan};
use super::qwen2_moe::{feed_forward, window};
use crate::architecture::Architecture;
use crate::formats::{Config, Layout};
use crate::rope::Rope;

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let mut decoder = Decoder::new(config, layout, 1e-6)?;
    let (heads, bias, window) = (config.heads()?, config.flag_or("attention_bias", false)?, window(config)?);
    let extras = Extras { qkv_bias: bias, output_bias: bias, norms: Some(NormSpan::EachHead), window, ..Extras::NONE };
    let layer = |index: usize| {
        let attention = decoder.attention(index, heads, extras);
        let feed_forward = feed_forward(&mut decoder, config, index)?;
        Ok(decoder.layer(index, attention, feed_forward))
    };
    let layers = (0..config.layers()?).map(layer).collect::<Result<_>>()?;
    decoder.finish(layers, [Rope::whole(config, heads.size, 1e4)?], 32_768)
}
