//! The run folder and its formats.

use std::fs::File;

use parquet::file::reader::{FileReader, SerializedFileReader};
use serde_json::json;

use crate::fixtures::{self, TOLERANCE, assert_near, assert_rows_near};
use crate::scratch::Scratch;

const RUN: &str = "run --model tiny --input in.jsonl --max-tokens 1 --out out";
const ALL_KINDS: &str = "--probe test.wasm --set test.act=outputs --force";

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &[json!({"input_ids": fixtures::facts("hooks")["input_ids"]})]);
    scratch
}

fn parquet_rows(scratch: &Scratch, name: &str) -> Vec<String> {
    let reader = SerializedFileReader::new(File::open(scratch.path(name)).unwrap()).unwrap();
    reader.get_row_iter(None).unwrap().map(|row| row.unwrap().to_string()).collect()
}

#[test]
fn every_kind_of_cell_in_every_format() {
    let scratch = scratch();
    scratch.kengine(&format!("{RUN} {ALL_KINDS}")).succeeds();
    assert_eq!(
        parquet_rows(&scratch, "out/test/kinds.parquet"),
        [
            "{b: true, u: 4294967295, i: -5, f: 0.1, d: 0.1, t: \"=a,\"b\"\n\", v: [0.1, -2E0], l: [7, -8]}",
            "{b: null, u: null, i: null, f: null, d: null, t: null, v: null, l: null}",
            "{b: false, u: 0, i: 0, f: NaN, d: -inf, t: \"\", v: [], l: []}",
        ]
    );
    assert!(parquet_rows(&scratch, "out/test/seen.parquet").is_empty());

    scratch.kengine(&format!("{RUN} {ALL_KINDS} --format jsonl")).succeeds();
    let tenth = f64::from(0.1f32);
    assert_eq!(
        scratch.table("test/kinds"),
        [
            json!({"b": true, "u": u32::MAX, "i": -5, "f": tenth, "d": 0.1, "t": "=a,\"b\"\n", "v": [tenth, -2.0], "l": [7, -8]}),
            json!({"b": null, "u": null, "i": null, "f": null, "d": null, "t": null, "v": null, "l": null}),
            json!({"b": false, "u": 0, "i": 0, "f": "NaN", "d": "-Infinity", "t": "", "v": [], "l": []}),
        ]
    );

    scratch.kengine(&format!("{RUN} {ALL_KINDS} --format csv")).succeeds();
    let first = format!("true,4294967295,-5,{tenth},0.1,\"'=a,\"\"b\"\"\n\",\"[{tenth},-2.0]\",\"[7,-8]\"");
    assert_eq!(
        scratch.text("out/test/kinds.csv"),
        format!("b,u,i,f,d,t,v,l\n{first}\n,,,,,,,\nfalse,0,0,NaN,-Infinity,,[],[]\n")
    );
}

#[test]
fn a_table_of_several_row_groups_is_whole() {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &vec![json!({"input_ids": vec![7; 300]}); 120]);
    scratch.kengine(&format!("{RUN} --probe route-dump")).succeeds();
    let reader = SerializedFileReader::new(File::open(scratch.path("out/route-dump/routes.parquet")).unwrap()).unwrap();
    assert!(reader.num_row_groups() > 1);
    let rows = parquet_rows(&scratch, "out/route-dump/routes.parquet");
    assert_eq!(rows.len(), 120 * 300 * 9);
    assert!(rows[rows.len() - 1].starts_with("{item: 119, position: 299, token: 7, layer: 2, rank: 2,"));
}

#[test]
fn streams_tensors_and_what_the_host_computes() {
    let scratch = scratch();
    scratch.kengine(&format!("{RUN} {ALL_KINDS}")).succeeds();
    let saved = fixtures::read_tensors(&scratch.path("out/test/saved.safetensors"));
    assert_eq!(saved["own"], [[1.0, 2.0], [3.0, 4.0]]);
    let expected = &fixtures::tensors("hooks")["logits"][4..5];
    assert_rows_near(&saved["logits"], expected, "logits");
    let bytes: Vec<u8> = saved["logits"][0].iter().flat_map(|value| value.to_le_bytes()).collect();
    assert_eq!(scratch.bytes("out/test/bytes.bin"), [&b"ab"[..], &bytes, &bytes].concat());

    let mut ranked: Vec<(f64, f64)> =
        expected[0].iter().zip(0..).map(|(&value, id)| (f64::from(id), value.into())).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (mean, squares) =
        (ranked.iter().map(|pair| pair.1).sum::<f64>() / 301.0, ranked.iter().map(|pair| pair.1 * pair.1).sum::<f64>());
    let mut figures = vec![ranked[300].1, ranked[0].1, mean, squares.sqrt(), 0.0];
    figures.extend(ranked[..3].iter().flat_map(|&(id, value)| [id, value]));
    assert_eq!(saved["figures"][0].len(), figures.len());
    saved["figures"][0]
        .iter()
        .zip(figures)
        .for_each(|(&got, expected)| assert_near(got.into(), expected, TOLERANCE, "figures"));
}

