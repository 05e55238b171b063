use serde_json::{Value as Json, json};

use crate::fixtures::{assert_near, index, list, number};
use crate::recordings::{PLACE, PROMPT_LENGTHS, TOKENS, pick};
use crate::scratch::Scratch;

const COUNTS: &str = "compared free_divergences flips near_ties hard worst_gap";

#[test]
fn a_run_against_itself_is_clean() {
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("again", "--batch-tokens 3 --threads 1").succeeds();
    scratch.follow("digests", "--stages digests").succeeds();
    scratch.follow("ablated", "--probe ablate --set ablate.cells=0:0,0:1,0:2,1:3,1:4,2:5,2:6").succeeds();
    for pair in ["ref ref", "ref again", "again/run.json ref", "ref digests", "digests digests", "ablated ablated"] {
        let summary = scratch.compared(pair, "pass");
        assert_eq!(pick(&summary, COUNTS), json!([12, 0, 0, 0, 0, 0.0]), "{pair}");
        let rest = pick(&summary, "kl overlap full_agreement first_divergence first_beyond_rounding not_compared");
        assert_eq!(rest, json!([0.0, 3.0, 1.0, null, null, []]), "{pair}");
    }
}

#[test]
fn a_flip_is_reported_at_its_decode_position() {
    let scratch = Scratch::with_reference("tiny");
    for (item, decode_position) in [(0, 0), (1, 0), (0, TOKENS - 1), (1, TOKENS - 1)] {
        scratch.follow("planted", "").succeeds();
        let expected = index(&scratch.lines("ref/generations.jsonl")[item]["generated_ids"][decode_position]);
        scratch.edit_stages("planted", item, |tensors| {
            let row = &mut tensors.get_mut("logits").unwrap()[decode_position];
            row[expected ^ 1] = row[expected] + 3.0;
        });
        let (summary, position) = (scratch.compared("ref planted", "fail"), PROMPT_LENGTHS[item] - 1 + decode_position);
        let flips: Vec<Json> = scratch
            .table("flips")
            .iter()
            .map(|flip| pick(flip, "item position decode_position expected chosen"))
            .collect();
        assert_eq!(flips, [json!([item, position, decode_position, expected, expected ^ 1])]);
        assert_eq!(pick(&summary["first_divergence"], PLACE), json!([item, position, decode_position, null, "logits"]));
        assert_eq!(pick(&summary["band_gate"], "prompts in_band"), json!([2, 1]));
        let text = scratch.compare("ref planted").exits_with(1).stdout;
        assert!(text.contains(&format!("position {position} (decode position {decode_position})")), "{text}");
    }
}

/// The expected token is always 6, after a prompt of two.
fn with_hand_made_logits() -> Scratch {
    let scratch = Scratch::new();
    let line =
        |generated: [u32; 5]| json!({"input_ids": [1, 2], "generated_ids": generated, "followed_ids": [6, 6, 6, 6, 6]});
    let tested: [&[f32]; 5] = [
        &[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0],
        &[0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 1.0],
        &[3.5, 2.0, 2.0, 2.0, 1.0, 0.0, 1.0],
        &[1.5, 1.5, 1.5, 1.5, 1.5, 0.0, 1.0],
        &[0.0, 0.0, 3.75, 0.0, 0.0, 0.0, 1.0],
    ];
    scratch.write_recording("ref", line([6; 5]), &[1, 2, 3, 4, 5], &[("logits", &[tested[0]; 5])]);
    scratch.write_recording("port", line([6, 1, 6, 0, 0]), &[1, 2, 3, 4, 5], &[("logits", &tested)]);
    scratch
}

