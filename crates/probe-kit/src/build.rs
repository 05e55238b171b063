//! `kengine probe build`, and `--probe FILE.py`: runs a language's toolchain.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::{Reporter, cache_folder, sha256};
use kengine_host::{Probe, Runtime, Source, read_limited};
use kengine_store::{Guard, OutputFile, write_atomically};
use serde_json::Value as Json;

use crate::bundle::MAX_MIB;
use crate::c_build;
use crate::scaffold::{Language, PYTHON_SDK, WIT, folder_name, probe_name, write_all};
use crate::tool::run;

const RUST_TARGET: &str = "wasm32-wasip2";

pub(crate) fn component_path(folder: &Path) -> Result<PathBuf> {
    Ok(folder.join(format!("{}.wasm", folder_name(folder)?)))
}

/// Builds the probe in `folder`, and returns the path of its component.
pub fn build(folder: &Path, runtime: &Runtime, reporter: &dyn Reporter) -> Result<PathBuf> {
    ensure!(folder.is_dir(), "{} is not a folder: `kengine probe new` makes one", folder.display());
    let (out, scratch) = (component_path(folder)?, tempfile::tempdir()?);
    let (folder, scratch) = (&folder.canonicalize()?, scratch.path());
    let found: Vec<Language> =
        Language::ALL.into_iter().filter(|language| folder.join(language.source()).is_file()).collect();
    let guard = Guard::default();
    found.iter().try_for_each(|language| guard.reads("source", &folder.join(language.source())))?;
    // The component's name is fixed, so an existing file of that name is an earlier build and may be replaced.
    let component = OutputFile::claim(&guard, "component", &out, |_| Ok(()))?;
    let wasm = match found[..] {
        [Language::Rust] => rust(folder, reporter)?,
        [Language::Python] => python(folder, "probe", &probe_name(&folder_name(folder)?)?, reporter)?,
        [Language::JavaScript] => javascript(folder, scratch, reporter)?,
        [Language::C] => c_build::build(folder, scratch, reporter)?,
        _ => bail!("{} needs exactly one of {}", folder.display(), Language::ALL.map(Language::source).join(", ")),
    };
    let probe = Probe::load(runtime, Source { file: None, wasm: wasm.into() }, None).context("what was built")?;
    component.publish_bytes(&probe.wasm).map(|()| out)
}

fn rust(folder: &Path, reporter: &dyn Reporter) -> Result<Vec<u8>> {
    const INSTALL: &str = "rustup, from https://rustup.rs, and then `rustup target add wasm32-wasip2`";
    let mut rustc = Command::new("rustc");
    let libraries =
        run(rustc.current_dir(folder).args(["--print", "target-libdir", "--target", RUST_TARGET]), INSTALL, reporter)?;
    ensure!(
        Path::new(libraries.trim()).is_dir(),
        "Rust lacks a target. Install it with: rustup target add {RUST_TARGET}"
    );
    reporter.note("Building with cargo");
    let mut cargo = Command::new("cargo");
    cargo.current_dir(folder).args([
        "build",
        "--release",
        "--target",
        RUST_TARGET,
        "--message-format=json-render-diagnostics",
    ]);
    let messages = run(&mut cargo, INSTALL, reporter)?;
    let component = |line: &str| {
        let message: Json = serde_json::from_str(line).ok()?;
        message["filenames"]
            .as_array()?
            .iter()
            .filter_map(Json::as_str)
            .find(|file| file.ends_with(".wasm"))
            .map(PathBuf::from)
    };
    read_limited(
        &messages.lines().rev().find_map(component).context("cargo built no .wasm: the crate must be a cdylib")?,
        MAX_MIB,
    )
}

