//! Every format, saved as people save it, gives the result of clean JSON Lines.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value as Json, json};

use crate::fixtures;
use crate::scratch::Scratch;

/// The files in `fixtures/inputs` hold these too.
fn items() -> Vec<Json> {
    vec![
        json!({"id": "007", "domain": "sea", "year": 1999, "text": "the café, by the \"sea\"; it’s wet"}),
        json!({"id": "b", "domain": "hills", "year": 2001, "text": "the rain\nreturns"}),
    ]
}

const CSV: &str = "id,domain,year,text\n007,sea,1999,\"the café, by the \"\"sea\"\"; it’s wet\"\nb,hills,2001,\"the rain\nreturns\"\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn scored(scratch: &Scratch, input: &str) -> [Vec<Json>; 3] {
    scratch.job(&format!("score --input {input}")).succeeds();
    ["items", "tokens", "labels"].map(|table| scratch.table(table))
}

fn scored_lines(scratch: &Scratch, items: &[Json]) -> [Vec<Json>; 3] {
    scratch.write_lines("clean.jsonl", items);
    scored(scratch, "clean.jsonl")
}

#[test]
fn every_table_format_gives_the_same_result() {
    let scratch = Scratch::new();
    let expected = scored_lines(&scratch, &items());
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>();
    let in_1252 = |letter: char| if letter == '’' { 0x92 } else { letter as u8 };
    let with = |delimiter: &str| CSV.replace(',', delimiter).replace(&format!("café{delimiter}"), "café,");
    let parquet = |name: &str| std::fs::read(fixtures::path("inputs").join(name)).unwrap();
    let files: [(&str, Vec<u8>, &str); 16] = [
        ("a.csv", CSV.into(), ""),
        ("a.tsv", with("\t").into(), ""),
        ("A.CSV", format!("\u{feff}Corpus, second draft;;;\n\n{};;;\n", with(";")).replace('\n', "\r\n").into(), ""),
        ("a.csv", CSV.replace("id,domain,year,text", "ID, Domain ,Year,TEXT ").into(), ""),
        ("a.csv", CSV.chars().map(in_1252).collect(), ""),
        ("a.txt", utf16(&format!("\u{feff}{}", with("\t"))), "--input-format tsv"),
        ("a.csv", utf16(CSV), ""),
        ("a.csv.gz", gzip(CSV.as_bytes()), ""),
        ("a.csv", CSV.replace(",text", ",The Body").into(), "--text-field the_body"),
        ("a.json", json!(items()).to_string().into(), ""),
        ("a.json", format!("{:#}", json!(items())).replace("\"text\"", "\"Text\"").into(), ""),
        ("a.json", items().iter().map(|item| format!("{item:#}\n")).collect::<String>().into(), ""),
        ("a", gzip(scratch.text("clean.jsonl").replace("\"text\"", "\"body\"").as_bytes()), "--text-field body"),
        ("a.parquet", parquet("snappy.parquet"), ""),
        ("a", parquet("zstd.parquet"), ""),
        ("a.parquet.gz", gzip(&parquet("gzip.parquet")), ""),
    ];
    for (case, (name, bytes, flags)) in files.into_iter().enumerate() {
        scratch.write(name, bytes);
        assert_eq!(scored(&scratch, &format!("{name} {flags}")), expected, "case {case}");
        scratch.kengine("rerun out --out again --force").succeeds();
    }
}

#[test]
fn lists_come_from_parquet_and_csv() {
    let scratch = Scratch::new();
    let chat = json!([{"role": "user", "content": "the sea"}, {"role": "assistant", "content": "the rain"}]);
    let items = [
        json!({"input_ids": [5, 9, 20]}),
        json!({"prompt": "the", "choices": [" sea", " rain"], "answer": 1}),
        json!({"messages": chat}),
    ];
    let expected = scored_lines(&scratch, &items);
    assert_eq!(scored(&scratch, fixtures::path("inputs/lists.parquet").to_str().unwrap()), expected);
    let chat = chat.to_string().replace('"', "\"\"");
    scratch.write("a.csv", format!("input_ids,prompt,choices,answer,messages\n5 9 20,,,,\n,the,\"[\"\" sea\"\", \"\" rain\"\"]\",1.0,\n,,,,\"{chat}\""));
    assert_eq!(scored(&scratch, "a.csv"), expected);
    let labelled = scored_lines(&scratch, &[json!({"label_text": "a", "input_ids": [5, 9]})]);
    scratch.write("both.csv", "text,input_ids\na,5 9");
    assert_eq!(scored(&scratch, "both.csv --text-field input_ids"), labelled);
}

