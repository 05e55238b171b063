//! How each byte-level BPE cuts text into words. A GGUF file gives only llama.cpp's name for that.

use serde_json::{Value as Json, json};

use super::tiktoken;

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
/// The one character that may precede a word's letters.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const WHITE_SPACE: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

/// The letters of DeepSeek-V2's words, which are those that have a case.
const CASED_LETTERS: &str = "\
    A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\u{295}-\u{2af}\u{370}-\u{373}\
    \u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\u{38c}\u{38e}-\u{3a1}\u{3a3}-\u{3f5}\u{3f7}-\u{481}\
    \u{48a}-\u{52f}\u{531}-\u{556}\u{10a0}-\u{10c5}\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}\u{1c90}-\u{1cba}\
    \u{1cbd}-\u{1cbf}\u{1d00}-\u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}\u{1f18}-\u{1f1d}\
    \u{1f20}-\u{1f45}\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}\u{1f80}-\u{1fb4}\
    \u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\u{1fd6}-\u{1fdb}\u{1fe0}-\u{1fec}\
    \u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\u{210a}-\u{2113}\u{2115}\u{2119}-\u{211d}\u{2124}\u{2126}\
    \u{2128}\u{212a}-\u{212d}\u{212f}-\u{2134}\u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}\u{2183}\u{2184}\
    \u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}\u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}\u{a680}-\u{a69b}\
    \u{a722}-\u{a76f}\u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\u{fb00}-\u{fb06}\u{fb13}-\u{fb17}\
    \u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}\u{10c80}-\u{10cb2}\
    \u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cuts {
    Gpt2,
    SingleDigits,
    Qwen2,
    Qwen35,
    Llama3,
    Gpt4o,
    Tekken,
    Kimi,
    DeepSeekV2,
    DeepSeekV3,
}

#[derive(Clone, Copy)]
pub(super) struct Words {
    cuts: Cuts,
    /// Whether text is normalised to NFC first.
    pub composes: bool,
    /// Whether a word that is a token stays whole, whatever the merges say.
    pub ignores_merges: bool,
    /// Whether a text starts with the BOS token if the file does not say.
    pub adds_bos: bool,
}

impl Words {
    pub fn named(name: &str) -> Option<Self> {
        let plain = |cuts| Self { cuts, composes: false, ignores_merges: false, adds_bos: false };
        let composing = |cuts| Self { composes: true, ..plain(cuts) };
        let whole = |cuts| Self { ignores_merges: true, ..plain(cuts) };
        Some(match name {
            // llama.cpp labels Granite's pre-tokenizer as Refact's and splits off digits, which Granite's own does not.
            "gpt-2" | "refact" => plain(Cuts::Gpt2),
            "olmo" => composing(Cuts::Gpt2),
            "smollm" | "starcoder" => plain(Cuts::SingleDigits),
            "qwen2" | "deepseek-r1-qwen" => composing(Cuts::Qwen2),
            "qwen35" => composing(Cuts::Qwen35),
            "llama-bpe" | "llama3" => Self { adds_bos: true, ..whole(Cuts::Llama3) },
            "glm4" | "glm5" => whole(Cuts::Llama3),
            "dbrx" => plain(Cuts::Llama3),
            "gpt-4o" => whole(Cuts::Gpt4o),
            "minimax-m2" => composing(Cuts::Gpt4o),
            "pixtral" | "tekken" => Self { adds_bos: true, ..whole(Cuts::Tekken) },
            "kimi-k2" => whole(Cuts::Kimi),
            "deepseek-llm" => plain(Cuts::DeepSeekV2),
            "deepseek-v3" => plain(Cuts::DeepSeekV3),
            _ => return None,
        })
    }

    /// Whether the original is a tiktoken file, which has ranks and no merges.
    pub fn merges_by_rank(self) -> bool {
        self.cuts == Cuts::Kimi
    }

