//! No command writes over what it reads, or over a file of the user's without being told to.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::scratch::{Scratch, files_under};

const MANIFEST: &str = "7 6 1 0 0 67 125 208 298 231 120\n";
const ABLATE: &str = "ablate --model tiny --manifest manifest";

/// The scratch folder has a recording `ref`, a sweep `map`, and the two shards `part-0` and `part-1` of a score.
fn scratch() -> Scratch {
    let scratch = Scratch::with_reference("tiny");
    scratch.write("manifest", MANIFEST);
    scratch.kengine("sweep --model tiny --input in.jsonl --out map").succeeds();
    for index in 0..2 {
        scratch
            .kengine(&format!("score --model tiny --input in.jsonl --shard {index}/2 --out part-{index}"))
            .succeeds();
    }
    scratch
}

#[track_caller]
fn assert_refused_untouched(scratch: &Scratch, line: &str, cause: &str) {
    let before = files_under(&scratch.path(""));
    scratch.kengine(line).fails(&[cause]);
    assert!(files_under(&scratch.path("")) == before, "{line}");
}

#[test]
fn no_single_file_output_lands_on_an_input_however_it_is_spelt() {
    let scratch = scratch();
    symlink("tiny", scratch.path("linked")).unwrap();
    symlink("tiny/tokenizer.json", scratch.path("soft")).unwrap();
    fs::hard_link(scratch.path("tiny/config.json"), scratch.path("hard")).unwrap();
    let record = "record --model tiny --input in.jsonl --max-tokens 9 --probe bare.wasm --out new --force --goldens";
    for target in ["tiny/config.json", "tiny/model.safetensors", "linked/./config.json", "map/../soft", "hard"] {
        for line in [&format!("{ABLATE} --force --out"), &format!("{ABLATE} --force --route-trace"), record] {
            assert_refused_untouched(&scratch, &format!("{line} {target}"), "would destroy");
        }
    }
    for line in
        [format!("{ABLATE} --force --out manifest"), format!("{record} in.jsonl"), format!("{record} bare.wasm")]
    {
        assert_refused_untouched(&scratch, &line, "would destroy");
    }
    // A new file of this name would be read instead of the shards.
    scratch.add_model("tiny-f16-shards");
    let line = "ablate --model tiny-f16-shards --manifest manifest --out tiny-f16-shards/model.safetensors";
    assert_refused_untouched(&scratch, line, "would destroy");
    scratch.write("mine/mine.wasm", scratch.bytes("bare.wasm"));
    scratch.write("mine/probe.toml", "");
    symlink("mine/mine.wasm", scratch.path("mine.kprobe")).unwrap();
    assert_refused_untouched(&scratch, "probe pack mine --out mine.kprobe", "is no bundle");
}

#[test]
fn no_run_folder_lands_on_an_input() {
    let scratch = scratch();
    for name in ["items.jsonl", "cells.jsonl"] {
        scratch.write(&format!("home/{name}"), scratch.bytes("in.jsonl"));
    }
    scratch.write("home/pruning.json", "0:1,1:2,2:0");
    scratch.write("home/route-dump/probe.wasm", scratch.bytes("bare.wasm"));
    for line in [
        "run --model tiny --input home/items.jsonl --format jsonl --out home",
        "score --model tiny --input home/items.jsonl --format jsonl --out home",
        "record --model tiny --input home/items.jsonl --max-tokens 2 --format jsonl --out home",
        "sweep --model tiny --input home/cells.jsonl --format jsonl --out home",
        "run --model tiny --probe route-dump --probe home/route-dump/probe.wasm --out home",
        "run --model tiny --probe route-replay --set route-replay.from=ref --out ref",
        "record --model tiny --follow ref --out ref",
        "compare ref ref --out ref",
        "explain ref ref --out ref",
        "rerun map --out map",
        "merge part-0 part-1 --out part-1",
        "prune map --keep 5 --out map",
        "prune map --keep 5 --out tiny",
        "prune map --remove home/pruning.json --out home",
    ] {
        assert_refused_untouched(&scratch, &format!("{line} --force"), "would destroy");
    }
}

#[test]
fn a_file_of_the_users_goes_only_with_force() {
    let scratch = scratch();
    for line in [
        "run --model tiny --max-tokens 2",
        "score --model tiny --input in.jsonl",
        "sweep --model tiny --input in.jsonl",
        "record --model tiny --follow ref",
        "compare ref ref",
        "explain ref ref",
        "rerun map",
        "merge part-0 part-1",
        "prune map --keep 5",
    ] {
        scratch.write("mine/report.html", "my own");
        assert_refused_untouched(&scratch, &format!("{line} --out mine"), "mine");
    }
    scratch.write("notes", "my own");
    for line in [
        &format!("{ABLATE} --out"),
        &format!("{ABLATE} --route-trace"),
        "record --model tiny --input in.jsonl --max-tokens 9 --out new --goldens",
    ] {
        assert_refused_untouched(&scratch, &format!("{line} notes"), "--force");
    }
}

#[test]
fn of_two_ablations_with_one_output_only_the_first_succeeds() {
    let scratch = scratch();
    let mut launch = scratch.kengine("ablate --model tiny --manifest - --out records --force");
    let mut first = launch.0.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    // This is more than a pipe holds, so the write returns only once the first job is reading.
    let mut manifest = first.stdin.take().unwrap();
    manifest.write_all(format!("{MANIFEST}{}", "\n".repeat(1 << 18)).as_bytes()).unwrap();
    scratch.kengine(&format!("{ABLATE} --out records --force")).fails(&["another kengine is writing to records"]);
    drop(manifest);
    assert!(first.wait().unwrap().success());
    assert!(scratch.text("records").contains("\"item\":7"));
}

#[test]
fn a_job_that_is_killed_while_it_writes_leaves_nothing_hidden_and_nothing_for_ever() {
    let scratch = scratch();
    scratch.write("manifest", (0..200).map(|item| format!("{item}{}", &MANIFEST[1..])).collect::<String>());
    let kengine = env!("CARGO_BIN_EXE_kengine");
    for line in ["prune map --keep 5", "merge part-0 part-1", ABLATE] {
        let names = || Vec::from_iter(files_under(&scratch.path("place")).into_keys());
        let line = format!("{line} --out place/out --force");
        scratch.kengine(&line).succeeds();
        let whole = names();
        fs::remove_dir_all(scratch.path("place")).unwrap();

        // The system kills a process whose file passes this size.
        let mut limited = Command::new("sh");
        limited.args(["-c", &format!("ulimit -c 0; ulimit -f 64; exec {kengine} {line}")]);
        limited.envs(scratch.kengine("").0.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let status = limited.current_dir(scratch.path("")).output().unwrap().status;
        assert!(status.signal().is_some(), "{line}: {status}");
        let is_hidden = |path: &PathBuf| path.strip_prefix(scratch.path("")).unwrap().to_string_lossy().contains("/.");
        let is_large = |path: &PathBuf| File::open(path).unwrap().metadata().unwrap().len() > 0;
        assert!(!names().iter().any(|path| is_hidden(path) && is_large(path)), "{line}: {:?}", names());

        scratch.kengine(&line).succeeds();
        assert_eq!(names(), whole, "{line}");
        fs::remove_dir_all(scratch.path("place")).unwrap();
    }
}
