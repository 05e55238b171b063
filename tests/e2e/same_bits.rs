//! A token's logits depend on its own item and on nothing else.

use serde_json::{Value as Json, json};

use crate::fixtures::{self, list};
use crate::scratch::{SAVE_LOGITS, Scratch};

const RUN: &str = "run --input in.jsonl --max-tokens 10 --ignore-eos";
const PRECISIONS: [&str; 2] = ["--precision f32", "--precision bf16"];

fn long_prompt() -> Vec<Json> {
    list(&fixtures::facts("checkpoints")["tiny"]["input_ids"]).to_vec()
}

fn bits(scratch: &Scratch, items: &[&[Json]], pass: usize, flags: &str) -> Vec<Vec<u32>> {
    scratch.write_lines("in.jsonl", &items.iter().map(|ids| json!({"input_ids": ids})).collect::<Vec<_>>());
    scratch.job(&format!("{RUN} {flags} {SAVE_LOGITS}")).succeeds();
    scratch.logits(pass).iter().map(|row| row.iter().map(|value| value.to_bits()).collect()).collect()
}

#[test]
fn across_threads_chunks_neighbours_and_reading_probes() {
    let (scratch, prompt) = (Scratch::new(), long_prompt());
    for precision in PRECISIONS {
        let bits =
            |items: &[&[Json]], pass: usize, flags: &str| bits(&scratch, items, pass, &format!("{flags} {precision}"));
        let plain = bits(&[&prompt], 0, "--threads 1");
        for flags in [
            "--threads 2",
            "--threads 7",
            "--batch-tokens 1",
            "--batch-tokens 7",
            "--batch-tokens 64",
            "--batch-tokens 193",
            "--probe route-dump --probe stage-dump --probe bare.wasm --probe test.wasm --set test.act=read",
            "--probe ablate",
        ] {
            assert!(bits(&[&prompt], 0, flags) == plain, "{flags}");
        }
        for flags in ["", "--batch-tokens 50"] {
            assert!(bits(&[&prompt[9..40], &prompt, &prompt[..1], &prompt[100..]], 1, flags) == plain, "{flags}");
        }
    }
}

#[test]
fn across_kernels() {
    let (scratch, prompt) = (Scratch::new(), long_prompt());
    let refusal = scratch.job("run").env("KENGINE_KERNEL", "none").fails(&["no kernel \"none\"", "portable"]).stderr;
    let nlls_and_kls = |flags: &str| {
        scratch.job(&format!("score --input in.jsonl --probe ablate --set ablate.cells=0:1,1:2 {flags}")).succeeds();
        scratch.table("tokens")
    };
    for model in ["tiny", "tiny-f16-shards", "tiny-f32"] {
        scratch.add_model(model);
        let fastest = bits(&scratch, &[&prompt], 0, &format!("--model {model}"));
        let scored = nlls_and_kls(&format!("--model {model}"));
        for kernel in refusal.trim().split_once("it can run ").unwrap().1.split(", ") {
            assert!(
                bits(&scratch, &[&prompt], 0, &format!("--model {model} --kernel {kernel}")) == fastest,
                "{kernel}"
            );
            assert_eq!(scratch.json("out/run.json")["kernel"], kernel);
            assert_eq!(nlls_and_kls(&format!("--model {model} --kernel {kernel}")), scored, "{kernel}");
        }
    }
}

#[test]
fn in_prefill_and_in_decode() {
    let (scratch, prompt) = (Scratch::new(), long_prompt());
    for precision in PRECISIONS {
        let decoded = bits(&scratch, &[&prompt], 0, precision);
        let generated = list(&scratch.table("generations")[0]["generated_ids"]).to_vec();
        for fed in [1, 6, 7, 9] {
            assert!(
                bits(&scratch, &[&[&prompt, &generated[..fed]].concat()], 0, precision)[0] == decoded[fed],
                "{fed}"
            );
        }
    }
}
