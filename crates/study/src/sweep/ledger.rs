//! Keeps a sweep's sums for each target and item on disk, so that memory stays flat and a killed sweep loses little.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::marker::PhantomData;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Error, Result};
use kengine_store::plain_file;

const WORD: usize = 8;

/// The size of a record of `values` doubles.
pub(super) const fn record_bytes(values: usize) -> usize {
    (values + 1) * WORD
}

/// Where a ledger's file lies. Opening an existing file keeps its contents.
pub(super) enum Storage {
    Readable(PathBuf),
    Writable(PathBuf),
    TemporaryIn(PathBuf),
}

/// The items of the corpus, and those among them that a ledger holds. A shard of a gradient sweep holds only some.
#[derive(Clone)]
pub(super) struct Items {
    pub count: usize,
    pub own: Range<usize>,
}

impl Items {
    pub fn all(count: usize) -> Self {
        Self { count, own: 0..count }
    }
}

/// A file with a row for each target, and in each row a record for each item. A record is `N` doubles and a checksum,
/// so that a record that is torn or was never written can be detected.
pub(super) struct Ledger<T, const N: usize> {
    file: File,
    path: PathBuf,
    items: Items,
    record: PhantomData<T>,
}

impl<T: Copy + Default + From<[f64; N]> + Into<[f64; N]>, const N: usize> Ledger<T, N> {
    pub fn open(storage: Storage, items: Items) -> Result<Self> {
        let (file, path) = match storage {
            Storage::Readable(path) => (plain_file(&path), path),
            Storage::Writable(path) => (
                File::options().read(true).write(true).create(true).truncate(false).open(&path).map_err(Error::from),
                path,
            ),
            Storage::TemporaryIn(folder) => (tempfile::tempfile_in(&folder).map_err(Error::from), folder),
        };
        Ok(Self {
            file: file.with_context(|| format!("cannot open {}", path.display()))?,
            path,
            items,
            record: PhantomData,
        })
    }

    pub fn write(&self, row: usize, first_item: usize, records: &[T]) -> Result<()> {
        let mut bytes = Vec::new();
        for &record in records {
            let values = record.into().map(f64::to_le_bytes);
            bytes.extend(values.as_flattened().iter().chain(&checksum(values.as_flattened())));
        }
        let written = self.at(row, first_item).and_then(|mut file| file.write_all(&bytes));
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Reads the records of `items` in a row. Returns `None` if any of them is missing or torn.
    pub fn read(&self, row: usize, items: Range<usize>) -> Result<Option<Vec<T>>> {
        let (size, mut bytes) = (items.len() * record_bytes(N), Vec::new());
        let read = self.at(row, items.start).and_then(|file| file.take(size as u64).read_to_end(&mut bytes));
        if read.with_context(|| format!("cannot read {}", self.path.display()))? < size {
            return Ok(None);
        }
        let parse = |record: &[u8]| {
            let words = record.as_chunks::<WORD>().0;
            let values = std::array::from_fn(|index| f64::from_le_bytes(words[index]));
            (words[N] == checksum(&record[..N * WORD])).then(|| T::from(values))
        };
        Ok(bytes.chunks_exact(record_bytes(N)).map(parse).collect())
    }

    pub fn has(&self, row: usize, items: &Range<usize>) -> Result<bool> {
        Ok(self.read(row, items.clone())?.is_some())
    }

    /// Reads records that must have been written, and fails if any is missing.
    pub fn take(&self, row: usize, items: Range<usize>) -> Result<Vec<T>> {
        let lost = || format!("{} has lost results: run the command again to resume", self.path.display());
        self.read(row, items)?.with_context(lost)
    }

    /// Returns a record for every item of the corpus. Those of items that the ledger does not hold are zero.
    pub fn row(&self, row: usize) -> Result<Vec<T>> {
        let mut records = vec![T::default(); self.items.count];
        records[self.items.own.clone()].copy_from_slice(&self.take(row, self.items.own.clone())?);
        Ok(records)
    }

    pub fn copy_row(&self, row: usize, to: &Self, to_row: usize) -> Result<()> {
        to.write(to_row, self.items.own.start, &self.take(row, self.items.own.clone())?)
    }

    fn at(&self, row: usize, item: usize) -> std::io::Result<&File> {
        let own = &self.items.own;
        let offset = (row as u64 * own.len() as u64 + (item - own.start) as u64) * record_bytes(N) as u64;
        (&self.file).seek(SeekFrom::Start(offset)).map(|_| &self.file)
    }
}

/// Computes FNV-1a. The hash of zeros is not zero, so a hole in the file fails the check.
fn checksum(bytes: &[u8]) -> [u8; WORD] {
    let step = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_and_torn_records_are_missing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ledger");
        let ledger = Ledger::<[f64; 2], 2>::open(Storage::Writable(path.clone()), Items::all(3)).unwrap();
        ledger.write(1, 1, &[[0.0, 0.0], [1.5, -2.0]]).unwrap();
        assert_eq!(ledger.read(1, 1..3).unwrap(), Some(vec![[0.0, 0.0], [1.5, -2.0]]));
        assert!([(0, 0..1), (1, 0..2), (2, 0..1)].iter().all(|(row, items)| !ledger.has(*row, items).unwrap()));

        let whole = std::fs::read(&path).unwrap();
        for byte in whole.len() - 24..whole.len() {
            let mut damaged = whole.clone();
            damaged[byte] ^= 1;
            for contents in [&damaged[..], &whole[..byte]] {
                std::fs::write(&path, contents).unwrap();
                assert!(ledger.has(1, &(1..2)).unwrap() && !ledger.has(1, &(1..3)).unwrap());
            }
        }
    }
}
