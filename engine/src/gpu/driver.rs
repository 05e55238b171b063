//! The few things that the backend asks of a GPU. Its requests take effect in the order in which they are made.

use anyhow::Result;

use super::records::{Address, Kernel};

pub(super) trait Driver: Send + Sync {
    fn free_bytes(&self) -> Result<usize>;

    /// Returns `None` if the device is out of memory.
    fn allocate(&self, bytes: usize) -> Result<Option<Address>>;

    fn release(&self, allocation: Address);

    /// Copies `bytes` to the start of an allocation, without waiting for the device.
    fn write(&self, allocation: Address, bytes: &[u8]) -> Result<()>;

    /// Waits for the device, and copies from `offset` bytes into an allocation.
    fn read(&self, allocation: Address, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Starts a kernel on the `count` records at `table`.
    fn launch(&self, kernel: Kernel, blocks: usize, table: Address, count: usize) -> Result<()>;
}