#[test]
fn flips_are_judged_by_their_gap_and_their_rank() {
    let scratch = with_hand_made_logits();
    let summary = scratch.compared("ref port", "fail");
    assert_eq!(pick(&summary, COUNTS), json!([5, 3, 4, 2, 2, 2.75]));
    let flips: Vec<Json> =
        scratch.table("flips").iter().map(|flip| pick(flip, "decode_position gap above hard head_margin")).collect();
    assert_eq!(
        json!(flips),
        json!([[1, 0.0, 0, false, 1.0], [2, 2.5, 4, false, 1.0], [3, 0.5, 5, true, 1.0], [4, 2.75, 1, true, 1.0]])
    );
    // The chain ends at its first flip.
    assert_eq!(summary["band_gate"], json!({"prompts": 1, "in_band": 1, "worst_gap": 0.0}));

    for (flags, verdict, expected) in [
        ("--window 0-2", "pass", json!([3, 1, 2, 2, 0, 2.5])),
        ("--walk-steps 5", "pass", json!([3, 1, 2, 2, 0, 2.5])),
        ("--window 4-", "fail", json!([1, 1, 1, 0, 1, 2.75])),
        ("--band 2.75 --top 6", "pass", json!([5, 3, 4, 4, 0, 2.75])),
        ("--band 2.4", "fail", json!([5, 3, 4, 1, 3, 2.75])),
    ] {
        assert_eq!(pick(&scratch.compared(&format!("ref port {flags}"), verdict), COUNTS), expected, "{flags}");
    }
    let e = std::f64::consts::E;
    let kl = ((5.0 + 2.0 * e) / (6.0 + e)).ln() - 1.0 / (6.0 + e);
    assert_near(number(&scratch.compared("ref port --window 1", "pass")["kl"]), kl, 1e-7, "kl");
    scratch.compare("ref port --window 5-9").fails(&["nothing to compare", "window"]);
}

#[test]
fn logits_that_are_missing_or_nan_never_pass() {
    let scratch = with_hand_made_logits();
    let line = json!({"input_ids": [1, 2], "generated_ids": [6, 6]});
    scratch.write_recording("part", line.clone(), &[1], &[("logits", &[&[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]])]);
    let omitted = scratch.compared("ref part", "inconclusive")["not_compared"].to_string();
    assert!(
        omitted.contains("flips (1 decode position): the candidate has no logits") && omitted.contains("tokens (3 "),
        "{omitted}"
    );

    let (plain, masked): (&[f32], &[f32]) =
        (&[0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0], &[f32::NEG_INFINITY, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0]);
    let parted = json!({"input_ids": [1, 2], "generated_ids": [6, 3], "followed_ids": [6, 6]});
    scratch.write_recording("odd", parted, &[1, 2], &[("logits", &[plain, masked])]);
    let summary = scratch.compared("ref odd", "pass");
    assert_eq!(pick(&summary, "kl band_gate free_divergences"), json!([null, null, 1]));
    assert!(summary["not_compared"].to_string().contains("decodes otherwise than it walks"));

    // The reference has 5 + e in its denominator, and the candidate 6 + e, at one of the two positions.
    let expected = ((6.0 + 1f64.exp()) / (5.0 + 1f64.exp())).ln() / 2.0;
    scratch.write_recording("unmasked", line.clone(), &[1, 2], &[("logits", &[plain, plain])]);
    scratch.write_recording("masked", line.clone(), &[1, 2], &[("logits", &[plain, masked])]);
    assert_near(number(&scratch.compared("masked unmasked", "pass")["kl"]), expected, 1e-6, "kl");

    let row = [f32::NAN, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0];
    scratch.write_recording("nan", line, &[1, 2], &[("logits", &[&row, &row])]);
    let summary = scratch.compared("ref nan", "fail");
    assert_eq!(pick(&summary, "hard kl"), json!([2, null]));
    assert_eq!(summary["first_beyond_rounding"]["non_finite"], true);
    assert_eq!(summary["worst_gap"], "Infinity");
    assert_eq!(scratch.json("out/run.json")["summary"]["worst_gap"], "Infinity");
    scratch.compare("nan ref").fails(&["the reference's logits hold NaN"]);
}

