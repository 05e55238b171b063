//! What is special about candle. The tests against transformers run on it too, through `also_on_candle!`.

use serde_json::json;

use crate::corpus::{ALL, corpus, spell};
use crate::fixtures::number;
use crate::scratch::{Scratch, candle_device};

/// Makes an expert's output 0 in every layer of `tiny`.
fn silence(scratch: &Scratch, expert: usize) {
    let mut file = scratch.bytes("tiny/model.safetensors");
    let (header_bytes, header) = safetensors::SafeTensors::read_metadata(&file).unwrap();
    for (_, tensor) in header.tensors().into_iter().filter(|(_, tensor)| tensor.shape == [7, 36, 21]) {
        let each = 36 * 21 * 2;
        file[8 + header_bytes + tensor.data_offsets.0 + expert * each..][..each].fill(0);
    }
    scratch.write("tiny/model.safetensors", file);
}

#[test]
fn a_sweep_does_not_report_the_noise_of_batch_shapes_as_an_effect() {
    let (scratch, _) = corpus();
    silence(&scratch, 2);
    let mut noise = 0.0;
    for flags in ["", "--scope token", "--precision bf16 --batch-tokens 29", "--precision bf16 --scope token"] {
        scratch.job(&format!("sweep --input in.jsonl --device {} {flags}", candle_device())).succeeds();
        for row in scratch.table("cells") {
            let effect = ["kl", "delta_nll", "delta_nll_high", "flips"].map(|name| number(&row[name]));
            if row["expert"] == 2 {
                assert!(effect == [0.0; 4] && number(&row["rerun"]) > 0.0, "{flags}: {row}");
                noise += number(&row["noise_kl"]);
            } else {
                assert!(effect[0] > 10.0 * number(&row["noise_kl"]), "{flags}: {row}");
            }
        }
    }
    assert!(noise > 0.0, "there was no noise to keep out");
    scratch.job("sweep --input in.jsonl").succeeds();
    assert!(scratch.table("cells").iter().all(|row| row["noise_kl"].is_null()));
}

#[test]
fn prune_measures_its_set_on_candle_too() {
    let (scratch, oracle) = corpus();
    scratch.job("sweep --input in.jsonl --proxies-only").succeeds();
    let line =
        format!("prune out --out small --device {} --remove {}", candle_device(), spell(&oracle.0["pruned"]["cells"]));
    oracle.assert_effect(&scratch.kengine(&line).summary(), &oracle.0["pruned"]["sums"], &ALL, "jointly");
}

#[test]
fn a_device_that_is_not_there_is_named_before_any_download() {
    let scratch = Scratch::new();
    let cause = if cfg!(feature = "cuda") { "--device cuda:99" } else { "built without CUDA" };
    scratch.job("run --model some/model --device cuda:99").fails(&[cause]);
    for device in ["gpu", "cuda:", "cuda:-1"] {
        scratch.job(&format!("run --device {device}")).fails(&["cpu, cuda, cuda:N or candle-cpu"]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_model_that_does_not_fit_is_refused_with_its_size() {
    let scratch = Scratch::new();
    // A sparse file in which the tied embedding takes 2^24 * 2^15 * 2 bytes, or 1099.5 GB.
    let (vocabulary, hidden) = (1u64 << 24, 1 << 15);
    let (_, header) = safetensors::SafeTensors::read_metadata(&scratch.bytes("tiny/model.safetensors")).unwrap();
    let (mut grown, mut end) = (json!({}), 0);
    for (name, tensor) in header.tensors() {
        let size = |(axis, &size): (usize, &usize)| match size {
            301 => vocabulary,
            36 if name.contains(["q_proj", "o_proj"][axis.min(1)]) => 36,
            36 => hidden,
            other => other as u64,
        };
        let shape: Vec<u64> = tensor.shape.iter().enumerate().map(size).collect();
        let start = end;
        end += 2 * shape.iter().product::<u64>();
        grown[name] = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
    }
    let header = grown.to_string();
    scratch.write("tiny/model.safetensors", [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat());
    let file = std::fs::File::options().write(true).open(scratch.path("tiny/model.safetensors")).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
    scratch.edit_json("tiny/config.json", |config| {
        (config["vocab_size"], config["hidden_size"], config["head_dim"]) =
            (json!(vocabulary), json!(hidden), json!(6));
    });
    scratch.job(&format!("run --prompt a --device {}", candle_device())).fails(&["1099.6 GB of weights", "is free"]);
}
