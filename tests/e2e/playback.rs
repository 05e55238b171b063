//! `route-replay` and `stage-patch`, as users run them.

use serde_json::json;

use crate::fixtures::{assert_near, index, number};
use crate::recordings::{PLACE, pick};
use crate::scratch::Scratch;

const LENIENT: &str = "--band 99 --top 999";

#[test]
fn replaying_the_routes_of_an_ablation_repeats_it() {
    let scratch = Scratch::with_reference("tiny");
    for (mode, cells, weights) in
        [("mask", "0:1,1:2,1:3", "own"), ("route-around", "0:1,1:2", "own"), ("swap", "0:1:5,1:2:0", "recorded")]
    {
        scratch
            .follow("ablated", &format!("--probe ablate --set ablate.mode={mode} --set ablate.cells={cells}"))
            .succeeds();
        assert!(number(&scratch.compared(&format!("ref ablated {LENIENT}"), "pass")["kl"]) > 1e-3);
        scratch
            .follow(
                "replayed",
                &format!("--probe route-replay --set route-replay.from=ablated --set route-replay.weights={weights}"),
            )
            .succeeds();
        let summary = scratch.compared("ablated replayed", "pass");
        assert_eq!(pick(&summary, "full_agreement first_beyond_rounding"), json!([1.0, null]), "{mode}");
    }

    let (own, theirs) = (scratch.tensors("ref", "route", 0), scratch.tensors("ablated", "route", 0));
    let mut changed = 0;
    for row in
        scratch.lines("replayed/route-replay/replays.jsonl").iter().filter(|row| row["pass"] == 0 && row["layer"] == 0)
    {
        let at = index(&row["position"]);
        let (experts, scores) = (&own["layers.0.experts"][at], &own["layers.0.scores"][at]);
        assert_eq!(row["changed"], usize::from(experts.contains(&1.0)));
        if experts.contains(&1.0) && !experts.contains(&5.0) {
            assert!(theirs["layers.0.experts"][at].contains(&5.0));
            assert_near(number(&row["shortfall"]), (scores[1] - scores[5]).into(), 1e-6, "shortfall");
            changed += 1;
        }
    }
    assert!(changed > 0);
}

#[test]
fn a_patched_stage_carries_the_recorded_run_onward() {
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("ablated", "--probe ablate --set ablate.cells=0:1,0:2,0:3").succeeds();
    let patch = "--probe stage-patch --set stage-patch.from=ablated --set stage-patch.stages=resid_out --set stage-patch.layers=1";
    scratch.follow("patched", patch).succeeds();
    let [plain, ablated, patched] = ["ref", "ablated", "patched"].map(|folder| scratch.tensors(folder, "stage", 1));
    assert!(patched["logits"] == ablated["logits"] && patched["layers.1.moe_out"] == plain["layers.1.moe_out"]);
    let rows = scratch.lines("patched/stage-patch/patches.jsonl");
    let row = rows.iter().find(|row| row["pass"] == 1 && row["position"] == 4).unwrap();
    let gaps =
        plain["layers.1.resid_out"][4].iter().zip(&ablated["layers.1.resid_out"][4]).map(|(a, b)| (a - b) * (a - b));
    assert_near(number(&row["distance"]), gaps.sum::<f32>().sqrt().into(), 1e-5, "distance");

    scratch.follow("patched", &format!("{patch} --set stage-patch.positions=6")).succeeds();
    let first = &scratch.compared(&format!("ref patched {LENIENT}"), "pass")["first_divergence"];
    assert_eq!(pick(first, PLACE), json!([0, 6, 2, 1, "resid_out"]));
}

#[test]
fn a_recording_that_does_not_fit_stops_the_run() {
    let scratch = Scratch::with_reference("tiny");
    scratch.add_model("tiny-f32");
    scratch.follow("digests", "--stages digests").succeeds();
    for (probe, flags, message) in [
        ("route-replay.from=ref", "--prompt river", "another token at position 0"),
        (
            "route-replay.from=ref",
            "--input in.jsonl --max-tokens 8 --ignore-eos",
            "has no layers.0.experts for item 0, position 10",
        ),
        ("route-replay.from=ref", "--input in.jsonl --model tiny-f32", "different shapes"),
        ("route-replay.from=absent", "", "cannot open absent"),
        (
            "route-replay.from=ref",
            "--prompt river --max-tokens 1 --set route-replay.missing=skip",
            "none of this run's rows",
        ),
        ("stage-patch.from=digests", "--input in.jsonl", "no whole stages"),
        ("stage-patch.from=digests", "--input in.jsonl --set stage-patch.stages=moe_in", "no whole moe_in"),
    ] {
        scratch
            .job(&format!("run --probe {} --set {probe} {flags}", probe.split('.').next().unwrap()))
            .fails(&[message]);
    }
}

#[test]
fn picks_are_checked_before_attention_sees_them() {
    let scratch = Scratch::with_reference("glm_moe_dsa");
    for (value, message) in
        [(3.0, "3 is neither -1 nor a position"), (0.5, "0.5 is neither"), (-1.0, "no position is picked")]
    {
        scratch.edit_stages("ref", 0, |all| all.get_mut("layers.0.attn_picks").unwrap()[0][0] = value);
        scratch
            .follow("patched", "--model glm_moe_dsa --probe stage-patch --set stage-patch.from=ref")
            .fails(&[message]);
    }
}

#[test]
fn a_row_that_repeats_an_expert_is_refused_unless_it_is_meant() {
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("port", "").succeeds();
    let mut routes = scratch.tensors("port", "route", 0);
    routes.get_mut("layers.1.experts").unwrap()[2] = vec![3.0, 3.0, 0.0];
    scratch.write_tensors("port", "route", 0, &routes);

    let replay = |flags: &str| scratch.follow("out", &format!("--probe r=route-replay --set r.from=port {flags}"));
    replay("").fails(&["layer 1", "repeats expert 3 at item 0, position 2"]);
    for flags in ["--set r.weights=recorded", "--set r.repeats=true"] {
        assert!(replay(flags).succeeds().stderr.contains("of the recorded rows repeat an expert"));
    }
    let summary = scratch.kengine("explain ref port").summary();
    assert_eq!(pick(&summary["suspects"][0], "layer"), json!([1]));
}

#[test]
fn a_patch_of_only_the_common_prefix_says_that_it_changed_nothing() {
    let scratch = Scratch::new();
    scratch.write("donor.jsonl", r#"{"input_ids": [5, 6, 7, 8]}"#);
    scratch.write("other.jsonl", r#"{"input_ids": [5, 6, 9, 8]}"#);
    scratch.kengine("record --model tiny --input donor.jsonl --max-tokens 1 --out donor").succeeds();
    let patch =
        "score --input other.jsonl --probe stage-patch --set stage-patch.from=donor --set stage-patch.missing=skip";
    let stderr = scratch.job(patch).succeeds().stderr;
    assert!(stderr.contains("changed no value") && stderr.contains("from position 2 on"), "{stderr}");
    let stderr = scratch
        .job(&patch.replace("score", "score --probe ablate --set ablate.cells=0:0,0:1,0:2,0:3,0:4"))
        .succeeds()
        .stderr;
    assert!(!stderr.contains("changed no value"), "{stderr}");
}
