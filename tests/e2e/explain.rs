//! Faults planted in transformers are in `python/tests`. Here kengine is the candidate.

use std::collections::BTreeMap;

use safetensors::SafeTensors;
use serde_json::{Value as Json, json};

use crate::fixtures::{list, number};
use crate::recordings::pick;
use crate::scratch::Scratch;

also_on_gpu!(a_repair_of_the_one_rounded_kind_clears_it);

fn explain(scratch: &Scratch, line: &str) -> Json {
    scratch.kengine(&format!("explain {line} --out out --force --format jsonl")).summary()
}

fn kls(summary: &Json) -> BTreeMap<&str, f64> {
    list(&summary["repairs"]).iter().map(|row| (row["repair"].as_str().unwrap(), number(&row["kl"]))).collect()
}

fn suspects(summary: &Json) -> Json {
    list(&summary["suspects"]).iter().map(|suspect| pick(suspect, "layer stage")).collect()
}

#[test]
fn a_run_against_itself_has_no_error_at_all() {
    let scratch = Scratch::with_reference("glm_moe_dsa");
    let summary = explain(&scratch, "ref ref");
    assert_eq!(pick(&summary, "verdict suspects unchecked dump_whole notes"), json!(["undetermined", [], [], [], []]));
    let errors = scratch.table("own-errors");
    assert!(errors.len() > 25 && errors.iter().all(|row| row["worst"] == 0.0));
}

#[test]
fn the_default_model_is_the_references_whoever_recorded_it() {
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("candidate", "").succeeds();
    scratch.edit_json("ref/run.json", |record| record["model"] = json!({"name": "./tiny/."}));
    assert_eq!(explain(&scratch, "ref candidate")["model"], "./tiny/.");
}

#[test]
fn each_repair_is_the_run_with_that_precision() {
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("rounded", "--precision bf16").succeeds();
    let summary = explain(&scratch, "ref rounded --repair head,router");
    assert_eq!(pick(&summary, "verdict suspects notes"), json!(["spread", [], []]));
    let kl_with = |flags: &str| {
        scratch.follow("plain", flags).succeeds();
        number(&scratch.compared("ref plain", "pass")["kl"])
    };
    let rows = kls(&summary);
    for (row, precision) in
        [("none", "bf16"), ("attention", "bf16,attention=f32"), ("router+head", "bf16,router=f32,head=f32")]
    {
        assert_eq!(rows[row], kl_with(&format!("--precision {precision}")), "{row}");
    }
    assert!(rows.len() == 9 && rows["all"] == 0.0 && rows["none"] > 0.0);
    assert_eq!(
        summary["routing"]["kl_replayed"],
        kl_with("--precision bf16 --probe route-replay --set route-replay.from=ref")
    );
}

#[test]
fn a_repair_of_the_one_rounded_kind_clears_it() {
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("rounded", "--precision f32,attention=bf16").succeeds();
    let summary = explain(&scratch, "ref rounded");
    assert_eq!(pick(&summary, "verdict suspects reason"), json!(["localised", [], "repairing attention leaves 0%"]));
}

#[test]
fn a_damaged_weight_is_suspected_and_repaired_with_the_references() {
    for (model, tensor, suspect, kind) in [
        ("tiny", "layers.1.block_sparse_moe.output_linear", json!([1, "moe_out"]), "experts"),
        ("tiny", "layers.2.block_sparse_moe.router", json!([2, "router"]), "router"),
        ("kolibri1-fused", "layers.0.self_attn.q_norm", json!([0, "attn_out"]), "attention"),
        ("kolibri1-fused", "model.norm", json!([null, "final_norm"]), "norms"),
        ("glm_moe_dsa", "layers.2.self_attn.kv_b_proj", json!([2, "attn_out"]), "attention"),
        ("glm_moe_dsa", "layers.0.mlp.up_proj", json!([0, "moe_out"]), "experts"),
        ("gpt_oss", "lm_head", json!([null, "logits"]), "head"),
        ("qwen2_moe", "embed_tokens", json!([null, "embed"]), "residual"),
    ] {
        let scratch = Scratch::with_reference(model);
        let mut bytes = scratch.bytes(&format!("{model}/model.safetensors"));
        let (header, metadata) = SafeTensors::read_metadata(&bytes).unwrap();
        let (start, end) =
            metadata.tensors().into_iter().find(|(name, _)| name.contains(tensor)).unwrap().1.data_offsets;
        // The sign of every third bf16.
        bytes[8 + header..][start + 1..end].iter_mut().step_by(6).for_each(|byte| *byte ^= 0x80);
        scratch.write("damaged/model.safetensors", bytes);
        scratch.write("damaged/config.json", scratch.bytes(&format!("{model}/config.json")));
        scratch.follow("port", "--model damaged").succeeds();

        let summary = explain(&scratch, &format!("ref port --model {model}"));
        assert_eq!((suspects(&summary), &summary["verdict"]), (json!([suspect]), &json!("localised")), "{tensor}");
        let rows = kls(&summary);
        for (&row, &kl) in &rows {
            assert_eq!(kl, if row == kind || row == "all" { 0.0 } else { rows["none"] }, "{tensor}, {row}");
        }
        assert_eq!(suspects(&explain(&scratch, "ref port --model damaged")), json!([]));
    }
}

