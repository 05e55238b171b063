//! From `--probe` and `--set` to loaded probes, and what users are shown about one.

use anyhow::{Context, Result, bail, ensure};
use kengine_engine::Access;
use kengine_host::{Limits, Probe, Runtime, Source, Value, built_in_names};
use serde::Serialize;
use serde_json::{Value as Json, json};

#[derive(Clone, Debug)]
pub struct ProbeRequests {
    /// Each `FILE`, `NAME` or `ALIAS=` either.
    pub probes: Vec<String>,
    /// Each `PROBE.KEY=VALUE`.
    pub options: Vec<String>,
    pub limits: Limits,
}

impl ProbeRequests {
    pub(crate) fn load(&self) -> Result<Vec<Probe>> {
        let mut probes: Vec<Probe> = Vec::new();
        if !self.probes.is_empty() {
            let runtime = Runtime::new(self.limits)?;
            for request in &self.probes {
                let probe = load_one(&runtime, request)?;
                let name = probe.name();
                ensure!(
                    probes.iter().all(|other| other.name() != name),
                    "two probes are named {name}: rename one with --probe ALIAS={request}"
                );
                probes.push(probe);
            }
        }
        for option in &self.options {
            set(&mut probes, option).with_context(|| format!("--set {option}"))?;
        }
        Ok(probes)
    }
}

fn load_one(runtime: &Runtime, request: &str) -> Result<Probe> {
    // A file's own name may hold an equals sign.
    let (alias, name) = match request.split_once('=') {
        Some((alias, name)) if !std::path::Path::new(request).is_file() => (Some(alias), name),
        _ => (None, request),
    };
    Source::find(name).and_then(|source| Probe::load(runtime, source, alias)).with_context(|| format!("probe {name}"))
}

/// Never a file, whatever lies in the working folder.
pub(crate) fn load_built_in(runtime: &Runtime, name: &str) -> Result<Probe> {
    Probe::load(runtime, Source::built_in(name).with_context(|| format!("{name} is not built in"))?, None)
}

fn set(probes: &mut [Probe], option: &str) -> Result<()> {
    let parts = option.split_once('=').and_then(|(path, value)| Some((path.split_once('.')?, value)));
    let ((name, key), value) = parts.context("expected PROBE.KEY=VALUE")?;
    if let Some(probe) = probes.iter_mut().find(|probe| probe.name() == name) {
        return probe.set(key, value);
    }
    let names: Vec<&str> = probes.iter().map(Probe::name).collect();
    if names.is_empty() {
        bail!("there is no probe {name}: add it with --probe");
    }
    bail!("there is no probe {name}; this run has {}", names.join(", "))
}

/// The probes' entries in `run.json`.
pub(crate) fn record(probes: &[Probe]) -> Result<Json> {
    let entry = |probe: &Probe| {
        Ok(json!({
            "name": probe.name(),
            "declared_name": probe.manifest().name,
            "version": probe.manifest().version,
            "file": probe.file,
            "sha256": probe.sha256,
            "writes": probe.manifest().writes(),
            "options": probe.options_json()?,
        }))
    };
    probes.iter().map(entry).collect()
}

#[derive(Debug, Serialize)]
pub struct Description {
    pub name: String,
    pub version: String,
    pub about: String,
    /// `None` for a built-in probe.
    pub file: Option<String>,
    pub sha256: String,
    pub row_local: bool,
    pub hooks: Vec<HookDescription>,
    pub options: Vec<OptionDescription>,
}

#[derive(Debug, Serialize)]
pub struct HookDescription {
    pub hook: &'static str,
    pub access: &'static str,
}

#[derive(Debug, Serialize)]
pub struct OptionDescription {
    pub name: String,
    pub kind: &'static str,
    pub help: String,
    pub default: Option<Json>,
    pub required: bool,
    pub choices: Vec<String>,
    pub per_item: bool,
}

impl From<Probe> for Description {
    fn from(probe: Probe) -> Self {
        let manifest = probe.manifest().clone();
        let hooks = manifest.hooks.iter().map(|(hook, &access)| HookDescription {
            hook: hook.name(),
            access: if access == Access::Write { "write" } else { "read" },
        });
        let options = manifest.options.into_iter().map(|option| OptionDescription {
            name: option.name,
            kind: option.kind.name(),
            help: option.help,
            default: option.fallback.as_ref().map(Value::to_json),
            required: option.required,
            choices: option.choices,
            per_item: option.per_pass,
        });
        Self {
            hooks: hooks.collect(),
            options: options.collect(),
            name: manifest.name,
            version: manifest.version,
            about: manifest.about,
            file: probe.file,
            sha256: probe.sha256,
            row_local: manifest.row_local,
        }
    }
}

pub fn list() -> Result<Vec<Description>> {
    let runtime = Runtime::new(Limits::DEFAULT)?;
    built_in_names().map(|name| load_built_in(&runtime, name).map(Description::from)).collect()
}

pub fn inspect(request: &str, limits: Limits) -> Result<Description> {
    load_one(&Runtime::new(limits)?, request).map(Description::from)
}
