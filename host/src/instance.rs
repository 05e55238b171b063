//! One running probe, and the calls to its hooks.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kengine_base::{Classify, ErrorKind};
use kengine_engine::{Access, Row};

use crate::call::Call;
use crate::in_process::{InProcess, SharedState};
use crate::limits::Deadline;
use crate::probe::Code;
use crate::sandbox::{Exports, Sandbox};
use crate::state::{Lent, State};
use crate::subscriptions::{Place, Subscriptions};
use crate::{Limits, ModelView, Outputs, Pass, Probe};

enum Guest {
    Sandboxed(Sandbox, Box<Exports>),
    InProcess(Arc<dyn InProcess>, SharedState),
}

impl Guest {
    fn with_state<T>(&mut self, work: impl FnOnce(&mut State) -> T) -> T {
        match self {
            Self::Sandboxed(sandbox, _) => work(sandbox.store.data_mut()),
            Self::InProcess(_, state) => work(&mut state.lock()),
        }
    }

    fn call(&mut self, call: &Call) -> Result<()> {
        match self {
            Self::Sandboxed(sandbox, exports) => sandbox.call(|store| exports.call(store, call)),
            Self::InProcess(code, state) => {
                state.lock().deadline = Deadline::after(Limits::LIFTED.time);
                code.call(call, state).classify(ErrorKind::Probe)
            }
        }
    }
}

pub(crate) struct Instance {
    pub name: String,
    pub subscriptions: Subscriptions,
    pub spent: Duration,
    guest: Guest,
}

impl Instance {
    pub fn start(probe: &Probe, model: &ModelView, outputs: Box<dyn Outputs>) -> Result<Self> {
        probe.settings.check_required(None)?;
        let mut state = State::new(probe.limits, probe.settings.clone(), Some(model.clone()), outputs);
        for (key, open) in &probe.settings.recordings {
            state.recordings.insert(key.clone(), open(&model.info).with_context(|| format!("{}.{key}", probe.name()))?);
        }
        let named = || format!("probe {}", probe.name());
        let guest = match &probe.code {
            Code::Component(component) => {
                let (sandbox, exports) = Sandbox::start(component, probe.limits, state).with_context(named)?;
                Guest::Sandboxed(sandbox, Box::new(exports))
            }
            Code::InProcess(code) => Guest::InProcess(code.clone(), SharedState::new(state)),
        };
        let mut instance =
            Self { name: probe.name().into(), subscriptions: Subscriptions::default(), spent: Duration::ZERO, guest };
        instance.guest.call(&Call::Configure).with_context(named)?;
        instance.subscriptions = instance.guest.with_state(|state| std::mem::take(&mut state.subscriptions));
        if instance.subscriptions.is_empty() {
            let warning = "it subscribed to nothing, so none of its hooks will be called";
            instance.guest.with_state(|state| state.outputs.sink.log(warning))?;
        }
        Ok(instance)
    }

    pub fn pass(&mut self, pass: &Pass, call: &Call) -> Result<()> {
        self.guest.with_state(|state| state.settings.check_required(Some(pass)))?;
        if self.subscriptions.access(Place::Passes).is_none() {
            return Ok(());
        }
        self.guest.with_state(|state| (state.lent, state.access) = (Lent::Pass(pass.clone()), Access::Read));
        self.guest.call(call).with_context(|| format!("probe {}, in the pass hook, item {}", self.name, pass.item))
    }

    /// Calls the hook for `place` if the probe subscribed to it. `lent` comes back even after an error.
    pub fn lend(&mut self, place: Place, rows: &[Row], lent: &mut Lent) -> Result<()> {
        let Some(access) = self.subscriptions.access(place) else { return Ok(()) };
        let (call, start) = (place.call().context("no rows are lent there")?, Instant::now());
        self.guest.with_state(|state| {
            (state.lent, state.access) = (std::mem::take(lent), access);
            rows.clone_into(&mut state.rows);
        });
        let outcome = self.guest.call(&call);
        *lent = self.guest.with_state(|state| std::mem::take(&mut state.lent));
        self.spent += start.elapsed();
        outcome.with_context(|| format!("probe {}, in {}, {}", self.name, place.describe(), span(rows)))
    }

    pub fn finish(&mut self) -> Result<()> {
        (self.guest.call(&Call::Finish))
            .and_then(|()| self.guest.with_state(|state| state.outputs.close()))
            .with_context(|| format!("probe {}, in finish", self.name))
    }
}

/// A probe that failed cannot be entered again, but what it wrote must stay readable.
impl Drop for Instance {
    fn drop(&mut self) {
        // Either `finish` has closed everything, or another error is on its way to the user.
        let _ = self.guest.with_state(|state| state.outputs.close());
    }
}

fn span(rows: &[Row]) -> String {
    match rows {
        [first, .., last] if first.pass == last.pass => format!("{first} to {}", last.position),
        [first, .., last] => format!("{first} to {last}"),
        [only] => only.to_string(),
        [] => "no rows".into(),
    }
}
