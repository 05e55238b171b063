//! Facts about the loaded model. Available from [`Probe::configure`](crate::Probe::configure) on.

use crate::FromValue;
pub use crate::bindings::kengine::probe::model::{fact, logits, token_text};

fn known<T: FromValue>(key: &str) -> T {
    T::from_value(fact(key)).expect("every release has this fact")
}

/// Dense layers included.
pub fn layers() -> u32 {
    known("layers")
}

/// The layers that have experts.
pub fn expert_layers() -> Vec<u32> {
    known("expert-layers")
}

/// In each of those layers.
pub fn experts() -> u32 {
    known("experts")
}

pub fn top_k() -> u32 {
    known("top-k")
}

pub fn hidden_size() -> u32 {
    known("hidden-size")
}

pub fn vocab_size() -> u32 {
    known("vocab-size")
}

/// In the order of computation.
pub fn stages() -> Vec<String> {
    known("stages")
}

/// Whether excluding an expert can change a row that did not choose it.
pub fn couples_experts() -> bool {
    known("couples-experts")
}
