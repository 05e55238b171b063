//! Every family, layout and format on a tiny checkpoint, and Llama on a real one.

use serde_json::{Value as Json, json};

use crate::corpus::{cell, spell};
use crate::fixtures::{self, Rows, assert_near, assert_rows_near, number};
use crate::scratch::{SAVE_LOGITS, Scratch};

also_on_gpu!(prefill_decode_and_stages_match_transformers,);

const NLL_TOLERANCE: f64 = 1e-4;
pub const MODES: [(&str, &str); 4] =
    [("zero", "1:2,2:0,2:3"), ("route-around", "1:2,2:0,2:3"), ("swap", "1:2:0,2:0:5,2:3:5"), ("mask", "1:2,2:0,2:3")];

/// With the oracle's tokens in `in.jsonl`, and each checkpoint's name and facts.
fn models() -> (Scratch, Vec<(String, Json)>) {
    let (scratch, facts) = (Scratch::new(), fixtures::facts("families"));
    scratch.write_lines("in.jsonl", &[json!({"input_ids": facts["input_ids"]})]);
    let models: Vec<_> = facts["models"].as_object().unwrap().clone().into_iter().collect();
    assert_eq!(models.len(), 30);
    models.iter().for_each(|(name, _)| scratch.add_model(name));
    (scratch, models)
}

fn moe_models() -> (Scratch, Vec<(String, Json)>) {
    let (scratch, mut models) = models();
    models.retain(|(name, _)| name != "llama");
    (scratch, models)
}

pub fn nlls(scratch: &Scratch, flags: &str) -> Vec<f64> {
    scratch.job(&format!("score --input in.jsonl {flags}")).succeeds();
    scratch.table("tokens").iter().map(|row| number(&row["nll"])).collect()
}

#[track_caller]
pub fn assert_nlls(got: &[f64], expected: &Rows, case: &str) {
    assert_eq!(got.len(), expected[0].len(), "{case}");
    got.iter().zip(&expected[0]).for_each(|(&got, &expected)| assert_near(got, expected.into(), NLL_TOLERANCE, case));
}

pub fn ablation(mode: &str, cells: &str) -> String {
    format!("--probe ablate --set ablate.mode={mode} --set ablate.cells={cells}")
}

#[test]
fn prefill_decode_and_stages_match_transformers() {
    let ((scratch, models), expected) = (models(), fixtures::tensors("families"));
    for (name, facts) in models {
        for batch in [512, 1, 37] {
            assert_nlls(&nlls(&scratch, &format!("--model {name} --batch-tokens {batch}")), &expected[&name], &name);
        }
        let probes = format!("--probe stage-dump --set stage-dump.whole=true --probe route-dump {SAVE_LOGITS}");
        scratch.job(&format!("run --model {name} --input in.jsonl --max-tokens 4 --ignore-eos {probes}")).succeeds();
        assert_eq!(scratch.table("generations")[0]["generated_ids"], facts["generated_ids"], "{name}");
        assert_rows_near(&scratch.logits(0), &expected[&format!("{name} decode")], &name);

        let saved = fixtures::read_tensors(&scratch.path("out/stage-dump/pass-0.safetensors"));
        for stage in ["attn_in", "attn_out", "attn_post", "moe_in", "moe_shared", "moe_out", "moe_post", "resid_out"] {
            let (got, case) = (saved.get(&format!("layers.1.{stage}")), format!("{name} {stage}"));
            match expected.get(&case) {
                Some(expected) => assert_rows_near(&got.unwrap()[..5], expected, &case),
                None => assert!(got.is_none(), "{case}"),
            }
        }
    }
}

#[test]
fn each_mode_matches_transformers() {
    let ((scratch, models), expected) = (moe_models(), fixtures::tensors("families"));
    for (name, (mode, cells)) in models.iter().flat_map(|(name, _)| MODES.map(|mode| (name, mode))) {
        let case = format!("{name} {mode}");
        assert_nlls(&nlls(&scratch, &format!("--model {name} {}", ablation(mode, cells))), &expected[&case], &case);
    }
}

