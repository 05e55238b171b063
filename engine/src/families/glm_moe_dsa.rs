//! GLM-5: DeepSeek-V3.2 with an indexer that pairs neighbours for RoPE, and whose picks later layers may share.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::decoder::Decoder;
use super::deepseek_v3::{routing_rule, sparse_layers, with_latent_attention};
use super::deepseek_v32::indexer;
use crate::architecture::{Architecture, Sparsity};
use crate::formats::{Config, Layout};
use crate::rope::Pairing;

pub(super) fn describe(config: &Config, layout: Layout) -> Result<Architecture> {
    config.allow_only_flag("rope_interleave", true)?;
    config.allow_only_flag("indexer_rope_interleave", true)?;
    let decoder = Decoder::new(config, layout, 1e-5)?;
    let (rule, is_sparse) = (routing_rule(config, 2.5, [1, 1])?, sparse_layers(&decoder, config, 3)?);
    let has_indexer = indexed_layers(&decoder, config)?;
    ensure!(has_indexer[0], "the first layer has no indexer, and none before it to share");
    with_latent_attention(decoder, config, &rule, &is_sparse, 202_752, |decoder, layer| {
        if has_indexer[layer] { indexer(decoder, config, layer, Pairing::Neighbours) } else { Ok(Sparsity::Shared) }
    })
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
        Some(_) => decoder.is_second_kind("index_topk_pattern", KINDS, |_| true),
        None => {
            let period = config.optional::<usize>("index_topk_freq")?.unwrap_or(1).max(1);
            let offset = config.optional("index_skip_topk_offset")?.unwrap_or(2);
            decoder.is_second_kind("indexer_types", KINDS, |layer| {
                (layer + 1).saturating_sub(offset).is_multiple_of(period)
            })
        }
    }
}
