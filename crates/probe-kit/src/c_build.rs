//! Builds a probe in C. The bindings and the component are made here, so that the user needs only zig.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use kengine_base::Reporter;
use wasi_preview1_component_adapter_provider::{
    WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER,
};
use wit_bindgen_core::Files;
use wit_bindgen_core::wit_parser::Resolve;
use wit_component::ComponentEncoder;

use crate::tool::run;

pub(crate) fn build(folder: &Path, scratch: &Path, reporter: &dyn Reporter) -> Result<Vec<u8>> {
    let generated = folder.join("build");
    fs::create_dir_all(&generated).with_context(|| format!("cannot create {}", generated.display()))?;
    let mut inputs = Vec::new();
    for (name, bytes) in bindings(&folder.join("wit")).context("the folder wit")?.iter() {
        fs::write(generated.join(name), bytes).with_context(|| format!("cannot write build/{name}"))?;
        inputs.extend((!name.ends_with(".h")).then(|| Path::new("build").join(name)));
    }
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<Result<Vec<_>>>()?;
    inputs.extend(
        names
            .iter()
            .map(|name| Path::new(".").join(name))
            .filter(|path| path.extension().is_some_and(|kind| kind == "c")),
    );
    inputs.sort();

    reporter.note("Building with zig");
    // PyPI's `ziglang` package installs the compiler as `python-zig`.
    let has_own = Command::new("zig").arg("version").output().is_ok();
    let (mut zig, core) = (Command::new(if has_own { "zig" } else { "python-zig" }), scratch.join("core.wasm"));
    zig.current_dir(folder).args([
        "cc",
        "--target=wasm32-wasi",
        "-mexec-model=reactor",
        "-O2",
        "-s",
        "-Wall",
        "-Ibuild",
    ]);
    run(zig.args(inputs).arg("-o").arg(&core), "pip install 'ziglang==0.17.*'", reporter)?;
    (ComponentEncoder::default().validate(true).module(&fs::read(core)?)?)
        .adapter(WASI_SNAPSHOT_PREVIEW1_ADAPTER_NAME, WASI_SNAPSHOT_PREVIEW1_REACTOR_ADAPTER)?
        .encode()
        .context("cannot make a component of it")
}

fn bindings(wit: &Path) -> Result<Files> {
    let (mut resolve, mut files) = (Resolve::default(), Files::default());
    let (package, _) = resolve.push_dir(wit)?;
    let world = resolve.select_world(&[package], Some("probe"))?;
    let options = wit_bindgen_c::Opts { autodrop_borrows: wit_bindgen_c::Enabled::Yes, ..Default::default() };
    options.build().generate(&mut resolve, world, &mut files)?;
    Ok(files)
}
