//! DeepSeek-V3, R1 and Kimi K2: MLA, dense first layers, group-limited routing on biased sigmoids, and shared experts.

use anyhow::{Result, ensure};

use super::decoder::{Decoder, USUAL_NAMES};
use crate::architecture::{
    Architecture, Attention, Heads, Latent, Linear, Moe, Operator, Projections, QueryCompression, Sparsity,
};
use crate::formats::{Config, Layout};
use crate::rope::{Pairing, Rope};
use crate::routing::{Gate, RoutingRule};

/// The epsilon of the norms inside the attention, as in transformers. Other engines take `rms_norm_eps` for it.
const LATENT_EPSILON: f32 = 1e-6;

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let decoder = Decoder::new(config, layout, 1e-6)?;
    let (rule, is_sparse) = (routing_rule(config, 2.5, [8, 4])?, sparse_layers(&decoder, config, 3)?);
    with_latent_attention(decoder, config, &rule, &is_sparse, 4096, |_, _| Ok(Sparsity::None))
}

/// Describes a model of this kind. `is_sparse` says which layers have experts.
pub(super) fn with_latent_attention(
    mut decoder: Decoder,
    config: &Config,
    rule: &RoutingRule,
    is_sparse: &[bool],
    default_context: usize,
    sparsity: impl Fn(&mut Decoder, usize) -> Result<Sparsity>,
) -> Result<Architecture> {
    decoder.skip_prediction_layers()?;
    let rope = rope(config)?;
    let layer = |(index, &is_sparse): (usize, &bool)| {
        let sparsity = sparsity(&mut decoder, index)?;
        let attention = latent_attention(&mut decoder, config, index, &rope, sparsity)?;
        let feed_forward = feed_forward(&mut decoder, config, index, is_sparse.then_some(rule))?;
        Ok(decoder.layer(index, attention, feed_forward))
    };
    let layers = is_sparse.iter().enumerate().map(layer).collect::<Result<_>>()?;
    decoder.finish(layers, [rope], default_context)
}

/// Whether each layer has experts, by `mlp_layer_types` or else by the number of dense layers.
pub(super) fn sparse_layers(decoder: &Decoder, config: &Config, default_dense: usize) -> Result<Vec<bool>> {
    let dense_layers = config.optional("first_k_dense_replace")?.unwrap_or(default_dense);
    decoder.is_second_kind("mlp_layer_types", ["dense", "sparse"], |layer| layer >= dense_layers)
}

fn rope(config: &Config) -> Result<Rope> {
    let mut rope = Rope::whole(config, config.size("qk_rope_head_dim")?, 1e4)?;
    rope.pairing = if config.flag_or("rope_interleave", true)? { Pairing::Neighbours } else { Pairing::Halves };
    Ok(rope)
}

pub(super) fn routing_rule(config: &Config, default_scale: f32, [groups, kept]: [usize; 2]) -> Result<RoutingRule> {
    config.allow_only("scoring_func", &["sigmoid"])?;
    config.allow_only("topk_method", &["noaux_tc"])?;
    config.allow_only_number("moe_layer_freq", 1.0)?;
    let renormalises = config.flag_or("norm_topk_prob", true)?;
    let mut rule = RoutingRule::from_config(config, "n_routed_experts", Gate::BiasAfterSigmoid, renormalises)?;
    rule.scale = config.number_or("routed_scaling_factor", default_scale)?;
    rule.limit_to_groups(
        config.optional_size("n_group")?.unwrap_or(groups),
        config.optional_size("topk_group")?.unwrap_or(kept),
    )?;
    Ok(rule)
}

/// A layer's feed-forward operator, which is dense if there is no `rule`.
pub(super) fn feed_forward(
    decoder: &mut Decoder,
    config: &Config,
    layer: usize,
    rule: Option<&RoutingRule>,
) -> Result<Operator> {
    let Some(rule) = rule else {
        return Ok(decoder.mlp(layer, "mlp", config.size("intermediate_size")?, false).into());
    };
    let (inner, shared) =
        (config.size("moe_intermediate_size")?, usize::from(config.optional::<u16>("n_shared_experts")?.unwrap_or(1)));
    let has_bias = rule.gate == Gate::BiasAfterSigmoid;
    Ok(Operator::Moe(Moe {
        bias: has_bias.then(|| decoder.stacked(layer, &["mlp.gate.e_score_correction_bias"], &[rule.experts])),
        shared: (shared > 0).then(|| decoder.mlp(layer, "mlp.shared_experts", shared * inner, false)),
        ..decoder.moe(layer, USUAL_NAMES, rule, inner)
    }))
}

fn latent_attention(
    decoder: &mut Decoder,
    config: &Config,
    layer: usize,
    rope: &Rope,
    sparsity: Sparsity,
) -> Result<Attention> {
    let (heads, rank, value_size) =
        (config.size("num_attention_heads")?, config.size("kv_lora_rank")?, config.size("v_head_dim")?);
    let (plain_size, rotated_size) = (config.size("qk_nope_head_dim")?, config.size("qk_rope_head_dim")?);
    ensure!(heads <= 4096, "num_attention_heads is {heads}, but the limit is 4096");
    let (bias, hidden, tensors) = (config.flag_or("attention_bias", false)?, decoder.hidden, &mut decoder.tensors);
    let name = |part: &str| format!("model.layers.{layer}.self_attn.{part}");

    let query_rank = config.optional_size("q_lora_rank")?;
    let query_compression = query_rank.map(|rank| QueryCompression {
        projection: tensors.linear(&name("q_a_proj"), [rank, hidden], bias),
        norm: tensors.norm([name("q_a_layernorm")], rank, LATENT_EPSILON),
    });
    let q_shape = [heads * (plain_size + rotated_size), query_rank.unwrap_or(hidden)];
    // `kv_b_proj` holds, for each head, the rows that make its key and then the rows that make its value.
    let expansion = tensors.linear(&name("kv_b_proj"), [heads * (plain_size + value_size), rank], false).weight;
    let of_head =
        |head: usize, first, count| Linear::from(expansion.slice(head * (plain_size + value_size) + first, count));
    let latent = Latent {
        query_compression,
        q_proj: tensors.linear(&name(if query_rank.is_some() { "q_b_proj" } else { "q_proj" }), q_shape, false),
        kv_proj: tensors.linear(&name("kv_a_proj_with_mqa"), [rank + rotated_size, hidden], bias),
        kv_norm: tensors.norm([name("kv_a_layernorm")], rank, LATENT_EPSILON),
        queries_in: (0..heads).map(|head| Linear { transposed: true, ..of_head(head, 0, plain_size) }).collect(),
        values_out: (0..heads).map(|head| of_head(head, plain_size, value_size)).collect(),
        plain_size,
        rotated_size,
        rank,
        sparsity,
    };
    let scale = (rope.latent_gain / ((plain_size + rotated_size) as f64).sqrt()) as f32;
    Ok(Attention {
        projections: Projections::Latent(latent),
        o_proj: tensors.linear(&name("o_proj"), [hidden, heads * value_size], bias),
        heads: Heads {
            queries: heads,
            key_values: 1,
            size: rank + rotated_size,
            value_size: rank,
            values_in_keys: true,
            scale,
        },
        sinks: None,
        window: None,
    })
}
