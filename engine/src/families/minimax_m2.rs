//! MiniMax-M2: Mixtral's names, routing on biased sigmoids, norms over all heads, and RoPE on part of each head.

use anyhow::{Result, ensure};

use super::decoder::{Decoder, Extras, NormSpan};
use super::mixtral::NAMES;
use crate::architecture::{Architecture, Moe};
use crate::formats::{Config, Layout};
use crate::rope::Rope;
use crate::routing::{Gate, RoutingRule};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.refuse("sliding_window")?;
    config.allow_only("scoring_func", &["sigmoid"])?;
    config.allow_only("qk_norm_type", &["per_layer"])?;
    config.allow_only_flag("use_routing_bias", true)?;
    let kinds: Vec<u8> = config.optional("attn_type_list")?.unwrap_or_default();
    ensure!(
        kinds.iter().all(|&kind| kind == 1),
        "attn_type_list has linear attention, which kengine does not implement"
    );
    let config = &config.with_default_sizes([("num_key_value_heads", 8)]);
    let mut decoder = Decoder::new(config, layout, 1e-6)?;
    decoder.skip_prediction_layers()?;
    let (heads, inner) = (config.heads_or(Some(128))?, config.size("intermediate_size")?);
    let rule = RoutingRule::from_config(config, "num_local_experts", Gate::BiasAfterSigmoid, true)?;
    let rotated_share = config.optional_size("rotary_dim")?.map_or(1.0, |size| size as f64 / heads.size as f64);

    let layer = |index: usize| {
        let attention = decoder.attention(index, heads, Extras { norms: Some(NormSpan::AllHeads), ..Extras::NONE });
        let bias = ["block_sparse_moe.e_score_correction_bias", "mlp.e_score_correction_bias"];
        let bias = Some(decoder.stacked(index, &bias, &[rule.experts]));
        let moe = Moe { bias, ..decoder.moe(index, NAMES, &rule, inner) };
        decoder.layer(index, attention, moe)
    };
    let layers = (0..config.layers()?).map(layer).collect();
    decoder.finish(layers, [Rope::partial(config, heads.size, 5e6, rotated_share)?], 196_608)
}
