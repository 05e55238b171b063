//! A small model with seeded random weights, on which a probe can be tried with no download.

use std::path::Path;

use anyhow::Result;
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value as Json, json};

use super::Description;
use crate::formats::{CONFIG_FILE, SINGLE_FILE};

const VOCABULARY: usize = 256;

/// Writes the sample model. It has as many layers and experts as the default model, so that a probe's options fit, and
/// is of the family with the most stages.
pub fn write_sample(folder: &Path) -> Result<()> {
    let config = json!({
        "model_type": "kolibri1",
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 24,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "norm_topk_prob": true,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    });
    let words: Map<String, Json> = (0..VOCABULARY).map(|id| (format!("w{id}"), id.into())).collect();
    let tokenizer = json!({"version": "1.0", "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"}});
    std::fs::write(folder.join(CONFIG_FILE), config.to_string())?;
    std::fs::write(folder.join("tokenizer.json"), tokenizer.to_string())?;

    let (specs, mut random) =
        (Description::of_folder(folder)?.architecture.tensors.specs, ChaCha8Rng::seed_from_u64(0));
    let mut draw = |name: &str, shape: &[usize]| -> Vec<u8> {
        let (centre, spread) =
            if name.contains("norm") { (1.0, 1.0) } else { (0.0, 4.0 / (shape[shape.len() - 1] as f32).sqrt()) };
        let value = |_| centre + spread * (random.next_u32() as f32 / u32::MAX as f32 - 0.5);
        (0..shape.iter().product::<usize>()).map(value).flat_map(f32::to_le_bytes).collect()
    };
    let bytes: Vec<Vec<u8>> = specs.iter().map(|spec| draw(&spec.names[0], &spec.shape)).collect();
    let views = specs
        .iter()
        .zip(&bytes)
        .map(|(spec, bytes)| Ok((&spec.names[0], TensorView::new(Dtype::F32, spec.shape.clone(), bytes)?)));
    Ok(std::fs::write(folder.join(SINGLE_FILE), safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?)?)
}