#[test]
fn the_origin_is_the_earliest_stage_and_the_routers_have_their_margins() {
    let scratch = Scratch::new();
    let line = json!({"input_ids": [1, 0, 1], "generated_ids": [0]});
    let (plain, scores): (&[f32], &[f32]) = (&[1.0, -1.5], &[0.5, 0.25, 0.125, 0.0]);
    let write = |name: &str, rows: [[&[f32]; 2]; 5]| {
        let names = ["layers.2.moe_in", "layers.10.attn_in", "layers.2.experts", "layers.2.scores", "logits"];
        let tensors: Vec<(&str, &[&[f32]])> = names.into_iter().zip(rows.iter().map(|rows| &rows[..])).collect();
        scratch.write_recording(name, line.clone(), &[1, 2], &tensors);
    };
    write("ref", [[plain; 2], [plain; 2], [&[0.0, 1.0]; 2], [scores; 2], [&[0.5, 0.0]; 2]]);
    let (one_unit, eight_units): (&[f32], &[f32]) = (&[1.0 + 1.0 / 128.0, -1.5], &[1.0, -1.5625]);
    let other_scores: &[f32] = &[0.5, 0.1875, 0.21875, 0.0];
    write(
        "port",
        [
            [plain, one_unit],
            [eight_units; 2],
            [&[1.0, 0.0], &[0.0, 2.0]],
            [scores, other_scores],
            [&[0.5, 0.0], &[0.0, 1.0]],
        ],
    );

    let summary = scratch.compared("ref port", "pass");
    let keys = format!("{PLACE} ulps");
    assert_eq!(pick(&summary["first_divergence"], &keys), json!([0, 2, 0, 2, "moe_in", 1.0]));
    assert_eq!(pick(&summary["first_beyond_rounding"], &keys), json!([0, 1, -1, 10, "attn_in", 8.0]));
    assert_near(number(&summary["layers"][1]["error"]), 0.0625 / 3.25f64.sqrt(), 1e-9, "error");
    assert_eq!(pick(&summary, "overlap top_k full_agreement"), json!([1.5, 2, 0.5]));
    let routes: Vec<Json> = scratch
        .table("routes")
        .iter()
        .map(|row| pick(row, "decode_position overlap reference_cut_margin candidate_cut_margin"))
        .collect();
    assert_eq!(routes, [json!([0, 1, 0.125, 0.03125])]);
    assert_eq!(
        pick(&summary["first_flips"][0], "head_margin layers_rerouted least_cut_margin narrow_cut_margins"),
        json!([0.5, 1, 0.125, 0])
    );
    assert_eq!(scratch.compared("ref port --rounding-ulps 8", "pass")["first_beyond_rounding"]["stage"], "logits");
}

#[test]
fn digests_find_the_same_origin_and_claim_no_ulps() {
    let scratch = Scratch::with_reference("tiny");
    let ablated = "--probe ablate --set ablate.cells=1:2,1:3";
    let [whole, digests] = ["whole", "digests"].map(|kind| {
        scratch.follow(kind, &format!("--stages {kind} {ablated}")).succeeds();
        scratch.compared(&format!("ref {kind} --band 99 --top 999"), "pass")["first_beyond_rounding"].clone()
    });
    assert_eq!(pick(&whole, "layer stage"), json!([1, "moe_out"]));
    assert_eq!(pick(&digests, PLACE), pick(&whole, PLACE));
    assert!(digests["ulps"].is_null() && number(&digests["ulps_at_least"]) <= number(&whole["ulps"]));
}

#[test]
fn what_one_side_lacks_is_listed() {
    let scratch = Scratch::with_reference("tiny");
    scratch.write_lines("one.jsonl", &scratch.lines("in.jsonl")[..1]);
    scratch
        .kengine(
            "record --model tiny --input one.jsonl --max-tokens 6 --ignore-eos --out less --set stage-dump.layers=0",
        )
        .succeeds();
    std::fs::remove_dir_all(scratch.path("less/route-dump")).unwrap();
    let summary = scratch.compared("ref less", "pass");
    assert_eq!(pick(&summary, "compared overlap"), json!([6, null]));
    for line in ["whole items (1 item)", "moe_in of layers 1-2 (20 rows)", "routes of layers 0-2 (30 rows)"] {
        assert!(
            list(&summary["not_compared"]).contains(&json!(format!("{line}: only the reference has them"))),
            "{line}"
        );
    }
}

