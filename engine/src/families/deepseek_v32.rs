//! DeepSeek-V3.2: DeepSeek-V3 with an indexer in every layer, which picks the positions to attend to.

use anyhow::{Context, Result, ensure};

use super::decoder::Decoder;
use super::deepseek_v3::{routing_rule, sparse_layers, with_latent_attention};
use crate::architecture::{Architecture, Heads, Indexer, Norm, Sparsity};
use crate::formats::{Config, Layout};
use crate::inventory::Role;
use crate::rope::Pairing;

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.allow_only_flag("rope_interleave", true)?;
    config.allow_only_flag("indexer_rope_interleave", false)?;
    let decoder = Decoder::new(config, layout, 1e-6)?;
    let (rule, is_sparse) = (routing_rule(config, 2.5, [8, 4])?, sparse_layers(&decoder, config, 3)?);
    with_latent_attention(decoder, config, &rule, &is_sparse, 163_840, |decoder, layer| {
        indexer(decoder, config, layer, Pairing::Halves)
    })
}

pub(super) fn indexer(decoder: &mut Decoder, config: &Config, layer: usize, pairing: Pairing) -> Result<Sparsity> {
    let (queries, size) = (config.size("index_n_heads")?, config.size("index_head_dim")?);
    ensure!(size >= config.size("qk_rope_head_dim")?, "index_head_dim is below qk_rope_head_dim");
    let query_rank = config.optional_size("q_lora_rank")?.context("the indexer needs q_lora_rank")?;
    let (hidden, tensors) = (decoder.hidden, &mut decoder.tensors);
    let name = |part: &str| format!("model.layers.{layer}.self_attn.indexer.{part}");
    Ok(Sparsity::Own(Indexer {
        q_proj: tensors.linear(&name("wq_b"), [queries * size, query_rank], false),
        k_proj: tensors.linear(&name("wk"), [size, hidden], false),
        k_norm: Norm {
            bias: Some(tensors.add(vec![name("k_norm.bias")], &[size], Role::Common)),
            ..tensors.norm([name("k_norm")], size, 1e-6)
        },
        head_weights: tensors.linear(&name("weights_proj"), [queries, hidden], false),
        // The model's own scale factors are positive and cannot change the ranking of positions, so they are left out.
        heads: Heads { queries, key_values: 1, size, value_size: size, values_in_keys: true, scale: 1.0 },
        top_k: config.optional_size("index_topk")?.unwrap_or(2048),
        pairing,
    }))
}