    /// Whether the byte-level step cuts with GPT-2's pattern, after the other steps.
    pub fn ends_with_gpt2(self) -> bool {
        matches!(self.cuts, Cuts::Gpt2 | Cuts::SingleDigits)
    }

    /// The pre-tokenizers that come before the byte-level one.
    pub fn steps(self) -> Vec<Json> {
        let split = |pattern: &str| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let digits = json!({"type": "Digits", "individual_digits": true});
        match self.cuts {
            Cuts::Gpt2 => Vec::new(),
            Cuts::SingleDigits => vec![digits],
            Cuts::Qwen2 => vec![split(&runs_of_letters(r"\p{L}", ""))],
            Cuts::Qwen35 => vec![split(&runs_of_letters(r"\p{L}\p{M}", ""))],
            Cuts::Llama3 => vec![split(&runs_of_letters(r"\p{L}", "{1,3}"))],
            Cuts::Gpt4o => vec![split(&runs_by_case(&format!("{CONTRACTION}?"), "{1,3}"))],
            Cuts::Tekken => vec![split(&runs_by_case("", ""))],
            Cuts::Kimi => vec![split(&tiktoken::split_pattern())],
            Cuts::DeepSeekV2 => vec![
                split(r"[\r\n]"),
                split(&format!(r"\s?[{CASED_LETTERS}]+")),
                split("\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+"),
                split(r"\s+$"),
                split("[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+"),
                digits,
            ],
            Cuts::DeepSeekV3 => {
                let words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+";
                vec![
                    split(r"\p{N}{1,3}"),
                    split("[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+"),
                    split(&format!(r"{words}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{WHITE_SPACE}")),
                ]
            }
        }
    }
}

/// A pattern in which a word is a run of `letters`, and a number has as many digits as `digits` says.
fn runs_of_letters(letters: &str, digits: &str) -> String {
    format!(r"{CONTRACTION}|{LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{WHITE_SPACE}")
}

/// A pattern in which a word also ends before a capital that follows a small letter, and may have an `ending`.
fn runs_by_case(ending: &str, digits: &str) -> String {
    let [upper, lower] = [r"\p{Lu}\p{Lt}", r"\p{Ll}"].map(|cased| format!(r"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}]"));
    let words = format!("{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}");
    format!(r"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{WHITE_SPACE}")
}

#[cfg(test)]
mod tests {
    use tokenizers::pre_tokenizers::PreTokenizerWrapper;
    use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};

    use super::*;

    fn cut(name: &str, text: &str) -> String {
        let steps = json!({"type": "Sequence", "pretokenizers": Words::named(name).unwrap().steps()});
        let mut words = PreTokenizedString::from(text);
        serde_json::from_str::<PreTokenizerWrapper>(&steps.to_string()).unwrap().pre_tokenize(&mut words).unwrap();
        let words = words.get_splits(OffsetReferential::Original, OffsetType::Byte);
        words.into_iter().map(|(word, ..)| word).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn each_name_cuts_at_its_own_places() {
        for (name, expected) in [
            ("glm4", "she|'ll| getHTTP|.go| |123|4|;\n|/a中文"),
            ("dbrx", "she|'ll| getHTTP|.go| |123|4|;\n|/a中文"),
            ("gpt-4o", "she'll| get|HTTP|.go| |123|4|;\n/|a中文"),
            ("minimax-m2", "she'll| get|HTTP|.go| |123|4|;\n/|a中文"),
            ("pixtral", "she|'ll| get|HTTP|.go| |1|2|3|4|;\n/|a中文"),
            ("kimi-k2", "she'll| get|HTTP|.go| |123|4|;\n|/a|中文"),
            ("deepseek-v3", "she|'ll| getHTTP|.go| |123|4|;\n|/a|中文"),
        ] {
            assert_eq!(cut(name, &expected.replace('|', "")), expected, "{name}");
        }
    }
}
