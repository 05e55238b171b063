//! Large inputs are read, or refused, in bounded memory.

use std::process::Command;

use kengine_engine::{Checkpoint, TokenStream};
use serde_json::json;

use crate::fixtures;
use crate::scratch::{Launch, Scratch};

/// Reads all of an input with at most 300 MB for the program's data.
fn read_in_300_mb(scratch: &Scratch, input: &str) -> Launch {
    let mut shell = Command::new("sh");
    let line =
        format!("ulimit -d 293000 && exec \"$0\" score --model tiny --input {input} --limit 1 --shuffle --show-tokens");
    shell.args(["-c", &line, env!("CARGO_BIN_EXE_kengine")]).current_dir(scratch.path(""));
    Launch(shell)
}

#[test]
fn memory_does_not_grow_with_the_file_or_its_lines() {
    let scratch = Scratch::new();
    scratch.write("a.txt", "the river runs to the sea, and the rain returns. ".repeat(120_000));
    read_in_300_mb(&scratch, "a.txt").succeeds();
    scratch.write(
        "a.json",
        format!("[{}]", vec![json!({"text": "the sea", "note": "x".repeat(7200)}).to_string(); 10_000].join(", ")),
    );
    read_in_300_mb(&scratch, "a.json").succeeds();
    let ids = "1,".repeat(30 << 20);
    for (name, file) in [
        ("a.jsonl", format!("{{\"input_ids\": [{ids}1]}}")),
        ("a.csv", format!("input_ids\n{}", ids.replace(',', " "))),
    ] {
        scratch.write(name, file);
        read_in_300_mb(&scratch, name).fails(&["too long for any model's context"]);
    }
}

#[test]
fn a_text_in_pieces_gets_the_tokens_of_the_whole() {
    let parts =
        ["the river", " ", "  ", "\n", "\n\n ", "1234567", "é", "😀", "'s", "</s>", "<|endoftext|>", "sea,", "\t"];
    let mut state = 1u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % limit
    };
    for model in ["tiny", "gguf/mixtral.gguf", "gguf/qwen3_moe.gguf"] {
        let checkpoint = Checkpoint::open(&fixtures::path(&format!("models/{model}"))).unwrap();
        let tokenizer = checkpoint.text().tokenizer().unwrap().unwrap();
        let mut pieces: Vec<String> = (0..150_000).map(|_| parts[below(parts.len())].into()).collect();
        // These runs are longer than a stretch.
        for (at, letter) in [(30_000, "e"), (60_000, " "), (90_000, "1")] {
            pieces.splice(at..at, vec![letter.repeat(1001); 100]);
        }
        let (mut stream, mut tokens) = (TokenStream::new(&tokenizer), Vec::new());
        pieces.iter().for_each(|piece| tokens.extend(stream.push(piece).unwrap()));
        assert!(tokens.len() > 100_000);
        tokens.extend(stream.finish().unwrap());
        assert!(tokens == tokenizer.encode_bare(&pieces.concat()).unwrap(), "{model}");
    }
}
