//! gpt-oss: attention sinks, biases everywhere, and experts whose gates alternate with their up projections.

use anyhow::{Result, ensure};

use super::decoder::{Decoder, Extras, WINDOWS};
use crate::architecture::{Architecture, Attention, Experts, Gating, Linear, Mlp, Moe, Stack};
use crate::formats::{Config, Layout, mxfp4};

use crate::rope::Rope;
use crate::routing::{Gate, RoutingRule};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    ensure!(
        ["rope_scaling", "rope_parameters"].iter().any(|key| config.value(key).is_some()),
        "rope_scaling is missing"
    );
    let mut decoder = Decoder::new(config, layout, 1e-5)?;
    let (heads, window) = (config.heads_or(Some(64))?, config.window(Some(128))?);
    let slides = decoder.is_second_kind("layer_types", WINDOWS, |layer| layer % 2 == 0)?;
    ensure!(window.is_some() || !slides.contains(&true), "there are sliding layers, but sliding_window is null");
    let (inner, hidden, bias) =
        (config.size("intermediate_size")?, decoder.hidden, config.flag_or("attention_bias", true)?);
    let (alpha, limit) = (config.number_or("swiglu_alpha", 1.702)?, config.bound("swiglu_limit")?.unwrap_or(7.0));
    ensure!(limit > 0.0, "swiglu_limit must be positive");
    let rule = RoutingRule::from_config(config, "num_local_experts", Gate::SoftmaxOfChosen, true)?;
    let count = rule.experts;

    let layer = |index: usize| {
        let sinks = Some(decoder.tensor(index, "self_attn.sinks", &[heads.queries]));
        let extras =
            Extras { qkv_bias: bias, output_bias: bias, window: window.filter(|_| slides[index]), ..Extras::NONE };
        let attention = Attention { sinks, ..decoder.attention(index, heads, extras) };

        // An expert's matrix has a row for each input when fused as floats, and otherwise a row for each output.
        let transposed = !matches!(layout, Layout::Mxfp4 | Layout::Stacked);
        let suffix = if let Layout::Mxfp4 = layout { mxfp4::CODES_SUFFIX } else { "" };
        let mut stack = |name: &str, outputs: usize, inputs: usize| {
            let (rows, columns) = if transposed { (inputs, outputs) } else { (outputs, inputs) };
            let weights = decoder.stacked(index, &[format!("mlp.experts.{name}{suffix}")], &[count, rows, columns]);
            let biases = decoder.stacked(index, &[format!("mlp.experts.{name}_bias")], &[count, outputs]);
            let first = Linear { weight: weights.slice(0, rows), bias: Some(biases.slice(0, 1)), transposed };
            Stack::Strided { first, stride: rows }
        };
        let gating = if let Layout::Stacked = layout {
            let [gate, up] = ["gate_proj", "up_proj"].map(|name| stack(name, inner, hidden));
            Gating::ClampedApart { gate, up, alpha, limit }
        } else {
            Gating::Clamped { both: stack("gate_up_proj", 2 * inner, hidden), alpha, limit }
        };
        let experts = Experts { stacks: Mlp { gating, down: stack("down_proj", hidden, inner) } };
        let mut moe = Moe::new(decoder.stacked(index, &["mlp.router.weight"], &[count, hidden]), rule.clone(), experts);
        moe.router.bias = Some(decoder.stacked(index, &["mlp.router.bias"], &[count]));
        decoder.layer(index, attention, moe)
    };
    let layers = (0..config.layers()?).map(layer).collect();
    decoder.finish(layers, [Rope::whole(config, heads.size, 150_000.0)?], 131_072)
}