#[test]
fn a_damaged_parquet_or_gzip_file_gets_one_line() {
    let (scratch, whole) = (Scratch::new(), std::fs::read(fixtures::path("inputs/lists.parquet")).unwrap());
    let mut refused = 0;
    for at in (4..whole.len()).step_by(37) {
        let mut damaged = whole.clone();
        damaged[at] ^= 0x55;
        scratch.write("a.parquet", damaged);
        let output = scratch.job("score --input a.parquet").0.output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.success() || (output.status.code() == Some(2) && stderr.lines().count() == 1),
            "{at}: {stderr}"
        );
        refused += usize::from(!output.status.success());
    }
    assert!(refused > 5);
    let packed = gzip(CSV.as_bytes());
    scratch.write("a.csv.gz", &packed[..packed.len() - 5]);
    scratch.job("score --input a.csv.gz").fails(&["a.csv.gz", "cannot read"]);
}

#[test]
fn running_text_is_cut_into_windows_that_lose_no_token() {
    let (scratch, text) = (Scratch::new(), format!(" \n{}a heron", "the river runs to the sea\n\n".repeat(9)));
    scratch.write_lines("whole.jsonl", &[json!({"text": text})]);
    scratch.job("run --input whole.jsonl --max-tokens 0").succeeds();
    let whole = scratch.table("generations")[0]["input_ids"].as_array().unwrap().clone();
    // The tokenizer puts a BOS first.
    let windows: Vec<Json> =
        whole[1..].chunks(15).map(|part| json!({"input_ids": ([&whole[..1], part].concat())})).collect();
    assert!(windows.len() > 3);

    scratch.write("book.txt", format!("\u{feff}{text}\n\n").replace('\n', "\r\n"));
    assert_eq!(scored(&scratch, "book.txt --window 16"), scored_lines(&scratch, &windows));
    assert_eq!(scored(&scratch, "book.txt"), scored(&scratch, "whole.jsonl"));
    let lines: Vec<Json> = text.trim().split("\n\n").map(|line| json!({"text": line})).collect();
    assert_eq!(scored(&scratch, "book.txt --input-format lines"), scored_lines(&scratch, &lines));
    scratch.job("score --input whole.jsonl --window 16").fails(&["--window applies only to plain text"]);
    scratch.job("run --input book.txt --window 16 --chat").fails(&["--input-format lines"]);
}

#[test]
fn a_folder_gives_an_item_for_each_file() {
    let scratch = Scratch::new();
    scratch.write("texts/sea/b.md", "the sea\n");
    scratch.write("texts/a.txt.gz", gzip(b"the rain"));
    scratch.write("texts/.DS_Store", [0, 0, 1]);
    let items = [
        json!({"text": "the rain", "file": "a.txt.gz"}),
        json!({"text": "the sea", "file": "sea/b.md", "folder": "sea"}),
    ];
    assert_eq!(scored(&scratch, "texts"), scored_lines(&scratch, &items));
    scratch.write("texts/picture.png", b"\x89PNG\0");
    scratch.job("score --input texts").fails(&["picture.png, line 1", "not UTF-8 text"]);
}

#[test]
fn a_line_past_the_limit_is_refused() {
    let scratch = Scratch::new();
    scratch.write("a.gz", gzip(&vec![b'a'; 1 << 20]).repeat(4000));
    scratch.job("score --input a.gz").fails(&["line 1", "64 MiB"]);
}
