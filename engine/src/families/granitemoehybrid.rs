//! Granite 4: Granite MoE with Mamba-2 in most layers, a shared expert, and usually no RoPE.

use anyhow::{Result, bail, ensure};

use super::decoder::Decoder;
use super::granitemoe::{attention, moe, with_multipliers};
use super::recurrent::Mamba;
use crate::architecture::{Architecture, Mlp, Moe, Operator, ScanShape};
use crate::formats::{Config, Layout};
use crate::rope::Rope;

const DEFAULT_SIZES: [(&str, usize); 5] = [
    ("shared_intermediate_size", 1024),
    ("mamba_n_heads", 128),
    ("mamba_n_groups", 1),
    ("mamba_d_state", 256),
    ("mamba_d_conv", 4),
];

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.allow_only("position_embedding_type", &["nope", "rope"])?;
    let config = &config.with_default_sizes(DEFAULT_SIZES);
    let mut decoder = Decoder::new(config, layout, 1e-6)?;
    let key = config.spelling(["layers_block_type", "layer_types"]);
    let kinds: Vec<String> = config.optional(key)?.unwrap_or(vec!["mamba".into(); decoder.layers]);
    ensure!(kinds.len() == decoder.layers, "{key} has {} entries for {} layers", kinds.len(), decoder.layers);
    let rotates = config.value("position_embedding_type").is_some_and(|kind| kind == "rope");
    let has_experts = config.optional::<usize>("num_local_experts")? != Some(0);
    let (hidden, inner) = (decoder.hidden, config.size("shared_intermediate_size")?);

    let layer = |(index, kind): (usize, &String)| {
        let mixer: Operator = match kind.as_str() {
            "mamba" | "linear_attention" => decoder.mamba(index, "mamba", mamba(config)?).into(),
            "attention" | "full_attention" => attention(&mut decoder, config, index, rotates.then_some(0))?.into(),
            other => bail!("{key} holds \"{other}\", which kengine does not implement"),
        };
        let both = decoder.tensor(index, "shared_mlp.input_linear.weight", &[2 * inner, hidden]);
        let down = decoder.linear(index, "shared_mlp.output_linear", [hidden, inner], false);
        let shared = Mlp::new(decoder.activation, [both.slice(0, inner).into(), both.slice(inner, inner).into(), down]);
        let feed_forward: Operator = if has_experts {
            Moe { shared: Some(shared), ..moe(&mut decoder, config, index)? }.into()
        } else {
            shared.into()
        };
        Ok(decoder.layer(index, mixer, feed_forward))
    };
    let layers = kinds.iter().enumerate().map(layer).collect::<Result<_>>()?;
    let rope = rotates.then(|| Rope::whole(config, config.heads()?.size, 1e4)).transpose()?;
    with_multipliers(decoder.finish(layers, rope, 2048)?, config)
}

fn mamba(config: &Config) -> Result<Mamba> {
    let inner = config.optional_size("mamba_expand")?.unwrap_or(2) * config.size("hidden_size")?;
    let heads = config.size("mamba_n_heads")?;
    let fits = config.value("mamba_d_head").is_none_or(|size| size == "auto" || size == inner / heads);
    ensure!(
        fits && inner.is_multiple_of(heads),
        "mamba_n_heads times mamba_d_head is not mamba_expand times hidden_size"
    );
    let keys = ["mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv"];
    Ok(Mamba {
        shape: ScanShape::from_config(config, keys, inner / heads)?,
        projection_bias: config.flag_or("mamba_proj_bias", false)?,
        convolution_bias: config.flag_or("mamba_conv_bias", true)?,
        step_limits: config.bounds("time_step_limit")?,
    })
}