fn javascript(folder: &Path, scratch: &Path, reporter: &dyn Reporter) -> Result<Vec<u8>> {
    const INSTALL: &str = "npm install --global @bytecodealliance/jco@1.42 @bytecodealliance/componentize-js@0.23";
    reporter.note("Building with jco");
    let (mut jco, out) = (Command::new("jco"), scratch.join("probe.wasm"));
    const INTERFACES: [&str; 7] =
        ["lifecycle", "passHook", "scoresHook", "routingHook", "contributionHook", "stageHook", "logitsHook"];
    let exports = INTERFACES.map(|name| format!("typeof {name} === 'object' ? {name} : null")).join(", ");
    let guard = include_str!("../../../probes/templates/guard.js").replace("EXPORTS", &exports);
    // The entry module goes beside the source, so that the source's imports are found.
    let entry = tempfile::Builder::new()
        .suffix("-probe.js")
        .tempfile_in(folder)
        .context("cannot write in the probe's folder")?;
    fs::write(&entry, [&read_limited(&folder.join("probe.js"), MAX_MIB)?, &b"\n"[..], guard.as_bytes()].concat())?;
    jco.current_dir(folder).arg("componentize").arg(entry.path()).args(["--wit", "wit", "--world-name", "probe"]);
    run(jco.args(["--disable", "all", "--enable", "stdio", "--out"]).arg(&out), INSTALL, reporter)?;
    read_limited(&out, MAX_MIB)
}

/// Builds a Python probe against this kengine's own SDK and WIT. A scaffold's copies are only for editors.
fn python(folder: &Path, module: &str, name: &str, reporter: &dyn Reporter) -> Result<Vec<u8>> {
    reporter.note("Building with componentize-py");
    let scratch = tempfile::tempdir()?;
    let app = format!(
        "import importlib\nfrom kengine_probe._glue import exports\n\
         globals().update(exports(importlib.import_module({}), {}))\n",
        Json::from(module),
        Json::from(name)
    );
    let (own, out) = (scratch.path().join("own"), scratch.path().join("probe.wasm"));
    write_all(&own, &[PYTHON_SDK, &[("_kengine_app.py", &app), ("wit/probe.wit", WIT[0].1)]].concat(), str::to_owned)?;
    let mut tool = Command::new("componentize-py");
    tool.current_dir(&own).args([
        "--wit-path",
        "wit",
        "--world",
        "full",
        "componentize",
        "_kengine_app",
        "-p",
        ".",
        "-p",
    ]);
    // componentize-py would bundle an active virtual environment's packages, which the cache key does not cover.
    tool.arg(folder).arg("-o").arg(&out).env_remove("VIRTUAL_ENV");
    run(&mut tool, "pip install 'componentize-py==0.25.*'", reporter)?;
    read_limited(&out, MAX_MIB)
}

/// Builds a single Python file, or takes its component from the cache. The file is built alone, without its neighbours,
/// so that the cache cannot miss an edit to one of them.
pub(crate) fn python_file(path: &Path, reporter: &dyn Reporter) -> Result<Vec<u8>> {
    let (source, stem) = (read_limited(path, 64)?, path.file_stem().unwrap_or_default().to_string_lossy());
    let name = probe_name(&stem).context("rename the file")?;
    let own = [WIT, PYTHON_SDK].concat().into_iter().map(|(_, text)| text).collect::<String>();
    let key = sha256(&[own.as_bytes(), name.as_bytes(), &[0], &source].concat());
    let entry = cache_folder("python").map(|folder| folder.join(key));
    // A cache entry is the component's SHA-256 followed by the component.
    if let Some(mut bytes) = entry.as_ref().and_then(|entry| fs::read(entry).ok())
        && bytes.split_at_checked(64).is_some_and(|(digest, wasm)| digest == sha256(wasm).as_bytes())
    {
        return Ok(bytes.split_off(64));
    }

    // The space in the module's name keeps it from shadowing any of Python's modules.
    let (folder, module) = (tempfile::tempdir()?, format!("probe {name}"));
    fs::write(folder.path().join(format!("{module}.py")), source)?;
    let wasm = python(folder.path(), &module, &name, reporter)?;
    if let Some(entry) = entry {
        // The cache only saves time, so a failure to write it is ignored.
        let _ = fs::create_dir_all(entry.with_file_name(""));
        let _ = write_atomically(&entry, &[sha256(&wasm).as_bytes(), &wasm].concat()[..]);
    }
    Ok(wasm)
}
