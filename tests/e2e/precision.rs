//! `--precision bf16`.

use std::collections::BTreeMap;

use serde_json::json;

use crate::fixtures::{self, Rows};
use crate::scratch::{SAVE_LOGITS, Scratch};

also_on_gpu!(
    every_stage_is_bf16_and_near_the_f32_one,
    each_kind_of_operation_has_its_own_precision,
    a_probe_that_edits_nothing_changes_no_bit
);

fn stages(scratch: &Scratch, flags: &str) -> BTreeMap<String, Rows> {
    let facts = fixtures::facts("hooks");
    let tokens = [fixtures::list(&facts["input_ids"]), fixtures::list(&facts["generated_ids"])].concat();
    scratch.write_lines("in.jsonl", &[json!({"input_ids": tokens})]);
    scratch
        .job(&format!("score --input in.jsonl {flags} --probe stage-dump --set stage-dump.whole=true {SAVE_LOGITS}"))
        .succeeds();
    let mut saved = fixtures::read_tensors(&scratch.path("out/stage-dump/pass-0.safetensors"));
    saved.retain(|name, _| !name.ends_with("positions"));
    saved.insert("logits".into(), scratch.logits(0));
    saved
}

fn is_bf16(rows: &Rows) -> bool {
    rows.iter().flatten().all(|value| value.to_bits() & 0xffff == 0)
}

#[test]
fn every_stage_is_bf16_and_near_the_f32_one() {
    let (scratch, exact, theirs) = (Scratch::new(), fixtures::tensors("hooks"), fixtures::facts("precision"));
    let (saved, mut errors) = (stages(&scratch, "--precision bf16"), [0.0, 0.0]);
    assert!(saved.len() == 3 + 3 * 7 && saved.values().all(is_bf16));
    for (name, rows) in &saved {
        let pairs = || rows.iter().flatten().zip(exact[name].iter().flatten());
        let error = pairs().map(|(got, exact)| (got - exact).powi(2)).sum::<f32>()
            / pairs().map(|(_, exact)| exact * exact).sum::<f32>();
        errors[0] += f64::from(error.sqrt());
        errors[1] += fixtures::number(&theirs["tiny_errors"][name]);
    }
    assert!(errors[0] <= errors[1], "the stages are further from f32 than those of transformers: {errors:?}");
    assert_eq!(scratch.json("out/run.json")["precision"], "bf16");
}

#[test]
fn each_kind_of_operation_has_its_own_precision() {
    let scratch = Scratch::new();
    for (kind, its_stages) in [
        ("residual", "embed resid_mid resid_out"),
        ("norms", "attn_in moe_in final_norm"),
        ("attention", "attn_out"),
        ("router", "router"),
        ("experts", "moe_out"),
        ("head", "logits"),
    ] {
        for (usual, own) in [("f32", "bf16"), ("bf16", "f32")] {
            let precision = format!("{usual},{kind}={own}");
            for (name, rows) in stages(&scratch, &format!("--precision {precision}")) {
                let is_own = its_stages.split(' ').any(|stage| name.rsplit('.').next() == Some(stage));
                assert_eq!(is_bf16(&rows), is_own == (own == "bf16"), "{name} under {precision}");
            }
            assert_eq!(scratch.json("out/run.json")["precision"], precision);
        }
    }
}

#[test]
fn a_probe_that_edits_nothing_changes_no_bit() {
    let scratch = Scratch::new();
    for precision in ["f32", "bf16"] {
        // An item's own cells make `ablate` ask to write at every layer and expert.
        scratch
            .write_lines("in.jsonl", &[json!({"text": "the heron waits", "ablate.cells": "", "ablate.mode": "zero"})]);
        let summary = scratch
            .job(&format!("score --input in.jsonl --precision {precision} --probe ablate --probe stage-dump"))
            .summary();
        assert_eq!(json!([summary["kl"], summary["delta_nll"]]), json!([0.0, 0.0]));
    }
}

#[test]
fn a_wrong_precision_is_named() {
    let scratch = Scratch::new();
    for (precision, cause) in [
        ("f16", "is not f32, bf16 or int8"),
        ("bf16,router", "KIND=PRECISION"),
        ("bf16,rooter=f32", "residual, norms, attention, router, experts, head"),
        ("bf16,head=f32,head=f32", "given twice"),
    ] {
        scratch.job(&format!("run --precision {precision}")).fails(&[cause]);
    }
}
