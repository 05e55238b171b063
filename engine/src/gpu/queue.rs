//! The device's memory, and the work that waits to be launched.
//!
//! An operation is not launched at once. It joins the earliest waiting launch of its kernel that comes after all that
//! it reads. So independent products share a launch, and the work on single rows between two products is fused. A
//! tensor is never written after something has read it, except for a page of a cache in a later batch.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use bytemuck::Pod;
use kengine_base::ErrorKind;
use kengine_base::setting::BATCH_TOKENS;

use super::driver::Driver;
use super::records::{Address, Kernel, View};
use crate::backend::Traffic;

const WORD: usize = size_of::<f32>();

/// The kernels count rows, columns and blocks in 32 bits.
const MAX_COUNT: usize = i32::MAX as usize;

struct Memory {
    driver: Arc<dyn Driver>,
    address: Address,
    /// The number of the last launch that writes here.
    written_by: AtomicU64,
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.driver.release(self.address);
    }
}

/// A dense matrix of four-byte values on the device: activations, or a table for a kernel. Clones share the memory.
#[derive(Clone)]
pub(crate) struct Tensor {
    memory: Arc<Memory>,
    offset: usize,
    pub(super) rows: usize,
    pub(super) width: usize,
}

impl Tensor {
    pub(super) fn address(&self) -> Address {
        self.at(0, 0)
    }

    /// The same values as a single row.
    pub(super) fn into_row(self) -> Self {
        Self { rows: 1, width: self.rows * self.width, ..self }
    }

    pub(super) fn at(&self, row: usize, column: usize) -> Address {
        self.memory.address + (self.offset + (row * self.width + column) * WORD) as u64
    }

    pub(super) fn view(&self) -> View {
        View { values: self.address(), rows: self.rows as u32, width: self.width as u32 }
    }

    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        Self { offset: self.offset + rows.start * self.width * WORD, rows: rows.len(), ..self.clone() }
    }

    pub(super) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.memory) > 1
    }
}

pub(super) fn address_of(tensor: Option<&Tensor>) -> Address {
    tensor.map_or(0, Tensor::address)
}

/// The tensors that an operation touches. The queue keeps them alive until it has been launched.
#[derive(Default)]
pub(super) struct Uses<'a> {
    /// The tensors of which each block reads only the row with its own number.
    pub own_rows: Vec<&'a Tensor>,
    pub reads: Vec<&'a Tensor>,
    pub writes: Vec<&'a Tensor>,
}

pub(super) struct Launch {
    kernel: Kernel,
    pub blocks: usize,
    count: usize,
    records: Vec<u8>,
    memory: Vec<Arc<Memory>>,
}

impl Launch {
    pub fn push(&mut self, record: impl Pod) {
        self.count += 1;
        self.records.extend(bytemuck::bytes_of(&record));
    }
}

#[derive(Default)]
struct Waiting {
    launches: Vec<Launch>,
    /// The number of launches that have left the queue. Launches are numbered from 1.
    sent: u64,
    traffic: Traffic,
}

pub(super) struct Queue {
    pub driver: Arc<dyn Driver>,
    waiting: Mutex<Waiting>,
}

