//! `kengine probe build`: runs a language's toolchain.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use kengine_base::Reporter;
use kengine_host::{Probe, Runtime, Source, read_limited};
use kengine_store::{Guard, OutputFile};
use serde_json::Value as Json;

use crate::bundle::MAX_MIB;
use crate::scaffold::{Language, folder_name};
use crate::tool::run;
use crate::{c_build, python};

const RUST_TARGET: &str = "wasm32-wasip2";

pub(crate) fn component_path(folder: &Path) -> Result<PathBuf> {
    Ok(folder.join(format!("{}.wasm", folder_name(folder)?)))
}

/// Builds the probe in a folder or a Python file, and returns the path of its component. By default the component lies
/// beside the source.
pub fn build(source: &Path, out: Option<&Path>, runtime: &Runtime, reporter: &dyn Reporter) -> Result<PathBuf> {
    let is_script = python::is_script(source);
    ensure!(is_script || source.is_dir(), "{} is not a folder: `kengine probe new` makes one", source.display());
    let beside = if is_script { source.with_extension("wasm") } else { component_path(source)? };
    let (out, guard) = (out.map_or(beside, Path::to_owned), Guard::default());
    let sources =
        if is_script { vec![source.into()] } else { Language::ALL.map(|own| source.join(own.source())).into() };
    sources.iter().try_for_each(|source| guard.reads("source", source))?;
    // An existing file of this name is an earlier build, and may be replaced.
    ensure!(out.extension().is_some_and(|end| end == "wasm"), "a component's name ends in .wasm");
    let component = OutputFile::claim(&guard, "component", &out, |_| Ok(()))?;
    let wasm = if is_script { python::script(source, reporter) } else { in_folder(source, reporter) }?;
    let probe = Probe::load(runtime, Source { file: None, wasm: wasm.into() }, None).context("what was built")?;
    component.publish_bytes(&probe.wasm).map(|()| out)
}

fn in_folder(folder: &Path, reporter: &dyn Reporter) -> Result<Vec<u8>> {
    let scratch = tempfile::tempdir()?;
    let (folder, scratch) = (&folder.canonicalize()?, scratch.path());
    let found: Vec<Language> =
        Language::ALL.into_iter().filter(|language| folder.join(language.source()).is_file()).collect();
    match found[..] {
        [Language::Rust] => rust(folder, reporter),
        [Language::Python] => python::folder(folder, reporter),
        [Language::JavaScript] => javascript(folder, scratch, reporter),
        [Language::C] => c_build::build(folder, scratch, reporter),
        _ => bail!("{} needs exactly one of {}", folder.display(), Language::ALL.map(Language::source).join(", ")),
    }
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
