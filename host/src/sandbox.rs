//! A probe's store and exports: the one way into it, and what a failed call is reported as.

use anyhow::{Context, Result, anyhow, bail};
use kengine_base::{Classify, ErrorKind};
use wasmtime::component::{InstancePre, Resource};
use wasmtime::{Store, Trap, format_err};

use crate::bindings::hooks::{
    contribution_hook, lifecycle, logits_hook, pass_hook, routing_hook, scores_hook, stage_hook,
};
use crate::call::Call;
use crate::limits::Deadline;
use crate::runtime::TICK;
use crate::settings::Settings;
use crate::state::State;
use crate::{Discard, Hook, Limits, Manifest};

/// An error message quotes at most this much of a probe's own text.
const QUOTED_CHARACTERS: usize = 600;

/// What a probe's exported function returns, unless it traps.
type Reply<T = ()> = wasmtime::Result<Result<T, String>>;

/// The handle of whatever is lent.
fn borrow<T: 'static>() -> Resource<T> {
    Resource::new_borrow(0)
}

fn exported<T>(hook: &Option<T>) -> wasmtime::Result<&T> {
    hook.as_ref().ok_or_else(|| format_err!("it does not export the hook"))
}

pub(crate) struct Exports {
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

    pub fn call(&self, store: &mut Store<State>, call: &Call) -> Reply {
        match *call {
            Call::Configure => self.lifecycle.call_configure(store, borrow()),
            Call::BeginPass => exported(&self.pass)?.call_begin_pass(store, borrow()),
            Call::EndPass => exported(&self.pass)?.call_end_pass(store, borrow()),
            Call::Scores { layer } => exported(&self.scores)?.call_on_scores(store, layer, borrow(), borrow()),
            Call::Routing { layer } => exported(&self.routing)?.call_on_routing(store, layer, borrow()),
            Call::Contribution { layer, expert } => {
                exported(&self.contribution)?.call_on_contribution(store, layer, expert, borrow())
            }
            Call::Stage { ref stage, layer } => exported(&self.stage)?.call_on_stage(store, stage, layer, borrow()),
            Call::Logits => exported(&self.logits)?.call_on_logits(store, borrow()),
            Call::Finish => self.lifecycle.call_finish(store),
        }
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
pub(crate) struct Sandbox {
    pub store: Store<State>,
    limits: Limits,
}

impl Sandbox {
    pub fn start(component: &InstancePre<State>, limits: Limits, state: State) -> Result<(Self, Exports)> {
        let mut sandbox = Self { store: Store::new(component.engine(), state), limits };
        sandbox.store.limiter(|state| &mut state.memory);
        let exports =
            sandbox.call(|store| Exports::instantiate(component, store).map(Ok)).context("cannot start it")?;
        Ok((sandbox, exports))
    }

    pub fn call<T>(&mut self, function: impl FnOnce(&mut Store<State>) -> Reply<T>) -> Result<T> {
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
            // An interpreter that cannot load its script says why in one line.
            None if error.is::<wasmtime_wasi::I32Exit>() && !self.store.data().settings.stdin.is_empty() => {
                anyhow!(
                    printed
                        .lines()
                        .last()
                        .unwrap_or("it called exit")
                        .chars()
                        .take(QUOTED_CHARACTERS)
                        .collect::<String>()
                )
            }
            None if error.is::<wasmtime_wasi::I32Exit>() => anyhow!("it called exit {}", last_words(printed)),
            None if format!("{error:#}").contains("handle index") => {
                anyhow!("it used a handle after the call that lent it, or after dropping it")
            }
            None if format!("{error:#}").contains("borrow handles still remain") => {
                anyhow!("it kept a handle past the call that lent it")
            }
            None if format!("{error:#}").contains("fuel") => {
                anyhow!("it passed more than 128 MiB to the engine in one call: split the rows over several")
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

/// Asks a throwaway instance of the probe for its manifest.
pub(crate) fn describe(component: &InstancePre<State>, limits: Limits, settings: Settings) -> Result<Manifest> {
    let is_script = !settings.stdin.is_empty();
    let state = State::new(limits, settings, None, Box::new(Discard));
    let (mut sandbox, exports) = Sandbox::start(component, limits, state)?;
    let declared = sandbox.call(|store| exports.lifecycle.call_describe(store).map(Ok));
    let declared = if is_script { declared } else { declared.context("in describe") }?;
    let manifest = Manifest::check(declared).context("its manifest is wrong")?;
    if let Some(hook) = manifest.hooks.keys().find(|&&hook| !exports.has(hook)) {
        bail!("its manifest names the {0} hook, but it does not export kengine:probe/{0}-hook", hook.name());
    }
    Ok(manifest)
}
