//! A sweep or a pruning that is killed.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use kengine_base::{CancelToken, Reporter};
use kengine_store::Destination;
use kengine_store::plan::Plan;
use kengine_study::{Session, prune, sweep};
use serde_json::json;

use crate::scratch::{Scratch, files_under};

const SWEEP: &str = "sweep --model @tiny --input @in.jsonl --format jsonl --scope token --samples 2000 --confirm 6";

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    let item = |item: u32| json!({"input_ids": (0..90).map(|at| (item * 53 + at * at * 7) % 301).collect::<Vec<_>>()});
    scratch.write_lines("in.jsonl", &(0..100).map(item).collect::<Vec<_>>());
    scratch
}

/// Copies the folder as soon as a ledger has been written to. The copy is what a kill at that moment would leave.
struct Killer {
    folder: PathBuf,
    ledger: &'static str,
    remains: OnceLock<BTreeMap<PathBuf, Vec<u8>>>,
    cancel: CancelToken,
}

impl Reporter for Killer {
    fn task_reaches(&self, _: u64) {
        let is_written = |file: fs::DirEntry| {
            file.file_name().to_string_lossy().starts_with(self.ledger) && file.metadata().unwrap().len() > 0
        };
        if fs::read_dir(self.folder.join("progress")).into_iter().flatten().flatten().any(is_written) {
            self.remains.get_or_init(|| files_under(&self.folder));
            self.cancel.cancel();
        }
    }
}

/// Runs or resumes a job in `folder`, and leaves it as if it had been killed once it had written to `ledger`.
fn kill_at(scratch: &Scratch, job: &str, folder: &str, ledger: &'static str) {
    let (folder, cancel) = (scratch.path(folder), CancelToken::default());
    let killer = Arc::new(Killer { folder: folder.clone(), ledger, remains: OnceLock::new(), cancel: cancel.clone() });
    let destination = Destination { out: Some(folder.clone()), ..Destination::default() };
    let session = Session::new(killer.clone(), cancel);
    let _ = match scratch.plan(&format!("{job} --out unused")) {
        Plan::Sweep(plan) => sweep::sweep(&session, &plan, &destination).map(drop),
        Plan::Prune(plan) => prune::prune(&session, &plan, &destination).map(drop),
        _ => panic!("this job cannot resume"),
    };
    fs::remove_dir_all(folder).unwrap();
    for (path, contents) in killer.remains.get().expect("the ledger was never written") {
        scratch.write(path.to_str().unwrap(), contents);
    }
}

#[test]
fn the_same_command_resumes_to_the_same_result() {
    let scratch = scratch();
    assert_eq!(scratch.anchored(&format!("{SWEEP} --out whole")).summary()["resumed"], false);
    for (flags, folder) in [("--out runs/cut", "runs/cut"), ("", "kengine-runs/sweep-20250101-000000")] {
        ["survey", "effects", "confirmations"].into_iter().for_each(|ledger| kill_at(&scratch, SWEEP, folder, ledger));
        assert!(
            scratch.json(&format!("{folder}/run.json"))["finished"] == false
                && !scratch.path(&format!("{folder}/cells.jsonl")).exists()
        );
        scratch.kengine(&format!("prune {folder} --keep 5 --out small")).fails(&["unfinished"]);

        let summary = scratch.anchored(&format!("{SWEEP} {flags} --batch-tokens 300")).summary();
        assert_eq!(json!([summary["resumed"], summary["out"]]), json!([true, folder]));
        for file in ["cells.jsonl", "cell_items.jsonl", "agreement.jsonl", "sweep.json"] {
            assert!(scratch.bytes(&format!("{folder}/{file}")) == scratch.bytes(&format!("whole/{file}")), "{file}");
        }
        assert!(!scratch.path(&format!("{folder}/progress")).exists());
    }
    scratch.anchored(&format!("{SWEEP} --out runs/cut")).fails(&["holds earlier results"]);
}

#[test]
fn another_sweep_never_takes_over_its_sums() {
    let scratch = scratch();
    kill_at(&scratch, SWEEP, "runs/cut", "effects");
    let other = |flags: &str| scratch.anchored(&format!("{SWEEP} --out runs/cut {flags}"));
    for flags in ["--mode mask", "--seed 1", "--layers 1"] {
        other(flags).fails(&["an unfinished sweep of another", "--force"]);
    }
    scratch.write("other.jsonl", scratch.text("in.jsonl").replacen("[0,", "[1,", 1));
    let line = format!("{SWEEP} --out runs/cut").replace("in.jsonl", "other.jsonl");
    scratch.anchored(&line).fails(&["an unfinished sweep of another"]);
    // An edit that the fingerprint's sample missed would show only in the file's time.
    scratch.write("tiny/model.safetensors", scratch.bytes("tiny/model.safetensors"));
    other("").fails(&["an unfinished sweep of another"]);
    assert_eq!(other("--force").summary()["resumed"], false);
    scratch.anchored(&format!("{SWEEP} --out whole")).succeeds();
    assert_eq!(scratch.text("runs/cut/cells.jsonl"), scratch.text("whole/cells.jsonl"));
}

#[test]
fn force_resumes_and_restart_begins_again() {
    let scratch = scratch();
    scratch.anchored(&format!("{SWEEP} --out whole")).succeeds();
    for (folder, flags, is_resumed) in [("forced", "--force", true), ("again", "--restart", false)] {
        kill_at(&scratch, SWEEP, folder, "effects");
        assert_eq!(scratch.anchored(&format!("{SWEEP} --out {folder} {flags}")).summary()["resumed"], is_resumed);
        assert_eq!(scratch.text(&format!("{folder}/cells.jsonl")), scratch.text("whole/cells.jsonl"));
    }
    scratch.anchored(&format!("{SWEEP} --out whole --restart")).fails(&["holds earlier results"]);
}

#[test]
fn resuming_in_another_format_spares_the_users_file() {
    let scratch = scratch();
    kill_at(&scratch, SWEEP, "runs/cut", "effects");
    scratch.write("runs/cut/cells.csv", "mine");
    let line = format!("{SWEEP} --out runs/cut").replace("--format jsonl", "--format csv");
    scratch.anchored(&line).fails(&["cells.csv"]);
    assert_eq!(scratch.text("runs/cut/cells.csv"), "mine");
    std::fs::remove_file(scratch.path("runs/cut/cells.csv")).unwrap();
    assert_eq!(scratch.anchored(&line).summary()["resumed"], true);
}

#[test]
fn a_gradient_sweep_and_a_pruning_in_rounds_resume_to_the_same_result() {
    let scratch = scratch();
    let sweep = "sweep --model @tiny --input @in.jsonl --format jsonl --method gradient --mode mask --audit 2";
    for (job, whole, ledgers, file) in [
        (sweep, "map", ["effects", "confirmations"], "cell_items.jsonl"),
        ("prune @map --keep 4 --rounds 3", "small", ["rounds", "rounds"], "pruning.json"),
    ] {
        scratch.anchored(&format!("{job} --out {whole}")).succeeds();
        let cut = format!("cut-{whole}");
        ledgers.into_iter().for_each(|ledger| kill_at(&scratch, job, &cut, ledger));
        scratch.anchored(&format!("{job} --out {cut} --seed 1")).fails(&["holds an unfinished"]);
        let printed = scratch.anchored(&format!("{job} --out {cut} --batch-tokens 300")).succeeds();
        assert!(printed.stderr.contains("Resuming"), "{}", printed.stderr);
        assert!(scratch.bytes(&format!("{cut}/{file}")) == scratch.bytes(&format!("{whole}/{file}")), "{file}");
    }
}
