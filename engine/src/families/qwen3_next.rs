//! Qwen3-Next: Gated DeltaNet in most layers, gated attention in the rest, norms that multiply by `1 + weight`, and the
//! experts of Qwen2 MoE.

use anyhow::Result;

use super::decoder::{Decoder, Extras, NormSpan};
use super::qwen2_moe::feed_forward_with_shared;
use crate::architecture::{Architecture, Columns, Norm, Operator, Recurrent, ScanShape, Update};
use crate::formats::{Config, Layout};
use crate::rope::Rope;

const DEFAULT_SIZES: [(&str, usize); 6] = [
    ("num_key_value_heads", 2),
    ("linear_num_key_heads", 16),
    ("linear_num_value_heads", 32),
    ("linear_key_head_dim", 128),
    ("linear_value_head_dim", 128),
    ("linear_conv_kernel_dim", 4),
];

/// How a checkpoint lays out DeltaNet's input projections.
pub(super) struct InProjections {
    /// Each projection's name and its number of outputs.
    pub outputs: Vec<(&'static str, usize)>,
    pub inputs: Vec<Columns>,
    pub gate: Columns,
}

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    // The outputs come key head by key head, each with the value heads that share it.
    with_delta_net(config, layout, |ScanShape { heads, groups, key_size, value_size, .. }| {
        let values = heads / groups * value_size;
        let [query, key, value, gate] = Columns::split(0, [key_size, key_size, values, values]);
        let [beta, step] = Columns::split(1, [heads / groups; 2]);
        let outputs = vec![("in_proj_qkvz", groups * gate.period), ("in_proj_ba", 2 * heads)];
        InProjections { outputs, inputs: vec![query, key, value, step, beta], gate }
    })
}

pub(super) fn with_delta_net(
    config: &Config,
    layout: Layout,
    in_projections: fn(ScanShape) -> InProjections,
) -> Result<Architecture> {
    config.allow_only_flag("attn_output_gate", true)?;
    config.allow_only("output_gate_type", &["silu", "swish"])?;
    let config = &config.with_default_sizes(DEFAULT_SIZES).with_default("norm_topk_prob", true);
    let mut decoder = Decoder::new(config, layout, 1e-6)?;
    decoder.has_zero_centred_norms = true;
    decoder.skip_prediction_layers()?;
    let interval = config.optional_size("full_attention_interval")?.unwrap_or(4);
    let attends = decoder
        .is_second_kind("layer_types", ["linear_attention", "full_attention"], |layer| (layer + 1) % interval == 0)?;
    let (heads, bias) = (config.heads_or(Some(256))?, config.flag_or("attention_bias", false)?);
    let extras = Extras {
        qkv_bias: bias,
        output_bias: bias,
        norms: Some(NormSpan::EachHead),
        gates_output: true,
        ..Extras::NONE
    };
    let keys = ["linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim", "linear_conv_kernel_dim"];
    let shape = ScanShape::from_config(config, keys, config.size("linear_value_head_dim")?)?;

    let layer = |index: usize| {
        let mixer: Operator = if attends[index] {
            decoder.attention(index, heads, extras).into()
        } else {
            delta_net(&mut decoder, index, shape, in_projections(shape)).into()
        };
        let feed_forward = feed_forward_with_shared(&mut decoder, config, index)?;
        Ok(decoder.layer(index, mixer, feed_forward))
    };
    let layers = (0..config.layers()?).map(layer).collect::<Result<_>>()?;
    decoder.finish(layers, [Rope::partial(config, heads.size, 1e4, 0.25)?], 32_768)
}

fn delta_net(decoder: &mut Decoder, layer: usize, shape: ScanShape, projections: InProjections) -> Recurrent {
    let (InProjections { outputs, inputs, gate }, hidden) = (projections, decoder.hidden);
    let declare =
        |(name, count): (&str, usize)| decoder.linear(layer, &format!("linear_attn.{name}"), [count, hidden], false);
    Recurrent {
        in_projections: outputs.into_iter().map(declare).collect(),
        scan: decoder.scan(layer, "linear_attn", shape, inputs, Update::Delta),
        gate,
        gates_before_norm: false,
        // This is the one norm that multiplies by its weight as it is.
        norm: Norm { is_zero_centred: false, ..decoder.norm(layer, &["linear_attn.norm"], shape.value_size) },
        out_proj: decoder.linear(layer, "linear_attn.out_proj", [hidden, shape.value_width()], false),
    }
}
