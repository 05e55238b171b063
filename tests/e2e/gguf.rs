//! Files from llama.cpp's converter and quantiser, against transformers with the values that they stand for.

use std::collections::BTreeSet;

use serde_json::{Value as Json, json};

use crate::families::{MODES, ablation, assert_nlls, nlls};
use crate::fixtures::{self, list, number};
use crate::scratch::Scratch;

also_on_gpu!(every_family_and_type_matches_transformers,);

fn files() -> (Scratch, Vec<(String, Json)>) {
    let scratch = Scratch::new();
    scratch.add_model("gguf");
    scratch.write_lines("in.jsonl", &[json!({"input_ids": fixtures::facts("families")["input_ids"]})]);
    (scratch, fixtures::facts("gguf")["models"].as_object().unwrap().clone().into_iter().collect())
}

#[test]
fn every_family_and_type_matches_transformers() {
    let ((scratch, files), expected) = (files(), fixtures::tensors("gguf"));
    let types: BTreeSet<&str> =
        files.iter().flat_map(|(_, facts)| list(&facts["types"])).flat_map(Json::as_str).collect();
    assert_eq!(Vec::from_iter(types).join(" "), "BF16 F16 F32 Q4_0 Q4_1 Q4_K Q5_0 Q5_1 Q5_K Q6_K Q8_0");
    for (name, facts) in &files {
        let model = format!("--model gguf/{name}.gguf");
        for batch in [512, 1] {
            assert_nlls(&nlls(&scratch, &format!("{model} --batch-tokens {batch}")), &expected[name], name);
        }
        for (mode, cells) in MODES {
            let case = format!("{name} {mode}");
            assert_nlls(&nlls(&scratch, &format!("{model} {}", ablation(mode, cells))), &expected[&case], &case);
        }
        scratch.job(&format!("run {model} --input in.jsonl --max-tokens 4 --ignore-eos")).succeeds();
        assert_eq!(scratch.table("generations")[0]["generated_ids"], facts["generated_ids"], "{name}");
    }
    assert_nlls(&nlls(&scratch, "--model gguf/split-00001-of-00002.gguf"), &expected["olmoe"], "split");
}

#[test]
fn no_bit_depends_on_batches_or_the_kernel_and_a_sweep_equals_a_plain_run() {
    let (scratch, files) = files();
    for model in files.iter().map(|(name, _)| format!("--model gguf/{name}.gguf")) {
        let plain = nlls(&scratch, &model);
        for flags in ["--batch-tokens 1", "--batch-tokens 7 --threads 3", "--kernel portable"] {
            assert!(nlls(&scratch, &format!("{model} {flags}")) == plain, "{model} {flags}");
        }
        let alone = scratch.job(&format!("score {model} --input in.jsonl {}", ablation("zero", "1:2"))).summary();
        scratch.job(&format!("sweep {model} --input in.jsonl --layers 1 --experts 2")).succeeds();
        assert_eq!(number(&scratch.table("cells")[0]["kl"]), number(&alone["kl"]), "{model}");
    }
    scratch.kengine("sweep --model gguf/olmoe.gguf --input in.jsonl --proxies-only --out map").succeeds();
    scratch.kengine("prune map --keep 4 --by reap --out small").fails(&["ends in .gguf"]);
}

#[test]
fn a_file_brings_its_tokenizer_and_template() {
    let ((scratch, files), facts) = (files(), fixtures::facts("gguf"));
    let mut items: Vec<Json> = list(&facts["texts"]).iter().map(|text| json!({"text": text})).collect();
    items.push(json!({"messages": [{"role": "user", "content": facts["texts"][0]}]}));
    scratch.write_lines("in.jsonl", &items);
    for (name, facts) in files {
        scratch.job(&format!("run --model gguf/{name}.gguf --input in.jsonl --max-tokens 1")).succeeds();
        let got: Vec<Json> = scratch.table("generations").iter().map(|row| row["input_ids"].clone()).collect();
        assert_eq!(json!(got[..3]), facts["input_ids"], "{name}");
        assert_eq!(got[3], facts["chat_ids"], "{name}");
    }
}

#[test]
fn sentence_piece_puts_a_space_after_a_special_token_as_at_the_start() {
    let ((scratch, _), facts) = (files(), fixtures::facts("gguf"));
    let (text, alone) = (facts["texts"][0].as_str().unwrap(), list(&facts["models"]["mixtral"]["input_ids"][0]));
    scratch.job("run --model gguf/mixtral.gguf --max-tokens 0").arg(&format!("--prompt=<s>{text}")).succeeds();
    assert_eq!(list(&scratch.table("generations")[0]["input_ids"])[1..], *alone);
}

#[test]
fn a_faulty_file_is_refused_with_the_cause() {
    let (scratch, _) = files();
    let whole = scratch.bytes("gguf/olmoe.gguf");
    let edited = |old: &[u8], new: &[u8]| {
        let at = whole.windows(old.len()).position(|window| window == old).unwrap();
        [&whole[..at], new, &whole[at + new.len()..]].concat()
    };
    let router = [&b"blk.0.ffn_gate_inp.weight\x02\0\0\0"[..], &32u64.to_le_bytes(), &6u64.to_le_bytes()].concat();
    for (bytes, cause) in [
        (whole[..whole.len() - 40].to_vec(), "truncated at"),
        (whole[..500].to_vec(), "truncated at 500 bytes"),
        (b"version https://git-lfs.github.com/spec/v1".to_vec(), "Git LFS"),
        (scratch.bytes("tiny/model.safetensors"), "not a GGUF file"),
        (edited(b"GGUF\x03", b"GGUF\x01"), "version 2 or 3"),
        (edited(b"olmoe", b"bloom"), "\"bloom\""),
        (edited(b"olmoe.rope.freq_base", b"olmoe.rope.freq_bass"), "olmoe.rope.freq_bass is set"),
        (edited(b"olmoe.block_count", b"other.block_count"), "olmoe.block_count is missing"),
        (edited(b"blk.1.attn_k_norm", b"blk.1.attn_x_norm"), "blk.1.attn_k_norm.weight is missing"),
        (edited(&router, &[&router[..], &[18]].concat()), "blk.0.ffn_gate_inp.weight is of an IQ3 type"),
        (scratch.bytes("gguf/split-00001-of-00002.gguf"), "one of 2 parts"),
    ] {
        scratch.write("bad.gguf", bytes);
        scratch.job("score --model bad.gguf --input in.jsonl").fails(&["bad.gguf", cause]);
    }

    scratch.write("other.gguf", edited(b"\x04\0\0\0\0\0\0\0olmo", b"\x04\0\0\0\0\0\0\0poro"));
    scratch.job("run --model other.gguf --prompt hello").fails(&["(gpt2, poro)", "only input_ids"]);
    assert_nlls(&nlls(&scratch, "--model other.gguf"), &fixtures::tensors("gguf")["olmoe"], "no tokenizer");
}
