//! `--shard` and `merge`.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use crate::corpus::corpus;
use crate::fixtures::{index, list, number};
use crate::scratch::Scratch;

/// Returns their folders, last first.
fn shards(scratch: &Scratch, job: &str, count: usize) -> String {
    let run = |index: usize| {
        scratch
            .kengine(&format!("{job} --shard {index}/{count} --out s{index} --force --threads {}", 1 + index % 2))
            .succeeds();
        format!("s{index} ")
    };
    (0..count).rev().map(run).collect()
}

fn files(scratch: &Scratch, folder: &str) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in std::fs::read_dir(scratch.path(folder)).unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            files.extend(
                self::files(scratch, &format!("{folder}/{name}"))
                    .into_iter()
                    .map(|(own, bytes)| (format!("{name}/{own}"), bytes)),
            );
        } else if name != "run.json" {
            files.insert(name, std::fs::read(entry.path()).unwrap());
        }
    }
    files
}

/// Returns the files that differ.
fn merged_and_whole(scratch: &Scratch, job: &str, count: usize) -> Vec<String> {
    let job = format!("{job} --model tiny --input in.jsonl");
    let folders = shards(scratch, &job, count);
    let mut summaries = [format!("{job} --out whole"), format!("merge {folders} --out merged")]
        .map(|line| scratch.kengine(&format!("{line} --force")).summary());
    summaries.iter_mut().for_each(|summary| summary["out"] = Json::Null);
    assert_eq!(summaries[0], summaries[1], "{job}");
    let [whole, merged] = ["whole", "merged"].map(|folder| files(scratch, folder));
    assert!(whole.keys().eq(merged.keys()) && whole.contains_key("report.html"), "{job}: {:?}", merged.keys());
    whole.into_iter().filter(|(name, bytes)| merged[name] != *bytes).map(|(name, _)| name).collect()
}

#[test]
fn a_merged_sweep_has_the_bytes_of_the_whole() {
    let (scratch, _) = corpus();
    for (flags, count) in [
        ("--by domain", 3),
        ("--scope token --mode swap --samples 5 --confirm 4 --format csv", 4),
        ("--together 0:1,2:3 --random-sets 4 --by domain --format jsonl", 2),
        ("--proxies-only", 2),
        ("--method gradient --by domain --audit 3 --confirm 4", 3),
        ("--method gradient --mode swap --audit 2 --by domain --format csv", 9),
        ("--layers 1 --experts 0-1 --precision bf16", 3),
        ("--mode mask", 1),
    ] {
        assert_eq!(merged_and_whole(&scratch, &format!("sweep {flags}"), count), [""; 0], "{flags}");
    }
    scratch.kengine("prune merged --keep 5 --out small").succeeds();
    scratch.kengine("rerun merged --out again").succeeds();
    scratch.kengine("prune s0 --keep 5 --out other").fails(&["merge them first"]);
}

#[test]
fn a_merged_score_has_the_bytes_of_the_whole() {
    let (scratch, _) = corpus();
    let ablate = "--probe ablate --set ablate.cells=1:2 --probe expert-stats";
    for (flags, count) in [(ablate, 3), ("--format csv --by domain", 9), ("--format jsonl --against tiny", 2)] {
        let mut different = merged_and_whole(&scratch, &format!("score {flags}"), count);
        different.retain(|name| name != "probes.log");
        assert_eq!(different, [""; 0], "{flags}");
    }
}

#[test]
fn a_probes_rows_are_merged_in_some_order() {
    let (scratch, _) = corpus();
    let job = format!("score --format jsonl --probe route-dump --probe stage-dump {}", crate::scratch::SAVE_LOGITS);
    for name in merged_and_whole(&scratch, &job, 3) {
        assert!(name.ends_with(".jsonl") && name.contains('/'), "{name}");
        let [whole, merged] = ["whole", "merged"].map(|folder| {
            let mut lines: Vec<String> = scratch.text(&format!("{folder}/{name}")).lines().map(str::to_owned).collect();
            lines.sort();
            lines
        });
        assert_eq!(whole, merged);
    }
    scratch.job("score --input in.jsonl --probe expert-atlas --shard 0/2").fails(&["expert-atlas could not be merged"]);
    assert!(!scratch.path("out").exists());
}

#[test]
fn shards_of_a_sweep_are_balanced_by_cost() {
    let (scratch, _) = corpus();
    shards(&scratch, "sweep --model tiny --input in.jsonl --format jsonl", 2);
    let layers_run = |shard: &str| {
        let cells = scratch.lines(&format!("{shard}/cells.jsonl"));
        cells.iter().map(|cell| number(&cell["rerun"]) * (3 - index(&cell["layer"])) as f64).sum::<f64>()
    };
    let ratio = layers_run("s0") / layers_run("s1");
    assert!((0.75..1.33).contains(&ratio), "{ratio}");
}

#[test]
fn shards_that_are_not_one_whole_job_are_refused() {
    let (scratch, oracle) = corpus();
    let job = "score --model tiny --input in.jsonl --format jsonl";
    shards(&scratch, job, 2);
    let refuses = |folders: &str, cause: &str| {
        scratch.kengine(&format!("merge {folders} --out merged")).fails(&[cause]);
        assert!(!scratch.path("merged").exists());
    };
    refuses("s0", "missing: 1/2");
    refuses("s0 s1 s1", "shard 1/2 is repeated");
    scratch.kengine("merge s0 s1 --out s1 --force").fails(&["would destroy"]);
    scratch.write_lines("other.jsonl", &list(&oracle.0["items"])[1..]);
    scratch.add_model("olmoe");
    scratch.write("ids.jsonl", r#"{"input_ids": [1, 2]}"#);
    for (line, cause) in [
        (format!("{job} --shard 1/3"), "number of shards"),
        (format!("{job} --shard 1/2 --precision bf16"), "precision"),
        (format!("{job} --shard 1/2 --device candle-cpu"), "device"),
        (format!("{job} --shard 1/2 --seed 1"), "--seed"),
        (format!("{job} --shard 1/2 --probe route-dump"), "probes"),
        (format!("{job} --shard 1/2").replace("in.jsonl", "other.jsonl"), "input"),
        (format!("{job} --shard 1/2").replace("format jsonl", "format csv"), "--format"),
        (format!("{job} --shard 1/2").replace("score", "sweep"), "job"),
        ("score --model olmoe --input ids.jsonl --shard 1/2".into(), "model"),
        (job.into(), "no shard"),
    ] {
        scratch.kengine(&format!("{line} --out other --force")).succeeds();
        refuses("s0 other", cause);
    }
    scratch.write("s1/tokens.jsonl", "");
    refuses("s0 s1", "tokens.jsonl is missing or has changed");
    scratch.edit_json("s1/run.json", |record| record["finished"] = false.into());
    refuses("s0 s1", "unfinished");
    for shard in ["2/2", "0/0", "1", "0/5000"] {
        scratch.job(&format!("score --input in.jsonl --shard {shard}")).fails(&["--shard"]);
    }
}

#[test]
fn sums_are_not_merged_under_a_plan_that_did_not_make_them() {
    let scratch = Scratch::with_reference("tiny");
    for index in 0..2 {
        scratch.kengine(&format!("sweep --model tiny --input in.jsonl --shard {index}/2 --out {index}")).succeeds();
        scratch.edit_json(&format!("{index}/run.json"), |record| record["plan"]["design"]["mode"] = "mask".into());
    }
    scratch.kengine("merge 0 1").fails(&["its plan is not what the rest of its record says"]);
}
