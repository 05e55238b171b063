//! The files of vllm.cpp, colibri and vLLM, written here from their descriptions.

use std::fmt::Write as _;
use std::io::Write as _;

use flate2::Compression;
use flate2::write::GzEncoder;
use half::bf16;
use serde_json::{Value as Json, json};

use crate::fixtures::{Rows, index, list, number};
use crate::recordings::{PLACE, Tensors, pick};
use crate::scratch::Scratch;

const KOLIBRI: &str = "kolibri1-fused";
const TAGS: [(&str, &str); 7] = [
    ("dhn", "attn_in"),
    ("attn", "attn_out"),
    ("attn_n", "attn_post"),
    ("dh2", "moe_in"),
    ("moe_shared", "moe_shared"),
    ("moe", "moe_out"),
    ("moe_n", "moe_post"),
];

fn tensor_line(arm: &str, layer: i32, tag: &str, rows: &[Vec<f32>]) -> String {
    let words: Vec<bf16> = rows.iter().flatten().map(|&value| bf16::from_f32(value)).collect();
    let values = || words.iter().map(|word| word.to_f64());
    let hash =
        words.iter().fold(2_166_136_261u32, |hash, word| (hash ^ u32::from(word.to_bits())).wrapping_mul(16_777_619));
    let (sum, max) = (values().sum::<f64>(), values().map(f64::abs).fold(0.0, f64::max));
    let sq = format!("{:.6e}", values().map(|value| value * value).sum::<f64>());
    let (mantissa, exponent) = sq.split_once('e').unwrap();
    let first: Vec<String> = values().take(4).map(|value| format!("{value:.6}")).collect();
    let (exponent, first) = (exponent.parse::<i32>().unwrap(), first.join(" "));
    format!(
        "[STAGE][{arm}] L{layer} {tag} sum={sum:.6} sq={mantissa}e{exponent:+03} hash={hash:08x} max={max:.6} first=[{first}]\n"
    )
}

fn forward(arm: &str, tensors: &Tensors, rows: std::ops::Range<usize>) -> String {
    let mut text = tensor_line(arm, -2, "emb", &tensors["embed"][rows.clone()]);
    for layer in 0..3 {
        let of = |name: &str| &tensors[&format!("layers.{layer}.{name}")][rows.clone()];
        let decimals = |values: &[f32]| values.iter().map(|value| format!("{value:.6}")).collect::<Vec<_>>().join(",");
        for (tag, stage) in TAGS {
            text += &tensor_line(arm, layer, tag, of(stage));
            for token in (0..rows.len()).filter(|_| tag == "dh2") {
                let mut scores = of("scores")[token].clone();
                scores.sort_by(|a, b| b.total_cmp(a));
                let scores = format!("[STAGE][{arm}] L{layer} route_scores tok={token} top8=[{}]\n", decimals(&scores));
                let (ids, weights) = (&of("experts")[token], decimals(&of("weights")[token]));
                let sum: f64 = of("router")[token].iter().map(|&logit| f64::from(logit)).sum();
                let route = format!(
                    "[STAGE][{arm}] L{layer} route tok={token} logit_sum={sum:.6} ids=[{},{}] w=[{weights}]\n",
                    ids[0], ids[1]
                );
                text += &if arm == "TT" { format!("{scores}{route}{scores}") } else { route };
            }
        }
        if arm == "TT" {
            text += "[STAGE][TT] L0 pa_out sum=1\n[STAGE][TT] route sum=0.5 n=6\n[STAGE][TT] L1 moe_ex#3 sum=0\n";
        }
    }
    text
}

fn all_tensors(scratch: &Scratch, folder: &str, item: usize) -> Tensors {
    ["stage", "route"].into_iter().flat_map(|part| scratch.tensors(folder, part, item)).collect()
}