#[test]
fn digests_say_what_to_dump_whole_and_that_is_enough() {
    let scratch = Scratch::with_reference("tiny");
    let ablated = "--probe ablate --set ablate.cells=2:1,2:2,2:3";
    scratch.follow("port", &format!("--stages digests {ablated}")).succeeds();
    let summary = explain(&scratch, "ref port");
    assert_eq!(pick(&summary, "verdict suspects stages_checked"), json!(["undetermined", [], 0]));
    for stage in [json!({"layer": 1, "stage": "resid_out"}), json!({"layer": 2, "stage": "moe_out"})] {
        assert!(list(&summary["dump_whole"]).contains(&stage));
    }
    assert!(summary["notes"].to_string().contains("the probe ablate changed it"));
    assert!(scratch.kengine("explain ref port").succeeds().stdout.contains("(--whole-layers 1,2)"));

    scratch.follow("port", &format!("--whole-layers 1,2 {ablated}")).succeeds();
    let summary = explain(&scratch, "ref port");
    assert_eq!((suspects(&summary), &summary["dump_whole"]), (json!([[2, "moe_out"]]), &json!([])));
    assert!(summary["unchecked"].to_string().contains("attn_in of layer 1 (1 stage): its input resid_out"));
}

#[test]
fn luck_and_stand_ins_give_no_finding() {
    for model in ["kolibri1-fused", "olmoe", "glm4_moe"] {
        let scratch = Scratch::with_reference(model);
        scratch.follow("rounded", &format!("--model {model} --precision bf16")).succeeds();
        // On these 12 positions, some repairs leave next to nothing by luck.
        assert_ne!(explain(&scratch, "ref rounded")["verdict"], "localised", "{model}");
        scratch
            .kengine(&format!("record --model {model} --input in.jsonl --max-tokens 32 --ignore-eos --out ref --force"))
            .succeeds();
        scratch.follow("rounded", &format!("--model {model} --precision bf16")).succeeds();
        assert_eq!(explain(&scratch, "ref rounded")["verdict"], "spread", "{model}");
    }
    // f32 is nothing like this reference, and the candidate cannot be rerun either.
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("odd", "--probe ablate --set ablate.cells=0:1,0:2,0:3").succeeds();
    scratch.edit_json("ref/run.json", |record| record["kengine_version"] = json!(null));
    let summary = explain(&scratch, "odd ref");
    assert!(summary["routing"].is_null() && summary["notes"].to_string().contains("share is unknown"));
}

#[test]
fn a_wrong_model_or_repair_is_refused() {
    let scratch = Scratch::with_reference("tiny");
    scratch.add_model("tiny-f32");
    scratch.follow("short", "--max-tokens 2").succeeds();
    for (flags, message) in [
        ("--model tiny-f32", "different shapes"),
        ("--precision bf16", "in f32"),
        ("--repair rope", "\"rope\" is not one of"),
        ("--repair fix=short", "4 decode positions to judge, and the candidate 12"),
        ("--repair fix=ref --repair fix=ref", "twice"),
    ] {
        scratch.kengine(&format!("explain ref ref {flags}")).fails(&[message]);
    }
}

#[test]
fn a_few_positions_give_no_verdict_and_say_how_many_would() {
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("port", "--precision f32,attention=bf16").succeeds();
    let summary = explain(&scratch, "ref port --window 2-2");
    assert_eq!(summary["verdict"], "undetermined");
    assert!(summary["reason"].as_str().unwrap().starts_with("too few positions"));
    assert!(number(&summary["positions_needed"]) >= 10.0);
    assert!(scratch.table("repairs").iter().all(|row| row["remaining_low"].is_null()));

    assert_eq!(explain(&scratch, "ref port")["verdict"], "localised");
    for row in scratch.table("repairs") {
        let [low, share, high] = ["remaining_low", "remaining", "remaining_high"].map(|key| number(&row[key]));
        assert!(low <= share && share <= high, "{row}");
    }
}

#[test]
fn one_suspect_row_localises_nothing() {
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("port", "").succeeds();
    scratch.edit_json("port/run.json", |record| {
        *record = json!({"format_version": 1, "job": "record", "finished": true, "precision": "f32"})
    });
    scratch.edit_stages("port", 0, |tensors| tensors.get_mut("logits").unwrap()[2][7] += 0.5);
    let summary = explain(&scratch, "ref port");
    assert_eq!(pick(&summary["suspects"][0], "stage rows_beyond"), json!(["logits", 1]));
    assert_eq!(summary["verdict"], "undetermined");
    assert!(summary["reason"].as_str().unwrap().starts_with("too few positions"), "{summary}");
}
