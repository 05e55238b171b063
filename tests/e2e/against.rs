//! `score --against` and `prune --held-out`.

use serde_json::json;

use crate::corpus::{ALL, corpus, spell};
use crate::fixtures::list;

#[test]
fn two_models_are_compared_as_a_mask_is() {
    let (scratch, _) = corpus();
    scratch.write_lines("few.jsonl", &[json!({"input_ids": [5, 9, 200, 31, 7, 88]})]);
    scratch.job("sweep --input few.jsonl --proxies-only").succeeds();
    let pruned = scratch.kengine("prune out --remove 0:1,1:3,2:5 --held-out in.jsonl --out small").summary();
    let mask = format!("--probe ablate --set ablate.mode=mask --set ablate.cells={}", spell(&pruned["removed"]));
    let masked = scratch.job(&format!("score --input in.jsonl {mask}")).summary();
    let against = scratch.job("score --input in.jsonl --model small --against tiny").summary();
    assert_eq!(json!([pruned["held_out"], pruned["items"], against["against"]]), json!([true, ALL.len(), "tiny"]));
    for figure in ["kl", "nll", "untouched_nll", "delta_nll", "delta_nll_low", "delta_nll_high", "flips"] {
        assert!(
            masked[figure].is_number() && against[figure] == masked[figure] && pruned[figure] == masked[figure],
            "{figure}"
        );
    }
    assert_eq!(list(&against["labels"]), list(&masked["labels"]));
    assert_eq!(scratch.kengine("rerun out --out again").summary()["same"], true);
    assert_eq!(scratch.job("score --input in.jsonl --against tiny").summary()["kl"], 0.0);
}

#[test]
fn models_with_other_vocabularies_are_refused() {
    let (scratch, _) = corpus();
    std::fs::rename(scratch.path("tiny"), scratch.path("other")).unwrap();
    scratch.add_model("tiny");
    scratch.edit_json("other/tokenizer.json", |tokenizer| {
        let vocabulary = &mut tokenizer["model"]["vocab"];
        (vocabulary["a"], vocabulary["b"]) = (vocabulary["b"].clone(), vocabulary["a"].clone());
    });
    scratch.job("score --input in.jsonl --against other").fails(&["--against other", "one vocabulary", "\"a\""]);
    scratch.job("score --input in.jsonl --against nowhere").fails(&["--against nowhere"]);

    assert!(!scratch.path("out").exists());
}
