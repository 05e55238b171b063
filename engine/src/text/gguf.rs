//! The `tokenizer.json` and the end tokens that a GGUF file's vocabulary stands for.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use serde_json::{Value as Json, json};

use super::tiktoken;
use super::words::Words;
use crate::formats::Config;

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// The character that SentencePiece uses for a space.
const SPACE: &str = "\u{2581}";

#[derive(Clone, Copy)]
pub(super) enum Recipe {
    SentencePiece,
    /// Gemma 4's BPE, which spells text as SentencePiece does but has a list of merges.
    Gemma,
    ByteLevel(Words),
}

impl Recipe {
    /// Chooses how to rebuild the file's tokenizer. The error says what the file has instead of one that we can
    /// rebuild.
    pub fn of(metadata: &Config) -> Result<Self, String> {
        let text = |key: &str| metadata.value(key).and_then(Json::as_str).unwrap_or("none");
        match (text("tokenizer.ggml.model"), text("tokenizer.ggml.pre")) {
            ("llama", _) => Ok(Self::SentencePiece),
            ("gemma4", _) => Ok(Self::Gemma),
            ("none" | "no_vocab", _) => Err("no vocabulary".into()),
            (model, words) => (Words::named(words).filter(|_| model == "gpt2").map(Self::ByteLevel))
                .ok_or_else(|| format!("a tokenizer that kengine does not implement ({model}, {words})")),
        }
    }

    pub fn tokenizer_json(self, metadata: &Config) -> Result<Json> {
        let tokens: Vec<String> = metadata.required("tokenizer.ggml.tokens")?;
        let kinds: Vec<i32> =
            metadata.optional("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![NORMAL; tokens.len()]);
        ensure!(kinds.len() == tokens.len(), "tokenizer.ggml.token_type does not have an entry for each token");
        let ids: HashMap<&str, usize> =
            tokens.iter().enumerate().rev().map(|(id, token)| (token.as_str(), id)).collect();
        let added = (kinds.iter().enumerate()).filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind)).map(|(id, &kind)| {
            let special = kind != USER_DEFINED;
            json!({"id": id, "content": tokens[id], "special": special, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false})
        });
        let mut tokenizer = match self {
            Self::ByteLevel(words) => byte_level(words, metadata, &tokens, &kinds)?,
            Self::Gemma => gemma(metadata, &tokens, &kinds)?,
            Self::SentencePiece => sentence_piece(metadata, &tokens, &kinds, &ids)?,
        };
        (tokenizer["model"]["type"], tokenizer["model"]["vocab"]) = (json!("BPE"), json!(ids));
        tokenizer["added_tokens"] = added.collect();
        tokenizer["post_processor"] = self.frame(metadata, &tokens)?;
        Ok(tokenizer)
    }

    /// Builds the post-processor, which adds the BOS and EOS tokens around a text.
    fn frame(self, metadata: &Config, tokens: &[String]) -> Result<Json> {
        let (mut single, mut special) = (vec![json!({"Sequence": {"id": "A", "type_id": 0}})], json!({}));
        let adds_bos = !matches!(self, Self::ByteLevel(Words { adds_bos: false, .. }));
        for (kind, default) in [("bos", adds_bos), ("eos", false)] {
            if metadata.flag_or(&format!("tokenizer.ggml.add_{kind}_token"), default)? {
                let id: usize = metadata.required(&format!("tokenizer.ggml.{kind}_token_id"))?;
                let text = tokens.get(id).with_context(|| format!("the {kind} token is outside the vocabulary"))?;
                special[kind] = json!({"id": kind, "ids": [id], "tokens": [text]});
                single.insert(
                    if kind == "bos" { 0 } else { single.len() },
                    json!({"SpecialToken": {"id": kind, "type_id": 0}}),
                );
            }
        }
        Ok(json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special}))
    }
}

fn byte_level(words: Words, metadata: &Config, tokens: &[String], kinds: &[i32]) -> Result<Json> {
    let prefix = metadata.flag_or("tokenizer.ggml.add_space_prefix", false)?;
    let bytes = |splits: bool| json!({"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": false, "use_regex": splits});
    let merges = if words.merges_by_rank() {
        let ranked = tokens.iter().zip(kinds).filter(|(_, kind)| **kind == NORMAL);
        json!(tiktoken::merges(&ranked.map(|(token, _)| token.clone()).collect::<Vec<_>>()))
    } else {
        json!(metadata.required::<Vec<String>>("tokenizer.ggml.merges")?)
    };
    let steps = [words.steps(), vec![bytes(words.ends_with_gpt2())]].concat();
    Ok(json!({
        "normalizer": words.composes.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": bytes(true),
        "model": {"merges": merges, "ignore_merges": words.ignores_merges},
    }))
}

fn gemma(metadata: &Config, tokens: &[String], kinds: &[i32]) -> Result<Json> {
    metadata.allow_only_flag("tokenizer.ggml.add_space_prefix", false)?;
    let merges: Vec<String> = metadata.required("tokenizer.ggml.merges")?;
    let unknown = kinds.iter().position(|&kind| kind == UNKNOWN).map(|id| &tokens[id]);
    Ok(json!({
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]},
        "model": {"merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown},
    }))
}

