//! What outlives a job: the loaded model, the probe runtime, and the means to watch and to stop the work.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use kengine_base::setting::MODEL;
use kengine_base::{CancelToken, Reporter};
use kengine_corpus::Encoder;
use kengine_host::in_process::InProcess;
use kengine_host::{Limits, Runtime};
use kengine_store::plan::ModelPlan;
use kengine_store::{Guard, ModelRecord};

use crate::model::LoadedModel;

/// Every job takes a session. The model is loaded when the first job has passed its quick checks, so that a mistyped
/// name costs no download, and it stays for the next job that asks for it. A job that fails leaves the session usable.
#[derive(Clone)]
pub struct Session {
    pub(crate) reporter: Arc<dyn Reporter>,
    cancel: CancelToken,
    held: Arc<Mutex<Held>>,
    /// The probes that run in this process, by the name that a plan calls them. The command line has none.
    pub(crate) in_process: BTreeMap<String, Arc<dyn InProcess>>,
}

#[derive(Default)]
struct Held {
    model: Option<LoadedModel>,
    runtime: Option<Runtime>,
}

impl Session {
    pub fn new(reporter: Arc<dyn Reporter>, cancel: CancelToken) -> Self {
        Self { reporter, cancel, held: Arc::default(), in_process: BTreeMap::new() }
    }

    /// Returns a session that shares everything with this one except its reporter.
    pub fn with_reporter(&self, reporter: Arc<dyn Reporter>) -> Self {
        Self { reporter, ..self.clone() }
    }

    /// Returns a session that shares everything with this one, and whose plans may name these probes.
    pub fn with_in_process(&self, in_process: BTreeMap<String, Arc<dyn InProcess>>) -> Self {
        Self { in_process, ..self.clone() }
    }

    pub fn reporter(&self) -> &dyn Reporter {
        self.reporter.as_ref()
    }

    pub fn cancel_token(&self) -> &CancelToken {
        &self.cancel
    }

    fn held(&self) -> MutexGuard<'_, Held> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the session's one probe runtime, set up for probes with these limits.
    pub fn runtime(&self, limits: Limits) -> Result<Runtime> {
        let mut held = self.held();
        let runtime = held.runtime.take().map_or_else(|| Runtime::new(limits), Ok)?;
        Ok(held.runtime.insert(runtime).with_limits(limits))
    }

    /// Returns the session's model if `plan` names the same one on the same device. Otherwise the plan's model takes
    /// its place.
    pub fn load(&self, plan: &ModelPlan) -> Result<LoadedModel> {
        Ok(self.load_after(plan, |_| Ok(()))?.0)
    }

    /// Loads a model as [`Self::load`] does. `prepare` reads the job's input first, so that a fault in it costs no
    /// download of the weights.
    pub(crate) fn load_after<T>(
        &self,
        plan: &ModelPlan,
        prepare: impl FnOnce(&Encoder) -> Result<T>,
    ) -> Result<(LoadedModel, T)> {
        plan.check()?;
        let mut held = self.held();
        if let Some(model) = held.model.as_ref().and_then(|model| model.serving(plan)) {
            return prepare(&model.encoder()).map(|prepared| (model, prepared));
        }
        // The old model is dropped first, since a device may not have room for both.
        held.model = None;
        let (model, prepared) = LoadedModel::open(plan, self.reporter(), &self.cancel, prepare)?;
        Ok((held.model.insert(model).clone(), prepared))
    }

    /// Loads the very model that an earlier run recorded, with the settings of `plan`. `name` says where it is now.
    pub(crate) fn load_recorded(
        &self,
        recorded: Option<&ModelRecord>,
        plan: &ModelPlan,
        name: Option<&str>,
    ) -> Result<LoadedModel> {
        let recorded = recorded.cloned().unwrap_or_default();
        let name = name.map(str::to_owned).or(recorded.locator()).context("the run records no model")?;
        let model = self.load(&ModelPlan { name, ..plan.clone() });
        let model = model.with_context(|| format!("the run's model ({MODEL} says where it is now)"))?;
        let name = &model.plan.name;
        ensure!(
            recorded.is_same_model(&model.record()),
            "{name} is not the model that ran: its config or its weights differ"
        );
        Ok(model)
    }

    /// Loads a job's model, and has `guard` protect its files.
    pub(crate) fn load_guarded(&self, plan: &ModelPlan, guard: &Guard) -> Result<LoadedModel> {
        let model = self.load(plan)?;
        model.protect(guard).map(|()| model)
    }
}
