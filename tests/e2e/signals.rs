//! Ctrl-C, and the shells' completions.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::scratch::Scratch;

#[test]
fn a_signal_leaves_an_unfinished_folder_whose_tables_can_be_read() {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &vec![json!({"input_ids": Vec::from_iter(0..300)}); 3000]);
    for (signal, status) in [("-INT", 130), ("-TERM", 143)] {
        let mut launch =
            scratch.kengine(&format!("score --model tiny --input in.jsonl --probe route-dump --out {status}"));
        let mut child = launch.0.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let routes = scratch.path(&format!("{status}/route-dump/routes.parquet"));
        while !routes.exists() {
            assert!(child.try_wait().unwrap().is_none());
        }
        assert!(Command::new("sh").args(["-c", &format!("kill {signal} {}", child.id())]).status().unwrap().success());
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        assert!(
            String::from_utf8(output.stderr)
                .unwrap()
                .ends_with(&format!("interrupted: the run in {status} is unfinished\n"))
        );
        assert_eq!(scratch.json(&format!("{status}/run.json"))["finished"], false);
        for table in [routes, scratch.path(&format!("{status}/tokens.parquet"))] {
            parquet::file::reader::SerializedFileReader::new(std::fs::File::open(table).unwrap()).unwrap();
        }
    }
}

#[test]
fn bash_completes_a_flag() {
    let scratch = Scratch::new();
    scratch.write("completions", scratch.kengine("completions bash").succeeds().stdout);
    let script = "source completions; COMP_WORDS=(kengine sweep --sha); COMP_CWORD=2; _kengine kengine --sha sweep; echo $COMPREPLY";
    let output = Command::new("bash").args(["-c", script]).current_dir(scratch.path("")).output().unwrap();
    assert_eq!(output.stdout, b"--shard\n");
}
