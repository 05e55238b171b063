//! From `--probe` and `--set` to loaded probes, and what users are shown about one.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kengine_engine::Access;
use kengine_host::{Limits, OptionKind, Probe, Runtime, Source, Value, built_in_names};
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::recording;

#[derive(Clone, Debug)]
pub struct ProbeRequests {
    /// Each `FILE`, `NAME` or `ALIAS=` either.
    pub probes: Vec<String>,
    /// Each `PROBE.KEY=VALUE`.
    pub options: Vec<String>,
    pub limits: Limits,
}

/// A built-in probe that a job starts by itself.
pub(crate) struct OwnProbe {
    pub name: &'static str,
    pub options: Vec<(&'static str, String)>,
}

impl OwnProbe {
    pub fn load(&self, runtime: &Runtime) -> Result<Probe> {
        let mut probe = load_built_in(runtime, self.name)?;
        self.options.iter().try_for_each(|(key, value)| probe.set(key, value))?;
        Ok(probe)
    }
}

impl ProbeRequests {
    /// The job's `own` built-in probes go last, even if the user names them too.
    pub(crate) fn load(&self, own: &[OwnProbe]) -> Result<Vec<Probe>> {
        let mut probes: Vec<Probe> = Vec::new();
        if !self.probes.is_empty() || !own.is_empty() {
            let runtime = Runtime::new(self.limits)?;
            for request in &self.probes {
                let probe = load_one(&runtime, request)?;
                let name = probe.name();
                if own.iter().any(|own| own.name == name) {
                    ensure!(
                        probe.file.is_none() && probe.manifest().name == name,
                        "this job has a probe {name} of its own: rename yours with --probe ALIAS=FILE"
                    );
                    continue;
                }
                ensure!(
                    probes.iter().all(|other| other.name() != name),
                    "two probes are named {name}: rename one with --probe ALIAS={request}"
                );
                probes.push(probe);
            }
            own.iter().try_for_each(|own| own.load(&runtime).map(|probe| probes.push(probe)))?;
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
        Some((alias, name)) if !Path::new(request).is_file() => (Some(alias), name),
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
        probe.set(key, value)?;
        if probe.manifest().options.iter().any(|option| option.name == key && option.kind == OptionKind::Recording) {
            probe.attach(key, recording::opener(Path::new(value))?);
        }
        return Ok(());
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
