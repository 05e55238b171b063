//! GLM-4.5 and 4.6: the experts of DeepSeek-V3, with grouped-query attention and RoPE on only part of each head.

use anyhow::Result;

use super::decoder::{Decoder, Extras, NormSpan};
use super::deepseek_v3::{feed_forward, routing_rule};
use crate::architecture::Architecture;
use crate::formats::{Config, Layout};
use crate::rope::Rope;

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let mut decoder = Decoder::new(config, layout, 1e-5)?;
    decoder.skip_prediction_layers()?;
    let (heads, rule) = (config.heads()?, routing_rule(config, 1.0, [1, 1])?);
    let norms = config.flag_or("use_qk_norm", false)?.then_some(NormSpan::EachHead);
    let extras = Extras { qkv_bias: config.flag_or("attention_bias", false)?, norms, ..Extras::NONE };
    let dense_layers = config.optional("first_k_dense_replace")?.unwrap_or(1);
    let layer = |index: usize| {
        let attention = decoder.attention(index, heads, extras);
        let feed_forward = feed_forward(&mut decoder, config, index, (index >= dense_layers).then_some(&rule))?;
        Ok(decoder.layer(index, attention, feed_forward))
    };
    let layers = (0..config.layers()?).map(layer).collect::<Result<_>>()?;
    decoder.finish(layers, [Rope::partial(config, heads.size, 1e4, 0.5)?], 131_072)
}
