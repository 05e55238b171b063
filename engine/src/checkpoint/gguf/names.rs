//! llama.cpp's name for each tensor of transformers.

use anyhow::{Result, ensure};

use crate::inventory::Inventory;

type Table = &'static [(&'static str, &'static str)];

/// The modules outside the layers.
const OUTER: Table = &[
    ("model.embed_tokens", "token_embd"),
    ("model.embeddings", "token_embd"),
    ("model.norm", "output_norm"),
    ("model.norm_f", "output_norm"),
    ("lm_head", "output"),
];

/// The norms that belong to a layer itself.
const NORMS: Table = &[
    ("input_layernorm", "attn_norm"),
    ("norm", "attn_norm"),
    ("post_attn_norm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("post_ffn_norm", "post_ffw_norm"),
];

/// What families call the operators of a layer. The tables below leave these out.
const OPERATORS: [&str; 7] = ["self_attn.", "linear_attn.", "mamba.", "mixer.", "mlp.", "block_sparse_moe.", "moe."];

/// The modules of an operator, whose tensors end in `.weight` and `.bias` in the file.
const MODULES: Table = &[
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("o_proj", "attn_output"),
    ("q_norm", "attn_q_norm"),
    ("k_norm", "attn_k_norm"),
    ("sinks", "attn_sinks"),
    // Latent attention.
    ("q_a_proj", "attn_q_a"),
    ("q_a_layernorm", "attn_q_a_norm"),
    ("q_b_proj", "attn_q_b"),
    ("kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("kv_a_layernorm", "attn_kv_a_norm"),
    ("kv_b_proj", "attn_kv_b"),
    ("indexer.wq_b", "indexer.attn_q_b"),
    ("indexer.wk", "indexer.attn_k"),
    ("indexer.k_norm", "indexer.k_norm"),
    ("indexer.weights_proj", "indexer.proj"),
    // Recurrent mixers.
    ("in_proj", "ssm_in"),
    ("in_proj_qkvz", "ssm_in"),
    ("in_proj_ba", "ssm_ba"),
    ("in_proj_qkv", "attn_qkv"),
    ("in_proj_z", "attn_gate"),
    ("in_proj_b", "ssm_beta"),
    ("in_proj_a", "ssm_alpha"),
    ("conv1d", "ssm_conv1d"),
    ("norm", "ssm_norm"),
    ("out_proj", "ssm_out"),
    // Dense MLPs and experts.
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
    ("gate", "ffn_gate_inp"),
    ("router", "ffn_gate_inp"),
    ("router.proj", "ffn_gate_inp"),
    ("experts.gate_proj", "ffn_gate_exps"),
    ("experts.up_proj", "ffn_up_exps"),
    ("experts.gate_up_proj", "ffn_gate_up_exps"),
    ("experts.down_proj", "ffn_down_exps"),
    ("fc1_latent_proj", "ffn_latent_down"),
    ("fc2_latent_proj", "ffn_latent_up"),
    ("shared_expert_gate", "ffn_gate_inp_shexp"),
    ("shared_expert.gate_proj", "ffn_gate_shexp"),
    ("shared_expert.up_proj", "ffn_up_shexp"),
    ("shared_expert.down_proj", "ffn_down_shexp"),
    ("shared_mlp.input_linear", "ffn_gate_shexp"),
    ("shared_mlp.output_linear", "ffn_down_shexp"),
    ("layer_scalar", "layer_output_scale"),
];

/// The tensors of an operator whose names in the file follow no rule.
const TENSORS: Table = &[
    ("A_log", "ssm_a"),
    ("D", "ssm_d"),
    ("dt_bias", "ssm_dt.bias"),
    ("e_score_correction_bias", "exp_probs_b.bias"),
    ("gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
];

/// The projections of Mixtral's experts, which have a tensor each in old files.
const SEPARATE: Table = &[("w1", "ffn_gate"), ("w2", "ffn_down"), ("w3", "ffn_up")];

/// Gives each tensor the names that it may have in a file. Architectures differ in their name for
/// `post_attention_layernorm`.
pub(super) fn translate(tensors: &mut Inventory, post_attention_layernorm: &str) -> Result<()> {
    for spec in &mut tensors.specs {
        let mut names: Vec<String> =
            spec.names.iter().filter_map(|name| tensor_name(name, post_attention_layernorm)).collect();
        ensure!(!names.is_empty(), "GGUF has no name for tensor {}", spec.names[0]);
        names.dedup();
        spec.names = names;
    }
    Ok(())
}

fn find(table: Table, name: &str) -> Option<&'static str> {
    table.iter().find(|(ours, _)| *ours == name).map(|(_, theirs)| *theirs)
}

/// Splits a tensor's name into its module and `weight` or `bias`.
fn module_and_kind(name: &str) -> (&str, &str) {
    match name.strip_suffix(".bias").or(name.strip_suffix("_bias")) {
        Some(module) => (module, "bias"),
        None => (name.trim_end_matches(".weight"), "weight"),
    }
}

fn tensor_name(name: &str, post_attention_layernorm: &str) -> Option<String> {
    let Some(in_layers) = name.strip_prefix("model.layers.") else {
        let (module, kind) = module_and_kind(name);
        return Some(format!("{}.{kind}", find(OUTER, module)?));
    };
    let (layer, name) = in_layers.split_once('.')?;
    let (module, kind) = module_and_kind(name);
    let norm = find(NORMS, module).or((module == "post_attention_layernorm").then_some(post_attention_layernorm));
    Some(format!("blk.{layer}.{}", norm.map(|norm| format!("{norm}.{kind}")).or_else(|| in_operator(name))?))
}

fn in_operator(name: &str) -> Option<String> {
    let name = OPERATORS.iter().find_map(|operator| name.strip_prefix(operator)).unwrap_or(name);
    let name = name.replace("shared_experts.", "shared_expert.");
    if let Some(whole) = find(TENSORS, &name) {
        return Some(whole.to_owned());
    }
    let (module, kind) = module_and_kind(&name);
    Some(match module.split('.').collect::<Vec<_>>()[..] {
        ["experts", expert, projection] => format!("{}.{expert}.{kind}", find(SEPARATE, projection)?),
        _ => format!("{}.{kind}", find(MODULES, module)?),
    })
}
