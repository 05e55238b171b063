//! A request to stop, which long work looks for between its steps.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};

/// The number of the signal that asked, or 0.
pub static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

pub fn check() -> Result<()> {
    ensure!(SIGNAL.load(Ordering::Relaxed) == 0, "interrupted");
    Ok(())
}
