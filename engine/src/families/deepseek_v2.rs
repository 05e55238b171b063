//! DeepSeek-V2: the layers of DeepSeek-V3, with a softmax router that has no bias and does not renormalise.

use anyhow::Result;

use super::decoder::Decoder;
use super::deepseek_v3::{sparse_layers, with_latent_attention};
use crate::architecture::{Architecture, Sparsity};
use crate::formats::{Config, Layout};
use crate::routing::{Gate, RoutingRule};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.allow_only("scoring_func", &["softmax"])?;
    config.allow_only("topk_method", &["greedy", "group_limited_greedy"])?;
    config.allow_only_number("moe_layer_freq", 1.0)?;
    config.allow_only_flag("rope_interleave", true)?;
    config.allow_only_flag("mlp_bias", false)?;
    // No published checkpoint renormalises, and transformers, vLLM and DeepSeek's own code each read it differently.
    config.allow_only_flag("norm_topk_prob", false)?;
    let config = &config.clone().with_default("n_shared_experts", 2);
    let mut rule = RoutingRule::from_config(config, "n_routed_experts", Gate::Softmax, false)?;
    rule.scale = config.number_or("routed_scaling_factor", 1.0)?;
    if config.value("topk_method").is_some_and(|method| method != "greedy") {
        rule.limit_to_groups(config.size("n_group")?, config.size("topk_group")?)?;
    }
    let decoder = Decoder::new(config, layout, 1e-6)?;
    let is_sparse = sparse_layers(&decoder, config, 0)?;
    with_latent_attention(decoder, config, &rule, &is_sparse, 2048, |_, _| Ok(Sparsity::None))
}
