use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value as Json, json};

use crate::corpus::{ALL, corpus, spell};
use crate::fixtures::{index, list, number};
use crate::scratch::{Launch, Scratch};

fn sweep(scratch: &Scratch, flags: &str) {
    let model = if flags.contains("--model") { "" } else { "--model tiny" };
    scratch.kengine(&format!("sweep --input in.jsonl --out map --force --format jsonl {model} {flags}")).succeeds();
}

fn prune(scratch: &Scratch, flags: &str) -> Launch {
    scratch.kengine(&format!("prune map --out small --force {flags}"))
}

fn assert_scores_as_the_mask(scratch: &Scratch, model: &str, summary: &Json) {
    let scored = |flags: &str| {
        let nll = scratch.job(&format!("score --input in.jsonl {flags}")).summary()["nll"].clone();
        (nll, scratch.table("tokens").iter().map(|row| json!([row["nll"], row["margin"]])).collect::<Vec<_>>())
    };
    let cells = spell(&scratch.json("small/pruning.json")["removed"]);
    let masked = scored(&format!("--model {model} --probe ablate --set ablate.mode=mask --set ablate.cells={cells}"));
    assert_eq!(scored("--model small"), masked);
    assert_eq!(summary["nll"], masked.0);
}

#[test]
fn a_list_is_measured_jointly_and_the_checkpoint_scores_as_its_mask() {
    let (scratch, oracle) = corpus();
    sweep(&scratch, "--proxies-only --layers 1");
    let (cells, text) = (&oracle.0["pruned"]["cells"], spell(&oracle.0["pruned"]["cells"]));
    scratch.write("cells.txt", format!("\u{feff}{}\r\n\r\n", text.replace(',', "\r\n")));
    scratch.write("cells.json", format!("{:#}", json!({"removed": cells})));
    for list in [&text, "cells.txt", "cells.json", "earlier.json"] {
        let summary = prune(&scratch, &format!("--remove {list}")).summary();
        assert_eq!(summary["removed"], *cells);
        oracle.assert_effect(&summary, &oracle.0["pruned"]["sums"], &ALL, list);
        assert_scores_as_the_mask(&scratch, "tiny", &summary);
        scratch.write("earlier.json", scratch.bytes("small/pruning.json"));
    }
    prune(&scratch, "--remove small/pruning.json").fails(&["would destroy small/pruning.json"]);
    assert_eq!(scratch.json("small/config.json")["num_local_experts"], 5);
    assert_eq!(scratch.json("small/pruning.json")["kept"]["1"], json!([1, 2, 4, 5, 6]));
    let [weights, config] =
        ["model.safetensors", "config.json"].map(|file| scratch.path("small").join(file).metadata().unwrap());
    assert_eq!(weights.permissions(), config.permissions());
    assert!(prune(&scratch, &format!("--remove {text}")).succeeds().stdout.contains("with a KL of"));
}

#[test]
fn each_ranking_removes_its_lowest() {
    let (scratch, oracle) = corpus();
    sweep(&scratch, "--mode mask");
    let total =
        |cell: &str, at: usize| list(&oracle.0["mask sequence"][cell]).iter().map(|sums| number(&sums[at])).sum();
    type Worth<'a> = &'a dyn Fn(&str) -> f64;
    let rankings: [(&str, Worth); 5] = [
        ("", &|cell| total(cell, 1)),
        ("--by delta-nll", &|cell| total(cell, 0)),
        ("--by reap", &|cell| number(&oracle.0["proxies"][cell]["reap"])),
        ("--by mean-norm", &|cell| number(&oracle.0["proxies"][cell]["mean_norm"])),
        ("--by frequency", &|cell| number(&oracle.0["proxies"][cell]["routed"])),
    ];
    for (by, worth) in rankings {
        let summary = prune(&scratch, &format!("--keep 3 {by}")).summary();
        let is_outranked = |&[layer, expert]: &[usize; 2]| {
            let standing = |expert: usize| (worth(&format!("{layer}:{expert}")), std::cmp::Reverse(expert));
            (0..7).filter(|&other| standing(other) > standing(expert)).count() >= 3
        };
        assert_eq!(
            summary["removed"],
            json!((0..21).map(|at| [at / 7, at % 7]).filter(is_outranked).collect::<Vec<_>>())
        );
        assert_scores_as_the_mask(&scratch, "tiny", &summary);
    }
    let random =
        |seed: u32| prune(&scratch, &format!("--keep 4 --by random --seed {seed}")).summary()["removed"].clone();
    assert!(random(1) == random(1) && random(1) != random(2));
    assert_eq!(prune(&scratch, "--keep 7").summary()["kl"], 0.0);
}

