//! Keeps a pool's threads awake through a probe's short call, since waking them can take ten times as long as it does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rayon::Yield;

/// A thread that finds no task for this long goes back to the pool's own sleep.
const PATIENCE: Duration = Duration::from_micros(300);

/// A guard that keeps the pool's other threads spinning until it is dropped.
pub(crate) struct SpinWait(Arc<AtomicBool>);

impl SpinWait {
    /// Starts the spinning, and must be called on a thread of the pool. The other threads yield their CPU to any other
    /// work while they wait.
    pub fn begin() -> Self {
        let (is_over, leader) = (Arc::new(AtomicBool::new(false)), rayon::current_thread_index());
        let spin_wait = Self(is_over.clone());
        rayon::spawn_broadcast(move |thread| {
            let mut last_task = Instant::now();
            while Some(thread.index()) != leader && !is_over.load(Ordering::Relaxed) {
                match rayon::yield_now() {
                    Some(Yield::Executed) => last_task = Instant::now(),
                    _ if last_task.elapsed() < PATIENCE => std::thread::yield_now(),
                    _ => break,
                }
            }
        });
        spin_wait
    }
}

impl Drop for SpinWait {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
