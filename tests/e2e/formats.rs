//! The weights of compressed-tensors and of Model Optimizer, against the values that their own libraries give.

use serde_json::json;

use crate::corpus::spell;
use crate::families::{ablation, assert_nlls, nlls};
use crate::fixtures::{self, list};
use crate::scratch::Scratch;

also_on_gpu!(each_format_is_read_as_the_values_that_it_stands_for);

/// With the oracle's tokens in `in.jsonl`, and each checkpoint's name.
fn models() -> (Scratch, Vec<String>) {
    let (scratch, facts) = (Scratch::new(), fixtures::facts("formats"));
    scratch.write_lines("in.jsonl", &[json!({"input_ids": facts["input_ids"]})]);
    let names: Vec<String> = facts["models"].as_object().unwrap().keys().cloned().collect();
    assert_eq!(names.len(), 8);
    names.iter().for_each(|name| scratch.add_model(name));
    (scratch, names)
}

#[test]
fn each_format_is_read_as_the_values_that_it_stands_for() {
    let ((scratch, names), expected) = (models(), fixtures::tensors("formats"));
    for name in names {
        for batch in [512, 1] {
            assert_nlls(&nlls(&scratch, &format!("--model {name} --batch-tokens {batch}")), &expected[&name], &name);
        }
    }
}

#[test]
fn no_bit_depends_on_how_a_row_is_unpacked() {
    let ((scratch, names), facts) = (models(), fixtures::facts("formats"));
    for name in names {
        let plain = nlls(&scratch, &format!("--model {name}"));
        for flags in ["--batch-tokens 1", "--batch-tokens 2 --kernel portable"] {
            assert!(nlls(&scratch, &format!("--model {name} {flags}")) == plain, "{name} {flags}");
        }
        let tensors = scratch.kengine(&format!("model inspect {name}")).summary()["tensors"].clone();
        assert!(list(&tensors).iter().any(|group| group["format"] == facts["models"][&name]["format"]), "{name}");
    }
}

#[test]
fn a_pruned_checkpoint_keeps_its_scales_and_scores_as_its_mask() {
    let (scratch, names) = models();
    for name in names {
        scratch
            .kengine(&format!("sweep --model {name} --input in.jsonl --method gradient --out map --force"))
            .succeeds();
        let keep = if name.starts_with("glm4_moe") && scratch.json(&format!("{name}/config.json"))["n_group"] == 3 {
            9
        } else {
            4
        };
        let removed =
            spell(&scratch.kengine(&format!("prune map --keep {keep} --out small --force")).summary()["removed"]);
        let masked = nlls(&scratch, &format!("--model {name} {}", ablation("mask", &removed)));
        assert_eq!(nlls(&scratch, "--model small"), masked, "{name}");
    }
}

#[test]
fn settings_that_change_what_the_codes_mean_are_refused() {
    let (scratch, _) = models();
    for (name, key, value, cause) in [
        ("int4", "num_bits", json!(3), "int of 3 bits"),
        ("int4", "actorder", json!("group"), "actorder"),
        ("int4", "group_size", json!(16), "weight_scale in model.safetensors is"),
        ("int4", "symmetric", json!(false), "weight_zero_point is missing"),
        ("nvfp4", "group_size", json!(32), "group_size is 32"),
        ("fp8-block", "block_structure", json!([3, 3]), "block_structure implies"),
        ("fp8-tensor", "strategy", json!("group"), "strategy"),
        ("fp8-tensor", "symmetric", json!(false), "symmetric"),
        ("int4", "/transform_config", json!({"config_groups": {"u": {"type": "hadamard"}}}), "transform_config"),
        ("int4", "/sparsity_config", json!({"format": "sparse-24-bitmask"}), "sparsity_config"),
        ("modelopt-fp8", "/quant_algo", json!("INT4_AWQ"), "INT4_AWQ"),
    ] {
        let name = format!("qwen3_moe-{name}");
        scratch.add_model(&name);
        scratch.edit_json(&format!("{name}/config.json"), |config| match key.strip_prefix('/') {
            Some(key) => config["quantization_config"][key] = value,
            None => config["quantization_config"]["config_groups"]["group_0"]["weights"][key] = value,
        });
        scratch.job(&format!("score --model {name} --input in.jsonl")).fails(&[cause]);
    }
    std::fs::remove_file(scratch.path("qwen3_moe-modelopt-nvfp4/hf_quant_config.json")).unwrap();
    scratch.job("score --model qwen3_moe-modelopt-nvfp4 --input in.jsonl").fails(&["is U8", "how it is quantised"]);
}