#[test]
fn a_side_by_side_log_is_placed_by_its_markers() {
    let scratch = Scratch::with_reference(KOLIBRI);
    let (cpu, mut device) = (all_tensors(&scratch, "ref", 1), all_tensors(&scratch, "ref", 1));
    // Decode position 2, after a prompt of three.
    device.get_mut("layers.1.moe_in").unwrap()[4][7] *= 1.01;
    let experts = &mut device.get_mut("layers.2.experts").unwrap()[4];
    experts[1] = (0..6).map(|id| id as f32).find(|id| !experts.contains(id)).unwrap();
    let line = &scratch.lines("ref/generations.jsonl")[1];
    let tokens = [list(&line["input_ids"]), list(&line["generated_ids"])].concat();

    let mut log: String =
        (0..7).map(|at| forward("CPU", &cpu, at..at + 1) + &forward("TT", &device, at..at + 1)).collect();
    let unmarked = log.clone();
    for (step, token) in (-3..4).zip(&tokens) {
        writeln!(log, "t.cpp:9: MESSAGE: TFstep {step} (decode position {}) tok {token}: max_abs=0.75 at 12", step + 1)
            .unwrap();
    }
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(&[b"\xff junk\r\n", log.replace('\n', "\r\n").as_bytes()].concat()).unwrap();
    let packed = packed.finish().unwrap();
    scratch.write("both.log", &log);
    scratch.write("both.gz", &packed);
    scratch.write("unmarked.log", &unmarked);

    for (pair, item) in
        [("both.log", 0), ("both.gz both.gz", 0), ("ref both.log", 1), ("ref unmarked.log --positions 1:0-", 1)]
    {
        let summary = scratch.compared(pair, "inconclusive");
        assert_eq!(pick(&summary["first_divergence"], PLACE), json!([item, 4, 2, 1, "moe_in"]), "{pair}");
        assert_eq!(pick(&summary, "compared flips kl first_beyond_rounding"), json!([5, null, null, null]));
        assert_eq!(pick(&summary, "overlap full_agreement"), json!([41.0 / 21.0, 20.0 / 21.0]));
        assert_eq!(pick(&summary["first_route_difference"], "layer decode_position"), json!([2, 2]));
        assert!(number(&summary["first_route_difference"]["candidate_cut_margin"]) > 0.0);
        assert!(summary["candidate"]["mapping"].to_string().contains("positions 0-6"));
    }
    assert!(scratch.compared("ref both.log --candidate-arm cpu", "inconclusive")["first_divergence"].is_null());

    scratch.write("cut.log", &unmarked[..unmarked.find(" hash=").unwrap()]);
    scratch.write("cut.gz", &packed[..packed.len() - 9]);
    scratch.write("other.log", log.replace("tok 8:", "tok 7:"));
    for (line, message) in [
        ("unmarked.log", "give --positions"),
        ("unmarked.log --positions 0-5", "more forwards"),
        ("unmarked.log --positions 0-7", "fewer forwards"),
        ("unmarked.log --positions 0-2,2-", "comes twice"),
        ("ref unmarked.log --positions 2:0-", "nothing to compare"),
        ("ref both.log --candidate-arm GPU", "CPU and TT"),
        ("ref cut.log --positions 0-", "line 1: it is cut short"),
        ("ref cut.gz", "cut.gz"),
        ("ref other.log", "different tokens"),
    ] {
        scratch.compare(line).fails(&[message]);
    }
}

#[test]
fn a_log_with_a_prefill_and_a_repeated_forward_takes_the_users_positions() {
    let scratch = Scratch::with_reference(KOLIBRI);
    let tensors = all_tensors(&scratch, "ref", 0);
    scratch.write("gate.log", [0..5, 4..5, 5..6, 6..7].map(|rows| forward("TT", &tensors, rows)).concat());
    let summary = scratch.compared("ref gate.log --positions 0,skip,5-", "inconclusive");
    assert_eq!(pick(&summary, "first_divergence full_agreement rows_compared"), json!([null, 1.0, 66]));
    let shown = ["forward 0: item 0, positions 0-4", "forward 1: skipped", "forwards 2-3: item 0, positions 5-6"];
    assert_eq!(list(&summary["candidate"]["mapping"])[1..], shown);
    assert_eq!(scratch.compared("ref gate.log --positions 0-", "inconclusive")["first_divergence"]["stage"], "embed");
}