#[test]
fn a_sweep_at_token_scope_matches_transformers() {
    let (scratch, models) = moe_models();
    for (name, facts) in models {
        let cell = format!("--layers 1 --experts {}", facts["token_scope_expert"]);
        scratch.job(&format!("sweep --model {name} --input in.jsonl --mode mask --scope token {cell}")).succeeds();
        let row = &scratch.table("cells")[0];
        assert_near(number(&row["kl"]), number(&facts["token_scope_kl"]), 2e-6, &name);
        // A softmax that is not renormalised, or a contest of groups, reaches tokens that did not choose the expert.

        assert!(facts["reaches_others"] == true || row["changed"] == row["routed"], "{name}");
        assert!(name != "olmoe" || row["changed"] == 89);
    }
}

#[test]
fn a_sweep_has_the_bits_of_plain_runs() {
    let (scratch, models) = moe_models();
    for (name, (mode, _)) in models.iter().flat_map(|(name, _)| MODES.map(|mode| (name, mode))) {
        scratch
            .job(&format!("sweep --model {name} --input in.jsonl --mode {mode} --experts 1,4 --batch-tokens 50"))
            .succeeds();
        for row in scratch.table("cells") {
            let cells = cell(&row) + &row["replacement"].as_u64().map_or(String::new(), |id| format!(":{id}"));
            let plain =
                scratch.job(&format!("score --model {name} --input in.jsonl {}", ablation(mode, &cells))).summary();
            for figure in ["delta_nll", "kl"] {
                // An unobserved cell changed nothing.
                assert_eq!(row[figure].as_f64().unwrap_or(0.0), number(&plain[figure]), "{name} {mode} {cells}");
            }
        }
    }
}

#[test]
fn no_bit_depends_on_batches_threads_or_the_kernel() {
    let (scratch, models) = models();
    for (name, precision) in models.iter().flat_map(|(name, _)| [(name, "f32"), (name, "bf16")]) {
        let bits = |flags: &str| nlls(&scratch, &format!("--model {name} --precision {precision} {flags}"));
        let plain = bits("");
        assert!(
            bits("--batch-tokens 1") == plain && bits("--batch-tokens 29 --threads 3") == plain,
            "{name} {precision}"
        );
        assert!(precision == "bf16" || bits("--kernel portable") == plain, "{name}");
    }
}

#[test]
fn a_pruned_checkpoint_scores_as_its_mask() {
    let (scratch, models) = moe_models();
    for (name, facts) in models {
        scratch.kengine(&format!("sweep --model {name} --input in.jsonl --proxies-only --out map --force")).succeeds();
        let prune = |flags: &str| scratch.kengine(&format!("prune map --out small --force {flags}"));
        if name == "glm4_moe" {
            prune("--keep 8 --by reap").fails(&["compete in 3 groups"]);
            prune("--remove 1:0,1:1,1:4,2:0,2:4,2:8").fails(&["each group must keep as many"]);
            prune("--keep 3 --by reap").fails(&["would not be valid", "groups"]);
        }
        let removed = spell(
            &prune(&format!("--by reap --keep {}", if facts["groups"] == 3 { 9 } else { 4 })).summary()["removed"],
        );
        assert_eq!(
            nlls(&scratch, "--model small"),
            nlls(&scratch, &format!("--model {name} {}", ablation("mask", &removed))),
            "{name}"
        );
    }
}

#[test]
fn the_indexed_layers_may_be_given_in_three_ways() {
    let ((scratch, _), expected) = (models(), fixtures::tensors("families"));
    for (key, value) in [("index_topk_pattern", json!("FFS")), ("index_topk_freq", json!(4))] {
        scratch.edit_json("glm_moe_dsa/config.json", |config| {
            (config["indexer_types"], config["index_topk_pattern"]) = (Json::Null, Json::Null);
            config[key] = value;
        });
        assert_nlls(&nlls(&scratch, "--model glm_moe_dsa"), &expected["glm_moe_dsa"], key);
    }
}

