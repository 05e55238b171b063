//! One running probe, and the calls to its hooks.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kengine_engine::{Access, Row};
use wasmtime::component::Resource;
use wasmtime::format_err;

use crate::sandbox::{Exports, Sandbox};
use crate::state::{Lent, State};
use crate::subscriptions::{Place, Subscriptions};
use crate::{ModelView, Outputs, Pass, Probe};

/// The handle of whatever is lent.
fn borrow<T: 'static>() -> Resource<T> {
    Resource::new_borrow(0)
}

fn exported<T>(hook: &Option<T>) -> wasmtime::Result<&T> {
    hook.as_ref().ok_or_else(|| format_err!("it does not export the hook"))
}

pub(crate) struct Instance {
    sandbox: Sandbox,
    exports: Exports,
    pub spent: Duration,
}

impl Instance {
    pub fn start(probe: &Probe, model: &ModelView, outputs: Box<dyn Outputs>) -> Result<Self> {
        probe.settings.check_required(None)?;
        let mut state = State::new(probe.limits, probe.settings.clone(), Some(model.clone()), outputs);
        for (key, open) in &probe.settings.recordings {
            state.recordings.insert(key.clone(), open(&model.info).with_context(|| format!("{}.{key}", probe.name()))?);
        }
        let (mut sandbox, exports) =
            Sandbox::start(&probe.component, probe.limits, state).with_context(|| format!("probe {}", probe.name()))?;

        sandbox
            .call(|store| exports.lifecycle.call_configure(store, borrow()))
            .with_context(|| format!("probe {}", probe.name()))?;
        let state = sandbox.store.data_mut();
        if state.subscriptions.is_empty() {
            state.outputs.sink.log("it subscribed to nothing, so none of its hooks will be called")?;
        }
        Ok(Self { sandbox, exports, spent: Duration::ZERO })
    }

    fn state(&self) -> &State {
        self.sandbox.store.data()
    }

    pub fn name(&self) -> &str {
        &self.state().settings.name
    }

    pub fn subscriptions(&self) -> &Subscriptions {
        &self.state().subscriptions
    }

    pub fn access(&self, place: Place) -> Option<Access> {
        self.state().subscriptions.access(place)
    }

    pub fn pass(&mut self, pass: &Pass, begins: bool) -> Result<()> {
        self.state().settings.check_required(Some(pass))?;
        if self.access(Place::Passes).is_none() {
            return Ok(());
        }
        let hook = exported(&self.exports.pass)?;
        self.sandbox.store.data_mut().lent = Lent::Pass(pass.clone());
        (self.sandbox)
            .call(
                |store| {
                    if begins { hook.call_begin_pass(store, borrow()) } else { hook.call_end_pass(store, borrow()) }
                },
            )
            .with_context(|| format!("probe {}, in the pass hook, item {}", self.name(), pass.item))
    }

    /// Calls the hook for `place` if the probe subscribed to it. `lent` comes back even after an error.
    pub fn lend(&mut self, place: Place, rows: &[Row], lent: &mut Lent) -> Result<()> {
        let Some(access) = self.access(place) else { return Ok(()) };
        let state = self.sandbox.store.data_mut();
        (state.lent, state.access) = (std::mem::take(lent), access);
        rows.clone_into(&mut state.rows);
        let (exports, start) = (&self.exports, Instant::now());
        let outcome = self.sandbox.call(|store| match place {
            Place::Scores { layer } => {
                exported(&exports.scores)?.call_on_scores(store, layer as u32, borrow(), borrow())
            }
            Place::Routing { layer } => exported(&exports.routing)?.call_on_routing(store, layer as u32, borrow()),
            Place::Contribution { layer, expert: Some(expert) } => {
                exported(&exports.contribution)?.call_on_contribution(store, layer as u32, expert as u32, borrow())
            }
            Place::Stage { stage, layer } => {
                exported(&exports.stage)?.call_on_stage(store, stage.name(), layer.map(|layer| layer as u32), borrow())
            }
            Place::Gradient { gradient, layer } => exported(&exports.stage)?.call_on_stage(
                store,
                &gradient.to_string(),
                layer.map(|layer| layer as u32),
                borrow(),
            ),
            Place::Logits => exported(&exports.logits)?.call_on_logits(store, borrow()),
            Place::Passes | Place::Contribution { .. } => Err(format_err!("no rows are lent there")),
        });
        self.spent += start.elapsed();
        *lent = std::mem::take(&mut self.sandbox.store.data_mut().lent);
        outcome.with_context(|| format!("probe {}, in {}, {}", self.name(), place.describe(), span(rows)))
    }

    pub fn finish(&mut self) -> Result<()> {
        (self.sandbox.call(|store| self.exports.lifecycle.call_finish(store)))
            .and_then(|()| self.sandbox.store.data_mut().outputs.close())
            .with_context(|| format!("probe {}, in finish", self.name()))
    }
}

/// A probe that failed cannot be entered again, but what it wrote must stay readable.
impl Drop for Instance {
    fn drop(&mut self) {
        // Either `finish` has closed everything, or another error is on its way to the user.
        let _ = self.sandbox.store.data_mut().outputs.close();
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
