//! What llama.cpp's users have and want: more of its types, a pruned GGUF, its tools' files and its recordings.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value as Json, json};

use crate::corpus::spell;
use crate::families::{ablation, assert_nlls, nlls};
use crate::fixtures::{self, assert_near, index, list, number};
use crate::recordings::pick;
use crate::scratch::{Launch, Scratch, files_under, gpu_device};

also_on_gpu!(five_more_types_match_transformers,);

const QUANTISED: [&str; 5] =
    ["more-types.gguf", "gguf/granitemoe.gguf", "gguf/mixtral.gguf", "gguf/qwen2_moe.gguf", "gguf/qwen3_moe.gguf"];

/// The models that llama.cpp's tools ran. Mixtral adds a BOS, and Granite does not.
const TOOL_MODELS: [&str; 2] = ["granitemoe", "mixtral"];

/// The extensions of the tools' files among the fixtures, with the names of their formats.
const FORMATS: [(&str, &str); 2] = [("results", "llama-results"), ("kld", "kl-divergence-base")];

/// A folder with the GGUF models, all that llama.cpp wrote, and the oracle's tokens in `in.jsonl`.
fn files() -> (Scratch, Json) {
    let (scratch, folder) = (Scratch::new(), fixtures::path("llama.cpp"));
    scratch.add_model("gguf");
    for (path, bytes) in files_under(&folder) {
        scratch.write(path.strip_prefix(&folder).unwrap().to_str().unwrap(), bytes);
    }
    scratch.write("passage.txt", std::fs::read(fixtures::path("passage.txt")).unwrap());
    scratch.write_lines("in.jsonl", &[json!({"input_ids": fixtures::facts("families")["input_ids"]})]);
    (scratch, fixtures::facts("llama_tools"))
}

/// Records `model` as `ref`, on the tokens of `file`.
fn walk(scratch: &Scratch, file: &str, model: &str, flags: &str) {
    scratch.kengine(&format!("record --follow {file} --model {model} {flags} --out ref --force")).succeeds();
}

fn explain(scratch: &Scratch, candidate: &str, model: &str) -> Json {
    walk(scratch, candidate, model, "");
    scratch.kengine(&format!("explain ref {candidate} --out out --force --format jsonl")).summary()
}

fn sweep(scratch: &Scratch, model: &str) {
    scratch.kengine(&format!("sweep --model {model} --input in.jsonl --proxies-only --out map --force")).succeeds();
}

fn prune(scratch: &Scratch, flags: &str) -> Launch {
    scratch.kengine(&format!("prune map --keep 4 --by reap {flags}"))
}

/// Writes `small.gguf`, without the experts that the oracle masked.
fn prune_as_the_oracle(scratch: &Scratch, facts: &Json) {
    sweep(scratch, "more-types.gguf");
    let cells = spell(&facts["more-types"]["removed"]);
    scratch.kengine(&format!("prune map --remove {cells} --out small.gguf")).succeeds();
}

fn perplexity(scratch: &Scratch, model: &str, facts: &Json, flags: &str) -> Json {
    let input = format!("--input passage.txt --window {}", facts["window"]);
    scratch.job(&format!("score --llama-perplexity --model gguf/{model}.gguf {input} {flags}")).summary()
}

/// The log-probabilities in the rows of a `--kl-divergence-base` file, whose vocabulary must have an even size.
fn decode_rows(bytes: &[u8], vocabulary: usize) -> Vec<Vec<f64>> {
    let decode = |row: &[u8]| -> Vec<f64> {
        let [scale, lowest] = [0, 4].map(|at| f64::from(f32::from_le_bytes(row[at..at + 4].try_into().unwrap())));
        row[8..].as_chunks::<2>().0.iter().map(|&step| scale * f64::from(u16::from_le_bytes(step)) + lowest).collect()
    };
    bytes.chunks(8 + 2 * vocabulary).map(decode).collect()
}

#[test]
fn five_more_types_match_transformers() {
    let ((scratch, facts), expected) = (files(), fixtures::tensors("llama_tools"));
    assert_eq!(facts["more-types"]["types"], json!(["F32", "IQ4_NL", "IQ4_XS", "MXFP4", "Q2_K", "Q3_K"]));
    for batch in [512, 1] {
        let got = nlls(&scratch, &format!("--model more-types.gguf --batch-tokens {batch}"));
        assert_nlls(&got, &expected["more-types"], "more types");
    }
    scratch.job("run --model more-types.gguf --input in.jsonl --max-tokens 4 --ignore-eos").succeeds();
    assert_eq!(scratch.table("generations")[0]["generated_ids"], facts["more-types"]["generated_ids"]);
}