#[test]
fn shards_and_other_types_are_pruned_too() {
    let (scratch, oracle) = corpus();
    scratch.write_lines("in.jsonl", &[oracle.0["items"][1].clone()]);
    // The earlier checkpoint's single file and tokenizer must not outlive it.
    for (model, keep) in [("tiny", 4), ("tiny-f16-shards", 3), ("tiny-f32", 1)] {
        scratch.add_model(model);
        scratch.edit_json(&format!("{model}/config.json"), |config| config["num_experts_per_tok"] = json!(1));
        sweep(&scratch, &format!("--model {model} --scope token"));
        assert_scores_as_the_mask(&scratch, model, &prune(&scratch, &format!("--keep {keep}")).summary());
        assert_eq!(scratch.path("small/tokenizer.json").exists(), model == "tiny");
    }
}

#[test]
fn unobserved_experts_are_named() {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &[json!({"input_ids": [7, 9]})]);
    sweep(&scratch, "");
    let warnings = prune(&scratch, "--keep 4").succeeds().stderr;
    assert!(warnings.contains("9 of the removed experts are unobserved") && warnings.contains("3 of the kept"));
    let cells = scratch.lines("map/cells.jsonl");
    for cell in list(&scratch.json("small/pruning.json")["unobserved"]) {
        assert_eq!(cells[7 * index(&cell[0]) + index(&cell[1])]["routed"], 0);
    }
}

#[test]
fn an_expert_that_only_prompts_chose_is_not_taken_for_idle() {
    let (scratch, oracle) = corpus();
    let ids = &oracle.0["items"][1]["input_ids"];
    scratch.write_lines("in.jsonl", &[json!({"input_ids": ids, "kengine.prompt_length": 69})]);
    sweep(&scratch, "--scope token");
    let warnings = prune(&scratch, "--keep 4").succeeds().stderr;
    assert!(
        warnings.contains("12 of the kept") && warnings.contains("only prompts") && warnings.contains("mode is zero")
    );
    assert_eq!(scratch.json("small/pruning.json")["unobserved"], json!([]));
    assert!(!prune(&scratch, "--keep 4 --by frequency").succeeds().stderr.contains("unobserved"));

    let scored = scratch.job("score --input map/corpus.jsonl").summary();
    assert_eq!(
        json!([scored["tokens"], scored["nll"]]),
        json!([1, scratch.json("map/run.json")["summary"]["untouched_nll"]])
    );
    scratch.write_lines("in.jsonl", &[json!({"input_ids": ids, "kengine.prompt_length": 70})]);
    scratch.job("score --input in.jsonl").fails(&["a token on each side"]);
}

#[test]
fn a_confirmation_can_only_protect_an_expert() {
    let (scratch, oracle) = corpus();
    sweep(&scratch, "--mode mask --scope token --confirm 21");
    let worth = |layer: usize, expert: usize| {
        let total =
            |scope: &str| list(&oracle.0[scope][format!("{layer}:{expert}")]).iter().map(|sums| number(&sums[0])).sum();
        f64::max(total("mask token"), total("mask sequence"))
    };
    let is_outranked =
        |&[layer, expert]: &[usize; 2]| (0..7).filter(|&other| worth(layer, other) > worth(layer, expert)).count() >= 4;
    let expected: Vec<_> = (0..21).map(|at| [at / 7, at % 7]).filter(is_outranked).collect();
    assert_eq!(prune(&scratch, "--keep 4 --by delta-nll").summary()["removed"], json!(expected));
}

#[test]
fn a_model_that_was_edited_since_the_sweep_is_refused() {
    let (scratch, _) = corpus();
    sweep(&scratch, "--proxies-only");
    scratch.edit_json("map/run.json", |record| record["summary"]["untouched_nll"] = json!(1.5));
    prune(&scratch, "--keep 4 --by reap").fails(&["not the model that was swept", "was 1.5"]);
    assert!(!scratch.path("small/config.json").exists());
    let mut weights = scratch.bytes("tiny/model.safetensors");
    let middle = weights.len() / 2;
    weights[middle] ^= 1;
    scratch.write("tiny/model.safetensors", weights);
    prune(&scratch, "--keep 4 --by reap").fails(&["its weights differ"]);
}

#[test]
fn force_never_destroys_what_the_job_reads() {
    let (scratch, _) = corpus();
    sweep(&scratch, "--proxies-only");
    prune(&scratch, "--keep 4 --by reap").succeeds();
    let corpus = scratch.text("in.jsonl");
    for (line, file) in [
        ("score --model small --input in.jsonl --out small", "small/config.json"),
        ("sweep --model tiny --input corpus.jsonl --out .", "corpus.jsonl"),
        ("run --model tiny --input ./items.jsonl --format jsonl --out .", "items.jsonl"),
    ] {
        if file.ends_with("jsonl") {
            scratch.write(file, &corpus);
        }
        let before = scratch.bytes(file);
        scratch.kengine(&format!("{line} --force")).fails(&["would destroy", file]);
        assert_eq!(scratch.bytes(file), before);
    }
}

