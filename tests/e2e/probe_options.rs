//! Naming probes, and giving them options for a run or for an item.

use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use crate::fixtures::{self, assert_rows_near, list};
use crate::scratch::{SAVE_LOGITS, Scratch};

also_on_gpu!(one_batch_holds_different_ablations_and_none_leaks,);

fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn options_and_labels_reach_the_probe_and_the_record() {
    let scratch = Scratch::new();
    scratch.write("notes/data.txt", "hi");
    scratch.write_lines(
        "in.jsonl",
        &[
            json!({"id": "a", "input_ids": [0, 5], "topic": "sea", "n": 2, "test.ids": [4, 5], "test.flag": true}),
            json!({"input_ids": [0]}),
        ],
    );
    let options = "--set test.act=tell --set test.data=notes/data.txt --set test.ids=1-3 --set test.share=0.5";
    scratch.job(&format!("run --input in.jsonl --max-tokens 0 --probe test.wasm {options}")).succeeds();
    let log = scratch.text("out/probes.log").replace("Value::", "");
    for line in [
        r#"data Some(File("data.txt")) Some(Ok("hi"))"#,
        r#"[Some(Text("granitemoe")), Some(Integer(3)), Some(Integers([0, 1, 2])), Some(Integer(7)), Some(Integer(3)), Some(Boolean(true)), Some(Integer(301)), None]"#,
        r#"begin 0 a free [("topic", "sea"), ("n", "2")] [Some(Boolean(true)), None, Some(Number(0.5)), Some(Integers([4, 5])), None] Some("<s>")"#,
        r#"begin 1 1 free [] [None, None, Some(Number(0.5)), Some(Integers([1, 2, 3])), None]"#,
        "end 0 2 [0, 5]",
    ] {
        assert_eq!(log.matches(line).count(), 1, "{line}\n{log}");
    }
    let probe = &scratch.json("out/run.json")["probes"][0];
    assert_eq!(probe["sha256"], sha256(&scratch.bytes("test.wasm")));
    assert_eq!(probe["options"]["ids"], json!([1, 2, 3]));
    assert_eq!(probe["options"]["data"], json!({"file": "data.txt", "sha256": sha256(b"hi")}));
}

#[test]
fn one_batch_holds_different_ablations_and_none_leaks() {
    let (scratch, facts, expected) = (Scratch::new(), fixtures::facts("hooks"), fixtures::tensors("hooks"));
    let cases: Vec<&String> = expected.keys().filter(|case| case.starts_with("ablate ")).collect();
    let item = |case: &&String| {
        let words: Vec<&str> = case.split(' ').collect();
        [
            json!({"input_ids": facts["input_ids"], "ablate.mode": words[1], "ablate.cells": words[2]}),
            json!({"input_ids": facts["input_ids"]}),
        ]
    };
    scratch.write_lines("in.jsonl", &cases.iter().flat_map(item).collect::<Vec<_>>());
    for batch in [512, 3] {
        scratch
            .job(&format!(
                "run --input in.jsonl --max-tokens 4 --ignore-eos --batch-tokens {batch} --probe ablate {SAVE_LOGITS}"
            ))
            .succeeds();
        for (at, case) in cases.iter().enumerate() {
            assert_rows_near(&scratch.logits(2 * at), &expected[*case], case);
            assert_rows_near(&scratch.logits(2 * at + 1), &expected["logits"][4..], case);
        }
    }
}

#[test]
fn a_mistake_is_named_before_anything_is_written() {
    let scratch = Scratch::new();
    for (flags, cause) in [
        ("--probe ablate --probe ablate.wasm", "two probes are named ablate"),
        ("--probe ../x=ablate", "must match"),
        ("--probe ablate --set ablate.cels=1:2", "unknown option \"cels\"; the probe has mode, cells"),
        ("--probe ablate --set ablat.cells=1:2", "there is no probe ablat"),
        ("--probe ablate --set cells", "expected PROBE.KEY=VALUE"),
        ("--probe ablate --set ablate.mode=drop", "not one of zero, route-around, swap, mask"),
        ("--probe ablate --set ablate.mode=zero --set ablate.mode=mask", "set twice"),
        ("--probe ablate --set ablate.cells=3:0", "layers 0 to 2"),
        ("--probe ablate --set ablate.cells=2:7", "experts 0 to 6"),
        ("--probe ablate --set ablate.cells=2:1 --set ablate.mode=swap", "layer:expert:replacement"),
        ("--probe ablate --set ablate.cells=0:0,0:1,0:2,0:3,0:4 --set ablate.mode=mask", "leaves 2 experts"),
        ("--probe route-dump --set route-dump.layers=1-3", "layer 3 does not exist"),
        ("--probe stage-dump --set stage-dump.stages=attn", "no stage \"attn\""),
        ("--probe test.wasm", "needs its option act"),
        ("--probe test.wasm --set test.act=tell --set test.data=absent", "cannot read absent"),
    ] {
        scratch.job(&format!("run --prompt a {flags}")).fails(&[cause]);
    }
    for (field, value, cause) in [
        ("ablate.cells", "9:9", "layer 9"),
        ("ablate.x", "1", "unknown option"),
        ("route-dump.layers", "1", "cannot differ"),
    ] {
        scratch.write_lines("in.jsonl", &[json!({"text": "a"}), json!({"text": "a", field: value})]);
        scratch.job("run --input in.jsonl --probe ablate --probe route-dump").fails(&["in.jsonl, line 2", cause]);
    }
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_file_wins_over_a_built_in_name() {
    let scratch = Scratch::new();
    scratch.write("route-dump.wasm", scratch.bytes("bare.wasm"));
    assert_eq!(scratch.kengine("probe inspect route-dump.wasm").summary()["name"], "bare");
    assert_eq!(scratch.kengine("probe inspect route-dump").summary()["name"], "route-dump");
}

#[test]
fn list_and_inspect_show_options_and_hooks() {
    let scratch = Scratch::new();
    for probe in list(&scratch.kengine("probe list").summary()) {
        let file = fixtures::path(&format!("../../probes/dist/{}.wasm", probe["name"].as_str().unwrap()));
        let mut from_file = scratch.kengine("probe inspect").arg(file.to_str().unwrap()).summary();
        from_file["file"] = Json::Null;
        assert_eq!(from_file, *probe);
    }
    let listed = scratch.kengine("probe list").succeeds().stdout;
    assert!(
        ["ablate", "route-dump", "stage-dump", "routing (read)", "mode, cells"]
            .iter()
            .all(|part| listed.contains(part))
    );
    let shown = scratch.kengine("probe inspect ablate").succeeds().stdout;
    assert!(shown.contains("contribution (write)") && shown.contains("--set ablate.mode=zero|route-around|swap|mask"));
}