#[test]
fn the_types_with_codebooks_are_refused_by_name() {
    let (scratch, _) = files();
    let (mut bytes, tensor) = (scratch.bytes("more-types.gguf"), "blk.0.attn_q.weight");
    let name_at = bytes.windows(tensor.len()).position(|window| window == tensor.as_bytes()).unwrap();
    // The number of axes and their two lengths lie between a tensor's name and its type.
    let type_at = name_at + tensor.len() + 4 + 2 * 8;
    for (code, name) in [(16, "IQ2"), (17, "IQ2"), (18, "IQ3"), (19, "IQ1"), (21, "IQ3"), (22, "IQ2"), (29, "IQ1")] {
        bytes[type_at] = code;
        scratch.write("bad.gguf", &bytes);
        scratch.job("score --model bad.gguf --input in.jsonl").fails(&["bad.gguf", tensor, name]);
    }
}

#[test]
fn no_bit_of_int8_depends_on_threads_batches_or_the_kernel() {
    let (scratch, _) = files();
    let refusal = scratch.job("run").env("KENGINE_KERNEL", "none").fails(&["it can run "]).stderr;
    let kernels = refusal.trim().split_once("it can run ").unwrap().1.split(", ");
    let mut variants: Vec<String> = kernels.map(|kernel| format!("--kernel {kernel}")).collect();
    variants.extend(["--batch-tokens 1 --threads 1", "--batch-tokens 7 --threads 3"].map(String::from));
    for model in QUANTISED {
        let mut seen = vec![nlls(&scratch, &format!("--model {model}"))];
        for precision in ["int8", "f32,experts=int8"] {
            let flags = format!("--model {model} --precision {precision}");
            let plain = nlls(&scratch, &flags);
            assert!(!seen.contains(&plain), "{flags} has no effect of its own");
            // The kernels may differ on 16-bit weights, of which only this model has some.
            for variant in variants.iter().filter(|variant| !(model.contains("granite") && variant.contains("kernel")))
            {
                assert!(nlls(&scratch, &format!("{flags} {variant}")) == plain, "{flags} {variant}");
            }
            seen.push(plain);
        }
    }
}

#[test]
fn int8_is_much_closer_to_llama_cpp_than_f32_is() {
    let (scratch, facts) = files();
    for model in TOOL_MODELS {
        let file = format!("{model}.results");
        walk(&scratch, &file, &format!("gguf/{model}.gguf"), "--precision int8");
        let (kl, of_f32) =
            (number(&scratch.compared(&format!("ref {file}"), "pass")["kl"]), number(&facts[&file]["kl"]));
        assert!(kl < of_f32 / 10.0, "{model}: the KL is {kl}, and {of_f32} in f32");
    }
}

#[test]
fn the_gpu_refuses_int8() {
    let (scratch, _) = files();
    for precision in ["int8", "f32,experts=int8"] {
        let flags = format!("--precision {precision} --device {}", gpu_device());
        scratch
            .job(&format!("score --model more-types.gguf --input in.jsonl {flags}"))
            .fails(&["int8 runs only on the CPU"]);
    }
}

#[test]
fn a_pruned_gguf_scores_as_its_mask() {
    let (scratch, _) = files();
    for model in QUANTISED.into_iter().chain(["gguf/olmoe.gguf", "gguf/split-00001-of-00002.gguf"]) {
        sweep(&scratch, model);
        let summary = prune(&scratch, "--out small.gguf --force").summary();
        assert!(list(&summary["removed"]).len() >= 4 && scratch.path("small.gguf.run/run.json").exists(), "{model}");
        let mask = ablation("mask", &spell(&summary["removed"]));
        for precision in ["f32", "int8"] {
            let masked = nlls(&scratch, &format!("--model {model} --precision {precision} {mask}"));
            let pruned = nlls(&scratch, &format!("--model small.gguf --precision {precision}"));
            assert!(pruned == masked, "{model} in {precision}");
        }
        assert!(
            scratch.bytes("small.gguf").len() < scratch.bytes(&model.replace("split-00001-of-00002", "olmoe")).len()
        );
    }
}

