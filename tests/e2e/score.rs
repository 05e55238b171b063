use serde_json::{Value as Json, json};

use crate::corpus::{ALL, DOMAINS, Oracle, corpus, spell};
use crate::fixtures::{self, TOLERANCE, assert_near, index, list, number};
use crate::scratch::Scratch;

also_on_gpu!(
    every_kind_of_item_scores_as_in_transformers,
    a_probe_that_writes_is_compared_with_the_untouched_model,
    reading_probes_and_no_cells_give_the_bits_of_no_probe,
);

const SCORE: &str = "score --input in.jsonl";

/// `prefix` is that of the columns to check.
fn assert_tokens(table: &[Json], oracle: &Oracle, model: &str, prefix: &str) {
    let mut rows = table.iter();
    for (item, choices) in list(&oracle.0[model]).iter().enumerate() {
        for (choice, expected) in list(choices).iter().enumerate() {
            let (tokens, first) = (list(&expected["input_ids"]), index(&expected["first"]));
            for (at, gold) in tokens[first..].iter().enumerate() {
                let row = rows.next().unwrap();
                let choice = (list(choices).len() > 1).then_some(choice);
                let place = json!([row["item"], row["choice"], row["position"], row["gold"]]);
                assert_eq!(place, json!([item, choice, first - 1 + at, gold]));
                let column = |name: &str| &row[format!("{prefix}{name}")];
                for name in ["nll", "margin"] {
                    assert_near(number(column(name)), number(&expected[name][at]), TOLERANCE, name);
                }
                assert_eq!(*column("argmax"), expected["argmax"][at]);
                assert_eq!(*column("correct"), expected["argmax"][at] == *gold);
            }
        }
    }
    assert!(rows.next().is_none());
}

#[test]
fn every_kind_of_item_scores_as_in_transformers() {
    let (scratch, oracle) = corpus();
    let summary = scratch.job(SCORE).summary();
    assert_tokens(&scratch.table("tokens"), &oracle, "untouched", "");
    let labels = scratch.table("labels");
    assert_eq!((json!(labels), labels.len()), (summary["labels"].clone(), 3));
    for (figures, (value, items)) in labels.iter().zip(DOMAINS).chain([(&summary, (None, &ALL[..]))]) {
        assert_eq!((figures["value"].as_str(), number(&figures["tokens"])), (value, oracle.tokens(items)));
        assert_near(number(&figures["perplexity"]).ln(), oracle.nll("untouched", items), 1e-5, "perplexity");
        assert!(["untouched_nll", "delta_nll", "kl", "flips"].iter().all(|name| figures[name].is_null()));
    }
    assert!(scratch.table("tokens").iter().all(|row| row["kl"].is_null() && row["untouched_correct"].is_null()));
}

#[test]
fn accuracy_counts_tokens_and_questions() {
    let (scratch, oracle) = corpus();
    // transformers' own continuation is right at every token, and the last one is then made wrong.
    let greedy = &fixtures::facts("hooks");
    let mut tokens = [list(&greedy["input_ids"]), list(&greedy["generated_ids"])].concat();
    *tokens.last_mut().unwrap() = json!(0);
    scratch.write_lines("in.jsonl", &[json!({"input_ids": tokens})]);
    let summary = scratch.job(SCORE).summary();
    let correct: Vec<bool> = scratch.table("tokens").iter().map(|row| row["correct"] == true).collect();
    assert_eq!(correct, [false, false, false, false, true, true, true, false]);
    assert_eq!(json!([summary["token_accuracy"], summary["choice_accuracy"]]), json!([0.375, null]));

    let nlls: Vec<Vec<f64>> = list(&oracle.0["untouched"][3])
        .iter()
        .map(|choice| list(&choice["nll"]).iter().map(number).collect())
        .collect();
    let least = |cost: fn(&[f64]) -> f64| (0..3).min_by(|&a, &b| cost(&nlls[a]).total_cmp(&cost(&nlls[b]))).unwrap();
    let picks = [least(|nlls| nlls.iter().sum()), least(|nlls| nlls.iter().sum::<f64>() / nlls.len() as f64)];
    for answer in 0..3 {
        let mut item = oracle.0["items"][3].clone();
        item["answer"] = json!(answer);
        scratch.write_lines("in.jsonl", &[item, json!({"text": "no question"})]);
        let summary = scratch.job(SCORE).summary();
        let accuracies = ["choice_accuracy", "choice_accuracy_per_token"].map(|name| number(&summary[name]));
        assert_eq!(accuracies, picks.map(|pick| f64::from(pick == answer)));
        assert_eq!(scratch.table("choices").iter().position(|row| row["picked"] == true), Some(picks[0]));
    }
}

