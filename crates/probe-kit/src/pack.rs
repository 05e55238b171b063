//! `kengine probe pack`: from probes' folders to a bundle.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kengine_base::{Reporter, sha256};
use kengine_host::{Probe, Runtime, Source, read_limited};
use kengine_store::{Guard, Lines};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::build::component_path;
use crate::bundle::{Bundle, Entry, MAX_MIB, check_size, claim_bundle};
use crate::find::{Found, OpenRecording, apply_presets, unpack};
use crate::python;
use crate::scaffold::Language;

const SETTINGS: &str = "probe.toml";
const DOCUMENTS: [&str; 4] = ["README", "LICENSE", "LICENCE", "NOTICE"];

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    /// A name that replaces the one that the probe declares.
    name: Option<String>,
    /// A built-in probe to pack instead of the folder's own component.
    built_in: Option<String>,
    #[serde(default)]
    options: BTreeMap<String, Json>,
}

#[derive(Debug, Serialize)]
pub struct Packed {
    pub file: String,
    pub sha256: String,
    pub probes: Vec<String>,
    pub files: Vec<String>,
}

pub fn pack(
    folders: &[PathBuf],
    out: &Path,
    runtime: &Runtime,
    open_recording: OpenRecording,
    reporter: &dyn Reporter,
) -> Result<Packed> {
    let (guard, mut bundle) = (Guard::default(), Bundle::default());
    let file = claim_bundle(&guard, out)?;
    for folder in folders {
        add(&mut bundle, folder, runtime, &guard, reporter).with_context(|| folder.display().to_string())?;
    }
    let packed = bundle.write()?;
    // Load the bundle once before publishing it, so that a broken one is never shared.
    for Found { mut probe, presets } in unpack(runtime, &Bundle::read(&packed)?, "", None)? {
        apply_presets(&mut probe, presets, open_recording)?;
    }
    file.publish_bytes(&packed)?;
    if !bundle.files.keys().any(|path| path.to_uppercase().contains("/LICEN")) {
        reporter.note("The bundle has no LICENSE, so others cannot tell whether they may use it.");
    }
    let probes = bundle.probes.into_iter().map(|entry| entry.name).collect();
    Ok(Packed {
        file: out.display().to_string(),
        sha256: sha256(&packed),
        probes,
        files: bundle.files.into_keys().collect(),
    })
}

fn read_settings(path: &Path) -> Result<Settings> {
    if !path.exists() {
        return Ok(Settings::default());
    }
    let text = Lines::new(File::open(path)?).whole_text(16)?;
    toml::from_str(&text).or_else(|error| {
        let line = error
            .span()
            .map_or(1, |span| 1 + text.as_bytes()[..span.start].iter().filter(|&&byte| byte == b'\n').count());
        bail!("line {line}: {}", error.message())
    })
}

/// Returns the probe's name in the bundle.
fn add_component(bundle: &mut Bundle, probe: Probe, options: BTreeMap<String, Json>) -> String {
    let name = probe.name().to_owned();
    let entry = Entry { name: name.clone(), options };
    bundle.files.insert(entry.component(), probe.wasm.into_owned());
    bundle.probes.push(entry);
    name
}

fn add(bundle: &mut Bundle, folder: &Path, runtime: &Runtime, guard: &Guard, reporter: &dyn Reporter) -> Result<()> {
    if python::is_script(folder) {
        guard.reads("probe's file", folder)?;
        let probe = Probe::load(runtime, Source { file: None, wasm: python::script(folder, reporter)?.into() }, None)?;
        add_component(bundle, probe, BTreeMap::new());
        return Ok(());
    }
    ensure!(folder.is_dir(), "it is not a folder, nor a Python file");
    let Settings { name, built_in, options } = read_settings(&folder.join(SETTINGS)).context(SETTINGS)?;
    let component = component_path(folder)?;
    let modified = |path: &Path| path.metadata().and_then(|found| found.modified()).ok();
    for source in Language::ALL.map(|language| folder.join(language.source())) {
        if modified(&source).zip(modified(&component)).is_some_and(|(edited, built)| edited > built) {
            reporter.note(&format!(
                "warning: {} is newer than what is packed: run `kengine probe build`",
                source.display()
            ));
        }
    }
    let source = match built_in {
        Some(name) => Source::built_in(&name).with_context(|| format!("there is no built-in probe {name}"))?,
        None if component.is_file() => Source { file: None, wasm: read_limited(&component, MAX_MIB)?.into() },
        None => bail!("it has no {}: run `kengine probe build`", component.display()),
    };
    let probe = Probe::load(runtime, source, name.as_deref())?;
    let name = add_component(bundle, probe, options);

    let is_wanted =
        |name: &str| name == "data" || DOCUMENTS.iter().any(|document| name.to_uppercase().starts_with(document));
    let mut waiting: Vec<String> = names_in(folder)?.into_iter().filter(|name| is_wanted(name)).collect();
    let mut total: u64 = bundle.files.values().map(|bytes| bytes.len() as u64).sum();
    while let Some(path) = waiting.pop() {
        let found = folder.join(&path).symlink_metadata()?;
        if found.is_dir() {
            waiting.extend(names_in(&folder.join(&path))?.into_iter().map(|name| format!("{path}/{name}")));
            continue;
        }
        // A link could share a file that its owner never meant to.
        ensure!(found.is_file(), "{path} is a link or a special file, which a bundle cannot hold");
        guard.reads("probe's file", &folder.join(&path))?;
        total += found.len();
        check_size(total, bundle.files.len() + 1)?;
        bundle.files.insert(format!("{name}/{path}"), read_limited(&folder.join(&path), MAX_MIB)?);
    }

    Ok(())
}

/// Lists the names in a folder, without the hidden ones that file managers leave behind.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    let name = |entry: std::io::Result<fs::DirEntry>| {
        entry?.file_name().into_string().ok().context("a file's name is not UTF-8")
    };
    fs::read_dir(folder)?.map(name).filter(|name| !name.as_ref().is_ok_and(|name| name.starts_with('.'))).collect()
}