/// Expresses a SentencePiece vocabulary as BPE. Any two pieces that spell a third merge into it, the best-scoring
/// first.
fn sentence_piece(metadata: &Config, tokens: &[String], kinds: &[i32], ids: &HashMap<&str, usize>) -> Result<Json> {
    let mut scores: Vec<f32> = metadata.required("tokenizer.ggml.scores")?;
    ensure!(scores.len() == tokens.len(), "tokenizer.ggml.scores does not have an entry for each token");
    // A vocabulary that was converted from a tokenizer.json has no scores, but its ids are in order of score.
    if scores.iter().all(|&score| score == scores[0]) {
        scores = (0..tokens.len()).map(|id| -(id as f32)).collect();
    }
    let mut merges: Vec<(f32, &str, &str)> = (tokens.iter().zip(kinds).zip(scores))
        .filter(|((_, kind), _)| **kind == NORMAL)
        .flat_map(|((token, _), score)| {
            token.char_indices().skip(1).map(move |(at, _)| (score, &token[..at], &token[at..]))
        })
        .filter(|(_, left, right)| ids.contains_key(left) && ids.contains_key(right))
        .collect();
    // Among equal scores SentencePiece merges the leftmost pair, so a run of spaces grows from its start.
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then((b.1.len(), b.2.len()).cmp(&(a.1.len(), a.2.len()))));
    let merges: Vec<[&str; 2]> = merges.into_iter().map(|(_, left, right)| [left, right]).collect();
    let prefix = metadata.flag_or("tokenizer.ggml.add_space_prefix", true)?;
    let unknown = kinds.iter().position(|&kind| kind == UNKNOWN).map(|id| &tokens[id]);
    // SentencePiece sees each stretch between special tokens as a text of its own, and so puts a space before each.
    Ok(json!({
        "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": if prefix { "always" } else { "never" }, "split": false},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": u8::from(prefix), "stop": 0},
        ]},
        "model": {"merges": merges, "byte_fallback": true, "fuse_unk": true, "unk_token": unknown},
    }))
}

/// The texts of the tokens that end a generation in llama.cpp, whatever the file's metadata names.
const END_TEXTS: [&str; 24] = [
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
];

/// The kinds of token that end a generation, each with the texts that stand for it if the metadata names none.
const END_KINDS: [(&str, &[&str]); 6] = [
    ("eos", &[]),
    ("eot", &[]),
    ("eom", &[]),
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>", "<|plamo:file_separator|>"]),
];

/// The tokens at which llama.cpp ends a generation.
pub(crate) fn end_tokens(metadata: &Config) -> Result<Vec<u32>> {
    let tokens = metadata.value("tokenizer.ggml.tokens").and_then(Json::as_array).map_or(&[][..], Vec::as_slice);
    let ids: HashMap<&str, u32> = tokens.iter().zip(0..).filter_map(|(text, id)| Some((text.as_str()?, id))).collect();
    let id_of = |text: &&str| ids.get(text).copied();
    let mut ends: BTreeSet<u32> = END_TEXTS.iter().filter_map(id_of).collect();
    for (kind, texts) in END_KINDS {
        let named = metadata.optional(&format!("tokenizer.ggml.{kind}_token_id"))?;
        ends.extend(named.or_else(|| texts.iter().find_map(id_of)));
    }
    let has = |text: &str| ids.contains_key(text);
    // In gpt-oss's format, `<|end|>` closes only one channel of a turn. In Gemma 4, `</s>` is ordinary text.
    let has_channels = (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>"));
    for (text, is_ordinary) in [("<|end|>", has_channels), ("</s>", has("<|tool_response>"))] {
        ends.retain(|&id| !(is_ordinary && id_of(&text) == Some(id)));
    }
    Ok(ends.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_of_real_vocabularies_give_the_tokens_of_transformers() {
        let cuts: HashMap<String, Json> =
            serde_json::from_str(include_str!("../../../tests/fixtures/expected/gguf_vocabularies.json")).unwrap();
        for (name, cut) in cuts {
            let metadata = Config::from(cut["metadata"].as_object().unwrap().clone());
            let json = Recipe::of(&metadata).unwrap().tokenizer_json(&metadata).unwrap();
            let tokenizer: tokenizers::Tokenizer = json.to_string().parse().unwrap();
            for (text, ids) in serde_json::from_value::<Vec<(String, Vec<u32>)>>(cut["texts"].clone()).unwrap() {
                assert_eq!(tokenizer.encode(&*text, false).unwrap().get_ids(), ids, "{name}: {text:?}");
                // Normalising loses the difference between a combining accent and an accented letter.
                let composes = json["normalizer"]["type"] == "NFC" && !text.is_ascii();
                assert!(composes || tokenizer.decode(&ids, false).unwrap() == text, "{name}: {text:?}");
            }
        }
    }

    #[test]
    fn kimi_merges_any_pair_that_spells_a_token() {
        let metadata = json!({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "kimi-k2", "tokenizer.ggml.tokens": ["a", "b", "c", "bc", "ab", "abc"]});
        let metadata = Config::from(metadata.as_object().unwrap().clone());
        let json = Recipe::of(&metadata).unwrap().tokenizer_json(&metadata).unwrap();
        let tokenizer: tokenizers::Tokenizer = json.to_string().parse().unwrap();
        assert_eq!(tokenizer.encode("abcab", false).unwrap().get_ids(), [5, 4]);
    }

    #[test]
    fn end_tokens_are_known_by_their_metadata_and_by_their_text() {
        let ends = |tokens: &[&str]| {
            let metadata = json!({"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 0, "tokenizer.ggml.fim_pad_token_id": 1});
            end_tokens(&metadata.as_object().unwrap().clone().into()).unwrap()
        };
        assert_eq!(
            ends(&["x", "y", "<|endoftext|>", "<|im_start|>", "<|end|>", "<fim_pad>", "<|file_sep|>"]),
            [0, 1, 2, 4, 6]
        );
        assert_eq!(ends(&["<|return|>", "y", "<|end|>", "<|call|>"]), [0, 1, 3]);
    }
}
