//! Conversations and added tokens give the ids of transformers, and the answer is what is scored.

use serde_json::{Value as Json, json};

use crate::fixtures::{self, list};
use crate::scratch::Scratch;

/// Lays files over the tiny model. A null removes one.
fn with_files(files: &Json) -> Scratch {
    let scratch = Scratch::new();
    for (name, text) in files.as_object().unwrap() {
        match text.as_str() {
            Some(text) => scratch.write(&format!("tiny/{name}"), text),
            None => std::fs::remove_file(scratch.path(&format!("tiny/{name}"))).unwrap(),
        }
    }
    scratch
}

#[test]
fn every_case_has_the_ids_and_the_context_of_transformers() {
    let facts = fixtures::facts("chats");
    assert!(list(&facts["cases"]).len() > 80);
    for case in list(&facts["cases"]) {
        let scratch = with_files(&case["files"]);
        scratch.write_lines("in.jsonl", &[case["item"].clone()]);
        let launch =
            scratch.kengine(&format!("{} --model tiny --input in.jsonl --show-tokens", case["job"].as_str().unwrap()));
        let shown =
            list(&case["flags"]).iter().fold(launch, |launch, flag| launch.arg(flag.as_str().unwrap())).summary();
        let ours = &shown["items"][0]["sequences"][0];
        let is_same = ["input_ids", "prompt_length"].iter().all(|field| ours[field] == case[field]);
        assert!(is_same, "{}: {}{}, but expected {}", case["name"], ours["context"], ours["scored"], case["text"]);
    }
}

#[test]
fn the_nulls_that_arrow_pads_structs_with_are_dropped_for_a_rerun_too() {
    let expected = &fixtures::facts("chats")["parquet"];
    let scratch = with_files(&expected["files"]);
    scratch.write("in.parquet", std::fs::read(fixtures::path("inputs/chats.parquet")).unwrap());
    scratch.job("run --input in.parquet --max-tokens 0").succeeds();
    assert_eq!(
        scratch.table("generations").iter().map(|row| row["input_ids"].clone()).collect::<Json>(),
        expected["input_ids"]
    );
    assert_eq!(scratch.kengine("rerun out").summary()["same"], true);
}

#[test]
fn the_tokens_that_are_shown_are_those_that_are_scored_and_no_work_is_done() {
    let scratch = Scratch::new();
    let messages = json!([{"role": "user", "content": "Sea?\u{1b}"}, {"role": "assistant", "content": "the rain"}]);
    scratch.write_lines("in.jsonl", &vec![json!({"messages": messages}); 5]);
    let printed = scratch.job("sweep --input in.jsonl --show-tokens").succeeds().stdout;
    assert!(printed.contains("scored   \" the rain") && printed.contains("Sea?\\u{1b}"), "{printed}");
    assert!(printed.matches("Item ").count() == 3 && !scratch.path("out").exists());

    let shown = &scratch.job("score --input in.jsonl --show-tokens").summary()["items"][0]["sequences"][0];
    scratch.job("score --input in.jsonl --limit 1").succeeds();
    let scored: Vec<Json> = scratch.table("tokens").iter().map(|row| row["gold"].clone()).collect();
    assert_eq!(scored, list(&shown["input_ids"])[fixtures::index(&shown["prompt_length"])..]);
}

#[test]
fn what_the_template_would_lose_is_refused_or_warned_of() {
    let scratch = Scratch::new();
    let run = |item: Json| {
        scratch.write_lines("in.jsonl", &[item]);
        scratch.job("run --input in.jsonl --max-tokens 0")
    };
    let messages = json!([{"role": "user", "content": "Sea?"}]);
    run(json!({"messages": [{"from": "narrator", "value": "a"}]})).fails(&["message 0", "narrator"]);
    run(json!({"messages": [{"role": "user", "content": [{"type": "image", "url": "a"}]}]})).fails(&["no text"]);
    run(json!({"messages": messages, "tools": "[{'name': 'a'}]"})).fails(&["tools", "not valid JSON"]);
    run(json!({"messages": messages, "chat_template_kwargs": {"messages": []}})).fails(&["messages cannot be given"]);
    assert!(
        run(json!({"messages": messages, "tools": [{"name": "a"}]})).succeeds().stderr.contains("does not use tools")
    );
    assert!(run(json!({"messages": messages, "documents": 3})).succeeds().stderr.contains("only a label"));
}

