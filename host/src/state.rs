//! The host's side of one probe instance: what its calls to the host can reach.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kengine_engine::{Access, Matrix, Routing, Row, Scores};
use wasmtime::component::ResourceTable;
use wasmtime_wasi::WasiCtx;

use crate::limits::{Deadline, Quota};
use crate::log::Log;
use crate::open_outputs::OpenOutputs;
use crate::settings::Settings;
use crate::subscriptions::Subscriptions;
use crate::{Limits, ModelView, Outputs, Pass, Recording, wasi};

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

pub(crate) struct State {
    pub wasi: WasiCtx,
    pub wasi_resources: ResourceTable,
    pub memory: Quota,
    pub deadline: Deadline,
    pub log: Log,
    pub settings: Settings,
    /// `None` while the probe describes itself.
    pub model: Option<ModelView>,
    /// By option.
    pub recordings: BTreeMap<String, Arc<dyn Recording>>,
    pub outputs: OpenOutputs,
    pub subscriptions: Subscriptions,
    pub lent: Lent,
    pub rows: Vec<Row>,
    pub access: Access,
}

impl State {
    pub fn new(limits: Limits, settings: Settings, model: Option<ModelView>, outputs: Box<dyn Outputs>) -> Self {
        let log = Log::new(limits);
        Self {
            wasi: wasi::context(&log),
            wasi_resources: ResourceTable::new(),
            memory: Quota::memory(limits),
            deadline: Deadline::after(limits.time),
            log,
            settings,
            model,
            recordings: BTreeMap::new(),
            outputs: OpenOutputs::new(outputs, Quota::output(limits)),
            subscriptions: Subscriptions::default(),
            lent: Lent::Nothing,
            rows: Vec::new(),
            access: Access::Read,
        }
    }

    pub fn model(&self) -> Result<&ModelView> {
        self.model.as_ref().context("there is no model before `configure`")
    }

    pub fn check_writable(&self) -> Result<()> {
        ensure!(self.access == Access::Write, "it wrote under a read subscription");
        Ok(())
    }

    /// The indices of `count` lent rows from `first`.
    pub fn row_range(&self, first: u32, count: usize) -> Result<std::ops::Range<usize>> {
        let (range, rows) = (first as usize..first as usize + count, self.rows.len());
        ensure!(range.end <= rows, "it named rows {range:?}, but there are only {rows}");
        Ok(range)
    }

    pub fn row_index(&self, row: u32) -> Result<usize> {
        Ok(self.row_range(row, 1)?.start)
    }

    /// The rows from `first` that a list of `values` fills.
    pub fn rows_filled(&self, first: u32, values: usize, width: usize) -> Result<std::ops::Range<usize>> {
        ensure!(values.is_multiple_of(width), "it wrote {values} values, which is no whole number of rows of {width}");
        self.row_range(first, values / width)
    }
}