#[test]
fn what_transformers_assumes_or_ignores_changes_nothing() {
    let ((scratch, _), expected) = (models(), fixtures::tensors("families"));
    scratch.edit_json("qwen3_5_moe/config.json", |config| {
        let text = config["text_config"].as_object_mut().unwrap();
        assert_eq!(text.remove("linear_conv_kernel_dim"), Some(json!(4)));
        text.insert("mlp_only_layers".into(), json!([0]));
    });
    assert_nlls(&nlls(&scratch, "--model qwen3_5_moe"), &expected["qwen3_5_moe"], "defaults");
}

#[test]
fn kimi_loads_under_the_names_that_transformers_saves() {
    let ((scratch, _), file) = (models(), "kimi_k25/model.safetensors");
    scratch.add_model("kimi_k25");
    let (published, mut bytes) = (nlls(&scratch, "--model kimi_k25"), scratch.bytes(file));
    let header = 8..8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let renamed = str::from_utf8(&bytes[header.clone()]).unwrap().replace("model.layers.", "model.blocks.");
    assert!(renamed.contains("language_model.model.blocks.0."));
    bytes[header].copy_from_slice(renamed.as_bytes());
    scratch.write(file, bytes);
    assert_eq!(nlls(&scratch, "--model kimi_k25"), published);
}

#[test]
fn what_a_family_cannot_mean_is_refused() {
    let (scratch, _) = models();
    for (name, pointer, value, cause) in [
        ("llama", "/rope_parameters/rope_type", json!("longrope"), "\"longrope\""),
        ("llama", "/rope_parameters/low_freq_factor", json!(9), "low_freq_factor"),
        ("qwen3_moe", "/rope_parameters/factor", json!(-1), "factor is -1"),
        ("kolibri1-fp8", "/layer_types/0", json!("linear_attention"), "linear_attention"),
        ("kolibri1-fp8", "/sliding_window", Json::Null, "sliding_window is null"),
        ("kolibri1-fp8", "/quantization_config/weight_block_size", json!([4, 4]), "weight_block_size implies"),
        ("kolibri1-fp8", "/quantization_config/activation_scheme", json!("static"), "activation_scheme"),
        ("kolibri1-fp8", "/quantization_config", Json::Null, "is F8_E4M3"),
        ("glm_moe_dsa", "/indexer_types/0", json!("shared"), "the first layer has no indexer"),
        ("gpt_oss-mxfp4", "/intermediate_size", json!(96), "implies U8"),
        ("glm4_moe", "/n_group", json!(5), "equal groups"),
        ("glm4_moe", "/use_qk_norm", json!(false), "k_norm.weight in model.safetensors is unused"),
        ("deepseek_v2", "/norm_topk_prob", json!(true), "norm_topk_prob is true"),
        ("deepseek_v2", "/topk_method", json!("noaux_tc"), "topk_method"),
        ("gemma4", "/text_config/hidden_size_per_layer_input", json!(8), "hidden_size_per_layer_input"),
        ("gemma4_text", "/num_kv_shared_layers", json!(1), "num_kv_shared_layers"),
        ("gemma4_text", "/use_bidirectional_attention", json!("all"), "use_bidirectional_attention"),
        ("gemma4_text", "/final_logit_softcapping", json!(0), "final_logit_softcapping"),
        ("granitemoehybrid", "/layer_types/0", json!("conv"), "\"conv\""),
        ("granitemoehybrid", "/mamba_d_conv", json!(17), "the limit is 16"),
        ("nemotron_h", "/hybrid_override_pattern", json!("MEX"), "\"X\""),
        ("nemotron_h", "/hybrid_override_pattern", json!(""), "is 0"),
        ("nemotron_h-latent", "/time_step_limit", json!([2, 1]), "lower bound above"),
        ("qwen3_next", "/linear_num_key_heads", json!(1000), "no multiple of linear_num_key_heads"),
        ("qwen3_next", "/linear_key_head_dim", json!(1 << 24), "past the limit"),
        ("qwen2_moe", "/mlp_only_layers", json!([]), "model.layers.0.mlp.gate.weight is missing"),
    ] {
        scratch.add_model(name);
        scratch.edit_json(&format!("{name}/config.json"), |config| *config.pointer_mut(pointer).unwrap() = value);
        scratch.job(&format!("score --model {name} --input in.jsonl")).fails(&[cause]);
    }
    scratch.add_model("llama");
    scratch.job("sweep --model llama --input in.jsonl").fails(&["the model has no experts"]);
    scratch.job(&format!("score --model llama --input in.jsonl {}", ablation("zero", "0:0"))).fails(&["no experts"]);
}

