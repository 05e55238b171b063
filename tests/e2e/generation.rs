use serde_json::{Value as Json, json};

use crate::fixtures::{self, assert_rows_near, list};
use crate::scratch::{SAVE_LOGITS, Scratch};

also_on_gpu!(tiny_checkpoints_match_transformers, an_end_token_stops_an_item_and_items_keep_their_order,);

#[test]
fn tiny_checkpoints_match_transformers() {
    let scratch = Scratch::new();
    for (model, logits) in fixtures::tensors("checkpoints") {
        let expected = &fixtures::facts("checkpoints")[&model];
        scratch.add_model(&model);
        scratch.write_lines("in.jsonl", &[json!({"input_ids": expected["input_ids"]})]);
        scratch
            .job(&format!("run --model {model} --input in.jsonl --max-tokens 10 --ignore-eos {SAVE_LOGITS}"))
            .succeeds();
        let generation = &scratch.table("generations")[0];
        assert_eq!(generation["generated_ids"], expected["generated_ids"], "{model}");
        assert_eq!(generation["text"].is_null(), model != "tiny");
        assert_rows_near(&scratch.logits(0), &logits, &model);
    }
}

#[test]
fn the_published_spelling_of_a_config_gives_the_same_model() {
    let scratch = Scratch::new();
    scratch.add_model("tiny-f32");
    scratch.edit_json("tiny-f32/config.json", |config| {
        config["rope_theta"] = config["rope_parameters"].take()["rope_theta"].clone();
        config["rope_scaling"] = Json::Null;
    });
    scratch.write_lines("in.jsonl", &[json!({"input_ids": fixtures::facts("checkpoints")["tiny-f32"]["input_ids"]})]);
    scratch
        .job(&format!("run --model tiny-f32 --input in.jsonl --max-tokens 10 --ignore-eos {SAVE_LOGITS}"))
        .succeeds();
    assert_rows_near(&scratch.logits(0), &fixtures::tensors("checkpoints")["tiny-f32"], "rope_theta");
}

#[test]
fn text_is_tokenised_and_streamed_as_transformers_does() {
    let (scratch, expected) = (Scratch::new(), fixtures::facts("text"));
    let prompt = format!("--prompt={}", expected["prompt"].as_str().unwrap());
    let printed = scratch.job("run --max-tokens 12 --ignore-eos").arg(&prompt).succeeds();
    let generation = &scratch.table("generations")[0];
    for field in ["input_ids", "generated_ids", "text"] {
        assert_eq!(generation[field], expected[field], "{field}");
    }
    let shown = |letter: char| {
        if letter.is_control() && !"\n\t".contains(letter) {
            letter.escape_default().collect()
        } else {
            letter.to_string()
        }
    };
    assert_eq!(
        printed.stdout.trim_end(),
        expected["text"].as_str().unwrap().chars().map(shown).collect::<String>().trim_end()
    );

    scratch.job("run --max-tokens 0 --chat").arg(&prompt).succeeds();
    assert_eq!(scratch.table("generations")[0]["input_ids"], expected["chat_ids"]);
    assert_eq!(list(&expected["chat_ids"]).iter().filter(|id| **id == 0).count(), 1, "the oracle has one BOS");
    assert_eq!(scratch.json("out/run.json")["chat_date"], "2025-01-01");
}

#[test]
fn the_model_writes_the_last_turn_of_a_conversation_on_the_given_date() {
    let (scratch, expected) = (Scratch::new(), fixtures::facts("text"));
    let answered = [list(&expected["messages"]), &[json!({"role": "assistant", "content": "x"})]].concat();
    scratch.write_lines("in.jsonl", &[json!({"messages": expected["messages"]}), json!({"messages": answered})]);
    let printed = scratch.job("run --input in.jsonl --max-tokens 1 --date 2031-02-03").succeeds();
    assert!(printed.stderr.contains("a final assistant message is left out"));
    let prompts: Vec<Json> = scratch.table("generations").iter().map(|line| line["input_ids"].clone()).collect();
    assert_eq!(prompts, [&expected["messages_ids_on_2031-02-03"]; 2].map(Json::clone));
    assert_eq!(scratch.json("out/run.json")["chat_date"], "2031-02-03");
}

