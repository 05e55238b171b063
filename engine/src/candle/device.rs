//! Opens a device for candle, and says how much memory it has free.

use anyhow::{Result, ensure};

use crate::Device;

/// Beside the weights: caches, activations and a panel of widened weights.
const WORKING_BYTES: usize = 512 << 20;

#[cfg(feature = "cuda")]
mod gpu {
    use anyhow::{Context, Result, ensure};
    use candle_core::cuda::cudarc::driver::CudaContext;

    /// candle has no bf16 kernels below it.
    const MIN_CAPABILITY: (i32, i32) = (8, 0);

    pub fn check(ordinal: usize) -> Result<()> {
        let count = CudaContext::device_count().context("there is no GPU, or NVIDIA's driver is not working")? as usize;
        ensure!(ordinal < count, "there is no such device: CUDA sees {count}, numbered from 0");
        let found = CudaContext::new(ordinal)?.compute_capability()?;
        let [needed, has] = [MIN_CAPABILITY, found].map(|(major, minor)| format!("{major}.{minor}"));
        ensure!(found >= MIN_CAPABILITY, "the GPU has compute capability {has}, but kengine needs {needed}");
        Ok(())
    }

    pub fn free_bytes(device: &candle_core::Device) -> Result<usize> {
        Ok(device.as_cuda_device()?.cuda_stream().context().mem_get_info()?.0)
    }
}

#[cfg(not(feature = "cuda"))]
mod gpu {
    use anyhow::{Result, bail};

    const ABSENT: &str = "this kengine was built without CUDA: build it with --features cuda";

    pub fn check(_: usize) -> Result<()> {
        bail!(ABSENT)
    }

    pub fn free_bytes(_: &candle_core::Device) -> Result<usize> {
        bail!(ABSENT)
    }
}

pub(crate) use gpu::check as check_gpu;

/// Fails unless the device has room for `weights_bytes`.
pub(super) fn open(wanted: Device, weights_bytes: usize) -> Result<candle_core::Device> {
    let (device, free) = match wanted {
        Device::Cuda(ordinal) => {
            check_gpu(ordinal)?;
            let device = candle_core::Device::new_cuda(ordinal)?;
            let free = gpu::free_bytes(&device)?;
            (device, Some(free))
        }
        _ => (candle_core::Device::Cpu, free_host_bytes()),
    };
    let needed = weights_bytes + WORKING_BYTES;
    let [weights, all, left] = [weights_bytes, needed, free.unwrap_or(0)].map(|bytes| bytes as f64 / 1e9);
    ensure!(
        free.is_none_or(|free| needed <= free),
        "the model needs {all:.1} GB there ({weights:.1} GB of weights, and room to work), but {left:.1} GB is free. \
         --device cpu reads weights from the disk, and has no such limit"
    );
    Ok(device)
}

/// Only Linux says.
fn free_host_bytes() -> Option<usize> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = report.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    line.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
}
