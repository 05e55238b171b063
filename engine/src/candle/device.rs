//! Opens a device for candle, and says how much memory it has free.

use anyhow::Result;
use kengine_base::ErrorKind;
use kengine_base::setting::DEVICE;

/// This much is kept free for activations and a panel of widened weights at the default batch sizes, and for some
/// caches.
const WORKING_BYTES: usize = 1 << 30;

#[cfg(feature = "cuda")]
mod gpu {
    use anyhow::{Context, Result, ensure};
    use candle_core::cuda::cudarc::driver::CudaContext;
    use candle_core::{DType, Device, Tensor};

    /// The lowest CUDA compute capability for which candle has bf16 kernels.
    const MIN_CAPABILITY: i32 = 8;

    pub fn check(ordinal: usize) -> Result<()> {
        let count = CudaContext::device_count().context("there is no GPU, or NVIDIA's driver is not working")? as usize;
        ensure!(ordinal < count, "there is no such device: CUDA sees {count}, numbered from 0");
        Ok(())
    }

    /// Opens a GPU, and also returns its free memory in bytes.
    pub fn open(ordinal: usize) -> Result<(Device, usize)> {
        check(ordinal)?;
        let device = Device::new_cuda(ordinal)?;
        let context = device.as_cuda_device()?.cuda_stream().context().clone();
        let (major, minor) = context.compute_capability()?;
        ensure!(
            major >= MIN_CAPABILITY,
            "the GPU has compute capability {major}.{minor}, but kengine needs {MIN_CAPABILITY}.0"
        );
        let first_kernel = Tensor::zeros(1, DType::F32, &device).and_then(|zero| zero.to_dtype(DType::BF16));
        first_kernel.with_context(|| {
            format!("the GPU cannot run this build's kernels: build with CUDA_COMPUTE_CAP={major}{minor}, or update the driver")
        })?;
        Ok((device, context.mem_get_info()?.0))
    }
}

#[cfg(not(feature = "cuda"))]
mod gpu {
    use anyhow::{Result, bail};

    const ABSENT: &str = "this kengine was built without CUDA: build it with --features cuda";

    pub fn check(_: usize) -> Result<()> {
        bail!(ABSENT)
    }

    pub fn open(_: usize) -> Result<(candle_core::Device, usize)> {
        bail!(ABSENT)
    }
}

pub(crate) use gpu::check as check_gpu;

/// Opens a device, and fails unless it has room for `weights_bytes`. Also returns the memory that will then be left for
/// KV caches.
pub(super) fn open(gpu: Option<usize>, weights_bytes: usize) -> Result<(candle_core::Device, Option<usize>)> {
    let (device, free) = match gpu {
        Some(ordinal) => gpu::open(ordinal).map(|(device, free)| (device, Some(free)))?,
        None => (candle_core::Device::Cpu, crate::memory::available_bytes()),
    };
    // With less than a tenth of its weights for caches, a large model could run few sequences at once.
    let needed = weights_bytes + weights_bytes / 10 + WORKING_BYTES;
    let [weights, all, left] = [weights_bytes, needed, free.unwrap_or(0)].map(|bytes| bytes as f64 / 1e9);
    if free.is_some_and(|free| needed > free) {
        return Err(ErrorKind::OutOfMemory.error(format!(
            "the model needs {all:.1} GB there ({weights:.1} GB of weights, and room to work), but {left:.1} GB is free. \
             {DEVICE} cpu reads weights from the disk, and has no such limit"
        )));
    }
    Ok((device, free.map(|free| free - weights_bytes - WORKING_BYTES)))
}
