use serde_json::json;

use crate::fixtures::{self, assert_near, assert_rows_near, floats, index, list, number};
use crate::recordings::{PROMPT_LENGTHS, TOKENS, pick};
use crate::scratch::Scratch;

#[test]
fn a_recording_holds_the_tokens_and_logits_of_transformers_at_their_positions() {
    let (scratch, facts, name) = (Scratch::new(), fixtures::facts("families"), "glm_moe_dsa");
    scratch.add_model(name);
    scratch.write_lines("in.jsonl", &[json!({"input_ids": facts["input_ids"]})]);
    scratch.job(&format!("record --model {name} --input in.jsonl --max-tokens 4 --goldens goldens.json")).succeeds();
    let (expected, generated) =
        (&fixtures::tensors("families")[&format!("{name} decode")], &facts["models"][name]["generated_ids"]);
    assert_eq!(&scratch.lines("out/generations.jsonl")[0]["generated_ids"], generated);

    let (stages, routes) = (scratch.tensors("out", "stage", 0), scratch.tensors("out", "route", 0));
    assert_rows_near(&stages["logits"], expected, "logits");
    assert_eq!(stages["logits.positions"], [[89.0, 90.0, 91.0, 92.0]]);
    let all = [(0..93).map(|position| position as f32).collect::<Vec<_>>()];
    assert!(stages["layers.2.moe_shared.positions"] == all && routes["layers.1.scores.positions"] == all);
    assert_eq!(stages["layers.1.attn_picks"][1][..3], [0.0, 1.0, -1.0]);
    assert!(!stages.contains_key("layers.2.attn_picks") && !routes.contains_key("layers.0.experts"));

    let goldens = scratch.json("goldens.json");
    assert!(
        scratch
            .text("goldens.json")
            .starts_with("{\n \"model\": \"glm_moe_dsa\",\n \"seed\": 0,\n \"max_new_tokens\": 4,\n \"top_k\": 8,")
    );
    let (prompt, last) = (&goldens["prompts"][0], &expected[3]);
    assert_eq!(pick(prompt, "input_ids generated_ids"), json!([facts["input_ids"], generated]));
    let mut best = last.clone();
    best.sort_by(|a, b| b.total_cmp(a));
    let by_id = list(&prompt["final_logits"]["topk_ids"]).iter().map(|id| last[index(id)]).collect();
    assert_rows_near(
        &[floats(&prompt["final_logits"]["topk_logits"]), by_id],
        &[best[..8].into(), best[..8].into()],
        "best",
    );
    let magnitudes: f32 = last.iter().map(|logit| logit.abs()).sum();
    assert_near(number(&prompt["final_logits"]["abs_sum"]), magnitudes.into(), 2e-3, "abs_sum");
}

#[test]
fn following_walks_the_given_tokens_and_also_runs_free() {
    let scratch = Scratch::with_reference("tiny");
    let ablated = "--probe ablate --set ablate.cells=0:0,0:1,0:2,1:3,1:4,2:5,2:6";
    let summary = scratch.follow("other", ablated).summary();
    scratch.job(&format!("run --input in.jsonl --max-tokens {TOKENS} --ignore-eos {ablated}")).succeeds();

    let [reference, followed, free] =
        ["ref", "other", "out"].map(|folder| scratch.lines(&format!("{folder}/generations.jsonl")));
    let mut divergences = 0;
    for (item, line) in followed.iter().enumerate() {
        let expected = json!([reference[item]["id"], reference[item]["generated_ids"], free[item]["generated_ids"]]);
        assert_eq!(pick(line, "id followed_ids generated_ids"), expected);
        divergences +=
            list(&line["followed_ids"]).iter().zip(list(&line["generated_ids"])).filter(|(a, b)| a != b).count();
        let [ours, theirs] =
            ["ref", "other"].map(|folder| scratch.tensors(folder, "stage", item).remove("embed").unwrap());
        assert!(ours == theirs && ours.len() == PROMPT_LENGTHS[item] + TOKENS - 1);
    }
    assert!(divergences > 0 && summary["free_divergences"] == divergences);
    let passes: Vec<_> = scratch.lines("other/passes.jsonl").iter().map(|pass| pick(pass, "pass item kind")).collect();
    assert_eq!(json!(passes), json!([[0, 0, "forced"], [1, 1, "forced"], [2, 0, "free"], [3, 1, "free"]]));
}

#[test]
fn only_the_chosen_layers_are_whole() {
    let scratch = Scratch::with_reference("tiny");
    for (flags, expected) in [("--stages digests", [false, false, false]), ("--whole-layers 2", [false, true, true])] {
        scratch.follow("small", flags).succeeds();
        let tensors = scratch.tensors("small", "stage", 0);
        for (name, is_whole) in ["layers.1.moe_in", "layers.2.moe_in", "final_norm"].into_iter().zip(expected) {
            assert_eq!(
                [tensors.contains_key(name), !tensors.contains_key(&format!("{name}.hash"))],
                [is_whole; 2],
                "{name}"
            );
        }
        assert!(tensors.contains_key("logits"));
    }
    scratch.follow("small", "--whole-layers 3").fails(&["layer 3 does not exist"]);
}

#[test]
fn what_is_read_is_never_replaced() {
    let scratch = Scratch::with_reference("tiny");
    scratch.write("goldens.json", "mine");
    let before = scratch.bytes("ref/run.json");
    for (line, message) in [
        ("record --model tiny --follow ref --out ref --force", "would destroy"),
        ("run --model tiny --probe route-replay --set route-replay.from=ref --out ref --force", "would destroy"),
        ("compare ref ref --out ref --force", "would destroy"),
        ("record --model tiny --goldens goldens.json", "--force"),
        ("record --model tiny --input in.jsonl --goldens in.jsonl --force", "would destroy"),
        ("record --model tiny --goldens absent/goldens.json", "lies in none"),
        ("record --model tiny --probe stage-dump=test.wasm", "of its own"),
    ] {
        scratch.kengine(line).fails(&[message]);
    }
    assert!(scratch.bytes("ref/run.json") == before && scratch.text("goldens.json") == "mine");
    assert!(!scratch.path("kengine-runs").exists());
}