#[test]
fn a_pruned_gguf_matches_transformers_with_those_experts_masked() {
    let (scratch, facts) = files();
    prune_as_the_oracle(&scratch, &facts);
    let expected = &fixtures::tensors("llama_tools")["more-types pruned"];
    assert_nlls(&nlls(&scratch, "--model small.gguf"), expected, "pruned");
}

#[test]
fn prune_replaces_a_file_only_with_force_and_never_its_source() {
    let (scratch, _) = files();
    for (model, outs) in [
        ("gguf/olmoe.gguf", ["gguf/olmoe.gguf", "./gguf/../gguf/olmoe.gguf"]),
        ("gguf/split-00001-of-00002.gguf", ["gguf/split-00001-of-00002.gguf", "gguf/split-00002-of-00002.gguf"]),
    ] {
        sweep(&scratch, model);
        let before = files_under(&scratch.path("gguf"));
        for out in outs {
            prune(&scratch, &format!("--out {out} --force")).fails(&[".gguf"]);
            assert!(files_under(&scratch.path("gguf")) == before, "{out}");
        }
    }
    scratch.write("small.gguf", "mine");
    prune(&scratch, "--out small.gguf").fails(&["small.gguf", "--force"]);
    assert_eq!(scratch.text("small.gguf"), "mine");
    prune(&scratch, "--out small.gguf --force").succeeds();
    assert!(scratch.bytes("small.gguf").starts_with(b"GGUF"));
}

#[test]
fn prune_writes_only_the_format_that_it_read() {
    let (scratch, _) = files();
    sweep(&scratch, "gguf/olmoe.gguf");
    prune(&scratch, "--out small").fails(&["ends in .gguf"]);
    sweep(&scratch, "tiny");
    prune(&scratch, "--out small.gguf").fails(&["does not convert"]);
    assert!(["small", "small.gguf", "small.gguf.run"].iter().all(|name| !scratch.path(name).exists()));
}

#[test]
fn the_tools_files_are_as_far_from_f32_as_they_are_from_transformers() {
    let (scratch, facts) = files();
    for model in TOOL_MODELS {
        for (extension, format) in FORMATS {
            let file = format!("{model}.{extension}");
            let mut zipped = GzEncoder::new(Vec::new(), Compression::fast());
            zipped.write_all(&scratch.bytes(&file)).unwrap();
            scratch.write("zipped", zipped.finish().unwrap());
            for name in [file.as_str(), "zipped"] {
                walk(&scratch, name, &format!("gguf/{model}.gguf"), "");
                let (summary, expected) = (scratch.compared(&format!("ref {name}"), "pass"), &facts[&file]);
                let items = expected.get("chunks").map_or(1, |chunks| list(chunks).len());
                assert_eq!(pick(&summary["candidate"], "format items"), json!([format, items]), "{file}");
                assert_eq!(summary["compared"], expected["compared"], "{file}");
                assert_near(number(&summary["kl"]), number(&expected["kl"]), number(&expected["kl"]) / 50.0, &file);

                let explained = scratch.kengine(&format!("explain ref {name} --out out --force")).summary();
                assert_eq!(pick(&explained["comparison"], "compared kl"), pick(&summary, "compared kl"), "{file}");
                assert_eq!(explained["suspects"], json!([]), "{file}");
            }
        }
    }
}

#[test]
fn following_a_tools_file_walks_its_tokens_and_generates_none() {
    let (scratch, facts) = files();
    for model in TOOL_MODELS {
        for (extension, _) in FORMATS {
            let file = format!("{model}.{extension}");
            walk(&scratch, &file, &format!("gguf/{model}.gguf"), "");
            // The oracle's chunks begin with the BOS that llama-perplexity fed, which its file does not hold.
            let expected = facts[&file].get("chunks").cloned().unwrap_or_else(|| json!([facts[&file]["tokens"]]));
            let lines = scratch.lines("ref/generations.jsonl");
            assert_eq!(lines.len(), list(&expected).len(), "{file}");
            for (line, tokens) in lines.iter().zip(list(&expected)) {
                let walked = [list(&line["input_ids"]), list(&line["followed_ids"])].concat();
                assert!(walked.starts_with(list(tokens)) && line.get("generated_ids").is_none(), "{file}: {line}");
            }
        }
    }
}

