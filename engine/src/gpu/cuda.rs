//! A real GPU. candle owns the device, its stream and its memory, and loads our kernels onto it.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use candle_core::CudaDevice;
use candle_core::cuda::cudarc::driver::result::{device, mem_pool};
use candle_core::cuda::cudarc::driver::sys::{CUmemPool_attribute, CUresult};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaSlice, DevicePtr, DriverError, LaunchConfig, PushKernelArg};

use super::driver::Driver;
use super::records::{Address, Kernel, THREADS};

/// The driver compiles this for whichever GPU it has.
const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));
const MODULE: &str = "kengine";

/// The compute capability that `build.rs` compiles for.
const MIN_CAPABILITY: i32 = 8;

pub(super) struct Cuda {
    device: CudaDevice,
    allocations: Mutex<HashMap<Address, CudaSlice<u8>>>,
}

pub(super) fn check(ordinal: usize) -> Result<()> {
    let count = CudaContext::device_count().context("there is no GPU, or NVIDIA's driver is not working")? as usize;
    ensure!(ordinal < count, "there is no such device: CUDA sees {count}, numbered from 0");
    Ok(())
}

pub(super) fn open(ordinal: usize) -> Result<Cuda> {
    check(ordinal)?;
    let device = CudaDevice::new_with_stream(ordinal)?;
    let (major, minor) = device.cuda_stream().context().compute_capability()?;
    ensure!(
        major >= MIN_CAPABILITY,
        "the GPU has compute capability {major}.{minor}, but kengine needs {MIN_CAPABILITY}.0"
    );
    // SAFETY: all work on this device goes to its one stream, so no events are needed to order it.
    unsafe { device.disable_event_tracking() };
    let loaded = device.get_or_load_custom_func(Kernel::RunSteps.name(), MODULE, PTX);
    loaded.context("the driver cannot load this build's kernels: update it, or build with an older CUDA toolkit")?;
    let cuda = Cuda { device, allocations: Mutex::default() };
    cuda.reset_pool().map(|()| cuda)
}

impl Cuda {
    fn allocations(&self) -> MutexGuard<'_, HashMap<Address, CudaSlice<u8>>> {
        self.allocations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Empties the device's pool of freed memory, so that what an earlier model used counts as free. From then on the
    /// pool keeps what is freed. By default it gives that back at every wait, and each layer would map its memory anew.
    fn reset_pool(&self) -> Result<()> {
        let (stream, mut threshold) = (self.device.cuda_stream(), u64::MAX);
        if !stream.context().has_async_alloc() {
            return Ok(());
        }
        stream.context().synchronize()?;
        // SAFETY: the context keeps the device and so its pool valid, and this attribute's value is one u64.
        unsafe {
            let pool = device::get_mem_pool(stream.context().cu_device())?;
            mem_pool::trim_to(pool, 0)?;
            let attribute = CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            Ok(mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast())?)
        }
    }

    /// A batch may run on any thread, and CUDA keeps the current device for each.
    fn bind(&self) -> Result<()> {
        Ok(self.device.cuda_stream().context().bind_to_thread()?)
    }
}

const UNKNOWN: &str = "there is no allocation at that address";

impl Driver for Cuda {
    fn free_bytes(&self) -> Result<usize> {
        self.bind()?;
        Ok(self.device.cuda_stream().context().mem_get_info()?.0)
    }

    fn allocate(&self, bytes: usize) -> Result<Option<Address>> {
        let stream = self.device.cuda_stream();
        // SAFETY: any bits are valid bytes, and the emulator checks that no kernel reads memory before it is written.
        let slice = match unsafe { stream.alloc::<u8>(bytes) } {
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => return Ok(None),
            outcome => outcome?,
        };
        let address = slice.device_ptr(&stream).0;
        self.allocations().insert(address, slice);
        Ok(Some(address))
    }

    fn release(&self, allocation: Address) {
        // If the device is broken, its next request says so.
        self.bind().ok();
        self.allocations().remove(&allocation);
    }

    fn write(&self, allocation: Address, bytes: &[u8]) -> Result<()> {
        self.bind()?;
        Ok(self.device.memcpy_htod(bytes, self.allocations().get_mut(&allocation).context(UNKNOWN)?)?)
    }

    fn read(&self, allocation: Address, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.bind()?;
        let (allocations, stream) = (self.allocations(), self.device.cuda_stream());
        stream
            .memcpy_dtoh(&allocations.get(&allocation).context(UNKNOWN)?.slice(offset..offset + bytes.len()), bytes)?;
        Ok(stream.synchronize()?)
    }

    fn launch(&self, kernel: Kernel, blocks: usize, table: Address, count: usize) -> Result<()> {
        self.bind()?;
        let (function, count) =
            (self.device.get_or_load_custom_func(kernel.name(), MODULE, PTX)?, i32::try_from(count)?);
        let grid = LaunchConfig {
            grid_dim: (blocks.try_into()?, 1, 1),
            block_dim: (THREADS as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: every kernel takes an address and a count. The queue keeps all memory that the records name
        // allocated until the launch is on the stream, and the emulator checks that the kernels stay within it.
        unsafe { function.builder().arg(&table).arg(&count).launch(grid) }?;
        Ok(())
    }
}
