//! Builds the `config.json` that a file's metadata stands for. A setting that the file does not record gets llama.cpp's
//! default.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::dialects::{Dialect, Keys};
use super::metadata::Metadata;
use crate::formats::Config;

const REQUIRED: [&str; 4] = ["block_count", "context_length", "embedding_length", "attention.head_count"];
const RMS_EPSILON: &str = "attention.layer_norm_rms_epsilon";
const KEY_VALUE_HEADS: &str = "attention.head_count_kv";
const COMMON: Keys = &[
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    (RMS_EPSILON, "rms_norm_eps"),
    (KEY_VALUE_HEADS, "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("rope.freq_base", "rope_theta"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("vocab_size", "vocab_size"),
];
const ROPE_SCALING: Keys = &[
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

const GATING: &str = "expert_gating_func";
const SOFTMAX: u32 = 1;
const SIGMOID: u32 = 2;

const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
const WINDOWS: [&str; 2] = ["full_attention", "sliding_attention"];

fn renamed(file: &Metadata, keys: Keys) -> Map<String, Value> {
    keys.iter().filter_map(|&(theirs, ours)| Some((ours.to_owned(), file.value(theirs)?.clone()))).collect()
}

/// The settings that all architectures have, and those of the dialect that need only another name.
pub(super) fn common(file: &Metadata, dialect: &Dialect) -> Result<Config> {
    // Nemotron may have its epsilon under another key.
    for key in REQUIRED.into_iter().chain((dialect.family != "nemotron_h").then_some(RMS_EPSILON)) {
        file.required::<Value>(key)?;
    }
    file.ignore(&["rope.scaling.finetuned"]);
    let mut config = Config::default()
        .with("model_type", dialect.family)
        .with("rope_theta", 1e4)
        .with("vocab_size", file.shape("token_embd.weight").map(|shape| shape[0]))
        .with("moe_intermediate_size", file.shape("blk.0.ffn_down_exps.weight").and_then(<[_]>::last).copied())
        .with("shared_expert_intermediate_size", file.value("feed_forward_length").cloned())
        .with("tie_word_embeddings", true)
        .with("attention_bias", file.has_in_a_layer("attn_q.bias"))
        .with("qkv_bias", file.has_in_a_layer("attn_q.bias"))
        .with("mlp_bias", file.has_in_a_layer("ffn_down.bias"))
        .with("norm_topk_prob", false);
    for keys in [COMMON].iter().chain(dialect.keys) {
        config = config.overlaid(renamed(file, keys).into());
    }
    let scaling = renamed(file, ROPE_SCALING);
    if scaling.get("rope_type").is_none_or(|kind| kind != "none") {
        config = config.with("rope_scaling", scaling);
    }
    Ok(config.with("num_hidden_layers", file.prediction_layers()?.start))
}

/// Reads the sizes that a file must have, each under its name in `config.json`.
fn with_sizes(file: &Metadata, config: Config, keys: Keys) -> Result<Config> {
    keys.iter().try_fold(config, |config, &(theirs, ours)| Ok(config.with(ours, file.size(theirs)?)))
}

/// Adds settings to YaRN's that it does not have yet. A config without YaRN stays as it is.
fn with_yarn_defaults<const N: usize>(config: Config, defaults: [(&str, Value); N]) -> Result<Config> {
    let is_yarn = |section: &Config| section.value("rope_type").is_some_and(|kind| kind == "yarn");
    let Some(section) = config.section("rope_scaling")?.filter(is_yarn) else { return Ok(config) };
    let section = defaults.into_iter().fold(section, |section, (key, value)| section.with_default(key, value));
    Ok(config.with("rope_scaling", Map::from(section)))
}

/// The size of a head, which its values must have too.
fn head_size(file: &Metadata, config: &Config) -> Result<usize> {
    let size = config.heads()?.size;
    file.allow_only("attention.value_length", size).map(|()| size)
}

pub(super) fn whole_rope(file: &Metadata, config: Config) -> Result<Config> {
    file.allow_only("rope.dimension_count", head_size(file, &config)?).map(|()| config)
}

fn partial_rope(file: &Metadata, config: Config) -> Result<Config> {
    let size = head_size(file, &config)?;
    let rotated = file.optional::<u32>("rope.dimension_count")?.map_or(size as f64, f64::from);
    // The share is multiplied by the size again and rounded down, so it must not be too small.
    Ok(config.with("partial_rotary_factor", (rotated / size as f64).next_up()))
}

pub(super) fn llama(file: &Metadata, config: Config) -> Result<Config> {
    let has_experts = file.value("expert_count").is_some_and(|count| count != 0);
    whole_rope(file, config.with("model_type", if has_experts { "mixtral" } else { "llama" }))
}

pub(super) fn qwen3moe(file: &Metadata, config: Config) -> Result<Config> {
    whole_rope(file, config.with("norm_topk_prob", true))
}

pub(super) fn gpt_oss(file: &Metadata, config: Config) -> Result<Config> {
    // Older files lack the key, and no published gpt-oss truncates.
    let config = with_yarn_defaults(config, [("truncate", false.into())])?;
    whole_rope(file, with_sizes(file, config, &[("attention.sliding_window", "sliding_window")])?)
}

pub(super) fn kolibri1(file: &Metadata, config: Config) -> Result<Config> {
    file.allow_only(GATING, SIGMOID)?;
    file.allow_only("expert_shared_count", 1)?;
    let config = with_sizes(file, config, &[("attention.sliding_window", "sliding_window")])?;
    whole_rope(file, config.with("layer_types", file.layer_kinds(WINDOW_PATTERN, WINDOWS)?))
}

pub(super) fn minimax_m2(file: &Metadata, config: Config) -> Result<Config> {
    file.allow_only(GATING, SIGMOID)?;
    partial_rope(file, config)
}

/// llama.cpp's defaults for the experts of DeepSeek's kind, which are not those of transformers.
fn with_routing_defaults(config: Config) -> Config {
    let defaults = [("first_k_dense_replace", 0), ("n_shared_experts", 0), ("n_group", 1), ("topk_group", 1)];
    config.with_default_sizes(defaults).with_default("routed_scaling_factor", 1.0)
}

pub(super) fn glm4moe(file: &Metadata, config: Config) -> Result<Config> {
    file.allow_only(GATING, SIGMOID)?;
    partial_rope(file, with_routing_defaults(config).with("use_qk_norm", file.has_in_a_layer("attn_q_norm.weight")))
}

fn latent_attention(file: &Metadata, mut config: Config) -> Result<Config> {
    let (rank, rotated) = (file.size("attention.kv_lora_rank")?, file.size("rope.dimension_count")?);
    let mut keys = ["attention.key_length_mla", "attention.value_length_mla"];
    if file.value(keys[0]).is_some() {
        // The usual keys then describe the single wide head of the KV cache.
        file.allow_only("attention.key_length", rank + rotated)?;
        file.allow_only("attention.value_length", rank)?;
    } else {
        keys = ["attention.key_length", "attention.value_length"];
    }
    let plain = file.size(keys[0])?.saturating_sub(rotated);
    if let Some(tenth) = file.optional::<f64>("rope.scaling.yarn_log_multiplier")? {
        file.allow_only("rope.scaling.type", "yarn")?;
        // The file has no key for `mscale`, which equals `mscale_all_dim` in every published model.
        config = with_yarn_defaults(config, ["mscale", "mscale_all_dim"].map(|key| (key, (10.0 * tenth).into())))?;
    }
    let sizes = [("qk_nope_head_dim", plain), ("qk_rope_head_dim", rotated), ("v_head_dim", file.size(keys[1])?)];
    Ok(with_routing_defaults(config.with_default_sizes(sizes)))
}

/// This one architecture holds DeepSeek-V2, and DeepSeek-V3 with its relatives.
pub(super) fn deepseek2(file: &Metadata, config: Config) -> Result<Config> {
    let config = latent_attention(file, config)?;
    // GLM-4.7-Flash's files do not name their sigmoid, but only a router with one has a bias.
    let implied = if file.has_in_a_layer("exp_probs_b.bias") { SIGMOID } else { SOFTMAX };
    match file.optional(GATING)?.unwrap_or(implied) {
        SOFTMAX => Ok(config.with("model_type", "deepseek_v2").with("topk_method", "group_limited_greedy")),
        SIGMOID => Ok(config),
        other => bail!("{} is {other}, but kengine implements only a softmax and a sigmoid", file.key(GATING)),
    }
}

pub(super) fn deepseek32(file: &Metadata, config: Config) -> Result<Config> {
    file.allow_only(GATING, SIGMOID)?;
    latent_attention(file, with_sizes(file, config, &[("attention.indexer.top_k", "index_topk")])?)
}

pub(super) fn glm_dsa(file: &Metadata, config: Config) -> Result<Config> {
    /// From this context length on, llama.cpp takes a file without the key for a model whose layers share indexers.
    const SHARING_CONTEXT: usize = 1 << 20;
    let (config, key) = (deepseek32(file, config)?, "attention.indexer.types");
    if file.value(key).is_none() && file.size("context_length")? < SHARING_CONTEXT {
        return Ok(config);
    }
    Ok(config.with("indexer_types", file.layer_kinds(key, ["shared", "full"])?))
}

pub(super) fn gemma4(file: &Metadata, config: Config) -> Result<Config> {
    file.allow_only("attention.shared_kv_layers", 0)?;
    file.allow_only("embedding_length_per_layer_input", 0)?;
    let kinds = file.layer_kinds(WINDOW_PATTERN, WINDOWS)?;
    let last = kinds.len() - 1;
    ensure!(kinds[last] == WINDOWS[0], "{} gives the last layer a window", file.key(WINDOW_PATTERN));
    let size_with = |suffix: &str| {
        let size = file.size(&format!("attention.key_length{suffix}"))?;
        file.allow_only(&format!("attention.value_length{suffix}"), size)?;
        file.allow_only(&format!("rope.dimension_count{suffix}"), size).map(|()| size)
    };
    let (full, sliding) = (size_with("")?, size_with("_swa")?);
    let section = |(layer, (&kind, count)): (usize, (&&str, usize))| {
        let size = if kind == WINDOWS[0] { full } else { sliding };
        (layer.to_string(), json!({"head_dim": size, "num_key_value_heads": count}))
    };
    let sections: Map<_, _> =
        kinds.iter().zip(file.for_each_layer(KEY_VALUE_HEADS)?).enumerate().map(section).collect();
    // A tensor of divisors stops the slowest pairs of the full layers.
    let ropes = json!({
        WINDOWS[0]: {"rope_theta": config.value("rope_theta")},
        WINDOWS[1]: {"rope_theta": file.optional::<f64>("rope.freq_base_swa")?.unwrap_or(1e4)},
    });
    ensure!(config.section("rope_scaling")?.is_none(), "kengine does not implement RoPE scaling in Gemma 4's GGUF");
    Ok(with_sizes(file, config, &[("attention.sliding_window", "sliding_window")])?
        .with("rope_scaling", Value::Null)
        .with("rope_parameters", ropes)
        .with("layer_types", kinds)
        .with("per_layer_config", sections)
        .with("attention_k_eq_v", !file.has(&format!("blk.{last}.attn_v.weight")))
        .with("enable_moe_block", file.value("expert_count").is_some_and(|count| count != 0)))
}

/// Reads the shape of a recurrent layer. `names` are the family's for the numbers of heads and of groups, the key size,
/// the number of taps and the value size.
fn with_scan_shape(file: &Metadata, config: Config, names: [&str; 5]) -> Result<Config> {
    let keys = ["ssm.time_step_rank", "ssm.group_count", "ssm.state_size", "ssm.conv_kernel"];
    let config = config.with(names[4], file.size_of_part("ssm.inner_size", keys[0])?);
    keys.into_iter().zip(names).try_fold(config, |config, (theirs, ours)| Ok(config.with(ours, file.size(theirs)?)))
}

/// Qwen3-Next and Qwen3.5.
pub(super) fn delta_net(file: &Metadata, mut config: Config) -> Result<Config> {
    // The sections of multimodal RoPE change nothing for text.
    file.ignore(&["rope.dimension_sections"]);
    let key = "attention.recurrent_layers";
    if file.value(key).is_some() {
        config = config.with("layer_types", file.layer_kinds(key, ["full_attention", "linear_attention"])?);
    }
    let names = [
        "linear_num_value_heads",
        "linear_num_key_heads",
        "linear_key_head_dim",
        "linear_conv_kernel_dim",
        "linear_value_head_dim",
    ];
    partial_rope(file, with_scan_shape(file, config, names)?.with("norm_topk_prob", true))
}

/// Reads the settings that Granite 4 and Nemotron share. Their attention does not rotate, and a layer without it has
/// no key-value heads.
fn mamba_hybrid(file: &Metadata, config: Config, names: [&str; 5]) -> Result<Config> {
    file.ignore(&["rope.dimension_count"]);
    let config = with_scan_shape(file, config, names)?
        .with("num_key_value_heads", file.size_where_nonzero(KEY_VALUE_HEADS)?)
        .with("mamba_conv_bias", file.has_in_a_layer("ssm_conv1d.bias"));
    head_size(file, &config).map(|_| config)
}

pub(super) fn granitehybrid(file: &Metadata, config: Config) -> Result<Config> {
    // In this architecture the key says whether there is RoPE, which there is only in Bamba.
    let key = "rope.scaling.finetuned";
    file.required::<bool>(key)?;
    file.allow_only(key, false)?;
    file.size("expert_count").context("as GGUF kengine reads only the Granite 4 models that have experts")?;
    let kind = |count: usize| if count == 0 { "mamba" } else { "attention" };
    let kinds: Vec<&str> = file.for_each_layer(KEY_VALUE_HEADS)?.into_iter().map(kind).collect();
    let names = ["mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_conv", "mamba_d_head"];
    let config = mamba_hybrid(file, config, names)?;
    let usual_scale = config.heads()?.scale;
    Ok(config
        .with_default("attention_multiplier", usual_scale)
        .with("layer_types", kinds)
        .with("mamba_expand", file.size_of_part("ssm.inner_size", "embedding_length")?))
}

pub(super) fn nemotron_h_moe(file: &Metadata, config: Config) -> Result<Config> {
    file.allow_only(GATING, SIGMOID)?;
    file.allow_only("leading_dense_block_count", 0)?;
    let stated = file.optional::<f64>("attention.layer_norm_epsilon")?;
    let epsilon = stated.map_or_else(|| file.required(RMS_EPSILON), Ok)?;
    let kind = |sizes: (usize, usize)| match sizes {
        (0, 0) => 'M',
        (_, 0) => '*',
        _ => 'E',
    };
    let sizes = file.for_each_layer(KEY_VALUE_HEADS)?.into_iter().zip(file.for_each_layer("feed_forward_length")?);
    let names = ["mamba_num_heads", "n_groups", "ssm_state_size", "conv_kernel", "mamba_head_dim"];
    Ok(with_routing_defaults(mamba_hybrid(file, config, names)?)
        .with("head_dim", file.size("attention.key_length")?)
        .with("layer_norm_epsilon", epsilon)
        .with("hybrid_override_pattern", sizes.map(kind).collect::<String>()))
}
