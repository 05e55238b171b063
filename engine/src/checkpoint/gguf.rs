//! Translates llama.cpp's names to those of transformers, so that each family is described only once.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, json};

use crate::architecture::Architecture;
use crate::families;
use crate::formats::gguf::Header;
use crate::formats::{Config, Layout};
use crate::rope::Pairing;

/// The metadata keys that a file must have, each with its name in `config.json`. In the file, a key follows the
/// architecture's name and a dot.
const REQUIRED: [(&str, &str); 6] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
];
const OPTIONAL: [(&str, &str); 13] = [
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("rope.freq_base", "rope_theta"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("vocab_size", "vocab_size"),
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("attention.clamp_kqv", "clip_qkv"),
];
const ROPE_SCALING: [(&str, &str); 7] = [
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

/// Keys that are accepted only if they equal the head size.
const HEAD_SIZES: [&str; 2] = ["attention.value_length", "rope.dimension_count"];
const HARMLESS: &str = "rope.scaling.finetuned";

/// The settings that only one family reads.
const OWNERS: [(&str, &str); 5] = [
    ("attention_multiplier", "granitemoe"),
    ("embedding_multiplier", "granitemoe"),
    ("residual_multiplier", "granitemoe"),
    ("logits_scaling", "granitemoe"),
    ("clip_qkv", "olmoe"),
];

/// Builds the `config.json` that the file stands for. A setting that the file does not record gets llama.cpp's default.
fn config(metadata: &Config, tensors: &[crate::formats::gguf::Entry]) -> Result<Config> {
    let architecture: String = metadata.required("general.architecture")?;
    let prefix = format!("{architecture}.");
    let value = |key: &str| metadata.value(&format!("{prefix}{key}"));
    let family = match architecture.as_str() {
        "granitemoe" => "granitemoe",
        "llama" if value("expert_count").is_some_and(|count| count != 0) => "mixtral",
        "llama" => "llama",
        "olmoe" => "olmoe",
        "qwen2moe" => "qwen2_moe",
        "qwen3moe" => "qwen3_moe",
        other => bail!(
            "its architecture is \"{other}\", but as GGUF kengine reads only granitemoe, llama (Mixtral too), olmoe, qwen2moe and qwen3moe"
        ),
    };
    let translate = |names: &[(&str, &str)]| -> Map<_, _> {
        names.iter().filter_map(|&(theirs, ours)| Some((ours.to_owned(), value(theirs)?.clone()))).collect()
    };
    for (key, _) in REQUIRED {
        value(key).with_context(|| format!("{prefix}{key} is missing"))?;
    }
    for key in metadata.keys().filter_map(|key| key.strip_prefix(&prefix)) {
        let is_foreign = |ours: &str| OWNERS.iter().any(|&(setting, owner)| setting == ours && owner != family);
        let is_translated = REQUIRED
            .iter()
            .chain(&OPTIONAL)
            .chain(&ROPE_SCALING)
            .any(|&(theirs, ours)| theirs == key && !is_foreign(ours));
        if !(is_translated || HEAD_SIZES.contains(&key) || key == HARMLESS) {
            metadata.refuse(&format!("{prefix}{key}"))?;
        }
    }

    let shape = |name: &str| tensors.iter().find(|tensor| tensor.name == name).map(|tensor| &tensor.shape);
    let mut config = Map::from_iter(
        [
            ("model_type", json!(family)),
            ("rope_theta", json!(1e4)),
            ("vocab_size", json!(shape("token_embd.weight").map(|shape| shape[0]))),
            ("moe_intermediate_size", json!(shape("blk.0.ffn_down_exps.weight").and_then(|shape| shape.last()))),
            ("shared_expert_intermediate_size", json!(value("feed_forward_length"))),
            ("tie_word_embeddings", json!(true)),
            ("attention_bias", json!(shape("blk.0.attn_q.bias").is_some())),
            ("qkv_bias", json!(shape("blk.0.attn_q.bias").is_some())),
            ("mlp_bias", json!(shape("blk.0.ffn_down.bias").is_some())),
            ("norm_topk_prob", json!(family == "qwen3_moe")),
        ]
        .map(|(key, value)| (key.to_owned(), value)),
    );
    config.extend(translate(&[&REQUIRED[..], &OPTIONAL].concat()));
    if value("rope.scaling.type").is_none_or(|kind| kind != "none") {
        config.insert("rope_scaling".into(), translate(&ROPE_SCALING).into());
    }
    let config = Config::from(config);
    let size = config.heads()?.size;
    for key in HEAD_SIZES {
        ensure!(value(key).is_none_or(|stated| stated == size), "{prefix}{key} is not the size of a head, {size}");
    }
    Ok(config)
}

/// Describes a GGUF model, with its tensors under the names that they have in the file.
pub(crate) fn describe(Header { metadata, tensors, .. }: &Header) -> Result<(Config, Architecture)> {
    let config = config(metadata, tensors)?;
    let has = |part: &str| tensors.iter().any(|tensor| tensor.name.contains(part));
    let layout = match (has(".ffn_gate_up_exps."), has(".ffn_gate.0.")) {
        (true, _) => Layout::Fused,
        (_, true) => Layout::PerExpert,
        _ => Layout::Stacked,
    };
    let mut architecture = families::describe(&config, layout)?;
    for spec in &mut architecture.tensors.specs {
        let names: Vec<String> = spec.names.iter().filter_map(|name| tensor_name(name)).collect();
        ensure!(!names.is_empty(), "GGUF has no name for tensor {}", spec.names[0]);
        spec.names = names;
    }
    // A file leaves out only the head of a tied model, and a file that has a head is not tied.
    architecture.tensors.specs[architecture.embedding.tensor].names.truncate(1);
    if tensors.iter().any(|tensor| tensor.name == "output.weight") {
        architecture.tensors.specs[architecture.head.weight.tensor].names.truncate(1);
    }
    // llama.cpp's converter permutes these families' query and key weights, so that RoPE pairs are neighbours.
    if ["granitemoe", "llama", "mixtral"].contains(&architecture.info.family.as_str()) {
        architecture.ropes[0].pairing = Pairing::Neighbours;
    }
    Ok((config, architecture))
}

fn tensor_name(name: &str) -> Option<String> {
    let (module, kind) =
        name.strip_suffix(".bias").map_or((name.trim_end_matches(".weight"), "weight"), |module| (module, "bias"));
    let stem = match module {
        "model.embed_tokens" => "token_embd".to_owned(),
        "model.norm" => "output_norm".to_owned(),
        "lm_head" => "output".to_owned(),
        _ => {
            let (layer, module) = module.strip_prefix("model.layers.")?.split_once('.')?;
            format!("blk.{layer}.{}", in_layer(&module.replace("block_sparse_moe", "mlp"))?)
        }
    };
    Some(format!("{stem}.{kind}"))
}

fn in_layer(module: &str) -> Option<String> {
    let projection = |name: &str| name.strip_suffix("_proj").map(str::to_owned);
    match module.split('.').collect::<Vec<_>>()[..] {
        ["input_layernorm"] => Some("attn_norm".into()),
        ["post_attention_layernorm"] => Some("ffn_norm".into()),
        ["self_attn", "o_proj"] => Some("attn_output".into()),
        ["self_attn", name] => Some(format!("attn_{}", name.trim_end_matches("_proj"))),
        ["mlp", "gate" | "router"] => Some("ffn_gate_inp".into()),
        ["mlp", "shared_expert_gate"] => Some("ffn_gate_inp_shexp".into()),
        ["mlp", "shared_expert", name] => Some(format!("ffn_{}_shexp", projection(name)?)),
        ["mlp", "experts", name] => Some(format!("ffn_{}_exps", projection(name)?)),
        ["mlp", "experts", expert, "w1"] => Some(format!("ffn_gate.{expert}")),
        ["mlp", "experts", expert, "w2"] => Some(format!("ffn_down.{expert}")),
        ["mlp", "experts", expert, "w3"] => Some(format!("ffn_up.{expert}")),
        ["mlp", name] => Some(format!("ffn_{}", projection(name)?)),
        _ => None,
    }
}
