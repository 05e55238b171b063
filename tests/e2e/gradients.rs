//! The backward pass and the `expert-gradients` probe, against PyTorch's autograd.

use serde_json::{Value as Json, json};

use crate::corpus::{cell, spell};
use crate::fixtures::{self, assert_near, index, list, number, read_tensors};
use crate::scratch::Scratch;

/// Gradients span orders of magnitude, so an error is measured against the largest value of its tensor.
const TOLERANCE: f64 = 2e-4;

/// Calls `check` with a folder that holds each model and its item, and with the model's name and facts.
fn each_model(mut check: impl FnMut(&Scratch, &str, &Json)) {
    let (scratch, facts) = (Scratch::new(), fixtures::facts("gradients"));
    let models = facts["models"].as_object().unwrap();
    assert_eq!(models.len(), 31);
    for (name, own) in models {
        scratch.add_model(name);
        let item = json!({"input_ids": own["tokens"], "kengine.prompt_length": facts["prompt_length"]});
        scratch.write_lines("in.jsonl", &[item]);
        check(&scratch, name, own);
    }
}

#[track_caller]
fn assert_all_near(got: &[f64], expected: impl IntoIterator<Item = f32>, case: &str) {
    let expected: Vec<f64> = expected.into_iter().map(f64::from).collect();
    let largest = expected.iter().map(|value| value.abs()).fold(0.0, f64::max);
    assert!(got.len() == expected.len() && largest > 0.0, "{case}");
    got.iter().zip(expected).for_each(|(&got, expected)| assert_near(got, expected, TOLERANCE * largest, case));
}

const SAVE_GRADIENTS: &str =
    "--probe stage-dump --set stage-dump.whole=true --set stage-dump.stages=grad.embed,grad.attn_out";

#[test]
fn gradients_match_autograd_in_every_family() {
    let expected = fixtures::tensors("gradients");
    each_model(|scratch, name, facts| {
        let layers = list(&facts["expert_layers"]);
        let of_experts = if layers.is_empty() { "" } else { ",grad.moe_out" };
        scratch.job(&format!("score --model {name} --input in.jsonl {SAVE_GRADIENTS}{of_experts}")).succeeds();
        let saved = read_tensors(&scratch.path("out/stage-dump/pass-0.safetensors"));
        let stages = [(String::new(), "embed"), ("layers.0.".into(), "attn_out")];
        for (layer, stage) in
            stages.into_iter().chain(layers.iter().map(|layer| (format!("layers.{layer}."), "moe_out")))
        {
            let got: Vec<f64> = saved[&format!("{layer}grad.{stage}")].concat().into_iter().map(f64::from).collect();
            let case = format!("{name} {layer}{stage}");
            assert_all_near(&got, expected[&case].concat(), &case);
        }
    });
}

/// The oracle runs each layer again with each ablation, so this checks every mode's `d` too.
#[test]
fn each_modes_estimate_matches_autograd_in_every_family() {
    let expected = fixtures::tensors("gradients");
    each_model(|scratch, name, facts| {
        for mode in list(&facts["modes"]).iter().map(|mode| mode.as_str().unwrap()) {
            let (case, replacement) = (format!("{name} {mode}"), if mode == "swap" { "--replacement 0" } else { "" });
            let flags = format!("--model {name} --input in.jsonl --mode {mode} {replacement}");
            let tokens =
                number(&scratch.job(&format!("sweep --method gradient --draws 0 {flags}")).summary()["tokens"]);
            let is_swept = |&(at, _): &(usize, _)| mode != "swap" || at % index(&facts["experts"]) != 0;
            let sums: Vec<&Vec<f32>> =
                expected[&case].iter().enumerate().filter(is_swept).map(|(_, sums)| sums).collect();
            for (at, (column, factor)) in
                [("first_order_nll", tokens), ("kl", 2.0 * tokens), ("changed", 1.0)].into_iter().enumerate()
            {
                let got: Vec<f64> =
                    scratch.table("cells").iter().map(|row| row[column].as_f64().unwrap_or(0.0) * factor).collect();
                assert_all_near(&got, sums.iter().map(|sums| sums[at]), &format!("{case} {column}"));
            }
        }
    });
}

