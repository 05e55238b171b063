//! Loads the probes that a plan names, and sets their options.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kengine_base::setting::{PROBE, SET};
use kengine_host::{Limits, OptionKind, Probe, Runtime, read_limited};
use kengine_probe_kit::{Found, apply_presets, find, split_alias};
use kengine_store::plan::ProbePlan;
use kengine_store::{Guard, ProbeRecord};
use serde::Serialize;

use crate::Session;
use crate::kept::{MAX_FILE_MIB, kept_probes};

/// A built-in probe that a job starts by itself.
pub(crate) struct OwnProbe {
    pub name: &'static str,
    pub options: Vec<(&'static str, String)>,
}

impl OwnProbe {
    /// Loads the probe without the user's limits, since its work grows with the job's batches.
    pub fn load(&self, session: &Session) -> Result<Probe> {
        self.load_in(&session.runtime(Limits::LIFTED)?)
    }

    fn load_in(&self, runtime: &Runtime) -> Result<Probe> {
        let mut probe = Probe::built_in(runtime, self.name)?;
        self.options.iter().try_for_each(|(key, value)| probe.set(key, value))?;
        Ok(probe)
    }
}

/// Loads the user's probes and sets their options. The job's `own` probes go last, even if the user names them too.
pub(crate) fn load(session: &Session, guard: &Guard, plan: &ProbePlan, own: &[OwnProbe]) -> Result<Vec<Probe>> {
    let (mut probes, mut presets) = (Vec::<Probe>::new(), Vec::new());
    if !plan.probes.is_empty() || !own.is_empty() || plan.kept_in.is_some() {
        let (runtime, mut all) = (session.runtime(plan.limits)?, Vec::new());
        if let Some(folder) = &plan.kept_in {
            guard.reads_run("earlier run", folder)?;
            all = kept_probes(folder, &runtime)?;
        }
        for request in &plan.probes {
            if let Some(code) = session.in_process.get(request) {
                all.push(Found { probe: Probe::in_process(code.clone(), request)?, presets: Vec::new() });
                continue;
            }
            probe_path(request).map_or(Ok(()), |path| guard.reads("probe", path))?;
            all.extend(find(&runtime, request, session.reporter())?);
        }
        for Found { probe, presets: own_presets } in all {
            let (name, file) = (probe.name().to_owned(), probe.file.as_deref().unwrap_or(&probe.manifest().name));
            let rename = if probe.is_in_process() {
                "set another `name` on one".into()
            } else {
                format!("rename one with {PROBE} ALIAS={file}")
            };
            ensure!(probes.iter().all(|other| other.name() != name), "two probes are named {name}: {rename}");
            if own.iter().all(|own| own.name != name) {
                probes.push(probe);
            } else {
                let is_own = probe.file.is_none() && probe.manifest().name == name;
                ensure!(is_own, "this job has a probe {name} of its own: {rename}");
            }
            presets.push((name, own_presets));
        }
        own.iter().try_for_each(|own| own.load_in(&runtime).map(|probe| probes.push(probe)))?;
    }
    for option in &plan.options {
        set(&mut probes, option, guard).with_context(|| format!("{SET} {option}"))?;
    }
    for (name, presets) in presets {
        apply_presets(named(&mut probes, &name)?, presets, kengine_recording::opener)?;
    }
    Ok(probes)
}

fn probe_path(request: &str) -> Option<&Path> {
    Some(Path::new(split_alias(request).1)).filter(|path| path.exists() && !path.is_dir())
}

fn named<'a>(probes: &'a mut [Probe], name: &str) -> Result<&'a mut Probe> {
    let names: Vec<&str> = probes.iter().map(Probe::name).collect();
    match names.iter().position(|own| *own == name) {
        Some(index) => Ok(&mut probes[index]),
        None if names.is_empty() => bail!("there is no probe {name}: add it with {PROBE}"),
        None => bail!("there is no probe {name}; this run has {}", names.join(", ")),
    }
}

/// Splits `PROBE.KEY=VALUE` into its parts.
fn split_option(option: &str) -> Result<(&str, &str, &str)> {
    let parts = option.split_once('=').and_then(|(path, value)| Some((path.split_once('.')?, value)));
    parts.map(|((name, key), value)| (name, key, value)).context("expected PROBE.KEY=VALUE")
}

fn set(probes: &mut [Probe], option: &str, guard: &Guard) -> Result<()> {
    let (name, key, value) = split_option(option)?;
    let (probe, path) = (named(probes, name)?, Path::new(value));
    match probe.manifest().option(key)?.kind {
        OptionKind::File => {
            guard.reads("probe's file", path)?;
            probe.set_file(key, path, read_limited(path, MAX_FILE_MIB)?)
        }
        OptionKind::Recording => {
            guard.reads_run("recording", path)?;
            probe.set_recording(key, path, path, kengine_recording::opener(path)?)
        }
        _ => probe.set(key, value),
    }
}

pub(crate) fn record(probes: &[Probe]) -> Result<Vec<ProbeRecord>> {
    probes.iter().map(ProbeRecord::new).collect()
}

/// An entry of a plan's probes or options that ends in a path.
#[derive(Debug, Serialize)]
pub struct ProbeFile {
    /// The list that has the entry: `probes` or `options`.
    pub list: &'static str,
    pub index: usize,
    pub path: PathBuf,
}

/// Finds the files that a plan's probes need, for a driver that takes the plan to another machine. Only a probe can
/// say which of its options are files, since a value such as `logits` may be a file's name by chance.
pub fn probe_files(session: &Session, plan: &ProbePlan) -> Result<Vec<ProbeFile>> {
    let mut files = Vec::new();
    for (index, request) in plan.probes.iter().enumerate() {
        files.extend(probe_path(request).map(|path| ProbeFile { list: "probes", index, path: path.into() }));
    }
    // The driver's machine may have no access to a registry, so it downloads a probe only if an option may be a file.
    let may_be_file = |option: &String| split_option(option).is_ok_and(|(_, _, value)| Path::new(value).exists());
    if plan.probes.iter().any(|request| request.contains("oci://")) && !plan.options.iter().any(may_be_file) {
        return Ok(files);
    }
    let mut probes = Vec::new();
    for request in &plan.probes {
        let found = find(&session.runtime(plan.limits)?, request, session.reporter())?;
        probes.extend(found.into_iter().map(|found| found.probe));
    }
    for (index, option) in plan.options.iter().enumerate() {
        let mut find_path = || {
            let (name, key, value) = split_option(option)?;
            let kind = named(&mut probes, name)?.manifest().option(key)?.kind;
            anyhow::Ok(matches!(kind, OptionKind::File | OptionKind::Recording).then(|| PathBuf::from(value)))
        };
        let path = find_path().with_context(|| format!("{SET} {option}"))?;
        files.extend(path.map(|path| ProbeFile { list: "options", index, path }));
    }
    Ok(files)
}
