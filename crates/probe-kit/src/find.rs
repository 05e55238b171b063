//! Resolves a request to the probes that it stands for. A request names a component, a Python file, a bundle or a
//! bundle in a registry.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::{Reporter, sha256};
use kengine_host::{OptionKind, Probe, RecordingOpener, Runtime, Source};
use serde_json::Value as Json;

use crate::bundle::{self, Bundle};
use crate::{build, python, registry};

/// A value that an option has unless the user sets it.
pub enum Preset {
    Value(Json),
    /// A file's name and contents.
    File(String, Vec<u8>),
    /// A recording's name and path.
    Recording(String, PathBuf),
}

pub struct Found {
    pub probe: Probe,
    pub presets: Vec<(String, Preset)>,
}

/// Opens a recording for a probe. The caller supplies it, since this crate reads no recordings.
pub type OpenRecording = fn(&Path) -> Result<RecordingOpener>;

/// Splits `ALIAS=PROBE` into its parts.
pub fn split_alias(request: &str) -> (Option<&str>, &str) {
    // A file's own name may hold an equals sign.
    match request.split_once('=') {
        Some((alias, name)) if !Path::new(request).is_file() => (Some(alias), name),
        _ => (None, request),
    }
}

pub fn find(runtime: &Runtime, request: &str, reporter: &dyn Reporter) -> Result<Vec<Found>> {
    Ok(find_with_bundle(runtime, request, reporter)?.0)
}

/// The probes that were found, and the bundle with its digest if they are from one.
type Finding = (Vec<Found>, Option<(Bundle, String)>);

pub(crate) fn find_with_bundle(runtime: &Runtime, request: &str, reporter: &dyn Reporter) -> Result<Finding> {
    let (alias, name) = split_alias(request);
    let load = || {
        let path = Path::new(name);
        let source = match name.strip_prefix(registry::SCHEME) {
            Some(reference) => {
                let (pinned, packed) = registry::cached(reference, reporter)?;
                Source { file: Some(pinned), wasm: packed.into() }
            }
            None if path.is_dir() && Source::built_in(name).is_none() => {
                bail!(
                    "it is a folder: name {}, which `kengine probe build` makes",
                    build::component_path(path)?.display()
                )
            }
            None if python::is_script(path) => {
                Source { file: Some(name.into()), wasm: python::script(path, reporter)?.into() }
            }
            None => Source::find(name)?,
        };
        if !bundle::is_bundle(&source.wasm) && !name.ends_with(".kprobe") {
            return Ok((vec![Found { probe: Probe::load(runtime, source, alias)?, presets: Vec::new() }], None));
        }
        let bundle = Bundle::read(&source.wasm)?;
        anyhow::Ok((
            unpack(runtime, &bundle, source.file.as_deref().unwrap_or(name), alias)?,
            Some((bundle, sha256(&source.wasm))),
        ))
    };
    load().with_context(|| format!("probe {name}"))
}

pub(crate) fn unpack(runtime: &Runtime, bundle: &Bundle, file: &str, alias: Option<&str>) -> Result<Vec<Found>> {
    ensure!(alias.is_none() || bundle.probes.len() == 1, "a bundle of several probes cannot take an alias");
    let unpack = |entry: &bundle::Entry| {
        let wasm = bundle.file(&entry.component())?.to_vec().into();
        let probe = Probe::load(runtime, Source { file: Some(file.into()), wasm }, alias.or(Some(&entry.name)))?;
        let preset = |key: &String, value: &Json| {
            if !matches!(probe.manifest().option(key)?.kind, OptionKind::File | OptionKind::Recording) {
                return Ok(Preset::Value(value.clone()));
            }
            let path = value.as_str().filter(|path| path.starts_with("data/"));
            let path = path.with_context(|| format!("it names {value}, but may name only a file under data/"))?;
            anyhow::Ok(Preset::File(path.into(), bundle.file(&format!("{}/{path}", entry.name))?.to_vec()))
        };
        let keyed =
            |(key, value)| Ok((String::clone(key), preset(key, value).with_context(|| format!("the preset {key}"))?));
        let presets = entry.options.iter().map(keyed).collect::<Result<_>>()?;
        anyhow::Ok(Found { probe, presets })
    };
    bundle.probes.iter().map(|entry| unpack(entry).with_context(|| entry.name.clone())).collect()
}

/// Applies the presets to the options that the user has not set.
pub fn apply_presets(probe: &mut Probe, presets: Vec<(String, Preset)>, open_recording: OpenRecording) -> Result<()> {
    for (key, preset) in presets {
        if !probe.is_set(&key) {
            apply(probe, &key, preset, open_recording).with_context(|| format!("the preset {}.{key}", probe.name()))?;
        }
    }
    Ok(())
}

fn apply(probe: &mut Probe, key: &str, preset: Preset, open_recording: OpenRecording) -> Result<()> {
    match (preset, probe.manifest().option(key)?.kind) {
        (Preset::Value(value), _) => probe.set_json(key, &value),
        (Preset::Recording(name, path), _) => probe.set_recording(key, name.as_ref(), &path, open_recording(&path)?),
        (Preset::File(name, bytes), OptionKind::Recording) => {
            let mut file = tempfile::NamedTempFile::new()?;
            file.write_all(&bytes).context("cannot write a temporary file")?;
            let (path, open) = (file.path().to_owned(), open_recording(file.path())?);
            // The closure captures the temporary file, so that the file lives as long as the opener does.
            probe.set_recording(
                key,
                name.as_ref(),
                &path,
                Arc::new(move |info| open(info).inspect(|_| _ = file.path())),
            )
        }
        (Preset::File(name, bytes), _) => probe.set_file(key, name.as_ref(), bytes),
    }
}