/// A norm's epsilon counts relative to the square of its input. So doubling the projections before the latent norms
/// and quadrupling their epsilon changes no bit.
#[test]
fn the_latent_norms_take_the_epsilon_that_is_asked_for() {
    let ((scratch, _), expected) = (models(), fixtures::tensors("families"));
    let (name, rank) = ("glm4_moe_lite", scratch.json("glm4_moe_lite/config.json")["kv_lora_rank"].clone());
    let original = nlls(&scratch, &format!("--model {name} --latent-norm-eps 0.125"));
    assert!(original.iter().zip(&expected[name][0]).any(|(got, &plain)| (got - f64::from(plain)).abs() > 0.01));
    scratch.kengine(&format!("record --model {name} --input in.jsonl --max-tokens 3 --out usual")).succeeds();
    scratch.kengine(&format!("record --model {name} --follow usual --latent-norm-eps 0.125 --out other")).succeeds();
    let explain = |line: &str| scratch.kengine(&format!("explain {line} --out why --force")).summary();
    let blamed = explain("usual other");
    assert!(
        blamed["suspects"][0]["stage"] == "attn_out" && blamed["notes"].to_string().contains("--latent-norm-eps 1e-5")
    );
    assert_eq!(explain("other other --latent-norm-eps 0.125")["suspects"], json!([]));

    for layer in 0..3 {
        for (part, rows) in [("q_a_proj", usize::MAX), ("kv_a_proj_with_mqa", fixtures::index(&rank))] {
            scratch.scale_rows(name, &format!("model.layers.{layer}.self_attn.{part}.weight"), rows, 2.0);
        }
    }
    assert_eq!(nlls(&scratch, &format!("--model {name} --latent-norm-eps 0.5")), original);
    scratch.job("score --input in.jsonl --latent-norm-eps 1e-5").fails(&["--latent-norm-eps", "has none"]);
    scratch.job(&format!("score --model {name} --input in.jsonl --latent-norm-eps nan")).fails(&["from 0 to 1"]);
}

#[test]
fn explain_checks_every_stage_of_every_family() {
    let (scratch, models) = models();
    for (name, _) in models {
        scratch.kengine(&format!("record --model {name} --input in.jsonl --max-tokens 2 --out ref --force")).succeeds();
        let summary = scratch.kengine("explain ref ref --out why --force").summary();
        assert_eq!((&summary["suspects"], &summary["stages_checked"]), (&json!([]), &summary["stages"]), "{name}");
    }
}

/// The first run downloads it (270 MB).
#[test]
fn smol_lm_matches_transformers() {
    let (scratch, facts) = (Scratch::new(), fixtures::facts("smol"));
    let job = |line: &str, item: Json| {
        scratch.write_lines("in.jsonl", &[item]);
        scratch
            .online(&format!("{line} --input in.jsonl --out out --force --format jsonl --model"))
            .arg(facts["model"].as_str().unwrap())
            .succeeds();
    };
    job("run --max-tokens 12 --ignore-eos", json!({"messages": facts["messages"]}));
    for field in ["input_ids", "generated_ids"] {
        assert_eq!(scratch.table("generations")[0][field], facts[field]);
    }
    job("score", json!({"text": std::fs::read_to_string(fixtures::path("passage.txt")).unwrap().trim()}));
    let got: Vec<f64> = scratch.table("tokens").iter().map(|row| number(&row["nll"])).collect();
    assert_nlls(&got, &fixtures::tensors("smol")["nll"], "SmolLM2");
}