#[test]
fn runs_that_cannot_be_compared_are_refused() {
    let scratch = Scratch::with_reference("tiny");
    scratch.add_model("tiny-f32");
    scratch.follow("shape", "--model tiny-f32").succeeds();
    scratch.compare("ref shape").fails(&["different shapes", "3 layers"]);
    scratch.kengine("record --model tiny --prompt river --out prompt").succeeds();
    scratch.compare("ref prompt").fails(&["different tokens", "item 0"]);
    scratch.kengine("record --model tiny --input in.jsonl --probe ablate --set ablate.cells=0:0,0:1,0:2,1:3,1:4,2:5,2:6 --out free").succeeds();
    scratch.compare("ref free").fails(&["different tokens", "decode position", "--follow"]);
    scratch.compare("ref").fails(&["name a candidate"]);
    scratch.compare("ref ref --positions 0-").fails(&["not needed"]);
    scratch.compare("ref tiny").fails(&["no run folder"]);
    scratch.compare("ref tiny/model.safetensors").fails(&["no recording"]);

    const FILE: &str = "bad/stage-dump/pass-1.safetensors";
    type Damage = fn(&Scratch);
    let damages: [(Damage, &str); 9] = [
        (|scratch| scratch.edit_json("bad/run.json", |record| record["finished"] = json!(false)), "unfinished"),
        (|scratch| scratch.edit_json("bad/run.json", |record| record["format_version"] = json!(2)), "a later kengine"),
        (|scratch| scratch.edit_json("bad/run.json", |record| record["precision"] = json!("fp8")), "\"fp8\""),
        (
            |scratch| scratch.write_lines("bad/generations.jsonl", &scratch.lines("bad/generations.jsonl")[..1]),
            "2 were recorded",
        ),
        (|scratch| std::fs::remove_file(scratch.path(FILE)).unwrap(), "pass-1.safetensors"),
        (|scratch| scratch.write(FILE, scratch.bytes(FILE).split_last().unwrap().1), "cut short"),
        (|scratch| scratch.edit_stages("bad", 1, |all| drop(all.remove("embed.positions"))), "no positions"),
        (
            |scratch| scratch.edit_stages("bad", 1, |all| all.get_mut("logits.positions").unwrap()[0][5] = 9.0),
            "position 9",
        ),
        (
            |scratch| {
                scratch
                    .edit_stages("bad", 1, |all| all.get_mut("embed").unwrap().iter_mut().for_each(|row| row.push(0.0)))
            },
            "wide",
        ),
    ];
    for (damage, message) in damages {
        scratch.follow("bad", "").succeeds();
        damage(&scratch);
        scratch.compare("ref bad").fails(&[message]);
    }
}

#[test]
fn one_row_of_nan_makes_its_stage_infinitely_wrong_in_every_format() {
    let scratch = Scratch::with_reference("tiny");
    scratch.follow("port", "").succeeds();
    scratch.edit_stages("port", 0, |tensors| tensors.get_mut("layers.1.moe_out").unwrap()[5][3] = f32::NAN);
    scratch.compared("ref port", "pass");
    let rows = scratch.table("stages");
    let row = rows.iter().find(|row| pick(row, "layer stage") == json!([1, "moe_out"])).unwrap();
    assert_eq!(pick(row, "differing ulps error"), json!([1, "Infinity", "Infinity"]));

    scratch.kengine("compare ref port --out csv --format csv").succeeds();
    assert_eq!(scratch.text("csv/stages.csv").lines().filter(|line| line.contains("Infinity")).count(), 1);
    scratch.kengine("compare ref port --out parquet").succeeds();
    let reader =
        parquet::file::reader::SerializedFileReader::try_from(scratch.path("parquet/stages.parquet").as_path());
    let infinite = reader.unwrap().into_iter().filter(|row| row.as_ref().unwrap().to_string().contains("ulps: inf"));
    assert_eq!(infinite.count(), 1);

    let explained = scratch.kengine("explain ref port --out out --force --format jsonl").summary();
    assert_eq!(pick(&explained["suspects"][0], "layer stage worst"), json!([1, "moe_out", "Infinity"]));
    assert_ne!(explained["reason"], "the logits do not diverge");
    assert!(scratch.table("own-errors").iter().any(|row| row["worst"] == "Infinity"));
}
