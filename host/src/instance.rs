//! One running probe: every call into it, and what a failed call is reported as.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use kengine_base::{Classify, ErrorKind};
use kengine_engine::{Access, Row};
use wasmtime::component::{InstancePre, Resource};
use wasmtime::{Store, Trap, format_err};

use crate::bindings::hooks::{
    contribution_hook, lifecycle, logits_hook, pass_hook, routing_hook, scores_hook, stage_hook,
};
use crate::limits::Deadline;
use crate::probe::Settings;
use crate::runtime::TICK;
use crate::state::{Lent, State};
use crate::subscriptions::Place;
use crate::{Discard, Hook, Limits, Manifest, ModelView, Outputs, Pass, Probe};

/// An error message quotes at most this much of a probe's own text.
const QUOTED_CHARACTERS: usize = 600;

/// What a probe's exported function returns, unless it traps.
type Reply<T = ()> = wasmtime::Result<Result<T, String>>;

struct Exports {
    lifecycle: lifecycle::Guest,
    pass: Option<pass_hook::Guest>,
    scores: Option<scores_hook::Guest>,
    routing: Option<routing_hook::Guest>,
    contribution: Option<contribution_hook::Guest>,
    stage: Option<stage_hook::Guest>,
    logits: Option<logits_hook::Guest>,
}

impl Exports {
    /// Looks each hook up by itself, since the generated `instantiate` would demand them all.
    fn instantiate(component: &InstancePre<State>, store: &mut Store<State>) -> wasmtime::Result<Self> {
        let instance = component.instantiate(&mut *store)?;
        macro_rules! load {
            ($interface:ident) => {
                $interface::GuestIndices::new(component)
                    .ok()
                    .map(|found| found.load(&mut *store, &instance))
                    .transpose()?
            };
        }
        Ok(Self {
            lifecycle: load!(lifecycle).ok_or_else(|| format_err!("its lifecycle interface lacks a function"))?,
            pass: load!(pass_hook),
            scores: load!(scores_hook),
            routing: load!(routing_hook),
            contribution: load!(contribution_hook),
            stage: load!(stage_hook),
            logits: load!(logits_hook),
        })
    }

    fn has(&self, hook: Hook) -> bool {
        match hook {
            Hook::Pass => self.pass.is_some(),
            Hook::Scores => self.scores.is_some(),
            Hook::Routing => self.routing.is_some(),
            Hook::Contribution => self.contribution.is_some(),
            Hook::Stage => self.stage.is_some(),
            Hook::Logits => self.logits.is_some(),
        }
    }
}

/// A store, entered only through [`Sandbox::call`].
struct Sandbox {
    store: Store<State>,
    limits: Limits,
}

impl Sandbox {
    fn call<T>(&mut self, function: impl FnOnce(&mut Store<State>) -> Reply<T>) -> Result<T> {
        // The tick that is under way does not count.
        self.store.set_epoch_deadline(self.limits.time.div_duration_f64(TICK).ceil() as u32 as u64 + 1);
        self.store.data_mut().deadline = Deadline::after(self.limits.time);
        let reply = function(&mut self.store);
        let state = self.store.data_mut();
        let printed = state.log.take();
        let logged = printed.lines().try_for_each(|line| state.outputs.sink.log(line));
        match reply {
            Ok(Ok(value)) => logged.map(|()| value),
            Ok(Err(message)) => Err(anyhow!(message.chars().take(QUOTED_CHARACTERS).collect::<String>())),
            Err(error) => Err(self.explain(error, &printed)),
        }
        .classify(ErrorKind::Probe)
    }

    fn explain(&self, error: wasmtime::Error, printed: &str) -> anyhow::Error {
        match error.downcast_ref::<Trap>() {
            Some(Trap::Interrupt) => self.store.data().deadline.missed(),
            Some(Trap::StackOverflow) => anyhow!("it overflowed its stack"),
            // A panic's message is only in what the probe printed.
            Some(trap) => anyhow!("it crashed ({trap}) {}", last_words(printed)),
            None if error.is::<wasmtime_wasi::I32Exit>() => anyhow!("it called exit {}", last_words(printed)),
            None if format!("{error:#}").contains("handle index") => {
                anyhow!("it used a handle after the call that lent it, or after dropping it")
            }
            None if format!("{error:#}").contains("borrow handles still remain") => {
                anyhow!("it kept a handle past the call that lent it")
            }
            None => error.into(),
        }
    }
}

fn last_words(printed: &str) -> String {
    let lines: Vec<&str> =
        printed.lines().map(str::trim).filter(|line| !line.is_empty() && !line.contains("RUST_BACKTRACE")).collect();
    let text = lines[lines.len().saturating_sub(3)..].join(" ");
    if text.is_empty() {
        return "without a message".into();
    }
    format!("after printing: {}", text.chars().take(QUOTED_CHARACTERS).collect::<String>())
}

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
    fn new(component: &InstancePre<State>, limits: Limits, state: State) -> Result<Self> {
        let mut sandbox = Sandbox { store: Store::new(component.engine(), state), limits };
        sandbox.store.limiter(|state| &mut state.memory);
        let exports =
            sandbox.call(|store| Exports::instantiate(component, store).map(Ok)).context("cannot start it")?;
        Ok(Self { sandbox, exports, spent: Duration::ZERO })
    }

    pub fn describe(component: &InstancePre<State>, limits: Limits) -> Result<Manifest> {
        let state = State::new(limits, Settings::default(), None, Box::new(Discard));
        let Self { sandbox, exports, .. } = &mut Self::new(component, limits, state)?;
        let declared = sandbox.call(|store| exports.lifecycle.call_describe(store).map(Ok)).context("in describe")?;
        let manifest = Manifest::check(declared).context("its manifest is wrong")?;
        if let Some(hook) = manifest.hooks.keys().find(|&&hook| !exports.has(hook)) {
            bail!("its manifest names the {0} hook, but it does not export kengine:probe/{0}-hook", hook.name());
        }
        Ok(manifest)
    }

    pub fn start(probe: &Probe, model: &ModelView, outputs: Box<dyn Outputs>) -> Result<Self> {
        probe.settings.check_required(None)?;
        let mut state = State::new(probe.limits, probe.settings.clone(), Some(model.clone()), outputs);
        for (key, open) in &probe.settings.recordings {
            state.recordings.insert(key.clone(), open(&model.info).with_context(|| format!("{}.{key}", probe.name()))?);
        }
        let mut instance =
            Self::new(&probe.component, probe.limits, state).with_context(|| format!("probe {}", probe.name()))?;
        let Self { sandbox, exports, .. } = &mut instance;
        sandbox
            .call(|store| exports.lifecycle.call_configure(store, borrow()))
            .with_context(|| format!("probe {}", probe.name()))?;
        let state = sandbox.store.data_mut();
        if state.subscriptions.is_empty() {
            state.outputs.sink.log("it subscribed to nothing, so none of its hooks will be called")?;
        }
        Ok(instance)
    }

    fn state(&self) -> &State {
        self.sandbox.store.data()
    }

    fn name(&self) -> &str {
        &self.state().settings.name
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
