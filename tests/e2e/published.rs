//! The models as they are published: their keys, their tensors' names and their sizes, without their weights.

use std::fs::File;
use std::io::Write;

use serde_json::{Map, Value as Json, json};

use crate::families::{assert_nlls, nlls};
use crate::fixtures::{self, assert_near, index, list, number};
use crate::scratch::Scratch;

fn count(shape: &Json) -> usize {
    list(shape).iter().map(index).product()
}

/// Starts a model's safetensors file with the header for these names, types and shapes, and sizes it for all of them.
fn create_weights(scratch: &Scratch, tensors: impl Iterator<Item = (String, Json, Json)>) -> File {
    let (mut header, mut end) = (Map::new(), 0);
    for (name, dtype, shape) in tensors {
        let bits = serde_json::from_value::<safetensors::Dtype>(dtype.clone()).unwrap().bitsize();
        let start = end;
        end += count(&shape) * bits / 8;
        header.insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}));
    }
    let (header, mut file) =
        (json!(header).to_string(), File::create(scratch.path("model/model.safetensors")).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    file
}

/// The files are sparse, so all weights are 0 and every token is as likely as any other.
#[test]
fn each_model_runs_at_full_width_under_its_published_names() {
    let facts = fixtures::facts("published");
    assert_eq!(facts["models"].as_object().unwrap().len(), 18);
    for (name, model) in facts["models"].as_object().unwrap() {
        let (scratch, config) = (Scratch::new(), &model["config"]);
        scratch.write("model/config.json", config.to_string().replace(r#"{"__float__":"Infinity"}"#, "Infinity"));
        if let Some(settings) = model.get("hf_quant_config") {
            scratch.write("model/hf_quant_config.json", settings.to_string());
        }
        assert_eq!(scratch.kengine("model inspect model").summary()["experts"], model["experts"], "{name}");

        let tensors = model["tensors"].as_object().unwrap().iter().flat_map(|(name, entry)| {
            let copies = if name.contains("{expert}") { index(&model["experts"]) } else { 1 };
            (0..copies)
                .map(|expert| (name.replace("{expert}", &expert.to_string()), entry[0].clone(), entry[1].clone()))
        });
        create_weights(&scratch, tensors);
        scratch.write_lines("in.jsonl", &[json!({"input_ids": [5, 6]})]);
        let vocabulary = number(&config.get("text_config").unwrap_or(config)["vocab_size"]);
        assert_near(nlls(&scratch, "--model model")[0], vocabulary.ln(), 1e-6, name);
    }
}

/// Draws a tensor by the oracle's formula: SplitMix64, seeded with the FNV-1a hash of the name.
fn draw(name: &str, tensor: &Json) -> Vec<u8> {
    let seed = name
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    let value = |step: u64| {
        let mut bits = seed.wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        let uniform = ((bits ^ bits >> 31) >> 40) as f32 / (1 << 23) as f32 - 1.0;
        number(&tensor["centre"]) as f32 + number(&tensor["spread"]) as f32 * uniform
    };
    (1..=count(&tensor["shape"]) as u64).map(value).flat_map(f32::to_le_bytes).collect()
}

#[test]
fn each_family_matches_transformers_at_its_published_head_sizes() {
    let (scratch, facts, expected) = (Scratch::new(), fixtures::facts("head_sizes"), fixtures::tensors("head_sizes"));
    scratch.write_lines("in.jsonl", &[json!({"input_ids": facts["input_ids"]})]);
    assert_eq!(facts["models"].as_object().unwrap().len(), 12);
    for (name, model) in facts["models"].as_object().unwrap() {
        scratch.write("model/config.json", model["config"].to_string());
        let tensors = model["tensors"].as_object().unwrap();
        let mut file = create_weights(
            &scratch,
            tensors.iter().map(|(name, tensor)| (name.clone(), json!("F32"), tensor["shape"].clone())),
        );
        tensors.iter().for_each(|(name, tensor)| file.write_all(&draw(name, tensor)).unwrap());
        let prefilled = nlls(&scratch, "--model model");
        assert_nlls(&prefilled, &expected[name], name);
        assert!(nlls(&scratch, "--model model --batch-tokens 1") == prefilled, "{name}");
    }
}