#[test]
fn the_dumps_write_the_lines_that_vllm_cpp_would() {
    let scratch = Scratch::with_reference(KOLIBRI);
    let flags = "--precision bf16 --set stage-dump.vllm=true --set route-dump.vllm=true";
    scratch
        .kengine(&format!("record --model {KOLIBRI} --input in.jsonl --max-tokens 3 --ignore-eos {flags} --out own"))
        .succeeds();
    let written = scratch.text("own/stage-dump/vllm.log") + &scratch.text("own/route-dump/vllm.log");
    for (item, forwards) in [[0..5, 5..6, 6..7], [0..3, 3..4, 4..5]].into_iter().enumerate() {
        let expected = forwards.map(|rows| forward("CPU", &all_tensors(&scratch, "own", item), rows)).concat();
        expected.lines().for_each(|line| assert!(written.lines().any(|own| own == line), "{line}"));
    }
    scratch.write("own.log", written);
    let summary = scratch.compared("own own.log", "inconclusive");
    assert_eq!(pick(&summary, "first_divergence full_agreement rows_compared"), json!([null, 1.0, 6 * 23]));
}

#[test]
fn goldens_are_followed_and_judged() {
    let scratch = Scratch::with_reference("tiny");
    let line = &scratch.lines("ref/generations.jsonl")[0];
    let logits = &scratch.tensors("ref", "stage", 0)["logits"][2];
    let worst = (0..logits.len()).min_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
    let goldens = json!({"model": "demo", "prompts": [{
        "prompt": "hi \u{1b}[31m",
        "input_ids": line["input_ids"],
        "generated_ids": [line["generated_ids"][0], line["generated_ids"][1], worst],
        "final_logits": {"topk_ids": [4], "topk_logits": [f64::from(logits[4]) + 0.5]},
    }]});
    scratch.write("goldens.json", format!("\u{feff}{goldens:#}").replace('\n', "\r\n"));
    scratch.kengine("record --model tiny --follow goldens.json --out port").succeeds();
    let summary = scratch.compared("goldens.json port", "fail");
    assert_eq!(pick(&summary, "compared free_divergences flips hard kl"), json!([3, 1, 1, 1, null]));
    assert_eq!(pick(&summary["first_flips"][0], "decode_position expected"), json!([2, worst]));
    assert_eq!(summary["prompts"][0]["final_logits_gap"], 0.5);
    assert!(!scratch.compare("goldens.json port").exits_with(1).stdout.contains('\u{1b}'));
    assert_eq!(pick(&scratch.compared("ref goldens.json", "inconclusive"), "free_divergences flips"), json!([1, null]));
}

/// `rows` are [tokens][layers][k].
fn npy(rows: &[Rows], kind: &str, is_fortran: bool) -> Vec<u8> {
    let [tokens, layers, k] = [rows.len(), rows[0].len(), rows[0][0].len()];
    let order = if is_fortran { "True" } else { "False" };
    let header = format!(
        "{:117}\n",
        format!("{{'descr': '{kind}', 'fortran_order': {order}, 'shape': ({tokens}, {layers}, {k}), }}")
    );
    let mut bytes = [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes()].concat();
    for at in 0..tokens * layers * k {
        let id = match is_fortran {
            true => rows[at % tokens][at / tokens % layers][at / tokens / layers],
            false => rows[at / k / layers][at / k % layers][at % k],
        };
        let mut word = (id as i64).to_le_bytes()[..kind[2..].parse().unwrap()].to_vec();
        if kind.starts_with('>') {
            word.reverse();
        }
        bytes.extend(word);
    }
    bytes
}

fn replayed_routes(scratch: &Scratch, from: &str) -> Tensors {
    let flags = format!(
        "--model deepseek_v3 --probe route-replay --set route-replay.from={from} --set route-replay.missing=skip"
    );
    scratch.follow("replayed", &flags).succeeds();
    scratch.tensors("replayed", "route", 0)
}

