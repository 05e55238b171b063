//! Each hook, read and rewritten by a real component, at every step.

use serde_json::{Value as Json, json};

use crate::fixtures::{self, Rows, TOLERANCE, assert_near, assert_rows_near, floats, index, number};
use crate::scratch::{SAVE_LOGITS, Scratch};

also_on_gpu!(
    a_reader_sees_what_transformers_computes,
    a_writer_changes_what_the_same_edit_changes_in_transformers,
    route_dump_records_routes_and_margins,
    stage_dump_records_every_stage,
);

const RUN: &str = "run --input in.jsonl --max-tokens 4 --ignore-eos";
/// Five of the prompt, and three decode steps.
const POSITIONS: usize = 8;
const LAYERS: usize = 3;

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &[json!({"input_ids": fixtures::facts("hooks")["input_ids"]})]);
    scratch
}

#[test]
fn a_reader_sees_what_transformers_computes() {
    let (scratch, expected) = (scratch(), fixtures::tensors("hooks"));
    scratch.job(&format!("{RUN} --probe test.wasm --set test.act=read")).succeeds();
    let table = scratch.table("test/seen");
    let seen = |hook: &str, layer: Json, expert: Json| -> Rows {
        let rows = table.iter().filter(|row| row["hook"] == hook && row["layer"] == layer && row["expert"] == expert);
        rows.map(|row| floats(&row["values"])).collect()
    };
    for layer in 0..LAYERS {
        for (hook, name) in
            [("scores", "router"), ("routing-logits", "router"), ("routing", "weights"), ("stage", "moe_in")]
        {
            assert_rows_near(&seen(hook, json!(layer), Json::Null), &expected[&format!("layers.{layer}.{name}")], hook);
        }
        for expert in 0..7 {
            let got = seen("contribution", json!(layer), json!(expert));
            match expected.get(&format!("layers.{layer}.contribution.{expert}")) {
                Some(expected) => assert_rows_near(&got, expected, "contribution"),
                None => assert!(got.is_empty()),
            }
        }
    }
    assert_rows_near(&seen("logits", Json::Null, Json::Null), &expected["logits"][4..], "logits");
}

#[test]
fn a_writer_changes_what_the_same_edit_changes_in_transformers() {
    let (scratch, facts, expected) = (scratch(), fixtures::facts("hooks"), fixtures::tensors("hooks"));
    let cases = facts["edited"].as_object().unwrap();
    assert_eq!(cases.len(), 20);
    for (case, generated) in cases {
        let flags = match case.split(' ').collect::<Vec<_>>()[..] {
            ["ablate", mode, cells] => format!("--probe ablate --set ablate.mode={mode} --set ablate.cells={cells}"),
            [act, stage] => format!("--probe test.wasm --set test.act={act} --set test.stage={stage}"),
            _ => format!("--probe test.wasm --set test.act={case}"),
        };
        scratch.job(&format!("{RUN} {flags} {SAVE_LOGITS}")).succeeds();
        assert_eq!(scratch.table("generations")[0]["generated_ids"], *generated, "{case}");
        assert_rows_near(&scratch.logits(0), &expected[case], case);
    }
}

