//! What probes are told about a pass.

use crate::Value;

/// The most passes that a job keeps open at once. A probe may hold a file open for each.
pub const MAX_OPEN_PASSES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PassKind {
    /// The model chooses the tokens after the prompt.
    Free,
    /// The input gives all tokens.
    Forced,
}

impl PassKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Free => "free",
            Self::Forced => "forced",
        }
    }
}

/// A pass's own value for a probe's option, from [`Probe::pass_option`](crate::Probe::pass_option).
#[derive(Clone, Debug)]
pub struct PassOption {
    pub probe: String,
    pub key: String,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub struct Pass {
    pub index: u32,
    pub item: u32,
    pub item_id: String,
    pub kind: PassKind,
    pub prompt_length: usize,
    pub tokens: Vec<u32>,
    pub labels: Vec<(String, String)>,
    pub options: Vec<PassOption>,
}
