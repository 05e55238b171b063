//! Lets a job read the numbers in a probe's table as they are written.

use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use kengine_host::{Cells, Column, ColumnSpec, Outputs, TableWriter, TensorWriter};

/// Folds `N` columns of each row into a state. Only `Uint32`, `Float32` and `Float64` cells and known words have a
/// value: a null or any other cell comes as NaN.
pub(crate) struct Tap<S, const N: usize> {
    table: &'static str,
    columns: [&'static str; N],
    /// The known words. A text cell comes as its index in this list.
    words: &'static [&'static str],
    state: Arc<Mutex<S>>,
    add: fn(&mut S, [f64; N]),
}

impl<S: Send + 'static, const N: usize> Tap<S, N> {
    pub fn new(table: &'static str, columns: [&'static str; N], state: S, add: fn(&mut S, [f64; N])) -> Self {
        Self { table, columns, words: &[], state: Arc::new(Mutex::new(state)), add }
    }

    pub fn knowing(self, words: &'static [&'static str]) -> Self {
        Self { words, ..self }
    }

    /// Returns a tap on another table that folds into the same state.
    pub fn also<const M: usize>(
        &self,
        table: &'static str,
        columns: [&'static str; M],
        add: fn(&mut S, [f64; M]),
    ) -> Tap<S, M> {
        Tap { table, columns, words: self.words, state: self.state.clone(), add }
    }

    /// Wraps a probe's `outputs` so that the tap sees the table's rows. Everything still reaches `outputs`.
    pub fn around(&self, outputs: Box<dyn Outputs>) -> Box<dyn Outputs> {
        Box::new(TappedOutputs { outputs, tap: self.share() })
    }

    pub fn state(&self) -> MutexGuard<'_, S> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn share(&self) -> Self {
        Self { state: self.state.clone(), ..*self }
    }
}

struct TappedOutputs<S, const N: usize> {
    outputs: Box<dyn Outputs>,
    tap: Tap<S, N>,
}

impl<S: Send + 'static, const N: usize> Outputs for TappedOutputs<S, N> {
    fn open_table(&mut self, name: &str, columns: &[ColumnSpec]) -> Result<Box<dyn TableWriter>> {
        let table = self.outputs.open_table(name, columns)?;
        let place = |wanted: &&str| columns.iter().position(|column| column.name == *wanted);
        Ok(match self.tap.columns.iter().map(place).collect() {
            Some(places) if name == self.tap.table => Box::new(TappedTable { table, places, tap: self.tap.share() }),
            _ => table,
        })
    }

    fn open_stream(&mut self, name: &str) -> Result<Box<dyn Write + Send>> {
        self.outputs.open_stream(name)
    }

    fn open_tensors(&mut self, name: &str) -> Result<Box<dyn TensorWriter>> {
        self.outputs.open_tensors(name)
    }

    fn log(&mut self, line: &str) -> Result<()> {
        self.outputs.log(line)
    }
}

struct TappedTable<S, const N: usize> {
    table: Box<dyn TableWriter>,
    places: Vec<usize>,
    tap: Tap<S, N>,
}

fn number(column: &Column, row: usize, words: &[&str]) -> f64 {
    match &column.cells {
        _ if column.nulls.binary_search(&(row as u32)).is_ok() => f64::NAN,
        Cells::Uint32(cells) => cells[row].into(),
        Cells::Float32(cells) => cells[row].into(),
        Cells::Float64(cells) => cells[row],
        Cells::Text(cells) => words.iter().position(|word| *word == cells[row]).map_or(f64::NAN, |at| at as f64),
        _ => f64::NAN,
    }
}

impl<S: Send + 'static, const N: usize> TableWriter for TappedTable<S, N> {
    fn append(&mut self, columns: &[Column]) -> Result<()> {
        let mut state = self.tap.state();
        for row in 0..columns[0].cells.count() {
            (self.tap.add)(
                &mut state,
                std::array::from_fn(|index| number(&columns[self.places[index]], row, self.tap.words)),
            );
        }
        self.table.append(columns)
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.table.close()
    }
}
