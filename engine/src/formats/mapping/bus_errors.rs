//! Reading a page that a file no longer has raises SIGBUS, which would end the process without a word. The handler
//! puts zeros in the file's place, so that the work in hand can reach the next check and fail there.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

struct Region {
    length: usize,
    has_fired: bool,
}

/// The watched mappings, by their first address.
static REGIONS: Mutex<BTreeMap<usize, Region>> = Mutex::new(BTreeMap::new());
static PREVIOUS_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// The handler may take this lock: it runs on a thread that was reading weights, which never holds it.
fn regions() -> MutexGuard<'static, BTreeMap<usize, Region>> {
    REGIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
pub(super) struct Watch(usize);

impl Watch {
    pub fn new(mapped: &[u8]) -> Self {
        PREVIOUS_ACTION.get_or_init(install);
        regions().insert(mapped.as_ptr().addr(), Region { length: mapped.len(), has_fired: false });
        Self(mapped.as_ptr().addr())
    }

    pub fn has_fired(&self) -> bool {
        regions().get(&self.0).is_some_and(|region| region.has_fired)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        regions().remove(&self.0);
    }
}

fn install() -> libc::sigaction {
    // SAFETY: all zeros are a valid `sigaction`, and `handle` has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let [mut action, mut previous]: [libc::sigaction; 2] = std::mem::zeroed();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the system passes a valid `info`, which for SIGBUS holds an address.
    let address = unsafe { (*info).si_addr() }.addr();
    let mut regions = regions();
    let region = regions.range_mut(..=address).next_back();
    if let Some((&start, region)) = region.filter(|(start, region)| address - **start < region.length) {
        region.has_fired = true;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
        // SAFETY: the range is a live read-only mapping of ours, and it stays readable with other contents.
        let zeros = unsafe { libc::mmap(start as *mut c_void, region.length, libc::PROT_READ, flags, -1, 0) };
        if zeros != libc::MAP_FAILED {
            return;
        }
    }
    if let Some(previous) = PREVIOUS_ACTION.get() {
        // SAFETY: the system gave us this action. The instruction will fault again, and reach it.
        unsafe { libc::sigaction(signal, previous, std::ptr::null_mut()) };
    }
}
