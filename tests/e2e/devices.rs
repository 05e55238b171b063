//! Whole jobs on the GPU backend. The tests against transformers run on it too, through `also_on_gpu!`.

use serde_json::json;

use crate::corpus::{ALL, corpus, spell};

use crate::scratch::{ON_GPU, Scratch, gpu_device};

#[test]
fn jobs_give_the_tables_of_the_cpu_at_any_batch_size() {
    let (scratch, _) = corpus();
    ON_GPU.set(true);
    for (line, table) in [
        ("sweep --layers 1", "cells"),
        ("sweep --layers 1 --scope token --mode mask", "cells"),
        ("sweep --layers 1 --precision bf16 --kernel portable", "cells"),
        ("sweep --method gradient --mode swap --draws 2 --confirm 0 --audit 0", "cells"),
        ("sweep --layers 1 --experts 2,3 --mode route-around", "cells"),
        ("score --probe ablate --set ablate.cells=1:2", "tokens"),
    ] {
        let [cpu, gpu] = ["cpu".into(), format!("{} --batch-tokens 29", gpu_device())].map(|device| {
            scratch.job(&format!("{line} --input in.jsonl --device {device}")).succeeds();
            scratch.table(table)
        });
        assert!(!cpu.is_empty() && gpu == cpu, "{line}");
        assert!(gpu.iter().all(|row| row["noise_kl"].is_null()), "{line}");
    }
}

#[test]
#[cfg(not(feature = "cuda"))]
fn a_device_that_runs_out_of_memory_or_stops_is_an_error() {
    let (scratch, _) = corpus();
    ON_GPU.set(true);
    let job = || scratch.job("score --input in.jsonl");
    job().env("KENGINE_EMULATOR_BYTES", "1000000").fails(&["--device candle-cpu", "needs 1.1 GB", "--device cpu"]);
    job().env("KENGINE_GPU_EMULATOR", "false").fails(&["the emulated GPU stopped"]);
}

#[test]
fn prune_measures_its_set_on_gpu_too() {
    let (scratch, oracle) = corpus();
    scratch.job("sweep --input in.jsonl --proxies-only").succeeds();
    ON_GPU.set(true);
    let line =
        format!("prune out --out small --device {} --remove {}", gpu_device(), spell(&oracle.0["pruned"]["cells"]));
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
    scratch.job(&format!("run --prompt a --device {}", gpu_device())).fails(&["1099.6 GB of weights", "is free"]);
}
