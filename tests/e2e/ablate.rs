//! colibri's harness.

use serde_json::{Value as Json, json};
use sha2::{Digest, Sha256};

use crate::fixtures::{self, TOLERANCE, assert_near, index, list, number};
use crate::scratch::{Launch, Scratch};

also_on_gpu!(
    records_and_the_trace_match_transformers,
    a_cell_that_no_token_chose_changes_nothing_and_is_reported,
    an_item_may_have_any_number_of_cells,
);

fn text(name: &str) -> String {
    list(&fixtures::facts("manifest")[name]).iter().map(|line| format!("{}\n", line.as_str().unwrap())).collect()
}

fn ablate(scratch: &Scratch, manifest: &str, flags: &str) -> Launch {
    scratch.write("manifest", manifest);
    scratch.kengine(&format!("ablate --model tiny --manifest manifest --out records --force {flags}"))
}

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn assert_target(record: &Json, logits: &[f32], gold: usize) {
    let keys = ["t", "item", "pos", "gold", "nll", "glogit", "molo", "mgn", "am", "amlogit", "logZ", "corr", "tk"];
    assert!(record.as_object().unwrap().keys().eq(keys));
    let logit = |id: usize| f64::from(logits[id]);
    let mut ranked: Vec<usize> = (0..logits.len()).collect();
    ranked.sort_by(|&a, &b| logit(b).total_cmp(&logit(a)));
    let (best, rival) = (ranked[0], ranked[usize::from(ranked[0] == gold)]);
    let log_total = (0..logits.len()).map(|id| logit(id).exp()).sum::<f64>().ln();
    let expected = [
        log_total - logit(gold),
        logit(gold),
        logit(rival),
        logit(gold) - logit(rival),
        best as f64,
        logit(best),
        log_total,
    ];
    keys[4..]
        .iter()
        .zip(expected)
        .for_each(|(key, expected)| assert_near(number(&record[key]), expected, TOLERANCE, key));
    assert_eq!(json!([record["gold"], record["corr"]]), json!([gold, u8::from(best == gold)]));
    let mut ids: Vec<usize> = list(&record["tk"]).iter().map(|pair| index(&pair[0])).collect();
    ids.sort_by(|&a, &b| logit(b).total_cmp(&logit(a)));
    assert_eq!(ids, ranked[..32]);
    list(&record["tk"]).iter().for_each(|pair| assert_near(number(&pair[1]), logit(index(&pair[0])), TOLERANCE, "tk"));
}

#[test]
fn records_and_the_trace_match_transformers() {
    let (scratch, manifest, logits) = (Scratch::new(), text("lines"), fixtures::tensors("manifest"));
    for flags in ["", "--schema 2 --batch-tokens 4"] {
        ablate(&scratch, &manifest, &format!("--route-trace trace {flags}")).succeeds();
        assert_eq!(scratch.text("trace"), text("trace"));
        let written = scratch.text("records");
        let mut lines = written.split_inclusive('\n');
        let digest = sha256(format!("coli-ablate-manifest/2\n{manifest}"));
        let (header, footer) = if flags.is_empty() {
            (json!({"t": "hdr", "schema": "coli-ablate/1", "vocab": 301, "topk": 32}), None)
        } else {
            let header = json!({
                "t": "hdr", "schema": "coli-ablate/2", "vocab": 301, "topk": 32, "n_layers": 3, "first_dense": 0,
                "n_experts": 7, "config_sha256": sha256(scratch.bytes("tiny/config.json")), "manifest_sha256": digest,
                "expected_items": 4, "expected_targets": 15,
            });
            (
                header,
                Some(json!({"t": "done", "manifest_sha256": digest, "completed_items": 4, "completed_targets": 15})),
            )
        };
        assert_eq!(lines.next().unwrap(), format!("{header}\n"));
        for line in manifest.lines() {
            let fields: Vec<i64> = line.split(' ').map(|field| field.parse().unwrap()).collect();
            let ([item, length, n_prompt, mode, count], rest) = fields.split_first_chunk().unwrap();
            let (cells, tokens) = rest.split_at(3 * *count as usize);
            let cells: Vec<_> = cells.chunks(3).collect();
            let header = json!({"t": "ah", "item": item, "mode": mode, "ncells": count, "T": length, "n_prompt": n_prompt, "cells": cells});
            assert_eq!(lines.next().unwrap(), format!("{header}\n"));
            for position in *n_prompt as usize - 1..tokens.len() - 1 {
                let record: Json = serde_json::from_str(lines.next().unwrap()).unwrap();
                assert_eq!(json!([record["t"], record["item"], record["pos"]]), json!(["lg", item, position]));
                assert_target(&record, &logits[&item.to_string()][position], tokens[position + 1] as usize);
            }
        }
        assert_eq!(lines.collect::<String>(), footer.map_or(String::new(), |footer| format!("{footer}\n")));
    }
}

