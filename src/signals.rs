//! Ctrl-C and SIGTERM. They end the process at once until it has files to close, and so does a second one.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use kengine_base::CancelToken;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// Shells add this to the number of the signal that ended a process.
const SIGNALLED: u8 = 128;

static ENDS_AT_ONCE: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));

/// The number of the signal that has come, or 0.
static SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// Returns a token that a signal cancels.
pub fn listen() -> Result<CancelToken> {
    let cancelled = Arc::<AtomicBool>::default();
    let register = |signal: i32| {
        flag::register_conditional_shutdown(signal, i32::from(SIGNALLED) + signal, ENDS_AT_ONCE.clone())?;
        flag::register(signal, ENDS_AT_ONCE.clone())?;
        flag::register_usize(signal, SIGNAL.clone(), signal as usize)?;
        flag::register(signal, cancelled.clone()).map(drop)
    };
    [SIGINT, SIGTERM].into_iter().try_for_each(register).context("cannot listen for Ctrl-C")?;
    Ok(cancelled.into())
}

/// From now on a signal makes the job fail at its next step.
pub fn stop_gently() {
    ENDS_AT_ONCE.store(exit_status().is_some(), Ordering::SeqCst);
}

/// The status to exit with, if a signal has come.
pub fn exit_status() -> Option<u8> {
    Some(SIGNAL.load(Ordering::Relaxed) as u8).filter(|&signal| signal > 0).map(|signal| SIGNALLED + signal)
}
