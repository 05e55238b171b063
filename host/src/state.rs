//! The host's side of one probe instance: what its calls to the host can reach.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kengine_engine::{Access, Matrix, Routing, Row, Scores};
use wasmtime::component::ResourceTable;
use wasmtime_wasi::WasiCtx;

use crate::limits::{Deadline, Quota};
use crate::log::Log;
use crate::open_outputs::OpenOutputs;
use crate::settings::Settings;
use crate::subscriptions::Subscriptions;
use crate::{Limits, ModelView, Outputs, Pass, Recording, wasi};

/// The component model ends a borrow with its call, so a sandboxed probe cannot cause this.
pub(crate) const NOT_LENT: &str = "it used a handle that is not lent to it";

/// What the current call was lent. The engine's values are moved in for the call and out again,
/// so a handle needs no contents, and none can outlive what it stands for.
#[derive(Default)]
pub(crate) enum Lent {
    #[default]
    Nothing,
    Pass(Pass),
    Matrix(Matrix),
    Scores(Scores),
    Routing(Routing),
}

impl Lent {
    pub fn matrix(&self) -> Result<&Matrix> {
        match self {
            Self::Matrix(matrix) => Ok(matrix),
            Self::Scores(scores) => Ok(&scores.logits),
            _ => bail!(NOT_LENT),
        }
    }

    pub fn matrix_mut(&mut self) -> Result<&mut Matrix> {
        match self {
            Self::Matrix(matrix) => Ok(matrix),
            Self::Scores(scores) => Ok(&mut scores.logits),
            _ => bail!(NOT_LENT),
        }
    }

    pub fn values(&self, rows: std::ops::Range<usize>) -> Result<&[f32]> {
        let matrix = self.matrix()?;
        Ok(&matrix.values()[rows.start * matrix.width()..rows.end * matrix.width()])
    }
}

pub(crate) fn check_finite(values: &[f32], row: Row) -> Result<()> {
    match values.iter().position(|value| !value.is_finite()) {
        Some(column) => bail!("it wrote {} at {row}, column {column}", values[column]),
        None => Ok(()),
    }
}

pub struct State {
    pub(crate) wasi: WasiCtx,
    pub(crate) wasi_resources: ResourceTable,
    pub(crate) memory: Quota,
    pub(crate) deadline: Deadline,
    pub(crate) log: Log,
    pub(crate) settings: Settings,
    /// `None` while the probe describes itself.
    pub(crate) model: Option<ModelView>,
    /// By option.
    pub(crate) recordings: BTreeMap<String, Arc<dyn Recording>>,
    pub(crate) outputs: OpenOutputs,
    pub(crate) subscriptions: Subscriptions,
    /// The probe's vectors, by handle.
    pub(crate) vectors: BTreeMap<u32, Vec<f64>>,
    pub(crate) vectors_made: u32,
    pub(crate) lent: Lent,
    pub(crate) rows: Vec<Row>,
    pub(crate) access: Access,
}

impl State {
    pub(crate) fn new(limits: Limits, settings: Settings, model: Option<ModelView>, outputs: Box<dyn Outputs>) -> Self {
        let log = Log::new(limits);
        Self {
            wasi: wasi::context(&log, &settings.stdin),
            wasi_resources: ResourceTable::new(),
            memory: Quota::memory(limits),
            deadline: Deadline::after(limits.time),
            log,
            settings,
            model,
            recordings: BTreeMap::new(),
            outputs: OpenOutputs::new(outputs, Quota::output(limits)),
            subscriptions: Subscriptions::default(),
            vectors: BTreeMap::new(),
            vectors_made: 0,
            lent: Lent::Nothing,
            rows: Vec::new(),
            access: Access::Read,
        }
    }

    pub(crate) fn model(&self) -> Result<&ModelView> {
        self.model.as_ref().context("there is no model before `configure`")
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        ensure!(self.access == Access::Write, "it wrote under a read subscription");
        Ok(())
    }

    /// The indices of `count` lent rows from `first`.
    pub(crate) fn row_range(&self, first: u32, count: usize) -> Result<std::ops::Range<usize>> {
        let (range, rows) = (first as usize..first as usize + count, self.rows.len());
        ensure!(range.end <= rows, "it named rows {range:?}, but there are only {rows}");
        Ok(range)
    }

    pub(crate) fn row_index(&self, row: u32) -> Result<usize> {
        Ok(self.row_range(row, 1)?.start)
    }

    /// The rows from `first` that a list of `values` fills.
    pub(crate) fn rows_filled(&self, first: u32, values: usize, width: usize) -> Result<std::ops::Range<usize>> {
        ensure!(values.is_multiple_of(width), "it wrote {values} values, which is no whole number of rows of {width}");
        self.row_range(first, values / width)
    }
}
