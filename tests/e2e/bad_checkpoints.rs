use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use crate::scratch::Scratch;

also_on_gpu!(a_wrong_tensor_is_named,);

const WEIGHTS: &str = "tiny/model.safetensors";
const NORM: &str = "model.layers.1.input_layernorm.weight";

/// Replaces the tensor `name` by `length` copies of two bytes, or removes it.
fn put_tensor(scratch: &Scratch, name: &str, tensor: Option<(Dtype, usize, u16)>) {
    scratch.add_model("tiny");
    let (bytes, data) =
        (scratch.bytes(WEIGHTS), tensor.map_or(Vec::new(), |(_, length, bits)| bits.to_le_bytes().repeat(length)));
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.retain(|(other, _)| other != name);
    tensors.extend(
        tensor.map(|(dtype, length, _)| (name.to_owned(), TensorView::new(dtype, vec![length], &data).unwrap())),
    );
    scratch.write(WEIGHTS, safetensors::serialize(tensors, None).unwrap());
}

#[test]
fn a_wrong_tensor_is_named() {
    let scratch = Scratch::new();
    for (name, tensor, cause) in [
        (NORM, None, "is missing"),
        (NORM, Some((Dtype::BF16, 35, 0)), "has the shape [35], but config.json implies [36]"),
        (NORM, Some((Dtype::I16, 36, 0)), "is I16"),
        ("model.layers.1.self_attn.q_norm.weight", Some((Dtype::BF16, 36, 0)), "is unused"),
    ] {
        put_tensor(&scratch, name, tensor);
        scratch.job("run --prompt a").fails(&[name, cause]);
    }
    put_tensor(&scratch, NORM, Some((Dtype::BF16, 36, 0x7fc0)));
    scratch.job("run --prompt a").fails(&["layer 1", "NaN"]);
    // The squares in the norm overflow, and must not leave a plausible row of zeros.
    scratch.add_model("tiny");
    scratch.edit_json("tiny/config.json", |config| config["embedding_multiplier"] = json!(1e30));
    scratch.job("run --prompt a").fails(&["layer 0", "NaN"]);
}

#[test]
fn a_setting_that_we_do_not_implement_is_named() {
    let scratch = Scratch::new();
    for (key, value, cause) in [
        ("model_type", json!("bert"), "\"bert\" is not a family"),
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("rope_scaling", json!({"type": "dynamic", "factor": 4.0}), "\"dynamic\""),
        ("rope_parameters", json!({"rope_type": "default", "factor": 4.0}), "factor is set"),
        ("quantization_config", json!({"quant_method": "awq"}), "quantization_config"),
        ("num_experts_per_tok", json!(8), "only 7 experts"),
        ("num_key_value_heads", json!(4), "no multiple"),
        ("hidden_size", json!(0), "hidden_size is 0"),
        ("vocab_size", json!("many"), "vocab_size"),
        ("num_hidden_layers", json!(1_000_000), "the limits are"),
    ] {
        scratch.add_model("tiny");
        scratch.edit_json("tiny/config.json", |config| config[key] = value);
        scratch.job("run --prompt a").fails(&["config.json", cause]);
    }
}

#[test]
fn a_damaged_file_is_named() {
    let scratch = Scratch::new();
    let whole = scratch.bytes(WEIGHTS);
    for length in [0, 5, 100, whole.len() - 1] {
        scratch.write(WEIGHTS, &whole[..length]);
        scratch.job("run --prompt a").fails(&["model.safetensors", "truncated"]);
    }
    scratch.write(WEIGHTS, "version https://git-lfs.github.com/spec/v1\n");
    scratch.job("run --prompt a").fails(&["model.safetensors", "git lfs pull"]);
    for file in ["config.json", "tokenizer.json", "generation_config.json", "chat_template.jinja"] {
        scratch.add_model("tiny");
        scratch.write(&format!("tiny/{file}"), "{% for");
        scratch.job("run --prompt a --chat").fails(&[file]);
    }

    scratch.add_model("tiny-f16-shards");
    let shard =
        scratch.json("tiny-f16-shards/model.safetensors.index.json")["weight_map"][NORM].as_str().unwrap().to_owned();
    std::fs::remove_file(scratch.path("tiny-f16-shards").join(&shard)).unwrap();
    scratch.job("run --model tiny-f16-shards").fails(&[&shard]);
}

/// Seeded damage to the header either is harmless or gets an error, but never a crash.
#[test]
fn no_damage_to_a_header_crashes() {
    let scratch = Scratch::new();
    let whole = scratch.bytes(WEIGHTS);
    let header = 8 + usize::from(u16::from_le_bytes([whole[0], whole[1]]));
    for round in 0..60 {
        let mut damaged = whole.clone();
        damaged[round * round * 7919 % header] = b"09-,\"\xff"[round % 6];
        scratch.write(WEIGHTS, damaged);
        let output = scratch.job("run --prompt a --max-tokens 1").0.output().unwrap();
        assert!(matches!(output.status.code(), Some(0 | 2)), "round {round}: {output:?}");
    }
}

#[test]
fn a_tied_table_may_be_stored_as_the_head_and_a_config_may_hold_infinity() {
    let scratch = Scratch::new();
    let nll = |model: &str| scratch.job(&format!("score --model {model} --input in.jsonl")).summary()["nll"].take();
    scratch.add_model("olmoe");
    scratch.write_lines("in.jsonl", &[json!({"input_ids": [1, 5, 9, 2]})]);
    let expected = nll("tiny");
    let (mut weights, old) = (scratch.bytes("tiny/model.safetensors"), b"\"model.embed_tokens.weight\"");
    let at = weights.windows(old.len()).position(|window| window == old).unwrap();
    weights[at..at + old.len()].copy_from_slice(format!("{:1$}", "\"lm_head.weight\"", old.len()).as_bytes());
    scratch.write("tiny/model.safetensors", weights);
    assert_eq!(nll("tiny"), expected);

    let set = |key: &str, value: &str| {
        scratch.edit_json("olmoe/config.json", |config| config[key] = "VALUE".into());
        scratch.write("olmoe/config.json", scratch.text("olmoe/config.json").replace("\"VALUE\"", value));
    };
    let config = scratch.text("olmoe/config.json");
    set("clip_qkv", "null");
    let unclipped = nll("olmoe");
    set("clip_qkv", "Infinity, \"time_step_limit\": [0.0, Infinity]");
    assert_eq!(nll("olmoe"), unclipped);
    scratch.write("olmoe/config.json", config);
    set("rms_norm_eps", "Infinity");
    scratch.job("score --model olmoe --input in.jsonl").fails(&["rms_norm_eps is Infinity"]);
}
