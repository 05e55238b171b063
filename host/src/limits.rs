//! What one probe may use.

use std::time::Duration;

use wasmtime::{ResourceLimiter, Result, ensure};

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For each call into the probe.
    pub time: Duration,
    pub memory_mib: u32,
    /// All of its tables, streams and tensors, before compression.
    pub output_mib: u32,
    pub log_mib: u32,
}

impl Limits {
    pub const DEFAULT: Self = Self { time: Duration::from_secs(20), memory_mib: 2048, output_mib: 65_536, log_mib: 16 };
    /// For the built-in probes that a job starts by itself, whose work grows with its batches.
    pub const LIFTED: Self =
        Self { time: Duration::from_secs(86_400), memory_mib: u32::MAX, output_mib: u32::MAX, log_mib: u32::MAX };
}

/// Bytes counted against one limit.
pub(crate) struct Quota {
    used: u64,
    limit_mib: u32,
    what: &'static str,
    flag: &'static str,
}

impl Quota {
    pub fn memory(limits: Limits) -> Self {
        Self { used: 0, limit_mib: limits.memory_mib, what: "memory", flag: "--probe-memory-mib" }
    }

    pub fn output(limits: Limits) -> Self {
        Self { used: 0, limit_mib: limits.output_mib, what: "output", flag: "--probe-output-mib" }
    }

    pub fn log(limits: Limits) -> Self {
        Self { used: 0, limit_mib: limits.log_mib, what: "log", flag: "--probe-log-mib" }
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        let Self { limit_mib, what, flag, .. } = *self;
        self.used = self.used.saturating_add(bytes as u64);
        ensure!(self.used <= u64::from(limit_mib) * MIB, "it went past its {what} limit of {limit_mib} MiB ({flag})");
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
