//! A pool of large buffers. A fresh buffer would cost a page fault for every 4 kB, and be cleared on one thread.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Smaller buffers are not pooled, because the allocator reuses them itself.
const MIN_VALUES: usize = 16 * 1024;

/// This limit bounds the search, and the memory that lies idle after a large batch.
const MAX_BUFFERS: usize = 1024;

/// The idle buffers, by ascending length.
static IDLE: Mutex<Vec<Vec<f32>>> = Mutex::new(Vec::new());

fn idle() -> MutexGuard<'static, Vec<Vec<f32>>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Takes an idle buffer of at least `count` values, with arbitrary contents, if one is of a suitable size.
pub(crate) fn take(count: usize) -> Option<Vec<f32>> {
    if count < MIN_VALUES {
        return None;
    }
    let mut idle = idle();
    let fit = idle.partition_point(|buffer| buffer.len() < count);
    if idle.get(fit).is_some_and(|buffer| buffer.len() <= count + count / 2) {
        return Some(idle.remove(fit));
    }
    // As much is freed as the caller will now allocate, so that idle buffers add little to the peak.
    let (mut freed, mut values) = (Vec::new(), 0);
    while values < count && !idle.is_empty() {
        let nearest = fit.saturating_sub(freed.len() + 1);
        freed.push(idle.remove(nearest));
        values += freed.last().map_or(0, Vec::len);
    }
    // Release the lock first, so that other threads need not wait while the freed buffers are unmapped.
    drop(idle);
    None
}

pub(crate) fn give(buffer: Vec<f32>) {
    if buffer.len() >= MIN_VALUES {
        let mut idle = idle();
        if idle.len() < MAX_BUFFERS {
            let place = idle.partition_point(|other| other.len() < buffer.len());
            idle.insert(place, buffer);
        }
    }
}
