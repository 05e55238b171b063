//! Earlier runs, as probes read them. The caller knows their formats.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use kengine_engine::ModelInfo;

pub use crate::bindings::recordings::Recorded;

pub trait Recording: Send + Sync {
    fn item_count(&self) -> usize;
    fn tokens(&self, item: usize) -> Option<Vec<u32>>;
    /// Fails instead of returning more than `max_values`.
    fn read(&self, item: usize, tensor: &str, positions: Range<u32>, max_values: usize) -> Result<Option<Recorded>>;
}

/// Fails unless the recording fits the model, without which some formats cannot be read at all.
pub type RecordingOpener = Arc<dyn Fn(&ModelInfo) -> Result<Arc<dyn Recording>> + Send + Sync>;