#[test]
fn route_dump_records_routes_and_margins() {
    let (scratch, expected) = (scratch(), fixtures::tensors("hooks"));
    let summary = scratch.job(&format!("{RUN} --probe route-dump")).summary();
    let at =
        |row: &Json, name: &str| expected[&format!("layers.{}.{name}", row["layer"])][index(&row["position"])].clone();
    let (routes, margins) = (scratch.table("route-dump/routes"), scratch.table("route-dump/margins"));
    assert_eq!((routes.len(), margins.len()), (POSITIONS * LAYERS * 3, POSITIONS * LAYERS));
    let facts = fixtures::facts("hooks");
    let tokens = [floats(&facts["input_ids"]), floats(&facts["generated_ids"])].concat();
    for row in &routes {
        assert_eq!(number(&row["token"]) as f32, tokens[index(&row["position"])]);
        assert_eq!(number(&row["expert"]) as f32, at(row, "experts")[index(&row["rank"])]);
        assert_near(number(&row["weight"]), at(row, "weights")[index(&row["rank"])].into(), TOLERANCE, "weight");
    }
    for row in &margins {
        let mut scores = at(row, "router");
        scores.sort_by(|a, b| b.total_cmp(a));
        assert_near(number(&row["top_margin"]), (scores[0] - scores[1]).into(), TOLERANCE, "top");
        assert_near(number(&row["cut_margin"]), (scores[2] - scores[3]).into(), TOLERANCE, "cut");
    }
    for layer in 0..LAYERS {
        let chosen = expected[&format!("layers.{layer}.experts")].concat();
        let counts: Vec<usize> =
            (0..7).map(|expert| chosen.iter().filter(|&&id| id == expert as f32).count()).collect();
        assert_eq!(summary["expert_load"][layer], json!({"layer": layer, "counts": counts}));
    }

    // All of this model's experts are chosen, so none is cut.
    scratch.add_model("tiny-f16-shards");
    scratch.job(&format!("{RUN} --model tiny-f16-shards --probe route-dump --set route-dump.layers=1")).succeeds();
    let margins = scratch.table("route-dump/margins");
    assert!(margins.len() == POSITIONS && margins.iter().all(|row| row["cut_margin"].is_null() && row["layer"] == 1));
}

#[test]
fn stage_dump_records_every_stage() {
    let (scratch, expected) = (scratch(), fixtures::tensors("hooks"));
    scratch.job(&format!("{RUN} --probe stage-dump --set stage-dump.whole=true")).succeeds();
    let saved = fixtures::read_tensors(&scratch.path("out/stage-dump/pass-0.safetensors"));
    let table = scratch.table("stage-dump/stages");
    assert_eq!(table.len(), POSITIONS * (2 + 7 * LAYERS));
    for row in table {
        let stage = row["stage"].as_str().unwrap();
        let name = if row["layer"].is_null() { stage.to_owned() } else { format!("layers.{}.{stage}", row["layer"]) };
        assert_rows_near(&saved[&name], &expected[&name], &name);
        assert_eq!(saved[&format!("{name}.positions")], [(0..POSITIONS).map(|at| at as f32).collect::<Vec<_>>()]);

        let values = &saved[&name][index(&row["position"])];
        let words = values.iter().flat_map(|value| value.to_le_bytes().as_chunks().0.to_vec()).map(u16::from_le_bytes);
        assert_eq!(
            row["hash"],
            words.fold(0x811c_9dc5u32, |hash, word| (hash ^ u32::from(word)).wrapping_mul(0x0100_0193))
        );
        assert_eq!(row["sum"], values.iter().map(|&value| f64::from(value)).sum::<f64>());
        assert_eq!(row["sq"], values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>());
        assert_eq!(row["max"], values.iter().map(|&value| f64::from(value).abs()).fold(0.0, f64::max));
    }
}

#[test]
fn each_probe_sees_the_edits_of_those_before_it() {
    let scratch = scratch();
    let probes = "--probe before=route-dump --probe test.wasm --set test.act=edit-routing --probe after=route-dump";
    scratch.job(&format!("{RUN} {probes}")).succeeds();
    let (before, after) = (scratch.table("before/routes"), scratch.table("after/routes"));
    assert_eq!(after.len(), POSITIONS * LAYERS * 3);
    for (before, after) in before.iter().zip(after) {
        assert_eq!(after["expert"], (index(&before["expert"]) + usize::from(before["layer"] == 1)) % 7);
    }
}

#[test]
fn a_probe_need_export_only_the_hook_that_it_uses() {
    let printed = scratch().job(&format!("{RUN} --probe bare.wasm")).succeeds();
    assert!(printed.stderr.contains(&format!("[bare] {} rows were routed", POSITIONS * LAYERS)), "{}", printed.stderr);
}
