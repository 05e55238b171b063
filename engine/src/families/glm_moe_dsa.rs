//! GLM-5: DeepSeek-V3 with an indexer that picks the positions to attend to, and whose picks later layers may share.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::decoder::Decoder;
use super::deepseek_v3::{feed_forward, latent_attention, rope, routing_rule};
use crate::architecture::{Architecture, Heads, Indexer, Norm, Sparsity};
use crate::formats::{Config, Layout};
use crate::inventory::Role;

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    for key in ["rope_interleave", "indexer_rope_interleave"] {
        ensure!(config.flag_or(key, true)?, "{key} is false, which kengine does not implement");
    }
    let mut decoder = Decoder::new(config, layout, 1e-5)?;
    decoder.skip_prediction_layers()?;
    let (rope, rule) = (rope(config)?, routing_rule(config, 2.5, [1, 1])?);
    let dense_layers = config.optional("first_k_dense_replace")?.unwrap_or(3);
    let is_sparse = decoder.either("mlp_layer_types", ["dense", "sparse"], |layer| layer >= dense_layers)?;
    let has_indexer = indexed_layers(&decoder, config)?;
    ensure!(has_indexer[0], "the first layer has no indexer, and none before it to share");

    let layer = |index: usize| {
        let sparsity =
            if has_indexer[index] { Sparsity::Own(indexer(&mut decoder, config, index)?) } else { Sparsity::Shared };
        let attention = latent_attention(&mut decoder, config, index, &rope, sparsity)?;
        let feed_forward = feed_forward(&mut decoder, config, index, is_sparse[index].then_some(&rule))?;
        Ok(decoder.layer(index, attention, feed_forward))
    };
    let layers = (0..config.layers()?).map(layer).collect::<Result<_>>()?;
    decoder.finish(layers, rope, 202_752)
}

/// Whether each layer has its own indexer. A config may say so in `indexer_types`, `index_topk_pattern` or
/// `index_topk_freq`, and the first of these that it has counts.
fn indexed_layers(decoder: &Decoder, config: &Config) -> Result<Vec<bool>> {
    const KINDS: [&str; 2] = ["shared", "full"];
    match config.value("index_topk_pattern").filter(|_| config.value("indexer_types").is_none()) {
        Some(Value::String(pattern)) => {
            if pattern.len() != decoder.layers || pattern.contains(|letter| !matches!(letter, 'F' | 'S')) {
                bail!("index_topk_pattern needs an F or an S for each of {} layers", decoder.layers);
            }
            Ok(pattern.chars().map(|letter| letter == 'F').collect())
        }
        Some(_) => decoder.either("index_topk_pattern", KINDS, |_| true),
        None => {
            let period = config.optional::<usize>("index_topk_freq")?.unwrap_or(1).max(1);
            let offset = config.optional("index_skip_topk_offset")?.unwrap_or(2);
            decoder.either("indexer_types", KINDS, |layer| (layer + 1).saturating_sub(offset).is_multiple_of(period))
        }
    }
}

fn indexer(decoder: &mut Decoder, config: &Config, layer: usize) -> Result<Indexer> {
    let (queries, size) = (config.size("index_n_heads")?, config.size("index_head_dim")?);
    ensure!(size >= config.size("qk_rope_head_dim")?, "index_head_dim is below qk_rope_head_dim");
    let query_rank = config.optional_size("q_lora_rank")?.context("the indexer needs q_lora_rank")?;
    let (hidden, tensors) = (decoder.hidden, &mut decoder.tensors);
    let name = |part: &str| format!("model.layers.{layer}.self_attn.indexer.{part}");
    Ok(Indexer {
        q_proj: tensors.linear(&name("wq_b"), [queries * size, query_rank], false),
        k_proj: tensors.linear(&name("wk"), [size, hidden], false),
        k_norm: Norm {
            bias: Some(tensors.add(vec![name("k_norm.bias")], &[size], Role::Common)),
            ..tensors.norm([name("k_norm")], size, 1e-6)
        },
        head_weights: tensors.linear(&name("weights_proj"), [queries, hidden], false),
        // The model's own scale factors are positive and cannot change the ranking of positions, so they are left out.
        heads: Heads { queries, key_values: 1, size, value_size: size, scale: 1.0 },
        top_k: config.optional_size("index_topk")?.unwrap_or(2048),
    })
}
