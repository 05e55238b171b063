//! Qwen3.5 and 3.6: Qwen3-Next with four plain input projections for DeltaNet.

use anyhow::Result;
use serde_json::Value;

use super::qwen3_next::{InProjections, with_delta_net};
use crate::architecture::{Architecture, Columns};
use crate::formats::{Config, Layout};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.allow_only_flag("norm_topk_prob", true)?;
    // Every layer has experts, whatever Qwen3-Next's keys say.
    let config = &config.clone().with("mlp_only_layers", Value::Null).with("decoder_sparse_step", 1);
    with_delta_net(config, layout, |shape| {
        let outputs = [
            ("in_proj_qkv", shape.channels()),
            ("in_proj_z", shape.value_width()),
            ("in_proj_b", shape.heads),
            ("in_proj_a", shape.heads),
        ];
        let whole =
            |projection: usize| Columns { projection, period: outputs[projection].1, range: 0..outputs[projection].1 };
        let [channels, gate, beta, step] = std::array::from_fn(whole);
        InProjections { outputs: outputs.into(), inputs: vec![channels, step, beta], gate }
    })
}