#[test]
fn a_tools_file_that_is_cut_short_is_refused() {
    let (scratch, _) = files();
    for (extension, _) in FORMATS {
        let file = format!("mixtral.{extension}");
        walk(&scratch, &file, "gguf/mixtral.gguf", "");
        let whole = scratch.bytes(&file);
        for length in [whole.len() - 1, whole.len() / 2, 100, 14] {
            scratch.write("short", &whole[..length]);
            for line in ["compare ref short", "explain ref short", "record --follow short --model gguf/mixtral.gguf"] {
                scratch.kengine(&format!("{line} --out out --force")).fails(&["cut short"]);
            }
        }
    }
}

#[test]
fn a_recording_needs_generated_or_followed_tokens_but_not_both() {
    let (scratch, _) = files();
    let line = scratch.lines("correct/generations.jsonl").remove(0);
    let (prompt, tokens) = (&line["input_ids"], &line["generated_ids"]);
    scratch.write_lines("correct/generations.jsonl", &[json!({"input_ids": prompt, "followed_ids": tokens})]);
    walk(&scratch, "correct", "gguf/granitemoe.gguf", "");
    assert_eq!(scratch.lines("ref/generations.jsonl")[0]["followed_ids"], *tokens);
    // This random model's logits are so flat that rounding moves its best token out of the top 5.
    for pair in ["ref correct --top 50", "correct ref --top 50"] {
        assert_eq!(scratch.compared(pair, "pass")["compared"], list(tokens).len());
    }
    scratch.write_lines("correct/generations.jsonl", &[json!({"input_ids": prompt})]);
    scratch.compare("ref correct").fails(&["generated_ids"]);
}

#[test]
fn perplexity_follows_the_protocol_of_llama_perplexity() {
    let ((scratch, facts), expected) = (files(), fixtures::tensors("llama_tools"));
    for model in TOOL_MODELS {
        let facts = &facts[format!("{model}.kld")];
        let summary = perplexity(&scratch, model, facts, "");
        assert_eq!(summary["items"], facts["all_chunks"], "{model}");
        let got: Vec<f64> = scratch.table("tokens").iter().map(|row| number(&row["nll"])).collect();
        assert_nlls(&got, &expected[&format!("{model} perplexity")], model);
        // llama.cpp rounds the input of each product. The oracle checks that this moves its figure by under 0.2%.
        assert_near(number(&summary["perplexity"]) / number(&facts["perplexity"]), 1.0, 2e-3, model);
    }
}

#[test]
fn score_writes_the_base_file_of_llama_perplexity() {
    let ((scratch, facts), expected) = (files(), fixtures::tensors("llama_tools"));
    for model in TOOL_MODELS {
        let facts = &facts[format!("{model}.kld")];
        let (chunks, window) = (list(&facts["chunks"]), index(&facts["window"]));
        perplexity(&scratch, model, facts, &format!("--limit {} --kl-divergence-base {model}.ours", chunks.len()));
        let [ours, theirs] = ["ours", "kld"].map(|extension| scratch.bytes(&format!("{model}.{extension}")));
        let rows_at = 20 + 4 * chunks.len() * window;
        assert_eq!((ours.len(), &ours[..20]), (theirs.len(), &theirs[..20]), "{model}");
        // llama-perplexity stores the token that a BOS replaces, and replaces it again when it reads the file.
        let as_run = |file: &[u8]| {
            let mut tokens = file[20..rows_at].as_chunks::<4>().0.to_vec();
            let first = tokens[0];
            tokens.iter_mut().step_by(window).filter(|_| model == "mixtral").for_each(|token| *token = first);
            tokens
        };
        assert_eq!(as_run(&ours), as_run(&theirs), "{model}");

        let vocabulary = u32::from_le_bytes(theirs[12..16].try_into().unwrap()) as usize;
        let [ours, theirs] = [ours, theirs].map(|bytes| decode_rows(&bytes[rows_at..], vocabulary));
        let gold = chunks.iter().flat_map(|chunk| &list(chunk)[window / 2 + 1..]);
        for ((row, token), &nll) in ours.iter().zip(gold).zip(&expected[&format!("{model} perplexity")][0]) {
            assert_near(-row[index(token)], nll.into(), 3e-4, model);
        }
        let differences = ours.iter().flatten().zip(theirs.iter().flatten()).map(|(a, b)| (a - b).abs());
        assert_near(differences.fold(0.0, f64::max), number(&facts["largest_difference"]), 3e-4, model);
    }
}