#[test]
fn a_manifest_as_people_save_it_gives_the_same_file() {
    let (scratch, clean) = (Scratch::new(), text("lines"));
    ablate(&scratch, &clean, "--schema 2").succeeds();
    let expected = scratch.text("records");
    let untidy = format!("\u{feff}\r\n {}", clean.replace(' ', "\t ").replace('\n', " \r\n\r\n"));
    for manifest in [&untidy, clean.trim_end()] {
        ablate(&scratch, manifest, "--schema 2").succeeds();
        assert_eq!(scratch.text("records"), expected);
    }
}

#[test]
fn colibris_variables_work_without_a_command() {
    let scratch = Scratch::new();
    ablate(&scratch, &text("lines"), "").succeeds();
    let launch = |line: &str| scratch.kengine(line).env("SNAP", "tiny").env("ABLATE_SCORE", "manifest");
    launch("").env("ABLATE_OUT", "new/records").env("ROUTE_TRACE", "trace").succeeds();
    assert_eq!((scratch.text("new/records"), scratch.text("trace")), (scratch.text("records"), text("trace")));
    scratch.write("records.part", "mine");
    launch("--force --schema 2").env("ABLATE_OUT", "records").succeeds();
    assert!(scratch.text("records").contains("coli-ablate/2") && scratch.text("records.part") == "mine");
    assert!(launch("ablate").env("ROUTE_TRACE", "").succeeds().stderr.contains("no records are written"));
    launch("ablate --model tiny --out flagged").env("SNAP", "absent").env("ABLATE_OUT", "records").succeeds();
    assert_eq!(launch("ablate --out /dev/stdout").succeeds().stdout, scratch.text("flagged"));
}

#[test]
fn a_cell_that_no_token_chose_changes_nothing_and_is_reported() {
    let scratch = Scratch::new();
    ablate(&scratch, "0 2 0 0 0 7 9", "--route-trace trace").succeeds();
    let (plain, trace) = (scratch.lines("records").remove(2), scratch.text("trace"));
    assert_eq!(plain["pos"], 0);
    let is_chosen = |layer: usize, expert: usize| {
        trace.lines().skip(2 * layer).take(2).any(|line| line.contains(&format!(" {expert}:")))
    };
    let idle: Vec<(usize, usize)> =
        (0..21).map(|at| (at / 7, at % 7)).filter(|&(layer, expert)| !is_chosen(layer, expert)).collect();
    // So this also shows that the same expert in another layer is untouched.
    assert!(idle.iter().any(|&(_, expert)| (0..3).any(|layer| is_chosen(layer, expert))));
    for mode in 1..=3 {
        let cell = |&(layer, expert): &(usize, usize)| {
            format!("{layer} {expert} {} ", if mode == 3 { (expert as i64 + 1) % 7 } else { -1 })
        };
        let manifest = format!("0 2 1 {mode} {} {} 7 9", idle.len(), idle.iter().map(cell).collect::<String>());
        let printed = ablate(&scratch, &manifest, "--route-trace trace --json").succeeds();
        assert_eq!((&scratch.lines("records")[2], &scratch.text("trace")), (&plain, &trace));
        assert!(
            printed
                .stderr
                .contains(&format!("item 0: never hit, because no token chose them: {}:{}", idle[0].0, idle[0].1))
        );
        assert_eq!(
            list(&serde_json::from_str::<Json>(&printed.stdout).unwrap()["never_hit"][0]["cells"]).len(),
            idle.len()
        );
    }
}

