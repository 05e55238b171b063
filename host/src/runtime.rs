//! The wasmtime engine that all probes of a process share.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use wasmtime::component::{Component, HasSelf, InstancePre, Linker};
use wasmtime::{Config, Engine};

use crate::bindings::{Full, WIT_VERSION};
use crate::state::State;
use crate::{Limits, api, component_cache};

/// How often running probes are checked against their time limit.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// Well below the stack of any thread that calls a probe: an overflow must trap, not abort.
const WASM_STACK_BYTES: usize = 1 << 20;
const PACKAGE: &str = "kengine:probe/";

#[derive(Clone)]
pub struct Runtime {
    linker: Arc<Linker<State>>,
    pub(crate) limits: Limits,
}

impl Runtime {
    pub fn new(limits: Limits) -> Result<Self> {
        let mut config = Config::new();
        config
            .epoch_interruption(true)
            .max_wasm_stack(WASM_STACK_BYTES)
            .wasm_backtrace_max_frames(None)
            // A probe computes the same bits on every machine.
            .cranelift_nan_canonicalization(true)
            .relaxed_simd_deterministic(true);
        let engine = Engine::new(&config)?;

        let weak = engine.weak();
        std::thread::Builder::new().name("probe-clock".into()).spawn(move || {
            while weak.upgrade().map(|engine| engine.increment_epoch()).is_some() {
                std::thread::sleep(TICK);
            }
        })?;

        let mut linker = Linker::new(&engine);
        api::wasi::link(&mut linker)?;
        Full::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
        Ok(Self { linker: Arc::new(linker), limits })
    }

    /// The same runtime, for probes that have other limits.
    pub fn with_limits(&self, limits: Limits) -> Self {
        Self { linker: self.linker.clone(), limits }
    }

    pub(crate) fn compile(&self, wasm: &[u8], sha256: &str) -> Result<InstancePre<State>> {
        match wasm {
            [0, b'a', b's', b'm', _, _, 1, 0, ..] => {}
            [0, b'a', b's', b'm', ..] => bail!("it is a core WASM module, not a component: build it for wasm32-wasip2"),
            _ => bail!("it is not a WASM component"),
        }
        let component = component_cache::compile(self.linker.engine(), wasm, sha256)
            .map_err(|error| anyhow!("it is not a valid WASM component: {error:#}"))?;
        check_interfaces(&component)?;
        self.linker
            .instantiate_pre(&component)
            .map_err(|error| anyhow!("it needs what kengine does not offer: {error:#}"))
    }
}

/// wasmtime's own messages about versions are cryptic.
fn check_interfaces(component: &Component) -> Result<()> {
    let (engine, kind) = (component.engine(), component.component_type());
    for (name, _) in kind.imports(engine).chain(kind.exports(engine)) {
        let Some((_, version)) = name.strip_prefix(PACKAGE).and_then(|name| name.split_once('@')) else { continue };
        let [major, minor, patch] = WIT_VERSION;
        let wanted_patch =
            version.strip_prefix(&format!("{major}.{minor}.")).and_then(|patch| patch.parse::<u32>().ok());
        ensure!(
            wanted_patch.is_some_and(|wanted| wanted <= patch),
            "it is built for version {version} of the probe interface, but this kengine has {major}.{minor}.{patch}"
        );
    }
    let lifecycle = format!("{PACKAGE}lifecycle");
    let is_probe = kind.exports(engine).any(|(name, _)| name.split('@').next() == Some(&lifecycle));
    ensure!(is_probe, "it is a component but no kengine probe: it does not export {lifecycle}");
    Ok(())
}
