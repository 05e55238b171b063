//! A pool of large buffers. A fresh buffer would cost a page fault for every 4 kB, and be cleared on one thread.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Smaller buffers are not pooled, because the allocator reuses them itself.
const MIN_VALUES: usize = 16 * 1024;

/// This limit bounds the search.
const MAX_BUFFERS: usize = 1024;

/// The steps of a layer use buffers of other sizes in turn, so idle ones of this many values are kept even when none
/// fits.
const SPARED_VALUES: usize = 16 << 20;

/// The idle buffers, with the one that has waited longest first.
static IDLE: Mutex<VecDeque<Vec<f32>>> = Mutex::new(VecDeque::new());

fn idle() -> MutexGuard<'static, VecDeque<Vec<f32>>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes an idle buffer of at least `count` values, with arbitrary contents, if one is of a suitable size.
pub(crate) fn take(count: usize) -> Option<Vec<f32>> {
    if count < MIN_VALUES {
        return None;
    }
    let mut idle = idle();
    // The buffer that was used last is the likeliest to be in the CPU's cache.
    if let Some(fit) = idle.iter().rposition(|buffer| (count..=count + count / 2).contains(&buffer.len())) {
        return idle.remove(fit);
    }
    // Up to as much is freed as the caller will now allocate, so that only the spared buffers add to the peak.
    let mut excess = count.min(idle.iter().map(Vec::len).sum::<usize>().saturating_sub(SPARED_VALUES));
    let mut freed = Vec::new();
    while excess > 0
        && let Some(oldest) = idle.pop_front()
    {
        excess = excess.saturating_sub(oldest.len());
        freed.push(oldest);
    }
    // The lock is released first, so that other threads need not wait while the freed buffers are unmapped.
    drop(idle);
    None
}

pub(crate) fn give(buffer: Vec<f32>) {
    if buffer.len() >= MIN_VALUES {
        let mut idle = idle();
        let oldest = if idle.len() == MAX_BUFFERS { idle.pop_front() } else { None };
        idle.push_back(buffer);
        drop((idle, oldest));
    }
}
