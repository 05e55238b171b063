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
        assert_eq!(
            list(&found["stages"]).contains(&json!("attn_post")),
            name.starts_with("kolibri1") || name.starts_with("gemma4")
        );
    }
}

#[test]
fn a_config_alone_is_enough_but_some_of_the_weights_are_not() {
    let scratch = Scratch::new();
    for name in ["tiny", "gemma4", "nemotron_h-latent", "qwen3_5_moe", "kimi_k25"] {
        scratch.add_model(name);
        let whole = scratch.kengine(&format!("model inspect {name}")).summary();
        scratch.write("bare/config.json", scratch.bytes(&format!("{name}/config.json")));
        let bare = scratch.kengine("model inspect bare").summary();
        for field in ["supported", "family", "parameters", "active_parameters", "stages", "recurrence"] {
            assert_eq!(bare[field], whole[field], "{name} {field}");
        }
        assert!(bare["tensors"].is_null());
    }
    assert!(scratch.kengine("model inspect bare").succeeds().stdout.contains("have not been checked"));
    scratch.add_model("tiny-f16-shards");
    let shard = scratch.json("tiny-f16-shards/model.safetensors.index.json")["weight_map"]["lm_head.weight"].clone();
    std::fs::remove_file(scratch.path("tiny-f16-shards").join(shard.as_str().unwrap())).unwrap();
    assert!(scratch.kengine("model inspect tiny-f16-shards").exits_with(1).stdout.contains(shard.as_str().unwrap()));
}

#[test]
fn a_family_that_is_lacking_gets_the_nearest_one_named() {
    let scratch = Scratch::new();
    for (like, model_type, nearest) in [
        ("qwen3_moe", "qwen4_moe", "qwen3_moe"),
        ("qwen3_moe", "acme", "qwen3_moe"),
        ("qwen3_next", "qwen3_next2", "qwen3_next"),
        ("deepseek_v32", "deepseek_v4", "deepseek_v32"),
        ("glm_moe_dsa", "glm_moe_next", "glm_moe_dsa"),
        ("nemotron_h", "acme", "nemotron_h"),
        ("gemma4_text", "gemma5_text", "gemma4"),
        ("tiny", "granitemoeshared", "granitemoe"),
        ("llama", "mistral", "llama"),
    ] {
        scratch.add_model(like);
        scratch.edit_json(&format!("{like}/config.json"), |config| config["model_type"] = json!(model_type));
        let printed = scratch.kengine(&format!("model inspect {like}")).exits_with(1).stdout;
        assert!(printed.contains(&format!("The nearest that it runs is {nearest}.")), "{printed}");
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
