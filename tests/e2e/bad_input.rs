use serde_json::json;

use crate::scratch::Scratch;

#[test]
fn a_bad_line_is_named_before_any_work() {
    let scratch = Scratch::new();
    let too_long = json!({"input_ids": vec![1; 401]}).to_string();
    let huge = json!({"text": "a".repeat(20_000)}).to_string();
    for (line, cause) in [
        ("the sea", "expected a JSON object"),
        (r#"[{"text": "a"}]"#, "expected a JSON object"),
        (r#"{"text": "a""#, "not valid JSON"),
        (r#"{"txt": "a"}"#, "none of the fields"),
        (r#"{"text": 5}"#, "text must be a string"),
        (r#"{"text": "a", "input_ids": [1]}"#, "both text and input_ids"),
        (r#"{"text": "a", "continuation": "b"}"#, "continuation goes with prompt"),
        (r#"{"input_ids": []}"#, "input_ids is empty"),
        (r#"{"input_ids": [301]}"#, "token 301 is out of range"),
        (r#"{"input_ids": [4294967297]}"#, "token 4294967297 is out of range"),
        (r#"{"input_ids": [5, 0], "attention_mask": [1, 0]}"#, "marks padding"),
        (r#"{"input_ids": [-1]}"#, "-1, which is no token id"),
        (r#"{"input_ids": [1.5]}"#, "1.5, which is no token id"),
        (r#"{"messages": [{"role": "user"}]}"#, "a role and a content"),
        (r#"{"messages": [{"role": "judge", "content": "a"}]}"#, "unknown role"),
        (r#"{"text": "a", "kengine.x": 1}"#, "reserved"),
        (r#"{"text": "a", "id": [1]}"#, "id must be"),
        (&too_long, "401 tokens are too long for the model's context of 400"),
        (&huge, "too long for the model's context of 400"),
    ] {
        scratch.write("in.jsonl", format!("{{\"text\": \"a\"}}\n\n{line}\n"));
        let printed = scratch.job("run --input in.jsonl").fails(&["in.jsonl, line 3: ", cause]);
        assert!(printed.stdout.is_empty() && printed.stderr.lines().count() == 1);
    }
    scratch.write("in.jsonl", r#"{"prompt": "a", "choices": ["b"], "answer": 1}"#);
    scratch.job("score --input in.jsonl").fails(&["in.jsonl, line 1: ", "an index from 0 to 0"]);
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_bad_command_line_gets_one_line() {
    let scratch = Scratch::new();
    scratch.add_model("tiny-f32");
    scratch.write("empty.jsonl", "\n");
    for (line, cause) in [
        ("run --max-token 3", "--max-tokens"),
        ("run --threads 0", "--threads"),
        ("run --batch-tokens 0", "--batch-tokens"),
        ("run --precision f8", "f32"),
        ("run --date tomorrow", "--date"),
        ("run --probe-timeout nan", "--probe-timeout"),
        ("run --prompt a --input b", "cannot be used with"),
        ("run --temperature -1", "0 or more"),
        ("run --top-k 5", "need a temperature"),
        ("run --temperature 1 --top-p 1.5", "at most 1"),
        ("run --prompt a --max-tokens 18446744073709551615", "set --max-tokens to 398 or less"),
        ("run --input absent.jsonl", "cannot open absent.jsonl"),
        ("run --input tiny", "holds a table"),
        ("run --input empty.jsonl", "holds no items"),
        ("run --model tiny-f32 --prompt a", "has no tokenizer.json"),
        ("run --model ./absent", "neither a folder, a file, nor a hub id"),
    ] {
        assert_eq!(scratch.job(line).fails(&[cause]).stderr.lines().count(), 1, "{line}");
    }
    std::fs::remove_file(scratch.path("tiny/chat_template.jinja")).unwrap();
    scratch.job("run --prompt a --chat").fails(&["tiny has no chat template"]);
}
