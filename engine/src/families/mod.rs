//! One file for each `model_type`, which says only what is special about it.

mod decoder;
mod deepseek_v2;
mod deepseek_v3;
mod deepseek_v32;
mod gemma4;
mod glm4_moe;
mod glm4_moe_lite;
mod glm_moe_dsa;
mod gpt_oss;
mod granitemoe;
mod granitemoehybrid;
mod kolibri1;
mod llama;
mod minimax_m2;
mod mixtral;
mod nemotron_h;
mod olmoe;
mod qwen2_moe;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_next;
mod recurrent;

use anyhow::{Context, Result, bail};

use crate::architecture::Architecture;
use crate::formats::{Config, EXPERT_COUNT_KEYS, Layout, TEXT_SECTION};

type Describe = fn(&Config, Layout) -> Result<Architecture>;

/// Each family's `model_type`, its description, and the config keys that set it apart from the others.
const FAMILIES: &[(&str, Describe, &[&str])] = &[
    ("deepseek_v2", deepseek_v2::describe, &["kv_lora_rank", "n_routed_experts"]),
    ("deepseek_v3", deepseek_v3::describe, &["kv_lora_rank", "n_routed_experts"]),
    ("deepseek_v32", deepseek_v32::describe, &["kv_lora_rank", "n_routed_experts", "index_topk"]),
    ("gemma4", gemma4::describe, &["hidden_activation", "enable_moe_block", "layer_types"]),
    ("glm4_moe", glm4_moe::describe, &["n_routed_experts", "use_qk_norm"]),
    ("glm4_moe_lite", glm4_moe_lite::describe, &["kv_lora_rank", "n_routed_experts"]),
    ("glm_moe_dsa", glm_moe_dsa::describe, &["kv_lora_rank", "n_routed_experts", "index_topk"]),
    ("gpt_oss", gpt_oss::describe, &["num_local_experts", "swiglu_limit"]),
    ("granitemoe", granitemoe::describe, &["num_local_experts", "residual_multiplier"]),
    ("granitemoehybrid", granitemoehybrid::describe, &["num_local_experts", "residual_multiplier", "mamba_d_state"]),
    ("kimi_k2", deepseek_v3::describe, &["kv_lora_rank", "n_routed_experts"]),
    ("kolibri1", kolibri1::describe, &["num_experts", "shared_expert_intermediate_size", "sliding_window"]),
    ("llama", llama::describe, &[]),
    ("minimax_m2", minimax_m2::describe, &["num_local_experts", "rotary_dim"]),
    ("mixtral", mixtral::describe, &["num_local_experts"]),
    ("nemotron_h", nemotron_h::describe, &["mamba_num_heads", "ssm_state_size", "mlp_hidden_act"]),
    ("olmoe", olmoe::describe, &["num_experts"]),
    ("qwen2_moe", qwen2_moe::describe, &["num_experts", "moe_intermediate_size", "shared_expert_intermediate_size"]),
    ("qwen3_5_moe", qwen3_5_moe::describe, &["num_experts", "linear_num_key_heads", "linear_key_head_dim"]),
    ("qwen3_moe", qwen3_moe::describe, &["num_experts", "moe_intermediate_size"]),
    ("qwen3_next", qwen3_next::describe, &["num_experts", "linear_num_key_heads", "linear_key_head_dim"]),
];

/// Describes the language model of a checkpoint, which may be multimodal.
pub(crate) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    let text = config.language_model()?;
    let model_type: String = text.required("model_type")?;
    let family = model_type.strip_suffix("_text").unwrap_or(&model_type);
    let Some((_, describe, _)) = FAMILIES.iter().find(|(name, ..)| *name == family) else {
        let known: Vec<&str> = FAMILIES.iter().map(|(name, ..)| *name).collect();
        bail!(
            "model_type \"{model_type}\" is not a family that kengine runs. The nearest that it runs is {}. All of \
             them: {}",
            nearest(family, &text),
            known.join(", ")
        );
    };
    let described = describe(&text, layout);
    let mut architecture =
        if config.value(TEXT_SECTION).is_some() { described.context(TEXT_SECTION) } else { described }?;
    architecture.info.family = config.optional("model_type")?.unwrap_or(model_type);
    Ok(architecture)
}

/// The family that is most like a config, by the keys that it has and lacks, and by the start of its name.
fn nearest(model_type: &str, config: &Config) -> &'static str {
    /// A key counts as much as this many letters of the name.
    const LETTERS_FOR_A_KEY: isize = 4;
    let likeness = |(name, _, keys): &&(&str, Describe, &[&str])| {
        let for_key = |key: &&str| match config.value(key) {
            Some(_) => LETTERS_FOR_A_KEY,
            // Another spelling of the number of experts is nearly as good.
            None if EXPERT_COUNT_KEYS.contains(key) && config.experts(key).is_ok() => LETTERS_FOR_A_KEY / 2,
            None => -LETTERS_FOR_A_KEY,
        };
        let letters = name.bytes().zip(model_type.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
        keys.iter().map(for_key).sum::<isize>() + letters as isize
    };
    FAMILIES.iter().max_by_key(likeness).map_or("", |(name, ..)| name)
}
