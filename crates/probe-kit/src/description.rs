//! What users are shown about a probe or a bundle.

use anyhow::Result;
use kengine_base::Reporter;
use kengine_engine::Access;
use kengine_host::{Probe, Runtime, Value, built_in_names};
use serde::Serialize;
use serde_json::Value as Json;

use crate::find::{Found, OpenRecording, apply_presets, find_with_bundle};

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Inspected {
    Probe(Description),
    Bundle(BundleDescription),
}

#[derive(Debug, Serialize)]
pub struct BundleDescription {
    pub probes: Vec<Description>,
    pub sha256: String,
    /// The path and the size of each file in the bundle.
    pub files: Vec<(String, usize)>,
    /// The path and the text of each README in the bundle.
    pub readmes: Vec<(String, String)>,
}

#[derive(Debug, Serialize)]
pub struct Description {
    pub name: String,
    pub version: String,
    pub about: String,
    /// The file that the probe came from, or `None` for a built-in probe.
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
    /// The value that a bundle presets for the option.
    pub preset: Option<Json>,
}

impl From<Probe> for Description {
    fn from(probe: Probe) -> Self {
        let manifest = probe.manifest().clone();
        let hooks = manifest.hooks.iter().map(|(hook, &access)| HookDescription {
            hook: hook.name(),
            access: if access == Access::Write { "write" } else { "read" },
        });
        let values = probe.options_json().unwrap_or_default();
        let options = manifest.options.into_iter().map(|option| OptionDescription {
            preset: values.get(&option.name).filter(|_| probe.is_set(&option.name)).cloned(),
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
            name: probe.name().to_owned(),
            version: manifest.version,
            about: manifest.about,
            file: probe.file,
            sha256: probe.sha256,
            row_local: manifest.row_local,
        }
    }
}

pub fn list(runtime: &Runtime) -> Result<Vec<Description>> {
    built_in_names().map(|name| Probe::built_in(runtime, name).map(Description::from)).collect()
}

pub fn inspect(
    request: &str,
    runtime: &Runtime,
    open_recording: OpenRecording,
    reporter: &dyn Reporter,
) -> Result<Inspected> {
    let (found, bundle) = find_with_bundle(runtime, request, reporter)?;
    let describe = |Found { mut probe, presets }| {
        apply_presets(&mut probe, presets, open_recording).map(|()| Description::from(probe))
    };
    let mut probes = found.into_iter().map(describe).collect::<Result<Vec<_>>>()?;
    let Some((bundle, sha256)) = bundle else { return Ok(Inspected::Probe(probes.remove(0))) };
    let readmes = bundle
        .files
        .iter()
        .filter(|(path, _)| path.split('/').nth(1).is_some_and(|name| name.to_uppercase().starts_with("README")));
    Ok(Inspected::Bundle(BundleDescription {
        probes,
        sha256,
        files: bundle.files.iter().map(|(path, bytes)| (path.clone(), bytes.len())).collect(),
        readmes: readmes.map(|(path, bytes)| (path.clone(), String::from_utf8_lossy(bytes).into_owned())).collect(),
    }))
}
