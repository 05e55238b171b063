//! The wrong results of an earlier release that have been corrected. A run records those that bore on it, so that a
//! rerun can say why an older run's results differ.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Correction {
    ChatFields,
    ChatRendering,
    ScoredAnswer,
    ChoiceLabels,
    AddedTokens,
    GgufSpaces,
    GgufEndTokens,
    UniqueLabels,
    /// A later release's correction, which this one does not know.
    #[serde(other)]
    Unknown,
}

impl Correction {
    pub fn description(self) -> &'static str {
        match self {
            Self::ChatFields => {
                "an item's tools, documents and chat_template_kwargs reach the chat template, and are no labels"
            }
            Self::ChatRendering => {
                "chat templates treat none, floats, tojson and a message's reasoning as transformers does"
            }
            Self::ScoredAnswer => {
                "a chat's answer is scored as it stands in a finished turn, after any think block or channel header"
            }
            Self::ChoiceLabels => "an item's choice_labels say which choice its answer names, and are no label",
            Self::AddedTokens => "the tokenizer has the tokens that only tokenizer_config.json lists",
            Self::GgufSpaces => "a GGUF file's SentencePiece tokenizer puts a space after a special token",
            Self::GgufEndTokens => "all of a GGUF file's end tokens stop a generation, as in llama.cpp",
            Self::UniqueLabels => "a label that differs for every item is grouped by only on request",
            Self::Unknown => "a correction of a later release",
        }
    }
}
