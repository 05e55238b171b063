//! The real model, which the first run downloads (2.7 GB).

use serde_json::Value as Json;

use crate::fixtures::{self, assert_near, list};
use crate::scratch::{SAVE_LOGITS, Scratch};

#[test]
fn greedy_tokens_and_log_probabilities_match_transformers() {
    let (scratch, expected, tensors) = (Scratch::new(), fixtures::facts("granite"), fixtures::tensors("granite"));
    let cases = expected.as_object().unwrap();
    assert!(list(&cases["passage"]["input_ids"]).len() > 256);
    scratch.write_lines("in.jsonl", &cases.values().map(|case| case["item"].clone()).collect::<Vec<Json>>());
    scratch.online(&format!("run --input in.jsonl --max-tokens 24 --out out {SAVE_LOGITS}")).succeeds();

    for (pass, (name, case)) in cases.iter().enumerate() {
        for field in ["input_ids", "generated_ids", "text"] {
            assert_eq!(scratch.table("generations")[pass][field], case[field], "{name}");
        }
        let best = tensors[&format!("{name}.ids")].iter().zip(&tensors[&format!("{name}.log_probabilities")]);
        for (logits, (ids, log_probabilities)) in scratch.logits(pass).iter().zip(best) {
            let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
            for (&id, &expected) in ids.iter().zip(log_probabilities) {
                assert_near(f64::from(logits[id as usize]) - log_total, expected.into(), 1e-3, name);
            }
        }
    }
}