#[test]
fn the_gradient_of_the_kl_from_the_original_matches_autograd() {
    let (scratch, facts) = (Scratch::new(), fixtures::facts("gradients"));
    let item = json!({"input_ids": facts["models"]["tiny"]["tokens"], "kengine.prompt_length": 3});
    scratch.write_lines("in.jsonl", &[item]);
    let mask = format!("--probe ablate --set ablate.mode=mask --set ablate.cells={}", spell(&facts["masked"]));
    let estimate = "--probe expert-gradients --set expert-gradients.mode=mask --set expert-gradients.kl=true";
    scratch.job(&format!("score --input in.jsonl {mask} {estimate}")).succeeds();
    let mut got = [0.0; 21];
    for row in scratch.table("expert-gradients/gradients") {
        got[7 * index(&row["layer"]) + index(&row["expert"])] = number(&row["kl"]);
    }
    assert_all_near(&got, fixtures::tensors("gradients")["tiny kl"].concat(), "kl");
}

/// In the last layer nothing is routed later and no token affects another, so only the size of the change is left.
#[test]
fn many_draws_give_the_exact_kl_of_a_small_change() {
    let scratch = Scratch::new();
    scratch.scale_rows("tiny", "model.layers.2.block_sparse_moe.output_linear.weight", usize::MAX, 1.0 / 32.0);
    let item = |item: u32| json!({"input_ids": (0..90).map(|at| (item * 53 + at * at * 7) % 301).collect::<Vec<_>>()});
    scratch.write_lines("in.jsonl", &(0..4).map(item).collect::<Vec<_>>());
    let cells = |flags: &str| {
        scratch.job(&format!("sweep --input in.jsonl --layers 2 --mode mask {flags}")).succeeds();
        scratch.table("cells")
    };
    for (estimate, exact) in cells("--method gradient --draws 256").iter().zip(cells("")) {
        assert_near(number(&estimate["kl"]) / number(&exact["kl"]), 1.0, 0.05, &cell(estimate));
    }
}

#[test]
fn gradients_have_the_same_bits_whatever_the_threads_batches_and_kernels() {
    each_model(|scratch, name, _| {
        let item = scratch.lines("in.jsonl").remove(0);
        let short = json!({"input_ids": list(&item["input_ids"])[40..57]});
        scratch.write_lines("in.jsonl", &[short.clone(), item, short]);
        let saved = |flags: &str| {
            let flags = format!("{SAVE_GRADIENTS},grad.draw1.embed {flags}");
            scratch.job(&format!("score --model {name} --input in.jsonl {flags}")).succeeds();
            [0, 1, 2].map(|pass| read_tensors(&scratch.path(&format!("out/stage-dump/pass-{pass}.safetensors"))))
        };
        let reference = saved("--threads 1 --kernel portable --batch-tokens 1");
        assert!(reference[0]["grad.embed"] == reference[2]["grad.embed"], "{name}");
        assert!(reference[0]["grad.draw1.embed"] != reference[2]["grad.draw1.embed"], "{name}");
        for kernel in kengine_engine::Kernel::available() {
            assert!(saved(&format!("--threads 3 --kernel {}", kernel.name())) == reference, "{name} {}", kernel.name());
        }
    });
}

#[test]
fn gradients_are_refused_where_they_would_never_come() {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &[json!({"input_ids": [5, 6, 7, 8]})]);
    let job = |line: &str| scratch.job(&format!("{line} --input in.jsonl --probe expert-gradients"));
    job("run").fails(&["gradients", "score"]);
    job("record").fails(&["gradients", "score"]);
    job("score --precision bf16").fails(&["--precision f32"]);
    assert!(!scratch.path("out").exists());
    job("score --set expert-gradients.mode=swap --set expert-gradients.swaps=99:1:2").fails(&["99:1:2"]);
    let rerouted = "score --probe ablate --set ablate.mode=route-around --set ablate.cells=0:0,0:1,0:2,0:3,0:4";
    job(&format!("{rerouted} --set expert-gradients.mode=mask")).fails(&["changed the experts"]);
    job("score").succeeds();
    assert_eq!(scratch.kengine("probe check expert-gradients").summary()["passed"], true);
}