#[test]
fn what_cannot_be_pruned_is_refused() {
    let (scratch, _) = corpus();
    scratch.add_model("tiny-f32");
    prune(&scratch, "--keep 4").fails(&["map is no run folder"]);
    sweep(&scratch, "--layers 0,1");
    prune(&scratch, "--keep 4").fails(&["no figures for the cell 2:0"]);
    sweep(&scratch, "--proxies-only");
    for (flags, cause) in [
        ("", "--keep N or --remove"),
        ("--keep 4", "only proxies"),
        ("--keep 2 --by reap", "must be from 3"),
        ("--keep 8 --by reap", "to the 7 experts"),
        ("--keep 4 --by reap --model tiny-f32", "not the model that was swept"),
        ("--remove 0:1,1:1", "1 experts of layer 1 and 0 of layer 2"),
        ("--remove 0:1,1:1,2:7", "expert 7 does not exist"),
        ("--remove 0:1,0:1", "given twice"),
        ("--remove absent.txt", "cannot open absent.txt"),
        ("--remove [1]", "pairs"),
    ] {
        prune(&scratch, flags).fails(&[cause]);
    }
    for folder in ["tiny", "map", "./tiny/"] {
        scratch
            .kengine(&format!("prune map --keep 4 --by reap --force --out {folder}"))
            .fails(&["is the folder of the"]);
    }
    scratch.kengine("prune map --keep 4 --by reap --out tiny-f32").fails(&["no earlier run wrote it", "--force"]);
    scratch.job("score --input in.jsonl").succeeds();
    scratch.kengine("prune out --keep 4 --out small").fails(&["holds no sweep"]);

    std::fs::rename(scratch.path("tiny"), scratch.path("moved")).unwrap();
    prune(&scratch, "--keep 4 --by reap").fails(&["--model says where"]);
    let corpus = scratch.text("map/corpus.jsonl");
    for damaged in [corpus.replace("[7,9]", "[7,8]"), corpus.replace("[7,9]", "[7,999]"), corpus.replace("[7,9]", "[]")]
    {
        scratch.write("map/corpus.jsonl", damaged);
        prune(&scratch, "--keep 4 --by reap --model moved").fails(&["not the corpus that was swept"]);
    }
    assert!(!scratch.path("small").exists());
    scratch.write("map/corpus.jsonl", corpus.replace('\n', "\r\n"));
    prune(&scratch, "--keep 4 --by reap --model moved").succeeds();
}

#[test]
fn prediction_layers_stay_unless_their_experts_would_not_fit_the_config() {
    let (scratch, weights) = (Scratch::new(), "glm4_moe/model.safetensors");
    scratch.write_lines("in.jsonl", &[json!({"input_ids": [5, 9, 20, 31, 7, 8]})]);
    for (tensor, removed, fate) in [
        ("eh_proj", true, "kept"),
        ("mlp.experts.0.up_proj", false, "kept"),
        ("mlp.experts.0.up_proj", true, "dropped"),
    ] {
        scratch.add_model("glm4_moe");
        scratch.edit_json("glm4_moe/config.json", |config| config["num_nextn_predict_layers"] = json!(1));
        let (name, bytes) = (format!("model.layers.3.{tensor}.weight"), scratch.bytes(weights));
        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.retain(|(name, _)| !name.starts_with("model.layers.3."));
        tensors.push((name.clone(), TensorView::new(Dtype::BF16, vec![2], &[1, 2, 3, 4]).unwrap()));
        scratch.write(weights, safetensors::serialize(tensors, None).unwrap());

        sweep(&scratch, "--model glm4_moe --proxies-only");
        let config = scratch.json("glm4_moe/config.json");
        let keep = index(&config["n_routed_experts"]) - if removed { index(&config["n_group"]) } else { 0 };
        let printed = prune(&scratch, &format!("--keep {keep} --by reap --json")).succeeds();
        assert!(printed.stdout.contains(fate) && printed.stderr.contains("layers are dropped") == (fate == "dropped"));
        let (written, is_kept) = (scratch.bytes("small/model.safetensors"), fate == "kept");
        assert_eq!(SafeTensors::deserialize(&written).unwrap().tensor(&name).is_ok(), is_kept);
        assert_eq!(scratch.json("small/config.json")["num_nextn_predict_layers"], usize::from(is_kept));
        scratch.job("score --input in.jsonl --model small").succeeds();
    }
}
