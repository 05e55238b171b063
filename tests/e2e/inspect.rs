//! `model inspect`.

use serde_json::json;

use crate::fixtures::{self, list};
use crate::scratch::Scratch;

#[test]
fn it_gives_the_shapes_and_the_sizes_of_the_file() {
    let scratch = Scratch::new();
    let bytes = scratch.bytes("tiny/model.safetensors");
    let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
    let size = |part: &str| {
        tensors.iter().filter(|(name, _)| name.contains(part)).map(|(_, view)| view.data().len()).sum::<usize>()
    };
    let found = scratch.kengine("model inspect tiny").summary();
    for (field, expected) in [
        ("supported", json!(true)),
        ("expert_layers", json!([0, 1, 2])),
        ("experts", json!(7)),
        ("expert_size", json!(21)),
        ("shared_expert_size", json!(null)),
        ("weights_bytes", json!(size(""))),
        ("parameters", json!(size("") / 2)),
        ("expert_bytes", json!(size("put_linear"))),
    ] {
        assert_eq!(found[field], expected, "{field}");
    }
    let embedding = json!({"name": "model.embed_tokens.weight", "shape": [301, 36], "format": "BF16", "count": 1});
    assert!(list(&found["tensors"]).contains(&embedding));
    assert!(scratch.kengine("model inspect --model tiny").succeeds().stdout.contains("top 3 of 7, 21 wide"));
}

#[test]
fn it_knows_every_family_and_its_stages() {
    let scratch = Scratch::new();
    for name in fixtures::facts("families")["models"].as_object().unwrap().keys() {
        scratch.add_model(name);
        let found = scratch.kengine(&format!("model inspect {name}")).summary();
        assert_eq!(found["family"], name.split('-').next().unwrap());
        assert_eq!(list(&found["stages"]).contains(&json!("attn_post")), name.starts_with("kolibri1"));
    }
}

#[test]
fn a_model_that_cannot_run_fails_the_gate_and_one_that_is_not_there_is_an_error() {
    let scratch = Scratch::new();
    scratch.edit_json("tiny/config.json", |config| config["model_type"] = json!("bert"));
    assert!(scratch.kengine("model inspect tiny").exits_with(1).stdout.contains("is not supported"));
    assert!(scratch.kengine("model inspect tiny --json").exits_with(1).stdout.contains("\\\"bert\\\""));
    scratch.kengine("model inspect absent").fails(&["absent"]);
}