#[test]
fn against_gives_the_quantiles_of_numpy_and_so_do_merged_shards() {
    let (scratch, facts) = files();
    prune_as_the_oracle(&scratch, &facts);
    let items: Vec<Json> = list(&facts["more-types"]["items"]).iter().map(|ids| json!({"input_ids": ids})).collect();
    scratch.write_lines("items.jsonl", &items);
    let job = "score --input items.jsonl --model small.gguf --against more-types.gguf";
    let whole = scratch.job(job).summary();
    for shard in 0..2 {
        scratch.kengine(&format!("{job} --shard {shard}/2 --out s{shard}")).succeeds();
    }
    let merged = scratch.kengine("merge s1 s0 --out merged").summary();
    for figure in ["kl_median", "kl_p99", "kl_p999", "same_top"] {
        assert_near(number(&whole[figure]), number(&facts["more-types"]["against"][figure]), 2e-5, figure);
        assert_eq!(merged[figure], whole[figure], "{figure}");
    }
}

#[test]
fn a_correct_run_of_llama_cpp_is_sound() {
    let (scratch, _) = files();
    for (recording, model) in [("correct", "gguf/granitemoe.gguf"), ("correct-more-types", "more-types.gguf")] {
        assert_eq!(pick(&scratch.json(&format!("{recording}/run.json")), "precision kv_cache"), json!(["int8", "f16"]));
        let summary = explain(&scratch, recording, model);
        assert_eq!(pick(&summary, "verdict suspects"), json!(["sound", []]), "{recording}");
        assert!(index(&summary["stages_checked"]) > 0 && summary["stages_checked"] == summary["stages"], "{summary}");
    }
}

#[test]
fn int8_that_is_not_declared_shows_as_a_pattern_in_the_products() {
    let (scratch, _) = files();
    scratch.edit_json("correct/run.json", |record| record["precision"] = json!("f32"));
    let summary = explain(&scratch, "correct", "gguf/granitemoe.gguf");
    assert!(summary["verdict"] != "sound" && !list(&summary["suspects"]).is_empty(), "{summary}");
    assert!(summary["pattern"].as_str().unwrap().contains("product"), "{}", summary["pattern"]);
}

#[test]
fn a_wrong_rope_base_is_found_in_attention_and_nowhere_else() {
    let (scratch, _) = files();
    let summary = explain(&scratch, "wrong-rope", "gguf/granitemoe.gguf");
    let suspects: Json = list(&summary["suspects"]).iter().map(|suspect| pick(suspect, "layer stage factor")).collect();
    assert_eq!(suspects, json!([[0, "attn_out", null], [1, "attn_out", null], [2, "attn_out", null]]));
    assert_eq!(summary["verdict"], "localised");
    assert!(summary["pattern"].as_str().unwrap().contains("attention"), "{}", summary["pattern"]);
}

#[test]
fn a_wrong_logit_scale_is_found_with_its_factor() {
    let (scratch, _) = files();
    let summary = explain(&scratch, "wrong-logit-scale", "gguf/granitemoe.gguf");
    let suspects: Json = list(&summary["suspects"]).iter().map(|suspect| pick(suspect, "layer stage")).collect();
    assert_eq!((suspects, &summary["verdict"]), (json!([[null, "logits"]]), &json!("localised")));
    // The model divides its logits by 1.5, and llama.cpp was told to divide them by 2.
    assert_near(number(&summary["suspects"][0]["factor"]), 0.75, 1e-3, "factor");
}

#[test]
fn colibris_three_arguments_are_ignored_only_with_its_variable() {
    let scratch = Scratch::new();
    scratch.write("manifest", "0 4 1 1 1 1 2 -1 5 9 20 31\n");
    for (line, out) in [("", "plain"), ("64 4 4", "with-arguments")] {
        scratch.kengine(line).env("SNAP", "tiny").env("ABLATE_SCORE", "manifest").env("ABLATE_OUT", out).succeeds();
    }
    assert_eq!(scratch.lines("plain").len(), 5);
    assert_eq!(scratch.text("with-arguments"), scratch.text("plain"));
    scratch.kengine("64 4 4").env("SNAP", "tiny").exits_with(2);
}

