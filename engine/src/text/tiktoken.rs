//! The vocabulary of Kimi and Moonlight, which have a tiktoken file and Python code in place of a `tokenizer.json`.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value as Json, json};

use super::tokenizer::letter_of;
use crate::formats::Config;

/// The tokenizer class whose way to split text is known. A tiktoken file does not say how it splits.
pub(super) const CLASS: &str = "TikTokenTokenizer";

/// This many special tokens follow the file's own, whether or not the config names them.
const RESERVED: usize = 256;

/// The longest token. The search for its merges takes time in the square of its length.
const MAX_TOKEN_BYTES: usize = 1024;

/// Text is split into runs of Han, words with their contractions, up to three digits, punctuation and white space.
pub(super) fn split_pattern() -> String {
    let (lead, contraction) = (r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?");
    let [upper, lower] =
        [r"\p{Lu}\p{Lt}", r"\p{Ll}"].map(|cased| format!(r"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]"));
    let words = format!("{lead}{upper}*{lower}+{contraction}|{lead}{upper}+{lower}*{contraction}");
    [r"\p{Han}+", &words, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"].join("|")
}

/// Reads the tokens in the order of their ranks, spelt as byte-level BPE spells them.
fn tokens(file: &str) -> Result<Vec<String>> {
    let (mut tokens, letters) = (BTreeMap::new(), Vec::from_iter((0..=u8::MAX).map(letter_of)));
    for (line, number) in file.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let entry = line
            .split_once(char::is_whitespace)
            .and_then(|(token, rank)| Some((BASE64_STANDARD.decode(token).ok()?, rank.trim().parse::<usize>().ok()?)));
        let (bytes, rank) = entry.with_context(|| format!("line {number} is not a token in base64 and its rank"))?;
        ensure!(
            bytes.len() <= MAX_TOKEN_BYTES,
            "the token in line {number} is past the limit of {MAX_TOKEN_BYTES} bytes"
        );
        let spelling: String = bytes.into_iter().map(|byte| letters[usize::from(byte)]).collect();
        ensure!(tokens.insert(rank, spelling).is_none(), "line {number} repeats the rank {rank}");
    }
    ensure!(tokens.keys().copied().eq(0..tokens.len()), "the ranks have a gap");
    Ok(tokens.into_values().collect())
}

/// tiktoken merges the pair that spells the lowest-ranked token, so every way to spell one of `tokens` is a merge.
pub(super) fn merges(tokens: &[String]) -> Vec<(&str, &str)> {
    let known: HashSet<&str> = tokens.iter().map(String::as_str).collect();
    // A byte's letter takes at most two bytes.
    let searched = tokens.iter().filter(|token| token.len() <= 2 * MAX_TOKEN_BYTES);
    let splits = searched.flat_map(|token| token.char_indices().skip(1).map(|(at, _)| token.split_at(at)));
    splits.filter(|(left, right)| known.contains(left) && known.contains(right)).collect()
}

/// Builds the `tokenizer.json` that a tiktoken `file` and its `tokenizer_config.json` stand for.
pub(super) fn tokenizer_json(file: &str, config: &Config) -> Result<Json> {
    let tokens = tokens(file)?;
    let known: HashSet<&str> = tokens.iter().map(String::as_str).collect();
    ensure!(known.len() == tokens.len(), "a token has two ranks");
    ensure!((0..=u8::MAX).all(|byte| known.contains(&*letter_of(byte).to_string())), "a byte has no token");

    let named: BTreeMap<String, Json> = config.optional("added_tokens_decoder")?.unwrap_or_default();
    let reserved = tokens.len()..tokens.len() + RESERVED;
    let stray = named.keys().find(|id| !id.parse().is_ok_and(|id| reserved.contains(&id)));
    ensure!(
        stray.is_none(),
        "its {} tokens do not fit the ids in added_tokens_decoder, so it may be cut short",
        tokens.len()
    );
    let added = reserved.map(|id| {
        let entry = named.get(&id.to_string()).unwrap_or(&Json::Null);
        let content = entry["content"].as_str().map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned);
        let special = entry["special"].as_bool().unwrap_or(true);
        json!({"id": id, "content": content, "special": special, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split =
        json!({"type": "Split", "pattern": {"Regex": split_pattern()}, "behavior": "Isolated", "invert": false});
    let vocabulary: Map<String, Json> = tokens.iter().cloned().zip((0u32..).map(Json::from)).collect();
    Ok(json!({
        "version": "1.0",
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges(&tokens), "ignore_merges": true},
    }))
}
