//! Checkpoints with vision and audio towers beside their language model.

use std::collections::BTreeMap;

use safetensors::SafeTensors;
use serde_json::json;

use crate::families::{assert_nlls, nlls};
use crate::fixtures;
use crate::scratch::{Scratch, files_under};

const MODELS: [&str; 3] = ["gemma4", "kimi_k25", "qwen3_5_moe"];

fn is_tower(name: &str) -> bool {
    ["vis", "audio", "projector"].iter().any(|part| name.contains(part))
}

/// The bytes of each tower's tensors.
pub fn towers_in(scratch: &Scratch, model: &str) -> BTreeMap<String, Vec<u8>> {
    let mut towers = BTreeMap::new();
    for (_, file) in files_under(&scratch.path(model))
        .iter()
        .filter(|(path, _)| path.extension().is_some_and(|kind| kind == "safetensors"))
    {
        let tensors = SafeTensors::deserialize(file).unwrap().tensors().into_iter();
        towers.extend(tensors.filter(|(name, _)| is_tower(name)).map(|(name, view)| (name, view.data().to_vec())));
    }
    assert!(!towers.is_empty(), "{model}");
    towers
}

/// Adds a model whose towers have a shard of their own, and returns them.
pub fn shard_by_tower(scratch: &Scratch, model: &str) -> BTreeMap<String, Vec<u8>> {
    scratch.add_model(model);
    let whole = scratch.bytes(&format!("{model}/model.safetensors"));
    std::fs::remove_file(scratch.path(model).join("model.safetensors")).unwrap();
    let (towers, text): (Vec<_>, _) =
        SafeTensors::deserialize(&whole).unwrap().tensors().into_iter().partition(|(name, _)| is_tower(name));
    let mut weight_map = BTreeMap::new();
    for (file, tensors) in [("towers.safetensors", towers), ("text.safetensors", text)] {
        weight_map.extend(tensors.iter().map(|(name, _)| (name.clone(), file)));
        scratch.write(&format!("{model}/{file}"), safetensors::serialize(tensors, None).unwrap());
    }
    scratch.write(&format!("{model}/model.safetensors.index.json"), json!({"weight_map": weight_map}).to_string());
    towers_in(scratch, model)
}

fn with_input() -> Scratch {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &[json!({"input_ids": fixtures::facts("families")["input_ids"]})]);
    scratch
}

#[test]
fn a_model_is_the_same_with_or_without_the_shards_of_its_towers() {
    let (scratch, expected) = (with_input(), fixtures::tensors("families"));
    for name in MODELS {
        shard_by_tower(&scratch, name);
        let identity = || {
            let printed = scratch.job(&format!("score --model {name} --input in.jsonl")).succeeds();
            assert!(printed.stderr.contains("towers are skipped"), "{}", printed.stderr);
            scratch.json("out/run.json")["model"].clone()
        };
        let with_towers = identity();
        std::fs::remove_file(scratch.path(name).join("towers.safetensors")).unwrap();
        assert_eq!(identity(), with_towers);
        assert_nlls(&nlls(&scratch, &format!("--model {name}")), &expected[name], name);
    }
}

#[test]
fn prune_keeps_the_towers_and_their_processor() {
    let scratch = with_input();
    for name in MODELS {
        scratch.add_model(name);
        scratch.write(&format!("{name}/preprocessor_config.json"), "{}");
        scratch.job(&format!("sweep --model {name} --input in.jsonl --proxies-only")).succeeds();
        scratch.kengine("prune out --keep 4 --by reap --out small --force").succeeds();
        assert_eq!(towers_in(&scratch, "small"), towers_in(&scratch, name));
        let [before, after] = [name, "small"].map(|folder| scratch.json(&format!("{folder}/config.json")));
        assert!(
            before["vision_config"] == after["vision_config"]
                && scratch.path("small/preprocessor_config.json").exists()
        );
    }
}

/// transformers saves this when it has loaded a multimodal checkpoint as a language model.
#[test]
fn a_flat_config_goes_with_the_multimodal_names() {
    let (scratch, expected) = (with_input(), fixtures::tensors("families"));
    for name in ["gemma4", "qwen3_5_moe"] {
        scratch.add_model(name);
        scratch.edit_json(&format!("{name}/config.json"), |config| *config = config["text_config"].take());
        assert_nlls(&nlls(&scratch, &format!("--model {name}")), &expected[name], name);
    }
}
