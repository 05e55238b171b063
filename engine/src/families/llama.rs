//! Llama: dense, with no experts at all.

use anyhow::Result;

use super::decoder::{Decoder, Extras};
use crate::architecture::Architecture;
use crate::formats::{Config, Layout};
use crate::rope::Rope;

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let mut decoder = Decoder::new(config, layout, 1e-6)?;
    let (heads, inner) = (config.heads()?, config.size("intermediate_size")?);
    let (attention_bias, mlp_bias) = (config.flag_or("attention_bias", false)?, config.flag_or("mlp_bias", false)?);
    let layer = |index: usize| {
        let attention = decoder.attention(
            index,
            heads,
            Extras { qkv_bias: attention_bias, output_bias: attention_bias, ..Extras::NONE },
        );
        let mlp = decoder.mlp(index, "mlp", inner, mlp_bias);
        decoder.layer(index, attention, mlp)
    };
    let layers = (0..config.layers()?).map(layer).collect();
    decoder.finish(layers, [Rope::whole(config, heads.size, 1e4)?], 2048)
}
