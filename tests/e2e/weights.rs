//! Weights that another program changes while a job uses them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use kengine_base::{CancelToken, ErrorKind};
use kengine_study::{Session, ablate};
use serde_json::json;

use crate::scratch::Scratch;
use crate::session::AtStart;

const WEIGHTS: &str = "tiny/model.safetensors";

fn overwrite(path: &Path) {
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(&[0; 64], file.metadata().unwrap().len() - 64).unwrap();
}

fn overwrite_in_secret(path: &Path) {
    let (modified, moved) = (path.metadata().unwrap().modified().unwrap(), path.with_extension("moved"));
    fs::rename(path, &moved).unwrap();
    overwrite(&moved);
    File::options().write(true).open(moved).unwrap().set_modified(modified).unwrap();
}

fn truncate(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(0).unwrap();
}

#[test]
fn every_job_stops_and_names_the_file() {
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("port", "--precision bf16").succeeds();
    scratch.kengine("sweep --model tiny --input in.jsonl --out map").succeeds();
    scratch.write("manifest", "7 6 1 0 0 67 125 208 298 231 120\n");
    for (damage, cause) in
        [(overwrite as fn(&Path), "was changed"), (overwrite_in_secret, "was changed"), (truncate, "was truncated")]
    {
        let path = scratch.path(WEIGHTS);
        let session = Session::new(Arc::new(AtStart(move || damage(&path))), CancelToken::default());
        let check = |error: anyhow::Error| {
            assert!(format!("{error:#}").contains(&format!("{WEIGHTS} {cause}")), "{error:#}");
            assert_eq!(ErrorKind::of(&error), ErrorKind::Model);
            scratch.add_model("tiny");
        };
        for line in [
            "run --input @in.jsonl --max-tokens 3",
            "score --input @in.jsonl",
            "sweep --input @in.jsonl",
            "record --follow @ref",
            "explain @ref @port",
            "prune @map --keep 5 --out @out",
        ] {
            check(scratch.perform(&session, &scratch.plan(&format!("{line} --model @tiny"))).unwrap_err());
            assert_eq!(scratch.json("out/run.json")["finished"], false, "{line}");
        }
        let plan = ablate::Plan {
            model: scratch.plan("run --model @tiny").model().unwrap().clone(),
            manifest: Some(scratch.path("manifest")),
            out: Some(scratch.path("records")),
            route_trace: None,
            schema: ablate::Schema::One,
            force: false,
        };
        check(ablate::ablate(&session, &plan).unwrap_err());
        assert!(!scratch.path("records").exists());
    }
}

#[test]
fn the_command_exits_with_2_and_a_file_that_is_only_replaced_does_no_harm() {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &vec![json!({"input_ids": Vec::from_iter(0..300)}); 3000]);
    let mut launch = scratch.job("score --input in.jsonl");
    let mut child = launch.0.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    while !scratch.path("out/run.json").exists() {
        assert!(child.try_wait().unwrap().is_none());
    }
    truncate(&scratch.path(WEIGHTS));
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8(output.stderr).unwrap().contains(&format!("{WEIGHTS} was truncated")));

    let scratch = Scratch::with_reference("tiny");
    let nll = scratch.job("score --input in.jsonl").summary()["nll"].clone();
    scratch.write("other", "other weights");
    let (other, weights) = (scratch.path("other"), scratch.path(WEIGHTS));
    let replace = move || {
        fs::set_permissions(&weights, weights.metadata().unwrap().permissions()).unwrap();
        fs::rename(&other, &weights).unwrap();
    };
    let session = Session::new(Arc::new(AtStart(replace)), CancelToken::default());
    scratch.perform(&session, &scratch.plan("score --model @tiny --input @in.jsonl")).unwrap();
    assert_eq!(scratch.json("out/run.json")["summary"]["nll"], nll);
}
