//! The real model, which the first run downloads (2.7 GB).

use serde_json::Value as Json;

use crate::fixtures::{self, assert_near, list};
use crate::scratch::{SAVE_LOGITS, Scratch, gpu_device};

// Granite is too large for the emulator.
#[cfg(feature = "cuda")]
also_on_gpu!(greedy_tokens_and_log_probabilities_match_transformers,);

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
        assert_eq!((scratch.logits(pass).len(), best.len()), (24, 24), "{name}");
        for (logits, (ids, log_probabilities)) in scratch.logits(pass).iter().zip(best) {
            let got = log_softmax(logits);
            for (&id, &expected) in ids.iter().zip(log_probabilities) {
                assert_near(got[id as usize], expected.into(), 1e-3, name);
            }
        }
    }
}

#[test]
fn bf16_is_no_further_from_f32_than_in_transformers() {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &[fixtures::facts("granite")["passage"]["item"].clone()]);
    let log_probabilities = |flags: &str| {
        scratch.online(&format!("score --input in.jsonl --out out --force {flags} {SAVE_LOGITS}")).succeeds();
        scratch.logits(0).iter().map(|logits| log_softmax(logits)).collect::<Vec<_>>()
    };
    let (exact, limit) = (log_probabilities(""), fixtures::number(&fixtures::facts("precision")["granite_kl"]));
    for device in ["cpu"].into_iter().chain(cfg!(feature = "cuda").then(gpu_device)) {
        let rounded = log_probabilities(&format!("--precision bf16 --device {device}"));
        let terms = exact.iter().flatten().zip(rounded.iter().flatten()).map(|(p, q)| p.exp() * (p - q));
        let kl = terms.sum::<f64>() / exact.len() as f64;
        println!("{device}: a KL of {kl:.2e}, against {limit:.2e}");
        assert!(kl > 1e-5 && kl <= limit);
    }
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - log_total).collect()
}
