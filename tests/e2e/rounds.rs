//! `prune --rounds`.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};

use crate::corpus::{corpus, spell};
use crate::fixtures::{index, list, number};
use crate::scratch::Scratch;

fn swept() -> Scratch {
    let (scratch, _) = corpus();
    scratch.kengine("sweep --model tiny --input in.jsonl --method gradient --mode mask --out map").succeeds();
    scratch
}

fn prune(scratch: &Scratch, flags: &str) -> Json {
    scratch.kengine(&format!("prune map {flags} --out small --force")).summary()
}

/// The loop does by hand what a round does, with the probe whose sums are checked against autograd.
#[test]
fn each_round_removes_the_experts_that_cost_least_on_the_masked_model() {
    let scratch = swept();
    // The sweep's own corpus has only the right choice of each question.
    let mut removed = list(&prune(&scratch, "--keep 6")["removed"]).to_vec();
    for round in 1..3 {
        let mask = format!("--probe ablate --set ablate.mode=mask --set ablate.cells={}", spell(&json!(removed)));
        let estimate = "--probe g=expert-gradients --set g.mode=mask --set g.kl=true";
        scratch.job(&format!("score --input map/corpus.jsonl {mask} {estimate} --seed {round}")).succeeds();
        let mut costs = BTreeMap::<[usize; 2], f64>::new();
        for row in scratch.table("g/gradients") {
            *costs.entry([index(&row["layer"]), index(&row["expert"])]).or_default() +=
                number(&row["kl"]) + 2.0 * number(&row["draw_squares"]);
        }
        for layer in 0..3 {
            let own = costs.iter().filter(|(cell, _)| cell[0] == layer);
            removed.push(json!(own.min_by(|a, b| a.1.total_cmp(b.1)).unwrap().0));
        }
    }
    removed.sort_by_key(|cell| [index(&cell[0]), index(&cell[1])]);
    let summary = prune(&scratch, "--keep 4 --rounds 3");
    assert_eq!(json!([summary["removed"], summary["rounds"], summary["experts"]]), json!([removed, 3, 4]));
    assert_eq!(scratch.job("score --input in.jsonl --model small --against tiny").summary()["kl"], summary["kl"]);
    assert!(!scratch.path("small/progress").exists());

    let many = prune(&scratch, "--keep 4 --rounds 50 --batch-tokens 9 --threads 1");
    assert_eq!(json!([many["removed"], many["rounds"]]), json!([removed, 3]));
}

#[test]
fn a_thin_ranking_gets_a_warning_and_impossible_rounds_an_error() {
    let scratch = swept();
    let line = |flags: &str| scratch.kengine(&format!("prune map --keep 5 {flags} --out small --force"));
    line("--rounds 2 --by reap").fails(&["--rounds needs --keep and --by kl"]);
    line("--rounds 2 --precision bf16").fails(&["--rounds", "--precision f32"]);
    line("--held-out nowhere.jsonl").fails(&["--held-out", "nowhere.jsonl"]);
    assert!(!scratch.path("small").exists());
    assert!(line("--by mean-norm").succeeds().stderr.contains("rests on few tokens"));
    assert!(line("--held-out in.jsonl").succeeds().stderr.contains("held-out items too"));
    assert!(!line("--by random").succeeds().stderr.contains("rests on few tokens"));
}
