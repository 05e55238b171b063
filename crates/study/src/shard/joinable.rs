//! Refuses a probe's output that is about the whole run, since the shards' parts of it could not be put together.

use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail};
use kengine_base::setting::SHARD;
use kengine_host::{Column, ColumnSpec, Outputs, Probe, TableWriter, TensorWriter};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Configuring,
    Walking,
    Finishing,
}

#[derive(Default)]
struct State {
    phase: Phase,
    /// The reason for a refusal. It is kept here because a probe could swallow the error.
    refusal: Option<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Joinable(Arc<Mutex<State>>);

impl Joinable {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn enter(&self, phase: Phase) {
        self.state().phase = phase;
    }

    pub fn around(&self, probe: &Probe, outputs: Box<dyn Outputs>) -> Box<dyn Outputs> {
        Box::new(Watched { inner: outputs, probe: probe.name().to_owned(), watch: self.clone() })
    }

    pub fn verdict(&self) -> Result<()> {
        self.state().refusal.clone().map_or(Ok(()), |refusal| bail!(refusal))
    }
}

struct Watched<T> {
    inner: T,
    probe: String,
    watch: Joinable,
}

impl<T> Watched<T> {
    fn refuse_if(&self, is_refused: impl FnOnce(Phase) -> bool, what: impl FnOnce() -> String) -> Result<()> {
        let mut state = self.watch.state();
        if is_refused(state.phase) {
            state.refusal = Some(format!(
                "{SHARD}: the outputs of the probe {} could not be merged, because {}",
                self.probe,
                what()
            ));
        }
        drop(state);
        self.watch.verdict()
    }

    fn check_file(&self, name: &str) -> Result<()> {
        self.refuse_if(|phase| phase != Phase::Walking, || format!("its file {name} is for the whole run"))
    }
}

impl Outputs for Watched<Box<dyn Outputs>> {
    fn open_table(&mut self, name: &str, columns: &[ColumnSpec]) -> Result<Box<dyn TableWriter>> {
        let is_by_item = columns.iter().any(|column| ["item", "pass"].contains(&&column.name[..]));
        self.refuse_if(|_| !is_by_item, || format!("its table {name} has no column item or pass"))?;
        Ok(Box::new(Watched {
            inner: self.inner.open_table(name, columns)?,
            probe: self.probe.clone(),
            watch: self.watch.clone(),
        }))
    }

    fn open_stream(&mut self, name: &str) -> Result<Box<dyn Write + Send>> {
        self.check_file(name).and_then(|()| self.inner.open_stream(name))
    }

    fn open_tensors(&mut self, name: &str) -> Result<Box<dyn TensorWriter>> {
        self.check_file(name).and_then(|()| self.inner.open_tensors(name))
    }

    fn log(&mut self, line: &str) -> Result<()> {
        self.inner.log(line)
    }
}

impl TableWriter for Watched<Box<dyn TableWriter>> {
    fn append(&mut self, columns: &[Column]) -> Result<()> {
        let has_rows = columns.iter().any(|column| column.cells.count() > 0);
        self.refuse_if(|phase| has_rows && phase != Phase::Walking, || "it writes rows outside any pass".into())?;
        self.inner.append(columns)
    }

    fn close(self: Box<Self>) -> Result<()> {
        self.inner.close()
    }
}
