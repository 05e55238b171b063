//! Data sets in their published layouts give the result of the same items written out by hand.

use serde_json::{Value as Json, json};

use crate::fixtures::{index, list};
use crate::scratch::Scratch;

fn sequences(scratch: &Scratch, flags: &str) -> Vec<Json> {
    let shown = scratch.job(&format!("score --show-tokens --limit 100 {flags}")).summary();
    let ids = |item: &Json| list(&item["sequences"]).iter().map(|one| one["input_ids"].clone()).collect::<Json>();
    list(&shown["items"]).iter().map(|item| json!([item["id"], item["answer"], ids(item)])).collect()
}

#[test]
fn each_published_layout_is_read_with_its_flags() {
    let scratch = Scratch::new();
    let question = json!({"id": "q", "prompt": "the river", "choices": [" runs", " sea"], "answer": 1});
    let pair = json!({"prompt": "the river", "continuation": " 42"});
    let chat =
        json!({"id": "c", "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]});
    let arc = "--field prompt=question --field choices=choices.text --field choice_labels=choices.label --field answer=answerKey";
    let old_arc = "--field prompt=question.stem --field choices=question.choices.text --field choice_labels=question.choices.label --field answer=answerKey";
    let hellaswag = "--field id=ind --field prompt=ctx --field choices=endings --field answer=label";
    let gsm8k = "--field prompt=question --field continuation=answer";
    for (name, file, flags, clean) in [
        ("a.jsonl", r#"{"question": "the river", "answer": "42"}"#, gsm8k, &pair),
        ("a.csv", "Question,Answer\nthe river,42", gsm8k, &pair),
        (
            "a.jsonl",
            r#"{"q": "the river", "a": {"text": ["42", "43"]}}"#,
            "--field prompt=q --field continuation=a.text.0",
            &pair,
        ),
        (
            "a.jsonl",
            r#"{"id": "q", "question": "the river", "choices": ["runs", "sea"], "answer": 1.0}"#,
            "--field prompt=question",
            &question,
        ),
        (
            "a.jsonl",
            r#"{"id": "q", "question": "the river", "choices": {"text": ["runs", "sea"], "label": ["1", "2"]}, "answerKey": "2"}"#,
            arc,
            &question,
        ),
        (
            "a.csv",
            "id,question,choices,answerKey\nq,the river,\"{\"\"text\"\": [\"\"runs\"\", \"\"sea\"\"], \"\"label\"\": [\"\"0\"\", \"\"2\"\"]}\",2",
            arc,
            &question,
        ),
        (
            "a.jsonl",
            r#"{"id": "q", "question": {"stem": "the river", "choices": [{"text": "runs", "label": "A"}, {"text": "sea", "label": "B"}]}, "answerKey": "B"}"#,
            old_arc,
            &question,
        ),
        (
            "a.jsonl",
            r#"{"ind": "q", "id": 7, "text": "x", "ctx": "the river", "endings": ["runs", "sea"], "label": "1"}"#,
            hellaswag,
            &question,
        ),
        (
            "a.jsonl",
            r#"{"id": "q", "ctx": "the river", "endings": ["runs", "sea"], "label": "1.0"}"#,
            "--text-field ctx --field choices=endings --field answer=label",
            &question,
        ),
        (
            "a.json",
            r#"[{"id": "c", "conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]"#,
            "--field messages=conversations",
            &chat,
        ),
    ] {
        scratch.write(name, file);
        scratch.write_lines("clean.jsonl", std::slice::from_ref(clean));
        let launch = scratch.job(&format!("score --input {name} {flags}")).arg("--join= ");
        let (mapped, tokens) = (launch.summary(), scratch.table("tokens"));
        assert_eq!(scratch.kengine("rerun out").summary()["same"], true, "{file}");
        assert_eq!(scratch.job("score --input clean.jsonl").summary()["choice_accuracy"], mapped["choice_accuracy"]);
        assert_eq!(scratch.table("tokens"), tokens, "{file}");
    }
}

#[test]
fn a_wrong_or_missing_field_is_refused_with_the_columns() {
    let scratch = Scratch::new();
    let first = json!({"question": "the river", "options": {"text": ["a", "b"], "label": ["1", "2"]}, "key": "2"});
    let second = json!({"question": "the sea", "options": {"text": ["a", "b"]}, "key": "1"});
    scratch.write_lines("a.jsonl", &[first, second]);
    let choices = "--field prompt=question --field choices=options.text";
    for (flags, parts) in [
        ("", &["question, options.text, options.label, key", "--field prompt=question"][..]),
        ("--field prompt=query", &["line 1", "no query", "It has question"]),
        ("--field choices=options.text", &["needs --field prompt="]),
        ("--field prompt=question --field prompt=key", &["both fit"]),
        (choices, &["line 1", "--field answer="]),
        (&format!("{choices} --field answer=key"), &["line 1", "index from 0 to 1", "choice_labels"]),
        (&format!("{choices} --field answer=key --field choice_labels=options.label"), &["line 2", "no options.label"]),
        (
            &format!("{choices} --field answer=question --field choice_labels=options.label"),
            &["one of the choice_labels"],
        ),
    ] {
        scratch.job(&format!("score --input a.jsonl {flags}")).fails(parts);
    }
    scratch.job(&format!("run --input a.jsonl {choices} --max-tokens 1")).succeeds();
    scratch.job(&format!("run --input a.jsonl {choices} --field answer=key --max-tokens 1")).succeeds();
    scratch.job("run --input a.jsonl --field prompt=question --field choices=options").fails(&["by its path"]);
    scratch.write_lines("b.jsonl", &[json!({"ctx_a": "the sea", "ctx": "the sea runs", "choices": ["a", "b"]})]);
    scratch.job("score --input b.jsonl").fails(&["--field prompt=COLUMN"]);
    assert!(
        scratch.job("score --input b.jsonl --field text=ctx").succeeds().stderr.contains("only the text is scored")
    );
}

#[test]
fn glued_words_are_warned_of_unless_a_join_is_given() {
    let scratch = Scratch::new();
    let warns = |prompt: &str, ending: &str, flags: &str| {
        scratch.write_lines("a.jsonl", &[json!({"prompt": prompt, "continuation": ending})]);
        scratch.job(&format!("score --input a.jsonl {flags}")).succeeds().stderr.contains("glued together")
    };
    assert!(warns("it is", "Lima", "") && warns("Where?", "Lima", "") && warns("수도는", "리마", ""));
    assert!(!warns("it is", "Lima", "--join=") && !warns("it is", " Lima", "") && !warns("首都是", "利马", ""));
}

#[test]
fn several_inputs_keep_their_layouts_and_are_told_apart() {
    let scratch = Scratch::new();
    scratch.write_lines("maths.jsonl", &vec![json!({"question": "the river", "answer": " runs", "source": "book"}); 2]);
    scratch.write("quiz.csv", "question,choices,answer\nthe sea,\"[\"\" a\"\", \"\" b\"\"]\",1");
    scratch.write("prose.txt", "the rain returns to the sea ".repeat(9));
    let alone = [
        "--input maths.jsonl --field prompt=question --field continuation=answer",
        "--input quiz.csv --field prompt=question",
        "--input prose.txt --window 16",
    ];
    let all = "--input maths.jsonl --input quiz.csv --input prose.txt --window 16 --field prompt=question --field maths.jsonl:continuation=answer";
    let summary = scratch.job(&format!("score {all} --by source")).summary();
    assert_eq!(scratch.table("items")[0]["label_source"], "book");
    assert_eq!(list(&summary["labels"]).len(), 3);
    for ((group, flags), name) in
        list(&summary["labels"]).iter().zip(alone).zip(["maths.jsonl", "quiz.csv", "prose.txt"])
    {
        assert_eq!(
            [&group["value"], &group["nll"]],
            [&json!(name), &scratch.job(&format!("score {flags}")).summary()["nll"]]
        );
    }
    let shared = all.replace("maths.jsonl:", "");
    assert_eq!(scratch.job(&format!("score {shared} --by source")).summary()["labels"], summary["labels"]);
    scratch.job(&format!("score {all} --chat")).succeeds();
    assert_eq!(scratch.kengine("rerun out").summary()["same"], true);
    scratch.job(&format!("score {all} --field id=number")).fails(&["id=number", "none of the inputs"]);
    scratch.job("score --input prose.txt --input prose.txt").fails(&["given twice"]);
}

#[test]
fn a_limit_leaves_the_rest_unread_and_a_sample_follows_its_seed() {
    let scratch = Scratch::new();
    let items: Vec<Json> = (0..40).map(|number| json!({"text": format!("the sea {number}")})).collect();
    scratch.write_lines("all.jsonl", &items);
    let all = sequences(&scratch, "--input all.jsonl");
    let [a, b] = [&items[0], &items[1]];
    let csv = "text\nthe sea 0\nthe sea 1\n\"";
    for (name, file) in
        [("a.jsonl", format!("{a}\n{b}\n\0")), ("a.json", format!("[{a}, {b}, ?")), ("a.csv", csv.into())]
    {
        scratch.write(name, file);
        assert_eq!(scratch.job(&format!("score --input {name} --input all.jsonl --limit 2")).summary()["items"], 4);
        scratch.job(&format!("score --input {name} --limit 3")).fails(&[name]);
    }

    let sample = |flags: &str| {
        scratch.job(&format!("run --input all.jsonl --max-tokens 0 --shuffle {flags}")).succeeds();
        assert_eq!(scratch.kengine("rerun out").summary()["same"], true);
        let rows = scratch.table("generations");
        rows.iter().for_each(|row| assert_eq!(row["input_ids"], all[index(&row["id"])][2][0]));
        rows.iter().map(|row| index(&row["id"])).collect::<Vec<_>>()
    };
    let eight = sample("--limit 8");
    assert!(eight.len() == 8 && eight.iter().any(|&position| position >= 8));
    assert!(sample("--limit 3") == eight[..3] && sample("--limit 8 --seed 1") != eight);
}

#[test]
fn invalid_items_are_left_out_only_on_request_and_are_counted() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", "{\"messages\": []}\n{\"text\": \"the sea\"}\n{\"text\": \n{\"text\": \"the rain\"}");
    scratch.job("score --input a.jsonl").fails(&["line 1"]);
    let stderr = scratch.job("score --input a.jsonl --skip-invalid").succeeds().stderr;
    assert!(stderr.contains("left out 2 items. The first is a.jsonl, line 1: messages is empty"), "{stderr}");
    assert_eq!(scratch.table("items").iter().map(|item| &item["id"]).collect::<Vec<_>>(), ["1", "3"]);
}

#[test]
fn a_label_that_differs_for_every_item_is_grouped_by_only_on_request() {
    let scratch = Scratch::new();
    let line = |note: &str| {
        format!("{{\"text\": \"the sea\", \"kind\": \"a\", \"gap\": NaN, \"note\": \"{}\"}}\n", note.repeat(500))
    };
    scratch.write("a.jsonl", line("x") + &line("y"));
    let labels = scratch.job("score --input a.jsonl").summary()["labels"].take();
    assert!(list(&labels).len() == 1 && labels[0]["label"] == "kind", "{labels}");
    scratch.write_lines("b.jsonl", &vec![json!({"text": "the rain"}); 2]);
    let labels = scratch.job("score --input a.jsonl --input b.jsonl").summary()["labels"].take();
    assert!(list(&labels).iter().all(|group| group["label"] != "note"), "{labels}");
    let printed = scratch.job("score --input a.jsonl --by Note").succeeds().stdout;
    assert!(printed.contains("note=xxx") && printed.lines().all(|line| line.len() < 120), "{printed}");
    assert_eq!(scratch.table("labels")[0]["value"], "x".repeat(500));
}