#[test]
fn schema_2_warns_of_a_manifest_that_colibri_refuses() {
    let scratch = Scratch::new();
    let warns = |manifest: &str, schema: u32| {
        scratch.write("manifest", manifest);
        let line = format!("ablate --model tiny --manifest manifest --out records --force --schema {schema}");
        scratch.kengine(&line).succeeds().stderr.contains("colibri's checker will refuse")
    };
    let with_cells = |count: usize| {
        let cells: String = (0..count).map(|cell| format!("{} {} -1 ", cell / 7, cell % 7)).collect();
        format!("0 3 1 1 {count} {cells}5 9 20\n")
    };
    let tidy = "0 3 1 0 0 5 9 20\n1 3 1 1 1 1 2 -1 5 9 20\n";
    for manifest in [tidy.to_owned(), tidy.replace('\n', "\r\n"), with_cells(16)] {
        assert!(!warns(&manifest, 2), "{manifest:?}");
    }
    for manifest in [
        tidy.replacen(' ', "\t", 1),
        tidy.replacen(' ', "  ", 1),
        tidy.replacen('\n', " \n", 1),
        tidy.replacen('\n', "\n\n", 1),
        format!(" {tidy}"),
        format!("\u{feff}{tidy}"),
        with_cells(17),
    ] {
        assert!(warns(&manifest, 2) && !warns(&manifest, 1), "{manifest:?}");
    }
}

#[test]
fn a_pruned_gguf_of_each_family_scores_as_its_mask() {
    let scratch = Scratch::new();
    scratch.add_model("gguf-families");
    scratch.write_lines("in.jsonl", &[json!({"input_ids": [5, 9, 20, 31, 47, 3, 50, 11]})]);
    let mut pruned = 0;
    for file in std::fs::read_dir(scratch.path("gguf-families")).unwrap() {
        let model = format!("gguf-families/{}", file.unwrap().file_name().display());
        let facts = scratch.kengine(&format!("model inspect {model}")).summary();
        if list(&facts["expert_layers"]).is_empty() {
            continue;
        }
        sweep(&scratch, &model);
        let keep = index(&facts["experts"]) - facts["expert_groups"].as_u64().unwrap_or(1) as usize;
        let summary = scratch.kengine(&format!("prune map --keep {keep} --by reap --out small.gguf --force")).summary();
        let masked = nlls(&scratch, &format!("--model {model} {}", ablation("mask", &spell(&summary["removed"]))));
        assert!(nlls(&scratch, "--model small.gguf") == masked, "{model}");
        pruned += 1;
    }
    assert!(pruned >= 17, "{pruned}");
}

#[test]
fn pruning_drops_a_prediction_layer_from_the_tensors_and_the_lists() {
    let (scratch, _) = files();
    scratch.write_lines("in.jsonl", &[json!({"input_ids": [5, 9, 20, 31, 47, 3, 50, 11]})]);
    sweep(&scratch, "drafting.gguf");
    let summary = prune(&scratch, "--out small.gguf").summary();
    assert_eq!(summary["prediction_layers"], "dropped");
    let masked = nlls(&scratch, &format!("--model drafting.gguf {}", ablation("mask", &spell(&summary["removed"]))));
    assert!(nlls(&scratch, "--model small.gguf") == masked);
}

#[test]
fn a_base_file_of_zeros_is_refused() {
    let (scratch, facts) = files();
    let (mut bytes, facts) = (scratch.bytes("granitemoe.kld"), &facts["granitemoe.kld"]);
    bytes[20 + 4 * list(&facts["chunks"]).len() * index(&facts["window"])..].fill(0);
    scratch.write("zeros.kld", bytes);
    scratch.kengine("compare granitemoe.kld zeros.kld").fails(&["damaged"]);
}

#[test]
fn a_cache_of_four_bits_hides_too_much_for_a_verdict() {
    let (scratch, _) = files();
    scratch.edit_json("wrong-rope/run.json", |record| record["kv_cache"] = json!("q4_0"));
    let summary = explain(&scratch, "wrong-rope", "gguf/granitemoe.gguf");
    assert_eq!(summary["verdict"], "undetermined");
    assert!(summary["reason"].as_str().unwrap().contains("would not show"));
}
