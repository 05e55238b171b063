//! The items as they were read, converted to JSON Lines. The run folder keeps a copy.

use std::fs::File;
use std::io::{self, Seek, Write};

use anyhow::{Context, Result};

const FAILED: &str = "cannot keep the input in a temporary file (TMPDIR says where)";

pub struct Original(File);

impl Original {
    pub fn new() -> Result<Self> {
        tempfile::tempfile().context(FAILED).map(Self)
    }

    pub(crate) fn push(&mut self, line: &str) -> Result<()> {
        self.0.write_all(format!("{line}\n").as_bytes()).context(FAILED)
    }

    pub fn copy_to(&self, to: &mut impl Write) -> io::Result<()> {
        let mut file = &self.0;
        file.rewind()?;
        io::copy(&mut file, to).map(drop)
    }
}
