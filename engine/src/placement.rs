//! Where a model runs.

use std::fmt;
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use kengine_base::setting::DEVICE;
use kengine_base::{CancelToken, spelt_as_text};
use rayon::ThreadPool;
use serde::{Deserialize, Serialize};

use crate::cpu::Cpu;
use crate::gpu::{self, Gpu, Residency, Target};
use crate::memory::available_bytes;
use crate::model::OnBackend;
use crate::{Checkpoint, Kernel, Model};

/// This variable names a build of `tests/emulator/`, on which [`Device::CandleCpu`] then runs the CUDA kernels' source.
const EMULATOR_VARIABLE: &str = "KENGINE_GPU_EMULATOR";

/// Hooks run on the pool's threads, and a sandbox needs room there for its guest's stack.
const STACK_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Device {
    /// The CPU backend, with kengine's own kernels.
    Cpu,
    /// A stand-in for a GPU on a machine without one. It has the same bits, and must hold the model as a GPU would.
    CandleCpu,
    Cuda(usize),
}

impl Device {
    /// Fails if there is no such device.
    pub fn check(self) -> Result<()> {
        let Self::Cuda(ordinal) = self else { return Ok(()) };
        gpu::check_gpu(ordinal).with_context(|| format!("{DEVICE} {self}"))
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

spelt_as_text!(Device);

#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub device: Device,
    /// The kernel does all arithmetic on [`Device::Cpu`], and on other devices the part that stays on the host.
    pub kernel: Kernel,
    pub threads: usize,
    /// The rows in a batch, for whose activations a GPU keeps room.
    pub batch_tokens: usize,
}

impl Placement {
    /// Loads a checkpoint onto the device. The model's forward pass checks `cancel` before each layer.
    pub fn load(self, checkpoint: &Checkpoint, cancel: &CancelToken) -> Result<Box<dyn Model>> {
        let (architecture, tensors) = (checkpoint.architecture.clone(), &checkpoint.tensors);
        let (files, pool, cancel) = (checkpoint.weight_files().clone(), self.pool()?, cancel.clone());
        let device = || format!("{DEVICE} {}", self.device);
        let target = match (self.device, std::env::var_os(EMULATOR_VARIABLE)) {
            (Device::Cuda(ordinal), _) => Target::Cuda(ordinal),
            (Device::CandleCpu, Some(program)) => Target::Emulator(Command::new(program)),
            (Device::Cpu | Device::CandleCpu, _) => {
                if let (Device::CandleCpu, Some(free)) = (self.device, available_bytes()) {
                    Residency::plan(tensors, &architecture, self.batch_tokens, free).with_context(device)?;
                }
                let backend = Cpu::new(tensors.clone(), self.kernel);
                return Ok(Box::new(OnBackend::new(backend, self.kernel, architecture, files, pool, cancel)));
            }
        };
        let backend = Gpu::new(target, tensors, &architecture, self.batch_tokens, self.kernel).with_context(device)?;
        Ok(Box::new(OnBackend::new(backend, self.kernel, architecture, files, pool, cancel)))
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
