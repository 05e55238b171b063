//! The token ids of one pass, as a line of `corpus.jsonl` holds them.

use kengine_host::{Pass, PassKind, PassOption};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sequence {
    #[serde(rename = "input_ids")]
    pub tokens: Vec<u32>,
    /// The number of prompt tokens. The tokens from this index on are scored or generated.
    #[serde(rename = "kengine.prompt_length")]
    pub prompt_length: usize,
}

impl Sequence {
    /// Makes a teacher-forced pass for a job's own probes, which need no item id or labels.
    pub fn into_pass(self, index: u32, options: Vec<PassOption>) -> Pass {
        let Self { tokens, prompt_length } = self;
        let (item_id, kind) = (index.to_string(), PassKind::Forced);
        Pass { index, item: index, item_id, kind, prompt_length, tokens, labels: Vec::new(), options }
    }
}
