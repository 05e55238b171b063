//! A sweep that is killed.

use std::process::Stdio;

use serde_json::json;

use crate::scratch::Scratch;

const SWEEP: &str = "sweep --model tiny --input in.jsonl --format jsonl --scope token --samples 2000 --confirm 6";

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    let item = |item: u32| json!({"input_ids": (0..90).map(|at| (item * 53 + at * at * 7) % 301).collect::<Vec<_>>()});
    scratch.write_lines("in.jsonl", &(0..100).map(item).collect::<Vec<_>>());
    scratch
}

/// Kills the sweep once it has written to that ledger, and returns its folder.
fn kill_at(scratch: &Scratch, flags: &str, parent: &str, ledger: &str) -> String {
    let mut child =
        scratch.kengine(&format!("{SWEEP} {flags}")).0.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let entries = |path: std::path::PathBuf| std::fs::read_dir(path).into_iter().flatten().flatten();
    loop {
        assert!(child.try_wait().unwrap().is_none(), "it ended before {ledger} was written");
        for folder in entries(scratch.path(parent)) {
            let is_written = |file: std::fs::DirEntry| {
                file.file_name().to_string_lossy().starts_with(ledger)
                    && file.metadata().is_ok_and(|file| file.len() > 0)
            };
            if entries(folder.path().join("progress")).any(is_written) {
                child.kill().and_then(|()| child.wait()).unwrap();
                return format!("{parent}/{}", folder.file_name().display());
            }
        }
    }
}

#[test]
fn the_same_command_resumes_to_the_same_result() {
    let scratch = scratch();
    assert_eq!(scratch.kengine(&format!("{SWEEP} --out whole")).summary()["resumed"], false);
    for (flags, parent) in [("--out runs/cut", "runs"), ("", "kengine-runs")] {
        let folders = ["survey", "effects", "confirmations"].map(|ledger| kill_at(&scratch, flags, parent, ledger));
        let folder = &folders[0];
        assert!(folders.iter().all(|other| other == folder));
        assert!(
            scratch.json(&format!("{folder}/run.json"))["finished"] == false
                && !scratch.path(&format!("{folder}/cells.jsonl")).exists()
        );
        scratch.kengine(&format!("prune {folder} --keep 5 --out small")).fails(&["unfinished"]);

        let summary = scratch.kengine(&format!("{SWEEP} {flags} --batch-tokens 300")).summary();
        assert_eq!(json!([summary["resumed"], summary["out"]]), json!([true, folder]));
        for file in ["cells.jsonl", "cell_items.jsonl", "agreement.jsonl", "sweep.json"] {
            assert!(scratch.bytes(&format!("{folder}/{file}")) == scratch.bytes(&format!("whole/{file}")), "{file}");
        }
        assert!(!scratch.path(&format!("{folder}/progress")).exists());
    }
    scratch.kengine(&format!("{SWEEP} --out runs/cut")).fails(&["holds earlier results"]);
}

#[test]
fn another_sweep_never_takes_over_its_sums() {
    let scratch = scratch();
    kill_at(&scratch, "--out runs/cut", "runs", "effects");
    let other = |flags: &str| scratch.kengine(&format!("{SWEEP} --out runs/cut {flags}"));
    for flags in ["--mode mask", "--seed 1", "--layers 1"] {
        other(flags).fails(&["an unfinished sweep of another", "--force"]);
    }
    scratch.write("other.jsonl", scratch.text("in.jsonl").replacen("[0,", "[1,", 1));
    let line = format!("{SWEEP} --out runs/cut").replace("in.jsonl", "other.jsonl");
    scratch.kengine(&line).fails(&["an unfinished sweep of another"]);
    // An edit that the fingerprint's sample missed would show only in the file's time.
    scratch.write("tiny/model.safetensors", scratch.bytes("tiny/model.safetensors"));
    other("").fails(&["an unfinished sweep of another"]);
    assert_eq!(other("--force").summary()["resumed"], false);
    scratch.kengine(&format!("{SWEEP} --out whole")).succeeds();
    assert_eq!(scratch.text("runs/cut/cells.jsonl"), scratch.text("whole/cells.jsonl"));
}
