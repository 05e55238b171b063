//! A copy of the input as it was given, which the run folder keeps.

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use anyhow::{Context, Result};

pub(crate) struct Original(File);

struct Copying<R> {
    from: R,
    to: File,
}

impl<R: Read> Read for Copying<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.from.read(buffer)?;
        self.to.write_all(&buffer[..count]).map(|()| count)
    }
}

impl Original {
    /// It grows as the reader that comes with it is read.
    pub(super) fn of(from: impl Read) -> Result<(Self, impl Read)> {
        let file = tempfile::tempfile().context("cannot keep the input in a temporary file (TMPDIR says where)")?;
        let to = file.try_clone()?;
        Ok((Self(file), Copying { from, to }))
    }

    pub fn copy_to(&self, to: &mut impl Write) -> io::Result<()> {
        let mut file = &self.0;
        file.rewind()?;
        io::copy(&mut file, to).map(drop)
    }
}
