//! What one probe may use.

use std::time::{Duration, Instant};

use kengine_base::setting::{PROBE_LOG_MIB, PROBE_MEMORY_MIB, PROBE_OUTPUT_MIB, PROBE_TIMEOUT, Setting};
use serde::{Deserialize, Serialize};
use wasmtime::{ResourceLimiter, Result, ensure};

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    /// The time that each call into the probe may take.
    pub time: Duration,
    pub memory_mib: u32,
    /// The size of all of its tables, streams and tensors, before compression.
    pub output_mib: u32,
    pub log_mib: u32,
}

impl Limits {
    pub const DEFAULT: Self = Self { time: Duration::from_secs(20), memory_mib: 2048, output_mib: 65_536, log_mib: 16 };
    /// These limits are for the built-in probes that a job starts by itself, whose work grows with its batches.
    pub const LIFTED: Self =
        Self { time: Duration::from_secs(86_400), memory_mib: u32::MAX, output_mib: u32::MAX, log_mib: u32::MAX };
}

/// The time limit of the call in hand. wasmtime stops a probe's own code, but long work that the host does for a probe
/// must look at the clock itself.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Instant,
    allowed: Duration,
}

impl Deadline {
    pub fn after(allowed: Duration) -> Self {
        Self { start: Instant::now(), allowed }
    }

    pub fn missed(self) -> anyhow::Error {
        anyhow::anyhow!(
            "it went past its time limit of {} s for one call ({PROBE_TIMEOUT})",
            self.allowed.as_secs_f64()
        )
    }

    pub fn check(self) -> anyhow::Result<()> {
        if self.start.elapsed() > self.allowed { Err(self.missed()) } else { Ok(()) }
    }
}

/// Bytes counted against one limit.
pub(crate) struct Quota {
    used: u64,
    limit_mib: u32,
    what: &'static str,
    setting: Setting,
}

impl Quota {
    pub fn memory(limits: Limits) -> Self {
        Self { used: 0, limit_mib: limits.memory_mib, what: "memory", setting: PROBE_MEMORY_MIB }
    }

    pub fn output(limits: Limits) -> Self {
        Self { used: 0, limit_mib: limits.output_mib, what: "output", setting: PROBE_OUTPUT_MIB }
    }

    pub fn log(limits: Limits) -> Self {
        Self { used: 0, limit_mib: limits.log_mib, what: "log", setting: PROBE_LOG_MIB }
    }

    pub fn refund(&mut self, bytes: usize) {
        self.used -= bytes as u64;
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        let Self { limit_mib, what, setting, .. } = *self;
        self.used = self.used.saturating_add(bytes as u64);
        ensure!(
            self.used <= u64::from(limit_mib) * MIB,
            "it went past its {what} limit of {limit_mib} MiB ({setting})"
        );
        Ok(())
    }
}

/// One quota covers all of a probe's memories and tables, so that it cannot gain by having many.
impl ResourceLimiter for Quota {
    fn memory_growing(&mut self, current: usize, desired: usize, _maximum: Option<usize>) -> Result<bool> {
        self.spend(desired - current).map(|()| true)
    }

    fn table_growing(&mut self, current: usize, desired: usize, _maximum: Option<usize>) -> Result<bool> {
        self.spend((desired - current).saturating_mul(size_of::<usize>())).map(|()| true)
    }

    /// Each reserves gigabytes of address space.
    fn memories(&self) -> usize {
        16
    }
}
