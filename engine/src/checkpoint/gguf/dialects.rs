//! The table of llama.cpp's architectures that kengine reads.

use anyhow::{Context, Result};

use super::metadata::Metadata;
use super::{forms, settings};
use crate::architecture::Architecture;
use crate::formats::Config;

/// Metadata keys, each with its name in `config.json`.
pub(super) type Keys = &'static [(&'static str, &'static str)];

/// How llama.cpp's converter writes one family, or a few that are nearly alike.
pub(super) struct Dialect {
    /// The value of `general.architecture`.
    name: &'static str,
    /// The `model_type`, unless `settings` gives another.
    pub family: &'static str,
    /// The keys that need only another name, besides those that all architectures have.
    pub keys: &'static [Keys],
    /// Adds the settings that need more than another name.
    pub settings: fn(&Metadata, Config) -> Result<Config>,
    /// The file's name for the norm that transformers calls `post_attention_layernorm`.
    pub post_attention_layernorm: &'static str,
    /// The ways in which the converter changes tensors.
    pub forms: &'static [fn(&mut Architecture, &Metadata)],
}

const MULTIPLIERS: Keys = &[
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];
const WINDOW: Keys = &[("attention.sliding_window", "sliding_window")];
const DEEPSEEK_EXPERTS: Keys = &[
    ("leading_dense_block_count", "first_k_dense_replace"),
    ("expert_shared_count", "n_shared_experts"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
    ("expert_weights_scale", "routed_scaling_factor"),
    ("expert_weights_norm", "norm_topk_prob"),
];
const LATENT_ATTENTION: Keys = &[("attention.q_lora_rank", "q_lora_rank"), ("attention.kv_lora_rank", "kv_lora_rank")];
const INDEXER: Keys = &[
    ("attention.indexer.head_count", "index_n_heads"),
    ("attention.indexer.key_length", "index_head_dim"),
    ("attention.indexer.top_k", "index_topk"),
];
const DELTA_NET: Keys = &[("full_attention_interval", "full_attention_interval")];

const PLAIN: Dialect = Dialect {
    name: "",
    family: "",
    keys: &[],
    settings: settings::whole_rope,
    post_attention_layernorm: "ffn_norm",
    forms: &[],
};
const POST_ATTENTION_NORM: Dialect = Dialect { post_attention_layernorm: "post_attention_norm", ..PLAIN };
const DEEPSEEK: Dialect =
    Dialect { keys: &[DEEPSEEK_EXPERTS, LATENT_ATTENTION], forms: &[forms::split_latent_expansion], ..PLAIN };
const SPARSE_DEEPSEEK: Dialect = Dialect { keys: &[DEEPSEEK_EXPERTS, LATENT_ATTENTION, INDEXER], ..DEEPSEEK };

const DIALECTS: &[Dialect] = &[
    Dialect { name: "deepseek2", family: "deepseek_v3", settings: settings::deepseek2, ..DEEPSEEK },
    Dialect { name: "deepseek32", family: "deepseek_v32", settings: settings::deepseek32, ..SPARSE_DEEPSEEK },
    Dialect {
        name: "gemma4",
        family: "gemma4",
        keys: &[
            WINDOW,
            &[("expert_used_count", "top_k_experts"), ("final_logit_softcapping", "final_logit_softcapping")],
        ],
        settings: settings::gemma4,
        forms: &[forms::rope_divisors_in_full_layers],
        ..POST_ATTENTION_NORM
    },
    Dialect { name: "glm-dsa", family: "glm_moe_dsa", settings: settings::glm_dsa, ..SPARSE_DEEPSEEK },
    Dialect {
        name: "glm4moe",
        family: "glm4_moe",
        keys: &[DEEPSEEK_EXPERTS],
        settings: settings::glm4moe,
        ..POST_ATTENTION_NORM
    },
    Dialect { name: "gpt-oss", family: "gpt_oss", keys: &[WINDOW], settings: settings::gpt_oss, ..POST_ATTENTION_NORM },
    Dialect {
        name: "granitehybrid",
        family: "granitemoehybrid",
        keys: &[MULTIPLIERS, &[("expert_shared_feed_forward_length", "shared_intermediate_size")]],
        settings: settings::granitehybrid,
        forms: &[forms::scan_weights, forms::split_shared_expert],
        ..PLAIN
    },
    Dialect { name: "granitemoe", family: "granitemoe", keys: &[MULTIPLIERS], forms: &[forms::rope_of_llama], ..PLAIN },
    Dialect {
        name: "kolibri1",
        family: "kolibri1",
        keys: &[WINDOW, &[("expert_weights_norm", "norm_topk_prob")]],
        settings: settings::kolibri1,
        ..PLAIN
    },
    Dialect { name: "llama", family: "llama", settings: settings::llama, forms: &[forms::rope_of_llama], ..PLAIN },
    Dialect { name: "minimax-m2", family: "minimax_m2", settings: settings::minimax_m2, ..PLAIN },
    Dialect {
        name: "nemotron_h_moe",
        family: "nemotron_h",
        keys: &[
            DEEPSEEK_EXPERTS,
            &[
                ("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size"),
                ("moe_latent_size", "moe_latent_size"),
            ],
        ],
        settings: settings::nemotron_h_moe,
        forms: &[forms::scan_weights],
        ..PLAIN
    },
    Dialect { name: "olmoe", family: "olmoe", keys: &[&[("attention.clamp_kqv", "clip_qkv")]], ..PLAIN },
    Dialect { name: "qwen2moe", family: "qwen2_moe", ..PLAIN },
    Dialect {
        name: "qwen35moe",
        family: "qwen3_5_moe",
        keys: &[DELTA_NET],
        settings: settings::delta_net,
        forms: &[forms::scan_weights, forms::norms_plus_one, forms::alternating_value_heads],
        ..POST_ATTENTION_NORM
    },
    Dialect { name: "qwen3moe", family: "qwen3_moe", settings: settings::qwen3moe, ..PLAIN },
    Dialect {
        name: "qwen3next",
        family: "qwen3_next",
        keys: &[DELTA_NET],
        settings: settings::delta_net,
        forms: &[forms::scan_weights, forms::norms_plus_one, forms::split_delta_net_input],
        ..POST_ATTENTION_NORM
    },
];

impl Dialect {
    pub fn named(name: &str) -> Result<&'static Self> {
        DIALECTS.iter().find(|dialect| dialect.name == name).with_context(|| {
            let known: Vec<&str> = DIALECTS.iter().map(|dialect| dialect.name).collect();
            format!("its architecture is \"{name}\", but as GGUF kengine reads only {}", known.join(", "))
        })
    }
}
