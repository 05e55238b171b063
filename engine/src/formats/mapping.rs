//! Memory-mapped weight files, and the check that nobody has written to them since they were opened.

#![allow(unsafe_code)]

use std::fs::{File, Metadata};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use kengine_base::ErrorKind;
use memmap2::Mmap;

#[derive(Debug)]
pub(super) struct Mapping {
    /// This field comes before `bytes`, so that the watch ends before the addresses are given back.
    bus_errors: bus_errors::Watch,
    bytes: Mmap,
    /// The path as the user knows it, for messages.
    path: PathBuf,
    opened: Metadata,
}

impl Mapping {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let failed = || format!("cannot open {}", path.display());
        let file = File::open(path).with_context(failed)?;
        let opened = file.metadata().with_context(failed)?;
        // SAFETY: the mapping is read-only, and any bytes are valid weights. Another process may still write to the
        // file, so no result is trusted until `WeightFiles::check` has found that none did.
        let bytes = unsafe { Mmap::map(&file) }.with_context(|| format!("cannot map {}", path.display()))?;
        Ok(Arc::new(Self { bus_errors: bus_errors::Watch::new(&bytes), bytes, path: path.to_owned(), opened }))
    }
}

impl Deref for Mapping {
    type Target = Mmap;

    fn deref(&self) -> &Mmap {
        &self.bytes
    }
}

fn size_and_time(file: &Metadata) -> (u64, Option<SystemTime>) {
    (file.len(), file.modified().ok())
}

/// Whether the file that was `opened` has been written to. Another file under the same name does no harm, since the
/// mapping keeps the old one.
#[cfg(unix)]
fn is_rewritten(opened: &Metadata, now: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;

    // A writer can put the modification time back, but not the change time. A new link, mode or owner moves that too.
    let change_time = |file: &Metadata| (file.ctime(), file.ctime_nsec());
    let attributes = |file: &Metadata| (file.nlink(), file.mode(), file.uid(), file.gid());
    let is_unexplained = change_time(opened) != change_time(now) && attributes(opened) == attributes(now);
    (opened.dev(), opened.ino()) == (now.dev(), now.ino())
        && (size_and_time(opened) != size_and_time(now) || is_unexplained)
}

#[cfg(not(unix))]
fn is_rewritten(opened: &Metadata, now: &Metadata) -> bool {
    size_and_time(opened) != size_and_time(now)
}

/// The mapped files of a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct WeightFiles(pub(super) Vec<Arc<Mapping>>);

impl WeightFiles {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|mapping| mapping.path.as_path())
    }

    /// When each file had last been written, at the time that it was opened.
    pub fn modified(&self) -> Vec<Option<SystemTime>> {
        self.0.iter().map(|mapping| mapping.opened.modified().ok()).collect()
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    /// Fails if what has been read from the files may not be what they held when they were opened.
    pub fn check(&self) -> Result<()> {
        for Mapping { bus_errors, path, opened, .. } in self.0.iter().map(Arc::as_ref) {
            let cause = match path.metadata() {
                Ok(now) if is_rewritten(opened, &now) && now.len() < opened.len() => "was truncated",
                Ok(now) if is_rewritten(opened, &now) => "was changed",
                _ if bus_errors.has_fired() => "was truncated, or its disk failed,",
                _ => continue,
            };
            let path = path.display();
            return Err(ErrorKind::Model.error(format!("{path} {cause} while its weights were in use")));
        }
        Ok(())
    }
}

/// Reading a page that a file no longer has raises SIGBUS, which would end the process without a word. The handler
/// puts zeros in the file's place, so that the work in hand can reach the next check and fail there.
#[cfg(all(unix, not(miri)))]
mod bus_errors {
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
}

/// A stub for Miri and for Windows, which refuses to truncate a file that is mapped.
#[cfg(not(all(unix, not(miri))))]
mod bus_errors {
    #[derive(Debug)]
    pub(super) struct Watch;

    impl Watch {
        pub fn new(_: &[u8]) -> Self {
            Self
        }

        pub fn has_fired(&self) -> bool {
            false
        }
    }
}