#[test]
fn a_bos_that_only_the_publisher_asks_for_is_added_on_request() {
    let scratch = Scratch::new();
    scratch.write("book.txt", "the river runs to the sea ".repeat(9));
    scratch.write_lines("pair.jsonl", &[json!({"prompt": "the river", "continuation": " runs"})]);
    let shown = |flags: &str| {
        scratch
            .job(&format!("score --input book.txt --input pair.jsonl --window 16 --show-tokens --json {flags}"))
            .succeeds()
    };
    let with_bos = shown("").stdout;
    assert_eq!(shown("--add-bos").stdout, with_bos);

    scratch.edit_json("tiny/tokenizer.json", |tokenizer| tokenizer["post_processor"] = Json::Null);
    scratch.edit_json("tiny/tokenizer_config.json", |config| config["add_bos_token"] = true.into());
    let (without, added) = (shown(""), shown("--add-bos"));
    assert!(without.stderr.contains("Give --add-bos") && !without.stdout.contains("<s>"));
    assert!(added.stdout == with_bos && !added.stderr.contains("BOS"));
}

#[test]
fn a_rerun_that_differs_names_the_corrections_that_the_run_lacked() {
    let scratch = with_files(&json!({"chat_template.jinja": "{{ tools | tojson }}{{ messages[0].content }}"}));
    let mut item = json!({"messages": [{"role": "user", "content": "Sea?"}]});
    scratch.write_lines("in.jsonl", &[item.clone()]);
    scratch.job("run --input in.jsonl --max-tokens 1").succeeds();
    // The first release kept an item's tools, but rendered the chat without them.
    item["tools"] = json!([{"name": "depth"}]);
    scratch.write_lines("out/_inputs/items.jsonl", &[item]);
    let printed = scratch.kengine("rerun out").exits_with(1).stdout;
    assert!(printed.contains("an item's tools") && !printed.contains("tojson"), "{printed}");
}

#[test]
fn a_merged_run_has_the_corrections_of_its_shards() {
    let scratch = with_files(&json!({"chat_template.jinja": "{% for m in messages %}{{ m.content }};{% endfor %}"}));
    let messages = json!([{"role": "user", "content": "Sea?"}, {"role": "assistant", "content": "rain"}]);
    scratch.write_lines("in.jsonl", &[json!({"messages": messages})]);
    scratch.job("score --input in.jsonl --shard 0/1").succeeds();
    scratch.kengine("merge out --out merged").succeeds();
    assert_eq!(scratch.json("merged/run.json")["corrections"], json!(["chat_rendering"]));
}

#[test]
fn reasoning_is_context_wherever_the_template_finds_it() {
    let template = "{% for m in messages %}{% set parts = m.content.split('</think>') %}{{ m.role }}:\
        {% if m.role == 'assistant' %}<think>{{ m.reasoning_content or parts[:-1] | join | replace('<think>', '') | trim }}\
        </think>{% endif %}{{ parts[-1] | trim }};{% endfor %}";
    let scratch = with_files(&json!({"chat_template.jinja": template}));
    for answer in [
        json!({"role": "assistant", "content": "the sea", "reasoning_content": "rain"}),
        json!({"role": "assistant", "content": "<think>\nrain\n</think>\n\nthe sea"}),
    ] {
        scratch.write_lines("in.jsonl", &[json!({"messages": [{"role": "user", "content": "a"}, answer]})]);
        let shown = &scratch.job("score --input in.jsonl --show-tokens").summary()["items"][0]["sequences"][0];
        assert_eq!([&shown["context"], &shown["scored"]], ["user:a;assistant:<think>rain</think>", "the sea;"]);
    }
}
