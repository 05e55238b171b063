//! IBM Granite MoE: fused experts, a softmax over the chosen logits, and four multipliers.

use anyhow::{Result, ensure};

use crate::Stage;
use crate::architecture::{Architecture, Attention, Expert, Heads, Inventory, Layer, ModelInfo, Moe};
use crate::checkpoint::Config;
use crate::rope::Rope;
use crate::routing::RoutingRule;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    config.allow_only("hidden_act", &["silu", "swish"])?;
    config.refuse("sliding_window")?;
    let vocab_size = config.size("vocab_size")?;
    let hidden_size = config.size("hidden_size")?;
    let inner = config.size("intermediate_size")?;
    let (layer_count, experts) = config.layers_and_experts("num_local_experts")?;
    let top_k = config.size("num_experts_per_tok")?;
    let epsilon = config.number_or("rms_norm_eps", 1e-6)?;
    let bias = config.flag_or("attention_bias", false)?;
    let heads = config.heads(config.number_or("attention_multiplier", 1.0)?)?;
    let rule = RoutingRule::softmax_of_chosen(experts, top_k)?;
    let logits_divisor = config.number_or("logits_scaling", 1.0)?;
    ensure!(logits_divisor != 0.0, "logits_scaling is 0");

    let mut tensors = Inventory::default();
    let embedding = tensors.tensor("model.embed_tokens.weight".into(), &[vocab_size, hidden_size]);
    let mut layers = Vec::new();
    for index in 0..layer_count {
        let layer = format!("model.layers.{index}");
        let Heads { queries, key_values, size, .. } = heads;
        let mut projection = |name: &str, shape| tensors.linear(&format!("{layer}.self_attn.{name}"), shape, bias);
        let attention = Attention {
            q_proj: projection("q_proj", [queries * size, hidden_size]),
            k_proj: projection("k_proj", [key_values * size, hidden_size]),
            v_proj: projection("v_proj", [key_values * size, hidden_size]),
            o_proj: projection("o_proj", [hidden_size, queries * size]),
            heads,
        };

        // The second name is the one in transformers' own state dict.
        let mut moe_tensor = |names: [&str; 2], shape: &[usize]| {
            tensors.by_expert(index, names.map(|name| format!("{layer}.block_sparse_moe.{name}")).into(), shape)
        };
        let router = moe_tensor(["router.layer.weight", "router.weight"], &[experts, hidden_size]);
        let gate_up = moe_tensor(["input_linear.weight", "experts.gate_up_proj"], &[experts, 2 * inner, hidden_size]);
        let down = moe_tensor(["output_linear.weight", "experts.down_proj"], &[experts, hidden_size, inner]);
        let expert = |id: usize| Expert {
            gate: gate_up.slice(2 * id * inner, inner).into(),
            up: gate_up.slice((2 * id + 1) * inner, inner).into(),
            down: down.slice(id * hidden_size, hidden_size).into(),
        };

        layers.push(Layer {
            attention_norm: tensors.norm(&format!("{layer}.input_layernorm"), hidden_size, epsilon),
            attention,
            moe_norm: tensors.norm(&format!("{layer}.post_attention_layernorm"), hidden_size, epsilon),
            moe: Moe { router: router.into(), rule, experts: (0..experts).map(expert).collect() },
        });
    }
    let final_norm = tensors.norm("model.norm", hidden_size, epsilon);
    // A tied checkpoint may hold a head all the same, and then transformers uses it.
    let mut head_names = vec!["lm_head.weight".to_owned()];
    if config.flag_or("tie_word_embeddings", false)? {
        head_names.push("model.embed_tokens.weight".into());
    }
    let head = tensors.tensor_spelt(head_names, &[vocab_size, hidden_size]);

    Ok(Architecture {
        info: ModelInfo {
            family: "granitemoe",
            layers: layer_count,
            expert_layers: (0..layer_count).collect(),
            experts,
            top_k,
            renormalises: true,
            hidden_size,
            vocab_size,
            context_length: config.optional_size("max_position_embeddings")?.unwrap_or(2048),
            stages: Stage::ALL.into(),
        },
        tensors,
        embedding,
        embedding_multiplier: config.number_or("embedding_multiplier", 1.0)?,
        rope: Rope::from_config(config, heads.size)?,
        layers,
        residual_multiplier: config.number_or("residual_multiplier", 1.0)?,
        final_norm,
        head: head.into(),
        logits_divisor,
    })
}
