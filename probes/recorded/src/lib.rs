//! What the probes that write recordings, and those that play them back, have in common.

mod playback;
mod stage_log;

use std::ops::Range;

use kengine_probe::Row;
pub use playback::Playback;
pub use stage_log::{StageLog, decimals};

/// Not a stage of the model, but recorded like one.
pub const LOGITS: &str = "logits";
/// The one stage that holds choices, and not values.
pub const PICKS: &str = "attn_picks";

pub fn tensor_name(layer: Option<u32>, name: &str) -> String {
    layer.map_or(name.to_owned(), |layer| format!("layers.{layer}.{name}"))
}

/// The stretches of a batch that are consecutive positions of one pass.
pub fn stretches(rows: &[Row]) -> impl Iterator<Item = Range<usize>> {
    rows.chunk_by(|a, b| a.pass == b.pass && a.position + 1 == b.position).scan(0, |end, stretch| {
        *end += stretch.len();
        Some(*end - stretch.len()..*end)
    })
}

pub fn positions(rows: &[Row]) -> Vec<i64> {
    rows.iter().map(|row| row.position.into()).collect()
}
