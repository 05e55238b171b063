//! From `--probe` and `--set` to loaded probes, and all that is done with probes outside a run.

mod build;
mod bundle;
mod c_build;
pub mod check;
mod description;
mod find;
mod pack;
mod registry;
mod scaffold;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kengine_host::{Limits, OptionKind, Probe, Runtime, Source, read_limited};
use serde_json::{Value as Json, json};

pub use build::build;
pub(crate) use bundle::sha256;
pub use description::{BundleDescription, Description, HookDescription, Inspected, OptionDescription, inspect, list};
pub(crate) use find::{Found, Preset};
pub use pack::{Packed, pack};
pub use registry::{Transfer, pull, push};
pub use scaffold::{Language, scaffold};

use crate::{Reporter, recording, rerun};

pub(crate) const MAX_FILE_MIB: u64 = 1024;

#[derive(Clone, Debug)]
pub struct ProbeRequests {
    /// Each a file, a built-in name or `oci://REF`, and perhaps `ALIAS=` before it.
    pub probes: Vec<String>,
    /// Each `PROBE.KEY=VALUE`.
    pub options: Vec<String>,
    /// A run folder whose probes come first, with the options that they had.
    pub kept_in: Option<PathBuf>,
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
    pub(crate) fn load(&self, own: &[OwnProbe], reporter: &dyn Reporter) -> Result<Vec<Probe>> {
        let (mut probes, mut presets) = (Vec::<Probe>::new(), Vec::new());
        if !self.probes.is_empty() || !own.is_empty() || self.kept_in.is_some() {
            let runtime = Runtime::new(self.limits)?;
            let mut all =
                self.kept_in.as_deref().map_or(Ok(Vec::new()), |folder| rerun::kept_probes(folder, &runtime))?;
            for request in &self.probes {
                all.extend(find::find(&runtime, request, reporter)?.0);
            }
            for Found { probe, presets: own_presets } in all {
                let (name, file) = (probe.name().to_owned(), probe.file.as_deref().unwrap_or(&probe.manifest().name));
                let rename = format!("rename one with --probe ALIAS={file}");
                ensure!(probes.iter().all(|other| other.name() != name), "two probes are named {name}: {rename}");
                if own.iter().all(|own| own.name != name) {
                    probes.push(probe);
                } else {
                    let is_own = probe.file.is_none() && probe.manifest().name == name;
                    ensure!(is_own, "this job has a probe {name} of its own: {rename}");
                }
                presets.push((name, own_presets));
            }
            own.iter().try_for_each(|own| own.load(&runtime).map(|probe| probes.push(probe)))?;
        }
        for option in &self.options {
            set(&mut probes, option).with_context(|| format!("--set {option}"))?;
        }
        for (name, presets) in presets {
            find::preset(named(&mut probes, &name)?, presets)?;
        }
        Ok(probes)
    }
}

/// Never a file, whatever lies in the working folder.
pub(crate) fn load_built_in(runtime: &Runtime, name: &str) -> Result<Probe> {
    Probe::load(runtime, Source::built_in(name).with_context(|| format!("{name} is not built in"))?, None)
}

fn named<'a>(probes: &'a mut [Probe], name: &str) -> Result<&'a mut Probe> {
    let names: Vec<&str> = probes.iter().map(Probe::name).collect();
    match names.iter().position(|own| *own == name) {
        Some(index) => Ok(&mut probes[index]),
        None if names.is_empty() => bail!("there is no probe {name}: add it with --probe"),
        None => bail!("there is no probe {name}; this run has {}", names.join(", ")),
    }
}

fn set(probes: &mut [Probe], option: &str) -> Result<()> {
    let parts = option.split_once('=').and_then(|(path, value)| Some((path.split_once('.')?, value)));
    let ((name, key), value) = parts.context("expected PROBE.KEY=VALUE")?;
    let (probe, path) = (named(probes, name)?, Path::new(value));
    match probe.manifest().option(key)?.kind {
        OptionKind::File => probe.set_file(key, path, read_limited(path, MAX_FILE_MIB)?),
        OptionKind::Recording => probe.set_recording(key, path, path, recording::opener(path)?),
        _ => probe.set(key, value),
    }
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