#[test]
fn a_probe_that_writes_is_compared_with_the_untouched_model() {
    let (scratch, oracle) = corpus();
    let mask =
        format!("--probe ablate --set ablate.mode=mask --set ablate.cells={}", spell(&oracle.0["pruned"]["cells"]));
    let summary = scratch.job(&format!("{SCORE} {mask}")).summary();
    let table = scratch.table("tokens");
    assert_tokens(&table, &oracle, "masked", "");
    assert_tokens(&table, &oracle, "untouched", "untouched_");
    oracle.assert_effect(&summary, &oracle.0["pruned"]["sums"], &ALL, "all");
    for (figures, (_, items)) in list(&summary["labels"]).iter().zip(DOMAINS) {
        oracle.assert_effect(figures, &oracle.0["pruned"]["sums"], items, "a label");
        assert!(figures["delta_nll_low"].is_null());
    }
    let [low, mean, high] = ["delta_nll_low", "delta_nll", "delta_nll_high"].map(|name| number(&summary[name]));
    assert!(low < mean && mean < high);
    for flags in ["--batch-tokens 1", "--batch-tokens 37 --threads 3", "--kernel portable"] {
        let again = scratch.job(&format!("{SCORE} {mask} {flags}")).summary();
        assert_tokens(&scratch.table("tokens"), &oracle, "masked", "");
        assert!(again == summary && scratch.table("tokens") == table, "{flags}");
    }
    assert_ne!(scratch.job(&format!("{SCORE} {mask} --seed 1")).summary()["delta_nll_low"], low);

    let stranger = scratch.job(&format!("{SCORE} --probe test.wasm --set test.act=edit-logits")).summary();
    assert!(number(&stranger["kl"]) > 0.01 && stranger["untouched_nll"] == summary["untouched_nll"]);
}

/// The NLL depends on every logit, and is written exactly.
fn bits(scratch: &Scratch, flags: &str) -> Vec<Json> {
    scratch.job(&format!("{SCORE} {flags}")).succeeds();
    scratch.table("tokens").iter().map(|row| json!([row["item"], row["nll"], row["margin"]])).collect()
}

#[test]
fn reading_probes_and_no_cells_give_the_bits_of_no_probe() {
    let (scratch, _) = corpus();
    let plain = bits(&scratch, "");
    assert_eq!(bits(&scratch, "--probe route-dump --probe stage-dump --probe expert-stats --probe bare.wasm"), plain);
    for mode in ["zero", "route-around", "swap", "mask"] {
        assert_eq!(bits(&scratch, &format!("--probe ablate --set ablate.mode={mode}")), plain);
        assert!(scratch.table("tokens").iter().all(|row| row["kl"] == 0.0));
    }
}

#[test]
fn an_items_cells_do_not_reach_its_neighbours() {
    let (scratch, oracle) = corpus();
    let of_item = |rows: &[Json], item: usize| rows.iter().filter(|row| row[0] == item).cloned().collect::<Vec<_>>();
    let plain = bits(&scratch, "");
    for (mode, cells) in [("zero", "0:1,1:2"), ("route-around", "0:1,1:2"), ("swap", "0:1:2"), ("mask", "0:1,1:2")] {
        let mut items = list(&oracle.0["items"]).to_vec();
        scratch.write_lines("in.jsonl", &items);
        let ablated = bits(&scratch, &format!("--probe ablate --set ablate.mode={mode} --set ablate.cells={cells}"));
        assert_ne!(of_item(&ablated, 1), of_item(&plain, 1));
        (items[1]["ablate.mode"], items[1]["ablate.cells"]) = (json!(mode), json!(cells));
        scratch.write_lines("in.jsonl", &items);
        for batch in [512, 9] {
            let mixed = bits(&scratch, &format!("--probe ablate --batch-tokens {batch}"));
            for item in ALL {
                assert_eq!(of_item(&mixed, item), of_item(if item == 1 { &ablated } else { &plain }, item), "{mode}");
            }
        }
    }
}

#[test]
fn with_chat_a_continuation_is_the_start_of_an_answer() {
    let (scratch, oracle) = corpus();
    scratch.write_lines("in.jsonl", &[json!({"prompt": "the sea", "continuation": "returns"})]);
    scratch.job(&format!("{SCORE} --chat")).succeeds();
    let (table, expected) = (scratch.table("tokens"), list(&oracle.sequence("untouched", 4)["nll"]));
    // The whole message also has an end token and a line break.
    assert_eq!(table.len(), expected.len() - 2);
    table.iter().zip(expected).for_each(|(row, nll)| assert_near(number(&row["nll"]), number(nll), TOLERANCE, "nll"));
}

#[test]
fn an_item_with_nothing_to_score_is_refused() {
    let scratch = Scratch::new();
    for (item, cause) in [
        (json!({"input_ids": [5]}), "2 tokens or more"),
        (json!({"text": ""}), "2 tokens or more"),
        (json!({"input_ids": [5, 301]}), "token 301 is out of range"),
        (json!({"input_ids": vec![5; 402]}), "too long"),
        (json!({"prompt": "a"}), "a prompt alone"),
        (json!({"prompt": "a", "continuation": ""}), "the continuation: it has no tokens"),
        (json!({"prompt": "a", "choices": ["b", ""], "answer": 0}), "choice 1: it has no tokens"),
        (json!({"messages": [{"role": "user", "content": "a"}]}), "must end with the assistant's"),
    ] {
        scratch.write_lines("in.jsonl", &[json!({"text": "a", "domain": 1}), item]);
        for job in ["score", "sweep"] {
            scratch.job(&format!("{job} --input in.jsonl")).fails(&["in.jsonl, line 2", cause]);
        }
    }
    scratch.job("score").fails(&["give --input"]);
    scratch.job("score --prompt a --chat").fails(&["--chat needs an answer"]);
    scratch.job("score --prompt a --by domain").fails(&["no item has that label"]);
    assert!(!scratch.path("out").exists());
}