impl Queue {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, waiting: Mutex::default() }
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn traffic(&self) -> Traffic {
        self.waiting().traffic
    }

    pub fn allocate(&self, rows: usize, width: usize) -> Result<Tensor> {
        let bytes = (rows * width).max(1) * WORD;
        let Some(address) = self.driver.allocate(bytes)? else {
            return Err(ErrorKind::OutOfMemory
                .error(format!("the GPU ran out of memory: lower {BATCH_TOKENS}, or shorten the items")));
        };
        let memory = Arc::new(Memory { driver: self.driver.clone(), address, written_by: 0.into() });
        Ok(Tensor { memory, offset: 0, rows, width })
    }

    /// Uploads a table as a tensor of one row.
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<Tensor> {
        self.upload_rows(1, values)
    }

    pub fn upload_rows<T: Pod>(&self, rows: usize, values: &[T]) -> Result<Tensor> {
        self.send(&mut self.waiting(), rows, bytemuck::cast_slice(values))
    }

    fn send(&self, waiting: &mut Waiting, rows: usize, bytes: &[u8]) -> Result<Tensor> {
        let tensor = self.allocate(rows, bytes.len().div_ceil(WORD) / rows.max(1))?;
        waiting.traffic.bytes_to_device += bytes.len();
        if !bytes.is_empty() {
            self.driver.write(tensor.address(), bytes)?;
        }
        Ok(tensor)
    }

    /// Launches all that waits, and waits for the device to copy a tensor into `values`.
    pub fn download<T: Pod>(&self, tensor: &Tensor, values: &mut [T]) -> Result<()> {
        self.flush()?;
        let traffic = &mut self.waiting().traffic;
        traffic.downloads += 1;
        traffic.bytes_to_host += size_of_val(values);
        self.driver.read(tensor.memory.address, tensor.offset, bytemuck::cast_slice_mut(values))
    }

    /// Downloads a tensor that holds one record in each row.
    pub fn records<T: Pod>(&self, tensor: &Tensor) -> Result<Vec<T>> {
        let mut records = vec![T::zeroed(); tensor.rows];
        self.download(tensor, &mut records).map(|()| records)
    }

    /// Finds the launch for an operation, to which `add` then gives its records and its blocks.
    pub fn enqueue(&self, kernel: Kernel, Uses { own_rows, reads, writes }: Uses, add: impl FnOnce(&mut Launch)) {
        let Waiting { launches, sent, .. } = &mut *self.waiting();
        let written_by = |tensor: &&Tensor| tensor.memory.written_by.load(Relaxed);
        // A block's steps run in order, so a step may join the launch that writes its own rows.
        let in_order = own_rows.iter().map(|tensor| written_by(tensor) + u64::from(tensor.offset > 0));
        let earliest = reads.iter().chain(&writes).map(|tensor| written_by(tensor) + 1).chain(in_order).max();
        let first = earliest.unwrap_or(0).saturating_sub(*sent + 1) as usize;
        let takes_many = matches!(kernel, Kernel::RunSteps | Kernel::Multiply | Kernel::MultiplyTransposed);
        let index = (first..launches.len())
            .find(|&index| takes_many && launches[index].kernel == kernel)
            .unwrap_or_else(|| {
                launches.push(Launch { kernel, blocks: 0, count: 0, records: Vec::new(), memory: Vec::new() });
                launches.len() - 1
            });
        writes.iter().for_each(|tensor| tensor.memory.written_by.store(*sent + 1 + index as u64, Relaxed));
        launches[index].memory.extend([own_rows, reads, writes].concat().iter().map(|tensor| tensor.memory.clone()));
        add(&mut launches[index]);
    }

    /// Enqueues a kernel that takes one record.
    pub fn enqueue_alone(&self, kernel: Kernel, uses: Uses, blocks: usize, record: impl Pod) {
        self.enqueue(kernel, uses, |launch| {
            launch.blocks = blocks;
            launch.push(record);
        });
    }

    /// Launches all that waits, with the records of all launches in one upload.
    pub fn flush(&self) -> Result<()> {
        let mut waiting = self.waiting();
        let mut launches = std::mem::take(&mut waiting.launches);
        waiting.sent += launches.len() as u64;
        launches.retain(|launch| launch.blocks > 0);
        if launches.is_empty() {
            return Ok(());
        }
        let records: Vec<u8> = launches.iter().flat_map(|launch| &launch.records).copied().collect();
        let table = self.send(&mut waiting, 1, &records)?;
        let mut address = table.address();
        for Launch { kernel, blocks, count, records, memory: _kept_until_now } in launches {
            ensure!(blocks <= MAX_COUNT, "the batch is too large for the GPU: lower {BATCH_TOKENS}");
            waiting.traffic.launches += 1;
            self.driver.launch(kernel, blocks, address, count)?;
            address += records.len() as u64;
        }
        Ok(())
    }
}
