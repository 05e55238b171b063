//! Values that wait in a temporary file, so that memory does not grow with them.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, Write};
use std::marker::PhantomData;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

const FAILED: &str = "cannot keep the items in a temporary file (TMPDIR says where)";

pub struct Spool<T>(File, PhantomData<T>);

impl<T: Serialize + DeserializeOwned> Spool<T> {
    pub fn new() -> Result<Self> {
        Ok(Self(tempfile::tempfile().context(FAILED)?, PhantomData))
    }

    /// Appends a value. All values must be pushed before the first `read`, which moves the file's position.
    pub fn push(&mut self, value: &T) -> Result<()> {
        self.0.write_all((serde_json::to_string(value)? + "\n").as_bytes()).context(FAILED)
    }

    /// Reads all values from the first. The mutable borrow keeps two readers from sharing the file's position.
    pub fn read(&mut self) -> Result<impl Iterator<Item = Result<T>>> {
        self.0.rewind().context(FAILED)?;
        Ok(BufReader::new(&self.0).lines().map(|line| Ok(serde_json::from_str(&line.context(FAILED)?)?)))
    }
}
