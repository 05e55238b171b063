//! Recurrent layers on items that cross several snapshots of their state. The tiny models' decays are slow.

use serde_json::json;

use crate::corpus::cell;
use crate::families::{MODES, ablation, assert_nlls, nlls};
use crate::fixtures::{self, list};
use crate::scratch::{SAVE_LOGITS, Scratch};

/// Calls `check` with a folder that holds each model and the oracle's 300 tokens.
fn each_model(check: impl Fn(&Scratch, &str)) {
    let (scratch, facts) = (Scratch::new(), fixtures::facts("long"));
    let names = facts["models"].as_object().unwrap().keys();
    assert_eq!(names.len(), 7);
    for name in names {
        scratch.add_model(name);
        scratch.write_lines("in.jsonl", &[json!({"input_ids": facts["input_ids"]})]);
        check(&scratch, name);
    }
}

#[test]
fn a_long_item_matches_transformers() {
    let expected = fixtures::tensors("long");
    each_model(|scratch, name| {
        assert_nlls(&nlls(scratch, &format!("--model {name}")), &expected[name], name);
        let (masked, case) = (format!("--model {name} {}", ablation("mask", MODES[3].1)), format!("{name} mask"));
        assert_nlls(&nlls(scratch, &masked), &expected[&case], &case);
    });
}

#[test]
fn prefill_and_decode_give_the_same_bits_beside_other_items() {
    each_model(|scratch, name| {
        let tokens = list(&scratch.lines("in.jsonl")[0]["input_ids"]).to_vec();
        let run = |items: &[&[serde_json::Value]], count: usize| {
            scratch.write_lines("in.jsonl", &Vec::from_iter(items.iter().map(|ids| json!({"input_ids": ids}))));
            let flags = format!("--model {name} --max-tokens {count} --batch-tokens 45 --ignore-eos {SAVE_LOGITS}");
            scratch.job(&format!("run --input in.jsonl {flags}")).succeeds();
            scratch.logits(items.len() - 1)
        };
        let decoded = run(&[&tokens[200..], &tokens[7..8], &tokens[..2]], 140);
        let generated = list(&scratch.table("generations")[2]["generated_ids"]).to_vec();
        for fed in [1, 62, 63, 139] {
            assert!(run(&[&[&tokens[..2], &generated[..fed]].concat()], 1)[0] == decoded[fed], "{name} {fed}");
        }
    });
}

#[test]
fn a_sweep_at_sequence_scope_has_the_bits_of_plain_runs() {
    each_model(|scratch, name| {
        // The second item repeats one token, so that most experts are first chosen after a few snapshots.
        let item = scratch.lines("in.jsonl").remove(0);
        let late = [&vec![json!(3); 150][..], &list(&item["input_ids"])[..100]].concat();
        scratch.write_lines("in.jsonl", &[item, json!({"input_ids": late})]);
        let sweep = |batch: usize| {
            scratch.job(&format!("sweep --model {name} --input in.jsonl --layers 1 --batch-tokens {batch}")).succeeds();
            scratch.table("cells")
        };
        let cells = sweep(4096);
        assert_eq!(sweep(70), cells, "{name}");
        for row in cells {
            let flags = ablation(row["mode"].as_str().unwrap(), &cell(&row));
            let plain = scratch.job(&format!("score --model {name} --input in.jsonl {flags}")).summary();
            assert_eq!([&row["delta_nll"], &row["kl"]], [&plain["delta_nll"], &plain["kl"]], "{name} {flags}");
        }
    });
}
