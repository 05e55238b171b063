//! Gemma 4: sliding and full layers with different heads and RoPE, norms on both sides of every block, and a dense MLP
//! beside the experts. The dense MLP is described as a shared expert.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use super::decoder::{Decoder, ExpertNames, Extras, NormSpan, USUAL_NAMES, WINDOWS};
use crate::architecture::{Activation, Adapter, Adapters, Architecture, Block, Heads, Layer, Moe, Norm, Projections};
use crate::formats::{Config, Layout};
use crate::rope::Rope;
use crate::routing::{Gate, RoutingRule};

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.allow_only("hidden_activation", &["gelu_pytorch_tanh"])?;
    config.allow_only("use_bidirectional_attention", &["vision"])?;
    config.allow_only_number("hidden_size_per_layer_input", 0.0)?;
    config.allow_only_number("num_kv_shared_layers", 0.0)?;
    let config = &config.with_default_sizes([("num_key_value_heads", 4)]).with_default("tie_word_embeddings", true);
    let mut decoder = Decoder::new(config, layout, 1e-6)?;
    decoder.activation = Activation::Gelu;
    let mut slides = decoder.is_second_kind("layer_types", WINDOWS, |layer| (layer + 1) % 6 != 0)?;
    // transformers makes the last layer a full one, whatever the config says.
    slides[decoder.layers - 1] = false;
    let (window, bias) =
        (config.window(Some(512))?.context("sliding_window is null")?, config.flag_or("attention_bias", false)?);
    let (shares_keys, logits_cap) =
        (config.flag_or("attention_k_eq_v", false)?, config.bound("final_logit_softcapping")?);
    ensure!(
        logits_cap.is_none_or(|cap| cap > 0.0 && cap.is_finite()),
        "final_logit_softcapping must be positive and finite"
    );

    // Layers of one kind and head size share their RoPE.
    let (mut kinds, mut layers) = (Vec::new(), Vec::new());
    for (index, &slides) in slides.iter().enumerate() {
        let heads = Heads { scale: 1.0, ..layer_config(config, index, slides, shares_keys)?.heads_or(Some(256))? };
        if !kinds.contains(&(slides, heads.size)) {
            kinds.push((slides, heads.size));
        }
        let extras = Extras {
            qkv_bias: bias,
            output_bias: bias,
            norms: Some(NormSpan::EachHead),
            values_from_keys: shares_keys && !slides,
            rope: kinds.iter().position(|&kind| kind == (slides, heads.size)),
            window: slides.then_some(window),
            ..Extras::NONE
        };
        let mut attention = decoder.attention(index, heads, extras);
        if let Projections::Grouped(grouped) = &mut attention.projections {
            grouped.value_norm = Some(Norm::unweighted(heads.size, decoder.epsilon));
        }
        let mut blocks =
            vec![decoder.block(index, "input_layernorm", attention), feed_forward(&mut decoder, config, index)?];
        for (block, name) in blocks.iter_mut().zip(["post_attention_layernorm", "post_feedforward_layernorm"]) {
            block.post_norm = Some(decoder.norm(index, &[name], decoder.hidden));
        }
        layers.push(Layer { blocks, scale: Some(decoder.tensor(index, "layer_scalar", &[1])) });
    }
    let ropes = kinds.into_iter().map(|(slides, size)| rope(config, WINDOWS[usize::from(slides)], size));
    let (ropes, embedding_multiplier) = (ropes.collect::<Result<Vec<_>>>()?, (decoder.hidden as f64).sqrt() as f32);
    Ok(Architecture { embedding_multiplier, logits_cap, ..decoder.finish(layers, ropes, 131_072)? })
}

/// The config as one layer sees it. Published checkpoints have keys for the full layers' heads, while transformers now
/// saves a section for each layer.
fn layer_config(config: &Config, layer: usize, slides: bool, shares_keys: bool) -> Result<Config> {
    let mut own = Config::default();
    if let Some(sections) = config.optional::<BTreeMap<String, Map<String, Value>>>("per_layer_config")? {
        own = sections.into_iter().find(|(key, _)| key.parse() == Ok(layer)).unwrap_or_default().1.into();
        own.allow_only_keys(&["head_dim", "num_key_value_heads"]).context("per_layer_config")?;
    } else if !slides {
        own = own.with("head_dim", config.optional_size("global_head_dim")?.unwrap_or(512));
        if let Some(count) = config.optional_size("num_global_key_value_heads")?.filter(|_| shares_keys) {
            own = own.with("num_key_value_heads", count);
        }
    }
    Ok(config.clone().overlaid(own))
}

fn rope(config: &Config, kind: &str, head_size: usize) -> Result<Rope> {
    config.refuse("rope_scaling")?;
    let defaults = json!({
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    });
    let sections = config.clone().with_default("rope_parameters", defaults).section("rope_parameters")?;
    let section =
        sections.unwrap_or_default().section(kind)?.with_context(|| format!("rope_parameters lacks {kind}"))?;
    let place = || format!("rope_parameters of {kind}");
    if section.value("rope_type").is_some_and(|name| name == "proportional") {
        return Rope::proportional(&section, head_size).with_context(place);
    }
    section.allow_only("rope_type", &["default", "proportional", "linear", "llama3", "yarn"]).with_context(place)?;
    let theta = section.required("rope_theta").with_context(place)?;
    Rope::whole(&config.clone().with("rope_parameters", Map::from(section)), head_size, theta)
}

fn feed_forward(decoder: &mut Decoder, config: &Config, layer: usize) -> Result<Block> {
    let (mlp, hidden) = (decoder.mlp(layer, "mlp", config.size("intermediate_size")?, false), decoder.hidden);
    if !config.flag_or("enable_moe_block", false)? {
        return Ok(decoder.block(layer, "pre_feedforward_layernorm", mlp));
    }
    let (count, inner) = (config.experts("num_experts")?, config.size("moe_intermediate_size")?);
    let rule = RoutingRule::new(count, config.size("top_k_experts")?, Gate::Softmax, true)?;
    let router = decoder.stacked(layer, &["router.proj.weight"], &[count, hidden]);
    let experts = decoder.experts(layer, ExpertNames { blocks: &["", "moe."], ..USUAL_NAMES }, count, inner);
    // The router, the experts and the dense MLP each normalise the residual stream with a weight of their own. The
    // block normalises it once, and each branch then applies its weight.
    let mut norms = |before: &str, after: &str| Adapters {
        before: Some(Adapter::Scale {
            weight: decoder.tensor(layer, &format!("{before}.weight"), &[hidden]),
            factor: 1.0,
        }),
        after: Some(Adapter::Norm(decoder.norm(layer, &[after], hidden))),
    };
    let moe = Moe {
        around_experts: norms("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"),
        around_shared: norms("pre_feedforward_layernorm", "post_feedforward_layernorm_1"),
        before_router: Some(Adapter::Scale {
            weight: decoder.tensor(layer, "router.scale", &[hidden]),
            factor: (1.0 / (hidden as f64).sqrt()) as f32,
        }),
        expert_scales: Some(decoder.stacked(layer, &["router.per_expert_scale"], &[count])),
        shared: Some(mlp),
        ..Moe::new(router, rule, experts)
    };
    Ok(Block { norm: Norm::unweighted(hidden, decoder.epsilon), operator: moe.into(), post_norm: None })
}