#[test]
fn an_end_token_stops_an_item_and_items_keep_their_order() {
    let (scratch, expected) = (Scratch::new(), fixtures::facts("hooks"));
    let (prompt, generated) = (list(&expected["input_ids"]), list(&expected["generated_ids"]));
    assert!(!generated[..2].contains(&generated[2]));
    scratch.edit_json("tiny/generation_config.json", |config| config["eos_token_id"] = json!([1, generated[2]]));
    let further = [prompt, &generated[..2]].concat();
    scratch.write_lines("in.jsonl", &[json!({"id": "slow", "input_ids": prompt}), json!({"input_ids": further})]);

    assert_eq!(scratch.job("run --input in.jsonl").summary()["cut_short"], 0);
    let lines: Vec<Json> =
        scratch.table("generations").iter().map(|line| json!([line["id"], line["generated_ids"]])).collect();
    assert_eq!(lines, [json!(["slow", generated[..3]]), json!([1, generated[2..3]])]);
    assert_eq!(scratch.job("run --input in.jsonl --ignore-eos --max-tokens 4").summary()["cut_short"], 2);
    assert_eq!(scratch.table("generations")[0]["generated_ids"], json!(generated));
}

#[test]
fn the_default_length_ends_with_the_context() {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &[json!({"input_ids": vec![5; 397]})]);
    assert_eq!(scratch.job("run --input in.jsonl --ignore-eos").summary()["generated_tokens"], 3);
}

#[test]
fn samples_depend_on_the_seed_and_the_item_alone() {
    let scratch = Scratch::new();
    scratch.write_lines("in.jsonl", &vec![json!({"text": "the sea"}); 2]);
    let sample = |flags: &str| {
        scratch.job(&format!("run --input in.jsonl --max-tokens 20 --ignore-eos --temperature 1.5 {flags}")).succeeds();
        scratch.table("generations").iter().map(|line| line["generated_ids"].clone()).collect::<Vec<_>>()
    };
    let first = sample("--seed 1");
    assert_ne!(first[0], first[1]);
    assert_eq!(first, sample("--seed 1 --batch-tokens 1 --threads 3"));
    assert_ne!(first, sample("--seed 2"));
    assert_eq!(sample("--top-k 1 --seed 1"), sample("--top-p 0.0001 --seed 2"));
}

#[test]
fn the_load_names_no_single_expert_as_the_busiest_of_several_that_tie() {
    let (scratch, mut sizes) = (Scratch::new(), Vec::new());
    for ids in [&[5, 9][..], &[5, 9, 7], &[5, 9, 7, 30, 41, 77, 12, 19, 60, 61, 62, 63, 64, 90]] {
        scratch.write_lines("in.jsonl", &[json!({"input_ids": ids})]);
        let printed = scratch.job("run --input in.jsonl --max-tokens 0 --probe route-dump").succeeds().stdout;
        let routes = scratch.table("route-dump/routes");
        let rows = printed.lines().skip_while(|line| !line.starts_with("layer")).skip(1);
        for (layer, row) in rows.take(3).enumerate() {
            let count = |expert| routes.iter().filter(|own| own["layer"] == layer && own["expert"] == expert).count();
            let most = (0..7).map(count).max().unwrap();
            let tied: Vec<_> = (0..7).filter(|&expert| count(expert) == most).map(|own| own.to_string()).collect();
            let wanted = if tied.len() > 3 { format!("{} tie", tied.len()) } else { tied.join(",") };
            assert!(row.rsplit_once(' ').unwrap().0.trim_end().ends_with(&format!("  {wanted}")), "{wanted}: {row}");
            sizes.push(tied.len());
        }
    }
    assert!(sizes.contains(&1) && sizes.iter().any(|&size| size > 1), "{sizes:?}");
}

#[test]
fn with_no_prompt_it_runs_an_example_into_a_new_folder() {
    let scratch = Scratch::new();
    for _ in 0..2 {
        let printed = scratch.kengine("run --model tiny --probe route-dump.wasm --max-tokens 5").succeeds();
        assert!(printed.stdout.contains("Expert load by layer") && printed.stderr.contains("tokens/s"));
    }
    let folders: Vec<_> =
        std::fs::read_dir(scratch.path("kengine-runs")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(folders.len() == 2 && folders.iter().all(|folder| folder.join("route-dump/routes.parquet").exists()));
}

#[test]
fn a_dash_reads_stdin() {
    let scratch = Scratch::new();
    scratch.write("in.jsonl", "\u{feff}{\"input_ids\": [4, 5.0], \"text\": null}\r\n\r\n");
    let mut launch = scratch.job("run --input - --max-tokens 0");
    launch.0.stdin(std::fs::File::open(scratch.path("in.jsonl")).unwrap());
    launch.succeeds();
    assert_eq!(scratch.table("generations")[0]["input_ids"], json!([4, 5]));
}
