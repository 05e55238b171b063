//! Where a probe's outputs go. The host checks names, shapes and quotas; the caller owns the files.

use std::io::Write;

use anyhow::Result;

use crate::{Cells, Column, ColumnKind, ColumnSpec};

/// One probe's part of a run folder.
pub trait Outputs: Send {
    fn open_table(&mut self, name: &str, columns: &[ColumnSpec]) -> Result<Box<dyn TableWriter>>;
    fn open_stream(&mut self, name: &str) -> Result<Box<dyn Write + Send>>;
    fn open_tensors(&mut self, name: &str) -> Result<Box<dyn TensorWriter>>;
    /// `line` is the probe's own text, control codes and all.
    fn log(&mut self, line: &str) -> Result<()>;
}

pub trait TableWriter: Send {
    /// The columns are of the declared kinds and of one length, and their nulls ascend.
    fn append(&mut self, columns: &[Column]) -> Result<()>;
    fn close(self: Box<Self>) -> Result<()>;
}

pub trait TensorWriter: Send {
    /// `values` are whole rows.
    fn append(&mut self, name: &str, width: usize, values: &[f32]) -> Result<()>;
    /// Without a width, the tensor has one dimension.
    fn append_integers(&mut self, name: &str, width: Option<usize>, values: &[i64]) -> Result<()>;
    fn close(self: Box<Self>) -> Result<()>;
}

/// Keeps nothing.
pub struct Discard;

impl Outputs for Discard {
    fn open_table(&mut self, _: &str, _: &[ColumnSpec]) -> Result<Box<dyn TableWriter>> {
        Ok(Box::new(Self))
    }

    fn open_stream(&mut self, _: &str) -> Result<Box<dyn Write + Send>> {
        Ok(Box::new(std::io::sink()))
    }

    fn open_tensors(&mut self, _: &str) -> Result<Box<dyn TensorWriter>> {
        Ok(Box::new(Self))
    }

    fn log(&mut self, _: &str) -> Result<()> {
        Ok(())
    }
}

impl TableWriter for Discard {
    fn append(&mut self, _: &[Column]) -> Result<()> {
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl TensorWriter for Discard {
    fn append(&mut self, _: &str, _: usize, _: &[f32]) -> Result<()> {
        Ok(())
    }

    fn append_integers(&mut self, _: &str, _: Option<usize>, _: &[i64]) -> Result<()> {
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Cells {
    pub fn kind(&self) -> ColumnKind {
        self.measure().0
    }

    pub fn count(&self) -> usize {
        self.measure().1
    }

    fn measure(&self) -> (ColumnKind, usize) {
        match self {
            Self::Boolean(cells) => (ColumnKind::Boolean, cells.len()),
            Self::Uint32(cells) => (ColumnKind::Uint32, cells.len()),
            Self::Int64(cells) => (ColumnKind::Int64, cells.len()),
            Self::Float32(cells) => (ColumnKind::Float32, cells.len()),
            Self::Float64(cells) => (ColumnKind::Float64, cells.len()),
            Self::Text(cells) => (ColumnKind::Text, cells.len()),
            Self::Vector(cells) => (ColumnKind::Vector, cells.len()),
            Self::Integers(cells) => (ColumnKind::Integers, cells.len()),
        }
    }

    /// Their size before compression. A cell of variable length counts four bytes more.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Boolean(cells) => cells.len(),
            Self::Uint32(_) | Self::Float32(_) => 4 * self.count(),
            Self::Int64(_) | Self::Float64(_) => 8 * self.count(),
            Self::Text(cells) => cells.iter().map(|cell| 4 + cell.len()).sum(),
            Self::Vector(cells) => cells.iter().map(|cell| 4 + 4 * cell.len()).sum(),
            Self::Integers(cells) => cells.iter().map(|cell| 4 + 8 * cell.len()).sum(),
        }
    }
}
