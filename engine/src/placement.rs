//! Where a model runs.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use rayon::ThreadPool;

use crate::candle::{self, Candle};
use crate::cpu::Cpu;
use crate::model::Loaded;
use crate::{Checkpoint, Kernel, Model, Precisions};

/// Hooks run on the pool's threads, and a sandbox needs room there for its guest's stack.
const STACK_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// Our own kernels.
    Cpu,
    /// The code of the CUDA backend, on the CPU.
    CandleCpu,
    Cuda(usize),
}

impl Device {
    /// Whether a token's values are the same whatever the threads and the other rows of its batch.
    pub fn keeps_same_bits(self) -> bool {
        self == Self::Cpu
    }

    /// Fails if there is no such device.
    pub fn check(self) -> Result<()> {
        let Self::Cuda(ordinal) = self else { return Ok(()) };
        candle::check_gpu(ordinal).with_context(|| format!("--device {self}"))
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let device = match text {
            "cpu" => Some(Self::Cpu),
            "candle-cpu" => Some(Self::CandleCpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        };
        device.context("expected cpu, cuda, cuda:N or candle-cpu")
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::CandleCpu => f.write_str("candle-cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub device: Device,
    /// For [`Device::Cpu`].
    pub kernel: Kernel,
    pub threads: usize,
    pub precisions: Precisions,
}

impl Placement {
    pub fn load(self, checkpoint: Checkpoint) -> Result<Box<dyn Model>> {
        let Checkpoint { architecture, tensors, .. } = checkpoint;
        let pool = self.pool()?;
        Ok(match self.device {
            Device::Cpu => Box::new(Loaded::new(Cpu::new(tensors, self.kernel), architecture, self.precisions, pool)),
            device => {
                let backend = Candle::new(&tensors, &architecture.tensors.specs, device)
                    .with_context(|| format!("--device {device}"))?;
                Box::new(Loaded::new(backend, architecture, self.precisions, pool))
            }
        })
    }

    fn pool(self) -> Result<ThreadPool> {
        rayon::ThreadPoolBuilder::new()
            .num_threads(self.threads)
            .stack_size(STACK_BYTES)
            .thread_name(|index| format!("kengine-{index}"))
            .build()
            .with_context(|| format!("cannot start {} threads", self.threads))
    }
}