#[test]
fn routed_experts_are_read_in_every_type_with_or_without_dense_layers() {
    let scratch = Scratch::with_reference("deepseek_v3");
    let routes = scratch.tensors("ref", "route", 0);
    let mut sparse: Vec<Rows> =
        (0..10).map(|at| [1, 2].map(|layer| routes[&format!("layers.{layer}.experts")][at].clone()).into()).collect();
    assert!(sparse.iter().flatten().flatten().any(|&id| id == 0.0));
    sparse[6][1][0] = (0..6).map(|id| id as f32).find(|id| !sparse[6][1].contains(id)).unwrap();
    let dense: Vec<Rows> = sparse.iter().map(|layers| [&[vec![0.0; 2]], &layers[..]].concat()).collect();
    for (rows, kind, is_fortran) in
        [(&sparse, "|u1", false), (&dense, "<i4", false), (&dense, ">i2", true), (&sparse, "<u8", true)]
    {
        scratch.write("routes.npy", npy(rows, kind, is_fortran));
        let summary = scratch.compared("ref routes.npy", "inconclusive");
        assert_eq!(pick(&summary, "overlap full_agreement"), json!([1.95, 0.95]), "{kind}");
        assert_eq!(pick(&summary["first_route_difference"], "layer position decode_position"), json!([2, 6, 2]));
        assert_eq!(replayed_routes(&scratch, "routes.npy")["layers.2.experts"][6], sparse[6][1]);
    }
    scratch.write("dense.npy", npy(&dense, "<i8", false));
    for pair in ["dense.npy routes.npy", "routes.npy dense.npy"] {
        assert_eq!(scratch.compared(pair, "inconclusive")["full_agreement"], 1.0);
    }

    let edited = |edit: fn(&mut Rows)| {
        npy(&dense.iter().cloned().map(|mut layers| (edit(&mut layers), layers).1).collect::<Vec<_>>(), "<i4", false)
    };
    for (bytes, message) in [
        (edited(|layers| layers[0][1] = 3.0), "layer 0, which is dense"),
        (edited(|layers| layers[1][1] = 6.0), "expert 6"),
        (edited(|layers| layers[1][1] = -2.0), "-2 is no expert"),
        (edited(|layers| layers.push(vec![1.0, 2.0])), "has 4 layers"),
        (edited(|layers| layers.iter_mut().for_each(|ids| ids.push(0.0))), "experts a token"),
        (npy(&dense, "<f4", false), "not an integer"),
        (npy(&dense[..4], "<i4", false), "whose prompt has 5 tokens"),
        (npy(&dense, "<i4", false)[..200].to_vec(), "cut short"),
    ] {
        scratch.write("bad.npy", bytes);
        scratch.compare("ref bad.npy").fails(&[message]);
    }
}

#[test]
fn colibris_trace_is_read_from_a_generation_and_from_a_sweep() {
    let scratch = Scratch::with_reference("deepseek_v3");
    let trace = |forwards: &[(usize, std::ops::Range<usize>)]| {
        let calls = forwards.iter().flat_map(|forward| [(forward, 1), (forward, 2)]).enumerate();
        let lines = calls.flat_map(|(call, ((item, rows), layer))| {
            let experts = scratch.tensors("ref", "route", *item).remove(&format!("layers.{layer}.experts")).unwrap();
            rows.clone().enumerate().map(move |(row, at)| match (item, layer, at) {
                (0, 1, 0) => format!("{call} {row} {layer}\n"),
                _ => format!("{call} {row} {layer} {}:0.7500 {}:0.2500\n", experts[at][0], experts[at][1]),
            })
        });
        lines.collect::<String>()
    };
    scratch.write("trace.txt", trace(&[(0, 0..5), (0, 5..6), (0, 6..7), (1, 0..3)]));
    let summary = scratch.compared("ref trace.txt", "inconclusive");
    assert_eq!(pick(&summary, "overlap full_agreement"), json!([1.9, 0.95]));
    assert_eq!(replayed_routes(&scratch, "trace.txt")["layers.1.experts"][0], [-1.0, -1.0]);

    scratch.write("chunks.txt", trace(&[(0, 0..3), (0, 3..5)]));
    scratch.compare("ref chunks.txt").fails(&["read in parts"]);
    assert_eq!(scratch.compared("ref chunks.txt --positions 0-", "inconclusive")["full_agreement"], 0.9);

    let walked = |line: &Json| [list(&line["input_ids"]), list(&line["generated_ids"])].concat();
    let item = |(id, line): (usize, &Json)| {
        let tokens: Vec<String> = walked(line).iter().map(|token| index(token).to_string()).collect();
        format!("{id} {} 1 0 0 {}\n", tokens.len(), tokens.join(" "))
    };
    scratch.write("manifest", scratch.lines("ref/generations.jsonl").iter().enumerate().map(item).collect::<String>());
    scratch.kengine("ablate --model deepseek_v3 --manifest manifest --out records --route-trace sweep.txt").succeeds();
    assert_eq!(pick(&scratch.compared("ref sweep.txt", "inconclusive"), "compared full_agreement"), json!([12, 1.0]));
}