#[test]
fn an_item_may_have_any_number_of_cells() {
    let scratch = Scratch::new();
    let every: String = (0..21).map(|at| format!("{} {} -1 ", at / 7, at % 7)).collect();
    ablate(&scratch, &format!("5 2 1 2 21 {every} 7 9"), "--route-trace trace").succeeds();
    assert_eq!(scratch.text("trace"), "0 0 0\n0 1 0\n1 0 1\n1 1 1\n2 0 2\n2 1 2\n");
}

#[test]
fn a_faulty_line_is_named_and_nothing_is_written() {
    let scratch = Scratch::new();
    for (line, cause) in [
        ("# a comment", "\"#\" is not a plain"),
        ("1 2 1 0 0 +7 9", "\"+7\""),
        ("1 2 1 0 0 07 9", "\"07\""),
        ("9223372036854775808 2 1 0 0 7 9", "64-bit"),
        ("1 2 1", "five numbers"),
        ("0 2 1 0 0 7 9", "item 0 is already on line 1"),
        ("1 1 1 0 0 7", "T is 1"),
        ("1 401 1 0 0 7", "context of 400"),
        ("1 2 2 0 0 7 9", "n_prompt is 2"),
        ("1 2 0 0 0 7 9", "n_prompt is 0"),
        ("1 2 1 4 1 0 0 -1 7 9", "mode is 4"),
        ("1 2 1 1 0 7 9", "needs a cell"),
        ("1 2 1 0 0 7 9 9", "there are 8 fields"),
        ("1 2 1 1 1 3 0 -1 7 9", "layer 3 has no experts"),
        ("1 2 1 1 1 0 7 -1 7 9", "expert 7 does not exist"),
        ("1 2 1 2 1 0 1 2 7 9", "must be -1"),
        ("1 2 1 3 1 0 1 1 7 9", "its own replacement"),
        ("1 2 1 1 2 0 1 -1 0 1 -1 7 9", "given twice"),
        ("1 2 1 0 0 7 301", "token 301 is out of range"),
    ] {
        let manifest = format!("0 2 1 0 0 7 9\n\n{line}\n");
        ablate(&scratch, &manifest, "--schema 2 --route-trace trace").fails(&["manifest, line 3: ", cause]);
    }
    ablate(&scratch, "\n", "").fails(&["holds no items"]);
    assert!(!scratch.path("records").exists() && !scratch.path("trace").exists());
}

#[test]
fn earlier_files_survive_a_refusal_and_a_failure() {
    let scratch = Scratch::new();
    scratch.write("records", "mine");
    ablate(&scratch, &text("lines"), "--route-trace ./records").fails(&["both the output and the route trace"]);
    ablate(&scratch, &text("lines"), "--route-trace manifest").fails(&["both the manifest and the route trace"]);
    ablate(&scratch, &text("lines"), "--route-trace tiny").fails(&["is a folder"]);
    scratch.kengine("ablate --model tiny --manifest manifest --out records").fails(&["--force"]);
    scratch.edit_json("tiny/config.json", |config| config["logits_scaling"] = json!(1e-40));
    ablate(&scratch, &text("lines"), "--route-trace trace").fails(&["NaN or infinity"]);
    assert!(scratch.text("records") == "mine" && !scratch.path("trace").exists());
}
