//! GLM-4.5 and 4.6: dense first layers, biased sigmoids in competing groups, shared experts, and partial rotation.

use anyhow::Result;

use super::Layout;
use super::decoder::{Decoder, USUAL_NAMES};
use crate::architecture::{Architecture, Attention, Moe};
use crate::checkpoint::Config;
use crate::rope::Rope;
use crate::routing::{Gate, RoutingRule};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.allow_only("scoring_func", &["sigmoid"])?;
    config.allow_only("topk_method", &["noaux_tc"])?;
    let mut decoder = Decoder::new(config, layout, 1e-5)?;
    decoder.skip_prediction_layers()?;
    let (heads, inner) = (config.heads()?, config.size("moe_intermediate_size")?);
    let (bias, has_norms) = (config.flag_or("attention_bias", false)?, config.flag_or("use_qk_norm", false)?);
    let dense_layers = config.optional("first_k_dense_replace")?.unwrap_or(1);
    let shared_experts = usize::from(config.optional::<u16>("n_shared_experts")?.unwrap_or(1));
    let renormalises = config.flag_or("norm_topk_prob", true)?;
    let mut rule = RoutingRule::from_config(config, "n_routed_experts", Gate::BiasAfterSigmoid, renormalises)?;
    rule.scale = config.number_or("routed_scaling_factor", 1.0)?;
    rule.limit_to_groups(
        config.optional_size("n_group")?.unwrap_or(1),
        config.optional_size("topk_group")?.unwrap_or(1),
    )?;

    let layer = |index: usize| {
        let norms = has_norms.then(|| decoder.query_and_key_norms(index, [heads.size; 2]));
        let attention = Attention { norms, ..decoder.attention(index, heads, [bias, false]) };
        if index < dense_layers {
            let mlp = decoder.mlp(index, "mlp", config.size("intermediate_size")?, false);
            return Ok(decoder.layer(index, attention, mlp));
        }
        let moe = Moe {
            bias: Some(decoder.stacked(index, &["mlp.gate.e_score_correction_bias"], &[rule.experts])),
            shared: (shared_experts > 0)
                .then(|| decoder.mlp(index, "mlp.shared_experts", shared_experts * inner, false)),
            ..decoder.moe(index, USUAL_NAMES, &rule, inner)
        };
        Ok(decoder.layer(index, attention, moe))
    };
    let layers = (0..config.layers()?).map(layer).collect::<Result<_>>()?;
    decoder.finish(layers, Rope::partial(config, heads.size, 1e4, 0.5)?, 131_072)
}