#[test]
fn items_and_passes_explain_the_other_tables() {
    let scratch = Scratch::new();
    scratch.write_lines(
        "in.jsonl",
        &[
            json!({"id": "\u{1b}[2J", "input_ids": [3, 4], "n": 1, "item": "mine", "mixed": 1, "ablate.cells": "0:1"}),
            json!({"input_ids": [3], "n": 2.5, "mixed": [true], "gone.key": 1}),
        ],
    );
    let printed = scratch.job("run --input in.jsonl --max-tokens 2 --ignore-eos --probe ablate").succeeds();
    assert!(printed.stdout.starts_with("\\u{1b}[2J: ") && printed.stderr.contains("gone.key is only a label"));
    assert_eq!(
        scratch.table("items"),
        [
            json!({"item": 0, "id": "\u{1b}[2J", "prompt_length": 2, "n": 1.0, "label_item": "mine", "mixed": "1", "gone.key": null}),
            json!({"item": 1, "id": "1", "prompt_length": 1, "n": 2.5, "label_item": null, "mixed": "[true]", "gone.key": 1}),
        ]
    );
    let passes = scratch.table("passes");
    assert_eq!(
        json!([passes[0]["kind"], passes[0]["length"], passes[0]["options"]]),
        json!(["free", 4, "{\"ablate.cells\":\"0:1\"}"])
    );
    assert_eq!(json!([passes[1]["pass"], passes[1]["item"], passes[1]["options"]]), json!([1, 1, null]));

    let record = scratch.json("out/run.json");
    assert_eq!(
        json!([record["format_version"], record["finished"], record["precision"], record["device"]]),
        json!([1, true, "f32", "cpu"])
    );
    assert_eq!(json!([record["command"][1], record["model"]["family"]]), json!(["run", "granitemoe"]));
}

#[test]
fn earlier_results_go_only_with_force_and_other_files_never() {
    let scratch = scratch();
    scratch.write("out/notes.txt", "mine");
    scratch.kengine(&format!("{RUN} --probe route-dump")).succeeds();
    let first = scratch.text("out/run.json");
    scratch.kengine(RUN).fails(&["out holds earlier results", "--force"]);
    scratch.kengine(&format!("{RUN} --force --probe ablate --set ablate.cells=9:9")).fails(&["layer 9"]);
    scratch.write("out/bare/source.rs", "mine");
    scratch.kengine(&format!("{RUN} --force --probe bare.wasm")).fails(&["is in the way"]);
    assert!(scratch.text("out/run.json") == first && scratch.path("out/route-dump/routes.parquet").exists());

    scratch.edit_json("out/run.json", |record| {
        record["outputs"].as_array_mut().unwrap().extend([json!("../in.jsonl"), json!(".")])
    });
    scratch.kengine(&format!("{RUN} --force --format csv")).succeeds();
    let mut left: Vec<_> =
        std::fs::read_dir(scratch.path("out")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    left.sort();
    assert_eq!(
        left,
        [
            "_inputs",
            "bare",
            "generations.jsonl",
            "items.csv",
            "notes.txt",
            "passes.csv",
            "report.html",
            "run.json",
            "words.json"
        ]
    );
    scratch.kengine("run --model tiny --out in.jsonl --force").fails(&["not a folder"]);
}

#[test]
fn two_runs_cannot_share_a_folder() {
    let scratch = scratch();
    scratch.kengine(RUN).succeeds();
    let other = File::open(scratch.path("out")).unwrap();
    other.lock().unwrap();
    scratch.kengine(&format!("{RUN} --force")).fails(&["another kengine is writing to out"]);
}
